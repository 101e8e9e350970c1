"""Chooses canaries: answers that are graded again and again, so that a change in the grader shows.

The set fills from a run's first answers and then stays as it is. A set that followed the latest rewards would fill with
a broken grader's own scores.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_FIRST_GRADES = 3  # times that a new canary is graded in its first round, to learn how noisy its score is


@dataclass(eq=False)
class Canary(Generic[T]):
    rollout: int  # its id in the ledger
    env: str | None
    reward: float
    item: T  # whatever it takes to grade it again
    new: bool = True


class CanarySet(Generic[T]):
    def __init__(self, size: int) -> None:
        """Keeps up to `size` canaries for each environment, half with high rewards and half with low rewards."""
        self._size = size
        self._halves: defaultdict[tuple[str | None, bool], list[Canary[T]]] = defaultdict(list)
        self._ranges: dict[str | None, tuple[float, float]] = {}

    def wants(self, env: str | None, reward: float) -> bool:
        """Returns whether the set has room for an answer with this reward in the environment `env`.

        It also updates the range of rewards seen, which divides high from low, so call it for every reward.
        """
        low, high = self._ranges.get(env, (math.inf, -math.inf))
        self._ranges[env] = min(low, reward), max(high, reward)
        is_high = self._is_high(env, reward)
        return len(self._halves[env, is_high]) < self._quota(is_high)

    def add(self, rollout: int, env: str | None, reward: float, item: T) -> None:
        self._halves[env, self._is_high(env, reward)].append(Canary(rollout, env, reward, item))

    def round(self) -> list[Canary[T]]:
        """Returns the canaries to grade again now, and marks them as no longer new.

        A canary is listed several times if it is new, or if the set is not yet full.
        """
        chosen: list[Canary[T]] = []
        for (_, is_high), half in self._halves.items():
            chosen += itertools.islice(itertools.cycle(half), self._quota(is_high))
            chosen += [canary for canary in half if canary.new] * (_FIRST_GRADES - 1)
            for canary in half:
                canary.new = False
        return chosen

    def _quota(self, is_high: bool) -> int:
        return (self._size + is_high) // 2

    def _is_high(self, env: str | None, reward: float) -> bool:
        low, high = self._ranges[env]
        return reward > low / 2 + high / 2 if high > low else reward > 0
