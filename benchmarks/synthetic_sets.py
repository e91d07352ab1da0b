"""Synthetic data sets for the speed benchmarks: large logs, and KGs of given shapes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.files import atomic_write
from recbole_kgil.ingest.readers.writing import write_atomic

USEFUL_RELATION_COUNT = 2  # relations whose attributes the users follow
LOG_SETTINGS = {"items_per_user": 20, "days": 180, "drift": 0.4, "repeats": 0.1}
LOGS = {
    "small": {"users": 3000, "items": 1000},
    "large": {"users": 1_000_000, "items": 200_000},  # 14.6 million events
    "huge": {"users": 6_900_000, "items": 1_000_000},  # 100 million events
    "million-items": {"users": 300_000, "items": 1_000_000},
}


class GraphShape(NamedTuple):
    users: int
    items: int
    triplets: int
    relations: int
    attributes: int
    unused_items: int = 0  # items without an interaction


_BASE = GraphShape(5_000, 5_000, 25_000, 8, 2_000)
GRAPH_SHAPES = {
    "base": _BASE,
    "base-x10-triplets": _BASE._replace(triplets=250_000),
    "base-unused-items": _BASE._replace(items=305_000, triplets=1_525_000, unused_items=300_000),
    "5-relations": GraphShape(60, 1_000, 10_000, 5, 6_000),
    "5000-relations": GraphShape(60, 1_000, 10_000, 5_000, 6_000),
}


def _sample_noise_triplets(shape, first_entity):
    """Return triplets that use each attribute once, and then with probability 1 / rank."""
    random = np.random.default_rng(0)
    count = shape.triplets - USEFUL_RELATION_COUNT * (shape.items - shape.unused_items)
    ranks = (shape.attributes ** random.random(2 * count)).astype(int) - 1
    tails = np.concatenate([np.arange(shape.attributes), ranks])
    columns = {
        "head_id": random.integers(shape.items, size=len(tails)),
        "relation_id": tails % (shape.relations - USEFUL_RELATION_COUNT),
        "tail_id": first_entity + tails,
    }
    return pd.DataFrame(columns).drop_duplicates()[:count]


def _write_graph_set(name, shape, target):
    sizes = {"users": shape.users, "items": shape.items - shape.unused_items, "items_per_user": 25}
    with atomic_write(target) as staging:
        directory = synthesize(name, staging, **sizes, useless_relations=0, items_per_attribute=100)
        useful = pd.read_csv(directory / f"{name}.kg", sep="\t")
        useful.columns = "head_id", "relation_id", "tail_id"
        useful["tail_id"] += shape.unused_items
        triplets = pd.concat([useful, _sample_noise_triplets(shape, useful["tail_id"].max() + 1)])
        items = np.arange(shape.items)
        links = pd.DataFrame({"item_id": items, "entity_id": items})
        write_atomic(links, directory / f"{name}.link")
        write_atomic(triplets.astype({"relation_id": str}), directory / f"{name}.kg")
        for path in directory.iterdir():
            path.rename(staging / path.name)
        directory.rmdir()


def write_synthetic_set(name, data_path):
    """Write the data set `name` if it is one of this module's and does not exist yet."""
    if (target := Path(data_path, name)).exists():
        return
    if name in LOGS:
        synthesize(name, data_path, **LOGS[name], **LOG_SETTINGS)
    elif name in GRAPH_SHAPES:
        _write_graph_set(name, GRAPH_SHAPES[name], target)
