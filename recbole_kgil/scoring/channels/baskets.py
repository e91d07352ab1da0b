"""Basket completion: the items that are chosen together with those of a given basket."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy import ndarray
from pydantic import PositiveFloat

from recbole_kgil.data.interactions import Interactions
from recbole_kgil.options.types import define_option
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.channel import Channel, Path, Settings, Terms, register_channel
from recbole_kgil.scoring.clock import compute_decay
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.cooccurrence import find_cooccurrences, has_entry, look_up_pair_values
from recbole_kgil.scoring.csr import Csr, gather_row_indices
from recbole_kgil.scoring.dense import (
    compute_sampled_dots,
    multiply_sparse_dense,
    normalize_rows,
    select_top_entries,
)
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

MIN_BASKETS = 20  # with two or more items, for the basket channels to apply
MAX_BASKET_SIZE = 256  # a larger basket says nothing about pairs, and is not counted
MIN_STAPLE_RATE = 0.1  # of the baskets; also at least twice the median item's rate
OWN_HALF_LIFE = 4.0  # in horizons
COSINE_SHARPNESS = 5.0


class Baskets(NamedTuple):
    """Baskets in the order of their users."""

    items: Csr  # baskets -> distinct items
    user: ndarray  # (baskets,)
    time: ndarray | None  # (baskets,) of the last event
    event_basket: ndarray  # (events,) each input event's basket, or -1


def group_baskets(events: Interactions, item_count: int) -> Baskets:
    """Group the positive events that have a basket id by (user, basket id)."""
    basket_id = events.get_column("basket")
    rows = np.flatnonzero(events.positive_mask & (basket_id != 0))
    rows = rows[np.lexsort((basket_id[rows], events.user[rows]))]
    is_last = np.ones(len(rows), bool)
    is_last[:-1] = (np.diff(events.user[rows]) != 0) | (np.diff(basket_id[rows]) != 0)
    event_basket, last_rows = np.full(len(events), -1), rows[is_last]
    event_basket[rows] = np.cumsum(is_last) - is_last
    items = Csr.from_pairs(event_basket[rows], events.item[rows], (len(last_rows), item_count))
    time = None if events.time is None else events.time[last_rows]
    return Baskets(items, events.user[last_rows], time, event_basket)


def compute_basket_rates(baskets: Baskets, weights: ndarray) -> ndarray:
    """Return each item's share of the weighted baskets. A user weighs as their heaviest basket."""
    weights, items = _limit_group_totals(weights, baskets.user), baskets.items
    counts = np.bincount(items.col, weights.repeat(items.degree), items.n_cols)
    return counts / max(weights.sum(), 1e-30)


def compute_staple_ratios(baskets: Baskets) -> ndarray:
    """Return how many times each item's rate exceeds that of a staple; at least 1."""
    rates = compute_basket_rates(baskets, np.ones(len(baskets.user)))
    median_rate = np.median(rates[rates > 0]) if rates.any() else 0
    return np.maximum(rates / max(MIN_STAPLE_RATE, 2 * median_rate), 1)


def _limit_group_totals(weights: ndarray, group: ndarray) -> ndarray:
    """Scale positive weights so that those of each group sum to the group's maximum."""
    maxima = np.zeros(group.max(initial=0) + 1)
    np.maximum.at(maxima, group, weights)
    return weights * maxima[group] / np.bincount(group, weights)[group]


def _compute_basket_decay(log: InteractionLog, baskets: Baskets, half_life: float) -> ndarray:
    """Return each basket's time decay; 1 without a global cutoff."""
    if baskets.time is None or not log.task.has_global_cutoff:
        return np.ones(len(baskets.user))
    age = np.where(log.is_future(baskets.time), np.inf, log.compute_ages(baskets.time))
    return compute_decay(age, half_life * log.horizon).astype(np.float64)


def _get_basket(histories: Histories) -> Csr:
    """Return the requests' baskets, with weights that sum to 1 in each."""
    if (basket := histories.basket) is None:
        return Csr.create_empty(len(histories), histories.positives.n_cols)
    return basket.with_weights(1 / basket.degree.repeat(basket.degree))


