"""Runs the user's code in a worker process. Synchronous rewards run one at a time, outside any event loop.

Async work runs on one loop between those calls, so that async rewards overlap and keep their clients.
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

WAITING = "waiting"  # sent ahead of a reply, to say that the task is awaiting and the main thread is free


def main(connection: Connection) -> None:
    """Runs a worker process, which receives the user's code over `connection` and loads it.

    If that fails, it sends the error message and returns. Otherwise it sends None, and then answers each request
    (number, task, time limit in seconds) with (number, reply, seconds taken).
    """
    die_with_parent()
    name_this_process("nibble-grader")
    code, parent_pipe = connection.recv()
    # When the run ends, however it ends, the pipe closes and this kills every process that the user's code started.
    reaper = subprocess.Popen(["/bin/sh", "-c", "read line; kill -KILL 0"], stdin=parent_pipe)  # noqa: F841
    try:
        state = WorkerState(code.unpack())
        if maths := sys.modules.get("nibble.env.rewards.maths"):
            maths.warm_up()
    except BaseException as error:  # noqa: BLE001 - unpickling runs the user's code
        connection.send(str(error) if isinstance(error, NibbleError) else f"{type(error).__name__}: {error}")
        return
    connection.send(None)
    _Server(connection, state).serve()


class _Server:
    def __init__(self, connection: Connection, state: WorkerState) -> None:
        self._connection, self._state = connection, state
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
                result = task.start(self._state)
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
        # The notice is deferred, so that no task queues behind code that blocks before its first await.
        notice = self._loop.call_soon(self._connection.send, (number, WAITING, 0.0))
        try:
            async with asyncio.timeout(seconds) as timeout:
                result = await awaitable
        except BaseException as error:  # noqa: BLE001 - the user's code
            result = error
        notice.cancel()
        if timeout.expired():
            stuck = isinstance(awaitable, Threaded) and not awaitable.future.done()
            lost = Lost(True, f"it ran past its {seconds:.3g} s", tasks_lost=0, replace_worker=stuck)
            self._connection.send((number, lost, seconds))
        else:
            self._reply(number, task, result, began)

    def _reply(self, number: int, task: Task, result: Any, began: float) -> None:
        out_of_memory = Lost(False, "it ran out of memory", replace_worker=True)
        reply = out_of_memory if isinstance(result, MemoryError) else reply_to(task, self._state, result)
        self._connection.send((number, reply, time.perf_counter() - began))
