"""Tells the user how to undo an incident, with a command or with arguments that can be pasted as they are."""

import itertools
import json
from typing import Any

from nibble.core.logs import log
from nibble.core.recorder import LedgerRecorder
from nibble.detect.pollution import POLLUTED, describe, polluting, read_alarms
from nibble.detect.state_file import StateFile
from nibble.trainer import checkpoints, rollback
from nibble.trainer.job import Job
from nibble.trainer.shutdown import Ended


def command_for_alarms(job: Job) -> str:
    """Returns what an alarm shows as the way to go back, up to the value of `from_step`."""
    how = _how_to_resume(job, 0).removesuffix("0").replace("\n  ", "\n    ", 1)
    return f"stop the run before it finishes, which is final; then {how}"


def warn_of_polluted_resume(job: Job, recorder: LedgerRecorder, goes_back: bool) -> None:
    """Warns, and records an event, if the checkpoint that the run goes on from has learned from an incident.

    `goes_back` says whether the backend takes `from_step`.
    """
    if not (step := checkpoints.newest(job.out)[0]):
        return
    if alarms := polluting(read_alarms(job.out), step):
        how = (_how_to_go_back if goes_back else _how_to_start_anew)(job, alarms[0].from_step or 0)
        message = (
            f"the run goes on from step {step}, whose weights hold {describe(alarms)}. To undo them, stop it and {how}"
        )
        recorder.event(POLLUTED, step=step, message=message)
        log.warning(f"{POLLUTED}: {message}")


def advise_at_the_end(job: Job, ended: Ended, goes_back: bool) -> None:
    """Says how to go on, if the run's weights have learned from an incident or an alarm has stopped it.

    Call it once the monitor has read the whole run. `goes_back` says whether the backend takes `from_step`.
    """
    every = StateFile(job.out).read().alarms
    if alarms := polluting(every):
        step = alarms[0].from_step or 0
        if ended.status == "finished":
            how = f"A finished run is final. For a new one without them, {_how_to_start_anew(job, step)}"
        else:
            how = f"To go on without them, {(_how_to_go_back if goes_back else _how_to_start_anew)(job, step)}"
        log.warning(f"{POLLUTED}: the weights hold {describe(alarms)}. {how}")
    elif ended.early and any(alarm.pollutes for alarm in every):
        log.warning(f"there is nothing to go back for. Once the cause is fixed, {_how_to_resume(job, None)}")


def _how_to_go_back(job: Job, step: int) -> str:
    return _how_to_resume(job, rollback.newest_up_to(job.out, step))


def _how_to_resume(job: Job, from_step: int | None) -> str:
    return _call(job, {"out": str(job.out), "resume": True, "from_step": from_step})


def _how_to_start_anew(job: Job, step: int) -> str:
    """Returns how to start a run in a new folder, from the newest checkpoint that is no later than `step`."""
    names = (job.out.with_name(f"{job.out.name}-{n}") for n in itertools.count(2))
    changes: dict[str, Any] = {"out": str(next(path for path in names if not path.exists())), "from_step": None}
    if step := rollback.newest_up_to(job.out, step):
        changes["model"] = str(checkpoints.folder(job.out, step))
    return _call(job, changes)


def _call(job: Job, changes: dict[str, Any]) -> str:
    """Returns a phrase that ends with the run's own command or call on a line of its own, with these changes.

    A value of None takes an argument away, and is left out if the job did not have that argument.
    """
    changes = {name: value for name, value in changes.items() if value is not None or getattr(job, name) is not None}
    if not (command := job.command_line):
        arguments = ", ".join(f"{name}={value!r}" for name, value in changes.items())
        return f"make the same call with these arguments:\n  {arguments}"
    typed = {name: value if isinstance(value, str) else json.dumps(value) for name, value in changes.items()}
    secrets = f", adding your {' and '.join(command.secrets)} again" if command.secrets else ""
    return f"run this in {command.folder}{secrets}:\n  {command.changed(typed)}"
