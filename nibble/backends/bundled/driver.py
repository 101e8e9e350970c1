"""The process that owns a run: it makes the last checks, opens the ledger, runs the loop and seals."""

import contextlib
import os
import signal
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection

from nibble.backends.bundled import checkpoints
from nibble.backends.bundled.crew import LEARNER, Crew, preload
from nibble.backends.bundled.inputs import Inputs, check_inputs, try_code
from nibble.backends.bundled.journal import Journal
from nibble.backends.bundled.loop import Inbox, LearnerLostError, Loop, Stop
from nibble.backends.bundled.resume import Outset, find_outset
from nibble.backends.job import Job
from nibble.backends.protocol import Ended, Refused, Said, Started
from nibble.core.children import name_this_process
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.ledger.layout import LEDGER
from nibble.core.opening import Request
from nibble.core.recorder import Recorder
from nibble.detect.board import Board
from nibble.detect.supervisor import Supervisor
from nibble.env.graders import Graders
from nibble.env.preflight import Findings

_RESTARTS = 3  # from one checkpoint


def main(connection: Connection) -> None:
    job: Job = connection.recv()
    tried = try_code(job, meanwhile=lambda: preload(job))
    with contextlib.closing(Crew(job, fork=True)) as crew:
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
        crew.reserve()
        # Until here SIGTERM kills this process, which has created nothing.
        signal.signal(signal.SIGTERM, lambda *_: inbox.put((LEARNER, Stop("asked to stop"))))
        outset = find_outset(job.out) if job.resume and (job.out / LEDGER).exists() else Outset()
        if outset.progress.updates > job.settings.schedule.updates:
            raise ConfigError(
                f"schedule.updates: the run has made {outset.progress.updates} already; raise it"
            )
        rule = job.settings.monitor.rule
        recorder = Recorder(Request(job.out, job.config, job.env, rule, job.resume, job.allow_changes))
    except NibbleError as error:
        send(Refused(error.problems if isinstance(error, ConfigError) else (f"out: {error}",)))
        return
    _when_closed(
        connection, lambda: inbox.put((LEARNER, Stop("the process that started it has gone", asked=False)))
    )
    send(Started(tuple(inputs.warnings)))
    monitor = Supervisor(job.out, job.settings.monitor.webhook, from_monitor) if job.monitored else None
    ended = _train(
        job, inputs, crew, Journal(recorder, job.sources, lambda line: send(Said(line))), inbox, outset
    )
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


def _train(job: Job, inputs: Inputs, crew: Crew, journal: Journal, inbox: Inbox, outset: Outset) -> Ended:
    try:
        for warning in inputs.warnings:
            journal.recorder.event("warning", message=warning)
        journal.recorder.event("placement", message=str(job.plan), vllm=inputs.vllm)
        deaths: Counter[int] = Counter()  # of the learner, by the checkpoint that it started from
        while True:
            with contextlib.closing(crew):
                _go_back(journal, outset)
                crew.begin(inputs, outset.checkpoint, lambda sender, message: inbox.put((sender, message)))
                loop = Loop(job, inputs, crew, journal, inbox, outset)
                try:
                    return loop.run()
                except LearnerLostError as error:
                    deaths[outset.progress.updates] += 1
                    lost = error
            waiting = [inbox.get()[1] for _ in range(inbox.qsize())]
            if stop := next((item for item in [loop.stop_heard, *waiting] if isinstance(item, Stop)), None):
                return Ended("stopped", f"{stop.reason}, after {lost}")
            journal.recorder.flush()
            outset = find_outset(job.out)
            if deaths[outset.progress.updates] > _RESTARTS:
                raise lost
            told = f"{lost}; a new one goes on after update {outset.progress.updates}"
            # The usual killer that strikes twice is the kernel, for memory.
            if deaths[outset.progress.updates] > 1 or lost.out_of_memory:
                smaller = max(1, job.settings.batch.micro_tokens // 2)
                job = replace(job, settings=job.settings.changed({"batch.micro_tokens": smaller}))
                told += f", with micro-batches of {smaller} tokens"
            journal.tell("replaced", outset.progress.updates, told)
            crew = Crew(job, cluster=crew.cluster)
    except NibbleError as error:
        return Ended("failed", str(error))
    except Exception as error:  # noqa: BLE001 - whatever went wrong, the ledger is sealed with it
        traceback.print_exc()
        return Ended("failed", f"{type(error).__name__}: {error}")


def _go_back(journal: Journal, outset: Outset) -> None:
    journal.group_offset = outset.group_offset
    if outset.again:
        journal.recorder.rewind(outset.progress.updates)
    if outset.checkpoint and not outset.recorded:
        journal.recorder.checkpoint(outset.progress.updates, outset.checkpoint)


def _when_closed(connection: Connection, call: Callable[[], None]) -> None:
    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            connection.recv()
        call()

    threading.Thread(target=watch, daemon=True).start()
