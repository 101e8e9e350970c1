"""Reads the records of a dataset file, with the place of each for error messages."""

import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from nibble.core.errors import DatasetError
from nibble.core.tables import find_column, read_table
from nibble.core.texts import read_text
from nibble.env.datasets.rows import PROMPT_NAMES

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")

_SPACE = re.compile(r"\s*")


def read_records(path: Path) -> Iterator[tuple[str, object]]:
    if not path.is_file():
        raise DatasetError(_missing(path))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in SUFFIXES:
        raise DatasetError(f"cannot read {path.name}; save it as {', '.join(SUFFIXES)}, or pass a list of rows")
    if suffix == ".parquet":
        yield from _numbered(_parquet_rows(path), path)
    elif suffix in (".csv", ".tsv"):
        yield from read_table(read_text(path), path.name, PROMPT_NAMES, "a prompt", "name that column 'prompt'")
    elif suffix == ".txt":
        lines = enumerate(read_text(path).split("\n"), 1)
        yield from ((f"line {number} of {path.name}", line.strip()) for number, line in lines if line.strip())
    else:
        yield from _json_records(read_text(path), path)


def _numbered(rows: list[object], path: Path) -> Iterator[tuple[str, object]]:
    return ((f"row {number} of {path.name}", row) for number, row in enumerate(rows, 1))


def _parquet_rows(path: Path) -> list[object]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            return list(file.read().to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise DatasetError(f"{path.name} is not readable Parquet ({error}); save or download it again") from None


def _json_records(text: str, path: Path) -> Iterator[tuple[str, object]]:
    """One value after another, however they lie on the lines. A lone list is the rows, as is one in an object."""
    values = list(_json_values(text, path))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and not find_column(whole, PROMPT_NAMES):
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = lists[0] if len(lists) == 1 else None
    if isinstance(whole, list):
        return _numbered(whole, path)
    return ((f"line {line} of {path.name}", value) for line, value in values)


def _json_values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    decoder, end, counted, line = json.JSONDecoder(), 0, 0, 1
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In a file of lines, an unclosed object shows only on the next one.
            at = line if error.colno == 1 and text[start] == "{" and error.lineno == line + 1 else error.lineno
            raise DatasetError(
                f"line {at} of {path.name} is not JSON ({error.msg}); write one JSON object a line"
            ) from None
        yield line, value


def _missing(path: Path) -> str:
    from nibble.env.datasets.hub import SHORT_NAMES

    beside = [str(entry) for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    names = {Path(entry).name: entry for entry in [*SHORT_NAMES, *beside]}
    close = difflib.get_close_matches(path.name, names, n=1, cutoff=0.75)
    usual = f"give a file, a list of rows, a Hugging Face id, or one of {', '.join(SHORT_NAMES)}"
    return f"no file {path.absolute()}; {f'did you mean {names[close[0]]}?' if close else usual}"
