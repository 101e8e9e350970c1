"""Does arithmetic in log odds, in which a million rollouts neither overflow nor round to certainty."""

import math
from collections.abc import Sequence


def logit(probability: float) -> float:
    return math.log(probability) - math.log1p(-probability)


def expit(log_odds: float) -> float:
    small = math.exp(-abs(log_odds))
    return (1 if log_odds >= 0 else small) / (1 + small)


def log_add(a: float, b: float) -> float:
    """Returns log(exp(a) + exp(b)) without overflow. `b` must be finite."""
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


def log_mean(values: Sequence[float]) -> float:
    peak = max(values)
    if peak == -math.inf:
        return peak
    return peak + math.log(sum([math.exp(value - peak) for value in values]) / len(values))
