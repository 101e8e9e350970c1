"""Trained tokens a second: nibble at its defaults against TRL's GRPOTrainer at its best, on the CPU.

It first tries TRL's settings for one update each and keeps the fastest, then alternates the two trainers.

    python -m benchmarks.training [--updates 6] [--repeats 2]
"""

import argparse
import contextlib
import ctypes.util
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version

import psutil
import torch

from benchmarks import workload as w
from benchmarks.contenders import Work
from nibble.backends.bundled.hardware import compute_dtype

# The precision, and answers in a micro-batch. bf16 weights round away steps at usual learning rates, but they
# may be faster, so TRL gets to try them. A CPU with no bf16 instructions is far faster in fp32.
_WITH_BF16 = [("bf16 autocast", "8"), ("bf16 autocast", "16")] + [
    ("bf16 weights", n) for n in ("8", "16", "32")
]
_WITHOUT_BF16 = [("fp32", "8"), ("fp32", "16")]
_SAMPLE_SECONDS = 1.0


@dataclass(frozen=True)
class Result:
    work: Work
    peak_bytes: int

    @property
    def speed(self) -> float:
        return self.work.trained_tokens / self.work.seconds


def measure(name: str, updates: int, *options: str, preload: str | None = None) -> Result:
    command = [sys.executable, "-m", "benchmarks.contenders", name, str(updates), *options]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as output:
        env = {
            **os.environ,
            "NIBBLE_HOME": home,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "LD_PRELOAD": preload or "",
        }
        process, peak = psutil.Popen(command, env=env, stdout=output, stderr=output), 0
        while process.poll() is None:
            peak = max(peak, _memory(process))
            time.sleep(_SAMPLE_SECONDS)
        output.seek(0)
        lines = output.read().splitlines()
    if process.returncode:
        sys.exit("\n".join([f"{name} failed:", *lines[-30:]]))
    work = Work(**json.loads(next(line for line in reversed(lines) if line.startswith('{"seconds"'))))
    expected = (updates, updates * w.TOKENS_AN_UPDATE, w.PROMPT_TOKENS)
    if (work.updates, work.trained_tokens, work.prompt_tokens) != expected:
        sys.exit(f"{name} did other work than the workload's {expected}: {work}")
    result = Result(work, peak)
    print(name, *options, f"{work.seconds / updates:.1f} s an update, {peak / 1e9:.2f} GB", file=sys.stderr)
    return result


def _memory(root: psutil.Process) -> int:
    """Of the process and all that it started, with shared pages counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def _row(name: str, results: list[Result], baseline: list[Result]) -> str:
    ratios = [ours.speed / theirs.speed for ours, theirs in zip(results, baseline, strict=True)]
    speed = statistics.median(result.speed for result in results)
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if results is not baseline else ""
    peak = max(result.peak_bytes for result in results) / 1e9
    return (
        f"| {name} | {w.TOKENS_AN_UPDATE / speed:.1f} | {speed:.0f} | {statistics.median(ratios):.2f}x{spread} "
        f"| {peak:.1f} GB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("tcmalloc")
    if tcmalloc is None:
        sys.exit(
            "TRL is at its best with tcmalloc; install it (Debian: apt-get install libtcmalloc-minimal4)"
        )

    has_bf16 = compute_dtype("auto", torch.device("cpu")) == torch.bfloat16
    best = max(
        _WITH_BF16 if has_bf16 else _WITHOUT_BF16,
        key=lambda options: measure("trl", 1, *options, preload=tcmalloc).speed,
    )
    trl, ours = [], []
    for _ in range(arguments.repeats):
        trl.append(measure("trl", arguments.updates, *best, preload=tcmalloc))
        ours.append(measure("nibble", arguments.updates))
    print("| trainer | seconds an update | trained tokens a second | against TRL | peak memory |")
    print("| --- | --- | --- | --- | --- |")
    print(_row(f"TRL {version('trl')}, {best[0]}, micro-batches of {best[1]}, tcmalloc", trl, trl))
    print(_row("nibble, defaults", ours, trl))


if __name__ == "__main__":
    main()
