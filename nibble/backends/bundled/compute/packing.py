"""Lays prompts and their answers end to end, each prompt once, and attends within that layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nibble.backends.bundled.messages import Ints

# A mask has an entry for each query and key. Past this many, memory would grow with the square of the length.
_LARGEST_MASK = 1 << 20


@dataclass(frozen=True)
class Tree:
    """A prompt and the token sequences that continue it. A branch may be empty."""

    prompt: Ints
    branches: Sequence[Ints]

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(map(len, self.branches))


class Pack:
    def __init__(self, trees: Sequence[Tree], device: torch.device) -> None:
        tokens, positions = [], []
        self.prompt_rows: list[range] = []
        self.branch_rows: list[list[range]] = []
        row = 0
        for tree in trees:
            spans = []
            for start, part in [(0, tree.prompt), *((len(tree.prompt), branch) for branch in tree.branches)]:
                tokens.append(part)
                positions.append(np.arange(start, start + len(part)))
                spans.append(range(row, row + len(part)))
                row += len(part)
            self.prompt_rows.append(spans[0])
            self.branch_rows.append(spans[1:])
        self.tokens = torch.from_numpy(np.concatenate(tokens).astype(np.int64)).to(device)
        self.positions = torch.from_numpy(np.concatenate(positions)).to(device)
        self._sizes = [tree.size for tree in trees]
        self._trees = [_TreeAttention(len(t.prompt), [len(b) for b in t.branches if len(b)], device) for t in trees]

    def predicting_rows(self) -> list[list[int]]:
        """For each branch, the rows that predict its tokens and the one after them."""
        return [
            [prompt[-1], *branch]
            for prompt, branches in zip(self.prompt_rows, self.branch_rows, strict=True)
            for branch in branches
        ]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        parts = zip(self._trees, *(x.split(self._sizes) for x in (queries, keys, values)), strict=True)
        return torch.cat([piece for attention, q, k, v in parts for piece in attention(q, k, v)])


class _TreeAttention:
    """The prompt attends to itself, and each branch to the prompt and itself. Tensors are [tokens, heads, dim]."""

    def __init__(self, prompt: int, lengths: list[int], device: torch.device) -> None:
        self._prompt, self._lengths = prompt, lengths
        longest = max(lengths, default=0)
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

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        if self._batched:
            return self._together(queries, keys, values)
        (q0, *qs), (k0, *ks), (v0, *vs) = (x.split([self._prompt, *self._lengths]) for x in (queries, keys, values))
        if not qs:
            return [_causal(q0, k0, v0)]
        # A plain causal pass over prompt and branch needs no mask, so it runs in the fused kernels.
        whole = [
            _causal(torch.cat([q0, q]), torch.cat([k0, k]), torch.cat([v0, v]))
            for q, k, v in zip(qs, ks, vs, strict=True)
        ]
        return [whole[0], *(attended[self._prompt :] for attended in whole[1:])]

    def _together(self, queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        prompt_queries, branch_queries = queries.split([self._prompt, len(queries) - self._prompt])
        even = len(self._real_rows) == len(self._query_rows)

        def batch(x: Tensor) -> Tensor:
            return x.reshape(len(self._lengths), -1, *x.shape[1:]).transpose(1, 2)

        attended = scaled_dot_product_attention(
            batch(branch_queries if even else branch_queries.index_select(0, self._query_rows)),
            batch(keys.index_select(0, self._key_rows)),
            batch(values.index_select(0, self._key_rows)),
            attn_mask=self._mask,
            enable_gqa=True,
        )
        attended = attended.transpose(1, 2).flatten(0, 1)
        prompt = _causal(prompt_queries, keys[: self._prompt], values[: self._prompt])
        return [prompt, attended if even else attended.index_select(0, self._real_rows)]


def _causal(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if queries.is_cuda:  # not every fused CUDA kernel takes grouped keys, and the fallback is quadratic in memory
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=not queries.is_cuda)[0].transpose(0, 1)
