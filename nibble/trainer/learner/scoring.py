"""Cuts answers into micro-batches, and computes the log-probabilities of a micro-batch's tokens under a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.trainer.learner.unpacked import hidden_unpacked, score_unpacked
from nibble.trainer.messages import Answer, Ints
from nibble.trainer.models.decoder import hidden_states, recomputing
from nibble.trainer.models.families import slow_path_reason
from nibble.trainer.models.hardware import to_device
from nibble.trainer.models.logprobs import head_logprobs
from nibble.trainer.models.packing import Pack, PromptTree


@dataclass(frozen=True, eq=False)
class Example:
    """One answer to train on, with its prompt and what the loss needs to know about it."""

    prompt: Ints
    answer: Answer
    advantage: float  # under PPO, the reward
    weight: float  # the weight of each of its tokens in the loss
    place: tuple[int, int] = (0, 0)  # its group's index in the update, and its own in the group
    baseline: float = 0.0  # under PPO, a mean reward to which the critic's prediction is added


def micro_batches(items: Sequence[Example], budget: int, share_prompts: bool) -> Iterator[list[Example]]:
    """Yields the answers in order, in batches of at most `budget` tokens. A longer answer is a batch by itself.

    With `share_prompts`, neighbours with the same prompt count it once, and stay together if they fit one batch.
    """
    batch: list[Example] = []
    size = 0
    for group in _by_prompt(items, share_prompts):
        prompt = len(group[0].prompt)
        whole = prompt + sum(len(item.answer.tokens) - 1 for item in group)
        if batch and size + whole > budget:
            yield batch
            batch, size = [], 0
        size += prompt
        for item in group:
            if batch and size + len(item.answer.tokens) - 1 > budget:
                yield batch
                batch, size = [], prompt
            batch.append(item)
            size += len(item.answer.tokens) - 1
    if batch:
        yield batch


def _by_prompt(items: Sequence[Example], share_prompts: bool) -> list[list[Example]]:
    groups: list[list[Example]] = []
    for item in items:
        if share_prompts and groups and np.array_equal(groups[-1][0].prompt, item.prompt):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def batch_tokens(items: Sequence[Example], share_prompts: bool) -> int:
    """Counts the tokens that a micro-batch feeds to the model."""
    return sum(tree.size for tree in _trees(items, share_prompts))


def score(
    model: Any, items: Sequence[Example], temperature: float, *, share_prompts: bool = True, recompute: float = 0
) -> Tensor:
    """Returns the log-probability of every token that the model sampled, answer after answer: [tokens].

    The model has been through `decoder.prepare`. `recompute` is the fraction of layers to checkpoint.
    """
    if slow_path_reason(model.config):
        with recomputing(model, recompute):
            return torch.cat([score_unpacked(model, item.prompt, item.answer, temperature) for item in items])
    hidden = hidden_for(model, items, share_prompts=share_prompts, recompute=recompute)
    own = np.concatenate([item.answer.tokens[item.answer.own] for item in items], dtype=np.int64)
    kept = list(chain.from_iterable(item.answer.kept or () for item in items)) or None
    return head_logprobs(hidden, model.lm_head.weight, to_device(own, hidden.device), temperature, kept)


def hidden_for(model: Any, items: Sequence[Example], *, share_prompts: bool = True, recompute: float = 0) -> Tensor:
    """Returns the last hidden state [tokens, width] before each token that the model sampled, answer after answer."""
    with recomputing(model, recompute):
        if slow_path_reason(model.config):
            return torch.cat([hidden_unpacked(model, item.prompt, item.answer) for item in items])
        pack = Pack(_trees(items, share_prompts), model.device)
        own = np.concatenate([item.answer.own for item in items])
        rows = to_device(np.concatenate(pack.predicting_rows())[own], model.device)
        return hidden_states(model, pack.tokens, pack.positions, pack.attend, pack.each_sequence).index_select(0, rows)


def _trees(items: Sequence[Example], share_prompts: bool) -> list[PromptTree]:
    """Returns the model's input for these answers, without each answer's last token, which predicts nothing."""
    return [PromptTree(g[0].prompt, [item.answer.tokens[:-1] for item in g]) for g in _by_prompt(items, share_prompts)]
