"""The bundled trainer as a backend. The user's process loads this, so the trainer itself is imported late."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nibble.backends.protocol import Backend, Ended, Session
from nibble.config.environments import Problems
from nibble.config.machine import Machine
from nibble.config.models import Model
from nibble.config.settings import Settings
from nibble.trainer.placement import placing
from nibble.trainer.placement.plan import Plan

if TYPE_CHECKING:
    from nibble.api.prepare import Job
    from nibble.trainer.orchestrator.main import Driver


class Bundled(Backend):
    honours = None
    _driver: "Driver | None" = None

    def check(self, job: "Job") -> Iterable[str]:
        from nibble.trainer.orchestrator.main import Driver

        self._driver = Driver(job)
        return self._driver.check()

    def train(self, job: "Job", session: Session) -> Ended:
        assert self._driver is not None
        return self._driver.train(session)

    def close(self, job: "Job") -> None:
        if self._driver:
            self._driver.close()

    def _hardware(self, given: Settings, problems: Problems) -> Machine:
        return placing.find_hardware(given, problems)

    def _placed(
        self, settings: Settings, model: Model | None, machine: Machine, turns: bool, problems: Problems
    ) -> tuple[Settings, Plan | None]:
        plan = placing.place(settings, model, machine, placing.find_software(settings), turns, problems)
        return placing.following(settings, plan) if plan else settings, plan
