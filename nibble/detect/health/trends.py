"""Holds what the warnings know of a run: each figure by step, the evaluations, and the latest steps in more detail."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nibble.detect.health import metrics as m
from nibble.detect.health.limits import TokenLimit
from nibble.detect.health.series import Series, mean, noise
from nibble.detect.health.summaries import EXAMPLES, StepSummary

_DETAILED = 64  # steps whose summaries are kept
_USUAL_WORTH = 8.0  # independent observations behind a logged proportion, where no rollouts show how many
_COMPARED = 20  # of two sources of a figure, the one with more values in so many latest steps is used
_RANGE_STEPS = 500  # steps at each end of the run that show the range of its rewards
_OUTLYING = 0.1  # the share of those steps whose extreme rewards are ignored
_Z = 1.96  # of the 95% intervals of evaluations


class Finding(NamedTuple):
    """What a rule returns while its sign is there."""

    since_step: int
    cause: str
    examples: tuple[int, ...] = ()


class Evaluation(NamedTuple):
    step: int
    accuracy: float
    error: float  # the standard error
    held_out: bool = True  # false if the run says that some of its prompts are in the training set too


class RewardChange(NamedTuple):
    before: float
    after: float
    error: float  # the standard error of the difference

    @property
    def gain(self) -> float:
        return self.after - self.before

    def __str__(self) -> str:
        return f"the mean reward went from {self.before:.3g} to {self.after:.3g}"


class Trends:
    def __init__(self) -> None:
        self.limit = TokenLimit()
        self.series: dict[str, Series] = {}
        self.latest: deque[StepSummary] = deque(maxlen=_DETAILED)
        self.evaluations: list[Evaluation] = []
        self._range: tuple[float, float] | None = None

    def add(self, summary: StepSummary) -> None:
        self.latest.append(summary)
        self.add_values(summary.step, summary.values, summary.weights)

    def add_values(self, step: int, values: Mapping[str, float], weights: Mapping[str, float]) -> None:
        self._range = None
        for name, value in values.items():
            if name not in self.series:
                self.series[name] = Series(name)
            self.series[name].add(step, value, weights.get(name, _USUAL_WORTH))

    def add_evaluation(self, step: int, figures: Mapping[str, float]) -> bool:
        """Notes an evaluation, and returns whether it had an accuracy, and an interval or a number of samples."""
        accuracy, low, high, samples, in_training = (figures.get(name, math.nan) for name in m.EVALUATION)
        if 0 <= low < high <= 1 and 0 <= accuracy <= 1:
            error = (high - low) / (2 * _Z)
        elif 0 <= accuracy <= 1 <= samples < math.inf:
            shrunk = (accuracy * samples + 2) / (samples + 4)  # Agresti and Coull's interval
            error = math.sqrt(shrunk * (1 - shrunk) / (samples + 4))
        else:
            return False
        while self.evaluations and self.evaluations[-1].step >= step:
            self.evaluations.pop()
        self.evaluations.append(Evaluation(step, accuracy, error, held_out=not in_training >= 1))
        return True

    def keep_through(self, step: int) -> None:
        """Forgets everything after `step`."""
        self._range = None
        for series in self.series.values():
            series.keep_through(step)
        while self.latest and self.latest[-1].step > step:
            self.latest.pop()
        self.evaluations = [evaluation for evaluation in self.evaluations if evaluation.step <= step]

    def every(self, names: Iterable[str]) -> list[Series]:
        return [series for name in names if (series := self.series.get(name))]

    def best(self, names: Iterable[str]) -> Series | None:
        """Returns the series that has had values most often of late, and of those the first in `names`."""
        found = self.every(names)
        if len(found) < 2:
            return found[0] if found else None
        lately = range(self.latest[-min(_COMPARED, len(self.latest))].step if self.latest else 0, 2**63)
        return max(found, key=lambda series: len(series.during(lately)))

    def examples(self, name: str) -> tuple[int, ...]:
        found: list[int] = []
        for summary in reversed(self.latest):
            if len(found := [*found, *summary.examples.get(name, ())]) >= EXAMPLES:
                break
        return tuple(sorted(found[:EXAMPLES]))

    def reward_change(self, earlier: range, later: range) -> RewardChange | None:
        """Compares the mean reward in two stretches of steps. Returns None if either has no rewards."""
        reward = self.best(m.REWARD)
        if reward is None or not (before := reward.during(earlier)) or not (after := reward.during(later)):
            return None
        # The noisier stretch counts, since a reward that is near its floor or ceiling hardly varies.
        spread = max((noise(values) for values in (before, after) if len(values) > 1), default=math.inf)
        return RewardChange(mean(before), mean(after), spread * math.sqrt(1 / len(before) + 1 / len(after)))

    def reward_range(self) -> tuple[float, float]:
        """Returns the reward of a bad answer and the higher one of a good answer, as far as the run has shown them."""
        if self._range is None:
            self._range = self._find_range()
        return self._range

    def reward_span(self) -> float:
        low, high = self.reward_range()
        return high - low

    def reward_level(self, reward: float) -> float:
        """Returns where `reward` lies between that of a bad answer, 0, and that of a good one, 1."""
        return (reward - self.reward_range()[0]) / self.reward_span()

    def _find_range(self) -> tuple[float, float]:
        def ordered(series: Series | None) -> list[float]:
            return sorted(series.values[:_RANGE_STEPS] + series.values[-_RANGE_STEPS:]) if series else [0.0]

        if self.series.get(m.LOWEST):
            lows, highs = ordered(self.series[m.LOWEST]), ordered(self.series[m.HIGHEST])
            for skipped in (int(_OUTLYING * len(lows)), 0):
                if lows[skipped] < highs[-1 - skipped]:
                    return lows[skipped], highs[-1 - skipped]
        means = ordered(self.best(m.REWARD))
        return min(0.0, means[0]), max(1.0, means[-1])
