"""Writes the values that code reads as JSON that is the same in every process and folder."""

import collections
import contextlib
import enum
import functools
import inspect
import logging
import os
import random
import re
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, Protocol

from nibble.core.fingerprint import manifest
from nibble.core.fingerprint.arrays import array_digest, table_columns
from nibble.core.fingerprint.manifest import Json, TooLargeError, attributes, tagged, type_name
from nibble.core.fingerprint.origins import is_user_class
from nibble.core.secrets import MARKER

HOOK = "__nibble_fingerprint__"
MAX_TOTAL_ITEMS = 4 * manifest.MAX_ITEMS
ITEM_BYTES = 1000  # hashing this much of an array takes about as long as reading one item

_SCALARS = (type(None), bool, int, float, str, bytes)
_COLLECTIONS = (list, tuple, set, frozenset, dict)
# These never change what a reward returns, so their type says all that matters.
_STATELESS = (logging.Logger, logging.LoggerAdapter, type(threading.Lock()), type(threading.RLock()))
_STATELESS_MODULES = frozenset({"asyncio.locks", "_thread"})
_WRAPPERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    re.Pattern: ("pattern", "flags"),
    type(functools.cache(len)): ("__wrapped__",),
}


class Code(Protocol):
    """The side that knows functions, classes and modules."""

    gaps: list[str]

    def reference(self, value: object, where: str) -> Json | None:
        """What stands for `value`, if it is code."""

    def is_users(self, value: object) -> bool: ...

    def tentatively(self) -> contextlib.AbstractContextManager[None]:
        """Forget all that was found inside the block, if it raises."""


class UnreadableError(Exception):
    """A library's object holds something with no stable value, such as a connection."""


