"""What the ledger costs, against appending JSONL: time, disk and memory. Prints a Markdown table.

    python benchmarks/recording.py [--scale 0.1] [--folder DIR]

The text is words drawn by Zipf's law with no repeated passage, which compresses worse than a model's prose.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import nibble

STEP = 512  # rollouts
GROUP = 8
PROMPT, ANSWER = 400, 1600  # characters
REPEATS = 3

Step = list[dict[str, Any]]

# In a process of its own, so that its peak memory is that of verifying alone.
_VERIFY = """
import sys, time, psutil, threading, nibble
run, me, peak = nibble.open(sys.argv[1]), psutil.Process(), [0]
def sample():
    while True:
        peak[0] = max(peak[0], me.memory_info().rss)
        time.sleep(0.01)
threading.Thread(target=sample, daemon=True).start()
began = time.perf_counter()
assert run.verify().ok
print(time.perf_counter() - began, peak[0])
"""


def corpus(characters: int = 32 * 2**20) -> str:
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlcumwfgypbvk0123456789"))
    odds = 1 / np.arange(3, len(letters) + 3)
    lengths = np.minimum(2 + np.log2(np.arange(1, 20_001)) * 0.5, 9).astype(int)
    words = ["".join(rng.choice(letters, length, p=odds / odds.sum())) for length in lengths]
    weights = 1 / np.arange(1, len(words) + 1)
    drawn = rng.choice(len(words), characters // 5, p=weights / weights.sum())
    return " ".join([words[index] for index in drawn.tolist()])


def steps(text: str, rollouts: int, size: int = STEP) -> Iterator[Step]:
    """The corpus is far longer than a file, so no file sees a passage twice."""

    def passage(number: int, offset: int, length: int) -> str:
        start = number * (PROMPT + ANSWER) % (len(text) - PROMPT - ANSWER) + offset
        return text[start : start + length]

    for first in range(0, rollouts, size):
        yield [
            {
                "step": first // size,
                "group": number // GROUP,
                "prompt": passage(number - number % GROUP, 0, PROMPT),
                "completion": passage(number, PROMPT, ANSWER),
                "reward": float(number * 7919 % 3 == 0),
                "completion_tokens": 300 + number * 7919 % 200,
            }
            for number in range(first, min(first + size, rollouts))
        ]


def append_jsonl(path: Path, run: Iterable[Step]) -> None:
    with path.open("a") as file:
        for rows in run:
            for row in rows:
                file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())


def parse_jsonl(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


def record(out: Path, run: Iterable[Step], *, flush: bool = False) -> list[float]:
    """Gives the seconds that each step took."""
    seconds = []
    with nibble.record(out, config={"lr": 1e-6}, monitor=False) as rec:
        for rows in run:
            began = time.perf_counter()
            for row in rows:
                rec.log(**row)
            rec.end_step(rows[0]["step"], loss=0.3)
            if flush:
                rec.flush()
            seconds.append(time.perf_counter() - began)
    return seconds


def log_latencies(out: Path, run: Iterable[Step]) -> list[float]:
    latencies = []
    with nibble.record(out, monitor=False) as rec:
        for rows in run:
            for row in rows:
                began = time.perf_counter()
                rec.log(**row)
                latencies.append(time.perf_counter() - began)
            rec.end_step(rows[0]["step"])
    return latencies


def verify(out: Path, *, deep: bool = False) -> None:
    if not nibble.open(out).verify(deep=deep).ok:
        raise SystemExit(f"{out} does not verify")


def verify_apart(out: Path) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    told = subprocess.run([sys.executable, "-c", _VERIFY, out], check=True, capture_output=True, text=True)
    seconds, peak = map(float, told.stdout.split())
    return seconds, peak / 1e6


def timed(work: Callable[..., object], *args: object, **kwargs: object) -> float:
    began = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - began


def megabytes(path: Path) -> float:
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    return sum(file.stat().st_blocks * 512 for file in files) / 1e6


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def against_jsonl(folder: Path, text: str, rollouts: int) -> None:
    run = list(steps(text, rollouts))
    rounds = []
    for _ in range(REPEATS):
        place = Path(tempfile.mkdtemp(dir=folder))
        jsonl, free, flushed = place / "rows.jsonl", place / "free", place / "flushed"
        rounds.append(
            {
                "append": timed(append_jsonl, jsonl, run),
                "record": timed(record, free, run),
                "record, flushed": timed(record, flushed, run, flush=True),
                "parse": timed(parse_jsonl, jsonl),
                "verify": timed(verify, free),
                "verify, flushed": timed(verify, flushed),
                "verify, deep": timed(verify, flushed, deep=True),
                "JSONL size": megabytes(jsonl),
                "ledger size": megabytes(flushed / "ledger"),
            }
        )
        shutil.rmtree(place)

    def compare(label: str, ours: str, theirs: str, unit: str) -> None:
        ratios = [measured[ours] / measured[theirs] for measured in rounds]
        mine, other = (statistics.median(measured[name] for measured in rounds) for name in (ours, theirs))
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        row(label, f"{mine:.3g} {unit}", f"JSONL: {other:.3g} {unit}", spread)

    compare(f"Record {rollouts:,} rollouts of 2 KB, {STEP} a step", "record", "append", "s")
    compare("The same, waiting for a signed commit at every step", "record, flushed", "append", "s")
    compare("Disk, with a commit for every step", "ledger size", "JSONL size", "MB")
    compare("Verify, against parsing", "verify", "parse", "s")
    compare("Verify, with a commit for every step", "verify, flushed", "parse", "s")
    compare("The same with `--deep`, which decodes all text", "verify, deep", "parse", "s")
    latencies = np.array(log_latencies(folder / "latency", run)) * 1e6
    row("One call of `log`, median", f"{np.median(latencies):.1f} µs", "", "")
    row("One call of `log`, 99th percentile", f"{np.percentile(latencies, 99):.1f} µs", "", "")


def at_scale(folder: Path, text: str, rollouts: int, size: int, label: str) -> list[float]:
    """Compares a run with one of a tenth of its length, and gives the time of each of its steps."""
    measured = []
    for count in (rollouts // 10, rollouts):
        out, began = folder / f"scale-{size}-{count}", time.perf_counter()
        each_step = record(out, steps(text, count, size), flush=True)
        measured.append((time.perf_counter() - began, *verify_apart(out)))
        shutil.rmtree(out)
    for index, (name, unit) in enumerate([("Record", "s"), ("Verify", "s"), ("Peak memory to verify", "MB")]):
        tenth, whole = measured[0][index], measured[1][index]
        row(f"{name} {label}", f"{whole:.3g} {unit}", f"a tenth: {tenth:.3g} {unit}", f"{whole / tenth:.1f}x")
    return each_step


def commit_cost(label: str, each_step: list[float]) -> None:
    part = max(len(each_step) // 10, 1)
    first, last = (statistics.median(seconds) * 1e3 for seconds in (each_step[:part], each_step[-part:]))
    row(
        f"A step and its commit, last tenth of {label}",
        f"{last:.2f} ms",
        f"first tenth: {first:.2f} ms",
        f"{last / first:.2f}x",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of every run")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; it needs 1 GB free")
    options = parser.parse_args()
    rollouts, long_run = int(100_000 * options.scale), int(10_000 * options.scale)
    text = corpus()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch)
        os.environ["NIBBLE_HOME"] = str(folder / "home")
        record(folder / "warm", steps(text, STEP))  # imports, and the key
        verify(folder / "warm")
        row("measure", "nibble", "compared with", "ratio")
        row(*["---"] * 4)
        against_jsonl(folder, text, rollouts)
        for count, size, label in (
            (rollouts * 10, STEP, f"{rollouts * 10:,} rollouts"),
            (long_run * GROUP, GROUP, f"{long_run:,} steps"),
        ):
            commit_cost(label, at_scale(folder, text, count, size, label))


if __name__ == "__main__":
    main()
