"""Serial numba kernels for products with dense tables. BLAS would start its row_tile threads."""

from typing import Any

import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.jit import inline_kernel, serial_kernel
from recbole_kgil.kernels.simd import load, maximum, read, store, write, zeros


@inline_kernel
def multiply_panel(
    left: ndarray,
    start: int,
    stride: int,
    panels: ndarray,
    panel: int,
    column: ndarray,
    block: ndarray,
) -> Any:
    """Return the product of a block of rows of `left` and one panel, as a tile."""
    total, depth = zeros(block), panels.shape[1]
    for axis in range(depth):
        total = total + read(left, start + axis, stride, column) * load(
            panels, panel * depth + axis
        )
    return total


@serial_kernel
def apply_affine(
    left: ndarray,
    panels: ndarray,
    bias: ndarray,
    floor: ndarray,
    column: ndarray,
    block: ndarray,
    rows: int,
    lanes: int,
    out: ndarray,
) -> None:
    """out = max(left @ right + bias, floor), with right in panels of tiles (panels, depth).

    `column` and `block` give the shapes (rows, 1) and (rows, lanes). `left` has at least that
    many rows: the last block overlaps the one before it.
    """
    stride = left.shape[1]
    for panel in range(len(panels)):
        for start in range(0, len(left), rows):
            row = min(start, len(left) - rows)
            total = multiply_panel(left, row * stride, stride, panels, panel, column, block)
            total = maximum(total + load(bias, panel), load(floor, 0))
            write(out, row * out.shape[1] + panel * lanes, out.shape[1], total)


@serial_kernel
def multiply_sparse_dense(matrix: Any, table: ndarray, out: ndarray) -> None:
    """out += matrix @ table, for a sparse matrix."""
    for row in range(len(out)):
        total = out[row]
        for edge in range(matrix.ptr[row], matrix.ptr[row + 1]):
            weight, source = matrix.weight[edge], table[np.uint32(matrix.col[edge])]
            for axis in range(len(total)):
                total[axis] += weight * source[axis]


@serial_kernel
def compute_sampled_dots(rows: ndarray, table: ndarray, pairs: Any, out: ndarray) -> None:
    """Multiply row tiles (n, d) by the table tiles (1, d) at `pairs`, into tiles (n, 1)."""
    for row in range(len(rows)):
        row_tile = load(rows, row)
        for entry in range(pairs.ptr[row], pairs.ptr[row + 1]):
            store(out, entry, row_tile * load(table, pairs.col[entry]))
