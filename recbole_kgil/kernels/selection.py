"""numba kernels that limit how many items of a list belong to one group."""

from typing import Any

import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.jit import inline_kernel, serial_kernel


@inline_kernel
def _has_entry(matrix: Any, row: int, column: int) -> bool:
    """Return whether a CSR matrix with sorted columns has an entry at (row, column)."""
    low, high = matrix.ptr[row], matrix.ptr[row + 1]
    while low < high:
        middle = (low + high) >> 1
        if matrix.col[middle] < column:
            low = middle + 1
        else:
            high = middle
    return low < matrix.ptr[row + 1] and matrix.col[low] == column


@serial_kernel
def select_under_caps(
    ranked_scores: ndarray,
    ranked_items: ndarray,
    item_groups: Any,
    group_items: Any,
    limits: ndarray,
    positives: Any,
    max_repeats: int,
    top_scores: ndarray,
    top_items: ndarray,
    dense_scores: ndarray,
) -> None:
    """Copy each row's ranked items to `top_items` in order, skipping those that exceed a cap.

    An item is skipped if one of its groups has `limits[group]` selected items, or if it is among
    the row's `positives` and `max_repeats` of those are selected. Item 0 ends a row.

    If a row runs out of ranked items before its list is full, every item that would be skipped is
    set to -inf in `dense_scores`, so that the next ranking of that row contains other items.
    `dense_scores` may have no columns.
    """
    counts, k = np.zeros(len(limits), np.int32), top_items.shape[1]
    width = dense_scores.shape[1]
    for row in range(len(ranked_items)):
        length = repeat_count = 0
        for rank in range(ranked_items.shape[1]):
            item = ranked_items[row, rank]
            if item == 0 or length == k:
                break
            is_repeat = _has_entry(positives, row, item)
            is_allowed = not is_repeat or repeat_count < max_repeats
            for entry in range(item_groups.ptr[item], item_groups.ptr[item + 1]):
                group = item_groups.col[entry]
                is_allowed &= counts[group] < limits[group]
            if is_allowed:
                for entry in range(item_groups.ptr[item], item_groups.ptr[item + 1]):
                    counts[item_groups.col[entry]] += 1
                top_scores[row, length], top_items[row, length] = ranked_scores[row, rank], item
                repeat_count += is_repeat
                length += 1

        must_mask = width > 0 and length < k and ranked_items[row, -1] != 0
        for item in top_items[row, :length]:
            for entry in range(item_groups.ptr[item], item_groups.ptr[item + 1]):
                group = item_groups.col[entry]
                if must_mask and counts[group] == limits[group]:
                    for member in range(group_items.ptr[group], group_items.ptr[group + 1]):
                        if group_items.col[member] < width:
                            dense_scores[row, group_items.col[member]] = -np.inf
                counts[group] = 0
        if must_mask:
            if repeat_count == max_repeats:
                for entry in range(positives.ptr[row], positives.ptr[row + 1]):
                    if positives.col[entry] < width:
                        dense_scores[row, positives.col[entry]] = -np.inf
            for rank in range(length):
                dense_scores[row, top_items[row, rank]] = top_scores[row, rank]
