"""Wraps a TRL reward function, to see each answer's exception or grade. TRL itself sees only numbers and None."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from nibble.env.grades import Grade


class WrappedReward:
    """Keeps a reward function's results. TRL calls `function` in its place, which is async if the original is."""

    def __init__(self, function: Callable[..., Any], leave_out_failures: bool) -> None:
        self.returned: list[Any] | None = None  # for each answer of the last call: a score, a `Grade` or an exception
        self._leave_out = leave_out_failures

        def call(**given: Any) -> Any:
            try:
                result = function(**given)
            except Exception as error:  # noqa: BLE001 - recorded, and raised again unless it is to be left out
                result = [error] * len(given["prompts"])
            return self._scores_for_trl(result)

        async def call_async(**given: Any) -> Any:
            try:
                result = await function(**given)
            except Exception as error:  # noqa: BLE001 - as above
                result = [error] * len(given["prompts"])
            return self._scores_for_trl(result)

        inner = getattr(function, "func", function)
        is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        self.function = functools.update_wrapper(call_async if is_async else call, inner, updated=())

    def _scores_for_trl(self, result: Sequence[Any]) -> list[Any]:
        """Stores a reward function's `result` in `returned`, and returns it as the plain scores that TRL expects.

        An exception among the results becomes None with `leave_out_failures`, and is raised otherwise.
        """
        self.returned = list(result)
        errors = [item for item in self.returned if isinstance(item, BaseException)]
        if errors and not self._leave_out:
            raise errors[0]
        scores = (None if isinstance(item, BaseException) else item for item in self.returned)
        return [score.reward if isinstance(score, Grade) else score for score in scores]
