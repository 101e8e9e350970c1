"""One update: forward and backward passes in the compute precision, the optimiser's step in fp32."""

import contextlib
import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from nibble.backends.bundled.adapters import Adapter
from nibble.backends.bundled.critic import Critic, targets
from nibble.backends.bundled.hardware import free_memory, is_out_of_memory
from nibble.backends.bundled.loss import policy_loss, token_weights
from nibble.backends.bundled.messages import Answer, Example, Floats, Ints, Notice
from nibble.backends.bundled.scoring import Item, micro_batches, score
from nibble.backends.bundled.trainable import Trainable, lr_share
from nibble.backends.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class _Start:
    """A gradient step's tokens as the policy and the critic saw them at the start of the update."""

    logprobs: Tensor
    values: Tensor | None


class Learner:
    def __init__(
        self, model: Any, settings: Settings, dtype: torch.dtype, notify: Callable[[Notice], None]
    ) -> None:
        """Takes over `model`, whose parameters are fp32."""
        self.model, self._settings, self._notify = model, settings, notify
        self.advantages: dict[
            Item, float
        ] = {}  # from the critic, in the last update: the mean over each answer
        self._micro_tokens = settings.batch.micro_tokens
        self._critic = None
        if settings.algorithm == "ppo":
            body = copy.deepcopy(model)
            if settings.lora.rank:
                Adapter(body, settings.lora, settings.seed + 1)
            self._critic = Critic(body)
        self._adapter = Adapter(model, settings.lora, settings.seed) if settings.lora.rank else None
        wants_copy = settings.loss.kl and not self._adapter
        self._reference = copy.deepcopy(model).requires_grad_(False) if wants_copy else None
        for parameter in self._reference.parameters() if self._reference else ():
            parameter.data = parameter.data.to(dtype)
        self._parts = {"policy": Trainable(model, settings.optimizer, settings.optimizer.lr, dtype)}
        if self._critic:
            self._parts["critic"] = Trainable(self._critic, settings.optimizer, settings.critic.lr, dtype)
        self.masters = self._parts["policy"].masters

    def update(self, examples: Sequence[Example], number: int = 1) -> dict[str, float]:
        count, settings = self._settings.batch.minibatches, self._settings
        answers = [answer for example in examples for answer in example.answers]
        self._mean_reward = statistics.fmean(value for example in examples for value in example.advantages)
        self._mean_logprob = sum(float(a.logprobs.sum()) for a in answers) / sum(a.length for a in answers)
        self.advantages = {}
        steps = [items for first in range(count) if (items := self._items(examples[first::count]))]
        # The first gradient step starts from the proximal policy itself, so it needs no pass of its own.
        starts = [None, *(self._surviving(self._look, items) for items in steps[1:])]
        share = lr_share(settings.optimizer, number, settings.schedule.updates)
        sums: defaultdict[str, float] = defaultdict(float)
        means = dict.fromkeys(("loss", "grad_norm", "skipped_steps"), 0.0)
        for items, start in zip(steps, starts, strict=False):
            totals = self._surviving(self._backward, items, start)
            means["loss"] += totals.pop("loss") / count
            for name, total in totals.items():
                sums[name] += total
            norms = [part.clip() for part in self._parts.values()]
            means["grad_norm"] += norms[0] / count
            if not all(map(math.isfinite, norms)):
                means["skipped_steps"] += 1
                self._notify(
                    Notice("warning", f"the gradient's norm was {sum(norms)}, so the step was skipped")
                )
                continue
            for part in self._parts.values():
                part.step(share)
        tokens = sum(item.answer.length for items in steps for item in items)
        metrics = {name: total / tokens for name, total in sums.items()}
        return metrics | means | {"backward_tokens": tokens, "lr": settings.optimizer.lr * share}

    @torch.no_grad()
    def probe(self, tokens: Ints) -> Floats:
        """The log-probabilities of a fixed sequence after its first token."""
        rest = tokens[1:]
        answer = Answer(0, 0, rest, np.zeros(len(rest), np.float32), np.zeros_like(rest), complete=True)
        return score(self.model, [Item(tokens[:1], answer, 0.0, 0.0)], temperature=1.0).cpu().numpy()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """What an engine needs, under the plain model's names."""
        if self._adapter is None:
            yield from self.model.named_parameters()
            return
        with self._parts["policy"].exact():
            yield from self._adapter.merged()

    def save(self, folder: Path, *, last: bool = False) -> None:
        with self._parts["policy"].exact():
            if self._adapter:
                self._adapter.save(folder, merged=last)
            else:
                self.model.save_pretrained(folder)

    def state(self) -> dict[str, Any]:
        """What a resume needs beside the saved model."""
        whole = self._adapter is None
        return {name: part.state(weights=name != "policy" or not whole) for name, part in self._parts.items()}

    def restore(self, state: dict[str, Any], saved_model: Callable[[], Any]) -> None:
        if state["policy"]["weights"] is None:
            state["policy"]["weights"] = dict(saved_model().named_parameters())
        for name, part in self._parts.items():
            part.restore(state[name])

    def _surviving(self, work: Callable[..., T], items: Sequence[Item], *more: Any) -> T:
        """Does the work again in smaller micro-batches until it fits. Their size does not change the gradient."""
        while True:
            try:
                return work(items, *more)
            except (RuntimeError, MemoryError) as error:
                shortest = min(_fed(item) for item in items)
                if not is_out_of_memory(error) or self._micro_tokens < shortest:
                    raise
            free_memory()
            largest = min(self._micro_tokens, sum(map(_fed, items)))
            self._micro_tokens = largest // 2
            saving = ", with activation checkpointing" if self._micro_tokens < max(map(_fed, items)) else ""
            told = f"the learner goes on with micro-batches of {self._micro_tokens} tokens{saving}"
            self._notify(Notice("out_of_memory", told))

    def _backward(self, items: Sequence[Item], start: _Start | None) -> dict[str, float]:
        """Leaves one gradient step's gradient on the master weights. Returns the loss and the metrics' sums."""
        for part in self._parts.values():
            part.begin()
        totals: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.model.device))
        done = 0
        for batch in self._micro_batches(items):
            lengths = [item.answer.length for item in batch]
            here, done = slice(done, done + sum(lengths)), done + sum(lengths)
            weights = self._per_token(batch, lambda item: item.weight)
            advantages = self._per_token(batch, lambda item: item.advantage)
            if self._critic:
                values = self._values(batch)
                old = values if start is None or start.values is None else start.values[here]
                advantages, returns = targets(batch, old, self._settings.critic)
                errors = (values - returns).square() / 2
                (errors * weights).sum().backward()
                totals["value_loss"] += errors.detach().sum()
                self.advantages |= {
                    i: a.mean().item() for i, a in zip(batch, advantages.split(lengths), strict=True)
                }
            reference = self._starting_logprobs(batch) if self._settings.loss.kl else None
            logprobs = self._score(self.model, batch)
            proximal = logprobs.detach() if start is None else start.logprobs[here]
            if self._settings.loss.entropy:  # the mean of surprise times score is the entropy's gradient
                advantages = advantages + self._settings.loss.entropy * (self._mean_logprob - proximal)
            loss, sums = policy_loss(
                logprobs=logprobs,
                proximal=proximal,
                sampled=self._per_token(batch, lambda item: item.answer.logprobs[item.answer.own]),
                reference=reference,
                advantages=advantages,
                weights=weights,
                settings=self._settings.loss,
                lengths=lengths,
            )
            loss.backward()
            for name, value in {"loss": loss.detach(), **sums}.items():
                totals[name] += value
        return {name: total.item() for name, total in totals.items()}

    @torch.no_grad()
    def _look(self, items: Sequence[Item]) -> _Start:
        batches = self._micro_batches(items)
        logprobs = torch.cat([self._score(self.model, batch) for batch in batches])
        return _Start(
            logprobs, torch.cat([self._values(batch) for batch in batches]) if self._critic else None
        )

    @torch.no_grad()
    def _starting_logprobs(self, batch: Sequence[Item]) -> Tensor:
        with self._adapter.off() if self._adapter else contextlib.nullcontext():
            return self._score(self._reference or self.model, batch)

    def _items(self, examples: Sequence[Example]) -> list[Item]:
        """The answers of one gradient step that need a backward pass. The others count in its denominators."""
        rows = [
            row
            for e in examples
            for row in zip(e.openings or [e.prompt] * len(e.answers), e.answers, e.advantages, strict=True)
        ]
        if not rows:
            return []
        loss, lengths = self._settings.loss, [answer.length for _, answer, _ in rows]
        weights = token_weights(lengths, loss.normalize, self._settings.sampling.max_new_tokens)
        always = loss.kl or loss.entropy or self._critic or callable(loss.objective)
        items = (Item(*row, weight) for row, weight in zip(rows, weights, strict=True))
        return [item for item in items if item.advantage or always]

    def _micro_batches(self, items: Sequence[Item]) -> list[list[Item]]:
        return list(micro_batches(items, self._micro_tokens, self._settings.cache.share_prompts))

    def _options(self, batch: Sequence[Item]) -> dict[str, bool]:
        # One answer that is over the budget cannot be cut, so it keeps only each layer's input.
        recompute = _fed(batch[0]) > self._micro_tokens and torch.is_grad_enabled()
        return {"share_prompts": self._settings.cache.share_prompts, "recompute": recompute}

    def _score(self, model: Any, batch: Sequence[Item]) -> Tensor:
        return score(model, batch, self._settings.sampling.temperature, **self._options(batch))

    def _values(self, batch: Sequence[Item]) -> Tensor:
        assert self._critic is not None
        values: Tensor = self._critic(batch, **self._options(batch)) + self._mean_reward
        return values

    def _per_token(self, batch: Sequence[Item], value: Callable[[Item], Any]) -> Tensor:
        parts = [np.broadcast_to(value(item), item.answer.length) for item in batch]
        return torch.from_numpy(np.concatenate(parts, dtype=np.float32)).to(self.model.device)


def _fed(item: Item) -> int:
    return len(item.prompt) + len(item.answer.tokens) - 1
