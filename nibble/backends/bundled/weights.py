"""Loads a model, and carries its weights from the learner to the engines through shared memory."""

import mmap
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from nibble.backends.models import Model, ModelError

_ALIGNMENT = 64  # bytes


def load_model(model: Model, dtype: torch.dtype, device: torch.device) -> Any:
    load: Any = AutoModelForCausalLM.from_pretrained
    loaded, report = load(model.source, revision=model.revision, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{model.source} lacks {len(missing)} weights, such as {missing[0]}; save it again, whole"
        )
    return loaded.to(device).eval()  # no dropout: the learner must score what the engine sampled


class SharedWeights:
    """One copy of a model's parameters in a file that every process has mapped. Tied parameters stand once."""

    def __init__(self, descriptor: int, model: Any, dtype: torch.dtype) -> None:
        """`model` is the plain one, with no adapter."""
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
