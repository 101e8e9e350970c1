"""Finds a user's reward, and works out what each of its parameters receives."""

import difflib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.core.errors import NibbleError
from nibble.env.datasets import Row
from nibble.env.maths import math_reward

_READY_MADE: dict[str, Callable[..., Any]] = {"math": math_reward}
_ALWAYS_THERE = ("prompt", "messages", "row")
_Kind = inspect.Parameter


class RewardError(NibbleError):
    """A reward that cannot be used. The message names the cause and the fix."""


@dataclass(frozen=True)
class Reward:
    function: Callable[..., Any]
    required: tuple[str, ...]  # parameters after the first
    optional: tuple[str, ...]
    takes_all: bool  # it has **kwargs
    taken: frozenset[str]  # the answer's own parameter, and what functools.partial has fixed

    def __call__(self, answer: str, row: Row) -> Any:
        offered = {
            **row.columns,
            "prompt": row.prompt,
            "messages": [*row.messages, {"role": "assistant", "content": answer}],
            "row": dict(row.columns),
        }
        if row.reference is not None:
            offered["reference"] = row.reference
        wanted = offered.keys() - self.taken if self.takes_all else (*self.required, *self.optional)
        return self.function(answer, **{name: offered[name] for name in wanted if name in offered})

    def unmet(self, rows: Sequence[Row]) -> str | None:
        """Why some row cannot be graded, if one cannot."""
        for name in self.required:
            lacking = [row for row in rows if not _offers(row, name)]
            if not lacking:
                continue
            first = lacking[0]
            where = first.place + (f" (and {len(lacking) - 1} more)" if len(lacking) > 1 else "")
            if name == "reference":
                return (
                    f"{where} has no reference, which the reward needs; fill in 'reference' or remove the row"
                )
            names = list(dict.fromkeys([*_ALWAYS_THERE, "reference", *first.columns]))
            close = difflib.get_close_matches(name, names, n=1)
            fix = f"did you mean {close[0]!r}?" if close else f"a parameter can be {', '.join(names)}"
            return f"{where} has no column {name!r}, which the reward takes as a parameter; {fix}"
        return None


def _offers(row: Row, name: str) -> bool:
    if name == "reference":
        value = row.reference
        return value.strip() != "" if isinstance(value, str) else value is not None and not _is_nan(value)
    return name in _ALWAYS_THERE or name in row.columns


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and value != value


def load_reward(source: object) -> Reward:
    """From a callable, the name of a ready-made reward, or `path.py:function`."""
    function = _named(source) if isinstance(source, str) else source
    if not callable(function) or inspect.isclass(function):
        raise RewardError(
            f"{function!r:.60} is not a function; give one that takes the answer and returns a number"
        )
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # some built-ins have no signature
        return Reward(function, (), (), False, frozenset())
    if not parameters or parameters[0].kind in (_Kind.KEYWORD_ONLY, _Kind.VAR_KEYWORD):
        raise RewardError(
            "has no parameter for the answer; its first parameter gets the model's answer as text"
        )
    first, *rest = parameters
    for parameter in rest:
        if parameter.kind is _Kind.POSITIONAL_ONLY and parameter.default is _Kind.empty:
            raise RewardError(f"parameter {parameter.name!r} is filled by name; move it after the '/'")
    bound = getattr(function, "keywords", {})
    named = [
        p for p in rest if p.kind in (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY) and p.name not in bound
    ]
    return Reward(
        function,
        required=tuple(p.name for p in named if p.default is _Kind.empty),
        optional=tuple(p.name for p in named if p.default is not _Kind.empty),
        takes_all=any(p.kind is _Kind.VAR_KEYWORD for p in rest),
        taken=frozenset([first.name, *bound]),
    )


def _named(name: str) -> object:
    if name in _READY_MADE:
        return _READY_MADE[name]
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py") or not attribute:
        raise RewardError(f"no reward is called {name!r}; write {', '.join(_READY_MADE)} or path.py:function")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise RewardError(f"no file {path}; check the path before the colon")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the helpers that lie beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # the user's file can raise anything
        raise RewardError(
            f"running {path.name} raised {type(error).__name__}: {error}; fix that file"
        ) from error
    if not hasattr(module, attribute):
        found = ", ".join(n for n, v in vars(module).items() if inspect.isfunction(v)) or "none"
        raise RewardError(f"{path.name} has no {attribute!r} (functions found: {found}); name one of them")
    return getattr(module, attribute)
