"""Computes advantages: how much better an answer is than its group, or a token than the critic expected."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibble.core.errors import RunError

_TIE = 1e-12  # rewards that differ by less than this fraction of their size differ by rounding alone


def is_tie(rewards: Sequence[float | None]) -> bool:
    """Returns whether the rewards that are not None are all equal, up to rounding."""
    valid = [reward for reward in rewards if reward is not None]
    return not valid or max(valid) / 2 - min(valid) / 2 <= _TIE * max(map(abs, valid)) / 2


def group_advantages(
    rewards: Sequence[float | None], estimator: str | Callable[[list[float]], Any] = "standardized"
) -> list[float | None]:
    """Returns an advantage for each reward of a group. A missing or non-finite reward is left out, and gets None."""
    valid = [reward if reward is not None and math.isfinite(reward) else None for reward in rewards]
    kept = [reward for reward in valid if reward is not None]
    found = iter(_call_user_estimator(estimator, kept) if callable(estimator) else _estimate(estimator, kept))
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


def _call_user_estimator(estimator: Callable[[list[float]], Any], rewards: list[float]) -> list[float]:
    try:
        found = [float(value) for value in estimator(list(rewards))] if rewards else []
    except Exception as error:
        raise RunError(f"loss.advantage raised {type(error).__name__}: {error}, for the rewards {rewards}") from error
    if len(found) != len(rewards) or not all(map(math.isfinite, found)):
        raise RunError(f"loss.advantage returned {found} for the rewards {rewards}; return a finite number for each")
    return found


def overlong_penalty(length: int, limit: int, fraction: float) -> float:
    """Returns a length penalty that rises from 0 to 1 over the last `fraction` of `limit` (DAPO, equation 13)."""
    return min(1.0, max(0.0, (length - limit * (1 - fraction)) / (limit * fraction))) if fraction else 0.0


def gae(values: NDArray[np.float32], reward: float, gamma: float, lam: float) -> NDArray[np.float32]:
    """Returns the generalised advantage estimate [tokens] from the critic's `values` (arXiv 1506.02438, equation 16).

    Only tokens that the model sampled count as steps, and `reward` comes after the last one.
    """
    errors = np.append(gamma * values[1:], reward) - values
    advantages, later = np.empty(len(values), np.float32), 0.0
    for place, error in reversed(list(enumerate(errors.tolist()))):
        advantages[place] = later = error + gamma * lam * later
    return advantages
