"""Turns a dataset's prompts into token ids through the model's chat template, and sampled tokens back into text."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibble.core.errors import DatasetError, ModelError
from nibble.env.chat.templates import Chat, Schemas
from nibble.env.datasets.loading import Dataset
from nibble.env.datasets.rows import Messages, Row, as_messages

Tokens = NDArray[np.int32]

_PROBE = "The ledger lists 12 crates of pears, and 7 more arrive on Monday, so there are 19 in all."
_KEPT_TAGS = re.compile(r"</?(tool_call|think)>")
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_OPENER_TOKENS = 16  # how far back to look for `<think>`, even if each character is a token


@dataclass(frozen=True)
class Prompt:
    row: Row
    env: str | None
    number: int  # the row's place in its dataset, from 0
    tokens: Tokens


class Tokenizer:
    def __init__(self, source: str, revision: str | None = None) -> None:
        """Loads the tokenizer of the model `source`, which is a Hugging Face id or a folder.

        Raises `ModelError` if it cannot be loaded, or if the model is not a causal language model.
        """
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        try:
            config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
            self._tokenizer: Any = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(f"transformers cannot load its config or tokenizer ({cause})") from None
        if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise ModelError(f"{config.model_type} is not a causal language model; nibble trains only those")
        self.probe = np.array(self._tokenizer.encode(_PROBE, add_special_tokens=False)[:24], np.int32)
        if len(self.probe) < 2:
            raise ModelError(f"{source} has no tokenizer; save one there with tokenizer.save_pretrained")
        ends = [self._tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
        with contextlib.suppress(OSError):  # not every model has one
            ends.append(GenerationConfig.from_pretrained(source, revision=revision or "main").eos_token_id)
        self.stop_tokens = frozenset(int(token) for end in ends if end is not None for token in np.atleast_1d(end))
        special = self._tokenizer.added_tokens_decoder.items()
        hidden = {n for n, token in special if token.special and not _KEPT_TAGS.fullmatch(token.content)}
        self._hidden_tokens = np.array(sorted(hidden | self.stop_tokens), np.int32)
        self.chat = None if self._tokenizer.chat_template is None else Chat(self._tokenizer)

    def encode(self, prompt: str | Messages, place: str, tools: Schemas = ()) -> Tokens:
        if self.chat is None and not isinstance(prompt, str):
            raise DatasetError(f"{place} has chat messages, but the model has no chat template; give plain text")
        try:
            text = self.chat.render_prompt(as_messages(prompt), tools) if self.chat else prompt
            # A template writes its own start token, and the tokenizer would add another.
            return np.array(self._tokenizer.encode(text, add_special_tokens=self.chat is None), np.int32)
        except Exception as error:  # a chat template is a program, and may raise anything
            raise DatasetError(f"{place} cannot be rendered and tokenized ({error}); correct it") from error

    def encode_reply(self, end_token: int, messages: Messages) -> Tokens:
        """Returns the tokens of `messages`, to go between a model turn that ended in `end_token` and its next turn."""
        assert self.chat is not None
        text = self.chat.render_reply(messages).removeprefix(self._tokenizer.decode([end_token]))
        return np.array(self._tokenizer.encode(text, add_special_tokens=False), np.int32)

    def spell(self, token: int) -> str:
        text: str = self._tokenizer.decode([token])
        return text

    def save(self, folder: Path) -> None:
        """Saves the tokenizer in a checkpoint folder, and in its subfolder `merged` if it has one."""
        for model in (folder, *folder.glob("merged")):
            self._tokenizer.save_pretrained(model)

    def decode_turn(self, context: Tokens, tokens: Tokens) -> str:
        """Returns the text of a turn that the model wrote after `context`.

        Some templates, such as DeepSeek-R1's, open the model's thought for it. The text then begins with that
        `<think>`, without which a thought that was cut off would read as a final answer.
        """
        opened = self.chat and _OPEN_THOUGHT.search(self._tokenizer.decode(context[-_OPENER_TOKENS:]))
        return (opened[0] if opened else "") + self.decode(tokens)

    def decode(self, tokens: Tokens) -> str:
        """Returns the text of `tokens` without special tokens, except for the tags of tool calls and thinking."""
        # An array, since transformers would check each item of a list.
        kept = tokens[~np.isin(tokens, self._hidden_tokens)]
        text: str = self._tokenizer.decode(kept, clean_up_tokenization_spaces=False)
        return text


def encode_dataset(
    tokenizer: Tokenizer, env: str | None, dataset: Dataset, tools: Schemas, limit: int
) -> tuple[list[Prompt], str | None]:
    """Tokenizes the prompts of the environment `env`, with the schemas of its `tools`.

    Returns the prompts that have at most `limit` tokens, and a warning about the longer ones, or None if there are
    none. Raises `DatasetError` if no prompt is short enough, or if one cannot be tokenized.
    """
    rows = zip(dataset.numbers or range(len(dataset.rows)), dataset.rows, strict=True)
    prompts = [Prompt(row, env, number, tokenizer.encode(row.prompt, row.place, tools)) for number, row in rows]
    long = [prompt for prompt in prompts if len(prompt.tokens) > limit]
    if len(long) == len(prompts):
        raise DatasetError(
            f"with the chat template its shortest prompt has {min(len(p.tokens) for p in long)} tokens, and the "
            f"limit is {limit}; raise sampling.max_prompt_tokens or lower sampling.max_new_tokens"
        )
    places = ", ".join(prompt.row.place for prompt in long[:5]) + (", ..." if len(long) > 5 else "")
    note = f"{len(long)} of {len(prompts)} prompts are over {limit} tokens and are left out ({places})"
    return [prompt for prompt in prompts if len(prompt.tokens) <= limit], note if long else None
