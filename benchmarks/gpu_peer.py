"""Runs TRL's AsyncGRPOTrainer for benchmarks/gpu.py, on the same split of the GPUs. It has never been run.

With `defaults`, TRL and its server keep their own settings where the task allows. With `matched`, they get nibble's
learning rate, staleness, concurrency and cache.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from nibble.config.models import SHORT_NAMES
from nibble.env import math_reward
from nibble.env.datasets.loading import load_dataset
from nibble.trainer.inference.vllm.command import QUIET
from nibble.trainer.placement.dry_run import plan_only
from nibble.trainer.placement.vllm_command import find_command

MODEL, LIMIT, UPDATES, PROMPTS, ANSWERS = SHORT_NAMES["r1-distill-qwen-1.5b"], 32_768, 15, 64, 8
_CONTEXT = LIMIT + 2048


def launch(folder: Path, gpus: int, matched: bool, tokens_an_update: float) -> None:
    plan = plan_only({"model": MODEL, "gpus": gpus, "sampling": {"max_new_tokens": LIMIT}})
    serve = [str(find_command(None)), "serve", MODEL, "--host=127.0.0.1", f"--max-model-len={_CONTEXT}"]
    serve += ["--logprobs-mode=processed_logprobs", '--weight-transfer-config={"backend": "nccl"}']
    serve += [f"--data-parallel-size={plan.engines}", f"--tensor-parallel-size={plan.tensor_parallel}"]
    serve += ["--max-num-seqs=1024", f"--kv-cache-memory-bytes={int(plan.kv_bytes)}"] if matched else []
    # TRL fills its steps by tokens, so it is given as many as nibble's updates had.
    accumulation = max(1, round(tokens_an_update / _CONTEXT / plan.learners))
    train = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={plan.learners}", "-m", __name__]

    def on(devices: range) -> dict[str, str]:
        return os.environ | QUIET | {"VLLM_SERVER_DEV_MODE": "1", "CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}

    server = subprocess.Popen(serve, env=on(range(plan.learners, gpus)), start_new_session=True)
    try:
        subprocess.run([*train, folder, str(int(matched)), str(accumulation)], env=on(range(plan.learners)), check=True)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def reward(completions: list[Any], reference: list[str], **_: Any) -> list[float]:
    return [math_reward(turns[-1]["content"], right) for turns, right in zip(completions, reference, strict=True)]


def _train(folder: Path, matched: bool, accumulation: int) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer

    from benchmarks import gpu_peer  # so that its reward can be pickled by name

    times: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    rows = [{"prompt": row.messages, "reference": str(row.reference)} for row in load_dataset("deepscaler").rows]
    tuned = {"max_staleness": 2, "max_concurrent_rollouts": 3 * PROMPTS * ANSWERS, "learning_rate": 2e-6}
    config = AsyncGRPOConfig(
        output_dir=str(folder),
        vllm_server_base_url="http://127.0.0.1:8000",
        num_generations=ANSWERS,
        max_completion_length=LIMIT,
        gradient_accumulation_steps=accumulation,
        max_steps=UPDATES,
        save_strategy="no",
        report_to="none",
        **(tuned if matched else {}),
    )
    trainer = AsyncGRPOTrainer(
        model=MODEL, reward_funcs=gpu_peer.reward, args=config, train_dataset=Dataset.from_list(rows)
    )
    trainer.add_callback(Clock())  # after TRL's own, which waits for the server
    trainer.train()
    trainer.save_model(str(folder / "model"))
    if trainer.is_world_process_zero():
        tokens = sum(entry.get("batch/trained_tokens_per_step", 0) for entry in trainer.state.log_history)
        (folder / "work.json").write_text(json.dumps({"seconds": times[-1] - times[0], "tokens": tokens}))


if __name__ == "__main__":
    _train(Path(sys.argv[1]), sys.argv[2] == "1", int(sys.argv[3]))
