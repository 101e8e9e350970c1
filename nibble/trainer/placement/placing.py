"""Finds the hardware and software that a run would have, and puts the planner's answer into its settings."""

from nibble.config.environments import Problems
from nibble.config.machine import Machine, this_machine
from nibble.config.models import Model
from nibble.config.settings import Settings
from nibble.core.errors import NibbleError
from nibble.core.extras import require
from nibble.core.processes import ChildProcess
from nibble.trainer.placement.does_not_fit import explain_no_plan
from nibble.trainer.placement.engine_choice import Software, placement_clashes
from nibble.trainer.placement.plan import Plan
from nibble.trainer.placement.planner import make_plan
from nibble.trainer.placement.vllm_command import find_command, is_importable


def find_hardware(given: Settings, problems: Problems) -> Machine:
    return problems.load("placement.cluster", _ask_cluster, given.placement.cluster) or this_machine()


def _ask_cluster(address: str | None) -> Machine | None:
    """Returns the hardware of the Ray cluster at `address`, or None for no address. Raises `NibbleError` on failure.

    A child process asks, since Ray takes over the process that connects.
    """
    if address is None:
        return None
    require("a cluster", "cluster", "ray")
    child = ChildProcess("nibble.trainer.placement.cluster:describe_cluster")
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
    return Software(command is not None, command is not None and is_importable(command))


def place(
    s: Settings, model: Model | None, machine: Machine, software: Software, turns: bool, problems: Problems
) -> tuple[Settings, Plan | None]:
    """Returns the settings with the planner's choices filled in, and the plan.

    `turns` says whether rollouts have several turns. Conflicting settings are added to `problems`. If there is no plan,
    it returns the settings unchanged and None, and `problems` says why.
    """
    for field, problem in placement_clashes(s, software):
        problems.setdefault(field, problem)
    if model and not model.shape.known and s.gpus > 1 and not s.placement.servers:
        problems.setdefault(
            "gpus",
            "the model's config.json does not give hidden_size and num_hidden_layers, which the planner needs to split "
            "GPUs; add them to a copy of the model, or use one GPU",
        )
    if model is None or any(field == "gpus" or field.startswith("placement.") for field in problems):
        return s, None
    plan = make_plan(model.shape, s, machine, software, turns)
    if plan is None:
        problems.setdefault(*explain_no_plan(model.shape, s, machine, software, turns))
        return s, None
    split = {f"placement.{name}": getattr(plan, name) for name in ("engine", "engines", "learners", "tensor_parallel")}
    return s.changed(split | {"batch.micro_tokens": plan.micro_tokens}), plan
