"""Attention over packed sequences in bf16 on a GPU: FlashAttention for any mix of lengths, cuDNN for long ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nibble.trainer.models.attention import Layer, causal
from nibble.trainer.models.hardware import to_device

# cuDNN has Hopper's own instructions, but builds a plan for every new length and takes one sequence at a time.
# So it gets only long sequences, padded to a multiple of this many tokens.
_CUDNN_STEP = 512
_CUDNN_FROM = 2048


@dataclass(frozen=True)
class Segment:
    """A prompt or an answer in a pack. Its `rows` attend to themselves causally, and to all the rows of `prefix`."""

    rows: range
    prefix: range

    @property
    def length(self) -> int:
        return len(self.prefix) + len(self.rows)


class Varlen:
    """Computes attention for all the segments of a pack in one kernel. They must cover the pack's rows in order."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        lengths = np.array([[0, 0], *([len(segment.rows), segment.length] for segment in segments)])
        self.longest: list[int] = lengths.max(0).tolist()
        self.query_starts, self.key_starts = (to_device(part.cumsum().astype(np.int32), device) for part in lengths.T)
        seen = [np.arange(part.start, part.stop) for segment in segments for part in (segment.prefix, segment.rows)]
        self._key_rows = to_device(np.concatenate(seen), device)

    def __call__(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = (x.index_select(0, self._key_rows) for x in (keys, values))
        attended: Tensor = _Flash.apply(queries, keys, values, layer.sinks, layer, self)  # type: ignore[no-untyped-call]
        return attended


class _Flash(torch.autograd.Function):
    """Calls FlashAttention's kernels directly, since torch 2.11's `varlen_attn` has neither sinks nor grouped heads.

    Where a segment has more keys than queries, the kernels align the causal mask with the last key. A sink only
    adds a term to the softmax's denominator, so given the corrected denominator and output, the backward kernel
    computes the right gradients as it is.
    """

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, layer: Layer, pack: Varlen
    ) -> Tensor:
        ctx.layout = pack.query_starts, pack.key_starts, *pack.longest, 0.0, True  # no dropout; causal
        left = layer.window - 1 if layer.window else -1
        ctx.options = {"scale": layer.scale, "window_size_left": left, "window_size_right": 0}
        results = torch.ops.aten._flash_attention_forward(queries, keys, values, *ctx.layout, False, **ctx.options)
        attended: Tensor = results[0]
        mass, ctx.random = results[1], results[2:4]
        if sinks is not None:  # `mass` is the log of the denominator: [heads, tokens]
            whole = torch.logaddexp(mass, sinks[:, None].float())
            attended.mul_((mass - whole).exp().T[..., None])
            mass = whole
        ctx.save_for_backward(queries, keys, values, attended, mass, sinks)
        return attended

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, attended, mass, sinks = ctx.saved_tensors
        grads = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), queries, keys, values, attended, mass, *ctx.layout, *ctx.random, **ctx.options
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            taken = (sinks[:, None].float() - mass).exp()
            grad_sinks = -(taken * (grad.float() * attended).sum(-1).T).sum(1).to(sinks.dtype)
        return *grads, grad_sinks, None, None


def suits_cudnn(segments: Sequence[Segment], device: torch.device) -> bool:
    """Returns whether cuDNN should compute attention for these segments, in place of FlashAttention.

    It should only on Hopper, for long answers to short prompts, and with torch's deterministic mode off.
    """
    if torch.cuda.get_device_capability(device)[0] != 9 or torch.are_deterministic_algorithms_enabled():
        return False
    answers = [segment for segment in segments if segment.prefix]
    own, shared = sum(len(answer.rows) for answer in answers), sum(len(answer.prefix) for answer in answers)
    return bool(answers) and own >= _CUDNN_FROM * len(answers) and own >= 4 * shared


def padded_causal(layer: Layer, *parts: Sequence[Tensor]) -> Tensor:
    """Returns causal attention over one sequence, whose queries, keys and values are each given in pieces.

    The sequence is padded at its end for cuDNN, and the result [tokens, heads, dim] includes the padding's rows.
    """
    padding = -sum(map(len, parts[0])) % _CUDNN_STEP
    whole = (torch.cat([*pieces, pieces[0].new_zeros(padding, *pieces[0].shape[1:])]) for pieces in parts)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return causal(layer, *whole)
