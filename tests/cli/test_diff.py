"""`nibble diff`, on runs recorded by separate scripts."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nibble.cli import app

SCRIPT = """
import sys
import nibble

BONUS = 0.1

def clean(text):
    return text.strip()

def grade(answer, reference):
    return (clean(answer) == reference) + BONUS

with nibble.record(sys.argv[1], config={"optimizer": {"lr": 1e-6}}, reward=grade) as recorder:
    recorder.log(step=1, group=0, prompt="p", completion="c", reward=1.0)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("diff")
    edited = SCRIPT.replace("1e-6", "2e-6").replace("strip()", "strip().lower()").replace("0.1", "0.2")
    for name, text in (("a", SCRIPT), ("b", edited)):
        (root / f"{name}.py").write_text(text)
        subprocess.run([sys.executable, f"{name}.py", f"runs/{name}"], cwd=root, check=True)
    return root


@pytest.fixture
def diff(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda *arguments: CliRunner().invoke(app, ["diff", *arguments])


def test_it_prints_what_the_docs_show(diff):
    result = diff("runs/a", "runs/b")
    assert result.exit_code == 0
    page = (Path(__file__).parents[2] / "docs" / "fingerprints.md").read_text()
    shown = page.partition("$ nibble diff runs/a runs/b\n")[2].partition("```")[0]
    digest = re.compile("[0-9a-f]{12}")
    assert digest.sub("", result.stdout) == digest.sub("", shown)


def test_json_has_the_sentences_and_the_digests(diff):
    found = json.loads(diff("runs/a", "runs/b", "--json").stdout)
    assert (found["same"], found["config"]["same"], found["env"]["same"]) == (False, False, False)
    assert found["config"]["differences"] == ["setting optimizer.lr changed from 1e-06 to 2e-06"]
    assert re.fullmatch("[0-9a-f]{64}", found["env"]["new"])
    assert [run["path"] for run in found["runs"]] == ["runs/a", "runs/b"]


def test_check_turns_a_difference_into_an_exit_status(diff):
    assert diff("runs/a", "runs/b", "--check").exit_code == 3
    assert diff("runs/a", "runs/a/ledger", "--check").exit_code == 0


def test_a_missing_run_is_wrong_usage(diff):
    result = diff("runs/a", "runs/none")
    assert result.exit_code == 2
    assert "runs/none does not exist" in result.stderr


def test_a_damaged_run_fails_with_the_file(diff, tmp_path):
    copy = shutil.copytree("runs/b", tmp_path / "copy")
    manifest = next((copy / "ledger" / "fingerprints").iterdir())
    manifest.unlink()
    manifest.write_text("{}")
    result = diff("runs/a", str(copy))
    assert (result.exit_code, result.stdout) == (1, "")
    assert manifest.name in result.stderr


def test_help_has_an_example(diff):
    assert "Example: nibble diff runs/a runs/b" in diff("--help").stdout
