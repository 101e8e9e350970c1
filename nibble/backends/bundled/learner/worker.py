"""The inside of a learner's process. Every rank hears every command, and the first answers for them all."""

import contextlib
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from nibble.backends import checkpoints
from nibble.backends.bundled import messages as m
from nibble.backends.bundled.compute.devices import computing
from nibble.backends.bundled.compute.families import slow_path_reason
from nibble.backends.bundled.compute.hardware import Cores, free_memory
from nibble.backends.bundled.compute.weights import load_model
from nibble.backends.bundled.learner.ranks import Ranks
from nibble.backends.bundled.learner.transfer import Sender
from nibble.backends.bundled.learner.update import Learner
from nibble.backends.checkpoints import POSITION, STATE
from nibble.backends.inputs.prompts import Tokenizer


def main(connection: Connection) -> None:
    with computing(connection) as (setup, device, dtype, cores):
        ranks = _join(setup, device)

        def send(message: object) -> None:
            if ranks.leader:
                connection.send(message)

        load = partial(load_model, dtype=torch.float32, blank=not ranks.leader)
        model = load(setup.model)
        if reason := slow_path_reason(model.config):
            send(m.Notice("warning", f"training takes the slow path: {reason}"))
        sender = Sender(setup, model, dtype, send)
        saving = setup.plan.recompute, setup.plan.held_tokens
        learner = Learner(model, setup.settings, dtype, send, ranks, lambda: load(setup.model), *saving)
        learner.compile()
        learner.rehearse(*setup.largest)
        if folder := setup.checkpoint:
            learner.restore(folder / STATE, lambda: load(replace(setup.model, source=str(folder), revision=None)))
        if device.type == "cpu" and ranks.size == 1:
            _pace(model, cores)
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
                case m.Publish():
                    weights = sender.send(learner, message) if message.needed else None
                    reply = m.Published(learner.probe(setup.probe), weights)
                case m.Save(folder):
                    _save(learner, ranks, setup, message)
                    reply = m.Saved(folder)


def _join(setup: m.Setup, device: torch.device) -> Ranks:
    if setup.plan.learners == 1:
        return Ranks(device)
    from nibble.backends.bundled.learner.sharding import Sharded, meet

    meet(setup.transit / "ranks", setup.number, setup.plan.learners, device)
    return Sharded(device, setup.plan.shards)


def _pace(model: Any, cores: Cores) -> None:
    """Has the learner look at its share of the cores at each layer, forward and backward."""
    for name, module in model.named_modules():
        if name.endswith(("o_proj", "down_proj", "c_proj")):
            module.register_forward_pre_hook(lambda *_: cores.work())
            trained = next((weight for weight in module.parameters() if weight.requires_grad), None)
            if trained is not None:
                trained.register_hook(lambda _: cores.work())


def _save(learner: Learner, ranks: Ranks, setup: m.Setup, order: m.Save) -> None:
    others = contextlib.nullcontext(checkpoints.draft(order.folder))
    with checkpoints.writing(order.folder) if ranks.leader else others as unfinished:
        learner.save(unfinished, last=order.last)  # no rank gets past this before the first has begun it
        learner.save_state(unfinished / STATE)
        if ranks.leader:
            Tokenizer(setup.model).save(unfinished)
            (unfinished / POSITION).write_text(order.position)
