"""Works out what a server can bring back from its journal, after a crash, a stop or the loss of its learner.

An update that no checkpoint holds is made again from its job's own tokens and rewards, in its turn.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nibble.audit.stored_run import StoredRun
from nibble.core.errors import RunError
from nibble.detect.pollution import polluting, read_alarms
from nibble.trainer import checkpoints, rollback
from nibble.trainer.job import Job
from nibble.trainer.orchestrator.resume import ResumePoint
from nibble.trainer.serve.journal import Journal, StoredJob

_WENT_BACK = "went_back"  # among the journal's terms: how often the run had gone back on purpose


@dataclass(frozen=True)
class Past:
    """What the server knows of its run as new workers start. The defaults are those of a new run."""

    last_step: int = 0  # the last update in the ledger
    last_id: int = -1  # of the last rollout in the ledger
    settings_changed: bool = False  # so that responses from before cannot be trained on
    last_clean: int | None = None  # in a run that rolls back, the last update before an incident that is still in it


@dataclass(frozen=True)
class Recovery:
    reaches: int  # the last update that the weights will have once the acknowledged ones are made again
    lost: range  # the updates after that one, which were made and are not brought back
    on_purpose: bool  # they are left out because the run has gone back, or because they learned from an incident
    to_make: list[StoredJob]  # in order: those to be made again, and then those that were still queued
    to_fail: list[StoredJob]  # those that made or were to follow an update that is lost


def plan_recovery(jobs: list[StoredJob], saved_step: int, last_step: int, most: int | None = None) -> Recovery:
    """Returns what becomes of the journal's `jobs` when the learner goes on from the checkpoint of `saved_step`.

    `last_step` is the last update that is known to have been made. No update after `most` is to be made again.
    """
    made = [job for job in jobs if job.step is not None and job.step > saved_step]
    queued = [job for job in jobs if job.step is None and job.work]
    again: list[StoredJob] = []
    for job in made:
        if not job.work or job.step != saved_step + len(again) + 1 or (most is not None and job.step > most):
            break
        again.append(job)
    reaches = saved_step + len(again)
    lost = range(reaches + 1, max([last_step, *(job.step or 0 for job in made)]) + 1)
    if lost:
        return Recovery(reaches, lost, most is not None and most <= reaches, again, made[len(again) :] + queued)
    return Recovery(reaches, lost, False, again + queued, [])


def open_journal(job: Job, *, resume: bool) -> tuple[Journal, Past]:
    """Opens the server's journal, and compares it with the ledger, to which this process has added no rollout yet.

    Raises `RunError` if it holds jobs that were accepted under settings which have since changed.
    """
    journal = Journal(job.out, resume=resume)
    if not resume:
        return journal, Past()
    query = "select (select coalesce(max(step), 0) from steps), (select coalesce(max(id), -1) from rollouts)"
    [[last_step, last_id]] = StoredRun(job.out).sql(query).to_numpy().tolist()
    journal.forget_ledger_ids(after=last_id)
    earlier, saved = journal.terms(), checkpoints.newest(job.out)[0]
    changed = [name for name, value in _terms(job).items() if earlier.get(name, value) != value]
    if changed and job.from_step is None and (owed := plan_recovery(journal.jobs(), saved, last_step).to_make):
        raise RunError(
            f"{changed[0]} has changed, and no checkpoint holds {len(owed)} of the jobs that were accepted before; "
            f"resume once as it was and stop with Ctrl-C, or remove {journal.folder} to give them up"
        )
    incidents = polluting(read_alarms(job.out)) if job.settings.monitor.on_alarm == "rollback" else []
    last_clean = min((alarm.since_step - 1 for alarm in incidents), default=None)
    return journal, Past(last_step, last_id, bool(changed), last_clean)


@contextlib.contextmanager
def recovering(journal: Journal, job: Job, start: ResumePoint, past: Past) -> Iterator[Recovery]:
    """Yields what is to become of the journal's jobs under new workers, which go on from `start`.

    The block must carry that out. After it, the journal notes that all which it holds fits the run as it now is.
    """
    query = f"from events where kind in ('{rollback.FROM_STEP}', '{rollback.ROLLBACK}')"
    went_back, saved = len(StoredRun(job.out).sql(query)) if start.rewinds else 0, start.position.updates
    most = saved if went_back > journal.terms().get(_WENT_BACK, went_back) else past.last_clean
    yield plan_recovery(journal.jobs(), saved, past.last_step, most)
    journal.set_terms(_terms(job) | {_WENT_BACK: went_back})


def _terms(job: Job) -> dict[str, Any]:
    """Returns the settings that a response or a job depends on."""
    names = ("sampling.temperature", "sampling.top_p", "schedule.max_staleness")
    recorded = json.loads(job.config_fingerprint.manifest)["settings"]
    terms = {"model": recorded["model"], "--adapter": recorded["served"]}
    return terms | {name: job.settings.value(name) for name in names}
