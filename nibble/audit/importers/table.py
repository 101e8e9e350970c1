"""Imports any table file, finding its columns by their usual names or by the user's --column mapping."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nibble.audit.importers.dumps import parquet_rows
from nibble.audit.importers.log import ImportedRollout, Log, LogError, each_read, objects, with_extras
from nibble.core.tables import PlacedRow, Unreadable, file_type, find_column, numbered, plain_name, read_rows

USUAL_NAMES = {
    "prompt": ("prompt", "question", "input", "problem"),
    "completion": ("completion", "response", "output"),  # not `answer`, which is as often the reference
    "reward": ("reward", "score"),
    "reference": ("reference", "ground_truth", "target"),
    "step": ("step", "global_step"),
    "group": ("group", "group_id", "example_id"),
    **{name: (name,) for name in ("env", "host", "outcome", "fault", "error", "advantage")},
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan", re.IGNORECASE)


def read_any(path: Path, mapping: Mapping[str, str]) -> Log:
    names = {
        field: (plain_name(mapping[field]),) if field in mapping else usual for field, usual in USUAL_NAMES.items()
    }
    key_columns, fix = (*names["completion"], *names["reward"]), "map one with --column completion=NAME"
    is_text = file_type(path) in (".csv", ".tsv")
    if file_type(path) == ".parquet":
        records: list[PlacedRow | Unreadable] = list(numbered(parquet_rows(path), path))
    else:
        records = list(objects(read_rows(path, key_columns, f"a completion or a reward; {fix}")))
    present = dict.fromkeys(name for record in records if not isinstance(record, Unreadable) for name in record[1])
    columns = {field: column for field in names if (column := find_column(present, names[field]))}
    missing = [*(field for field in mapping if field not in columns), *({"reward"} - {*columns, *mapping})]
    if present and missing and (missing != ["reward"] or "outcome" not in columns):
        raise LogError(
            f"{path.name} has no column for the {missing[0]} (it has {', '.join(present):.300}); "
            f"name one with --column {missing[0]}=NAME"
        )

    def read(place: str, row: Mapping[str, Any]) -> Iterator[ImportedRollout]:
        fields = {field: row[column] for field, column in columns.items() if column in row}
        # An empty cell counts as missing, except that a completion may really be empty.
        fields = {field: value for field, value in fields.items() if value != "" or field == "completion"}
        for field in fields.keys() & {"reward", "step", "advantage"}:
            fields[field] = _number(fields[field], field) if isinstance(fields[field], str) else fields[field]
        if is_text and fields.get("group", "").isascii() and re.fullmatch(r"0|[1-9]\d{0,15}", fields.get("group", "")):
            fields["group"] = int(fields["group"])
        if "step" in columns and fields.get("step") is None:
            raise ValueError("it has no step")
        yield ImportedRollout(place, with_extras({"step": 0} | fields, row, columns.values()))

    return Log(each_read(records, read))


def _number(text: str, field: str) -> float:
    if not _NUMBER.fullmatch(text.strip()):
        raise ValueError(f"its {field} is {text!r:.40}; write a plain number, with a point for decimals")
    return float(text)
