"""Reads CSV and TSV as spreadsheets save them. Every cell stays text, so that `025` is not 25."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from nibble.core.errors import DatasetError

_DELIMITERS = ",;\t|"
_SUMS = ("total", "total:", "grand_total")
_TITLE_LINES = 50  # that may stand above the header
_LARGEST_CELL = 2**31 - 1


def plain_name(column: str) -> str:
    """`Final Answer` and `final-answer` are `final_answer`."""
    return "_".join(column.lower().replace("-", " ").split())


def find_column(columns: Iterable[str], names: Iterable[str]) -> str | None:
    spelled = {plain_name(column): column for column in columns} | {column: column for column in columns}
    return next((spelled[name] for name in names if name in spelled), None)


def read_table(text: str, name: str, marks: Sequence[str], what: str, fix: str) -> list[tuple[str, Any]]:
    """Each row with its place. The header is known by a column named one of `marks`, which holds `what`."""
    csv.field_size_limit(_LARGEST_CELL)
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(lines, name, marks, what, fix)
    try:
        return list(_records(lines, start, delimiter, name, csv.QUOTE_MINIMAL))
    except _QuoteError:
        if delimiter != "\t":
            raise
        return list(_records(lines, start, delimiter, name, csv.QUOTE_NONE))  # TSV often has no quoting at all


class _QuoteError(DatasetError):
    pass


def _find_header(lines: list[str], name: str, marks: Sequence[str], what: str, fix: str) -> tuple[int, str]:
    """The first line that names one of `marks`. A lone word may be a title, so a wider line comes first."""
    found = [
        (len(list(filter(str.strip, cells))) == 1, number, delimiter)
        for (number, line), delimiter in itertools.product(enumerate(lines[:_TITLE_LINES]), _DELIMITERS)
        if find_column(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []), marks)
    ]
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise DatasetError(f"{name} has no header with {what} (it starts {first!r:.80}); {fix}")
    # Past the first such line, only the next few can be the header: a later one is a row that says "question".
    alone, number, delimiter = min(option for option in found if option[1] <= found[0][1] + 3)
    return number, "\t" if alone and name.lower().endswith(".tsv") else delimiter


def _records(
    lines: list[str], start: int, delimiter: str, name: str, quoting: Literal[0, 3]
) -> Iterator[tuple[str, object]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting)
    line = start + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [column for column, count in Counter(map(plain_name, header)).items() if column and count > 1]:
            raise DatasetError(f"line {line} of {name} names the column {twice[0]!r} twice; rename one")
        width = max(place for place, column in enumerate(header, 1) if column)
        line = start + reader.line_num + 1
        for row in reader:
            cells = [cell.rstrip() for cell in row]
            if any(cells[width:]):
                raise DatasetError(
                    f"line {line} of {name} has more cells than the header's {width}; "
                    f"put quotes around text that holds {delimiter!r}"
                )
            if any(cells) and (len(cells) == 1 < width or plain_name(cells[0]) in _SUMS):
                raise DatasetError(
                    f"line {line} of {name} looks like a note or a total, not a row ({cells[0]!r:.40}); remove it"
                )
            if any(cells) and cells != header:
                pairs = itertools.zip_longest(header[:width], cells[:width], fillvalue="")
                yield f"line {line} of {name}", {column: cell for column, cell in pairs if column}
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"line {line} of {name} has a stray or unclosed quote ({error}); write a quote inside quotes as two"
        ) from None
