"""Child processes that run one function and talk in pickled messages.

`multiprocessing` would import the user's script again in every child, which needs a `__main__` guard and
fails in a notebook. These children start from a clean interpreter instead.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_ROLE = "NIBBLE_CHILD"
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[3]); import nibble.core.children as c; c._serve()"
)
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Exited:
    """The last thing that a listener hears of a child."""

    how: str


class Child:
    """Runs `module:function` with a `Connection` to this process.

    The child leads a session of its own, so Ctrl-C reaches only the user's process, which decides what stops.
    Its output goes to `log`, or to this process's when that is None.
    """

    def __init__(
        self,
        target: str,
        *,
        log: Path | None = None,
        env: Mapping[str, str] | None = None,
        fds: tuple[int, ...] = (),
    ) -> None:
        ours, theirs = socket.socketpair()
        path = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
        with theirs, log.open("ab") if log else contextlib.nullcontext() as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _BOOT, target, str(theirs.fileno()), path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(theirs.fileno(), *fds),
                env={**os.environ, **(env or {}), _ROLE: target},
                start_new_session=True,
            )
        ours.setblocking(True)  # whatever default timeout the user's code has set
        self.connection = Connection(ours.detach())
        self.pid = self._process.pid

    def send(self, message: object) -> None:
        """A dead child raises nothing here: whoever reads from it finds out."""
        with contextlib.suppress(OSError):
            self.connection.send(message)

    def listen(self, deliver: Callable[[Any], None]) -> None:
        """Hands each message, then `Exited`, to `deliver` from a thread of its own."""

        def relay() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    deliver(self.connection.recv())
            deliver(Exited(self.wait()))

        threading.Thread(target=relay, daemon=True).start()

    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def succeeded(self) -> bool:
        return self._process.poll() == 0

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self) -> str:
        """Blocks until the child has ended, and says how it did."""
        code = self._process.wait()
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def kill(self) -> str:
        """Ends the child and whatever it started. Says how the child ended."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        return self.wait()


def is_child() -> bool:
    return _ROLE in os.environ


def die_with_parent() -> None:
    """On Linux, has the kernel kill this process when the thread that started it ends.

    Elsewhere a child ends when it next finds its connection closed.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _serve() -> None:
    module, function = sys.argv[1].split(":")
    descriptor = int(sys.argv[2])
    os.set_inheritable(descriptor, False)
    os.set_blocking(descriptor, True)
    del sys.argv[1:]
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        getattr(import_module(module), function)(Connection(descriptor))
