"""Reads settings and numbers that a run logged, which may have any shape."""

import sys
from collections.abc import Mapping
from typing import Any


def setting(config: Any, *path: str) -> Any:
    """Returns the value in `config` at a path of nested keys, or None if there is none, whatever shape `config` has."""
    for name in path:
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def number(value: object) -> float | None:
    """Returns the value as a float if it is a finite number, and otherwise None."""
    return float(value) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None


def count(value: object) -> int | None:
    """Returns the value as an int if it is a number of things, and otherwise None. True is not a number of things."""
    found = None if isinstance(value, bool) else number(value)
    return None if found is None or found < 0 else int(found)
