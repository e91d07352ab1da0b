"""numba kernels for top-k selection, which skip each row's excluded items."""

from typing import Any

import numba
import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.jit import inline_kernel, parallel_kernel, serial_kernel
from recbole_kgil.kernels.products import multiply_panel
from recbole_kgil.kernels.simd import any_above, load, read, store, write, zeros

USER_PANELS = 32  # user panels that share one pass over the items, from the cache
GROUPS = 512  # of items, whose best scores bound the k-th best
SCAN = 64  # scores tested index once, so that the test vectorises


@inline_kernel
def _insert_score(row: int, item: int, score: float, best: ndarray, ids: ndarray) -> None:
    """Insert a score into the row's sorted top k. NaN sorts first, so that callers detect it."""
    index = best.shape[1] - 1
    while index > 0 and (score > best[row, index - 1] or score != score):
        best[row, index], ids[row, index] = best[row, index - 1], ids[row, index - 1]
        index -= 1
    if best[row, index] == best[row, index] or score != score:
        best[row, index], ids[row, index] = score, item


@inline_kernel
def find_lower_bound(values: ndarray, low: int, high: int, target: int) -> int:
    """Return the first index in [low, high] of sorted `values` that is not below `target`."""
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < target:
            low = middle + 1
        else:
            high = middle
    return low


@inline_kernel
def _insert_unless_excluded(
    row: int, item: int, score: float, ptr: ndarray, excluded: ndarray, best: ndarray, ids: ndarray
) -> None:
    low = find_lower_bound(excluded, ptr[row], ptr[row + 1], item)
    if low == ptr[row + 1] or excluded[low] != item:
        _insert_score(row, item, score, best, ids)


@inline_kernel
def find_kth_largest(bits: ndarray, k: int) -> Any:
    """Return a threshold that exactly k values reach or, with ties, the k-th largest value.

    `bits` holds integers, or positive floats viewed as integers. Bisection counts without
    branches, so it vectorises and is faster than quickselect.
    """
    low, high = np.int64(bits[0]), np.int64(bits[0])
    for index in range(len(bits)):
        low, high = min(low, bits[index]), max(high, bits[index])
    while low < high:
        middle, reached = np.int32((low + high + 1) >> 1), 0
        for index in range(len(bits)):
            reached += bits[index] >= middle
        if reached == k:
            return middle
        if reached > k:
            low = np.int64(middle)
        else:
            high = np.int64(middle) - 1
    return low


@inline_kernel
def _estimate_threshold(scores: ndarray, allowed: ndarray, k: int, maxima: ndarray) -> Any:
    """Return a score that k allowed items exceed: just below the k-th largest group maximum."""
    if len(scores) < 2 * GROUPS or 2 * k > GROUPS:
        return np.float32(-np.inf)
    maxima[:] = -np.inf
    for start in range(0, len(scores), GROUPS):
        chunk, is_allowed = scores[start : start + GROUPS], allowed[start : start + GROUPS]
        for index in range(len(chunk)):
            score, maximum = chunk[index], maxima[index]
            maxima[index] = score if is_allowed[index] & (score > maximum) else maximum
    bits = maxima.view(np.int32)
    for index in range(GROUPS):  # so that negative floats order as integers do
        bits[index] ^= (bits[index] >> 31) & 0x7FFFFFFF
    bits[0] = find_kth_largest(bits, k) - 2
    bits[0] ^= (bits[0] >> 31) & 0x7FFFFFFF
    return maxima[0] if maxima[0] > -np.inf else np.float32(-np.inf)


