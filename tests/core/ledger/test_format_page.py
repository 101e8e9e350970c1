"""docs/format.md is exact enough to verify a real ledger by."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import nibble
from nibble.core import keys
from nibble.core.ledger.columns import FACT_TYPES, FACTS, TEXT, TEXT_TYPES, Kind
from tests.core.ledger.samples import go_on, small_run

PAGE = (Path(__file__).parents[3] / "docs" / "format.md").read_text()

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")


def verify_outside(out):
    script, key = Path(__file__).with_name("outside_verifier.py"), str(keys.signing_key().public)
    return subprocess.run([sys.executable, script, out / "ledger", key], capture_output=True, text=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = small_run(tmp_path_factory.mktemp("format") / "run", status="stopped")
    with go_on(out, world_size=2) as first, go_on(out, world_size=2, rank=1) as second:
        messages = [{"role": "user", "content": "é\x00\ud800"}]
        first.log(step=2, group="g", prompt=messages, completion="long " * 2000, reward=0.5, **{'é"\x7f😀': 1})
        first.log(step=2, completion="", outcome="timeout", reward=0.0)
        second.log(step=2, outcome="cancelled")
        second.event("retry", message="again")
    return out


@needs_openssl
def test_a_verifier_that_follows_the_page_accepts_a_real_ledger(run):
    done = verify_outside(run)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "sealed": True,
        "outcomes": {"completed": 3, "sandbox_error": 2, "timeout": 1, "cancelled": 1},
        "texts": 8,
        "root": nibble.open(run).verify().root,
    }


@needs_openssl
def test_it_accepts_a_copy_with_one_excerpt(run, tmp_path):
    nibble.open(run).publish(tmp_path / "copy", keep=[0])
    done = verify_outside(tmp_path / "copy")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["texts"] == 1


@needs_openssl
def test_it_refuses_a_changed_checkpoint(run, tmp_path):
    checkpoint = shutil.copytree(run, tmp_path / "copy") / "ledger" / "checkpoint"
    checkpoint.write_text(re.sub(r"\n\d+\n", "\n1\n", checkpoint.read_text()))
    assert "AssertionError: signature" in verify_outside(tmp_path / "copy").stderr


def test_plain_duckdb_reads_the_files_as_the_page_shows(run, monkeypatch):
    monkeypatch.chdir(run)
    [query] = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
    with duckdb.connect() as db:
        assert dict(db.sql(query).fetchall()) == nibble.open(run).verify().outcomes


def test_the_page_names_every_column_kind_and_type():
    assert [name for name in (*FACTS, *TEXT, *Kind, *FACT_TYPES, *TEXT_TYPES) if f"`{name}`" not in PAGE] == []
