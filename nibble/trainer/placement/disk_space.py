"""Estimates the disk space that a run will take, and checks before launch that it has that much."""

import math
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from nibble.config.machine import Machine
from nibble.config.settings import Schedule, Settings
from nibble.config.shape import Shape
from nibble.trainer.placement.memory import trained_parameters
from nibble.trainer.placement.plan import Plan, size_in_words
from nibble.trainer.placement.speed import expected_share
from nibble.trainer.placement.update_time import update_seconds

_TOKEN_BYTES, _ROLLOUT_BYTES = 8, 250  # in the ledger, compressed: a token's id, log-probability and text; all else
_UNJUDGED_UPDATES = 8  # checkpoints stay until the monitor has cleared their steps, which takes about this long


@dataclass(frozen=True)
class DiskNeed:
    checkpoint: float  # the bytes of one
    checkpoints: int  # the most that are sure to be on disk at once, with the one that is being written
    held_back: int  # more, which wait for the monitor
    by_time: int  # more again, which `schedule.checkpoint_minutes` calls for if the run is as slow as estimated
    besides: float  # a LoRA run's merged model, and weights on their way to the engines
    snapshot: float  # weights that are saved if the learner goes on while they are evaluated
    ledger: float

    @property
    def most_checkpoints(self) -> int:
        return self.checkpoints + self.held_back + self.by_time

    @property
    def least(self) -> float:
        """The bytes without which the run cannot reach its end."""
        return self.checkpoint * self.checkpoints + self.besides

    @property
    def total(self) -> float:
        return self.checkpoint * self.most_checkpoints + self.besides + self.snapshot + self.ledger

    def __str__(self) -> str:
        count, other = self.most_checkpoints, self.besides + self.snapshot
        parts = [f"{count} checkpoint{'s' * (count != 1)} of {size_in_words(self.checkpoint)}"]
        parts += [f"{size_in_words(other)} of other weights"] if other else []
        return f"about {size_in_words(self.total)}: {', '.join(parts)} and a ledger of {size_in_words(self.ledger)}"


def disk_need(shape: Shape, s: Settings, plan: Plan, machine: Machine) -> DiskNeed:
    """Returns what a whole run with these settings keeps on disk at its fullest."""
    trained, schedule = trained_parameters(shape, s), s.schedule
    # The weights and AdamW's two moments are fp32. An adapter is saved twice: for peft, and with the optimiser.
    checkpoint = trained * (12 * (2 if s.algorithm == "ppo" else 1) + (4 if s.lora.rank else 0))
    share = expected_share(s)
    kept, held_back, by_time = checkpoint_counts(schedule, update_seconds(shape, s, plan, machine, share))
    has_snapshot = (s.eval.every or schedule.updates) < schedule.updates and not plan.needs_learner(s.lora.rank)
    in_transit = (2 if plan.bf16 else 4) * shape.parameters if plan.transfer == "files" else 0
    if plan.transfer == "adapters":  # older ones stay for the answers that began with them
        in_transit = 4 * trained * min(schedule.max_staleness + 3, schedule.updates + 1)
    rollouts = schedule.updates * s.batch.prompts * s.batch.answers_per_prompt
    return DiskNeed(
        checkpoint=checkpoint,
        checkpoints=kept,
        held_back=held_back,
        by_time=by_time,
        besides=in_transit + (4 * shape.parameters if s.lora.rank else 0),
        snapshot=(checkpoint if s.lora.rank else 4 * trained) if has_snapshot else 0,
        ledger=rollouts * (_ROLLOUT_BYTES + _TOKEN_BYTES * share * min(s.sampling.max_new_tokens, plan.longest)),
    )


def checkpoint_counts(schedule: Schedule, seconds: float) -> tuple[int, int, int]:
    """Returns `DiskNeed`'s three counts of checkpoints, for a run whose updates take `seconds` each."""
    every = min(schedule.checkpoint_every, schedule.updates)
    saves = math.ceil(schedule.updates / every)
    kept = min(saves, schedule.keep_checkpoints + 1)
    by_count = max(kept, min(saves, _unjudged(every)))
    if every * seconds < 60 * schedule.checkpoint_minutes or every == 1:
        return kept, by_count - kept, 0

    # The trainer also saves when one more update would use up the minutes. Such a checkpoint does not count toward
    # `keep_checkpoints`, so those that wait for the monitor come on top of the ones that are kept.
    apart = max(1, math.ceil(60 * schedule.checkpoint_minutes / seconds) - 1)
    stretches, rest = divmod(schedule.updates, every)
    all_saves = stretches * math.ceil(every / apart) + math.ceil(rest / apart)
    return kept, by_count - kept, min(all_saves, kept - 1 + _unjudged(apart)) - by_count


def _unjudged(apart: int) -> int:
    """Returns how many checkpoints wait for the monitor, with the last cleared one and the one being written."""
    return math.ceil(_UNJUDGED_UPDATES / apart) + 2


def free_bytes(out: Path) -> int | None:
    """Returns the free space where a run in `out` would save its checkpoints, or None if the system does not say."""
    folder = out / "checkpoints"  # which may be a link to another disk
    try:
        usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path)))  # noqa: PTH110
    except OSError:
        return None
    return usage.free if usage.total else None  # some network file systems report no size at all


def shortage(need: DiskNeed, out: Path, *, resuming: bool) -> tuple[bool, str] | None:
    """Returns None if the run has room. If not, returns whether it must be refused, and a message with the fix.

    A resume is never refused, and the checkpoints that it has already count as room.
    """
    if (free := free_bytes(out)) is None:
        return None
    saved = len(list((out / "checkpoints").glob("step-*"))) if resuming else 0
    if free + need.checkpoint * min(saved, need.most_checkpoints - 1) >= need.total:
        return None
    if refused := not resuming and free < need.least:
        need = replace(need, held_back=0, by_time=0, snapshot=0)  # these played no part in the refusal
    fewer = ", lower schedule.keep_checkpoints" if need.checkpoints > 2 else ""
    fewer += ", raise schedule.checkpoint_minutes" if need.by_time else ""
    message = (
        f"its disk has {size_in_words(free)} free, and the run needs {need}; make room{fewer}, or use another disk"
    )
    return refused, message
