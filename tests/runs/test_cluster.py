"""A run on a real Ray cluster of two nodes, inside a network namespace with no way out."""

import importlib.util
import sys

import pytest

import nibble
from tests.core.ledger.samples import column, rows
from tests.runs.offline import offline
from tests.runs.two_nodes import UPDATES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason='needs ray: pip install ".[cluster]"'),
]


def test_a_run_survives_losing_a_grader_an_engine_and_then_a_whole_node(tiny, tmp_path):
    done = offline(sys.executable, "-m", "tests.runs.two_nodes", tiny, tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    run = nibble.open(tmp_path / "run")
    assert (run.status, run.verify(checkpoints=True).ok) == ("finished", True)
    told = column(run.path, "select message from events where kind = 'replaced' order by time")
    assert [sorted("engine" in line for line in pair) for pair in (told[:2], told[2:])] == [[False, True]] * 2
    assert all("lost with its actor or node" in line for line in told[2:])
    once = "select count(distinct prompt), count(*), count(*) filter (trained) from rollouts"
    assert rows(run.path, once) == [(4 * UPDATES, 16 * UPDATES, 16 * UPDATES)]
    assert column(run.path, "select count(distinct parts['on_head']) from rollouts") == [2]


def test_an_address_with_no_cluster_is_refused_with_the_fix(tiny):
    done = offline(
        sys.executable, "-c", "from nibble.cli import main; main()", "plan", f"model={tiny}", "placement.cluster=auto"
    )
    assert (done.returncode, "placement.cluster: no Ray cluster at 'auto'" in done.stderr) == (2, True)
