"""Both ends of weight sync through shared memory, for a learner and torch engines on one machine."""

import mmap
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64  # bytes


class SharedWeights:
    """One copy of a model's parameters, in memory that every process has mapped. Tied parameters are stored once."""

    def __init__(self, descriptor: int, model: Any, dtype: torch.dtype) -> None:
        """Maps the file `descriptor`, sized for the parameters of `model`, which must have no adapter."""
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        offsets, size = {}, 0
        for name in sorted(shapes):
            offsets[name] = size
            size += -(-shapes[name].numel() * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        os.ftruncate(descriptor, size)
        memory = mmap.mmap(descriptor, size)
        self.tensors = {
            name: torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offsets[name]).view(shape)
            for name, shape in shapes.items()
        }

    def write(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            self.tensors[name].copy_(weight.detach())
