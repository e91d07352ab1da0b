"""Evidence from item vectors: the user's own embeddings, or those of the items' text."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy import ndarray

from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.options.types import define_option
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.channel import Channel, Path, Settings, Terms, register_channel
from recbole_kgil.scoring.channels.recency import (
    RecencyOptions,
    RecentEvents,
    build_recency_settings,
    list_weighting_names,
    weight_recent_events,
)
from recbole_kgil.scoring.cooccurrence import has_entry
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import (
    InnerProductSearch,
    compute_sampled_dots,
    multiply_sparse_dense,
    normalize_rows,
    pad_rows,
)
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.parallel import map_blocks
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

MAX_FITTED_ITEMS = 1 << 15  # a larger catalogue is sampled to fit the projection
MAX_PARTITION_SIZE = 20_000  # the neighbour search is exact up to this many items
MIN_VARIANCE_SHARE = 1e-6  # of the first component's; a weaker component is rounding noise
ROWS_PER_BLOCK = 2048
USERS_PER_BLOCK = 1 << 17
MIN_REASON_COSINE = 0.4
CONTEXT_FEATURES = ("vector_to_context", "context_to_vector", "context_to_context")


def fit_projection(raw: ndarray, max_dimensions: int, whitening: float) -> tuple[ndarray, ndarray]:
    """Return the mean (d,) of the non-zero rows at unit length, and a projection (d, components).

    The projection keeps the principal components, each divided by its standard deviation to the
    power `whitening`.
    """
    rows = np.flatnonzero(raw.any(1))
    sample = normalize_rows(raw[rows[:: len(rows) // MAX_FITTED_ITEMS + 1]].astype(np.float64))
    mean = sample.mean(0)
    variances, directions = np.linalg.eigh((sample - mean).T @ (sample - mean) / len(sample))
    variances, directions = (
        variances[::-1][:max_dimensions],
        directions[:, ::-1][:, :max_dimensions],
    )
    is_signal = variances > max(MIN_VARIANCE_SHARE * variances[0], 1e-10)
    scales = np.where(is_signal, variances, 1) ** (-whitening / 2) * is_signal
    return mean.astype(np.float32), (directions * scales).astype(np.float32)


def project_vectors(raw: ndarray, mean: ndarray, projection: ndarray) -> ndarray:
    """Return the centred and projected rows at unit length. A zero row stays zero."""
    blocks = np.split(raw, range(MAX_FITTED_ITEMS, len(raw), MAX_FITTED_ITEMS))
    centred = ((normalize_rows(block) - mean) * block.any(1, keepdims=True) for block in blocks)
    return np.concatenate([normalize_rows(block @ projection) for block in centred], dtype="f")


def partition_items(vectors: ndarray, items: ndarray, axis: int = 0) -> list[ndarray]:
    """Split `items` at the median of successive components, down to `MAX_PARTITION_SIZE`."""
    if len(items) <= MAX_PARTITION_SIZE:
        return [items]
    order = np.argsort(vectors[items, axis % vectors.shape[1]], kind="stable")
    halves = np.array_split(items[order], 2)
    return [part for half in halves for part in partition_items(vectors, half, axis + 1)]


def find_nearest_items(vectors: ndarray, k: int, threads: int | None) -> Csr:
    """Return each item's k nearest items in its partition, with their positive cosines."""
    item_count = len(vectors)
    ids, cosines = np.zeros((item_count, k), np.int32), np.zeros((item_count, k), np.float32)

    def search_partition(items: ndarray) -> None:
        search = InnerProductSearch(vectors[items], np.zeros(len(items)), np.ones(len(items), bool))

        def search_block(block: slice) -> None:
            itself = Csr.from_columns(np.arange(block.start, block.stop), len(items))
            scores, indices = search(vectors[items[block]], itself, k)
            cosines[items[block]], ids[items[block]] = scores, items[indices]

        map_blocks(search_block, len(items), ROWS_PER_BLOCK, threads)

    for items in partition_items(vectors, np.flatnonzero(vectors.any(1))):
        if len(items):
            search_partition(items)
    return Csr.from_padded(ids, cosines, item_count)


