"""Converts the values that a reward's code reads into JSON that is the same in every process and folder."""

import collections
import contextlib
import copyreg
import enum
import functools
import inspect
import logging
import os
import random
import re
import threading
import types
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from pathlib import PurePath
from typing import Any, Protocol

from nibble.core.fingerprint import manifest, objects
from nibble.core.fingerprint.arrays import array_digest, table_columns
from nibble.core.fingerprint.folders import Folders
from nibble.core.fingerprint.manifest import HOOK, Json, TooLargeError, attributes, tagged, type_name
from nibble.core.fingerprint.objects import COLLECTIONS, SCALARS
from nibble.core.fingerprint.origins import is_user_class, is_user_function
from nibble.core.secrets import MARKER

MAX_TOTAL_ITEMS = 4 * manifest.MAX_ITEMS
ITEM_CHARACTERS = 100  # searching this much text for secrets takes about as long as reading one item
ITEM_BYTES = 1000  # and so does hashing this much of an array

# These never change what a reward returns, so their type says all that matters.
_STATELESS = (logging.Logger, logging.LoggerAdapter, type(threading.Lock()), type(threading.RLock()))
_STATELESS_MODULES = frozenset({"asyncio.locks", "_thread"})
# Compiled classes whose instances can be read in full from Python.
_TRANSPARENT_BASES = (types.SimpleNamespace, collections.OrderedDict, collections.defaultdict)
_REMEMBERED_HASH = re.compile(r"_.*hash_*$")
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
    """The interface through which `Capture` reports the functions, classes and modules that it meets in a value.

    `env.py` implements it. `gaps` collects a description of each thing that the fingerprint could not record.
    """

    gaps: list[str]

    def reference(self, value: object, where: str) -> Json | None:
        """Notes that a function, class or module is used, and returns JSON that names it. Other values give None.

        `where` describes the variable that holds `value`, for messages about what could not be recorded.
        """

    def tentatively(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager that, if its block raises, forgets the references and gaps noted in the block."""


class UnreadableError(Exception):
    """Raised when a library's object has state that cannot be fingerprinted, such as an open connection."""


class Capture:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._open: list[int] = []
        self._in_library = False
        self._total_left = MAX_TOTAL_ITEMS
        self._left = 0
        self._folders = Folders()

    def named(self, name: object, value: object, where: str, folders: Folders) -> Json:
        """Returns the `value` of the variable `name` as JSON, with secrets redacted and paths relative to `folders`.

        A value that is too large or raises when read becomes a placeholder, and is reported as a gap in the
        fingerprint. `where` describes the variable in that report.
        """
        self._folders = folders
        allowed = self._left = min(manifest.MAX_ITEMS, max(self._total_left, 1000))
        try:
            with self._code.tentatively():
                return manifest.shortened(self._entry(name, value, where), type_name(value))
        except (TooLargeError, RecursionError):
            return self._opaque(value, where, "is too large")
        except Exception as error:  # noqa: BLE001 - even comparing the user's type can run the user's code
            return self._opaque(value, where, f"raised {type_name(error)} when read")
        finally:
            self._total_left -= allowed - max(self._left, 0)

    def _entry(self, name: object, value: object, where: str) -> Json:
        return MARKER if manifest.hides(name, value) and objects.is_text(value) else self.value(value, where)

    def value(self, value: Any, where: str) -> Json:
        self._spend(1)
        if type(value) is str:
            self._spend(len(value) // ITEM_CHARACTERS if len(value) <= manifest.MAX_SCANNED else 0)
            return manifest.scalar(self._folders.portable(value))
        if type(value) in SCALARS:
            return manifest.scalar(value)
        if id(value) in self._open:
            return tagged("cycle", up=self._open[::-1].index(id(value)) + 1)
        if len(self._open) >= manifest.MAX_DEPTH:
            return self._opaque(value, where, "is nested too deeply")
        self._open.append(id(value))
        try:
            if type(value) in COLLECTIONS:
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

    def _collection(self, value: Any, where: str) -> Json:
        if len(value) > self._left:
            raise TooLargeError
        if isinstance(value, dict):
            return self._mapping(dict(value), where)
        if isinstance(value, set | frozenset):
            # Members are visited in a fixed order too, since namesake functions are numbered as they are met.
            members = [self.value(member, where) for member in sorted(value, key=objects.visiting_order)]
            return tagged("set", items=manifest.ordered(members))
        items = list(value)
        written = [
            MARKER if manifest.follows_its_name(items, index) else self.value(item, where)
            for index, item in enumerate(items)
        ]
        return written if isinstance(value, list) else tagged("tuple", items=written)

    def _mapping(self, entries: dict[Any, object], where: str) -> Json:
        if not all(manifest.is_plain_key(key) and self._folders.portable(key) == key for key in entries):
            pairs = [[self.value(key, where), self._entry(key, item, where)] for key, item in entries.items()]
            return tagged("dict", items=pairs)
        self._spend(sum(map(len, entries)) // ITEM_CHARACTERS)
        written = {key: self._entry(key, item, where) for key, item in entries.items()}
        # Code can depend on a dict's order, which canonical JSON would lose.
        return written if list(written) == sorted(written) else written | {"$order": list(written)}

    def _fields(self, fields: Mapping[str, object], where: str) -> Json:
        return self._mapping(dict(sorted(fields.items(), key=lambda field: str(field[0]))), where)

    def _object(self, value: Any, where: str) -> Json:
        kind = type(value)
        if isinstance(value, PurePath):
            return tagged("path", value=manifest.scalar(self._folders.portable(str(value))))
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
                own = attributes(value) if is_user_class(kind) else objects.plain_attributes(value)
                return written | {"state": self._fields(own | parts, where)}
        if is_user_class(kind) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            return written | self._users_object(value, where)
        try:
            with self._code.tentatively(), self._library():
                return written | self._library_object(value, where)
        except UnreadableError:
            if self._in_library:
                raise
        return self._opaque(value, where, "has state that cannot be recorded")

    def _users_object(self, value: Any, where: str) -> dict[str, Json]:
        state = {name: item for name, item in attributes(value).items() if not objects.is_bookkeeping(name)}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"state": self._fields(state | dict(zip(value._fields, value, strict=True)), where)}
        written = {"state": self._fields(state, where)}
        bases: tuple[Any, ...] = type(value).__mro__[:-1]
        for base in bases:
            if base in (*SCALARS, *COLLECTIONS):
                plain = manifest.base_scalar(value) if base in SCALARS else base(value)
                return written | {"value": self.value(plain, where)}
            if inspect.isbuiltin(vars(base).get("__new__")) and base not in _TRANSPARENT_BASES:
                self._gap(f"{where} ({type_name(value)}) keeps state in compiled code")
                break
        return written

    def _library_object(self, value: Any, where: str) -> dict[str, Json]:
        """Returns the state of a library's object as JSON, taking what pickle would save so that caches are left out.

        Raises `UnreadableError` if the object cannot be pickled, or changes with each use as an iterator does.
        """
        if isinstance(value, random.Random | Iterator) or type(value).__module__.startswith("numpy.random"):
            raise UnreadableError  # its state changes with every use
        if isinstance(value, types.MappingProxyType | KeysView | ValuesView | ItemsView):
            return {"value": self.value(dict(value) if isinstance(value, Mapping) else list(value), where)}
        if hasattr(type(value), "get_secret_value"):
            return {"value": MARKER}
        if isinstance(value, manifest.SAID_BY_STR):
            return {"value": manifest.scalar(str(value))}
        if hasattr(type(value), "__array_interface__"):
            return {"value": self.value(value.tolist(), where)}
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise UnreadableError from error
        if isinstance(recipe, str):
            wrapped = getattr(value, "__wrapped__", None)
            return {"value": self.value(recipe if wrapped is None else wrapped, where)}
        padded: list[Any] = [*recipe, None, None, None]
        arguments, state, items, entries = padded[1:5]
        if type(state) is dict and all(type(key) is str for key in state):
            # A remembered `hash()`, as in transformers' configs, differs in every process.
            kept = [key for key in state if not (objects.is_bookkeeping(key) or _REMEMBERED_HASH.match(key))]
            state = {key: state[key] for key in sorted(kept)}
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
        inside = sorted(filter(is_user_function, objects.neighbours(value)), key=objects.visiting_order)
        held = manifest.ordered(self._code.reference(function, where) for function in inside)
        return written | {"holds": held} if held else written
