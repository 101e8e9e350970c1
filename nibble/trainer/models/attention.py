"""Describes how a layer attends, and computes causal attention over one sequence in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

_QUERY_BLOCK = 512  # queries whose scores are held at once, where no fused kernel applies


@dataclass(frozen=True)
class Layer:
    """The attention parameters of one decoder layer."""

    index: int
    scale: float  # multiplies the scores
    window: int | None = None  # a query sees this many tokens, itself included
    sinks: Tensor | None = None  # [heads]: a score for each head that takes probability and gives no value

    def is_plain(self, length: int) -> bool:
        """Returns whether the layer does ordinary causal attention on sequences of at most `length` tokens."""
        return self.sinks is None and (self.window is None or self.window >= length)


# From queries [tokens, heads, dim], and keys and values [tokens, kv heads, dim], to [tokens, heads, dim].
Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]


def attention_dtype(like: Tensor) -> torch.dtype:
    """Returns the type of attention's inputs, for a model that computes in the type and on the device of `like`.

    Qwen2's attention scores run into the thousands, where bf16 is off by tens. CUDA multiplies bf16 inputs into
    fp32 scores. The CPU cannot, so it attends in fp32.
    """
    return like.dtype if like.is_cuda else torch.float32


def causal(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Returns causal attention [tokens, heads, dim] over one sequence, in memory that is linear in its length."""
    if not layer.is_plain(len(keys)):
        return _in_blocks(layer, queries, keys, values)
    grouped = not (queries.is_cuda and queries.dtype == torch.float32)  # CUDA's fused fp32 kernel takes no groups
    if not grouped:
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    q, k, v = (x[None].transpose(1, 2) for x in (queries, keys, values))
    attended = scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scale, enable_gqa=grouped)
    return attended.transpose(1, 2).squeeze(0)


def _in_blocks(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Returns causal attention with a window or sinks, by blocks of queries that the backward pass recomputes."""
    pieces = []
    for start in range(0, len(queries), _QUERY_BLOCK):
        stop = start + _QUERY_BLOCK
        seen = slice(max(0, start + 1 - layer.window) if layer.window else 0, stop)
        pieces.append(checkpoint(_block, layer, queries[start:stop], keys[seen], values[seen], use_reentrant=False))
    return torch.cat(pieces)


def _block(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Returns attention [queries, heads, dim] for queries that belong to the last positions of `keys`."""
    count, kv_heads = len(queries), keys.shape[1]
    scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (kv_heads, -1)), keys) * layer.scale
    places = torch.arange(len(keys), device=keys.device)
    distance = places[-count:, None] - places
    scores = scores.masked_fill((distance < 0) | (distance >= (layer.window or len(keys))), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], -1)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values).flatten(1, 2)
