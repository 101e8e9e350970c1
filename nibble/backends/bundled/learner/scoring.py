"""Cuts examples into micro-batches, and scores a micro-batch's answer tokens under a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.backends.bundled.compute.decoder import hidden_states, slow_path_reason
from nibble.backends.bundled.compute.logprobs import chosen_logprobs, head_logprobs
from nibble.backends.bundled.compute.packing import Pack, Tree
from nibble.backends.bundled.messages import Answer, Ints


@dataclass(frozen=True, eq=False)
class Item:
    """One answer as the learner sees it."""

    prompt: Ints
    answer: Answer
    advantage: float  # under PPO, the reward
    weight: float  # of each of its tokens in the loss
    place: tuple[int, int] = (0, 0)  # its example in the update, and its answer in that


def micro_batches(items: Sequence[Item], budget: int, share_prompts: bool) -> Iterator[list[Item]]:
    """Batches of at most `budget` tokens, or of one longer answer. A group that fits a batch is not split."""
    batch: list[Item] = []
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


def _by_prompt(items: Sequence[Item], share_prompts: bool) -> list[list[Item]]:
    groups: list[list[Item]] = []
    for item in items:
        if share_prompts and groups and np.array_equal(groups[-1][0].prompt, item.prompt):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def score(
    model: Any, items: Sequence[Item], temperature: float, *, share_prompts: bool = True, recompute: bool = False
) -> Tensor:
    """The log-probability of every token that the model sampled, answer after answer: [tokens]."""
    if slow_path_reason(model.config):
        return torch.cat([_score_alone(model, item, temperature) for item in items])
    hidden = hidden_for(model, items, share_prompts=share_prompts, recompute=recompute)
    own = np.concatenate([item.answer.tokens[item.answer.own] for item in items])
    kept = list(chain.from_iterable(item.answer.kept or () for item in items)) or None
    return head_logprobs(hidden, model.lm_head.weight, torch.from_numpy(own).long().to(model.device), temperature, kept)


def hidden_for(model: Any, items: Sequence[Item], *, share_prompts: bool = True, recompute: bool = False) -> Tensor:
    """The last hidden state before each token that the model sampled: [tokens, width]."""
    if slow_path_reason(model.config):
        return torch.cat([_alone(model.base_model, item, lambda output: output.last_hidden_state) for item in items])
    # An answer's last token predicts nothing, so it is not fed.
    trees = [Tree(g[0].prompt, [i.answer.tokens[:-1] for i in g]) for g in _by_prompt(items, share_prompts)]
    pack = Pack(trees, model.device)
    own = np.concatenate([item.answer.own for item in items])
    rows = torch.from_numpy(np.concatenate(pack.predicting_rows())[own]).to(model.device)
    return hidden_states(model, pack.tokens, pack.positions, pack.attend, rows, recompute)


def _score_alone(model: Any, item: Item, temperature: float) -> Tensor:
    logits = _alone(model, item, lambda output: output.logits, logits_to_keep=len(item.answer.tokens))
    targets = torch.from_numpy(item.answer.tokens[item.answer.own]).long().to(model.device)
    return chosen_logprobs(logits, targets, temperature, item.answer.kept)


def _alone(model: Any, item: Item, part: Callable[[Any], Tensor], **options: int) -> Tensor:
    """A part of transformers' own output, at the places that predict the model's own tokens."""
    tokens = torch.from_numpy(np.concatenate([item.prompt, item.answer.tokens[:-1]])).long().to(model.device)
    output = part(model(input_ids=tokens[None], use_cache=False, **options))
    return output[0, -len(item.answer.tokens) :][torch.from_numpy(item.answer.own).to(model.device)]
