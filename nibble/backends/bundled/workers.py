"""The insides of the engine and learner processes: thin shells that turn messages into calls."""

import contextlib
import os
import shutil
import signal
import traceback
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
import transformers

from nibble.backends.bundled import messages as m
from nibble.backends.bundled.decoder import slow_path_reason
from nibble.backends.bundled.engines.builtin import Engine
from nibble.backends.bundled.engines.cache import blocks_for
from nibble.backends.bundled.engines.runners import PagedRunner, PlainRunner, Runner, block_bytes
from nibble.backends.bundled.hardware import (
    Cores,
    compute_dtype,
    free_memory,
    is_out_of_memory,
    keep_freed_memory,
    return_freed_memory,
)
from nibble.backends.bundled.learner import Learner
from nibble.backends.bundled.resume import PROGRESS, STATE
from nibble.backends.bundled.weights import SharedWeights, load_model
from nibble.core.children import die_with_parent, name_this_process
from nibble.core.errors import NibbleError
from nibble.core.ledger import disk

_MAX_RUNNING = {
    "cpu": 128,
    "cuda": 1024,
}  # sequences in a decoding step; beyond these a token gets no cheaper


def engine_main(connection: Connection) -> None:
    with _worker(connection) as (setup, device, cores):
        settings = setup.settings
        dtype = compute_dtype(settings.placement.precision, device)
        model = load_model(setup.model, dtype, device)
        shared = SharedWeights(setup.weights_fd, model, dtype)
        engine = Engine(
            _runner(model, setup),
            settings.sampling,
            settings.cache,
            setup.stop_tokens,
            _MAX_RUNNING[device.type],
        )
        return_freed_memory()
        connection.send(m.Loaded(0, engine.probe(setup.probe)))
        while True:
            if not engine.busy:
                cores.rest()
            if engine.busy and not connection.poll():
                cores.work()
                if answers := _step(engine, connection):
                    connection.send(m.Generated(answers))
                continue
            match connection.recv():
                case m.Generate(requests):
                    for request in requests:
                        engine.add(request)
                case m.Load(version):
                    cores.work()
                    engine.load(shared.tensors, version)
                    connection.send(m.Loaded(version, engine.probe(setup.probe)))
                    if count := engine.preemptions:
                        engine.preemptions = 0
                        told = f"the KV cache was full, and {count} answers were recomputed; raise cache.gigabytes"
                        connection.send(m.Notice("preempted", told))
                case m.Abort():
                    connection.send(m.Aborted(engine.abort()))


def _step(engine: Engine, connection: Connection) -> list[m.Answer]:
    try:
        return engine.step()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or not (room := engine.shrink()):
            raise
    free_memory()
    connection.send(m.Notice("out_of_memory", f"the engine computes its answers again, {room} at a time"))
    return []


def learner_main(connection: Connection) -> None:
    with _worker(connection) as (setup, device, cores):
        model = load_model(setup.model, torch.float32, device)
        if reason := slow_path_reason(model.config):
            connection.send(m.Notice("warning", f"training takes the slow path: {reason}"))
        dtype = compute_dtype(setup.settings.placement.precision, device)
        shared = SharedWeights(setup.weights_fd, model, dtype)
        learner = Learner(model, setup.settings, dtype, connection.send)
        if folder := setup.checkpoint:
            saved = replace(setup.model, source=str(folder), revision=None)
            state = torch.load(folder / STATE, "cpu", weights_only=True)
            learner.restore(state, lambda: load_model(saved, torch.float32, torch.device("cpu")))
            del state
            shared.write(learner.weights())
        if device.type == "cpu":
            _pace(model, cores)
        return_freed_memory()
        reply: object = m.Published(learner.probe(setup.probe))
        while True:
            cores.rest()
            connection.send(reply)
            message = connection.recv()
            cores.work()
            match message:
                case m.Update(examples, number):
                    metrics = learner.update(examples, number)
                    found = {id(item.answer): advantage for item, advantage in learner.advantages.items()}
                    advantages = (
                        [[found[id(a)] for a in example.answers] for example in examples] if found else None
                    )
                    reply = m.Updated(metrics, advantages)
                case m.Publish():
                    shared.write(learner.weights())
                    reply = m.Published(learner.probe(setup.probe))
                case m.Save(folder):
                    _save(learner, setup, message)
                    reply = m.Saved(folder)


