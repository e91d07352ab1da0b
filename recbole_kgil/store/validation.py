"""Consistency checks of a loaded scorer. A valid checksum does not imply that its tables match."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core.errors import TypingError
from numpy import ndarray

from recbole_kgil.data.interactions import Interactions
from recbole_kgil.errors import TrainingError
from recbole_kgil.scoring.attribute_index import count_relations
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.protocols import TorchRanker
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.store.snapshots import check_indices

ExpectedShapes = Iterator[tuple[ndarray | None, tuple[int, ...]]]


def _list_vector_shapes(ranker: VectorRanker) -> ExpectedShapes:
    n_users, (n_items, width) = len(ranker.users), ranker.items.shape
    yield ranker.users, (n_users, width)
    for per_user in ranker.trained_on, ranker.current:
        yield per_user, (n_users,)
    for per_item in ranker.bias, ranker.learned, ranker.rare_in_training, ranker.private:
        yield per_item, (n_items,)
    if ranker.fold_in is not None:
        yield ranker.fold_in.sources, (n_items, width)
        yield ranker.fold_in.weights, (n_items,)


def _list_expected_shapes(scorer: Scorer) -> ExpectedShapes:
    n_triplets = len(scorer.data.knowledge.triplets)
    yield scorer.log.relevance, (n_triplets,)
    yield scorer.triplet_relevance, (n_triplets,)
    if scorer.attention is not None:
        yield scorer.attention.to_triplets, (n_triplets, 2)
    if isinstance(scorer.ranker, VectorRanker):
        yield from _list_vector_shapes(scorer.ranker)


def _check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"{name} has the shape {shape}, expected {expected}")


def _score_last_item(scorer: Scorer) -> None:
    """Run one request, so that a component's truncated table fails now and not in serving."""
    item, user = np.array([scorer.log.n_items - 1]), np.zeros(1, np.int64)
    fresh = Interactions(user, item) if scorer.supports_incremental_update else None
    history = scorer.build_histories(user, fresh)
    scorer.top_k(history, 1)
    if (pipeline := scorer.pipeline) is not None:
        pairs = Csr.from_columns(item, scorer.log.n_items)
        for extractor in pipeline.get_extractors(pipeline.select_head(history)):
            extractor.features(extractor.profile(history), pairs)


def validate_indexes(indexes: dict[str, Any], log: InteractionLog) -> None:
    """Check stored indexes against the rows of `log`.

    Raises:
        ValueError: An index is unknown, or has a wrong shape or an out-of-range value.
    """
    knowledge, n_users = log.data.knowledge, len(log.data.users)
    for name, index in indexes.items():
        if name == "facts":
            _check_shape("facts.sizes", index.sizes.shape, (index.of_items.n_cols, 3))
            bounds = len(knowledge.triplets), 2 * count_relations(knowledge)
            for values, bound in zip((index.triplet, index.relation), bounds, strict=True):
                _check_shape(name, values.shape, index.of_items.col.shape)
                check_indices(name, values, bound)
        elif name == "all_user_histories":
            _check_shape("age", index.age.shape, index.events.col.shape)
            for matrix in index.positives, index.excluded, index.events:
                _check_shape(name, (matrix.n_rows, matrix.n_cols), (n_users, log.n_items))
        elif name == "by_item":
            _check_shape(name, (index.n_rows, index.n_cols), (log.n_items, n_users))
        elif name == "item_degree":
            _check_shape(name, index.shape, (log.n_items,))
        elif name == "events_by_user":
            _check_shape(name, index[0].shape, (n_users + 1,))
            check_indices(name, index[0], len(index[1]) + 1)
            if (np.diff(index[0]) < 0).any():
                raise ValueError(f"{name} has decreasing row pointers")
        else:
            raise ValueError(f"{name} is not an index")


def validate_scorer(scorer: Scorer) -> None:
    """Check that the scorer's tables match each other, and that it answers a request.

    Raises:
        ValueError: They do not. A truncated table may raise IndexError instead.
    """
    for table, shape in _list_expected_shapes(scorer):
        if table is not None:
            _check_shape("a table", table.shape, shape)
    if isinstance(scorer.ranker, TorchRanker):
        return
    try:
        _score_last_item(scorer)
    except (TypingError, TrainingError, AssertionError, MemoryError):
        raise ValueError("its tables give no valid score") from None
