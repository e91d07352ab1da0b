"""Products with dense matrices, and top-k selection."""

import numpy as np
from numpy import ndarray

from recbole_kgil.errors import TrainingError
from recbole_kgil.kernels import products, ranking, simd
from recbole_kgil.scoring.csr import Csr

BLOCK_ROWS = 6  # rows in one register block of a matrix product
MIN_NORM = 1e-12


def _create_tile_template(*shape: int) -> ndarray:
    return simd.view_as_tiles(np.zeros((1, *shape), np.float32))


class Affine:
    """Computes x @ weight.T + bias, with the weight (outputs, inputs) packed once.

    The result is padded with columns of -inf, and extra columns of x are ignored.
    """

    def __init__(self, weight: ndarray, bias: ndarray, relu: bool = False) -> None:
        if weight.ndim != 2 or bias.shape != weight.shape[:1]:
            raise ValueError(f"weight {weight.shape} and bias {bias.shape} do not match")
        self.lanes, self.depth = simd.LANES, weight.shape[1]
        padding = 0, -len(weight) % self.lanes
        padded = np.pad(weight.astype(np.float32, copy=False), (padding, (0, 0)))
        panels = padded.reshape(-1, self.lanes, 1, self.depth).transpose(0, 3, 2, 1)
        self.panels = simd.view_as_tiles(np.ascontiguousarray(panels))
        bias = np.pad(bias.astype(np.float32), padding, constant_values=-np.inf)
        self.bias = simd.view_as_tiles(bias.reshape(-1, 1, self.lanes))
        self.floor = simd.view_as_tiles(np.full((1, 1, 1), 0 if relu else -np.inf, np.float32))
        self.shapes = {
            rows: (_create_tile_template(rows, 1), _create_tile_template(rows, self.lanes))
            for rows in (1, BLOCK_ROWS)
        }

    def __call__(self, x: ndarray) -> ndarray:
        out = np.empty((len(x), len(self.panels) * self.lanes), np.float32)
        rows, operands = self.prepare_operands(x)
        products.apply_affine(*operands, rows, self.lanes, out)
        return out

    def prepare_operands(self, x: ndarray) -> tuple[int, tuple[ndarray, ...]]:
        """Return the rows in a register block, and the leading arguments of the kernels."""
        if x.shape[1] < self.depth:
            raise ValueError(f"x.shape[1]={x.shape[1]} must be at least {self.depth}")
        rows, x = BLOCK_ROWS if len(x) >= BLOCK_ROWS else 1, np.ascontiguousarray(x, np.float32)
        return rows, (x, self.panels, self.bias, self.floor, *self.shapes[rows])


class InnerProductSearch:
    """Finds the top k of x @ vectors.T + bias among fixed items, without storing the scores.

    Items are scanned by descending bias, so that the k-th best score rises early.
    """

    def __init__(
        self, vectors: ndarray, bias: ndarray, allowed: ndarray, max_items: int | None = None
    ) -> None:
        items = np.flatnonzero(allowed[: len(bias)])
        self.items = items[np.argsort(-bias[items], kind="stable")[:max_items]]
        self.affine = Affine(vectors[self.items], bias[self.items])

    def __call__(self, x: ndarray, excluded: Csr, k: int) -> tuple[ndarray, ndarray]:
        best, ids = _allocate_top_k(len(x), excluded, k)
        rows, operands = self.affine.prepare_operands(x)
        scratch = np.empty((rows, self.affine.lanes), np.float32)
        ranking.select_top_products(
            *operands, scratch, self.items, excluded.ptr, excluded.col, best, ids
        )
        return _check_finite(best), ids


def multiply_sparse_dense(matrix: Csr, table: ndarray) -> ndarray:
    """Return matrix @ table."""
    if matrix.n_cols != len(table):
        raise ValueError(f"matrix.n_cols={matrix.n_cols} must equal len(table)={len(table)}")
    out = np.zeros((matrix.n_rows, table.shape[1]), np.float32)
    products.multiply_sparse_dense(matrix, np.ascontiguousarray(table, np.float32), out)
    return out


def compute_sampled_dots(rows: ndarray, table: ndarray, pairs: Csr) -> ndarray:
    """Return (entries, n): the dot products of `rows` (rows, n, d) with `table` at `pairs`."""
    if (len(rows), len(table), rows.shape[2]) != (pairs.n_rows, pairs.n_cols, table.shape[1]):
        raise ValueError(f"rows {rows.shape} and table {table.shape} do not match pairs")
    out = np.empty((len(pairs.col), rows.shape[1], 1), np.float32)
    left, right = (np.ascontiguousarray(each, np.float32) for each in (rows, table[:, None]))
    products.compute_sampled_dots(
        simd.view_as_tiles(left), simd.view_as_tiles(right), pairs, simd.view_as_tiles(out)
    )
    return out[:, :, 0]


def compute_norms(table: ndarray) -> ndarray:
    """Return the Euclidean norm of each row."""
    return np.sqrt(np.einsum("ij,ij->i", table, table))


def normalize_rows(table: ndarray) -> ndarray:
    """Scale each row to norm 1. A zero row stays zero."""
    return table / np.maximum(compute_norms(table), MIN_NORM)[:, None]


def pad_rows(table: ndarray, n_rows: int, fill: float = 0) -> ndarray:
    """Append rows of `fill` until the table has `n_rows`."""
    if len(table) == n_rows:
        return table
    padding = np.full((n_rows - len(table), *table.shape[1:]), fill, table.dtype)
    return np.concatenate([table, padding])


def _allocate_top_k(n_rows: int, excluded: Csr, k: int) -> tuple[ndarray, ndarray]:
    if excluded.n_rows != n_rows:
        raise ValueError(f"excluded.n_rows={excluded.n_rows} must equal the row count {n_rows}")
    if k < 1:
        raise ValueError(f"k must be at least 1, but is {k}")
    return np.full((n_rows, k), -np.inf, np.float32), np.zeros((n_rows, k), np.int64)


def _check_finite(best: ndarray) -> ndarray:
    if not (best[:, 0] < np.inf).all():
        raise TrainingError(
            "The model gave a score that is NaN or infinite. Try a lower learning_rate."
        )
    return best


def select_top_k(
    scores: ndarray, allowed: ndarray, excluded: Csr, k: int
) -> tuple[ndarray, ndarray]:
    """Return each row's top k scores and columns (rows, k), of those allowed and not excluded.

    Ties are broken by column. Short rows are padded with column 0 and a score of -inf.
    """
    best, ids = _allocate_top_k(len(scores), excluded, k)
    ranking.select_top_k(scores, allowed, excluded.ptr, excluded.col, best, ids)
    return _check_finite(best), ids


def select_top_entries(scored: Csr, excluded: Csr, k: int) -> tuple[ndarray, ndarray]:
    """Return `select_top_k` of a sparse matrix with sorted columns."""
    best, ids = _allocate_top_k(scored.n_rows, excluded, k)
    ranking.select_top_entries(scored, excluded.ptr, excluded.col, best, ids)
    return _check_finite(best), ids
