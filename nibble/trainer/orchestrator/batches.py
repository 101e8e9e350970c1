"""Turns graded groups into one update for the learner. The groups come from a dataset or a server's clients."""

from collections.abc import Sequence
from dataclasses import dataclass

from nibble.config.settings import Settings
from nibble.core.errors import RunError
from nibble.trainer.learner.advantages import group_advantages, is_tie
from nibble.trainer.messages import Answer, Ints, TrainingGroup, Update


@dataclass(frozen=True)
class Sample:
    """A recorded rollout, reduced to what an update needs."""

    ledger_id: int
    env: str | None
    reward: float | None  # None for a rollout that cannot be trained on
    sequences: tuple[tuple[Ints, Answer], ...] = ()  # prompts with their answers; a server has one for each turn
    penalty: float = 0.0  # taken from the reward for training only, so the ledger keeps the grader's own number


@dataclass(frozen=True)
class TrainingBatch:
    groups: list[list[Sample]]
    advantages: list[list[float | None]]  # None for a rollout that is left out; under PPO, the rewards
    teaches: bool  # whether any reward differs from those that it is compared with
    version: int  # of the policy before this update
    minibatches: int | None = None  # in place of `batch.minibatches`
    adapter: str | None = None

    @classmethod
    def of(cls, groups: list[list[Sample]], version: int, settings: Settings) -> "TrainingBatch":
        """Returns a batch of these groups with their advantages, for a policy that has had `version` updates.

        Each group must have a rollout with a reward. Raises `RunError` if a rollout is staler than
        `schedule.max_staleness`, or if the user's own advantage function fails.
        """
        rewards = [[None if s.reward is None else s.reward - s.penalty for s in group] for group in groups]
        if settings.algorithm == "ppo":
            batch = cls(groups, rewards, not is_tie([reward for group in rewards for reward in group]), version)
        else:
            advantages = [group_advantages(group, settings.loss.advantage) for group in rewards]
            batch = cls(groups, advantages, any(map(any, advantages)), version)
        oldest = max(batch.staleness(sample) for group in groups for sample in group if sample.reward is not None)
        if oldest > settings.schedule.max_staleness:
            raise RunError(f"a rollout is {oldest} updates stale, which is a bug in nibble's scheduler")
        return batch

    def staleness(self, sample: Sample) -> int:
        """Returns how many updates the policy has had since it sampled the rollout's oldest token."""
        return self.version - min(int(answer.versions[0]) for _, answer in sample.sequences)

    def to_update(self) -> Update:
        """Returns the command that has the learner train on this batch, without the rollouts that have no reward.

        Each (prompt, answer) pair of a rollout gets that rollout's advantage.
        """
        groups = []
        for group, advantages in zip(self.groups, self.advantages, strict=True):
            trained = [(sample, value) for sample, value in zip(group, advantages, strict=True) if value is not None]
            sequences = [(prompt, answer, value) for sample, value in trained for prompt, answer in sample.sequences]
            prompts, answers, values = zip(*sequences, strict=True)
            groups.append(TrainingGroup(prompts[0], answers, values, prompts))
        return Update(groups, self.version + 1, self.minibatches, self.adapter)

    def final_advantages(self, from_critic: Sequence[Sequence[float]] | None) -> list[list[float | None]]:
        """Returns each rollout's advantage, by group, with None for a rollout that has no reward.

        Under PPO, `from_critic` has the learner's mean advantage for each (prompt, answer) pair that it was sent, by
        group, and a rollout gets that of its first pair. Otherwise it is None, and `advantages` is returned.
        """
        if from_critic is None:
            return self.advantages
        final: list[list[float | None]] = []
        for group, by_sequence in zip(self.groups, from_critic, strict=True):
            final.append([])
            first = 0
            for sample in group:
                final[-1].append(None if sample.reward is None else by_sequence[first])
                first += 0 if sample.reward is None else len(sample.sequences)
        return final
