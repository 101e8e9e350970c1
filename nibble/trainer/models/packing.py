"""Lays prompts and their answers end to end, each prompt once, and attends within that layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nibble.trainer.messages import Ints
from nibble.trainer.models import flash
from nibble.trainer.models.attention import Layer, attention_dtype, causal
from nibble.trainer.models.hardware import to_device

# A mask has an entry for each query and key. Past this many, memory would grow with the square of the length.
_LARGEST_MASK = 1 << 20


@dataclass(frozen=True)
class PromptTree:
    """A prompt and the token sequences that continue it. A branch may be empty."""

    prompt: Ints
    branches: Sequence[Ints]

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(map(len, self.branches))


class Pack:
    """The `tokens` and `positions` [rows] of several trees laid end to end: each prompt, and then its branches."""

    def __init__(self, trees: Sequence[PromptTree], device: torch.device) -> None:
        tokens, positions = [], []
        self._prompt_rows: list[range] = []
        self._branch_rows: list[list[range]] = []
        row = 0
        for tree in trees:
            spans = []
            for start, part in [(0, tree.prompt), *((len(tree.prompt), branch) for branch in tree.branches)]:
                tokens.append(part)
                positions.append(np.arange(start, start + len(part)))
                spans.append(range(row, row + len(part)))
                row += len(part)
            self._prompt_rows.append(spans[0])
            self._branch_rows.append(spans[1:])
        self.tokens = to_device(np.concatenate(tokens).astype(np.int64), device)
        self.positions = to_device(np.concatenate(positions), device)
        self._segments = [
            flash.Segment(rows, range(0) if rows is prompt else prompt)
            for prompt, branches in zip(self._prompt_rows, self._branch_rows, strict=True)
            for rows in (prompt, *branches)
            if rows
        ]
        self._longest = max(segment.length for segment in self._segments)
        self._long = device.type == "cuda" and flash.suits_cudnn(self._segments, device)
        self._sizes = [tree.size for tree in trees]
        self._trees = [_TreeAttention(len(t.prompt), [len(b) for b in t.branches if len(b)], device) for t in trees]

    def predicting_rows(self) -> list[NDArray[np.int64]]:
        """Returns, for each branch, the indices of the rows that predict its tokens and the token after its last."""
        return [
            np.append(prompt[-1], np.arange(branch.start, branch.stop))
            for prompt, branches in zip(self._prompt_rows, self._branch_rows, strict=True)
            for branch in branches
        ]

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Returns attention [rows, heads, dim] in which a prompt sees itself, and a branch its prompt and itself."""
        inputs = [x.to(attention_dtype(values)) for x in (queries, keys, values)]
        if inputs[0].dtype != torch.float32 and not (self._long and layer.is_plain(self._longest)):
            return self._varlen(layer, *inputs)
        parts = zip(self._trees, *(x.split(self._sizes) for x in inputs), strict=True)
        return torch.cat([piece for attention, *own in parts for piece in attention(layer, *own)])

    def each_sequence(self, work: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Applies `work`, a causal function such as a recurrent layer, to each prompt joined with one of its branches.

        `x` and the result are [rows, width], in the pack's layout.
        """
        pieces = []
        for tree, rows in zip(self._trees, x.split(self._sizes), strict=True):
            prompt, *branches = rows.split([tree.prompt, *tree.lengths])
            whole = [work(torch.cat([prompt, branch])) for branch in branches] or [work(prompt)]
            pieces += [whole[0], *(result[tree.prompt :] for result in whole[1:])]
        return torch.cat(pieces)

    @cached_property
    def _varlen(self) -> flash.Varlen:
        return flash.Varlen(self._segments, self.tokens.device)


class _TreeAttention:
    """Computes attention for one `PromptTree`, on tensors [tokens, heads, dim]. A branch sees its prompt and itself."""

    def __init__(self, prompt: int, lengths: list[int], device: torch.device) -> None:
        self.prompt, self.lengths = prompt, lengths
        longest = self._longest = max(lengths, default=0)
        self._batched = device.type == "cpu" and 0 < longest * (prompt + longest) <= _LARGEST_MASK
        if self._batched:
            # Short branches run as one batch. Padding repeats a branch's last row and comes after its real
            # rows, so the causal mask hides it from them.
            sizes, steps = torch.tensor(lengths)[:, None], torch.arange(longest)
            self._query_rows = (sizes.cumsum(0) - sizes + steps.minimum(sizes - 1)).flatten()
            shared = torch.arange(prompt).expand(len(lengths), -1)
            self._key_rows = torch.cat([shared, prompt + self._query_rows.view(-1, longest)], 1).flatten()
            self._real_rows = (steps < sizes).flatten().nonzero()[:, 0]
            self._mask = torch.full((longest, prompt + longest), -torch.inf).triu(prompt + 1)

    def __call__(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        if self._batched and layer.is_plain(self.prompt + self._longest):
            return self._together(layer, queries, keys, values)
        # A causal pass over prompt and branch needs no mask, so it runs in the fused kernels.
        split = [x.split([self.prompt, *(self.lengths or [0])]) for x in (queries, keys, values)]
        pieces = []
        for number, length in enumerate(self.lengths or [0], 1):
            own = [(x[0], x[number]) for x in split]
            in_fp32 = queries.dtype == torch.float32
            attended = causal(layer, *map(torch.cat, own)) if in_fp32 else flash.padded_causal(layer, *own)
            pieces.append(attended[0 if number == 1 else self.prompt : self.prompt + length])
        return pieces

    def _together(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        prompt_queries, branch_queries = queries.split([self.prompt, len(queries) - self.prompt])
        even = len(self._real_rows) == len(self._query_rows)

        def batch(x: Tensor) -> Tensor:
            return x.reshape(len(self.lengths), -1, *x.shape[1:]).transpose(1, 2)

        attended = scaled_dot_product_attention(
            batch(branch_queries if even else branch_queries.index_select(0, self._query_rows)),
            batch(keys.index_select(0, self._key_rows)),
            batch(values.index_select(0, self._key_rows)),
            attn_mask=self._mask,
            scale=layer.scale,
            enable_gqa=True,
        )
        attended = attended.transpose(1, 2).flatten(0, 1)
        prompt = causal(layer, prompt_queries, keys[: self.prompt], values[: self.prompt])
        return [prompt, attended if even else attended.index_select(0, self._real_rows)]
