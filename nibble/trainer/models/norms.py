"""Computes RMSNorm from an fp32 input to the type of the next matrix product, in as few passes as possible."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(x: Tensor, gain: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Returns `x` normalised over its last dimension and scaled by `gain`, as `dtype`. Both inputs are fp32."""
    if x.is_cuda:
        return functional.rms_norm(x, gain.shape, gain, epsilon).to(dtype)
    normed: Tensor = _RmsNorm.apply(x, gain, epsilon, dtype)  # type: ignore[no-untyped-call]
    return normed


class _RmsNorm(torch.autograd.Function):
    """RMSNorm for the CPU, where torch's own saves two more copies of the input and reads it twice as often."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        normed: Tensor = (x * scale).mul_(gain).to(dtype)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, gain, scale = ctx.saved_tensors
        unit, grad = x * scale, grad.float()
        product = (grad * unit).flatten(0, -2)
        along = (product @ gain).view_as(scale) / x.shape[-1]
        return (grad * gain).addcmul_(unit, along, value=-1).mul_(scale), product.sum(0), None, None
