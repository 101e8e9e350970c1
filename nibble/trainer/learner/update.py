"""One update: forward and backward passes in the compute precision, the optimiser's step in fp32."""

import contextlib
import copy
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from nibble.config.settings import Settings
from nibble.trainer.learner.adapters import Adapter
from nibble.trainer.learner.critic import ValueModel, targets
from nibble.trainer.learner.loss import policy_loss
from nibble.trainer.learner.minibatches import GradientStep, largest_share, shares
from nibble.trainer.learner.ranks import Ranks
from nibble.trainer.learner.scoring import Item, batch_tokens, micro_batches, score
from nibble.trainer.learner.trainable import ShardedTrainable, Trainable, lr_share
from nibble.trainer.messages import Answer, Floats, Ints, Notice, TrainingGroup
from nibble.trainer.models.decoder import compile_layers, prepare
from nibble.trainer.models.families import freeze_other_towers, slow_path_reason
from nibble.trainer.models.hardware import free_memory, is_out_of_memory, to_device
from nibble.trainer.models.weights import save_model
from nibble.trainer.placement.plan import Checkpointing

T = TypeVar("T")

_STATE_FILES = 4
_LEANEST = Checkpointing()  # recomputes every layer of an answer that is longer than a micro-batch

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said of every checkpoint from one process


@dataclass(frozen=True)
class _Start:
    """A gradient step's tokens as the policy and the critic saw them at the start of the update."""

    logprobs: Tensor
    values: Tensor | None


