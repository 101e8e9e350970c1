"""The process that owns a run: it makes the last checks, opens the ledger, runs the loop and seals."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from nibble.backends.bundled import checkpoints
from nibble.backends.bundled.crew import LEARNER, Crew, preload
from nibble.backends.bundled.inputs import Inputs, check_inputs, try_code
from nibble.backends.bundled.journal import Journal
from nibble.backends.bundled.loop import Inbox, Loop, Stop
from nibble.backends.job import Job
from nibble.backends.protocol import Ended, Refused, Said, Started
from nibble.core.children import name_this_process
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.opening import Request
from nibble.core.recorder import Recorder
from nibble.detect.board import Board
from nibble.detect.supervisor import Supervisor
from nibble.env.graders import Graders
from nibble.env.preflight import Findings


def main(connection: Connection) -> None:
    job: Job = connection.recv()
    tried = try_code(job, meanwhile=lambda: preload(job))
    with contextlib.closing(Crew(job)) as crew:
        _drive(connection, job, tried, crew)
    os._exit(0)  # all is sealed and said, and taking torch apart would keep the user waiting


def _drive(connection: Connection, job: Job, tried: tuple[Graders, Findings], crew: Crew) -> None:
    name_this_process("nibble-driver")
    inbox, mutex = Inbox(), threading.Lock()

    def send(message: object) -> None:
        with mutex, contextlib.suppress(OSError):
            connection.send(message)

    def from_monitor(line: str) -> None:
        send(Said(line))
        inbox.put((LEARNER, Said(line)))

    try:
        inputs = check_inputs(job, *tried)
        # Until here SIGTERM kills this process, which has created nothing.
        signal.signal(signal.SIGTERM, lambda *_: inbox.put((LEARNER, Stop("asked to stop"))))
        recorder = Recorder(Request(job.out, job.config, job.env, job.settings.monitor.rule))
    except NibbleError as error:
        send(Refused(error.problems if isinstance(error, ConfigError) else (f"out: {error}",)))
        return
    _when_closed(connection, lambda: inbox.put((LEARNER, Stop("the process that started it has gone"))))
    send(Started(tuple(inputs.warnings)))
    monitor = Supervisor(job.out, job.settings.monitor.webhook, from_monitor) if job.monitored else None
    ended = _train(job, inputs, crew, Journal(recorder, job.sources, lambda line: send(Said(line))), inbox)
    try:
        recorder.close(ended.status, ended.reason)
    except NibbleError as error:
        ended = Ended("failed", str(error))
    if monitor:
        monitor.finish()
        checkpoints.clean_up(
            job.out, job.settings.schedule.keep_checkpoints, Board(job.out).read(), live=False
        )
    send(ended)


def _train(job: Job, inputs: Inputs, crew: Crew, journal: Journal, inbox: Inbox) -> Ended:
    try:
        for warning in inputs.warnings:
            journal.recorder.event("warning", message=warning)
        with contextlib.closing(crew):
            crew.begin(inputs, lambda sender, message: inbox.put((sender, message)))
            return Loop(job, inputs, crew, journal, inbox).run()
    except NibbleError as error:
        return Ended("failed", str(error))
    except Exception as error:  # noqa: BLE001 - whatever went wrong, the ledger is sealed with it
        traceback.print_exc()
        return Ended("failed", f"{type(error).__name__}: {error}")


def _when_closed(connection: Connection, call: Callable[[], None]) -> None:
    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            connection.recv()
        call()

    threading.Thread(target=watch, daemon=True).start()
