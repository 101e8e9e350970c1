"""Trains a LoRA adapter through peft, and exports it alone or merged into the model's weights."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nibble.config.settings import Lora
from nibble.core.errors import NibbleError
from nibble.trainer.learner.ranks import Ranks
from nibble.trainer.models.families import body_of
from nibble.trainer.models.weights import save_model

_NAME = "default"


class Adapter:
    def __init__(self, model: Any, settings: Lora, seed: int) -> None:
        """Adds a new LoRA adapter to `model` in place, and freezes the model's own weights."""
        import peft

        assert settings.rank is not None
        targets = _linear_layers(model, settings.targets)
        config = peft.LoraConfig(
            r=settings.rank, lora_alpha=settings.alpha, target_modules=targets, task_type="CAUSAL_LM"
        )
        torch.manual_seed(seed)
        self._model, self._peft = model, peft.get_peft_model(model, config).eval()
        self._layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}

    def disabled(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which the model computes without its adapter, as the starting model did."""
        context: contextlib.AbstractContextManager[Any] = self._peft.disable_adapter()
        return context

    def merged(self, ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
        """Yields the base model's parameters by name, unsharded and with the adapter added in.

        Call it inside `Trainable.using_masters`, so that the adapter's fp32 weights are used.
        """
        for name, parameter in self._model.named_parameters():
            path, adapted, kind = name.partition(".base_layer.")
            if adapted and kind == "weight":
                layer = self._layers[path]
                up, down = (ranks.whole(part[_NAME].weight) for part in (layer.lora_B, layer.lora_A))
                change = up @ down * layer.scaling[_NAME]
                change = change.T if layer.fan_in_fan_out else change
                yield f"{path}.weight", ranks.whole(parameter).float() + change
            elif ".lora_" not in name:
                yield name.replace(".base_layer.", "."), ranks.whole(parameter)

    def save(self, folder: Path, ranks: Ranks, *, merged: bool) -> None:
        """Saves the adapter in peft's format, and with `merged` also the merged model in a subfolder of that name."""
        own = {name: ranks.whole(p).cpu() for name, p in self._peft.named_parameters() if ".lora_" in name}
        if ranks.leader:
            self._peft.save_pretrained(str(folder), state_dict=own, save_embedding_layers=False)
        if merged:
            save_model(self._model, folder / "merged", self.merged(ranks), ranks.leader)


def _linear_layers(model: Any, wanted: list[str] | None) -> list[str]:
    """Returns the full names of the text model's linear layers whose last part is in `wanted`, or all for None.

    The output head is left out. Raises `NibbleError` for a name that matches no layer. Given "all-linear" or a short
    name, peft would also adapt fused experts, which `Adapter.merged` cannot merge.
    """
    head = model.get_output_embeddings()
    linear = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    text_modules = set(body_of(model).modules())
    paths = [path for path, module in linear.items() if module is not head and module in text_modules]
    known = {path.rpartition(".")[2] for path in paths}
    if unknown := [name for name in wanted or () if name not in known]:
        raise NibbleError(f"lora.targets: no linear layer is {unknown[0]}; choose among {', '.join(sorted(known))}")
    return [path for path in paths if path.rpartition(".")[2] in (wanted or known)]
