"""The KV cache on the CPU: one preallocated pool of fixed-size blocks, and attention that reads them where they lie.

A prompt's blocks serve its whole group. Answers' blocks fill the pool from the bottom and prompts' from the
top, each side with no holes, so one batched product covers a side with no copy of the keys and no padding
beyond the last block. Each block gives a partial softmax, and a sequence's parts are merged as in
Flash-Decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from nibble.trainer.models.attention import Layer

BLOCK = 32  # tokens
_UNSEEN = -1e30  # a score outside the window. It is finite, since a whole block may lie there.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


@dataclass(eq=False)
class Span:
    """The place in the KV cache of the tokens of one prompt or one answer."""

    shared: bool  # true for a prompt, which its whole group reads
    first: int = 0  # the position of its first token
    length: int = 0
    blocks: list[int] = field(default_factory=list)


class PagedCache:
    def __init__(self, blocks: int, layers: int, heads: int, dim: int) -> None:
        self._pool = torch.empty(2, layers, blocks, heads, BLOCK, dim)
        self._owners: dict[int, tuple[Span, int]] = {}  # block -> its span, and its place in that span
        self._bottom, self._top = 0, blocks  # the free blocks lie between
        self.blocks = blocks

    @property
    def free(self) -> int:
        return self._top - self._bottom

    def clear(self) -> None:
        self._owners, self._bottom, self._top = {}, 0, self.blocks

    def grow(self, span: Span, tokens: int) -> list[int]:
        """Lengthens a span by this many tokens. Returns their slots: a block's number times `BLOCK`, plus an offset."""
        start, span.length = span.length, span.length + tokens
        while len(span.blocks) < blocks_for(span.length):
            assert self.free > 0, "the engine preempts before the cache is full"
            if span.shared:
                block = self._top = self._top - 1
            else:
                block, self._bottom = self._bottom, self._bottom + 1
            self._pool[:, :, block] = 0  # a masked slot still enters the products, and 0 * NaN is NaN
            self._owners[block] = span, len(span.blocks)
            span.blocks.append(block)
        return [span.blocks[token // BLOCK] * BLOCK + token % BLOCK for token in range(start, span.length)]

    def release(self, span: Span) -> None:
        """Frees a span's blocks, and moves other spans' blocks into the holes, which changes their block numbers.

        Answers fill the pool from the bottom and prompts from the top, and this keeps both ends without gaps.
        """
        while span.blocks:
            hole = span.blocks.pop()
            if span.shared:
                edge, self._top = self._top, self._top + 1
            else:
                edge = self._bottom = self._bottom - 1
            owner, place = self._owners.pop(edge)
            if edge != hole:
                self._pool[:, :, hole] = self._pool[:, :, edge]
                self._owners[hole] = owner, place
                owner.blocks[place] = hole

    def address(self, slots: Sequence[int]) -> tuple[Tensor, Tensor]:
        flat = torch.tensor(slots)
        return flat // BLOCK, flat % BLOCK

    def write(self, layer: int, address: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> None:
        """Stores one layer's keys and values [tokens, kv heads, dim] at the blocks and offsets in `address`."""
        blocks, offsets = address
        self._pool[0, layer][blocks, :, offsets] = keys.float()
        self._pool[1, layer][blocks, :, offsets] = values.float()

    def reader(self, sequences: Sequence[tuple[Span, Span]]) -> "CacheReader":
        """Returns a reader for one decoding step. `sequences` must hold the (prompt, answer) spans of all answers."""
        rows: dict[Span, list[int]] = {}
        for row, spans in enumerate(sequences):
            for span in spans:
                rows.setdefault(span, []).append(row)
        sides = []
        positions = np.array([*(answer.first + answer.length - 1 for _, answer in sequences), 0])
        for start, stop, shared in ((0, self._bottom, False), (self._top, self.blocks, True)):
            spans_here = [span for span in rows if span.shared == shared]
            # Groups differ in size. The spare places read for a row past the last, which is thrown away.
            readers = np.full((stop - start, max(len(rows[span]) for span in spans_here)), len(sequences))
            filled, firsts = np.full(stop - start, BLOCK), np.zeros(stop - start, np.int64)
            for span in spans_here:
                readers[np.array(span.blocks) - start, : len(rows[span])] = rows[span]
                firsts[np.array(span.blocks) - start] = span.first + BLOCK * np.arange(len(span.blocks))
                filled[span.blocks[-1] - start] = (span.length - 1) % BLOCK + 1
            bias = np.where(np.arange(BLOCK) < filled[:, None], 0, -np.inf).astype(np.float32)
            tensors = map(torch.from_numpy, (readers, bias[:, None, None], positions[readers] - firsts[:, None]))
            sides.append(_Side(self._pool[:, :, start:stop], *tensors))
        return CacheReader(sides)


@dataclass(frozen=True)
class _Side:
    """One end of the pool: the blocks of all prompts, or those of all answers."""

    pool: Tensor  # [2, layers, blocks, kv heads, BLOCK, dim]
    readers: Tensor  # [blocks, readers]: the sequences that attend to each block
    bias: Tensor  # [blocks, 1, 1, BLOCK]: minus infinity on empty slots
    distances: Tensor  # [blocks, readers]: from the block's first token to the reader's query

    def attend(self, layer: Layer, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Returns, for each block and reader, attention within that block and the log of its softmax's denominator.

        `queries` is [sequences + 1, kv heads, heads per kv head, dim].
        """
        (blocks, readers), (_, heads, fan, dim) = self.readers.shape, queries.shape
        keys, values = self.pool[0, layer.index].flatten(0, 1), self.pool[1, layer.index].flatten(0, 1)
        asked = queries.index_select(0, self.readers.flatten()).view(blocks, readers, heads, fan, dim)
        asked = asked.transpose(1, 2).reshape(blocks * heads, readers * fan, dim)
        scores = torch.bmm(asked, keys.mT)
        if layer.window:
            outside = self.distances[:, None, :, None, None] - torch.arange(BLOCK) >= layer.window
            scores.view(blocks, heads, readers, fan, BLOCK).masked_fill_(outside, _UNSEEN)
        scores.view(blocks, heads, -1, BLOCK).add_(self.bias)
        peak = scores.amax(-1, keepdim=True)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        attended = torch.bmm(weights.div_(total), values)

        def by_reader(x: Tensor) -> Tensor:
            return x.view(blocks, heads, readers, fan, -1).transpose(1, 2).flatten(0, 1)

        return by_reader(attended), by_reader(total.log_().add_(peak))


class CacheReader:
    def __init__(self, sides: list[_Side]) -> None:
        self._sides = sides
        self._rows = torch.cat([side.readers.flatten() for side in sides])

    def attend(self, layer: Layer, queries: Tensor, kv_heads: int) -> Tensor:
        """Returns one layer's attention over the cache. It and `queries` are [sequences, heads, dim]."""
        count, heads, dim = queries.shape
        padded = torch.cat([queries, queries[:1]]).mul_(layer.scale).view(count + 1, kv_heads, -1, dim)
        parts = [side.attend(layer, padded) for side in self._sides]
        attended, mass = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        peak = mass.new_full((count + 1, *mass.shape[1:]), -torch.inf)
        peak.scatter_reduce_(0, self._rows.view(-1, 1, 1, 1).expand_as(mass), mass, "amax")
        weights = mass.sub_(peak.index_select(0, self._rows)).exp_()
        total = torch.zeros_like(peak).index_add_(0, self._rows, weights)
        if layer.sinks is not None:
            total += (layer.sinks.view(kv_heads, -1, 1) - peak).exp()
        merged = attended.new_zeros(padded.shape).index_add_(0, self._rows, attended.mul_(weights))
        return merged.div_(total)[:count].view(count, heads, dim)
