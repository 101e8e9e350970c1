"""The training loop. One thread hears from every process, and after each message starts whatever can start."""

import contextlib
import json
import queue
import time
from collections.abc import Callable, Coroutine
from dataclasses import asdict, dataclass
from typing import Any

from nibble.api.prepare import Job
from nibble.backends.protocol import Ended, Said, Stop
from nibble.core.errors import RunError
from nibble.core.processes import Exited
from nibble.trainer import checkpoints
from nibble.trainer import messages as m
from nibble.trainer.orchestrator.alarm_handler import Guard
from nibble.trainer.orchestrator.batches import TrainingBatch
from nibble.trainer.orchestrator.checkpoint_keeper import Saving
from nibble.trainer.orchestrator.evaluations import Evaluations
from nibble.trainer.orchestrator.groups import Group, RolloutState
from nibble.trainer.orchestrator.resume import ResumePoint
from nibble.trainer.orchestrator.rollout_buffer import Intake
from nibble.trainer.orchestrator.rollout_logger import Journal
from nibble.trainer.orchestrator.rollouts import Pipeline
from nibble.trainer.orchestrator.stopwatch import Stopwatch
from nibble.trainer.orchestrator.watchdog import START_SECONDS, TICK_SECONDS, Watchdog, allowance
from nibble.trainer.orchestrator.worker_group import LEARNER, Crew, role
from nibble.trainer.preflight import Inputs
from nibble.trainer.weight_sync.coordinator import Handover

Inbox = queue.SimpleQueue[tuple[int, Any]]  # (sender, message)

_ABORT_SECONDS = 10.0  # how long an engine gets to hand over its unfinished answers
_CHECKPOINT_BYTES = 24  # for each parameter, at most: the fp32 weights and AdamW's two moments, of policy and critic
_WEIGHT_BYTES = 4  # for each parameter that an engine loads, at most
_ACTIVITIES = {m.Update: "learn", m.PublishWeights: "publish", m.Save: "save", m.Snapshot: "save"}


@dataclass(frozen=True)
class _Result:
    """Of work on the graders' thread, with what is to be done about it on the loop's."""

    then: Callable[[Any], None]
    value: Any


class LearnerLostError(RunError):
    """It died, or was left waiting for a process that did, so another may do better."""

    out_of_memory = False


