"""How soon the monitor raises an alarm, and how often for nothing, in seeded simulated runs. Prints Markdown tables.

python -m benchmarks.detection [--runs 1000] [--plot docs/monitor.svg]
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from benchmarks.plots import Panel as Plot
from benchmarks.plots import write_svg
from nibble.detect import Detector
from nibble.detect.canaries import GraderWatch, Regrade
from nibble.detect.canary_set import CanarySet
from nibble.detect.detector import Tally
from nibble.detect.scopes import Scopes
from nibble.detect.windows import Place, Window

STEPS, FAULT, SIZE, HEALTHY = 300, 150, 8, 0.02
_CORRELATION = 0.3  # between two rollouts of a group

Pattern = Literal["independent", "in bursts", "correlated", "wobbling"]


@dataclass(frozen=True)
class Case:
    groups: int
    pattern: Pattern
    broken: float | None = None
    target: int = 0  # the median delay, at most

    def __str__(self) -> str:
        return f"{self.groups}x{SIZE}, {f'rises to {self.broken:.0%}' if self.broken else 'healthy'}, {self.pattern}"


_PATTERNS: tuple[Pattern, ...] = ("independent", "in bursts", "correlated", "wobbling")
CASES = [
    *(Case(groups, pattern) for groups in (64, 8) for pattern in _PATTERNS),
    Case(64, "independent", 0.20, 1),
    Case(64, "in bursts", 0.20, 3),
    Case(64, "independent", 0.08, 4),
    Case(64, "independent", 0.05, 10),
    Case(8, "independent", 0.20, 3),
    Case(8, "independent", 0.05, 25),
]


@dataclass(frozen=True)
class Result:
    runs: int
    false_alarms: int
    delays: list[int]  # 1 is an alarm in the first bad step

    @classmethod
    def of(cls, alarms: Iterable[int | None], fault: int | None) -> "Result":
        steps = list(alarms)
        raised = [step for step in steps if step is not None]
        delays = [step - fault + 1 for step in raised if fault is not None and step >= fault]
        return cls(len(steps), len(raised) - len(delays), delays)

    @property
    def caught(self) -> int:
        return len(self.delays)

    @property
    def median_delay(self) -> float:
        return statistics.median(self.delays) if self.delays else math.inf

    def __str__(self) -> str:
        caught = f"; {self.caught / self.runs:.1%} caught, median delay {self.median_delay:g}" if self.delays else ""
        return f"{self.false_alarms} false alarms{caught}"


def failures(case: Case, random: Generator) -> NDArray[np.int64]:
    """[steps, groups]"""
    rate = np.where(np.arange(STEPS) >= FAULT, case.broken or HEALTHY, HEALTHY)[:, None]
    shape = (STEPS, case.groups)
    if case.pattern == "in bursts":
        return np.asarray(SIZE * (random.random(shape) < rate))
    if case.pattern == "correlated":
        rate = random.beta(rate * (1 / _CORRELATION - 1), (1 - rate) * (1 / _CORRELATION - 1), shape)
    if case.pattern == "wobbling":
        rate = rate * random.gamma(4, 1 / 4, (STEPS, 1))
    return random.binomial(SIZE, rate, shape)


def run_case(case: Case, runs: int, bare: bool = False) -> Result:
    def first_alarm(seed: int) -> int | None:
        detector = Detector(broken=0.16, design_effect=1) if bare else Detector()
        failed, n = failures(case, np.random.default_rng([seed, CASES.index(case)])), case.groups * SIZE
        for step, (k, squares) in enumerate(zip(failed.sum(1).tolist(), (failed**2).sum(1).tolist(), strict=True)):
            detector._observe(Tally(k, n, squares, k * SIZE, n * SIZE), step)  # `update`, less its checks
            if detector.alarmed:
                return step
        return None

    return Result.of(map(first_alarm, range(runs)), FAULT if case.broken else None)


def run_scopes(broken: float | None, runs: int) -> Result:
    """64 groups over 16 environments and 4 hosts. A run is caught if it has one alarm, which names the right one."""

    def only_alarm(seed: int) -> int | None:
        scopes, rates = Scopes(0.999, HEALTHY, lambda *_: None), np.full((STEPS, 64), HEALTHY)
        rates[FAULT:, :4] = broken or HEALTHY
        places = [Place(str(group // 4), str(group % 4)) for group in range(64)]
        for step, failed in enumerate(np.random.default_rng([seed, 99]).binomial(SIZE, rates).tolist()):
            window = Window(step)
            for place, count in zip(places, failed, strict=True):
                window.groups[place][place] = [count, SIZE]
            scopes.observe(window, step)
        named = [alarm.scope for alarm in scopes.alarms] == ["env:0"]
        return (
            scopes.alarms[0].step if scopes.alarms and (named or not broken or scopes.alarms[0].step < FAULT) else None
        )

    return Result.of(map(only_alarm, range(runs)), FAULT if broken else None)


Scorer = Callable[[float, Generator], float]  # from an answer's true quality, between 0 and 1
_SCORERS: dict[str, Scorer] = {
    "exact": lambda quality, random: float(quality > 0.5),
    "flaky tests (2% flip)": lambda quality, random: float((quality > 0.5) != (random.random() < 0.02)),
    "sampled yes or no": lambda quality, random: float(random.random() < quality),
    "noisy judge (sd 0.15)": lambda quality, random: min(1.0, max(0.0, quality + random.normal(0, 0.15))),
    "0": lambda quality, random: 0.0,
    "1": lambda quality, random: 1.0,
    "noise": lambda quality, random: random.random(),
}


@dataclass(frozen=True)
class Grader:
    healthy: str
    broken: str | None = None
    fault: int = 10

    def __str__(self) -> str:
        return self.healthy + (f", turns to {self.broken} at step {self.fault}" if self.broken else ", healthy")


GRADERS = [
    *(Grader(name) for name in list(_SCORERS)[:4]),
    *(Grader("exact", broken) for broken in ("0", "1", "noise")),
    Grader("exact", "0", fault=2),
    Grader("noisy judge (sd 0.15)", "0"),
]


def run_grader(grader: Grader, runs: int) -> Result:
    """The policy gets worse all the while, which canaries must not mistake for the grader's doing."""

    def first_alarm(seed: int) -> int | None:
        random, watch = np.random.default_rng([seed, 98]), GraderWatch("grader", 0.999)
        panel: CanarySet[float] = CanarySet(8)
        for step in range(1, STEPS):
            score = _SCORERS[grader.broken if grader.broken and step >= grader.fault else grader.healthy]
            for number, quality in enumerate((random.random(16) ** (1 + step / 30)).tolist()):
                if panel.wants(None, reward := score(quality, random)):
                    panel.add(step * 16 + number, None, reward, quality)
            watch.observe(step, [Regrade(c.rollout, c.reward, score(c.item, random)) for c in panel.round()], step)
            if watch.alarms:
                return step
        return None

    return Result.of(map(first_alarm, range(runs)), grader.fault if grader.broken else None)


