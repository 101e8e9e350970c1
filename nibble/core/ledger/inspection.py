"""Goes through a whole ledger folder, a batch at a time, and gathers what is wrong with it."""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from nibble.core.ledger import layout, trust
from nibble.core.ledger.layout import DamageError
from nibble.core.ledger.reader import Reader, Stamp, Stored, list_files

Progress = Callable[[int, int], None]  # batches done, batches in all

THREADS = 2  # one hashes rows under the GIL while the other decompresses; more would only queue for it
_SLICE = 64  # batches handed to the threads at once, so that Ctrl-C is prompt and futures do not pile up


@dataclass
class Inspection:
    reader: Reader | None  # None when the history itself cannot be trusted
    problems: list[DamageError]
    sealed: bool = False
    ignored: list[str] = field(default_factory=list)  # files past the checkpoint of an open run
    stamps: dict[str, Stamp] = field(default_factory=dict)
    passed: set[Hashable] = field(default_factory=set)


def inspect(folder: Path, progress: Progress | None = None, earlier: Inspection | None = None) -> Inspection:
    """Files that passed in `earlier` and have not been touched since are not read again."""
    reader = Reader(folder)
    try:
        stamps = list_files(folder)  # first, so that nothing is read through a link
        if earlier and not earlier.problems and stamps == earlier.stamps:
            return earlier
        reader.advance()
    except DamageError as damage:
        return Inspection(None, [damage])
    found = Inspection(reader, [], stamps=stamps)
    _check_listing(found, reader)
    fingerprints = {name for session in reader.history.sessions for name in session.opening.files}
    found.problems += _changed(reader, sorted(fingerprints - reader.withheld))
    _check_batches(found, reader, earlier.passed if earlier else set(), progress)
    return found


def _check_listing(found: Inspection, reader: Reader) -> None:
    history, listed = reader.history, set(reader.listed())
    following = layout.entry_file(history.tree.size)
    found.sealed = history.seal is not None
    try:
        if found.sealed and following in found.stamps:
            found.sealed = not trust.is_resuming(history, reader.manifest(history.tree.size))
        found.ignored = trust.unlisted(found.stamps, listed, sealed=found.sealed)
    except DamageError as damage:
        found.problems.append(damage)


def _check_batches(
    found: Inspection, reader: Reader, passed: set[Hashable], progress: Progress | None
) -> None:
    def check(stored: Stored) -> list[DamageError]:
        names = [name for name in (stored.batch.facts_file, reader.text_file(stored.batch)) if name]
        stamps = [found.stamps.get(name) for name in names]
        mark = (sha256(stored.batch.model_dump_json().encode()).digest(), stored.world_size, *stamps)
        if mark not in passed:
            try:
                reader.text(stored.batch, reader.facts(stored))
            except DamageError as damage:
                return [damage, *_changed(reader, names[names.index(damage.file) + 1 :])]
        if all(stamps):
            found.passed.add(mark)
        return []

    batches = reader.batches
    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1), "nibble-verify") as pool:
        for start in range(0, len(batches), _SLICE):
            for done, problems in enumerate(pool.map(check, batches[start : start + _SLICE]), start + 1):
                found.problems += problems
                if progress:
                    progress(done, len(batches))


def _changed(reader: Reader, names: list[str]) -> list[DamageError]:
    problems = []
    for name in names:
        try:
            reader.data(name)
        except DamageError as damage:
            problems.append(damage)
    return problems
