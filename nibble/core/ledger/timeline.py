"""Decides which of a run's records still count. SQL, the monitor and the live view all ask here.

1. A rewind undoes every record that has a lower id and a higher step.
2. A step has ended once every rank has logged its end, within one session (a start or a resume).
3. Of the sessions that ended a step, or evaluated it, the latest counts.
4. Where several records give the same metric, the lowest rank's latest value counts.

Alarms are about the environment, which a rewind does not repair, so no alarm is ever undone.
"""

from collections import defaultdict
from typing import NamedTuple

from nibble.core.ledger.columns import Kind
from nibble.core.ledger.trust import History


class Rewind(NamedTuple):
    id: int
    step: int  # the last step that is kept


class Timeline:
    """Works out which records still count after a run went back to an earlier step or was resumed.

    Give `add` the run's rewinds and the ends of its steps and evaluations, in any order. It touches no file.
    """

    def __init__(self, history: History) -> None:
        self.rewinds: list[Rewind] = []
        self._history = history
        self._ends: defaultdict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)  # (rank, id)

    def add(self, kind: str, id: int, step: int, rank: int) -> None:
        """Notes a record of the kind `rewind`, `step` (a step's end) or `eval`, which the process `rank` logged."""
        if kind == Kind.REWIND:
            self.rewinds.append(Rewind(id, step))
        else:
            self._ends[kind, step].append((rank, id))

    def is_undone(self, id: int, step: int) -> bool:
        """Returns whether, after the record with this `id` was logged, training went back to before its `step`."""
        return any(id < rewind.id and step > rewind.step for rewind in self.rewinds)

    def is_undone_sql(self, id: str, step: str) -> str:
        """Returns `is_undone` as an SQL condition, given SQL expressions for a record's id and step."""
        undone = [f"({id} < {rewind.id} AND {step} > {rewind.step})" for rewind in self.rewinds]
        return f"({' OR '.join(undone) or 'false'})"

    def counted(self, kind: str, step: int) -> list[int]:
        """Returns the ids of the records of `kind` ("step" or "eval") that hold the valid metrics for `step`.

        The list is empty if the step has not ended on every rank, was not evaluated, or was undone by a rewind. A later
        record in the list overrides the metrics of an earlier one.
        """
        sessions = self._history.sessions
        by_session = defaultdict(list)
        for rank, id in self._ends[kind, step]:
            if not self.is_undone(id, step):
                by_session[self._history.session_of(id)].append((-rank, id))
        for number, ends in sorted(by_session.items(), reverse=True):
            if kind == Kind.EVAL or len({rank for rank, _ in ends}) == sessions[number].start.world_size:
                return [id for _, id in sorted(ends)]
        return []
