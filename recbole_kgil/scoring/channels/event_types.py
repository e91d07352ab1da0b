"""Evidence from auxiliary event types, such as views and additions to a cart."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy import ndarray
from pydantic import PositiveFloat

from recbole_kgil.options.types import define_option, override_default
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.channel import Channel, Path, Settings, Terms, register_channel
from recbole_kgil.scoring.clock import compute_decay
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.cooccurrence import find_cooccurrences, has_entry, look_up_pair_values
from recbole_kgil.scoring.csr import Csr, build_row_pointers
from recbole_kgil.scoring.dense import select_top_entries
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog, limit_row_totals
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

MAX_TYPES = 6  # only the most frequent auxiliary types get features
MIN_OWN_COUNT = 1e-3  # a smaller decayed count is no evidence
CONVERSION_PRIOR_USERS = 10  # at the type's mean rate, added to each item's users
ITEM_STATISTICS = ("recent_share", "share", "conversion")


class AuxiliaryOptions(ComponentOptions):
    """How the auxiliary events of a history are weighted."""

    max_events: int = define_option(256, "latest auxiliary events that are used", ge=1)
    half_life: float = define_option(2.0, "of an event, in horizons", gt=0)
    step_half_life: float = define_option(4.0, "of an event, in later events", gt=0)


class AuxiliaryEvents(NamedTuple):
    """The latest auxiliary events of some histories."""

    histories: Histories
    events: Csr  # oldest first, weighted by the decay over `half_life`
    has_type: ndarray  # (events, types) bool
    age: ndarray  # (events,) in horizons
    step_weight: ndarray  # (events,) the decay over `step_half_life`


@dataclass(frozen=True, eq=False)
class AuxiliaryChannel(Channel):
    """A channel that applies where the log has auxiliary events."""

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if (event_type := log.data.events.event_type) is None:
            return None
        counts = np.bincount(event_type)[1:]
        frequent = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MAX_TYPES)]
        if not len(frequent):
            return None
        return cls.get_default_settings() | {"types": sorted((frequent + 1).tolist())}

    @property
    def type_names(self) -> list[str]:
        return [self.log.data.event_types[each - 1] for each in self.settings["types"]]

    def select_events(self, histories: Histories) -> AuxiliaryEvents:
        """Return the latest auxiliary events of `histories`, with their weights.

        Without a global cutoff, ages are measured from each user's latest auxiliary event.
        """
        events, types, age = histories.auxiliary, histories.auxiliary_type, histories.auxiliary_age
        if events is None or types is None or age is None:
            events, types, age = (
                Csr.create_empty(len(histories), self.log.n_items),
                *np.empty((2, 0)),
            )
        if not self.log.task.has_global_cutoff:
            age = age - age[events.ptr[1:].repeat(events.degree) - 1]
        steps, settings = events.count_later_entries(), self.settings
        keep = steps < settings["max_events"]
        age = age[keep] / self.log.horizon
        return AuxiliaryEvents(
            histories,
            events.filter_entries(keep).with_weights(compute_decay(age, settings["half_life"])),
            types[keep, None] == np.array(settings["types"]),
            age,
            compute_decay(steps[keep], settings["step_half_life"]),
        )


class OwnCounts(NamedTuple):
    histories: Histories
    pairs: Csr  # users -> their distinct items, weighted for retrieval
    values: ndarray  # (pairs, features)


@register_channel
@dataclass(frozen=True, eq=False)
class OwnEvents(AuxiliaryChannel):
    """The user's own events with the candidate, for each auxiliary type.

    The features are decayed counts, the recency in steps, and the share of the user's events.
    """

    name: ClassVar[str] = "own_events"
    description: ClassVar[str] = "the user's other events with this item, such as views"

    class Options(AuxiliaryOptions):
        candidate_ratio: float = override_default(AuxiliaryOptions, "candidate_ratio", 1.5)
        count_half_lives: list[PositiveFloat] = define_option(
            [1 / 8, 1 / 2, 2, 8], "of the counts, in horizons"
        )

    @property
    def feature_names(self) -> list[str]:
        counts = [f"count_{half_life:g}" for half_life in self.settings["count_half_lives"]]
        kinds = [*counts, "recency", "share"]
        return [f"{name}_{kind}" for name in self.type_names for kind in kinds]

    def profile(self, histories: Histories) -> OwnCounts:
        _, events, has_type, age, step_weight = self.select_events(histories)
        row, shape = events.row, (events.n_rows, events.n_cols)
        pairs = Csr.from_pairs(row, events.col, shape, events.weight + step_weight)
        pair = pairs.find_entries(row, events.col)
        decays = [compute_decay(age, each) for each in self.settings["count_half_lives"]]
        columns = []
        for mask in has_type.T:
            totals = np.bincount(row[mask], events.weight[mask], events.n_rows)
            for weight in *decays, step_weight, events.weight / (totals[row] + 1):
                columns.append(np.bincount(pair[mask], weight[mask], len(pairs.col)))
        values = np.stack(columns, 1).astype(np.float32)
        return OwnCounts(histories, pairs, values * (values > MIN_OWN_COUNT))

    def candidates(self, profile: OwnCounts, size: int) -> list[ndarray]:
        return [select_top_entries(profile.pairs, profile.histories.non_candidates, size)[1]]

    def features(self, profile: OwnCounts, candidates: Csr) -> ndarray:
        return look_up_pair_values(profile.pairs, profile.values, candidates)

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        _, events, has_type, _, _ = self.select_events(history)
        names = np.array(self.type_names)[has_type[events.col == item].any(0)]
        return f"You showed interest in this ({', '.join(names)})" if len(names) else None


def _build_pair_ages(log: InteractionLog, is_selected: ndarray, max_items: int) -> Csr:
    """Return users -> the latest `max_items` items of the selected events, with sorted columns.

    A weight is the age of the pair's latest event in horizons, or 0 without a global cutoff.
    """
    events, rows = log.data.events, np.flatnonzero(is_selected)[::-1]
    rows = rows[np.unique(events.user[rows] << 32 | events.item[rows], return_index=True)[1]]
    user, age = events.user[rows], np.zeros(len(rows))
    if events.time is not None and log.task.has_global_cutoff:
        time = events.time[rows]
        age = np.where(log.is_future(time), np.inf, log.compute_ages(time)) / log.horizon
    ptr = build_row_pointers(np.bincount(user, minlength=len(log.data.users)))
    pairs = Csr.from_arrays(ptr, events.item[rows], age, log.n_items)
    excess = np.flatnonzero(pairs.degree[user] > max_items)
    excess = excess[np.lexsort((-rows[excess], user[excess]))]
    keep = np.ones(len(rows), bool)
    keep[excess] = np.arange(len(excess)) - np.searchsorted(user[excess], user[excess]) < max_items
    return pairs.filter_entries(keep)


def _compute_item_statistics(log: InteractionLog, pairs: Csr, half_life: float) -> list[ndarray]:
    """Return the columns `ITEM_STATISTICS` for one type. They are 0 for an item with few users."""
    user_counts, columns = np.bincount(pairs.col, minlength=log.n_items), []
    for each in half_life / 8, half_life:
        weights = limit_row_totals(pairs.with_weights(compute_decay(pairs.weight, each))).weight
        columns.append(np.bincount(pairs.col, weights, log.n_items) / max(weights.sum(), 1e-30))
    is_converted = log.by_user.find_entries(pairs.row, pairs.col) >= 0
    mean_rate = (is_converted.sum() + 1) / (len(is_converted) + 2)
    conversions = np.bincount(pairs.col, is_converted, log.n_items)
    prior = CONVERSION_PRIOR_USERS
    columns.append(np.log((conversions / mean_rate + prior) / (user_counts + prior)))
    return [column * (user_counts >= log.min_users) for column in columns]


def _find_user_cooccurrences(log: InteractionLog, sources: Csr, targets: Csr, k: int) -> Csr:
    """Return cosines between the items of `sources` and of `targets`, over their users."""
    source_norm, target_norm = (
        (np.bincount(each.col, minlength=log.n_items) + 2.0) ** -0.5 for each in (sources, targets)
    )
    sources = sources.with_weights(((sources.degree + 2.0) ** -0.5).repeat(sources.degree))
    users = np.arange(sources.n_rows)
    return find_cooccurrences(log, sources, targets, users, (source_norm, target_norm), k)


@register_channel
@dataclass(frozen=True, eq=False)
class EventTypes(AuxiliaryChannel):
    """What other users' auxiliary events say about the candidate.

    Attributes:
        statistics: (items, types * 3) each type's trend at two half-lives, and the logarithm of
            its conversion rate over the mean rate.
        to_target: By type number, items with that type -> the same users' target items.
        to_any: items -> items with the same users, whatever the types. It retrieves candidates.
    """

    name: ClassVar[str] = "event_types"
    description: ClassVar[str] = "other people's events, such as views"

    class Options(AuxiliaryOptions):
        neighbours: int = define_option(48, "co-occurring items kept per item", ge=1, le=4096)
        max_items: int = define_option(128, "latest items of a user in each table", ge=1)

    statistics: ndarray = stored_as("statistics")
    to_target: dict[str, Csr] = stored_as("to_target")
    to_any: Csr = stored_as("to_any")

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        events, k, max_items = log.data.events, settings["neighbours"], settings["max_items"]
        event_type, is_positive = events.get_column("event_type"), events.positive_mask
        targets, columns, to_target = _build_pair_ages(log, is_positive, max_items), [], {}
        for each in settings["types"]:
            pairs = _build_pair_ages(log, event_type == each, max_items)
            columns += _compute_item_statistics(log, pairs, settings["half_life"])
            to_target[str(each)] = _find_user_cooccurrences(log, pairs, targets, k)
        pairs = _build_pair_ages(log, is_positive | (event_type > 0), max_items)
        to_any = _find_user_cooccurrences(log, pairs, pairs, k)
        statistics = np.stack(columns, 1, dtype=np.float32)
        return cls(log, embedding, settings, statistics, to_target, to_any)

    @property
    def feature_names(self) -> list[str]:
        statistics = [f"{name}_{kind}" for name in self.type_names for kind in ITEM_STATISTICS]
        to_target = [f"{name}_to_target" for name in self.type_names]
        return [*statistics, *to_target, "any_by_time", "any_by_steps"]

    @cached_property
    def _retrieval_scale(self) -> ndarray:
        return np.sqrt(self.log.item_degree + np.float32(0.1))

    def profile(self, histories: Histories) -> AuxiliaryEvents:
        return self.select_events(histories)

    def candidates(self, profile: AuxiliaryEvents, size: int) -> list[ndarray]:
        events = profile.events.with_weights(profile.events.weight + profile.step_weight)
        skipped = profile.histories.non_candidates
        return [
            paths.select_top_paths(events, self.to_any, self._retrieval_scale, skipped, size)[0]
        ]

    def _list_weighted_tables(self, profile: AuxiliaryEvents) -> list[tuple[ndarray, Csr]]:
        by_type = profile.has_type * profile.events.weight[:, None]
        tables = [
            (by_type[:, [index]], self.to_target[str(each)])
            for index, each in enumerate(self.settings["types"])
        ]
        return [*tables, (np.stack([profile.events.weight, profile.step_weight], 1), self.to_any)]

    def features(self, profile: AuxiliaryEvents, candidates: Csr) -> ndarray:
        sums = [
            paths.sum_paths(profile.events, weights, table, candidates)[:, :-1]
            for weights, table in self._list_weighted_tables(profile)
        ]
        return np.hstack([self.statistics[candidates.col], *sums])

    def explain(self, profile: AuxiliaryEvents, item: int) -> Terms:
        events, width = profile.events, self.statistics.shape[1]
        terms = np.hstack(
            [
                paths.compute_path_terms(events, weights, table, item)[:, :-1]
                for weights, table in self._list_weighted_tables(profile)
            ]
        )
        values = np.pad(terms, ((0, 1), (width, 0)))
        values[-1, :width] = self.statistics[item]
        by_item = self.by_history_item(events.col, terms)
        return Terms([*by_item.paths, Path(self.part)], values)

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        """A user who has the item may be one of the pair's few users, and gets no sentence."""
        own_items = (
            each.col for each in (history.positives, history.auxiliary) if each is not None
        )
        if path.had is None or any(item in items for items in own_items):
            return None
        if not any(
            has_entry(table, path.had, item) for table in (self.to_any, *self.to_target.values())
        ):
            return None
        return f"People who showed interest in {self.get_name(path.had)} did so in this too"
