"""Edges grouped by row, with an optional relation on each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# The partitions do not depend on the thread count, so neither does the order of summation.
PARTITION_COUNT = 48


def check_indices(name: str, indices: Tensor, bound: int) -> None:
    """Raise `IndexError` unless all `indices` lie in [0, `bound`)."""
    if len(indices):
        low, high = map(int, indices.aminmax())
        if low < 0 or high >= bound:
            raise IndexError(
                f"{name} indices must lie in [0, {bound}), but range from {low} to {high}"
            )


def compute_offsets(counts: Tensor) -> Tensor:
    """Return the offsets of consecutive segments whose lengths are `counts`."""
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


@dataclass(frozen=True, eq=False)
class Adjacency:
    """Compressed sparse rows. Build one with `from_edges`, which checks every id.

    Edges are sorted by (row, relation, column). Parallel edges are kept.
    """

    ptr: Tensor  # (rows + 1,) int64
    col: Tensor  # (edges,) int32
    rel: Tensor | None  # (edges,) int32
    origin: Tensor  # (edges,) int32: each edge's position in the list it was built from
    n_cols: int
    n_rels: int

    @classmethod
    def from_edges(
        cls,
        row: Tensor,
        col: Tensor,
        shape: tuple[int, int],
        rel: Tensor | None = None,
        n_rels: int = 1,
    ) -> Adjacency:
        """Return the adjacency of the edges (row, col), with the relations `rel` if given.

        Raises:
            IndexError: An index is outside `shape`, or a relation outside `n_rels`.
        """
        check_indices("row", row, shape[0])
        check_indices("column", col, shape[1])
        key = row.long()
        if rel is not None:
            check_indices("relation", rel, n_rels)
            key = key * n_rels + rel
        key = key * shape[1] + col
        is_sorted = bool((key[1:] >= key[:-1]).all())
        order = torch.arange(len(key), device=key.device) if is_sorted else key.argsort(stable=True)
        return cls(
            ptr=compute_offsets(torch.bincount(row, minlength=shape[0])),
            col=col.int().index_select(0, order),
            rel=None if rel is None else rel.int().index_select(0, order),
            origin=order.int(),
            n_cols=shape[1],
            n_rels=n_rels,
        )

    @classmethod
    def create_empty(cls, n_rows: int, n_cols: int) -> Adjacency:
        """Return an adjacency without edges."""
        empty = torch.zeros(0, dtype=torch.int64)
        return cls.from_edges(empty, empty, (n_rows, n_cols))

    @classmethod
    def from_union(cls, graphs: Sequence[Adjacency]) -> Adjacency:
        """Return the distinct (row, column) pairs of `graphs`, which have one shape."""
        n_rows, n_cols = graphs[0].n_rows, graphs[0].n_cols
        keys = torch.cat([graph.edge_keys for graph in graphs]).unique()
        ptr = torch.searchsorted(keys, torch.arange(n_rows + 1, device=keys.device) * n_cols)
        origin = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
        return cls(ptr, (keys % n_cols).int(), None, origin, n_cols, 1)

    @property
    def edge_keys(self) -> Tensor:
        """One integer for each edge's (row, column); ascending where there are no relations."""
        return self.row.long() * self.n_cols + self.col

    def find_edges(self, row: Tensor, col: Tensor) -> tuple[Tensor, Tensor]:
        """Return whether each (row, column) is an edge and, where it is, the edge's index."""
        query = row.long() * self.n_cols + col
        keys = torch.cat([self.edge_keys, query.new_full((1,), self.n_rows * self.n_cols)])
        index = torch.searchsorted(keys, query)
        return keys[index] == query, index

    def has_edges(self, row: Tensor, col: Tensor) -> Tensor:
        """Return whether each (row, column) is an edge."""
        return self.find_edges(row, col)[0]

    @property
    def n_rows(self) -> int:
        return len(self.ptr) - 1

    @property
    def n_edges(self) -> int:
        return len(self.col)

    @cached_property
    def degree(self) -> Tensor:
        return self.ptr.diff()

    @cached_property
    def ptr_int32(self) -> Tensor:
        return self.ptr.int()

    @cached_property
    def row(self) -> Tensor:
        return torch.repeat_interleave(self.degree.int(), output_size=self.n_edges)

    @cached_property
    def transpose(self) -> Adjacency:
        """The reversed edges. Its `origin` points into this adjacency's edges."""
        key, rel = self.col, self.rel
        if rel is not None:
            key = key.long() * self.n_rels + rel
        order = key.argsort(stable=True)  # equal keys are already in row order
        return Adjacency(
            ptr=compute_offsets(torch.bincount(self.col, minlength=self.n_cols)),
            col=self.row.index_select(0, order),
            rel=None if rel is None else rel.index_select(0, order),
            origin=order.int(),
            n_cols=self.n_rows,
            n_rels=self.n_rels,
        )

    @cached_property
    def is_canonical(self) -> bool:
        """Whether each row's columns ascend, with none repeated."""
        return bool((self.edge_keys.diff() > 0).all())

    @cached_property
    def merged_edges(self) -> tuple[Adjacency, Tensor]:
        """The graph with parallel edges merged, and each edge's index in it."""
        distinct = Adjacency.from_union([self])
        return distinct, distinct.find_edges(self.row, self.col)[1]

    @cached_property
    def partition_offsets(self) -> Tensor:
        """Row boundaries of partitions of about equal work, where a row costs two edges."""
        work = self.ptr + 2 * torch.arange(len(self.ptr), device=self.ptr.device)
        shares = torch.arange(PARTITION_COUNT + 1, device=work.device) * work[-1] // PARTITION_COUNT
        return torch.searchsorted(work, shares)

    @cached_property
    def relation_groups(self) -> tuple[Adjacency, Adjacency]:
        """Rows to their distinct relations, and those (row, relation) groups to columns."""
        assert self.rel is not None
        keys, sizes = torch.unique_consecutive(
            self.row.long() * self.n_rels + self.rel, return_counts=True
        )
        relations = Adjacency.from_edges(
            keys // self.n_rels, keys % self.n_rels, (self.n_rows, self.n_rels)
        )
        return relations, Adjacency(
            compute_offsets(sizes), self.col, None, self.origin, self.n_cols, 1
        )

    def to(self, device: torch.device) -> Adjacency:
        """Return a copy on `device`."""
        ptr, col, origin = (part.to(device) for part in (self.ptr, self.col, self.origin))
        rel = None if self.rel is None else self.rel.to(device)
        return Adjacency(ptr, col, rel, origin, self.n_cols, self.n_rels)

    def slice_rows(self, start: int, stop: int) -> Adjacency:
        """Return the rows from `start` to `stop`, whose edges are a slice of these."""
        ptr = self.ptr[start : stop + 1]
        span = slice(int(ptr[0]), int(ptr[-1]))
        rel = None if self.rel is None else self.rel[span]
        return Adjacency(
            ptr - ptr[0], self.col[span], rel, self.origin[span], self.n_cols, self.n_rels
        )

    def select_rows(self, rows: Tensor) -> Adjacency:
        """Return `rows`, in that order. The result's `origin` indexes this adjacency's edges."""
        check_indices("row", rows, self.n_rows)
        counts = self.degree[rows]
        ptr = compute_offsets(counts)
        edges = torch.repeat_interleave(self.ptr[rows] - ptr[:-1], counts)
        edges += torch.arange(len(edges), device=edges.device)
        rel = None if self.rel is None else self.rel[edges]
        return Adjacency(ptr, self.col[edges], rel, edges.int(), self.n_cols, self.n_rels)
