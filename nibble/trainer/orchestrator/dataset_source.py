"""Keeps the engines busy with the dataset's prompts and with evaluations, and collects the graded groups."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from nibble.trainer.messages import UNKNOWN
from nibble.trainer.orchestrator.alarm_handler import AlarmHandler
from nibble.trainer.orchestrator.batches import TrainingBatch
from nibble.trainer.orchestrator.context import RunContext
from nibble.trainer.orchestrator.evaluations import EvaluationSchedule
from nibble.trainer.orchestrator.groups import Group
from nibble.trainer.orchestrator.resume import ResumePoint
from nibble.trainer.orchestrator.rollout_buffer import RolloutBuffer
from nibble.trainer.orchestrator.rollouts import abandon_group, run_group
from nibble.trainer.preflight import Inputs


class DatasetSource:
    """The `BatchSource` of `nibble.train`, which makes batches by running rollouts on the dataset's prompts."""

    def __init__(
        self, inputs: Inputs, run: RunContext, start: ResumePoint, alarms: AlarmHandler, evaluations: EvaluationSchedule
    ) -> None:
        self._run, self._alarms, self._evaluations, self._held_out = run, alarms, evaluations, inputs.held_out
        self._in_training = inputs.in_training
        self._buffer = RolloutBuffer(run, inputs.prompts, start.position)
        self._position = start.position
        self._running: dict[Group, None] = {}  # in the order in which they started
        self._evaluating = False
        alarms.follow_pauses(self._buffer.set_paused)

    async def feed(self) -> None:
        """Starts the evaluations and training groups that may start, after each change in the run, until cancelled."""
        run = self._run
        run.tasks.start(self._alarms.probe_while_paused(run, self._probe))
        # A synchronous run starts work only on idle engines, so that timing cannot change what shares a batch.
        overlaps = run.job.settings.schedule.max_staleness > 0
        while True:
            await self._end_if_hopeless()
            version = run.weight_sync.serving_version
            if version != UNKNOWN and not self._alarms.paused:
                if not self._evaluating and self._evaluations.is_due(version) and (overlaps or not self._running):
                    self._start_evaluation(version)
                if not run.shutdown.ending and (overlaps or not self._running):
                    self._start_training(self._buffer.new_groups(version))
            await run.changes.next()

    def take_batch(self) -> TrainingBatch | None:
        return self._buffer.take()

    def finish_batch(self) -> dict[str, Any]:
        self._position = self._buffer.scheduler.position
        dropped, self._buffer.dropped = self._buffer.dropped, 0
        return {"dropped_groups": dropped}

    def report(self, metrics: dict[str, Any]) -> None:
        """Does nothing, since only a server has clients that wait for an update's metrics."""

    def position(self) -> dict[str, Any]:
        return asdict(self._position)

    def has_promised_work(self) -> bool:
        return False

    def is_catching_up(self) -> bool:
        return False

    def updates_on_record(self) -> int:
        return 0

    def abandon(self, reason: str, engine_error: str | None) -> None:
        for group in self._running:
            abandon_group(self._run, group, engine_error)
        step = min(self._run.updates_made + 1, self._run.job.settings.schedule.updates)
        for group in [*self._running, *self._buffer.ready.values()]:
            if group.eval_step is None:
                self._run.logger.untrained(step, (rollout.ledger_id for rollout in group.rollouts), reason)

    def _start_training(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self._running[group] = None
            self._run.tasks.start(self._run_and_buffer(group))

    async def _run_and_buffer(self, group: Group) -> None:
        await run_group(self._run, group)
        del self._running[group]
        self._buffer.add(group)
        self._run.changes.announce()

    def _start_evaluation(self, version: int) -> None:
        samples = self._run.job.settings.eval.samples
        groups = [Group(number, prompt, samples, eval_step=version) for number, prompt in enumerate(self._held_out)]
        self._evaluating = True
        self._running |= dict.fromkeys(groups)
        self._run.tasks.start(self._evaluate(version, groups))

    async def _evaluate(self, version: int, groups: list[Group]) -> None:
        await asyncio.gather(*(run_group(self._run, group) for group in groups))
        for group in groups:
            del self._running[group]
        threshold = self._run.job.settings.eval.threshold
        self._run.logger.evaluation(version, groups, threshold, in_training=self._in_training)
        self._evaluating, self._evaluations.evaluated = False, version
        self._run.changes.announce()

    async def _probe(self, with_new_groups: bool) -> None:
        """Waits until no group is running. With `with_new_groups`, it first starts up to an update's worth of them.

        A paused run uses it to see whether its rollouts still fail.
        """
        version = self._run.weight_sync.serving_version
        if with_new_groups and version != UNKNOWN:
            self._start_training(self._buffer.new_groups(version, self._run.job.settings.batch.prompts))
        await self._run.changes.until(lambda: not self._running)

    async def _end_if_hopeless(self) -> None:
        """Fails the run if every rollout has failed for long, or stops it if every group's rewards have long tied."""
        run = self._run
        if self._buffer.outage and not run.shutdown.ending and run.job.settings.monitor.on_alarm != "warn":
            await self._alarms.wait_for_monitor(run)  # the user has said what is to happen in an outage
        if run.shutdown.ending:
            return
        if outage := self._buffer.outage:
            run.shutdown.fail(outage)
        elif stalemate := self._buffer.stalemate:
            run.shutdown.stop(stalemate, early=True, evaluate=True)
