import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from nibble.core.outcomes import floor
from nibble.env.accuracy import summarize
from nibble.trainer.learner.advantages import gae, group_advantages, overlong_penalty
from nibble.trainer.weight_sync.agreement import Agreement


def test_an_advantage_is_the_distance_from_the_mean_in_standard_deviations():
    assert group_advantages([0.25, 0.75]) == pytest.approx([-1, 1])


@pytest.mark.parametrize("failure", [None, math.nan, math.inf])
def test_a_failure_is_left_out_of_the_baseline(failure):
    std = math.sqrt(0.5 / 3)
    assert group_advantages([-1, -0.5, failure, -1.5]) == pytest.approx([0, 0.5 / std, None, -0.5 / std], abs=1e-12)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([None, 0.8], [None, 0.0]),
        ([None, 100.8], [None, 0.0]),
        ([None, None], [None, None]),
        ([0.1] * 3, [0.0] * 3),
        ([0.1 + 0.2, 0.3], [0.0, 0.0]),
    ],
)
def test_ties_and_lone_survivors_have_no_advantage(rewards, expected):
    assert group_advantages(rewards) == expected


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=16))
def test_advantages_are_bounded_and_ordered_like_any_finite_rewards(rewards):
    advantages = group_advantages(sorted(rewards))
    assert advantages == sorted(advantages)
    assert max(map(abs, advantages)) <= math.sqrt(len(rewards))


def test_the_floor_is_the_lower_of_zero_and_the_groups_worst():
    assert (floor([0.5, 1.0, None]), floor([-2.0, 1.0]), floor([None])) == (0.0, -2.0, 0.0)


def test_with_one_sample_a_prompt_the_interval_is_wilsons():
    summary = summarize([[1.0]] * 7 + [[0.0]] * 23, threshold=1.0)
    expected = binomtest(7, 30).proportion_ci(method="wilson")
    assert (summary["accuracy_low"], summary["accuracy_high"]) == pytest.approx(tuple(expected))


def test_repeating_the_same_answers_does_not_narrow_the_interval():
    once, often = (summarize([[1.0] * n] * 7 + [[0.0] * n] * 23, threshold=1.0) for n in (1, 8))
    assert often["accuracy_low"] == pytest.approx(once["accuracy_low"])


def test_failures_are_neither_right_nor_wrong():
    summary = summarize([[1.0, None], [None, None], [0.5, 1.0]], threshold=1.0)
    assert (summary["accuracy"], summary["samples"], summary["failed"]) == (0.75, 3, 3)
    assert summarize([[None]], threshold=1.0)["accuracy"] is None


@pytest.mark.parametrize(
    ("engine", "warning"), [([-1.01, -2.2], None), ([-1.0, -2.01], "exactly as it did"), ([-3.0, -2.2], "grew")]
)
def test_an_engine_that_did_not_follow_the_learner_is_reported(engine, warning):
    agreement = Agreement()
    assert agreement.check(np.float32([-1, -2]), np.float32([-1, -2.01])) == (pytest.approx(0.005, abs=1e-6), None)
    _, said = agreement.check(np.float32([-1, -2.2]), np.float32(engine))
    assert said is None if warning is None else warning in said


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("centered", [0, 0.5, None, -0.5]), ("leave_one_out", [0, 0.75, None, -0.75]), (sorted, [-1.5, -1, None, -0.5])],
)
def test_each_estimator_by_hand_leaves_a_failure_out(estimator, expected):
    assert group_advantages([-1, -0.5, None, -1.5], estimator) == pytest.approx(expected, abs=1e-12)
    assert callable(estimator) or group_advantages([None, 100.8], estimator) == [None, 0]


def test_gae_by_hand():
    values = np.float32([0.5, 0.2, 0.6])
    assert gae(values, 1.0, gamma=1, lam=1) == pytest.approx([0.5, 0.8, 0.4])
    # The errors are -0.32, 0.34 and 0.4, and each earlier token takes 0.45 of the next one's advantage.
    assert gae(values, 1.0, gamma=0.9, lam=0.5) == pytest.approx([-0.086, 0.52, 0.4], abs=1e-6)


def test_the_overlong_penalty_is_dapos():
    assert [overlong_penalty(n, 20480, 0.2) for n in (16384, 18432, 20480)] == pytest.approx([0, 0.5, 1])


def test_pass_at_k_by_hand():
    summary = summarize([[1.0, 0.0, 0.0, 0.0], [0.0] * 4, [1.0, 1.0, None, None]], threshold=1.0)
    assert (summary["pass_at_2"], summary["pass_at_4"]) == pytest.approx((0.5, 0.5))
