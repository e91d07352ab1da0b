"""The data digests that searches of formats 1 and 2 stored, so that they can still resume."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.options.run import RunOptions


def _hash_arrays(header: list[Any], arrays: Iterable[np.ndarray | None], dtype: str) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for array in arrays:
        if array is not None:
            digest.update(np.ascontiguousarray(array, dtype).reshape(-1).data)
    return digest.hexdigest()


def compute_format_1_digest(options: RunOptions, splits: SplitDataset) -> str:
    """Return the digest of format 1, where item n was entity n and events were distinct pairs."""
    if splits.order == "random" and splits.train.time is not None:
        # The same split in file order, because format 1 did not read timestamps.
        untimed = options.model_copy(update={"unload_col": {"inter": [options.TIME_FIELD]}})
        splits = load_data(untimed).splits
    pairs = [splits.train.pairs, splits.valid.pairs, splits.test.pairs]
    n_items = max(splits.n_items, int(np.concatenate(pairs)[:, 1].max()) + 1)
    knowledge = splits.knowledge.truncate_items(n_items)
    entities = [knowledge.entities[entity] if entity else "" for entity in knowledge.nodes.entity]
    entities[0] = knowledge.entities[0]
    arrays = [*pairs, knowledge.nodes.triplets]
    ids = [splits.users.ids, knowledge.items.ids, entities, knowledge.relations.ids]
    return _hash_arrays([*ids, *map(len, arrays)], arrays, "<i8")


def compute_format_2_digest(splits: SplitDataset) -> str:
    """Return the digest of format 2, which had no event types, baskets or user attributes."""
    knowledge = splits.knowledge
    arrays: list[np.ndarray | None] = [knowledge.item_entity, knowledge.triplets]
    for events in splits.train, splits.valid, splits.test:
        arrays += [events.user, events.item, events.time, events.weight]
    id_maps = splits.users, knowledge.items, knowledge.entities, knowledge.relations
    ids = [list(id_map) for id_map in id_maps]
    lengths = [None if array is None else len(array) for array in arrays]
    return _hash_arrays([ids, lengths, splits.n_users, splits.n_items, splits.order], arrays, "<f8")


def matches_digest(digest: str, options: RunOptions, splits: SplitDataset) -> bool:
    """Return whether `digest`, in any format, identifies `splits`."""
    return (
        digest == splits.digest
        or digest == compute_format_2_digest(splits)
        or digest == compute_format_1_digest(options, splits)
    )
