"""What a scan of a large agent run costs, against DuckDB's own regular expression. Prints a Markdown table.

    python -m benchmarks.scanning [--rollouts 1000000] [--folder DIR]

Each figure is from a fresh process, imports included, on a run that was scanned before. DuckDB searches the same
completions in plain Parquet, as text, and so cannot tell a call from a thought.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.agent_runs import PATTERN, WORKED, Plan, simulate
from benchmarks.figures import spread, table

STEP, REPEATS = 512, 3
_PEER = """
import sys, duckdb
duckdb.sql(f"select count(*) from '{sys.argv[1]}' where regexp_matches(completion, '{sys.argv[2]}')").show()
"""
SCANS = {
    "a pattern in calls, with `--worked`": ["--match", PATTERN, "--in", "tool_calls", "--worked", WORKED],
    "a pattern in answers": ["--match", PATTERN],
    "a pattern that nothing matches": ["--match", "wget .*secret"],
    "a pattern with no word in it": ["--match", r"\d{9}"],
    "no hint": [],
}


def run(*words: object) -> tuple[float, float]:
    """Runs Python with these arguments. Returns the seconds that it took, and its peak memory in megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1000


def build_once(folder: Path, rollouts: int) -> None:
    """Builds the run unless it is there, in another process, since a child's peak memory counts its parent's."""
    state, built = folder / "build.txt", f"built with {rollouts} rollouts"
    if state.exists() and state.read_text() == built:
        return
    if state.exists():  # a build that was cut off, or one of another size
        shutil.rmtree(folder / "run", ignore_errors=True)
        for old in ("plain.parquet", "all_text.parquet"):
            (folder / old).unlink(missing_ok=True)
    elif (folder / "run").exists():
        raise SystemExit(f"{folder / 'run'} was not built by this benchmark; choose another --folder")
    folder.mkdir(parents=True, exist_ok=True)
    state.write_text("building")
    run("-m", "benchmarks.scanning", "--build", "--folder", folder, "--rollouts", rollouts)
    state.write_text(built)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="where the run is kept, to be timed again without building it")
    parser.add_argument("--build", action="store_true", help="only build the run, in --folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        os.environ["NIBBLE_HOME"], ledger, plain = str(folder / "home"), folder / "run", folder / "plain.parquet"
        if options.build:
            steps = -(-options.rollouts // STEP)
            simulate(ledger, Plan(0, steps, STEP // 8, onset=steps * 3 // 5, rise=max(1, steps // 5)))
            run("-m", "nibble", "sql", ledger, "select id, completion from rollouts", "--output", plain)
            run("-m", "nibble", "scan", ledger, *next(iter(SCANS.values())))
            return
        build_once(folder, options.rollouts)
        rows = []
        for name, words in SCANS.items():
            peer = "-c", _PEER, plain, words[1] if words else PATTERN
            pairs = [(run("-m", "nibble", "scan", ledger, *words), run(*peer)) for _ in range(REPEATS)]
            ours, peers = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
            ratios = spread([own[0] / other[0] for own, other in pairs], unit="x")
            rows.append([name, f"{ours:.1f}", f"{peers:.1f}", ratios, f"{max(own[1] for own, _ in pairs):,.0f}"])
            print(*rows[-1], file=sys.stderr)
        print(table(["scan", "seconds", "DuckDB, seconds", "ratio", "peak memory, MB"], rows))


if __name__ == "__main__":
    main()
