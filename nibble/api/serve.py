"""`nibble serve`: checks its arguments, and runs the bundled trainer with an HTTP server as its source of groups."""

import asyncio
import re
import signal
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from nibble.api.prepare import new_folder, read_flags, run_folder
from nibble.api.run_process import run_job
from nibble.backends.bundled import Bundled
from nibble.backends.protocol import Session
from nibble.backends.registry import ignored, in_force
from nibble.config.defaults import clashes, with_defaults
from nibble.config.environments import Problems
from nibble.config.machine import this_machine
from nibble.config.models import find_model
from nibble.config.settings import Settings
from nibble.config.upgrades import with_earlier_defaults, without_new_defaults
from nibble.config.validation import read_settings
from nibble.core.errors import ConfigError, RunError
from nibble.core.fingerprint import config_fingerprint, env_fingerprint
from nibble.core.logs import log
from nibble.env.workers.pickling import pack
from nibble.trainer.job import Job
from nibble.trainer.orchestrator.main import Orchestrator
from nibble.trainer.orchestrator.worker_group import WorkerGroup, preload
from nibble.trainer.placement.placing import find_software, place
from nibble.trainer.serve.main import PolicyServer, serving_inputs
from nibble.trainer.shutdown import Ended, Shutdown

# The first release's server lacked these. Its runs must still resume, so each is signed only where it was given.
_SIGNED_IF_GIVEN = (
    *(f"placement.{name}" for name in ("learners", "engines", "tensor_parallel", "transfer")),
    *(f"placement.{name}" for name in ("vllm", "vllm_args", "servers")),
    *("schedule.checkpoint_minutes", "schedule.stall_seconds", "monitor.on_alarm"),
)


class _Serving(Bundled):
    """The bundled trainer, with clients in place of a dataset and a reward."""

    honours = (
        *("algorithm", "gpus", "seed", "resume", "lora", "critic", "cache", "placement.precision", "placement.engine"),
        *(f"sampling.{name}" for name in ("temperature", "top_p", "max_new_tokens")),
        *(f"optimizer.{name}" for name in ("lr", "warmup", "beta1", "beta2", "weight_decay", "max_grad_norm")),
        *(f"loss.{name}" for name in ("advantage", "objective", "entropy", "kl", "normalize", "max_weight")),
        *("loss.clip_low", "loss.clip_high", "batch.minibatches", "batch.micro_tokens"),
        *("schedule.max_staleness", "schedule.checkpoint_every", "schedule.keep_checkpoints"),
        *_SIGNED_IF_GIVEN,
    )
    fixed: ClassVar[Mapping[str, Any]] = {"monitor.canaries": 0, "loss.overlong": 0.0}
    listener: socket.socket
    token: str | None

    def check(self, job: Job) -> Iterable[str]:
        preload(job)
        self._orchestrator = Orchestrator(job, WorkerGroup(job, fork=True))
        self._inputs = serving_inputs(job)
        return self._orchestrator.check(self._inputs)

    def train(self, job: Job, session: Session) -> Ended:
        assert self._orchestrator is not None
        server = PolicyServer(job, self._inputs, self.listener, self.token)
        return asyncio.run(server.run(self._orchestrator, session.recorder, session.shutdown))


def serve(job: Job, listener: socket.socket, token: str | None) -> None:
    """Serves on `listener` until SIGINT or SIGTERM, and then seals the run as `stopped`.

    Clients must give `token`, unless it is None. Raises `ConfigError` if the run cannot start, and `RunError` if it
    fails.
    """
    backend, shutdown = _Serving(), Shutdown("the server was stopped")
    backend.listener, backend.token = listener, token

    def on_started() -> None:
        signal.signal(signal.SIGINT, lambda *_: shutdown.ask_to_stop())

    ended = run_job(job, backend, shutdown, on_started)
    if ended.status == "failed":
        raise RunError(f"the run in {job.out} failed: {ended.reason}")
    if ended.early:
        log.warning(f"stopped early: {ended.reason}")


def prepare(arguments: Mapping[str, Any], adapters: Sequence[str]) -> Job:
    """Returns the job for `nibble serve`, or raises `ConfigError` with every problem in the arguments.

    `adapters` names the LoRA adapters to serve, if any. It loads no weights and creates nothing.
    """
    given, mistakes = read_settings(arguments)
    problems, machine = Problems(mistakes), this_machine()
    problems |= dict(ignored(_Serving(), "nibble serve", given, arguments))
    problems |= dict(_unservable(given, arguments, adapters))
    resume, allow_changes = read_flags(arguments, problems)
    model = problems.load("model", find_model, arguments.get("model"), "'smollm2-135m'")
    out = problems.load("out", partial(run_folder, resume=resume), arguments.get("out"))
    if resume and out:
        given = with_earlier_defaults(given, out, allow_changes, also=("gpus", "placement.engine"))

    endless = {"schedule.updates": 2**40, "batch.prompts": max(8, given.batch.minibatches)}
    one_learner = {"placement.learners": 1} if len(adapters) > 1 and not given.placement.servers else {}
    settings = with_defaults(given.changed(endless | one_learner), model, 0, machine).changed(_Serving.fixed)
    for field, problem in clashes(settings, model, machine):
        problems.setdefault(field, problem)
    settings, plan = place(settings, model, machine, find_software(settings), False, problems)
    if plan and len(adapters) > 1 and max(plan.learners, given.placement.learners or 1) > 1:
        problems["--adapter"] = "several adapters are trained by one learner; serve one, or give the learner one GPU"
    if problems or not (model and plan):
        raise ConfigError(f"{field}: {problem}" for field, problem in problems.items())

    policies = tuple(adapters) or (Path(str(arguments["model"])).name,)
    monitored = arguments.get("monitor") is not False
    config = in_force(_Serving(), settings.model_dump())
    for name in _SIGNED_IF_GIVEN:
        if given.value(name) == Settings().value(name):
            section, _, key = name.partition(".")
            config[section].pop(key, None)
    config = without_new_defaults(config) | {"model": model.identity(), "served": list(policies)}
    return Job(
        settings=settings,
        model=model,
        environments={},
        code=pack({}),
        placement=replace(plan, transfer="adapters") if len(policies) > 1 else plan,
        out=out or new_folder(model),
        resume=resume,
        allow_changes=allow_changes,
        monitored=monitored,
        cores=machine.cores,
        config_fingerprint=config_fingerprint(config | ({} if monitored else {"monitor": False})),
        env_fingerprint=env_fingerprint(),
        policies=policies,
    )


def _unservable(given: Settings, arguments: Mapping[str, Any], adapters: Sequence[str]) -> Iterable[tuple[str, str]]:
    """Yields each argument that a server cannot take, with the reason."""
    yield from ((name, "the client brings this; remove it") for name in ("reward", "dataset") if name in arguments)
    if given.algorithm == "dapo" or ".py:" in f"{given.loss.advantage}{given.loss.objective}":
        yield "algorithm", "nibble serve has neither dapo's sampling nor your own functions; use another preset"
    if adapters and not given.lora.rank:
        yield "--adapter", "only LoRA adapters can share a model; add lora.rank=8"
    if len(set(adapters)) < len(adapters) or not all(re.fullmatch(r"\w[\w.-]{0,59}", name) for name in adapters):
        yield "--adapter", "give each adapter a name of its own, of letters, digits, dots and dashes"
