"""Item-level evidence: what is popular, what is rising or fading, and what is new."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option, override_default
from recbole_kgil.scoring.channel import Channel, Path, Settings, register_channel
from recbole_kgil.scoring.clock import SECONDS_PER_DAY, compute_decay, is_unix_time
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.csr import Csr, group_indices
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog, limit_row_totals
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

MIN_SHARE = 1e-5  # of an item that has users
MAX_REASON_EVENTS = 1 << 20  # the latest events, in which a reason counts an item's users
GROWTH_SMOOTHING = 2.0  # pseudo-count in the ratio of two decayed counts


def count_without_top_user(weights: Csr) -> ndarray:
    """Sum users -> items by item, without each item's largest term. One user then moves nothing."""
    largest = np.zeros(weights.n_cols, np.float32)
    np.maximum.at(largest, weights.col, weights.weight)
    return np.maximum(np.bincount(weights.col, weights.weight, weights.n_cols) - largest, 0)


def equalize_users(weights: Csr) -> Csr:
    """Damp users with many items, because metrics weigh all users equally."""
    totals = np.maximum(weights.sum_rows(weights.weight), 1)
    return weights.with_weights(weights.weight / totals.repeat(weights.degree))


def _compute_shares(log: InteractionLog, counts: list[ndarray]) -> ndarray:
    table = np.stack(counts, 1)
    return table / np.maximum(table.sum(0), 1) + MIN_SHARE * (log.item_degree > 0)[:, None]


@dataclass(frozen=True, eq=False)
class ItemTableChannel(Channel):
    """A channel whose features depend on the item alone."""

    table: ndarray = stored_as("shares")  # (items, features)

    def features(self, profile: Histories, candidates: Csr) -> ndarray:
        return self.table.take(candidates.col, 0)

    def select_top_items(self, scores: ndarray) -> Csr:
        """Return one row with the offered items of the highest positive `scores`."""
        scores = scores * self.log.data.offered
        threshold = max(np.sort(scores)[-self.settings["max_items"] :][0], 1e-30)
        items = np.flatnonzero(scores >= threshold)
        items = np.sort(
            items[np.argsort(-scores[items], kind="stable")[: self.settings["max_items"]]]
        )
        return Csr.from_arrays(np.array([0, len(items)]), items, scores[items], len(scores))


def _retrieve_top_items(top_items: Csr, skipped: Csr, size: int) -> ndarray:
    """Return for each row of `skipped` the best `size` other entries of the row `top_items`."""
    order = np.argsort(-top_items.weight, kind="stable")[: size + skipped.degree.max(initial=0)]
    items = top_items.col[order]
    is_free = skipped.find_entries(np.arange(skipped.n_rows)[:, None], items) < 0
    return items * (is_free & (is_free.cumsum(1) <= size))


class TopItemOptions(ComponentOptions):
    max_items: int = define_option(1024, "most popular items that can be retrieved", ge=1)


