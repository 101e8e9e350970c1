"""Finds the checkpoint that a run goes on from after a stop or a crash, and checks it against the ledger."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nibble.audit.stored_run import StoredRun
from nibble.audit.verify.weights import compare_files, recorded_files
from nibble.core.errors import NibbleError
from nibble.core.ledger import disk
from nibble.trainer import checkpoints
from nibble.trainer.checkpoints import POSITION
from nibble.trainer.orchestrator.scheduler import Position


@dataclass(frozen=True)
class ResumePoint:
    """Where the update loop starts. The defaults are those of a new run."""

    position: Position = field(default_factory=Position)
    checkpoint: Path | None = None
    recorded: bool = True  # whether the ledger has that checkpoint's digests
    evaluated: int = -1  # the newest version whose evaluation finished
    group_offset: int = 0  # added to group ids in the ledger, so that a prompt which is drawn again has a new id
    rewinds: bool = False  # the ledger holds an earlier attempt, whose later steps are undone
    unevaluated: int | None = None  # a version before the checkpoint's, whose evaluation a stop or a crash cut off
    versions: Mapping[str, int] = field(default_factory=dict)  # for a server, the updates that each policy has had

    def first_weights(self, out: Path) -> Path | None:
        """Returns the folder that the learner is to start from, or None for the untrained model.

        That is the checkpoint, unless an evaluation was cut off: then the older weights that it needs come first.
        """
        if self.unevaluated is None:
            return self.checkpoint
        return checkpoints.snapshot(out, self.unevaluated) if self.unevaluated else None


def find_resume_point(out: Path, evaluates: bool = False, from_step: int | None = None) -> ResumePoint:
    """Returns where the run in `out` is to go on: from its newest checkpoint, or from the start if it has none.

    `evaluates` says whether the run has held-out prompts. Checkpoints after `from_step` are passed over. Raises
    `NibbleError` if the saved files differ from those that the ledger recorded.
    """
    run = StoredRun(out)
    step, folder = checkpoints.newest(out, from_step)
    saved, recorded = _read_checked(run, step, folder) if folder else (asdict(Position()), True)
    position = Position(saved["updates"], saved["admitted"], tuple(saved["pending"]))
    query = f"""select (select coalesce(max(step), -1) from evals where step <= {step}),
        (select coalesce(max(group_id), -1) + 1 from rollouts)"""
    [[evaluated, next_group]] = run.sql(query).to_numpy().tolist()
    return ResumePoint(
        position=position,
        checkpoint=folder,
        recorded=recorded,
        evaluated=evaluated,
        group_offset=max(0, next_group - min(position.pending, default=position.admitted)),
        rewinds=True,
        unevaluated=_cut_off_evaluation(run, range(evaluated + 1, step)) if evaluates else None,
        versions=saved.get("versions", {}),
    )


def _read_checked(run: StoredRun, step: int, folder: Path) -> tuple[dict[str, Any], bool]:
    """Returns the position in the data that a checkpoint holds, and whether the ledger has its files' digests.

    The ledger lacks them if the run crashed just after saving. Raises `NibbleError` if the position's file is missing,
    or if the ledger has digests and the folder's files differ from them.
    """
    files = recorded_files(run._verified("resumed"))
    digests = {name: record.facts.get("sha256") for name, record in files.items() if record.facts["step"] == step}
    if not digests and run.sql(f"from steps where step = {step}").empty:
        raise NibbleError(f"{folder} is from an update that the run undid or never made; move it away")
    position = folder / POSITION
    saved = position.read_bytes() if position.is_file() else b""  # read once, so that what is checked is what is used

    def digest_of(path: Path) -> str:
        return hashlib.sha256(saved).hexdigest() if path == position else disk.digest(path)

    found = compare_files(run.path, digests, {f"checkpoints/{folder.name}"} if digests else set(), digest_of)
    missing = [
        f"{path} is missing or empty" for path in [run.path / name for name in found.absent] + [position] * (not saved)
    ]
    if damage := missing + [f"{run.path / problem.file} {problem.cause}" for problem in found.problems]:
        raise NibbleError(f"{damage[0]}; undo that, or remove {folder} to go on from before it")
    return json.loads(saved), bool(digests)


def _cut_off_evaluation(run: StoredRun, unevaluated: range) -> int | None:
    """Returns the first version in `unevaluated` whose weights are still there to evaluate, or None.

    Version 0, the untrained model, always is. Raises `NibbleError` if the saved weights have changed.
    """
    if 0 in unevaluated:
        return 0
    recorded = run.sql("select step, arg_max(message, time) from events where kind = 'snapshot' group by 1 order by 1")
    for version, digest in recorded.to_numpy().tolist():
        if version in unevaluated and (folder := checkpoints.snapshot(run.path, version)).is_dir():
            if checkpoints.digest(folder) != digest:
                raise NibbleError(f"{folder} has changed; remove it to go on without the evaluation of step {version}")
            return int(version)
    return None
