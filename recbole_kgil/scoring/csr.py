"""A compressed sparse row matrix in the layout of the numba kernels."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.kernels import paths as kernels


def build_row_pointers(counts: ndarray) -> ndarray:
    """Return the row pointers of rows with `counts` entries."""
    ptr = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=ptr[1:])
    return ptr


def group_indices(keys: ndarray, n_groups: int) -> tuple[ndarray, ndarray]:
    """Return row pointers by key, and the indices of a stable sort of `keys`."""
    _check_indices(keys, n_groups)
    return kernels.group_indices(np.ascontiguousarray(keys, np.int64), n_groups)


def gather_row_indices(ptr: ndarray, rows: ndarray) -> tuple[ndarray, ndarray]:
    """Return the row pointers of the selected `rows`, and the indices of their entries."""
    _check_indices(rows, len(ptr) - 1)
    return kernels.gather_row_indices(ptr, np.ascontiguousarray(rows, np.int64))


def _check_indices(indices: ndarray, bound: int) -> None:
    if len(indices) and not 0 <= indices.min() <= indices.max() < bound:
        raise IndexError(f"indices {indices.min()} to {indices.max()} must be in [0, {bound})")


class Csr(NamedTuple):
    """Compressed sparse rows. Its constructors check every index, because the kernels do not."""

    ptr: ndarray  # (rows + 1,) int64
    col: ndarray  # (entries,) int32
    weight: ndarray  # (entries,) float32
    n_cols: int

    @classmethod
    def from_arrays(cls, ptr: ndarray, col: ndarray, weight: ndarray | None, n_cols: int) -> "Csr":
        """Validate and convert the arrays. `weight=None` is all ones."""
        _check_indices(col, min(n_cols, np.iinfo(np.int32).max))
        ptr = ptr.astype(np.int64, casting="same_kind", copy=False).reshape(len(ptr))
        weight = np.ones(len(col), np.float32) if weight is None else weight
        if ptr[0] != 0 or ptr[-1] != len(col) or not weight.shape == col.shape == (len(col),):
            raise ValueError(f"ptr[-1]={ptr[-1]}, col {col.shape} and weight {weight.shape} differ")
        if (ptr[1:] < ptr[:-1]).any():
            raise ValueError("ptr must be non-decreasing")
        return cls(
            np.ascontiguousarray(ptr, np.int64),
            np.ascontiguousarray(col, np.int32),
            np.ascontiguousarray(weight, np.float32),
            int(n_cols),
        )

    @classmethod
    def from_pairs(
        cls, row: ndarray, col: ndarray, shape: tuple[int, int], weight: ndarray | None = None
    ) -> "Csr":
        """Build a matrix with sorted, distinct columns. Weights are summed, or all 1 if None."""
        _check_indices(row, shape[0])
        _check_indices(col, shape[1])
        keys = row.astype(np.int64) << 32 | col
        if weight is None:
            keys.sort()
        else:
            order = keys.argsort()
            keys, weight = keys[order], weight[order]
        first = np.flatnonzero(np.diff(keys, prepend=-1))
        if weight is not None and len(first):
            weight = np.add.reduceat(weight, first, dtype=np.float64)
        keys = keys[first]
        ptr = build_row_pointers(np.bincount(keys >> 32, minlength=shape[0]))
        return cls.from_arrays(ptr, keys & 0xFFFFFFFF, weight, shape[1])

    @classmethod
    def from_padded(
        cls, col: ndarray, weight: ndarray, n_cols: int, keep: ndarray | None = None
    ) -> "Csr":
        """Build a matrix from two (rows, k) arrays. `keep` defaults to the positive weights."""
        keep = weight > 0 if keep is None else keep
        ptr = build_row_pointers(keep.sum(1))
        return cls(ptr, col[keep].astype(np.int32, copy=False), weight[keep], n_cols)

    @classmethod
    def create_empty(cls, n_rows: int, n_cols: int) -> "Csr":
        ptr = np.zeros(n_rows + 1, np.int64)
        return cls(ptr, np.empty(0, np.int32), np.empty(0, np.float32), n_cols)

    @classmethod
    def from_columns(cls, col: ndarray, n_cols: int) -> "Csr":
        """Build a matrix whose row n has a 1 in column `col[n]`."""
        return cls.from_arrays(np.arange(len(col) + 1), col, None, n_cols)

    @property
    def n_rows(self) -> int:
        return len(self.ptr) - 1

    @property
    def degree(self) -> ndarray:
        return self.ptr[1:] - self.ptr[:-1]

    @property
    def row(self) -> ndarray:
        return np.arange(self.n_rows).repeat(self.degree)

    def count_later_entries(self) -> ndarray:
        """Return for each entry the number of entries after it in its row."""
        return self.ptr[1:].repeat(self.degree) - np.arange(1, len(self.col) + 1)

    def with_weights(self, weight: ndarray) -> "Csr":
        weight = np.ascontiguousarray(weight, np.float32).reshape(len(self.col))
        return Csr(self.ptr, self.col, weight, self.n_cols)

    def get_row_slice(self, row: int) -> slice:
        return slice(self.ptr[row], self.ptr[row + 1])

    def slice_rows(self, block: slice) -> "Csr":
        ptr = self.ptr[block.start : block.stop + 1]
        entries = slice(ptr[0], ptr[-1])
        return Csr(ptr - ptr[0], self.col[entries], self.weight[entries], self.n_cols)

    def select_rows(self, rows: ndarray) -> "Csr":
        return self.select_rows_with_entries(rows)[0]

    def select_rows_with_entries(self, rows: ndarray) -> tuple["Csr", ndarray]:
        """Return the selected rows, and the indices of their entries in this matrix."""
        ptr, entries = gather_row_indices(self.ptr, rows)
        return Csr(ptr, self.col[entries], self.weight[entries], self.n_cols), entries

    def filter_entries(self, keep: ndarray) -> "Csr":
        return Csr(
            build_row_pointers(keep)[self.ptr], self.col[keep], self.weight[keep], self.n_cols
        )

    def transpose(self) -> "Csr":
        ptr, order = group_indices(self.col, self.n_cols)
        return Csr(
            ptr,
            np.arange(self.n_rows, dtype=np.int32).repeat(self.degree)[order],
            self.weight[order],
            self.n_rows,
        )

    def sum_rows(self, values: ndarray) -> ndarray:
        """Sum `values` (entries, ...) within each row, to (rows, ...)."""
        sums, is_non_empty = (
            np.zeros((self.n_rows, *values.shape[1:]), values.dtype),
            self.degree > 0,
        )
        if len(values):
            sums[is_non_empty] = np.add.reduceat(values, self.ptr[:-1][is_non_empty])
        return sums

    def find_entries(self, row: ndarray, col: ndarray) -> ndarray:
        """Return the entry index of each (row, column), or -1. Columns must be sorted."""
        row, col = np.broadcast_arrays(row, col)
        flat = (np.array(each, np.int64).reshape(-1) for each in (row, col))
        return kernels.find_entries(self.ptr, self.col, *flat).reshape(row.shape)
