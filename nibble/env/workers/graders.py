"""Grades answers, calls tools and steps games in worker processes, and decides whose fault each failure was."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from nibble.core.outcomes import Fault, Outcome
from nibble.env.grades import Grade, Lost, attribute, unattributed
from nibble.env.rewards.loading import RewardError
from nibble.env.workers.pickling import PickledEnvironments
from nibble.env.workers.pool import Pool, Reply, Workers
from nibble.env.workers.tasks import GameClose, GameReset, GameStep, GradingTask, Observation, Task, ToolCall, ToolReply

T = TypeVar("T")

_THINNING = 4  # tasks that were lost together run again in crowds this many times smaller


@dataclass(frozen=True)
class GraderLimits:
    """What the user's code may take."""

    workers: int
    grading_seconds: float
    turn_seconds: float = 60.0
    gigabytes: float = 4.0
    concurrency: int = 256

    def pool(self, parcel: PickledEnvironments, log: Path) -> Pool:
        return Pool(parcel, workers=self.workers, gigabytes=self.gigabytes, concurrency=self.concurrency, log=log)


class Graders:
    """Its coroutines run on a thread of its own, to which `submit` hands them."""

    def __init__(
        self,
        parcel: PickledEnvironments,
        allowance: GraderLimits,
        log: Path,
        pools: Callable[[], Sequence[Workers]] | None = None,
    ) -> None:
        """`pools` makes two that are somewhere other than this machine."""
        self.allowance = allowance
        self.known_good: dict[Hashable, Task] = {}  # by environment, or by environment and tool
        self._loop = asyncio.new_event_loop()
        self._running: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="nibble-graders", daemon=True)
        self._thread.start()

        async def make() -> Sequence[Workers]:
            return pools() if pools else [allowance.pool(parcel, log) for _ in range(2)]

        # Apart, so that a reward that blocks cannot hold up a turn, and one that crashes cannot end a game.
        self.grading, self._turns = self.wait(make())

    def learn_from(self, trial: "Graders") -> None:
        """Takes over what the trial before launch found out, and starts the workers."""
        self.known_good = trial.known_good
        self.grading.concurrency, self.grading.warm_up = trial.grading.concurrency, trial.grading.warm_up
        self._loop.call_soon_threadsafe(self.grading.fill)

    def submit(self, work: Coroutine[Any, Any, T], deliver: Callable[[T | Exception], None]) -> None:
        """Returns at once. `deliver` is called from another thread, with an exception only for a bug in nibble."""

        def done(task: asyncio.Task[T]) -> None:
            self._running.discard(task)
            if not task.cancelled():
                error = task.exception()
                deliver(error if isinstance(error, Exception) else task.result())

        def start() -> None:
            self._running.add(task := self._loop.create_task(work))
            task.add_done_callback(done)

        self._loop.call_soon_threadsafe(start)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        future: Future[T] = asyncio.run_coroutine_threadsafe(work, self._loop)
        return future.result()

    def close(self) -> None:
        """Kills the workers. What they had not delivered is never delivered."""

        async def end() -> None:
            self.grading.close()
            self._turns.close()
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            await self._loop.shutdown_default_executor()

        self.wait(end())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def grade(self, task: GradingTask, *, grouped: bool = False) -> list[Grade]:
        attempt = partial(_attempt, self.grading, self.allowance.grading_seconds)
        reply, seconds, incident = await attempt(task)
        if isinstance(reply, Lost):
            # Until some answer has been graded, the row's own reference is the likeliest to work.
            reference = "" if task.row.reference is None else str(task.row.reference)
            control = self.known_good.get(task.env) or GradingTask(task.env, task.row, (reference,) * len(task.answers))
            passed = _scored((await attempt(control, reply))[0])
            incident, (reply, seconds, _) = reply.cause, await attempt(task, reply)
            if isinstance(reply, Lost):
                lost = replace(reply, cause=f"the reward gave no result: {reply.cause}")
                # In a group, nothing shows which answer is to blame.
                reply = attribute(lost, None if grouped and passed else passed, Outcome.GRADER_ERROR)
                incident = None
        if isinstance(reply, Grade):
            return [replace(reply, outcome=Outcome.GRADER_ERROR) if reply.setup else reply] * len(task.answers)
        # A slow answer would be a poor control.
        if _scored(reply) and seconds < self.allowance.grading_seconds / 2:
            self.known_good[task.env] = task
        return [replace(grade, seconds=seconds, incident=incident) for grade in reply]

    async def call(self, task: ToolCall) -> tuple[ToolReply | Grade, str | None]:
        """What the model is told, or the grade that ends its rollout; and what went wrong before a retry."""
        attempt = partial(_attempt, self._turns, self.allowance.turn_seconds)
        reply, _, incident = await attempt(task)
        if isinstance(reply, Lost) or (isinstance(reply, ToolReply) and reply.refused):
            control = self.known_good.get((task.env, task.name))
            lost = reply if isinstance(reply, Lost) else None
            passed = None if control is None else _worked((await attempt(control, lost))[0])
            if lost:
                incident, (reply, _, _) = lost.cause, await attempt(task, lost)
            elif passed is False and isinstance(reply, ToolReply):
                error = f"the tool {task.name} is down: it also fails a call that worked before. {reply.text}"
                return Grade(Outcome.SANDBOX_ERROR, Fault.INFRASTRUCTURE, error=error), None
            if isinstance(reply, Lost):
                lost = replace(reply, cause=f"the tool {task.name} gave no result: {reply.cause}")
                return attribute(lost, passed, Outcome.SANDBOX_ERROR), None
        if _worked(reply):
            self.known_good[task.env, task.name] = task
        return reply, incident

    async def play(self, task: GameReset | GameStep) -> Observation | Grade:
        """A game has state, so a lost move cannot be tried again, and nobody can tell whose fault it was."""
        reply, _ = await _run(self._turns, task, self.allowance.turn_seconds, pin=task.episode)
        if isinstance(reply, Lost):
            return unattributed(replace(reply, cause=f"the game gave no result: {reply.cause}"), Outcome.SANDBOX_ERROR)
        assert isinstance(reply, Observation | Grade)
        return reply

    async def end_game(self, episode: int) -> None:
        await _run(self._turns, GameClose(episode), self.allowance.turn_seconds, pin=episode)
        self._turns.unpin(episode)


async def _run(pool: Workers, task: Task, seconds: float, crowd: int | None = None, pin: Hashable = None) -> Reply:
    try:
        return await pool.run(task, seconds, crowd=crowd, pin=pin)
    except RewardError as error:
        return Grade(Outcome.SANDBOX_ERROR, Fault.INFRASTRUCTURE, error=str(error), setup=True), 0.0


async def _attempt(
    pool: Workers, seconds: float, task: Task, after: Lost | None = None
) -> tuple[Any, float, str | None]:
    """Runs a task until it has a reply or is lost through no other task's doing. Also gives why it ran again."""
    # What has killed a worker runs alone.
    crowd = None if after is None else 1 if after.crowd else pool.concurrency
    incident = None
    while True:
        reply, taken = await _run(pool, task, seconds, crowd)
        if not isinstance(reply, Lost) or reply.crowd <= 1:
            return reply, taken, incident
        crowd, incident = max(1, reply.crowd // _THINNING), f"{reply.cause}, with other work in hand"


def _scored(reply: object) -> bool:
    return isinstance(reply, list) and all(grade.reward is not None for grade in reply)


def _worked(reply: object) -> bool:
    return isinstance(reply, ToolReply) and not reply.refused and not reply.malformed
