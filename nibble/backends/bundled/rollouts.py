"""Takes groups of rollouts from prompt through engine and grader, and knows what is still on its way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from nibble.backends.bundled.advantages import floor
from nibble.backends.bundled.crew import Crew
from nibble.backends.bundled.messages import Answer, Generate, Request
from nibble.backends.bundled.prompts import Prompt, Tokenizer
from nibble.core.outcomes import Fault, Outcome
from nibble.env.grades import Grade


@dataclass(eq=False)
class Rollout:
    answer: Answer | None = None
    text: str | None = None
    grade: Grade | None = None
    ledger_id: int = -1  # until it is recorded

    @property
    def reward(self) -> float | None:
        return self.grade.reward if self.grade else None


@dataclass(eq=False)
class Group:
    id: int  # unique among the run's training groups, or within one evaluation
    prompt: Prompt
    size: int
    eval_step: int | None = None  # None for training
    rollouts: list[Rollout] = field(init=False)

    def __post_init__(self) -> None:
        self.rollouts = [Rollout() for _ in range(self.size)]


@dataclass(frozen=True)
class Graded:
    ticket: int
    index: int
    grade: Grade


class Pipeline:
    def __init__(
        self,
        crew: Crew,
        tokenizer: Tokenizer,
        seed: int,
        post: Callable[[Graded], None],
        record: Callable[[Group, Rollout], None],
    ) -> None:
        """`post` brings a grade back to the driver's thread. `record` is called once for every rollout."""
        self._crew, self._tokenizer, self._seed, self._post, self._record = (
            crew,
            tokenizer,
            seed,
            post,
            record,
        )
        self._groups: dict[int, Group] = {}  # by ticket, which is the engines' name for a group
        self._tickets = 0
        self._loads = Counter(dict.fromkeys(range(len(crew.engines)), 0))  # unfinished answers on each engine

    @property
    def idle(self) -> bool:
        return not self._groups

    def start(self, groups: Sequence[Group]) -> None:
        """A group goes whole to the least busy engine, so that its prompt is computed once."""
        requests = defaultdict(list)
        for group in groups:
            ticket, self._tickets = self._tickets, self._tickets + 1
            self._groups[ticket] = group
            # Every evaluation draws the same numbers, so that two of them differ by the weights alone.
            stream = 1 if group.eval_step is None else 2
            seeds = tuple((self._seed, stream, group.id, index) for index in range(group.size))
            engine = min(self._loads, key=self._loads.__getitem__)
            self._loads[engine] += group.size
            requests[engine].append(Request(ticket, group.prompt.tokens, seeds))
        for engine, batch in requests.items():
            self._crew.engines[engine].send(Generate(batch))

    def generated(self, engine: int, answers: Sequence[Answer]) -> None:
        self._loads[engine] -= len(answers)
        for answer in answers:
            text = self.keep(answer)

            def deliver(grade: Grade, answer: Answer = answer) -> None:
                self._post(Graded(answer.group, answer.index, grade))

            if answer.error:
                deliver(Grade(Outcome.ENGINE_ERROR, Fault.INFRASTRUCTURE, error=answer.error))
            else:
                self._crew.graders.submit(text, self._groups[answer.group].prompt.row, deliver)

    def keep(self, answer: Answer) -> str:
        rollout = self._groups[answer.group].rollouts[answer.index]
        rollout.answer, rollout.text = answer, self._tokenizer.decode(answer.tokens)
        return rollout.text

    def graded(self, message: Graded) -> Group | None:
        """Returns the group when this was its last grade."""
        group, grade = self._groups[message.ticket], message.grade
        rollout = group.rollouts[message.index]
        assert rollout.answer is not None
        if grade.outcome is Outcome.COMPLETED and not rollout.answer.complete:
            grade = replace(grade, outcome=Outcome.TRUNCATED, fault=Fault.MODEL)
        rollout.grade = grade
        if not _awaits_floor(rollout):
            self._record(group, rollout)
        if any(rollout.grade is None for rollout in group.rollouts):
            return None
        return self._close(message.ticket)

    def abandon(self, engine_error: str | None) -> Iterator[Group]:
        """Ends every rollout that is still on its way, at the end of a run."""
        for ticket, group in list(self._groups.items()):
            for rollout in group.rollouts:
                if rollout.grade is None:
                    lost = engine_error is not None and rollout.answer is None
                    rollout.grade = (
                        Grade(Outcome.ENGINE_ERROR, Fault.INFRASTRUCTURE, error=engine_error)
                        if lost
                        else Grade(Outcome.CANCELLED, Fault.NONE)
                    )
                    self._record(group, rollout)
            yield self._close(ticket)

    def _close(self, ticket: int) -> Group:
        group = self._groups.pop(ticket)
        lowest = floor([rollout.reward for rollout in group.rollouts])
        for rollout in filter(_awaits_floor, group.rollouts):
            assert rollout.grade is not None
            rollout.grade = replace(rollout.grade, reward=lowest)
            self._record(group, rollout)
        return group


def _awaits_floor(rollout: Rollout) -> bool:
    return rollout.grade is not None and rollout.grade.fault is Fault.MODEL and rollout.grade.reward is None
