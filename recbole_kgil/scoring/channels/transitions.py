"""Sequential transitions: which item follows which."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.channel import Path, Settings, register_channel
from recbole_kgil.scoring.channels.recency import (
    RecencyOptions,
    RecentNeighbours,
    build_recency_settings,
)
from recbole_kgil.scoring.channels.similar_items import LARGE_LOG_SETTINGS
from recbole_kgil.scoring.clock import compute_decay
from recbole_kgil.scoring.csr import Csr, build_row_pointers, group_indices
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog, limit_row_totals
from recbole_kgil.scoring.parallel import map_blocks
from recbole_kgil.scoring.rankers.vectors import VectorRanker

EVENTS_PER_BLOCK = 1 << 16
MAX_USERS_PER_REASON = 256  # of those who have both items, whose order is checked


class TransitionCounter:
    """Counts item-to-item transitions in blocks of source items, in bounded memory.

    A transition over n steps weighs 1 / n. The events of one user and item weigh at most 1 in all.
    """

    def __init__(self, log: InteractionLog, half_life: float | None) -> None:
        events = log.all_user_histories.events
        weight, min_weight = np.ones(len(events.col), np.float32), 0.0
        if half_life is not None:
            weight = compute_decay(log.event_ages, half_life * log.horizon)
            min_weight = log.compute_min_decay(half_life * log.horizon)
        is_recent = weight > min_weight
        if len(events.col) > len(log.by_user.col):
            pair_totals = np.bincount(log.event_pairs, weight).astype(np.float32)
            weight /= np.maximum(pair_totals, 1)[log.event_pairs]
        self.log = log
        self.events = limit_row_totals(events.with_weights(weight).filter_entries(is_recent))
        self.item_ptr, self.item_events = group_indices(self.events.col, log.n_items)
        index, degree = np.arange(len(self.events.col), dtype=np.int32), self.events.degree
        self.earlier_count = index - self.events.ptr[:-1].astype(np.int32).repeat(degree)
        self.later_count = degree.astype(np.int32).repeat(degree) - 1 - self.earlier_count

    def _compute_norm(self, neighbour_count: ndarray, window: int, shrink: float | None) -> ndarray:
        """Return 1 / sqrt(each item's total transition weight + shrink); 1 if shrink is None."""
        if shrink is None:
            return np.ones(self.log.n_items, np.float32)
        harmonic = np.append(0, np.cumsum(1 / np.arange(1, window + 1))).astype(np.float32)
        weights = self.events.weight * harmonic[np.minimum(neighbour_count, window)]
        totals = np.bincount(self.events.col, weights, self.log.n_items)
        return (1 / np.sqrt(totals + shrink)).astype(np.float32)

    def count_transitions(self, window: int, direction: int, k: int, shrink: float | None) -> Csr:
        """Return each item's k strongest successors (direction 1) or predecessors (-1).

        Args:
            window: The maximum number of steps.
            direction: 1 or -1.
            k: The number of entries that each row keeps.
            shrink: Normalise by the totals of both items plus this; None leaves plain counts.
        """
        log, events = self.log, self.events
        ahead, behind = (self.later_count, self.earlier_count)[::direction]
        source_norm = self._compute_norm(ahead, window, shrink) * log.is_public
        target_norm = self._compute_norm(behind, window, shrink)
        cuts = np.searchsorted(self.item_ptr, np.arange(0, len(events.col), EVENTS_PER_BLOCK))
        cuts = np.unique([0, *np.minimum(cuts, log.n_items), log.n_items])

        def count_block(block: slice) -> Csr:
            start, stop = cuts[block.start], cuts[block.stop]
            sources = self.item_events[self.item_ptr[start] : self.item_ptr[stop]]
            counts = np.minimum(ahead[sources], window)
            ptr = build_row_pointers(counts)
            steps = np.arange(1, ptr[-1] + 1) - ptr[:-1].repeat(counts)
            source = sources.repeat(counts)
            target = source + direction * steps
            weight = np.minimum(events.weight[source], events.weight[target]) / steps
            item_ptr = ptr[self.item_ptr[start : stop + 1] - self.item_ptr[start]]
            transitions = Csr.from_arrays(item_ptr, events.col[target], weight, log.n_items)
            rows = Csr.from_columns(np.arange(stop - start), stop - start)
            top = paths.select_top_paths(
                rows.with_weights(source_norm[start:stop]),
                transitions,
                target_norm,
                Csr.from_columns(np.arange(start, stop), log.n_items),
                k,
                max(len(weight), 1),
            )
            return Csr.from_padded(*top, log.n_items)

        return paths.stack_rows(map_blocks(count_block, len(cuts) - 1, 1, log.threads))


@register_channel
@dataclass(frozen=True, eq=False)
class Transitions(RecentNeighbours):
    """Tables of the items that come after and before an item, within a window of events."""

    name: ClassVar[str] = "transitions"
    description: ClassVar[str] = "what people choose next"

    class Options(RecencyOptions):
        window: int = define_option(10, "maximum steps of a transition", ge=1, le=256)
        neighbours: int = define_option(128, "transitions kept for each item", ge=1, le=4096)
        shrink: float = define_option(4.0, "added to each item's total weight", gt=0)
        half_life: float | None = define_option(None, "of transitions, in horizons", gt=0)
        extra_tables: bool = define_option(True, "add direct successors and two-hop transitions")

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if not log.task.predicts_future:
            return None
        settings = cls.get_default_settings() | build_recency_settings(log)
        if log.task.has_global_cutoff:
            settings |= {"window": 5, "half_life": 2.0, "extra_tables": False}
        if log.is_large:
            settings["neighbours"] = LARGE_LOG_SETTINGS["neighbours"]
        return settings

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        counter = TransitionCounter(log, settings["half_life"])
        window, k, shrink = settings["window"], settings["neighbours"], settings["shrink"]
        after = counter.count_transitions(window, 1, k, shrink)
        tables = {"after": after, "before": counter.count_transitions(window, -1, k, shrink)}
        if settings["extra_tables"]:
            tables["next"] = counter.count_transitions(1, 1, k, shrink)
            scale = np.ones(log.n_items)
            tables["two_moves"] = paths.find_neighbours(after, after, scale, k, log.threads, k)
        return cls(log, embedding, settings, tables)

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        if path.had is None:
            return None
        log = self.log
        users = log.find_shared_users(path.had, item, history.user[0])[:MAX_USERS_PER_REASON]
        events = log.all_user_histories.events.select_rows(users)
        row, index = events.row, np.arange(len(events.col))
        first_source, last_target = np.zeros((2, len(users)), np.int64)
        is_source, is_target = events.col == path.had, events.col == item
        first_source[row[is_source][::-1]] = index[is_source][::-1]
        last_target[row[is_target]] = index[is_target]
        if np.count_nonzero(first_source < last_target) < log.min_users:
            return None
        return f"Often chosen after {self.get_name(path.had)}"
