"""Decides when a worker that has work has gone too long with no sign of progress. Its caller gives it the time."""

from collections.abc import Mapping

START_SECONDS = 3600.0  # for a worker to come up, which may mean downloading a model and compiling kernels

_LONGEST_TICK = 5.0  # a longer gap means that the orchestrator did not run either, as when a whole job is suspended
_SLOW_DISK = 2e7  # bytes a second


def seconds_to_move(size: float) -> float:
    """Returns how long a slow disk needs for this many bytes. A worker reports no progress while it moves weights."""
    return size / _SLOW_DISK


class Watchdog:
    def __init__(self, now: float) -> None:
        self._checked = now
        self._silent: dict[int, float] = {}  # seconds, by worker

    def heard(self, worker: int) -> None:
        self._silent.pop(worker, None)

    def overdue(self, now: float, limits: Mapping[int, float]) -> list[int]:
        """Advances the clock to `now`, and returns the workers that have been silent for too long.

        `limits` has the seconds allowed for each worker that has work. A worker that is returned starts again from 0.
        """
        passed, self._checked = min(now - self._checked, _LONGEST_TICK), now
        self._silent = {worker: self._silent.get(worker, -passed) + passed for worker in limits}
        late = [worker for worker, seconds in self._silent.items() if seconds > limits[worker]]
        for worker in late:
            self.heard(worker)
        return late
