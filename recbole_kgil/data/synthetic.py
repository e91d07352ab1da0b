"""Seeded synthetic data with planted structure, for tests and for benchmarks at any scale."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from recbole_kgil.data.columns import mark_duplicates
from recbole_kgil.data.tables import FORMAT_VERSION
from recbole_kgil.errors import OptionError, RunError
from recbole_kgil.files import atomic_write, is_unused_path
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.resolve import validate_options

PREFERENCES_PER_USER = 3  # attributes that a user prefers
NOISE_SHARE = 0.1  # of the interactions: those that follow popularity alone
START_TIME = 1_704_067_200  # of a log: 2024-01-01, in Unix seconds
SECONDS_PER_DAY = 86_400
RELEASE_PERIOD_COUNT = 12  # in a log with drift, each item is released in one of these
BLOCK_EVENT_COUNT = 20_000_000  # about this many events are sampled at once


def _sample_within_groups(
    groups: np.ndarray, requested: np.ndarray, weight: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Sample one member of each `requested` group, in proportion to `weight`."""
    order = np.argsort(groups, kind="stable")
    edges = np.concatenate([[0], weight[order].cumsum()])
    offsets = np.concatenate([[0], np.bincount(groups).cumsum()])
    first, last = offsets[requested], offsets[requested + 1]
    points = edges[first] + random.random(len(requested)) * (edges[last] - edges[first])
    return order[np.clip(np.searchsorted(edges, points) - 1, first, last - 1)]


