"""The rows and histories of a split data set that a scorer gets in training, test and serving."""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.interactions import NON_POSITIVE_WEIGHT, Interactions
from recbole_kgil.scoring.clock import estimate_horizon
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.scorer import Scorer


def build_training_log(
    splits: SplitDataset, repeatable: bool, threads: int | None = None
) -> InteractionLog:
    """Return the log of the training split."""
    snapshot = splits.build_training_snapshot()
    horizon = estimate_horizon(snapshot.events)
    return InteractionLog(snapshot, splits.order, bool(repeatable), horizon, threads=threads)


def build_ground_truth(
    held_out: Interactions, earlier: Interactions, shape: tuple[int, int], repeatable: bool
) -> Csr:
    """Return users -> the items of their positive `held_out` events.

    Unless items are repeatable, an item of the user's `earlier` events is no target. Auxiliary
    events, such as views, do not count as earlier events.
    """
    positives = held_out.select_positives()
    targets = Csr.from_pairs(positives.user, positives.item, shape)
    if repeatable or not len(earlier):
        return targets
    entries = targets.find_entries(earlier.user, earlier.item)
    if earlier.event_type is not None:
        entries = entries[earlier.event_type == 0]
    keep = np.ones(len(targets.col), bool)
    keep[entries[entries >= 0]] = False
    return targets.filter_entries(keep)


def fold_in_validation(scorer: Scorer, splits: SplitDataset) -> Scorer:
    """Return the scorer updated with the validation events."""
    return scorer.update_from_snapshot(splits.merge_valid_into_train().build_training_snapshot())


def build_serving_scorer(scorer: Scorer, splits: SplitDataset) -> Scorer:
    """Return the scorer updated with every row.

    For a model without incremental updates, the held-out events only exclude their items.
    """
    snapshot = splits.build_serving_snapshot()
    if scorer.supports_incremental_update:
        return scorer.update_from_snapshot(snapshot)
    later = Interactions.concatenate([splits.valid, splits.test])
    later = later[later.weights <= 0] if scorer.repeatable else later
    later = replace(later, weight=np.full(len(later), NON_POSITIVE_WEIGHT, np.float32))
    events = Interactions.concatenate([scorer.data.events, later]).sort_by_time()
    offered = np.pad(scorer.data.offered, (0, len(splits.items) - len(scorer.data.items)))
    snapshot = replace(snapshot, events=events, offered=offered)
    return scorer.rebuild_from_log(scorer.log.replace_snapshot(snapshot))


def build_known_histories(scorer: Scorer, users: ndarray) -> Histories:
    """Return histories for `users`; an unknown index maps to the cold-start index 0."""
    return scorer.build_histories(np.where(users < len(scorer.data.users), users, 0))


def build_test_histories(scorer: Scorer, splits: SplitDataset, users: ndarray) -> Histories:
    """Return the histories that the test ranks for, which exclude the validation items.

    If the task predicts the future, those items are input too, though no table counts them.
    """
    distinct_users, row_of_user = np.unique(users, return_inverse=True)
    histories = build_known_histories(scorer, distinct_users)
    if len(scorer.data.events) == len(splits.train):
        valid = splits.valid
        valid = valid[np.isin(valid.user, distinct_users) & (valid.item < len(scorer.data.items))]
        valid = replace(valid, user=np.searchsorted(distinct_users, valid.user))
        if splits.task.predicts_future and scorer.supports_incremental_update:
            histories = scorer.build_histories(histories.user, valid)
        else:
            valid = valid[~valid.is_auxiliary]
            valid = valid[valid.weights <= 0] if scorer.repeatable else valid
            histories = histories.exclude_items(valid.user, valid.item)
    return histories.select_rows(row_of_user)
