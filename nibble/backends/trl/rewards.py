"""Stands between TRL and a reward function, to see how each answer fared. TRL itself sees only numbers and None."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from nibble.core.errors import ModelCrashError, ModelTimeoutError
from nibble.env.grades import Grade


class Watched:
    def __init__(self, function: Callable[..., Any], leave_out_failures: bool) -> None:
        self.returned: list[Any] | None = None  # for each answer of the last call: a score, a `Grade` or an exception
        self._leave_out = leave_out_failures
        inner = getattr(function, "func", function)
        if inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__):

            async def wrapper(**given: Any) -> Any:
                try:
                    result = await function(**given)
                except Exception as error:  # noqa: BLE001 - recorded, and raised again unless it is to be left out
                    result = [error] * len(given["prompts"])
                return self._seen(result)

            self.function: Callable[..., Any] = wrapper
        else:

            def plain(**given: Any) -> Any:
                try:
                    result = function(**given)
                except Exception as error:  # noqa: BLE001 - as above
                    result = [error] * len(given["prompts"])
                return self._seen(result)

            self.function = plain
        functools.update_wrapper(self.function, inner, updated=())

    def _seen(self, result: Sequence[Any]) -> list[Any]:
        self.returned = list(result)
        errors = [item for item in self.returned if isinstance(item, BaseException)]
        if errors and not self._leave_out:
            raise errors[0]
        return list(map(_for_trl, self.returned))


def _for_trl(item: Any) -> Any:
    """The model's own timeout is no reason to leave it out, or it would escape its penalty."""
    if isinstance(item, ModelTimeoutError | ModelCrashError):
        return 0.0
    return item.reward if isinstance(item, Grade) else None if isinstance(item, BaseException) else item
