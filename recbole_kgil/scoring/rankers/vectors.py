"""score(u, i) = users[u] . items[i] + bias[i]"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import (
    Affine,
    InnerProductSearch,
    compute_norms,
    multiply_sparse_dense,
    normalize_rows,
    pad_rows,
)
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.protocols import Ranker, TopItemSearch
from recbole_kgil.scoring.rankers.counts import compute_item_counts
from recbole_kgil.scoring.stored import stored_as

UNSEEN_DEGREE = 0.1  # of an item without users, in the popularity offset
TREND_SMOOTHING = 0.25  # pseudo-count in the ratio of recent to expected users
MAX_SEARCH_COUNT = 256  # a longer list is found sooner in a dense score matrix


def hash_rows(positives: Csr) -> ndarray:
    """Return a 64-bit hash of each row's set of items."""
    mixed = (positives.col + np.int64(1)) * np.int64(0x2545F4914F6CDD1D)
    return positives.sum_rows(mixed ^ (mixed >> 29))


def compute_trend(log: InteractionLog, half_life: float) -> ndarray:
    """Return the log ratio of each item's recent users to those that its degree predicts.

    Args:
        log: The events.
        half_life: Of the recent counts, in horizons.
    """
    recent = compute_item_counts(log, half_life * log.horizon)
    expected = log.item_degree * (recent.sum() / max(log.item_degree.sum(), 1))
    return np.log((recent + TREND_SMOOTHING) / (expected + TREND_SMOOTHING)).astype(np.float32)


def compute_recency_weights(histories: Histories, power: float) -> Csr:
    """Return the positive items, each weighted by (1 + the user's later events) ** -power."""
    positives, events = histories.positives, histories.events
    if not power:
        return positives
    weights = np.zeros(len(positives.col), np.float32)
    entries = positives.find_entries(events.row, events.col)
    weights[entries] = (1.0 + events.count_later_entries()) ** -power  # the latest event wins
    return positives.with_weights(weights)


@dataclass(frozen=True, eq=False)
class FoldIn:
    """Computes a user vector from the user's items, as a weighted mean of source vectors.

    Attributes:
        sources: (items, d)
        weights: (items,)
        size_power: The mean is multiplied by the number of items to this power.
        length: If given, the mean is scaled to this norm instead.
    """

    sources: ndarray = stored_as("sources")
    weights: ndarray = stored_as("weights")
    size_power: float = stored_as("size_power")
    length: float | None = stored_as("length")

    def __call__(self, positives: Csr) -> ndarray:
        weighted = positives.with_weights(positives.weight * self.weights[positives.col])
        sums = multiply_sparse_dense(weighted, self.sources)
        if self.length is not None:
            return normalize_rows(sums) * np.float32(self.length)
        totals = np.maximum(positives.sum_rows(weighted.weight), 1e-30)
        factors = np.maximum(positives.degree, 1) ** self.size_power / totals
        return sums * factors[:, None].astype(np.float32)


