"""Finds the hardware and software that a run would have, and puts the planner's answer into its settings."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nibble.backends.bundled.engines.vllm.command import find_command, is_beside
from nibble.backends.bundled.placement.engine_choice import Software, placement_clashes
from nibble.backends.bundled.placement.plan import Plan
from nibble.backends.bundled.placement.planner import make_plan
from nibble.backends.bundled.placement.remedies import refusal
from nibble.backends.defaults import clashes, with_defaults
from nibble.backends.machine import GPUS, Machine, this_machine
from nibble.backends.models import Model, find_model
from nibble.backends.settings import Settings
from nibble.backends.shape import Shape
from nibble.backends.sources import Problems
from nibble.backends.validation import ARGUMENTS, read_settings
from nibble.core.children import Child
from nibble.core.errors import ConfigError, NibbleError


def find_hardware(given: Settings, problems: Problems) -> Machine:
    return problems.load("placement.cluster", _survey, given.placement.cluster) or this_machine()


def _survey(address: str | None) -> Machine | None:
    """In a process of its own, since Ray takes over the one that connects."""
    if address is None:
        return None
    if importlib.util.find_spec("ray") is None:
        raise NibbleError('a cluster needs ray; run pip install ".[cluster]" in your clone of nibble')
    child = Child("nibble.backends.bundled.placement.cluster:survey")
    try:
        child.send(address)
        reply = child.connection.recv() if child.connection.poll(60) else "it did not answer in 60 s"
    except EOFError:
        reply = "the process that asked it died"
    finally:
        child.kill()
        child.connection.close()
    if not isinstance(reply, Machine):
        raise NibbleError(f"no Ray cluster at {address!r} ({reply}); start one with `ray start --head`")
    return reply


def find_software(given: Settings) -> Software:
    command = find_command(given.placement.vllm)
    return Software(command is not None, command is not None and is_beside(command))


def place(
    s: Settings, model: Model | None, machine: Machine, software: Software, turns: bool, problems: Problems
) -> Plan | None:
    """Adds to `problems` what stands in the way of a plan."""
    for field, problem in placement_clashes(s, software):
        problems.setdefault(field, problem)
    if model is None or any(field == "gpus" or field.startswith("placement.") for field in problems):
        return None
    plan = make_plan(model.shape, s, machine, software, turns)
    if plan is None:
        problems.setdefault(*refusal(model.shape, s, machine, software, turns))
    return plan


def following(s: Settings, plan: Plan) -> Settings:
    split = {
        f"placement.{name}": getattr(plan, name)
        for name in ("engine", "engines", "learners", "tensor_parallel")
    }
    return s.changed(split | {"batch.micro_tokens": plan.micro_tokens})


def plan_only(
    arguments: Mapping[str, Any],
    *,
    parameters: float | None = None,
    gpu: str | None = None,
    gpu_gigabytes: float | None = None,
    gpus_per_node: int | None = None,
) -> Plan:
    """For `nibble plan`: it needs no reward or dataset, and the model and the GPUs may be only described."""
    given, mistakes = read_settings(
        {name: value for name, value in arguments.items() if name not in ARGUMENTS}
    )
    problems = Problems(mistakes)
    if parameters and arguments.get("model"):
        problems["--parameters"] = "the model gives its own size; leave one of the two out"
    if parameters:
        model: Model | None = Model("described", None, Shape.typical(parameters), None, thinks=False)
    else:
        model = problems.load(
            "model", find_model, arguments.get("model"), "'smollm2-135m', or --parameters 7b"
        )
    if gpu or gpu_gigabytes or gpus_per_node:
        machine, software = (
            _described(given, gpu, gpu_gigabytes, gpus_per_node, problems),
            Software(True, True),
        )
    else:
        machine, software = find_hardware(given, problems), find_software(given)
    settings = with_defaults(given, model, 0, machine)
    for field, problem in clashes(settings, model, machine):
        problems.setdefault(field, problem + ", or describe GPUs with --gpu" * (field == "gpus"))
    turns = any(arguments.get(name) for name in ("tools", "env"))
    plan = place(settings, model, machine, software, turns, problems)
    if problems or plan is None:
        raise ConfigError(f"{field}: {problem}" for field, problem in problems.items())
    return plan


def _described(
    given: Settings, name: str | None, gigabytes: float | None, per_node: int | None, problems: Problems
) -> Machine:
    card = GPUS.get((name or "a100").lower())
    if card is None:
        problems["--gpu"] = (
            f"{name!r} is not known; use one of {', '.join(GPUS)}, and --gpu-gigabytes for its memory"
        )
    if given.gpus == 0:
        problems["gpus"] = "0 is the CPU, and GPUs are described; leave one of the two out"
    card, gpus = card or GPUS["a100"], given.gpus or 1
    card = replace(card, memory=gigabytes * 1e9) if gigabytes else card
    return Machine(cores=8 * gpus, gpus=gpus, gpu=card, gpus_per_node=per_node or 8)