def compute_context_vectors(log: InteractionLog, vectors: ndarray) -> ndarray:
    """Return each item's vector plus one unit vector for each of its users, at unit length.

    A user's vector is the mean of their items'. Items with few users neither give nor take any.
    """
    sums, by_user = vectors.copy(), log.by_user
    for start in range(0, by_user.n_rows, USERS_PER_BLOCK):
        block = by_user.slice_rows(slice(start, min(start + USERS_PER_BLOCK, by_user.n_rows)))
        block = block.filter_entries(log.is_public[block.col])
        user_vectors = normalize_rows(multiply_sparse_dense(block, vectors))
        sums += multiply_sparse_dense(block.transpose(), user_vectors)
    return normalize_rows(sums)


class VectorSpace(NamedTuple):
    """The tables that do not depend on events."""

    mean: ndarray
    projection: ndarray
    vectors: ndarray
    neighbours: Csr


def _build_space(
    log: InteractionLog, mean: ndarray, projection: ndarray, settings: Settings
) -> VectorSpace:
    raw = log.data.knowledge.item_vectors
    assert raw is not None
    vectors = pad_rows(project_vectors(raw, mean, projection), log.n_items)
    nearest = find_nearest_items(vectors, settings["neighbours"], log.threads)
    weights = np.exp(settings["sharpness"] * (nearest.weight - 1))
    return VectorSpace(mean, projection, vectors, nearest.with_weights(weights))


# The folds of one training share their `Knowledge`, and so one neighbour search.
_fitted_spaces: WeakKeyDictionary[Knowledge, tuple[Settings, VectorSpace]] = WeakKeyDictionary()


class VectorProfile(NamedTuple):
    recent: RecentEvents
    vectors: ndarray  # (users, weightings + 1, d); the last is the mean of the context vectors


