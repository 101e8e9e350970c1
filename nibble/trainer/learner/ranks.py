"""The operations by which a learner uses its devices. `Ranks` is for one device, and `ShardedRanks` for several."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class Ranks:
    """A learner with one rank, and the base class for several, which must all make the same calls in order."""

    size, leader = 1, True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def place(self, module: nn.Module, dtype: torch.dtype) -> None:
        """Moves an fp32 module to the device, and rounds its frozen weights to `dtype`."""
        round_frozen(module, dtype)
        module.to(self.device)

    def run(self, module: nn.Module, work: Callable[[], Tensor]) -> Tensor:
        """Calls `work`, a forward pass through `module`, with the module's weights gathered. Returns its result."""
        return work()

    def whole(self, tensor: Tensor) -> Tensor:
        """Returns the whole of a tensor that may be sharded across the ranks, detached."""
        return tensor.detach()

    @torch.no_grad()
    def assign(self, parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
        """Sets the parameters on every rank to rank 0's `values`, matched by name."""
        for name, parameter in parameters.items():
            parameter.copy_(values[name])

    def scatter(self, parts: Sequence[T]) -> T:
        """Returns this rank's item of `parts`. Only rank 0, the leader, needs to supply them."""
        return parts[0]

    def gather(self, value: T) -> list[T]:
        """Returns every rank's `value` on rank 0. Any other rank gets a list of just its own."""
        return [value]


def round_frozen(module: nn.Module, dtype: torch.dtype) -> None:
    for parameter in module.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
