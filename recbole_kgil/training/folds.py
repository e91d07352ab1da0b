"""Hold-out folds of the training split, which imitate the task, for fitting the reranker."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.data.events import compute_influence
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.split import sample_holdout_items, sample_holdout_rows
from recbole_kgil.scoring.csr import Csr, group_indices
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.split_views import build_ground_truth

HELD_OUT_PAIRS = 60_000  # in all random folds together
MAX_HELD_OUT_SHARE = 0.12  # of the pairs, in one random fold
MAX_RANDOM_FOLDS = 3
MAX_TEMPORAL_FOLDS = 5
TEMPORAL_FOLD_USERS = 16_384  # no earlier fold is added once this many users have targets
WINDOW_SHARE = 1 / 8  # of the positive events: the ratio of validation to train
MAX_FOLD_USERS = 1 << 16
COLD_START_USERS = 128  # of a fold without a temporal cutoff, whose whole history is held out
COLD_START_USERS_WITH_ATTRIBUTES = 2048
MAX_COLD_START_SHARE = 0.04  # of the users; four times as much if they have attributes


class Fold(NamedTuple):
    """Queries with known answers."""

    log: InteractionLog  # the rows that the components are fitted on
    histories: Histories  # the queries, in random order
    targets: Csr  # queries -> held-out items
    held_out: Interactions  # the events that the targets come from


def _create_fold(
    log: InteractionLog,
    is_known: ndarray,
    is_held_out: ndarray,
    offered: ndarray,
    seed: int,
    users: ndarray | None = None,
) -> Fold:
    """`users` defaults to all who have a target."""
    events, shape = log.data.events, (len(log.data.users), log.n_items)
    known, held_out = events[is_known], events[is_held_out]
    earlier = known if log.task.predicts_future else known[:0]
    targets = build_ground_truth(held_out, earlier, shape, log.repeatable)
    users = np.flatnonzero(targets.degree) if users is None else users
    users = np.random.default_rng(seed).permutation(users)[:MAX_FOLD_USERS]
    fold_log = log.replace_snapshot(replace(log.data, events=known, offered=offered))
    return Fold(fold_log, fold_log.build_histories(users), targets.select_rows(users), held_out)


def _sample_cold_start_users(log: InteractionLog, seed: int) -> ndarray:
    """Return a mask of the users whose history a fold hides entirely."""
    users = np.random.default_rng([seed, 1]).permutation(np.flatnonzero(log.user_degree))
    count = min(COLD_START_USERS, MAX_COLD_START_SHARE * len(users))
    if log.user_attributes is not None:
        count = min(COLD_START_USERS_WITH_ATTRIBUTES, 4 * MAX_COLD_START_SHARE * len(users))
    is_cold_start = np.zeros(len(log.data.users), bool)
    is_cold_start[users[: int(count)]] = True
    return is_cold_start


def _build_random_folds(log: InteractionLog, hidden_share: float, seed: int) -> Iterator[Fold]:
    """Each hides a fifth of the pairs of some users, and some users and items entirely."""
    by_user, events = log.by_user, log.data.events
    user, pair = by_user.row, by_user.find_entries(events.user, events.item)
    share = min(MAX_HELD_OUT_SHARE, HELD_OUT_PAIRS / len(user))
    fold_count = min(math.ceil(HELD_OUT_PAIRS / (share * len(user)) - 1e-9), MAX_RANDOM_FOLDS)
    for index in range(fold_count):
        fold_seed = seed * MAX_RANDOM_FOLDS + index + 1
        is_held_out = sample_holdout_rows(user, share, fold_seed)
        is_queried = np.bincount(user, is_held_out, by_user.n_rows) > 0
        if hidden_share:
            is_held_out |= sample_holdout_items(by_user.col, hidden_share, fold_seed)
        is_queried &= np.bincount(user, ~is_held_out, by_user.n_rows) > 0
        is_cold_start = _sample_cold_start_users(log, fold_seed)
        is_hidden = (is_held_out[pair] & (pair >= 0)) | is_cold_start[events.user]
        users = np.flatnonzero(is_queried | is_cold_start)
        yield _create_fold(log, ~is_hidden, is_hidden, log.warm_items, fold_seed, users)


def _build_temporal_folds(log: InteractionLog, rank_new_items: bool, seed: int) -> Iterator[Fold]:
    """Each has the events before a cutoff, and the window after it as targets."""
    events, positives = log.data.events, log.data.events.select_positives()
    assert events.time is not None and positives.time is not None
    mass = np.cumsum(compute_influence(positives.user), dtype=np.float64)
    shares = 1 - WINDOW_SHARE * np.arange(1, MAX_TEMPORAL_FOLDS + 1)
    cutoffs = positives.time[np.searchsorted(mass, shares * mass[-1])]
    first_time, end, user_count = positives.time[0], np.inf, 0
    del positives, mass
    for cutoff in cutoffs:
        if first_time < cutoff < end and user_count < TEMPORAL_FOLD_USERS:
            is_known = events.time < cutoff
            is_seen = np.bincount(events.item[is_known], minlength=log.n_items) > 0
            offered = log.data.offered & (is_seen | rank_new_items)
            fold = _create_fold(log, is_known, ~is_known & (events.time < end), offered, seed)
            end, user_count = cutoff, user_count + len(fold.histories)
            yield fold


def _build_next_item_fold(log: InteractionLog, seed: int) -> Fold:
    """Hold out each user's last positive event, and the first of a few cold-start users."""
    events = log.data.events
    positive_rows = np.flatnonzero(events.weights > 0)
    ptr, order = group_indices(events.user[positive_rows], len(log.data.users))
    counts, is_cold_start = np.diff(ptr), _sample_cold_start_users(log, seed)
    users = np.flatnonzero((counts > 1) | is_cold_start)
    target_index = np.where(is_cold_start, ptr[:-1], ptr[1:] - 1)[users]
    target_row = np.full(len(counts), len(events))
    target_row[users] = positive_rows[order[target_index]]
    offset = np.arange(len(events)) - target_row[events.user]
    return _create_fold(log, offset < 0, offset == 0, log.warm_items, seed)


def build_folds(
    log: InteractionLog, hidden_share: float, rank_new_items: bool, seed: int
) -> list[Fold]:
    """Return the folds for the task of `log`; none if it has too few events.

    Args:
        log: The training split.
        hidden_share: The share of items that a random fold hides entirely, as new items.
        rank_new_items: Whether a temporal fold offers the items without earlier events.
        seed: For the choice of users and pairs.
    """
    if log.task.has_global_cutoff:
        folds = _build_temporal_folds(log, rank_new_items, seed)
    elif log.task.predicts_next_item:
        folds = iter([_build_next_item_fold(log, seed)])
    else:
        folds = _build_random_folds(log, hidden_share, seed)
    return [fold for fold in folds if len(fold.histories) and fold.log.item_degree.any()]
