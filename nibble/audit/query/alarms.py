"""Alarms for a reader: as tables for SQL, and as `nibble monitor` follows or replays them."""

import dataclasses
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING

import pyarrow as pa

from nibble.core.ledger.reader import Reader
from nibble.detect import Alarm
from nibble.detect.alarm_reader import AlarmReader
from nibble.detect.announcements import Announcer
from nibble.detect.monitor import follow
from nibble.detect.webhook import Webhook

if TYPE_CHECKING:
    from nibble.api.run import Run

_WEBHOOK_SECONDS = 30.0

_WHERE = {"step": pa.int64(), "scope": pa.string(), "since_step": pa.int64()}
_WHAT = {"cause": pa.string(), "kind": pa.string()}
_DAMAGE = dict.fromkeys(("until_step", "updates", "rollouts", "failed"), pa.int64()) | {"checkpoint": pa.string()}
_WHEN = {"time": pa.timestamp("us", "UTC")}
DERIVED = {
    "alarms": _WHERE | {"posterior": pa.float64()} | _WHAT | {"active": pa.bool_()} | _DAMAGE | _WHEN,
    "warnings": _WHERE | _WHAT | _WHEN,
}


def alarm_table(name: str, run: str, reader: Reader | None) -> pa.Table:
    """Computed afresh from the ledger. With no reader, just the columns."""
    rows = []
    if reader is not None:
        replay = AlarmReader(reader, text=name == "warnings")
        replay.catch_up()
        for alarm in replay.alarms() if name == "alarms" else replay.warnings():
            time = datetime.fromisoformat(reader.history.entries[alarm.entry].time)
            rows.append(dataclasses.asdict(alarm) | {"run": run, "time": time})
    return pa.Table.from_pylist(rows, pa.schema(({"run": pa.string()} if run else {}) | DERIVED[name]))


def monitor(run: "Run", instead: Mapping[str, float], webhook: str | None, show: Callable[[str], None]) -> list[Alarm]:
    """Shows each alarm and warning as it comes, and gives them all once the run has ended. Writes nothing."""
    run._verified("monitored")
    replay, announcer = AlarmReader(Reader(run._location.ledger), instead=instead), Announcer()
    hook = Webhook(webhook, run.path.name, None, show) if webhook else None

    def tell(found: list[Alarm]) -> None:
        for announcement in announcer.new(found):
            show(str(announcement))
            if hook:
                hook.post(announcement)

    follow(replay, run._alive, tell)
    if hook:
        hook.close(_WEBHOOK_SECONDS)
    return replay.alarms() + replay.warnings()
