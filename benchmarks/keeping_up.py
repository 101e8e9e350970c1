"""Can one orchestrator keep up with 8,000 GPUs? Its real loop, scheduler, tokenizer and ledger, fed as fast as they go.

Engines, graders and learner answer at once, with pickled messages, so only the orchestrator is timed. Ray is left out.

    python -m benchmarks.keeping_up [--gpus 8000] [--repeats 3]
"""

import argparse
import asyncio
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import workload as w
from benchmarks.figures import spread, table
from benchmarks.simulator import Case, Simulation, lengths
from nibble.api.prepare import prepare
from nibble.core.open_run import OpenRequest
from nibble.core.outcomes import Fault, Outcome
from nibble.core.recorder import LedgerRecorder
from nibble.env.grades import Grade
from nibble.env.workers.preflight import Findings
from nibble.trainer import messages as m
from nibble.trainer.orchestrator.dataset_source import DatasetSource
from nibble.trainer.orchestrator.main import Orchestrator
from nibble.trainer.orchestrator.worker_group import LEARNER
from nibble.trainer.preflight import check_inputs
from nibble.trainer.shutdown import Shutdown

_LIMIT = 8192
_PROBE = np.zeros(4, np.float32)


class _InstantWorkers:
    """Stands in for a `WorkerGroup` and its graders."""

    def __init__(self, engines: int) -> None:
        self._random, self.own_seconds = np.random.default_rng(0), 0.0
        # Word frequencies follow Zipf's law, and the ledger's compression depends on that.
        self._tokens = (self._random.zipf(1.2, 1 << 22) % 49_000 + 17).astype(np.int32)
        self._logprobs = -self._random.exponential(size=1 << 22).astype(np.float32)
        self.engines = {n: SimpleNamespace(send=partial(self._to_engine, n)) for n in range(engines)}

    def reserve_cluster(self) -> None:
        """There is no cluster."""

    def close(self) -> None:
        """There is no process to end."""

    def start_graders(self, *_: object) -> "_InstantWorkers":
        return self

    def begin(self, inputs: object, checkpoint: object, receive: Callable[[int, object], None]) -> None:
        loop = asyncio.get_running_loop()
        self._reply: Callable[[int, object], object] = lambda sender, message: loop.call_soon(receive, sender, message)
        self._reply(LEARNER, m.Ready())
        for number in self.engines:
            self._reply(number, m.WeightsLoaded(m.UNKNOWN, _PROBE))

    async def grade(self, *_: object, **__: object) -> list[Grade]:
        await asyncio.sleep(0)
        return [Grade(Outcome.COMPLETED, Fault.NONE, self._random.random())]

    def send_to_learner(self, command: m.Command) -> None:
        pickle.dumps(command)
        if isinstance(command, m.Save):
            command.folder.mkdir(parents=True)
            (command.folder / "weights").touch()
        replies = {m.Update: m.Updated({}, None), m.PublishWeights: m.WeightsPublished(_PROBE)}
        self._reply(LEARNER, replies.get(type(command), m.Ready()))

    def _to_engine(self, number: int, message: m.Generate | m.LoadWeights) -> None:
        if isinstance(message, m.LoadWeights):
            self._reply(number, m.WeightsLoaded(message.version, _PROBE))
            return
        for request in pickle.loads(pickle.dumps(message)).requests:
            for index, length in enumerate(lengths(self._random, len(request.seeds), _LIMIT)):
                began = time.perf_counter()
                part = slice(start := self._random.integers(len(self._tokens) - length), start + length)
                arrays = self._tokens[part], self._logprobs[part], np.zeros(length, np.int32)
                sent = pickle.dumps(m.Generated([m.Answer(request.id, index, *arrays, complete=True)]))
                self.own_seconds += time.perf_counter() - began
                self._reply(number, pickle.loads(sent))


def rollouts_a_second(case: Case) -> float:
    """Over one update of the case, with as many engines as its plan has, until the ledger is sealed."""
    batch, plan = case.arguments(2)["batch"], case.plan(2)
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(
            {"model": w.MODEL, "reward": w.reward, "dataset": w.questions(1600), "gpus": 0, "monitor": False}
            | {
                "batch": batch,
                "schedule": {"updates": 1},
                "placement": {"transfer": "files"},
                "out": Path(folder, "run"),
            }
        )
        job = replace(job, placement=replace(job.plan, engines=plan.engines))
        workers: Any = _InstantWorkers(plan.engines)
        inputs, orchestrator = check_inputs(job, Findings()), Orchestrator(job, workers)
        orchestrator.check(inputs)
        fingerprints = job.config_fingerprint, job.env_fingerprint
        recorder = LedgerRecorder(OpenRequest(job.out, *fingerprints, job.settings.monitor.rule, False, False))
        began = time.perf_counter()
        ended = asyncio.run(orchestrator.run(recorder, Shutdown(), partial(DatasetSource, inputs)))
        recorder.close(ended.status, ended.reason)
        assert ended.status == "finished", ended
        seconds: float = time.perf_counter() - began - workers.own_seconds
    print(f"one update took the orchestrator {seconds:.0f} s", file=sys.stderr)
    return job.settings.batch.prompts * job.settings.batch.answers_per_prompt / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=8000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cases = [Case(parameters, arguments.gpus, _LIMIT) for parameters in (7e9, 70e9)]
    rates = [rollouts_a_second(cases[0]) for _ in range(arguments.repeats)]  # which has the most engines
    rows = []
    for case in cases:
        outcome = Simulation(case, 2).run()
        needed = outcome.rollouts / outcome.seconds
        reach = case.gpus * statistics.median(rates) / needed
        ratios = spread([rate / needed for rate in rates], unit="x")
        rows.append([f"{case.parameters / 1e9:g}B", f"{needed:,.0f}", ratios, f"{round(reach, -2):,.0f}"])
    print(f"The orchestrator takes {spread(rates, '{:,.0f}')} rollouts a second.\n")
    print(
        table(["model", "simulated rollouts a second", "the orchestrator, against that", "GPUs that it can feed"], rows)
    )


if __name__ == "__main__":
    main()
