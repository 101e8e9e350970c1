"""Sets up the logger named `nibble`, which reports warnings, alarms and waits.

It writes to standard error. `NIBBLE_LOG_LEVEL` or `logging.getLogger("nibble").setLevel(...)` sets its level.
"""

import logging
import os
import sys

from nibble.core.terminal import plain

log = logging.getLogger("nibble")


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, since a notebook or a live view may have replaced it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(f"nibble: {plain(self.format(record))}", file=sys.stderr, flush=True)
        except (OSError, ValueError):  # the stream has closed
            self.handleError(record)


log.addHandler(_StandardError())
log.propagate = False
if log.level == logging.NOTSET:
    try:
        log.setLevel((os.environ.get("NIBBLE_LOG_LEVEL") or "info").upper())
    except ValueError:
        log.setLevel(logging.INFO)
        log.warning("NIBBLE_LOG_LEVEL names no level, so `info` is used; set it to debug, info, warning or error")
