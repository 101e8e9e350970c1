"""Trains on the workload with one trainer, in a process of its own, and prints what it did as JSON."""

import json
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import workload as w


@dataclass(frozen=True)
class Work:
    seconds: float  # from loaded weights to the end of the last update
    updates: int
    trained_tokens: int  # answer tokens that went through a backward pass
    prompt_tokens: float  # the mean


def run_nibble(updates: int, folder: Path) -> Work:
    import nibble

    run = nibble.train(
        model=w.MODEL,
        reward=w.reward,
        dataset=w.questions(updates * w.PROMPTS),
        gpus=0,
        sampling={"max_new_tokens": w.NEW_TOKENS, "ignore_eos": True},
        schedule={"updates": updates},
        out=folder / "run",
    ).wait()
    steps = run.sql("select seconds, backward_tokens from steps")
    prompt_tokens = run.sql("select avg(prompt_tokens) as mean from rollouts")["mean"][0]
    return Work(
        float(steps["seconds"].sum()), len(steps), int(steps["backward_tokens"].sum()), float(prompt_tokens)
    )


def run_trl(updates: int, folder: Path, precision: str, micro_batch: int) -> Work:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    lengths: list[int] = []
    times: list[float] = []

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        lengths.extend(map(len, completion_ids))
        return [w.reward(completion[0]["content"]) for completion in completions]

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    prompts = [[{"role": "user", "content": question}] for question in w.questions(updates * w.PROMPTS)]
    trainer = GRPOTrainer(
        model=w.MODEL,
        reward_funcs=reward,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        callbacks=[Clock()],
        args=GRPOConfig(
            output_dir=str(folder),
            use_cpu=True,
            bf16=precision == "bf16 autocast",
            model_init_kwargs={"dtype": "bfloat16" if precision == "bf16 weights" else "float32"},
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=w.PROMPTS * w.ANSWERS // micro_batch,
            num_generations=w.ANSWERS,
            max_completion_length=w.NEW_TOKENS,
            generation_kwargs={"min_new_tokens": w.NEW_TOKENS},
            learning_rate=w.LEARNING_RATE,
            max_steps=updates,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
    )
    trainer.train()
    rendered = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    return Work(times[-1] - times[0], len(times) - 1, sum(lengths), sum(map(len, rendered)) / len(rendered))


def main(name: str, updates: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if name == "nibble":
            work = run_nibble(int(updates), Path(folder))
        else:
            work = run_trl(int(updates), Path(folder), options[0], int(options[1]))
    print(json.dumps(asdict(work)))


if __name__ == "__main__":
    main(*sys.argv[1:])
