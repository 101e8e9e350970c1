"""Finds the package versions that a fingerprint records in place of library code."""

import contextlib
import json
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from types import FunctionType, ModuleType
from typing import Any

from nibble.core.fingerprint.origins import Origin, distribution_of, home_of, namespace_of, origin
from nibble.core.fingerprint.reads import reads_of

_RELEASE = re.compile(r"\d+(?:\.\d+){0,2}")


def versions(homes: Iterable[Mapping[str, Any]]) -> tuple[dict[str, str], list[str]]:
    """Returns versions by package name, and a message for each package whose version is unknown.

    `homes` holds the globals of modules. The versions cover Python, those modules' packages, and what they require.
    """
    found, gaps = {"python": platform.python_version()}, []
    outdated: dict[str, str] = {}
    for home in {id(home): home for home in homes}.values():
        kind, top = origin(home), str(home.get("__name__")).partition(".")[0]
        if kind is Origin.NIBBLE:
            found["nibble-rl"] = sys.modules["nibble"].__version__
        elif kind is Origin.PACKAGE:
            try:
                distribution = distribution_of(home)
                if distribution is None:
                    raise LookupError(top)
                name = _add(distribution, found)
            except (LookupError, OSError, ValueError):
                gaps.append(f"the package {top} has no record of its version")
            else:
                if "__spec__" in home and (loaded := _other_version_loaded(top, found[name])):
                    outdated[name] = f"{found[name]} (loaded: {loaded})"
    return found | outdated, gaps


def _add(distribution: metadata.Distribution, found: dict[str, str]) -> str:
    fields = distribution.metadata
    name = _normal(fields["Name"])
    if name in found:
        return name
    found[name] = str(fields["Version"])
    with contextlib.suppress(ValueError, KeyError, TypeError):
        found[name] += "@" + json.loads(distribution.read_text("direct_url.json") or "")["vcs_info"]["commit_id"]
    for requirement in distribution.requires or ():
        # One with a marker is optional or for some platforms, so being installed does not mean being used.
        required = None if ";" in requirement else re.match(r"[\w.-]+", requirement)
        if required and _normal(required[0]) not in found:
            with contextlib.suppress(metadata.PackageNotFoundError):
                _add(metadata.distribution(required[0]), found)
    return name


def _normal(name: object) -> str:
    return re.sub(r"[-_.]+", "-", str(name)).lower()


def _other_version_loaded(top: str, installed: str) -> str | None:
    """Returns the imported version of the package `top` if it differs from the `installed` one, or else None."""
    module = sys.modules.get(top)
    loaded = namespace_of(module).get("__version__") if isinstance(module, ModuleType) else None
    releases = [_RELEASE.match(version) for version in (installed, loaded) if isinstance(version, str)]
    numbers = {(*map(int, release[0].split(".")), 0, 0)[:3] for release in releases if release}
    return str(loaded) if len(numbers) > 1 else None


def called_by_nibble(parts: Iterable[object]) -> tuple[list[Mapping[str, Any]], list[str]]:
    """Finds the modules that `parts`, which are nibble's own functions and classes, use directly or indirectly.

    Returns the globals of each module, and a message for each import that could not be resolved.
    """
    homes: list[Mapping[str, Any]] = []
    gaps: list[str] = []
    waiting, seen = list(parts), {}
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        if isinstance(part, FunctionType):
            homes.append(part.__globals__)
            if origin(part.__globals__) is Origin.NIBBLE:
                reads = reads_of(part)
                homes += reads.libraries
                gaps += [f"nibble's {part.__qualname__} {gap}" for gap in reads.gaps if "imports" in gap]
                waiting += [*reads.values.values(), *(part.__defaults__ or ())]
                waiting += (part.__kwdefaults__ or {}).values()
        elif isinstance(part, type):
            homes.append(home_of(part))
            if origin(home_of(part)) is Origin.NIBBLE:
                waiting += [*part.__bases__, *vars(part).values()]
        elif isinstance(part, ModuleType):
            homes.append(namespace_of(part))
        else:
            waiting.append(type(part))
        waiting += _inside(part)
    return homes, gaps


def _inside(part: Any) -> Iterator[object]:
    if type(part) in (list, tuple, dict):
        yield from filter(callable, part.values() if isinstance(part, dict) else part)
    elif callable(part) or isinstance(part, classmethod | property):
        for name in ("__wrapped__", "__func__", "fget", "func"):
            if isinstance(inner := getattr(part, name, None), FunctionType):
                yield inner
