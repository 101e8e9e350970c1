"""Defines the result of grading an answer, and decides whose fault it is when a grader hangs or dies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nibble.core.outcomes import Fault, Outcome, floor


@dataclass(frozen=True)
class Grade:
    """The result of grading one answer: how it ended, whose fault any failure was, and the reward.

    If the answer itself made the grader hang or crash, `reward` is None until `with_floor` fills it in.
    """

    outcome: Outcome
    fault: Fault
    reward: float | None = None
    parts: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    seconds: float = 0.0
    incident: str | None = None  # what went wrong before a retry gave this grade
    setup: bool = False  # a `SetupError`, or code that cannot be loaded, so no retry can succeed


@dataclass(frozen=True)
class Lost:
    """Describes a task that gave no result, because it timed out or its worker process died."""

    timed_out: bool
    cause: str
    tasks_lost: int = 1  # how many tasks died with the process, any of which may be to blame; 0 if it is alive
    replace_worker: bool = False  # its process still answers, but should be replaced


def with_floor(grades: Sequence[Grade]) -> list[Grade]:
    """Returns one group's grades, with a reward filled in for each that has none through the model's own fault.

    That reward is the minimum of 0 and the group's other rewards.
    """
    lowest = floor(grade.reward for grade in grades)
    return [replace(g, reward=lowest) if g.fault is Fault.MODEL and g.reward is None else g for g in grades]


def attribute(retry: Lost, control_passed: bool | None, otherwise: Outcome) -> Grade:
    """Decides whose fault it is that a task hung or crashed twice, and returns the grade. `retry` is the second loss.

    `control_passed` says whether a task that should work succeeded in between. If so, the model is at fault, and if
    not, the infrastructure is. If it is None, there is no such evidence: a timeout's fault is then unknown, and a crash
    is the infrastructure's. `otherwise` is the outcome of a crash that is not the model's fault.

    Leaving out every such rollout would let a model escape penalties by hanging the grader.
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
