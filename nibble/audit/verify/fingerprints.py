"""Reads the settings and the code fingerprints that a run was trained under."""

import json
from dataclasses import dataclass
from typing import Any

from nibble.audit.verify.verdict import periods
from nibble.core.fingerprint import Fingerprint
from nibble.core.ledger import layout
from nibble.core.ledger.reader import Reader


@dataclass(frozen=True)
class Fingerprints:
    """The fingerprints of a run's settings (`config`) and reward and tool code (`env`), until either next changed."""

    config: Fingerprint
    env_digest: str
    env: Fingerprint | None  # None in a copy that withholds source code
    env_partial: bool
    first_step: int | None  # None if no step was logged in the period


def read_fingerprints(reader: Reader) -> list[Fingerprints]:
    """Returns the fingerprints of a run's settings and code: at its start, then at each resume that changed one."""
    starts = [session.start for session in reader.history.sessions]
    refs = {ref.digest: ref for start in starts for ref in (start.config, start.env)}

    def load(digest: str) -> Fingerprint:
        return Fingerprint(reader.data(refs[digest].file), refs[digest].partial)

    return [
        Fingerprints(
            config=load(period.config),
            env_digest=period.env,
            env=None if layout.fingerprint_file(period.env) in reader.withheld else load(period.env),
            env_partial=refs[period.env].partial,
            first_step=period.first_step,
        )
        for period in periods(reader.history)
    ]


def read_config(reader: Reader, session: int = -1) -> dict[str, Any]:
    """Returns the settings of one start or resume of the run, by default the last. Raises DamageError if malformed."""
    name = reader.history.sessions[session].start.config.file
    try:
        return dict(json.loads(reader.data(name))["settings"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise layout.DamageError(name, "is not a manifest of settings") from None
