"""Pauses or stops the run on the monitor's alarms, and grades canaries: earlier answers, to see if a grader changed.

One handler lasts for the whole run, so a pause and the canaries outlive a learner that is lost.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence

from nibble.core.ledger.layout import CHECKPOINT, LEDGER
from nibble.core.ledger.notes import Checkpoint, Note
from nibble.core.outcomes import Outcome, is_failure
from nibble.detect import Alarm
from nibble.detect.canary_set import Canary, CanarySet
from nibble.detect.session_monitor import PROBE
from nibble.detect.state_file import StateFile
from nibble.env.workers.tasks import GradingTask
from nibble.trainer.job import Job
from nibble.trainer.orchestrator.context import RunContext
from nibble.trainer.orchestrator.groups import RolloutState, grading_task

_POLL_SECONDS = 0.05  # between two readings of the monitor's state file
_SHORTEST_REST, _LONGEST_REST = 0.25, 30.0  # seconds between probes, which double while the probes go wrong
_MONITOR_SECONDS = 20.0  # the longest that a run waits for its monitor


class AlarmHandler:
    def __init__(self, job: Job) -> None:
        self.paused = False
        self._job, self._state_file = job, StateFile(job.out)
        self._canaries: CanarySet[GradingTask] = CanarySet(job.settings.monitor.canaries if job.monitored else 0)
        self._on_pause: Callable[[bool], None] | None = None
        self._probe_went_wrong = False

    def follow_pauses(self, listener: Callable[[bool], None]) -> None:
        """Calls `listener` with True when a pause begins or is already on, and with False when it ends."""
        self._on_pause = listener
        if self.paused:
            listener(True)

    async def watch(self, run: RunContext) -> None:
        """Polls the monitor's alarms, and pauses, unpauses or stops the run as `monitor.on_alarm` says.

        It runs until it is cancelled, but returns at once if that setting is "warn" or the run has no monitor.
        """
        while self._job.monitored and self._job.settings.monitor.on_alarm != "warn":
            self._act_on_alarms(run)
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for_monitor(self, run: RunContext) -> None:
        """Waits up to 20 s for the monitor to judge all that is recorded, then pauses or stops the run on an alarm."""
        run.logger.recorder.event(PROBE, step=run.next_step)
        await asyncio.to_thread(run.logger.recorder.flush)
        entries = Checkpoint.parse(Note.parse((self._job.out / LEDGER / CHECKPOINT).read_bytes()).text).size
        deadline = time.monotonic() + _MONITOR_SECONDS
        while self._state_file.read().entries < entries and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        self._act_on_alarms(run)

    async def probe_while_paused(self, run: RunContext, run_groups: Callable[[bool], Awaitable[None]]) -> None:
        """Gives the monitor fresh evidence during a pause, so that it can tell when the environment has recovered.

        `run_groups` returns once no group is running. Given True, it first starts an update's worth of new ones.
        """
        while True:
            await run.changes.until(lambda: self.paused)
            await run_groups(False)
            rest = _SHORTEST_REST
            while self.paused:
                run.logger.recorder.event(PROBE, step=run.next_step)
                rest = min(2 * rest, _LONGEST_REST) if self._probe_went_wrong else _SHORTEST_REST
                await asyncio.sleep(rest)
                if self.paused and not run.shutdown.ending:
                    self._probe_went_wrong = False
                    failing = any(alarm.kind == "failures" for alarm in self._alarms())
                    await asyncio.gather(self.grade_canaries(run, run.next_step), run_groups(failing))

    def observe(self, rollout: RolloutState) -> None:
        """Notes whether a recorded rollout failed, and may keep it as a canary, whose answer is graded again later."""
        grade, env = rollout.grade, rollout.group.prompt.env
        assert grade is not None
        assert rollout.ledger_id is not None
        self._probe_went_wrong |= is_failure(grade.fault)
        scored = grade.outcome in (Outcome.COMPLETED, Outcome.TRUNCATED) and rollout.group.eval_step is None
        usable = scored and self._job.environments[env].has_canaries and not self.paused
        if usable and grade.reward is not None and self._canaries.wants(env, grade.reward):
            self._canaries.add(rollout.ledger_id, env, grade.reward, grading_task([rollout]))

    async def grade_canaries(self, run: RunContext, step: int) -> None:
        """Grades earlier answers again and records their rewards, from which the monitor sees a grader change."""
        canaries: Sequence[Canary[GradingTask]] = self._canaries.round()
        grades = await asyncio.gather(*(run.graders.grade(canary.item) for canary in canaries))
        rows = []
        for canary, [grade] in zip(canaries, grades, strict=True):
            fields = {"env": canary.env, "original_reward": canary.reward, "reward": grade.reward, "error": grade.error}
            if grade.reward is None:  # it was graded once before, so this is never the model's fault
                fields["outcome"] = Outcome.GRADER_ERROR if grade.outcome is Outcome.CRASHED else grade.outcome
            rows.append((canary.rollout, fields))
            self._probe_went_wrong |= grade.reward is None or not math.isclose(grade.reward, canary.reward)
        if rows:
            run.logger.recorder._log_canaries(step, rows)

    def _alarms(self) -> list[Alarm]:
        """Returns the active alarms which say that further training would learn from a broken environment."""
        return [alarm for alarm in self._state_file.read().alarms if alarm.pollutes]

    def _act_on_alarms(self, run: RunContext) -> None:
        alarms, settings = self._alarms(), self._job.settings
        if run.shutdown.ending or run.updates_begun == settings.schedule.updates or bool(alarms) == self.paused:
            return
        if settings.monitor.on_alarm == "stop":
            reason = f"an alarm in {alarms[0].scope}, bad since step {alarms[0].since_step}: {alarms[0].cause}"
            run.logger.recorder.event("alarm_stop", step=run.next_step, message=reason)
            run.shutdown.stop(reason, early=True)
        else:
            self.paused = bool(alarms)
            if alarms:
                run.logger.warn("paused", run.next_step, f"no update is made until {alarms[0].scope} is healthy again")
            else:
                run.logger.warn("unpaused", run.next_step, "training goes on")
            if self._on_pause:
                self._on_pause(self.paused)
        run.changes.announce()
