"""Defines how a rollout can end, whose fault that is, and which outcomes carry a reward."""

from collections.abc import Iterable
from enum import StrEnum


class Outcome(StrEnum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    SANDBOX_ERROR = "sandbox_error"
    GRADER_ERROR = "grader_error"
    ENGINE_ERROR = "engine_error"
    CANCELLED = "cancelled"
    UNGRADED = "ungraded"


class Fault(StrEnum):
    NONE = "none"
    MODEL = "model"
    INFRASTRUCTURE = "infrastructure"
    UNKNOWN = "unknown"


# The faults that each outcome allows. The first is the default.
FAULTS: dict[Outcome, tuple[Fault, ...]] = {
    Outcome.COMPLETED: (Fault.NONE,),
    Outcome.TRUNCATED: (Fault.MODEL,),
    Outcome.TIMEOUT: (Fault.UNKNOWN, Fault.MODEL, Fault.INFRASTRUCTURE),
    Outcome.CRASHED: (Fault.MODEL,),
    Outcome.SANDBOX_ERROR: (Fault.INFRASTRUCTURE,),
    Outcome.GRADER_ERROR: (Fault.INFRASTRUCTURE,),
    Outcome.ENGINE_ERROR: (Fault.INFRASTRUCTURE,),
    Outcome.CANCELLED: (Fault.NONE,),
    Outcome.UNGRADED: (Fault.NONE,),
}


def has_reward(outcome: Outcome, fault: Fault) -> bool:
    """Returns whether a rollout with this outcome and fault has a reward. If not, its reward is stored as null."""
    return outcome is Outcome.COMPLETED or fault is Fault.MODEL


def is_failure(fault: Fault) -> bool:
    """Returns whether the fault is the infrastructure's or is unknown, so that the model cannot be blamed for it."""
    return fault in (Fault.INFRASTRUCTURE, Fault.UNKNOWN)


def floor(rewards: Iterable[float | None]) -> float:
    """Returns the reward for a timeout or crash that the model caused: the lowest of 0 and its group's `rewards`."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])
