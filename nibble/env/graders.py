"""A pool of grader processes, which can be killed, so that no reward can hang or crash a run."""

import queue
import threading
from collections.abc import Callable
from pathlib import Path

from nibble.core.children import Child
from nibble.core.outcomes import Fault, Outcome
from nibble.env.datasets import Row
from nibble.env.grades import Grade, Lost, attribute
from nibble.env.rewards import RewardError
from nibble.env.shipping import Parcel

_LOAD_SECONDS = 300.0  # a reward may import or load something large; `timeout` measures grading alone
_POLL_SECONDS = 0.2  # how soon a death shows when the reward's own children keep its connection open
_ENV = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Grader:
    """One process that holds the reward. It is started again after it is lost."""

    def __init__(self, parcel: Parcel, log: Path) -> None:
        self._parcel, self._log = parcel, log
        self._child: Child | None = None
        self._closed = False
        self._lock = threading.Lock()

    def start(self) -> Child:
        with self._lock:
            if self._closed:
                raise RewardError("the run has ended")
            if self._child is not None:
                return self._child
            child = self._child = Child("nibble.env.grader_process:main", log=self._log, env=_ENV)
        child.send(self._parcel)
        reply = self._reply(child, _LOAD_SECONDS)
        if reply is not None:
            self.discard()
            raise RewardError(f"cannot be loaded in a grader process: {getattr(reply, 'cause', reply)}")
        return child

    def attempt(self, answer: str, row: Row, timeout: float) -> Grade | Lost:
        try:
            child = self.start()
        except (RewardError, OSError) as error:
            return Grade(Outcome.GRADER_ERROR, Fault.INFRASTRUCTURE, error=f"the reward {error}")
        child.send((answer, row))
        reply = self._reply(child, timeout)
        assert isinstance(reply, Grade | Lost)
        return reply

    def discard(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child is not None:
            child.kill()

    def close(self) -> None:
        self._closed = True
        self.discard()

    def _reply(self, child: Child, timeout: float) -> object:
        try:
            while timeout > 0 and child.alive() and not child.connection.poll(min(timeout, _POLL_SECONDS)):
                timeout -= _POLL_SECONDS
            if child.connection.poll():
                return child.connection.recv()
            timed_out = child.alive()
        except (EOFError, OSError):
            timed_out = False
        self.discard()
        return Lost(timed_out, "grading ran out of time" if timed_out else f"the grader {child.wait()}")


class GraderPool:
    def __init__(self, parcel: Parcel, *, workers: int, timeout: float, log: Path) -> None:
        self._timeout = timeout
        self._tasks: queue.SimpleQueue[tuple[str, Row, Callable[[Grade], None]] | None] = queue.SimpleQueue()
        self._known_good: tuple[str, Row] | None = None
        self._closed = False
        self._graders = [Grader(parcel, log) for _ in range(workers)]
        self._threads = [threading.Thread(target=self._work, args=(g,), daemon=True) for g in self._graders]
        for thread in self._threads:
            thread.start()

    def submit(self, answer: str, row: Row, deliver: Callable[[Grade], None]) -> None:
        """Returns at once. `deliver` is called from another thread."""
        self._tasks.put((answer, row, deliver))

    def close(self) -> None:
        """Kills the graders. What they had not delivered is never delivered."""
        self._closed = True
        for grader in self._graders:
            self._tasks.put(None)
            grader.close()
        for thread in self._threads:
            thread.join()

    def _work(self, grader: Grader) -> None:
        while (task := self._tasks.get()) is not None and not self._closed:
            answer, row, deliver = task
            grade = self._grade(grader, answer, row)
            if not self._closed:
                deliver(grade)

    def _grade(self, grader: Grader, answer: str, row: Row) -> Grade:
        first = grader.attempt(answer, row, self._timeout)
        if isinstance(first, Grade):
            if first.reward is not None:
                self._known_good = answer, row
            return first
        # Until some answer has been graded, the row's own reference is the likeliest to work.
        known_good = self._known_good or ("" if row.reference is None else str(row.reference), row)
        control = grader.attempt(*known_good, self._timeout)
        return attribute(first, control, grader.attempt(answer, row, self._timeout))
