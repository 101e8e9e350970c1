"""What a trainer must do to run under `nibble.train`, and what it is given. docs/backends.md is the manual."""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from nibble.core.logs import log

if TYPE_CHECKING:
    from nibble.config.settings import Settings
    from nibble.core.recorder import LedgerRecorder
    from nibble.env.datasets.rows import Row
    from nibble.env.grades import Grade
    from nibble.env.workers.graders import Graders
    from nibble.trainer.job import Job
    from nibble.trainer.shutdown import Ended, Shutdown


class Backend:
    """A trainer. `problems` is called in the user's process, and the other methods, in order, in the run's own."""

    # The settings that it acts on, by dotted name or by section, with `tools`, `env`, `envs` and `resume`.
    # nibble refuses any other that the user gives. None means all of them.
    honours: ClassVar[Collection[str] | None] = ()
    fixed: ClassVar[Mapping[str, Any]] = {}  # values that always hold with it, whatever nibble's defaults are

    def problems(self, settings: "Settings") -> Iterable[tuple[str, str]]:
        """Yields each field that cannot work, with the cause and the fix. It must be quick, and import little."""
        return ()

    def check(self, job: "Job") -> Iterable[str]:
        """Makes slower checks before anything is created. Returns warnings, or raises `ConfigError`."""
        return ()

    def train(self, job: "Job", session: "Session") -> "Ended | None":
        """Returns when all updates are made, or at a checkpoint once `session.stopping`. An exception fails the run."""
        raise NotImplementedError

    def close(self, job: "Job") -> None:
        """Frees what the backend holds. It is called after the ledger is sealed, or after the job is refused."""


class Session:
    """What nibble lends a backend while it trains: the open ledger, the graders, and the user's request to stop."""

    def __init__(self, job: "Job", recorder: "LedgerRecorder", shutdown: "Shutdown") -> None:
        self.recorder = recorder
        self.shutdown = shutdown
        self._job = job
        self._graders: Graders | None = None

    @property
    def stopping(self) -> bool:
        """Whether the backend should save a checkpoint and return."""
        return self.shutdown.ending is not None

    def say(self, line: str) -> None:
        """Shows the user a warning, whether or not they are watching the run."""
        log.warning(line)

    def grade(self, groups: Sequence[tuple["Row", Sequence[str]]]) -> list[list["Grade"]]:
        """Scores each row's answers as the bundled trainer does: in other processes, and with faults attributed."""
        from nibble.env.grades import with_floor
        from nibble.env.workers.graders import Graders
        from nibble.env.workers.tasks import GradingTask

        job, grouped = self._job, self._job.environments[None].grouped
        graders = self._graders = self._graders or Graders(job.code, job.grader_limits, job.out / "logs/graders.log")

        async def grade_group(row: "Row", answers: Sequence[str]) -> list["Grade"]:
            parts = [tuple(answers)] if grouped else [(answer,) for answer in answers]
            found = await asyncio.gather(*(graders.grade(GradingTask(None, row, p), grouped=grouped) for p in parts))
            return with_floor([grade for part in found for grade in part])

        async def grade_all() -> list[list["Grade"]]:
            return await asyncio.gather(*(grade_group(*group) for group in groups))

        return graders.wait(grade_all())

    def _close(self) -> None:
        if self._graders:
            self._graders.close()