@dataclass
class _EventSampler:
    """Samples the events of one block of users at a time, over the same items."""

    random: np.random.Generator
    useful_attributes: np.ndarray  # (useful relations * items,): one numbering for all relations
    popularity: np.ndarray  # (items,)

    @cached_property
    def release_period(self) -> np.ndarray:
        """The period in which each item is released."""
        return self.random.permutation(len(self.popularity)) % RELEASE_PERIOD_COUNT

    def sample_pairs(self, user_count: int, items_per_user: int) -> tuple[np.ndarray, np.ndarray]:
        """Return distinct users and items, grouped by user."""
        random, groups, popularity = self.random, self.useful_attributes, self.popularity
        preferences = random.choice(groups, (user_count, PREFERENCES_PER_USER))
        sizes = 3 + random.geometric(1 / max(items_per_user - 3, 1), user_count)
        user = np.repeat(np.arange(user_count, dtype=np.int32), sizes)
        preferred = preferences[user, random.integers(PREFERENCES_PER_USER, size=len(user))]
        member = _sample_within_groups(
            groups, preferred, np.resize(popularity, len(groups)), random
        )
        item = (member % len(popularity)).astype(np.int32)
        is_noise = random.random(len(user)) < NOISE_SHARE
        probability = popularity / popularity.sum()
        item[is_noise] = random.choice(len(popularity), is_noise.sum(), p=probability)
        is_kept = ~mark_duplicates([user, item])
        return user[is_kept], item[is_kept]

    def sample_log(
        self, user: np.ndarray, item: np.ndarray, drift: float, repeats: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Turn pairs into a log. Return its users, items, and times between 0 and 1."""
        random = self.random
        time = random.random(len(user))
        time = time[np.argsort(user + time)]
        release_period = self.release_period
        is_drifting = random.random(len(user)) < drift
        period = (time[is_drifting] * (release_period.max() + 1)).astype(int)
        item[is_drifting] = _sample_within_groups(release_period, period, self.popularity, random)
        is_kept = ~mark_duplicates([user, item])
        user, item, time = user[is_kept], item[is_kept], time[is_kept]

        first, rows = np.searchsorted(user, user), np.arange(len(user))
        earlier = first + (random.random(len(user)) * (rows - first)).astype(int)
        source = np.where(random.random(len(user)) < repeats, earlier, rows)
        while (source != source[source]).any():  # a repeat of a repeat
            source = source[source]
        return user, item[source], time


def _write_columns(path: Path, columns: Mapping[str, np.ndarray | pa.Array]) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with open(path, "wb") as file:
        file.write(("\t".join(columns) + "\n").encode())
        pyarrow.csv.write_csv(pa.table(columns), file, options)


def synthesize(
    name: str,
    data_path: str | Path = "dataset_atomic",
    *,
    users: int = 1000,
    items: int = 1000,
    items_per_user: int = 20,
    useful_relations: int = 2,
    useless_relations: int = 2,
    items_per_attribute: int = 20,
    days: int = 0,
    drift: float = 0.0,
    repeats: float = 0.0,
    seed: int = 0,
) -> Path:
    """Write the atomic files of a synthetic data set.

    Each item has one attribute under each relation. A user prefers a few attributes, and 90% of
    the user's items have one of them.

    Args:
        name: The data set's name.
        data_path: The directory in which it is created.
        users: The number of users.
        items: The number of items.
        items_per_user: The mean number of items sampled for a user, before duplicates are dropped.
        useful_relations: The number of relations useful_N, whose attributes users prefer.
        useless_relations: The number of relations useless_N, which are independent of the
            interactions. If there are several, the last has hub attributes.
        items_per_attribute: The mean number of items with the same attribute.
        days: Above 0, the data is a log of this length, with a global temporal split.
        drift: The share of a log's events that go to recently released items.
        repeats: The share of a log's events that repeat an earlier item of the user.
        seed: The random seed.

    Returns:
        The data set's directory.

    Raises:
        KGILError: If an argument is out of range, or the directory exists.
    """
    if min(users, items, items_per_user, useful_relations, items_per_attribute) < 1:
        raise OptionError("Each size must be at least 1; only useless_relations may be 0.")
    if not (0 <= drift <= 1 and 0 <= repeats <= 1) or days < 0 or (drift + repeats and not days):
        raise OptionError("drift and repeats are shares from 0 to 1, and need days above 0.")
    target = (
        validate_options(DataOptions, {"dataset": name, "data_path": data_path}).data_path / name
    )
    if not is_unused_path(target):
        raise RunError(f"{target} already exists, and is never overwritten. Choose another name.")
    random = np.random.default_rng(seed)
    relations = [f"useful_{n}" for n in range(useful_relations)]
    relations += [f"useless_{n}" for n in range(useless_relations)]
    attribute_count = max(items // items_per_attribute, 2)  # of each relation
    attributes = random.integers(attribute_count, size=(len(relations), items))
    if useless_relations > 1:
        attributes[-1] = np.minimum(random.zipf(2, items), attribute_count) - 1
    attributes += attribute_count * np.arange(len(relations))[:, None]
    sampler = _EventSampler(
        random, attributes[:useful_relations].ravel(), random.lognormal(size=items)
    )

    blocks, block_size = [], max(BLOCK_EVENT_COUNT // items_per_user, 1)
    for first_user in range(0, users, block_size):
        user, item = sampler.sample_pairs(min(block_size, users - first_user), items_per_user)
        block = {}
        if days:
            user, item, time = sampler.sample_log(user, item, drift, repeats)
            block["timestamp:float"] = START_TIME + (time * days * SECONDS_PER_DAY).astype(np.int64)
        blocks.append({"user_id:token": user + first_user, "item_id:token": item} | block)
    inter = {key: np.concatenate([block.pop(key) for block in blocks]) for key in [*blocks[0]]}
    if days:
        order = inter["timestamp:float"].argsort(kind="stable")
        for key, column in inter.items():
            inter[key] = column[order]

    relation, head = np.divmod(np.arange(attributes.size), items)
    kg = {
        "head_id:token": head,
        "relation_id:token": pa.array(relations).take(relation),
        "tail_id:token": items + attributes.ravel(),
    }
    link = dict.fromkeys(["item_id:token", "entity_id:token"], np.arange(items))
    with atomic_write(target) as directory:
        directory.mkdir()
        for suffix, columns in ("inter", inter), ("kg", kg), ("link", link):
            _write_columns(directory / f"{name}.{suffix}", columns)
        if days:
            metadata = {"format_version": FORMAT_VERSION, "split_by_time": True}
            (directory / f"{name}.json").write_text(json.dumps(metadata), "utf-8")
    return target
