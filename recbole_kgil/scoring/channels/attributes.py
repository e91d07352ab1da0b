"""Paths user - item - attribute - item, from the whole history and from its latest events.

A triplet between two items is such a path too, with the user's own item as the attribute.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import override_default
from recbole_kgil.scoring.attribute_index import count_relations
from recbole_kgil.scoring.channel import Settings, Terms, register_channel
from recbole_kgil.scoring.channels.attribute_matches import AttributeMatches, AttributeOptions
from recbole_kgil.scoring.channels.recency import (
    RecencyOptions,
    RecentEvents,
    build_recency_settings,
    list_weighting_names,
    weight_recent_events,
)
from recbole_kgil.scoring.csr import Csr, gather_row_indices
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog

# For each feature, the powers of: the history's weight on the attribute; the attribute's items,
# their users, and its triplets; the triplet's relevance; the history's size.
POWERS = {
    "per_item": [1.0, -1.0, 0.0, 0.0, 1.0, 0.0],
    "per_user": [1.0, 0.0, -0.5, 0.0, 1.0, 0.0],
    "squared": [2.0, -2.0, 0.0, 0.0, 1.0, 0.0],
    "history_share": [1.0, 0.0, 0.0, 0.0, 1.0, -1.0],
    "presence": [0.0, 0.0, 0.0, -0.5, 1.0, 0.0],
    "popular": [0.5, -1.0, 0.5, 0.0, 1.0, -0.5],
}
RECENT_POWERS = {"rare": [1.0, -1, 0, 0, 1], "common": [1, -0.3, 0, 0, 1]}
RELATION_SAMPLE_SIZE = 1 << 15  # pairs of items


def stack_powers(powers: dict[str, list[float]]) -> ndarray:
    """Return the powers with one column for each feature."""
    return np.array([*powers.values()], np.float32).T.copy()


def estimate_relation_weights(log: InteractionLog) -> ndarray:
    """Return a weight in [0, 1] for each relation and direction.

    It measures how much more often than by chance two items of one user share such an attribute.
    """
    index, by_user, count = log.facts, log.by_user, 2 * count_relations(log.data.knowledge)
    random = np.random.default_rng(0)
    first = random.integers(len(by_user.col), size=RELATION_SAMPLE_SIZE)
    user = np.searchsorted(by_user.ptr, first, "right") - 1
    second = by_user.ptr[user] + random.integers(by_user.degree[user])
    first, second = first[first != second], second[first != second]
    ptr, entries = gather_row_indices(index.of_items.ptr, by_user.col[first])
    pair, node = np.arange(len(first)).repeat(np.diff(ptr)), index.of_items.col[entries]
    shape = log.n_items, len(index.sizes)
    attributes = Csr.from_pairs(index.of_items.row, index.of_items.col, shape)

    def count_matches(items: ndarray) -> ndarray:
        is_match = (attributes.find_entries(items[pair], node) >= 0) | (items[pair] == node)
        return np.bincount(index.relation[entries], is_match * np.sqrt(index.rarity[node]), count)

    observed = count_matches(by_user.col[second])
    by_chance = count_matches(by_user.col[random.permutation(second)])
    return np.maximum(observed - by_chance + 0.5, 0.02 * observed) / (observed + 1)


@register_channel
@dataclass(frozen=True, eq=False)
class Attributes(AttributeMatches):
    """Attributes shared with any of the user's items."""

    name: ClassVar[str] = "attributes"
    description: ClassVar[str] = "attributes shared with the user's items"
    Options = AttributeOptions

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if not use_kg or log.task.predicts_next_item:
            return None
        weights = estimate_relation_weights(log).astype(np.float32).reshape(2, -1, 1)
        constants = {"powers": stack_powers(POWERS), "factors": weights.repeat(len(POWERS), 2)}
        return cls.get_default_settings() | constants

    @property
    def feature_names(self) -> list[str]:
        return [*POWERS]

    def candidates(self, profile: Histories, size: int) -> list[ndarray]:
        return self.retrieve_by_attributes(profile.positives, profile.non_candidates, size)

    def features(self, profile: Histories, candidates: Csr) -> ndarray:
        items = profile.positives
        size_factors = (items.degree.astype(np.float32) + 1)[:, None] ** self.settings["powers"][5]
        return self.sum_matches(items, candidates) * size_factors.repeat(candidates.degree, 0)

    def explain(self, profile: Histories, item: int) -> Terms:
        return self.compute_terms(profile.positives, item)


@register_channel
@dataclass(frozen=True, eq=False)
class RecentAttributes(AttributeMatches):
    """Attributes shared with the latest items, for each recency weighting."""

    name: ClassVar[str] = "recent_attributes"
    description: ClassVar[str] = "attributes shared with the user's latest items"

    class Options(AttributeOptions, RecencyOptions):
        candidate_ratio: float = override_default(AttributeOptions, "candidate_ratio", 0.5)
        profile_size: int = override_default(AttributeOptions, "profile_size", 32)

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if not use_kg or not log.task.predicts_future:
            return None
        factors = np.ones((2, 1, len(RECENT_POWERS)), np.float32)
        constants = {"powers": stack_powers(RECENT_POWERS), "factors": factors}
        return cls.get_default_settings() | build_recency_settings(log) | constants

    @property
    def feature_names(self) -> list[str]:
        weightings = list_weighting_names(self.settings)
        return [f"{kind}_{weighting}" for weighting in weightings for kind in RECENT_POWERS]

    def profile(self, histories: Histories) -> RecentEvents:
        return weight_recent_events(histories, self.settings, self.log.horizon)

    def candidates(self, profile: RecentEvents, size: int) -> list[ndarray]:
        return self.retrieve_by_attributes(profile.events, profile.histories.non_candidates, size)

    def features(self, profile: RecentEvents, candidates: Csr) -> ndarray:
        weightings = map(profile.select_weighting, range(profile.weights.shape[1]))
        return np.hstack([self.sum_matches(events, candidates) for events in weightings])

    def explain(self, profile: RecentEvents, item: int) -> Terms:
        from scipy.linalg import block_diag

        weightings = map(profile.select_weighting, range(profile.weights.shape[1]))
        terms = [self.compute_terms(events, item) for events in weightings]
        paths = [path for each in terms for path in each.paths]
        return Terms(paths, block_diag(*(each.values for each in terms)))
