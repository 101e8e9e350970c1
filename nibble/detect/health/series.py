"""Holds one figure's values by step, and the few statistics that the warnings compute from such values."""

import bisect
import math
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

_FEWEST = 3  # values on each side of a comparison
_RECENT = 8  # values that stand for the present
_BASELINE = 20  # values that stand for the past
_LONGEST_ONSET = 200  # values that are searched for the start of a change


class Shift(NamedTuple):
    """A comparison of a figure's latest values with earlier ones."""

    before: float  # the median of the earlier values
    after: float
    earlier: range  # the steps of the earlier values
    latest: range
    values: Sequence[float]  # from the first earlier value to the last one
    sizes: tuple[int, int]  # how many earlier and latest values there are


class Share(NamedTuple):
    """A proportion, pooled over a figure's latest values."""

    value: float
    worth: float  # the number of independent observations behind it
    steps: range

    def at_least(self, z: float) -> float:
        """Returns the lower end of the Wilson score interval that is `z` standard deviations wide on each side."""
        pull = z * z / self.worth
        spread = z * math.sqrt(max(0.0, self.value * (1 - self.value)) / self.worth + pull / (4 * self.worth))
        return (self.value + pull / 2 - spread) / (1 + pull)


class Series:
    def __init__(self, name: str) -> None:
        self.name = name
        self.steps, self.values, self.weights = array("q"), array("d"), array("d")

    def __len__(self) -> int:
        return len(self.steps)

    def add(self, step: int, value: float, weight: float) -> None:
        """Sets the value at `step`, and forgets any at later steps."""
        if self.steps and self.steps[-1] >= step:
            self.keep_through(step - 1)
        self.steps.append(step)
        self.values.append(value)
        self.weights.append(weight)

    def keep_through(self, step: int) -> None:
        kept = bisect.bisect(self.steps, step)
        del self.steps[kept:], self.values[kept:], self.weights[kept:]

    def during(self, steps: range) -> Sequence[float]:
        return self.values[slice(*self._bounds(steps))]

    def highest(self, steps: range) -> tuple[int, float] | None:
        """Returns the last of `steps` that has their highest value, and that value. None if they have none."""
        best = max(reversed(range(*self._bounds(steps))), key=self.values.__getitem__, default=None)
        return None if best is None else (self.steps[best], self.values[best])

    def _bounds(self, steps: range) -> tuple[int, int]:
        return bisect.bisect_left(self.steps, steps.start), bisect.bisect_left(self.steps, steps.stop)

    def first_steps(self, count: int) -> range:
        return range(self.steps[0], self.steps[min(count, len(self)) - 1] + 1)

    def last_steps(self, count: int) -> range:
        return range(self.steps[-min(count, len(self))], self.steps[-1] + 1)

    def share(self, count: int) -> Share:
        """Returns the weighted mean of the last `count` values, which are proportions."""
        weights = self.weights[-count:]
        total = sum(value * weight for value, weight in zip(self.values[-count:], weights, strict=True))
        return Share(total / sum(weights), sum(weights), self.last_steps(count))

    def shift(self, back: int) -> Shift | None:
        """Compares the latest values with those from `back` values ago, or from the start. None if too few."""
        recent = min(_RECENT, len(self) // 3)
        if recent < _FEWEST:
            return None
        end = max(len(self) - back, recent)
        start = max(0, end - _BASELINE)
        before, after = median(self.values[start:end]), median(self.values[-recent:])
        earlier = range(self.steps[start], self.steps[end - 1] + 1)
        return Shift(before, after, earlier, self.last_steps(recent), self.values[start:], (end - start, recent))

    def since(self, is_bad: Callable[[float], bool]) -> int:
        """Returns the step from which bad values most outnumber the others, the likeliest start of a change."""
        best, most, lead = len(self) - 1, 0, 0
        for place in range(len(self) - 1, max(-1, len(self) - 1 - _LONGEST_ONSET), -1):
            lead += 1 if is_bad(self.values[place]) else -1
            if lead > most:
                best, most = place, lead
        return self.steps[best]


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def noise(*stretches: Sequence[float]) -> float:
    """Estimates the standard deviation of one value from the differences between neighbours, so a trend adds little."""
    squares = [(after - before) ** 2 for values in stretches for before, after in pairwise(values)]
    return math.sqrt(mean(squares) / 2) if squares else math.inf
