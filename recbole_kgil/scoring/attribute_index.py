"""Item attributes, indexed for paths of the form item -> node <- item."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray

from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.kernels import paths as kernels
from recbole_kgil.kernels.simd import view_as_tiles
from recbole_kgil.scoring.csr import Csr, build_row_pointers, gather_row_indices
from recbole_kgil.scoring.dense import multiply_sparse_dense, normalize_rows, pad_rows
from recbole_kgil.scoring.stored import stored_as

MAX_FEATURES = 16  # computed in one pass over the matching attributes
POPULARITY_SHRINKAGE = 0.5  # weight of the global mean; a common attribute weighs about 1
_SCALAR = view_as_tiles(np.zeros((1, 1, 1), np.float32))


def count_relations(knowledge: Knowledge) -> int:
    """Return the offset of inverse relations, which counts RecBole's user-item relation."""
    return len(knowledge.relations) + 1


def format_relation(knowledge: Knowledge, number: int) -> str:
    """Return the name of a relation or of its inverse."""
    inverse, own = divmod(number, count_relations(knowledge))
    return f"{knowledge.relations[own]} (inverse)" if inverse else knowledge.relations[own]


def remap_triplet_values(values: ndarray, old: Knowledge, new: Knowledge, fill: float) -> ndarray:
    """Map per-triplet `values` from `old` to `new`. A triplet that `old` lacks gets `fill`."""
    if np.array_equal(old.triplets, new.triplets[: len(old.triplets)]):
        return pad_rows(values, len(new.triplets), fill)
    sizes = len(new.entities), len(new.relations), len(new.entities)
    before, after = (np.ravel_multi_index(tuple(each.triplets.T), sizes) for each in (old, new))
    order = before.argsort()
    index = order[np.minimum(np.searchsorted(before[order], after), len(order) - 1)]
    result = values[index]
    result[before[index] != after] = fill
    return result


def _build_sorted_csr(
    row: ndarray, relation: ndarray, col: ndarray, weight: ndarray, shape: tuple[int, int]
) -> tuple[Csr, ndarray]:
    order = ((row * (relation.max(initial=0) + 1) + relation) * shape[1] + col).argsort()
    ptr = build_row_pointers(np.bincount(row, minlength=shape[0]))
    return Csr.from_arrays(ptr, col[order], weight[order], shape[1]), order


class MatchWeights:
    """The weight of one matching attribute in each feature.

    It is the relation's factor times a product of powers (`slopes`) of: the history's weight on
    the node, the node's item count, its user count, its triplet count, and the triplet's weight.
    """

    def __init__(self, slopes: ndarray, factors: ndarray, knowledge: Knowledge) -> None:
        """`slopes` is (5, features), and `factors` (2, relations, features) for both directions.
        A relation that was added after training gets the last one's factors.
        """
        self.n_features, count = slopes.shape[1], count_relations(knowledge)
        if len(slopes) != 5 or factors.shape[::2] != (2, self.n_features):
            raise ValueError(f"slopes {slopes.shape} and factors {factors.shape} do not match")
        padding = 0, MAX_FEATURES - self.n_features
        factors = np.pad(factors, ((0, 0), (0, count - factors.shape[1]), (0, 0)), mode="edge")
        self.slopes, self.factors = (
            view_as_tiles(np.pad(np.float32(table), ((0, 0), padding))[:, None].copy())
            for table in (slopes, factors.reshape(2 * count, -1))
        )


