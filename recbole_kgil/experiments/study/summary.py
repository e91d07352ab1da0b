"""A study's summary: means over seeds, intervals, and paired tests over seeds and over users."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from recbole_kgil.evaluation.statistics import (
    apply_holm_correction,
    compute_bootstrap_interval,
    run_paired_test,
)

CELL_COLUMNS = ["model", "part", "setting"]
_COMPARISON_COLUMNS = ["change_%", "margin_%", "change_low_%", "change_high_%", "p", "p_users"]


def average_by_user(scores_by_seed: Iterable[pd.Series]) -> np.ndarray:
    """Return each user's mean over the seeds that tested that user, so that each counts once."""
    return pd.concat(list(scores_by_seed)).groupby(level=0).mean().dropna().to_numpy()


def _compute_interval(values: np.ndarray) -> list[float]:
    return compute_bootstrap_interval(values) or [np.nan, np.nan]


def _compare_with_reference(
    runs: pd.DataFrame, reference: pd.DataFrame, metric: str
) -> dict[str, float]:
    paired = runs.merge(reference, on="seed", suffixes=("", "_reference"))
    if paired.empty:
        return {}
    base = paired[f"{metric}_reference"]
    to_percent = 100 / base.mean() if base.mean() else np.nan
    by_seed = (paired[metric] - base).to_numpy()
    by_user = average_by_user(
        map(pd.Series.sub, paired["user_scores"], paired["user_scores_reference"])
    )
    p_value, margin = run_paired_test(by_seed)
    low, high = _compute_interval(by_user)
    return {
        "change_%": by_seed.mean() * to_percent,
        "margin_%": margin * to_percent,
        "change_low_%": low * to_percent,
        "change_high_%": high * to_percent,
        "p": p_value,
        "p_users": run_paired_test(by_user)[0],
    }


def summarize_runs(runs: pd.DataFrame, measures: list[str], metric: str) -> pd.DataFrame:
    """Return one row for each cell, compared with its reference on the seeds that both have.

    Holm's correction treats the tests over seeds as one family, and those over users as another.

    Args:
        runs: One row for each cell and seed, with `CELL_COLUMNS`, `seed`, `measures`,
            `reference` (the reference cell, as a tuple) and `user_scores` (a Series of `metric`).
        measures: The columns to average over seeds.
        metric: The column to test.
    """
    grouped = runs.groupby(CELL_COLUMNS, sort=False)
    summary = grouped.agg(
        seeds=("seed", "size"),
        **{
            name + suffix: (name, statistic)
            for name in measures
            for suffix, statistic in (("", "mean"), ("_sd", "std"))
        },
    ).reset_index()
    cells = dict(iter(grouped))
    rows = []
    for key, cell in cells.items():
        reference = cell["reference"].iloc[0]
        low, high = _compute_interval(average_by_user(cell["user_scores"]))
        row = {"low": low, "high": high, "is_reference": key == reference}
        row |= dict.fromkeys(_COMPARISON_COLUMNS, np.nan)
        if key != reference and reference in cells:
            row |= _compare_with_reference(cell, cells[reference], metric)
        rows.append(row)
    summary = summary.join(pd.DataFrame(rows))
    for name in "p", "p_users":
        summary[f"{name}_holm"] = apply_holm_correction(summary[name].to_numpy(float))
    return summary