class Loop:
    def __init__(
        self, job: Job, inputs: Inputs, crew: Crew, journal: Journal, inbox: Inbox, outset: ResumePoint
    ) -> None:
        settings = self._settings = job.settings
        self._out, self._parameters = job.out, job.model.shape.parameters
        self._crew, self._journal, self._inbox = crew, journal, inbox
        self._updates = settings.schedule.updates
        self._position = outset.position  # as of the last update
        self._intake = Intake(job, inputs.prompts, journal, outset.position)
        self._pipeline = Pipeline(job, crew, inputs.tokenizer, self._later, self._record, self._group_graded)
        self._handover = Handover(job, crew, journal, self._pipeline.generation)
        self._guard = Guard(job, crew.graders, journal, self._later)
        self._batch: TrainingBatch | None = None  # in the learner now
        self._learner_busy, self._rehearsal_due = True, job.plan.gpus == 1
        self._command: m.Command | None = None  # the last that the learner was given
        self._learned, self._update_seconds = outset.position.updates, 0.0
        self._saving = Saving(job, journal.recorder, self._learned, lambda: self._guard.posted, self._wake)
        # The learner may start with older weights than the checkpoint's, for the sake of their evaluation.
        self._earlier, self._checkpoint = outset.earlier, outset.checkpoint
        self._snapshot = outset.earlier  # the version that is kept on disk until it has been evaluated
        self._watchdog = Watchdog(time.monotonic())
        self._evaluations = Evaluations(settings, inputs.held_out, journal, outset.evaluated)
        self._stopwatch = Stopwatch()
        self._ending: Ended | None = None
        self._asked_to_stop = self._hurry = False
        self._engine_error: str | None = None

    def run(self) -> Ended:
        """Returns when the run is over and every rollout has its row."""
        try:
            while not (ended := self._result()):
                with contextlib.suppress(queue.Empty):
                    self._hear(*self._inbox.get(timeout=TICK_SECONDS))
                self._look_for_stalls()
                self._advance()
                self._pipeline.generation.send()
                self._stopwatch.under_way(generate=self._pipeline.generation.busy, grade=self._pipeline.grading > 0)
        except RunError as error:
            if isinstance(error, LearnerLostError) and not self._ending:
                self._wind_down(Ended("failed"))
                raise
            ended = Ended("failed", str(error))
        finally:
            self._saving.close()
        self._wind_down(ended)
        return ended

    @property
    def _last(self) -> bool:
        """Whether no further update is to be made."""
        return self._learned == self._updates or self._ending is not None

    def _wake(self) -> None:
        self._inbox.put((LEARNER, None))

    def _look_for_stalls(self) -> None:
        if (now := time.monotonic()) < self._watchdog.checked + TICK_SECONDS:
            return
        stall = self._settings.schedule.stall_seconds
        starting, moving = max(stall, START_SECONDS), allowance(stall, _CHECKPOINT_BYTES * self._parameters)
        limits = dict.fromkeys(self._pipeline.generation.working, stall)
        limits |= dict.fromkeys(self._handover.loading, allowance(stall, _WEIGHT_BYTES * self._parameters))
        limits |= dict.fromkeys(self._handover.starting, starting)
        if self._learner_busy:
            limits[LEARNER] = starting if self._command is None else stall if self._batch else moving
        for worker in self._watchdog.overdue(now, limits):
            how = f"showed no progress for {limits[worker]:.0f} s (schedule.stall_seconds is {stall:g})"
            self._crew.give_up_on(worker, how)

    def _later(self, work: Coroutine[Any, Any, Any], then: Callable[[Any], None]) -> None:
        self._crew.graders.submit(work, lambda value: self._inbox.put((LEARNER, _Result(then, value))))

    def _result(self) -> Ended | None:
        if self._hurry:
            return self._ending
        unsaved = self._saving.busy or self._saving.saved < self._learned
        if unsaved or self._batch or self._evaluation_due(self._learned):
            return None
        return Ended("finished") if self._learned == self._updates and self._evaluations.complete else self._ending

    def _hear(self, sender: int, message: object) -> None:
        if isinstance(message, m.Progress | m.Generated | m.WeightsLoaded):
            self._watchdog.heard(sender)
        match message:
            case m.Generated(answers):
                self._crew.answered(sender)
                self._pipeline.generated(answers)
            case _Result(then, value):
                if isinstance(value, Exception):
                    raise value
                then(value)
            case m.Updated():
                self._updated(message)
            case m.Ready():
                if isinstance(self._command, m.Snapshot) and self._snapshot is not None:
                    self._saving.record_snapshot(self._snapshot)
                self._learner_busy = False
                self._stopwatch.switch("wait")
            case m.Broadcast():
                self._handover.relay(message)
            case m.WeightsPublished():
                self._learner_busy = False
                self._stopwatch.switch("wait")
                self._handover.was_published(message)
            case m.WeightsLoaded(version, probe):
                self._handover.was_loaded(sender, version, probe)
            case m.Saved(folder):
                self._learner_busy = False
                self._stopwatch.switch("wait")
                self._saving.record(self._learned, folder, last=self._last)
            case m.Notice("warning", text):
                self._journal.tell("warning", self._intake.due, text)
            case m.Notice(kind, text):
                self._journal.recorder.event(kind, step=self._intake.due, message=text)
            case Said():
                self._heed_alarms()
            case Stop(reason, asked):
                self._hurry, self._asked_to_stop = self._asked_to_stop and asked, self._asked_to_stop or asked
                self._end(Ended("stopped", reason))
            case m.Failed() | Exited():
                self._lost(sender, message)

    def _end(self, ending: Ended, *, evaluate: bool = False) -> None:
        self._ending = ending
        self._evaluations.end_early(once_more=evaluate)

    def _advance(self) -> None:
        if self._hurry:
            return
        if self._handover.started:
            self._stopwatch.start()
        if not self._learner_busy and (command := self._learner_command()):
            self._learner_busy, self._command = True, command
            self._watchdog.heard(LEARNER)
            self._stopwatch.switch(_ACTIVITIES.get(type(command), "wait"))
            self._crew.command(command)
        if (version := self._handover.version) == m.UNKNOWN:
            return
        # A synchronous run starts work only on idle engines, so that timing cannot change what shares a batch.
        synchronous = self._settings.schedule.max_staleness == 0
        evaluate = not self._evaluations.under_way and self._evaluation_due(version) and not self._guard.paused
        if evaluate and (self._pipeline.idle or not synchronous):
            self._pipeline.start(self._evaluations.start(version))
        if self._ending:
            return
        if not self._guard.paused:
            if self._pipeline.idle or not synchronous:
                self._pipeline.start(self._intake.admit(version))
        elif self._pipeline.idle and self._guard.probe_due(self._intake.due):
            if any(alarm.kind == "failures" for alarm in self._guard.alarms):
                self._pipeline.start(self._intake.admit(version, self._settings.batch.prompts))
            self._wake()  # in case the probe is over already

    def _learner_command(self) -> m.Command | None:
        learned, handover = self._learned, self._handover
        last = self._last
        evaluating = self._evaluation_due(handover.published)  # the engines keep those weights to its end
        # A new engine can be pushed only the weights that the learner has now, and the evaluation may need one.
        held = evaluating and handover.pushes
        if self._rehearsal_due and handover.started and not last:
            self._rehearsal_due = False
            return m.Rehearse()
        if self._earlier is not None:
            return self._catch_up(self._earlier, held)
        if self._snapshot is not None and not evaluating and not self._evaluations.given_up:
            self._saving.discard(checkpoints.snapshot(self._out, self._snapshot))
            self._snapshot = None
        wanted = not evaluating if handover.published < learned else handover.owed
        if wanted and handover.free and (not last or self._evaluation_due(learned)):
            return handover.publish(learned)
        if self._saving.due(learned, self._update_seconds) or (last and self._saving.saved < learned):
            if self._saving.busy:
                return None
            self._journal.recorder.flush()  # no checkpoint may be ahead of the ledger
            return m.Save(checkpoints.folder(self._out, learned), json.dumps(asdict(self._position)), last)
        # During an evaluation the learner goes on unpublished, as far as the next version that is to be evaluated.
        ahead = evaluating and not self._evaluation_due(learned)
        if last or held or (handover.pushes and handover.loading) or not (handover.published == learned or ahead):
            return None
        overlaps = evaluating and self._settings.schedule.max_staleness > 0
        if overlaps and self._snapshot is None and handover.published > 0:
            self._snapshot = handover.published
            return m.Snapshot(checkpoints.snapshot(self._out, self._snapshot))
        if batch := self._intake.take():
            self._batch = batch
            return self._batch.update(learned + 1, self._settings.schedule.max_staleness)
        return None

    def _catch_up(self, earlier: int, held: bool) -> m.PublishWeights | m.Restore | None:
        """Has a resumed learner publish the weights whose evaluation was cut off, and then load its checkpoint."""
        handover = self._handover
        if handover.published != earlier or handover.owed:
            return handover.publish(earlier) if handover.free else None
        if held or (handover.pushes and handover.loading):
            return None
        self._earlier = None
        assert self._checkpoint is not None
        return m.Restore(self._checkpoint)

    def _evaluation_due(self, version: int) -> bool:
        return self._evaluations.due(version, self._learned)

    def _record(self, rollout: RolloutState) -> None:
        self._journal.rollout(self._intake.due, rollout)
        self._guard.graded(rollout)

    def _group_graded(self, group: Group) -> None:
        if group.eval_step is not None:
            self._evaluations.graded(group)
        else:
            self._intake.graded(group)
            self._end_if_hopeless()

    def _end_if_hopeless(self) -> None:
        if self._intake.outage and not self._ending and self._settings.monitor.on_alarm != "warn":
            self._guard.catch_up(self._intake.due)  # the user has said what is to happen in an outage
            self._heed_alarms()
        if self._ending:
            return
        if outage := self._intake.outage:
            self._end(Ended("failed", outage))
        elif stalemate := self._intake.stalemate:
            self._end(Ended("stopped", stalemate, early=True), evaluate=True)

    def _heed_alarms(self) -> None:
        alarms, action = self._guard.alarms, self._settings.monitor.on_alarm
        if self._ending or self._intake.scheduler.taken == self._updates:
            return
        if alarms and action == "stop":
            reason = f"an alarm in {alarms[0].scope}, bad since step {alarms[0].since_step}: {alarms[0].cause}"
            self._journal.recorder.event("alarm_stop", step=self._intake.due, message=reason)
            self._end(Ended("stopped", reason, early=True))
        elif alarms and action == "pause" and not self._guard.paused:
            self._guard.pause(self._intake.due, alarms[0])
            self._intake.distrust()
        elif not alarms and self._guard.paused:
            self._guard.unpause(self._intake.due)
            self._intake.trust()

    def _updated(self, reply: m.Updated) -> None:
        batch, self._batch, self._learner_busy = self._batch, None, False
        assert batch is not None
        self._learned, self._position = self._learned + 1, self._intake.scheduler.position
        more = self._stopwatch.lap() | {"dropped_groups": self._intake.dropped, "logprob_gap": self._handover.gap}
        self._intake.dropped, self._update_seconds = 0, more["seconds"]
        advantages = batch.final_advantages(reply.advantages)
        self._journal.update(self._learned, batch.groups, advantages, reply.metrics | more, reply.skipped)
        if self._learned < self._updates:
            self._guard.send_canaries(self._learned)
        self._end_if_hopeless()

    def _lost(self, sender: int, message: m.Failed | Exited) -> None:
        failed = message if isinstance(message, m.Failed) else None
        what = message.how if isinstance(message, Exited) else f"failed: {message.reason}"
        reason = f"the {role(sender).removesuffix('-0')} {what} (see logs/{role(sender)}.log)"
        if sender <= LEARNER and failed and not failed.again:
            raise RunError(reason)
        if sender <= LEARNER or self._handover.is_receiving(sender):
            error = LearnerLostError(reason)
            error.out_of_memory = failed is not None and failed.out_of_memory
            raise error
        replacing = self._handover.started and sender not in self._handover.serving
        count = self._handover.was_lost(sender)
        # The signal that stops a run reaches vLLM too.
        needless = self._evaluations.given_up  # the run is ending, with no more to generate
        if not needless and (replacing or not failed) and self._crew.replace_engine(sender):
            told = f"{reason}; it is replaced, and its {count} answers start again"
            self._journal.tell("replaced", self._intake.due, told)
            return
        self._crew.retire_engine(sender)
        if needless:
            return
        if self._crew.engines and self._handover.started and (replacing or not failed):
            self._journal.tell("warning", self._intake.due, f"{reason}; the run goes on without it")
        else:  # the learner is alive, so what it has learned is saved first
            self._engine_error = reason
            self._end(Ended("failed", reason))

    def _wind_down(self, ended: Ended) -> None:
        if not self._pipeline.idle and not self._engine_error:
            self._collect_unfinished()
        groups = [*self._pipeline.abandon(self._engine_error), *self._intake.ready.values()]
        step = min(self._learned + 1, self._updates)
        for group in groups + (self._batch.groups if self._batch else []):
            if group.eval_step is None:
                self._journal.untrained(step, group, "run_failed" if ended.status == "failed" else "stopped")

    def _collect_unfinished(self) -> None:
        waiting = set(self._handover.serving)
        for engine in waiting:
            self._crew.engines[engine].send(m.Abort())
        deadline = time.monotonic() + _ABORT_SECONDS
        while waiting:
            try:
                sender, message = self._inbox.get(timeout=max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                return
            if isinstance(message, m.Generated | m.Aborted) and sender in waiting:
                for answer in message.answers:
                    self._pipeline.generation.take(answer)
            if isinstance(message, m.Aborted | m.Failed | Exited):
                waiting.discard(sender)
