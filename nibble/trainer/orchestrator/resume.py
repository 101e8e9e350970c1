"""Finds where a run goes on from, after a stop or a crash."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from nibble.api.run import Run
from nibble.core.errors import NibbleError
from nibble.core.ledger import disk
from nibble.trainer import checkpoints
from nibble.trainer.checkpoints import POSITION
from nibble.trainer.orchestrator.scheduler import Position


@dataclass(frozen=True)
class ResumePoint:
    """What a loop starts from."""

    position: Position = field(default_factory=Position)
    checkpoint: Path | None = None
    recorded: bool = True  # whether the ledger has that checkpoint's digests
    evaluated: int = -1
    group_offset: int = 0  # in the ledger, so that a prompt that is drawn again has a new `group_id`
    again: bool = False  # the ledger holds an earlier attempt
    earlier: int | None = None  # a version before the checkpoint's, whose evaluation a stop or a crash cut off

    def first_weights(self, out: Path) -> Path | None:
        """Returns the folder that the learner is to start from, or None for the untrained model."""
        if self.earlier is None:
            return self.checkpoint
        return checkpoints.snapshot(out, self.earlier) if self.earlier else None


def find_resume_point(out: Path, evaluates: bool = False) -> ResumePoint:
    """The newest checkpoint, checked against the ledger. With none, the start.

    `evaluates` says whether the run has held-out prompts.
    """
    run = Run(out)
    step, folder = max(checkpoints.saved(out).items(), default=(0, None))
    position, recorded = Position(), True
    if folder is not None:
        digests = run.sql(f"select path, arg_max(sha256, time) from checkpoints where step = {step} group by 1")
        for name, digest in [(f"{folder.relative_to(out)}/{POSITION}", None), *digests.to_numpy().tolist()]:
            if not (out / name).is_file() or digest not in (None, disk.digest(out / name)):
                raise NibbleError(f"{out / name} is missing or has changed; remove {folder} to go on from before it")
        saved = json.loads((folder / POSITION).read_text())
        position = Position(saved["updates"], saved["admitted"], tuple(saved["pending"]))
        recorded = len(digests) > 0
    [[evaluated, next_group]] = (
        run.sql(
            f"""select (select coalesce(max(step), -1) from evals where step <= {step}),
            (select coalesce(max(group_id), -1) + 1 from rollouts)"""
        )
        .to_numpy()
        .tolist()
    )
    offset = next_group - min(position.pending, default=position.admitted)
    earlier = _cut_off_evaluation(run, out, range(evaluated + 1, step)) if evaluates else None
    return ResumePoint(position, folder, recorded, evaluated, max(0, offset), again=True, earlier=earlier)


def _cut_off_evaluation(run: Run, out: Path, unevaluated: range) -> int | None:
    """Returns the version, among these, whose weights were kept for an evaluation that did not end."""
    if 0 in unevaluated:
        return 0
    recorded = run.sql("select step, arg_max(message, time) from events where kind = 'snapshot' group by 1 order by 1")
    for version, digest in recorded.to_numpy().tolist():
        if version in unevaluated and (folder := checkpoints.snapshot(out, version)).is_dir():
            if checkpoints.digest(folder) != digest:
                raise NibbleError(f"{folder} has changed; remove it to go on without the evaluation of step {version}")
            return int(version)
    return None
