"""Applying new rows and removals to a snapshot.

Applying the same changes twice changes nothing, and the result does not depend on how rows are
divided into batches.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.data.columns import mark_duplicates
from recbole_kgil.data.encoding import (
    encode_events,
    get_display_names,
    merge_item_columns,
    merge_user_attributes,
)
from recbole_kgil.data.erasures import Erasures
from recbole_kgil.data.events import get_identity_columns, merge_events, resolve_returns
from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.tables import Tables

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    """What an update applies.

    Attributes:
        tables: New rows.
        replaces_triplets: Whether a head's new values of a relation replace its earlier ones.
        replaces_links: Whether an item's new link replaces its earlier one.
        remove_users: Users to erase, together with their rows in `tables`.
        remove_items: Items that are no longer to be recommended.
        restore_items: Removed items that may be recommended again.
        restore_users: Erased users whose rows are accepted again, whatever their times.
    """

    tables: Tables | None = None
    replaces_triplets: bool = False
    replaces_links: bool = False
    remove_users: Sequence[str] = ()
    remove_items: Sequence[str] = ()
    restore_items: Sequence[str] = ()
    restore_users: Sequence[str] = ()


class NewEvents(NamedTuple):
    """Rows in the numbering of a snapshot, whose id maps and event types they may extend."""

    users: IdMap
    items: IdMap
    event_types: tuple[str, ...]
    events: Interactions  # oldest first
    is_stored: np.ndarray  # (events,) bool: the snapshot already has the event


def _drop_erased_rows(inter: pd.DataFrame, snapshot: Snapshot) -> pd.DataFrame:
    """Drop the rows that an erasure covers, and sort the others by time."""
    if snapshot.erasures is not None:
        times = inter["time"].to_numpy(np.float64) if "time" in inter else None
        is_erased = snapshot.erasures.mark_erased(inter["user"], times)
        if is_erased.any():
            logger.info("Rows of erased users that were dropped: %s", f"{is_erased.sum():,}")
            inter = inter[~is_erased]
    return inter.sort_values("time", kind="stable") if "time" in inter else inter


def _encode_rows(snapshot: Snapshot, inter: pd.DataFrame) -> tuple[Snapshot, Interactions]:
    """Return the snapshot with the rows' new ids appended, and the rows as events."""
    inter = _drop_erased_rows(inter, snapshot)
    users, user = snapshot.users.encode(inter["user"])
    items, item = snapshot.items.encode(inter["item"])
    events, event_types = encode_events(inter, user, item, snapshot.event_types)
    knowledge = snapshot.knowledge.extend_items(items)
    return replace(snapshot, users=users, knowledge=knowledge, event_types=event_types), events


def index_new_events(snapshot: Snapshot, inter: pd.DataFrame) -> NewEvents:
    """Encode rows for evaluation, without adding them to `snapshot`.

    Args:
        snapshot: The data that a run serves.
        inter: Rows like those of `Tables.inter`. Those that an erasure covers are dropped.

    Returns:
        The events, with returns resolved against the stored events.
    """
    extended, new = _encode_rows(snapshot, inter)
    related = snapshot.events[snapshot.events.find_pair_rows(new)]
    combined = Interactions.concatenate([related, new])
    identity = pd.MultiIndex.from_arrays(get_identity_columns(combined))
    is_stored = identity[len(related) :].isin(identity[: len(related)])
    if new.returned is not None:
        weights = new.weights.copy()
        resolved = resolve_returns(Interactions.concatenate([related, new[~is_stored]]))
        weights[~is_stored] = resolved.weights[len(related) :]
        new = replace(new, weight=weights)
    return NewEvents(extended.users, extended.items, extended.event_types, new, is_stored)


def _merge_triplets(old: np.ndarray, new: np.ndarray, replaces: bool) -> np.ndarray:
    """Return `old` itself if `new` changes nothing."""
    if not len(new):
        return old
    rows = np.flatnonzero(np.isin(old[:, 0], new[:, 0], kind="table"))
    combined = np.concatenate([old[rows], new])
    added = new[~mark_duplicates([*combined.T])[len(rows) :]]
    if replaces:
        head_relation = combined[:, 0] << 32 | combined[:, 1]
        is_restated = np.isin(head_relation[: len(rows)], head_relation[len(rows) :])
        is_confirmed = mark_duplicates([*combined.T], keep="last")[: len(rows)]
        if (is_outdated := is_restated & ~is_confirmed).any():
            old = np.delete(old, rows[is_outdated], axis=0)
    return np.concatenate([old, added]) if len(added) else old


