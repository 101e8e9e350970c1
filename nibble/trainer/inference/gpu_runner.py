"""The torch engine's runner on a GPU: a paged KV cache, with each decoding step replayed as a CUDA graph."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.trainer.inference import gpu_kernels
from nibble.trainer.inference.block_tables import BlockTables
from nibble.trainer.inference.cache import BLOCK
from nibble.trainer.inference.runners import (
    AnswerKey,
    blocks_to_start,
    cache_shape,
    copy_parameters,
    prefill,
    score_packed,
)
from nibble.trainer.messages import Ints
from nibble.trainer.models.attention import Layer
from nibble.trainer.models.decoder import hidden_states, prepare
from nibble.trainer.models.hardware import to_device
from nibble.trainer.models.packing import PromptTree

# A graph has a fixed number of rows, so a batch is padded to the next of these. Padding reads no cache.
_GRAPH_ROWS = (8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 896)


class GpuRunner:
    def __init__(self, model: Any, blocks: int, most_running: int, longest: int) -> None:
        """Prepares `model` in place for nibble's attention, and allocates a KV cache of `blocks` blocks.

        At most `most_running` sequences can run at once, each of at most `longest` tokens.
        """
        prepare(model)
        self.model, self._device = model, model.device
        layers, heads, dim = cache_shape(model)
        self._pool = torch.empty(layers, 2, blocks + 1, heads, BLOCK, dim, dtype=model.dtype, device=self._device)
        self._blocks = BlockTables(blocks, most_running, longest)
        self._tables = to_device(self._blocks.tables, self._device)
        self._seats: dict[AnswerKey, int] = {}
        self._sizes = [*(rows for rows in _GRAPH_ROWS if rows < most_running), most_running]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}  # each with its input and output

    @torch.no_grad()
    def capture(self) -> None:
        """Records a CUDA graph of a decoding step for each of a few batch sizes, to which batches are rounded up.

        Afterwards, weights may change only in place.
        """
        memory = torch.cuda.graph_pool_handle()
        for rows in reversed(self._sizes):  # the largest first, so that the others fit in its memory
            step, graph = torch.zeros(5, rows, dtype=torch.int64, device=self._device), torch.cuda.CUDAGraph()
            self._decode(step)  # kernels are compiled at their first use, which a graph cannot record
            with torch.cuda.graph(graph, pool=memory):
                hidden = self._decode(step)
            self._graphs[rows] = graph, step, hidden

    def fits(self, trees: Sequence[PromptTree]) -> bool:
        return blocks_to_start(trees) <= self._blocks.spare

    def start(self, trees: Sequence[PromptTree], keys: Sequence[AnswerKey]) -> Tensor:
        seats, places = self._blocks.start(trees)
        self._seats.update(zip(keys, seats, strict=True))
        self._tables[seats] = to_device(self._blocks.tables[seats], self._device)
        slots = to_device(places, self._device)
        return prefill(self.model, trees, lambda layer, *new: gpu_kernels.store(self._pool[layer], slots, *new))

    def extend(self, keys: Sequence[AnswerKey], tokens: Sequence[int]) -> Tensor:
        count = len(keys)
        rows = self._sizes[bisect.bisect_left(self._sizes, count)]
        step = np.zeros((5, rows), np.int64)
        step[0, :count], step[1, :count] = tokens, [self._seats[key] for key in keys]
        step[2:, :count], changes = self._blocks.extend(step[1, :count])
        if changes.size:
            entries, blocks = to_device(changes, self._device)
            self._tables.view(-1)[entries] = blocks.int()
        if self._graphs:
            graph, given, hidden = self._graphs[rows]
            given.copy_(torch.from_numpy(step), non_blocking=True)
            graph.replay()
        else:
            hidden = self._decode(to_device(step, self._device))
        logits: Tensor = self.model.lm_head(hidden[:count])
        return logits

    def release(self, key: AnswerKey) -> None:
        self._blocks.release(self._seats.pop(key))

    def clear(self) -> None:
        self._seats = {}
        self._blocks.clear()

    def score(self, tokens: Ints) -> Tensor:
        return score_packed(self.model, tokens)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        copy_parameters(self.model, weights)

    def _decode(self, step: Tensor) -> Tensor:
        """Feeds the model one token of each sequence, caches its keys and values, and returns hidden states.

        `step` is [5, rows]: tokens, rows in the block tables, positions, prompt lengths and cache slots. The result is
        [rows, width].
        """
        tokens, seats, positions, prompts, slots = step

        def attend(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            pool = self._pool[layer.index]
            gpu_kernels.store(pool, slots, keys, values)
            return gpu_kernels.attend(layer, queries, pool, self._tables, seats, prompts, positions)

        return hidden_states(self.model, tokens, positions, attend)