class Learner:
    """One rank of it. Where there are several, each makes the same calls, and the leader's results count."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        dtype: torch.dtype,
        notify: Callable[[Notice], None],
        ranks: Ranks | None = None,
        again: Callable[[], Any] | None = None,
        checkpointing: Checkpointing = _LEANEST,
    ) -> None:
        """Takes over `model`, whose parameters are fp32. `again` gives another like it."""
        self.model, self._settings, self._notify = model, settings, notify
        # Of the last update: the critic's mean advantage by `Item.place`, and the examples of skipped steps.
        self.advantages: dict[tuple[int, int], float] = {}
        self.skipped: set[int] = set()
        self.progress: Callable[[], None] = lambda: None  # called before each pass over a micro-batch
        self._compiled = False
        self._checkpointing = checkpointing
        self._ranks = ranks = ranks or Ranks(model.device)
        # The slow path gathers sharded weights once for each answer, and all ranks must do so equally often.
        one_by_one = ranks.size > 1 and slow_path_reason(model.config)
        self._micro_tokens = 1 if one_by_one else settings.batch.micro_tokens
        again = again or partial(copy.deepcopy, model)
        self._critic, self._reference = None, None
        freeze_other_towers(model)
        if settings.algorithm == "ppo":
            body = again()
            freeze_other_towers(body)
            if settings.lora.rank:
                Adapter(body, settings.lora, settings.seed + 1)
            self._critic = ValueModel(body)
            ranks.place(self._critic, dtype)
        if settings.loss.kl and not settings.lora.rank:
            self._reference = again().requires_grad_(False)
            ranks.place(self._reference, dtype)
        self._adapter = Adapter(model, settings.lora, settings.seed) if settings.lora.rank else None
        ranks.place(model, dtype)
        self._models = [each for each in (model, self._reference, self._critic and self._critic.body) if each]
        for each in self._models:
            prepare(each)
        kind = Trainable if ranks.size == 1 else ShardedTrainable
        self._parts = {"policy": kind(model, settings.optimizer, settings.optimizer.lr, dtype)}
        if self._critic:
            self._parts["critic"] = kind(self._critic, settings.optimizer, settings.critic.lr, dtype)
        self.masters = self._parts["policy"].masters

    def compile(self) -> None:
        """Fuses the models' small operations, where they are on a GPU and large enough to gain by it."""
        self._compiled = all([compile_layers(model) for model in self._models])  # noqa: C419 - each must be called

    def move_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Keeps the policy's weights in these tensors, by name, so that publishing them takes no copy."""
        self._parts["policy"].move_into(tensors)

    def rehearse(self, prompt_tokens: int, answer_tokens: int, *, optimizer: bool = True) -> None:
        """Takes an optimiser step and makes the largest passes that an update can ask for, and changes no weight.

        A run that cannot fit fails here, before any time has gone into rollouts. The optimiser's step
        resets its state, so after `restore` or an update, leave that out.
        """
        self._share = largest_share(self._settings, prompt_tokens, answer_tokens, self._micro_tokens)
        for step in self._share.steps:
            self._surviving(self._backward, step, None)
            if optimizer and step is self._share.steps[0]:
                for part in self._parts.values():
                    part.rehearse_step()

    def update(
        self,
        examples: Sequence[TrainingGroup],
        number: int = 1,
        steps: int | None = None,
        report: Callable[[dict[str, float]], None] = lambda _: None,
    ) -> dict[str, float]:
        """Only the leader is given the examples. `report` hears of each gradient step, as this rank saw it."""
        settings = self._settings.changed({"batch.minibatches": steps} if steps else {})
        count, ranks = settings.batch.minibatches, self._ranks
        share = self._share = ranks.scatter(
            shares(examples, settings, ranks.size, self._micro_tokens) if ranks.leader else []
        )
        self.advantages, self.skipped = {}, set()
        # The first gradient step starts from the proximal policy itself, so it needs no pass of its own.
        starts = [None, *(self._surviving(self._look, step) for step in share.steps[1:])]
        rate = lr_share(settings.optimizer, number, settings.schedule.updates)
        sums: Counter[str] = Counter()
        means = {"grad_norm": 0.0, "skipped_steps": 0}
        for step, start in zip(share.steps, starts, strict=False):
            sums.update(totals := self._surviving(self._backward, step, start))
            norms = [part.clip() for part in self._parts.values()]
            report({"loss": totals.get("loss", 0.0), "grad_norm": norms[0], "groups": len(step.examples)})
            means["grad_norm"] += norms[0] / count
            if not all(map(math.isfinite, norms)):
                means["skipped_steps"] += 1
                self.skipped.update(step.examples)
                self._notify(Notice("warning", f"the gradient's norm was {sum(norms)}, so the step was skipped"))
                continue
            for part in self._parts.values():
                part.step(rate)
        for more, advantages in ranks.gather((sums, self.advantages))[1:]:
            sums.update(more)
            self.advantages |= advantages
        means["loss"] = sums.pop("loss", 0.0) / count
        metrics = {name: total / share.tokens for name, total in sums.items()}
        return metrics | means | {"backward_tokens": share.tokens, "lr": settings.optimizer.lr * rate}

    @torch.no_grad()
    def probe(self, tokens: Ints) -> Floats:
        """The log-probabilities of a fixed sequence after its first token."""
        rest = tokens[1:]
        answer = Answer(0, 0, rest, np.zeros(len(rest), np.float32), np.zeros_like(rest), complete=True)
        work = partial(score, self.model, [Item(tokens[:1], answer, 0.0, 0.0)], temperature=1.0)
        with torch.compiler.set_stance("force_eager") if self._compiled else contextlib.nullcontext():
            return self._ranks.run(self.model, work).cpu().numpy()  # too few tokens to compile anything for

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """What an engine needs, whole and under the plain model's names."""
        if self._adapter is None:
            yield from ((name, self._ranks.whole(weight)) for name, weight in self.model.named_parameters())
            return
        with self._parts["policy"].exact():
            yield from self._adapter.merged(self._ranks)

    def save(self, folder: Path, *, last: bool = False) -> None:
        with self._parts["policy"].exact():
            if self._adapter:
                self._adapter.save(folder, self._ranks, merged=last)
            else:
                save_model(self.model, folder, self.weights(), self._ranks.leader)

    def save_state(self, folder: Path) -> None:
        """What a resume needs beside the saved model. Each rank writes its shards, and any number can read them."""
        # Several files are written, and later hashed, side by side.
        writer = FileSystemWriter(folder, thread_count=_STATE_FILES if self._ranks.size == 1 else 1, sync_files=False)
        state_dict_saver.save(self._state(), storage_writer=writer, no_dist=self._ranks.size == 1)

    def restore(self, folder: Path, saved_model: Callable[[], Any], *, state: bool = True) -> None:
        """Loads the state in `folder`, and the saved model's weights. A snapshot of whole weights has no state."""
        if state:
            state_dict_loader.load(self._state(), checkpoint_id=folder, no_dist=self._ranks.size == 1)
        if self._adapter is None:
            self._ranks.assign(self.masters, dict(saved_model().named_parameters()))
        for part in self._parts.values():
            part.round()

    def _state(self) -> dict[str, Any]:
        whole = self._adapter is None
        return {name: part.state(weights=name != "policy" or not whole) for name, part in self._parts.items()}

    def _surviving(self, work: Callable[..., T], step: GradientStep, *more: Any) -> T:
        """Does the work again in smaller micro-batches until it fits. Their size does not change the gradient."""
        if self._ranks.size > 1:  # the others are waiting inside this pass, so all must start anew
            return work(step.batches, *more)
        [items] = step.batches
        while True:
            try:
                return work(list(micro_batches(items, self._micro_tokens, self._settings.cache.share_prompts)), *more)
            except (RuntimeError, MemoryError) as error:
                leanest = all(self._checkpointing.share(_fed(item), self._micro_tokens) == 1 for item in items)
                if not is_out_of_memory(error) or (leanest and self._micro_tokens < min(map(_fed, items))):
                    raise
            free_memory()
            largest = min(self._micro_tokens, sum(map(_fed, items)))
            self._micro_tokens, self._checkpointing = largest // 2, Checkpointing(self._checkpointing.always)
            saving = ", with activation checkpointing" if self._micro_tokens < max(map(_fed, items)) else ""
            told = f"the learner goes on with micro-batches of {self._micro_tokens} tokens{saving}"
            self._notify(Notice("out_of_memory", told))

    def _backward(self, batches: list[list[Item]], start: _Start | None) -> dict[str, float]:
        """Leaves one gradient step's gradient on the master weights. Returns the loss and the metrics' sums."""
        for part in self._parts.values():
            part.begin()
        totals: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.model.device))
        done = 0
        for batch in batches:
            lengths = [item.answer.length for item in batch]
            here, done = slice(done, done + sum(lengths)), done + sum(lengths)
            weights = self._per_token(batch, lambda item: item.weight)
            advantages = self._per_token(batch, lambda item: item.advantage)
            sums = {}
            if self._critic:
                values = self._values(batch)
                old = values if start is None or start.values is None else start.values[here]
                advantages, returns = targets(batch, old, self._settings.critic)
                errors = (values - returns).square() / 2
                (errors * weights).sum().backward()
                sums["value_loss"] = errors.detach().sum()
                means = (piece.mean().item() for piece in advantages.split(lengths))
                self.advantages |= {i.place: mean for i, mean in zip(batch, means, strict=True) if i.weight}
            reference = self._starting_logprobs(batch) if self._settings.loss.kl else None
            logprobs = self._score(self.model, batch)
            proximal = logprobs.detach() if start is None else start.logprobs[here]
            if self._settings.loss.entropy:  # the mean of surprise times score is the entropy's gradient
                advantages = advantages + self._settings.loss.entropy * (self._share.mean_logprob - proximal)
            loss, more = policy_loss(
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
            if batch[0].weight:  # else it is a filler
                for name, value in {"loss": loss.detach(), **sums, **more}.items():
                    totals[name] += value
        return {name: total.item() for name, total in totals.items()}

    @torch.no_grad()
    def _look(self, batches: list[list[Item]]) -> _Start:
        logprobs = torch.cat([self._score(self.model, batch) for batch in batches])
        return _Start(logprobs, torch.cat([self._values(batch) for batch in batches]) if self._critic else None)

    @torch.no_grad()
    def _starting_logprobs(self, batch: Sequence[Item]) -> Tensor:
        with self._adapter.off() if self._adapter else contextlib.nullcontext():
            return self._score(self._reference or self.model, batch)

    def _options(self, batch: Sequence[Item]) -> dict[str, Any]:
        self.progress()
        share_prompts = self._settings.cache.share_prompts
        recompute = self._checkpointing.share(batch_tokens(batch, share_prompts), self._micro_tokens)
        return {"share_prompts": share_prompts, "recompute": recompute if torch.is_grad_enabled() else 0}

    def _score(self, model: Any, batch: Sequence[Item]) -> Tensor:
        temperature = self._settings.sampling.temperature
        return self._ranks.run(model, partial(score, model, batch, temperature, **self._options(batch)))

    def _values(self, batch: Sequence[Item]) -> Tensor:
        assert self._critic is not None
        values = self._ranks.run(self._critic, partial(self._critic, batch, **self._options(batch)))
        return values + self._per_token(batch, lambda item: item.baseline)

    def _per_token(self, batch: Sequence[Item], value: Callable[[Item], Any]) -> Tensor:
        parts = [np.broadcast_to(value(item), item.answer.length) for item in batch]
        return to_device(np.concatenate(parts, dtype=np.float32), self.model.device)


def _fed(item: Item) -> int:
    return len(item.prompt) + len(item.answer.tokens) - 1
