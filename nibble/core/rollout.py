"""Defines the context manager that `Recorder.rollout` returns, which records one rollout however its block ends."""

import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from nibble.core.endings import ending_of
from nibble.core.errors import public_names


class Rollout:
    """A context manager that logs one rollout on exit. Set any field of `Recorder.log` on it, as in `r.reward = 1`."""

    __slots__ = ("_fields", "_log", "id")
    _fields: dict[str, Any]
    _log: Callable[..., int]
    id: int | None  # set when the block ends

    def __init__(self, log: Callable[..., int], fields: dict[str, Any]) -> None:
        for name, value in (("_fields", fields), ("_log", log), ("id", None)):
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        self._fields[name] = value

    def __getattr__(self, name: str) -> Any:
        if name in ("completion", "reward", "outcome", "fault", "error"):
            return self._fields.get(name)
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"this rollout has no field {name!r}")
        return self._fields[name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        fields = self._fields
        if error is not None:
            answered = fields.get("completion") is not None
            outcome, fault = ending_of(error, fields.get("fault"), has_completion=answered)
            fields |= {"outcome": outcome, "fault": fault, "error": describe(error)}
        object.__setattr__(self, "id", self._log(**fields))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.__exit__(kind, error, trace)


def describe(error: BaseException) -> str:
    """Returns an exception's type and message. It omits the traceback, so that equal errors are counted together."""
    return public_names("".join(traceback.format_exception_only(error)).strip())
