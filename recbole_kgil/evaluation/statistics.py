"""Confidence intervals and paired tests, shared by runs, `evaluate` and the studies."""

import numpy as np
from numpy import ndarray
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 2000
HISTOGRAM_BINS = 500


def compute_bootstrap_interval(values: ndarray, seed: int = 0) -> list[float] | None:
    """Return the 95% percentile bootstrap interval of the mean of `values`.

    Resampling n values is a multinomial draw over their histogram, so the cost does not grow
    with n. The percentiles are widened by Student's t (Hesterberg's expanded interval), which
    corrects the narrowness of the plain interval on small samples.

    Args:
        values: One value for each user (users,). For a paired comparison, the differences.
        seed: Seed of the resampling.

    Returns:
        `[low, high]`, or None for fewer than two values.
    """
    count = len(values)
    if count < 2:
        return None
    counts = np.histogram(values, HISTOGRAM_BINS)[0]
    sums = np.histogram(values, HISTOGRAM_BINS, weights=values)[0]
    counts, sums = counts[counts > 0], sums[counts > 0]
    resamples = np.random.default_rng(seed).multinomial(count, counts / count, RESAMPLE_COUNT)
    means = resamples @ (sums / counts) / count
    quantile = stats.t.ppf(SIGNIFICANCE_LEVEL / 2, count - 1) * np.sqrt(count / (count - 1))
    return np.quantile(means, stats.norm.cdf([quantile, -quantile])).tolist()


def compute_intervals(by_user: dict[str, ndarray]) -> dict[str, list[float] | None]:
    """Return the bootstrap interval of each metric, given its per-user values."""
    return {name: compute_bootstrap_interval(values) for name, values in by_user.items()}


def run_paired_test(differences: ndarray) -> tuple[float, float]:
    """Run a two-sided paired t-test.

    Args:
        differences: The paired differences (pairs,).

    Returns:
        The p-value, and the half-width of the 95% interval of the mean difference. Both are NaN
        for fewer than two pairs or zero variance, except that all-zero differences give p = 1.
    """
    if len(differences) < 2:
        return np.nan, np.nan
    if np.ptp(differences) < 1e-14:
        return np.nan if differences.any() else 1.0, np.nan
    result = stats.ttest_1samp(differences, 0)
    low, high = result.confidence_interval(1 - SIGNIFICANCE_LEVEL)
    return float(result.pvalue), float(high - low) / 2


def apply_holm_correction(p_values: ndarray) -> ndarray:
    """Return Holm-adjusted p-values. NaN stays NaN, and does not count as a test."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    scaled = p_values[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return adjusted
