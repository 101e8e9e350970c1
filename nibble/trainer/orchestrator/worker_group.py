"""Starts and ends the processes of a run, here or on a cluster: the learner's ranks, the engines and the graders."""

import os
import shutil
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from nibble.api.prepare import Job
from nibble.core.processes import ChildProcess, Exited, Unblocking, Worker
from nibble.env.workers import remote_graders as stations
from nibble.env.workers.graders import Graders
from nibble.trainer import messages as m
from nibble.trainer.placement.plan import Plan
from nibble.trainer.preflight import Inputs

if TYPE_CHECKING:
    from nibble.trainer.placement.cluster import Cluster

LEARNER = -1  # in place of an engine's number; its other ranks count down from here

_LEARNER = "nibble.trainer.learner.worker"
ENGINES = {"torch": "nibble.trainer.inference.worker", "vllm": "nibble.trainer.inference.vllm.worker"}
_REPLACEMENTS = 3  # in a row, of an engine that dies before it has answered
_STACK_SECONDS = 1.0  # that a frozen worker gets to write its stack


def role(sender: int) -> str:
    return f"engine-{sender}" if sender >= 0 else "learner" if sender == LEARNER else f"learner-{LEARNER - sender}"


def worker_environment(plan: Plan) -> dict[str, str]:
    """Returns the variables that a learner or an engine needs. Those that the user has set stand."""
    wanted = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # which cuBLAS needs in order to repeat its results
    # Micro-batches of ever new sizes would fragment fixed segments. Expandable ones cannot always be shared by IPC.
    if plan.gpus and plan.transfer != "ipc" and "PYTORCH_ALLOC_CONF" not in os.environ:
        wanted["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


def preload(job: Job) -> None:
    """Importing torch and transformers takes seconds. Where the workers can be forked, it is done once for all."""
    if _can_fork(job):
        for module in (_LEARNER, ENGINES[job.plan.engine], "transformers.models.llama.modeling_llama"):
            import_module(module)


def _can_fork(job: Job) -> bool:
    """CUDA does not survive a fork."""
    return sys.platform == "linux" and not job.settings.gpus and not job.settings.placement.cluster


class Crew:
    graders: Graders

    def __init__(self, job: Job, *, fork: bool = False, cluster: "Cluster | None" = None) -> None:
        """Starts this machine's processes, which do and create nothing until `begin`."""
        self.cluster, self._job, self._stack = cluster, job, ExitStack()
        self.engines: dict[int, Worker] = {}
        self._learners: list[Worker] = []
        self._ended: dict[int, threading.Event] = {}  # set once a worker's messages no longer count
        self._deaths: Counter[int] = Counter()
        self._weights, self._busy = (self._stack.enter_context(_shared_file()) for _ in range(2))
        self._busy.truncate(job.plan.engines + job.plan.learners)
        self._stack.callback(self._kill_all)
        if not job.settings.placement.cluster:
            self._start_all(fork and _can_fork(job))

    def reserve(self) -> None:
        """Takes the run's places on its cluster, if it has one. Raises `ConfigError`."""
        if self._job.settings.placement.cluster:
            from nibble.trainer.placement.cluster import Cluster

            self.cluster = Cluster(self._job)

    def begin(self, inputs: Inputs, checkpoint: Path | None, deliver: Callable[[int, Any], None]) -> None:
        """`deliver` gets each message with its sender, from other threads. A worker's last is `Failed` or `Exited`."""
        self._inputs, self._checkpoint, self._deliver = inputs, checkpoint, deliver
        job, cluster, logs = self._job, self.cluster, self._job.out / "logs"
        shutil.rmtree(job.out / "transit", ignore_errors=True)  # from a run that was killed
        (job.out / "transit").mkdir(exist_ok=True)
        self._transit = Path(tempfile.mkdtemp(dir=job.out / "transit"))
        if cluster:
            self._start_all(fork=False)
        for sender, worker in [*((LEARNER - rank, w) for rank, w in enumerate(self._learners)), *self.engines.items()]:
            self._set_up(sender, worker)

        def far_pools() -> Any:
            assert cluster is not None
            return stations.RemoteGraders(
                job.code,
                job.allowance,
                logs,
                lambda place: cluster.start("graders", place, stations.TARGET, {}),
                lambda told: self._deliver(LEARNER, m.Notice("replaced", told)),
            ).pools

        self.graders = Graders(job.code, job.allowance, logs / "graders.log", far_pools if cluster else None)
        self._stack.callback(self.graders.close)
        self.graders.learn_from(inputs.trial)

    def command(self, message: m.Command) -> None:
        """To the learner. Its first rank deals the examples to the others."""
        rest = replace(message, examples=[]) if isinstance(message, m.Update) else message
        for rank, learner in reversed(list(enumerate(self._learners))):
            learner.send(rest if rank else message)

    def answered(self, engine: int) -> None:
        self._deaths[engine] = 0

    def give_up_on(self, sender: int, how: str) -> None:
        """Has a frozen worker write its stack to its log, and then reports it as `Exited`, to be replaced.

        Any of the learner's ranks may be the one that the others wait for, so each writes its own.
        """
        if self._ended[sender].is_set():
            return
        self._ended[sender].set()
        for worker in self._learners if sender == LEARNER else [self.engines[sender]]:
            worker.log_stack()
        report = threading.Timer(_STACK_SECONDS, lambda: self._deliver(sender, Exited(how)))
        report.daemon = True
        report.start()

    def replace_engine(self, number: int) -> bool:
        """False if it has died too often."""
        self._deaths[number] += 1
        if self._deaths[number] > _REPLACEMENTS:
            return False
        self.engines[number].kill()
        self.engines[number] = self._start(number)
        self._set_up(number, self.engines[number])
        return True

    def retire_engine(self, number: int) -> None:
        self.engines.pop(number).kill()

    def close(self) -> None:
        self._deliver = lambda sender, message: None  # their deaths are no news
        self._stack.close()

    def _kill_all(self) -> None:
        for worker in [*self._learners, *self.engines.values()]:
            worker.kill()
        if hasattr(self, "_transit"):
            shutil.rmtree(self._transit.parent, ignore_errors=True)

    def _start_all(self, fork: bool) -> None:
        self._learners += (self._start(LEARNER - rank, fork) for rank in range(self._job.plan.learners))
        self.engines |= {number: self._start(number, fork) for number in range(self._job.plan.engines)}

    def _start(self, sender: int, fork: bool = False) -> Worker:
        env = worker_environment(self._job.plan)
        target = f"{_LEARNER if sender < 0 else ENGINES[self._job.plan.engine]}:main"
        if self.cluster:
            return self.cluster.start(
                *(("learners", LEARNER - sender) if sender < 0 else ("engines", sender)), target, env
            )
        return Unblocking(ChildProcess(target, env=env, fds=(self._weights.fileno(), self._busy.fileno()), fork=fork))

    def _set_up(self, sender: int, worker: Worker) -> None:
        job, plan, ended = self._job, self._job.plan, threading.Event()
        self._ended[sender] = ended

        def deliver(message: object) -> None:
            if not ended.is_set():
                self._deliver(sender, message)
            if isinstance(message, m.Failed | Exited):
                ended.set()

        # Synchronous runs repeat exactly, so their thread counts must not depend on timing.
        steady = job.settings.schedule.max_staleness == 0 or plan.learners > 1
        number, peers = (LEARNER - sender, plan.learners) if sender < 0 else (sender, plan.engines)
        worker.listen(deliver)
        setup = m.WorkerSetup(
            settings=job.settings,
            model=job.model,
            plan=plan,
            role=role(sender),
            number=number,
            out=job.out,
            transit=self._transit,
            checkpoint=self._checkpoint,
            gpus=self._gpus(sender),
            stop_tokens=self._inputs.tokenizer.stop_tokens,
            probe=self._inputs.tokenizer.probe,
            longest_prompt=self._inputs.longest,
            weights_fd=self._weights.fileno() if plan.transfer == "memory" else None,
            cores_fd=None if steady or self.cluster else self._busy.fileno(),
            cores=1 if self.cluster else max(1, job.cores // peers) if steady else job.cores,
            seat=sender + plan.learners,
            largest=self._inputs.largest,
        )
        worker.send(setup)

    def _gpus(self, sender: int) -> tuple[int, ...]:
        """The learner has the first. On a cluster, each worker sees only its own."""
        plan, width = self._job.plan, 1 if sender < 0 else self._job.plan.tensor_parallel
        first = LEARNER - sender if sender < 0 else plan.learners + sender * width
        first = 0 if self.cluster or plan.gpus == 1 else first
        return tuple(range(first, first + width)) if plan.gpus else ()


def _shared_file() -> IO[bytes]:
    """A file with no name, so that nothing is left behind however the run ends."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("nibble"), "r+b")
    return tempfile.TemporaryFile()
