"""The process that owns a run: it has the backend check and train, between opening the ledger and sealing it.

It receives one `Job`, and answers `Refused`; or `Started`, any number of `Said`, and `Ended`. SIGTERM, or a closed
connection, asks it to stop at a checkpoint.
"""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

from nibble.api.prepare import Job
from nibble.backends.protocol import Backend, Ended, Said, Session, Stop
from nibble.backends.registry import find_backend
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.open_run import OpenRequest
from nibble.core.processes import name_this_process
from nibble.core.recorder import LedgerRecorder
from nibble.detect.supervisor import MonitorSupervisor


@dataclass(frozen=True)
class Refused:
    """The job cannot run, and nothing was created."""

    problems: tuple[str, ...]


@dataclass(frozen=True)
class Started:
    """The ledger is open."""

    warnings: tuple[str, ...]


def main(connection: Connection) -> None:
    job: Job = connection.recv()
    backend, mutex = find_backend(job.settings.backend), threading.Lock()

    def send(message: object) -> None:
        with mutex, contextlib.suppress(OSError):
            connection.send(message)

    try:
        last = _host(connection, job, backend, send)
    finally:
        backend.close(job)
    send(last)
    os._exit(0)  # all is sealed and said, and taking torch apart would keep the user waiting


def _host(connection: Connection, job: Job, backend: Backend, send: Callable[[object], None]) -> Refused | Ended:
    session = Session(job, lambda line: send(Said(line)))

    def from_monitor(line: str) -> None:
        session.say(line)
        session._tell(Said(line))

    def when_closed() -> None:
        with contextlib.suppress(EOFError, OSError):
            connection.recv()
        session._tell(Stop("the process that started it has gone", asked=False))

    try:
        warnings = (*(told for source in job.sources.values() for told in source.warnings), *backend.check(job))
        name_this_process("nibble-driver")
        # Until here SIGTERM kills this process, which has created nothing.
        signal.signal(signal.SIGTERM, lambda *_: session._tell(Stop("asked to stop")))
        request = OpenRequest(job.out, job.config, job.env, job.settings.monitor.rule, job.resume, job.allow_changes)
        recorder = session.recorder = LedgerRecorder(request)
    except NibbleError as error:
        return Refused(error.problems if isinstance(error, ConfigError) else (f"out: {error}",))
    threading.Thread(target=when_closed, daemon=True).start()
    send(Started(warnings))
    monitor = MonitorSupervisor(job.out, job.settings.monitor.webhook, from_monitor) if job.monitored else None
    ended = _train(job, backend, session, warnings)
    try:
        recorder.close(ended.status, ended.reason)
    except NibbleError as error:
        ended = Ended("failed", str(error))
    if monitor:
        monitor.finish()
    return ended


def _train(job: Job, backend: Backend, session: Session, warnings: tuple[str, ...]) -> Ended:
    try:
        (job.out / "logs").mkdir(exist_ok=True)
        for warning in warnings:
            session.recorder.event("warning", message=warning)
        ended = backend.train(job, session)
        return ended or (Ended("stopped", session._stop.reason) if session._stop else Ended("finished"))
    except NibbleError as error:
        return Ended("failed", str(error))
    except Exception as error:  # noqa: BLE001 - whatever went wrong, the ledger is sealed with it
        traceback.print_exc()
        return Ended("failed", f"{type(error).__name__}: {error}")
    finally:
        session._close()
