"""Generates for several LoRA adapters that share one copy of the base model.

Each adapter has a `TorchEngine` and a KV cache of its own. They take turns, and forward hooks on the shared model add
the output of whichever adapter's turn it is.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nibble.config.settings import Lora
from nibble.trainer.inference.runners import AnswerKey
from nibble.trainer.inference.torch_engine import TorchEngine
from nibble.trainer.messages import Answer, Floats, GenerationRequest, Ints
from nibble.trainer.weight_sync.files import LoraFactors, read_lora_factors


class AdapterEngines:
    """Stands in for one `TorchEngine` in the worker, and passes each call on to the engines of the adapters."""

    def __init__(self, model: Any, engines: Mapping[str, TorchEngine], lora: Lora) -> None:
        self._model, self._engines, self._lora = model, engines, lora
        self._factors: dict[str, LoraFactors] = {}  # by adapter; empty until the first `load_adapters`
        self._active: LoraFactors = {}
        self._ended: list[Answer] = []  # answers that ended in this step, kept in case a later engine fails
        self._stepping = next(iter(engines.values()))

    @property
    def busy(self) -> bool:
        return bool(self._ended) or any(engine.busy for engine in self._engines.values())

    def add(self, request: GenerationRequest) -> None:
        assert request.adapter is not None
        self._engines[request.adapter].add(request)

    def load_adapters(self, folder: Path, version: int) -> None:
        """Loads each adapter's weights from the subfolder of `folder` with its name, and labels them `version`."""
        first_load = not self._factors
        for name, engine in self._engines.items():
            self._factors[name] = read_lora_factors(folder / name, self._lora, self._model.device, self._model.dtype)
            engine.load(None, version)
        for layer in next(iter(self._factors.values())) if first_load else ():
            self._model.get_submodule(layer).register_forward_hook(partial(self._add_adapter_output, layer))

    def probe(self, tokens: Ints) -> Floats:
        return np.concatenate([engine.probe(tokens) for engine in self._in_turn()])

    def step(self) -> list[Answer]:
        for engine in self._in_turn():
            if engine.busy:
                self._stepping = engine
                self._ended += engine.step()
        ended, self._ended = self._ended, []
        return ended

    def shrink(self) -> int:
        return self._stepping.shrink()

    def take_streamed(self) -> list[Answer]:
        return [piece for engine in self._engines.values() for piece in engine.take_streamed()]

    def take_preemptions(self) -> int:
        return sum(engine.take_preemptions() for engine in self._engines.values())

    def cancel(self, key: AnswerKey) -> Answer | None:
        return next((answer for engine in self._engines.values() if (answer := engine.cancel(key))), None)

    def abort(self) -> list[Answer]:
        ended, self._ended = self._ended, []
        return ended + [answer for engine in self._engines.values() for answer in engine.abort()]

    def _in_turn(self) -> Iterator[TorchEngine]:
        """Yields each adapter's engine, after making the model's hooks apply that adapter."""
        for name, engine in self._engines.items():
            self._active = self._factors.get(name, {})
            yield engine

    def _add_adapter_output(self, layer: str, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        down, up = self._active[layer]
        return output + inputs[0] @ down.T @ up.T
