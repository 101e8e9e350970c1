"""A module's trainable weights: rounded copies to compute with, and fp32 masters that AdamW steps.

At a learning rate of 1e-6, a step on bf16 weights would be rounded away.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nibble.config.settings import Optimizer


class Trainable:
    def __init__(self, module: nn.Module, tuning: Optimizer, lr: float, dtype: torch.dtype) -> None:
        """Takes over `module`, whose trainable parameters are fp32."""
        self.parameters: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._fresh: set[str] = set()  # masters whose gradient is left from an earlier step
        self.masters = self._make_masters(dtype)
        self._tuning, self._lr = tuning, lr
        betas = (tuning.beta1, tuning.beta2)
        self._optimizer = torch.optim.AdamW(
            self.masters.values(), lr=lr, betas=betas, weight_decay=tuning.weight_decay, fused=True
        )

    def _make_masters(self, dtype: torch.dtype) -> dict[str, Tensor]:
        masters = {name: parameter.detach() for name, parameter in self.parameters.items()}
        for name, parameter in self.parameters.items():
            parameter.data = parameter.data.to(dtype)
            parameter.register_post_accumulate_grad_hook(partial(self._accumulate, name))
            masters[name].grad = torch.zeros_like(masters[name])
        return masters

    def move_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Has the module compute with these tensors from now on. In fp32 they become the masters too."""
        for name, parameter in self.parameters.items():
            parameter.data = tensors[name].copy_(parameter.data)
            if parameter.dtype == torch.float32:
                self.masters[name].data = tensors[name]

    def begin(self) -> None:
        """Before a gradient step's backward passes. It forgets any that were cut short."""
        self._fresh = set(self.masters)
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def clip(self) -> float:
        """After them. Gives the gradient's norm as it was."""
        for name in self._fresh:  # no token reached them, as with an idle expert
            self._gradient(name).zero_()
        return torch.nn.utils.clip_grad_norm_(self.masters.values(), self._tuning.max_grad_norm, foreach=True).item()

    @torch.no_grad()
    def step(self, lr_share: float) -> None:
        self._optimizer.param_groups[0]["lr"] = self._lr * lr_share
        self._optimizer.step()
        self.round()

    @torch.no_grad()
    def rehearse_step(self) -> None:
        """Takes a first step that changes nothing, so that the optimiser has all the memory that it will need."""
        self._optimizer.zero_grad(set_to_none=False)
        self.step(0.0)
        for state in self._optimizer.state.values():
            state["step"].zero_()

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        """Puts the masters in the module, to be saved: rounding them would undo the smallest steps."""
        rounded = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            for name, parameter in self.parameters.items():
                parameter.data = self.masters[name]
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = rounded[name]

    def state(self, *, weights: bool) -> dict[str, Any]:
        """The tensors themselves, to be saved or loaded into. The optimiser's settings stay those of this run."""
        adam: Any = self._optimizer.state
        for master in self.masters.values():
            if not adam[master]:
                step = torch.zeros((), dtype=torch.float32, device=master.device)
                adam[master] = {
                    "step": step,
                    "exp_avg": torch.zeros_like(master),
                    "exp_avg_sq": torch.zeros_like(master),
                }
        return {
            name: adam[master] | ({"weight": master.detach()} if weights else {})
            for name, master in self.masters.items()
        }

    def round(self) -> None:
        """After the masters have changed."""
        for name, parameter in self.parameters.items():
            if parameter.dtype != torch.float32:  # else it is the master itself
                parameter.data.copy_(self.masters[name])

    def _gradient(self, name: str) -> Tensor:
        gradient = self.masters[name].grad
        assert gradient is not None
        return gradient

    def _accumulate(self, name: str, parameter: Tensor) -> None:
        """Micro-batches' gradients are summed in fp32."""
        assert parameter.grad is not None
        if name in self._fresh:
            self._fresh.remove(name)
            self._gradient(name).copy_(parameter.grad)
        else:
            self._gradient(name).add_(parameter.grad)
        parameter.grad = None


class ShardedTrainable(Trainable):
    """FSDP's shards are the masters. It rounds them as it gathers them, and sums their gradients in fp32."""

    def _make_masters(self, dtype: torch.dtype) -> dict[str, Tensor]:
        return self.parameters

    @torch.no_grad()
    def clip(self) -> float:
        norm: Any = torch.nn.utils.clip_grad_norm_(self.masters.values(), self._tuning.max_grad_norm, foreach=True)
        return float(norm.full_tensor())

    def exact(self) -> Any:
        return contextlib.nullcontext()


def lr_share(tuning: Optimizer, update: int, updates: int) -> float:
    """Of the learning rate, for an update counted from 1. A decay would reach 0 just after the last."""
    if update <= tuning.warmup:
        return update / (tuning.warmup + 1)
    if tuning.schedule == "constant":
        return 1.0
    done = (update - 1 - tuning.warmup) / (updates - tuning.warmup)
    return 1 - done if tuning.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
