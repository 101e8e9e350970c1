"""Whose code is this: the user's, which is stored, or a library's, which its version stands for?"""

import enum
import functools
import importlib.machinery
import importlib.util
import json
import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import nibble

_NIBBLE = Path(nibble.__file__).resolve().parent
_STANDARD = (Path(sysconfig.get_path("stdlib")).resolve(), Path(os.__file__).resolve().parent)
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE: the class was made at run time


class Origin(enum.Enum):
    USER = enum.auto()
    STANDARD = enum.auto()
    PACKAGE = enum.auto()
    NIBBLE = enum.auto()


def is_user_module(module: ModuleType) -> bool:
    """False for the standard library, installed packages and nibble. An editable install is the user's."""
    return origin(namespace_of(module)) is Origin.USER


def namespace_of(module: ModuleType) -> dict[str, Any]:
    """A module's globals, read without waking a lazy module."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def origin(namespace: Mapping[str, Any]) -> Origin:
    """The origin of the module that has these globals."""
    if (file := _location(namespace)) is not None:
        return _file_origin(file)
    name = str(namespace.get("__name__"))
    top = name.partition(".")[0]
    if top != name and isinstance(parent := sys.modules.get(top), ModuleType):
        return origin(namespace_of(parent))
    # The name alone proves nothing, since `exec` can be given any.
    loaded = sys.modules.get(name)
    standard = top in sys.stdlib_module_names and loaded is not None and namespace_of(loaded) is namespace
    return Origin.STANDARD if standard else Origin.USER


def home_of(kind: type) -> Mapping[str, Any]:
    """The globals of the module that defined a class, or none if that module cannot be found."""
    module = sys.modules.get(str(kind.__module__))
    return namespace_of(module) if isinstance(module, ModuleType) else {}


def is_user_class(kind: type) -> bool:
    if not kind.__flags__ & _HEAP_TYPE:
        return False
    home = home_of(kind)
    if not home:
        # Either loaded from a path and never registered, or compiled into a package under a made-up name.
        return "__dict__" in vars(kind) or "__slots__" in vars(kind) or any(map(is_user_class, kind.__bases__))
    if origin(home) is Origin.USER:
        return True
    if home.get(kind.__name__) is kind:
        return False
    # A class made by `exec` or a factory claims a module that does not hold it. Its methods tell.
    methods = [member for member in vars(kind).values() if isinstance(member, FunctionType)]
    return kind.__module__ == "builtins" or any(
        "__name__" not in method.__globals__
        or (origin(method.__globals__) is Origin.USER and method.__code__.co_filename != "<string>")
        for method in methods
    )


def locate(name: str) -> dict[str, Any] | None:
    """Enough of a module's globals to tell its origin, without importing it. None if it is not installed."""
    top, *rest = name.split(".")
    if isinstance(loaded := sys.modules.get(top), ModuleType) and "__path__" not in namespace_of(loaded):
        return namespace_of(loaded)
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return None if loaded is None else namespace_of(loaded)
    # Several distributions share a namespace package such as `google`, so look below it.
    while spec.origin is None and spec.submodule_search_locations and rest:
        inner = importlib.machinery.PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations))
        if inner is None:
            break
        spec = inner
    if spec.origin in ("built-in", "frozen"):
        return {"__name__": top, "__file__": os.__file__}
    return {"__name__": top, "__file__": spec.origin, "__path__": spec.submodule_search_locations}


def versions(namespace: Mapping[str, Any]) -> dict[str, str]:
    """The distribution that installed a module and all that it requires, by name. Empty if unknown."""
    file = _location(namespace)
    first = None if file is None else _distribution(file)
    found: dict[str, str] = {}
    waiting = [] if first is None else [first]
    while waiting:
        name, version, required = _describe(waiting.pop())
        if name not in found:
            found[name] = version
            waiting += required
    return found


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
    """The distribution whose list of installed files has this one, as after `pip install --target` too."""
    path = Path(file).absolute()
    searched = {Path(entry).absolute() for entry in sys.path if isinstance(entry, str)}
    for root in path.parents:
        installs = root.name in _INSTALL_FOLDERS
        if not installs and root not in searched:
            continue
        relative = path.relative_to(root)
        top = relative.parts[0].partition(".")[0]
        folders = [*root.glob("*.dist-info"), *(root.glob("*.egg-info") if installs else ())]
        # The namesake is nearly always the one, which saves reading every other list.
        for folder in sorted(folders, key=lambda f: (not f.name.lower().startswith(top.lower()), f.name)):
            candidate = metadata.PathDistribution(folder)
            if (record := candidate.read_text("RECORD")) is not None:
                if f"\n{relative.as_posix()}," in f"\n{record}":
                    return candidate
            elif installs and top in (candidate.read_text("top_level.txt") or folder.name.split("-")[0]).split():
                return candidate
    return None


def _describe(distribution: metadata.Distribution) -> tuple[str, str, list[metadata.Distribution]]:
    fields = distribution.metadata
    version = str(fields["Version"])
    try:
        version += "@" + json.loads(distribution.read_text("direct_url.json") or "")["vcs_info"]["commit_id"]
    except (ValueError, KeyError, TypeError):
        version = str(fields["Version"])
    required: list[metadata.Distribution] = []
    for requirement in fields.get_all("Requires-Dist") or ():
        # One with a marker is optional or for some platforms, so being installed does not mean being used.
        if ";" not in requirement and (name := re.match(r"[\w.-]+", requirement)):
            required += list(metadata.distributions(name=name[0]))[:1]
    return re.sub(r"[-_.]+", "-", str(fields["Name"])).lower(), version, required
