"""Writes imported logs into a new ledger. If the import fails, no partial ledger is left."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from nibble.audit.importers import formats
from nibble.audit.importers.log import ImportedRollout, Log, LogError
from nibble.audit.importers.suspects import SuspectCounts, describe, suspicion
from nibble.core.endings import RecordError
from nibble.core.errors import ConfigError
from nibble.core.fingerprint import config_fingerprint, env_fingerprint
from nibble.core.ledger import disk
from nibble.core.ledger.layout import LEDGER
from nibble.core.open_run import OpenRequest, check_free
from nibble.core.recorder import LedgerRecorder
from nibble.core.tables import Unreadable
from nibble.core.terminal import one_line

_SHOWN = 10  # the most unreadable rows that the summary lists


@dataclass
class Imported:
    path: str
    format: str
    files: dict[str, str]  # each log file's SHA-256, by its name
    rollouts: int = 0
    mean_reward: float | None = None  # the mean of the rewards as the log gave them
    suspects: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)

    def __str__(self) -> str:
        mean = "no rewards" if self.mean_reward is None else f"mean reward {self.mean_reward:.4f}"
        more = len(self.unreadable) - _SHOWN
        lines = [
            f"Imported {self.rollouts:,} rollouts ({self.format}, {mean}) into {self.path}.",
            *(f"suspect: {suspect}" for suspect in self.suspects),
            *(f"not read: {place}" for place in self.unreadable[:_SHOWN]),
            *([f"and {more:,} more; all are in the table `events`"] if more > 0 else []),
            *(["No outcome was changed. The column `suspect` marks the rollouts."] if self.suspects else []),
        ]
        return "\n".join(map(one_line, lines))


def import_logs(source: Path, out: Path, kind: str | None = None, columns: Mapping[str, str] | None = None) -> Imported:
    source, out, columns = source.expanduser().absolute(), out.expanduser().absolute(), columns or {}
    if taken := check_free(out):
        raise ConfigError(f"--out: {taken.partition(', or go on')[0]}")
    try:
        paths = formats.find_logs(source)
        kinds = {kind or formats.recognise(path, bool(columns)) for path in paths}
        if len(kinds) > 1:
            raise LogError(
                f"{source} holds logs of several formats ({', '.join(sorted(kinds))}); import each by itself"
            )
        [kind] = kinds
        logs = {path: formats.read(path, kind, columns) for path in paths}
        base = source if source.is_dir() else source.parent
        files = {file.relative_to(base).as_posix(): disk.digest(file) for p in paths for file in (p, *logs[p].also)}
        result = Imported(str(out), kind, files)
        config = {"imported": {"format": kind, "files": files, "columns": dict(columns)}, **logs[paths[0]].about}
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".nibble-", dir=out.parent) as scratch:
            request = OpenRequest(Path(scratch), config_fingerprint(config), env_fingerprint(), imported=True)
            with LedgerRecorder(request) as recorder:
                _record(recorder, [(path.relative_to(base).as_posix(), log) for path, log in logs.items()], result)
            out.mkdir(exist_ok=True)
            Path(scratch, LEDGER).rename(out / LEDGER)
    except OSError as error:
        raise LogError(f"cannot import {error.filename or source}: {error.strerror}") from None
    return result


def _record(recorder: LedgerRecorder, logs: Sequence[tuple[str, Log]], result: Imported) -> None:
    whole, notes = SuspectCounts(), list[str]()
    for name, log in logs:
        counts = SuspectCounts()
        for row in log.rows:
            if isinstance(row, ImportedRollout):
                row = _log(recorder, row, name if len(logs) > 1 and log.about else None)
            if isinstance(row, Unreadable):
                result.unreadable.append(f"{row.place}: {row.cause}")
                recorder.event("unreadable", message=result.unreadable[-1], row=row.text[:1_000_000])
                continue
            counts.add(row.fields)
            whole.add(row.fields)
        notes += counts.contradictions(log.claims, name)
        notes += [f"{name} has the status {log.unfinished!r}, so it may lack rollouts"] if log.unfinished else []
    result.rollouts = whole.groups.total()
    if not result.rollouts:
        first = f" ({result.unreadable[0]})" if result.unreadable else ""
        raise LogError(f"no rollout could be read{first}; see --format and --column")
    result.mean_reward = sum(whole.rewards) / len(whole.rewards) if whole.rewards else None
    result.suspects = [describe(cause, found, result.rollouts) for cause, found in whole.suspects.items()] + notes
    for suspect in result.suspects:
        recorder.event("suspect", message=suspect)


def _log(recorder: LedgerRecorder, row: ImportedRollout, within: str | None) -> ImportedRollout | Unreadable:
    """Records one imported rollout, and returns it as recorded, or an `Unreadable` if the recorder refuses it.

    A row with no group is grouped by its prompt. Otherwise `within`, the name of the row's log file, is prefixed to the
    group if given, to keep the groups of different files apart.
    """
    fields: dict[str, Any] = row.fields | {"source": row.place}
    if fields.get("group") is None and fields.get("prompt") is not None:
        fields["group"] = int(sha256(repr(fields["prompt"]).encode(errors="replace")).hexdigest()[:12], 16)
    elif within:
        fields["group"] = f"{within}:{fields.get('group')}"
    fields["suspect"] = suspicion(fields)
    try:
        (recorder.log_eval if row.evaluation else recorder.log)(**fields)
    except RecordError as error:
        return Unreadable(row.place, str(error), json.dumps(row.fields, default=str))
    return ImportedRollout(row.place, fields, row.evaluation)
