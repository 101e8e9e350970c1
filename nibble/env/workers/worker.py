"""The inside of a worker process. A plain reward runs on the main thread, outside any event loop, one answer at a time.

What has to be awaited runs on one loop between those calls, so that async rewards overlap and keep their clients.
"""

import asyncio
import inspect
import subprocess
import sys
import time
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from typing import Any

from nibble.core.errors import NibbleError
from nibble.core.processes import die_with_parent, name_this_process
from nibble.env.grades import Lost
from nibble.env.workers.tasks import Task, Threaded, WorkerState, reply_to

WAITING = "waiting"  # in place of a reply: the task has let go of the main thread


def main(connection: Connection) -> None:
    """Answers the parcel with None, or with why it cannot be loaded. Then it takes (number, task, seconds)."""
    die_with_parent()
    name_this_process("nibble-grader")
    parcel, lifeline = connection.recv()
    # When the run's end of the lifeline closes, however that happens, this ends all that the user's code started.
    guard = subprocess.Popen(["/bin/sh", "-c", "read line; kill -KILL 0"], stdin=lifeline)  # noqa: F841
    try:
        held = WorkerState(parcel.unpack())
        if maths := sys.modules.get("nibble.env.rewards.maths"):
            maths.warm_up()
    except BaseException as error:  # noqa: BLE001 - unpickling runs the user's code
        connection.send(str(error) if isinstance(error, NibbleError) else f"{type(error).__name__}: {error}")
        return
    connection.send(None)
    _Server(connection, held).serve()


class _Server:
    def __init__(self, connection: Connection, held: WorkerState) -> None:
        self._connection, self._held = connection, held
        self._loop = asyncio.new_event_loop()
        self._waiting: set[asyncio.Task[None]] = set()
        asyncio.set_event_loop(self._loop)
        self._loop.add_reader(connection.fileno(), self._loop.stop)

    def serve(self) -> None:
        used_loop = False
        while True:
            while used_loop and not self._connection.poll():
                self._loop.run_forever()
            number, task, seconds = self._connection.recv()
            began = time.perf_counter()
            try:
                result = task.start(self._held)
            except BaseException as error:  # noqa: BLE001 - sys.exit in a reward is a failure like any other
                result = error
            if not inspect.isawaitable(result):
                self._reply(number, task, result, began)
                continue
            used_loop = True
            waiting = self._loop.create_task(self._await(number, task, result, seconds, began))
            self._waiting.add(waiting)
            waiting.add_done_callback(self._waiting.discard)

    async def _await(self, number: int, task: Task, awaitable: Awaitable[Any], seconds: float, began: float) -> None:
        # Not at once: code that blocks before its first real wait must not have more work queued behind it.
        told = self._loop.call_soon(self._connection.send, (number, WAITING, 0.0))
        try:
            async with asyncio.timeout(seconds) as clock:
                result = await awaitable
        except BaseException as error:  # noqa: BLE001 - the user's code
            result = error
        told.cancel()
        if clock.expired():
            stuck = isinstance(awaitable, Threaded) and not awaitable.future.done()
            self._connection.send(
                (number, Lost(True, f"it ran past its {seconds:.3g} s", crowd=0, tainted=stuck), seconds)
            )
        else:
            self._reply(number, task, result, began)

    def _reply(self, number: int, task: Task, result: Any, began: float) -> None:
        out_of_memory = isinstance(result, MemoryError)
        reply = (
            Lost(False, "it ran out of memory", tainted=True) if out_of_memory else reply_to(task, self._held, result)
        )
        self._connection.send((number, reply, time.perf_counter() - began))
