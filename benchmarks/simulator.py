"""Drives the real planner and scheduler with modelled GPU speeds. Every figure that it prints is simulated.

Answer lengths are log-normal and cut at the limit. Half of their variance is shared by a prompt's answers.

    python -m benchmarks.simulator
"""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.figures import table
from nibble.config.machine import GPUS
from nibble.config.settings import Settings
from nibble.config.shape import Shape
from nibble.trainer.orchestrator.scheduler import Scheduler
from nibble.trainer.placement.dry_run import plan_only
from nibble.trainer.placement.memory import Workload
from nibble.trainer.placement.plan import Plan
from nibble.trainer.placement.planner import USUAL_PROMPT
from nibble.trainer.placement.speed import MEAN_SHARE, Speeds

_SIGMA = 0.9  # of a length's logarithm; about 2% of answers reach the limit
_PROMPT = USUAL_PROMPT[True]


@dataclass(frozen=True)
class Case:
    parameters: float
    gpus: int
    limit: int  # of an answer's tokens
    algorithm: str = "grpo"
    updates: int = 15

    def arguments(self, staleness: int) -> dict[str, Any]:
        return {
            "algorithm": self.algorithm,
            "gpus": self.gpus,
            "sampling": {"max_new_tokens": self.limit},
            "batch": {"prompts": max(64, self.gpus // 2)},
            "schedule": {"updates": self.updates, "max_staleness": staleness},
        }

    def plan(self, staleness: int) -> Plan:
        return plan_only(self.arguments(staleness), parameters=self.parameters, gpu="a100")


@dataclass(frozen=True)
class Outcome:
    seconds: float
    rollouts: int
    oldest: int  # the largest staleness trained on


def lengths(random: np.random.Generator, count: int, limit: int) -> list[int]:
    """Of one group."""
    logs = (random.normal() + random.normal(size=count)) * _SIGMA / math.sqrt(2) - _SIGMA**2 / 2
    found: list[int] = np.clip(np.exp(logs) * MEAN_SHARE * limit, 1, limit).astype(int).tolist()
    return found


@dataclass
class _Engine:
    """All running answers gain a token in each step, so one count of steps says where each stands."""

    running: list[tuple[float, int, int]] = field(default_factory=list)  # a heap of (last step, length, group)
    waiting: deque[tuple[int, int]] = field(default_factory=deque)
    steps: float = 0.0
    cached: float = 0.0  # tokens
    since: float = 0.0
    step_seconds: float = 1.0
    stamp: int = 0  # an event from before the last change is void


class Simulation:
    def __init__(self, case: Case, staleness: int, plan: Plan | None = None) -> None:
        self._case, self._plan = case, plan or case.plan(staleness)
        s = self._settings = Settings(**case.arguments(staleness))
        work = Workload(Shape.typical(case.parameters), s, _PROMPT + case.limit, cuda=True, bf16=True)
        self._speeds, self._most_running = Speeds(work, GPUS["a100"]), work.most_running
        self._room = self._plan.kv_bytes / work.cache_bytes(1, self._plan.tensor_parallel)
        self._scheduler = Scheduler(prompts=s.batch.prompts, updates=case.updates, max_staleness=staleness)
        self._engines = [_Engine() for _ in range(self._plan.engines)]
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._groups: dict[int, tuple[list[int], int]] = {}  # lengths, and the version that each began with
        self._unfinished: Counter[int] = Counter()
        self._now, self._version, self._oldest, self._learning = 0.0, 0, 0, False

    def run(self) -> Outcome:
        self._admit()
        while self._version < self._case.updates:
            self._now, _, happen = heapq.heappop(self._events)
            happen()
        batch = self._settings.batch
        return Outcome(self._now, self._case.updates * batch.prompts * batch.answers_per_prompt, self._oldest)

    def _after(self, seconds: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._order), happen))

    def _admit(self) -> None:
        loads = sorted((len(e.running) + len(e.waiting), number) for number, e in enumerate(self._engines))
        for group in self._scheduler.admit(self._version):
            drawn = lengths(np.random.default_rng(group), self._settings.batch.answers_per_prompt, self._case.limit)
            self._groups[group], self._unfinished[group] = (drawn, self._version), len(drawn)
            load, number = loads[0]
            heapq.heapreplace(loads, (load + len(drawn), number))
            self._engines[number].waiting.extend((length, group) for length in drawn)
            self._turn(self._engines[number], self._engines[number].stamp)

    def _turn(self, engine: _Engine, stamp: int) -> None:
        """Brings the engine up to now, ends and starts answers, and plans its next turn."""
        if stamp != engine.stamp:
            return
        gained = (self._now - engine.since) / engine.step_seconds if engine.running else 0.0
        engine.steps, engine.since, engine.stamp = engine.steps + gained, self._now, stamp + 1
        engine.cached += gained * len(engine.running)
        while engine.running and engine.running[0][0] <= engine.steps + 1e-3:
            _, length, group = heapq.heappop(engine.running)
            engine.cached -= _PROMPT + length
            self._unfinished[group] -= 1
            if not self._unfinished[group]:
                self._scheduler.finish(group)
                self._learn()
        most = min(self._most_running, self._room / (_PROMPT + MEAN_SHARE * self._case.limit))
        while engine.waiting and len(engine.running) < most:
            length, group = engine.waiting.popleft()
            heapq.heappush(engine.running, (engine.steps + length, length, group))
            engine.cached += _PROMPT
        if count := len(engine.running):
            ahead = engine.running[0][0] - engine.steps
            cached = engine.cached + count * ahead / 2
            share = min(1.0, self._room / cached)  # when the cache is full, the answers take turns
            step = self._speeds.step(count * share, cached * share, self._plan.tensor_parallel)
            engine.step_seconds = step / share
            self._after(ahead * engine.step_seconds, partial(self._turn, engine, engine.stamp))

    def _learn(self) -> None:
        if self._learning or not (batch := self._scheduler.take()):
            return
        taken = [self._groups.pop(group) for group in batch]
        self._oldest = max(self._oldest, *(self._version - began for _, began in taken))
        answers = np.concatenate([drawn for drawn, _ in taken]).astype(float)
        context = _PROMPT + (answers**2).sum() / answers.sum() / 2
        seconds = self._speeds.learn(answers.sum() + _PROMPT * len(batch), context, self._plan.learners)
        self._learning = True
        self._after(seconds + self._speeds.transfer(), self._updated)

    def _updated(self) -> None:
        self._version, self._learning = self._version + 1, False
        self._admit()
        self._learn()


