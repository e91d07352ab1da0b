"""User-based nearest neighbours, over all of their items and over their recent ones."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option, override_default
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.channel import Channel, Path, Settings, Terms, register_channel
from recbole_kgil.scoring.channels.similar_items import (
    NeighbourOptions,
    has_enough_shared_users,
    select_recent_pairs,
)
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

MAX_DEFAULT_USERS = 1 << 18  # with more, the neighbour search dominates the latency


class UserNeighbourOptions(NeighbourOptions):
    candidate_ratio: float = override_default(NeighbourOptions, "candidate_ratio", 0.5)
    neighbours: int = override_default(NeighbourOptions, "neighbours", 64)
    max_fan_out: int = override_default(NeighbourOptions, "max_fan_out", 512)
    half_life: float | None = define_option(None, "of the neighbours' items, in horizons", gt=0)


class NeighbourProfile(NamedTuple):
    histories: Histories
    users: Csr  # rows -> their neighbours, weighted by the cubed cosine
    weights: ndarray  # (entries of users, 2): the cosine and its cube


@register_channel
@dataclass(frozen=True, eq=False)
class SimilarUsers(Channel):
    """Sums the similarities of the nearest users who have the candidate."""

    name: ClassVar[str] = "similar_users"
    description: ClassVar[str] = "similar users"
    Options = UserNeighbourOptions

    item_weight: ndarray = stored_as("item_weight")
    user_norm: ndarray = stored_as("user_norm")
    recent_pairs: Csr | None = stored_as("lately")  # None is `log.by_user`

    @classmethod
    def is_default_for(cls, log: InteractionLog) -> bool:
        return not log.task.predicts_future and len(log.data.users) <= MAX_DEFAULT_USERS

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        return None if log.task.predicts_next_item else cls.get_default_settings()

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        item_weight = np.sqrt(1 / np.sqrt(log.item_degree + settings["shrink"])) * log.is_public
        user_norm = 1 / np.sqrt(log.user_degree + settings["shrink"])
        recent_pairs = None
        if settings["half_life"]:
            recent_pairs = select_recent_pairs(log, settings["half_life"])
            user_norm *= recent_pairs.degree > 0
        return cls(log, embedding, settings, item_weight, user_norm, recent_pairs)

    @property
    def feature_names(self) -> list[str]:
        return ["cosine", "cubed_cosine"]

    @property
    def _neighbour_items(self) -> Csr:
        return self.log.by_user if self.recent_pairs is None else self.recent_pairs

    def profile(self, histories: Histories) -> NeighbourProfile:
        items, settings, user_count = histories.positives, self.settings, len(self.user_norm)
        top = paths.select_top_paths(
            items.with_weights(self.item_weight[items.col]),
            self.log.by_item,
            self.user_norm,
            Csr.from_columns(histories.user, user_count),
            settings["neighbours"],
            settings["max_fan_out"],
        )
        nearest = Csr.from_padded(*top, user_count)
        query_norm = 1 / np.sqrt(items.degree.astype(np.float32) + settings["shrink"])
        cosine = nearest.weight * query_norm.repeat(nearest.degree)
        cube = cosine * cosine * cosine
        return NeighbourProfile(histories, nearest.with_weights(cube), np.stack([cosine, cube], 1))

    def candidates(self, profile: NeighbourProfile, size: int) -> list[ndarray]:
        skipped, max_fan_out = profile.histories.non_candidates, self.settings["max_fan_out"]
        items, _ = paths.select_top_paths(
            profile.users, self._neighbour_items, self.item_weight, skipped, size, max_fan_out
        )
        return [items]

    def features(self, profile: NeighbourProfile, candidates: Csr) -> ndarray:
        _, users, weights = profile
        return paths.sum_paths(users, weights, self._neighbour_items, candidates)[:, :2]

    def explain(self, profile: NeighbourProfile, item: int) -> Terms:
        """Attribute each neighbour's term to the items that they share, so that none is named."""
        (histories, users, weights), items = profile, profile.histories.positives.col
        by_user = paths.compute_path_terms(users, weights, self._neighbour_items, item)[:, :2]
        is_shared = self.log.by_user.find_entries(users.col[:, None], items) >= 0
        shares = is_shared * self.item_weight[items]
        shares /= shares.sum(1, keepdims=True)
        return self.by_history_item(
            histories.positives.col, np.einsum("uh,uf->hf", shares, by_user)
        )

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        if path.had is None or not has_enough_shared_users(self.log, history, path, item):
            return None
        return f"People who chose {self.get_name(path.had)} chose this too"


@register_channel
@dataclass(frozen=True, eq=False)
class RecentUsers(SimilarUsers):
    """Counts only the neighbours' recent items. A user who has long been idle is no neighbour."""

    name: ClassVar[str] = "recent_users"
    description: ClassVar[str] = "what similar users chose recently"

    @classmethod
    def is_default_for(cls, log: InteractionLog) -> bool:
        return len(log.data.users) <= MAX_DEFAULT_USERS

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        settings = cls.get_default_settings() | {"half_life": 0.5}
        return settings if log.task.has_global_cutoff else None