@dataclass(frozen=True, eq=False)
class BasketChannel(Channel):
    """A channel for requests with a basket. It applies where the log has basket ids."""

    task: ClassVar[str | None] = "basket"

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if log.data.events.basket is None:
            return None
        sizes = group_baskets(log.data.events, log.n_items).items.degree
        return cls.get_default_settings() if np.count_nonzero(sizes > 1) >= MIN_BASKETS else None


@register_channel
@dataclass(frozen=True, eq=False)
class BoughtTogether(BasketChannel):
    """Co-occurrence within all users' baskets, for the pairs whose lift exceeds `min_lift`.

    All of a user's baskets with an item weigh as much as one of them.

    Attributes:
        cosines: By the index of the half-life, items -> co-occurring items.
        norms: (half-lives, items) the square root of each item's weight.
        staple_penalty: (items,) negative for an item that is in many baskets, and else 0.
    """

    name: ClassVar[str] = "bought_together"
    description: ClassVar[str] = "what is chosen together with the basket's items"

    class Options(ComponentOptions):
        half_lives: list[PositiveFloat] = define_option(
            [1.0, 8.0], "of a basket, in horizons; one table for each", min_length=1
        )
        neighbours: int = define_option(128, "co-occurring items kept per item", ge=1, le=4096)
        shrink: float = define_option(0.3, "added to each item's total weight", gt=0)
        min_lift: float = define_option(1.5, "of a pair over independent choice", ge=1)

    cosines: dict[str, Csr] = stored_as("cosines")
    norms: ndarray = stored_as("norms")
    staple_penalty: ndarray = stored_as("staple_penalty")

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        baskets = group_baskets(log.data.events, log.n_items)
        sizes, cosines, norms = baskets.items.degree, {}, []
        items = baskets.items.filter_entries((sizes <= MAX_BASKET_SIZE).repeat(sizes))
        pair = log.by_user.find_entries(baskets.user.repeat(items.degree), items.col)
        for index, half_life in enumerate(settings["half_lives"]):
            weights = _compute_basket_decay(log, baskets, half_life) / np.sqrt(sizes + 1)
            sources = items.with_weights(_limit_group_totals(weights.repeat(items.degree), pair))
            norm = np.sqrt(np.bincount(items.col, sources.weight, log.n_items) + settings["shrink"])
            min_rate = settings["min_lift"] * compute_basket_rates(baskets, weights)
            scales, k = (1 / norm, 1 / norm), settings["neighbours"]
            cosines[str(index)] = find_cooccurrences(
                log, sources, items, baskets.user, scales, k, min_rate
            )
            norms.append(norm)
        penalty = (1 - compute_staple_ratios(baskets)).astype(np.float32)
        return cls(log, embedding, settings, cosines, np.array(norms, np.float32), penalty)

    @property
    def feature_names(self) -> list[str]:
        kinds, half_lives = ("cosine", "probability", "squared_cosine"), self.settings["half_lives"]
        names = [f"{kind}_{half_life:g}" for half_life in half_lives for kind in kinds]
        return [*names, "embedding_cosine", "staple"]

    @cached_property
    def _tables(self) -> list[Csr]:
        return [self.cosines[str(index)] for index in range(len(self.norms))]

    @cached_property
    def _retrieval_scales(self) -> ndarray:
        return np.sqrt(self.norms)

    def candidates(self, profile: Histories, size: int) -> list[ndarray]:
        return [
            paths.select_top_paths(_get_basket(profile), table, scale, profile.excluded, size)[0]
            for table, scale in zip(self._tables, self._retrieval_scales, strict=True)
        ]

    def _sum_cosines(self, basket: Csr, candidates: Csr) -> ndarray:
        columns = []
        for table, norm in zip(self._tables, self.norms, strict=True):
            weights = np.stack([basket.weight, basket.weight / norm[basket.col]], 1)
            columns.append(paths.sum_paths(basket, weights, table, candidates))
            columns[-1][:, 1] *= norm[candidates.col]
        return np.hstack(columns)

    def features(self, profile: Histories, candidates: Csr) -> ndarray:
        basket, embedding = _get_basket(profile), self.embedding
        queries = normalize_rows(multiply_sparse_dense(basket, embedding.query_items))
        cosines = compute_sampled_dots(queries[:, None], embedding.items, candidates)
        columns = np.sinh(COSINE_SHARPNESS * cosines), self.staple_penalty[candidates.col, None]
        return np.hstack([self._sum_cosines(basket, candidates), *columns])

    def explain(self, profile: Histories, item: int) -> Terms:
        basket, embedding = _get_basket(profile), self.embedding
        one_per_row = Csr.from_columns(basket.col, basket.n_cols).with_weights(basket.weight)
        repeated = Csr.from_columns(np.full(len(basket.col), item), basket.n_cols)
        cosines = np.einsum("id,d->i", embedding.query_items[basket.col], embedding.items[item])
        columns = self._sum_cosines(one_per_row, repeated), cosines, np.zeros(len(cosines))
        return self.by_history_item(basket.col, np.column_stack(columns))

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        """A user who has chosen the two together may be one of the pair's few users."""
        if path.had is None or not any(has_entry(each, path.had, item) for each in self._tables):
            return None
        if was_chosen_together(self.log, history, path.had, item):
            return format_own_basket_reason(self.get_name(path.had))
        return f"Often chosen together with {self.get_name(path.had)}"


