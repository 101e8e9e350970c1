"""LoRA, through peft. The engines are sent merged weights, so they generate at full speed and know nothing of it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.backends.settings import Lora
from nibble.core.errors import NibbleError

_NAME = "default"


class Adapter:
    def __init__(self, model: Any, settings: Lora, seed: int) -> None:
        """Changes `model` in place, and freezes its own weights."""
        import peft

        assert settings.rank is not None
        targets: Any = settings.targets or "all-linear"
        known = {name.rpartition(".")[2] for name, _ in model.named_modules() if name.count(".") > 2}
        if unknown := [name for name in settings.targets or () if name not in known]:
            raise NibbleError(
                f"lora.targets: the model's layers have no {unknown[0]}; choose among {', '.join(sorted(known))}"
            )
        config = peft.LoraConfig(
            r=settings.rank, lora_alpha=settings.alpha, target_modules=targets, task_type="CAUSAL_LM"
        )
        torch.manual_seed(seed)
        self._model, self._peft = model, peft.get_peft_model(model, config).eval()
        self._layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}

    def off(self) -> contextlib.AbstractContextManager[Any]:
        """The starting model, at the cost of no second copy."""
        context: contextlib.AbstractContextManager[Any] = self._peft.disable_adapter()
        return context

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        """The plain model's parameters, one at a time. Call it with the exact weights in place."""
        for name, parameter in self._model.named_parameters():
            path, adapted, kind = name.partition(".base_layer.")
            if adapted:
                change = self._layers[path].get_delta_weight(_NAME).detach() if kind == "weight" else 0
                yield f"{path}.{kind}", parameter.detach().float() + change
            elif ".lora_" not in name:
                yield name, parameter.detach()

    def save(self, folder: Path, *, merged: bool) -> None:
        self._peft.save_pretrained(str(folder), save_embedding_layers=False)
        if merged:
            weights = {name: tensor.float().cpu() for name, tensor in self.merged()}
            self._model.save_pretrained(folder / "merged", state_dict=weights)
            self._model.config.dtype = torch.float32
            self._model.config.save_pretrained(folder / "merged")
