"""Summarises a run's hours, cost, accuracy and alarms from its ledger."""

import dataclasses
import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from nibble.audit.account import describe_checks, describe_damage, describe_found
from nibble.audit.logged_values import count, number, setting
from nibble.audit.report.stops import Stop, first_stop
from nibble.audit.verify.claims import Claim, by_status
from nibble.core.ledger.manifests import Entry, SessionStart
from nibble.core.ledger.readback import seal_reason
from nibble.core.terminal import one_line, plain
from nibble.detect import Alarm, savings

if TYPE_CHECKING:
    from nibble.audit.report.data import ReportData

_GPU_HOUR = 2.50  # dollars, for a run whose settings give no price


@dataclass(frozen=True)
class Evaluation:
    step: int
    samples: int
    accuracy: float | None  # None when every answer failed
    accuracy_low: float | None
    accuracy_high: float | None
    failed: int
    in_training: int | None = None  # prompts that the run trains or trained on too; None if the run does not say

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Evaluation":
        shares = [number(row.get(name)) for name in ("accuracy", "accuracy_low", "accuracy_high")]
        failed, in_training = int(number(row.get("failed")) or 0), count(row.get("in_training"))
        return cls(int(row["step"]), int(row["samples"]), shares[0], shares[1], shares[2], failed, in_training)

    def __str__(self) -> str:
        return self.describe(in_training=True)

    def describe(self, *, in_training: bool) -> str:
        """Returns the accuracy with its interval and counts, and for a run that trains, when it was measured."""
        when = f" after update {self.step}" if self.step else " before training"
        text = "none" if self.accuracy is None else f"{self.accuracy:.1%}"
        text += f"{when * in_training} ("
        if self.accuracy_low is not None and self.accuracy_high is not None:
            text += f"95% interval {self.accuracy_low:.1%} to {self.accuracy_high:.1%}; "
        text += f"{self.samples:,} answers" + (f", and {self.failed:,} that failed)" if self.failed else ")")
        if self.in_training:
            text += f", not held out: the training set had {self.in_training:,} of its prompts"
        return text


@dataclass(frozen=True, repr=False)
class Report:
    """A run's hours, cost, accuracy, alarms and warnings, and what was checked.

    Print it, read its fields, or call `to_dict()` or `to_json()`.
    """

    path: str
    imported: bool
    status: str
    reason: str | None
    model: str | None
    updates: int
    hours: float | None  # None for an imported run
    gpu_hours: float | None  # None when the settings do not say how many GPUs ran
    cost: float | None  # dollars
    gpu_hour: float  # the assumed price of one GPU for an hour, in dollars
    rollouts: int
    outcomes: dict[str, int]
    first_reward: float | None  # the mean of the first step that has rewards
    last_reward: float | None
    evals: list[Evaluation]
    alarms: list[Alarm]
    spend_avoided: float | None  # dollars that `stop` saved; None without one, or without `gpus`
    hours_without_alarm: float  # this and `recovery_hours` are assumptions, not measurements
    recovery_hours: float
    warnings: list[Alarm]
    polluted_updates: int  # in the final weights, and made during the incident of a `failures` or `grader` alarm
    rolled_back_updates: int  # made during such an incident, and then undone
    coverage: dict[str, str | None]  # by kind of alarm or warning: None if it was looked for, or else why not
    detector: int  # the version of the monitor's rules that the run was recorded for
    stop: Stop | None  # what was done about the first alarm that was acted on
    claims: list[Claim]  # those of the verdict that `nibble verify` gives with no options
    is_evaluation: bool  # the run is from `nibble eval`; then `rollouts`, `outcomes` and the rewards are of its answers

    @property
    def accuracy(self) -> float | None:
        """The accuracy of the latest evaluation, or None if there is none."""
        return self.evals[-1].accuracy if self.evals else None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"accuracy": self.accuracy}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        return "\n".join(f"{name:<9} {text.replace(chr(10), chr(10) + ' ' * 8)}" for name, text in self._lines())

    def _repr_html_(self) -> str:
        cell = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'
        rows = (f"<tr><th {cell}>{name}</th><td {cell}>{html.escape(text)}</td></tr>" for name, text in self._lines())
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'

    def _lines(self) -> list[tuple[str, str]]:
        status = self.status + (f": {one_line(self.reason)}" if self.reason else "")
        status += ", imported from another tool's log" if self.imported else ""
        outcomes = ", ".join(f"{many:,} {name}" for name, many in self.outcomes.items())
        lines = [
            ("run", self.path),
            ("status", status),
            *([("model", one_line(self.model))] if self.model else []),
            ("kind", "an evaluation, with no training") if self.is_evaluation else ("updates", f"{self.updates:,}"),
            *(self._spending(self.hours) if self.hours is not None else []),
            ("rollouts", f"{self.rollouts:,}" + (f": {outcomes}" if outcomes else "")),
        ]
        if self.first_reward is not None:
            trend = "on average" if self.is_evaluation else f"at the first step, {self.last_reward:.3f} at the last"
            lines.append(("reward", f"{self.first_reward:.3f} {trend}"))
        ends = [each.describe(in_training=not self.is_evaluation) for each in self.evals[:1] + self.evals[1:][-1:]]
        absent = "none, since not every prompt has been answered" if self.is_evaluation else "not evaluated"
        lines += [("accuracy", text) for text in ends or [absent]]
        lines += describe_found(self.alarms + self.warnings)
        if any(alarm.posterior is not None for alarm in self.alarms):
            lines.append(("damage", describe_damage(self.polluted_updates, self.rolled_back_updates)))
        if self.spend_avoided and self.stop:
            acted = f"the run was {self.stop.action} after {duration(self.stop.hours * 3600)} of the fault"
            assumed = f"{self.hours_without_alarm:g} hours to notice unaided, {self.recovery_hours:g} to recover"
            lines.append(("avoided", f"${self.spend_avoided:,.2f}, assuming {assumed}, and that price: {acted}"))
        lines += describe_checks(self.coverage, self.alarms + self.warnings, self.detector)
        lines.append(("claims", "; ".join(f"{status}: {names}" for status, names in by_status(self.claims).items())))
        return [(name, plain(text)) for name, text in lines]

    def _spending(self, hours: float) -> list[tuple[str, str]]:
        cost = "unknown: the run's settings have no `gpus`"
        if self.gpu_hours is not None:
            cost = f"${self.cost:,.2f} ({self.gpu_hours:,.2f} GPU-hours at ${self.gpu_hour:.2f})"
        return [("time", f"{duration(hours * 3600)} ({hours:.2f} hours)"), ("cost", cost)]


