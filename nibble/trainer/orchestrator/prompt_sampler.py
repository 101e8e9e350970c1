"""Draws the training prompts in a seeded order, so that a resumed run goes on where it left off."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nibble.env.chat.tokenizer import Prompt
from nibble.trainer.orchestrator.scheduler import Position


class PromptSampler:
    def __init__(
        self, prompts: Sequence[Prompt], weights: Mapping[str | None, float], seed: int, position: Position
    ) -> None:
        """`weights` has each environment's share of the prompts. `position` is where a checkpoint left off."""
        self._order, pending = _interleaved(prompts, weights, seed), set(position.pending)
        drawn_before = zip(range(position.admitted), self._order, strict=False)
        self._pending = {group: prompt for group, prompt in drawn_before if group in pending}

    def prompt(self, group: int) -> Prompt:
        """Draws the next prompt for a new group, or returns the earlier one of a group that a checkpoint left pending.

        Call it once for each group id, with new ids in order.
        """
        return self._pending.pop(group) if group in self._pending else next(self._order)


def _interleaved(prompts: Sequence[Prompt], weights: Mapping[str | None, float], seed: int) -> Iterator[Prompt]:
    """Yields each environment's prompts in turn, as evenly as the weights allow (smooth weighted round robin)."""
    streams = {env: _shuffled([prompt for prompt in prompts if prompt.env == env], seed) for env in weights}
    credit, total = dict.fromkeys(weights, 0.0), sum(weights.values())
    while True:
        credit = {env: owed + weights[env] for env, owed in credit.items()}
        env = max(credit, key=credit.__getitem__)
        credit[env] -= total
        yield next(streams[env])


def _shuffled(prompts: Sequence[Prompt], seed: int) -> Iterator[Prompt]:
    """Yields the prompts without end, in a new order for each epoch."""
    for epoch in itertools.count():
        for place in np.random.default_rng([seed, epoch]).permutation(len(prompts)):
            yield prompts[place]
