"""Defines the tasks that a worker process runs: grading, tool calls, game moves and service checks.

`start` calls the user's code, and returns its result or an awaitable. `finish` turns that into a reply of plain
values, since the user's own classes may not load in the process that receives it.
"""

import asyncio
import functools
import inspect
import json
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from nibble.core.endings import ending_of
from nibble.core.errors import ModelCrashError, ModelTimeoutError, SandboxError, SetupError, public_names
from nibble.core.logs import log
from nibble.core.outcomes import Fault, Outcome
from nibble.core.scores import NotAScoreError, read_score
from nibble.core.values import from_json, to_json
from nibble.env import services
from nibble.env.datasets.rows import Messages, Row, as_messages, read_prompt
from nibble.env.environments import Environments
from nibble.env.grades import Grade
from nibble.env.rewards.loading import NamedParameters, each_score
from nibble.env.tools import arguments_model, check_arguments

# What a tool raises when its input is wrong, as opposed to when it is down.
_BAD_INPUT = (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError, NameError, AssertionError)
_arguments_model = functools.cache(arguments_model)


@dataclass
class WorkerState:
    """The user's environments and the games in progress, which a worker process keeps between tasks."""

    environments: Environments
    games: dict[int, Any] = field(default_factory=dict)  # by episode


class Task(Protocol):
    def start(self, state: WorkerState) -> Any: ...

    def finish(self, state: WorkerState, result: Any) -> object:
        """Returns the task's reply, made from the result of `start` or from the exception that it raised."""


@dataclass(frozen=True)
class GradingTask:
    """Grades one answer, or a whole group's answers for a group reward. The reply is a list of `Grade`s."""

    env: str | None
    row: Row
    answers: tuple[str, ...]
    messages: tuple[Messages, ...] | None = None

    def start(self, state: WorkerState) -> Any:
        reward = state.environments[self.env].reward
        assert reward is not None
        if reward.grouped:
            return reward(list(self.answers), self.row, list(self.messages) if self.messages else None)
        return reward(self.answers[0], self.row, self.messages[0] if self.messages else None)

    def finish(self, state: WorkerState, result: Any) -> list[Grade]:
        reward = state.environments[self.env].reward
        assert reward is not None
        if reward.grouped and not isinstance(result, BaseException):
            try:
                return list(map(_grade, each_score(result, len(self.answers), reward.name)))
            except NotAScoreError as error:
                result = error
        return [_grade(result)] * len(self.answers)


@dataclass(frozen=True)
class ToolReply:
    text: str
    malformed: bool = False  # the arguments did not fit, so the tool never ran
    refused: bool = False  # it raised an error of the sort that wrong input gives


@dataclass(frozen=True)
class ToolCall:
    """Calls one tool. The reply is a `ToolReply`, or a `Grade` if a failure ends the rollout."""

    env: str | None
    name: str
    arguments: Mapping[str, Any]

    def start(self, state: WorkerState) -> Any:
        function = next(tool.function for tool in state.environments[self.env].tools if tool.name == self.name)
        checked = check_arguments(_arguments_model(function), self.arguments)
        if isinstance(checked, str):
            return ToolReply(f"Error: wrong arguments for {self.name}: {checked}", malformed=True)
        return Threaded(functools.partial(function, **checked))

    def finish(self, state: WorkerState, result: Any) -> ToolReply | Grade:
        if isinstance(result, _BAD_INPUT) and not isinstance(result, OSError | SandboxError):
            return ToolReply(f"Error: {type(result).__name__}: {result}", refused=True)
        if isinstance(result, BaseException):
            return _failure(result, Outcome.SANDBOX_ERROR)
        if isinstance(result, ToolReply | str):
            return ToolReply(str(result)) if isinstance(result, str) else result
        return ToolReply(json.dumps(to_json(result), ensure_ascii=False))


@dataclass(frozen=True)
class Observation:
    messages: Messages | None
    reward: Grade | None = None
    done: bool = False


@dataclass(frozen=True)
class GameReset:
    """Starts a rollout's game. The reply is an `Observation`, or a `Grade` if a failure ends the rollout."""

    env: str | None
    episode: int
    row: Row

    def start(self, state: WorkerState) -> Any:
        def reset() -> Any:
            game = state.environments[self.env].game
            assert game is not None
            instance = state.games[self.episode] = game.make()
            wants = NamedParameters.of(list(inspect.signature(instance.reset).parameters.values()), [])
            return instance.reset(**wants.fill(self.row, self.row.messages))

        return Threaded(reset)

    def finish(self, state: WorkerState, result: Any) -> Observation | Grade:
        if isinstance(result, BaseException):
            return _failure(result, Outcome.SANDBOX_ERROR)
        return Observation(None if result is None else _messages(result, "what reset returned"))


