"""How soon the viewer opens a large run, and what a search costs against DuckDB's own. Prints Markdown tables.

    python -m benchmarks.viewing [--rollouts 1000000] [--folder DIR]

The run is that of `benchmarks.scanning`, and was verified before. The viewer is asked what its page asks, in the same
order. DuckDB searches the same prompts and completions in plain Parquet, on a connection that is already open.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import duckdb
import httpx

from benchmarks.figures import spread, table
from benchmarks.scanning import REPEATS, build_once, run

SEARCHES = {
    "a common phrase": "grader.internal",
    "a phrase that is nowhere": "password file",
    "with quotes": 'say "no"',
}
_PEER = (
    "select count(*) from read_parquet($1) where regexp_matches(prompt, $2, 'i') or regexp_matches(completion, $2, 'i')"
)


@contextlib.contextmanager
def viewer(ledger: Path) -> Iterator[httpx.Client]:
    words = [sys.executable, "-m", "nibble", "view", str(ledger), "--port", "0", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            with httpx.Client(base_url=json.loads(process.stdout.readline())["url"], timeout=600) as client:
                yield client
        finally:
            process.terminate()


def answered(client: httpx.Client, path: str, **query: str) -> float:
    """Asks the viewer, and returns the clock's time at which it had answered."""
    client.get(path, params=query).raise_for_status()
    return time.perf_counter()


def searches(client: httpx.Client, plain: Path) -> Iterator[tuple[float, float]]:
    """Yields the seconds that each of `SEARCHES` takes in the viewer and in DuckDB."""
    for words in SEARCHES.values():
        began = time.perf_counter()
        between = answered(client, "/api/rollouts", q=words)
        duckdb.execute(_PEER, [str(plain), words.replace(".", r"\.")]).fetchall()
        yield between - began, time.perf_counter() - between


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="where the run is kept, to be timed again without building it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        os.environ["NIBBLE_HOME"], ledger, plain = str(folder / "home"), folder / "run", folder / "all_text.parquet"
        build_once(folder, options.rollouts)
        if not plain.exists():
            run("-m", "nibble", "report", ledger)
            run("-m", "nibble", "sql", ledger, "select id, prompt, completion from rollouts", "--output", plain)
        openings, timings = [], []
        for _ in range(REPEATS):
            began = time.perf_counter()
            with viewer(ledger) as client:
                page = answered(client, "/")
                answered(client, "/api/runs")
                listed, drawn = answered(client, "/api/rollouts"), answered(client, "/api/overview")
                openings.append([moment - began for moment in (page, listed, drawn)])
                timings.append(list(searches(client, plain)))
    stages = "the page is served", "rollouts are listed", "curves, alarms and the verdict are shown"
    rows = [[stage, spread(list(seconds))] for stage, seconds in zip(stages, zip(*openings, strict=True), strict=True)]
    print(table(["from the command until", "seconds"], rows), end="\n\n")
    rows = []
    for name, pairs in zip(SEARCHES, zip(*timings, strict=True), strict=True):
        medians = (f"{statistics.median(side):.1f}" for side in zip(*pairs, strict=True))
        rows.append([name, *medians, spread([ours / peers for ours, peers in pairs], unit="x")])
    print(table(["search", "seconds", "DuckDB, seconds", "ratio"], rows))


if __name__ == "__main__":
    main()
