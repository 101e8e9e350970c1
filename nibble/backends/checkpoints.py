"""Where checkpoints go, and which of them may be deleted."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from nibble.core.ledger import disk
from nibble.detect.board import Posted

# In a checkpoint's folder, beside the model.
STATE = "training"  # a distributed checkpoint of torch's
POSITION = "training/position.json"  # in the data

_SPARE = 5  # checkpoints that are kept, beyond the usual number, while the monitor has not cleared them


def folder(out: Path, step: int) -> Path:
    return out / "checkpoints" / f"step-{step:06d}"


def snapshot(out: Path, step: int) -> Path:
    """Returns where weights are kept while they are being evaluated, in case the run stops before that is done."""
    return out / "checkpoints" / f".evaluating-{step:06d}"


def is_snapshot(folder: Path) -> bool:
    return folder.name.startswith(".evaluating-")


def remove_snapshots(out: Path) -> None:
    for path in (out / "checkpoints").glob("*.evaluating-*"):
        shutil.rmtree(path)


def saved(out: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = ((path.name.removeprefix("step-"), path) for path in (out / "checkpoints").glob("step-*"))
    return dict(sorted((int(digits), path) for digits, path in found if digits.isdigit()))


@contextlib.contextmanager
def writing(final: Path) -> Iterator[Path]:
    """A folder to save in. The checkpoint is whole or absent, even after a power cut."""
    unfinished = draft(final)
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        yield unfinished
        for path in [*unfinished.rglob("*"), unfinished]:
            disk.sync_folder(path)  # which syncs a file as well
        unfinished.rename(final)
        disk.sync_folder(final.parent)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def draft(final: Path) -> Path:
    return final.with_name(f".{final.name}")


def clean_up(out: Path, keep: int, monitor: Posted | None, *, live: bool) -> None:
    """Keeps the newest, those that an alarm says to roll back to, and those that the next alarm might."""
    folders = saved(out)
    kept = set(list(folders.values())[-keep:])
    if monitor is not None:
        kept |= {out / alarm.checkpoint for alarm in monitor.alarms if alarm.checkpoint and alarm.posterior}
    if monitor is not None and live:
        clean = max((step for step in folders if step <= monitor.clean_step), default=0)
        kept |= set([path for step, path in folders.items() if step >= clean][:_SPARE])
    unfinished = (out / "checkpoints").glob(".step-*")  # from a learner that was killed while it saved
    for path in {*folders.values(), *unfinished} - kept:
        shutil.rmtree(path)
