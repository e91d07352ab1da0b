"""Sums over two-step paths: row -> middle -> end. Weights are never negative."""

import numpy as np
from numpy import ndarray

from recbole_kgil.kernels import paths as kernels
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.parallel import map_blocks

MAX_FAN_OUT = 2048  # a middle node with more edges is sampled at a fixed stride, and rescaled
ROWS_PER_BLOCK = 2048


def _check_shapes(first: Csr, second: Csr, rows: Csr) -> None:
    if (first.n_cols, first.n_rows, second.n_cols) != (second.n_rows, rows.n_rows, rows.n_cols):
        raise ValueError(
            f"({first.n_rows}, {first.n_cols}) @ ({second.n_rows}, {second.n_cols}) does not have"
            f" the shape ({rows.n_rows}, {rows.n_cols})"
        )


def select_top_paths(
    first: Csr, second: Csr, scale: ndarray, excluded: Csr, k: int, max_fan_out: int = MAX_FAN_OUT
) -> tuple[ndarray, ndarray]:
    """Return each row's k largest positive entries of (first @ second) * scale, not excluded.

    The result is their columns and values (rows, k), unsorted, and padded with zeros.
    """
    _check_shapes(first, second, excluded)
    if scale.shape != (second.n_cols,):
        raise ValueError(f"scale.shape={scale.shape} must be ({second.n_cols},)")
    if max_fan_out < 1:
        raise ValueError(f"max_fan_out must be at least 1, but is {max_fan_out}")
    ids, best = np.zeros((first.n_rows, k), np.int32), np.zeros((first.n_rows, k), np.float32)
    kernels.select_top_paths(
        first, second, scale.astype(np.float32, copy=False), excluded, max_fan_out, ids, best
    )
    return ids, best


def find_neighbours(
    first: Csr,
    second: Csr,
    scale: ndarray,
    k: int,
    threads: int | None,
    max_fan_out: int = MAX_FAN_OUT,
) -> Csr:
    """Return `select_top_paths` of every row of a square product, without the diagonal."""
    diagonal = Csr.from_columns(np.arange(first.n_rows), second.n_cols)

    def search_block(block: slice) -> Csr:
        top = select_top_paths(
            first.slice_rows(block), second, scale, diagonal.slice_rows(block), k, max_fan_out
        )
        return Csr.from_padded(*top, second.n_cols)

    return stack_rows(map_blocks(search_block, first.n_rows, ROWS_PER_BLOCK, threads))


def stack_rows(blocks: list[Csr]) -> Csr:
    """Concatenate matrices vertically."""
    ptr = np.concatenate([[0], *(block.degree for block in blocks)]).cumsum()
    col = np.concatenate([block.col for block in blocks])
    return Csr(ptr, col, np.concatenate([block.weight for block in blocks]), blocks[0].n_cols)


def sum_paths(first: Csr, weights: ndarray, second: Csr, pairs: Csr) -> ndarray:
    """Return first @ second at the distinct entries `pairs`, for several weightings of `first`.

    Args:
        first: rows -> middle nodes. Its own weights are ignored.
        weights: (first's entries, n), the weightings.
        second: middle nodes -> ends.
        pairs: rows -> ends.

    Returns:
        (pairs' entries, n + 1). The last column is the first with `second`'s weights squared.
    """
    _check_shapes(first, second, pairs)
    if len(weights) != len(first.col):
        raise ValueError(f"len(weights)={len(weights)} must equal len(first.col)={len(first.col)}")
    out = np.zeros((len(pairs.col), weights.shape[1] + 1), np.float32)
    kernels.sum_paths(first, np.ascontiguousarray(weights, np.float32), second, pairs, out)
    return out


def compute_path_terms(first: Csr, weights: ndarray, second: Csr, item: int) -> ndarray:
    """Return the terms of `sum_paths` for one row and one end, by entry of `first`."""
    one_per_row = Csr.from_columns(first.col, first.n_cols)
    pairs = Csr.from_columns(np.full(len(first.col), item), second.n_cols)
    return sum_paths(one_per_row, weights, second, pairs)
