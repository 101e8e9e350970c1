"""Starts child processes that run one function and exchange pickled messages with their parent.

`multiprocessing` would import the user's script again in every child, which needs a `__main__` guard and
fails in a notebook. These children start from a clean interpreter instead.
"""

import contextlib
import ctypes
import gc
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

STACK_SIGNAL = signal.SIGUSR1  # on which a worker writes its stack to its log

_CHILD_VARIABLE = "NIBBLE_CHILD"
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[3]); import nibble.core.processes as c; c._serve()"
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


@dataclass(frozen=True)
class Exited:
    """The last message that `ChildProcess.listen` delivers. `how` is a phrase such as "exited with status 1"."""

    how: str


class Worker(Protocol):
    """The interface shared by a local `ChildProcess` and a process on another machine."""

    def send(self, message: object) -> None: ...
    def listen(self, deliver: Callable[[Any], None]) -> None: ...
    def kill(self) -> object: ...
    def log_stack(self) -> None: ...


class ChildProcess:
    """A child process that calls `target`, given as `module:function`, with a `Connection` to this process.

    The child has its own Unix session, so Ctrl-C reaches only the user's process, which decides what stops.
    """

    def __init__(
        self,
        target: str,
        *,
        log: Path | None = None,
        env: Mapping[str, str] | None = None,
        fds: tuple[int, ...] = (),
        fork: bool = False,
    ) -> None:
        """Starts the child with the extra environment variables `env` and the inherited file descriptors `fds`.

        Its output is appended to `log`, or goes to this process's output if that is None. With `fork`, the child is a
        copy of this process, `log`, `env` and `fds` are ignored, and no other thread may be running.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _Forked(target, theirs, ours) if fork else _spawn(target, theirs, log, env or {}, fds)
        ours.setblocking(True)  # whatever default timeout the user's code has set
        self.connection = Connection(ours.detach())
        self.pid = self._process.pid
        _connections.add(self.connection)

    def send(self, message: object) -> None:
        """Pickles a message and sends it to the child. If the child is dead, the message is dropped with no error."""
        with contextlib.suppress(OSError):
            self.connection.send(message)

    def listen(self, deliver: Callable[[Any], None]) -> None:
        """Starts a thread that calls `deliver` with each of the child's messages, and finally with `Exited`."""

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

    def log_stack(self) -> None:
        """Signals the child to write its stack trace to its log, and wakes it if it is suspended."""
        for number in (STACK_SIGNAL, signal.SIGCONT) if self.alive() else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self) -> str:
        """Blocks until the child has ended. Returns a phrase such as "exited with status 1"."""
        code = self._process.wait()
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def kill(self) -> str:
        """Kills the child and its process group. Returns a phrase that says how the child ended."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        return self.wait()


class Unblocking:
    """Wraps a `ChildProcess` so that `send` never blocks. Messages are queued, and go out once `listen` is called."""

    def __init__(self, child: ChildProcess) -> None:
        self._child, self.log_stack = child, child.log_stack
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def listen(self, deliver: Callable[[Any], None]) -> None:
        def send_all() -> None:
            for message in iter(self._outbox.get, None):
                self._child.send(message)

        threading.Thread(target=send_all, daemon=True).start()
        self._child.listen(deliver)

    def kill(self) -> str:
        self._outbox.put(None)
        return self._child.kill()


def _spawn(
    target: str, child_socket: socket.socket, log: Path | None, env: Mapping[str, str], fds: tuple[int, ...]
) -> "subprocess.Popen[bytes]":
    path = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
    with log.open("ab") if log else contextlib.nullcontext() as output:
        return subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", _BOOT, target, str(child_socket.fileno()), path],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(child_socket.fileno(), *fds),
            env={**os.environ, **env, _CHILD_VARIABLE: target},
            start_new_session=True,
        )


class _Forked:
    """A forked child process, with the methods of `subprocess.Popen` that `ChildProcess` needs."""

    def __init__(self, target: str, child_socket: socket.socket, other_end: socket.socket) -> None:
        self._code: int | None = None
        self._reaping = threading.Lock()
        gc.freeze()  # so that the collector touches no page that both share
        if pid := os.fork():
            self.pid = pid
            other_end.recv(1)  # until it has a session, killing its group would miss it
            return
        try:
            os.setsid()
            child_socket.send(b".")
            other_end.close()
            for held in _connections:  # else their other ends would never see them close
                held.close()
            _run(target, child_socket.detach())
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)

    def poll(self) -> int | None:
        if self._reaping.acquire(blocking=False):
            self._reap(os.WNOHANG)
        return self._code

    def wait(self) -> int:
        self._reaping.acquire()
        self._reap(0)
        assert self._code is not None
        return self._code

    def terminate(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)

    def _reap(self, options: int) -> None:
        try:
            if self._code is None and (ended := os.waitpid(self.pid, options))[0]:
                self._code = os.waitstatus_to_exitcode(ended[1])
        finally:
            self._reaping.release()


def name_this_process(name: str) -> None:
    """Sets the name that `top` shows for this process. It does nothing outside Linux."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def send_output_to(log: Path) -> None:
    """Appends this process's standard output and error to `log` from now on, including what C libraries write."""
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def openmp_defaults() -> dict[str, str]:
    """Returns environment variables that make torch's idle threads spin less, or {} if the user has set their own.

    GNU OpenMP's threads spin for milliseconds while they wait, which on a busy machine takes the cores from threads
    that have work. A thirtieth of that time still spans the gap between two of a model's operations.
    """
    return {} if {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys() else {"GOMP_SPINCOUNT": "10000"}


def trainer_environment() -> dict[str, str]:
    """Returns environment variables for a training process, to stop Hub telemetry and tokenizer threads.

    They also include `openmp_defaults`. The tokenizer's threads are off because this process forks the run's workers.
    """
    return {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"} | openmp_defaults()


def is_child() -> bool:
    return _CHILD_VARIABLE in os.environ


def die_with_parent() -> None:
    """On Linux, has the kernel kill this process when the thread that started it ends.

    Elsewhere a child ends when it next finds its connection closed.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _serve() -> None:
    target, descriptor = sys.argv[1:3]
    del sys.argv[1:]
    _run(target, int(descriptor))


def _run(target: str, descriptor: int) -> None:
    module, function = target.split(":")
    os.set_inheritable(descriptor, False)
    os.set_blocking(descriptor, True)
    _connections.add(connection := Connection(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        getattr(import_module(module), function)(connection)
