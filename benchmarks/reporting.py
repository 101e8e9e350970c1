"""The time and size of the report of a large run, against the time to verify it.

python -m benchmarks.reporting [--rollouts 1000000] [--repeats 3]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nibble
from benchmarks.figures import ratio, spread, table
from benchmarks.recording import corpus, steps


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(out: Path, repeats: int) -> None:
    verifying, reporting = [], []
    for _ in range(repeats):
        verifying.append(_timed(nibble.open(out).verify))
        reporting.append(_timed(nibble.open(out).write_report))  # which verifies it too
    size = f"{(out / 'report.html').stat().st_size / 1e6:.1f} MB"
    row = [spread(verifying, "{:.1f}"), spread(reporting, "{:.1f}"), ratio(reporting, verifying), size]
    print(table(["verify, s", "report, s", "ratio", "size"], [row]))


def record(out: Path, rollouts: int) -> None:
    with nibble.record(out, monitor=False) as rec:
        for step in steps(corpus(), rollouts):
            for rollout in step:
                rec.log(**rollout)
            rec.end_step(step[0]["step"])
            rec.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), arguments.rollouts)
        compare(Path(folder), arguments.repeats)
