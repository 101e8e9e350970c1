"""Computes accuracy on held-out prompts, with an interval that allows for correlated answers to one prompt."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

_Z = statistics.NormalDist().inv_cdf(0.975)


def summarize(rewards: Sequence[Sequence[float | None]], threshold: float) -> dict[str, Any]:
    """Returns the accuracy, its 95% interval, the mean reward and pass@k, from a list of rewards for each prompt.

    An answer is correct if its reward is at least `threshold`. A reward of None marks a failed rollout, which is
    counted in `failed` and otherwise left out. If all failed, the accuracy is None.
    """
    valid = [kept for group in rewards if (kept := [reward for reward in group if reward is not None])]
    samples = sum(map(len, valid))
    counts = {"samples": samples, "failed": sum(map(len, rewards)) - samples}
    if not samples:
        return {**counts, "accuracy": None, "accuracy_low": None, "accuracy_high": None}
    # Each prompt counts equally, however many of its answers failed.
    accuracies = [statistics.fmean(reward >= threshold for reward in group) for group in valid]
    accuracy = statistics.fmean(accuracies)
    low, high = _wilson(accuracy, _effective_size(accuracies, samples))
    return {
        **counts,
        "accuracy": accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
        "reward": statistics.fmean(statistics.fmean(group) for group in valid),
        **_pass_at(valid, threshold, max(map(len, rewards))),
    }


def _pass_at(groups: Sequence[Sequence[float]], threshold: float, samples: int) -> dict[str, float]:
    """Returns pass@k and its 95% interval for k = 2, 4, 8, ... and k = `samples` (arXiv 2107.03374, equation 1).

    `groups` has each prompt's rewards, which pass at `threshold` or above. `samples` is the most answers to a prompt.
    """
    figures: dict[str, float] = {}
    for k in sorted({samples, *(2**power for power in range(1, samples.bit_length()))} - {1}):
        wrong = [(sum(reward < threshold for reward in group), len(group)) for group in groups if len(group) >= k]
        if wrong:
            proportion = statistics.fmean(1 - math.comb(bad, k) / math.comb(size, k) for bad, size in wrong)
            low, high = _wilson(proportion, len(wrong))
            figures |= {f"pass_at_{k}": proportion, f"pass_at_{k}_low": low, f"pass_at_{k}_high": high}
    return figures


def _effective_size(accuracies: Sequence[float], samples: int) -> float:
    """Returns how many independent answers `samples` correlated ones are worth (Kish's design effect).

    `accuracies` has each prompt's accuracy. The result is between the number of prompts and `samples`.
    """
    mean, spread = statistics.fmean(accuracies), statistics.pvariance(accuracies)
    if spread == 0:  # nothing shows how alike a prompt's answers are, so assume the worst
        return len(accuracies)
    return min(max(len(accuracies) * mean * (1 - mean) / spread, len(accuracies)), samples)


def _wilson(proportion: float, size: float) -> tuple[float, float]:
    """Returns the 95% Wilson score interval of a proportion that was measured on `size` samples."""
    pull = _Z**2 / size
    centre = (proportion + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(proportion * (1 - proportion) / size + pull / (4 * size)) / (1 + pull)
    return max(0.0, min(proportion, centre - half)), min(1.0, max(proportion, centre + half))
