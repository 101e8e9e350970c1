"""Grader pools on other machines. Each host runs an ordinary `Pool`, and a lost one's tasks go to another.

A machine that vanishes says nothing about the answer that it was grading, so that is never the model's fault.
"""

import asyncio
import itertools
import signal
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nibble.core.processes import Exited, Worker, die_with_parent, name_this_process
from nibble.core.restarts import RestartPolicy
from nibble.env.grades import Lost
from nibble.env.rewards.loading import RewardError
from nibble.env.workers.graders import GraderLimits
from nibble.env.workers.pickling import PickledEnvironments
from nibble.env.workers.pool import Pool, Reply
from nibble.env.workers.tasks import Task

TARGET = "nibble.env.workers.remote_graders:main"

_WORKERS = 8  # at most, in one host
_ATTEMPTS = 3  # hosts that may vanish under one task


def pool_sizes(workers: int) -> list[int]:
    """At least two hosts, so that the loss of one leaves a grader."""
    count = max(min(workers, 2), -(-workers // _WORKERS))
    return [len(range(first, workers, count)) for first in range(count)]


@dataclass(frozen=True)
class _Order:
    number: int
    pool: int
    task: Task
    seconds: float
    crowd: int | None
    pin: Hashable
    warm_up: float


@dataclass(eq=False)
class _Host:
    worker: Worker
    up: bool = False
    waiting: "dict[int, asyncio.Future[Reply | RewardError | None]]" = field(default_factory=dict)


class RemoteGraders:
    def __init__(
        self,
        code: PickledEnvironments,
        limits: GraderLimits,
        logs: Path,
        start: Callable[[int], Worker],
        tell: Callable[[str], None],
    ) -> None:
        """On the graders' loop. `start` gives a worker that runs `TARGET`, in the place with that number."""
        self._code, self._limits, self._logs, self._start, self._tell = code, limits, logs, start, tell
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._sizes = pool_sizes(limits.workers)
        self._hosts: dict[int, _Host] = {}
        self._restarts = RestartPolicy()
        self._pinned: dict[Hashable, _Host] = {}
        self._numbers = itertools.count()
        self.pools: Sequence[_View] = [_View(self, pool, limits.concurrency) for pool in range(2)]
        for place in range(len(self._sizes)):
            self._open(place)

    async def run(self, order: _Order) -> Reply:
        for _ in range(_ATTEMPTS):
            host = self._pinned.get(order.pin) or await self._least_busy()
            if order.pin is not None:
                self._pinned[order.pin] = host
            if host.up:
                number = next(self._numbers)
                host.waiting[number] = self._loop.create_future()
                host.worker.send(replace(order, number=number))
                if isinstance(reply := await host.waiting[number], RewardError):
                    raise reply
                if reply is not None:
                    return reply
            if order.pin is not None:
                return Lost(False, "its machine was lost"), 0.0
        raise RewardError(f"{_ATTEMPTS} grader machines in a row were lost")

    def unpin(self, pool: int, pin: Hashable) -> None:
        if host := self._pinned.pop(pin, None):
            host.worker.send((pool, pin))

    def close(self) -> None:
        while self._hosts:
            self._hosts.popitem()[1].worker.kill()

    async def _least_busy(self) -> _Host:
        while not (up := [host for host in self._hosts.values() if host.up]):
            if not self._hosts:
                raise RewardError("no machine is left to grade on")
            self._changed.clear()
            await self._changed.wait()
        return min(up, key=lambda host: len(host.waiting))

    def _open(self, place: int) -> None:
        host = self._hosts[place] = _Host(self._start(place))

        def deliver(message: object) -> None:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._hear, place, host, message)

        host.worker.listen(deliver)
        limits = replace(self._limits, workers=self._sizes[place])
        host.worker.send((self._code, limits, self._logs / f"graders-{place}.log"))

    def _hear(self, place: int, host: _Host, message: Any) -> None:
        if self._hosts.get(place) is not host:
            return
        if message is None:
            host.up = True
            self._restarts.record_progress(place)
        elif isinstance(message, Exited):
            host.up = False
            self._hosts.pop(place).worker.kill()
            for result in host.waiting.values():
                result.set_result(None)
            again = self._restarts.record_failure(place)
            then = "it is replaced" if again else "the run goes on without it"
            self._tell(f"grader {place} {message.how}; {then}, and its {len(host.waiting)} tasks go to another")
            if again:
                self._open(place)
        else:
            host.waiting.pop(message[0]).set_result(message[1])
        self._changed.set()


class _View:
    """The pools with one number, on all hosts."""

    def __init__(self, hosts: RemoteGraders, pool: int, concurrency: int) -> None:
        self.concurrency, self.warm_up = concurrency, 0.0
        self._hosts, self._pool = hosts, pool
        self._slots: asyncio.Semaphore | None = None

    async def run(self, task: Task, seconds: float, *, crowd: int | None = None, pin: Hashable = None) -> Reply:
        self._slots = self._slots or asyncio.Semaphore(self.concurrency)  # by now the trial has set it
        async with self._slots:
            return await self._hosts.run(_Order(-1, self._pool, task, seconds, crowd, pin, self.warm_up))

    def unpin(self, pin: Hashable) -> None:
        self._hosts.unpin(self._pool, pin)

    def fill(self) -> None:
        """A host fills its own."""

    def close(self) -> None:
        self._hosts.close()


def main(connection: Connection) -> None:
    """A host. It says None when it is up, and then answers each order with its number and reply."""
    die_with_parent()
    signal.signal(signal.SIGTERM, lambda *_: None)  # the driver acts on it
    name_this_process("nibble-graders")
    asyncio.run(_serve(connection, *connection.recv()))


async def _serve(connection: Connection, code: PickledEnvironments, limits: GraderLimits, log: Path) -> None:
    async def answer(pool: Pool, order: _Order) -> None:
        pool.warm_up = order.warm_up
        try:
            reply: object = await pool.run(order.task, order.seconds, crowd=order.crowd, pin=order.pin)
        except RewardError as error:
            reply = error
        connection.send((order.number, reply))

    pools = [limits.pool(code, log) for _ in range(2)]
    pools[0].fill()
    connection.send(None)
    async with asyncio.TaskGroup() as tasks:
        while True:
            message = await asyncio.to_thread(connection.recv)
            if isinstance(message, _Order):
                tasks.create_task(answer(pools[message.pool], message))
            else:
                pools[message[0]].unpin(message[1])
