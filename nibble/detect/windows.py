"""Groups rollouts into windows, each of which the detectors treat as one observation.

A window is usually one step's rollouts. It closes early when a step grows far past the usual size, since a run whose
rollouts all fail may never end a step.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

_OVERGROWN = 2  # a window closes early at this many times the size of the largest recent step
_RECENT = 10  # steps whose sizes are remembered
_MOST_OPEN = 64  # steps that can wait for a slow rank
_FIRST_SIZE = 512  # rollouts that a step is taken to have until one has ended


class Place(NamedTuple):
    env: str | None
    host: str | None


class Error(NamedTuple):
    outcome: str
    error_class: str | None


@dataclass
class Window:
    step: int
    size: int = 0
    last_id: int = 0  # of its rollouts
    groups: defaultdict[Place, dict[Hashable, list[int]]] = field(  # [failed, size]
        default_factory=lambda: defaultdict(dict)
    )
    errors: Counter[tuple[Place, Error]] = field(default_factory=Counter)
    examples: dict[tuple[Place, Error], tuple[int, int]] = field(default_factory=dict)  # (batch, id)
    # By env: (hash of the prompt, hash of the answer, reward, the answer's start).
    answers: defaultdict[str | None, list[tuple[int, int, float, str]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def add(self, place: Place, group: Hashable, failed: bool) -> None:
        counts = self.groups[place].setdefault(group, [0, 0])
        counts[0] += failed
        counts[1] += 1
        self.size += 1


class Windows:
    """Holds the windows, usually one for each step, that are still collecting rollouts.

    Each method that can close windows returns those that it closed, for the caller to give to the detectors.
    """

    def __init__(self, world_size: int) -> None:
        self.open: dict[int, Window] = {}
        self._world_size = world_size
        self._done: dict[int, int] = {}  # the last step that each rank has finished
        self._ending: set[int] = set()  # ranks that call `end_step`; the others move on by logging a later step
        self._sizes: deque[int] = deque(maxlen=_RECENT)
        self._limit = float("inf")

    @property
    def usual_size(self) -> int:
        return max(self._sizes, default=_FIRST_SIZE)

    def open_for(self, rank: int, step: int) -> list[Window]:
        """Makes sure that `self.open[step]` is a window that can take a rollout from the training process `rank`.

        Returns the windows that this closes: those that every rank has moved past, one that has grown too large, or the
        oldest if too many are open.
        """
        closed = []
        if rank not in self._ending and step - 1 > self._done.get(rank, -1):
            closed = self._finish_through(rank, step - 1)
        if step not in self.open:
            if len(self.open) >= _MOST_OPEN:
                closed.append(self.open.pop(min(self.open)))
        elif self.open[step].size >= self._limit:
            closed.append(self.open.pop(step))
        if step not in self.open:
            self.open[step] = Window(step)
        return closed

    def end_step(self, rank: int, step: int) -> list[Window]:
        self._ending.add(rank)
        return self._finish_through(rank, step)

    def close_all(self) -> list[Window]:
        return [self.open.pop(step) for step in sorted(self.open)]

    def _finish_through(self, rank: int, step: int) -> list[Window]:
        self._done[rank] = step
        if len(self._done) < self._world_size:
            return []
        last = min(self._done.values())
        closed = [self.open.pop(step) for step in sorted(self.open) if step <= last]
        if closed:
            self._sizes.extend(window.size for window in closed)
            self._limit = _OVERGROWN * self.usual_size
        return closed
