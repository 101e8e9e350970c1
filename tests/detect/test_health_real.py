"""Faults provoked in the real small model, on the task of benchmarks/sums.py."""

import pytest

import nibble
from benchmarks import sums, workload

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def warnings_of(out, tokens, updates, **more):
    settings = {"sampling": {"max_new_tokens": tokens}, "batch": {"prompts": 4, "answers_per_prompt": 8}, **more}
    schedule = {"updates": updates, "max_staleness": 0, "patience": 100}
    run = nibble.train(
        workload.MODEL, sums.reward, sums.rows(1)[0], gpus=0, seed=1, out=out, schedule=schedule, **settings
    )
    return run.wait().sql("from warnings").set_index("kind")


def test_a_limit_too_short_for_any_answer_is_named_by_the_second_update(tmp_path):
    warning = warnings_of(tmp_path / "run", 2, 2).loc["truncation"]
    assert "cut off at 2 tokens. Unless that is intended, raise sampling.max_new_tokens" in warning["cause"]


def test_a_learning_rate_far_too_high_is_named(tmp_path):
    """The first update ruins the model. Its entropy may collapse, or it may write random digits that all tie."""
    warnings = warnings_of(tmp_path / "run", sums.NEW_TOKENS, 36, optimizer={"lr": 3e-4})
    assert warnings.index[0] in ("entropy", "no_signal")
    assert "a lower learning rate" in warnings["cause"].iloc[0]
