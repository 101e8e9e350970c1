"""Raises an alarm when a run has stopped writing. This is a heuristic, based on the gaps between commits."""

from collections import deque
from dataclasses import replace

from nibble.detect.alarms import Alarm, AlarmKind
from nibble.detect.scopes import RUN

_FAR_LONGER = 10  # a silence lasts this many times the longest recent gap between commits
_RECENT = 100  # gaps that are remembered
_ENOUGH = 5  # gaps that must be seen before any can be a silence


class SilenceWatch:
    """Watches the commits of one session, so that the time between a stop and a resume never counts as silence."""

    def __init__(self, shortest: float, start: float, entry: int) -> None:
        """Takes the shortest gap in seconds that may raise an alarm, and the session's first Unix time and entry."""
        self.alarms: list[Alarm] = []
        self._shortest, self._last, self._entry = shortest, start, entry
        self._gaps: deque[float] = deque(maxlen=_RECENT)

    def commit(self, time: float, entry: int, step: int) -> None:
        if alarm := self.at(time, step):
            self.alarms.append(replace(alarm, active=False, until_step=step))
        self._gaps.append(time - self._last)  # a silence counts too, so that a regular long pause alarms only once
        self._last, self._entry = time, entry

    def at(self, time: float, step: int) -> Alarm | None:
        """Returns the alarm that is due if nothing is committed before the Unix time `time`, or None."""
        gap = time - self._last
        if gap <= self._shortest or len(self._gaps) < _ENOUGH or gap <= _FAR_LONGER * max(self._gaps):
            return None
        cause = f"silence: no record for {gap:,.0f} s, where the longest recent gap was {max(self._gaps):,.1f} s"
        return Alarm(step, RUN, step, None, cause, AlarmKind.SILENCE.value, self._entry)
