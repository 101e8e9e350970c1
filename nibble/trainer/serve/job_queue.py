"""Feeds the update loop with the groups that clients post. A job that is accepted runs even if its client leaves."""

import asyncio
import contextlib
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nibble.core.errors import LedgerError, RunError
from nibble.core.outcomes import is_failure
from nibble.detect.session_monitor import PROBE
from nibble.trainer import checkpoints
from nibble.trainer.orchestrator.alarm_handler import AlarmHandler
from nibble.trainer.orchestrator.batches import Sample, TrainingBatch
from nibble.trainer.orchestrator.context import RunContext
from nibble.trainer.orchestrator.evaluations import EvaluationSchedule
from nibble.trainer.orchestrator.resume import ResumePoint
from nibble.trainer.serve.bodies import RefusedError, Training
from nibble.trainer.serve.job_logger import JobLogger
from nibble.trainer.serve.jobs import ScoredRollout, UpdateJob, make_job
from nibble.trainer.serve.journal import JOBS_KEPT, Journal
from nibble.trainer.serve.recovery import Past, Recovery, recovering
from nibble.trainer.serve.responses import Responses
from nibble.trainer.serve.versions import PolicyVersions

_ATTEMPTS = 3  # at a job during which the learner is lost; the last has smaller micro-batches
_POLL_SECONDS = 0.05
_PRUNE_SECONDS = 30.0


