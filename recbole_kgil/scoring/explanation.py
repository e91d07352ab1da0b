"""Decomposing one user's scores into parts, paths and a one-sentence reason."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.attention import AttentionWeights
from recbole_kgil.scoring.channel import Path
from recbole_kgil.scoring.dense import normalize_rows
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.pipeline import Pipeline
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.rankers.counts import CountRanker
from recbole_kgil.scoring.rankers.vectors import VectorRanker

MAX_PATHS_PER_REASON = 3  # of one channel, that are tried before the next channel
MIN_REASON_COSINE = 0.05  # for a history item to be named as the reason
_DESCRIPTIONS = {
    "embedding": "the match of the user's and the item's vectors",
    "popularity": "the item's popularity",
    "prior": "a base score for the user's candidates",
}


@dataclass(frozen=True)
class ScoreExplanation:
    """Why an item has its score.

    Attributes:
        score: The item's score.
        exact: Whether the paths' values add up to the score. If not, they are attention weights.
        reason: One sentence.
        paths: The terms of the score.
        lifts: For each part, how far it is above its mean over the user's candidates.
        descriptions: Each part in words.
    """

    score: float
    exact: bool
    reason: str
    paths: list[Path]
    lifts: dict[str, float]
    descriptions: dict[str, str]


def _format_popularity_reason(log: InteractionLog, item: int) -> str:
    """Call an item popular only if it has several users, and more than the mean item."""
    mean_degree = len(log.by_user.col) / max(int(np.count_nonzero(log.item_degree)), 1)
    if log.item_degree[item] >= max(mean_degree, log.min_users + 1):
        return "Popular with other people"
    return "Something else from the catalogue"


def _format_embedding_reason(
    log: InteractionLog, embedding: VectorRanker, history: Histories, item: int
) -> str:
    """Name the history item with the closest vector, if one is close."""
    items = history.positives.col
    items = items[(items != item) & (items < len(embedding.items))]
    items = items[log.is_public[items]]
    if len(items) and item < len(embedding.items):
        vectors = normalize_rows(embedding.items[np.append(items, item)])
        cosines = np.einsum("id,d->i", vectors[:-1], vectors[-1])
        if cosines.max() > MIN_REASON_COSINE:
            name = log.data.knowledge.get_node_name(int(items[cosines.argmax()]))
            return f"Because you chose {name}"
    return _format_popularity_reason(log, item)


def _compute_embedding_parts(
    embedding: VectorRanker, user_vector: ndarray, items: ndarray
) -> dict[str, ndarray]:
    dots = np.einsum("id,d->i", embedding.items[items], user_vector)
    return {"embedding": dots, "popularity": embedding.bias[items]}


class PipelineExplainer:
    """Explains the scores that a pipeline gives for one history."""

    def __init__(self, pipeline: Pipeline, history: Histories) -> None:
        self._pipeline, self._history = pipeline, history
        self._extractors = pipeline.get_extractors(pipeline.select_head(history))
        self._extraction = extraction = pipeline.extract_features(history)
        self._prior, contributions = pipeline.compute_contributions(history, extraction.candidates)
        boundaries = np.cumsum(extraction.feature_counts, dtype=int)
        self._contributions = np.split(contributions, boundaries, 1)[:-1]  # by extractor
        self._sums = np.array([each.sum(1) for each in self._contributions])
        self._sums = self._sums.reshape(len(self._extractors), len(self._prior))

    def _find_candidates(self, items: ndarray) -> ndarray:
        return self._extraction.candidates.pairs.find_entries(np.zeros(len(items)), items)

    def compute_parts(self, items: ndarray) -> dict[str, ndarray]:
        """Return the named parts of each item's score."""
        user_vector, index = self._extraction.user_vectors[0], self._find_candidates(items)
        parts = _compute_embedding_parts(self._pipeline.embedding, user_vector, items)
        parts["prior"] = np.append(self._prior, np.float32(0))[index]
        for extractor, sums in zip(self._extractors, self._sums, strict=True):
            own = np.append(sums, np.float32(0))[index]
            parts[extractor.part] = parts.get(extractor.part, 0) + own
        return parts

    def _compute_paths(self, extractor_index: int, item: int, candidate: int) -> list[Path]:
        """Divide one extractor's contributions among its terms, in proportion to their values."""
        extractor = self._extractors[extractor_index]
        if not (contributions := self._contributions[extractor_index][candidate]).any():
            return []
        paths, values = extractor.explain(self._extraction.profiles[extractor.name], item)
        totals = values.sum(0, dtype=np.float64)
        has_terms = np.abs(totals) > 1e-4 * np.abs(values).sum(0)
        shares = values @ np.divide(contributions, totals, np.zeros_like(totals), where=has_terms)
        terms = [*zip(paths, shares.tolist(), strict=True)]
        terms.append((Path(extractor.part), float(contributions[~has_terms].sum())))
        return [path._replace(value=value) for path, value in terms if value]

    def format_reason(self, item: int) -> str:
        """Return the first true sentence of the channels that lift `item`, strongest first."""
        if (candidate := self._find_candidates(np.array([item]))[0]) >= 0:
            sums = self._sums[:, candidate]
            for index in np.argsort(self._sums.mean(1) - sums, kind="stable"):
                paths = self._compute_paths(index, item, candidate) if sums[index] > 0 else []
                paths = [path for path in paths if path.value > 0 and path.had != item]
                for path in sorted(paths, key=lambda path: -path.value)[:MAX_PATHS_PER_REASON]:
                    if reason := self._extractors[index].reason(self._history, path, item):
                        return reason
        pipeline = self._pipeline
        return _format_embedding_reason(pipeline.log, pipeline.embedding, self._history, item)

    def explain_item(self, item: int) -> ScoreExplanation:
        """Return paths that add up to the score of `item`."""
        parts = self.compute_parts(np.append(item, self._extraction.candidates.pairs.col))
        totals = {Path(part): float(parts[part][0]) for part in _DESCRIPTIONS}
        if (candidate := self._find_candidates(np.array([item]))[0]) >= 0:
            for index in range(len(self._extractors)):
                for path in self._compute_paths(index, item, candidate):
                    key = path._replace(value=0.0)
                    totals[key] = totals.get(key, 0) + path.value
        return ScoreExplanation(
            score=float(sum(values[0] for values in parts.values())),
            exact=True,
            reason=self.format_reason(item),
            paths=[path._replace(value=value) for path, value in totals.items()],
            lifts={
                part: float(values[0] - values[1:].sum() / max(len(values) - 1, 1))
                for part, values in parts.items()
            },
            descriptions=_DESCRIPTIONS | {each.part: each.description for each in self._extractors},
        )


