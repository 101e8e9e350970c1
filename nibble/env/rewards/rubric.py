"""Combines several named rewards into a weighted sum."""

import asyncio
import inspect
import math
import numbers
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from nibble.core.errors import ConfigError
from nibble.core.scores import NotAScoreError, read_score
from nibble.env.datasets.rows import Row
from nibble.env.rewards.loading import Reward, RewardError, each_score, load_reward

Part = Callable[..., Any] | str
_VETO = "veto"


class Rubric:
    """A reward that is the weighted sum of named parts. Each part is recorded, and if one fails, so does the sum.

    Args:
        veto: A function with a reward's parameters. If it returns true, the reward is `vetoed` and not the sum.
        **parts: A reward, or a pair of a reward and its weight.
    """

    def __init__(self, *, veto: Part | None = None, vetoed: float = 0.0, **parts: Part | tuple[Part, float]) -> None:
        self._rewards: dict[str, Reward] = {}
        self._weights: dict[str, float] = {}
        self._vetoed = vetoed
        problems = [] if parts else ["Rubric: has no parts; give some, as in Rubric(correct=f, short=(g, 0.1))"]
        if "reward" in parts:
            problems.append("reward: is the name of the sum; call that part something else")
        if not _is_number(vetoed):
            problems.append(f"vetoed: got {vetoed!r}; it must be a finite number")
        for name, part in (parts if veto is None else parts | {_VETO: (veto, 0.0)}).items():
            function, weight = part if isinstance(part, tuple) and len(part) == 2 else (part, 1.0)
            try:
                if not _is_number(weight):
                    raise RewardError(f"has the weight {weight!r:.60}; write (function, number)")
                self._rewards[name], self._weights[name] = load_reward(function), float(weight)
            except RewardError as error:
                problems.append(f"{name}: {error}")
        if problems:
            raise ConfigError(problems)
        self._grouped = any(reward.grouped for reward in self._rewards.values())

    def __nibble_fingerprint__(self) -> dict[str, Any]:
        functions = {name: reward.function for name, reward in self._rewards.items()}
        return {"parts": functions, "weights": self._weights, "vetoed": self._vetoed}

    def __call__(self, answer: Any, /, reference: object = None, **given: Any) -> Any:
        """Returns a dict of the weighted sum, as `reward`, and each part's score. Await it if any part is async.

        Each part gets those of `reference` and `given` that it names. If any part scores a whole group, `answer` is a
        list, and so is the result, with an exception in place of each answer whose scoring failed.
        """
        given |= {} if reference is None else {"reference": reference}
        answers = answer if self._grouped else [answer]
        returned: dict[tuple[str, int | None], Any] = {}
        try:
            for name, reward in self._rewards.items():
                if reward.grouped:
                    returned[name, None] = reward.function(answers, **reward.wants.choose(given))
                    continue
                for index, text in enumerate(answers):
                    own = {"messages": given["messages"][index]} if self._grouped and "messages" in given else {}
                    returned[name, index] = self._score_part(reward, text, given | own)
        except BaseException:
            for waiting in filter(inspect.iscoroutine, returned.values()):
                waiting.close()
            raise
        if any(map(inspect.isawaitable, returned.values())):
            return self._await_and_combine(returned, len(answers))
        return self._combine(returned, len(answers))

    def _unmet(self, rows: Sequence[Row]) -> str | None:
        return next(filter(None, (reward.unmet(rows) for reward in self._rewards.values())), None)

    def _score_part(self, reward: Reward, answer: str, given: Mapping[str, Any]) -> Any:
        try:
            return reward.function(answer, **reward.wants.choose(given))
        except Exception as error:
            if self._grouped:  # only this answer fails, and not its group
                return error
            raise

    async def _await_and_combine(self, returned: dict[tuple[str, int | None], Any], count: int) -> Any:
        waiting: dict[Any, Awaitable[Any]] = {key: v for key, v in returned.items() if inspect.isawaitable(v)}
        results = await asyncio.gather(*waiting.values(), return_exceptions=True)
        return self._combine(returned | dict(zip(waiting, results, strict=True)), count)

    def _combine(self, returned: Mapping[tuple[str, int | None], Any], count: int) -> Any:
        scores: list[dict[str, Any]] = [{} for _ in range(count)]
        for (name, index), value in returned.items():
            if index is not None:
                scores[index][name] = value
                continue
            values = [value] * count if isinstance(value, BaseException) else each_score(value, count, name)
            for score, item in zip(scores, values, strict=True):
                score[name] = item
        sums = [self._sum(score) for score in scores]
        if not self._grouped and isinstance(sums[0], BaseException):
            raise sums[0]
        return sums if self._grouped else sums[0]

    def _sum(self, values: Mapping[str, Any]) -> dict[str, Any] | BaseException:
        recorded: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, BaseException):
                return value
            try:
                score = read_score(value)
            except NotAScoreError as error:
                return NotAScoreError(f"in the part {name!r}, {error}")
            recorded |= {name: score.reward} | {f"{name}.{key}": item for key, item in score.parts.items()}
        total = sum(weight * recorded[name] for name, weight in self._weights.items())
        return {"reward": self._vetoed if recorded.get(_VETO) else total, **recorded}


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)