def taking_turns(case: Case) -> Outcome:
    """The strongest synchronous baseline, which nibble does not have: every GPU generates, then every GPU learns."""
    plan = case.plan(0)
    return Simulation(case, 0, replace(plan, engines=case.gpus // plan.tensor_parallel, learners=case.gpus)).run()


def main() -> None:
    cases = [
        Case(1.5e9, 3, 32_768),
        Case(1.5e9, 3, 32_768, "ppo"),
        Case(7e9, 8, 8192),
        Case(7e9, 64, 8192),
        Case(70e9, 512, 8192),
        Case(7e9, 8000, 8192),
        Case(70e9, 8000, 8192),
    ]
    rows = []
    for case in cases:
        plan, fast, slow = case.plan(2), Simulation(case, 2).run(), Simulation(case, 0).run()
        rows.append(
            [
                f"{case.parameters / 1e9:g}B, {case.algorithm}, {case.limit:,} tokens",
                f"{case.gpus:,}",
                f"{plan.learners:,} + {plan.engines:,} x {plan.tensor_parallel}",
                f"{fast.seconds / case.updates:,.0f}",
                f"{fast.rollouts / fast.seconds:,.1f}",
                f"{slow.seconds / fast.seconds:.2f}x",
                f"{taking_turns(case).seconds / fast.seconds:.2f}x",
            ]
        )
    header = ["simulated run", "A100s", "learners + engines", "seconds an update", "rollouts a second"]
    print(table([*header, "against staleness 0", "against all GPUs taking turns"], rows))


if __name__ == "__main__":
    main()