def _merge_graph(old: Knowledge, tables: Tables, changes: Changes) -> Knowledge:
    if tables.kg.empty and tables.link.empty and tables.names.empty:
        return old
    items, linked = old.items.encode(tables.link["item"])
    entities, given_entity = old.entities.encode(tables.link["entity"])
    entities, ends = entities.encode(tables.kg[["head", "tail"]].to_numpy(object).ravel())
    relations, relation = old.relations.encode(tables.kg["relation"])
    old = old.extend_items(items)
    item_entity = old.item_entity.copy()
    # The tables were read without the run's links, so the entity that they give a linked item
    # is an alias of the entity that it already has.
    keeps_link = np.logical_and(item_entity[linked] > 0, not changes.replaces_links)
    canonical = np.arange(len(entities))
    canonical[given_entity[keeps_link]] = item_entity[linked[keeps_link]]
    item_entity[linked[~keeps_link]] = given_entity[~keeps_link]
    triplets = np.stack([canonical[ends[::2]], relation, ends[1::2]], 1)
    return replace(
        old,
        entities=entities,
        relations=relations,
        item_entity=item_entity,
        triplets=_merge_triplets(old.triplets, triplets, changes.replaces_triplets),
        item_names=old.item_names | get_display_names(tables.names, "item"),
        entity_names=old.entity_names | get_display_names(tables.names, "entity"),
    )


def _merge_tables(snapshot: Snapshot, tables: Tables, changes: Changes, now: float) -> Snapshot:
    if len(tables.inter):
        snapshot, new = _encode_rows(snapshot, tables.inter)
        snapshot = replace(snapshot, events=merge_events(snapshot.events, new, now))
    attributes = tables.user_attributes
    if attributes is not None and snapshot.erasures is not None:
        is_erased = snapshot.erasures.mark_erased(attributes["user"], None)
        is_erased[is_erased] = snapshot.users.to_index(attributes["user"][is_erased]) == 0
        attributes = attributes[~is_erased]  # a user who has come back may have attributes again
    snapshot = merge_user_attributes(snapshot, attributes)
    knowledge = merge_item_columns(_merge_graph(snapshot.knowledge, tables, changes), tables)
    new_item_count = len(knowledge.items) - len(snapshot.offered)
    offered = np.pad(snapshot.offered, (0, new_item_count), constant_values=True)
    return replace(snapshot, knowledge=knowledge, offered=offered)


def _erase_users(snapshot: Snapshot, changes: Changes, now: float) -> Snapshot:
    """Erase the users, up to the later of `now` and their own last event in the run or update."""
    ids, events = changes.remove_users, snapshot.events
    users = snapshot.users.to_index(ids)
    is_erased = np.isin(events.user, users, kind="table")
    limits = np.full(len(ids), np.inf)  # without stored times, no row is known to be later
    if events.time is not None:
        latest = pd.Series(events.time[is_erased]).groupby(events.user[is_erased]).max()
        limits = np.fmax(latest.reindex(users).to_numpy(), now)
        if changes.tables is not None and "time" in (inter := changes.tables.inter):
            latest = inter["time"].groupby(inter["user"].astype(object)).max()
            limits = np.fmax(latest.reindex(ids).to_numpy(np.float64), limits)
    attributes = snapshot.user_attributes
    return replace(
        snapshot,
        users=snapshot.users.erase(users),
        events=events[~is_erased] if is_erased.any() else events,
        user_attributes=None if attributes is None else attributes.erase_users(users),
        erasures=(snapshot.erasures or Erasures()).add_users(ids, np.nextafter(limits, np.inf)),
    )


def apply_changes(snapshot: Snapshot, changes: Changes, now: float | None = None) -> Snapshot:
    """Return a new snapshot with `changes` applied. Removals win over rows of the same update.

    Args:
        snapshot: The data that a run serves.
        changes: The rows and removals. An unknown item in a removal is skipped. The erasure of
            an unknown user is recorded, since a later file may hold that user's old rows.
        now: The current time of the data: the time of erasures and of rows that have none. By
            default it is the latest stored time.
    """
    if now is None:
        times = snapshot.events.time
        now = float(times[-1]) if times is not None and len(times) else 0.0
    if changes.restore_users and snapshot.erasures is not None:
        snapshot = replace(snapshot, erasures=snapshot.erasures.remove_users(changes.restore_users))
    if changes.remove_users:
        snapshot = _erase_users(snapshot, changes, now)
    if changes.tables is not None:
        snapshot = _merge_tables(snapshot, changes.tables, changes, now)
    if not (changes.restore_items or changes.remove_items):
        return snapshot
    offered = snapshot.offered.copy()
    offered[snapshot.items.to_index(changes.restore_items)] = True
    offered[snapshot.items.to_index(changes.remove_items)] = False
    offered[0] = False
    return replace(snapshot, offered=offered)
