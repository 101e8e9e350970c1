"""Lets a run that an earlier release of nibble began go on from the same call."""

import json
from pathlib import Path
from typing import Any

from nibble.backends.settings.sections import Settings
from nibble.core.errors import NibbleError
from nibble.core.ledger.committer import writer_name
from nibble.core.ledger.layout import LEDGER
from nibble.core.ledger.reader import Reader

# Settings that the first release lacked. At its default, each is left out of the config fingerprint.
_ADDED = ("schedule.checkpoint_minutes", "schedule.stall_seconds")
# Settings whose default a release has changed, for any hardware and for the same hardware.
_RETUNED: tuple[str, ...] = ()
_REPLANNED = ("batch.micro_tokens",)
_SPLIT = ("placement.learners", "placement.engines", "placement.tensor_parallel")


def without_new_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's settings as the config fingerprint holds them."""
    for name in _ADDED:
        section, _, key = name.partition(".")
        if config.get(section, {}).get(key) == Settings().value(name):
            config = config | {section: {other: value for other, value in config[section].items() if other != key}}
    return config


def with_earlier_defaults(given: Settings, out: Path, allow_changes: bool) -> Settings:
    """For a resume of a run that another release began: fills in the defaults that it has had so far.

    With `allow_changes` the hardware may be different, so the planner then chooses afresh.
    """
    stored = _settings_of_an_earlier_release(out)
    if stored is None or stored.get("algorithm") != given.algorithm:
        return given
    names = _RETUNED
    if not allow_changes:
        names += _REPLANNED + (_SPLIT if stored.get("gpus", 0) > 1 and not given.placement.servers else ())
    kept = {}
    for name in names:
        section, _, key = name.partition(".")
        value = stored.get(section, {}).get(key)
        if value is not None and key not in getattr(given, section).model_fields_set:
            kept[name] = value
    return given.changed(kept)


def _settings_of_an_earlier_release(out: Path) -> dict[str, Any] | None:
    if not (out / LEDGER).exists():
        return None
    reader = Reader(out / LEDGER)
    try:
        reader.advance()
        sessions = reader.history.sessions
        if not sessions or sessions[0].opening.writer == writer_name():
            return None
        settings: dict[str, Any] = json.loads(reader.data(sessions[-1].opening.config.file))["settings"]
    except NibbleError:  # opening the ledger says what is wrong with it
        return None
    return settings
