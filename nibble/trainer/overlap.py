"""Finds the evaluation prompts that a run trains on too, so that accuracy on them is not called held out."""

import contextlib
from collections.abc import Iterator, Sequence

from nibble.audit.query.sql import database
from nibble.audit.stored_run import StoredRun
from nibble.audit.verify.fingerprints import read_config
from nibble.core.errors import DatasetError
from nibble.core.ledger.readback import as_logged
from nibble.core.ledger.reader import Reader
from nibble.env.chat.prompts import Prompt
from nibble.env.datasets.rows import SYSTEM_ROLES, Messages, as_messages, read_prompt
from nibble.trainer import checkpoints
from nibble.trainer.job import Job

_TRAINED = """select distinct env, prompt, json_columns from rollouts
    where trained and step <= {step} and prompt is not null"""
_ROWS_AT_ONCE = 1_000


def count_in_training(job: Job, held_out: Sequence[Prompt], warnings: list[str]) -> int | None:
    """Returns how many of the `held_out` prompts are in the training set, or were trained on before this resume.

    If any are, it adds a warning to `warnings`. A game's prompts are not compared, since its rows can differ in more
    than their prompts. So with a game, it returns None in place of 0.
    """
    compared = [(_words(p.row.prompt), p) for p in held_out if not job.environments[p.env].has_game]
    unseen = {text for text, _ in compared}
    for spec in job.environments.values():
        if unseen and not spec.has_game:
            unseen.difference_update(_words(row.prompt) for row in spec.dataset.rows)
    where = "are also in the training set"
    if job.resume and unseen and (earlier := unseen.intersection(map(_words, _trained_before_resume(job)))):
        unseen -= earlier
        where = "are in the training set or were trained on before this resume"
    seen = [prompt for text, prompt in compared if text not in unseen]
    if not seen:
        return 0 if len(compared) == len(held_out) else None
    warnings.append(
        f"eval.dataset: {len(seen)} of {len(held_out)} prompts {where} (the first is {seen[0].row.place}), "
        "so accuracy on them is not held out"
    )
    return len(seen)


def _trained_before_resume(job: Job) -> Iterator[str | Messages]:
    """Yields each prompt that the resumed checkpoint was trained on according to the ledger, except those of games.

    It yields none if no setting has ever changed, since the training set then holds them all.
    """
    step, _ = checkpoints.newest(job.out, job.from_step)
    if not step:
        return  # the run starts again from the untrained model
    reader, query = StoredRun(job.out)._verified("resumed"), _TRAINED.format(step=step)
    if not _settings_changed(job, reader):
        return
    games = {name for name, spec in job.environments.items() if spec.has_game}
    with database(reader, query) as db:
        for batch in db.sql(query).to_arrow_reader(_ROWS_AT_ONCE):
            for row in (row for row in batch.to_pylist() if row["env"] not in games):
                # The first release logged a prompt in the shape that its dataset had. One that is refused today cannot
                # be among the evaluation's.
                with contextlib.suppress(DatasetError):
                    yield read_prompt(as_logged(row, "prompt"), "the ledger")


def _settings_changed(job: Job, reader: Reader) -> bool:
    now = job.config_fingerprint.read()["settings"]
    return any(read_config(reader, session) != now for session in range(len(reader.history.sessions)))


def _words(prompt: str | Messages) -> str:
    """Returns a prompt's words in lower case. Those of system messages are left out, unless it has no other message."""
    messages = as_messages(prompt)
    asked = [message for message in messages if message["role"] not in SYSTEM_ROLES] or messages
    return " ".join(word for message in asked for word in message["content"].casefold().split())
