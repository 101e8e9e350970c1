"""Whole training runs on the same work: nibble's, and TRL's or else a plain transformers loop's."""

import importlib.util
import threading
import time
from pathlib import Path
from typing import Any

import torch

import nibble
from benchmarks.contenders import run_grpo_trainer
from benchmarks.gpu_check.task import ANSWERS, Task
from benchmarks.workload import reward
from nibble.trainer.placement.dry_run import plan_only

_MICRO_BATCH = 16  # answers in one of the baseline's passes
_LR = 1e-6


def training(task: Task, folder: Path) -> dict[str, float]:
    """Trains at the default settings to a sealed ledger, and watches the GPU's memory from outside the run."""
    settings: dict[str, Any] = {
        "model": folder / "model",
        "gpus": task.gpus,
        "sampling": {"max_new_tokens": task.new_tokens, "ignore_eos": True},
        "batch": {"prompts": task.prompts, "answers_per_prompt": ANSWERS},
        "schedule": {"updates": task.updates},
    }
    free, ended = [torch.cuda.mem_get_info()[0]] if task.gpus else [], threading.Event()

    def watch() -> None:
        while task.gpus and not ended.wait(0.05):
            free.append(torch.cuda.mem_get_info()[0])

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    run = nibble.train(reward=reward, dataset=task.questions(task.updates), out=folder / "run", **settings).wait()
    whole = time.perf_counter() - began
    ended.set()
    steps = run.sql("select * from steps order by step")
    print(steps.filter(regex="seconds|logprob").to_string())
    expected = task.updates * task.prompts * ANSWERS * task.new_tokens
    if not run.verify().ok or run.status != "finished" or steps["backward_tokens"].sum() != expected:
        raise SystemExit(f"The run did not train on {expected} tokens into a sealed ledger:\n{run.verify()}")
    figures = {
        "speed": expected / steps["seconds"].sum(),
        "other_seconds": whole - steps["seconds"].sum(),
        "probe_gap": steps["logprob_gap"].max(),
        "sampled_gap": steps["logprob_drift"][0],  # the first update's tokens are from the weights that it trains
        "estimate": plan_only(settings).peak_bytes,
    }
    return figures | ({"peak": free[0] - min(free)} if free else {})


def baseline_name() -> str:
    return "TRL" if importlib.util.find_spec("trl") and importlib.util.find_spec("datasets") else "a transformers loop"


def baseline(task: Task, folder: Path, **changes: Any) -> dict[str, float]:
    """Gives the speed of the faster of two updates, since the first also warms the GPU up."""
    # cuDNN's attention builds a plan for every length, and generation meets a new length at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    seconds = _trl(task, folder, changes) if baseline_name() == "TRL" else _plain_loop(task, folder)
    print("seconds of each update:", *seconds)
    return {"speed": task.prompts * ANSWERS * task.new_tokens / min(seconds)}


def _trl(task: Task, folder: Path, changes: dict[str, Any]) -> list[float]:
    """Its weights are bf16, which is faster than nibble's fp32 masters, and it keeps all its activations."""
    settings: dict[str, Any] = {
        "use_cpu": not task.gpus,
        "output_dir": str(folder / "trl"),
        "per_device_train_batch_size": _MICRO_BATCH,
        "gradient_accumulation_steps": task.prompts * ANSWERS // _MICRO_BATCH,
        "num_generations": ANSWERS,
        "max_completion_length": task.new_tokens,
        "generation_kwargs": {"min_new_tokens": task.new_tokens},
        "learning_rate": _LR,
        "max_steps": 2,
    }
    rows = [{"prompt": question, "reference": ""} for question in task.questions(2)]
    precision = "bf16 weights" if task.gpus else "fp32"
    work = run_grpo_trainer(rows, lambda text, _: reward(text), precision, str(folder / "model"), **settings | changes)
    if work.trained_tokens != settings["max_steps"] * task.prompts * ANSWERS * task.new_tokens:
        raise SystemExit(f"TRL trained on {work.trained_tokens} tokens, which is not the work that it was given")
    return work.seconds


def _plain_loop(task: Task, folder: Path) -> list[float]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder / "model")
    model: Any = AutoModelForCausalLM.from_pretrained(folder / "model", dtype="bfloat16" if task.gpus else "float32")
    optimizer = torch.optim.AdamW(model.to(task.device).parameters(), lr=_LR, fused=True)
    prompts = tokenizer(task.questions(1), return_tensors="pt").to(task.device)
    lengths = {"min_new_tokens": task.new_tokens, "max_new_tokens": task.new_tokens}

    def update() -> None:
        tokens = model.generate(**prompts, **lengths, do_sample=True, top_k=0, num_return_sequences=ANSWERS)
        texts = tokenizer.batch_decode(tokens[:, -task.new_tokens :])
        rewards = torch.tensor([reward(text) for text in texts], device=task.device).view(-1, ANSWERS)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).view(-1, 1)
        for batch, own in zip(tokens.split(_MICRO_BATCH), advantages.split(_MICRO_BATCH), strict=True):
            logits = model(input_ids=batch[:, :-1], use_cache=False, logits_to_keep=task.new_tokens).logits
            logprobs = logits.log_softmax(-1).gather(2, batch[:, -task.new_tokens :, None])[..., 0]
            (-(own * logprobs).mean(1).sum() / len(tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return [task.timed(update) for _ in range(2)]
