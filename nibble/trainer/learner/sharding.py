"""The learner on several devices, with FSDP2 applied from outside the model."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from nibble.trainer.learner.ranks import Ranks, round_frozen
from nibble.trainer.models.families import layers_of
from nibble.trainer.placement.plan import NODE_ADDRESS

T = TypeVar("T")

_TIMEOUT = timedelta(hours=1)  # for the leader, which loads and saves the whole model while the others wait


def join_process_group(file: Path, rank: int, size: int, device: torch.device) -> None:
    """Joins this process to torch's process group, as `rank` of `size`. All ranks must be given the same `file`.

    On a cluster, rank 0 writes its address there. Ranks on one machine use the file itself as their store, so that they
    open no outside port.
    """
    stores: Any = dist  # whose stubs do not export them
    if (address := os.environ.get(NODE_ADDRESS)) is None:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if Path("/sys/class/net/lo").exists() else "lo0")
        store = stores.FileStore(str(file), size)
    elif rank == 0:
        store = stores.TCPStore(address, 0, size, True, _TIMEOUT, wait_for_workers=False)
        file.with_suffix(".new").write_text(f"{address} {store.port}")
        file.with_suffix(".new").rename(file)
    else:
        while file.name not in os.listdir(file.parent):  # noqa: PTH208 - NFS remembers that a name was missing
            time.sleep(0.2)
        leader, port = file.read_text().split()
        store = stores.TCPStore(leader, int(port), size, False, _TIMEOUT)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)


class _Root(nn.Module):
    """Gives FSDP a forward pass to hook, since packed passes call a model's parts and never the model itself."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class ShardedRanks(Ranks):
    """Several learner ranks, across which FSDP2 shards the weights, gradients and optimiser state."""

    def __init__(self, device: torch.device, shards: int) -> None:
        """Lays the ranks out so that each set of `shards` ranks holds one whole copy of the weights."""
        super().__init__(device)
        self.size, self.leader = dist.get_world_size(), dist.get_rank() == 0
        self._mesh = (
            init_device_mesh(device.type, (self.size,))
            if shards == self.size
            else init_device_mesh(device.type, (self.size // shards, shards), mesh_dim_names=("copy", "shard"))
        )
        self._roots: dict[nn.Module, _Root] = {}

    def place(self, module: nn.Module, dtype: torch.dtype) -> None:
        """Shards a module and fills it with rank 0's weights, so the other ranks need never load the model."""
        round_frozen(module, dtype)
        values = {name: parameter.detach() for name, parameter in module.named_parameters()}
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        layers = layers_of(getattr(module, "body", module))  # a critic has its model as its body
        self._roots[module] = _Root(module)
        for part in (*layers, self._roots[module]):
            unit: Any = fully_shard(part, mesh=self._mesh, mp_policy=policy, reshard_after_forward=True)
            # The loss's denominators already cover every rank, so gradients are summed and not averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self.assign(dict(module.named_parameters()), values)
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)

    def run(self, module: nn.Module, work: Callable[[], Tensor]) -> Tensor:
        result: Tensor = self._roots[module](work)
        return result

    def whole(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    @torch.no_grad()
    def assign(self, parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            assert isinstance(parameter, DTensor)
            value = torch.empty(parameter.shape, dtype=parameter.dtype, device=self.device)
            if self.leader:
                value.copy_(values[name])
            dist.broadcast(value, 0)
            own = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.to_local().copy_(own.to_local())

    def scatter(self, parts: Sequence[T]) -> T:
        own: list[Any] = [None]
        dist.scatter_object_list(own, list(parts) if self.leader else None, src=0)
        part: T = own[0]
        return part

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values if self.leader else None, dst=0)
        return values if self.leader else [value]
