"""The decoupled PPO objective (AReaL, arXiv 2505.24298, equation 5), token by token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nibble.backends.settings import Loss


def token_weights(lengths: Sequence[int], normalize: str, max_new_tokens: int) -> list[float]:
    """What one token of each answer weighs in a gradient step, given the lengths of all the step's answers.

    The denominators cover the whole step, so how it is cut into micro-batches cannot change the gradient.
    """
    if normalize == "sequence":
        return [1 / (length * len(lengths)) for length in lengths]
    total = sum(lengths) if normalize == "token" else len(lengths) * max_new_tokens
    return [1 / total] * len(lengths)


def policy_loss(
    *,
    logprobs: Tensor,
    proximal: Tensor,
    sampled: Tensor,
    reference: Tensor | None,
    advantages: Tensor,
    weights: Tensor,
    settings: Loss,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and metrics summed over tokens. Every tensor is [tokens].

    The log-probabilities are under the policy now, at the start of the update (`proximal`), when the token
    was sampled, and under the starting model (`reference`).
    """
    ratio = (logprobs - proximal).exp()
    free = ratio * advantages
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages
    importance = (proximal - sampled).exp().clamp(max=settings.max_weight)
    loss = -importance * torch.minimum(free, clipped)
    sums = {"clip_fraction": (clipped < free).sum(), "logprob_drift": (proximal - sampled).abs().sum()}
    if reference is not None:
        gap = reference - logprobs
        kl = gap.exp() - gap - 1  # unbiased and never negative: DeepSeekMath, equation 4
        loss = loss + settings.kl * kl
        sums["kl"] = kl.detach().sum()
    return (loss * weights).sum(), sums
