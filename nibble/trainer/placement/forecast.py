"""Estimates a whole run's hours, cost and disk space from its plan, for `nibble plan`."""

from dataclasses import asdict, dataclass
from typing import Any

from nibble.audit.account import counted
from nibble.audit.report.summary import duration
from nibble.config.machine import Machine
from nibble.config.settings import Settings
from nibble.config.shape import Shape
from nibble.trainer.placement.disk_space import disk_need
from nibble.trainer.placement.plan import Plan
from nibble.trainer.placement.speed import expected_share
from nibble.trainer.placement.update_time import update_seconds


@dataclass(frozen=True)
class Forecast:
    updates: int
    hours: float  # if the mean answer is a quarter of its limit, or all of it with `sampling.ignore_eos`
    hours_at_limit: float  # if every answer runs to the limit
    gpu_hours: float
    cost: float  # dollars
    cost_at_limit: float
    disk_bytes: float
    checkpoint_bytes: float
    assumptions: tuple[str, ...]
    disk_parts: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if not self.hours:
            return "The run's time, cost and disk space cannot be estimated, since the model's size is not known."
        cost = (
            f"about ${self.cost:,.2f} for {self.gpu_hours:,.1f} GPU-hours, or ${self.cost_at_limit:,.2f} at the limit"
        )
        lines = [
            f"Time      about {duration(self.hours * 3600)} for {counted(self.updates, 'update')}, or "
            f"{duration(self.hours_at_limit * 3600)} if every answer runs to the limit",
            f"Cost      {cost if self.gpu_hours else 'no GPUs are used'}",
            f"Disk      {self.disk_parts}",
            "",
            *(f"- {assumption}" for assumption in self.assumptions),
        ]
        return "\n".join(lines)


def forecast(shape: Shape, s: Settings, plan: Plan, machine: Machine, notes: list[str]) -> Forecast:
    """Returns the estimates for a run with these settings and this plan. `notes` are further assumptions to show."""
    seconds = (update_seconds(shape, s, plan, machine, share) for share in (expected_share(s), 1.0))
    hours, at_limit = (s.schedule.updates * each / 3600 for each in seconds)
    need, hourly = disk_need(shape, s, plan, machine), plan.gpus * s.cost.gpu_hour
    mean = expected_share(s) * min(s.sampling.max_new_tokens, plan.longest)
    speed = "The speed is that of one recent server CPU, and an older one takes several times as long."
    if plan.gpus:
        speed = f"The speed is a rough model of vLLM on this card, at ${s.cost.gpu_hour:.2f} an hour (cost.gpu_hour)."
    assumptions = (
        f"Answers are taken to average {mean:,.0f} tokens. Loading, grading, tools, evaluations and saving are not "
        "counted.",
        speed,
        *notes,
    )
    return Forecast(
        updates=s.schedule.updates,
        hours=hours,
        hours_at_limit=at_limit,
        gpu_hours=hours * plan.gpus,
        cost=hours * hourly,
        cost_at_limit=at_limit * hourly,
        disk_bytes=need.total,
        checkpoint_bytes=need.checkpoint,
        assumptions=assumptions,
        disk_parts=str(need),
    )
