"""The rules of an event log: duplicates, returns, merging, and each user's influence."""

from dataclasses import replace

import numpy as np
import pandas as pd

from recbole_kgil.data.columns import mark_duplicates
from recbole_kgil.data.interactions import NON_POSITIVE_WEIGHT, WITHDRAWAL_WEIGHT, Interactions

REFERENCE_USER_RANK = 10
MAX_INFLUENCE_RATIO = 5  # to the event count of the user at REFERENCE_USER_RANK
_QUANTITY_TOLERANCE = 1e-4


def compute_influence(user: np.ndarray) -> np.ndarray:
    """Weight events so that no user's total exceeds 5 times that of the user ranked tenth.

    With fewer than 50 users, the reference rank is a fifth of their number. With fewer than
    10, there is no limit.

    Args:
        user: `(events,)` user indices.

    Returns:
        `(events,)` float32 weights: 1, except for the events of a user above the limit.
    """
    counts = np.bincount(user)
    if (user_count := np.count_nonzero(counts)) < REFERENCE_USER_RANK:
        return np.ones(len(user), np.float32)
    rank = min(REFERENCE_USER_RANK, int(user_count) // 5)
    limit = MAX_INFLUENCE_RATIO * np.partition(counts, -rank)[-rank]
    return (limit / np.maximum(counts, limit)).astype(np.float32)[user]


def compute_relative_times(user: np.ndarray) -> np.ndarray:
    """Return (position + 1) / (the user's event count) for events that have an order only."""
    position = pd.Series(user).groupby(user, sort=False).cumcount().to_numpy()
    return (position + 1) / np.bincount(user)[user]


def _get_stated_weights(events: Interactions) -> np.ndarray:
    """Return the weights as they are before `resolve_returns`."""
    if events.returned is None:
        return events.weights
    return np.where(events.returned > 0, np.float32(NON_POSITIVE_WEIGHT), events.weights)


def resolve_returns(events: Interactions) -> Interactions:
    """Set the weight of each event that has a `returned` quantity.

    A return that leaves the user with none of the item is a withdrawal. A partial return is a
    non-positive event. Any other withdrawal also leaves the user with none.

    Args:
        events: Oldest first. Returns that are already resolved are resolved again.

    Returns:
        The same events in the same order.
    """
    if events.returned is None or not (is_return := events.returned > 0).any():
        return events
    weights = _get_stated_weights(events)
    rows = events.find_pair_rows(events[is_return])
    keys, stated = events[rows].pair_keys, weights[rows].astype(np.float64)
    groups = [keys, pd.Series(stated < 0).groupby(keys).cumsum()]  # a withdrawal starts a group
    balance = pd.Series(stated.clip(0) - events.returned[rows]).groupby(groups).cumsum()
    # A negative balance is a quantity that was bought before the log began.
    quantity_held = balance - balance.groupby(groups).cummin().clip(upper=0)
    is_emptied = (quantity_held < _QUANTITY_TOLERANCE).to_numpy()
    weights[rows[is_return[rows] & is_emptied]] = WITHDRAWAL_WEIGHT
    return replace(events, weight=weights)


def get_identity_columns(events: Interactions) -> list[np.ndarray]:
    """Return the columns in which two rows must be equal to be the same event.

    The basket tells two rows apart only where no time does.
    """
    weight = None if events.weight is None else _get_stated_weights(events)
    occasion = events.basket if events.time is None else events.time
    columns = events.user, events.item, occasion, weight, events.event_type, events.returned
    return [column for column in columns if column is not None]


def mark_repeated_rows(events: Interactions) -> np.ndarray:
    """Mark the rows that repeat an event.

    The first copy is kept, so stored events stay where they are. Where only the row order tells
    what a withdrawal or return applies to, the last copy is kept, as in an atomic file.
    """
    identity = get_identity_columns(events)
    is_repeated = mark_duplicates(identity)
    cancels = (events.weights < 0) | (events.get_column("returned") > 0)
    if not (is_repeated.any() and cancels.any()):
        return is_repeated
    occasion = [events.pair_keys] if events.time is None else [events.pair_keys, events.time]
    changes_quantity = (cancels | events.has_positive_weight) & ~is_repeated
    flags = pd.DataFrame({"cancels": cancels, "changes": changes_quantity})
    counts = flags.groupby(occasion).transform("sum")
    is_ambiguous = (counts["cancels"] > 0) & (counts["changes"] > 1)
    return np.where(is_ambiguous, mark_duplicates(identity, keep="last"), is_repeated)


def _assign_times(stored: Interactions, new: Interactions, now: float) -> Interactions:
    """Date the rows of `new`, which have no times, so that they are their users' latest."""
    assert stored.time is not None
    related = stored[stored.find_pair_rows(new)]
    new = new[~mark_repeated_rows(Interactions.concatenate([related, new]))[len(related) :]]
    rows = np.isin(stored.user, new.user, kind="table")
    latest = pd.Series(stored.time[rows]).groupby(stored.user[rows]).max()
    return replace(new, time=np.fmax(latest.reindex(new.user).to_numpy(), now))


def _merge_sorted(stored: Interactions, new: Interactions) -> Interactions:
    """Merge two logs that are each oldest first. Only the part where they overlap is sorted."""
    if not len(new):
        return stored
    start = len(stored)
    if stored.time is not None and new.time is not None:
        start = int(stored.time.searchsorted(new.time[0], "right"))
    tail = Interactions.concatenate([stored[start:], new]).sort_by_time()
    return Interactions.concatenate([stored[:start], tail])


def merge_events(stored: Interactions, new: Interactions, now: float) -> Interactions:
    """Add events to a log, with duplicates counted once and returns resolved.

    Only the stored events of the pairs in `new` are compared or changed, so the result does not
    depend on how rows are divided into batches.

    Args:
        stored: The log, oldest first.
        new: Events in any order. Their times are dropped if `stored` has none.
        now: The time of new events that have none, if `stored` has times.

    Returns:
        All events, oldest first; `stored` itself if `new` adds nothing.
    """
    new = new.sort_by_time()
    if stored.time is None:
        new = replace(new, time=None)
    elif new.time is None:
        new = _assign_times(stored, new, now).sort_by_time()
    rows = stored.find_pair_rows(new)
    combined = Interactions.concatenate([stored[rows], new])
    kept = np.flatnonzero(~mark_repeated_rows(combined))
    if combined.time is not None:
        kept = kept[combined.time[kept].argsort(kind="stable")]
    resolved = resolve_returns(combined[kept])
    is_stored = kept < len(rows)
    kept_rows = rows[kept[is_stored]]
    if (resolved.weights[is_stored] != combined.weights[kept[is_stored]]).any():
        weights = stored.weights.copy()
        weights[kept_rows] = resolved.weights[is_stored]
        stored = replace(stored, weight=weights)
    if len(kept_rows) < len(rows):
        stored = stored[np.delete(np.arange(len(stored)), np.setdiff1d(rows, kept_rows))]
    return _merge_sorted(stored, resolved[~is_stored])
