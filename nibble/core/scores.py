"""Reads what a grader returned, so that nothing but a finite number becomes a reward."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any


class NotAScoreError(ValueError):
    """A grader returned something that is not a valid reward. The message says what it was."""


@dataclass(frozen=True)
class Score:
    reward: float
    parts: Mapping[str, Any] = field(default_factory=dict)  # the other keys of a returned dict


def read_score(returned: object) -> Score:
    """Converts a grader's result, a finite number or a dict with one under `reward`, to a `Score`.

    Raises `NotAScoreError` for anything else.
    """
    if not isinstance(returned, Mapping):
        return Score(_finite(returned))
    if "reward" not in returned:
        keys = ", ".join(map(repr, returned)) or "none"
        raise NotAScoreError(f"the reward returned a dict with no 'reward' key (keys found: {keys})")
    parts = {str(name): value for name, value in returned.items() if name != "reward"}
    return Score(_finite(returned["reward"]), parts)


def _finite(value: Any) -> float:
    # numpy and torch scalars, and their one-element arrays, all have `shape` and `item`.
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    if isinstance(value, numbers.Real | Decimal):
        try:
            number = float(value)
        except (OverflowError, ValueError):
            raise NotAScoreError("the reward returned a number that no float can hold") from None
        if math.isfinite(number):
            return number
    raise NotAScoreError(
        f"the reward returned {reprlib.repr(value)}; return a finite number, or a dict with a 'reward' key"
    )
