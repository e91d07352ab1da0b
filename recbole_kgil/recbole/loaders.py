"""A `SplitDataset` as RecBole's dataset and its three loaders."""

import os
from dataclasses import replace
from typing import Any

from recbole.data import data_preparation
from recbole.utils import ModelType

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset


def _select_known_events(events: Interactions, splits: SplitDataset) -> Interactions:
    """Drop events of users and items that are newer than the training split, as RecBole needs."""
    return events[(events.user < splits.n_users) & (events.item < splits.n_items)]


def build_loaders(config: KGILConfig, splits: SplitDataset) -> tuple[KGDataset, Any, Any, Any]:
    """Return the dataset with every split's pairs, and the train, validation and test loaders."""
    known = replace(
        splits,
        valid=_select_known_events(splits.valid, splits),
        test=_select_known_events(splits.test, splits),
    )
    dataset = KGDataset(config, known).merge_splits()
    config["transform"] = None  # a sequential model applies its own to the sequences that it builds
    config["dataloaders_save_path"] = os.path.join(os.devnull, "none")  # so nothing is unpickled
    if config["MODEL_TYPE"] == ModelType.KNOWLEDGE and not len(dataset.kg_feat):
        config["MODEL_TYPE"] = ModelType.GENERAL  # the KG loader needs a triplet
    train, valid, test = data_preparation(config, dataset)
    return dataset, train, valid, test
