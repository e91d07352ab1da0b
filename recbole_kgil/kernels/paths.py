"""numba kernels for sparse matrix products that are never materialised.

Each is serial, so that it is safe in any thread and after a fork; callers parallelise over blocks
of rows. A call keeps one dense scratch row, so memory is linear in the number of columns. A matrix
is any object with ptr, col, weight and n_cols. Kernels that list the columns they have touched
skip paths of negative weight, because a sum that returned to 0 would be listed twice.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.jit import inline_kernel, serial_kernel
from recbole_kgil.kernels.ranking import find_kth_largest, find_lower_bound
from recbole_kgil.kernels.simd import exp, load, read, store, zeros

EDGES_PER_CHUNK = 1024
ZERO = np.float32(0)


@serial_kernel
def gather_row_indices(ptr: ndarray, rows: ndarray) -> tuple[ndarray, ndarray]:
    """Return the row pointers of the selected `rows`, and the indices of their entries."""
    selected_ptr = np.zeros(len(rows) + 1, np.int64)
    for index, row in enumerate(rows):
        selected_ptr[index + 1] = selected_ptr[index] + ptr[row + 1] - ptr[row]
    entries = np.empty(selected_ptr[-1], np.int64)
    for index, row in enumerate(rows):
        for entry in range(selected_ptr[index], selected_ptr[index + 1]):
            entries[entry] = entry - selected_ptr[index] + ptr[row]
    return selected_ptr, entries


@serial_kernel
def group_indices(keys: ndarray, n_groups: int) -> tuple[ndarray, ndarray]:
    """Counting sort: return row pointers by key, and the indices of `keys` in stable order."""
    ptr = np.zeros(n_groups + 2, np.int64)
    for key in keys:
        ptr[key + 2] += 1
    for index in range(2, len(ptr)):
        ptr[index] += ptr[index - 1]
    order = np.empty(len(keys), np.int64)
    for index, key in enumerate(keys):
        order[ptr[key + 1]] = index
        ptr[key + 1] += 1
    return ptr[:-1], order


@serial_kernel
def find_entries(ptr: ndarray, col: ndarray, rows: ndarray, columns: ndarray) -> ndarray:
    """Return the entry index of each (row, column) by binary search, or -1."""
    entries = np.full(len(rows), -1, np.int64)
    for index, row in enumerate(rows):
        if 0 <= row < len(ptr) - 1:
            entry = find_lower_bound(col, ptr[row], ptr[row + 1], columns[index])
            if entry < ptr[row + 1] and col[entry] == columns[index]:
                entries[index] = entry
    return entries


@inline_kernel
def _keep_largest(values: ndarray, touched: ndarray, ids: ndarray, best: ndarray) -> None:
    """Write the largest positive values, unsorted. Ties go to the columns touched first."""
    bits, threshold = values.view(np.int32), 0
    if len(values) > len(ids):
        threshold = find_kth_largest(bits, len(ids))
    ties, kept_count = len(ids), 0
    for index in range(len(bits)):
        ties -= bits[index] > threshold
    for index in range(len(bits)):
        if bits[index] >= threshold and bits[index] > 0 and (bits[index] > threshold or ties > 0):
            ids[kept_count], best[kept_count] = touched[index], values[index]
            ties -= bits[index] == threshold
            kept_count += 1


@serial_kernel
def select_top_paths(
    first: Any,
    second: Any,
    scale: ndarray,
    excluded: Any,
    max_fan_out: int,
    ids: ndarray,
    best: ndarray,
) -> None:
    """See `scoring.paths.select_top_paths`."""
    sums = np.zeros(second.n_cols, np.float32)
    touched = np.empty(second.n_cols + 1, np.uint32)
    values = np.empty(second.n_cols, np.float32)
    ends, weights = second.col, second.weight
    for row in range(len(ids)):
        count = np.uint64(0)
        for edge in range(first.ptr[row], first.ptr[row + 1]):
            middle = first.col[edge]
            step, stop = np.uint64(second.ptr[middle]), np.uint64(second.ptr[middle + 1])
            if stop == step or first.weight[edge] == 0:
                continue
            stride = np.uint64((np.int64(stop - step) - 1) // max_fan_out + 1)
            share = np.float32(first.weight[edge] * stride)
            while step < stop:
                end, gain = np.uint32(ends[step]), max(share * weights[step], ZERO)
                before = sums[end]
                touched[count] = end
                count += np.uint64((before == 0) & (gain > 0))
                sums[end] = before + gain
                step += stride
        for edge in range(excluded.ptr[row], excluded.ptr[row + 1]):
            sums[excluded.col[edge]] = 0
        for index in range(count):
            end = touched[index]
            values[index] = sums[end] * scale[end]
            sums[end] = 0
        _keep_largest(values[:count], touched, ids[row], best[row])


@serial_kernel
def sum_paths(first: Any, weights: ndarray, second: Any, pairs: Any, out: ndarray) -> None:
    """See `scoring.paths.sum_paths`."""
    slots, width = np.zeros(second.n_cols, np.int32), weights.shape[1]
    ends, hits = second.col, np.empty(EDGES_PER_CHUNK, np.uint64)
    for row in range(len(first.ptr) - 1):
        for slot in range(pairs.ptr[row], pairs.ptr[row + 1]):
            slots[pairs.col[slot]] = slot + 1
        for edge in range(first.ptr[row], first.ptr[row + 1]):
            start, stop = second.ptr[first.col[edge]], second.ptr[first.col[edge] + 1]
            while start < stop:
                count = np.uint64(0)
                for step in range(np.uint64(start), np.uint64(min(start + EDGES_PER_CHUNK, stop))):
                    hits[count] = step  # compacted first, to avoid an unpredictable branch
                    count += np.uint64(slots[np.uint32(ends[step])] > 0)
                for index in range(count):
                    step = hits[index]
                    target, value = np.uint32(slots[np.uint32(ends[step])] - 1), second.weight[step]
                    for column in range(width):
                        out[target, column] += weights[edge, column] * value
                    out[target, width] += weights[edge, 0] * value * value
                start += EDGES_PER_CHUNK
        for slot in range(pairs.ptr[row], pairs.ptr[row + 1]):
            slots[pairs.col[slot]] = 0


@serial_kernel
def sum_matches(
    first: Any,
    second: Any,
    include_first: bool,
    attributes: Any,
    relation: ndarray,
    log_weight: ndarray,
    pairs: Any,
    sizes: ndarray,
    slopes: ndarray,
    factors: ndarray,
    scalar: ndarray,
    out: ndarray,
) -> None:
    """See `ItemAttributeIndex.sum_matches` and `MatchWeights`. `sizes` holds logarithms."""
    reached = np.zeros(attributes.n_cols, np.float32)
    logs = np.empty(attributes.n_cols, np.float32)
    touched = np.empty(attributes.n_cols + 1, np.uint32)
    for row in range(len(first.ptr) - 1):
        count = 0
        for edge in range(first.ptr[row], first.ptr[row + 1]):
            middle, share = first.col[edge], first.weight[edge]
            if not share > 0:
                continue
            if include_first:
                touched[count] = middle
                count += reached[middle] == 0
                reached[middle] += share
            for step in range(second.ptr[middle], second.ptr[middle + 1]):
                node, gain = np.uint32(second.col[step]), max(share * second.weight[step], ZERO)
                touched[count] = node
                count += (reached[node] == 0) & (gain > 0)
                reached[node] += gain
        for node in touched[:count]:
            logs[node] = max(np.log(reached[node]), np.float32(-20))
        for entry in range(pairs.ptr[row], pairs.ptr[row + 1]):
            total, item = zeros(slopes), pairs.col[entry]
            for attribute in range(
                np.uint64(attributes.ptr[item]), np.uint64(attributes.ptr[item + 1])
            ):
                node = np.uint32(attributes.col[attribute])
                if reached[node] > 0:
                    logit = read(logs, node, 0, scalar) * load(slopes, 0)
                    for size in range(3):
                        of_node = read(sizes, 3 * np.int64(node) + size, 0, scalar)
                        logit = logit + of_node * load(slopes, 1 + size)
                    logit = logit + read(log_weight, attribute, 0, scalar) * load(slopes, 4)
                    total = total + exp(logit) * load(factors, relation[attribute])
            store(out, entry, total)
        for node in touched[:count]:
            reached[node] = 0
