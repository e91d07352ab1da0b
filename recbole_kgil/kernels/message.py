"""numba kernels for graph operations. They do not check bounds: `ops` validates their arguments.

Each thread owns whole rows, and gradients traverse a stored transpose, so no kernel needs an
atomic and results are bitwise reproducible.
"""

import numba
import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.jit import parallel_kernel
from recbole_kgil.kernels.simd import add_to, load, lookup, prefetch, store, zeros

PREFETCH_DISTANCE = 12  # edges between a prefetch and its use
SCALAR_PREFETCH_DISTANCE = 64  # the same, for edges that read scalars instead of vectors


@parallel_kernel
def aggregate_neighbors(
    parts: ndarray,
    ptr: ndarray,
    col: ndarray,
    rel: ndarray | None,
    slot: ndarray | None,
    weight: ndarray,
    x: ndarray,
    scale: ndarray | None,
    out: ndarray,
) -> None:
    """out[row] = sum over the row's edges e of weight[slot[e]] * scale[rel[e]] * x[col[e]]"""
    last = len(col) - 1
    for part in numba.prange(len(parts) - 1):
        for row in range(parts[part], parts[part + 1]):
            total = zeros(out)
            for edge in range(ptr[row], ptr[row + 1]):
                upcoming = min(edge + PREFETCH_DISTANCE, last)
                prefetch(x, lookup(col, upcoming))
                prefetch(weight, lookup(slot, upcoming))
                message = load(scale, lookup(rel, edge)) * load(x, lookup(col, edge))
                total = total + load(weight, lookup(slot, edge)) * message
            store(out, row, total)


@parallel_kernel
def compute_aggregate_gradients(
    parts: ndarray,
    ptr: ndarray,
    col: ndarray,
    rel: ndarray | None,
    slot: ndarray,
    weight: ndarray,
    x: ndarray,
    scale: ndarray | None,
    grad: ndarray,
    grad_weight: ndarray | None,
    grad_x: ndarray,
    grad_scale: ndarray | None,
    n_rels: int,
) -> None:
    """Compute the three gradients of `aggregate_neighbors` in one pass over the transpose.

    `grad_scale` has `n_rels` tiles for each partition, which the caller sums.
    """
    last = len(col) - 1
    for part in numba.prange(len(parts) - 1):
        for row in range(parts[part], parts[part + 1]):
            total = zeros(grad)
            for edge in range(ptr[row], ptr[row + 1]):
                upcoming = min(edge + PREFETCH_DISTANCE, last)
                prefetch(grad, lookup(col, upcoming))
                prefetch(weight, lookup(slot, upcoming))
                prefetch(grad_weight, lookup(slot, upcoming))
                relation, position = lookup(rel, edge), lookup(slot, edge)
                incoming, source = load(grad, lookup(col, edge)), load(x, row)
                weighted = load(weight, position) * incoming
                total = total + weighted * load(scale, relation)
                store(grad_weight, position, incoming * (source * load(scale, relation)))
                add_to(grad_scale, np.int64(part) * n_rels + relation, weighted * source)
            store(grad_x, row, total)


@parallel_kernel
def compute_edge_dots(
    parts: ndarray, ptr: ndarray, col: ndarray, left: ndarray, right: ndarray, out: ndarray
) -> None:
    """out[e] = left[row of e] . right[col[e]]"""
    last = len(col) - 1
    for part in numba.prange(len(parts) - 1):
        for row in range(parts[part], parts[part + 1]):
            row_vector = load(left, row)
            for edge in range(ptr[row], ptr[row + 1]):
                prefetch(right, lookup(col, min(edge + PREFETCH_DISTANCE, last)))
                store(out, edge, row_vector * load(right, lookup(col, edge)))


@parallel_kernel
def subtract_row_max(parts: ndarray, ptr: ndarray, values: ndarray, out: ndarray) -> None:
    """out[e] = values[e] - the maximum over the edges of the row of e"""
    for part in numba.prange(len(parts) - 1):
        for row in range(parts[part], parts[part + 1]):
            maximum = np.float32(-np.inf)
            for edge in range(ptr[row], ptr[row + 1]):
                maximum = max(maximum, values[edge])
            for edge in range(ptr[row], ptr[row + 1]):
                out[edge] = values[edge] - maximum


@parallel_kernel
def gather_values(index: ndarray, values: ndarray, out: ndarray) -> None:
    """out[n] = values[index[n]]"""
    for position in numba.prange(len(index)):
        prefetch(
            values,
            lookup(index, min(np.int64(position) + SCALAR_PREFETCH_DISTANCE, len(index) - 1)),
        )
        store(out, position, load(values, lookup(index, position)))


@parallel_kernel
def sum_rows(
    parts: ndarray, ptr: ndarray, slot: ndarray | None, values: ndarray, out: ndarray
) -> None:
    """out[row] = sum over the row's edges e of values[slot[e]]"""
    for part in numba.prange(len(parts) - 1):
        for row in range(parts[part], parts[part + 1]):
            total = zeros(out)
            for edge in range(ptr[row], ptr[row + 1]):
                prefetch(
                    values, lookup(slot, min(edge + SCALAR_PREFETCH_DISTANCE, len(values) - 1))
                )
                total = total + load(values, lookup(slot, edge))
            store(out, row, total)


@parallel_kernel
def compute_row_dots(left: ndarray, right: ndarray, out: ndarray) -> None:
    """out[row] = left[row] . right[row]"""
    for row in numba.prange(len(out)):
        store(out, row, load(left, row) * load(right, row))


@parallel_kernel
def add_scaled_rows(a: ndarray, x: ndarray, b: ndarray, y: ndarray, out: ndarray) -> None:
    """out[row] = a[row] * x[row] + b[row] * y[row]"""
    for row in numba.prange(len(out)):
        store(out, row, load(a, row) * load(x, row) + load(b, row) * load(y, row))
