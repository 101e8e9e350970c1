"""How much better each answer is than its group (GRPO: DeepSeekMath, arXiv 2402.03300)."""

import math
import statistics
from collections.abc import Sequence

_TIE = 1e-12  # rewards that differ by less than this share of their size differ by rounding alone


def group_advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """(reward - mean) / std over the valid rewards, with the population's std. None where a reward is missing."""
    valid = [reward if reward is not None and math.isfinite(reward) else None for reward in rewards]
    scale = max((abs(reward) for reward in valid if reward is not None), default=0.0) or 1.0
    scaled = [reward / scale for reward in valid if reward is not None]  # so that no square overflows
    if not scaled or max(scaled) - min(scaled) <= _TIE:
        return [None if reward is None else 0.0 for reward in valid]
    mean, std = statistics.fmean(scaled), statistics.pstdev(scaled)
    return [None if reward is None else (reward / scale - mean) / std for reward in valid]


def floor(rewards: Sequence[float | None]) -> float:
    """The reward of a rollout that hung or killed its grader: no better than any other in its group."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])
