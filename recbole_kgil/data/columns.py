"""Operations on categorical id columns and integer key columns."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import pandas as pd

_CHUNK_SIZE = 1 << 18
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def get_codes(column: pd.Series) -> np.ndarray:
    """Return the integer codes of a categorical column, without copying them."""
    return column.array.codes


def get_distinct_ids(column: pd.Series) -> pd.Index:
    """Return the ids that occur in a categorical column, in order of first appearance."""
    return column.cat.categories[pd.unique(get_codes(column))]


def build_vocabulary(parts: Iterable[pd.Index]) -> pd.Index:
    """Return the distinct ids of `parts`, in order of first appearance."""
    return pd.Index(pd.unique(np.concatenate([part.to_numpy(object) for part in parts])), object)


def lookup_indices(column: pd.Series, vocabulary: pd.Index) -> np.ndarray:
    """Return the index in `vocabulary` of each id of a categorical column, or -1."""
    return vocabulary.get_indexer(column.cat.categories)[get_codes(column)]


def compute_row_keys(table: pd.DataFrame, *columns: str) -> pd.Series:
    """Return one integer for each row, equal where the categorical `columns` are equal."""
    keys = np.zeros(len(table), np.int64)
    for name in columns:
        keys *= len(table[name].cat.categories)
        keys += get_codes(table[name])
    return pd.Series(keys, table.index)


def is_member(keys: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Mark the `keys` that are in `members`. Unlike `np.isin`, this never sorts `keys`."""
    return pd.Index(keys, copy=False).isin(members)


def count_distinct(keys: np.ndarray, in_place: bool = False) -> int:
    """Count the distinct `keys` by sorting them, which takes less memory than a hash table."""
    ordered = keys if in_place else keys.copy()
    ordered.sort()
    return int(np.count_nonzero(ordered[1:] != ordered[:-1])) + bool(len(keys))


def _hash_rows(columns: Sequence[np.ndarray]) -> np.ndarray:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for start in range(0, len(hashes), _CHUNK_SIZE):
        chunk = hashes[start : start + _CHUNK_SIZE]
        for column in columns:
            values = column[start : start + _CHUNK_SIZE] + 0.0  # also maps -0.0 to 0.0
            chunk ^= values.astype(np.float64, copy=False).view(np.uint64)
            chunk ^= chunk >> np.uint64(32)
            chunk *= _HASH_MULTIPLIER
    return hashes.view(np.int64)


def mark_duplicates(
    columns: Sequence[np.ndarray], keep: Literal["first", "last", False] = "first"
) -> np.ndarray:
    """Mark duplicate rows as `DataFrame.duplicated` does, in 16 bytes of memory a row.

    Sorted row hashes give the candidates, and only those are compared exactly.

    Args:
        columns: Numeric arrays of equal length.
        keep: The occurrence that is not marked. False marks all of them.
    """
    hashes = _hash_rows(columns)
    ordered = np.sort(hashes)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    del ordered
    is_duplicate = np.zeros(len(hashes), bool)
    if len(repeated):
        rows = np.flatnonzero(is_member(hashes, repeated))
        candidates = pd.DataFrame(dict(enumerate(column[rows] for column in columns)))
        is_duplicate[rows] = candidates.duplicated(keep=keep)
    return is_duplicate