class JobQueue:
    """Queues the updates that clients post, as the `BatchSource` of `nibble serve`. It outlives lost workers."""

    run: RunContext
    versions: PolicyVersions

    def __init__(self, policies: tuple[str, ...], journal: Journal, past: Past) -> None:
        self.policies, self._journal = policies, journal
        self._past: Past | None = past  # until the first workers are attached
        self._logger = JobLogger(past.last_id)
        self.responses = Responses(journal, lambda *given: self._logger.unscored(self._next_free_step(), *given))
        self.jobs = OrderedDict((stored.id, UpdateJob.from_journal(stored)) for stored in journal.jobs())
        self.ready = False  # the engines have every update that was ever acknowledged
        self.closed = False
        self.has_clients = False  # the HTTP server may still be answering requests
        self._owed = 0  # the last update that was made before the present workers started
        self._on_record = 0  # the last of those that the ledger has
        self._waiting: deque[UpdateJob] = deque()
        self._training: UpdateJob | None = None
        self._unpublished: deque[tuple[UpdateJob, dict[str, Any]]] = deque()  # trained, each with its last line

    def attach(self, run: RunContext, start: ResumePoint, alarms: AlarmHandler, _: EvaluationSchedule) -> "JobQueue":
        """Connects the queue to a new set of workers, which go on from `start`, and returns the queue.

        It queues the journal's jobs that the checkpoint lacks, and warns of any update that cannot be brought back.
        """
        first, past = self._past is not None, self._past or Past(max(self.run.updates_made, self._on_record))
        self._past = None
        self.run, self._alarms, self.versions = run, alarms, PolicyVersions(start.versions)
        self._logger.attach(run.logger.recorder, start.group_offset + 1)
        with recovering(self._journal, run.job, start, past) as recovery:
            self._owed, self._on_record = recovery.reaches, min(recovery.reaches, past.last_step)
            self._requeue(recovery)
            if first:
                self.responses.restore()
            if past.settings_changed:
                self.responses.give_up_all("settings_changed")
            if recovery.lost:
                self._give_up(recovery)
        return self

    async def until_ready(self) -> None:
        """Waits while new workers load and catch up. Raises `RefusedError` if the server stops before that."""
        while not self.ready:
            if self.closed or self.run.shutdown.ending:
                raise RefusedError(503, "stopping", "the server is stopping")
            await asyncio.sleep(_POLL_SECONDS)

    async def make_durable(self, *, ledger: bool = False) -> None:
        """Waits until the journal, and with `ledger` the ledger too, would outlast a power cut.

        If that fails, it fails the run and raises `RefusedError`.
        """
        with self._failing_the_run():
            await asyncio.to_thread(self._journal.sync)
            if ledger:
                await asyncio.to_thread(self.run.logger.recorder.flush)

    def served_version(self, policy: str) -> int:
        """Returns the policy's version on the engines, or the one that they are loading if none is serving."""
        sync = self.run.weight_sync
        return self.versions.at(policy, sync.serving_version if sync.serving else sync.published)

    def submit(self, body: Training) -> UpdateJob:
        """Records the posted rollouts, queues their update, and returns its job.

        Raises `RefusedError` if they cannot be accepted, in which case none of them is recorded or used up.
        """
        with self._failing_the_run():
            self.responses.expire()
        ahead = Counter(job.policy for job in self._updates_ahead())
        versions = {name: self.versions.at(name, self.run.updates_made) + ahead[name] for name in self.policies}
        job = make_job(body, self.responses, versions, self.run.job.settings)
        with self._failing_the_run():
            self._logger.scored(self._next_free_step(), job)
            self._journal.save_job(job.to_journal(), (turn.id for each in job.rollouts for turn in each.turns))
        self.jobs[job.id] = job
        if len(self.jobs) > JOBS_KEPT and next(iter(self.jobs.values())).ended:
            self.jobs.popitem(last=False)
        self._waiting.append(job)
        self.run.changes.announce()
        return job

    async def feed(self) -> None:
        """Ends each job once the engines have its weights, and ends at once those that will make no update."""
        run = self.run
        run.tasks.start(self._prune_now_and_then())
        while True:
            if not self.ready and run.weight_sync.started and run.weight_sync.serving_version >= self._owed:
                self.ready = True
            if self._unpublished and self._unpublished[0][1]["step"] <= run.weight_sync.serving_version:
                await asyncio.to_thread(run.logger.recorder.flush)
                job, last_line = self._unpublished.popleft()
                job.end(last_line)
            elif self._waiting and not self._may_train(self._waiting[0]):
                self._skip(self._waiting.popleft())
                run.changes.announce()
            else:
                await run.changes.next()

    def take_batch(self) -> TrainingBatch | None:
        if not self._waiting or not self._may_train(self._waiting[0]):
            return None
        job = self._training = self._waiting.popleft()
        assert job.policy is not None
        job.begin()
        self.run.learner.on_gradient_step = job.add_gradient_step
        groups = []
        for group in job.groups:
            trains = any(rollout.reward is not None for rollout in group)
            in_batch = [r for r in group if trains and (r.reward is not None or is_failure(r.ending.fault))]
            self._leave_out([rollout for rollout in group if rollout not in in_batch])
            groups += [list(map(_sample, in_batch))] if trains else []
        batch = TrainingBatch.of(groups, self.versions.at(job.policy, self.run.updates_made), self.run.job.settings)
        adapter = job.policy if self.run.job.adapters else None
        return replace(batch, minibatches=min(job.steps, len(groups)), adapter=adapter)

    def finish_batch(self) -> dict[str, Any]:
        assert self._training is not None
        policy, step = self._training.policy, self.run.updates_made
        assert policy is not None
        self.versions.add(policy, step)
        self._training.step = step
        self._journal.save_job(self._training.to_journal())  # before the ledger, which is never to know of more updates
        return {"model": policy, "version": self.versions.at(policy, step)}

    def report(self, metrics: dict[str, Any]) -> None:
        job, self._training = self._training, None
        assert job is not None
        last_line = {"status": "done", "step": self.run.updates_made} | metrics
        self._journal.save_job(job.to_journal(last_line))
        self._journal.sync()
        self._unpublished.append((job, last_line))
        oldest = metrics["version"] - self.run.job.settings.schedule.max_staleness
        self.responses.give_up_all("stale", lambda served: served.policy == job.policy and served.version < oldest)

    def position(self) -> dict[str, Any]:
        step = self.run.updates_made
        versions = {policy: self.versions.at(policy, step) for policy in self.policies}
        return {"updates": step, "admitted": 0, "pending": [], "versions": versions}

    def has_promised_work(self) -> bool:
        """Returns whether the user has stopped the server, but accepted requests or jobs can still be finished."""
        ending = self.run.shutdown.ending
        asked = ending is not None and ending.status == "stopped" and not ending.early
        return asked and self.run.weight_sync.has_engines and (self.has_clients or bool(self._waiting))

    def is_catching_up(self) -> bool:
        return self.run.updates_made < self._owed

    def updates_on_record(self) -> int:
        return self._on_record

    def abandon(self, reason: str, engine_error: str | None) -> None:
        """Lets go of the workers. Jobs that are unfinished stay in the journal, for the next workers or a resume."""
        self.ready, cut_off, ending = False, self._training, self.run.shutdown.ending
        unfinished = [*filter(None, [cut_off]), *self._waiting]
        for job, last_line in self._unpublished:
            job.end(last_line)
        self._waiting, self._training, self._unpublished = deque(), None, deque()
        for job in (job for job in unfinished if job.step is None):
            job.status = "queued"
            job.losses += job is cut_off and reason == "run_failed"
            self.run.logger.untrained(self.run.next_step, (rollout.ledger_id for rollout in job.rollouts), reason)
            if ending and ending.early:
                self._fail(job, f"the server stopped before this update was made: {ending.reason}")
            elif job.losses >= _ATTEMPTS:
                self._fail(job, f"the learner was lost in each of {_ATTEMPTS} attempts at it; post smaller updates")
            else:
                self._journal.save_job(job.to_journal())

    def close(self, reason: str) -> None:
        """Records the answers that are still waiting, with `reason`, since the ledger is about to be sealed."""
        self.closed = True
        if self._past is None:
            self.responses.record_waiting(reason)
            self.run.logger.recorder.flush()
            self._prune(self._logger.last_id)

    def _requeue(self, recovery: Recovery) -> None:
        run = self.run
        answers = {each.served.id: each.served for each in self._journal.responses()} if recovery.to_make else {}
        for stored in recovery.to_make:
            job = self.jobs.setdefault(stored.id, UpdateJob.from_journal(stored))
            job.reload(stored, answers.__getitem__)
            if stored.ledger_id is None:
                self._logger.scored(self._next_free_step(), job)
                self._journal.save_job(job.to_journal())
            self._waiting.append(job)
        if self.is_catching_up():
            again = _updates(range(run.updates_made + 1, self._owed + 1))
            run.logger.warn("recovering", run.updates_made, f"making {again} again from the journal; requests wait")

    def _give_up(self, recovery: Recovery) -> None:
        """Tells the user and the clients that some updates are not brought back, and drops what followed on them."""
        why = "undone" if recovery.on_purpose else "lost, and cannot be brought back from a checkpoint or the journal"
        told = f"{_updates(recovery.lost)}: {why}; the server goes on after update {recovery.reaches}, so sample again"
        self.run.logger.warn("warning" if recovery.on_purpose else "updates_lost", recovery.reaches, told)
        self.responses.give_up_all("superseded")
        for stored in reversed(recovery.to_fail):  # so that a crash in between leaves the loss to be found again
            self._fail(self.jobs.get(stored.id) or UpdateJob.from_journal(stored), told)

    def _fail(self, job: UpdateJob, error: str) -> None:
        job.step = None
        self._end_without_update(job, {"status": "failed", "error": error})

    def _end_without_update(self, job: UpdateJob, last_line: dict[str, Any]) -> None:
        self.run.logger.recorder.flush()  # the ledger is now to be the only place that has its rollouts
        job.end(last_line)
        self._journal.save_job(job.to_journal())
        self._journal.sync()

    async def _prune_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(_PRUNE_SECONDS)
            last_id = self._logger.last_id
            await asyncio.to_thread(self.run.logger.recorder.flush)
            self._prune(last_id)

    def _prune(self, signed_id: int) -> None:
        self._journal.prune(saved_step=checkpoints.newest(self.run.job.out)[0], signed_id=signed_id)

    @contextlib.contextmanager
    def _failing_the_run(self) -> Iterator[None]:
        """Fails the run and refuses the request if the block cannot write the journal or the ledger."""
        try:
            yield
        except (RunError, LedgerError) as error:
            self.run.shutdown.fail(str(error))
            raise RefusedError(500, "not_recorded", str(error)) from None

    def _may_train(self, job: UpdateJob) -> bool:
        """Returns whether a job makes an update. One that has made its update before does so even during a pause."""
        return job.trains and (job.step is not None or not self._alarms.paused)

    def _updates_ahead(self) -> list[UpdateJob]:
        """Returns the running and queued jobs that will make an update."""
        return [job for job in (self._training, *self._waiting) if job and job.trains]

    def _next_free_step(self) -> int:
        return self.run.updates_made + len(self._updates_ahead()) + 1

    def _skip(self, job: UpdateJob) -> None:
        """Ends a job with no update, because none of its rollouts has a reward or because the run is paused."""
        self._leave_out(job.rollouts)
        if self.run.job.settings.monitor.on_alarm != "warn":  # no step ends, so the monitor must be asked to judge
            self.run.logger.recorder.event(PROBE, step=self.run.next_step)
        paused = {"paused": True} if self._alarms.paused else {}
        self._end_without_update(job, {"status": "done", "trained_rollouts": 0} | paused)

    def _leave_out(self, rollouts: list[ScoredRollout]) -> None:
        for rollout in rollouts:
            no_reward = "failed" if is_failure(rollout.ending.fault) else "unscored"
            reason = no_reward if rollout.reward is None else "paused"
            self.run.logger.untrained(self.run.next_step, [rollout.ledger_id], reason)


def _updates(steps: range) -> str:
    return f"update {steps[0]}" if len(steps) == 1 else f"updates {steps[0]} to {steps[-1]}"


def _sample(rollout: ScoredRollout) -> Sample:
    """Returns a rollout for training. Each of its turns is trained in the context that it was sampled in."""
    return Sample(rollout.ledger_id, None, rollout.reward, tuple((turn.prompt, turn.answer) for turn in rollout.turns))
