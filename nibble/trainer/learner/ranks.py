"""What the learner needs from its devices. This is the case of one; `sharding.Sharded` is the case of several."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class Ranks:
    """With several, every rank must make the same calls in the same order."""

    size, leader = 1, True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def place(self, module: nn.Module, dtype: torch.dtype) -> None:
        """Moves an fp32 module to the device. Frozen weights need no more than the compute precision."""
        round_frozen(module, dtype)
        module.to(self.device)

    def run(self, module: nn.Module, work: Callable[[], Tensor]) -> Tensor:
        """A forward pass that uses the module's weights."""
        return work()

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @torch.no_grad()
    def assign(self, parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
        """From the leader's values."""
        for name, parameter in parameters.items():
            parameter.copy_(values[name])

    def scatter(self, parts: Sequence[T]) -> T:
        """This rank's own of the leader's parts."""
        return parts[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's, on the leader."""
        return [value]


def round_frozen(module: nn.Module, dtype: torch.dtype) -> None:
    for parameter in module.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
