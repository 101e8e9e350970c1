"""Finds the evaluation prompts that a run trains on too, so that accuracy on them is not called held out."""

from collections.abc import Sequence

from nibble.audit.evaluation.answers import evaluation_settings, rows
from nibble.audit.logged_values import count
from nibble.audit.stored_run import StoredRun
from nibble.core.ledger.readback import evaluation_prompts
from nibble.env.chat.prompts import Prompt
from nibble.env.datasets.rows import Row
from nibble.trainer import checkpoints
from nibble.trainer.job import Job


def count_in_training(job: Job, held_out: Sequence[Prompt], warnings: list[str]) -> int | None:
    """Returns how many of the `held_out` prompts are in the training set, or were before this resume.

    If any are, it adds a warning to `warnings`. A game's prompts are not compared, since its rows can differ in more
    than their prompts. So with a game, it returns None in place of 0.
    """
    compared = [(_normalised(p.row), p) for p in held_out if not job.environments[p.env].has_game]
    unseen = {text for text, _ in compared}
    for spec in job.environments.values() if unseen else ():
        unseen.difference_update(map(_normalised, spec.dataset.rows))
    seen = [prompt for text, prompt in compared if text not in unseen]
    earlier = _count_before_resume(job) if job.resume and compared else 0
    if earlier > len(seen):
        where = "were in the training set before this resume"
    elif seen:
        where = f"are also in the training set (the first is {seen[0].row.place})"
    else:
        return 0 if len(compared) == len(held_out) else None
    found = max(earlier, len(seen))
    warnings.append(f"eval.dataset: {found} of {len(held_out)} prompts {where}, so accuracy on them is not held out")
    return found


def _count_before_resume(job: Job) -> int:
    """Returns the largest count that an evaluation of the same prompts has, up to the checkpoint that is resumed."""
    usable = [step for step in checkpoints.saved(job.out) if job.from_step is None or step <= job.from_step]
    if not any(usable):
        return 0  # the run starts again from the untrained model
    reader = StoredRun(job.out)._verified("resumed")
    prompts, settings = evaluation_prompts(job.config_fingerprint.read()["settings"]), evaluation_settings(reader)
    evals = rows(reader, f"from evals where step <= {max(usable):d}")
    same = (row for row in evals if evaluation_prompts(settings[row["step"]]) == prompts)
    return max((count(row.get("in_training")) or 0 for row in same), default=0)


def _normalised(row: Row) -> str:
    """Returns a prompt's words, without regard to case or spacing."""
    text = row.prompt if isinstance(row.prompt, str) else " ".join(message["content"] for message in row.prompt)
    return " ".join(text.casefold().split())
