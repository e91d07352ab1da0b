"""Item-to-item weights by ridge regression (Steck's EASE), for a small catalogue.

Plain co-occurrence credits an item for every similar item in a history, however redundant those
are. Regressing each item on all others divides that credit, which matters for dense histories.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option
from recbole_kgil.scoring.channel import Channel, Path, Settings, Terms, register_channel
from recbole_kgil.scoring.channels.similar_items import has_enough_shared_users
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import multiply_sparse_dense
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

MAX_ITEMS = 4096  # so that the matrix stays within 64 MB
PENALTY = 7.0  # as a multiple of the mean item degree


def _invert_gram(gram: ndarray, penalty: float) -> ndarray:
    from scipy.linalg import lapack

    gram.flat[:: len(gram) + 1] += penalty
    factor, _ = lapack.spotrf(gram.T, overwrite_a=True)
    triangle, _ = lapack.spotri(factor, overwrite_c=True)
    inverse = triangle + triangle.T
    np.fill_diagonal(inverse, triangle.diagonal())
    return inverse


def fit_ease_weights(rows: Csr, penalty: float) -> ndarray:
    """Return the (items, items) regression weights of users -> items, with a zero diagonal."""
    from scipy.sparse import csr_array

    matrix = csr_array((rows.weight, rows.col, rows.ptr), (rows.n_rows, rows.n_cols))
    if rows.n_rows < rows.n_cols:  # Woodbury's identity, up to a factor that cancels below
        columns, inner = rows.transpose(), _invert_gram((matrix @ matrix.T).toarray(), penalty)
        inverse = -multiply_sparse_dense(columns, multiply_sparse_dense(columns, inner).T)
        inverse.flat[:: len(inverse) + 1] += 1
    else:
        inverse = _invert_gram((matrix.T @ matrix).toarray(), penalty)
    inverse /= -inverse.diagonal()
    np.fill_diagonal(inverse, 0)
    return np.ascontiguousarray(inverse)


def _invert_indices(items: ndarray, n_items: int) -> ndarray:
    """Return each item's index in `items`, or -1."""
    indices = np.full(n_items, -1, np.int32)
    indices[items] = np.arange(len(items))
    return indices


def _remap_columns(rows: Csr, indices: ndarray) -> Csr:
    rows = rows.filter_entries(indices[rows.col] >= 0)
    return Csr(rows.ptr, indices[rows.col], rows.weight, int(indices.max()) + 1)


@register_channel
@dataclass(frozen=True, eq=False)
class EASEChannel(Channel):
    """EASE on the most popular items."""

    name: ClassVar[str] = "ease"
    description: ClassVar[str] = "items that are often chosen together"

    class Options(ComponentOptions):
        max_items: int = define_option(MAX_ITEMS, "most popular items that it covers", ge=1)
        penalty: float = define_option(PENALTY, "L2 penalty over the mean item degree", gt=0)

    items: ndarray = stored_as("items")
    weights: ndarray = stored_as("weights")

    def __post_init__(self) -> None:
        if self.weights.shape != 2 * self.items.shape or self.items.min() < 0:
            raise ValueError(f"weights {self.weights.shape} do not match items {self.items.shape}")

    @property
    def part(self) -> str:
        return "similar_items"

    @property
    def feature_names(self) -> list[str]:
        return ["score"]

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if log.task.predicts_future or np.count_nonzero(log.item_degree) >= MAX_ITEMS:
            return None
        return cls.get_default_settings()

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        degree = log.item_degree
        count = min(settings["max_items"], np.count_nonzero(degree) or 1)
        items = np.argsort(-degree, kind="stable")[:count]
        rows = _remap_columns(log.by_user, _invert_indices(items, log.n_items))
        weights = fit_ease_weights(rows, settings["penalty"] * float(degree[items].mean() or 1))
        weights[~log.is_public[items]] = 0
        return cls(log, embedding, settings, items, weights)

    @cached_property
    def _indices(self) -> ndarray:
        return _invert_indices(self.items, self.log.n_items)

    def profile(self, histories: Histories) -> Csr:
        return _remap_columns(histories.positives, self._indices)

    def features(self, profile: Csr, candidates: Csr) -> ndarray:
        sums, index = multiply_sparse_dense(profile, self.weights), self._indices[candidates.col]
        return (np.maximum(sums[candidates.row, index], 0) * (index >= 0))[:, None]

    def explain(self, profile: Csr, item: int) -> Terms:
        """Return one term for each history item. A term may be negative."""
        values = self.weights[profile.col, self._indices[item]]
        return self.by_history_item(self.items[profile.col], values[:, None])

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        if not has_enough_shared_users(self.log, history, path, item):
            return None
        return super().reason(history, path, item)