@register_channel
@dataclass(frozen=True, eq=False)
class Trends(ItemTableChannel):
    """An item's share of recent users at several half-lives, and the signed growth between them."""

    name: ClassVar[str] = "trends"
    description: ClassVar[str] = "the item's recent popularity"

    class Options(TopItemOptions):
        candidate_ratio: float = override_default(TopItemOptions, "candidate_ratio", 1.5)
        half_lives: list[float] = define_option(
            [1 / 32, 1 / 8, 1 / 2, 2], "of the counts, in horizons, ascending", min_length=3
        )
        use_growth: bool = define_option(True, "add per-user shares and signed growth rates")

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        return cls.get_default_settings() if log.task.has_global_cutoff else None

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        half_lives, counts, equalized = settings["half_lives"], [], []
        for half_life in half_lives:
            weights = log.compute_pair_weights(half_life * log.horizon)
            counts.append(count_without_top_user(weights))
            if settings["use_growth"]:
                equalized.append(count_without_top_user(equalize_users(weights)))
        by_user, events = log.by_user, log.all_user_histories.events
        first_age = np.append(log.event_ages, 0)[events.ptr[:-1]]
        newness = compute_decay(first_age, half_lives[2] * log.horizon)
        newness /= np.sqrt(np.maximum(log.user_degree, 1))
        new_users = limit_row_totals(by_user.with_weights(newness.repeat(by_user.degree)))
        table = _compute_shares(log, [*counts, count_without_top_user(new_users), *equalized])
        if settings["use_growth"]:
            growth = []
            for recent, earlier in zip(counts, [*counts[1:], log.item_degree], strict=True):
                expected = earlier * (recent.sum() / max(earlier.sum(), 1e-30))
                growth.append(np.log((recent + GROWTH_SMOOTHING) / (expected + GROWTH_SMOOTHING)))
            table = np.column_stack([table, *growth])
        return cls(log, embedding, settings, table.astype(np.float32))

    @property
    def feature_names(self) -> list[str]:
        def name_each(prefix: str) -> list[str]:
            return [f"{prefix}_{half_life:g}" for half_life in self.settings["half_lives"]]

        optional = name_each("user_share") + name_each("growth")
        return [*name_each("share"), "new_user_share", *optional * self.settings["use_growth"]]

    @cached_property
    def _top_items(self) -> Csr:
        return self.select_top_items(self.table[:, 1] + self.table[:, 2])

    def candidates(self, profile: Histories, size: int) -> list[ndarray]:
        return [_retrieve_top_items(self._top_items, profile.non_candidates, size)]

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        log, week = self.log, 7 * SECONDS_PER_DAY
        if self._top_items.find_entries(np.zeros(1), np.array([item]))[0] < 0:
            return None
        age = self._support_ages[item]
        if is_unix_time(log.now) and age <= week:
            return "Popular this week"
        return "Popular lately" if age <= log.horizon else None

    @cached_property
    def _support_ages(self) -> ndarray:
        """For each item, the age within which it had more than `min_users` users; or infinity."""
        log, events = self.log, self.log.data.events
        assert events.time is not None
        window = max(log.horizon, 7 * SECONDS_PER_DAY)
        recent = events[np.searchsorted(events.time, log.now - window) :][-MAX_REASON_EVENTS:]
        recent = recent.select_positives()
        assert recent.time is not None
        recent = recent[~log.is_future(recent.time)][::-1]
        recent = recent[np.sort(np.unique(recent.pair_keys, return_index=True)[1])]
        ptr, order = group_indices(recent.item, log.n_items)
        ages, items = np.full(log.n_items, np.inf), np.flatnonzero(np.diff(ptr) > log.min_users)
        assert recent.time is not None
        ages[items] = log.compute_ages(recent.time[order[ptr[items] + log.min_users]])
        return ages


@register_channel
@dataclass(frozen=True, eq=False)
class PopularItems(ItemTableChannel):
    """An item's share of all users, each weighted equally. It only serves cold-start users."""

    name: ClassVar[str] = "popular_items"
    description: ClassVar[str] = "the item's popularity among all users"
    Options = TopItemOptions

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        return None if log.task.has_global_cutoff else cls.get_default_settings()

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        shares = _compute_shares(log, [count_without_top_user(equalize_users(log.by_user))])
        return cls(log, embedding, settings, shares.astype(np.float32))

    @property
    def feature_names(self) -> list[str]:
        return ["user_share"]

    @cached_property
    def _top_items(self) -> Csr:
        return self.select_top_items(self.table[:, 0])

    def candidates(self, profile: Histories, size: int) -> list[ndarray]:
        if not (is_cold_start := profile.is_cold_start).any():
            return []
        items = _retrieve_top_items(self._top_items, profile.non_candidates, size)
        return [items * is_cold_start[:, None]]

    def features(self, profile: Histories, candidates: Csr) -> ndarray:
        is_cold_start = profile.is_cold_start.repeat(candidates.degree)
        return super().features(profile, candidates) * is_cold_start[:, None]

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        return None  # the explainer's fallback says whether the item is popular


@register_channel
@dataclass(frozen=True, eq=False)
class Novelty(ItemTableChannel):
    """The decayed age of an item's first event of any kind."""

    name: ClassVar[str] = "novelty"
    description: ClassVar[str] = "how new the item is"

    class Options(ComponentOptions):
        half_lives: list[float] = define_option([1 / 2, 2], "of the age, in horizons", min_length=1)

    table: ndarray = stored_as("youth")

    @classmethod
    def is_default_for(cls, log: InteractionLog) -> bool:
        return False

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        return cls.get_default_settings() if log.task.has_global_cutoff else None

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        age = _compute_item_ages(log)
        decays = np.stack([compute_decay(age, h * log.horizon) for h in settings["half_lives"]], 1)
        return cls(log, embedding, settings, decays * (decays > 1 / 16))

    @property
    def feature_names(self) -> list[str]:
        return [f"half_life_{half_life:g}" for half_life in self.settings["half_lives"]]

    @cached_property
    def _item_ages(self) -> ndarray:
        return _compute_item_ages(self.log)

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        log, ages = self.log, self._item_ages
        is_recent = ages[item] <= min(log.horizon, ages.max() / 4)
        return "A recent arrival" if is_recent and log.item_degree[item] else None


def _compute_item_ages(log: InteractionLog) -> ndarray:
    """Return the age of each item's first event, and 0 for an item without events."""
    events, ages = log.data.events, np.zeros(log.n_items)
    if events.time is not None:
        ages[events.item[::-1]] = log.compute_ages(events.time[::-1])
    return ages