@serial_kernel
def select_top_k(
    scores: ndarray, allowed: ndarray, ptr: ndarray, excluded: ndarray, best: ndarray, ids: ndarray
) -> None:
    n_items, maxima = min(scores.shape[1], len(allowed)), np.empty(GROUPS, np.float32)
    for row in range(len(best)):
        row_scores, row_excluded = scores[row, :n_items], excluded[ptr[row] : ptr[row + 1]]
        row_excluded = row_excluded[: np.searchsorted(row_excluded, n_items)]
        saved = row_scores[row_excluded]
        for item in row_excluded:
            row_scores[item] = -np.inf
        threshold = _estimate_threshold(row_scores, allowed, best.shape[1], maxima)
        for start in range(0, n_items, SCAN):
            chunk, is_allowed = row_scores[start : start + SCAN], allowed[start : start + SCAN]
            above = False
            for index in range(len(chunk)):
                above |= is_allowed[index] & (not chunk[index] <= threshold)
            if above:
                for index in range(len(chunk)):
                    if not chunk[index] <= threshold and is_allowed[index]:
                        _insert_score(row, start + index, chunk[index], best, ids)
                        threshold = max(threshold, best[row, -1])
        for index in range(len(row_excluded)):
            row_scores[row_excluded[index]] = saved[index]


@serial_kernel
def select_top_entries(
    scored: Any, ptr: ndarray, excluded: ndarray, best: ndarray, ids: ndarray
) -> None:
    for row in range(len(best)):
        for entry in range(scored.ptr[row], scored.ptr[row + 1]):
            if not scored.weight[entry] <= best[row, -1]:
                _insert_unless_excluded(
                    row, scored.col[entry], scored.weight[entry], ptr, excluded, best, ids
                )


@serial_kernel
def select_top_products(
    left: ndarray,
    panels: ndarray,
    bias: ndarray,
    scalar: ndarray,
    column: ndarray,
    block: ndarray,
    scores: ndarray,
    items: ndarray,
    ptr: ndarray,
    excluded: ndarray,
    best: ndarray,
    ids: ndarray,
) -> None:
    """Select the top k of `apply_affine`, whose output n is items[n]. `scores` is scratch."""
    rows, lanes = scores.shape
    stride, thresholds = left.shape[1], np.full(len(left), -np.inf, np.float32)
    for panel in range(len(panels)):
        for start in range(0, len(left), rows):
            first = min(start, len(left) - rows)
            total = multiply_panel(left, first * stride, stride, panels, panel, column, block)
            total = total + load(bias, panel)
            if not any_above(total, read(thresholds, first, 1, column)):
                continue
            write(scores, 0, lanes, total)
            for row in range(start, first + rows):
                row_scores = read(scores, (row - first) * lanes, 0, bias)
                if any_above(row_scores, read(thresholds, row, 0, scalar)):
                    for lane in range(min(lanes, len(items) - panel * lanes)):
                        score = scores[row - first, lane]
                        if not score <= thresholds[row]:
                            _insert_unless_excluded(
                                row, items[panel * lanes + lane], score, ptr, excluded, best, ids
                            )
                            thresholds[row] = best[row, -1]


@parallel_kernel
def top_k_products(
    users: ndarray,
    items: ndarray,
    bias: ndarray,
    score_tiles: ndarray,
    floor_tiles: ndarray,
    scores: ndarray,
    thresholds: ndarray,
    ptr: ndarray,
    excluded: ndarray,
    best: ndarray,
    ids: ndarray,
) -> None:
    """A matrix product whose blocks leave the registers only when one enters a top k.

    scores (a scratch block for each thread) and thresholds (each user's k-th best) are the same
    memory as score_tiles and floor_tiles.
    """
    n_threads, rows, lanes = scores.shape
    width = len(items) // len(bias)
    n_panels = len(floor_tiles)
    for thread in numba.prange(n_threads):
        for first in range(np.int64(thread) * USER_PANELS, n_panels, n_threads * USER_PANELS):
            for column in range(len(bias)):
                for panel in range(first, min(first + USER_PANELS, n_panels)):
                    block = zeros(score_tiles)
                    for axis in range(width):
                        user = load(users, panel * width + axis)
                        block = block + user * load(items, column * width + axis)
                    block = block + load(bias, column)
                    if any_above(block, load(floor_tiles, panel)):
                        store(score_tiles, thread, block)
                        for offset in range(min(rows, len(ptr) - 1 - panel * rows)):
                            row = panel * rows + offset
                            for lane in range(lanes):
                                score = scores[thread, offset, lane]
                                if score > thresholds[row]:
                                    item = column * lanes + lane
                                    _insert_unless_excluded(
                                        row, item, score, ptr, excluded, best, ids
                                    )
                                    thresholds[row] = best[row, -1]
