"""Turns what a user calls a dataset into rows with a prompt and, perhaps, a reference."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.core.values import canonical, to_json
from nibble.env.files import DatasetError, read_records

Messages = list[dict[str, Any]]

# In order of preference: DeepScaleR, for one, has both `answer` and a worked `solution`.
_PROMPT_NAMES = ("prompt", "messages", "problem", "question", "query", "instruction", "input", "task", "text")
_REFERENCE_NAMES = ("reference", "answer", "ground_truth", "final_answer", "target", "label", "solution")


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    reference: Any  # as the dataset has it; None where it has none
    columns: Mapping[str, Any]
    place: str  # "line 7 of train.jsonl", for messages

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt


@dataclass(frozen=True)
class Dataset:
    rows: tuple[Row, ...]
    digest: str  # SHA-256 of the rows' content, whatever file or list they came from


def load_dataset(source: object) -> Dataset:
    rows = tuple(_row(record, place) for place, record in _records(source))
    if not rows:
        raise DatasetError("has no rows; give at least one prompt")
    digest = hashlib.sha256()
    for row in rows:
        digest.update(canonical(to_json(row.columns)) + b"\n")
    return Dataset(rows, digest.hexdigest())


def _records(source: Any) -> Iterator[tuple[str, object]]:
    if isinstance(source, str | os.PathLike):
        yield from read_records(Path(source).expanduser())
        return
    if hasattr(source, "columns") and hasattr(
        source, "to_dict"
    ):  # a DataFrame iterates over its column names
        source = source.to_dict("records")
    if isinstance(source, Mapping | bytes | set | frozenset) or not isinstance(source, Iterable):
        raise DatasetError(f"cannot read rows from a {type(source).__name__}; give a list of rows or a file")
    for number, record in enumerate(source, 1):
        yield f"row {number}", record


def _row(record: object, place: str) -> Row:
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, Mapping):
        raise DatasetError(f"{place} is a {type(record).__name__}; a row is a string or has a 'prompt' key")
    columns = {str(name): value for name, value in record.items()}
    prompt_name = _find(columns, _PROMPT_NAMES)
    if prompt_name is None:
        found = ", ".join(map(repr, columns)) or "none"
        raise DatasetError(f"{place} has no prompt (columns found: {found}); name that column 'prompt'")
    reference_name = _find(columns, _REFERENCE_NAMES)
    reference = None if reference_name is None else columns[reference_name]
    return Row(_prompt(columns[prompt_name], place), reference, columns, place)


def _find(columns: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    spelled = {column.strip().lower().replace(" ", "_"): column for column in columns}
    return next((name if name in columns else spelled[name] for name in names if name in spelled), None)


def _prompt(value: Any, place: str) -> str | Messages:
    if isinstance(value, str):
        if not value.strip():
            raise DatasetError(f"{place} has an empty prompt; fill it in or remove the row")
        return value
    messages = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else []
    if not messages or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
        raise DatasetError(
            f"{place} has the prompt {value!r:.60}; give text, or a list of messages with 'role' and 'content'"
        )
    return [dict(message) for message in messages]
