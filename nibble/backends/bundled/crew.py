"""Starts and ends the processes of a run: the learner, the engines and the graders."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from nibble.backends.bundled.inputs import Inputs
from nibble.backends.bundled.messages import Setup
from nibble.backends.job import Job
from nibble.core.children import Child
from nibble.env.graders import Graders

LEARNER = -1  # in place of an engine's number

_WORKERS = "nibble.backends.bundled.workers"
_ENV = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # which cuBLAS needs in order to repeat its results


def role(sender: int) -> str:
    return "learner" if sender == LEARNER else f"engine-{sender}"


def devices(gpus: int, engines: int) -> tuple[str, list[str]]:
    """The learner's device and each engine's. One GPU is shared by both."""
    if gpus <= 1:
        device = "cuda:0" if gpus else "cpu"
        return device, [device] * engines
    return "cuda:0", [f"cuda:{number}" for number in range(1, gpus)]


def preload(job: Job) -> None:
    """Importing torch and transformers takes seconds. Where the workers can be forked, it is done once for all."""
    if _can_fork(job):
        for module in (_WORKERS, "transformers.models.llama.modeling_llama"):
            import_module(module)


def _can_fork(job: Job) -> bool:
    return sys.platform == "linux" and not job.settings.gpus  # CUDA does not survive a fork


class Crew:
    graders: Graders

    def __init__(self, job: Job, *, first: bool = True) -> None:
        """Starts the processes, which do and create nothing until `begin`. The `first` may fork this one."""
        fork = first and _can_fork(job)
        self._job, self._stack = job, ExitStack()
        self._weights, self._busy = (self._stack.enter_context(_shared_file()) for _ in range(2))
        self._busy.truncate(job.settings.placement.engines + 1)
        self.learner = self._start("learner_main", fork=fork)
        self.engines = [self._start("engine_main", fork=fork) for _ in range(job.settings.placement.engines)]

    def begin(self, inputs: Inputs, checkpoint: Path | None, deliver: Callable[[int, Any], None]) -> None:
        """`deliver` gets each message with its sender, from other threads."""
        self._inputs, self._checkpoint, self._deliver = inputs, checkpoint, deliver
        (self._job.out / "logs").mkdir(exist_ok=True)
        for sender, child in enumerate([self.learner, *self.engines], LEARNER):
            self._set_up(sender, child)
        self.graders = Graders(self._job.code, self._job.allowance, self._job.out / "logs" / "graders.log")
        self._stack.callback(self.graders.close)
        self.graders.learn_from(inputs.trial)

    def replace_engine(self, number: int) -> None:
        self.engines[number] = self._start("engine_main")
        self._set_up(number, self.engines[number])

    def close(self) -> None:
        self._deliver = lambda sender, message: None  # their deaths are no news
        self._stack.close()

    def _start(self, function: str, fork: bool = False) -> Child:
        env = {name: os.environ.get(name, value) for name, value in _ENV.items()}
        child = Child(
            f"{_WORKERS}:{function}", env=env, fds=(self._weights.fileno(), self._busy.fileno()), fork=fork
        )
        self._stack.callback(child.kill)
        return child

    def _set_up(self, sender: int, child: Child) -> None:
        job, settings = self._job, self._job.settings
        learner_device, engine_devices = devices(settings.gpus, settings.placement.engines)
        device = learner_device if sender == LEARNER else engine_devices[sender]
        # Synchronous runs repeat exactly, so their thread counts must not depend on timing.
        steady = settings.schedule.max_staleness == 0
        child.listen(lambda message: self._deliver(sender, message))
        setup = Setup(
            settings=settings,
            model=job.model,
            role=role(sender),
            out=job.out,
            checkpoint=self._checkpoint,
            device=device,
            shares_device=device == learner_device,
            stop_tokens=self._inputs.tokenizer.stop_tokens,
            probe=self._inputs.tokenizer.probe,
            longest_prompt=self._inputs.longest,
            weights_fd=self._weights.fileno(),
            cores_fd=None if steady else self._busy.fileno(),
            cores=max(1, job.cores // len(engine_devices)) if steady and sender != LEARNER else job.cores,
            seat=sender + 1,
        )
        child.send(setup)


def _shared_file() -> IO[bytes]:
    """A file with no name, so that nothing is left behind however the run ends."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("nibble"), "r+b")
    return tempfile.TemporaryFile()
