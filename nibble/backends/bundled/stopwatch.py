"""Where the learner's time goes between one update and the next."""

import time

ACTIVITIES = ("learn", "wait", "publish", "save")


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._activity = "wait"
        self._since: float | None = None

    def start(self) -> None:
        """Once everything has loaded. Further calls change nothing."""
        self._since = self._since or time.monotonic()

    def switch(self, activity: str) -> None:
        if self._since is not None:
            now = time.monotonic()
            self._seconds[self._activity] += now - self._since
            self._activity, self._since = activity, now

    def lap(self) -> dict[str, float]:
        self.switch("wait")
        seconds, self._seconds = self._seconds, dict.fromkeys(ACTIVITIES, 0.0)
        return {"seconds": sum(seconds.values())} | {
            f"{name}_seconds": value for name, value in seconds.items()
        }
