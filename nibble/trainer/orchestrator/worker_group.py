"""Starts and ends a run's processes, on this machine or on a cluster: learner ranks, engines and graders.

An engine is known by its number, from 0 up. The learner's ranks count down from `LEARNER`.
"""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING

from nibble.core.processes import ChildProcess, Exited, Unblocking, Worker
from nibble.env.workers import remote_graders
from nibble.env.workers.graders import Graders
from nibble.env.workers.pool import Workers
from nibble.trainer import messages as m
from nibble.trainer.job import Job
from nibble.trainer.placement.plan import Plan
from nibble.trainer.preflight import Inputs

if TYPE_CHECKING:
    from nibble.trainer.placement.cluster import Cluster

LEARNER = -1

_LEARNER_MODULE = "nibble.trainer.learner.worker"
ENGINE_MODULES = {"torch": "nibble.trainer.inference.worker", "vllm": "nibble.trainer.inference.vllm.worker"}
_STACK_SECONDS = 1.0  # how long a frozen worker gets to write its stack


def role(worker: int) -> str:
    """Returns a worker's name, as in its log file: `engine-0`, `learner`, or `learner-1` for the second rank."""
    return f"engine-{worker}" if worker >= 0 else "learner" if worker == LEARNER else f"learner-{LEARNER - worker}"


