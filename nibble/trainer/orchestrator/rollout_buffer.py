"""Accounts for every training group, from the drawing of its prompt until an update takes it or it is dropped."""

import math
from collections.abc import Sequence

from nibble.api.prepare import Job
from nibble.core.endings import last_line
from nibble.env.chat.tokenizer import Prompt
from nibble.trainer.learner.advantages import is_tie
from nibble.trainer.orchestrator.batches import TrainingBatch
from nibble.trainer.orchestrator.groups import Group
from nibble.trainer.orchestrator.prompt_sampler import Draws, interleaved
from nibble.trainer.orchestrator.rollout_logger import Journal
from nibble.trainer.orchestrator.scheduler import Position, Scheduler

_FAILED_UPDATES = 4  # updates' worth of groups in a row with no reward at all are an outage
_FEWEST_FAILED = 32  # groups


class Intake:
    def __init__(self, job: Job, prompts: Sequence[Prompt], journal: Journal, position: Position) -> None:
        settings = self._settings = job.settings
        self._journal = journal
        weights = {name: source.weight for name, source in job.sources.items()}
        self._draw = Draws(interleaved(prompts, weights, settings.seed), position)
        self.scheduler = Scheduler(
            prompts=settings.batch.prompts,
            updates=settings.schedule.updates,
            max_staleness=settings.schedule.max_staleness,
            position=position,
        )
        self.ready: dict[int, Group] = {}  # graded, and waiting for an update
        self.dropped = 0  # groups, for the loop to read and reset
        self._trusted_from: float = 0  # a group with a lower id was under way during an alarm
        self._failed_groups = self._tied_groups = self._tied_updates = 0  # in a row
        self._last_failure = ""

    @property
    def due(self) -> int:
        """The next update."""
        return min(self.scheduler.taken + 1, self._settings.schedule.updates)

    @property
    def outage(self) -> str | None:
        """Why nothing can be trained on, once every rollout has failed for long."""
        if self._failed_groups < max(_FAILED_UPDATES * self._settings.batch.prompts, _FEWEST_FAILED):
            return None
        return f"every rollout of {self._failed_groups} groups in a row failed ({self._last_failure})"

    @property
    def stalemate(self) -> str | None:
        """Why there is nothing to learn, once every group has tied for long."""
        updates = max(self._tied_updates, self._tied_groups // self._settings.batch.prompts)
        if updates < self._settings.schedule.patience:
            return None
        return (
            f"in {updates} updates in a row every group's rewards tied, so there is nothing to learn from; "
            "check the reward, change the prompts' difficulty, or raise schedule.patience"
        )

    def admit(self, version: int, most: int | None = None) -> list[Group]:
        size = self._settings.batch.answers_per_prompt
        return [Group(number, self._draw(number), size) for number in self.scheduler.admit(version, most)]

    def graded(self, group: Group) -> None:
        rewards = [rollout.reward for rollout in group.rollouts]
        if group.id < self._trusted_from:
            self._drop(group, "paused")
        elif all(reward is None for reward in rewards):
            grade = group.rollouts[0].grade
            assert grade is not None
            self._failed_groups += 1
            self._last_failure = f"{grade.outcome}: {last_line(grade.error or '')}"
            self._drop(group, "failed")
        elif self._settings.batch.drop_ties and is_tie(rewards):
            self._failed_groups, self._tied_groups = 0, self._tied_groups + 1
            self._drop(group, "tied")
        else:
            self._failed_groups = self._tied_groups = 0
            self.ready[group.id] = group
            self.scheduler.finish(group.id)

    def take(self) -> TrainingBatch | None:
        if not (taken := self.scheduler.take()):
            return None
        batch = TrainingBatch.of([self.ready.pop(group) for group in taken], self._settings)
        self._tied_updates = 0 if batch.teaches else self._tied_updates + 1
        return batch

    def distrust(self) -> None:
        """Drops what is ready, and every group from now until `trust`."""
        self._trusted_from = math.inf
        self._failed_groups = self._tied_groups = self._tied_updates = 0
        while self.ready:
            self._drop(self.ready.popitem()[1], "paused")

    def trust(self) -> None:
        self._trusted_from = self.scheduler.admitted

    def _drop(self, group: Group, reason: str) -> None:
        self.dropped += 1
        self.scheduler.drop(group.id)
        self._journal.untrained(self.due, group, reason)
