"""A task that SmolLM2-135M learns in a few updates: to give a sum within ten tokens, before it starts to explain.

No prompt is drawn twice, so the training reward is also an accuracy on unseen prompts.
"""

import itertools
import random
import re
from collections.abc import Sequence
from typing import Any

PROMPTS, ANSWERS, NEW_TOKENS, UPDATES = 4, 8, 10, 16
LEARNING_RATE = 1e-5  # nibble's default for this model

MARK, WINDOW = 0.5, 3  # the accuracy to reach, as the mean over this many updates

_HELD_OUT = 100


def rows(seed: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The prompts to train on, in an order that depends on the seed, and those held out, which do not."""
    pairs = list(itertools.product(range(10, 50), range(1, 10)))
    random.Random(0).shuffle(pairs)
    every = [
        {
            "prompt": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"What is {a} plus {b}?"},
            ],
            "reference": str(a + b),
        }
        for a, b in pairs
    ]
    training = every[_HELD_OUT:]
    random.Random(seed).shuffle(training)
    return training, every[:_HELD_OUT]


def reward(answer: str, reference: str) -> float:
    return float(re.findall(r"\d+", answer)[-1:] == re.findall(r"\d+", reference)[-1:])


def updates_to_mark(rewards: Sequence[float]) -> int | None:
    ends = range(WINDOW, len(rewards) + 1)
    return next((end for end in ends if sum(rewards[end - WINDOW : end]) >= MARK * WINDOW), None)
