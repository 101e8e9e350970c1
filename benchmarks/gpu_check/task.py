"""The work that is measured: a randomly initialised model, a tokenizer made on the spot, and each trial's sizes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.config.shape import Shape


@dataclass(frozen=True)
class Task:
    gpus: int
    shape: Shape
    prompt_tokens: int
    learner_tokens: int  # of each rollout in the learner's trial
    longest_answer: int  # of which one update must fit
    sequences: int  # that are decoded together
    contexts: tuple[int, ...]  # the tokens that each of those has cached
    prompts: int  # in an update of the training run, each with `ANSWERS` answers
    new_tokens: int  # in each of those
    updates: int

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def questions(self, updates: int) -> list[str]:
        """Returns prompts that all have `prompt_tokens` tokens, since each character is one."""
        return [f"{number}?".rjust(self.prompt_tokens, "x") for number in range(updates * self.prompts)]

    def timed(self, work: Callable[[], object]) -> float:
        """Returns the seconds until the device has finished `work`."""
        import torch

        torch.get_device_module(self.device).synchronize()
        began = time.perf_counter()
        work()
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter() - began


ANSWERS = 8
# DeepSeek-R1-Distill-Qwen-1.5B's shape.
FULL = Task(1, Shape(1536, 28, 12, 2, 128, 8960, 151_936), 128, 8192, 32_768, 256, (1024, 4096), 64, 512, 4)
SMALL = Task(0, Shape(32, 2, 2, 1, 16, 64, 300), 8, 64, 1024, 8, (32,), 2, 8, 2)


def save_model(task: Task, folder: Path) -> None:
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    shape = task.shape
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    tokens += (f"word{number}" for number in range(shape.vocabulary - len(tokens)))
    tokenizer = transformers.Qwen2Tokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])
    tokenizer.save_pretrained(folder)
    sizes: dict[str, Any] = {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
    }
    config = transformers.Qwen2Config(**sizes, max_position_embeddings=131_072, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(task.device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
