"""Turns rows into token ids through the model's chat template, and sampled tokens back into text."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nibble.backends.bundled.messages import Ints
from nibble.backends.models import Model, ModelError
from nibble.env.datasets import Dataset, Row
from nibble.env.files import DatasetError

_PROBE = "The ledger lists 12 crates of pears, and 7 more arrive on Monday, so there are 19 in all."


@dataclass(frozen=True)
class Prompt:
    row: Row
    number: int  # the row's place in its dataset, from 0
    tokens: Ints


class Tokenizer:
    def __init__(self, model: Model) -> None:
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        try:
            config = AutoConfig.from_pretrained(
                model.source, revision=model.revision, trust_remote_code=False
            )
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                model.source, revision=model.revision, trust_remote_code=False
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(f"transformers cannot load its config or tokenizer ({cause})") from None
        if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise ModelError(f"{config.model_type} is not a causal language model; nibble trains only those")
        self.probe = np.array(self._tokenizer.encode(_PROBE, add_special_tokens=False)[:24], np.int32)
        if len(self.probe) < 2:
            raise ModelError(
                f"{model.source} has no tokenizer; save one there with tokenizer.save_pretrained"
            )
        ends = [self._tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
        with contextlib.suppress(OSError):  # not every model has one
            ends.append(
                GenerationConfig.from_pretrained(model.source, revision=model.revision or "main").eos_token_id
            )
        self.stop_tokens = frozenset(
            int(token) for end in ends if end is not None for token in np.atleast_1d(end)
        )

    def encode(self, row: Row) -> Ints:
        templated = self._tokenizer.chat_template is not None
        if not templated and not isinstance(row.prompt, str):
            raise DatasetError(
                f"{row.place} has chat messages, but the model has no chat template; give plain text"
            )
        try:
            text = row.prompt
            if templated:
                text = self._tokenizer.apply_chat_template(
                    row.messages, tokenize=False, add_generation_prompt=True
                )
            # A template writes its own start token, and the tokenizer would add another.
            return np.array(self._tokenizer.encode(text, add_special_tokens=not templated), np.int32)
        except Exception as error:  # a chat template is a program, and may raise anything
            raise DatasetError(
                f"{row.place} cannot be rendered and tokenized ({error}); correct it"
            ) from error

    def decode(self, tokens: Ints) -> str:
        text: str = self._tokenizer.decode(
            tokens.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text


def encode_dataset(tokenizer: Tokenizer, dataset: Dataset, limit: int) -> tuple[list[Prompt], str | None]:
    """The prompts of at most `limit` tokens, and a sentence on those left out, if any were."""
    prompts = [Prompt(row, number, tokenizer.encode(row)) for number, row in enumerate(dataset.rows)]
    long = [prompt for prompt in prompts if len(prompt.tokens) > limit]
    if len(long) == len(prompts):
        raise DatasetError(
            f"with the chat template its shortest prompt has {min(len(p.tokens) for p in long)} tokens, and the "
            f"limit is {limit}; raise sampling.max_prompt_tokens or lower sampling.max_new_tokens"
        )
    places = ", ".join(prompt.row.place for prompt in long[:5]) + (", ..." if len(long) > 5 else "")
    note = f"{len(long)} of {len(prompts)} prompts are over {limit} tokens and are left out ({places})"
    return [prompt for prompt in prompts if len(prompt.tokens) <= limit], note if long else None


def shuffled(prompts: Sequence[Prompt], seed: int) -> Iterator[Prompt]:
    """Pass after pass over the prompts, each in a new order."""
    for epoch in itertools.count():
        for place in np.random.default_rng([seed, epoch]).permutation(len(prompts)):
            yield prompts[place]