class Capture:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._open: list[int] = []
        self._in_library = False
        self._total_left = MAX_TOTAL_ITEMS
        self._left = 0
        self._folder = ""

    def named(self, name: object, value: object, where: str, file: object = None) -> Json:
        """One variable's value. Paths in the folder of `file`, the code's own, are written relative to it."""
        if isinstance(file, str) and len((folder := Path(file).absolute().parent).parts) > 1:
            self._folder = str(folder)
        allowed = self._left = min(manifest.MAX_ITEMS, max(self._total_left, 1000))
        try:
            with self._code.tentatively():
                return manifest.shortened(self._entry(name, value, where), type_name(value))
        except (TooLargeError, RecursionError):
            return self._opaque(value, where, "is too large")
        finally:
            self._total_left -= allowed - max(self._left, 0)

    def _entry(self, name: object, value: object, where: str) -> Json:
        return MARKER if _is_text(value) and manifest.hides(name, value) else self.value(value, where)

    def value(self, value: Any, where: str) -> Json:
        self._spend(1)
        if type(value) is str:
            self._spend(len(value) // 200 if len(value) <= manifest.MAX_SCANNED else 0)
            return manifest.scalar(self._portable(value))
        if type(value) in _SCALARS:
            return manifest.scalar(value)
        if id(value) in self._open:
            return tagged("cycle", up=self._open[::-1].index(id(value)) + 1)
        if len(self._open) >= manifest.MAX_DEPTH:
            return self._opaque(value, where, "is nested too deeply")
        self._open.append(id(value))
        try:
            if type(value) in _COLLECTIONS:
                return self._collection(value, where)
            reference = self._code.reference(value, where)
            return self._object(value, where) if reference is None else reference
        except (TooLargeError, UnreadableError):
            raise
        except Exception as error:  # noqa: BLE001 - the user's object can raise anything
            return self._opaque(value, where, f"raised {type_name(error)} when read")
        finally:
            self._open.pop()

    def _spend(self, items: int) -> None:
        self._left -= items
        if self._left < 0:
            raise TooLargeError

    def _portable(self, text: str) -> str:
        if os.sep not in text:
            return text
        if text == sys.executable:
            return "<python>"
        inside = self._folder and (text + os.sep).startswith(self._folder + os.sep)
        return "<folder>" + text[len(self._folder) :] if inside else text

    def _collection(self, value: Any, where: str) -> Json:
        if len(value) > self._left:
            raise TooLargeError
        if isinstance(value, dict):
            return self._mapping(dict(value), where)
        if isinstance(value, set | frozenset):
            # Members are visited in a fixed order too, since namesake functions are numbered as they are met.
            members = [self.value(member, where) for member in sorted(value, key=_visiting_order)]
            return tagged("set", items=manifest.ordered(members))
        items = list(value)
        written = [
            MARKER if manifest.follows_its_name(items, index) else self.value(item, where)
            for index, item in enumerate(items)
        ]
        return written if isinstance(value, list) else tagged("tuple", items=written)

    def _mapping(self, entries: dict[Any, object], where: str) -> Json:
        if not all(manifest.is_plain_key(key) and self._portable(key) == key for key in entries):
            pairs = [[self.value(key, where), self._entry(key, item, where)] for key, item in entries.items()]
            return tagged("dict", items=pairs)
        written = {key: self._entry(key, item, where) for key, item in entries.items()}
        # Code can depend on a dict's order, which canonical JSON would lose.
        return written if list(written) == sorted(written) else written | {"$order": list(written)}

    def _fields(self, fields: Mapping[str, object], where: str) -> Json:
        return self._mapping(dict(sorted(fields.items(), key=lambda field: str(field[0]))), where)

    def _object(self, value: Any, where: str) -> Json:
        kind = type(value)
        if isinstance(value, PurePath):
            return tagged("path", value=manifest.scalar(self._portable(str(value))))
        if value is os.environ:
            return tagged("import", name="os.environ")
        written = tagged("object", type=self._code.reference(kind, where))
        if hasattr(kind, HOOK):
            return written | {"state": self.value(getattr(value, HOOK)(), where)}
        if isinstance(value, enum.Enum):
            return written | {"state": self.value(value.name or value.value, where)}
        if isinstance(value, _STATELESS) or kind.__module__ in _STATELESS_MODULES or kind is object:
            return written
        if (digest := array_digest(value)) is not None:
            self._spend(value.nbytes // ITEM_BYTES)
            return digest
        if (columns := table_columns(value, self._left)) is not None:
            return written | {"state": self._fields(columns, where)}
        for wrapper, names in _WRAPPERS.items():
            if isinstance(value, wrapper):
                parts = {name.strip("_"): getattr(value, name) for name in names}
                own = attributes(value) if is_user_class(kind) else {}
                return written | {"state": self._fields(own | parts, where)}
        if is_user_class(kind):
            return written | self._users_object(value, where)
        try:
            with self._code.tentatively(), self._library():
                return written | self._library_object(value, where)
        except UnreadableError:
            if self._in_library:
                raise
        return self._opaque(value, where, "has state that cannot be recorded")

    def _users_object(self, value: Any, where: str) -> dict[str, Json]:
        state = {name: item for name, item in attributes(value).items() if not _is_bookkeeping(name)}
        written = {"state": self._fields(state, where)}
        for base in type(value).__mro__[:-1]:
            if base in (*_SCALARS, *_COLLECTIONS):
                plain = base.__getnewargs__(value)[0] if base in _SCALARS else base(value)  # type: ignore[attr-defined]
                return written | {"value": self.value(plain, where)}
            if inspect.isbuiltin(vars(base).get("__new__")) and base not in _TRANSPARENT_BASES:
                self._gap(f"{where} ({type_name(value)}) keeps state in compiled code")
                break
        return written

    def _library_object(self, value: Any, where: str) -> dict[str, Json]:
        """The recipe that pickle would follow, which leaves out caches and refuses live resources."""
        if isinstance(value, random.Random | Iterator) or type(value).__module__.startswith("numpy.random"):
            raise UnreadableError  # it moves on with every use
        if isinstance(value, types.MappingProxyType | collections.abc.MappingView):
            return {"value": self.value(dict(value) if isinstance(value, Mapping) else list(value), where)}
        if hasattr(type(value), "get_secret_value"):
            return {"value": MARKER}
        if hasattr(type(value), "__array_interface__"):
            return {"value": self.value(value.tolist(), where)}
        try:
            recipe = value.__reduce_ex__(4)
        except Exception as error:
            raise UnreadableError from error
        if isinstance(recipe, str):
            wrapped = getattr(value, "__wrapped__", None)
            return {"value": self.value(recipe if wrapped is None else wrapped, where)}
        _, arguments, state, items, entries = (*recipe, None, None, None)[:5]
        if type(state) is dict:
            state = {key: state[key] for key in sorted(state, key=str) if not _is_bookkeeping(key)}
        parts = {
            "args": [argument for argument in arguments if argument is not type(value)] or None,
            "state": state,
            "value": list(items or ()) or dict(entries or ()) or None,
        }
        return {name: self.value(part, where) for name, part in parts.items() if part is not None}

    @contextlib.contextmanager
    def _library(self) -> Iterator[None]:
        before, self._in_library = self._in_library, True
        try:
            yield
        finally:
            self._in_library = before

    def _gap(self, description: str) -> None:
        if self._in_library:
            raise UnreadableError
        self._code.gaps.append(description)

    def _opaque(self, value: object, where: str, reason: str) -> Json:
        self._gap(f"{where} ({type_name(value)}) {reason}")
        written = tagged("opaque", type=type_name(value))
        self._code.reference(type(value), where)
        inside = sorted(filter(self._code.is_users, _neighbours(value)), key=_visiting_order)
        held = manifest.ordered(self._code.reference(function, where) for function in inside)
        return written | {"holds": held} if held else written


_TRANSPARENT_BASES = (types.SimpleNamespace, collections.OrderedDict, collections.defaultdict)


def _is_bookkeeping(name: object) -> bool:
    """Attributes that `functools.wraps`, pydantic and typing leave behind."""
    return name in (*functools.WRAPPER_ASSIGNMENTS, "__pydantic_fields_set__", "__orig_class__")


def _is_text(value: object) -> bool:
    """Only text is hidden by its name: `check_password` may well be a function, and `SECRET` a number."""
    if type(value) in _COLLECTIONS:
        members: Any = value.values() if isinstance(value, dict) else value
        return len(members) > 0 and all(type(member) in (str, bytes) for member in members)
    return type(value) in (str, bytes)


def _visiting_order(member: object) -> tuple[str, ...]:
    if type(member) is not types.FunctionType:
        return (type(member).__name__,)
    held = list(member.__defaults__ or ())
    for cell in member.__closure__ or ():
        with contextlib.suppress(ValueError):
            held.append(cell.cell_contents)
    plain = [str(manifest.scalar(value)) for value in held if type(value) in _SCALARS]
    return ("function", member.__qualname__, member.__code__.co_code.hex(), str(member.__code__.co_names), *plain)


def _neighbours(value: object) -> list[object]:
    """What lies within three steps of an object, where a library keeps the callbacks that it was given."""
    found: dict[int, object] = {}
    layer = [value]
    for _ in range(3):
        inner: list[object] = []
        for holder in layer[:1000]:
            with contextlib.suppress(Exception):
                if type(holder) in (list, tuple, dict):
                    members: Any = holder.values() if isinstance(holder, dict) else holder
                    inner += members if len(members) <= 1000 else ()
                elif not isinstance(holder, type | types.ModuleType):
                    inner += attributes(holder).values()
        layer = [member for member in inner if id(member) not in found]
        found |= {id(member): member for member in layer}
    return list(found.values())
