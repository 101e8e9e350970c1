"""The inside of a learner's process. Every rank hears every command, and the first answers for them all."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from nibble.env.chat.tokenizer import Tokenizer
from nibble.trainer import checkpoints
from nibble.trainer import messages as m
from nibble.trainer.checkpoints import POSITION, STATE
from nibble.trainer.learner.ranks import Ranks
from nibble.trainer.learner.update import Learner
from nibble.trainer.models.devices import torch_worker_process
from nibble.trainer.models.families import slow_path_reason
from nibble.trainer.models.hardware import Cores, free_memory
from nibble.trainer.models.weights import load_model
from nibble.trainer.weight_sync.sender import WeightSender
from nibble.trainer.worker_process import Heartbeat


def main(connection: Connection) -> None:
    with torch_worker_process(connection) as (setup, device, dtype, cores):
        ranks = _join(setup, device)

        def send(message: object) -> None:
            if ranks.leader:
                connection.send(message)

        load = partial(load_model, dtype=torch.float32, blank=not ranks.leader)
        model = load(setup.model)
        if reason := slow_path_reason(model.config):
            send(m.Notice("warning", f"training takes the slow path: {reason}"))
        sender = WeightSender(setup, model, dtype, send)
        again = partial(load, setup.model)
        learner = Learner(model, setup.settings, dtype, send, ranks, again, setup.plan.checkpointing)
        sender.attach(learner)
        learner.compile()
        learner.progress = Heartbeat(send, setup)
        if device.type == "cpu" and ranks.size == 1:
            _pace(model, cores, learner.progress)
        prompt_tokens, answer_tokens = setup.largest
        if device.type == "cpu":  # where a pass over an answer that fills a generous limit could take hours
            answer_tokens = min(answer_tokens, max(1, setup.settings.batch.micro_tokens - prompt_tokens))
        learner.rehearse(prompt_tokens, answer_tokens)

        def restore(folder: Path) -> None:
            saved = partial(load, replace(setup.model, source=str(folder), revision=None))
            weights_only = checkpoints.is_snapshot(folder) and not setup.settings.lora.rank
            learner.restore(folder / STATE, saved, state=not weights_only)

        if setup.checkpoint:
            restore(setup.checkpoint)
        free_memory()
        reply: object = m.Ready()
        while True:
            cores.rest()
            send(reply)
            message = connection.recv()
            cores.work()
            match message:
                case m.Update(examples, number):
                    metrics = learner.update(examples, number)
                    found = learner.advantages
                    advantages = [[found[e, a] for a in range(len(x.answers))] for e, x in enumerate(examples) if found]
                    reply = m.Updated(metrics, advantages or None, frozenset(learner.skipped))
                case m.PublishWeights():
                    weights = sender.send(learner, message)
                    reply = m.WeightsPublished(learner.probe(setup.probe), weights)
                case m.Save(folder):
                    _save(learner, ranks, setup, message)
                    reply = m.Saved(folder)
                case m.Snapshot(folder):
                    with _writing(folder, ranks) as unfinished:
                        learner.save(unfinished)
                        if setup.settings.lora.rank:  # an adapter is restored from its state, which is small
                            learner.save_state(unfinished / STATE)
                    reply = m.Ready()
                case m.Rehearse():
                    learner.rehearse(prompt_tokens, answer_tokens, optimizer=False)
                    reply = m.Ready()
                case m.Restore(folder):
                    restore(folder)
                    reply = m.Ready()
            if setup.plan.gpus == 1:  # the engine, which shares the GPU, may need what this left in torch's cache
                torch.cuda.empty_cache()


def _join(setup: m.WorkerSetup, device: torch.device) -> Ranks:
    if setup.plan.learners == 1:
        return Ranks(device)
    from nibble.trainer.learner.sharding import Sharded, meet

    meet(setup.transit / "ranks", setup.number, setup.plan.learners, device)
    return Sharded(device, setup.plan.shards)


def _pace(model: Any, cores: Cores, progress: Callable[[], None]) -> None:
    """Has the learner look at its share of the cores and report progress at each layer, forward and backward."""

    def between_layers(*_: object) -> None:
        cores.work()
        progress()

    for name, module in model.named_modules():
        if name.endswith(("o_proj", "down_proj", "c_proj")):
            module.register_forward_pre_hook(between_layers)
            trained = next((weight for weight in module.parameters() if weight.requires_grad), None)
            if trained is not None:
                trained.register_hook(between_layers)


def _writing(folder: Path, ranks: Ranks) -> contextlib.AbstractContextManager[Path]:
    return checkpoints.writing(folder) if ranks.leader else contextlib.nullcontext(checkpoints.draft(folder))


def _save(learner: Learner, ranks: Ranks, setup: m.WorkerSetup, order: m.Save) -> None:
    with _writing(order.folder, ranks) as unfinished:
        learner.save(unfinished, last=order.last)  # no rank gets past this before the first has begun it
        learner.save_state(unfinished / STATE)
        if ranks.leader:
            Tokenizer(setup.model).save(unfinished)
            (unfinished / POSITION).write_text(order.position)
