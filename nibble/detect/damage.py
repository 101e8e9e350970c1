"""Keeps the one account of what incidents did to a run's weights, which every reader of the run is given.

An update is polluted if it was made while a `failures` or `grader` incident lasted, and no rewind has undone it. An
update that was made again afterwards has the same step, so incidents and updates are compared by position.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, KeysView
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from nibble.core.ledger.timeline import Timeline
from nibble.detect.alarms import Alarm, AlarmKind
from nibble.detect.places import scopes_of
from nibble.detect.positions import attempt_of, position, step_of
from nibble.detect.windows import Place

_STALEST = 100  # updates after an incident that are looked through for its rollouts


class Fate(Enum):
    """What a training loop did with a rollout that failed."""

    LEFT_OUT = auto()
    SCORED = auto()
    UNKNOWN = auto()


class _Update(NamedTuple):
    id: int
    over: Collection[Alarm]  # the alarms that had ended before it was made


class Checkpoint(NamedTuple):
    step: int
    folder: str
    id: int
    entry: int


@dataclass(frozen=True)
class Cost:
    """The steps of the updates that were made during one incident."""

    polluted: list[int]
    undone: list[int]  # as positions, since a step may have been undone more than once
    until: int  # the position of the incident's end


class Damage:
    """Collects a run's updates, checkpoints and rewinds, and says what they mean for an alarm.

    The steps of every alarm that it is given are positions.
    """

    def __init__(self, timeline: Timeline) -> None:
        self.attempt = -1
        self._timeline = timeline
        self._updates: dict[int, _Update] = {}  # by position
        self._positions: list[int] = []  # the keys of `_updates`, in order
        self._latest: dict[int, int] = {}  # the position of each step's latest update
        self._oldest_trained: dict[int, int] = {}  # the lowest id of the rollouts that each position trained on
        self._checkpoints: dict[int, Checkpoint] = {}  # by position
        self._rewinds: list[tuple[int, int, int]] = []  # (id, the attempt that it began, step)
        self._fates: defaultdict[str, defaultdict[int, Counter[Fate]]] = defaultdict(lambda: defaultdict(Counter))
        self._last_failure: dict[tuple[str, int], int] = {}  # its id, by scope and position
        self._failures: dict[int, tuple[int, Place, Fate]] = {}  # by rollout id, until it is settled

    def position(self, step: int) -> int:
        return position(self.attempt, step)

    def begin_session(self) -> None:
        self.attempt += 1

    def add_rewind(self, id: int, step: int) -> None:
        self.attempt += 1
        self._rewinds.append((id, self.attempt, step))

    def add_update(self, id: int, step: int, over: Collection[Alarm]) -> None:
        at = self._latest[step] = self.position(step)
        if at not in self._updates:
            bisect.insort(self._positions, at)
            self._updates[at] = _Update(id, over)

    def add_trained(self, at: int, rollout: int) -> None:
        """Notes that the update at the position `at` trained on the rollout with this id."""
        self._oldest_trained[at] = min(rollout, self._oldest_trained.get(at, rollout))

    def add_checkpoint_file(self, id: int, step: int, folder: str, entry: int) -> None:
        """Notes a saved file that lies in `folder`. The checkpoint's own folder is the shortest of its files'."""
        known = self._checkpoints.get(self.position(step))
        if known is None or len(folder) < len(known.folder):
            self._checkpoints[self.position(step)] = Checkpoint(step, folder, id, known.entry if known else entry)

    def add_failure(self, id: int, at: int, place: Place, fate: Fate) -> None:
        self._failures[id] = at, place, fate
        for scope in scopes_of(place):
            self._fates[scope][at][fate] += 1
            self._last_failure[scope, at] = id

    @property
    def unsettled_failures(self) -> KeysView[int]:
        return self._failures.keys()

    def settle_failure(self, id: int, *, trained: bool) -> None:
        at, place, before = self._failures.pop(id)
        for scope in scopes_of(place):
            self._fates[scope][at][before] -= 1
            self._fates[scope][at][Fate.SCORED if trained else Fate.LEFT_OUT] += 1

    def cost(self, alarm: Alarm, scored_before: int | None = None) -> Cost:
        """Returns the updates that were made during the incident of `alarm`.

        An asynchronous trainer goes on training on a broken grader's scores after the grader has mended. So if the
        rollouts with ids below `scored_before` may have such scores, the incident lasts until they are used up.
        Likewise, an outage lasts until the rollouts from before its last failure are used up, or its alarm is over.
        """
        until = alarm.until_step or 0
        first, last = bisect.bisect_left(self._positions, alarm.since_step), bisect.bisect(self._positions, until)
        during = [at for at in self._positions[first:last] if alarm.active or alarm not in self._updates[at].over]
        later = self._positions[last : last + _STALEST]
        if scored_before is None:
            scored_before = self._last_failure.get((alarm.scope, until), 0)
            later = [at for at in later if alarm.active or alarm not in self._updates[at].over]
        during += [at for at in later if self._oldest_trained.get(at, scored_before) < scored_before]
        cost = Cost([], [], max([until, *during]))
        for at in during:
            step = step_of(at)
            if self._latest[step] == at and not self._timeline.is_undone(self._updates[at].id, step):
                cost.polluted.append(step)
            else:
                cost.undone.append(at)
        return cost

    def checkpoint_before(self, alarm: Alarm, onset: int) -> Checkpoint | None:
        """Returns the newest checkpoint from before the position `onset` that counted when `alarm` was raised, or None.

        Nothing that was recorded later changes the answer, so an alarm always names the same checkpoint.
        """
        rewinds = [(id, step) for id, attempt, step in self._rewinds if attempt <= attempt_of(alarm.step)]
        clean = (
            checkpoint
            for at, checkpoint in self._checkpoints.items()
            if checkpoint.entry <= alarm.entry
            and at < onset
            and checkpoint.step < min(step_of(onset), step_of(alarm.since_step))
            and not any(id > checkpoint.id and step < checkpoint.step for id, step in rewinds)
        )
        return max(clean, key=lambda checkpoint: (checkpoint.step, checkpoint.id), default=None)

    def effect(self, alarm: Alarm, cost: Cost) -> str:
        """Returns a sentence that says what the incident of `alarm` did to the weights."""
        if not cost.polluted:
            undone = f"the {_updates(len(cost.undone))} made during it {_were(len(cost.undone))} rolled back"
            return f"none: {undone if cost.undone else 'no update was made during it'}"
        updates = _updates(len(cost.polluted))
        rest = f"; {len(cost.undone):,} more {_were(len(cost.undone))} rolled back" if cost.undone else ""
        if alarm.kind == AlarmKind.GRADER:
            return f"{updates} may have learned from the changed grader's scores{rest}"
        # In an asynchronous run, the first updates of an incident may have trained on rollouts from before it.
        updates = f"at most {updates}"
        fates = _total(
            n for at, n in self._fates[alarm.scope].items() if alarm.since_step <= at <= (alarm.until_step or 0)
        )
        if scored := min(fates[Fate.SCORED], alarm.failed or 0):
            return f"{scored:,} of the failures were scored as answers, so {updates} learned from wrong scores{rest}"
        if fates[Fate.UNKNOWN]:
            return (
                f"the failures have no score, and the loop did not record whether it trained on them; if it left "
                f"them out, {updates} had fewer answers to learn from{rest}"
            )
        return f"the failures were left out of training, so {updates} had fewer answers, and no wrong score{rest}"


def _total(counters: Iterable[Counter[Fate]]) -> Counter[Fate]:
    total: Counter[Fate] = Counter()
    for counter in counters:
        for fate, count in counter.items():
            total[fate] += count
    return total


def _updates(count: int) -> str:
    return f"{count:,} {'update' if count == 1 else 'updates'}"


def _were(count: int) -> str:
    return "was" if count == 1 else "were"
