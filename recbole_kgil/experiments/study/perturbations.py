"""Seeded perturbations of the training data. The validation and test splits are unchanged."""

from dataclasses import replace

import numpy as np
import pandas as pd

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.experiments.study.plan import Perturbation

MAX_REDRAWS = 30  # of a false triplet that equals a true one or another false one


def _is_first_occurrence(triplets: np.ndarray) -> np.ndarray:
    return ~pd.DataFrame(triplets).duplicated().to_numpy()


def _replace_triplets(splits: SplitDataset, triplets: np.ndarray) -> SplitDataset:
    return replace(splits, knowledge=replace(splits.knowledge, triplets=triplets))


def _draw_tails(triplets: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return, for each triplet, the tail of a random triplet of the same relation.

    This preserves the types and the frequencies of the tails.
    """
    relation = triplets[:, 1]
    counts = np.bincount(relation)
    indices = (counts.cumsum() - counts)[relation] + random.integers(counts[relation])
    return triplets[np.argsort(relation, kind="stable")[indices], 2]


def replace_tails(splits: SplitDataset, rate: float, random: np.random.Generator) -> SplitDataset:
    """Replace the tails of a share `rate` of the triplets. A higher rate changes a superset."""
    triplets = splits.knowledge.triplets.copy()
    tails = _draw_tails(triplets, random)
    selected = random.permutation(len(triplets))[: round(rate * len(triplets))]
    triplets[selected, 2] = tails[selected]
    return _replace_triplets(splits, triplets[_is_first_occurrence(triplets)])


def add_triplets(splits: SplitDataset, rate: float, random: np.random.Generator) -> SplitDataset:
    """Add a false copy, with another tail of its relation, of a share `rate` of the triplets.

    A triplet gets no copy if its head already has nearly all tails of that relation.
    """
    true = splits.knowledge.triplets
    false = true.copy()
    is_drawn = np.zeros(len(true), bool)
    for _ in range(MAX_REDRAWS):
        pending = np.flatnonzero(~is_drawn)
        if not len(pending):
            break
        false[pending, 2] = _draw_tails(true, random)[pending]
        is_unique = _is_first_occurrence(np.concatenate([true, false[is_drawn], false[pending]]))
        is_drawn[pending] = is_unique[-len(pending) :]
    selected = random.permutation(len(true))[: round(rate * len(true))]
    triplets = np.concatenate([true, false[selected[is_drawn[selected]]]])
    return _replace_triplets(splits, random.permutation(triplets))  # the order must not label them


def add_interactions(
    splits: SplitDataset, rate: float, random: np.random.Generator
) -> SplitDataset:
    """Add, for a share `rate` of the training pairs, a uniformly drawn item at the same time.

    The draw does not depend on the held-out pairs. A drawn pair that is held out is dropped, as
    under `protocol=clean`, so it is neither trained on nor excluded from the ranking.
    """
    train = splits.train
    positives = np.flatnonzero(train.weights > 0)
    rows = random.permutation(positives[~pd.Index(train.pair_keys[positives]).duplicated()])
    items = random.choice(np.unique(train.item[positives]), len(rows))
    count = round(rate * len(rows))
    rows = rows[:count]
    added = replace(train[rows], item=items[:count], weight=None)
    existing = np.concatenate([train.pair_keys, splits.valid.pair_keys, splits.test.pair_keys])
    is_new = ~(np.isin(added.pair_keys, existing) | pd.Index(added.pair_keys).duplicated())
    positions = np.concatenate([rows[is_new], np.arange(len(train))])
    noisy = Interactions.concatenate([added[is_new], train])
    return replace(splits, train=noisy[np.argsort(positions, kind="stable")])


def shuffle_items(splits: SplitDataset, _: float, random: np.random.Generator) -> SplitDataset:
    """Permute the item-entity links, which keeps the KG's structure and removes its signal."""
    item_entity = splits.knowledge.item_entity.copy()
    random.shuffle(item_entity[1 : splits.n_items])
    return replace(splits, knowledge=replace(splits.knowledge, item_entity=item_entity))


_PERTURBATIONS = {
    "tails": replace_tails,
    "triplets": add_triplets,
    "interactions": add_interactions,
    "shuffle": shuffle_items,
}


def apply_perturbation(
    splits: SplitDataset, perturbation: Perturbation | None, seed: int
) -> SplitDataset:
    """Return `splits` with `perturbation` applied, or unchanged if it is None."""
    if perturbation is None:
        return splits
    random = np.random.default_rng([seed, 1])
    return _PERTURBATIONS[perturbation.kind](splits, perturbation.rate, random)