@dataclass(frozen=True)
class Assumptions:
    gpu_hour: float | None = None
    hours_without_alarm: float = 8.0
    recovery_hours: float = 0.5


def build_report(data: "ReportData", assumed: Assumptions) -> Report:
    config, imported, account = data.config, data.verdict.imported, data.account
    hours = None if imported else _hours(data.reader.history.entries)
    gpus = number(setting(config, "gpus"))
    price = gpu_price(config) if assumed.gpu_hour is None else assumed.gpu_hour
    gpu_hours = None if gpus is None or hours is None else gpus * hours
    stop = first_stop(data, planned_updates(config))
    to_stop = stop.hours if stop else 0
    avoided = savings(max(gpus or 0, 0), price, assumed.hours_without_alarm, to_stop, assumed.recovery_hours)
    model = setting(config, "model", "id") or setting(config, "model")
    outcomes, means = _outcomes_and_rewards(data)
    return Report(
        path=str(data.path),
        imported=imported,
        status=data.verdict.status or "open",
        reason=seal_reason(data.reader),
        model=model if isinstance(model, str) else None,
        updates=data.rows("select count(*) as n from steps")[0]["n"],
        hours=hours,
        gpu_hours=gpu_hours,
        cost=None if gpu_hours is None else gpu_hours * price,
        gpu_hour=price,
        rollouts=data.verdict.eval_rollouts if data.is_evaluation else data.verdict.rollouts,
        outcomes=dict(sorted(outcomes.items(), key=lambda pair: (-pair[1], pair[0]))),
        first_reward=means[0] if means else None,
        last_reward=means[-1] if means else None,
        evals=list(map(Evaluation.from_row, data.rows("from evals order by step"))),
        alarms=account.alarms,
        spend_avoided=None if gpus is None or stop is None else avoided,
        hours_without_alarm=assumed.hours_without_alarm,
        recovery_hours=assumed.recovery_hours,
        warnings=account.warnings,
        polluted_updates=len(account.polluted_steps),
        rolled_back_updates=account.rolled_back_updates,
        coverage=account.coverage,
        detector=account.detector,
        stop=stop,
        claims=data.verdict.claims,
        is_evaluation=data.is_evaluation,
    )


def _outcomes_and_rewards(data: "ReportData") -> tuple[dict[str, int], list[float | None]]:
    """Returns the count of each outcome, and each step's mean reward. An evaluation has one mean, once it has ended."""
    if data.is_evaluation:
        counts = data.rows("select outcome, count(*) as n from eval_facts group by 1")
        return {row["outcome"]: row["n"] for row in counts}, [
            number(row.get("reward")) for row in data.rows("from evals order by step")
        ]
    means = data.rows(
        """select avg(reward) as mean from facts where reward is not null and reason is distinct from 'superseded'
        and (trained or not (select coalesce(bool_or(trained), false) from facts)) group by step order by step"""
    )
    return data.verdict.outcomes, [row["mean"] for row in means]


def _hours(entries: Sequence[Entry]) -> float:
    """Returns the hours from the first ledger entry to the last, without the idle time before each resume."""
    gaps = (new.written_at - old.written_at for old, new in pairwise(entries) if not isinstance(new, SessionStart))
    return sum(gap.total_seconds() for gap in gaps) / 3600


def planned_updates(config: Any) -> int | None:
    """Returns how many updates a run's settings ask for, under nibble's name or TRL's, or None if they do not say."""
    updates = setting(config, "schedule", "updates") or setting(config, "max_steps")
    return updates if isinstance(updates, int) and updates > 0 else None


def gpu_price(config: Any) -> float:
    price = number(setting(config, "cost", "gpu_hour"))
    return _GPU_HOUR if price is None or price < 0 else price


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02d}m"
    return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"
