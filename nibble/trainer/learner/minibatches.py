"""Splits an update into gradient steps, and each step's answers among the learner's ranks."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nibble.config.settings import Settings
from nibble.trainer.learner.loss import token_weights
from nibble.trainer.learner.scoring import Example, micro_batches
from nibble.trainer.messages import Answer, TrainingGroup

_ONE = np.zeros(1, np.int32)
# Every rank must make as many passes as the others. A rank with nothing to do makes its pass on this dummy.
FILLER = Example(_ONE, Answer(0, 0, _ONE, np.zeros(1, np.float32), _ONE, complete=True), 0.0, 0.0)


@dataclass(frozen=True)
class GradientStep:
    groups: range  # the indices, in the update, of the groups that this step trains on
    batches: list[list[Example]]  # this rank's micro-batches; a lone rank gets one, and cuts it to fit


@dataclass(frozen=True)
class RankWork:
    """What one learner rank has to compute in an update."""

    steps: list[GradientStep]
    tokens: int  # how many go through a backward pass, on all ranks together
    mean_logprob: float  # over all the update's sampled tokens


def split_update(groups: Sequence[TrainingGroup], settings: Settings, ranks: int, budget: int) -> list[RankWork]:
    """Returns each rank's work for an update on these groups. `budget` is the most tokens in a micro-batch."""
    count, answers = (settings.batch.minibatches, [answer for group in groups for answer in group.answers])
    chosen = (range(first, len(groups), count) for first in range(count))
    steps = {numbers: items for numbers in chosen if (items := _items(groups, numbers, settings))}
    assigned = {
        numbers: [[items]] if ranks == 1 else assign_to_ranks(items, ranks, budget, settings.cache.share_prompts)
        for numbers, items in steps.items()
    }
    common = (
        sum(item.answer.length for items in steps.values() for item in items),
        sum(float(answer.logprobs.sum()) for answer in answers) / sum(answer.length for answer in answers),
    )
    return [
        RankWork([GradientStep(numbers, by_rank[rank]) for numbers, by_rank in assigned.items()], *common)
        for rank in range(ranks)
    ]


def largest_work(settings: Settings, prompt_tokens: int, answer_tokens: int, budget: int) -> RankWork:
    """Returns dummy work with the passes that need the most memory: a full micro-batch, and the longest answer.

    `prompt_tokens` and `answer_tokens` are those of the longest rollout, and `budget` is the most tokens in a
    micro-batch. A short pass comes first, after which the optimiser can allocate its state.
    """

    def answers(count: int, length: int) -> list[Example]:
        tokens = np.zeros(length, np.int32)
        answer = Answer(0, 0, tokens, tokens.astype(np.float32), tokens, complete=True)
        return [Example(np.zeros(prompt_tokens, np.int32), answer, 0.0, 0.0)] * count

    most, sharing = settings.batch.prompts * settings.batch.answers_per_prompt, settings.cache.share_prompts
    length = min(answer_tokens, max(1, budget - prompt_tokens + 1))
    batches = [[replace(answers(1, 2)[0], prompt=_ONE)], next(micro_batches(answers(most, length), budget, sharing))]
    if length < answer_tokens:
        batches.append(answers(1, answer_tokens))
    return RankWork([GradientStep(range(0), [batch]) for batch in batches], 0, 0.0)


def _items(groups: Sequence[TrainingGroup], numbers: range, settings: Settings) -> list[Example]:
    """Returns the answers of the groups in `numbers` that need a backward pass, each with its weight in the loss."""
    rows = [
        (group.own_prompts[index] if group.own_prompts else group.prompt, answer, advantage, (number, index))
        for number in numbers
        for group in [groups[number]]
        for index, (answer, advantage) in enumerate(zip(group.answers, group.advantages, strict=True))
    ]
    if not rows:
        return []
    loss = settings.loss
    weights = token_weights([row[1].length for row in rows], loss.normalize, settings.sampling.max_new_tokens)
    always = loss.kl or loss.entropy or settings.algorithm == "ppo" or callable(loss.objective)
    overall = statistics.fmean(value for group in groups for value in group.advantages)

    def baseline(number: int, index: int) -> float:
        """Returns the mean reward to which the critic's prediction is added, for answer `index` of group `number`.

        It is the mean of the update, or of the group's other answers: the answer's own reward would add bias.
        """
        rewards = groups[number].advantages
        by_group = settings.critic.baseline == "group" and len(rewards) > 1
        return (sum(rewards) - rewards[index]) / (len(rewards) - 1) if by_group else overall

    return [
        Example(prompt, answer, advantage, weight, place, baseline(*place))
        for (prompt, answer, advantage, place), weight in zip(rows, weights, strict=True)
        if advantage or always
    ]


def assign_to_ranks(
    items: Sequence[Example], ranks: int, budget: int, share_prompts: bool
) -> list[list[list[Example]]]:
    """Cuts the answers into micro-batches of about `budget` tokens at most, and returns those of each rank.

    Every rank gets as many, with `FILLER` for any that it lacks. Those that run at the same time are of similar size.
    """
    batches = list(micro_batches(items, budget, share_prompts))
    lone = [batch for batch in batches if len(batch) == 1]
    heap = [(-_tokens(batch), number, batch) for number, batch in enumerate(batches) if len(batch) > 1]
    heapq.heapify(heap)
    count = len(batches)
    while count % ranks and heap:  # the largest is halved, until the last round is full
        batch = heapq.heappop(heap)[2]
        ends = np.cumsum([len(item.answer.tokens) for item in batch])
        middle = 1 + int(np.abs(ends[:-1] - ends[-1] / 2).argmin())
        for side, half in enumerate((batch[:middle], batch[middle:])):
            if len(half) == 1:
                lone.append(half)
            else:
                heapq.heappush(heap, (-_tokens(half), 2 * count + side, half))
        count += 1
    ordered = sorted([*lone, *(batch for _, _, batch in heap)], key=_tokens, reverse=True)
    ordered += [[FILLER]] * (-count % ranks)
    return [ordered[rank::ranks] for rank in range(ranks)]


def _tokens(batch: Sequence[Example]) -> int:
    return sum(len(item.answer.tokens) for item in batch)
