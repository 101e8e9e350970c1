"""The start-up and error reporting that every engine and learner process shares. Nothing here imports torch."""

import contextlib
import faulthandler
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from nibble.core.errors import NibbleError
from nibble.core.processes import STACK_SIGNAL, die_with_parent, name_this_process, send_output_to
from nibble.trainer.messages import Failed, Progress, WorkerSetup


class Heartbeat:
    """A callable that tells the orchestrator that a worker has made progress. It sends rarely, so calls are cheap."""

    def __init__(self, send: Callable[[object], None], setup: WorkerSetup) -> None:
        self._send, self._seconds, self._last = send, setup.settings.schedule.stall_seconds / 10, 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._last > self._seconds:
            self._last = now
            self._send(Progress())


def plain_failure(error: Exception) -> Failed:
    return Failed(str(error) if isinstance(error, NibbleError) else f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def worker_process(
    connection: Connection, explain: Callable[[Exception, WorkerSetup], Failed] | None = None
) -> Iterator[WorkerSetup]:
    """Sets up a worker's signals and log file, and yields the `WorkerSetup` that arrives on `connection`.

    An exception in the block is not raised but sent as a `Failed` message, which `explain` builds if it is given. Only
    `EOFError` and `ConnectionError` are raised.
    """
    die_with_parent()
    # A cluster sends SIGTERM to every process, and only the orchestrator should act on it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    setup: WorkerSetup = connection.recv()
    name_this_process(f"nibble-{setup.role}")
    send_output_to(setup.out / "logs" / f"{setup.role}.log")
    faulthandler.register(STACK_SIGNAL, file=2)
    try:
        yield setup
    except (EOFError, ConnectionError):
        raise
    except Exception as error:  # noqa: BLE001 - the orchestrator records it as the reason for the failure
        traceback.print_exc()
        connection.send(explain(error, setup) if explain else plain_failure(error))
