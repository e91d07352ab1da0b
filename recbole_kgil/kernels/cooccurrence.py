"""The numba kernel behind `scoring.cooccurrence`."""

from typing import Any

import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.jit import serial_kernel
from recbole_kgil.kernels.paths import _keep_largest


@serial_kernel
def select_cooccurrences(
    sources: Any,
    targets: Any,
    group_user: ndarray,
    scale: ndarray,
    min_rate: ndarray,
    first_item: int,
    min_users: int,
    max_users: int,
    ids: ndarray,
    best: ndarray,
) -> None:
    """See `scoring.cooccurrence.find_cooccurrences`. Row 0 of `sources` is item `first_item`."""
    sums, values = np.zeros(targets.n_cols, np.float32), np.empty(targets.n_cols, np.float32)
    user_counts, last_user = np.zeros(targets.n_cols, np.int32), np.zeros(targets.n_cols, np.int32)
    touched = np.empty(targets.n_cols + 1, np.uint32)
    for row in range(len(ids)):
        edges = range(sources.ptr[row], sources.ptr[row + 1])
        user_count, previous_user, total_weight = 0, -1, 0.0
        for edge in edges:
            user_count += group_user[sources.col[edge]] != previous_user
            previous_user = group_user[sources.col[edge]]
            total_weight += sources.weight[edge]
        if user_count < min_users:
            continue
        stride = (user_count - 1) // max_users + 1
        user_number, previous_user, sampled_weight, count = 0, -1, 0.0, 0
        for edge in edges:
            group, weight = sources.col[edge], sources.weight[edge]
            user_number += group_user[group] != previous_user
            previous_user = group_user[group]
            if user_number % stride:
                continue
            sampled_weight += weight
            for entry in range(targets.ptr[group], targets.ptr[group + 1]):
                item = np.uint32(targets.col[entry])
                touched[count] = item
                count += user_counts[item] == 0
                user_counts[item] += last_user[item] != user_number
                last_user[item] = user_number
                sums[item] += weight
        for index in range(count):
            item = touched[index]
            rate = sums[item] / sampled_weight
            is_kept = user_counts[item] >= min_users and rate > min_rate[item]
            values[index] = 0
            if is_kept and item != first_item + row:
                values[index] = rate * total_weight * scale[item]
            sums[item], user_counts[item], last_user[item] = 0, 0, 0
        _keep_largest(values[:count], touched, ids[row], best[row])
