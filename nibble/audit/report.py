"""A run's summary: hours, cost and accuracy, read from its ledger."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nibble.core.terminal import plain
from nibble.detect import Alarm, savings
from nibble.detect.replay import Replay

if TYPE_CHECKING:
    from nibble.audit.run import Run

_GPU_HOUR = 2.50  # dollars, for a run whose settings give no price


@dataclass(frozen=True)
class Evaluation:
    step: int
    samples: int
    accuracy: float | None  # None when every answer failed
    accuracy_low: float | None
    accuracy_high: float | None
    failed: int

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Evaluation":
        shares = [number(row.get(name)) for name in ("accuracy", "accuracy_low", "accuracy_high")]
        return cls(
            int(row["step"]),
            int(row["samples"]),
            shares[0],
            shares[1],
            shares[2],
            int(number(row.get("failed")) or 0),
        )

    def __str__(self) -> str:
        when = f"after update {self.step}" if self.step else "before training"
        text = "none" if self.accuracy is None else f"{self.accuracy:.1%}"
        text += f" {when} ("
        if self.accuracy_low is not None and self.accuracy_high is not None:
            text += f"95% interval {self.accuracy_low:.1%} to {self.accuracy_high:.1%}; "
        return f"{text}{self.samples:,} answers" + (
            f", and {self.failed:,} that failed)" if self.failed else ")"
        )


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or take its fields, `to_dict()` or `to_json()`."""

    path: str
    status: str
    reason: str | None
    model: str | None
    updates: int
    hours: float
    gpu_hours: float | None  # None when the settings do not say how many GPUs ran
    cost: float | None  # dollars
    gpu_hour: float  # the price assumed
    rollouts: int
    outcomes: dict[str, int]
    first_reward: float | None  # the mean of the first step that has rewards
    last_reward: float | None
    evals: list[Evaluation]
    alarms: list[Alarm]
    spend_avoided: float | None  # dollars, by the first alarm; None without one, or without `gpus`
    hours_without_alarm: float  # assumed, as is the next
    recovery_hours: float

    @property
    def accuracy(self) -> float | None:
        """Of the latest evaluation."""
        return self.evals[-1].accuracy if self.evals else None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"accuracy": self.accuracy}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        status = self.status + (f": {self.reason}" if self.reason else "")
        outcomes = ", ".join(f"{count:,} {name}" for name, count in self.outcomes.items())
        lines = [
            ("run", self.path),
            ("status", status),
            *([("model", self.model)] if self.model else []),
            ("updates", f"{self.updates:,}"),
            ("time", f"{duration(self.hours * 3600)} ({self.hours:.2f} hours)"),
            ("cost", self._cost()),
            ("rollouts", f"{self.rollouts:,}" + (f": {outcomes}" if outcomes else "")),
        ]
        if self.first_reward is not None:
            lines.append(
                ("reward", f"{self.first_reward:.3f} at the first step, {self.last_reward:.3f} at the last")
            )
        ends = self.evals[:1] + self.evals[1:][-1:]
        lines += [("accuracy", str(evaluation)) for evaluation in ends] or [("accuracy", "not evaluated")]
        lines += [("alarm", str(alarm).replace("\n", "\n" + " " * 8)) for alarm in self.alarms]
        if self.spend_avoided:
            assumed = (
                f"{self.hours_without_alarm:g} hours to notice unaided, {self.recovery_hours:g} to recover"
            )
            lines.append(("avoided", f"${self.spend_avoided:,.2f}, assuming {assumed}, and that price"))
        return "\n".join(f"{name:<9} {plain(text)}" for name, text in lines)

    def _cost(self) -> str:
        if self.gpu_hours is None:
            return "unknown: the run's settings have no `gpus`"
        return f"${self.cost:,.2f} ({self.gpu_hours:,.2f} GPU-hours at ${self.gpu_hour:.2f})"


def build_report(
    run: "Run", gpu_hour: float | None, hours_without_alarm: float, recovery_hours: float
) -> Report:
    config = run.config
    hours = (run.last_commit - run.started).total_seconds() / 3600
    gpus, price = number(setting(config, "gpus")), number(setting(config, "cost", "gpu_hour"))
    price = next(given for given in (gpu_hour, price, _GPU_HOUR) if given is not None)
    replay = Replay(run._verified("reported on"), text=False)
    replay.catch_up()
    to_alarm = _hours_to_first_alarm(run) if replay.alarms() else None
    avoided = savings(gpus or 0, price, hours_without_alarm, to_alarm or 0, recovery_hours)
    model = setting(config, "model", "id") or setting(config, "model")
    counts = run.sql("select outcome, count(*) as n from rollouts group by 1 order by 2 desc, 1")
    outcomes = {str(name): int(n) for name, n in zip(counts["outcome"], counts["n"], strict=True)}
    means = list(
        run.sql("select avg(reward) as m from rollouts where reward is not null group by step order by step")[
            "m"
        ]
    )
    evals = run.sql("select * from evals order by step").to_dict("records")
    return Report(
        path=str(run.path),
        status=run.status,
        reason=run.reason,
        model=model if isinstance(model, str) else None,
        updates=int(run.sql("select count(*) as n from steps")["n"][0]),
        hours=hours,
        gpu_hours=None if gpus is None else gpus * hours,
        cost=None if gpus is None else gpus * hours * price,
        gpu_hour=price,
        rollouts=sum(outcomes.values()),
        outcomes=outcomes,
        first_reward=number(means[0]) if means else None,
        last_reward=number(means[-1]) if means else None,
        evals=[Evaluation.from_row({str(name): value for name, value in row.items()}) for row in evals],
        alarms=replay.alarms(),
        spend_avoided=None if gpus is None or to_alarm is None else avoided,
        hours_without_alarm=hours_without_alarm,
        recovery_hours=recovery_hours,
    )


def _hours_to_first_alarm(run: "Run") -> float | None:
    found = run.sql(
        """select epoch(a.time - (select min(time) from rollouts where step >= a.since_step)) / 3600 as hours
        from alarms a where posterior is not null order by time limit 1"""
    )
    return max(0.0, number(found["hours"][0]) or 0.0) if len(found) else None


def setting(config: Any, *path: str) -> Any:
    """A nested setting, or None. A recorded loop's settings can have any shape."""
    for name in path:
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def number(value: object) -> float | None:
    """None for anything else, such as the NaN that pandas has for null."""
    return float(value) if isinstance(value, int | float) and value == value else None


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02d}m"
    return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"
