"""What every engine and learner process does first and last. No torch here."""

import contextlib
import signal
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from nibble.backends.bundled.messages import Failed, Setup
from nibble.core.children import die_with_parent, name_this_process, send_output_to
from nibble.core.errors import NibbleError

ADDRESS = "NIBBLE_NODE_ADDRESS"  # in the environment of a worker on a cluster


def plain_failure(error: Exception, setup: Setup) -> Failed:
    return Failed(str(error) if isinstance(error, NibbleError) else f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def working(connection: Connection, explain: Callable[[Exception, Setup], Failed] = plain_failure) -> Iterator[Setup]:
    die_with_parent()
    # A cluster sends it to every process, and the driver acts on it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    setup: Setup = connection.recv()
    name_this_process(f"nibble-{setup.role}")
    send_output_to(setup.out / "logs" / f"{setup.role}.log")
    try:
        yield setup
    except (EOFError, ConnectionError):
        raise
    except Exception as error:  # noqa: BLE001 - the driver seals the ledger with it as the reason
        traceback.print_exc()
        connection.send(explain(error, setup))
