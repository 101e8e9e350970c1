"""Runs the GPU tests, then measures nibble on a randomly initialised model of 1.5B parameters. It needs no network.

    python -m benchmarks.gpu_check            on one GPU of 80 GB, with 25 GB free in the temporary folder
    python -m benchmarks.gpu_check --small    the same trials on the CPU with a tiny model, as a check of this script

It fails if a test fails, a trial does not fit, the ledger does not verify, or engine and learner disagree.
Speeds are printed, and never fail it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks.figures import table
from benchmarks.gpu_check.task import FULL, SMALL, Task
from nibble.config.machine import GPUS, this_machine

_TESTS = ("tests/runs/test_gpu_runs.py", "tests/replay/test_on_a_gpu.py", "tests/trainer")
_TRIALS = {"limits": "parts", "learning": "parts", "decoding": "parts", "training": "trainers", "baseline": "trainers"}
_LARGEST_GAP = 0.05  # in the mean log-probability of a token; bf16 rounding stays under this

Figures = dict[str, dict[str, float]]


def _trial(name: str, task: Task, folder: Path) -> dict[str, float]:
    figures = getattr(import_module(f"benchmarks.gpu_check.{_TRIALS[name]}"), name)(task, folder)
    return {key: float(value) for key, value in figures.items()}


def _run(title: str, *arguments: str | Path, env: dict[str, str]) -> None:
    print(f"== {title}", flush=True)
    began = time.monotonic()
    if subprocess.run([sys.executable, "-m", *arguments], env=env).returncode:
        sys.exit(f"gpu-check failed in: {title}")
    print(f"   {time.monotonic() - began:.0f} s", flush=True)


def _rows(task: Task, found: Figures, card: str) -> list[list[str]]:
    from benchmarks.gpu_check.trainers import baseline_name

    limits, learning, decoding, training, baseline = (found[name] for name in _TRIALS)
    maker = next((gpu for gpu in GPUS.values() if gpu.name in card.lower()), None)

    def share(kind: str, value: float) -> str:
        of_maker = f"{value / getattr(maker, kind):.0%} of the maker's peak, " if maker else ""
        return f"{of_maker}{value / limits[kind]:.0%} of the measured one"

    def memory(title: str, trial: dict[str, float]) -> list[list[str]]:
        if "peak" not in trial:
            return []
        against = f"the planner's {trial['estimate'] / 1e9:.1f} GB is {trial['estimate'] / trial['peak'] - 1:+.0%}"
        return [[title, f"{trial['peak'] / 1e9:.1f} GB", against]]

    rows = [["measured peaks", f"{limits['flops'] / 1e12:.3g} TFLOP/s, {limits['bandwidth'] / 1e12:.3g} TB/s", ""]]
    for name, length in (("usual", task.learner_tokens), ("longest", task.longest_answer)):
        speed = f"{learning[f'{name}_speed']:,.0f} tokens/s"
        rows.append([f"learner, rollouts of {length:,} tokens", speed, share("flops", learning[f"{name}_flops"])])
    rows += memory(f"learner's peak memory at {task.longest_answer:,} tokens", learning)
    for context in task.contexts:
        title, speed_now = (
            f"decoding {task.sequences} sequences of {context:,} tokens",
            decoding.get(f"speed_{context}"),
        )
        if speed_now:
            rows.append([title, f"{speed_now:,.0f} tokens/s", share("bandwidth", decoding[f"bandwidth_{context}"])])
        else:
            rows.append([title, "left out", "their KV cache does not fit this GPU"])
    against = f"{training['speed'] / baseline['speed']:.2f}x {baseline_name()}, at {baseline['speed']:,.0f}"
    return [
        *rows,
        ["training", f"{training['speed']:,.0f} trained tokens/s", against],
        ["launch, last checkpoint and seal", f"{training['other_seconds']:.0f} s", "not in the speed above"],
        *memory("the run's peak memory", training),
        ["sampler-learner gap", f"{training['sampled_gap']:.4f} a token", f"{training['probe_gap']:.4f} on the probe"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--trial", nargs=2, help=argparse.SUPPRESS)  # a name and a folder: one trial, in this process
    arguments = parser.parse_args()
    task = SMALL if arguments.small else FULL
    if arguments.trial:
        name, folder = arguments.trial[0], Path(arguments.trial[1])
        (folder / f"{name}.json").write_text(json.dumps(figures := _trial(name, task, folder)))
        print(figures)
        return
    machine = this_machine()
    if machine.gpus < task.gpus:
        sys.exit(f"{sys.executable} has no torch that sees a GPU; install a CUDA build, or try --small on the CPU")
    if task.gpus and machine.gpu_trouble:
        sys.exit(f"{machine.gpu_trouble}; update the NVIDIA driver, or install a torch that was built for this one")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        folder, found = Path(scratch), Figures()
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", NIBBLE_HOME=str(folder / "home"))
        if task.gpus:
            workers = f"--numprocesses={min(8, machine.cores)}"
            _run("the GPU tests", "pytest", "-q", "-m", "gpu", workers, *_TESTS, env=dict(os.environ))
        for name in _TRIALS:
            if not task.gpus:  # with no GPU memory to give back, one process will do for all
                found[name] = _trial(name, task, folder)
                continue
            # A run sets this for its own workers, and the other trials need the same allocator.
            allocator = {} if name == "training" else {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
            _run(name, "benchmarks.gpu_check", "--trial", name, folder, env=allocator | dict(os.environ))
            found[name] = json.loads((folder / f"{name}.json").read_text())
    card = machine.gpu.name if task.gpus else "the CPU"
    print(f"\nOn {card}, with torch {version('torch')} and transformers {version('transformers')}:\n")
    print(table(["measure", "result", "against"], _rows(task, found, card)))
    if not max(found["training"]["sampled_gap"], found["training"]["probe_gap"]) <= _LARGEST_GAP:
        sys.exit(f"gpu-check failed: engine and learner differ by more than {_LARGEST_GAP} a token")
    print("gpu-check passed.")


if __name__ == "__main__":
    main()
