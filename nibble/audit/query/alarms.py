"""Builds the SQL tables `alarms` and `warnings`, which are not stored but computed from the ledger."""

import dataclasses
from datetime import datetime

import pyarrow as pa

from nibble.core.ledger.reader import Reader
from nibble.detect.alarm_reader import AlarmReader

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
