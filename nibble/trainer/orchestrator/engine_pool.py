"""Sends rollouts to the engines for a turn, and knows which are there."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nibble.env.chat.tokenizer import Tokenizer
from nibble.trainer.messages import Answer, Generate, GenerationRequest
from nibble.trainer.orchestrator.groups import RolloutState
from nibble.trainer.orchestrator.worker_group import Crew


@dataclass
class _Ticket:
    """The engines' name for rollouts that share their context."""

    engine: int
    limit: int | None
    rollouts: dict[int, RolloutState]  # those that are unfinished, by their place in the request


class Generation:
    def __init__(self, crew: Crew, tokenizer: Tokenizer, seed: int) -> None:
        self._crew, self._tokenizer, self._seed = crew, tokenizer, seed
        self._tickets: dict[int, _Ticket] = {}
        self._issued = 0
        self._loads: dict[int, int] = {}  # unfinished answers on each engine that serves
        self._unsent: defaultdict[int, list[GenerationRequest]] = defaultdict(list)
        self._parked: list[tuple[Sequence[RolloutState], int | None]] = []  # while no engine serves

    @property
    def busy(self) -> bool:
        return bool(self._tickets)

    @property
    def working(self) -> list[int]:
        """The engines that have unfinished answers."""
        return [engine for engine, load in self._loads.items() if load]

    def ask(self, rollouts: Sequence[RolloutState], limit: int | None = None) -> None:
        """They go together to the least busy engine, so that their context is computed once.

        A later turn goes where the last one did, since that engine may still hold the conversation.
        """
        for rollout in rollouts:
            rollout.generating = True
        if not self._loads:
            self._parked.append((rollouts, limit))
            return
        last = rollouts[0].engine
        # Ties go to the lowest number, so that the choice does not depend on which engine loaded first.
        engine = last if last in self._loads else min(zip(self._loads.values(), self._loads, strict=True))[1]
        self._loads[engine] += len(rollouts)
        number, self._issued = self._issued, self._issued + 1
        self._tickets[number] = _Ticket(engine, limit, dict(enumerate(rollouts)))
        # New weights wait for an evaluation, so it must not wait behind the next updates' rollouts.
        seeds, urgent = tuple(map(self._seeds, rollouts)), rollouts[0].group.eval_step is not None
        self._unsent[engine].append(GenerationRequest(number, rollouts[0].context, seeds, limit, urgent=urgent))

    def join(self, engine: int) -> None:
        self._loads[engine] = 0
        parked, self._parked = self._parked, []
        for rollouts, limit in parked:
            self.ask(rollouts, limit)

    def leave(self, engine: int) -> int:
        """The turns that a dead engine held start again elsewhere. Gives their number."""
        self._unsent.pop(engine, None)
        self._loads.pop(engine, None)
        numbers = [number for number, ticket in self._tickets.items() if ticket.engine == engine]
        lost = [self._tickets.pop(number) for number in numbers]
        for ticket in lost:
            self.ask(list(ticket.rollouts.values()), ticket.limit)
        return sum(len(ticket.rollouts) for ticket in lost)

    def send(self) -> None:
        """All at once, so that timing cannot change what shares a batch."""
        while self._unsent:
            engine, requests = self._unsent.popitem()
            self._crew.engines[engine].send(Generate(requests))

    def take(self, answer: Answer) -> RolloutState:
        """Adds the turn to its rollout."""
        ticket = self._tickets[answer.group]
        rollout = ticket.rollouts.pop(answer.index)
        if not ticket.rollouts:
            del self._tickets[answer.group]
        self._loads[ticket.engine] -= 1
        rollout.generating, rollout.truncated = False, not answer.complete
        rollout.engine = ticket.engine
        text = self._tokenizer.decode_turn(rollout.context, answer.tokens)
        rollout.pieces.append(answer)
        rollout.messages.append({"role": "assistant", "content": text})
        return rollout

    def _seeds(self, rollout: RolloutState) -> tuple[int, ...]:
        # Every evaluation draws the same numbers, so that two of them differ by the weights alone.
        stream = 1 if rollout.group.eval_step is None else 2
        return self._seed, stream, rollout.group.id, rollout.index, rollout.turns
