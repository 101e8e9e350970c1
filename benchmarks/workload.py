"""The work that both trainers do: 8 prompts of 56 tokens an update, 8 answers each, 64 new tokens."""

import itertools
import zlib

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, ANSWERS, PROMPT_TOKENS, NEW_TOKENS = 8, 8, 56, 64
TOKENS_AN_UPDATE = PROMPTS * ANSWERS * NEW_TOKENS
LEARNING_RATE = 1e-5


def questions(count: int) -> list[str]:
    """Each has `PROMPT_TOKENS` tokens with the chat template."""
    pairs = itertools.islice(itertools.product(range(10, 50), repeat=2), count)
    return [
        f"Tom has {a} apples and buys {b} more. How many apples does he have now? Explain why, please."
        for a, b in pairs
    ]


def reward(answer: str) -> float:
    """A hash of the text. No group ties and no advantage is 0, so neither trainer can skip a backward pass."""
    return zlib.crc32(answer.encode()) / 2**32
