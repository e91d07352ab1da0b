"""The simple baselines: most popular, trending, and buy again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.clock import compute_decay
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.protocols import Ranker, TopItemSearch
from recbole_kgil.scoring.stored import stored_as

HALF_LIVES = tuple(2.0**power for power in range(-6, 7))  # the search grid, in horizons
POPULARITY_SCALE = 1e-6  # where a user's own counts come first, popularity only breaks ties


def compute_item_counts(log: InteractionLog, half_life: float) -> ndarray:
    """Return each item's time-decayed number of users. See `compute_pair_weights`."""
    weights = log.compute_pair_weights(half_life)
    return np.bincount(weights.col, weights.weight, log.n_items)


@dataclass(frozen=True, eq=False)
class CountRanker(Ranker):
    """Scores an item by its count, relative to the largest.

    Attributes:
        shares: (items,) the relative counts.
        half_life: Of the counts, in the unit of the timestamps. None counts all users equally.
        own_half_life: If given, the user's own decayed events rank first.
        auxiliary_weights: The weight of an own event of each auxiliary type.
    """

    kind: ClassVar[str] = "counts"

    shares: ndarray = stored_as("shares")
    half_life: float | None = stored_as("half_life")
    own_half_life: float | None = stored_as("own_half_life")
    auxiliary_weights: Sequence[float] = stored_as("auxiliary_weights", ())

    @classmethod
    def from_log(
        cls,
        log: InteractionLog,
        half_life: float | None = None,
        own_half_life: float | None = None,
        auxiliary_weights: Sequence[float] = (),
    ) -> "CountRanker":
        """Count the items of `log`."""
        counts = log.item_degree if half_life is None else compute_item_counts(log, half_life)
        shares = (counts / max(counts.max(), 1e-30)).astype(np.float32)
        return cls(shares, half_life, own_half_life, auxiliary_weights)

    @classmethod
    def select_half_lives(
        cls, log: InteractionLog, score: Callable[["CountRanker"], float], own: bool = False
    ) -> "CountRanker":
        """Return Trending or, with `own`, BuyAgain, at the half-lives that maximise `score`."""
        half_lives = [log.horizon * each for each in HALF_LIVES]
        best = max((cls.from_log(log, half_life) for half_life in half_lives), key=score)
        if not own:
            return best
        return max((replace(best, own_half_life=each) for each in half_lives), key=score)

    @property
    def supports_incremental_update(self) -> bool:
        return True

    @property
    def supports_cold_start_users(self) -> bool:
        return self.half_life is not None

    def _compute_base_scores(self) -> ndarray:
        return self.shares * np.float32(1 if self.own_half_life is None else POPULARITY_SCALE)

    def _compute_own_scores(self, histories: Histories) -> Csr:
        """Return what each user's own events add. However old, they outrank popularity."""
        shape = len(histories), len(self.shares)
        if self.own_half_life is None:
            return Csr.create_empty(*shape)
        row, item = histories.events.row, histories.events.col
        weight = compute_decay(histories.age, self.own_half_life)
        if histories.auxiliary is not None and len(self.auxiliary_weights):
            assert histories.auxiliary_type is not None and histories.auxiliary_age is not None
            by_type = np.array([0, *self.auxiliary_weights, 0], np.float32)
            added = by_type.take(histories.auxiliary_type, mode="clip")
            added *= compute_decay(histories.auxiliary_age, self.own_half_life)
            row = np.append(row, histories.auxiliary.row[added > 0])
            item = np.append(item, histories.auxiliary.col[added > 0])
            weight = np.append(weight, added[added > 0])
        own = Csr.from_pairs(row, item, shape, weight)
        return own.with_weights(own.weight + np.float32(2 * POPULARITY_SCALE))

    def compute_scores(self, histories: Histories) -> ndarray:
        scores = np.tile(self._compute_base_scores(), (len(histories), 1))
        own = self._compute_own_scores(histories)
        scores[own.row, own.col] += own.weight
        return scores

    def create_top_item_search(self, offered: ndarray) -> TopItemSearch:
        base = self._compute_base_scores()
        ranking = np.flatnonzero(offered)[np.argsort(-base[offered], kind="stable")]

        def search_items(histories: Histories, count: int) -> tuple[Csr, ndarray]:
            size, rows = 4 * count + 32, np.arange(len(histories))
            top, own = ranking[:size], self._compute_own_scores(histories)
            pairs = Csr.from_pairs(
                np.append(rows.repeat(len(top)), own.row),
                np.append(np.tile(top, len(rows)), own.col),
                (len(rows), len(base)),
                np.append(np.zeros(len(rows) * len(top), np.float32), own.weight),
            )
            bound = base[ranking[size]] if size < len(ranking) else -np.inf
            scores = pairs.with_weights(base[pairs.col] + pairs.weight)
            return scores, np.full(len(rows), bound, np.float32)

        return search_items

    def update_from_log(self, log: InteractionLog) -> "CountRanker":
        return self.from_log(log, self.half_life, self.own_half_life, self.auxiliary_weights)
