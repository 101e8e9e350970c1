"""Where the time goes between one update and the next."""

import time

ACTIVITIES = ("learn", "wait", "publish", "save")  # the learner's, which add up to the whole
_BESIDE = ("generate", "grade")  # these go on meanwhile


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._beside, self._under_way = dict.fromkeys(_BESIDE, 0.0), set[str]()
        self._activity = "wait"
        self._since: float | None = None

    def start(self) -> None:
        """Once everything has loaded. Further calls change nothing."""
        self._since = self._since or time.monotonic()

    def switch(self, activity: str) -> None:
        if self._since is not None:
            now = time.monotonic()
            self._seconds[self._activity] += now - self._since
            for name in self._under_way:
                self._beside[name] += now - self._since
            self._activity, self._since = activity, now

    def under_way(self, **busy: bool) -> None:
        self.switch(self._activity)
        self._under_way = {name for name in _BESIDE if busy[name]}

    def lap(self) -> dict[str, float]:
        self.switch("wait")
        seconds, self._seconds = self._seconds, dict.fromkeys(ACTIVITIES, 0.0)
        beside, self._beside = self._beside, dict.fromkeys(_BESIDE, 0.0)
        return {"seconds": sum(seconds.values())} | {
            f"{name}_seconds": value for name, value in (seconds | beside).items()
        }
