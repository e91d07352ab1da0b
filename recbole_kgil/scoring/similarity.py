"""Item-to-item similarity."""

from functools import cached_property

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.dense import Affine, normalize_rows, pad_rows
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.pipeline import DEFAULT_HEAD, Pipeline
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.rankers.vectors import VectorRanker

STALE_AGE = 2.0  # horizons without a positive event, after which an item has stopped selling
TIE_BREAK_SCALE = 1e-7  # of log(item degree): an item without a vector gets the popular items


class ItemSimilarity:
    """Cosines of the embedding's item vectors, concatenated with those that channels supply."""

    def __init__(self, log: InteractionLog, ranker: Ranker, pipeline: Pipeline | None) -> None:
        self.log, self._tables = log, []
        if isinstance(ranker, VectorRanker):
            vectors = normalize_rows(ranker.query_items)
            if ranker.private is None:  # it has no imputed vectors
                vectors[((log.item_degree > 0) & ~log.is_public)[: len(vectors)]] = 0
            self._tables.append(vectors)
        if pipeline is not None:
            extractors = pipeline.get_extractors(pipeline.heads[DEFAULT_HEAD])
            tables = (extractor.item_embeddings for extractor in extractors)
            self._tables += [table for table in tables if table is not None]

    @property
    def has_vectors(self) -> bool:
        return bool(self._tables)

    @cached_property
    def _vectors(self) -> tuple[ndarray, Affine]:
        vectors = np.hstack([pad_rows(table, self.log.n_items) for table in self._tables])
        vectors = normalize_rows(vectors)
        return vectors, Affine(vectors, TIE_BREAK_SCALE * np.log1p(self.log.item_degree))

    @cached_property
    def _stale_items(self) -> ndarray:
        log = self.log
        if not log.task.has_global_cutoff:
            return np.empty(0, np.int64)
        is_recent = log.event_ages <= STALE_AGE * log.horizon
        recent = np.bincount(log.all_user_histories.events.col[is_recent], minlength=log.n_items)
        return np.flatnonzero((recent == 0) & (log.item_degree > 0))

    def compute_cosines(self, items: ndarray) -> ndarray:
        """Return a new array (items, at least n_items) of cosines."""
        vectors, product = self._vectors
        return product(vectors[items])

    def demote_stale_items(self, scores: ndarray) -> None:
        """Lower in place the scores of items that stopped selling, to below all others."""
        stale = self._stale_items[self._stale_items < scores.shape[1]]
        if len(stale):
            finite = np.where(np.isfinite(scores), scores, 0)
            scores[:, stale] -= np.ptp(finite, axis=1, keepdims=True) + 1
