"""Reads the headers of Parquet pages, to learn what a file will inflate to before any of it is decoded.

A Parquet reader allocates what each page header says, whatever the footer claims, and pyarrow does not show
those headers. They are structs in Thrift's compact protocol; the field numbers are from parquet.thrift.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12
_DICTIONARY_PAGE = 2
# For each type of page: the field that holds its own header, and the field of that for the encoding.
_OWN_HEADER = {0: (5, 2), _DICTIONARY_PAGE: (7, 2), 3: (8, 4)}
# PLAIN, PLAIN_DICTIONARY, RLE and RLE_DICTIONARY. The delta encodings of strings expand without bound.
_ENCODINGS = (0, 2, 3, 8)
_MAX_DEPTH = 3


@dataclass(frozen=True)
class Page:
    is_dictionary: bool
    inflated_bytes: int
    values: int


def pages(data: bytes, start: int, end: int) -> Iterator[Page]:
    """The pages of the column chunk at `data[start:end]`. Raises ValueError if they are malformed."""
    if not 0 < start <= end <= len(data):
        raise ValueError("a column lies outside the file")
    while start < end:
        try:
            header, start = _struct(data, start, _MAX_DEPTH)
            field, encoding = _OWN_HEADER[header[1]]
            inflated, stored, values = header[2], header[3], header[field][1]
            if header[field][encoding] not in _ENCODINGS:
                raise ValueError("a page has an encoding that ledgers do not use")
            if min(inflated, stored, values) < 0:
                raise ValueError("a page has a negative size")
        except (LookupError, TypeError):
            raise ValueError("a page header is malformed") from None
        start += stored
        yield Page(header[1] == _DICTIONARY_PAGE, max(inflated, stored), values)
    if start != end:
        raise ValueError("a page runs past the end of its column")


def _struct(data: bytes, at: int, depth: int) -> tuple[dict[int, Any], int]:
    """The struct's 32-bit integers and inner structs by field number, and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while head := data[at]:
        at += 1
        step, kind = head >> 4, head & 15
        number += step
        if not step or number > 15:  # fields rise, so none can be given twice
            raise ValueError("a page header has its fields out of order")
        if kind == _STRUCT and depth:
            fields[number], at = _struct(data, at, depth - 1)
        elif kind in (_I32, _I64, _BINARY):
            value, at = _varint(data, at)
            if kind == _BINARY:
                at += value
            elif kind == _I32 and value < 2**32:
                fields[number] = (value >> 1) ^ -(value & 1)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("a page header has a field of an unknown type")
    return fields, at + 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError("a page header has an endless number")
