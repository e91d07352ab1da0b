"""Item-based nearest neighbours, over all interactions and over recent ones."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.channel import Channel, Path, Settings, Terms, register_channel
from recbole_kgil.scoring.channels.recency import (
    RecencyOptions,
    RecentNeighbours,
    build_recency_settings,
)
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

LARGE_LOG_SETTINGS = {"neighbours": 48, "max_fan_out": 256}


class NeighbourOptions(ComponentOptions):
    neighbours: int = define_option(96, "nearest neighbours that are kept", ge=1, le=4096)
    shrink: float = define_option(2.0, "added to each degree, to damp rare co-occurrences", gt=0)
    max_fan_out: int = define_option(
        paths.MAX_FAN_OUT, "a node with more edges is sampled at a fixed stride", ge=1
    )


def select_recent_pairs(log: InteractionLog, half_life: float | None) -> Csr:
    """Return users -> items with decayed weights. `half_life` is in horizons; None is no decay."""
    if half_life is None:
        return log.by_user
    weights = log.compute_pair_weights(half_life * log.horizon)
    return weights.filter_entries(weights.weight > log.compute_min_decay(half_life * log.horizon))


def compute_item_cosines(
    log: InteractionLog, by_user: Csr, by_item: Csr, settings: Settings
) -> Csr:
    """Return each item's nearest items. An item with too few users has none, for privacy."""
    shrink = settings["shrink"]
    item_norm = 1 / np.sqrt(by_item.sum_rows(by_item.weight) + shrink)
    user_norm = 1 / np.sqrt(by_user.sum_rows(by_user.weight) + shrink)
    is_public = by_item.degree >= log.min_users
    to_users = by_item.with_weights(user_norm[by_item.col] * is_public.repeat(by_item.degree))
    nearest = paths.find_neighbours(
        to_users, by_user, item_norm, settings["neighbours"], log.threads, settings["max_fan_out"]
    )
    source_norm = (1 / np.sqrt(by_item.degree.astype(np.float32) + shrink)).repeat(nearest.degree)
    return nearest.with_weights(nearest.weight * source_norm)


def has_enough_shared_users(log: InteractionLog, history: Histories, path: Path, item: int) -> bool:
    """Return whether enough other users have both `item` and the path's history item."""
    if path.had is None:
        return False
    return log.count_shared_users(path.had, item, history.user[0]) >= log.min_users


@register_channel
@dataclass(frozen=True, eq=False)
class SimilarItems(Channel):
    """Sums item-to-item cosines over the whole history, and over its nearest items."""

    name: ClassVar[str] = "similar_items"
    description: ClassVar[str] = "items that are often chosen together"

    class Options(NeighbourOptions):
        second_hop_items: int = define_option(
            48, "nearest items of the history whose neighbours give one more feature", ge=0
        )

    cosines: Csr = stored_as("cosines")
    norm: ndarray = stored_as("norm")  # (items,): 1 / sqrt(degree + shrink)

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if log.task.predicts_next_item:
            return None
        settings = cls.get_default_settings() | (LARGE_LOG_SETTINGS if log.is_large else {})
        return settings | ({"second_hop_items": 0} if log.task.predicts_future else {})

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        cosines = compute_item_cosines(log, log.by_user, log.by_item, settings)
        norm = 1 / np.sqrt(log.item_degree + settings["shrink"])
        return cls(log, embedding, settings, cosines, norm)

    @property
    def feature_names(self) -> list[str]:
        second_hop = ["second_hop"] if self.settings["second_hop_items"] else []
        return ["cosine", "conditional_probability", "squared_cosine", *second_hop]

    @cached_property
    def _unit_scale(self) -> ndarray:
        return np.ones(self.log.n_items, np.float32)

    def _compute_weightings(self, positives: Csr) -> ndarray:
        return np.stack([positives.weight, self.norm[positives.col]], 1)

    def _select_nearest_items(self, histories: Histories, count: int) -> tuple[ndarray, ndarray]:
        items, skipped = histories.positives, histories.non_candidates
        return paths.select_top_paths(items, self.cosines, self._unit_scale, skipped, count)

    def candidates(self, profile: Histories, size: int) -> list[ndarray]:
        return [self._select_nearest_items(profile, size)[0]]

    def features(self, profile: Histories, candidates: Csr) -> ndarray:
        items = profile.positives
        sums = paths.sum_paths(items, self._compute_weightings(items), self.cosines, candidates)
        sums[:, 1] /= self.norm[candidates.col]
        if not (count := self.settings["second_hop_items"]):
            return sums
        nearest = Csr.from_padded(*self._select_nearest_items(profile, count), self.log.n_items)
        second_hop = paths.sum_paths(nearest, nearest.weight[:, None], self.cosines, candidates)
        return np.hstack([sums, second_hop[:, :1]])

    def explain(self, profile: Histories, item: int) -> Terms:
        """The second hop is one term, without a history item."""
        items = profile.positives
        values = paths.compute_path_terms(
            items, self._compute_weightings(items), self.cosines, item
        )
        terms = self.by_history_item(items.col, values)
        if not self.settings["second_hop_items"]:
            return terms
        values = np.pad(values, (0, 1))
        values[-1, -1] = 1
        return Terms([*terms.paths, Path(self.part)], values)

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        if not has_enough_shared_users(self.log, history, path, item):
            return None
        return super().reason(history, path, item)


@register_channel
@dataclass(frozen=True, eq=False)
class RecentItems(RecentNeighbours):
    """Sums cosines of recent co-occurrence over the latest events."""

    name: ClassVar[str] = "recent_items"
    description: ClassVar[str] = "items similar to the user's latest"

    class Options(NeighbourOptions, RecencyOptions):
        half_life: float | None = define_option(None, "of co-occurrences, in horizons", gt=0)

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if not log.task.predicts_future:
            return None
        settings = {"neighbours": 128, "half_life": 1.0 if log.task.has_global_cutoff else None}
        settings |= LARGE_LOG_SETTINGS if log.is_large else {}
        return cls.get_default_settings() | build_recency_settings(log) | settings

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        by_user = select_recent_pairs(log, settings["half_life"])
        cosines = compute_item_cosines(log, by_user, by_user.transpose(), settings)
        return cls(log, embedding, settings, {"cosines": cosines})

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        if path.had is None or not has_enough_shared_users(self.log, history, path, item):
            return None
        is_recent = history.age[history.events.col == path.had].min() <= self.log.horizon
        return f"Because you {'recently ' * bool(is_recent)}chose {self.get_name(path.had)}"
