"""The benchmark for GPUs: PPO and GRPO, asynchronous and synchronous, and TRL's AsyncGRPOTrainer.

DeepSeek-R1-Distill-Qwen-1.5B on DeepScaleR, answers of up to 32,768 tokens, 15 updates, AIME 2024 before and after.
It needs vLLM in this environment, and TRL.

    python -m benchmarks.gpu --out runs/gpu [--gpus 3]
    python -m benchmarks.gpu --out runs/small --small     the same steps on the CPU, but for TRL
"""

import argparse
import json
from pathlib import Path
from typing import Any

import nibble
from benchmarks import gpu_peer, sums
from benchmarks import workload as w
from benchmarks.figures import table
from benchmarks.gpu_peer import ANSWERS, LIMIT, MODEL, PROMPTS, UPDATES


def _settings(small: bool, gpus: int) -> dict[str, Any]:
    if small:
        training, held_out = sums.rows(1)
        task = {"model": w.MODEL, "reward": sums.reward, "dataset": training, "eval": {"dataset": held_out[:8]}}
        return task | {"gpus": 0, "sampling": {"max_new_tokens": sums.NEW_TOKENS}, "batch": {"prompts": 2}}
    return {
        "model": MODEL,
        "reward": "math",
        "dataset": "deepscaler",
        "eval": {"samples": 8},
        "gpus": gpus,
        "sampling": {"max_new_tokens": LIMIT},
        "batch": {"prompts": PROMPTS, "answers_per_prompt": ANSWERS},
    }


def _train(out: Path, algorithm: str, staleness: int, updates: int, settings: dict[str, Any]) -> dict[str, float]:
    """Speed is taken from a run with no evaluation, since TRL has none and it would share the engines."""
    schedule = {"updates": updates, "max_staleness": staleness}
    quiet: dict[str, Any] = settings | {"eval": {"dataset": False} if settings["gpus"] else None}
    run = nibble.train(algorithm=algorithm, schedule=schedule, out=out, **quiet).wait()
    [[seconds, tokens]] = run.sql("select sum(seconds), sum(trained_tokens) from steps").to_numpy().tolist()
    return {"seconds": seconds, "tokens": tokens}


def _accuracy(model: Path | str, out: Path, settings: dict[str, Any]) -> str:
    """From the shortest run there is, which evaluates its model before it trains."""
    changed: dict[str, Any] = settings | {"model": model, "batch": {"prompts": 1}}
    run = nibble.train(**changed, schedule={"updates": 1}, out=out)
    found = run.wait().report().evals[0]
    return f"{found.accuracy:.1%} ({found.accuracy_low:.1%} to {found.accuracy_high:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--gpus", type=int, default=3)
    parser.add_argument("--gpu-hour", type=float, default=2.50, help="dollars")
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    out, small = arguments.out, arguments.small
    settings = _settings(small, arguments.gpus)

    results: dict[str, tuple[dict[str, float], Path]] = {}
    for algorithm in ("grpo", "ppo"):
        for mode, staleness in (("synchronous", 0), ("asynchronous", 2)):
            folder = out / f"{algorithm}-{mode}"
            work = _train(folder, algorithm, staleness, 2 if small else UPDATES, settings)
            results[f"nibble, {algorithm}, {mode}"] = work, max(folder.glob("checkpoints/step-*"))
    for tuning in () if small else ("defaults", "matched"):
        folder = out / f"trl-{tuning}"
        tokens = results["nibble, grpo, asynchronous"][0]["tokens"] / UPDATES
        gpu_peer.launch(folder, arguments.gpus, tuning == "matched", tokens)
        results[f"TRL, grpo, {tuning}"] = json.loads((folder / "work.json").read_text()), folder / "model"

    rows = [["untrained", "", "", "", "", _accuracy(settings["model"], out / "eval", settings)]]
    for number, (name, (work, model)) in enumerate(results.items()):
        baseline = results[f"nibble, {'ppo' if 'ppo' in name else 'grpo'}, synchronous"][0]
        speed = work["tokens"] / work["seconds"] / (baseline["tokens"] / baseline["seconds"])
        gpu_hours = work["seconds"] / 3600 * settings["gpus"]
        figures = [
            f"{work['seconds']:,.0f}",
            f"{speed:.2f}x",
            f"{gpu_hours:.2f}",
            f"${gpu_hours * arguments.gpu_hour:.2f}",
        ]
        rows.append([name, *figures, _accuracy(model, out / f"eval-{number}", settings)])
    accuracy = "held-out sums" if small else "AIME 2024"
    print(table(["trainer", "seconds", "tokens a second, against synchronous", "GPU-hours", "cost", accuracy], rows))
    if small:
        print("TRL's AsyncGRPOTrainer was left out: its attention kernels and its NCCL transfer need GPUs.")


if __name__ == "__main__":
    main()
