"""Checks the arguments of a call to `train`, and turns them into the `Job` that a backend runs."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from nibble.backends.bundled import Bundled
from nibble.backends.registry import find_backend, ignored, in_force
from nibble.config.algorithms import PickledFunction
from nibble.config.defaults import clashes, with_defaults
from nibble.config.environments import EnvironmentSpecs, Problems, load_environments
from nibble.config.machine import this_machine
from nibble.config.models import Model, find_model
from nibble.config.settings import Settings
from nibble.config.upgrades import with_earlier_defaults, without_new_defaults
from nibble.config.validation import read_settings
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.extras import require
from nibble.core.fingerprint import config_fingerprint, env_fingerprint
from nibble.core.ledger.layout import LEDGER
from nibble.core.open_run import check_free
from nibble.env.environments import roots
from nibble.env.rewards.loading import load_named
from nibble.trainer import checkpoints
from nibble.trainer.job import Job
from nibble.trainer.placement import placing

_FLAGS = ("resume", "allow_changes")


def require_training_stack() -> None:
    require("training", "train", "torch", "transformers", "cloudpickle", "psutil")


def prepare(arguments: Mapping[str, Any]) -> Job:
    """Returns the job that these arguments describe, or raises `ConfigError` with every problem in them.

    It loads no weights and creates nothing.
    """
    require_training_stack()
    from nibble.env.workers.pickling import pack

    # Read each argument by itself.
    given, mistakes = read_settings(arguments)
    problems = Problems(mistakes)
    resume, allow_changes = read_flags(arguments, problems)
    given, loss_functions = _with_loss_functions(given, problems)
    model = problems.load("model", find_model, arguments.get("model"), "'smollm2-135m'")
    before = len(problems)
    specs, environments = load_environments(arguments, given.eval.dataset, problems)
    unused = list(_unused_settings(given, specs)) if len(problems) == before else []
    code = problems.load("envs" if arguments.get("envs") else "reward", pack, environments)
    out = problems.load("out", partial(run_folder, resume=resume), arguments.get("out"))
    backend = problems.load("backend", find_backend, given.backend) or Bundled()
    problems |= dict(ignored(backend, f"the backend {given.backend}", given, arguments))

    # Fill in the defaults, and check the settings against each other.
    machine = placing.find_hardware(given, problems) if isinstance(backend, Bundled) else this_machine()
    given = with_earlier_defaults(given, out, allow_changes) if resume and out else given
    settings = with_defaults(given, model, sum(len(spec.dataset.rows) for spec in specs.values()), machine)
    problems |= dict(backend.problems(settings))
    settings = settings.changed(backend.fixed)
    mistyped = [f" {name}" for name in problems if "." in name]
    for field, problem in [*clashes(settings, model, machine), *unused]:
        if not any(name in problem for name in mistyped):  # a mistyped setting has its default, which may clash
            problems.setdefault(field, problem)

    # Place the learner and the engines on the hardware.
    plan = None
    if isinstance(backend, Bundled):
        has_turns = any(spec.has_turns for spec in specs.values())
        settings, plan = placing.place(settings, model, machine, placing.find_software(settings), has_turns, problems)
    if resume and out and (made := max(checkpoints.saved(out), default=0)) > settings.schedule.updates:
        problems.setdefault("schedule.updates", f"the run has made {made} updates already; raise it")
    if problems or not (model and code):
        raise ConfigError(f"{field}: {problem}" for field, problem in problems.items())

    settings = settings.changed({"eval.dataset": None})
    monitored = arguments.get("monitor") is not False
    config = _signed_config(settings, model, specs, loss_functions) | ({} if monitored else {"monitor": False})
    return Job(
        settings=settings,
        model=model,
        environments=specs,
        code=code,
        placement=plan,
        out=out or new_folder(model),
        resume=resume,
        allow_changes=allow_changes,
        monitored=monitored,
        cores=machine.cores,
        config_fingerprint=config_fingerprint(without_new_defaults(in_force(backend, config))),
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
            "only a reward for single answers has canaries; give one",
        ),
    ]
    for section, names, used, why in unused:
        for name in names:
            if not used and getattr(getattr(given, section), name) != getattr(getattr(default, section), name):
                yield f"{section}.{name}", f"{why} or remove this"


def read_flags(arguments: Mapping[str, Any], problems: Problems) -> tuple[bool, bool]:
    """Returns the arguments `resume` and `allow_changes`, each False if not given. Mistakes go into `problems`."""
    resume, allow_changes = (problems.load(name, _flag, arguments.get(name)) or False for name in _FLAGS)
    if resume and arguments.get("out") is None:
        problems["resume"] = "there is no run to go on with; give its folder as out"
    if allow_changes and not resume:
        problems["allow_changes"] = "has no effect on a new run; add resume=True or leave it out"
    return resume, allow_changes


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise NibbleError(f"got {value!r:.60}; it must be true or false")
    return value


def run_folder(out: object, resume: bool) -> Path:
    """Returns `out` as an absolute path. Raises `NibbleError` if a new run cannot be written there.

    With `resume`, a folder that already holds a ledger is accepted too.
    """
    if not isinstance(out, str | os.PathLike) or not str(out).strip():
        raise NibbleError(f"got {out!r:.60}; it must be a folder's path")
    path = Path(out).expanduser().absolute()
    if not (resume and (path / LEDGER).exists()) and (problem := check_free(path)):
        raise NibbleError(problem)
    return path


def new_folder(model: Model) -> Path:
    """Returns an unused path under runs/, named for the model and the time."""
    name = re.sub(r"[^\w.-]+", "-", Path(model.source).name.lower())
    stem = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}").absolute()
    candidates = (stem if n == 1 else stem.with_name(f"{stem.name}-{n}") for n in itertools.count(1))
    return next(path for path in candidates if not path.exists())
