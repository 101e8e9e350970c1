"""Follows a run as it is written, reading each entry once."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow.compute as pc

from nibble.audit.query.tables import TABLES, column_name
from nibble.audit.stored_run import StoredRun
from nibble.core.ledger.columns import Kind, split_field
from nibble.core.ledger.readback import Read, as_logged, read_records, seal_reason
from nibble.core.ledger.reader import StoredBatch
from nibble.core.outcomes import is_failure

Row = dict[str, Any]

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class RunChanges:
    """Rows are shaped like those of the SQL tables, less the extra fields that a row does not have.

    A step that names no `reward` or `failed_rollouts` is given them from its rollouts.
    """

    steps: list[Row] = field(default_factory=list)
    evals: list[Row] = field(default_factory=list)
    events: list[Row] = field(default_factory=list)
    status: str = "open"
    reason: str | None = None
    writing: bool = False


class Follower:
    def __init__(self, run: StoredRun, alive: Callable[[], bool] | None = None) -> None:
        self._alive = alive or run._alive
        self.reader = run._own_reader()
        self._run = run  # an unpacked archive lasts as long as its run
        self._read = 0  # batches
        self._reason: str | None = None
        self._closing: dict[tuple[int, int], list[Read]] = {}  # steps that some ranks have yet to end
        self._tallies: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0, 0])  # reward, scored, failed
        self._recent: tuple[int, tuple[str, float | None] | None] = (0, None)

    def until_ended(self) -> Iterator[RunChanges]:
        """Polls until the run is sealed, or nothing writes to it."""
        while True:
            writing = self._alive()  # asked first, so that the last poll sees all that a writer left
            news = self.poll()
            yield replace(news, writing=writing and news.status == "open")
            if news.status != "open" or not writing:
                return
            time.sleep(_POLL_SECONDS)

    def recent_answer(self) -> tuple[str, float | None] | None:
        """The end of the newest rollout that has one, with its reward."""
        seen, answer = self._recent
        fresh = (
            stored for stored in reversed(self.reader.batches[seen:]) if Kind.ROLLOUT in stored.batch.counts.records
        )
        if stored := next(fresh, None):
            facts = self.reader.facts(stored)
            text = self.reader.text(stored.batch, facts)
            if (
                text is not None
                and "completion" in text.column_names
                and len(text := text.filter(text["completion"].is_valid()))
            ):
                [row] = text.slice(len(text) - 1).to_pylist()
                [fact] = facts.filter(pc.field("id") == row["id"]).to_pylist()
                answer = _last_turn(row), fact.get("reward")
        self._recent = len(self.reader.batches), answer
        return answer

    def poll(self) -> RunChanges:
        """What was committed since the last poll. The first gives the run so far."""
        if self.reader.advance() or not self._read:
            self._reason = seal_reason(self.reader)
        seal = self.reader.history.seal
        news = RunChanges(status=seal.status if seal else "open", reason=self._reason)
        for stored in self.reader.batches[self._read :]:
            self._tally(stored)
            for record in read_records(self.reader, stored, (Kind.STEP, Kind.EVAL, Kind.EVENT)):
                if record.facts["kind"] == Kind.EVENT:
                    news.events.append(_row("events", [record]))
                elif record.facts["kind"] == Kind.EVAL:
                    news.evals.append(_row("evals", [record]))
                elif ends := self._closed(record, stored):
                    news.steps.append(self._from_rollouts(record.facts["step"]) | _row("steps", ends))
        self._read = len(self.reader.batches)
        return news

    def _tally(self, stored: StoredBatch) -> None:
        if Kind.ROLLOUT not in stored.batch.counts.records:
            return
        facts = self.reader.facts(stored).filter(pc.field("kind") == Kind.ROLLOUT.value)
        rewards = facts["reward"].to_pylist() if "reward" in facts.column_names else [None] * len(facts)
        for step, reward, fault in zip(facts["step"].to_pylist(), rewards, facts["fault"].to_pylist(), strict=True):
            tally = self._tallies[step]
            tally[:] = tally[0] + (reward or 0), tally[1] + (reward is not None), tally[2] + is_failure(fault)

    def _from_rollouts(self, step: int) -> Row:
        """For a loop that does not give these among its own metrics."""
        total, scored, failed = self._tallies.pop(step, (0, 0, 0))
        return ({"reward": total / scored} if scored else {}) | ({"failed_rollouts": failed} if failed else {})

    def _closed(self, record: Read, stored: StoredBatch) -> list[Read] | None:
        key = (stored.session, record.facts["step"])
        ends = self._closing.setdefault(key, [])
        ends.append(record)
        closed = len({end.facts["rank"] for end in ends}) == stored.world_size
        return self._closing.pop(key) if closed else None


def _last_turn(row: Row) -> str:
    with contextlib.suppress(LookupError, TypeError):
        return str(as_logged(row, "completion")[-1]["content"])
    return str(row["completion"])


def _row(name: str, records: list[Read]) -> Row:
    """As in SQL, the lowest rank's latest value stands."""
    table = TABLES[name]
    fields: Row = dict.fromkeys(split_field(field)[1] for field in table.fields)
    for record in sorted(records, key=lambda record: (-record.facts["rank"], record.facts["id"])):
        fields |= record.fields
    facts = max(records, key=lambda record: record.facts["time"]).facts
    facts = facts | {"kind": facts.get("name")}
    taken = set(table.fixed)
    return (
        {label: facts.get(label) for label in table.columns}
        | {column_name(label, taken): value for label, value in fields.items()}
        | {label: facts.get(label) for label in table.also}
    )
