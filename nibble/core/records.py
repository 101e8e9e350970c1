"""Copies what a caller logged into a ledger record. It runs on the caller's thread, so it must be fast.

A value that does not fit its column is kept as an extra field of the same name, never dropped.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nibble.core.endings import RecordError
from nibble.core.ledger.batches import Record
from nibble.core.ledger.columns import COMMITTED, Kind
from nibble.core.ledger.layout import MAX_FIELDS, MIB
from nibble.core.values import MAX_SAFE_INT, TAGGED_STRING, compact, from_json, to_json

MAX_RECORD_BYTES = 100 * MIB  # leaves room for a reader's decoding overhead within the limit on one file
OVERFLOW = "more_fields"  # holds the extra fields that cannot have a column of their own

_NUMBER_SIZE = 16  # what a number counts towards a record's size
_INT64 = range(-(2**63), 2**63)


def whole_number(name: str, value: object) -> int:
    number = value if type(value) is int else _scalar(value)
    if type(number) is float and number.is_integer():
        number = int(number)
    if type(number) is not int or not 0 <= number <= MAX_SAFE_INT:
        raise RecordError(f"{name}={value!r:.60} is not a whole number from 0 up")
    return number


def new_record(kind: Kind, step: object) -> Record:
    record: Record = {"kind": kind, "size": 200, "has_text": False}
    if step is not None or kind not in (Kind.EVENT, Kind.REASON):
        record["step"] = whole_number("step", step)
    return record


def set_text(record: Record, name: str, value: object) -> None:
    """Stores `value` in the text column `name` of `record`, and adds its length to the record's size.

    A value that `to_json` does not make a string is stored as JSON, and `name` is added to `json_columns`.
    """
    if type(value) is not str or not _is_plain(value):
        encoded = to_json(value)
        value = encoded if type(encoded) is str else compact(encoded)
        if type(encoded) is not str:
            record["json_columns"] = f"{record['json_columns']},{name}" if "json_columns" in record else name
    record[name] = value
    record["size"] += len(value)
    record["has_text"] = True


def set_label(record: Record, name: str, value: object) -> None:
    """Stores `value` as a string in the column `name` of `record`. A label, unlike text, is in every published copy."""
    encoded = to_json(value)
    record[name] = encoded if type(encoded) is str else compact(encoded)
    record["size"] += len(record[name])


def set_group(record: Record, group: object) -> None:
    value = group if type(group) is int else _scalar(group)
    if type(value) is int and value in _INT64:
        record["group_id"] = value
    else:
        set_label(record, "group_name", group)


def set_number(record: Record, name: str, given: object, kind: type, misfits: dict[str, Any]) -> None:
    """Stores `given` in the column `name` of `record` as a `kind`, which is bool, int or float.

    A value that cannot be converted exactly is stored in `misfits[name]` instead.
    """
    value: Any = given if type(given) is kind else _scalar(given)
    if type(value) is kind:
        fits = kind is not int or value in _INT64
    else:
        fits = type(value) in (bool, int, float) and abs(value) <= MAX_SAFE_INT and kind(value) == value
    if fits:
        record[name] = kind(value)
    else:
        misfits[name] = given


def set_tokens(record: Record, name: str, given: Any, misfits: dict[str, Any]) -> None:
    kind = np.dtype(COMMITTED[name].value_type.to_pandas_dtype())
    try:
        values = np.asarray(given if isinstance(given, np.ndarray | list | tuple) else given.tolist())
        if values.ndim != 1:
            raise ValueError(values.shape)
        record[name] = values.astype(kind, casting="safe" if len(values) else "unsafe")
    except (AttributeError, TypeError, ValueError):
        misfits[name] = given
    else:
        record["size"] += _NUMBER_SIZE * len(values)
        record["has_text"] = True


def check_size(record: Record) -> None:
    if record["size"] > MAX_RECORD_BYTES // 4:  # a character takes up to four bytes
        texts = [value for value in record.values() if type(value) is str]
        size = record["size"] + sum(len(text.encode()) - len(text) for text in texts)
        if size > MAX_RECORD_BYTES:
            raise RecordError(
                f"this record has {size / MIB:,.0f} MiB, over the limit of {MAX_RECORD_BYTES // MIB}; "
                "save the large value in a file and log its path"
            )


class Fields:
    """Adds user-defined fields to records: numbers and bools as columns of their own, and other values as JSON.

    It remembers the fields that it has seen. New ones beyond about `MAX_FIELDS`, and those with an unusable name, go
    together into the one JSON field `more_fields`.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, str], str] = {}

    def add(self, record: Record, extras: Mapping[str, object]) -> None:
        declared: list[str] = []
        text: dict[str, Any] = {}
        overflow: dict[str, object] = {}
        for name, given in extras.items():
            kind, value = _typed(given)
            field = self._known.get((record["kind"], kind, name)) or self._declare(record["kind"], kind, name)
            if field is None:
                overflow[name] = given
                continue
            declared.append(field)
            if kind in ("bool", "int", "long", "float"):
                record[field] = value
            elif value is not None:
                text[name] = value
        if overflow:
            declared.append(f"json:{OVERFLOW}")
            text[OVERFLOW] = to_json(overflow)
        record["fields"] = tuple(declared)
        record["size"] += _NUMBER_SIZE * len(declared)
        if text:
            record["extras"] = compact(text)
            record["size"] += len(record["extras"])
            record["has_text"] = True

    def _declare(self, record_kind: str, kind: str, name: str) -> str | None:
        # The margin covers OVERFLOW in each kind of record, and threads that pass this check together.
        full = len(self._known) >= MAX_FIELDS - 100
        if full or name == OVERFLOW or not 0 < len(name) <= 100 or not name.isprintable():
            return None
        return self._known.setdefault((record_kind, kind, name), f"{kind}:{name}")


def _is_plain(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return not text.startswith(TAGGED_STRING)


def _scalar(value: object) -> Any:
    """Converts a NumPy or torch scalar to a Python number. Any other value comes back as it would from JSON."""
    return from_json(to_json(value))


def _typed(given: object) -> tuple[str, Any]:
    """Returns the type name under which a user-defined field is stored, such as "float" or "strs", and its value.

    The value is a Python number or bool for a numeric type, and the result of `to_json` for any other.
    """
    if type(given) is float:
        return "float", given
    value = to_json(given)
    if type(value) is dict and len(value) == 1 and "$str" in value:
        return "str", value
    if type(value) is dict and len(value) == 1 and ("$float" in value or "$int" in value):
        number = from_json(value)
        if type(number) is float:
            return "float", number
        return ("long", number) if number in _INT64 else ("json", value)
    if type(value) is list:
        inner = frozenset(map(type, value))
        return _LISTS.get(inner, "json"), value
    if type(value) is dict:
        return "numbers" if set(map(type, value.values())) <= {int, float} else "json", value
    return _SCALARS[type(value)], value


_SCALARS = {bool: "bool", int: "int", float: "float", str: "str", type(None): "null"}
_LISTS = {
    frozenset(): "empty",
    frozenset([int]): "ints",
    frozenset([float]): "floats",
    frozenset([int, float]): "floats",
    frozenset([str]): "strs",
}