def plot(path: Path) -> None:
    failed = failures(Case(64, "wobbling", 0.08), np.random.default_rng(1))[:180]
    odds = {}
    for name, detector in (("bare formula", Detector(broken=0.16, design_effect=1)), ("default", Detector())):
        odds[name] = [detector.update(row, [SIZE] * 64) for row in failed]
    rate = {"": (100 * failed.mean(1) / SIZE).tolist()}
    write_svg(
        path,
        "step",
        [Plot("Rollouts that fail, %: a wobbling 2%, then 8%", rate), Plot("Probability of a fault", odds)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if options.plot:
        plot(options.plot)
    with ProcessPoolExecutor() as pool:
        pairs = [[pool.submit(run_case, case, options.runs, bare) for bare in (True, False)] for case in CASES]
        scopes = [pool.submit(run_scopes, broken, options.runs) for broken in (None, 0.4)]
        graders = [pool.submit(run_grader, grader, options.runs // 4) for grader in GRADERS]
        print("| groups x answers, failures | bare formula | default |\n| --- | --- | --- |")
        for case, (bare, default) in zip(CASES, pairs, strict=True):
            print(f"| {case} | {bare.result()} | {default.result()} |", flush=True)
        for label, result in zip(("healthy", "one environment rises to 40%"), scopes, strict=True):
            print(f"| 64x8 over 16 environments and 4 hosts, {label} | | {result.result()} |", flush=True)
        print("\n| grader | canaries |\n| --- | --- |")
        for grader, result in zip(GRADERS, graders, strict=True):
            print(f"| {grader} | {result.result()} |", flush=True)


if __name__ == "__main__":
    main()
