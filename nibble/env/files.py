"""Reads the records of a dataset file, with the place of each for error messages."""

import codecs
import difflib
import json
from collections.abc import Iterator
from pathlib import Path

from nibble.core.errors import NibbleError

_SUFFIXES = (".jsonl", ".ndjson", ".json")


class DatasetError(NibbleError):
    """A dataset that cannot be used. The message names the row, the cause and the fix."""


def read_records(path: Path) -> Iterator[tuple[str, object]]:
    if not path.is_file():
        raise DatasetError(_missing(path))
    if path.suffix.lower() not in _SUFFIXES:
        raise DatasetError(
            f"cannot read {path.name}; save it as .jsonl, one row a line, or pass a list of rows"
        )
    text = read_text(path)
    if text.lstrip().startswith("["):
        array = _parse(text, path, first_line=1)
        assert isinstance(array, list)
        yield from ((f"row {number} of {path.name}", record) for number, record in enumerate(array, 1))
        return
    # Not splitlines(): JSON strings may hold U+2028 and other characters that it takes for line ends.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number} of {path.name}", _parse(line, path, first_line=number)


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DatasetError(f"line {line} of {path.name} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, path: Path, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DatasetError(
            f"line {first_line + error.lineno - 1} of {path.name} is not JSON ({error.msg}, at column "
            f"{error.colno}); write one JSON object a line"
        ) from None


def _missing(path: Path) -> str:
    if path.is_dir():
        return f"{path} is a folder; name the file in it that holds the rows"
    beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, beside, n=1, cutoff=0.75)
    fix = f"did you mean {path.parent / close[0]}?" if close else "give a JSONL file or a list of rows"
    return f"no file {path.absolute()}; {fix}"
