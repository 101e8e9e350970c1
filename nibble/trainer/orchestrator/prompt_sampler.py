"""The seeded order in which prompts are drawn."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nibble.env.chat.tokenizer import Prompt
from nibble.trainer.orchestrator.scheduler import Position


def _shuffled(prompts: Sequence[Prompt], seed: int) -> Iterator[Prompt]:
    """Pass after pass over the prompts, each in a new order."""
    for epoch in itertools.count():
        for place in np.random.default_rng([seed, epoch]).permutation(len(prompts)):
            yield prompts[place]


def interleaved(prompts: Sequence[Prompt], weights: Mapping[str | None, float], seed: int) -> Iterator[Prompt]:
    """Each environment's prompts in turn, as evenly as their weights allow (smooth weighted round robin)."""
    streams = {env: _shuffled([prompt for prompt in prompts if prompt.env == env], seed) for env in weights}
    credit, total = dict.fromkeys(weights, 0.0), sum(weights.values())
    while True:
        credit = {env: owed + weights[env] for env, owed in credit.items()}
        env = max(credit, key=credit.__getitem__)
        credit[env] -= total
        yield next(streams[env])


class Draws:
    """The prompt of each group, by its id, from where a checkpoint left off."""

    def __init__(self, order: Iterator[Prompt], position: Position) -> None:
        pending, self._order = set(position.pending), order
        self._again = {n: p for n, p in zip(range(position.admitted), order, strict=False) if n in pending}

    def __call__(self, group: int) -> Prompt:
        return self._again.pop(group) if group in self._again else next(self._order)
