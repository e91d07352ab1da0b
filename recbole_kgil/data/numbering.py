"""Splitting an encoded data set, and numbering its users and items in the order of the splits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.encoding import EncodedDataset
from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.split import SplitAssignment, detect_repeats, split_events
from recbole_kgil.data.tables import TEST, TRAIN, VALID
from recbole_kgil.data.task import TASKS
from recbole_kgil.options.data import DataOptions, EvalArgs


def _order_indices(
    ids: IdMap, by_split: list[np.ndarray], listed: np.ndarray, has_global_cutoff: bool
) -> tuple[np.ndarray, int]:
    """Order the users or the items.

    Args:
        ids: Their ids.
        by_split: The indices in the train, validation and test events.
        listed: The indices that a model is given even if they have no event.
        has_global_cutoff: Whether those that only later splits have are hidden from a model.

    Returns:
        The old index for each new index, and how many of them a model is given.
    """
    trained, *held_out = (pd.unique(indices) for indices in by_split)
    if has_global_cutoff:  # a file may list them in order of arrival, which reveals the future
        visible = [trained, listed[pc.sort_indices(ids.arrow.take(listed)).to_numpy()]]
    else:
        visible = [trained, *held_out, listed]
    known = pd.unique(np.concatenate([[0], *visible]))
    return pd.unique(np.concatenate([known, *held_out])), len(known)


def _invert_order(old_indices: np.ndarray, size: int) -> np.ndarray:
    new_indices = np.zeros(size, np.int64)
    new_indices[old_indices] = np.arange(len(old_indices))
    return new_indices


def _renumber_splits(
    snapshot: Snapshot, assignment: SplitAssignment, options: DataOptions
) -> SplitDataset:
    parts = [assignment.select_events(label) for label in (TRAIN, VALID, TEST)]
    has_cutoff = TASKS[assignment.order].has_global_cutoff
    knowledge, attributes = snapshot.knowledge, snapshot.user_attributes
    described = np.empty(0, np.int64) if attributes is None else pd.unique(attributes.pairs[:, 0])
    users, n_users = _order_indices(snapshot.users, [p.user for p in parts], described, has_cutoff)

    is_in_catalogue = knowledge.item_entity > 0
    if knowledge.item_vectors is not None:
        is_in_catalogue |= knowledge.item_vectors.any(axis=1)
    catalogue, removed = np.flatnonzero(is_in_catalogue), np.flatnonzero(~snapshot.offered)[1:]
    ranked = catalogue if options.include_new_items else catalogue[:0]
    items, n_items = _order_indices(snapshot.items, [p.item for p in parts], ranked, has_cutoff)
    if has_cutoff:
        catalogue = catalogue[pc.sort_indices(snapshot.items.arrow.take(catalogue)).to_numpy()]
    items = pd.unique(np.concatenate([items, catalogue, removed]))

    user_index = _invert_order(users, len(snapshot.users))
    item_index = _invert_order(items, len(snapshot.items))
    train, valid, test = (
        replace(part, user=user_index[part.user], item=item_index[part.item]).sort_by_time()
        for part in parts
    )
    if attributes is not None:
        user, value = attributes.pairs.T
        attributes = replace(attributes, pairs=np.stack([user_index[user], value], 1))
    return SplitDataset(
        users=snapshot.users.select(users),
        knowledge=knowledge.select_items(snapshot.items.select(items), items),
        train=train,
        valid=valid,
        test=test,
        n_users=n_users,
        n_items=n_items,
        order=assignment.order,
        event_types=snapshot.event_types,
        user_attributes=attributes,
        repeatable=bool(options.repeatable),
        removed_items=item_index[removed] if len(removed) else None,
        erasures=snapshot.erasures,
    )


def build_dataset(encoded: EncodedDataset, args: EvalArgs, options: DataOptions) -> SplitDataset:
    """Split a data set, and decide `repeatable` from its training split if that is None.

    Pre-split files keep the protocol without repeats, unless they are a global temporal split.

    Args:
        encoded: The data set.
        args: How to split it, unless it is pre-split.
        options: The data options.

    Raises:
        DataError: If the data cannot be split as requested.
    """
    snapshot, given_labels = encoded
    assignment = split_events(snapshot.events, given_labels, args, options)
    task = TASKS[assignment.order]
    if options.repeatable is None and (given_labels is None or task.has_global_cutoff):
        options = options.with_repeatable(detect_repeats(assignment.select_events(TRAIN)))
        if options.repeatable and not task.predicts_future:  # only such a split depends on it
            assignment = split_events(snapshot.events, given_labels, args, options)
    return _renumber_splits(snapshot, assignment, options)
