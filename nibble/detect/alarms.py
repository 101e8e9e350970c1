"""What the monitor tells: where a run went bad, since when, why, at what cost, and where to roll back to."""

from dataclasses import dataclass
from enum import StrEnum


class AlarmKind(StrEnum):
    FAILURES = "failures"
    GRADER = "grader"
    SILENCE = "silence"
    HACKING = "hacking"


@dataclass(frozen=True)
class Alarm:
    """A row of the `alarms` table, or of `warnings`."""

    step: int  # at which it was raised
    scope: str
    since_step: int  # the likeliest first bad step
    posterior: float | None  # None for a rule of thumb, which claims no probability
    cause: str
    kind: str
    entry: int  # of the ledger, on reading which it was raised
    active: bool = True
    until_step: int | None = None  # the last bad step so far
    updates: int | None = None
    rollouts: int | None = None  # in the scope, over those steps
    failed: int | None = None
    checkpoint: str | None = None  # the last one before `since_step`, from the run's folder

    @property
    def pollutes(self) -> bool:
        """Whether training on would learn from a broken environment."""
        return self.active and self.posterior is not None

    def __str__(self) -> str:
        if self.kind == AlarmKind.HACKING:
            return f"warning at step {self.step} in {self.scope}: {self.cause}"
        if self.posterior is None:
            return f"ALARM after step {self.step}: {self.cause}"
        sure = "over 99.99%" if self.posterior > 0.9999 else f"{self.posterior:.2%}"
        failed = "" if self.failed is None else f", of which {self.failed:,} failed"
        back = self.checkpoint or f"the start: no checkpoint is from before step {self.since_step}"
        return (
            f"ALARM at step {self.step} in {self.scope}, bad since step {self.since_step} (probability {sure})\n"
            f"  cause     {self.cause}\n"
            f"  damage    {self.updates:,} {'update' if self.updates == 1 else 'updates'}, "
            f"{self.rollouts:,} rollouts{failed}\n"
            f"  roll back to {back}"
        )
