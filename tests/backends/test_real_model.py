"""Runs on SmolLM2-135M-Instruct, which is downloaded on first use."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import nibble
from nibble.env import math_reward


def test_the_real_model_trains_on_gsm8k(shared_data, tmp_path):
    run = nibble.train(
        "smollm2-135m",
        lambda answer, reference: math_reward(answer, reference) + len(set(answer)) / 100,
        shared_data / "datasets/gsm8k/train.first500.jsonl",
        out=tmp_path / "run",
        sampling={"max_new_tokens": 12},
        batch={"prompts": 2, "answers_per_prompt": 4},
        schedule={"updates": 2, "max_staleness": 0},
    ).wait()
    assert run.verify().ok
    assert run.sql("select count(*) as n from rollouts where trained")["n"][0] == 16
    assert run.sql("select max(logprob_drift) as gap from steps")["gap"][0] < 0.06
    assert run.sql("select * from events where kind = 'warning'").empty


@pytest.mark.slow
def test_the_demo_gains_forty_points(tmp_path):
    demo = Path(__file__).parents[2] / "examples/demo.py"
    output = subprocess.run(
        [sys.executable, demo], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    run = nibble.open(next((tmp_path / "runs").iterdir()))
    before, after = run.report().evals
    assert after.accuracy - before.accuracy >= 0.40
    assert len(re.findall(r"^update +\d+/", output, re.MULTILINE)) == after.step
    assert run.verify().ok
