"""One update: forward and backward passes in the compute precision, the optimiser's step in fp32."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.backends.bundled.loss import policy_loss, token_weights
from nibble.backends.bundled.messages import Answer, Example, Floats, Ints, Notice
from nibble.backends.bundled.scoring import Item, micro_batches, score
from nibble.backends.settings import Settings


class Learner:
    def __init__(
        self, model: Any, settings: Settings, dtype: torch.dtype, notify: Callable[[Notice], None]
    ) -> None:
        """Takes over `model`, whose parameters are fp32.

        They become the master weights, and the model computes with rounded copies: at a learning rate of
        1e-6, a step on bf16 weights would be rounded away.
        """
        self.model, self._settings, self._notify = model, settings, notify
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.masters = {name: parameter.detach() for name, parameter in self.parameters.items()}
        for parameter in self.parameters.values():
            parameter.data = parameter.data.to(dtype)
        self._reference = copy.deepcopy(model).requires_grad_(False) if settings.loss.kl else None
        self._fresh: set[str] = set()  # masters whose gradient is left from an earlier step
        for name, parameter in self.parameters.items():
            self.masters[name].grad = torch.zeros_like(self.masters[name])
            parameter.register_post_accumulate_grad_hook(partial(self._accumulate, name))
        tuning = settings.optimizer
        self._optimizer = torch.optim.AdamW(
            self.masters.values(),
            lr=tuning.lr,
            betas=(tuning.beta1, tuning.beta2),
            weight_decay=tuning.weight_decay,
            fused=True,
        )
        self._micro_tokens = settings.batch.micro_tokens

    def update(self, examples: Sequence[Example]) -> dict[str, float]:
        count = self._settings.batch.minibatches
        steps = [items for first in range(count) if (items := self._items(examples[first::count]))]
        # The first gradient step starts from the proximal policy itself, so it needs no pass of its own.
        proximal = [None, *(self._score_now(items) for items in steps[1:])]
        sums: defaultdict[str, float] = defaultdict(float)
        losses, norms = [], []
        for items, start in zip(steps, proximal, strict=False):
            totals = self.backward(items, start)
            losses.append(totals.pop("loss"))
            for name, total in totals.items():
                sums[name] += total
            norms.append(self._step())
        tokens = sum(item.answer.length for items in steps for item in items)
        metrics = {name: total / tokens for name, total in sums.items()}
        return metrics | {
            "loss": sum(losses) / count,
            "grad_norm": sum(norms) / count,
            "backward_tokens": tokens,
        }

    def backward(self, items: Sequence[Item], proximal: Tensor | None = None) -> dict[str, float]:
        """Leaves one gradient step's gradient on the master weights. Returns the loss and the metrics' sums."""
        self._fresh = set(self.masters)
        totals: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.model.device))
        done = 0
        for batch in self._micro_batches(items):
            with torch.no_grad():
                reference = None if self._reference is None else self._score(self._reference, batch)
            logprobs = self._score(self.model, batch)
            loss, sums = policy_loss(
                logprobs=logprobs,
                proximal=logprobs.detach() if proximal is None else proximal[done : done + len(logprobs)],
                sampled=self._per_token(batch, lambda item: item.answer.logprobs[item.answer.own]),
                reference=reference,
                advantages=self._per_token(batch, lambda item: item.advantage),
                weights=self._per_token(batch, lambda item: item.weight),
                settings=self._settings.loss,
            )
            loss.backward()
            done += len(logprobs)
            for name, value in {"loss": loss.detach(), **sums}.items():
                totals[name] += value
        for name in self._fresh:  # no token reached them, as with an idle expert
            self._gradient(name).zero_()
        return {name: total.item() for name, total in totals.items()}

    @torch.no_grad()
    def probe(self, tokens: Ints) -> Floats:
        """The log-probabilities of a fixed sequence after its first token."""
        rest = tokens[1:]
        answer = Answer(0, 0, rest, np.zeros(len(rest), np.float32), np.zeros_like(rest), complete=True)
        return score(self.model, [Item(tokens[:1], answer, 0.0, 0.0)], temperature=1.0).cpu().numpy()

    def save(self, folder: Path) -> None:
        """Saves the master weights, since rounding them would undo the smallest steps."""
        rounded = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            for name, parameter in self.parameters.items():
                parameter.data = self.masters[name]
            self.model.save_pretrained(folder)
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = rounded[name]

    def _items(self, examples: Sequence[Example]) -> list[Item]:
        """The answers of one gradient step that need a backward pass. The others count in its denominators."""
        rows = [
            row
            for e in examples
            for row in zip(e.openings or [e.prompt] * len(e.answers), e.answers, e.advantages, strict=True)
        ]
        if not rows:
            return []
        lengths = [answer.length for _, answer, _ in rows]
        weights = token_weights(
            lengths, self._settings.loss.normalize, self._settings.sampling.max_new_tokens
        )
        items = (Item(*row, weight) for row, weight in zip(rows, weights, strict=True))
        return [item for item in items if item.advantage or self._reference is not None]

    def _micro_batches(self, items: Sequence[Item]) -> list[list[Item]]:
        return list(micro_batches(items, self._micro_tokens, self._settings.cache.share_prompts))

    def _score(self, model: Any, batch: Sequence[Item]) -> Tensor:
        # One answer that is over the budget cannot be cut, so it keeps only each layer's input.
        long = len(batch[0].prompt) + len(batch[0].answer.tokens) - 1 > self._micro_tokens
        return score(
            model,
            batch,
            self._settings.sampling.temperature,
            share_prompts=self._settings.cache.share_prompts,
            recompute=long and torch.is_grad_enabled(),
        )

    @torch.no_grad()
    def _score_now(self, items: Sequence[Item]) -> Tensor:
        return torch.cat([self._score(self.model, batch) for batch in self._micro_batches(items)])

    def _per_token(self, batch: Sequence[Item], value: Callable[[Item], Any]) -> Tensor:
        parts = [np.broadcast_to(value(item), item.answer.length) for item in batch]
        return torch.from_numpy(np.concatenate(parts, dtype=np.float32)).to(self.model.device)

    def _gradient(self, name: str) -> Tensor:
        gradient = self.masters[name].grad
        assert gradient is not None
        return gradient

    def _accumulate(self, name: str, parameter: Tensor) -> None:
        """Micro-batches' gradients are summed in fp32."""
        assert parameter.grad is not None
        if name in self._fresh:
            self._fresh.remove(name)
            self._gradient(name).copy_(parameter.grad)
        else:
            self._gradient(name).add_(parameter.grad)
        parameter.grad = None

    @torch.no_grad()
    def _step(self) -> float:
        limit = self._settings.optimizer.max_grad_norm
        norm = torch.nn.utils.clip_grad_norm_(self.masters.values(), limit, foreach=True).item()
        if not math.isfinite(norm):
            self._notify(Notice("warning", f"the gradient's norm was {norm}, so the step was skipped"))
            return norm
        self._optimizer.step()
        for name, parameter in self.parameters.items():
            parameter.data.copy_(self.masters[name])
        return norm
