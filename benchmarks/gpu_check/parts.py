"""Measures the device, and then the learner and the engine each by itself. Each function returns its figures."""

import statistics
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu_check.task import ANSWERS, Task, save_model
from nibble.config.defaults import with_defaults
from nibble.config.machine import this_machine
from nibble.config.models import find_model
from nibble.config.settings import Cache, Sampling, Settings
from nibble.trainer.inference.cache import blocks_for
from nibble.trainer.inference.runner_choice import paged_runner
from nibble.trainer.inference.torch_engine import TorchEngine
from nibble.trainer.learner.ranks import Ranks
from nibble.trainer.learner.update import Learner
from nibble.trainer.messages import Answer, GenerationRequest, Notice, TrainingGroup
from nibble.trainer.models.weights import load_model
from nibble.trainer.placement.dry_run import plan_only
from nibble.trainer.placement.memory import total

_DECODING_STEPS = 64


def limits(task: Task, folder: Path) -> dict[str, float]:
    """Saves the model for the other trials, and times a large matrix product and a large copy."""
    save_model(task, folder / "model")
    side = 8192 if task.gpus else 256
    matrix = torch.randn(side, side, device=task.device, dtype=_dtype(task))
    source, target = torch.randn(2, 4 * side * side, device=task.device)
    product = min(task.timed(lambda: [matrix @ matrix for _ in range(5)]) for _ in range(4)) / 5
    copy = min(task.timed(lambda: [target.copy_(source) for _ in range(5)]) for _ in range(4)) / 5
    return {"flops": 2 * side**3 / product, "bandwidth": 2 * source.nbytes / copy}


def learning(task: Task, folder: Path) -> dict[str, float]:
    """Times whole updates, optimiser step included, under the plan for the longest answers on this one device."""
    sampling = {"max_new_tokens": task.longest_answer}
    plan = plan_only(
        {"model": folder / "model", "gpus": task.gpus, "sampling": sampling, "placement": {"engine": "torch"}}
    )
    model, notices = find_model(folder / "model"), list[Notice]()
    given = Settings.model_validate({"sampling": sampling, "batch": {"micro_tokens": plan.micro_tokens}})
    settings, ranks = with_defaults(given, model, 0, this_machine()), Ranks(torch.device(task.device))
    weights = load_model(model, torch.float32)
    learner = Learner(weights, settings, _dtype(task), notices.append, ranks, None, plan.checkpointing)
    learner.compile()
    figures = {}
    for name, length, count in (
        ("usual", task.learner_tokens - task.prompt_tokens, 2 * ANSWERS),
        ("longest", task.longest_answer, 2),
    ):
        examples = [_example(task, length, count)]
        learner.update([_example(task, length, 1)])  # compiles, and plans attention for this length
        seconds = task.timed(lambda: learner.update(examples))  # noqa: B023 - it is called at once
        figures[f"{name}_flops"] = count * _model_flops(task, task.prompt_tokens + length) / seconds
        figures[f"{name}_speed"] = count * length / seconds
    if notices:
        raise SystemExit(f"The planned micro-batches did not fit: {notices[0].message}")
    figures["estimate"] = total(plan.learner_memory) - plan.learner_memory.get("CUDA", 0)
    return figures | ({"peak": torch.cuda.max_memory_reserved()} if task.gpus else {})


def decoding(task: Task, folder: Path) -> dict[str, float]:
    """Times the engine's whole step, sampling and scheduling included, for sequences that share nothing."""
    model, shape = load_model(find_model(folder / "model"), _dtype(task)).to(task.device), task.shape
    token_bytes = 2 * shape.layers * shape.kv_heads * shape.head * model.dtype.itemsize
    free = torch.cuda.mem_get_info()[0] if task.gpus else float("inf")
    contexts = [context for context in task.contexts if task.sequences * context * token_bytes < 0.7 * free]
    longest = max(contexts, default=0) + _DECODING_STEPS + 2
    runner = paged_runner(model, task.sequences * (blocks_for(longest) + 1), longest)
    engine = TorchEngine(runner, Sampling(max_new_tokens=_DECODING_STEPS + 2), Cache(), frozenset(), task.sequences)
    figures: dict[str, float] = {}
    for context in contexts:
        prompts = np.random.default_rng(0).integers(shape.vocabulary, size=(task.sequences, context), dtype=np.int32)
        for number, prompt in enumerate(prompts):
            engine.add(GenerationRequest(number, prompt, ((number,),)))
        while engine.running < task.sequences:
            engine.step()
        seconds = statistics.median(task.timed(engine.step) for _ in range(_DECODING_STEPS))
        engine.abort()
        read = shape.active * model.dtype.itemsize + task.sequences * (context + _DECODING_STEPS / 2) * token_bytes
        figures |= {f"bandwidth_{context}": read / seconds, f"speed_{context}": task.sequences / seconds}
    return figures


def _dtype(task: Task) -> torch.dtype:
    return torch.bfloat16 if task.gpus and torch.cuda.get_device_capability()[0] >= 8 else torch.float32


def _example(task: Task, length: int, count: int) -> TrainingGroup:
    prompt, *rows = np.random.default_rng(0).integers(task.shape.vocabulary, size=(count + 1, length), dtype=np.int32)
    logprobs, versions = np.full(length, -np.log(task.shape.vocabulary), np.float32), np.zeros(length, np.int32)
    answers = tuple(Answer(0, index, tokens, logprobs, versions, complete=True) for index, tokens in enumerate(rows))
    return TrainingGroup(prompt[: task.prompt_tokens], answers, tuple((-1.0) ** index for index in range(count)))


def _model_flops(task: Task, length: int) -> float:
    """Counts a forward and a backward pass over one sequence, with causal attention and nothing recomputed."""
    shape = task.shape
    return 6 * length * (shape.active + shape.layers * shape.heads * shape.head * length)
