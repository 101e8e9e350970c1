"""Chooses canaries: answers that are graded again and again, so that a change in the grader shows.

The panel fills from a run's first answers and then stays as it is. One that followed the latest rewards would
fill with a broken grader's own scores.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_FIRST_GRADES = 3  # of a newcomer, in its first round, to learn how noisy it is before anything can break


@dataclass(eq=False)
class Canary(Generic[T]):
    rollout: int  # its id in the ledger
    env: str | None
    reward: float
    item: T  # whatever it takes to grade it again
    new: bool = True


class CanarySet(Generic[T]):
    def __init__(self, size: int) -> None:
        """`size` canaries a round for each environment, half of them with high rewards and half with low."""
        self._size = size
        self._sides: defaultdict[tuple[str | None, bool], list[Canary[T]]] = defaultdict(list)
        self._ranges: dict[str | None, tuple[float, float]] = {}

    def wants(self, env: str | None, reward: float) -> bool:
        """To be asked of every reward, before `add`."""
        low, high = self._ranges.get(env, (math.inf, -math.inf))
        self._ranges[env] = min(low, reward), max(high, reward)
        is_high = self._is_high(env, reward)
        return len(self._sides[env, is_high]) < self._seats(is_high)

    def add(self, rollout: int, env: str | None, reward: float, item: T) -> None:
        self._sides[env, self._is_high(env, reward)].append(Canary(rollout, env, reward, item))

    def round(self) -> list[Canary[T]]:
        """A side that has too few answers repeats those that it has."""
        chosen: list[Canary[T]] = []
        for (_, is_high), side in self._sides.items():
            chosen += itertools.islice(itertools.cycle(side), self._seats(is_high))
            chosen += [canary for canary in side if canary.new] * (_FIRST_GRADES - 1)
            for canary in side:
                canary.new = False
        return chosen

    def _seats(self, is_high: bool) -> int:
        return (self._size + is_high) // 2

    def _is_high(self, env: str | None, reward: float) -> bool:
        low, high = self._ranges[env]
        return reward > low / 2 + high / 2 if high > low else reward > 0
