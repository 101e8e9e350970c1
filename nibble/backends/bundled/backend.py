"""The bundled trainer as a backend. The user's process loads this, so the trainer itself is imported late."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nibble.backends.protocol import Backend, Ended, Session

if TYPE_CHECKING:
    from nibble.backends.bundled.driver import Driver
    from nibble.backends.job import Job


class Bundled(Backend):
    honours = None
    _driver: "Driver | None" = None

    def check(self, job: "Job") -> Iterable[str]:
        from nibble.backends.bundled.driver import Driver

        self._driver = Driver(job)
        return self._driver.check()

    def train(self, job: "Job", session: Session) -> Ended:
        assert self._driver is not None
        return self._driver.train(session)

    def close(self, job: "Job") -> None:
        if self._driver:
            self._driver.close()