@contextlib.contextmanager
def _worker(connection: Connection) -> Iterator[tuple[m.Setup, torch.device, Cores]]:
    die_with_parent()
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # a cluster sends it to every process; the driver acts on it
    keep_freed_memory()
    transformers.logging.disable_progress_bar()
    setup: m.Setup = connection.recv()
    name_this_process(f"nibble-{setup.role}")
    with (setup.out / "logs" / f"{setup.role}.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        device = torch.device(setup.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.use_deterministic_algorithms(setup.settings.schedule.max_staleness == 0)
        cores = Cores(setup.cores_fd, setup.seat, setup.cores)
        cores.work()
        yield setup, device, cores
    except (EOFError, ConnectionError):
        raise
    except Exception as error:  # noqa: BLE001 - the driver seals the ledger with it as the reason
        traceback.print_exc()
        connection.send(m.Failed(_explain(error)))


def _explain(error: Exception) -> str:
    if isinstance(error, NibbleError):
        return str(error)
    if is_out_of_memory(error):
        return (
            "out of memory, even for one answer; lower cache.gigabytes, set lora.rank, or use a smaller model"
        )
    return f"{type(error).__name__}: {error}"


def _runner(model: Any, setup: m.Setup) -> Runner:
    gigabytes = setup.settings.cache.gigabytes
    if reason := slow_path_reason(model.config):
        if gigabytes is not None:
            raise NibbleError(
                f"cache.gigabytes: only the fast path has a cache budget, and {reason}; remove it"
            )
        return PlainRunner(model)
    if gigabytes is not None:
        budget = gigabytes * 1e9
    elif model.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(model.device)
        budget = total / 4 if setup.shares_device else free * 0.75
    else:
        budget = (
            psutil.virtual_memory().total / 8 / setup.settings.placement.engines
        )  # resident only once used
    blocks = int(budget // block_bytes(model))
    needed = blocks_for(setup.longest_prompt) + blocks_for(setup.settings.sampling.max_new_tokens)
    if blocks < needed:
        raise NibbleError(
            f"cache.gigabytes: {budget / 1e9:.3g} cannot hold the longest prompt with one whole answer; raise it "
            f"to {needed * block_bytes(model) * 1.01 / 1e9:.3g} or more, or lower sampling.max_new_tokens"
        )
    return PagedRunner(model, blocks)


def _pace(model: Any, cores: Cores) -> None:
    """Has the learner look at its share of the cores at each layer, forward and backward."""
    for name, module in model.named_modules():
        if name.endswith(("o_proj", "down_proj", "c_proj")):
            module.register_forward_pre_hook(lambda *_: cores.work())
            trained = next((weight for weight in module.parameters() if weight.requires_grad), None)
            if trained is not None:
                trained.register_hook(lambda _: cores.work())


def _save(learner: Learner, setup: m.Setup, order: m.Save) -> None:
    """A checkpoint is whole or absent, even after a power cut."""
    partial = order.folder.with_name(f".{order.folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        learner.save(partial, last=order.last)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            setup.model.source, revision=setup.model.revision
        )
        for folder in (partial, *partial.glob("merged")):
            tokenizer.save_pretrained(folder)
        (partial / STATE).parent.mkdir()
        torch.save(learner.state(), partial / STATE)
        (partial / PROGRESS).write_text(order.progress)
        for path in [*partial.rglob("*"), partial]:
            disk.sync_folder(path)  # which syncs a file as well
        partial.rename(order.folder)
        disk.sync_folder(order.folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
