"""Checks a call to `train` from top to bottom, and turns it into all that a trainer needs."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nibble.backends.registry import find_backend, ignored, in_force
from nibble.config.algorithms import PickledFunction
from nibble.config.defaults import clashes, with_defaults
from nibble.config.environments import EnvironmentSpec, EnvironmentSpecs, Problems, load_environments
from nibble.config.models import Model, find_model
from nibble.config.settings import Settings
from nibble.config.upgrades import with_earlier_defaults, without_new_defaults
from nibble.config.validation import read_settings
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.extras import require
from nibble.core.fingerprint import Fingerprint, config_fingerprint, env_fingerprint
from nibble.core.ledger.layout import LEDGER
from nibble.core.open_run import check_free
from nibble.env.datasets.rows import Row
from nibble.env.environments import roots
from nibble.env.rewards.loading import load_named
from nibble.trainer import checkpoints

if TYPE_CHECKING:
    from nibble.env.workers.graders import GraderLimits
    from nibble.env.workers.pickling import PickledEnvironments
    from nibble.trainer.placement.plan import Plan

_FLAGS = ("resume", "allow_changes")


@dataclass(frozen=True)
class Job:
    settings: Settings  # with every default filled in
    placed: "Plan | None"  # only the bundled trainer follows a plan
    model: Model
    sources: EnvironmentSpecs
    code: "PickledEnvironments"
    monitored: bool
    resume: bool
    allow_changes: bool
    out: Path
    cores: int
    config: Fingerprint
    env: Fingerprint

    @property
    def plan(self) -> "Plan":
        assert self.placed is not None
        return self.placed

    @property
    def rows(self) -> Sequence[Row]:
        return self.sources[None].dataset.rows

    @property
    def allowance(self) -> "GraderLimits":
        from nibble.env.workers.graders import GraderLimits

        grading = self.settings.grading
        return GraderLimits(
            grading.workers, grading.timeout, self.settings.turns.timeout, grading.gigabytes, grading.concurrency
        )


def require_training_stack() -> None:
    require("training", "train", "torch", "transformers", "cloudpickle", "psutil")


def prepare(arguments: Mapping[str, Any]) -> Job:
    """Raises `ConfigError` with every problem. Loads no weights and creates nothing."""
    require_training_stack()
    from nibble.env.workers.pickling import by_value, pack

    given, mistakes = read_settings(arguments)
    problems = Problems(mistakes)
    resume, allow_changes = read_flags(arguments, problems)
    own = {
        name: problems.load(f"loss.{name}", _own_function, value)
        for name, value in (("advantage", given.loss.advantage), ("objective", given.loss.objective))
        if callable(value) or ".py:" in value
    }
    shipped = {name: PickledFunction(problems.load(f"loss.{name}", by_value, own[name]) or b"") for name in own}
    given = given.model_copy(update={"loss": given.loss.model_copy(update=shipped)})
    model = problems.load("model", find_model, arguments.get("model"), "'smollm2-135m'")
    before = len(problems)
    sources, environments = load_environments(arguments, given.eval.dataset, problems)
    whole = len(problems) == before
    code = problems.load("envs" if arguments.get("envs") else "reward", pack, environments)
    out = problems.load("out", partial(run_folder, resume=resume), arguments.get("out"))

    backend = problems.load("backend", find_backend, given.backend) or find_backend("bundled")
    problems |= dict(ignored(backend, f"the backend {given.backend}", given, arguments))
    machine = backend._hardware(given, problems)
    given = with_earlier_defaults(given, out, allow_changes) if resume and out else given
    settings = with_defaults(given, model, sum(len(source.dataset.rows) for source in sources.values()), machine)
    problems |= dict(backend.problems(settings))
    settings = settings.changed(backend.fixed)
    mistyped = [f" {name}" for name in problems if "." in name]
    for field, problem in [*clashes(settings, model, machine), *(_idle(given, sources) if whole else ())]:
        if not any(name in problem for name in mistyped):  # else it clashes with a stand-in
            problems.setdefault(field, problem)
    turns = any(source.has_turns for source in sources.values())
    settings, plan = backend._placed(settings, model, machine, turns, problems)
    if resume and out and (made := max(checkpoints.saved(out), default=0)) > settings.schedule.updates:
        problems.setdefault("schedule.updates", f"the run has made {made} already; raise it")
    if problems or not (model and code):
        raise ConfigError(f"{field}: {problem}" for field, problem in problems.items())

    settings = settings.changed({"eval.dataset": None})
    monitored = arguments.get("monitor") is not False
    config: dict[str, Any] = settings.model_dump(exclude={"loss": set(own)}) | ({} if monitored else {"monitor": False})
    config["loss"] |= dict.fromkeys(own, "own")
    config["model"] = model.identity()
    if None in sources:
        config["dataset"], config["eval"]["dataset"] = (sources[None].identity()[key] for key in ("dataset", "eval"))
    else:
        config["envs"] = {name: source.identity() for name, source in sources.items()}
    return Job(
        settings=settings,
        placed=plan,
        model=model,
        sources=sources,
        code=code,
        monitored=monitored,
        resume=resume,
        allow_changes=allow_changes,
        out=out or new_folder(model),
        cores=machine.cores,
        config=config_fingerprint(without_new_defaults(in_force(backend, config))),
        env=env_fingerprint(**roots(environments), **own),
    )


def _idle(given: Settings, sources: Mapping[str | None, EnvironmentSpec]) -> Iterator[tuple[str, str]]:
    """Settings that these environments would leave unused."""
    every, default = sources.values(), Settings()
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


def _own_function(value: object) -> object:
    return load_named(value) if isinstance(value, str) else value


def run_folder(out: object, resume: bool) -> Path:
    if not isinstance(out, str | os.PathLike) or not str(out).strip():
        raise NibbleError(f"got {out!r:.60}; it must be a folder's path")
    path = Path(out).expanduser().absolute()
    if not (resume and (path / LEDGER).exists()) and (problem := check_free(path)):
        raise NibbleError(problem)
    return path


def new_folder(model: Model) -> Path:
    name = re.sub(r"[^\w.-]+", "-", Path(model.source).name.lower())
    stem = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}").absolute()
    candidates = (stem if n == 1 else stem.with_name(f"{stem.name}-{n}") for n in itertools.count(1))
    return next(path for path in candidates if not path.exists())
