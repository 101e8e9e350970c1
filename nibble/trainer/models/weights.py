"""Loads a model, and carries its weights from the learner to the engines through shared memory or files."""

import itertools
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from nibble.config.models import Model, ModelError

_ALIGNMENT = 64  # bytes
_FILE_BYTES = 2e9  # held in memory before they are written


def load_model(model: Model, dtype: torch.dtype, *, blank: bool = False) -> Any:
    """On the CPU. A blank one has the shape alone, and takes no memory until its weights are written."""
    if blank:
        with no_init_weights():
            config = AutoConfig.from_pretrained(model.source, revision=model.revision)
            made = AutoModelForCausalLM.from_config(config, dtype=dtype)
        made.tie_weights()
        return made.eval()
    load: Any = AutoModelForCausalLM.from_pretrained
    loaded, report = load(model.source, revision=model.revision, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{model.source} lacks {len(missing)} weights, such as {missing[0]}; save it again, whole")
    return loaded.eval()  # no dropout: the learner must score what the engine sampled


def save_model(model: Any, folder: Path, parameters: Iterable[tuple[str, Tensor]], leader: bool) -> None:
    """In fp32, as a plain model with these parameters. The other ranks only help to gather them."""
    weights = {name: tensor.float().cpu() for name, tensor in parameters if leader}
    if leader:
        saved = model.state_dict().keys()
        weights |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in saved}
        model.save_pretrained(folder, state_dict=weights)
        model.config.dtype = torch.float32
        model.config.save_pretrained(folder)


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


def write_files(folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
    folder.mkdir(exist_ok=True)
    rest = iter(weights)
    for number in itertools.count():
        held, size = {}, 0
        for name, weight in rest:
            held[name], size = weight.contiguous(), size + weight.nbytes
            if size >= _FILE_BYTES:
                break
        if not held:
            return
        save_file(held, folder / f"model-{number:05d}.safetensors", metadata={"format": "pt"})


def read_files(folder: Path) -> dict[str, Tensor]:
    return {name: weight for path in folder.glob("*.safetensors") for name, weight in load_file(path).items()}
