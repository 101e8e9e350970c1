"""Tells the user's code, whose source a fingerprint stores, from library code, for which it stores a version."""

import enum
import functools
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, TypeGuard

_NIBBLE = Path(__file__).resolve().parents[2]
_STANDARD = (Path(sysconfig.get_path("stdlib")).resolve(), Path(os.__file__).resolve().parent)
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE: the class was made at run time


class Origin(enum.Enum):
    USER = enum.auto()
    STANDARD = enum.auto()
    PACKAGE = enum.auto()
    NIBBLE = enum.auto()


def is_user_module(module: ModuleType) -> bool:
    """Returns whether a module is the user's own, and not part of the standard library, a package or nibble.

    A package that is installed in editable mode counts as the user's own.
    """
    # `sys.modules` also holds classes and None.
    return issubclass(type(module), ModuleType) and origin(namespace_of(module)) is Origin.USER


def is_user_function(value: object) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and origin(value.__globals__) is Origin.USER


def namespace_of(module: ModuleType) -> dict[str, Any]:
    """Returns a module's globals without making a lazy module load."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def origin(namespace: Mapping[str, Any]) -> Origin:
    """Returns whether the module with these globals is the user's, the standard library's, a package's or nibble's."""
    if (file := _location(namespace)) is not None:
        return _file_origin(file)
    if getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen"):
        return Origin.STANDARD
    name = _name(namespace)
    top = name.partition(".")[0]
    if top != name and isinstance(parent := sys.modules.get(top), ModuleType):
        return origin(namespace_of(parent))
    # The name alone proves nothing, since `exec` can be given any.
    if not isinstance(loaded := sys.modules.get(name), ModuleType) or namespace_of(loaded) is not namespace:
        return Origin.USER
    if top in sys.stdlib_module_names:
        return Origin.STANDARD
    # Extensions register modules with no file, in which no Python has run.
    written = "__builtins__" in namespace or any(type(item) is FunctionType for item in namespace.values())
    return Origin.USER if written else Origin.PACKAGE


def home_of(kind: type | FunctionType) -> Mapping[str, Any]:
    """Returns the globals of the module that a class or function names in `__module__`, or {} if it is not loaded."""
    module = sys.modules.get(str(kind.__module__))
    return namespace_of(module) if isinstance(module, ModuleType) else {}


def is_user_class(kind: type) -> bool:
    """Returns whether a class counts as the user's code: it is not compiled, and no library module exports it.

    `__module__` alone does not decide, since a class that a library's factory makes for the user may name the library.
    """
    if not kind.__flags__ & _HEAP_TYPE or any(_is_compiled_into(kind, part) for part in vars(kind).values()):
        return False
    home = home_of(kind)
    return origin(home) is Origin.USER or not is_offered(kind, home)


def is_offered(value: Any, home: Mapping[str, Any]) -> bool:
    """Returns whether a function or class can be found under its own name in the module globals `home`."""
    first, *rest = value.__qualname__.split(".")
    return functools.reduce(lambda holder, name: getattr(holder, name, None), rest, home.get(first)) is value


def _is_compiled_into(kind: type, member: Any) -> bool:
    if type(member) in (WrapperDescriptorType, MethodDescriptorType):
        return member.__objclass__ is kind
    return type(member) is BuiltinFunctionType and member.__self__ is kind


def locate(name: str) -> dict[str, Any] | None:
    """Finds the module `name` without importing it. Returns None if it is not installed.

    The result stands in for the module's globals, with the keys such as `__file__` that `origin` reads.
    """
    top, *rest = name.split(".")
    loaded = sys.modules.get(top)
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return namespace_of(loaded) if isinstance(loaded, ModuleType) else None
    # Several distributions share a namespace package such as `google`, so look below it.
    while spec.origin is None and spec.submodule_search_locations and rest:
        inner = importlib.machinery.PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations))
        if inner is None:
            break
        spec = inner
    if spec.origin in ("built-in", "frozen"):
        return {"__name__": top, "__file__": os.__file__}
    return {"__name__": top, "__file__": spec.origin, "__path__": spec.submodule_search_locations}


def distribution_of(namespace: Mapping[str, Any]) -> metadata.Distribution | None:
    file = _location(namespace)
    return None if file is None else _distribution(file)


def _location(namespace: Mapping[str, Any]) -> str | None:
    file = namespace.get("__file__")
    if isinstance(file, str) and not file.startswith("<") and (os.sep in file or "." not in _name(namespace)):
        return file
    try:
        return str(Path(next(iter(namespace["__path__"]))) / "__init__.py")
    except (KeyError, TypeError, StopIteration, AttributeError):
        return None


def _name(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__"))


@functools.cache
def _file_origin(file: str) -> Origin:
    path = Path(file).resolve()
    if path.is_relative_to(_NIBBLE):
        return Origin.NIBBLE
    if _INSTALL_FOLDERS.intersection((*path.parts, *Path(file).parts)):
        return Origin.PACKAGE
    if any(map(path.is_relative_to, _STANDARD)):
        return Origin.STANDARD
    return Origin.USER if _distribution(file) is None else Origin.PACKAGE


def _distribution(file: str) -> metadata.Distribution | None:
    """Returns the installed distribution whose list of files includes `file`, or None if there is none."""
    path = Path(file).absolute()
    searched = {Path(entry).absolute() for entry in sys.path if isinstance(entry, str)}
    for root in path.parents:
        installs = root.name in _INSTALL_FOLDERS
        if not installs and root not in searched:
            continue
        relative = path.relative_to(root)
        top = relative.parts[0].partition(".")[0]
        folders = [*root.glob("*.dist-info"), *(root.glob("*.egg-info") if installs else ())]
        # The distribution with the module's name is nearly always right, which saves reading every other list.
        for folder in sorted(folders, key=lambda f: (not f.name.lower().startswith(top.lower()), f.name)):
            candidate = metadata.PathDistribution(folder)
            if (record := candidate.read_text("RECORD")) is not None:
                if f"\n{relative.as_posix()}," in f"\n{record}":
                    return candidate
            elif installs and top in (candidate.read_text("top_level.txt") or folder.name.split("-")[0]).split():
                return candidate
    return None
