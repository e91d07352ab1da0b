"""Recency weightings of a history, and channels that follow paths from the latest events."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.channel import Channel, Settings, Terms
from recbole_kgil.scoring.clock import compute_decay
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.stored import stored_as

MIN_EVENT_WEIGHT = 1e-4


class RecencyOptions(ComponentOptions):
    """Each listed value is one weighting of the history. The first one retrieves candidates."""

    max_events: int = define_option(32, "latest events of a history that are used", ge=1)
    half_lives: list[float] = define_option(
        [], "decays by the time before the user's latest event, in horizons"
    )
    step_decays: list[float] = define_option([0.7, 0.95], "decay factors for each later event")
    single_steps: list[int] = define_option([0, 1], "events that count alone; 0 is the latest")


class RecentEvents(NamedTuple):
    """The latest events of some histories, under several weightings."""

    histories: Histories
    events: Csr  # with the first weighting
    weights: ndarray  # (events, weightings)

    def select_weighting(self, index: int) -> Csr:
        return self.events.with_weights(self.weights[:, index])


def build_recency_settings(log: InteractionLog) -> Settings:
    """Return the defaults of `RecencyOptions` for the task of `log`."""
    settings = RecencyOptions().model_dump(exclude={"candidate_ratio"})
    if log.task.has_global_cutoff:
        settings |= {"max_events": 256, "half_lives": [2, 1 / 4]}
        settings |= {"step_decays": [0.7], "single_steps": []}
    return settings


def list_weighting_names(settings: Settings) -> list[str]:
    """Return a name for each weighting, in the order of `RecentEvents.weights`."""
    keys = {"half_life": "half_lives", "decay": "step_decays", "step": "single_steps"}
    return [f"{name}_{value:g}" for name, key in keys.items() for value in settings[key]]


def damp_weights(weight: ndarray) -> ndarray:
    """Compress quantities or play counts, so that 1 stays 1."""
    return np.sqrt(np.log2(1 + weight))


def weight_recent_events(histories: Histories, settings: Settings, horizon: float) -> RecentEvents:
    """Apply each weighting of `settings` to the latest events of `histories`."""
    events = histories.events
    age = histories.age - histories.age[events.ptr[1:].repeat(events.degree) - 1]
    steps = events.count_later_entries()
    if not (keep := steps < settings["max_events"]).all():
        events, steps, age = events.filter_entries(keep), steps[keep], age[keep]
    quantity = damp_weights(events.weight)
    columns = [compute_decay(age, each * horizon) * quantity for each in settings["half_lives"]]
    columns += [compute_decay(steps, -1 / np.log2(decay)) for decay in settings["step_decays"]]
    columns += [steps == step for step in settings["single_steps"]]
    weights = np.stack(columns, 1, dtype=np.float32)
    weights[weights < MIN_EVENT_WEIGHT] = 0
    return RecentEvents(histories, events.with_weights(weights[:, 0]), weights)


@dataclass(frozen=True, eq=False)
class RecentNeighbours(Channel):
    """Sums item-to-item tables over the latest events, for each table and weighting.

    The first table retrieves candidates.
    """

    tables: dict[str, Csr] = stored_as("tables")

    @property
    def feature_names(self) -> list[str]:
        weightings = list_weighting_names(self.settings)
        return [f"{table}_{weighting}" for table in self.tables for weighting in weightings]

    @cached_property
    def _unit_scale(self) -> ndarray:
        return np.ones(self.log.n_items, np.float32)

    def profile(self, histories: Histories) -> RecentEvents:
        return weight_recent_events(histories, self.settings, self.log.horizon)

    def candidates(self, profile: RecentEvents, size: int) -> list[ndarray]:
        table, skipped = next(iter(self.tables.values())), profile.histories.non_candidates
        return [paths.select_top_paths(profile.events, table, self._unit_scale, skipped, size)[0]]

    def features(self, profile: RecentEvents, candidates: Csr) -> ndarray:
        (_, events, weights), tables = profile, self.tables.values()
        return np.hstack([paths.sum_paths(events, weights, t, candidates)[:, :-1] for t in tables])

    def explain(self, profile: RecentEvents, item: int) -> Terms:
        (_, events, weights), tables = profile, self.tables.values()
        terms = [paths.compute_path_terms(events, weights, t, item)[:, :-1] for t in tables]
        return self.by_history_item(events.col, np.hstack(terms))
