"""Turns graded groups into what the learner trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

from nibble.config.settings import Settings
from nibble.core.errors import RunError
from nibble.trainer.learner.advantages import group_advantages, is_tie, overlong_penalty
from nibble.trainer.messages import TrainingGroup, Update
from nibble.trainer.orchestrator.groups import Group


@dataclass(frozen=True)
class TrainingBatch:
    groups: list[Group]
    advantages: list[list[float | None]]  # None for a rollout that is left out; under PPO, the rewards
    teaches: bool  # whether any reward differs from those that it is compared with

    @classmethod
    def of(cls, groups: list[Group], settings: Settings) -> "TrainingBatch":
        rewards = [_shaped(group, settings) for group in groups]
        if settings.algorithm == "ppo":
            return cls(groups, rewards, not is_tie([reward for group in rewards for reward in group]))
        advantages = [group_advantages(group, settings.loss.advantage) for group in rewards]
        return cls(groups, advantages, any(map(any, advantages)))

    def update(self, number: int, max_staleness: int) -> Update:
        examples = []
        for group, values in zip(self.groups, self.advantages, strict=True):
            valid = [(r, r.answer, r.opening, a) for r, a in zip(group.rollouts, values, strict=True) if a is not None]
            rollouts, answers, openings, kept = zip(*valid, strict=True)
            if (oldest := max(rollout.staleness(number) for rollout in rollouts)) > max_staleness:
                raise RunError(f"group {group.id} is {oldest} updates stale, which is a bug in nibble's scheduler")
            examples.append(TrainingGroup(group.prompt.tokens, answers, kept, openings))
        return Update(examples, number)

    def final_advantages(self, from_critic: Sequence[Sequence[float]] | None) -> list[list[float | None]]:
        if from_critic is None:
            return self.advantages
        pairs = zip(self.advantages, map(iter, from_critic), strict=True)
        return [[None if reward is None else next(found) for reward in group] for group, found in pairs]


def _shaped(group: Group, settings: Settings) -> list[float | None]:
    """The ledger keeps the grader's own number. With turns, the longest counts."""
    limit, share = settings.sampling.max_new_tokens, settings.loss.overlong
    return [
        None if r.reward is None else r.reward - overlong_penalty(max(piece.length for piece in r.pieces), limit, share)
        for r in group.rollouts
    ]
