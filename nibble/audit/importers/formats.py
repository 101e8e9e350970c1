"""Finds the log files under a path, recognises their format, and picks the reader for it."""

import re
from collections.abc import Mapping
from pathlib import Path

from nibble.audit.importers import dumps, inspect, table, verifiers
from nibble.audit.importers.log import Log, LogError, objects
from nibble.core.tables import TABLE_SUFFIXES, file_type, json_rows

FORMATS = ("verifiers", "verifiers-traces", "inspect", "verl", "trl", "table")

# In a folder, only files with the names that these tools give are taken.
_NAMED = re.compile(r"(results|traces|\d+)\.jsonl(\.gz)?|completions_\d+\.parquet|.*\.eval")
_SUFFIXES = (*TABLE_SUFFIXES, ".eval")


def find_logs(source: Path) -> list[Path]:
    """Returns the log files at `source`, sorted by the step numbers in their names. Raises `LogError` if none exist."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise LogError(f"{source} does not exist; give a log, or a folder of them")
    files = [path for path in source.rglob("*") if path.is_file()]
    found = [path for path in files if _NAMED.fullmatch(path.name) or (path.suffix == ".json" and _is_inspect(path))]
    if not found:
        raise LogError(f"{source} holds no log that nibble knows by its name; give the file itself")
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def recognise(path: Path, mapped: bool) -> str:
    """Returns which of `FORMATS` a log file is in. Raises `LogError` if its suffix is not supported.

    `mapped` says that the user named columns with --column, in which case a JSONL file is taken as a plain table.
    """
    suffix = file_type(path)
    if suffix not in _SUFFIXES:
        raise LogError(f"cannot read {path.name}; give one of {', '.join(_SUFFIXES)}")
    if suffix == ".eval" or (suffix == ".json" and _is_inspect(path)):
        return "inspect"
    if suffix == ".parquet":
        return "trl" if path.name.startswith("completions_") else "table"
    if suffix in (".csv", ".tsv") or mapped:
        return "table"
    keys = next((set(row[1]) for row in objects(json_rows(path)) if isinstance(row, tuple)), set())
    if "task" in keys and keys & {"traces", "nodes"}:
        return "verifiers-traces"
    if keys >= {"prompt", "completion", "reward"} and (path.name.startswith("results.") or "generation_ms" in keys):
        return "verifiers"
    return "verl" if keys >= {"input", "output", "score"} and re.match(r"\d+\.jsonl", path.name) else "table"


def read(path: Path, kind: str, columns: Mapping[str, str]) -> Log:
    allowed = table.USUAL_NAMES if kind == "table" else ("reward",) if kind in ("inspect", "trl") else ()
    if wrong := [name for name in columns if name not in allowed]:
        fix = f"use {', '.join(allowed)}" if allowed else "leave it out, or add --format table"
        raise LogError(f"--column {wrong[0]} does not apply to the format {kind}; {fix}")
    match kind:
        case "verifiers":
            return verifiers.read_results(path)
        case "verifiers-traces":
            return verifiers.read_traces(path)
        case "inspect":
            return inspect.read_log(path, columns.get("reward"))
        case "verl":
            return dumps.read_verl(path)
        case "trl":
            return dumps.read_trl(path, columns.get("reward"))
        case "table":
            return table.read_any(path, columns)
    raise LogError(f"no format is called {kind!r}; use one of {', '.join(FORMATS)}")


def _is_inspect(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"")
    return b'"eval"' in start and b'"status"' in start
