"""Reads a ledger's records as Python values, for code that follows a run without SQL."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nibble.core.ledger.columns import FACT_TYPES, Kind, has_label, numbers, split_field
from nibble.core.ledger.layout import DamageError
from nibble.core.ledger.reader import Reader, StoredBatch
from nibble.core.values import from_json


@dataclass(frozen=True)
class StoredRecord:
    facts: dict[str, Any]  # by column; a column that is null throughout the batch is absent
    fields: dict[str, Any]  # the extra fields that were logged, without those that are null or withheld


def read_records(reader: Reader, stored: StoredBatch, kinds: Collection[str]) -> Iterator[StoredRecord]:
    """Yields those records of the batch `stored` whose kind, such as "step" or "event", is in `kinds`.

    Each has its built-in columns and user-defined fields, but no prompt or answer. Raises DamageError for a bad file.
    """
    batch = stored.batch
    if not any(kind in batch.counts.records for kind in kinds):
        return
    facts = reader.facts(stored)
    chosen = facts.take(int_array(np.flatnonzero(has_label(facts, "kind", kinds))))
    types = {split_field(field)[0] for kind in kinds for field in batch.fields.get(kind, ())}
    text = reader.text(batch, facts, ["extras"]) if types - {*FACT_TYPES, "null"} else None
    extras = {}
    if text is not None and "extras" in text.column_names:
        wanted = text.select(["id", "extras"]).take(
            int_array(np.flatnonzero(np.isin(numbers(text, "id"), numbers(chosen, "id"))))
        )
        extras = dict(zip(*wanted.to_pydict().values(), strict=True))
    for row in chosen.to_pylist():
        fields = {split_field(name)[1]: value for name, value in row.items() if ":" in name and value is not None}
        try:
            fields |= {name: from_json(value) for name, value in json.loads(extras.get(row["id"]) or "{}").items()}
        except (ValueError, AttributeError, RecursionError):
            raise DamageError(str(batch.text_file), "has extras that are not a JSON object") from None
        yield StoredRecord({name: value for name, value in row.items() if ":" not in name}, fields)


def column_values(table: pa.Table, names: list[str]) -> Iterator[tuple[Any, ...]]:
    """Yields each row as a tuple of the named columns, with None for a column that the table leaves out."""
    absent, present = [None] * len(table), set(table.column_names)
    return zip(*(_values(table[name]) if name in present else absent for name in names), strict=True)


def values_at(table: pa.Table, rows: NDArray[np.int64], names: list[str]) -> Iterator[tuple[Any, ...]]:
    """Yields what `column_values` would for these `rows` alone."""
    if not len(rows):
        return iter(())
    chosen = table.select([name for name in dict.fromkeys(["id", *names]) if name in table.schema.names])
    return column_values(chosen.take(int_array(rows)), names)


def int_array(values: NDArray[np.int64], valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Returns `values` as an Arrow array, with nulls where `valid` is false. `pa.array` would import pandas."""
    mask = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.int64(), len(values), [mask, pa.py_buffer(np.ascontiguousarray(values, np.int64))])


def _values(column: pa.ChunkedArray) -> list[Any]:
    array = column.combine_chunks()
    if not pa.types.is_dictionary(array.type):
        values: list[Any] = array.to_pylist()
        return values
    known = array.dictionary.to_pylist()  # many times faster than making a string for each row
    return [None if place is None else known[place] for place in array.indices.to_pylist()]


def as_logged(row: Mapping[str, Any], name: str) -> Any:
    """Returns `row[name]` as it was logged, where `row` is from a batch's table of prompts, answers and other text.

    A value that was stored as JSON, such as chat messages, is decoded. A missing column gives None.
    """
    if name in (row.get("json_columns") or "").split(","):
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # an untrusted run may hold bad JSON
            return from_json(json.loads(row[name]))
    return row.get(name)


def is_evaluation(reader: Reader, settings: Mapping[str, Any]) -> bool:
    """Returns whether a run with these settings is from `nibble eval`. One that holds any training is not."""
    return settings.get("evaluation") is True and not reader.history.totals.records.keys() & {Kind.ROLLOUT, Kind.STEP}


def evaluation_prompts(settings: Mapping[str, Any]) -> dict[str | None, Any]:
    """Returns the digests of the evaluation prompts in a config of `nibble.train`, by environment.

    Any other config, of whatever shape, may be given too.
    """
    envs = settings.get("envs")
    places = {name: (env, "eval") for name, env in envs.items()} if isinstance(envs, Mapping) else {}
    places[None] = settings.get("eval"), "dataset"
    return {name: part[key] for name, (part, key) in places.items() if isinstance(part, Mapping) and part.get(key)}


def seal_reason(reader: Reader) -> str | None:
    """Returns why the run ended, or None if it has not ended, gave no reason, or was published without that text."""
    if reader.history.seal is None:
        return None
    stored = reader.batches[-1]
    facts = reader.facts(stored)
    text = reader.text(stored.batch, facts)
    if text is None or facts["kind"][-1].as_py() != Kind.REASON:
        return None
    last = text.slice(len(text) - 1).to_pylist()[0]
    return last.get("error") if last["id"] == facts["id"][-1].as_py() else None
