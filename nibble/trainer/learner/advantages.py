"""How much better each answer is than its group, or each token than the critic expected."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibble.core.errors import RunError

_TIE = 1e-12  # rewards that differ by less than this share of their size differ by rounding alone


def is_tie(rewards: Sequence[float | None]) -> bool:
    valid = [reward for reward in rewards if reward is not None]
    return not valid or max(valid) / 2 - min(valid) / 2 <= _TIE * max(map(abs, valid)) / 2


def group_advantages(
    rewards: Sequence[float | None], estimator: str | Callable[[list[float]], Any] = "standardized"
) -> list[float | None]:
    """Over the valid rewards alone. None where a reward is missing."""
    valid = [reward if reward is not None and math.isfinite(reward) else None for reward in rewards]
    kept = [reward for reward in valid if reward is not None]
    found = iter(_own(estimator, kept) if callable(estimator) else _estimate(estimator, kept))
    return [None if reward is None else next(found) for reward in valid]


def _estimate(estimator: str, rewards: list[float]) -> list[float]:
    if is_tie(rewards):
        return [0.0] * len(rewards)
    size = max(map(abs, rewards))
    scaled = [reward / size for reward in rewards]  # so that no sum or square overflows
    factor = {
        "standardized": 1 / statistics.pstdev(scaled),
        "centered": size,
        "leave_one_out": size * len(rewards) / (len(rewards) - 1),  # the reward less the mean of the others
    }[estimator]
    mean = statistics.fmean(scaled)
    return [(reward - mean) * factor for reward in scaled]


def _own(estimator: Callable[[list[float]], Any], rewards: list[float]) -> list[float]:
    try:
        found = [float(value) for value in estimator(list(rewards))] if rewards else []
    except Exception as error:
        raise RunError(f"loss.advantage raised {type(error).__name__}: {error}, for the rewards {rewards}") from error
    if len(found) != len(rewards) or not all(map(math.isfinite, found)):
        raise RunError(f"loss.advantage returned {found} for the rewards {rewards}; return a finite number for each")
    return found


def overlong_penalty(length: int, limit: int, share: float) -> float:
    """DAPO's equation 13: it rises from 0 to 1 over the last `share` of the limit."""
    return min(1.0, max(0.0, (length - limit * (1 - share)) / (limit * share))) if share else 0.0


def gae(values: NDArray[np.float32], reward: float, gamma: float, lam: float) -> NDArray[np.float32]:
    """For the model's own tokens in order, with the reward after the last (arXiv 1506.02438, equation 16).

    What a tool or a user said lies between two of these tokens, and is no step.
    """
    errors = np.append(gamma * values[1:], reward) - values
    advantages, later = np.empty(len(values), np.float32), 0.0
    for place, error in reversed(list(enumerate(errors.tolist()))):
        advantages[place] = later = error + gamma * lam * later
    return advantages
