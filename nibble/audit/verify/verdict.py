"""The verdict on a run: whether it is intact and sealed, who signed it, and what it holds."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.compute as pc

from nibble.audit.archive import is_archive_name
from nibble.audit.location import Location
from nibble.audit.verify.summary import summarize
from nibble.core.ledger import disk, layout, trust
from nibble.core.ledger.columns import Kind
from nibble.core.ledger.inspection import Inspection, OnBatch, inspect
from nibble.core.ledger.layout import CHECKPOINT, DamageError
from nibble.core.ledger.notes import PublicKey
from nibble.core.ledger.reader import Reader, read_file
from nibble.core.outcomes import Outcome
from nibble.core.terminal import one_line


@dataclass(frozen=True)
class Period:
    """A stretch of a run under one pair of fingerprints."""

    config: str
    env: str
    partial: bool
    first_step: int | None


@dataclass(frozen=True)
class Verdict:
    """Where the history itself cannot be trusted, all but `problems` is empty."""

    problems: list[str]  # each is `file: cause`
    sealed: bool = False
    status: str | None = None  # "open", or the seal's
    run: str | None = None
    signer: str | None = None
    signer_checked: bool = False
    deep: bool = False
    entries: int = 0
    root: str | None = None
    extends: str | None = None  # the earlier copy that this one was found to go on from
    withheld: bool = False
    imported: bool = False
    config: str | None = None
    env: str | None = None
    partial: bool = False
    changed: bool = False
    fingerprints: list[Period] = field(default_factory=list)
    rollouts: int = 0
    outcomes: dict[str, int] = field(default_factory=dict)
    checkpoint_files: int | None = None  # how many matched, if they were checked
    notes: list[str] = field(default_factory=list)  # worth knowing, and no failure

    @property
    def intact(self) -> bool:
        return not self.problems

    @property
    def ok(self) -> bool:
        return self.intact and self.sealed

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return summarize(self)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "intact": self.intact, **dataclasses.asdict(self)}


def periods(history: trust.History) -> list[Period]:
    """A resume that changed nothing adds no period."""
    found: list[Period] = []
    for session in history.sessions:
        config, env = session.opening.config, session.opening.env
        period = Period(config.digest, env.digest, config.partial or env.partial, session.first_step)
        if not found or (found[-1].config, found[-1].env) != (period.config, period.env):
            found.append(period)
        elif found[-1].first_step is None:
            found[-1] = period
    return found


def verify(
    location: Location,
    key: PublicKey | None,
    since: Path | None,
    *,
    deep: bool,
    checkpoints: bool,
    progress: OnBatch | None,
) -> Verdict:
    earlier = None if since is None else _earlier_checkpoint(since)
    try:
        found = inspect(location.ledger, deep=deep, progress=progress)
    except DamageError as damage:  # of an archive
        return Verdict(_sentences([damage]))
    if found.reader is None:
        return Verdict(_sentences(found.problems))
    history, problems, notes = found.reader.history, list(found.problems), []
    if found.ignored:
        notes.append(f"ignored, as no checkpoint covers them: {_some(found.ignored)}")
    signer_checked, extends, matched = False, None, None
    try:
        if key:
            trust.check_signer(history, key)
            signer_checked = True
        if earlier is not None:
            trust.check_extends(history, earlier, f"the earlier {CHECKPOINT} ({since})")
            extends = str(since)
    except DamageError as damage:
        problems.append(damage)
    if checkpoints and not found.problems:
        matched = _check_checkpoints(found.reader, location.run_folder, problems, notes)
    checks = {"signer_checked": signer_checked, "deep": deep, "extends": extends, "checkpoint_files": matched}
    return verdict_of(found, problems=_sentences(problems), notes=[one_line(note) for note in notes], **checks)


def verdict_of(found: Inspection, **checks: Any) -> Verdict:
    """For a run whose history could be trusted. `checks` are the fields that say what else was checked."""
    assert found.reader is not None
    history = found.reader.history
    stretches = periods(history)
    outcomes = history.totals.outcomes
    checks.setdefault("problems", _sentences(found.problems))
    return Verdict(
        **checks,
        sealed=found.sealed,
        status=history.seal.status if history.seal and found.sealed else "open",
        run=history.start.run,
        signer=history.start.key,
        entries=history.tree.size,
        root=history.tree.root.hex(),
        withheld=found.reader.disclosure is not None,
        imported=history.start.imported,
        config=stretches[-1].config,
        env=stretches[-1].env,
        partial=any(period.partial for period in stretches),
        changed=len(stretches) > 1,
        fingerprints=stretches,
        rollouts=history.totals.records.get(Kind.ROLLOUT, 0),
        outcomes={outcome.value: outcomes[outcome] for outcome in Outcome if outcome in outcomes},
    )


def _earlier_checkpoint(since: Path) -> bytes:
    """Of an earlier copy only the signed checkpoint matters, so that file alone will do."""
    if since.is_file() and not is_archive_name(since):
        return read_file(since.resolve(), str(since), layout.MAX_NOTE_BYTES)
    copy = Location(since)
    return read_file(copy.ledger / CHECKPOINT, f"{since}: {CHECKPOINT}", layout.MAX_NOTE_BYTES)


def _check_checkpoints(reader: Reader, folder: Path | None, problems: list[DamageError], notes: list[str]) -> int:
    recorded: dict[str, object] = {}  # a file that was saved twice is held to its later digest
    for stored in reader.batches:
        if Kind.CHECKPOINT in stored.batch.counts.records:
            rows = reader.facts(stored).filter(pc.field("kind") == Kind.CHECKPOINT.value).to_pylist()
            recorded |= {row.get("name") or "": row.get("sha256") for row in rows}
    matched, absent = 0, []
    for name, digest in recorded.items():
        path = PurePosixPath(name)
        try:
            if path.is_absolute() or ".." in path.parts or "\0" in name:
                problems.append(DamageError(name, "is recorded with a path that leaves the run's folder"))
            elif folder is None or not (folder / path).is_file():
                absent.append(name)
            elif disk.digest(folder / path) != digest:
                problems.append(DamageError(name, "was changed: its SHA-256 is not the one that was recorded"))
            else:
                matched += 1
        except OSError as error:
            problems.append(DamageError(name, f"cannot be read: {error.strerror}"))
    if absent:
        notes.append(f"checkpoint files that are recorded but not here: {_some(absent)}")
    return matched


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _sentences(problems: list[DamageError]) -> list[str]:
    return [one_line(str(problem)) for problem in problems]
