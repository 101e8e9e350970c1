"""Runners compute next-token logits for the torch engine, with nibble's paged KV cache or with transformers' own."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from nibble.trainer.inference.cache import BLOCK, PagedCache, Span, blocks_for
from nibble.trainer.inference.prepack import prepack
from nibble.trainer.messages import Ints
from nibble.trainer.models.attention import Layer, attention_dtype
from nibble.trainer.models.decoder import hidden_states, prepare
from nibble.trainer.models.families import body_of
from nibble.trainer.models.hardware import to_device
from nibble.trainer.models.packing import Pack, PromptTree

AnswerKey = tuple[int, int]  # identifies an answer: its request's id, and its index in that request


class Runner(Protocol):
    """Runs the model's forward passes, and holds the KV cache of the sequences that are being generated."""

    def fits(self, trees: Sequence[PromptTree]) -> bool:
        """Returns whether the cache has room for these prompts and for every running sequence's next token."""

    def start(self, trees: Sequence[PromptTree], keys: Sequence[AnswerKey]) -> Tensor:
        """Starts a sequence for each branch of the trees, under the matching item of `keys`.

        Returns their next-token logits [keys, vocabulary].
        """

    def extend(self, keys: Sequence[AnswerKey], tokens: Sequence[int]) -> Tensor:
        """Appends one of `tokens` to each sequence in `keys`, which must list all that are running.

        Returns their next-token logits [keys, vocabulary].
        """

    def release(self, key: AnswerKey) -> None: ...

    def clear(self) -> None:
        """Frees the cache of every sequence, even after a call that failed halfway."""

    def score(self, tokens: Ints) -> Tensor:
        """Returns the logits [tokens, vocabulary] after each token of one sequence, without using the cache."""

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Copies new weights into the model, by parameter name. The KV cache stays as it is."""


def block_bytes(model: Any) -> int:
    layers, heads, dim = cache_shape(model)
    return 2 * layers * heads * dim * BLOCK * attention_dtype(model.get_input_embeddings().weight).itemsize


def cache_shape(model: Any) -> tuple[int, int, int]:
    """Returns the number of layers, the number of KV heads, and the size of a head."""
    body = body_of(model)
    return len(body.layers), body.config.num_key_value_heads, body.layers[0].self_attn.head_dim


def blocks_to_start(trees: Sequence[PromptTree]) -> int:
    """Returns the cache blocks needed to start these trees and give each branch one more token."""
    return sum(blocks_for(len(t.prompt)) + sum(blocks_for(len(b) + 1) for b in t.branches) for t in trees)


@torch.no_grad()
def copy_parameters(model: Any, weights: Mapping[str, Tensor]) -> None:
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name])


def prefill(model: Any, trees: Sequence[PromptTree], store: Callable[[int, Tensor, Tensor], None]) -> Tensor:
    """Runs the model over whole trees, and returns the logits [branches, vocabulary] after each branch.

    `store` is called with each layer's index, keys and values, to put them in the cache.
    """
    pack = Pack(trees, model.device)

    def attend(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        store(layer.index, keys, values)
        return pack.attend(layer, queries, keys, values)

    last = np.unique([rows[-1] for rows in pack.predicting_rows()], return_inverse=True)
    rows, repeats = (to_device(array, model.device) for array in last)
    logits: Tensor = model.lm_head(hidden_states(model, pack.tokens, pack.positions, attend)[rows])
    return logits[repeats]


def score_packed(model: Any, tokens: Ints) -> Tensor:
    """Returns the logits [tokens, vocabulary] after each token of one sequence, for a model that can be packed."""
    pack = Pack([PromptTree(tokens, [])], model.device)
    logits: Tensor = model.lm_head(hidden_states(model, pack.tokens, pack.positions, pack.attend))
    return logits


class PagedRunner:
    """The `Runner` on the CPU, for a model that can use the paged KV cache. It changes the model in place."""

    def __init__(self, model: Any, blocks: int) -> None:
        prepare(model)
        self.model = model
        self._cache = PagedCache(blocks, *cache_shape(model))
        self._prepacked = prepack(model)
        self._spans: dict[AnswerKey, tuple[Span, Span]] = {}
        self._sharers: dict[Span, int] = {}

    def fits(self, trees: Sequence[PromptTree]) -> bool:
        growing = sum(answer.length % BLOCK == 0 for _, answer in self._spans.values())
        return growing + blocks_to_start(trees) <= self._cache.free

    def start(self, trees: Sequence[PromptTree], keys: Sequence[AnswerKey]) -> Tensor:
        slots, unassigned = [], iter(keys)
        for tree in trees:
            prompt = Span(shared=True)
            slots += self._cache.grow(prompt, len(tree.prompt))
            self._sharers[prompt] = len(tree.branches)
            for branch in tree.branches:
                answer = Span(shared=False, first=len(tree.prompt))
                slots += self._cache.grow(answer, len(branch))
                self._spans[next(unassigned)] = prompt, answer
        address = self._cache.address(slots)
        return prefill(self.model, trees, lambda layer, *new: self._cache.write(layer, address, *new))

    def extend(self, keys: Sequence[AnswerKey], tokens: Sequence[int]) -> Tensor:
        spans = [self._spans[key] for key in keys]
        positions = [prompt.length + answer.length for prompt, answer in spans]
        address = self._cache.address([self._cache.grow(answer, 1)[0] for _, answer in spans])
        reader = self._cache.reader(spans)

        def attend(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            self._cache.write(layer.index, address, keys, values)
            return reader.attend(layer, queries, keys.shape[1])

        ids, places = torch.tensor([tokens, positions])
        logits: Tensor = self.model.lm_head(hidden_states(self.model, ids, places, attend))
        return logits

    def release(self, key: AnswerKey) -> None:
        prompt, answer = self._spans.pop(key)
        self._cache.release(answer)
        self._sharers[prompt] -= 1
        if not self._sharers[prompt]:
            del self._sharers[prompt]
            self._cache.release(prompt)

    def clear(self) -> None:
        self._spans, self._sharers = {}, {}
        self._cache.clear()

    def score(self, tokens: Ints) -> Tensor:
        return score_packed(self.model, tokens)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        copy_parameters(self.model, weights)
        for linear in self._prepacked:
            linear.load(weights)


@dataclass(eq=False)
class _Cohort:
    """Sequences of equal length that started together, so that they run as one batch with no padding."""

    keys: list[AnswerKey]
    cache: Any = None


class PlainRunner:
    """The `Runner` for any causal model, with transformers' own cache. A batch is freed when all its rows end."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._cohorts: dict[AnswerKey, _Cohort] = {}
        # transformers renamed this between 5.17 and 5.27, and a state-space model has a name of its own.
        taken = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in taken), "past_key_values")

    def fits(self, trees: Sequence[PromptTree]) -> bool:
        return True

    def start(self, trees: Sequence[PromptTree], keys: Sequence[AnswerKey]) -> Tensor:
        sequences = (np.concatenate([tree.prompt, branch]).tolist() for tree in trees for branch in tree.branches)
        by_length: defaultdict[int, dict[AnswerKey, list[int]]] = defaultdict(dict)
        for key, tokens in zip(keys, sequences, strict=True):
            by_length[len(tokens)][key] = tokens
        logits: dict[AnswerKey, Tensor] = {}
        for members in by_length.values():
            cohort = _Cohort(list(members))
            self._cohorts.update(dict.fromkeys(members, cohort))
            logits |= self._feed(cohort, list(members.values()))
        return torch.stack([logits[key] for key in keys])

    def extend(self, keys: Sequence[AnswerKey], tokens: Sequence[int]) -> Tensor:
        given = dict(zip(keys, tokens, strict=True))
        logits: dict[AnswerKey, Tensor] = {}
        for cohort in dict.fromkeys(self._cohorts[key] for key in keys):
            logits |= self._feed(cohort, [[given.get(key, 0)] for key in cohort.keys])
        return torch.stack([logits[key] for key in keys])

    def release(self, key: AnswerKey) -> None:
        del self._cohorts[key]

    def clear(self) -> None:
        self._cohorts = {}

    def score(self, tokens: Ints) -> Tensor:
        ids = torch.from_numpy(tokens).long().to(self.model.device)
        logits: Tensor = self.model(input_ids=ids[None], use_cache=False).logits[0]
        return logits

    def load(self, weights: Mapping[str, Tensor]) -> None:
        copy_parameters(self.model, weights)

    def _feed(self, cohort: _Cohort, tokens: list[list[int]]) -> dict[AnswerKey, Tensor]:
        ids = torch.tensor(tokens, device=self.model.device)
        output = self.model(input_ids=ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cohort.cache})
        cohort.cache = output[self._cache_name]
        return dict(zip(cohort.keys, output.logits[:, -1], strict=True))
