"""Measures where the time goes between one update and the next, for the `steps` table."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

_LEARNER = ("learn", "publish", "save")  # with the learner's waiting, these add up to the whole
_ALONGSIDE = ("generate", "grade")


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys((*_LEARNER, "wait", *_ALONGSIDE), 0.0)
        self._under_way: Counter[str] = Counter()
        self._since: float | None = None

    def start(self) -> None:
        """Starts the clock once the workers have loaded. Further calls change nothing."""
        self._since = self._since or time.monotonic()

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Counts the block's time toward an activity. Time in which several such blocks are open counts once."""
        self._add_elapsed()
        self._under_way[activity] += 1
        try:
            yield
        finally:
            self._add_elapsed()
            self._under_way[activity] -= 1

    def lap(self) -> dict[str, float]:
        """Returns the seconds since the last lap, in all and by activity."""
        self._add_elapsed()
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        total = sum(seconds[name] for name in (*_LEARNER, "wait"))
        return {"seconds": total} | {f"{name}_seconds": value for name, value in seconds.items()}

    def _add_elapsed(self) -> None:
        if self._since is not None:
            now = time.monotonic()
            learner = next((name for name in _LEARNER if self._under_way[name]), "wait")
            for name in (learner, *(name for name in _ALONGSIDE if self._under_way[name])):
                self._seconds[name] += now - self._since
            self._since = now
