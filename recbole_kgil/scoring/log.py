"""A snapshot's interactions, indexed for scoring."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.task import TASKS, SplitKind, Task
from recbole_kgil.scoring.attribute_index import ItemAttributeIndex, remap_triplet_values
from recbole_kgil.scoring.clock import BINS_PER_HORIZON, compute_decay, estimate_current_time
from recbole_kgil.scoring.csr import Csr, gather_row_indices, group_indices
from recbole_kgil.scoring.histories import Histories

DEFAULT_RELEVANCE = 0.5  # of a triplet that was added after training
MIN_DECAY = 1 / 32
MIN_USERS = 3  # the smallest group of users that a list or a reason may describe
MAX_RECENT_EVENTS = 4_000_000  # time-decayed co-occurrence tables count only the latest events
USER_WEIGHT_RANK = 10  # no user's total weight exceeds that of the user at this rank


class PairAges(NamedTuple):
    """For each entry of `InteractionLog.by_user`; infinite if all its events are misdated."""

    first: ndarray
    latest: ndarray


@dataclass(frozen=True, eq=False)
class InteractionLog:
    """The events and triplets that a scorer answers from, with indexes built on first use.

    Attributes:
        data: The rows.
        order: The key of the run's task.
        repeatable: Whether an item may be recommended to a user who has it.
        horizon: The unit of half-lives, fixed in training. See `estimate_horizon`.
        relevance: (triplets,) the weight of each triplet on a path; None is 1.
        threads: The thread count of this machine, which is never stored.
        min_users: An item with fewer users is not used to look up other items.
    """

    data: Snapshot
    order: SplitKind = "random"
    repeatable: bool = False
    horizon: float = 1.0
    relevance: ndarray | None = None
    threads: int | None = None
    min_users: int = MIN_USERS

    def replace_snapshot(self, data: Snapshot) -> "InteractionLog":
        """Return a log with the same settings on other rows."""
        relevance = self.relevance
        if relevance is not None:
            relevance = remap_triplet_values(
                relevance, self.data.knowledge, data.knowledge, DEFAULT_RELEVANCE
            )
        return replace(self, data=data, relevance=relevance)

    @property
    def task(self) -> Task:
        return TASKS[self.order]

    @property
    def n_items(self) -> int:
        return len(self.data.items)

    @cached_property
    def now(self) -> float:
        """The time from which ages are measured. No single row or user can move it far."""
        return estimate_current_time(self.data.events, self.horizon)

    @cached_property
    def all_user_histories(self) -> Histories:
        return self._group_events(self.data.events, np.arange(len(self.data.users)))

    @property
    def by_user(self) -> Csr:
        """users -> the distinct items of their positive interactions."""
        return self.all_user_histories.positives

    @cached_property
    def by_item(self) -> Csr:
        """items -> their users."""
        return self.by_user.transpose()

    @cached_property
    def item_degree(self) -> ndarray:
        return np.bincount(self.by_user.col, minlength=self.n_items).astype(np.float32)

    @cached_property
    def user_degree(self) -> ndarray:
        return self.by_user.degree.astype(np.float32)

    @cached_property
    def warm_items(self) -> ndarray:
        """(items,) bool: recommendable, with at least one user."""
        return self.data.offered & (self.item_degree > 0)

    @cached_property
    def new_items(self) -> ndarray:
        """(items,) bool: recommendable, without any user."""
        return self.data.offered & (self.item_degree == 0)

    @cached_property
    def is_public(self) -> ndarray:
        """(items,) bool: the item has enough users for its co-occurrences to identify nobody."""
        return self.item_degree >= self.min_users

    @cached_property
    def facts(self) -> ItemAttributeIndex:
        """The items' attributes."""
        return ItemAttributeIndex.from_knowledge(
            self.data.knowledge, self.relevance, self.item_degree
        )

    @cached_property
    def user_attributes(self) -> Csr | None:
        """users -> the indices of their attribute values."""
        if (attributes := self.data.user_attributes) is None:
            return None
        user, value = attributes.pairs[attributes.pairs[:, 0] < len(self.data.users)].T
        return Csr.from_pairs(user, value, (len(self.data.users), len(attributes.values)))

    def compute_ages(self, time: ndarray) -> ndarray:
        """Return the time from each timestamp to `now`, and 0 for a later one."""
        return np.maximum(self.now - time, 0)

    def is_future(self, time: ndarray) -> ndarray:
        """Mark the timestamps that are too far after `now` to count in item statistics."""
        return time > self.now + self.horizon / BINS_PER_HORIZON

    @property
    def is_large(self) -> bool:
        """Whether channels should default to smaller tables, which are faster to build."""
        return len(self.data.events) > MAX_RECENT_EVENTS

    def compute_min_decay(self, half_life: float) -> float:
        """Return the decay at or below which a co-occurrence table drops an event."""
        time = self.data.events.time
        if time is None or not self.is_large:
            return MIN_DECAY
        age = self.compute_ages(time[-MAX_RECENT_EVENTS, None])
        return float(np.clip(compute_decay(age, half_life)[0], MIN_DECAY, 0.99))

    def release_build_caches(self) -> None:
        """Free the indexes that only building tables needs. They are rebuilt on demand."""
        for name in "event_pairs", "event_ages", "pair_ages":
            vars(self).pop(name, None)

    @cached_property
    def event_pairs(self) -> ndarray:
        """For each entry of `all_user_histories.events`, its entry in `by_user`."""
        events = self.all_user_histories.events
        return self.by_user.find_entries(events.row, events.col).astype(np.int32)

    @cached_property
    def event_ages(self) -> ndarray:
        """`all_user_histories.age` as float32, and infinite for an event in the future."""
        histories, events = self.all_user_histories, self.data.events
        age = histories.age.astype(np.float32)
        if events.time is not None and len(events) and self.is_future(events.time[-1:])[0]:
            positives = events.select_positives()
            assert positives.time is not None
            future_users = np.sort(positives.user[self.is_future(positives.time)])
            from_end = np.arange(len(future_users)) - np.searchsorted(future_users, future_users)
            age[histories.events.ptr[future_users + 1] - 1 - from_end] = np.inf
        return age

    @cached_property
    def pair_ages(self) -> PairAges:
        """The age of the first and the latest event of each (user, item) pair."""
        is_dated = np.isfinite(self.event_ages)
        pair, age = self.event_pairs[is_dated], self.event_ages[is_dated]
        first, latest = np.full((2, len(self.by_user.col)), np.inf, np.float32)
        first[pair[::-1]], latest[pair] = age[::-1], age
        return PairAges(first, latest)

    def compute_pair_weights(self, half_life: float | None) -> Csr:
        """Return `by_user` with time-decayed weights, of which each user has a bounded total.

        Args:
            half_life: In the unit of the timestamps. None weighs every pair 1.

        Returns:
            users -> items. A pair weighs at most 1, however often it is repeated.
        """
        if half_life is None:
            return self.by_user
        ages = self.pair_ages.latest if self.repeatable else self.pair_ages.first
        return limit_row_totals(self.by_user.with_weights(compute_decay(ages, half_life)))

    def count_shared_users(self, first_item: int, second_item: int, except_user: int = 0) -> int:
        """Return the number of users, other than `except_user`, who have both items."""
        return len(self.find_shared_users(first_item, second_item, except_user))

    def find_shared_users(self, first_item: int, second_item: int, except_user: int = 0) -> ndarray:
        """Return the users, other than `except_user`, who have both items."""
        by_item = self.by_item
        first, second = (by_item.col[by_item.get_row_slice(i)] for i in (first_item, second_item))
        users = np.intersect1d(first, second, assume_unique=True)
        return users[users != except_user]

    @cached_property
    def events_by_user(self) -> tuple[ndarray, ndarray]:
        """Row pointers by user, and the indices of their events in `data.events`."""
        ptr, order = group_indices(self.data.events.user, len(self.data.users))
        return ptr, order.astype(np.int32)

    def _group_events(self, events: Interactions, users: ndarray) -> Histories:
        histories = Histories.from_events(events, users, self.n_items, self.now, self.repeatable)
        if self.user_attributes is None:
            return histories
        return replace(histories, attributes=self.user_attributes.select_rows(users))

    def build_histories(
        self, users: ndarray, fresh: Interactions | None = None, basket: Csr | None = None
    ) -> Histories:
        """Return the histories of `users`, with events that the log lacks.

        Args:
            users: (rows,) user indices; 0 is a cold-start or anonymous user.
            fresh: More events, whose `user` is a row number. Without timestamps they happen now.
            basket: rows -> the items of a basket. They are the latest events, and are excluded.
        """
        additions = [fresh] if fresh is not None and len(fresh) else []
        if basket is not None and len(basket.col):
            additions.append(Interactions(basket.row, basket.col.astype(np.int64)))
        if not additions:
            return self.all_user_histories.select_rows(users)
        ptr, order = self.events_by_user
        ptr, entries = gather_row_indices(ptr, users)
        stored = self.data.events[order[entries]]
        parts = [replace(stored, user=np.arange(len(users)).repeat(np.diff(ptr)))]
        for part in additions:
            undated = part.time is None or self.data.events.time is None
            parts.append(replace(part, time=np.full(len(part), np.inf)) if undated else part)
        events = Interactions.concatenate(parts)
        if events.time is not None:
            events = events[events.time.argsort(kind="stable")]
        is_fresh = np.zeros(len(users), bool)
        is_fresh[np.concatenate([part.user for part in additions])] = True
        histories = replace(self._group_events(events, users), fresh=is_fresh)
        if basket is None or not len(basket.col):
            return histories
        return replace(histories.exclude_items(basket.row, basket.col), basket=basket)


def limit_row_totals(weights: Csr) -> Csr:
    """Scale down each user whose total exceeds that of the `USER_WEIGHT_RANK`-th largest."""
    totals = weights.sum_rows(weights.weight)
    if len(totals) <= USER_WEIGHT_RANK:
        return weights
    limit = max(np.partition(totals, -USER_WEIGHT_RANK)[-USER_WEIGHT_RANK], 1)
    factors = np.minimum(limit / np.maximum(totals, 1e-30), 1)
    return weights.with_weights(weights.weight * factors.repeat(weights.degree))
