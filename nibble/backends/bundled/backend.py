"""The bundled trainer as a backend. The user's process loads this, so the trainer itself is imported late."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nibble.backends.bundled.placement import placing
from nibble.backends.bundled.placement.plan import Plan
from nibble.backends.inputs.models import Model
from nibble.backends.inputs.sources import Problems
from nibble.backends.machine import Machine
from nibble.backends.protocol import Backend, Ended, Session
from nibble.backends.settings.sections import Settings

if TYPE_CHECKING:
    from nibble.backends.bundled.driver.main import Driver
    from nibble.backends.job import Job


class Bundled(Backend):
    honours = None
    _driver: "Driver | None" = None

    def check(self, job: "Job") -> Iterable[str]:
        from nibble.backends.bundled.driver.main import Driver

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
