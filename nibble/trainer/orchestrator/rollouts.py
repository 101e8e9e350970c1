"""Takes groups of rollouts from prompt through engine, tools and grader, and knows what is still on its way."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from nibble.api.prepare import Job
from nibble.core.outcomes import Fault, Outcome, floor
from nibble.env.chat.tokenizer import Tokenizer
from nibble.env.grades import Grade
from nibble.env.workers.tasks import GradingTask
from nibble.trainer.messages import Answer
from nibble.trainer.orchestrator.engine_pool import Generation
from nibble.trainer.orchestrator.groups import Group, RolloutState
from nibble.trainer.orchestrator.turns import Later, Turns
from nibble.trainer.orchestrator.worker_group import Crew


class Pipeline:
    def __init__(
        self,
        job: Job,
        crew: Crew,
        tokenizer: Tokenizer,
        later: Later,
        record: Callable[[RolloutState], None],
        done: Callable[[Group], None],
    ) -> None:
        """`record` is called once for every rollout, and `done` for every group that was not abandoned."""
        self.generation = Generation(crew, tokenizer, job.settings.seed)
        self._sources, self._graders, self._later = job.sources, crew.graders, later
        self._record, self._done = record, done
        self._turns = Turns(job, tokenizer, self.generation, crew.graders, later, self._spoken)
        self._groups: dict[Group, None] = {}
        self.grading = 0  # tasks that are with the graders

    @property
    def idle(self) -> bool:
        return not self._groups

    def start(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self._groups[group] = None
            if self._sources[group.prompt.env].has_turns:
                self._turns.start(group)
            else:
                self.generation.ask(group.rollouts)

    def generated(self, answers: Sequence[Answer]) -> None:
        for answer in answers:
            rollout = self.generation.take(answer)
            if answer.error:
                self._turns.end(rollout, Grade(Outcome.ENGINE_ERROR, Fault.INFRASTRUCTURE, error=answer.error))
            else:
                self._turns.answered(rollout)

    def abandon(self, engine_error: str | None) -> Iterator[Group]:
        """Ends every rollout that is still on its way, at the end of a run."""
        for group in list(self._groups):
            for rollout in group.rollouts:
                if rollout.grade is None:
                    lost = engine_error is not None and rollout.generating
                    rollout.grade = (
                        Grade(Outcome.ENGINE_ERROR, Fault.INFRASTRUCTURE, error=engine_error)
                        if lost
                        else Grade(Outcome.CANCELLED, Fault.NONE)
                    )
                    self._record(rollout)
            yield self._close(group)

    def _spoken(self, rollout: RolloutState, failure: Grade | None) -> None:
        group, source = rollout.group, self._sources[rollout.group.prompt.env]
        rollout.spoken = True
        if failure or not source.has_reward:
            self._graded([rollout], [failure or Grade(Outcome.COMPLETED, Fault.NONE, 0.0)])
        waiting = [other for other in (group.rollouts if source.grouped else [rollout]) if other.grade is None]
        if waiting and all(other.spoken for other in waiting):
            work = self._graders.grade(grading(waiting), grouped=source.grouped)
            self.grading += 1
            self._later(work, partial(self._came_back, waiting))

    def _came_back(self, rollouts: Sequence[RolloutState], grades: Sequence[Grade]) -> None:
        self.grading -= 1
        self._graded(rollouts, grades)

    def _graded(self, rollouts: Sequence[RolloutState], grades: Sequence[Grade]) -> None:
        for rollout, grade in zip(rollouts, grades, strict=True):
            if grade.reward is not None:
                grade = replace(grade, reward=grade.reward + rollout.earned, parts=rollout.parts | dict(grade.parts))
                if not math.isfinite(grade.reward or 0):
                    grade = Grade(Outcome.GRADER_ERROR, Fault.INFRASTRUCTURE, error="the rewards' sum overflows")
                elif rollout.truncated:
                    grade = replace(grade, outcome=Outcome.TRUNCATED, fault=Fault.MODEL)
            rollout.grade = grade
            if not _awaits_floor(rollout):
                self._record(rollout)
        group = rollouts[0].group
        if all(rollout.grade is not None for rollout in group.rollouts):
            self._done(self._close(group))

    def _close(self, group: Group) -> Group:
        del self._groups[group]
        lowest = floor([rollout.reward for rollout in group.rollouts])
        for rollout in filter(_awaits_floor, group.rollouts):
            assert rollout.grade is not None
            rollout.grade = replace(rollout.grade, reward=lowest)
            self._record(rollout)
        return group


def grading(rollouts: Sequence[RolloutState]) -> GradingTask:
    prompt = rollouts[0].group.prompt
    plain = all(len(rollout.messages) == 1 and rollout.prompt is prompt.row.prompt for rollout in rollouts)
    conversations = None if plain else tuple(rollout.conversation for rollout in rollouts)
    return GradingTask(prompt.env, prompt.row, tuple(rollout.text or "" for rollout in rollouts), conversations)


def _awaits_floor(rollout: RolloutState) -> bool:
    return rollout.grade is not None and rollout.grade.fault is Fault.MODEL and rollout.grade.reward is None
