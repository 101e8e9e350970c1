"""Loads a dataset from a list, a data frame, a file or the hub, and computes its digest."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nibble.core.errors import DatasetError
from nibble.core.values import canonical, to_json
from nibble.env.datasets import hub
from nibble.env.datasets.files import read_records
from nibble.env.datasets.rows import Row, make_row


@dataclass(frozen=True)
class Dataset:
    rows: tuple[Row, ...]
    digest: str  # SHA-256 of the rows' content, whatever file or list they came from
    numbers: tuple[int, ...] | None = None  # each row's place in the source, from 0, where some were left out


def load_dataset(source: object, *, held_out: bool = False) -> Dataset:
    """Loads `source`, which is a list of rows, a data frame, a file, a folder or a dataset's name on the hub.

    If it has splits, `held_out` picks the test or validation split instead of the training split. Raises `DatasetError`
    if it cannot be read, is empty, or has a row with no usable prompt.
    """
    rows = _unify_references([make_row(record, place) for place, record in _records(source, held_out)])
    if not rows:
        raise DatasetError("has no rows; give at least one prompt")
    digest = hashlib.sha256()
    for row in rows:
        digest.update(canonical(to_json(row.columns)) + b"\n")
    return Dataset(tuple(rows), digest.hexdigest())


def _records(source: Any, held_out: bool) -> Iterator[tuple[str, object]]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.is_dir() and not (isinstance(source, str) and hub.is_name(source)):
            yield from read_records(path)
            return
        source = hub.load(str(source), held_out)
    elif type(source).__name__.endswith("DatasetDict"):
        source = source[hub.choose_split(list(source), held_out)]
    for number, record in enumerate(_rows_of(source), 1):
        yield f"row {number}", record


def _rows_of(source: Any) -> Iterable[object]:
    if hasattr(source, "to_pylist") or hasattr(source, "to_dicts"):  # Arrow, Polars
        return list(source.to_pylist() if hasattr(source, "to_pylist") else source.to_dicts())
    if hasattr(source, "columns") and hasattr(source, "notna"):  # pandas, whose missing values are NaN
        frame = source.dropna(how="all").astype(object)
        rows = frame.where(frame.notna(), None).to_dict("records")
        return [{name: v.tolist() if hasattr(v, "tolist") else v for name, v in row.items()} for row in rows]
    if isinstance(source, Mapping | bytes | set | frozenset) or not isinstance(source, Iterable):
        raise DatasetError(f"cannot read rows from a {type(source).__name__}; give a list of rows or a file")
    return source


def _unify_references(rows: list[Row]) -> list[Row]:
    """Returns the rows with numeric references turned into text if any reference is text, such as "025" or "1/2"."""
    if not any(isinstance(row.reference, str) for row in rows):
        return rows
    return [
        replace(row, reference=str(row.reference))
        if type(row.reference) in (int, float) and row.reference == row.reference
        else row
        for row in rows
    ]
