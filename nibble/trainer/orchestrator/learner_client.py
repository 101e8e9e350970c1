"""The orchestrator's end of the connection to the learner: it sends one command at a time, and awaits the reply."""

import asyncio
from collections.abc import Callable

from nibble.core.errors import RunError
from nibble.trainer import messages as m
from nibble.trainer.orchestrator.stopwatch import Stopwatch

_ACTIVITIES = {m.Update: "learn", m.PublishWeights: "publish", m.Save: "save", m.Snapshot: "save"}

Reply = m.Updated | m.WeightsPublished | m.Ready


class LearnerLostError(RunError):
    """The learner died, or was left waiting for a process that did, so a new one may do better."""

    def __init__(self, reason: str, out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.out_of_memory = out_of_memory


class LearnerClient:
    def __init__(self, send: Callable[[m.Command], None], stopwatch: Stopwatch) -> None:
        self.started = False  # it has loaded the model and is ready for commands
        self.command: m.Command | None = None  # the one that it is carrying out
        self.on_gradient_step: Callable[[dict[str, float]], None] | None = None
        self._send, self._stopwatch = send, stopwatch
        self._reply: asyncio.Future[Reply] | None = None

    async def update(self, command: m.Update) -> m.Updated:
        reply = await self.call(command)
        assert isinstance(reply, m.Updated)
        return reply

    async def call(self, command: m.Command) -> Reply:
        """Sends a command and returns the learner's reply. If the learner dies, the calling task is cancelled."""
        self.command, self._reply = command, asyncio.get_running_loop().create_future()
        self._send(command)
        with self._stopwatch.timing(_ACTIVITIES.get(type(command), "wait")):
            return await self._reply

    def receive(self, reply: Reply) -> None:
        self.started, self.command = True, None
        if self._reply and not self._reply.cancelled():
            self._reply.set_result(reply)
