"""Loads a verified run once, so that its summary and its HTML report agree even if the run is still being written."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from nibble.audit.query.sql import database
from nibble.audit.stored_run import StoredRun
from nibble.audit.verify.fingerprints import read_config
from nibble.audit.verify.verdict import Verdict, verdict_of
from nibble.core.ledger.reader import Reader
from nibble.detect.alarm_reader import AlarmReader

_READS_TEXT = 20_000  # answers are searched for reward hacking only in runs of up to this many rollouts
_FACTS = """create temp table facts as select id, step, group_id::varchar as group_id, env, host, outcome, fault,
    reward, reported_reward, advantage, trained, reason, staleness, completion_tokens, error_class, time
    from rollouts;
    create temp table steps as from memory.main.steps"""  # this hides the view, so files are scanned once


@dataclass(frozen=True)
class ReportData:
    path: Path
    config: dict[str, Any]
    reader: Reader
    verdict: Verdict
    alarm_reader: AlarmReader
    read_text: bool
    db: duckdb.DuckDBPyConnection  # with the table `facts`: `rollouts` without its text

    def rows(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = self.db.sql(query, params=parameters or None).to_arrow_table().to_pylist()
        return found


@contextlib.contextmanager
def load_report_data(run: StoredRun, *, warnings: bool = False) -> Iterator[ReportData]:
    """Verifies a run and yields the data for its report. Raises LedgerError if the run is damaged.

    If `warnings` is true and the run has at most `_READS_TEXT` rollouts, its answers are searched for reward hacking.
    """
    reader, sealed = run._inspected("reported on", deep=False)
    verdict = verdict_of(reader, sealed=sealed, problems=[])
    alarm_reader = AlarmReader(reader, text=(read_text := warnings and verdict.rollouts <= _READS_TEXT))
    with database(reader, "rollouts steps evals events", rollout_text=False) as db:
        with ThreadPoolExecutor(1) as beside:  # DuckDB lets go of the interpreter's lock
            loading = beside.submit(db.execute, _FACTS)
            alarm_reader.catch_up()
            loading.result()
        yield ReportData(run.path, read_config(reader), reader, verdict, alarm_reader, read_text, db)
