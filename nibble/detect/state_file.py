"""The file in which a run's own monitor posts what it knows, for every rank to read without waiting for it."""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from nibble.detect.alarms import Alarm

FOLDER = "monitor"  # in the run's folder, outside the signature


@dataclass(frozen=True)
class MonitorState:
    entries: int = 0  # of the ledger, read so far
    clean_step: int = -1
    alarms: tuple[Alarm, ...] = ()
    warnings: tuple[Alarm, ...] = ()


class StateFile:
    def __init__(self, out: Path) -> None:
        self.path = out / FOLDER / "state.json"
        self._cached: tuple[bytes, MonitorState] = b"", MonitorState()

    def read(self) -> MonitorState:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # the next post puts it right
            data = self.path.read_bytes()
            if data != self._cached[0]:
                state = json.loads(data)
                alarms, warnings = (tuple(Alarm(**row) for row in state[name]) for name in ("alarms", "warnings"))
                self._cached = data, MonitorState(state["entries"], state["clean_step"], alarms, warnings)
        return self._cached[1]

    def post(self, posted: MonitorState) -> None:
        with contextlib.suppress(OSError):  # on a full disk, alarms are still said and sent
            self.path.parent.mkdir(exist_ok=True)
            draft = self.path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(dataclasses.asdict(posted)))
            draft.replace(self.path)

    def rearm(self) -> None:
        """For a resume, which ends every incident. They stay listed, so that none is told again."""
        old = self.read()
        if old.entries:
            alarms = tuple(dataclasses.replace(alarm, active=False) for alarm in old.alarms)
            self.post(dataclasses.replace(old, alarms=alarms))
