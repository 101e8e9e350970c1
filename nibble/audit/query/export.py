"""Writes a query's result as a table for people, or as CSV, JSON or Parquet for programs."""

import csv
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nibble.audit.query.sql import QueryError, decode_cell
from nibble.audit.query.tables import column_name
from nibble.core.errors import ConfigError
from nibble.core.terminal import one_line, plain
from nibble.core.values import to_json

SHOWN_ROWS = 100  # rows that a terminal shows; a pipe gets them all
_SHOWN_CHARACTERS = 200  # of a cell, on a terminal
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet runs a cell that starts with one of these


def choose_format(as_csv: bool, as_json: bool, output: Path | None) -> str:
    """Returns "csv", "json", "parquet" or by default "table", from the options --csv, --json and --output.

    Raises ConfigError if they ask for two formats, or if the suffix of `output` names none.
    """
    formats = {name for name, asked in (("csv", as_csv), ("json", as_json)) if asked}
    formats |= {output.suffix.lower().removeprefix(".")} if output else set()
    if len(formats) > 1:
        raise ConfigError("choose one format: --csv, --json, or the ending of --output")
    if not formats <= {"csv", "json", "parquet"}:
        raise ConfigError(f"--output: {output} names no format; end it in .csv, .json or .parquet")
    return next(iter(formats), "table")


def write_table(result: duckdb.DuckDBPyRelation, stream: TextIO) -> None:
    on_screen = stream.isatty()
    names = [one_line(name) for name in result.columns]
    rows: list[list[str]] = []
    more = 0
    numeric = [False] * len(names)
    for row in _rows(result):
        if on_screen and len(rows) == SHOWN_ROWS:
            more += 1
            continue
        numeric = [was or type(value) in (int, float) for was, value in zip(numeric, row, strict=True)]
        rows.append([_shown(value, _SHOWN_CHARACTERS if on_screen else None) for value in row])
    console = Console(file=stream)
    if not on_screen:
        _write_aligned(names, rows, numeric, stream)
    elif len(names) * 12 > console.width:  # too many columns to read across
        for number, cells in enumerate(rows, 1):
            console.rule(f"row {number}", align="left", style="dim")
            grid = Table.grid(padding=(0, 2))
            for name, cell in zip(names, cells, strict=True):
                grid.add_row(Text(name, "bold"), Text(cell, overflow="fold"))
            console.print(grid)
    else:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name, is_number in zip(names, numeric, strict=True):
            table.add_column(Text(name), justify="right" if is_number else "left", overflow="fold")
        for cells in rows:
            table.add_row(*map(Text, cells))
        console.print(table)
    if more:
        console.print(f"and {more:,} more rows; --csv, --json and --output give them all", style="dim")


def write_csv(result: duckdb.DuckDBPyRelation, stream: TextIO, *, clean: Callable[[str], str] = plain) -> None:
    def cell(value: object) -> object:
        if isinstance(value, list | dict):
            return _json(value)
        if not isinstance(value, str):
            return value
        text = clean(value)
        return f"'{text}" if text.startswith(_FORMULA_STARTS) else text

    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(cell, result.columns))
    writer.writerows(map(cell, row) for row in _rows(result))


def write_json(result: duckdb.DuckDBPyRelation, stream: TextIO) -> None:
    """Writes the result as a JSON list with one object for each row, each on its own line."""
    taken: set[str] = set()
    names = [column_name(name, taken) for name in result.columns]
    separator = "["
    for row in _rows(result):
        stream.write(f"{separator}\n{_json(dict(zip(names, row, strict=True)))}")
        separator = ","
    stream.write("[]\n" if separator == "[" else "\n]\n")


WRITERS: dict[str, Callable[..., None]] = {"table": write_table, "csv": write_csv, "json": write_json}


def save(result: duckdb.DuckDBPyRelation, path: Path) -> None:
    """Writes a query's result to a .csv, .json or .parquet file, replacing any file at `path`.

    Raises QueryError if the query or the write fails, and then leaves an existing file as it was.
    """
    try:
        with tempfile.TemporaryDirectory(prefix=".nibble-", dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            if path.suffix.lower() == ".parquet":
                with pq.ParquetWriter(draft, (batches := _batches(result)).schema, compression="zstd") as writer:
                    for batch in batches:
                        writer.write_batch(batch)
            else:
                with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
                    if path.suffix.lower() == ".csv":
                        write_csv(result, stream, clean=str)  # no terminal reads this, so nothing is stripped
                    else:
                        write_json(result, stream)
            draft.replace(path)
    except OSError as error:
        raise QueryError(f"cannot write {path}: {error.strerror or error}") from None


def _batches(result: duckdb.DuckDBPyRelation) -> pa.RecordBatchReader:
    """Streams the result as Arrow batches. Reading them raises QueryError if the query fails partway."""
    source = pa.RecordBatchReader.from_stream(result)

    def checked() -> Iterator[pa.RecordBatch]:
        try:
            yield from source
        except (OSError, pa.ArrowException) as error:
            raise QueryError(f"the query failed: {error}") from None

    return pa.RecordBatchReader.from_batches(source.schema, checked())


def _rows(result: duckdb.DuckDBPyRelation) -> Iterator[list[Any]]:
    types = [str(kind) for kind in result.types]
    for batch in _batches(result):
        for start in range(0, len(batch), 1024):
            columns = [column.to_pylist(maps_as_pydicts="lossy") for column in batch.slice(start, 1024).columns]
            for row in zip(*columns, strict=True):
                yield [_value(cell, kind) for cell, kind in zip(row, types, strict=True)]


def _value(cell: object, sql_type: str) -> object:
    if isinstance(cell, Decimal):  # DuckDB returns sums of integers as decimals
        return int(cell) if "INT" in sql_type else float(cell)
    return decode_cell(cell, sql_type) if isinstance(cell, str) else cell


def _json(value: object) -> str:
    """Returns the value as JSON in printable ASCII, which is safe to show in a terminal."""
    return json.dumps(_jsonable(value)).replace("\x7f", "\\u007f")


def _jsonable(value: object) -> Any:
    if isinstance(value, list):
        return [_jsonable(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return to_json(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _shown(value: object, limit: int | None) -> str:
    if value is None or isinstance(value, bool):
        return _json(value)
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    text = one_line(text.replace("\n", "\\n"))
    return text if limit is None or len(text) <= limit else f"{text[: limit - 1]}…"


def _write_aligned(names: list[str], rows: list[list[str]], numeric: list[bool], stream: TextIO) -> None:
    widths = [min(max(map(len, column)), 60) for column in zip(names, *rows, strict=True)]
    for cells in (names, ["-" * width for width in widths], *rows):
        padded = (
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(cells, widths, numeric, strict=True)
        )
        stream.write("  ".join(padded).rstrip() + "\n")
