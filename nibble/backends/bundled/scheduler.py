"""Decides when a group may start and which groups an update takes, so that no trained token is too stale.

A pure state machine. A version counts finished updates. A group admitted while the engines hold version v
has no token older than v, so it must be taken by the time the learner is at v + max_staleness: its deadline.
Admission keeps every deadline reachable (the rule of AReaL, arXiv 2505.24298, section 5.1), and `take` holds
an update for a straggler when going ahead would miss one. So no group is ever dropped for being slow, which
would tilt training toward short answers.
"""

from collections import Counter


class Scheduler:
    def __init__(self, *, prompts: int, updates: int, max_staleness: int) -> None:
        self._prompts, self._updates, self._max_staleness = prompts, updates, max_staleness
        self.taken = 0  # updates handed out, which is the learner's version before the next one
        self.admitted = 0
        self._deadlines: dict[int, int] = {}  # of groups neither taken nor dropped, oldest first
        self._ready: set[int] = set()

    def admit(self, version: int, most: int | None = None) -> range:
        """The ids of the groups to start now, on engines that hold `version`."""
        allowed = min(version + self._max_staleness + 1, self._updates) * self._prompts
        room = max(0, allowed - self.taken * self._prompts - len(self._deadlines))
        groups = range(self.admitted, self.admitted + (room if most is None else min(room, most)))
        self.admitted = groups.stop
        self._deadlines.update(dict.fromkeys(groups, version + self._max_staleness))
        return groups

    def finish(self, group: int) -> None:
        """The group can be trained on."""
        self._ready.add(group)

    def drop(self, group: int) -> None:
        """The group cannot be trained on. `admit` will replace it."""
        del self._deadlines[group]
        self._ready.discard(group)

    def take(self) -> list[int] | None:
        """The groups of the next update, oldest first, or None while it has to wait."""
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
