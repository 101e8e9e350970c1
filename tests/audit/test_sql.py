"""Queries, and the queries and samples in the docs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import nibble
from tests.core.ledger.samples import column, rows, small_run

DOCS = Path(__file__).parents[2] / "docs"


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queries")
    for name, lr, accuracy in (("a", 0.1, 0.5), ("b", 0.2, 0.75)):
        with nibble.record(folder / name, config={"optimizer": {"lr": lr}}) as rec:
            fine = {"env": "maths", "host": "h1", "trained": True}
            rec.log(step=1, group=0, prompt="p", completion="yes", reward=1.0, **fine)
            rec.log(step=1, group=0, prompt="p", completion="no", reward=0.0, **fine)
            rec.log(step=2, group=0, prompt="q", completion="yes", reward=1.0, **fine)
            for port in (80, 81, 82):
                down = {"outcome": "sandbox_error", "error": f"port {port} refused", "reward": 0.0}
                lost = {"trained": False, "reason": "failed", "completion_tokens": 5}
                rec.log(step=2, group=0, prompt="q", env="code", host="h2", **down, **lost)
            rec.end_eval(0, samples=4, accuracy=1.0)
            rec.end_eval(2, samples=4, accuracy=accuracy)
    return [folder / "a", folder / "b"]


def test_the_ten_queries_in_the_docs_give_what_was_logged(runs):
    *single, several = samples("queries.md", "sql")
    assert [rows(runs[0], query) for query in single] == [
        [("completed", "none", 3, 50), ("sandbox_error", "infrastructure", 3, 50)],
        [(1, 0.5, 0), (2, 1, 0.75)],
        [(3, 2, "port 80 refused")],
        [("code", "h2", 1), ("maths", "h1", 0)],
        [("sandbox_error", 3, 0)],
        [(1, 0), (2, 1)],
        [("failed", 3, 15)],
        [("yes", 2, 1)],
        [(1, "p", "yes", "no")],
    ]
    assert nibble.sql(runs, several).to_numpy().tolist() == [["b", 0.2, 0.75], ["a", 0.1, 0.5]]


def test_the_tables_have_the_columns_that_the_docs_list(runs):
    listed = re.findall(r"^\| `(\w+)` \| [^|]+ \| (`.*`) \|$", (DOCS / "queries.md").read_text(), re.MULTILINE)
    assert len(listed) >= 7
    for table, columns in listed:
        assert set(nibble.open(runs[0]).sql(f"from {table}").columns) == set(re.findall(r"\w+", columns))


def test_the_recording_sample_runs_with_no_training_stack(tmp_path):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'cloudpickle', 'psutil']))\n"
    (tmp_path / "sample.py").write_text(blocked + samples("recording.md", "python")[0])
    done = subprocess.run([sys.executable, "sample.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.search(r"sandbox_error +3", done.stdout)


def test_a_run_that_is_damaged_between_two_queries_is_refused(tmp_path):
    run = nibble.open(small_run(tmp_path / "run"))
    assert len(run.sql("from rollouts")) == 4
    victim = next((run.path / "ledger/text").iterdir())
    victim.chmod(0o600)
    victim.write_bytes(victim.read_bytes()[::-1])
    with pytest.raises(nibble.LedgerError, match=victim.name):
        run.sql("select count(*) from steps")


@pytest.mark.parametrize("name", ["step=9", "r[u]*n?", "it's"])
def test_a_folders_name_changes_no_answer(tmp_path, name):
    small_run(tmp_path / "run", steps=1)  # which the wildcards would match
    assert column(small_run(tmp_path / name), "select step from rollouts") == [0, 0, 1, 1]


def test_a_query_reads_and_writes_no_file(runs, tmp_path):
    (tmp_path / "mine.csv").write_text("a\n1\n")
    for query in [
        f"from read_csv('{tmp_path}/mine.csv')",
        f"copy (select 1) to '{tmp_path}/new.csv'",
        "set enable_external_access = true",
        "select 1; select 2",
    ]:
        with pytest.raises(nibble.NibbleError):
            nibble.open(runs[0]).sql(query)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.csv"]


def test_a_wrong_table_lists_the_right_ones(runs):
    with pytest.raises(nibble.NibbleError, match="The tables are rollouts"):
        nibble.open(runs[0]).sql("from rolouts")


def test_runs_with_other_fields_and_types_share_one_table(tmp_path):
    for name, fields in (("x/run", {"level": 1, "run": "own"}), ("y/run", {"level": "hard", "only": True})):
        with nibble.record(tmp_path / name) as rec:
            rec.log(step=0, group=fields["level"], **fields)
    table = nibble.sql([tmp_path / "x/run", tmp_path / "y/run"], "from rollouts order by run")
    assert table[["run", "level", "group_id"]].to_numpy().tolist() == [["x/run", 1, "1"], ["y/run", "hard", "hard"]]
    assert (table["only"].isna().tolist(), table["extra_run"][0]) == ([True, False], "own")
