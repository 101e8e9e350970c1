"""Follows a run as it is written, reading each entry once."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nibble.audit.tables import TABLES, column_name
from nibble.core.ledger.columns import Kind, split_field
from nibble.core.ledger.readback import Read, read_records, seal_reason
from nibble.core.ledger.reader import Reader, Stored

if TYPE_CHECKING:
    from nibble.audit.run import Run

Row = dict[str, Any]


@dataclass(frozen=True)
class News:
    """Rows are shaped like those of the SQL tables, less the extra fields that a row does not have."""

    steps: list[Row] = field(default_factory=list)
    evals: list[Row] = field(default_factory=list)
    events: list[Row] = field(default_factory=list)
    status: str = "open"
    reason: str | None = None


class Follower:
    def __init__(self, run: "Run") -> None:
        self.reader = Reader(run._location.ledger)
        self._run = run  # an unpacked archive lasts as long as its run
        self._read = 0  # batches
        self._reason: str | None = None
        self._closing: dict[tuple[int, int], list[Read]] = {}  # steps that some ranks have yet to end

    def poll(self) -> News:
        """What was committed since the last poll. The first gives the run so far."""
        if self.reader.advance():
            self._reason = seal_reason(self.reader)
        seal = self.reader.history.seal
        news = News(status=seal.status if seal else "open", reason=self._reason)
        for stored in self.reader.batches[self._read :]:
            for record in read_records(self.reader, stored, (Kind.STEP, Kind.EVAL, Kind.EVENT)):
                if record.facts["kind"] == Kind.EVENT:
                    news.events.append(_row("events", [record]))
                elif record.facts["kind"] == Kind.EVAL:
                    news.evals.append(_row("evals", [record]))
                elif ends := self._closed(record, stored):
                    news.steps.append(_row("steps", ends))
        self._read = len(self.reader.batches)
        return news

    def _closed(self, record: Read, stored: Stored) -> list[Read] | None:
        key = (stored.session, record.facts["step"])
        ends = self._closing.setdefault(key, [])
        ends.append(record)
        closed = len({end.facts["rank"] for end in ends}) == stored.world_size
        return self._closing.pop(key) if closed else None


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
