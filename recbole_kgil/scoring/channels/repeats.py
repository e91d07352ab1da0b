"""Repeat consumption: the user's own items, and how regularly they recur."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option, override_default
from recbole_kgil.scoring.channel import Channel, Path, Settings, register_channel
from recbole_kgil.scoring.channels.recency import damp_weights
from recbole_kgil.scoring.clock import (
    SECONDS_PER_DAY,
    compute_decay,
    format_frequency,
    is_unix_time,
)
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

MIN_HABIT_DAYS = 4  # distinct days on which an item was chosen, for a frequency to be named
MAX_GAP_RATIO = 2.0  # between the median gap of a habit and most other gaps


class RepeatProfile(NamedTuple):
    positives: Csr
    values: ndarray  # (entries of positives, features)


@register_channel
@dataclass(frozen=True, eq=False)
class Repeats(Channel):
    """The user's decayed counts and quantities, whether the item is due, and its repeat rate."""

    name: ClassVar[str] = "repeats"
    description: ClassVar[str] = "how often and how recently the user chose this item"

    class Options(ComponentOptions):
        candidate_ratio: float = override_default(ComponentOptions, "candidate_ratio", 2.0)
        by_steps: bool = define_option(False, "measure ages in events instead of horizons")
        half_lives: list[float] = define_option(
            [1 / 4, 1, 4, 16], "of the user's own counts, ascending", min_length=3
        )

    repeat_rate: ndarray = stored_as("repeat_rate")  # (items,)

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if not log.repeatable or not log.task.predicts_future:
            return None
        if log.task.predicts_next_item:
            return cls.get_default_settings() | {"by_steps": True, "half_lives": [1, 4, 16, 64]}
        return cls.get_default_settings()

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        is_repeated = np.bincount(log.event_pairs, minlength=len(log.by_user.col)) > 1
        repeat_users = np.bincount(log.by_user.col, is_repeated, log.n_items)
        odds = (repeat_users + 1) / (log.item_degree - repeat_users + 4)
        return cls(log, embedding, settings, odds.astype(np.float32))

    @property
    def feature_names(self) -> list[str]:
        counts = [f"count_{half_life:g}" for half_life in self.settings["half_lives"]]
        return [*counts, "quantity", "visit_share", "due", "repeat_rate"]

    def profile(self, histories: Histories) -> RepeatProfile:
        positives, events, by_steps = (
            histories.positives,
            histories.events,
            self.settings["by_steps"],
        )
        unit = 1 if by_steps else self.log.horizon
        half_lives = [unit * each for each in self.settings["half_lives"]]
        age = events.count_later_entries() + 1.0 if by_steps else histories.age
        row, pair_count = events.row, len(positives.col)
        pair = positives.find_entries(row, events.col)
        counts = [np.bincount(pair, compute_decay(age, each), pair_count) for each in half_lives]
        slow_decay = compute_decay(age, half_lives[2])
        quantity = np.bincount(pair, slow_decay * damp_weights(events.weight) ** 2, pair_count)
        starts_visit = (np.diff(age, prepend=np.inf) != 0) | (np.diff(row, prepend=-1) != 0)
        visits = np.bincount(row, slow_decay * starts_visit, positives.n_rows)
        first_age, latest_age = np.zeros((2, pair_count))
        first_age[pair[::-1]], latest_age[pair] = age[::-1], age
        gap = (first_age - latest_age) / np.maximum(np.bincount(pair, minlength=pair_count) - 1, 1)
        elapsed_gaps = (latest_age + half_lives[1] / 2) / np.maximum(gap, 1e-30)
        due = np.exp(-(np.log(elapsed_gaps) ** 2)) * (gap > 0)
        visit_share = counts[2] / (visits[positives.row] + 0.5)
        columns = [*counts, quantity, visit_share, due, self.repeat_rate[positives.col]]
        values = np.stack(columns, 1, dtype=np.float32)
        return RepeatProfile(positives, values * (values > 1e-3))

    def candidates(self, profile: RepeatProfile, size: int) -> list[ndarray]:
        positives, row = profile.positives, profile.positives.row
        order = np.lexsort((-profile.values[:, 2], row))
        rank = np.arange(len(order)) - positives.ptr[row]
        lists, keep = np.zeros((positives.n_rows, size), np.int32), rank < size
        lists[row[keep], rank[keep]] = positives.col[order[keep]]
        return [lists]

    def features(self, profile: RepeatProfile, candidates: Csr) -> ndarray:
        entries = profile.positives.find_entries(candidates.row, candidates.col)
        return np.pad(profile.values, ((0, 1), (0, 0)))[entries]

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        """Name a frequency only for a habit that is regular and still going on."""
        if not self.settings["by_steps"] and is_unix_time(self.log.now):
            days = np.unique(history.age[history.events.col == item] // SECONDS_PER_DAY)
            if len(days) >= MIN_HABIT_DAYS:
                gaps = np.diff(days)
                median = np.median(gaps)
                is_regular = np.abs(np.log(gaps / median)) <= np.log(MAX_GAP_RATIO)
                if is_regular.mean() >= 2 / 3 and days[0] <= MAX_GAP_RATIO * median:
                    return f"You choose this about {format_frequency(median * SECONDS_PER_DAY)}"
        return "You have chosen this before"
