"""Encoding of tables with text ids as integer arrays, for a whole data set or an update."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.data.columns import (
    build_vocabulary,
    get_codes,
    get_distinct_ids,
    lookup_indices,
)
from recbole_kgil.data.events import resolve_returns
from recbole_kgil.data.ids import PAD, IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.tables import Tables
from recbole_kgil.data.user_attributes import UserAttributes
from recbole_kgil.errors import DataError

_PADDING = pd.Index([PAD])
MAX_EVENT_TYPES = 2**15 - 1


class EncodedDataset(NamedTuple):
    """A data set before it is split.

    Attributes:
        snapshot: Its events are in file order, and its id maps may hold ids that nothing uses.
        given_labels: `(events,)` int8: the split of each event, if the files are pre-split.
    """

    snapshot: Snapshot
    given_labels: np.ndarray | None = None


def _hash_ids(column: pd.Series) -> np.ndarray:
    """Return a 64-bit hash of each id that is the same in every process."""
    column = column.astype("category")
    ids = column.cat.categories.to_numpy(object)
    return pd.util.hash_array(ids, categorize=False)[get_codes(column)]


def _encode_baskets(inter: pd.DataFrame) -> np.ndarray:
    """Hash each basket id with its user id, since some logs number sessions per user."""
    hashes = _hash_ids(inter["basket"]) * np.uint64(3) + _hash_ids(inter["user"])
    baskets = (hashes >> np.uint64(1) | np.uint64(1)).view(np.int64)
    return np.where(inter["basket"] == "", 0, baskets)


def encode_events(
    inter: pd.DataFrame, user: np.ndarray, item: np.ndarray, event_types: tuple[str, ...] = ()
) -> tuple[Interactions, tuple[str, ...]]:
    """Convert the rows of `Tables.inter` to arrays, in the same order.

    Args:
        inter: The rows.
        user: `(rows,)` user indices.
        item: `(rows,)` item indices.
        event_types: The auxiliary types that are already numbered.

    Returns:
        The events, and `event_types` with the new types appended.

    Raises:
        DataError: If there are more than `MAX_EVENT_TYPES` types.
    """
    dtypes = {"time": np.float64, "weight": np.float32, "returned": np.float32}
    columns = {name: inter[name].to_numpy(dtype) for name, dtype in dtypes.items() if name in inter}
    if "basket" in inter:
        columns["basket"] = _encode_baskets(inter)
    if "event_type" in inter:
        names, event_type = IdMap(["", *event_types]).encode(inter["event_type"])
        if len(event_types := tuple(names[1:])) > MAX_EVENT_TYPES:
            raise DataError(f"event_type has more than {MAX_EVENT_TYPES:,} distinct values.")
        if event_type.any():
            columns["event_type"] = event_type.astype(np.int16)
            columns["weight"] = np.where(event_type, 0, columns.get("weight", 1)).astype(np.float32)
    return Interactions(user, item, **columns), event_types


def get_display_names(table: pd.DataFrame, kind: str) -> dict[str, str]:
    """Return the display names of one `kind` by id. The first row of an id wins."""
    rows = table[table["kind"].isin([kind, "any"])].iloc[::-1]
    return dict(zip(rows["id"], rows["name"], strict=True))


def merge_item_columns(knowledge: Knowledge, tables: Tables) -> Knowledge:
    """Add the item vectors and numeric values of `tables`. They replace an item's earlier ones.

    Raises:
        DataError: If the vectors differ in length from those of `knowledge`.
    """
    if tables.item_vectors is not None:
        ids, matrix = tables.item_vectors
        items, item = knowledge.items.encode(ids)
        knowledge = knowledge.extend_items(items)
        if knowledge.item_vectors is None:
            vectors = np.zeros((len(items), matrix.shape[1]), np.float32)
        else:
            vectors = knowledge.item_vectors.copy()
        if matrix.shape[1] != vectors.shape[1]:
            raise DataError(
                f"The new item vectors have {matrix.shape[1]} dimensions, but the run's have"
                f" {vectors.shape[1]}. Encode them with the same model."
            )
        vectors[item] = matrix
        knowledge = replace(knowledge, item_vectors=vectors)
    if (table := tables.item_values) is not None and len(table):
        items, item = knowledge.items.encode(table["item"])
        knowledge = knowledge.extend_items(items)
        values = dict(knowledge.item_values)
        for name, rows in table.groupby("attribute", observed=True, sort=False).indices.items():
            values[name] = values[name].copy() if name in values else np.full(len(items), np.nan)
            values[name][item[rows]] = table["value"].to_numpy()[rows]
        knowledge = replace(knowledge, item_values=values)
    return knowledge


def merge_user_attributes(snapshot: Snapshot, table: pd.DataFrame | None) -> Snapshot:
    """Add the rows of `Tables.user_attributes`, and the users that are new."""
    if table is None or table.empty:
        return snapshot
    users, user = snapshot.users.encode(table["user"])
    attributes = (snapshot.user_attributes or UserAttributes()).merge_rows(user, table)
    return replace(snapshot, users=users, user_attributes=attributes)


def _build_knowledge(tables: Tables, items: pd.Index) -> Knowledge:
    kg, link = tables.kg, tables.link
    ends = kg["head"], kg["tail"], link["entity"]
    entities = build_vocabulary([_PADDING, *map(get_distinct_ids, ends)])
    relations = build_vocabulary([_PADDING, get_distinct_ids(kg["relation"])])
    item_entity = np.zeros(len(items), np.int64)
    item_entity[lookup_indices(link["item"], items)] = lookup_indices(link["entity"], entities)
    columns = [
        lookup_indices(kg["head"], entities),
        lookup_indices(kg["relation"], relations),
        lookup_indices(kg["tail"], entities),
    ]
    knowledge = Knowledge(
        items=IdMap(items),
        entities=IdMap(entities),
        relations=IdMap(relations),
        item_entity=item_entity,
        triplets=np.stack(columns, 1),
        item_names=get_display_names(tables.names, "item"),
        entity_names=get_display_names(tables.names, "entity"),
    )
    return merge_item_columns(knowledge, tables)


def encode_tables(tables: Tables) -> EncodedDataset:
    """Encode a whole data set, and resolve its returns. Linked items are numbered first."""
    inter = tables.inter
    logged_items = inter["item"].cat.categories
    items = build_vocabulary([_PADDING, get_distinct_ids(tables.link["item"]), logged_items])
    user = np.add(get_codes(inter["user"]), 1, dtype=np.int32)
    item = items.get_indexer(logged_items).astype(np.int32)[get_codes(inter["item"])]
    events, event_types = encode_events(inter, user, item)
    if events.returned is not None:
        weights, order = np.empty(len(events), np.float32), events.compute_time_order()
        weights[order] = resolve_returns(events[order]).weights
        events = replace(events, weight=weights)
    users = IdMap([PAD, *inter["user"].cat.categories])
    snapshot = Snapshot.from_events(users, _build_knowledge(tables, items), events)
    return EncodedDataset(
        merge_user_attributes(replace(snapshot, event_types=event_types), tables.user_attributes),
        inter["split"].to_numpy() if "split" in inter else None,
    )