@dataclass(frozen=True, eq=False)
class ItemAttributeIndex:
    """Triplets in both directions, weighted by relevance, between nodes of `Knowledge.nodes`.

    Attributes:
        of_items: items -> nodes.
        relation: The relation of each entry of `of_items`.
        triplet: The row of `Knowledge.triplets` of each entry of `of_items`.
        members: nodes -> items.
        sizes: (nodes, 3) the counts of its items that have users, their users, and its triplets.
    """

    of_items: Csr = stored_as("of_items")
    relation: ndarray = stored_as("relation")
    triplet: ndarray = stored_as("triplet")
    members: Csr = stored_as("members")
    sizes: ndarray = stored_as("sizes")

    @classmethod
    def from_knowledge(
        cls, knowledge: Knowledge, relevance: ndarray | None, item_degree: ndarray
    ) -> "ItemAttributeIndex":
        nodes, n_items = knowledge.nodes, len(knowledge.items)
        n_nodes = len(nodes.entity)
        head, relation, tail = nodes.triplets.T
        start = np.concatenate([head, tail])
        own = start < n_items
        item, node = start[own], np.concatenate([tail, head])[own]
        relation = np.concatenate([relation, relation + count_relations(knowledge)])[own]
        triplet = np.tile(nodes.origin, 2)[own]
        weight = np.ones(len(item)) if relevance is None else relevance[triplet]
        of_items, order = _build_sorted_csr(item, relation, node, weight, (n_items, n_nodes))
        members, _ = _build_sorted_csr(node, relation, item, weight, (n_nodes, n_items))
        counts = np.stack([item_degree > 0, item_degree], 1).astype(np.float32)
        totals = multiply_sparse_dense(members, counts) + pad_rows(counts, n_nodes)
        sizes = np.column_stack([totals, np.bincount(start, minlength=n_nodes)]).astype(np.float32)
        relation, triplet = relation[order].astype(np.int32), triplet[order].astype(np.int32)
        return cls(of_items, relation, triplet, members, sizes)

    @cached_property
    def rarity(self) -> ndarray:
        return 1 / (self.sizes[:, 0] + 1)

    @cached_property
    def _log_tables(self) -> tuple[ndarray, ndarray]:
        return np.log(self.of_items.weight), np.log1p(self.sizes).reshape(self.of_items.n_cols, 3)

    @cached_property
    def _max_relation(self) -> int:
        return int(self.relation.view(np.uint32).reshape(len(self.of_items.col)).max(initial=0))

    def sum_matches(
        self, first: Csr, second: Csr, pairs: Csr, weights: MatchWeights, include_first: bool
    ) -> ndarray:
        """Return (pairs' entries, features): sums over the item's attributes that the row reaches
        by first @ second. With `include_first`, the row reaches its own entries too.
        """
        return self._run_match_kernel(
            first, second, include_first, self.of_items, slice(None), pairs, weights
        )

    def compute_match_terms(
        self, first: Csr, second: Csr, item: int, weights: MatchWeights, include_first: bool
    ) -> ndarray:
        """Return the terms of `sum_matches` for one row and one item, by attribute."""
        own = self.of_items.get_row_slice(item)
        one_per_row = Csr.from_columns(self.of_items.col[own], self.of_items.n_cols)
        pairs = Csr.from_arrays(
            np.array([0, one_per_row.n_rows]),
            np.arange(one_per_row.n_rows),
            None,
            one_per_row.n_rows,
        )
        return self._run_match_kernel(
            first, second, include_first, one_per_row, own, pairs, weights
        )

    def _run_match_kernel(
        self,
        first: Csr,
        second: Csr,
        include_first: bool,
        attributes: Csr,
        entries: slice,
        pairs: Csr,
        weights: MatchWeights,
    ) -> ndarray:
        shapes_match = first.n_cols == second.n_rows <= second.n_cols == attributes.n_cols
        if not shapes_match or (pairs.n_rows, pairs.n_cols) != (first.n_rows, attributes.n_rows):
            raise ValueError("the shapes of first, second, attributes and pairs do not match")
        if self._max_relation >= len(weights.factors):
            raise ValueError(f"relation {self._max_relation} has no factor")
        out = np.empty((len(pairs.col), 1, MAX_FEATURES), np.float32)
        log_weight, log_sizes = self._log_tables
        kernels.sum_matches(
            first,
            second,
            include_first,
            attributes,
            self.relation[entries],
            log_weight[entries],
            pairs,
            log_sizes,
            weights.slopes,
            weights.factors,
            _SCALAR,
            view_as_tiles(out),
        )
        return out[:, 0, : weights.n_features]

    def find_attribute_paths(
        self, history: Csr, weight: ndarray, item: int
    ) -> dict[int, list[tuple[int, int, float]]]:
        """Return the paths from one history to each attribute node of `item`.

        A path is (the history's entry, a relation or -1 if the entry is the node, its weight).
        `weight` has a value for each entry of `of_items`.
        """
        paths: dict[int, list[tuple[int, int, float]]] = defaultdict(list)
        for entry, history_item in enumerate(history.col.tolist()):
            paths[history_item].append((entry, -1, 1.0))
        ptr, attributes = gather_row_indices(self.of_items.ptr, history.col)
        is_item_attribute = np.zeros(self.of_items.n_cols, bool)
        is_item_attribute[self.of_items.col[self.of_items.get_row_slice(item)]] = True
        shared = np.flatnonzero(is_item_attribute[self.of_items.col[attributes]])
        entries, attributes = np.searchsorted(ptr, shared, "right") - 1, attributes[shared]
        columns = (
            self.of_items.col[attributes],
            entries,
            self.relation[attributes],
            weight[attributes],
        )
        for node, entry, relation, value in zip(*(each.tolist() for each in columns), strict=True):
            paths[node].append((entry, relation, value))
        return paths

    def impute_log_popularity(self, item_degree: ndarray, items: ndarray) -> ndarray:
        """Return the centred mean log degree of the items that share attributes with `items`.
        Rare attributes weigh more.
        """
        has_users = item_degree > 0
        logs = np.log(np.maximum(item_degree, 1))
        table = np.stack([logs - logs.sum() / max(has_users.sum(), 1), np.ones(len(has_users))], 1)
        sums, weights = self._aggregate_over_attributes(
            (table * has_users[:, None]).astype(np.float32), items
        ).T
        return sums / (weights + POPULARITY_SHRINKAGE)

    def impute_item_embeddings(self, vectors: ndarray, items: ndarray) -> ndarray:
        """Return the mean direction of the items that share attributes with `items`."""
        return normalize_rows(self._aggregate_over_attributes(vectors, items))

    def _aggregate_over_attributes(self, vectors: ndarray, items: ndarray) -> ndarray:
        own = self.of_items.select_rows(items)
        nodes, index = np.unique(own.col, return_inverse=True)
        of_nodes = multiply_sparse_dense(self.members.select_rows(nodes), vectors)
        is_item = nodes < len(vectors)
        of_nodes[is_item] += vectors[nodes[is_item]]
        shares = Csr.from_arrays(own.ptr, index, own.weight * self.rarity[own.col], len(nodes))
        return multiply_sparse_dense(shares, of_nodes)
