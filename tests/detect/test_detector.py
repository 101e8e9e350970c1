import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import nibble
from nibble.detect import Detector, savings

steps = st.lists(
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)).map(sorted), max_size=6), min_size=1, max_size=12
)


def update(detector, groups):
    return detector.update(failed=[k for k, _ in groups], sizes=[n for _, n in groups])


@given(steps)
def test_with_one_rate_and_no_design_effect_it_is_shiryaevs_formula(run):
    detector, p = Detector(broken=0.16, design_effect=1), Fraction(0)
    for groups in run:
        k, n = sum(k for k, _ in groups), sum(n for _, n in groups)
        if n:
            ratio, q = Fraction(16, 2) ** k * Fraction(84, 98) ** (n - k), p + (1 - p) / 1000
            p = q * ratio / (q * ratio + 1 - q)
        assert update(detector, groups) == pytest.approx(float(p), rel=1e-9)
        assert detector.alarmed == (p >= Fraction(999, 1000))


def test_the_default_averages_beta_binomials_over_five_rates():
    def likelihood(rate):
        return stats.betabinom.pmf(6, 32, 4, 4 * (1 - rate) / rate)

    odds = np.mean([likelihood(rate) / likelihood(0.02) for rate in (0.04, 0.06, 0.1, 0.16, 0.35)]) / 999
    assert Detector(design_effect=2).update([8, 4] + [0] * 6, [8] * 8) == pytest.approx(odds / (1 + odds))


@given(steps, st.sampled_from([0.0001, 0.02, 0.6]))
def test_the_posterior_is_a_probability_whatever_the_order_of_groups(run, healthy):
    one, other = Detector(healthy=healthy), Detector(healthy=healthy)
    for groups in run:
        assert 0 <= update(one, groups) == update(other, groups[::-1]) <= 1


def test_empty_steps_change_nothing():
    detector = Detector()
    before = detector.update([1, 2], [8, 8])
    assert {detector.update(*empty) for empty in [([], []), ([0], [0])] * 5000} == {before}


def test_a_million_rollouts_a_step_neither_overflow_nor_stick():
    random, sizes, detector = np.random.default_rng(0), np.full(125_000, 8), Detector()
    assert detector.update(random.binomial(sizes, 0.021), sizes) < 0.01
    assert (detector.update(sizes, sizes), detector.alarmed, detector.since) == (1.0, True, 1)


def test_failures_in_one_group_count_for_less_than_the_same_number_apart():
    apart, together = Detector(), Detector()
    for _ in range(6):
        apart.update([1] * 8, [8] * 8)
        together.update([8] + [0] * 7, [8] * 8)
    assert (apart.alarmed, together.alarmed) == (True, False)


@pytest.mark.parametrize(
    ("attempt", "told"),
    [
        (lambda: Detector().update([9], [8]), "group 0 has 9 failures in 8"),
        (lambda: Detector().update([1, 1], [8]), "2 entries and sizes has 1"),
        (lambda: Detector().update([-1], [8]), "whole number from 0 up"),
        (lambda: Detector().update([0.5], [8]), "whole number"),
        (lambda: Detector().update([math.nan], [8]), "whole number"),
        (lambda: Detector().update(3, 8), "give a list"),
        (lambda: Detector(healthy=0.2, broken=0.2), "not above healthy"),
        (lambda: Detector(alarm=1), "alarm: got 1"),
        (lambda: Detector(design_effect=0.5), "from 1 up"),
        (lambda: savings(-1, 2.5, 8, 1, 1), "gpus: got -1"),
    ],
)
def test_impossible_input_is_a_clear_error(attempt, told):
    with pytest.raises(nibble.ConfigError, match=told):
        attempt()


def test_savings():
    assert savings(gpus=64, rate=2.50, hours_without_alarm=8, hours_to_alarm=0.5, recovery_hours=0.5) == 1120
    assert savings(gpus=64, rate=2.50, hours_without_alarm=1, hours_to_alarm=2, recovery_hours=0) == 0
