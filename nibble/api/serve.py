"""Checks the arguments of `nibble serve` before anything loads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from nibble.api.prepare import new_folder, read_flags, run_folder
from nibble.backends.protocol import Backend
from nibble.backends.registry import ignored, in_force
from nibble.config.defaults import clashes, with_defaults
from nibble.config.environments import Problems
from nibble.config.machine import this_machine
from nibble.config.models import Model, find_model
from nibble.config.settings import Settings
from nibble.config.upgrades import with_earlier_defaults, without_new_defaults
from nibble.config.validation import read_settings
from nibble.core.errors import ConfigError
from nibble.core.fingerprint import config_fingerprint, env_fingerprint
from nibble.core.open_run import OpenRequest
from nibble.trainer.placement.engine_choice import Software
from nibble.trainer.placement.placing import place
from nibble.trainer.placement.plan import Plan


class _Serving(Backend):
    """Only for its lists of settings."""

    honours = (
        *("algorithm", "gpus", "seed", "resume", "lora", "critic", "cache", "placement.precision"),
        *(f"sampling.{name}" for name in ("temperature", "top_p", "max_new_tokens")),
        *(f"optimizer.{name}" for name in ("lr", "warmup", "beta1", "beta2", "weight_decay", "max_grad_norm")),
        *(f"loss.{name}" for name in ("advantage", "objective", "entropy", "kl", "normalize", "max_weight")),
        *("loss.clip_low", "loss.clip_high", "batch.minibatches", "batch.micro_tokens"),
        *("schedule.max_staleness", "schedule.checkpoint_every", "schedule.keep_checkpoints"),
    )
    fixed: ClassVar[Mapping[str, Any]] = {"placement.engine": "torch", "monitor.canaries": 0, "loss.overlong": 0.0}


@dataclass(frozen=True)
class Setup:
    settings: Settings
    model: Model
    plan: Plan
    names: tuple[str, ...]  # of the policies, as clients ask for them
    request: OpenRequest
    monitored: bool


def prepare(arguments: Mapping[str, Any], adapters: Sequence[str]) -> Setup:
    given, mistakes = read_settings(arguments)
    problems, machine = Problems(mistakes), this_machine()
    problems |= dict(ignored(_Serving(), "nibble serve", given, arguments))
    problems |= {name: "the client brings this; remove it" for name in ("reward", "dataset") if name in arguments}
    if given.algorithm == "dapo" or ".py:" in f"{given.loss.advantage}{given.loss.objective}":
        problems["algorithm"] = "nibble serve has neither dapo's sampling nor your own functions; use another preset"
    if (given.gpus or 0) > 1:
        problems["gpus"] = "nibble serve uses one; set gpus=1"
    if adapters and not given.lora.rank:
        problems["--adapter"] = "only LoRA adapters can share a model; add lora.rank=8"
    if len(set(adapters)) < len(adapters) or not all(re.fullmatch(r"\w[\w.-]{0,59}", name) for name in adapters):
        problems["--adapter"] = "give each a name of its own, of letters, digits, dots and dashes"
    resume, allow_changes = read_flags(arguments, problems)
    model = problems.load("model", find_model, arguments.get("model"), "'smollm2-135m'")
    out = problems.load("out", partial(run_folder, resume=resume), arguments.get("out"))
    given = with_earlier_defaults(given, out, allow_changes) if resume and out else given
    endless = {"schedule.updates": 2**40, "batch.prompts": max(8, given.batch.minibatches)}
    settings = given.changed(endless | {"gpus": min(1, machine.gpus) if given.gpus is None else given.gpus})
    settings = with_defaults(settings, model, 0, machine).changed(_Serving.fixed)
    for field, problem in clashes(settings, model, machine):
        problems.setdefault(field, problem)
    plan = place(settings, model, machine, Software(), False, problems)
    if problems or not (model and plan):
        raise ConfigError(f"{field}: {problem}" for field, problem in problems.items())
    settings = settings.changed({"batch.micro_tokens": plan.micro_tokens})
    names = tuple(adapters) or (Path(str(arguments["model"])).name,)
    monitored = arguments.get("monitor") is not False
    config = without_new_defaults(in_force(_Serving(), settings.model_dump())) | {
        "model": model.identity(),
        "served": list(names),
    }
    fingerprints = config_fingerprint(config | ({} if monitored else {"monitor": False})), env_fingerprint()
    request = OpenRequest(out or new_folder(model), *fingerprints, settings.monitor.rule, resume, allow_changes)
    return Setup(settings, model, plan, names, request, monitored)
