"""The trainer's side of the monitor: it grades the canaries, and holds training while an alarm lasts."""

import asyncio
import math
import time
from collections.abc import Sequence
from functools import partial

from nibble.api.prepare import Job
from nibble.core.ledger.layout import CHECKPOINT, LEDGER
from nibble.core.ledger.notes import Checkpoint, Note
from nibble.core.outcomes import Outcome, is_failure
from nibble.detect import Alarm
from nibble.detect.canary_set import Canary, CanarySet
from nibble.detect.session_monitor import PROBE
from nibble.detect.state_file import MonitorState, StateFile
from nibble.env.grades import Grade
from nibble.env.workers.graders import Graders
from nibble.env.workers.tasks import GradingTask
from nibble.trainer.orchestrator.groups import RolloutState
from nibble.trainer.orchestrator.rollout_logger import Journal
from nibble.trainer.orchestrator.rollouts import grading
from nibble.trainer.orchestrator.turns import Later

_PROBE_SECONDS = (0.25, 30.0)  # between probes of a paused run: it doubles while they go wrong
_CATCH_UP_SECONDS = 20.0


class Guard:
    def __init__(self, job: Job, graders: Graders, journal: Journal, later: Later) -> None:
        self.paused = False
        self._sources, self._graders, self._journal, self._later = job.sources, graders, journal, later
        self._out, self._board = job.out, StateFile(job.out) if job.monitored else None
        self._panel: CanarySet[GradingTask] = CanarySet(job.settings.monitor.canaries if job.monitored else 0)
        self._rounds = 0  # of canaries, under way
        self._probing = self._resting = self._went_wrong = False
        self._rest = _PROBE_SECONDS[0]

    @property
    def posted(self) -> MonitorState | None:
        return self._board.read() if self._board else None

    @property
    def alarms(self) -> list[Alarm]:
        """Those that last, and say that training on would learn from a broken environment."""
        return [alarm for alarm in (self.posted or MonitorState()).alarms if alarm.pollutes]

    def graded(self, rollout: RolloutState) -> None:
        grade, env = rollout.grade, rollout.group.prompt.env
        assert grade is not None
        self._went_wrong |= is_failure(grade.fault)
        scored = grade.outcome in (Outcome.COMPLETED, Outcome.TRUNCATED) and rollout.group.eval_step is None
        usable = scored and self._sources[env].has_canaries and not self.paused
        if usable and grade.reward is not None and self._panel.wants(env, grade.reward):
            self._panel.add(rollout.ledger_id, env, grade.reward, grading([rollout]))

    def send_canaries(self, step: int) -> None:
        async def grade_all() -> list[list[Grade]]:
            return await asyncio.gather(*(self._graders.grade(canary.item) for canary in canaries))

        if canaries := self._panel.round():
            self._rounds += 1
            self._later(grade_all(), partial(self._log_canaries, step, canaries))

    def catch_up(self, step: int) -> None:
        """Gives the monitor time to judge all that has happened. For a run that has nothing to train on anyway."""
        self._journal.recorder.event(PROBE, step=step)
        self._journal.recorder.flush()
        entries = Checkpoint.parse(Note.parse((self._out / LEDGER / CHECKPOINT).read_bytes()).text).size
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while (posted := self.posted) and posted.entries < entries and time.monotonic() < deadline:
            time.sleep(0.05)

    def pause(self, step: int, alarm: Alarm) -> None:
        self.paused, self._probing, self._rest = True, True, _PROBE_SECONDS[0]
        self._journal.tell("paused", step, f"no update is made until {alarm.scope} is healthy again")

    def unpause(self, step: int) -> None:
        self.paused = False
        self._journal.tell("unpaused", step, "training goes on")

    def probe_due(self, step: int) -> bool:
        """For a paused run with no rollouts under way. If it is due, the canaries have been sent."""
        if self._rounds or self._resting:
            return False
        if self._probing:
            self._journal.recorder.event(PROBE, step=step)
            self._rest = min(2 * self._rest, _PROBE_SECONDS[1]) if self._went_wrong else _PROBE_SECONDS[0]
            self._probing, self._resting = False, True
            self._later(asyncio.sleep(self._rest), self._rested)
            return False
        self._probing, self._went_wrong = True, False
        self.send_canaries(step)
        return True

    def _rested(self, _: None) -> None:
        self._resting = False

    def _log_canaries(self, step: int, canaries: Sequence[Canary[GradingTask]], grades: list[list[Grade]]) -> None:
        self._rounds -= 1
        rows = []
        for canary, [grade] in zip(canaries, grades, strict=True):
            fields = {"env": canary.env, "original_reward": canary.reward, "error": grade.error}
            if grade.reward is None:  # it was graded once, so this is never the model's fault
                fields["outcome"] = Outcome.GRADER_ERROR if grade.outcome is Outcome.CRASHED else grade.outcome
            rows.append((canary.rollout, fields | {"reward": grade.reward}))
            self._went_wrong |= grade.reward is None or not math.isclose(grade.reward, canary.reward)
        self._journal.recorder._log_canaries(step, rows)
