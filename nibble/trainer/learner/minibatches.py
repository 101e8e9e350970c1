"""Cuts an update into gradient steps, and deals each step's answers to the learner's ranks."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nibble.config.settings import Settings
from nibble.trainer.learner.loss import token_weights
from nibble.trainer.learner.scoring import Item, micro_batches
from nibble.trainer.messages import Answer, TrainingGroup

_ONE = np.zeros(1, np.int32)
# Every rank must make as many passes as the others. One with nothing to do makes its pass on this.
FILLER = Item(_ONE, Answer(0, 0, _ONE, np.zeros(1, np.float32), _ONE, complete=True), 0.0, 0.0)


@dataclass(frozen=True)
class GradientStep:
    examples: range  # the update's, on all ranks
    batches: list[list[Item]]  # this rank's; a lone learner gets one, and cuts it to what fits


@dataclass(frozen=True)
class Share:
    """One rank's part in an update."""

    steps: list[GradientStep]
    tokens: int  # that go through a backward pass, on all ranks
    mean_logprob: float


def shares(examples: Sequence[TrainingGroup], settings: Settings, ranks: int, budget: int) -> list[Share]:
    count, answers = (settings.batch.minibatches, [answer for example in examples for answer in example.answers])
    chosen = (range(first, len(examples), count) for first in range(count))
    steps = {numbers: items for numbers in chosen if (items := _items(examples, numbers, settings))}
    dealt = {
        numbers: [[items]] if ranks == 1 else deal(items, ranks, budget, settings.cache.share_prompts)
        for numbers, items in steps.items()
    }
    common = (
        sum(item.answer.length for items in steps.values() for item in items),
        sum(float(answer.logprobs.sum()) for answer in answers) / sum(answer.length for answer in answers),
    )
    return [
        Share([GradientStep(numbers, hands[rank]) for numbers, hands in dealt.items()], *common)
        for rank in range(ranks)
    ]


def largest_share(settings: Settings, prompt_tokens: int, answer_tokens: int, budget: int) -> Share:
    """Makes up the passes that need the most memory: a full micro-batch, and the longest answer alone.

    A short pass comes first, after which the optimiser can take its memory.
    """

    def answers(count: int, length: int) -> list[Item]:
        tokens = np.zeros(length, np.int32)
        answer = Answer(0, 0, tokens, tokens.astype(np.float32), tokens, complete=True)
        return [Item(np.zeros(prompt_tokens, np.int32), answer, 0.0, 0.0)] * count

    most, sharing = settings.batch.prompts * settings.batch.answers_per_prompt, settings.cache.share_prompts
    length = min(answer_tokens, max(1, budget - prompt_tokens + 1))
    batches = [[replace(answers(1, 2)[0], prompt=_ONE)], next(micro_batches(answers(most, length), budget, sharing))]
    if length < answer_tokens:
        batches.append(answers(1, answer_tokens))
    return Share([GradientStep(range(0), [batch]) for batch in batches], 0, 0.0)


def _items(examples: Sequence[TrainingGroup], numbers: range, settings: Settings) -> list[Item]:
    """The answers of one gradient step that need a backward pass. The others count in its denominators."""
    rows = [
        (example.own_prompts[index] if example.own_prompts else example.prompt, answer, advantage, (number, index))
        for number in numbers
        for example in [examples[number]]
        for index, (answer, advantage) in enumerate(zip(example.answers, example.advantages, strict=True))
    ]
    if not rows:
        return []
    loss = settings.loss
    weights = token_weights([row[1].length for row in rows], loss.normalize, settings.sampling.max_new_tokens)
    always = loss.kl or loss.entropy or settings.algorithm == "ppo" or callable(loss.objective)
    overall = statistics.fmean(value for example in examples for value in example.advantages)

    def baseline(number: int, index: int) -> float:
        """Leaves the answer's own reward out of its group's mean, which would otherwise bias the gradient."""
        rewards = examples[number].advantages
        by_group = settings.critic.baseline == "group" and len(rewards) > 1
        return (sum(rewards) - rewards[index]) / (len(rewards) - 1) if by_group else overall

    return [
        Item(prompt, answer, advantage, weight, place, baseline(*place))
        for (prompt, answer, advantage, place), weight in zip(rows, weights, strict=True)
        if advantage or always
    ]


def deal(items: Sequence[Item], ranks: int, budget: int, share_prompts: bool) -> list[list[list[Item]]]:
    """Each rank's micro-batches. Ranks wait for each other at every layer, so those of a round are alike in size."""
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


def _tokens(batch: Sequence[Item]) -> int:
    return sum(len(item.answer.tokens) for item in batch)
