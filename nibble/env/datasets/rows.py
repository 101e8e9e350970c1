"""Defines a dataset's row, and reads the chat messages of a prompt."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nibble.core.errors import DatasetError
from nibble.core.thinking import open_thought

Messages = list[dict[str, Any]]

SYSTEM_ROLES = ("system", "developer")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "ai": "assistant"}
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](?:role|from)["']""", re.DOTALL)


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    reference: Any  # None where it has none
    columns: Mapping[str, Any]
    place: str  # "line 7 of train.jsonl", for messages
    system: str | None = None  # from a column or from `chat.system`, unless the prompt has its own

    @property
    def messages(self) -> Messages:
        return with_system(self.system, as_messages(self.prompt))

    @property
    def shown(self) -> str | Messages:
        """All that the model is given: the prompt, as messages if a system message goes before it."""
        return self.messages if self.system else self.prompt


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(system: str | None, messages: Messages) -> Messages:
    """Returns the messages with `system` before them, unless they begin with a system message."""
    if not system or messages[0].get("role") in SYSTEM_ROLES:
        return messages
    return [{"role": "system", "content": system}, *messages]


def prefill_of(prompt: str | Messages) -> str:
    """Returns the beginning of the model's turn with which a prompt ends, or "" if it has none."""
    *earlier, last = as_messages(prompt)
    is_begun = earlier and last.get("role") == "assistant" and not last.get("tool_calls")
    return str(last.get("content") or "") if is_begun else ""


def continued(messages: Messages, turns: Messages) -> Messages:
    """Returns a prompt's messages followed by `turns`, with any prefill and the model's first turn as one message."""
    if turns and (prefill := prefill_of(messages)):
        own = turns[0]["content"].removeprefix(open_thought(prefill))
        return [*messages[:-1], turns[0] | {"content": prefill + own}, *turns[1:]]
    return [*messages, *turns]


def is_filled(value: object) -> bool:
    """Returns whether a cell holds anything: it is not None, NaN or blank text."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value is not None and not (isinstance(value, float) and value != value)


def read_prompt(value: Any, place: str) -> str | Messages:
    """Returns a cell as text or as chat messages. Raises `DatasetError`, which names `place`, if it is neither."""
    if isinstance(value, str):
        if not is_filled(value):
            raise DatasetError(f"{place} has an empty prompt; fill it in or remove the row")
        listed = list_in(value) if _LIKE_MESSAGES.match(value) else None  # a CSV file can hold messages only as text
        if not listed or not all(isinstance(m, dict) and {"content", "value"} & m.keys() for m in listed):
            return value
        value = listed
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else []
    messages = [_from_sharegpt(m) if isinstance(m, Mapping) and "from" in m and "role" not in m else m for m in given]
    if not messages or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
        raise DatasetError(
            f"{place} has the prompt {value!r:.60}; give text, or a list of messages with 'role' and 'content'"
        )
    try:
        read = [read_message(m) | {"role": _ROLES.get(m["role"].lower(), m["role"].lower())} for m in messages]
    except ValueError as error:
        raise DatasetError(f"{place} {error}") from None
    return read


def list_in(cell: object) -> list[Any] | None:
    """Returns the list in a cell, which may be written as JSON or as Python prints it. Returns None if it has none."""
    for read in (json.loads, ast.literal_eval) if isinstance(cell, str) else ():
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            cell = read(cell)  # type: ignore[arg-type]
            break
    return cell if isinstance(cell, list) else None


def read_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a message as chat templates take it: its content as text, and each call's arguments as an object.

    Raises ValueError, with words that can follow the name of its place, if it holds anything but text and calls.
    """
    # Parquet gives every message all the keys that any has, and templates ask only whether a key is there.
    plain = {key: value for key, value in message.items() if is_filled(value) or isinstance(value, str)}
    content = plain.get("content", "")
    if "content" not in message and not plain.get("tool_calls"):
        raise ValueError(f"has a message with no 'content' (its keys are {', '.join(map(str, message))}); add that")
    plain["content"] = "".join(map(_text_of, content)) if isinstance(content, list | tuple) else _text_of(content)
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = list(map(_read_call, calls if isinstance(calls, list | tuple) else [calls]))
    return plain


def _text_of(part: Any) -> str:
    if isinstance(part, str | int | float):
        return str(part)
    kind = part.get("type") or "text" if isinstance(part, Mapping) else type(part).__name__
    if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise ValueError(f"has a part of type {kind!r:.40} in a message, and nibble trains on text alone; remove it")
    return str(part["text"])


def _read_call(call: Any) -> dict[str, Any]:
    try:
        function = call.get("function") or call
        arguments = function.get("arguments") or {}
        read = {
            "name": function["name"],
            "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
        }
    except (AttributeError, KeyError, ValueError):
        raise ValueError(f"has the tool call {call!r:.80}; give each a name, and arguments in JSON") from None
    return {"type": "function", "function": read} | ({"id": call["id"]} if call.get("id") else {})


def _from_sharegpt(message: Mapping[str, Any]) -> dict[str, Any]:
    return {"role": message["from"], "content": message.get("value")}
