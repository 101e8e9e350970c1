"""The decoupled PPO objective (AReaL, arXiv 2505.24298, equation 5), token by token."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nibble.config.settings import Loss
from nibble.core.errors import NibbleError


def token_weights(lengths: Sequence[int], normalize: str, max_new_tokens: int) -> list[float]:
    """Returns, for each answer, the weight of one of its tokens in the loss, under the setting `loss.normalize`.

    `lengths` must have the token count of every answer in a gradient step, so that how the step is cut into
    micro-batches cannot change the gradient.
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
    lengths: Sequence[int],
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss, and metrics summed over tokens. Each tensor is [tokens], for answers of these `lengths`.

    `logprobs` are under the current policy, `proximal` under the policy at the start of the update, `sampled` under the
    policy that sampled each token, and `reference` under the starting model.
    """
    sums = {"logprob_drift": (proximal - sampled).abs().sum()}
    if callable(settings.objective):
        given = {"logprobs": logprobs, "proximal": proximal, "sampled": sampled, "advantages": advantages}
        loss = _call_user_objective(settings.objective, given | {"lengths": list(lengths)})
    else:
        gain, clipped = _clipped_objective(logprobs, proximal, advantages, lengths, settings)
        loss = -(proximal - sampled).exp().clamp(max=settings.max_weight) * gain
        sums["clip_fraction"] = clipped.sum()
    if reference is not None:
        gap = reference - logprobs
        kl = gap.exp() - gap - 1  # unbiased and never negative: DeepSeekMath, equation 4
        loss = loss + settings.kl * kl
        sums["kl"] = kl.detach().sum()
    return (loss * weights).sum(), sums


def _clipped_objective(
    logprobs: Tensor, proximal: Tensor, advantages: Tensor, lengths: Sequence[int], settings: Loss
) -> tuple[Tensor, Tensor]:
    """Returns each token's clipped objective [tokens], which is to be maximised, and a mask of the clipped tokens."""
    log_ratio = logprobs - proximal
    if settings.objective == "sequence_clip":  # GSPO: the geometric mean over the answer
        log_ratio = torch.cat([piece.mean().expand(len(piece)) for piece in log_ratio.split(list(lengths))])
    ratio, high = log_ratio.exp(), 1 + settings.clip_high
    if settings.objective == "clipped_weight":  # CISPO: a clipped token keeps its gradient
        return ratio.detach().clamp(max=high) * advantages * logprobs, ratio > high
    free, clipped = ratio * advantages, ratio.clamp(1 - settings.clip_low, high) * advantages
    return torch.minimum(free, clipped), clipped < free


def _call_user_objective(objective: Callable[..., object], given: dict[str, Any]) -> Tensor:
    wanted = inspect.signature(getattr(objective, "function", objective)).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
    loss = objective(**{name: value for name, value in given.items() if takes_all or name in wanted})
    if not isinstance(loss, Tensor) or loss.shape != given["logprobs"].shape or not loss.requires_grad:
        raise NibbleError("loss.objective must return a tensor with a loss for each token, computed from `logprobs`")
    return loss
