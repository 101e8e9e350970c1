"""Several processes write one run."""

import os
import subprocess
import sys

import pytest

import nibble
from tests.core.ledger.samples import column, rows

WRITER = """
import os, sys, nibble
out, rank, world_size, count, ending = sys.argv[1], *map(int, sys.argv[2:5]), sys.argv[5]
with nibble.record(out, rank=rank, world_size=world_size, resume=ending == "resume") as rec:
    for step in range(5):
        for n in range(step * count // 5, (step + 1) * count // 5):
            rec.log(step=step, group=n % 8, completion=f"{rank}-{n}", reward=1.0, **{f"of{rank}": n})
        rec.end_step(step, loss=float(rank))
    rec.flush()
    if ending == "die":
        os._exit(9)
    if ending == "raise":
        raise ValueError("boom")
"""


def write(out, counts, endings=("finish",) * 4):
    """Rank 0 starts last, and it alone can find a key."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, out, *map(str, (rank, len(counts), counts[rank], endings[rank]))],
            env=os.environ | ({"NIBBLE_KEY_FILE": "/no/such/key"} if rank else {}),
            stderr=subprocess.DEVNULL,
        )
        for rank in reversed(range(len(counts)))
    ]
    return [process.wait() for process in processes][::-1]


def test_four_processes_write_100_000_rows_with_none_lost_or_doubled(tmp_path):
    counts = [10_000, 20_000, 30_000, 40_000]
    assert write(tmp_path, counts) == [0] * 4
    assert nibble.open(tmp_path).verify().ok
    totals = "select count(*), count(distinct id), count(distinct completion) from rollouts"
    assert rows(tmp_path, totals) == [(100_000,) * 3]
    assert rows(tmp_path, "select count(of0), count(of1), count(of2), count(of3) from rollouts") == [tuple(counts)]
    assert column(tmp_path, "select distinct count(distinct rank) from rollouts group by step, group_id") == [4]
    assert rows(tmp_path, "select step, loss from steps") == [(step, 0.0) for step in range(5)]


@pytest.mark.parametrize(("ending", "reason"), [("die", "rank 1: died"), ("raise", "rank 1: ValueError: boom")])
def test_a_rank_that_fails_fails_the_run_and_fewer_ranks_can_resume_it(tmp_path, ending, reason):
    write(tmp_path, [10, 10], ["finish", ending])
    run = nibble.open(tmp_path)
    assert (run.status, run.reason, run.verify().rollouts) == ("failed", reason, 20)
    assert write(tmp_path, [5], ["resume"]) == [0]
    assert (run.verify().ok, column(tmp_path, "select count(distinct id) from rollouts")) == (True, [25])


def test_a_step_closes_when_every_rank_has_ended_it_and_a_rank_has_one_writer(tmp_path):
    with nibble.record(tmp_path, world_size=2) as first, nibble.record(tmp_path, rank=1, world_size=2) as second:
        for rank in (0, 1):
            with pytest.raises(nibble.ConfigError, match=f"rank {rank}"):
                nibble.record(tmp_path, rank=rank, world_size=2)
        first.end_step(0)
        first.flush()
        assert column(tmp_path, "select step from steps") == []
        second.end_step(0)
        second.flush()
        assert column(tmp_path, "select step from steps") == [0]


def test_a_rank_that_never_joins_does_not_hang_the_run(tmp_path):
    with nibble.record(tmp_path, world_size=2, join_timeout=0.2) as rec:
        rec.log(step=0, reward=1.0)
    assert (nibble.open(tmp_path).status, nibble.open(tmp_path).reason) == ("failed", "rank 1: never joined")