@register_channel
@dataclass(frozen=True, eq=False)
class ItemVectors(Channel):
    """Signed cosines between a candidate's vector and each weighting of the history.

    Attributes:
        mean, projection: See `fit_projection`. They are fitted in training, and kept by updates.
        vectors: (items, d) unit rows, or zero for an item without a vector.
        neighbours: items -> nearest items, weighted exp(sharpness * (cosine - 1)).
        contexts: (items, d) see `compute_context_vectors`.
    """

    name: ClassVar[str] = "item_vectors"
    description: ClassVar[str] = "the similarity of the items' own vectors or text"

    class Options(RecencyOptions):
        dimensions: int = define_option(128, "principal components that are kept", ge=1, le=512)
        whitening: float = define_option(0.5, "0 keeps the variances; 1 equalises them", ge=0, le=1)
        neighbours: int = define_option(64, "nearest items kept per item", ge=1, le=1024)
        sharpness: float = define_option(5.0, "inverse temperature of the cosine", gt=0, le=50)

    mean: ndarray = stored_as("mean")
    projection: ndarray = stored_as("projection")
    vectors: ndarray = stored_as("vectors")
    neighbours: Csr = stored_as("neighbours")
    contexts: ndarray = stored_as("contexts")

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        raw = log.data.knowledge.item_vectors
        if raw is None or np.count_nonzero(raw.any(1)) < 2:
            return None
        settings = cls.get_default_settings() | build_recency_settings(log)
        if not log.task.predicts_future:
            settings |= {"max_events": 256, "step_decays": [0.999], "single_steps": []}
        return settings

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        knowledge = log.data.knowledge
        assert knowledge.item_vectors is not None
        if knowledge not in _fitted_spaces or _fitted_spaces[knowledge][0] != settings:
            shape = settings["dimensions"], settings["whitening"]
            space = _build_space(log, *fit_projection(knowledge.item_vectors, *shape), settings)
            _fitted_spaces[knowledge] = settings, space
        space = _fitted_spaces[knowledge][1]
        return cls(log, embedding, settings, *space, compute_context_vectors(log, space.vectors))

    def update(self, log: InteractionLog, embedding: VectorRanker) -> Self:
        """Keep the projection, and search for neighbours again only if a vector has changed."""
        space = VectorSpace(self.mean, self.projection, self.vectors, self.neighbours)
        old, new = (np.asarray(each.data.knowledge.item_vectors) for each in (self.log, log))
        if log.n_items != self.log.n_items or not np.array_equal(old, new):
            space = _build_space(log, self.mean, self.projection, self.settings)
        contexts = compute_context_vectors(log, space.vectors)
        return replace(self, log=log, embedding=embedding, contexts=contexts, **space._asdict())

    @property
    def feature_names(self) -> list[str]:
        weightings = list_weighting_names(self.settings)
        names = [f"{kind}_{each}" for kind in ("cosine", "neighbours") for each in weightings]
        return [*names, *CONTEXT_FEATURES]

    @property
    def item_embeddings(self) -> ndarray:
        return self.vectors

    @cached_property
    def _retrieval_scales(self) -> list[ndarray]:
        """Warm and new items are retrieved separately."""
        scale = (self.log.item_degree + np.float32(1)) ** np.float32(0.25)
        return [scale * mask for mask in (self.log.warm_items, self.log.new_items) if mask.any()]

    def profile(self, histories: Histories) -> VectorProfile:
        recent = weight_recent_events(histories, self.settings, self.log.horizon)
        weightings = map(recent.select_weighting, range(recent.weights.shape[1]))
        sums = [multiply_sparse_dense(events, self.vectors) for events in weightings]
        sums.append(multiply_sparse_dense(recent.events, self.contexts))
        return VectorProfile(recent, np.stack([*map(normalize_rows, sums)], 1))

    def candidates(self, profile: VectorProfile, size: int) -> list[ndarray]:
        events, skipped = profile.recent.events, profile.recent.histories.non_candidates
        return [
            paths.select_top_paths(events, self.neighbours, scale, skipped, count)[0]
            for scale, count in zip(self._retrieval_scales, (size, size // 4 + 1), strict=False)
        ]

    def features(self, profile: VectorProfile, candidates: Csr) -> ndarray:
        (_, events, weights), sharpness = profile.recent, np.float32(self.settings["sharpness"])
        to_vector = compute_sampled_dots(profile.vectors, self.vectors, candidates)
        to_context = compute_sampled_dots(profile.vectors[:, [0, -1]], self.contexts, candidates)
        to_vector, to_context = np.sinh(sharpness * to_vector), np.sinh(sharpness * to_context)
        sums = paths.sum_paths(events, weights, self.neighbours, candidates)[:, :-1]
        columns = to_vector[:, :-1], sums, to_context[:, 0], to_vector[:, -1], to_context[:, 1]
        return np.column_stack(columns)

    def explain(self, profile: VectorProfile, item: int) -> Terms:
        """Divide each cosine among the events by their own cosines with `item`."""
        _, events, weights = profile.recent
        vector_vector, *context_cosines = (
            np.einsum("id,d->i", source[events.col], target[item])
            for source in (self.vectors, self.contexts)
            for target in (self.vectors, self.contexts)
        )
        columns = [weights * vector_vector[:, None]]
        columns.append(paths.compute_path_terms(events, weights, self.neighbours, item)[:, :-1])
        columns += [events.weight * cosines for cosines in context_cosines]
        return self.by_history_item(events.col, np.column_stack(columns))

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        if path.had is None or not has_entry(self.neighbours, path.had, item):
            return None
        if (self.vectors[path.had] * self.vectors[item]).sum() < MIN_REASON_COSINE:
            return None
        return f"Similar to {self.get_name(path.had)}, which you chose"
