"""The best users for an item.

Item scores are not comparable across users, and they ignore how likely a user is to return. A
user's audience score is therefore

    AFFINITY_WEIGHT * z + log(activity)

where z is the item's score standardized over that user's scores of all items, and activity is the
user's time-decayed event count. The form and the constants were selected on validation periods.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.parallel import map_blocks
from recbole_kgil.scoring.scorer import Scorer

AFFINITY_WEIGHT = 0.5
ACTIVITY_HALF_LIFE = 2.0  # in units of the log's horizon
ACTIVITY_SMOOTHING = 0.1
MIN_POOL_SIZE = 1000  # users in each candidate pool; at least 2 * k
NEIGHBOR_COUNT = 20  # similar items whose users form one pool


class AudienceRanker:
    """Ranks a scorer's users for an item, in two stages: candidate pools, then exact scores."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    @cached_property
    def _interest(self) -> tuple[ndarray, ndarray, ndarray]:
        """The user, item and decayed weight of each positive or auxiliary event."""
        log = self._scorer.log
        events = log.data.events
        events = events[events.positive_mask | events.is_auxiliary]
        weights = np.ones(len(events))
        if events.time is not None and log.task.predicts_future:
            age = np.maximum(log.now - events.time, 0)
            weights = 0.5 ** (age / (ACTIVITY_HALF_LIFE * log.horizon))
        return events.user, events.item, weights

    @cached_property
    def _log_activity(self) -> ndarray:
        """(users,) float32; -inf for a user without a positive or auxiliary event."""
        users, _, weights = self._interest
        user_count = len(self._scorer.data.users)
        activity = np.log(np.bincount(users, weights, user_count) + ACTIVITY_SMOOTHING)
        has_events = np.bincount(users, minlength=user_count) > 0
        return np.where(has_events, activity, -np.inf).astype(np.float32)

    @cached_property
    def _users_by_activity(self) -> ndarray:
        order = np.argsort(-self._log_activity, kind="stable")
        return order[np.isfinite(self._log_activity[order])]

    def _select_candidates(self, item: int, is_eligible: ndarray, k: int) -> ndarray:
        """Return the most active eligible users: of all, of the item, and of similar items."""
        eligible = self._users_by_activity[is_eligible[self._users_by_activity]]
        size = max(MIN_POOL_SIZE, 2 * k)
        if len(eligible) <= 3 * size:
            return np.sort(eligible)
        groups = [np.array([item])]
        if self._scorer.supports_incremental_update:
            groups.append(self._scorer.find_similar_items(groups[0], NEIGHBOR_COUNT)[1][0])
        users, items, _ = self._interest
        pools = [eligible[:size]]
        for group in groups:
            is_member = np.zeros(len(is_eligible), bool)
            is_member[users[np.isin(items, group, kind="table")]] = True
            pools.append(eligible[is_member[eligible]][:size])
        return np.unique(np.concatenate(pools))

    def _score_users(self, users: ndarray, items: ndarray) -> ndarray:
        """Return the audience scores (users, items); -inf where the model has no score."""
        scorer = self._scorer
        result = np.full((len(users), len(items)), -np.inf, np.float32)

        def score_block(block: slice) -> None:
            scores = scorer.compute_scores(scorer.build_histories(users[block]))
            scores = scores[:, : len(scorer.data.items)]
            is_finite = np.isfinite(scores)
            is_finite[:, 0] = False
            finite, count = np.where(is_finite, scores, 0), np.maximum(is_finite.sum(1), 1)
            mean = finite.sum(1, dtype=np.float64) / count
            finite -= mean[:, None].astype(np.float32)
            finite *= is_finite
            deviation = np.sqrt(np.einsum("ij,ij->i", finite, finite) / count)
            is_scored = items < scores.shape[1]
            z = (scores[:, items[is_scored]] - mean[:, None]) / np.maximum(deviation, 1e-12)[
                :, None
            ]
            result[block, is_scored] = AFFINITY_WEIGHT * z + self._log_activity[users[block], None]

        map_blocks(score_block, len(users), scorer.block_size, scorer.max_threads)
        return result

    def rank_users(
        self, items: ndarray, get_eligible: Callable[[int], ndarray], k: int
    ) -> list[tuple[ndarray, ndarray]]:
        """Return, for each of `items`, its best `k` users and their scores.

        Args:
            items: Item indices.
            get_eligible: Returns (users,) bool for an item index: the user may be listed.
            k: The maximum number of users for each item.
        """
        candidates = [self._select_candidates(item, get_eligible(item), k) for item in items]
        users = np.unique(np.concatenate([np.empty(0, np.int64), *candidates]))
        scores = self._score_users(users, items)
        ranked = []
        for column, pool in enumerate(candidates):
            pool_scores = scores[users.searchsorted(pool), column]
            best = np.argsort(-pool_scores, kind="stable")[:k]
            best = best[np.isfinite(pool_scores[best])]
            ranked.append((pool[best], pool_scores[best]))
        return ranked
