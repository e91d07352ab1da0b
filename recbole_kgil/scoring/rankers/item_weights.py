"""score(u, j) = the sum over the user's items i of weights[i, j], as in EASE and ItemKNN."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from numpy import ndarray
from scipy.sparse import csr_array

from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import multiply_sparse_dense
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.stored import stored_as


def _to_scipy(matrix: Csr) -> csr_array:
    return csr_array((matrix.weight, matrix.col, matrix.ptr), (matrix.n_rows, matrix.n_cols))


@dataclass(frozen=True, eq=False)
class ItemWeightRanker(Ranker):
    """Accepts new events of any user, but has no weights for items added after training."""

    kind: ClassVar[str] = "item_weights"

    weights: ndarray | Csr = stored_as("weights")  # (items, items)
    # (items,) bool: the item's row would identify its few users, so served scores ignore it.
    private: ndarray | None = stored_as("private", None)

    @property
    def supports_incremental_update(self) -> bool:
        return True

    @cached_property
    def _sparse(self) -> csr_array:
        assert isinstance(self.weights, Csr)
        return _to_scipy(self.weights)

    @property
    def _item_count(self) -> int:
        return self.weights.n_rows if isinstance(self.weights, Csr) else len(self.weights)

    def update_from_log(self, log: InteractionLog) -> "ItemWeightRanker":
        private = ~log.is_public[: self._item_count]
        return replace(self, private=private if self.private is None else private | self.private)

    def compute_scores(self, histories: Histories) -> ndarray:
        items = histories.positives
        items = items.filter_entries(items.col < self._item_count)._replace(n_cols=self._item_count)
        if self.private is not None:
            items = items.filter_entries(~self.private[items.col])
        if isinstance(self.weights, Csr):
            return (_to_scipy(items) @ self._sparse).toarray()
        return multiply_sparse_dense(items, self.weights)
