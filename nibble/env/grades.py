"""What grading one answer can come to, and whose fault it is when a grader hangs or dies."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nibble.core.outcomes import Fault, Outcome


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


@dataclass(frozen=True)
class Lost:
    """An attempt that cost the grader its process."""

    timed_out: bool
    cause: str


def attribute(first: Lost, control: Grade | Lost, retry: Grade | Lost) -> Grade:
    """Decides a lost attempt from a control (an answer known to work) and a retry on a fresh grader.

    A rollout that is left out escapes its penalty, so a model could otherwise learn to hang the grader.
    """
    if isinstance(retry, Grade):
        return replace(retry, incident=first.cause)
    if isinstance(control, Grade) and control.reward is not None:
        outcome = Outcome.TIMEOUT if retry.timed_out else Outcome.CRASHED
        return Grade(outcome, Fault.MODEL, error=f"{retry.cause}, twice, while a control answer was graded")
    outcome = Outcome.TIMEOUT if retry.timed_out else Outcome.GRADER_ERROR
    return Grade(
        outcome, Fault.INFRASTRUCTURE, error=f"{retry.cause}, twice, and a control answer failed too"
    )
