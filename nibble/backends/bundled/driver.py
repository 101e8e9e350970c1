"""The process that owns a run: it makes the last checks, opens the ledger, runs the loop and seals."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from nibble.backends.bundled.crew import LEARNER, Crew
from nibble.backends.bundled.journal import Journal
from nibble.backends.bundled.loop import Inbox, Loop, Stop
from nibble.backends.bundled.prompts import Prompt, Tokenizer, encode_dataset
from nibble.backends.job import Job
from nibble.backends.protocol import Ended, Refused, Started
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.recorder import open_recorder
from nibble.env.graders import Grader


@dataclass(frozen=True)
class _Inputs:
    tokenizer: Tokenizer
    prompts: list[Prompt]
    held_out: list[Prompt]
    warnings: list[str]


def main(connection: Connection) -> None:
    job: Job = connection.recv()
    inbox = Inbox()
    try:
        inputs = _preflight(job)
        # Until here SIGTERM kills this process, which has created nothing.
        signal.signal(signal.SIGTERM, lambda *_: inbox.put((LEARNER, Stop("asked to stop"))))
        recorder = open_recorder(job.out, config=job.config, env=job.env)
    except NibbleError as error:
        connection.send(Refused(error.problems if isinstance(error, ConfigError) else (f"out: {error}",)))
        return
    _when_closed(connection, lambda: inbox.put((LEARNER, Stop("the process that started it has gone"))))
    with contextlib.suppress(OSError):
        connection.send(Started())
    try:
        ended = _train(job, inputs, Journal(recorder), inbox)
    except Exception as error:  # noqa: BLE001 - whatever went wrong, the ledger is sealed with it
        if not isinstance(error, NibbleError):
            traceback.print_exc()
        ended = Ended(
            "failed", str(error) if isinstance(error, NibbleError) else f"{type(error).__name__}: {error}"
        )
    try:
        recorder.close(ended.status, ended.reason)
    except NibbleError as error:
        ended = Ended("failed", str(error))
    connection.send(ended)


def _train(job: Job, inputs: _Inputs, journal: Journal, inbox: Inbox) -> Ended:
    for warning in inputs.warnings:
        journal.warn(None, warning)
    longest = max(len(prompt.tokens) for prompt in inputs.prompts + inputs.held_out)
    crew = Crew(job, inputs.tokenizer, longest, lambda sender, message: inbox.put((sender, message)))
    with contextlib.closing(crew):
        return Loop(job, inputs.tokenizer, inputs.prompts, inputs.held_out, crew, journal, inbox).run()


def _preflight(job: Job) -> _Inputs:
    """The checks that need the tokenizer, or a grader process."""
    problems, warnings, encoded = [], [], {}
    with ThreadPoolExecutor(1) as beside:
        trial = beside.submit(_load_reward_once, job)
        field = "model"
        try:
            tokenizer = Tokenizer(job.model)
            for field, dataset in (("dataset", job.dataset), ("eval.dataset", job.eval_dataset)):
                if dataset is not None:
                    encoded[field], note = encode_dataset(
                        tokenizer, dataset, job.settings.sampling.max_prompt_tokens
                    )
                    warnings += [f"{field}: {note}"] if note else []
        except NibbleError as error:
            problems.append(f"{field}: {error}")
        if problem := trial.result():
            problems.append(f"reward: {problem}")
    if problems:
        raise ConfigError(problems)
    return _Inputs(tokenizer, encoded["dataset"], encoded.get("eval.dataset", []), warnings)


def _load_reward_once(job: Job) -> str | None:
    with contextlib.closing(Grader(job.reward, Path(os.devnull))) as grader:
        try:
            grader.start()
        except NibbleError as error:
            return str(error)
    return None


def _when_closed(connection: Connection, call: Callable[[], None]) -> None:
    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            connection.recv()
        call()

    threading.Thread(target=watch, daemon=True).start()
