"""The inside of a grader process: the user's reward, on the main thread, one answer at a time."""

import asyncio
import inspect
import time
import traceback
from collections.abc import Awaitable
from dataclasses import replace
from multiprocessing.connection import Connection

from nibble.core.children import die_with_parent
from nibble.core.errors import NibbleError, SandboxError
from nibble.core.outcomes import Fault, Outcome
from nibble.core.scores import NotAScoreError, read_score
from nibble.core.values import from_json, to_json
from nibble.env.datasets import Row
from nibble.env.grades import Grade
from nibble.env.rewards import Reward


def main(connection: Connection) -> None:
    """Answers the parcel with None, or with why it cannot be loaded, then each (answer, row) with a `Grade`."""
    die_with_parent()
    parcel = connection.recv()
    try:
        reward = parcel.unpack()
    except BaseException as error:  # noqa: BLE001 - unpickling runs the user's code
        connection.send(str(error) if isinstance(error, NibbleError) else f"{type(error).__name__}: {error}")
        return
    connection.send(None)
    with asyncio.Runner() as loop:  # one loop for all answers, so that a reward's clients stay usable
        while True:
            answer, row = connection.recv()
            start = time.perf_counter()
            grade = _grade(reward, answer, row, loop)
            connection.send(replace(grade, seconds=time.perf_counter() - start))


def _grade(reward: Reward, answer: str, row: Row, loop: asyncio.Runner) -> Grade:
    try:
        returned = reward(answer, row)
        score = read_score(loop.run(_awaited(returned)) if inspect.isawaitable(returned) else returned)
    except NotAScoreError as error:
        return Grade(Outcome.GRADER_ERROR, Fault.INFRASTRUCTURE, error=str(error))
    except BaseException as error:  # noqa: BLE001 - sys.exit in a reward is a failure like any other
        outcome = Outcome.SANDBOX_ERROR if isinstance(error, SandboxError) else Outcome.GRADER_ERROR
        return Grade(outcome, Fault.INFRASTRUCTURE, error=_traceback(error))
    # Plain values only: the user's own classes may not load in the process that receives them.
    return Grade(Outcome.COMPLETED, Fault.NONE, score.reward, from_json(to_json(score.parts)))


async def _awaited(awaitable: Awaitable[object]) -> object:
    return await awaitable


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, Reward.__module__):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).strip()
