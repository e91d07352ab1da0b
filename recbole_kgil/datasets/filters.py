"""RecBole's interval filters, on whole columns."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from recbole_kgil.data.columns import build_vocabulary, lookup_indices
from recbole_kgil.options.types import parse_intervals

CountLimits = Mapping[tuple[str, ...], str | None]  # an interval for columns that share their ids


def is_within_intervals(values: np.ndarray, intervals: str) -> np.ndarray:
    """Mark the `values` that lie in one of `intervals`, such as "[1,3);(4,inf)"."""
    inside = np.zeros(len(values), bool)
    for opening, low, high, closing in parse_intervals(intervals):
        above = values >= low if opening == "[" else values > low
        inside |= above & (values <= high if closing == "]" else values < high)
    return inside


def compute_count_mask(table: pd.DataFrame, limits: CountLimits) -> np.ndarray:
    """Mark the rows that remain once ids with a count outside `limits` are repeatedly dropped."""
    constraints = []
    for columns, intervals in limits.items():
        if intervals:
            ids = build_vocabulary(table[column].cat.categories for column in columns)
            constraints.append(
                (np.stack([lookup_indices(table[c], ids) for c in columns]), intervals)
            )
    kept = np.ones(len(table), bool)
    while True:
        remaining = kept.copy()
        for indices, intervals in constraints:
            counts = np.bincount(indices[:, kept].ravel(), minlength=indices.max(initial=0) + 1)
            remaining &= is_within_intervals(counts, intervals)[indices].all(0)
        if (remaining == kept).all():
            return kept
        kept = remaining
