"""The inside of a torch engine's process: a thin shell that turns messages into calls."""

from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nibble.core.errors import NibbleError
from nibble.trainer import messages as m
from nibble.trainer.inference.cache import blocks_for
from nibble.trainer.inference.runner_choice import paged_runner, unpaged_reason
from nibble.trainer.inference.runners import PlainRunner, Runner, block_bytes
from nibble.trainer.inference.torch_engine import TorchEngine
from nibble.trainer.models.devices import torch_worker_process
from nibble.trainer.models.hardware import free_memory, is_out_of_memory, return_freed_memory
from nibble.trainer.models.weights import SharedWeights, load_model, read_files
from nibble.trainer.placement.memory import MOST_RUNNING
from nibble.trainer.worker_process import Heartbeat


def main(connection: Connection) -> None:
    with torch_worker_process(connection) as (setup, device, dtype, cores):
        settings = setup.settings
        model = load_model(setup.model, dtype).to(device)
        shared = {} if setup.weights_fd is None else SharedWeights(setup.weights_fd, model, dtype).tensors
        most = MOST_RUNNING[bool(setup.gpus)]
        engine = TorchEngine(_runner(model, setup), settings.sampling, settings.cache, setup.stop_tokens, most)
        return_freed_memory()
        connection.send(m.WeightsLoaded(m.UNKNOWN, engine.probe(setup.probe)))
        progress = Heartbeat(connection.send, setup)
        while True:
            if not engine.busy:
                cores.rest()
            if engine.busy and not connection.poll():
                cores.work()
                if answers := _step(engine, connection):
                    connection.send(m.Generated(answers))
                progress()
                continue
            match connection.recv():
                case m.Generate(requests):
                    for request in requests:
                        engine.add(request)
                case m.LoadWeights(version, weights):
                    cores.work()
                    engine.load(read_files(weights) if isinstance(weights, Path) else shared, version)
                    connection.send(m.WeightsLoaded(version, engine.probe(setup.probe)))
                    if count := engine.preemptions:
                        engine.preemptions = 0
                        told = f"the KV cache was full, and {count} answers were recomputed; raise cache.gigabytes"
                        connection.send(m.Notice("preempted", told))
                case m.Abort():
                    connection.send(m.Aborted(engine.abort()))


def _step(engine: TorchEngine, connection: Connection) -> list[m.Answer]:
    try:
        return engine.step()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or not (room := engine.shrink()):
            raise
    free_memory()
    connection.send(m.Notice("out_of_memory", f"the engine computes its answers again, {room} at a time"))
    return []


def _runner(model: Any, setup: m.WorkerSetup) -> Runner:
    if reason := unpaged_reason(model.config):
        if setup.settings.cache.gigabytes is not None:
            raise NibbleError(f"cache.gigabytes: only nibble's own KV cache has a budget, and {reason}; remove it")
        return PlainRunner(model)
    budget = setup.plan.kv_bytes
    blocks = int(budget // block_bytes(model))
    needed = blocks_for(setup.longest_prompt) + blocks_for(setup.settings.sampling.max_new_tokens)
    if blocks < needed:
        raise NibbleError(
            f"cache.gigabytes: {budget / 1e9:.3g} cannot hold the longest prompt with one whole answer; raise it "
            f"to {needed * block_bytes(model) * 1.01 / 1e9:.3g} or more, or lower sampling.max_new_tokens"
        )
    return paged_runner(model, blocks, setup.longest_prompt + setup.settings.sampling.max_new_tokens)
