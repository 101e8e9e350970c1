"""Streams a run's records of one kind to DuckDB, a batch at a time, each with its text and its settlement.

Every batch comes through `Reader`, from bytes whose digest has just been checked. DuckDB never sees a file, so one that
changes, or that a compaction deletes, cannot change a result.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nibble.audit.query.plan import Need
from nibble.core.ledger.columns import COMMITTED, FACTS, Kind, column, facts_columns, has_label, numbers, present
from nibble.core.ledger.manifests import SmallBatch
from nibble.core.ledger.readback import int_array, values_at
from nibble.core.ledger.reader import Reader, StoredBatch
from nibble.core.ledger.timeline import Timeline

# A rollout's `step` is that of its latest settlement, if it has one. These are that settlement's other columns.
_SETTLED = {f"settled_{name}": name for name in ("id", "advantage", "trained", "reason", "staleness")}
_HELD_BATCHES, _HELD_BYTES = 64, 8 * 2**20  # a table of few batches is read, up to this size, before the query starts
_MOST_THREADS = 8  # each holds one decoded batch

Ints = NDArray[np.int64]
T = TypeVar("T")


class Feed:
    """What the streams of one database share: they take turns, and the first error of any is kept.

    DuckDB reads from threads of its own, and would pass on only the text of an error.
    """

    def __init__(self, only: Ints | None = None) -> None:
        self.only = only  # the ids, in rising order, of the only records that the streams are to have
        self.turn = threading.Lock()
        self.error: BaseException | None = None
        self.columns: set[str] = set()  # all that any stream was prepared to read


class Records:
    """The records of the kind `kind` in the run of `reader`. Call `prepare`, and then hand this object to DuckDB."""

    def __init__(self, reader: Reader, kind: Kind, feed: Feed) -> None:
        self._reader, self._kind, self._feed = reader, kind, feed
        self._batches = holding(reader, kind)
        if feed.only is not None:
            self._batches = [stored for stored in self._batches if _may_hold(stored, feed.only)]
        self._facts = facts_columns(
            field for stored in holding(reader, kind) for field in stored.batch.fields.get(kind, ())
        )
        settled = {label: FACTS[name] for label, name in _SETTLED.items()}
        self.columns = self._facts | COMMITTED | settled | {"precedence": pa.int64()}
        self.timeline = Timeline(reader.history)
        self._add_to_timeline(Kind.REWIND)
        self._need, self._schema = Need(("id",)), pa.schema({"id": pa.int64()})
        self._held: list[pa.RecordBatch] = []
        self._held_from = 0  # how many of the ledger's batches

    def prepare(self, need: Need, labels: list[str]) -> None:
        """Sets which columns and rows are read, and the label that each of those columns is to have."""
        self._need, size = need, 0
        self._feed.columns.update(need.columns)
        self._schema = pa.schema(zip(labels, (self.columns[name] for name in need.columns), strict=True))
        is_small = need.is_read and len(self._batches) <= _HELD_BATCHES
        while is_small and self._held_from < len(self._batches) and size < _HELD_BYTES:
            if (batch := self._read(self._batches[self._held_from])) is not None:
                self._held.append(batch)
                size += batch.nbytes
            self._held_from += 1

    def __arrow_c_schema__(self) -> Any:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return pa.RecordBatchReader.from_batches(self._schema, self.stream()).__arrow_c_stream__()

    def stream(self) -> Iterator[pa.RecordBatch]:
        """Yields the prepared columns and rows, a batch of the ledger at a time."""
        yield from self._held
        for stored in self._batches[self._held_from :]:
            try:
                with self._feed.turn:
                    batch = self._read(stored)
            except BaseException as error:
                self._feed.error = self._feed.error or error
                raise
            if batch is not None:
                yield batch

    def map(self, function: Callable[[pa.RecordBatch], T]) -> list[T]:
        """Returns what `function` gives for each batch of `stream`, in order. Several are read at once, on threads."""

        def apply(stored: StoredBatch) -> list[T]:
            # A small batch may have been merged by now, and the reader follows that for one caller at a time.
            with self._feed.turn if isinstance(stored.batch, SmallBatch) else contextlib.nullcontext():
                batch = self._read(stored)
            return [] if batch is None else [function(batch)]

        with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS), "nibble-read") as threads:
            results = threads.map(apply, self._batches[self._held_from :])
            return [*map(function, self._held), *(result for of_batch in results for result in of_batch)]

    def _read(self, stored: StoredBatch) -> pa.RecordBatch | None:
        """Returns the needed columns of a batch's records, or None if it has none that can matter."""
        names = self._need.columns
        in_text, in_facts = [name for name in names if name in COMMITTED], [n for n in names if n in self._facts]
        facts = self._reader.facts(stored, ["kind", *in_facts, *(["commitment"] if in_text else [])])
        rows = np.flatnonzero(has_label(facts, "kind", [self._kind]))
        ids, steps = numbers(facts, "id")[rows], numbers(facts, "step")[rows]
        settled = np.full(len(rows), -1)
        if self._kind == Kind.ROLLOUT and any(name == "step" or name in _SETTLED for name in names):
            settled = _places(self._settlements[0], ids)
            steps[settled >= 0] = numbers(self._settlements[1], "step")[settled[settled >= 0]]
        wanted = self._need.wants({"id": ids, "step": steps})
        if self._feed.only is not None:
            wanted &= _places(self._feed.only, ids) >= 0
        if not wanted.any():
            return None
        rows, ids, steps, settled = rows[wanted], ids[wanted], steps[wanted], settled[wanted]
        arrays = _take(facts, in_facts, rows)
        if self._kind == Kind.ROLLOUT:
            arrays["step"] = int_array(steps)
        if (settled >= 0).any():
            found = _take(self._settlements[1], [_SETTLED[name] for name in names if name in _SETTLED], settled)
            arrays |= {f"settled_{name}": array for name, array in found.items()}
        if in_text and present(facts, "commitment")[rows].any():
            arrays |= self._text(stored, facts, in_text, ids)
        if "precedence" in names:
            places = np.array([self._precedence.get(id, -1) for id in ids.tolist()])
            arrays["precedence"] = int_array(places, places >= 0)
        columns = [arrays[name] if name in arrays else pa.nulls(len(rows), self.columns[name]) for name in names]
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)

    def _text(self, stored: StoredBatch, facts: pa.Table, names: list[str], ids: Ints) -> dict[str, pa.Array]:
        if (text := self._reader.text(stored.batch, facts, names)) is None:
            return {}
        order = np.argsort(known := numbers(text, "id"), kind="stable")
        places = _places(known[order], ids)
        return _take(text, names, np.where(places < 0, -1, order[places]))

    @cached_property
    def _settlements(self) -> tuple[Ints, pa.Table]:
        """The ids of the settled rollouts in rising order, and a table with the latest settlement of each."""
        needed = [_SETTLED.get(name, name) for name in self._need.columns if name in _SETTLED or name == "step"]
        schema = pa.schema({name: FACTS[name] for name in ["id", "rollout", *needed]})
        parts = [pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)]
        for stored in holding(self._reader, Kind.SETTLEMENT):
            facts = self._reader.facts(stored, ["kind", *schema.names])
            rows = np.flatnonzero(has_label(facts, "kind", [Kind.SETTLEMENT]) & present(facts, "rollout"))
            arrays = _take(facts, schema.names, rows)
            columns = [arrays.get(field.name, pa.nulls(len(rows), field.type)) for field in schema]
            parts.append(pa.RecordBatch.from_arrays(columns, schema=schema))
        table = pa.Table.from_batches(parts).combine_chunks()
        parts.clear()
        pa.default_memory_pool().release_unused()
        if not len(table):
            return np.zeros(0, np.int64), table.select([])
        rollouts = numbers(table, "rollout")
        if (rollouts[1:] <= rollouts[:-1]).any():
            order = np.lexsort((numbers(table, "id"), rollouts))
            table = table.take(int_array(order[np.append(np.diff(rollouts[order]) != 0, True)]))
        return numbers(table, "rollout"), table

    @cached_property
    def _precedence(self) -> dict[int, int]:
        """A rank for each record of a step or an evaluation that counts, by id. The higher one's metrics win."""
        ids = (id for step in self._add_to_timeline(self._kind) for id in self.timeline.counted(self._kind, step))
        return {id: place for place, id in enumerate(ids)}

    def _add_to_timeline(self, kind: Kind) -> set[int]:
        """Tells the timeline of all records of one kind, and returns their steps."""
        steps = set()
        for stored in holding(self._reader, kind):
            facts = self._reader.facts(stored, ["kind", "step", "rank"])
            rows = np.flatnonzero(has_label(facts, "kind", [kind]))
            for id, step, rank in values_at(facts, rows, ["id", "step", "rank"]):
                self.timeline.add(kind, id, step, rank)
                steps.add(step)
        return steps


def holding(reader: Reader, kind: Kind) -> list[StoredBatch]:
    return [stored for stored in reader.batches if kind in stored.batch.counts.records]


def _may_hold(stored: StoredBatch, ids: Ints) -> bool:
    """Returns whether a batch's ranges of ids take in any of `ids`, which are in rising order."""
    return any(np.diff(np.searchsorted(ids, [own.first_id, own.last_id + 1]))[0] for own in stored.batch.id_ranges)


def _places(known: Ints, ids: Ints) -> Ints:
    """Returns the place of each of `ids` in `known`, which is in rising order, or -1 if it is not there."""
    if not len(known):
        return np.full(len(ids), -1)
    places = np.minimum(np.searchsorted(known, ids), len(known) - 1)
    return np.where(known[places] == ids, places, -1)


def _take(table: pa.Table, names: list[str], rows: Ints) -> dict[str, pa.Array]:
    """Returns these `rows` of each named column that the table has, with null for the row -1."""
    is_all = len(rows) == len(table) and (rows == np.arange(len(rows))).all()
    indices, arrays = int_array(rows, rows >= 0), {}
    for name in names:
        if (array := column(table, name)) is not None:
            array = array if is_all else array.take(indices)
            arrays[name] = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    return arrays
