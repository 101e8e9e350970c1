"""Accuracy on held-out prompts, with an interval that knows that answers to one prompt are alike."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

_Z = statistics.NormalDist().inv_cdf(0.975)


def summarize(rewards: Sequence[Sequence[float | None]], threshold: float) -> dict[str, Any]:
    """From each prompt's rewards, None where a rollout failed. Failures are neither right nor wrong."""
    valid = [kept for group in rewards if (kept := [reward for reward in group if reward is not None])]
    samples = sum(map(len, valid))
    counts = {"samples": samples, "failed": sum(map(len, rewards)) - samples}
    if not samples:
        return {**counts, "accuracy": None, "accuracy_low": None, "accuracy_high": None}
    # Each prompt counts equally, however many of its answers failed.
    shares = [statistics.fmean(reward >= threshold for reward in group) for group in valid]
    accuracy = statistics.fmean(shares)
    low, high = _wilson(accuracy, _effective_size(shares, samples))
    return {
        **counts,
        "accuracy": accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
        "reward": statistics.fmean(statistics.fmean(group) for group in valid),
        **_pass_at(valid, threshold, max(map(len, rewards))),
    }


def _pass_at(groups: Sequence[Sequence[float]], threshold: float, samples: int) -> dict[str, float]:
    """The chance that one of k answers is right (arXiv 2107.03374, equation 1), over the prompts that have k."""
    figures: dict[str, float] = {}
    for k in sorted({samples, *(2**power for power in range(1, samples.bit_length()))} - {1}):
        wrong = [(sum(reward < threshold for reward in group), len(group)) for group in groups if len(group) >= k]
        if wrong:
            share = statistics.fmean(1 - math.comb(bad, k) / math.comb(size, k) for bad, size in wrong)
            low, high = _wilson(share, len(wrong))
            figures |= {f"pass_at_{k}": share, f"pass_at_{k}_low": low, f"pass_at_{k}_high": high}
    return figures


def _effective_size(shares: Sequence[float], samples: int) -> float:
    """The independent answers that would give the spread seen between prompts (Kish's design effect)."""
    mean, spread = statistics.fmean(shares), statistics.pvariance(shares)
    if spread == 0:  # nothing shows how alike a prompt's answers are, so assume the worst
        return len(shares)
    return min(max(len(shares) * mean * (1 - mean) / spread, len(shares)), samples)


def _wilson(share: float, size: float) -> tuple[float, float]:
    """The 95% score interval."""
    pull = _Z**2 / size
    centre = (share + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(share * (1 - share) / size + pull / (4 * size)) / (1 + pull)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))
