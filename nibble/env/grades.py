"""What grading one answer can come to, and whose fault it is when a grader hangs or dies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nibble.core.outcomes import Fault, Outcome, floor


@dataclass(frozen=True)
class Grade:
    """With the model's own fault, `reward` is None until its group's floor is known."""

    outcome: Outcome
    fault: Fault
    reward: float | None = None
    parts: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    seconds: float = 0.0
    incident: str | None = None  # what went wrong before a retry gave this grade
    setup: bool = False  # nothing will work until someone mends the set-up


@dataclass(frozen=True)
class Lost:
    """An attempt that gave no result."""

    timed_out: bool
    cause: str
    crowd: int = 1  # tasks that went down with the process, any of which may be to blame; 0 if it lives
    tainted: bool = False  # its process still answers, but should be replaced


def with_floor(grades: Sequence[Grade]) -> list[Grade]:
    """Returns one group's grades, with the group's floor as the reward of each model fault that has no reward."""
    lowest = floor(grade.reward for grade in grades)
    return [replace(g, reward=lowest) if g.fault is Fault.MODEL and g.reward is None else g for g in grades]


def attribute(retry: Lost, control_passed: bool | None, otherwise: Outcome) -> Grade:
    """Decides what was lost twice, from a control: something known to work, tried in between. None if there was none.

    A rollout that is left out escapes its penalty, so a model could otherwise learn to hang the grader.
    """
    if control_passed:
        outcome = Outcome.TIMEOUT if retry.timed_out else Outcome.CRASHED
        return Grade(outcome, Fault.MODEL, error=f"{retry.cause}, twice, while a control passed")
    if control_passed is None:
        return unattributed(retry, otherwise)
    outcome = Outcome.TIMEOUT if retry.timed_out else otherwise
    return Grade(outcome, Fault.INFRASTRUCTURE, error=f"{retry.cause}, twice, and a control failed too")


def unattributed(lost: Lost, otherwise: Outcome) -> Grade:
    if lost.timed_out:
        return Grade(Outcome.TIMEOUT, Fault.UNKNOWN, error=lost.cause)
    return Grade(otherwise, Fault.INFRASTRUCTURE, error=lost.cause)