@dataclass(frozen=True, eq=False)
class RankerExplainer:
    """Explains the scores that a ranker alone gives for one history."""

    log: InteractionLog
    ranker: Ranker
    attention: AttentionWeights | None
    history: Histories
    by_popularity: bool  # the user is ranked by item degree, as a cold-start fallback

    def compute_parts(self, items: ndarray) -> dict[str, ndarray]:
        """Return the named parts of each item's score. The ranker must have vectors."""
        if self.by_popularity:
            return {"popularity": self.log.item_degree[items]}
        assert isinstance(self.ranker, VectorRanker)
        user_vector = self.ranker.compute_user_vectors(self.history)[0]
        return _compute_embedding_parts(self.ranker, user_vector, items)

    def format_reason(self, item: int) -> str:
        """Return one true sentence on why `item` is recommended."""
        log, ranker, history = self.log, self.ranker, self.history
        if isinstance(ranker, CountRanker):
            if ranker.own_half_life is not None and item in history.positives.col:
                return "You have chosen this before"
            auxiliary = history.auxiliary if len(ranker.auxiliary_weights) else None
            if auxiliary is not None and item in auxiliary.col:
                return "You have shown interest in this"
            if ranker.half_life is not None and log.is_public[item]:
                return "Popular lately"
        elif isinstance(ranker, VectorRanker):
            return _format_embedding_reason(log, ranker, history, item)
        elif any(
            log.count_shared_users(other, item, history.user[0]) >= log.min_users
            for other in history.positives.col.tolist()
            if other != item
        ):
            return "People with a history like yours chose this"
        return _format_popularity_reason(log, item)

    def explain_item(self, item: int) -> ScoreExplanation:
        """Return attention paths if the model has them, and else the parts of the score."""
        reason = self.format_reason(item)
        if self.attention is None or self.by_popularity:
            parts = self.compute_parts(np.array([item]))
            paths = [Path(part, float(values[0])) for part, values in parts.items()]
            score = sum(path.value for path in paths)
            return ScoreExplanation(score, True, reason, paths, {}, _DESCRIPTIONS)
        scores = self.ranker.compute_scores(self.history)[0]
        score = float(scores[item]) if item < len(scores) else -np.inf
        paths = self.attention.find_paths(self.log, self.history, item)
        return ScoreExplanation(
            score, False, reason, paths, {}, {"attributes": "shared attributes"}
        )
