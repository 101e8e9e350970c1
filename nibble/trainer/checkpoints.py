"""Where checkpoints go, and which of them may be deleted."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from nibble.core.ledger import disk
from nibble.core.permissions import follow_umask
from nibble.detect.state_file import StateFile
from nibble.trainer.job import Job

# These are in a checkpoint's folder, beside the model.
STATE = "training"  # the optimiser and the critic, as `learner/state_files.py` writes them
POSITION = "training/position.json"  # the run's position in its data
BY_TIME = "by-time"  # an empty file, in one that was saved only because of `schedule.checkpoint_minutes`

# Checkpoints that are kept, beyond the usual number, until the monitor has cleared them. It clears a step five steps
# late where there are canaries, and reads a few steps behind the trainer.
_UNCLEARED = 12
_SUSPECT = 5  # more, from before the steps at which a future alarm could still begin


def folder(out: Path, step: int) -> Path:
    return out / "checkpoints" / f"step-{step:06d}"


def snapshot(out: Path, step: int) -> Path:
    """Returns the folder that keeps the weights of `step` while they are evaluated, so that a resume can finish."""
    return out / "checkpoints" / f".evaluating-{step:06d}"


def is_snapshot(folder: Path) -> bool:
    return folder.name.startswith(".evaluating-")


def digest(folder: Path) -> str:
    """Returns one SHA-256 over the names and contents of a folder's files."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    listing = "".join(f"{disk.digest(path)} {path.relative_to(folder)}\n" for path in files)
    return hashlib.sha256(listing.encode()).hexdigest()


def remove_snapshots(out: Path) -> None:
    for path in (out / "checkpoints").glob("*.evaluating-*"):
        shutil.rmtree(path)


def saved(out: Path) -> dict[int, Path]:
    """Returns the folders of the run's checkpoints by step, oldest first."""
    found = ((path.name.removeprefix("step-"), path) for path in (out / "checkpoints").glob("step-*"))
    return dict(sorted((int(digits), path) for digits, path in found if digits.isdigit()))


def newest(out: Path, up_to: int | None = None) -> tuple[int, Path | None]:
    """Returns the step and folder of the newest checkpoint that is not after `up_to`, or (0, None) if there is none."""
    return max((pair for pair in saved(out).items() if up_to is None or pair[0] <= up_to), default=(0, None))


@contextlib.contextmanager
def writing(final: Path) -> Iterator[Path]:
    """Yields a folder to save in, then renames it to `final`, which is whole or absent even after a power cut."""
    unfinished = draft(final)
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        yield unfinished
        follow_umask(unfinished)
        for path in [*unfinished.rglob("*"), unfinished]:
            disk.sync(path)
        unfinished.rename(final)
        disk.sync(final.parent)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def draft(final: Path) -> Path:
    """Returns the folder in which a checkpoint is written before it gets its final name."""
    return final.with_name(f".{final.name}")


def delete_old(job: Job, *, live: bool) -> None:
    """Deletes the job's checkpoints that are no longer needed, and any that were left half written.

    It keeps the newest `schedule.keep_checkpoints`, and any that an alarm names as the one to go back to. While the run
    is `live`, it also keeps a few that the next alarm could name: from steps that the monitor has not judged, and from
    before a suspect step. A checkpoint that was saved only because of `schedule.checkpoint_minutes` does not count
    toward the number to keep.
    """
    out, monitor = job.out, StateFile(job.out).read()
    folders = saved(out)
    counted = [path for path in folders.values() if not (path / BY_TIME).exists()]
    kept = {*counted[-job.settings.schedule.keep_checkpoints :], *list(folders.values())[-1:]}
    kept |= {out / alarm.checkpoint for alarm in monitor.alarms if alarm.checkpoint and alarm.posterior}
    if live and job.monitored:
        for alarm in (alarm for alarm in monitor.alarms if alarm.posterior):  # the monitor may not yet know of this one
            kept |= set([path for step, path in folders.items() if step < alarm.since_step][-1:])
        clean = max((step for step in folders if step <= monitor.clean_step), default=0)
        kept |= set([path for step, path in folders.items() if step >= clean][:_UNCLEARED])
        before = (max((step for step in folders if step < bad), default=0) for bad in monitor.suspect_steps)
        kept |= {folders[step] for step in list(dict.fromkeys(before))[:_SUSPECT] if step in folders}
    unfinished = (out / "checkpoints").glob(".step-*")  # from a learner that was killed while it saved
    for path in {*folders.values(), *unfinished} - kept:
        shutil.rmtree(path)
