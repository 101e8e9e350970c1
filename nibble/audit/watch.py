"""Live progress, a line an update, read from the ledger so that it works from any process."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nibble.audit.follow import Follower, News
from nibble.audit.report import Evaluation, duration, number, setting
from nibble.core.terminal import plain
from nibble.detect import Alarm
from nibble.detect.replay import Notices, Replay

if TYPE_CHECKING:
    from nibble.audit.run import Run

_SHOWN_EVENTS = ("warning", "paused", "unpaused", "replaced")
_POLL_SECONDS = 0.25
_PACE_UPDATES = 10  # the time left is estimated from this many recent updates


def watch(run: "Run", alive: Callable[[], bool], *, notices: bool = True) -> None:
    """Prints what the run has done so far and then follows it, until it has ended."""
    follower, progress = Follower(run), Progress(setting(run.config, "schedule", "updates"))
    replay, said = Replay(follower.reader), Notices()
    print(f"watching {plain(str(run.path))}", flush=True)
    while True:
        writing = alive()  # asked first, so that the last poll sees all that a writer left
        news = follower.poll()
        told: list[tuple[Alarm, bool]] = []
        if notices:
            replay.catch_up()
            told += said.new(replay.alarms(time.time() if writing else None) + replay.warnings())
        for line in progress.lines(news if notices else replace(news, events=[]), told):
            print(plain(line), flush=True)
        if news.status != "open":
            print(plain(news.status + (f": {news.reason}" if news.reason else "")), flush=True)
            return
        if not writing:
            print("cut off: the run is not sealed, and nothing is writing to it", flush=True)
            return
        time.sleep(_POLL_SECONDS)


class Progress:
    def __init__(self, updates: object) -> None:
        self._updates = updates if isinstance(updates, int) else None
        self._seconds: deque[float] = deque(maxlen=_PACE_UPDATES)

    def lines(self, news: News, alarms: list[tuple[Alarm, bool]]) -> Iterator[str]:
        shown = [event for event in news.events if event["kind"] in _SHOWN_EVENTS]
        rows = [(event["step"] or 0, 0, f"{event['kind']}: {event['message']}") for event in shown]
        rows += [(row["step"], 1, self._update(row)) for row in news.steps]
        rows += [
            (a.until_step or 0, 2, a.recovery()) if ended else (a.step, 2, str(a)) for a, ended in alarms
        ]
        rows += [(row["step"], 3, f"accuracy {Evaluation.from_row(row)}") for row in news.evals]
        return (line for *_, line in sorted(rows, key=lambda row: row[:2]))

    def _update(self, row: Mapping[str, Any]) -> str:
        step, seconds = row["step"], number(row.get("seconds")) or 0.0
        self._seconds.append(seconds)
        total = f"/{self._updates}" if self._updates else ""
        parts = [f"update {step:>{len(total) - 1 if total else 1}}{total}"]
        shown = {"reward": "reward {:.3f}", "answer_tokens": "length {:.0f}", "staleness": "stale {:.1f}"}
        if "trained_tokens" not in row:  # a recorded loop, whose metrics are its own
            shown = {
                name: name.replace("{", "").replace("}", "") + " {:.4g}"
                for name in row
                if name not in ("step", "seconds")
            }
        parts += [
            form.format(value) for name, form in shown.items() if (value := number(row.get(name))) is not None
        ]
        if (tokens := number(row.get("trained_tokens"))) and seconds:
            parts.append(f"{tokens / seconds:,.0f} tok/s")
        parts.append(f"{seconds:.1f}s")
        if self._updates and step < self._updates:
            parts.append(f"{duration(statistics.median(self._seconds) * (self._updates - step))} left")
        by_env = {
            name.removeprefix("reward/"): number(value)
            for name, value in row.items()
            if name.startswith("reward/")
        }
        if "trained_tokens" in row:
            parts += [f"{name} {value:.2f}" for name, value in by_env.items() if value is not None]
        if failed := number(row.get("failed_rollouts")):
            parts.append(f"{failed:.0f} failed")
        return "  ".join(parts)
