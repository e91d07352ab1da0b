"""Transitions between attributes: which kind of item follows which."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.channel import Path, Settings, Terms, register_channel
from recbole_kgil.scoring.channels.attribute_matches import AttributeMatches
from recbole_kgil.scoring.channels.attributes import stack_powers
from recbole_kgil.scoring.channels.recency import (
    RecencyOptions,
    build_recency_settings,
    weight_recent_events,
)
from recbole_kgil.scoring.channels.transitions import TransitionCounter
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

POWERS = {"plain": [1.0, 0, 0, 0, 1], "rare": [1, -0.5, 0, 0, 1]}
ITEM_TRANSITIONS = 256  # kept for each item


@register_channel
@dataclass(frozen=True, eq=False)
class AttributeTransitions(AttributeMatches):
    """Matches a candidate's attributes with the successors of the latest items' attributes."""

    name: ClassVar[str] = "attribute_transitions"
    description: ClassVar[str] = "the kind of item that people choose next"

    class Options(RecencyOptions):
        window: int = define_option(2, "maximum steps of a transition", ge=1, le=256)
        half_life: float | None = define_option(None, "of transitions, in horizons", gt=0)
        neighbours: int = define_option(32, "successors kept for each attribute", ge=1, le=4096)
        shrink: float = define_option(4.0, "added to each attribute's user count", gt=0)

    successors: Csr = stored_as("following")  # nodes -> nodes

    @classmethod
    def is_default_for(cls, log: InteractionLog) -> bool:
        return False

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        if not use_kg or not log.task.predicts_future:
            return None
        settings = {
            "half_life": 2.0 if log.task.has_global_cutoff else None,
            "powers": stack_powers(POWERS),
            "factors": np.ones((2, 1, len(POWERS)), np.float32),
        }
        return cls.get_default_settings() | build_recency_settings(log) | settings

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        index, k = log.facts, settings["neighbours"]
        counter = TransitionCounter(log, settings["half_life"])
        counts = counter.count_transitions(settings["window"], 1, ITEM_TRANSITIONS, None)
        norm = 1 / np.sqrt(index.sizes[:, 1] + settings["shrink"])
        empty = Csr.create_empty(log.n_items, len(norm))
        top = paths.select_top_paths(counts, index.of_items, norm, empty, k)
        item_successors, scale = Csr.from_padded(*top, len(norm)), np.ones(len(norm))
        successors = paths.find_neighbours(index.members, item_successors, scale, k, log.threads)
        successors = successors.with_weights(successors.weight * norm.repeat(successors.degree))
        return cls(log, embedding, settings, successors)

    @property
    def feature_names(self) -> list[str]:
        return [*POWERS]

    def profile(self, histories: Histories) -> Csr:
        """Return the strongest attributes of the latest items."""
        events = weight_recent_events(histories, self.settings, self.log.horizon).events
        index, k = self.log.facts, self.settings["neighbours"]
        empty = Csr.create_empty(len(histories), len(index.rarity))
        top = paths.select_top_paths(events, index.of_items, index.rarity**0.25, empty, k)
        return Csr.from_padded(*top, len(index.rarity))

    def features(self, profile: Csr, candidates: Csr) -> ndarray:
        index = self.log.facts
        return index.sum_matches(profile, self.successors, candidates, self.match_weights, False)

    def explain(self, profile: Csr, item: int) -> Terms:
        index = self.log.facts
        terms = index.compute_match_terms(profile, self.successors, item, self.match_weights, False)
        entries = index.of_items.get_row_slice(item)
        nodes, relations = index.of_items.col[entries].tolist(), index.relation[entries].tolist()
        ends = zip(nodes, relations, strict=True)
        return Terms([Path(self.part, entity=node, relation=via) for node, via in ends], terms)
