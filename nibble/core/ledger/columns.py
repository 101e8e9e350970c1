"""The columns of a ledger's Parquet files, and the commitment that ties a record's facts to its text."""

from collections.abc import Iterable
from enum import StrEnum
from hashlib import sha256
from itertools import pairwise

import numpy as np
import pyarrow as pa


class Kind(StrEnum):
    """The kinds of record that this version writes. A reader passes over any other."""

    ROLLOUT = "rollout"
    SETTLEMENT = "settlement"
    STEP = "step"
    EVAL_ROLLOUT = "eval_rollout"
    EVAL = "eval"
    EVENT = "event"
    CHECKPOINT = "checkpoint"
    REASON = "reason"


SALT_BYTES = 16

FACTS: dict[str, pa.DataType] = {
    "id": pa.int64(),
    "kind": pa.string(),
    "time": pa.timestamp("us", "UTC"),
    "rank": pa.int64(),
    "step": pa.int64(),
    "group_id": pa.int64(),
    "group_name": pa.string(),
    "env": pa.string(),
    "host": pa.string(),
    "outcome": pa.string(),
    "fault": pa.string(),
    "error_class": pa.string(),
    "reward": pa.float64(),
    "reported_reward": pa.float64(),
    "completion_tokens": pa.int64(),
    "pending": pa.bool_(),
    "rollout": pa.int64(),
    "advantage": pa.float64(),
    "trained": pa.bool_(),
    "reason": pa.string(),
    "staleness": pa.int64(),
    "name": pa.string(),
    "sha256": pa.string(),
    "commitment": pa.binary(32),
}

# A column's place here is its number in the commitment, so this only ever grows at the end.
COMMITTED: dict[str, pa.DataType] = {
    "prompt": pa.string(),
    "completion": pa.string(),
    "reference": pa.string(),
    "error": pa.string(),
    "json_columns": pa.string(),
    "extras": pa.string(),
    "token_ids": pa.list_(pa.int64()),
    "token_logprobs": pa.list_(pa.float64()),
    "token_versions": pa.list_(pa.int64()),
}
TEXT: dict[str, pa.DataType] = {"id": pa.int64(), "salt": pa.binary(SALT_BYTES), **COMMITTED}

# Their values repeat, so each is stored, read and hashed once a file.
REPEATING = frozenset(
    [name for name, kind in FACTS.items() if kind == pa.string()]
    + ["prompt", "reference", "error", "json_columns"]
)

# An extra field is declared as `type:name`. These types are facts, in a column of that name.
FACT_TYPES: dict[str, pa.DataType] = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),  # past 2^53, so never to be mixed with floats
    "float": pa.float64(),
}
# The rest are text, in the JSON object `extras`. A field that is None is only declared.
TEXT_TYPES = ("str", "ints", "floats", "strs", "empty", "numbers", "json", "null")
FIELD_PATTERN = rf"^({'|'.join([*FACT_TYPES, *TEXT_TYPES])}):[^\x00-\x1f]{{1,100}}$"

# hashlib gives up the GIL from 2048 bytes on, and getting it back from a busy loop takes 5 ms each time.
_KEEPS_GIL = 2047


def split_field(field: str) -> tuple[str, str]:
    kind, _, name = field.partition(":")
    return kind, name


def facts_columns(fields: Iterable[str]) -> dict[str, pa.DataType]:
    """The columns that a file of facts may have, given the fields that are declared for it."""
    typed = ((field, FACT_TYPES.get(split_field(field)[0])) for field in fields)
    return FACTS | {field: kind for field, kind in typed if kind is not None}


def column(table: pa.Table, name: str) -> pa.Array | None:
    """None if the file leaves the column out, which means that every value is null."""
    if table.schema.get_field_index(name) < 0:
        return None
    chunked = table.column(name)
    return chunked.chunk(0) if chunked.num_chunks == 1 else chunked.combine_chunks()


def fixed_bytes(array: pa.Array) -> bytes:
    """The values of a fixed-width binary array, end to end."""
    width = array.type.byte_width
    return bytes(memoryview(array.buffers()[1])[array.offset * width : (array.offset + len(array)) * width])


def commitments(text: pa.Table) -> list[bytes]:
    """For each row: SHA-256 of its salt, then the number and SHA-256 of each column that is not null."""
    salts = fixed_bytes(column(text, "salt"))
    parts = [[salts[start : start + SALT_BYTES] for start in range(0, len(salts), SALT_BYTES)]]
    for number, name in enumerate(COMMITTED):
        if (array := column(text, name)) is not None:
            parts.append(_digests(array, bytes([number])))
    return [sha256(row).digest() for row in map(b"".join, zip(*parts, strict=True))]


def _digests(array: pa.Array, prefix: bytes) -> list[bytes]:
    if array.null_count == len(array):
        return [b""] * len(array)
    if pa.types.is_dictionary(array.type):
        known = [*_digests(array.dictionary, prefix), b""]
        indices = array.indices.fill_null(-1) if array.null_count else array.indices
        return [known[index] for index in indices.to_numpy().tolist()]
    offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset).astype(np.int64)
    if pa.types.is_list(array.type):
        offsets = (offsets + array.values.offset) * 8
        buffer = array.values.buffers()[1]
    else:
        buffer = array.buffers()[2]
    data = memoryview(buffer or b"")
    digests = [
        prefix + (sha256(data[start:end]).digest() if end - start <= _KEEPS_GIL else _long(data[start:end]))
        for start, end in pairwise(offsets.tolist())
    ]
    if array.null_count:
        for row in np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)).tolist():
            digests[row] = b""
    return digests


def _long(data: memoryview) -> bytes:
    digest = sha256()
    for start in range(0, len(data), _KEEPS_GIL):
        digest.update(data[start : start + _KEEPS_GIL])
    return digest.digest()
