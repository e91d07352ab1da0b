"""The embedding's similarity between a candidate and the user's latest items."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option, override_default
from recbole_kgil.scoring.channel import Channel, Path, Settings, Terms, register_channel
from recbole_kgil.scoring.channels.recency import (
    RecencyOptions,
    RecentEvents,
    build_recency_settings,
    list_weighting_names,
    weight_recent_events,
)
from recbole_kgil.scoring.clock import is_unix_time
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import (
    InnerProductSearch,
    compute_sampled_dots,
    multiply_sparse_dense,
    normalize_rows,
)
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.retriever import MAX_SEARCHED_ITEMS


class TasteProfile(NamedTuple):
    recent: RecentEvents
    vectors: ndarray  # (users, weightings, d)


@register_channel
@dataclass(frozen=True, eq=False)
class RecentTaste(Channel):
    """For each recency weighting, exp(sharpness * the cosine with the mean item vector) - 1."""

    name: ClassVar[str] = "recent_taste"
    description: ClassVar[str] = "the match with the vectors of the user's latest items"

    class Options(RecencyOptions):
        candidate_ratio: float = override_default(RecencyOptions, "candidate_ratio", 0.5)
        sharpness: float = define_option(5.0, "inverse temperature of the cosine", gt=0, le=50)

    @classmethod
    def is_default_for(cls, log: InteractionLog) -> bool:
        """It helps where the order of events matters more than their dates."""
        return log.task.predicts_next_item or not is_unix_time(log.now)

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if not log.task.predicts_future:
            return None
        return cls.get_default_settings() | build_recency_settings(log)

    @property
    def feature_names(self) -> list[str]:
        return list_weighting_names(self.settings)

    def profile(self, histories: Histories) -> TasteProfile:
        recent = weight_recent_events(histories, self.settings, self.log.horizon)
        weightings = map(recent.select_weighting, range(recent.weights.shape[1]))
        sums = [multiply_sparse_dense(events, self.embedding.query_items) for events in weightings]
        return TasteProfile(recent, np.stack([*map(normalize_rows, sums)], 1))

    @cached_property
    def _search(self) -> InnerProductSearch:
        return self.embedding.build_search(self.log.warm_items, MAX_SEARCHED_ITEMS)

    def candidates(self, profile: TasteProfile, size: int) -> list[ndarray]:
        queries = profile.vectors[:, 0] * np.float32(2 * self.settings["sharpness"])
        return [self._search(queries, profile.recent.histories.non_candidates, size)[1]]

    def features(self, profile: TasteProfile, candidates: Csr) -> ndarray:
        cosines = compute_sampled_dots(profile.vectors, self.embedding.items, candidates)
        return np.exp(np.maximum(cosines, 0) * np.float32(self.settings["sharpness"])) - 1

    def explain(self, profile: TasteProfile, item: int) -> Terms:
        """Divide each feature among the events by their own cosines with `item`."""
        (_, events, weights), embedding = profile.recent, self.embedding
        cosines = np.einsum("id,d->i", embedding.query_items[events.col], embedding.items[item])
        return self.by_history_item(events.col, weights * np.maximum(cosines, 0)[:, None])

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        return None if path.had is None else super().reason(history, path, item)
