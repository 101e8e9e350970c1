"""Decides when a group may start and which groups an update takes, so that no trained token is too stale.

A pure state machine. A version counts finished updates. A group admitted while the engines hold version v
has no token older than v, so it must be taken by the time the learner is at v + max_staleness: its deadline.
Admission keeps every deadline reachable (the rule of AReaL, arXiv 2505.24298, section 5.1), and `take` holds
an update for a straggler when going ahead would miss one. So no group is ever dropped for being slow, which
would tilt training toward short answers.
"""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Position:
    """How far a run has got in its data. A group's id is its prompt's place in the seeded order of prompts."""

    updates: int = 0
    admitted: int = 0
    pending: tuple[int, ...] = ()  # groups that were admitted, and neither trained on nor dropped


class Scheduler:
    def __init__(self, *, prompts: int, updates: int, max_staleness: int, position: Position | None = None) -> None:
        self._prompts, self._updates, self._max_staleness = prompts, updates, max_staleness
        position = position or Position()
        self._again = list(position.pending)  # in flight at a checkpoint, and to be admitted first
        self.taken = position.updates  # updates handed out, which is the learner's version before the next one
        self.admitted = position.admitted
        self._deadlines: dict[int, int] = {}  # of groups neither taken nor dropped, oldest first
        self._ready: set[int] = set()

    def admit(self, version: int, most: int | None = None) -> list[int]:
        """Returns the ids of the groups to start now on engines that hold `version`, and counts them as started.

        `most` limits their number.
        """
        allowed = min(version + self._max_staleness + 1, self._updates) * self._prompts
        room = max(0, allowed - self.taken * self._prompts - len(self._deadlines))
        room = room if most is None else min(room, most)
        groups, self._again = self._again[:room], self._again[room:]
        new = range(self.admitted, self.admitted + room - len(groups))
        groups, self.admitted = [*groups, *new], new.stop
        self._deadlines.update(dict.fromkeys(groups, version + self._max_staleness))
        return groups

    @property
    def position(self) -> Position:
        return Position(self.taken, self.admitted, tuple(sorted([*self._deadlines, *self._again])))

    def finish(self, group: int) -> None:
        """Marks a group as graded, so that `take` may put it in an update."""
        self._ready.add(group)

    def drop(self, group: int) -> None:
        """Forgets a group that cannot be trained on, which makes room for `admit` to start another."""
        del self._deadlines[group]
        self._ready.discard(group)

    def take(self) -> list[int] | None:
        """Removes and returns the ids of the next update's groups, oldest first, and counts that update as taken.

        Returns None if too few groups are finished, or if going ahead would leave another group too stale to use.
        """
        if len(self._ready) < self._prompts:
            return None
        batch = sorted(self._ready)[: self._prompts]
        left = Counter(self._deadlines.values())
        left.subtract(self._deadlines[group] for group in batch)
        due = 0
        for deadline in sorted(left):
            due += left[deadline]
            if due > max(0, deadline - self.taken) * self._prompts:  # more than the later updates can take
                return None
        for group in batch:
            del self._deadlines[group]
        self._ready.difference_update(batch)
        self.taken += 1
        return batch
