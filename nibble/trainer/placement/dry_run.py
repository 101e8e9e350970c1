"""Makes the plan for `nibble plan` without starting a run. The model and the GPUs may be hypothetical."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nibble.config.defaults import clashes, with_defaults
from nibble.config.environments import Problems
from nibble.config.machine import GPUS, Machine
from nibble.config.models import Model, find_model
from nibble.config.settings import Settings
from nibble.config.shape import Shape
from nibble.config.validation import read_settings
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.terminal import one_line
from nibble.env.datasets.loading import load_dataset
from nibble.trainer.placement.disk_space import disk_need, shortage
from nibble.trainer.placement.engine_choice import Software
from nibble.trainer.placement.forecast import Forecast, forecast
from nibble.trainer.placement.placing import find_hardware, find_software, place
from nibble.trainer.placement.plan import Plan


def plan_only(arguments: Mapping[str, Any], **described: Any) -> Plan:
    """Returns the plan that `plan_and_forecast` does."""
    return plan_and_forecast(arguments, **described)[0]


def plan_and_forecast(
    arguments: Mapping[str, Any],
    *,
    parameters: float | None = None,
    gpu: str | None = None,
    gpu_gigabytes: float | None = None,
    gpus_per_node: int | None = None,
) -> tuple[Plan, Forecast]:
    """Returns the plan and the whole run's forecast for the settings in `arguments`, which need no reward or dataset.

    `parameters` gives a model's size in place of a model, and the other options describe GPUs in place of the real
    ones. Raises `ConfigError` if a setting is wrong or no plan fits.
    """
    given, mistakes = read_settings(arguments)
    problems = Problems(mistakes)
    if parameters and arguments.get("model"):
        problems["--parameters"] = "the model gives its own size; leave one of the two out"
    if parameters:
        model: Model | None = Model("described", None, Shape.typical(parameters), None, thinks=False)
    else:
        model = problems.load("model", find_model, arguments.get("model"), "'smollm2-135m', or --parameters 7b")
    if gpu or gpu_gigabytes or gpus_per_node:
        machine, software = (_described(given, gpu, gpu_gigabytes, gpus_per_node, problems), Software(True, True))
    else:
        machine, software = find_hardware(given, problems), find_software(given)
    rows, notes = (0, []) if given.schedule.updates or problems else _count_rows(arguments, given)
    settings = with_defaults(given, model, rows, machine)
    for field, problem in clashes(settings, model, machine):
        problems.setdefault(field, problem + ", or describe GPUs with --gpu" * (field == "gpus"))
    turns = any(arguments.get(name) for name in ("tools", "env"))
    settings, plan = place(settings, model, machine, software, turns, problems)
    if problems or plan is None or model is None:
        raise ConfigError(f"{field}: {problem}" for field, problem in problems.items())
    if not (gpu or gpu_gigabytes or gpus_per_node):
        out = Path(str(arguments.get("out") or "runs")).expanduser()
        need = disk_need(model.shape, settings, plan, machine)
        if short := shortage(need, out.absolute(), resuming=arguments.get("resume") is True):
            plan = replace(plan, warnings=(*plan.warnings, f"out: {short[1]}"))
    if settings.backend != "bundled":
        notes.append(f"All of this is for nibble's own trainer, and not for the backend {one_line(settings.backend)}.")
    return plan, forecast(model.shape, settings, plan, machine, notes)


def _count_rows(arguments: Mapping[str, Any], given: Settings) -> tuple[int, list[str]]:
    """Returns the number of training prompts, which sets the default number of updates, or 0 and why it is unknown."""
    envs = arguments.get("envs")
    sections = [each for each in envs.values() if isinstance(each, Mapping)] if isinstance(envs, Mapping) else []
    named = [each for each in sections or [arguments] if each.get("dataset") is not None]
    if not named:
        return 0, ["A larger dataset makes a longer run; give yours, or schedule.updates, for the true length."]
    try:
        datasets = [load_dataset(each["dataset"], columns=each.get("columns") or given.columns) for each in named]
    except NibbleError as error:
        return 0, [f"The run may be longer, since its dataset could not be read: {one_line(str(error))}"]
    return sum(len(dataset.rows) for dataset in datasets), []


def _described(
    given: Settings, name: str | None, gigabytes: float | None, per_node: int | None, problems: Problems
) -> Machine:
    card = GPUS.get((name or "a100").lower())
    if card is None:
        problems["--gpu"] = f"{name!r} is not known; use one of {', '.join(GPUS)}, and --gpu-gigabytes for its memory"
    if given.gpus == 0:
        problems["gpus"] = "0 is the CPU, and GPUs are described; leave one of the two out"
    card, gpus = card or GPUS["a100"], given.gpus or 1
    card = replace(card, memory=gigabytes * 1e9) if gigabytes else card
    return Machine(cores=8 * gpus, gpus=gpus, gpu=card, gpus_per_node=per_node or 8)
