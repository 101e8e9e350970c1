"""The learner's end of weight sync. It puts the weights where the plan says that the engines get them."""

import base64
import os
import pickle
import shutil
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from nibble.trainer import messages as m
from nibble.trainer.placement.plan import NODE_ADDRESS
from nibble.trainer.weight_sync.files import write_files
from nibble.trainer.weight_sync.shared_memory import SharedWeights


class WeightSource(Protocol):
    """The methods of a learner that `WeightSender` calls."""

    def weights(self) -> Iterator[tuple[str, Tensor]]: ...
    def save(self, folder: Path) -> None: ...
    def move_into(self, tensors: Mapping[str, Tensor]) -> None: ...


class WeightSender:
    def __init__(self, setup: m.WorkerSetup, model: Any, dtype: torch.dtype, notify: Callable[[object], None]) -> None:
        """`model` must not be adapted or sharded yet. `notify` sends a message to the orchestrator."""
        self._setup, self._dtype, self._notify, self._leader = setup, dtype, notify, setup.number == 0
        self._model, self._in_place = model, setup.plan.learns_in_place(setup.settings.lora.rank)
        blank = ((name, torch.empty_like(parameter, device="meta")) for name, parameter in model.named_parameters())
        shapes = {name: list(weight.shape) for name, weight in self._for_engine(blank)}
        names = [str(dtype).removeprefix("torch.")] * len(shapes)
        self._layout = m.Layout(list(shapes), names, list(shapes.values()))
        descriptor = setup.weights_fd if self._leader else None
        self._shared = None if descriptor is None else SharedWeights(descriptor, model, dtype)
        self._folders: deque[Path] = deque()
        self._copies: dict[str, Tensor] = {}
        self._group: Any = None

    def attach(self, learner: WeightSource) -> None:
        """Moves the learner's weights into shared memory, if the plan says that the learner trains them there."""
        if self._in_place:
            assert self._shared is not None
            self._shared.write(learner.weights())  # frozen ones too
            learner.move_into(self._shared.tensors)

    def send(self, learner: WeightSource, command: m.PublishWeights) -> m.Weights:
        """Publishes the learner's weights by the planned route. Every rank must call it.

        On rank 0 it returns their folder or their CUDA IPC handles, or None for shared memory and NCCL.
        """
        kind = self._setup.plan.transfer
        if kind == "adapters":
            # An answer keeps the adapter that it began with, and vLLM may read that again.
            folder = self._new_folder(command.version, keep=self._setup.settings.schedule.max_staleness + 2)
            learner.save(folder)
            return folder
        if not self._leader:
            deque(learner.weights(), maxlen=0)  # it only helps to gather them
        elif kind == "files":
            folder = self._new_folder(command.version, keep=0)
            write_files(folder, ((name, w.to("cpu", self._dtype)) for name, w in self._for_engine(learner.weights())))
            return folder
        elif kind == "ipc":
            return self._handles(learner)
        elif kind == "nccl":
            self._broadcast(learner, command.new_group)
        elif self._in_place:
            self._notify(m.Broadcast(self._layout, None))
        else:
            assert self._shared is not None
            self._shared.write(learner.weights())
        return None

    def _for_engine(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights in the engine's format. For vLLM, that undoes transformers' renaming and fusing."""
        for name, weight in weights:
            on_vllm = self._setup.plan.engine == "vllm"
            yield from (revert_weight_conversion(self._model, {name: weight}) if on_vllm else {name: weight}).items()

    def _new_folder(self, version: int, keep: int) -> Path:
        while self._leader and len(self._folders) > keep:
            shutil.rmtree(self._folders.popleft(), ignore_errors=True)
        self._folders.append(self._setup.transit / f"version-{version}")
        return self._folders[-1]

    def _handles(self, learner: WeightSource) -> m.IpcHandles:
        """Returns CUDA IPC handles to a copy of the weights, which the learner's next update cannot change."""
        from torch.multiprocessing.reductions import reduce_tensor

        for name, weight in self._for_engine(learner.weights()):
            if name not in self._copies:
                self._copies[name] = weight.new_empty(weight.shape, dtype=self._dtype)
            self._copies[name].copy_(weight)
        torch.cuda.synchronize()
        gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        handles = [{gpu: reduce_tensor(self._copies[name])[1]} for name in self._layout.names]
        return m.IpcHandles(self._layout, base64.b64encode(pickle.dumps(handles)).decode())

    def _broadcast(self, learner: WeightSource, new_group: int) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        rendezvous = None
        if new_group:
            address = os.environ.get(NODE_ADDRESS, "127.0.0.1")
            with socket.create_server((address, 0)) as free:
                port = free.getsockname()[1]
            rendezvous = m.Rendezvous(address, port, 1 + new_group * self._setup.plan.tensor_parallel)
        self._notify(m.Broadcast(self._layout, rendezvous))
        if rendezvous:
            if self._group is not None:
                self._group.destroy()
            self._group = trainer_init(rendezvous)
        stream = torch.cuda.current_stream()
        for _, weight in self._for_engine(learner.weights()):
            self._group.broadcast(weight.to(self._dtype).contiguous(), src=0, stream=stream)
        stream.synchronize()
