"""Decides whether a process that died is started again. Engines, learners, graders and the monitor share the rule."""

from collections import Counter
from collections.abc import Hashable

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 60.0  # seconds


class RestartPolicy:
    """Counts how often each process has failed in a row, with no useful work in between."""

    def __init__(self, limit: int | None = 3) -> None:
        """Allows `limit` restarts in a row for each process, or any number if it is None."""
        self._limit = limit
        self._failures: Counter[Hashable] = Counter()

    def record_failure(self, process: Hashable = None) -> bool:
        """Counts one more failure of `process`, which is any key that names it. Returns whether it may start again."""
        self._failures[process] += 1
        return self._limit is None or self._failures[process] <= self._limit

    def record_progress(self, process: Hashable = None) -> None:
        """Forgets the failures of a process that has shown that it works."""
        self._failures.pop(process, None)

    def failures(self, process: Hashable = None) -> int:
        return self._failures[process]

    def delay(self, process: Hashable = None) -> float:
        """Returns the seconds to wait before restarting `process`. They double with each failure in a row, up to 60."""
        return min(_FIRST_DELAY * 2.0 ** min(self._failures[process] - 1, 16), _LONGEST_DELAY)
