"""Checks a call to `train` from top to bottom, and turns it into all that a trainer needs."""

import importlib.util
import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nibble.backends.defaults import clashes, with_defaults
from nibble.backends.machine import this_machine
from nibble.backends.models import Model, find_model
from nibble.backends.settings import Settings
from nibble.backends.validation import read_settings
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.fingerprint import Fingerprint, config_fingerprint, env_fingerprint
from nibble.core.recorder import check_free
from nibble.env.datasets import Dataset, load_dataset
from nibble.env.rewards import load_reward

if TYPE_CHECKING:
    from nibble.env.shipping import Parcel

_T = TypeVar("_T")
_TRAINING_STACK = ("torch", "transformers", "cloudpickle", "psutil")
_EXAMPLES = {
    "model": "'smollm2-135m'",
    "reward": "a function or 'math'",
    "dataset": "a list of rows or a file",
}


@dataclass(frozen=True)
class Job:
    settings: Settings  # with every default filled in
    model: Model
    reward: "Parcel"
    dataset: Dataset
    eval_dataset: Dataset | None
    out: Path
    cores: int
    config: Fingerprint
    env: Fingerprint


def require_training_stack() -> None:
    missing = [name for name in _TRAINING_STACK if importlib.util.find_spec(name) is None]
    if missing:
        raise NibbleError(f'training needs {missing[0]}; run pip install ".[train]" in your clone of nibble')


def prepare(arguments: Mapping[str, Any]) -> Job:
    """Raises `ConfigError` with every problem. Loads no weights and creates nothing."""
    require_training_stack()
    from nibble.env.shipping import pack

    given = dict(arguments)
    sources = {name: given.pop(name, None) for name in ("model", "reward", "dataset", "out")}
    unavailable = {name: given.pop(name, None) for name in ("resume", "tools", "monitor")}
    settings, problems = read_settings(given)
    problems |= {
        name: "not available in this version; remove it" for name, value in unavailable.items() if value
    }

    def checked(field: str, load: Callable[[Any], _T], source: Any) -> _T | None:
        if source is None:
            if field in _EXAMPLES:
                problems.setdefault(field, f"missing; give {_EXAMPLES[field]}")
            return None
        try:
            return load(source)
        except NibbleError as error:
            problems[field] = str(error)
            return None

    model = checked("model", find_model, sources["model"])
    reward = checked("reward", load_reward, sources["reward"])
    parcel = checked("reward", pack, reward)
    dataset = checked("dataset", load_dataset, sources["dataset"])
    eval_dataset = checked("eval.dataset", load_dataset, settings.eval.dataset)
    for field, data in (("dataset", dataset), ("eval.dataset", eval_dataset)):
        if reward and data and (unmet := reward.unmet(data.rows)):
            problems[field] = unmet
    out = checked("out", _free_folder, sources["out"])

    machine = this_machine()
    settings = with_defaults(settings, model, len(dataset.rows) if dataset else 0, machine)
    mistyped = set(problems)
    for field, problem in clashes(settings, model, machine):
        if not any(
            f" {name}" in problem for name in mistyped if "." in name
        ):  # else it clashes with a stand-in
            problems.setdefault(field, problem)
    if problems or not (model and reward and parcel and dataset):
        raise ConfigError(f"{field}: {problem}" for field, problem in problems.items())

    settings = settings.model_copy(update={"eval": settings.eval.model_copy(update={"dataset": None})})
    config: dict[str, Any] = settings.model_dump()
    config |= {"model": model.identity(), "dataset": _identity(dataset)}
    config["eval"]["dataset"] = eval_dataset and _identity(eval_dataset)
    config["placement"]["engine"] = "torch"
    return Job(
        settings=settings,
        model=model,
        reward=parcel,
        dataset=dataset,
        eval_dataset=eval_dataset,
        out=out or _new_folder(model),
        cores=machine.cores,
        config=config_fingerprint(config),
        env=env_fingerprint(reward=reward.function),
    )


def _identity(dataset: Dataset) -> dict[str, object]:
    return {"sha256": dataset.digest, "rows": len(dataset.rows)}


def _free_folder(out: object) -> Path:
    if not isinstance(out, str | os.PathLike) or not str(out).strip():
        raise NibbleError(f"got {out!r:.60}; it must be a folder's path")
    path = Path(out).expanduser().absolute()
    if problem := check_free(path):
        raise NibbleError(problem)
    return path


def _new_folder(model: Model) -> Path:
    name = re.sub(r"[^\w.-]+", "-", Path(model.source).name.lower())
    stem = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}").absolute()
    candidates = (stem if n == 1 else stem.with_name(f"{stem.name}-{n}") for n in itertools.count(1))
    return next(path for path in candidates if not path.exists())
