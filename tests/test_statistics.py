"""Bootstrap intervals and paired tests, against SciPy and against known differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from recbole_kgil.evaluation.statistics import (
    apply_holm_correction,
    compute_bootstrap_interval,
    run_paired_test,
)


@pytest.mark.parametrize("user_count", [40, 200])
def test_paired_intervals_cover_a_known_difference_in_95_percent_of_trials(user_count):
    """Two models share each user's difficulty; one has a hit rate that is 0.05 higher."""
    random, covered = np.random.default_rng(0), []
    for seed in range(300):
        targets, rate = random.integers(1, 5, user_count), random.beta(1, 4, user_count) * 0.9
        better, worse = (random.binomial(targets, p) / targets for p in (rate + 0.05, rate))
        low, high = compute_bootstrap_interval(better - worse, seed)
        covered.append(low <= 0.05 <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_the_interval_equals_scipys_percentile_bootstrap():
    values = np.random.default_rng(0).lognormal(size=1000)
    expected = stats.bootstrap([values], np.mean, method="percentile", n_resamples=4000, rng=0)
    tolerance = 0.2 * expected.standard_error
    assert compute_bootstrap_interval(values) == pytest.approx(
        list(expected.confidence_interval), abs=tolerance
    )


def test_one_user_has_no_interval_and_equal_values_have_no_width():
    assert compute_bootstrap_interval(np.ones(1)) is None
    assert compute_bootstrap_interval(np.zeros(9)) == [0, 0]


@given(seed=st.integers(0, 2**32 - 1), count=st.integers(2, 9))
def test_the_paired_test_is_students(seed, count):
    first, second = np.random.default_rng(seed).random((2, count))
    expected = stats.ttest_rel(first, second)
    low, high = expected.confidence_interval()
    assert run_paired_test(first - second) == pytest.approx((expected.pvalue, (high - low) / 2))


def test_one_pair_or_constant_differences_give_no_p_value():
    assert np.isnan(run_paired_test(np.array([0.1]))[0])
    assert np.isnan(run_paired_test(np.full(3, 0.1))[0])
    assert run_paired_test(np.zeros(3))[0] == 1


def test_holm_correction():
    adjusted = apply_holm_correction(np.array([0.04, np.nan, 0.01, 0.03, 0.5]))
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.5])