def worker_environment(plan: Plan) -> dict[str, str]:
    """Returns the environment variables for a learner or an engine. Those that the user has set keep their values."""
    wanted = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # cuBLAS needs this in order to repeat its results
    # Micro-batches of ever new sizes would fragment fixed segments. Expandable ones cannot always be shared by IPC.
    if plan.gpus and plan.transfer != "ipc" and "PYTORCH_ALLOC_CONF" not in os.environ:
        wanted["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


def preload(job: Job) -> None:
    """Imports torch and transformers in this process if the workers can be forked from it, which saves seconds."""
    if _can_fork(job):
        for module in (_LEARNER_MODULE, ENGINE_MODULES[job.plan.engine], "transformers.models.llama.modeling_llama"):
            import_module(module)


def _can_fork(job: Job) -> bool:
    """Returns whether workers may be forked: only on Linux and the CPU, since CUDA does not survive a fork."""
    return sys.platform == "linux" and not job.settings.gpus and not job.settings.placement.cluster


class WorkerGroup:
    def __init__(self, job: Job, *, fork: bool = False, cluster: "Cluster | None" = None) -> None:
        """Starts the learner's and engines' processes, which wait for `begin`. On a cluster, `begin` starts them.

        With `fork` they are forked where that is possible, so no other thread may be running.
        """
        self.cluster, self._job, self._stack = cluster, job, ExitStack()
        self.engines: dict[int, Worker] = {}
        self._learners: list[Worker] = []
        self._heeded: dict[int, Worker] = {}  # the workers whose messages still count
        self._weights, self._busy = (self._stack.enter_context(_shared_file()) for _ in range(2))
        self._busy.truncate(job.plan.engines + job.plan.learners)
        self._stack.callback(self._kill_all)
        if not job.settings.placement.cluster:
            self._start_all(fork and _can_fork(job))

    def reserve_cluster(self) -> None:
        """Reserves the run's places on its cluster, if it has one. Raises `ConfigError` if there is no room."""
        if self._job.settings.placement.cluster:
            from nibble.trainer.placement.cluster import Cluster

            self.cluster = Cluster(self._job.settings, self._job.plan, self._job.model, self._job.out)

    def start_graders(self, inputs: Inputs, on_replaced: Callable[[str], None]) -> Graders:
        """Returns the run's graders, which the caller must close. `on_replaced` is told of each lost machine."""
        job, cluster, logs = self._job, self.cluster, self._job.out / "logs"
        tell = partial(_call_on, asyncio.get_running_loop(), on_replaced)

        def pools_on_cluster() -> Sequence[Workers]:
            assert cluster is not None
            start = partial(cluster.start, "graders", target=remote_graders.TARGET, env={})
            return remote_graders.RemoteGraders(job.code, job.grader_limits, logs, start, tell).pools

        graders = Graders(job.code, job.grader_limits, logs / "graders.log", pools_on_cluster if cluster else None)
        if inputs.calibration:
            graders.start(inputs.calibration)
        return graders

    def begin(self, inputs: Inputs, checkpoint: Path | None, receive: Callable[[int, object], None]) -> None:
        """Has the workers load the model, and the learner restore `checkpoint`.

        `receive` is called on the running event loop with each message and its sender. A worker's last message is
        `Failed` or `Exited`.
        """
        self._inputs, self._checkpoint, self._receive = inputs, checkpoint, receive
        self._loop, transit = asyncio.get_running_loop(), self._job.out / "transit"
        shutil.rmtree(transit, ignore_errors=True)  # a run that was killed leaves it behind
        transit.mkdir(exist_ok=True)
        self._transit = Path(tempfile.mkdtemp(dir=transit))
        if self.cluster:
            self._start_all(fork=False)
        for number, worker in [*((LEARNER - rank, w) for rank, w in enumerate(self._learners)), *self.engines.items()]:
            self._set_up(number, worker)

    def send_to_learner(self, command: m.Command) -> None:
        """Sends a command to every rank. Only rank 0 gets an update's groups, and deals them to the others."""
        for_others = replace(command, groups=[]) if isinstance(command, m.Update) else command
        for rank, learner in reversed(list(enumerate(self._learners))):
            learner.send(for_others if rank else command)

    def give_up_on(self, number: int, how: str) -> None:
        """Has a frozen worker write its stack to its log, and a second later reports it as `Exited(how)`.

        Any of the learner's ranks may be the one that the others wait for, so each writes its own stack.
        """
        if self._heeded.pop(number, None):
            for worker in self._learners if number == LEARNER else [self.engines[number]]:
                worker.log_stack()
            self._stack.callback(self._loop.call_later(_STACK_SECONDS, self._receive, number, Exited(how)).cancel)

    def replace_engine(self, number: int) -> None:
        self.engines[number].kill()
        self.engines[number] = self._start(number)
        self._set_up(number, self.engines[number])

    def retire_engine(self, number: int) -> None:
        self.engines.pop(number).kill()

    def close(self) -> None:
        """Kills the learner and the engines. No message of theirs is passed on after this."""
        self._heeded.clear()
        self._stack.close()

    def _kill_all(self) -> None:
        for worker in [*self._learners, *self.engines.values()]:
            worker.kill()
        if hasattr(self, "_transit"):
            shutil.rmtree(self._transit.parent, ignore_errors=True)

    def _start_all(self, fork: bool) -> None:
        self._learners += (self._start(LEARNER - rank, fork) for rank in range(self._job.plan.learners))
        self.engines |= {number: self._start(number, fork) for number in range(self._job.plan.engines)}

    def _start(self, number: int, fork: bool = False) -> Worker:
        env = worker_environment(self._job.plan)
        target = f"{_LEARNER_MODULE if number < 0 else ENGINE_MODULES[self._job.plan.engine]}:main"
        if self.cluster:
            kind, place = ("learners", LEARNER - number) if number < 0 else ("engines", number)
            return self.cluster.start(kind, place, target, env)
        return Unblocking(ChildProcess(target, env=env, fds=(self._weights.fileno(), self._busy.fileno()), fork=fork))

    def _set_up(self, number: int, worker: Worker) -> None:
        job, plan = self._job, self._job.plan

        def pass_on(message: object) -> None:
            if self._heeded.get(number) is worker:
                if isinstance(message, m.Failed | Exited):
                    del self._heeded[number]
                self._receive(number, message)

        self._heeded[number] = worker
        worker.listen(partial(_call_on, self._loop, pass_on))
        # A synchronous run must repeat exactly, so its thread counts must not depend on timing.
        fixed_threads = job.settings.schedule.max_staleness == 0 or plan.learners > 1
        place, peers = (LEARNER - number, plan.learners) if number < 0 else (number, plan.engines)
        setup = m.WorkerSetup(
            settings=job.settings,
            model=job.model,
            plan=plan,
            role=role(number),
            number=place,
            out=job.out,
            transit=self._transit,
            checkpoint=self._checkpoint,
            gpus=self._gpus(number),
            stop_tokens=self._inputs.tokenizer.stop_tokens,
            probe=self._inputs.tokenizer.probe,
            longest_prompt=self._inputs.longest_prompt,
            weights_fd=self._weights.fileno() if plan.transfer == "memory" else None,
            cores_fd=None if fixed_threads or self.cluster else self._busy.fileno(),
            cores=1 if self.cluster else max(1, job.cores // peers) if fixed_threads else job.cores,
            seat=number + plan.learners,
            largest=self._inputs.largest,
            adapters=job.adapters,
        )
        worker.send(setup)

    def _gpus(self, number: int) -> tuple[int, ...]:
        """Returns a worker's GPUs. The learner has the first ones. On a cluster, each worker sees only its own."""
        plan, width = self._job.plan, 1 if number < 0 else self._job.plan.tensor_parallel
        first = LEARNER - number if number < 0 else plan.learners + number * width
        first = 0 if self.cluster or plan.gpus == 1 else first
        return tuple(range(first, first + width)) if plan.gpus else ()


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., None], argument: object) -> None:
    """Has the event loop call the function, from any thread. It does nothing once the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(function, argument)


def _shared_file() -> IO[bytes]:
    """Returns a file with no name, so that nothing is left behind however the run ends."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("nibble"), "r+b")
    return tempfile.TemporaryFile()