@dataclass(frozen=True, eq=False)
class VectorRanker(Ranker):
    """User and item embeddings. With `fold_in` it supports incremental updates.

    A user whose items differ from those in training is then folded in. An item without a learned
    vector gets the direction of its users and of the items that share its attributes.

    Attributes:
        learned: (items,) bool, whether the item's vector comes from training.
        trained_on: (users,) the hash of each user's items in training.
        current: (users,) bool, whether the user still has exactly those items.
        popularity: The weight of log(item degree) in the bias.
        new_item_offset: Added to the bias of an item without users.
        use_attributes: Whether attributes contribute to imputed vectors.
        impute_popularity: Whether an item without users gets the popularity of similar items.
        trend: The weight of `compute_trend` in the bias.
        trend_half_life: Its half-life, in horizons.
        recency_power: How much more a folded-in user's recent items weigh.
        entities: (entities, d) the entity embeddings in training, for export.
        rare_in_training: (items,) bool, whether the item was trained on too few users. Its
            vector then identifies them, so its fold-in source is imputed instead.
        private: (items,) bool, whether the item's own vector must not be used as a query.
    """

    kind: ClassVar[str] = "vectors"

    users: ndarray = stored_as("users")
    items: ndarray = stored_as("items")
    bias: ndarray = stored_as("bias")
    fold_in: FoldIn | None = stored_as("fold_in", None)
    learned: ndarray | None = stored_as("learned", None)
    trained_on: ndarray | None = stored_as("trained_on", None)
    current: ndarray | None = stored_as("current", None)
    popularity: float = stored_as("popularity", 0.0)
    new_item_offset: float = stored_as("new_item_offset", 0.0)
    use_attributes: bool = stored_as("use_facts", False)
    impute_popularity: bool = stored_as("fact_popularity", False)
    trend: float = stored_as("trend", 0.0)
    trend_half_life: float = stored_as("trend_half_life", 1.0)
    recency_power: float = stored_as("recency_power", 0.0)
    entities: ndarray | None = stored_as("entities", None)
    rare_in_training: ndarray | None = stored_as("rare_in_training", None)
    private: ndarray | None = stored_as("private", None)

    @property
    def supports_incremental_update(self) -> bool:
        return self.fold_in is not None

    @property
    def supports_cold_start_users(self) -> bool:
        """With a trend, the bias alone ranks better than all-time popularity."""
        return self.trend > 0

    @cached_property
    def _item_product(self) -> Affine:
        return Affine(self.items, self.bias)

    @cached_property
    def query_items(self) -> ndarray:
        """`items`, with imputed vectors in place of those that would identify a user."""
        if self.private is None or self.fold_in is None or not self.private.any():
            return self.items
        vectors = self.items.copy()
        vectors[self.private] = normalize_rows(self.fold_in.sources[self.private])
        return vectors

    def compute_user_vectors(self, histories: Histories) -> ndarray:
        """Return (rows, d), with zeros for a user without positive interactions."""
        is_known = histories.user < len(self.users)
        user = histories.user * is_known
        vectors = self.users[user] * ~histories.is_cold_start[:, None]
        if self.fold_in is not None and self.current is not None and self.trained_on is not None:
            is_current = self.current[user]
            if histories.fresh.any():  # a view or a repeat does not change the set of items
                is_current = hash_rows(histories.positives) == self.trained_on[user]
            changed = np.flatnonzero(~(is_current & is_known))
            if len(changed):
                weighted = compute_recency_weights(histories, self.recency_power)
                vectors[changed] = self.fold_in(weighted.select_rows(changed))
        return vectors

    def compute_scores(self, histories: Histories) -> ndarray:
        return self.score_vectors(self.compute_user_vectors(histories))

    def score_vectors(self, users: ndarray) -> ndarray:
        """Return the score of every item for each user vector."""
        return self._item_product(users)

    def build_search(self, allowed: ndarray, max_items: int | None = None) -> InnerProductSearch:
        """Return a search among `allowed`, limited to the `max_items` of the highest bias."""
        return InnerProductSearch(self.items, self.bias, allowed, max_items)

    def create_top_item_search(self, offered: ndarray) -> TopItemSearch:
        search = self.build_search(offered)

        def search_items(histories: Histories, count: int) -> tuple[Csr, ndarray]:
            if count > MAX_SEARCH_COUNT:
                empty = Csr.create_empty(len(histories), len(offered))
                return empty, np.full(len(histories), np.inf, np.float32)
            users = self.compute_user_vectors(histories)
            scores, items = search(users, histories.excluded, count + 1)
            order = items.argsort(1)
            items, by_item = (np.take_along_axis(each, order, 1) for each in (items, scores))
            return Csr.from_padded(items, by_item, len(offered), items > 0), scores[:, -1]

        return search_items

    def rebuild_bias(self, log: InteractionLog, new_item_offset: float) -> "VectorRanker":
        """Return the ranker with its popularity and trend offsets computed from `log`."""
        degree = log.item_degree
        bias = self.popularity * np.log(np.maximum(degree, UNSEEN_DEGREE))
        bias += np.float32(new_item_offset) * (degree == 0)
        if self.impute_popularity and len(new := np.flatnonzero(degree == 0)):
            bias[new] += self.popularity * log.facts.impute_log_popularity(degree, new)
        if self.trend:
            bias += np.float32(self.trend) * compute_trend(log, self.trend_half_life)
        return replace(self, bias=bias, new_item_offset=new_item_offset)

    def update_from_log(self, log: InteractionLog) -> "VectorRanker":
        if self.fold_in is None or self.learned is None or self.trained_on is None:
            return self
        is_rare = (log.item_degree > 0) & ~log.is_public
        was_rare = is_rare if self.rare_in_training is None else self.rare_in_training
        learned, was_rare = pad_rows(self.learned, log.n_items), pad_rows(was_rare, log.n_items)
        is_shared = learned & ~was_rare
        items = pad_rows(self.items, log.n_items) * learned[:, None]
        fold_in = replace(
            self.fold_in,
            sources=pad_rows(self.fold_in.sources, log.n_items) * is_shared[:, None],
            weights=pad_rows(self.fold_in.weights, log.n_items, 1).copy(),
        )
        self._impute_vectors(log, items, fold_in, learned, is_shared)
        is_active = ~log.data.users.is_blank[: len(self.users)]  # not erased
        trained_on = self.trained_on * is_active
        return replace(
            self,
            users=self.users if is_active.all() else self.users * is_active[:, None],
            items=items,
            fold_in=fold_in,
            learned=learned,
            trained_on=trained_on,
            current=is_active & (hash_rows(log.by_user)[: len(self.users)] == trained_on),
            rare_in_training=was_rare,
            private=was_rare | (is_rare & ~learned),
        ).rebuild_bias(log, self.new_item_offset)

    def _impute_vectors(
        self,
        log: InteractionLog,
        items: ndarray,
        fold_in: FoldIn,
        learned: ndarray,
        is_shared: ndarray,
    ) -> None:
        """Fill in place the rows of `items` that are not learned, and the sources not shared."""
        missing = np.flatnonzero(~is_shared)
        from_users = np.zeros((len(missing), items.shape[1]), np.float32)
        from_attributes = np.zeros_like(from_users)
        if not is_shared.any():
            return
        if log.item_degree[missing].any():
            item_users = log.by_item.select_rows(missing)
            users, index = np.unique(item_users.col, return_inverse=True)
            user_vectors = replace(fold_in, length=1.0)(log.by_user.select_rows(users))
            item_users = Csr.from_arrays(item_users.ptr, index, None, len(users))
            from_users = multiply_sparse_dense(item_users, user_vectors)
        if self.use_attributes and len(missing):
            from_attributes = log.facts.impute_item_embeddings(items * is_shared[:, None], missing)
        item_norm, source_norm = (
            np.float32(np.median(compute_norms(table)[is_shared]))
            for table in (items, fold_in.sources)
        )
        directions = normalize_rows(from_attributes + from_users * log.is_public[missing, None])
        fold_in.sources[missing] = directions * source_norm
        has_users = log.item_degree[missing] > 0
        fold_in.weights[missing] = np.median(fold_in.weights[is_shared]) * has_users + 1e-30
        is_new = ~learned[missing]
        items[missing[is_new]] = normalize_rows((from_attributes + from_users)[is_new]) * item_norm