@dataclass(frozen=True)
class GameStep:
    episode: int
    answer: str

    def start(self, state: WorkerState) -> Any:
        return Threaded(functools.partial(state.games[self.episode].step, self.answer))

    def finish(self, state: WorkerState, result: Any) -> Observation | Grade:
        if isinstance(result, BaseException):
            return _failure(result, Outcome.SANDBOX_ERROR)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise NotAScoreError(f"step returned {result!r:.60}; return (observation, reward, done)")
        observation, reward, done = result
        if (grade := _grade(reward)).reward is None:
            return grade
        return Observation(None if done else _messages(observation, "what step returned"), grade, bool(done))


@dataclass(frozen=True)
class GameClose:
    episode: int

    def start(self, state: WorkerState) -> Any:
        close = getattr(state.games.pop(self.episode, None), "close", None)
        return close and Threaded(close)

    def finish(self, state: WorkerState, result: Any) -> None:
        if isinstance(result, BaseException):
            log.warning("closing a game failed, after its rollout had ended", exc_info=result)


@dataclass(frozen=True)
class ServiceCheck:
    warnings: list[str]
    concurrency: int | None
    seconds: float  # the longest that any service may take for an answer


@dataclass(frozen=True)
class CheckServices:
    """Tries every sandbox and judge in the code. The reply is a `ServiceCheck`, or a `Grade` with the error."""

    def start(self, state: WorkerState) -> Any:
        return [warning for service in services.unpickled for warning in service.check()]

    def finish(self, state: WorkerState, result: Any) -> ServiceCheck | Grade:
        if isinstance(result, BaseException):
            return _failure(result, Outcome.SANDBOX_ERROR)
        bounds = [service.concurrency for service in services.unpickled if service.concurrency]
        seconds = max((service.seconds for service in services.unpickled), default=0.0)
        return ServiceCheck(list(dict.fromkeys(result)), min(bounds, default=None), seconds)


def reply_to(task: Task, state: WorkerState, result: Any) -> object:
    try:
        return task.finish(state, result)
    except Exception as error:  # noqa: BLE001 - reading a result runs the user's code too
        return task.finish(state, error) if result is not error else None


class Threaded:
    """An awaitable that runs a call in its own thread, so that it blocks no other task. It cannot be cancelled."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=(call,), daemon=True).start()

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self.future.set_result(call())
        except BaseException as error:  # noqa: BLE001 - the user's code
            self.future.set_result(error)

    def __await__(self) -> Any:
        result = yield from asyncio.wrap_future(self.future).__await__()
        return (yield from result.__await__()) if inspect.isawaitable(result) else result


def _messages(value: Any, place: str) -> Messages:
    messages = as_messages(value if isinstance(value, str) else read_prompt(value, place))
    return list(from_json(to_json(messages)))


def _grade(result: Any) -> Grade:
    if isinstance(result, BaseException):
        return _failure(result, Outcome.GRADER_ERROR)
    try:
        score = read_score(result)
    except NotAScoreError as error:
        return _failure(error, Outcome.GRADER_ERROR)
    return Grade(Outcome.COMPLETED, Fault.NONE, score.reward, from_json(to_json(score.parts)) if score.parts else {})


def _failure(error: BaseException, otherwise: Outcome) -> Grade:
    if isinstance(error, ModelTimeoutError | ModelCrashError):
        return Grade(*ending_of(error, None, has_completion=True), error=str(error) or type(error).__name__)
    outcome = Outcome.SANDBOX_ERROR if isinstance(error, SandboxError) else otherwise
    text = str(error) if isinstance(error, NotAScoreError | SetupError) else _traceback(error)
    return Grade(outcome, Fault.INFRASTRUCTURE, error=text, setup=isinstance(error, SetupError))


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames is not None and str(frames.tb_frame.f_globals.get("__name__")).startswith("nibble."):
        frames = frames.tb_next
    return public_names("".join(traceback.format_exception(type(error), error, frames)).strip())
