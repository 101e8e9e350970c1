"""Log-probabilities of chosen tokens under the sampler's distribution, without the whole logits."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.backends.bundled.messages import Ints

_CHUNK = 1 << 25  # logits computed at once
_CPU_SLICE = 1 << 19  # of those, turned into fp32 at once, so that the passes over them stay in the cache

Kept = Sequence[Ints] | None  # for each token, the ids that top_p left to draw from


def scaled_logits(logits: Tensor, temperature: float, kept: Kept) -> Tensor:
    """fp32 logits [tokens, vocabulary] as the sampler saw them."""
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    if kept is None:
        return scaled
    rows = np.repeat(np.arange(len(kept)), [len(ids) for ids in kept])
    dropped = torch.ones_like(scaled, dtype=torch.bool)
    dropped[torch.from_numpy(rows), torch.from_numpy(np.concatenate(kept)).long()] = False
    return scaled.masked_fill(dropped, -torch.inf)


def rows_at_once(logits: Tensor) -> int:
    return len(logits) if logits.is_cuda else max(1, _CPU_SLICE // logits.shape[1])


def chosen_logprobs(logits: Tensor, targets: Tensor, temperature: float, kept: Kept) -> Tensor:
    return scaled_logits(logits, temperature, kept).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def head_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, kept: Kept) -> Tensor:
    """[tokens], from hidden states [tokens, width] and the head's weight [vocabulary, width]."""
    logprobs: Tensor = _HeadLogprobs.apply(hidden, head, targets, temperature, kept)  # type: ignore[no-untyped-call]
    return logprobs


def _spans(start: int, stop: int, size: int) -> Iterator[slice]:
    size = max(1, size)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def _slices(chunk: slice, logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Pieces of a chunk: their rows in the whole, and their logits."""
    for rows in _spans(chunk.start, chunk.stop, rows_at_once(logits)):
        yield rows, logits[rows.start - chunk.start : rows.stop - chunk.start]


class _HeadLogprobs(torch.autograd.Function):
    """Holds one chunk of logits at a time. The backward pass reuses the last and computes the others again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, kept: Kept) -> Tensor:
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        ctx.chunks = list(_spans(0, len(hidden), _CHUNK // len(head)))
        for chunk in ctx.chunks:
            ctx.logits = hidden[chunk] @ head.T
            for rows, logits in _slices(chunk, ctx.logits):
                logprobs[rows] = chosen_logprobs(logits, targets[rows], temperature, kept and kept[rows])
        ctx.save_for_backward(hidden, head, targets)
        ctx.temperature, ctx.kept = temperature, kept
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, head, targets = ctx.saved_tensors
        grad = grad[:, None] / ctx.temperature
        grad_hidden, grad_head = torch.empty_like(hidden), None
        for chunk in reversed(ctx.chunks):
            buffer = hidden[chunk] @ head.T if ctx.logits is None else ctx.logits
            ctx.logits = None
            for rows, logits in _slices(chunk, buffer):
                # d logprob / d logits = one-hot(target) - probabilities, written over the logits
                slope = scaled_logits(logits, ctx.temperature, ctx.kept and ctx.kept[rows]).softmax(-1)
                logits.copy_(slope.mul_(-grad[rows]).scatter_add_(1, targets[rows, None], grad[rows]))
            grad_hidden[chunk] = buffer @ head
            if ctx.needs_input_grad[1]:
                part = buffer.T @ hidden[chunk]
                grad_head = part if grad_head is None else grad_head.float().add_(part)
        return grad_hidden, None if grad_head is None else grad_head.to(head.dtype), None, None, None
