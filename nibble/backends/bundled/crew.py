"""Starts and ends the processes of a run: the learner, the engines and the graders."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

from nibble.backends.bundled.messages import Setup
from nibble.backends.bundled.prompts import Tokenizer
from nibble.backends.job import Job
from nibble.core.children import Child
from nibble.env.graders import Graders

LEARNER = -1  # in place of an engine's number

_ENV = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # which cuBLAS needs in order to repeat its results


def role(sender: int) -> str:
    return "learner" if sender == LEARNER else f"engine-{sender}"


def devices(gpus: int, engines: int) -> tuple[str, list[str]]:
    """The learner's device and each engine's. One GPU is shared by both."""
    if gpus <= 1:
        device = "cuda:0" if gpus else "cpu"
        return device, [device] * engines
    return "cuda:0", [f"cuda:{number}" for number in range(1, gpus)]


class Crew:
    def __init__(
        self, job: Job, tokenizer: Tokenizer, longest_prompt: int, deliver: Callable[[int, Any], None]
    ) -> None:
        """`deliver` gets each message with its sender, from other threads."""
        settings, logs = job.settings, job.out / "logs"
        logs.mkdir(exist_ok=True)
        learner_device, engine_devices = devices(settings.gpus, settings.placement.engines)
        # Synchronous runs repeat exactly, so their thread counts must not depend on timing.
        steady = settings.schedule.max_staleness == 0
        with ExitStack() as stack, _shared_file() as weights, _shared_file() as busy:
            busy.truncate(len(engine_devices) + 1)

            def start(sender: int, function: str, device: str, cores: int) -> Child:
                child = Child(
                    f"nibble.backends.bundled.workers:{function}",
                    log=logs / f"{role(sender)}.log",
                    env={name: os.environ.get(name, value) for name, value in _ENV.items()},
                    fds=(weights.fileno(), busy.fileno()),
                )
                stack.callback(child.kill)
                child.listen(partial(deliver, sender))
                setup = Setup(
                    settings=settings,
                    model=job.model,
                    device=device,
                    shares_device=device == learner_device,
                    stop_tokens=tokenizer.stop_tokens,
                    probe=tokenizer.probe,
                    longest_prompt=longest_prompt,
                    weights_fd=weights.fileno(),
                    cores_fd=None if steady else busy.fileno(),
                    cores=cores,
                    seat=sender + 1,
                )
                child.send(setup)
                return child

            self.learner = start(LEARNER, "learner_main", learner_device, job.cores)
            engine_cores = max(1, job.cores // len(engine_devices)) if steady else job.cores
            self.engines = [
                start(n, "engine_main", device, engine_cores) for n, device in enumerate(engine_devices)
            ]
            self.graders = Graders(job.code, job.allowance, logs / "graders.log")
            stack.callback(self.graders.close)
            self.close = stack.pop_all().close


def _shared_file() -> IO[bytes]:
    """A file with no name, so that nothing is left behind however the run ends."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("nibble"), "r+b")
    return tempfile.TemporaryFile()
