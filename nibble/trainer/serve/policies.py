"""The models that are served: for each name an engine and a learner. With LoRA, they share one base model each."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibble.api.serve import Setup
from nibble.trainer.inference.cache import BLOCK
from nibble.trainer.inference.runner_choice import paged_runner, unpaged_reason
from nibble.trainer.inference.runners import PlainRunner, Runner, block_bytes
from nibble.trainer.inference.torch_engine import TorchEngine
from nibble.trainer.learner.ranks import Ranks
from nibble.trainer.learner.update import Learner
from nibble.trainer.messages import Notice
from nibble.trainer.models.weights import load_model
from nibble.trainer.placement.memory import MOST_RUNNING

Factors = dict[str, tuple[Tensor, Tensor]]


@dataclass(eq=False)
class Policy:
    name: str
    engine: TorchEngine
    learner: Learner
    most_tokens: int  # of a prompt with its answer
    factors: Factors | None = None  # the adapter that its engine uses


class Policies(dict[str, Policy]):
    def __init__(self, setup: Setup, stop_tokens: frozenset[int], notify: Callable[[Notice], None]) -> None:
        s, plan = setup.settings, setup.plan
        device = torch.device("cuda" if s.gpus else "cpu")
        self._dtype = torch.bfloat16 if plan.bf16 else torch.float32
        self._model = load_model(setup.model, self._dtype).to(device)
        base = load_model(setup.model, torch.float32)
        self._active: Factors = {}
        if s.lora.rank:
            Ranks(device).place(base.requires_grad_(False), self._dtype)
        again = partial(_sharing, base) if s.lora.rank else partial(load_model, setup.model, torch.float32)
        for name in setup.names:
            runner: Runner
            if unpaged_reason(self._model.config):
                runner, room = PlainRunner(self._model), 2**31
            else:
                blocks = int(plan.kv_bytes / len(setup.names) // block_bytes(self._model))
                room = min((blocks - 2) * BLOCK, setup.model.context or 2**31)
                runner = paged_runner(self._model, blocks, room, graphs=not s.lora.rank, compiled=False)
            engine = TorchEngine(runner, s.sampling, s.cache, stop_tokens, MOST_RUNNING[bool(s.gpus)])
            own = again() if s.lora.rank else base
            learner = Learner(own, s, self._dtype, notify, Ranks(device), again, plan.checkpointing)
            self[name] = Policy(name, engine, learner, min(room, setup.model.context or room))
        self._adapts = bool(s.lora.rank)
        for path in learner.adapter_changes() if s.lora.rank else ():
            self._model.get_submodule(path).register_forward_hook(partial(self._adapt, path))

    def activate(self, policy: Policy) -> None:
        """Before its engine computes. One thread does so for all of them."""
        self._active = policy.factors or {}

    def hand_over(self, policy: Policy, version: int) -> None:
        """On the engines' thread, while the learner waits."""
        if self._adapts:
            factors = policy.learner.adapter_changes().items()
            policy.factors = {path: (down.to(self._dtype), up.to(self._dtype)) for path, (down, up) in factors}
        policy.engine.load(None if self._adapts else dict(policy.learner.weights()), version)

    def _adapt(self, path: str, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if path not in self._active:
            return output
        down, up = self._active[path]
        return output + inputs[0] @ down.T @ up.T


def _sharing(model: Any) -> Any:
    """A copy of the modules, around the same frozen weights."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