def find_own_baskets(log: InteractionLog, histories: Histories) -> Baskets:
    """Return the stored baskets of the users of `histories`. Their `user` is a row number."""
    ptr, order = log.events_by_user
    ptr, entries = gather_row_indices(ptr, histories.user)
    events = log.data.events[order[entries]]
    rows = np.arange(len(histories)).repeat(np.diff(ptr))
    return group_baskets(replace(events, user=rows), log.n_items)


def was_chosen_together(log: InteractionLog, history: Histories, first: int, second: int) -> bool:
    """Return whether one stored basket of the user has both items."""
    items = find_own_baskets(log, history).items
    return bool((np.bincount(items.row, np.isin(items.col, [first, second])) == 2).any())


def format_own_basket_reason(name: str) -> str:
    return f"You have chosen this together with {name} before"


class OwnBasketProfile(NamedTuple):
    histories: Histories
    pairs: Csr  # users -> the items of their stored baskets, weighted for retrieval
    values: ndarray  # (pairs, features)


@register_channel
@dataclass(frozen=True, eq=False)
class OwnBaskets(BasketChannel):
    """The user's own earlier baskets. It applies where items are repeatable.

    The features are the overlap of the given basket with the user's baskets that have the
    candidate, and the share of the given items that the user has chosen before.
    """

    name: ClassVar[str] = "own_baskets"
    description: ClassVar[str] = "the user's earlier baskets"

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        return super().settings_for(log, use_kg) if log.repeatable else None

    @property
    def feature_names(self) -> list[str]:
        return ["overlap", "repeat_share"]

    def profile(self, histories: Histories) -> OwnBasketProfile:
        given, own = _get_basket(histories), find_own_baskets(self.log, histories)
        items, row = own.items, own.user.repeat(own.items.degree)
        shared = np.bincount(items.row, given.find_entries(row, items.col) >= 0, items.n_rows)
        overlap = shared**2 / items.degree * _compute_basket_decay(self.log, own, OWN_HALF_LIFE)
        shape = len(histories), items.n_cols
        pairs = Csr.from_pairs(row, items.col, shape, overlap.repeat(items.degree))
        is_repeat = pairs.find_entries(given.row, given.col) >= 0
        repeat_share = np.bincount(given.row, is_repeat * given.weight, given.n_rows) + 0.1
        values = np.stack([pairs.weight, repeat_share.repeat(pairs.degree)], 1, dtype=np.float32)
        return OwnBasketProfile(histories, pairs, values)

    def candidates(self, profile: OwnBasketProfile, size: int) -> list[ndarray]:
        overlapping = profile.pairs.filter_entries(profile.pairs.weight > 0)
        return [select_top_entries(overlapping, profile.histories.excluded, size)[1]]

    def features(self, profile: OwnBasketProfile, candidates: Csr) -> ndarray:
        return look_up_pair_values(profile.pairs, profile.values, candidates)

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        items, given = find_own_baskets(self.log, history).items, _get_basket(history).col
        partners = items.select_rows(items.row[items.col == item]).col
        partners = partners[np.isin(partners, given) & (partners != item)]
        if not len(partners):
            return None
        return format_own_basket_reason(self.get_name(int(np.bincount(partners).argmax())))
