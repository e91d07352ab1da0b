"""Folds of the basket completion task: part of a held-out basket is given, the rest are targets."""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from recbole_kgil.data.interactions import Interactions
from recbole_kgil.scoring.channels.baskets import (
    MAX_BASKET_SIZE,
    compute_staple_ratios,
    group_baskets,
)
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.training.folds import MAX_FOLD_USERS, Fold

TEMPORAL_FOLD_COUNT = 3
HELD_OUT_SHARE = 0.25  # of the baskets, where there is no global cutoff
MAX_BASKETS_PER_USER = 4  # in one fold
MIN_QUERIES = 1500  # a fold with fewer baskets splits each several times,
MAX_SPLITS_PER_BASKET = 8  # up to this many
ANONYMOUS_SHARE = 0.2  # of the queries, which come without the user's history
GIVEN_SIZE_LIMITS = (1, 3, 5, 5, 12)  # one is drawn for each query; at most half a basket is given


def _draw_ranks(group: ndarray, random: np.random.Generator) -> ndarray:
    """Return a random permutation of 0, 1, ... within each run of the sorted array `group`."""
    ranks = np.empty(len(group), np.int64)
    order = np.lexsort((random.random(len(group)), group))
    ranks[order] = np.arange(len(group)) - np.searchsorted(group, group)
    return ranks


def _create_basket_fold(
    log: InteractionLog, held_out: Interactions, staple_ratios: ndarray, random: np.random.Generator
) -> Fold:
    """Turn the baskets of `held_out` into queries against `log`."""
    baskets = group_baskets(held_out, log.n_items)
    sizes = baskets.items.degree
    rows = np.flatnonzero((sizes > 1) & (sizes <= MAX_BASKET_SIZE))
    rows = rows[_draw_ranks(baskets.user[rows], random) < MAX_BASKETS_PER_USER]
    split_count = min(-(-MIN_QUERIES // max(len(rows), 1)), MAX_SPLITS_PER_BASKET)
    rows = random.permutation(rows.repeat(split_count))[:MAX_FOLD_USERS]
    items = baskets.items.select_rows(rows)
    users = baskets.user[rows] * (random.random(len(rows)) >= ANONYMOUS_SHARE)
    given_sizes = np.minimum(items.degree // 2, random.choice(GIVEN_SIZE_LIMITS, len(rows)))
    is_given = _draw_ranks(items.row, random) < given_sizes[items.row]
    # Subsampling the staples among the targets makes the reranker prefer lift to popularity.
    is_target = ~is_given & (random.random(len(items.col)) * staple_ratios[items.col] < 1)
    if not log.repeatable:
        is_target &= log.by_user.find_entries(users[items.row], items.col) < 0
    given = items.filter_entries(is_given & log.data.offered[items.col])
    targets = items.filter_entries(is_target)
    queries = np.flatnonzero((given.degree > 0) & (targets.degree > 0))
    histories = log.build_histories(users[queries], basket=given.select_rows(queries))
    return Fold(log, histories, targets.select_rows(queries), held_out)


def build_basket_folds(log: InteractionLog, folds: list[Fold], seed: int) -> list[Fold]:
    """Return the folds on which the basket reranker is fitted.

    Args:
        log: The training split, with basket ids.
        folds: The folds of the run's own task. Under a global cutoff their logs are reused, so that
            no table is built twice. Otherwise one fold holds out random baskets.
        seed: For the choice of baskets, of their given items and of the anonymous queries.

    Returns:
        The folds that have a query.
    """
    random, events = np.random.default_rng([seed, 2]), log.data.events
    baskets = group_baskets(events, log.n_items)
    if log.task.has_global_cutoff:
        splits = [(fold.log, fold.held_out) for fold in folds[:TEMPORAL_FOLD_COUNT]]
    else:
        is_held_out = np.append(random.random(len(baskets.user)) < HELD_OUT_SHARE, False)
        is_held_out = is_held_out[baskets.event_basket]
        data = replace(log.data, events=events[~is_held_out], offered=log.warm_items)
        splits = [(log.replace_snapshot(data), events[is_held_out])]
    staple_ratios = compute_staple_ratios(baskets)
    basket_folds = [_create_basket_fold(*split, staple_ratios, random) for split in splits]
    return [fold for fold in basket_folds if len(fold.histories)]
