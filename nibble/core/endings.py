"""Decides how a logged rollout ended, so that a failure is never stored as a score."""

import contextlib
import re
from collections.abc import Mapping
from enum import Enum
from hashlib import sha256
from typing import Any, NamedTuple

from nibble.core.errors import ModelCrashError, ModelTimeoutError, NibbleError, SandboxError
from nibble.core.outcomes import FAULTS, Fault, Outcome, has_reward
from nibble.core.scores import NotAScoreError, read_score


class RecordError(NibbleError, ValueError):
    """A call to the recorder had invalid arguments. Nothing was recorded, and the recorder still works."""


class Missing(Enum):
    """Marks that the caller gave no reward, which differs from a grader that returned None."""

    REWARD = "no reward"


class Ending(NamedTuple):
    outcome: Outcome
    fault: Fault
    reward: float | None = None
    reported_reward: float | None = None
    parts: Mapping[str, Any] | None = None
    complaint: str | None = None  # why the given reward was not accepted


# What differs between two errors of one class: quoted text, paths, addresses and numbers.
_DETAILS = re.compile(r"'[^']*'|\"[^\"]*\"|\S*/\S+|\b[0-9a-fA-Fx-]*[0-9][0-9a-fA-Fx-]*\b|[0-9]+")


def usual_outcome(reward: object, *, has_error: bool, has_completion: bool) -> Outcome:
    """Infers the outcome of a rollout that was logged without one. `reward` is `Missing.REWARD` if none was given.

    An error with no reward is blamed on the grader if there is a completion, and on the engine if there is not.
    """
    if reward is Missing.REWARD or reward is None:
        if has_error:
            return Outcome.GRADER_ERROR if has_completion else Outcome.ENGINE_ERROR
        if reward is Missing.REWARD:
            return Outcome.UNGRADED
    return Outcome.COMPLETED


def ending_of(error: BaseException, fault: object, *, has_completion: bool) -> tuple[Outcome, Fault]:
    """Returns the outcome of a rollout that raised `error`, and whose fault it was.

    The fault is the caller's `fault` if that outcome allows it, and otherwise the outcome's default.
    """
    if isinstance(error, ModelTimeoutError | ModelCrashError):
        return Outcome.TIMEOUT if isinstance(error, ModelTimeoutError) else Outcome.CRASHED, Fault.MODEL
    outcome = _outcome_of(error, has_completion)
    return outcome, next((allowed for allowed in FAULTS[outcome] if allowed == fault), FAULTS[outcome][0])


def _outcome_of(error: BaseException, has_completion: bool) -> Outcome:
    if isinstance(error, SandboxError):
        return Outcome.SANDBOX_ERROR
    if isinstance(error, TimeoutError):
        return Outcome.TIMEOUT
    if not isinstance(error, Exception):  # Ctrl-C, an exit, or a cancelled task
        return Outcome.CANCELLED
    return Outcome.GRADER_ERROR if has_completion else Outcome.ENGINE_ERROR


def decide(outcome: str, fault: str | None, reward: object, floor: float) -> Ending:
    """Returns the outcome, fault and reward to store for a rollout. Raises `RecordError` for a bad outcome or fault.

    `floor` becomes the reward of a timeout or crash that the model caused, if no `reward` is given. If the outcome
    needs a reward and `reward` is not a finite score, the outcome becomes `grader_error`. If the outcome may have no
    reward, a given score is kept only as `reported_reward`.
    """
    if not isinstance(outcome, str) or outcome not in FAULTS:
        raise RecordError(f"outcome={outcome!r} is unknown; use one of {', '.join(Outcome)}")
    ended = Outcome(outcome)
    if fault is not None and fault not in FAULTS[ended]:
        allowed = " or ".join(FAULTS[ended])
        raise RecordError(f"fault={fault!r} does not go with outcome={ended.value!r}; use {allowed}")
    blamed = FAULTS[ended][0] if fault is None else Fault(fault)
    given = reward is not Missing.REWARD and reward is not None
    if not has_reward(ended, blamed):
        with contextlib.suppress(NotAScoreError):
            if given:
                score = read_score(reward)
                return Ending(ended, blamed, None, score.reward, score.parts)
        return Ending(ended, blamed)
    if not given and ended in (Outcome.TIMEOUT, Outcome.CRASHED):
        return Ending(ended, blamed, floor)
    try:
        score = read_score(reward)
    except NotAScoreError as error:
        complaint = f"logged as {ended} with no reward" if reward is Missing.REWARD else str(error)
        return Ending(Outcome.GRADER_ERROR, Fault.INFRASTRUCTURE, complaint=complaint)
    return Ending(ended, blamed, score.reward, None, score.parts)


def error_class(error: str, salt: bytes) -> str:
    """Returns a hash of an error's last line that ignores numbers, paths and quoted text, so that like errors match.

    `salt` stops anyone from guessing the error's text from the hash.
    """
    shape = _DETAILS.sub("#", last_line(error)[:300])
    return sha256(salt + shape.encode()).hexdigest()[:16]


def last_line(error: str) -> str:
    """Returns the last line of an error's text, which in a traceback names the exception."""
    return error.strip().rpartition("\n")[2]
