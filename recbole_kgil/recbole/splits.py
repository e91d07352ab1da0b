"""Conversion of RecBole's loaders and datasets into a `SplitDataset`, with the same indices."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from recbole.config import Config
from recbole.data.dataloader import AbstractDataLoader, KnowledgeBasedDataLoader
from recbole.data.dataset import Dataset, KnowledgeBasedDataset
from recbole.sampler import RepeatableSampler, Sampler

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.task import SplitKind


def get_dataset(data: Any) -> Dataset:
    """Return a loader's dataset, or the dataset itself."""
    return data if isinstance(data, Dataset) else data._dataset


def _build_id_map(dataset: Dataset, field: str) -> IdMap:
    return IdMap(map(str, dataset.field2id_token[field]))


def _read_column(table: Any, field: str, dtype: type = np.int64) -> np.ndarray:
    """Return a column as an array. It is a pandas series before the split, and a tensor after."""
    return np.asarray(table[field]).astype(dtype)


def extract_events(data: Any) -> Interactions:
    """Return the rows, oldest first. RecBole's ranking models treat every row as positive."""
    if data is None:
        return Interactions.from_pairs(np.empty((0, 2)))
    dataset = get_dataset(data)
    rows = dataset.inter_feat
    user, item = _read_column(rows, dataset.uid_field), _read_column(rows, dataset.iid_field)
    if dataset.time_field not in rows:
        return Interactions(user, item)
    time = _read_column(rows, dataset.time_field, np.float64)
    return Interactions(user, item, time)[np.argsort(time, kind="stable")]


def _extract_knowledge(dataset: Dataset) -> Knowledge:
    items = _build_id_map(dataset, dataset.iid_field)
    if not isinstance(dataset, KnowledgeBasedDataset):
        unlinked = np.zeros(len(items), np.int64)
        return Knowledge(items, IdMap(), IdMap(), unlinked, np.empty((0, 3), np.int64))
    fields = dataset.head_entity_field, dataset.relation_field, dataset.tail_entity_field
    triplets = np.stack([_read_column(dataset.kg_feat, field) for field in fields], 1)
    n_relations = dataset.relation_num - 1  # the last is the user-item relation
    if dataset.kg_reverse_r:  # `KGDataset` adds the inverses again
        n_relations = n_relations // 2 + 1
    is_original = triplets.all(1) & (triplets[:, 1] < n_relations)  # a blank field reads as padding
    linked = np.array([item in dataset.item2entity for item in items])
    return Knowledge(
        items=items,
        entities=_build_id_map(dataset, dataset.entity_field),
        relations=_build_id_map(dataset, dataset.relation_field).take_first(n_relations),
        item_entity=np.arange(len(items)) * linked,
        triplets=triplets[is_original],
    )


def _infer_order(config: Config) -> SplitKind:
    arguments = config["eval_args"]
    if config["benchmark_filename"] or arguments["order"] != "TO":
        return "random"
    by_user = "LS" in arguments["split"] or arguments["group_by"] == "user"
    return "sequence" if by_user else "time"


def extract_splits(train_data: Any, valid_data: Any = None, test_data: Any = None) -> SplitDataset:
    """Return the splits of loaders or datasets, with the node indices of `train_data`."""
    train = get_dataset(train_data)
    return SplitDataset(
        users=_build_id_map(train, train.uid_field),
        knowledge=_extract_knowledge(train),
        train=extract_events(train_data),
        valid=extract_events(valid_data),
        test=extract_events(test_data),
        n_users=train.user_num,
        n_items=train.item_num,
        order=_infer_order(train.config),
        repeatable=bool(train.config["repeatable"]),
    )


def _find_sibling_splits(loader: Any) -> list[Dataset] | None:
    """Return the three splits that `data_preparation` built with `loader`, or None."""
    if isinstance(loader, KnowledgeBasedDataLoader):
        loader = loader.general_dataloader
    sampler = loader._sampler if isinstance(loader, AbstractDataLoader) else None
    if isinstance(sampler, Sampler):
        return sampler.datasets if len(sampler.datasets) == 3 else None
    return _rebuild_splits(sampler.dataset) if isinstance(sampler, RepeatableSampler) else None


def _rebuild_splits(dataset: Dataset) -> list[Dataset]:
    """Split `dataset` again, skipping the steps of `build` that have already reordered it."""
    ordered = copy.copy(dataset)
    for step in "_change_feat_format", "shuffle", "sort", "_drop_unused_col":
        setattr(ordered, step, lambda **_: None)
    return ordered.build()


def attach_holdout_splits(loader: Any, given: SplitDataset) -> SplitDataset:
    """Return `given` with the validation and test rows that belong to its training `loader`.

    RecBole's `fit` is not given the test split, but a saved run must hold all of its data.
    """
    parts = _find_sibling_splits(loader)
    if parts is None:
        return given
    return replace(given, valid=extract_events(parts[1]), test=extract_events(parts[2]))


def matches_loader(splits: SplitDataset, loader: Any) -> bool:
    """Return whether `loader` has the indices and, if it exposes them, the training pairs."""
    dataset, parts = get_dataset(loader), _find_sibling_splits(loader)
    if _build_id_map(dataset, dataset.uid_field) != splits.users.take_first(splits.n_users):
        return False
    if _build_id_map(dataset, dataset.iid_field) != splits.training_knowledge.items:
        return False
    return parts is None or np.array_equal(
        np.unique(extract_events(parts[0]).pair_keys),
        np.unique(splits.train.select_positives().pair_keys),
    )
