"""Defines a dataset's row, and finds the prompt and the reference answer among its columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nibble.core.errors import DatasetError
from nibble.core.tables import find_column, plain_name

Messages = list[dict[str, Any]]

# In order of preference: DeepScaleR, for one, has both `answer` and a worked `solution`.
PROMPT_NAMES = ("prompt", "messages", "problem", "question", "query", "instruction", "input", "task", "text")
_REFERENCE_NAMES = ("reference", "answer", "ground_truth", "final_answer", "target", "label", "solution", "output")


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    reference: Any  # None where it has none
    columns: Mapping[str, Any]
    place: str  # "line 7 of train.jsonl", for messages

    @property
    def messages(self) -> Messages:
        return as_messages(self.prompt)


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def make_row(record: object, place: str) -> Row:
    if isinstance(record, str | list):
        record = {"prompt": record}
    if not isinstance(record, Mapping):
        raise DatasetError(f"{place} is a {type(record).__name__}; a row is a string or has a 'prompt' key")
    columns = {str(name): value for name, value in record.items()}
    prompt_name = find_column(columns, PROMPT_NAMES)
    if prompt_name is None:
        found = ", ".join(map(repr, columns)) or "none"
        raise DatasetError(f"{place} has no prompt (columns found: {found}); name that column 'prompt'")
    prompt, reference = read_prompt(columns[prompt_name], place), _reference(columns)
    if plain_name(prompt_name) == "instruction" and (more := columns.get(find_column(columns, ["input"]) or "")):
        prompt = f"{prompt}\n\n{more}"  # Alpaca's layout
    if not isinstance(prompt, str) and reference is None and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt, reference = prompt[:-1], prompt[-1].get("content")  # a finished conversation
    return Row(prompt, reference, columns, place)


def read_prompt(value: Any, place: str) -> str | Messages:
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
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


def _reference(columns: Mapping[str, Any]) -> Any:
    verl = columns.get("reward_model")
    if isinstance(verl, Mapping) and "ground_truth" in verl and "reference" not in columns:
        return verl["ground_truth"]
    name = find_column(columns, _REFERENCE_NAMES)
    return None if name is None else columns[name]
