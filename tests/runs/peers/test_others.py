"""verl, ART and verifiers, each with its real classes in an environment of its own, which `make test-slow` builds."""

from pathlib import Path

import numpy as np
import pytest

import nibble
from nibble.audit.importers.ledger import import_logs
from tests.core.ledger.samples import column, rows
from tests.docs.samples import ROOT
from tests.runs.offline import offline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run_with(peer, *arguments):
    python = ROOT / f".venv/with-{peer}/bin/python"
    if not python.exists():
        pytest.skip(f"needs `make .venv/with-{peer}/installed`")
    path = f"PYTHONPATH={ROOT}/tests/docs:{ROOT}"  # a peer may install a package called `tests`
    done = offline("env", path, python, Path(__file__).with_name(f"with_{peer}.py"), *arguments)
    assert done.returncode == 0, done.stderr[-4000:]


def test_art(tmp_path):
    run_with("art", tmp_path)
    assert set(rows(tmp_path, "select group_id, outcome, reward, judged_reward, error from rollouts")) == {
        (0, "completed", 1.0, None, None),
        (0, "truncated", 0.0, None, None),
        (0, "sandbox_error", None, None, "SandboxError: no image"),
        (0, "timeout", None, None, "TimeoutError: slow"),
        (0, "engine_error", None, None, "ConnectionError: refused"),
        (1, "completed", 0.25, 0.7, None),
    }
    assert (nibble.open(tmp_path).verify().ok, column(tmp_path, "select loss from steps")) == (True, [0.5] * 100)


def test_verifiers(tiny, tmp_path):
    run_with("verifiers", tiny, tmp_path)
    assert import_logs(tmp_path / "traces.jsonl", tmp_path / "imported").format == "verifiers-traces"
    for name in ("recorded", "imported"):
        assert rows(tmp_path / name, "select distinct step, group_id, reference from rollouts") == [(3, "g", "0")]
        assert rows(tmp_path / name, "select outcome, reward from rollouts") == [
            ("completed", 0.5),
            ("truncated", 0.25),
            *((outcome, None) for outcome in ("sandbox_error", "grader_error", "engine_error", "timeout")),
        ]
    assert "need a runtime" in (tmp_path / "refusal").read_text()
    rewards = column(tmp_path / "trained", "select reward from steps")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:2]) + 0.15
    failed = "select distinct outcome, completion[1] from rollouts where reward is null"
    assert rows(tmp_path / "trained", failed) == [("sandbox_error", "q")]


def test_verl(tiny, tmp_path):
    run_with("verl", tiny, tmp_path)
    out = tmp_path / "recorded"
    assert rows(out, "select step, completion, outcome, reward, reported_reward from rollouts") == [
        (1, "4", "completed", 1.0, None),
        (1, "55", "truncated", 0.0, None),
        (2, "q", "sandbox_error", None, 0.0),
        (2, "x", "grader_error", None, None),
    ]
    assert (column(out, "select step from steps"), column(out, "select reward from eval_rollouts")) == ([1, 2], [1])
    assert ((tmp_path / "raised").exists(), nibble.open(out).verify().ok) == (True, True)
    assert b"no image" in nibble.open(out).fingerprints()[0].env.manifest
    assert import_logs(tmp_path / "dump", tmp_path / "imported").format == "verl"
    found = rows(tmp_path / "imported", "select step, reward, acc, reference from rollouts")
    assert found == [(step, score, score, "4") for step in (9, 10) for score in (1, 0)]
