"""Notices a run that has stopped writing. A rule of thumb, from the times of its commits."""

from collections import deque
from dataclasses import replace

from nibble.detect.alarms import Alarm, AlarmKind
from nibble.detect.scopes import RUN

_FAR_LONGER = 10  # times the longest recent gap
_RECENT = 100  # gaps
_ENOUGH = 5  # gaps, before any is unusual


class Silence:
    """For one session: the time between a stop and a resume is no silence."""

    def __init__(self, shortest: float, start: float, entry: int) -> None:
        """Times are in seconds."""
        self.alarms: list[Alarm] = []
        self._shortest, self._last, self._entry = shortest, start, entry
        self._gaps: deque[float] = deque(maxlen=_RECENT)

    def commit(self, time: float, entry: int, step: int) -> None:
        if alarm := self.at(time, step):
            self.alarms.append(replace(alarm, active=False, until_step=step))
        self._gaps.append(time - self._last)  # even a silence: if it comes again soon, it is the run's habit
        self._last, self._entry = time, entry

    def at(self, time: float, step: int) -> Alarm | None:
        """The alarm, if nothing has come by `time`."""
        gap = time - self._last
        if gap <= self._shortest or len(self._gaps) < _ENOUGH or gap <= _FAR_LONGER * max(self._gaps):
            return None
        cause = f"silence: no record for {gap:,.0f} s, where the longest recent gap was {max(self._gaps):,.1f} s"
        return Alarm(step, RUN, step, None, cause, AlarmKind.SILENCE.value, self._entry)
