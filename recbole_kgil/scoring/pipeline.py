"""KGILPlus at inference: retrieve candidates, extract their features, and rerank them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.channel import FeatureExtractor
from recbole_kgil.scoring.channels import CHANNELS
from recbole_kgil.scoring.component import Component, Settings, find_registered
from recbole_kgil.scoring.csr import Csr, build_row_pointers
from recbole_kgil.scoring.dense import compute_norms, compute_sampled_dots
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.reranker import Candidates, Reranker
from recbole_kgil.scoring.retriever import RETRIEVERS, Retriever

DEFAULT_HEAD, BASKET_HEAD = "default", "basket"
BASIC_CONTEXT = ["cosine", "item_degree", "history_size", "is_new", "new_cosine"]


def find_component_class(name: str) -> type[Component]:
    """Return the channel or retriever class that is registered as `name`."""
    return RETRIEVERS.get(name) or find_registered(CHANNELS, "channel", name)


@dataclass(frozen=True, eq=False)
class Head:
    """The stages that answer one kind of request.

    Attributes:
        retrievers: The names of the components that retrieve candidates.
        extractors: The names of the components that compute features, in column order.
        context: The names of the columns of `Candidates.context`.
        reranker: None until it is fitted.
        weight: Multiplies the reranker's output, relative to the embedding's score.
        offset: Added to every candidate's score, so that candidates outrank other items.
    """

    retrievers: list[str]
    extractors: list[str]
    context: list[str]
    reranker: Reranker | None = None
    weight: float = 1.0
    offset: float = 0.0


class Extraction(NamedTuple):
    """Candidates, with the intermediate results that explanations reuse."""

    user_vectors: ndarray
    candidates: Candidates
    profiles: dict[str, Any]  # by component name
    feature_counts: list[int]  # of each extractor


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Fitted components, and one head for each kind of request. Heads share the components."""

    log: InteractionLog
    embedding: VectorRanker
    components: dict[str, Component]
    heads: dict[str, Head]
    shortlist_size: int

    @classmethod
    def fit(
        cls,
        log: InteractionLog,
        embedding: VectorRanker,
        settings: dict[str, Settings],
        heads: dict[str, Head],
        shortlist_size: int,
    ) -> "Pipeline":
        """Fit each component that `settings` names on `log`."""
        components = {
            name: find_component_class(name).fit(log, embedding, values)
            for name, values in settings.items()
        }
        log.release_build_caches()
        return cls(log, embedding, components, heads, shortlist_size)

    def update(self, log: InteractionLog, embedding: VectorRanker) -> "Pipeline":
        """Return the pipeline for a later log, with the same rerankers."""
        components = {name: each.update(log, embedding) for name, each in self.components.items()}
        log.release_build_caches()
        return replace(self, log=log, embedding=embedding, components=components)

    def replace_embedding(self, embedding: VectorRanker) -> "Pipeline":
        """Return the pipeline with another first-stage model, and the same tables."""
        components = {
            name: replace(each, embedding=embedding) for name, each in self.components.items()
        }
        return replace(self, embedding=embedding, components=components)

    def select_head(self, histories: Histories) -> Head:
        """Return the basket head for a request with a basket, if there is one."""
        use_basket = histories.basket is not None and BASKET_HEAD in self.heads
        return self.heads[BASKET_HEAD if use_basket else DEFAULT_HEAD]

    def get_extractors(self, head: Head) -> list[FeatureExtractor]:
        """Return the head's feature extractors, in column order."""
        return [cast(FeatureExtractor, self.components[name]) for name in head.extractors]

    def extract_features(self, histories: Histories, targets: Csr | None = None) -> Extraction:
        """Retrieve candidates and compute their features.

        Args:
            histories: A block of users.
            targets: If given, a user whose candidates include no target gets no candidates.
        """
        head = self.select_head(histories)
        names = dict.fromkeys(head.retrievers + head.extractors)
        profiles = {name: self.components[name].profile(histories) for name in names}
        pairs = self._retrieve_candidates(head, profiles, len(histories))
        if targets is not None:
            is_target = targets.find_entries(row := pairs.row, pairs.col) >= 0
            pairs = pairs.filter_entries((np.bincount(row, is_target, pairs.n_rows) > 0)[row])
        columns = [each.features(profiles[each.name], pairs) for each in self.get_extractors(head)]
        users = self.embedding.compute_user_vectors(histories)
        dots = compute_sampled_dots(users[:, None], self.embedding.items, pairs)[:, 0]
        cosine = dots / np.maximum(compute_norms(users), 1e-6).repeat(pairs.degree)
        candidates = Candidates(
            pairs,
            dots + self.embedding.bias[pairs.col],
            self._compute_context(head.context, histories, pairs, cosine),
            np.concatenate([np.empty((len(dots), 0)), *columns], 1, dtype=np.float32),
        )
        return Extraction(users, candidates, profiles, [each.shape[1] for each in columns])

    def compute_contributions(
        self, histories: Histories, candidates: Candidates
    ) -> tuple[ndarray, ndarray]:
        """Return the prior (candidates,) and the contributions (candidates, features)."""
        head = self.select_head(histories)
        assert head.reranker is not None
        prior, contributions = head.reranker.compute_contributions(candidates)
        if head.weight != 1:
            prior, contributions = prior * head.weight, contributions * head.weight
        return prior + np.float32(head.offset), contributions

    def score_candidates(self, histories: Histories) -> tuple[Csr, ndarray]:
        """Return the candidates with their final scores, and the user vectors."""
        users, candidates, _, _ = self.extract_features(histories)
        prior, contributions = self.compute_contributions(histories, candidates)
        scores = candidates.base + prior + np.einsum("ij->i", contributions)
        return candidates.pairs.with_weights(scores), users

    def compute_score_bounds(self, user_vectors: ndarray) -> ndarray:
        """Return for each user an upper bound on the score of any item that is no candidate."""
        max_norm, max_bias = self._embedding_limits
        return compute_norms(user_vectors) * max_norm + max_bias

    @cached_property
    def _embedding_limits(self) -> tuple[float, float]:
        """With a margin for rounding."""
        max_norm = compute_norms(self.embedding.items).max()
        max_bias = self.embedding.bias.max(initial=-np.inf, where=self.log.data.offered)
        return float(max_norm) * 1.001, float(max_bias) + 0.001

    def _retrieve_candidates(self, head: Head, profiles: dict[str, Any], user_count: int) -> Csr:
        """Return the union of the retrievers' lists, without items that are not offered."""
        lists = [np.zeros((user_count, 1), np.int32)]
        for name in head.retrievers:
            retriever = cast(Retriever, self.components[name])
            size = int(self.shortlist_size * retriever.settings.get("candidate_ratio", 1))
            if size:
                lists += retriever.candidates(profiles[name], size)
        items, offered = np.concatenate(lists, 1, dtype=np.int32), self.log.data.offered
        items.sort(1)
        keep = offered[items]
        keep[:, 1:] &= items[:, 1:] != items[:, :-1]
        col = items[keep]
        ptr = build_row_pointers(keep.sum(1))
        return Csr(ptr, col, np.ones(len(col), np.float32), len(offered))

    def _compute_context(
        self, names: list[str], histories: Histories, pairs: Csr, cosine: ndarray
    ) -> ndarray:
        """Return the named context features. Each lies within a few units of 0."""
        log, history_size = self.log, histories.positives.degree
        centred_cosine, is_new = 4 * (cosine - 0.5), log.new_items[pairs.col]

        def compute_idle_time() -> ndarray:
            age = np.append(histories.age, 0)[histories.events.ptr[1:] - 1] * (history_size > 0)
            return np.log2(age / log.horizon + 1 / 64).repeat(pairs.degree) / 3

        features: dict[str, Callable[[], ndarray]] = {
            "cosine": lambda: centred_cosine,
            "item_degree": lambda: np.log1p(log.item_degree[pairs.col]) / 2 - 1.5,
            "history_size": lambda: (np.log1p(history_size) / 2 - 1.5).repeat(pairs.degree),
            "is_new": lambda: is_new,
            "new_cosine": lambda: centred_cosine * is_new,
            "idle_time": compute_idle_time,
            "is_cold_start": lambda: histories.is_cold_start.repeat(pairs.degree),
        }
        return np.stack([features[name]() for name in names], 1, dtype=np.float32)
