"""Reads the rows of a CSV, TSV, JSON, JSONL or Parquet file. Datasets and imported logs both load through here."""

import csv
import io
import itertools
import json
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.core.errors import DatasetError
from nibble.core.texts import read_text

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
PlacedRow = tuple[str, Any]  # where a row is, as in "line 7 of train.csv", and its value

_MAX_TITLE_LINES = 50
_NOT_SPACE = re.compile(r"\S")
_SNIFF = "select Delimiter, Quote from sniff_csv(?, ignore_errors=true, all_varchar=true, sample_size=-1, skip=0)"


@dataclass(frozen=True)
class Unreadable:
    """Stands for a row that could not be parsed: its `place` in the file, the `cause`, and its original `text`."""

    place: str
    cause: str
    text: str = ""


def plain_name(column: str) -> str:
    """Returns a column's name in snake case, so that `Final Answer` and `final-answer` both give `final_answer`."""
    return "_".join(column.lower().replace("-", " ").split())


def find_column(columns: Collection[str], names: Iterable[str]) -> str | None:
    """Returns the column that matches the earliest of `names`, as written or in snake case, or None if none does."""
    spelled = {plain_name(column): column for column in columns} | {column: column for column in columns}
    return next((spelled[name] for name in names if name in spelled), None)


def file_type(path: Path) -> str:
    """Returns a file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, key_columns: Sequence[str], no_header: str) -> Iterable[PlacedRow | Unreadable]:
    """Returns each row of a table file as (place, value), or as `Unreadable` for a line that is not valid JSON.

    The place reads like "line 7 of train.csv", and CSV cells stay text. The header is the line that names one of
    `key_columns`. Raises `DatasetError` if the file cannot be read, or if a CSV file has no such line, in which case
    the message ends "has no header with `no_header`".
    """
    if file_type(path) == ".parquet":
        return numbered(read_parquet(path).to_pylist(), path)
    if file_type(path) in (".csv", ".tsv"):
        return list(_csv_rows(path, key_columns, no_header))
    return json_rows(path, key_columns)


def numbered(rows: Iterable[Any], path: Path) -> Iterator[PlacedRow]:
    return ((f"row {number} of {path.name}", row) for number, row in enumerate(rows, 1))


def read_parquet(path: Path) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            return file.read()
    except (pa.ArrowException, OSError) as error:
        raise DatasetError(f"{path.name} is not readable Parquet ({error}); save or download it again") from None


def json_rows(path: Path, key_columns: Sequence[str] = ()) -> Iterator[PlacedRow | Unreadable]:
    """Returns (place, value) for each JSON value in a file, or for each item if the whole file is one list.

    A line that is not JSON gives an `Unreadable`. If `key_columns` are given, and the file is one object with none of
    those keys and exactly one list, the rows are that list's items. Raises `DatasetError` if the file cannot be read.
    """
    values = _json_values(read_text(path), path.name)
    first_two = list(itertools.islice(values, 2))
    whole = first_two[0][1] if len(first_two) == 1 and not isinstance(first_two[0], Unreadable) else None
    if isinstance(whole, dict) and key_columns and not find_column(whole, key_columns):
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = lists[0] if len(lists) == 1 else None
    return numbered(whole, path) if isinstance(whole, list) else itertools.chain(first_two, values)


def _json_values(text: str, name: str) -> Iterator[PlacedRow | Unreadable]:
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
            yield f"line {line} of {name}", value
        except (ValueError, RecursionError) as error:
            end = text.find("\n", start) + 1 or len(text)
            yield Unreadable(f"line {line} of {name}", f"it is not JSON ({error})", text[start:end].rstrip("\n"))


def _csv_rows(path: Path, key_columns: Sequence[str], no_header: str) -> Iterator[PlacedRow]:
    lines = io.StringIO(read_text(path)).readlines()
    start = _header_index(lines, key_columns)
    if start is None:
        raise DatasetError(f"{path.name} (which starts {''.join(lines[:5])!r:.80}) has no header with {no_header}")
    csv.field_size_limit(2**31 - 1)
    # DuckDB's own reader would not say which line a row came from.
    reader = csv.reader(lines[start:], skipinitialspace=True, strict=True, **_sniff(lines[start:]))
    place = f"line {start + 1} of {path.name}"
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [column for column, count in Counter(map(plain_name, header)).items() if column and count > 1]:
            raise DatasetError(f"{place} names the column {twice[0]!r} twice; rename one")
        width = max(number for number, column in enumerate(header, 1) if column)
        for row in itertools.chain([header], reader):
            cells = [cell.rstrip() for cell in row]
            if any(cells[width:]):
                fix = f"put quotes around text that holds {reader.dialect.delimiter!r}"
                raise DatasetError(f"{place} has more cells than the header's {width}; {fix}")
            if any(cells) and len(cells) == 1 < width:
                raise DatasetError(f"{place} has 1 cell, and the header has {width}; remove the line if it is a note")
            if cells and plain_name(cells[0]) in ("total", "total:", "grand_total"):
                raise DatasetError(f"{place} is a total, and not a row; remove it")
            if any(cells) and cells != header:
                pairs = itertools.zip_longest(header, cells, fillvalue="")
                yield place, {column: cell for column, cell in pairs if column}
            place = f"line {start + reader.line_num + 1} of {path.name}"
    except csv.Error as error:
        fix = "write a quote inside quotes as two"
        raise DatasetError(f"{place} has a stray or unclosed quote ({error}); {fix}") from None


def _header_index(lines: list[str], key_columns: Sequence[str]) -> int | None:
    """Returns the index of a CSV file's header, a line near the top that names one of `key_columns`, or None."""
    names = [re.findall(r'[^,;|"\s][^,;|"\t]*', line) for line in lines[:_MAX_TITLE_LINES]]
    found = [index for index, cells in enumerate(names) if find_column(cells, key_columns)]
    # A lone "Question" just above "question,answer" is a title.
    return min((index for index in found if index <= found[0] + 3), key=lambda i: len(names[i]) == 1, default=None)


def _sniff(lines: list[str]) -> dict[str, Any]:
    """Returns the `delimiter` and `quoting` for `csv.reader`, as DuckDB detects them in a header and its rows."""
    import duckdb

    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace") as file, duckdb.connect() as database:
        file.writelines(lines)
        file.flush()
        [(delimiter, quote)] = database.execute(_SNIFF, [file.name]).fetchall()
    if delimiter not in lines[0]:  # the table has one column, whose text may hold commas
        delimiter = "\t"
    is_bare_tsv = delimiter == "\t" and quote != '"'
    return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE if is_bare_tsv else csv.QUOTE_MINIMAL}
