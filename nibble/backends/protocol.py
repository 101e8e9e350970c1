"""What a trainer must do to run under `nibble.train`, and what it is given. docs/backends.md is the manual."""

import asyncio
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from nibble.config.machine import Machine, this_machine
from nibble.core.outcomes import floor

if TYPE_CHECKING:
    from nibble.api.prepare import Job
    from nibble.config.environments import Problems
    from nibble.config.models import Model
    from nibble.config.settings import Settings
    from nibble.core.recorder import LedgerRecorder
    from nibble.env.datasets.rows import Row
    from nibble.env.grades import Grade
    from nibble.env.workers.graders import Graders
    from nibble.trainer.placement.plan import Plan


@dataclass(frozen=True)
class Said:
    """A warning or an alarm, which the user should see whether or not they watch."""

    line: str


@dataclass(frozen=True)
class Stop:
    reason: str
    asked: bool = True  # a second request gives up the checkpoint


@dataclass(frozen=True)
class Ended:
    status: Literal["finished", "stopped", "failed"]
    reason: str | None = None
    early: bool = False  # it stopped although nobody asked


class Backend:
    """`problems` is called in the user's process. The other methods are called in order, in one of the run's own."""

    # The settings that it acts on, by dotted name or by section, with `tools`, `env`, `envs` and `resume`.
    # nibble refuses any other that the user gives. None is all of them.
    honours: ClassVar[Collection[str] | None] = ()
    fixed: ClassVar[Mapping[str, Any]] = {}  # values that always hold with it, whatever nibble's defaults are

    def problems(self, settings: "Settings") -> Iterable[tuple[str, str]]:
        """Each a field, and its cause with the fix. It must be quick, and import nothing heavy."""
        return ()

    def check(self, job: "Job") -> Iterable[str]:
        """Before anything is created. Gives warnings, or raises `ConfigError`."""
        return ()

    def train(self, job: "Job", session: "Session") -> Ended | None:
        """Returns when all updates are made, or at a checkpoint once `session.stopping`. An exception fails the run."""
        raise NotImplementedError

    def close(self, job: "Job") -> None:
        """After the seal, or after a refusal."""

    # Only the bundled trainer spreads over devices and machines, so these two are not offered to others.

    def _hardware(self, given: "Settings", problems: "Problems") -> Machine:
        return this_machine()

    def _placed(
        self, settings: "Settings", model: "Model | None", machine: Machine, turns: bool, problems: "Problems"
    ) -> "tuple[Settings, Plan | None]":
        return settings, None


class Session:
    recorder: "LedgerRecorder"

    def __init__(self, job: "Job", say: Callable[[str], None]) -> None:
        self._say = say
        self._stop: Stop | None = None
        self._job, self._mutex = job, threading.RLock()
        self._heard: list[Stop | Said] = []
        self._listener: Callable[[Stop | Said], None] = self._heard.append
        self._graders: Graders | None = None

    @property
    def stopping(self) -> bool:
        return self._stop is not None

    def say(self, line: str) -> None:
        """Tells the user, whether or not they watch."""
        self._say(line)

    def grade(self, groups: Sequence[tuple["Row", Sequence[str]]]) -> list[list["Grade"]]:
        """Scores each row's answers as the bundled trainer does: in other processes, and with faults attributed."""
        from nibble.env.workers.graders import Graders
        from nibble.env.workers.tasks import GradingTask

        job, grouped = self._job, self._job.sources[None].grouped
        graders = self._graders = self._graders or Graders(job.code, job.allowance, job.out / "logs" / "graders.log")

        async def one(row: "Row", answers: Sequence[str]) -> list["Grade"]:
            parts = [tuple(answers)] if grouped else [(answer,) for answer in answers]
            found = await asyncio.gather(
                *(graders.grade(GradingTask(None, row, part), grouped=grouped) for part in parts)
            )
            grades = [grade for part in found for grade in part]
            lowest = floor([grade.reward for grade in grades])
            return [replace(g, reward=lowest) if g.fault == "model" and g.reward is None else g for g in grades]

        async def every() -> list[list["Grade"]]:
            return await asyncio.gather(*(one(*group) for group in groups))

        return graders.wait(every())

    def _tell(self, news: Stop | Said) -> None:
        with self._mutex:
            self._stop = news if isinstance(news, Stop) else self._stop
            self._listener(news)

    def _listen(self, listener: Callable[[Stop | Said], None]) -> None:
        """It hears of each request to stop and each of the monitor's lines, earlier ones first, on any thread."""
        with self._mutex:
            self._listener = listener
            for news in self._heard:
                listener(news)

    def _close(self) -> None:
        if self._graders:
            self._graders.close()
