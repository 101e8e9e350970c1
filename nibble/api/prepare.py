"""Checks the arguments of a call to `train`, and turns them into the `Job` that a backend runs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nibble.api.arguments import Arguments
from nibble.backends.bundled import Bundled
from nibble.backends.registry import find_backend, ignored, in_force
from nibble.config.algorithms import PickledFunction
from nibble.config.environments import EnvironmentSpecs, Problems, load_environments
from nibble.config.machine import this_machine
from nibble.config.models import Model
from nibble.config.settings import Settings
from nibble.config.upgrades import without_new_defaults
from nibble.core.extras import require
from nibble.core.fingerprint import env_fingerprint
from nibble.env.environments import roots
from nibble.env.rewards.loading import load_named
from nibble.trainer import checkpoints
from nibble.trainer.job import Job
from nibble.trainer.placement import placing
from nibble.trainer.placement.disk_space import disk_need, shortage


def require_training_stack() -> None:
    require("training", "train", "torch", "transformers", "cloudpickle", "psutil")


def prepare(arguments: Mapping[str, Any]) -> Job:
    """Returns the job that these arguments describe, or raises `ConfigError` with every problem in them.

    It loads no weights, and creates nothing but a run that it restores from its backup.
    """
    require_training_stack()
    from nibble.env.workers.pickling import pack

    # Read each argument by itself.
    call = Arguments(arguments)
    problems, model = call.problems, call.model
    given, loss_functions = _with_loss_functions(call.given, problems)
    before = len(problems)
    specs, environments = load_environments(arguments, given, problems)
    unused = list(_unused_settings(given, specs)) if len(problems) == before else []
    code = problems.load("envs" if arguments.get("envs") else "reward", pack, environments)
    backend = problems.load("backend", find_backend, given.backend) or Bundled()
    problems |= dict(ignored(backend, f"the backend {given.backend}", given, arguments))

    # Fill in the defaults, and check the settings against each other.
    machine = placing.find_hardware(given, problems) if isinstance(backend, Bundled) else this_machine()
    given = call.with_earlier_defaults(given)
    settings = call.fill_in(given, backend, sum(len(spec.dataset.rows) for spec in specs.values()), machine, unused)

    # Place the learner and the engines on the hardware.
    plan = None
    if isinstance(backend, Bundled):
        has_turns = any(spec.has_turns for spec in specs.values())
        settings, plan = placing.place(settings, model, machine, placing.find_software(settings), has_turns, problems)
    if call.resume and call.out:
        made = checkpoints.newest(call.out)[0] if call.from_step is None else call.from_step
        if made > settings.schedule.updates:
            problems.setdefault("schedule.updates", f"the run has made {made} updates already; raise it")

    if plan and model and "out" not in problems:
        need = disk_need(model.shape, settings, plan, machine)
        if short := shortage(need, call.out or Path("runs").absolute(), resuming=call.resume):
            refused, message = short
            problems |= {"out": message} if refused else {}
            plan = replace(plan, warnings=(*plan.warnings, f"out: {message}"))

    settings = settings.changed({"eval.dataset": None})
    config = _signed_config(settings, call.checked_model(), specs, loss_functions)
    return call.job(
        without_new_defaults(in_force(backend, config)),
        settings=settings,
        environments=specs,
        code=code,
        placement=plan,
        cores=machine.cores,
        env_fingerprint=env_fingerprint(**roots(environments), **loss_functions),
    )


def _with_loss_functions(given: Settings, problems: Problems) -> tuple[Settings, dict[str, Any]]:
    """Loads the user's own `loss.advantage` and `loss.objective` functions. Mistakes go into `problems`.

    Returns settings in which those functions are pickled, and the functions themselves by name.
    """
    from nibble.env.workers.pickling import by_value

    functions = {
        name: problems.load(f"loss.{name}", load_named, value) if isinstance(value, str) else value
        for name, value in (("advantage", given.loss.advantage), ("objective", given.loss.objective))
        if callable(value) or ".py:" in value
    }
    pickled = {
        f"loss.{name}": PickledFunction(problems.load(f"loss.{name}", by_value, function) or b"")
        for name, function in functions.items()
    }
    return given.changed(pickled), functions


def _signed_config(
    settings: Settings, model: Model, specs: EnvironmentSpecs, loss_functions: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the settings as the ledger holds them, with digests in place of the model and the datasets."""
    config: dict[str, Any] = settings.model_dump(exclude={"loss": set(loss_functions)})
    config["loss"] |= dict.fromkeys(loss_functions, "own")
    config["model"] = model.identity()
    if None in specs:
        config["dataset"], config["eval"]["dataset"] = (specs[None].identity()[key] for key in ("dataset", "eval"))
    else:
        config["envs"] = {name: spec.identity() for name, spec in specs.items()}
    return config


def _unused_settings(given: Settings, specs: EnvironmentSpecs) -> Iterator[tuple[str, str]]:
    """Yields each setting that the user changed and these environments would not use, with the reason."""
    every, default = specs.values(), Settings()
    unused = [
        (
            "eval",
            ("every", "samples", "threshold"),
            any(s.held_out for s in every),
            "there is nothing to evaluate on; give eval.dataset",
        ),
        (
            "turns",
            tuple(type(given.turns).model_fields),
            any(s.has_turns for s in every),
            "every rollout has one turn; give tools or env",
        ),
        (
            "monitor",
            ("canaries",),
            any(s.has_canaries for s in every) or not given.monitor.canaries,
            "a game cannot be graded again, so it has no canaries; use a reward with no env",
        ),
    ]
    for section, names, used, why in unused:
        for name in names:
            if not used and getattr(getattr(given, section), name) != getattr(getattr(default, section), name):
                yield f"{section}.{name}", f"{why} or remove this"
