"""Labelled candidates from folds, and the fitting of a head's reranker on them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.parallel import map_blocks
from recbole_kgil.scoring.pipeline import Head, Pipeline
from recbole_kgil.scoring.reranker import LabelledCandidates, Reranker, TrainingSetup
from recbole_kgil.training.folds import Fold

USERS_PER_BLOCK = 48
BLOCKS_PER_CHUNK = 8  # that are computed concurrently
PROBE_USERS = 192  # whose features give the scales
MAX_QUERIES_PER_EXAMPLE = 4  # a fold is left after this many queries for each expected example


class FoldPipeline(NamedTuple):
    """A fold, and the components that were fitted on its rows."""

    fold: Fold
    pipeline: Pipeline


def iterate_examples(source: FoldPipeline, max_users: int) -> Iterator[LabelledCandidates]:
    """Yield blocks of labelled candidates, until `max_users` users have had a target in theirs."""
    (log, histories, targets, _), pipeline = source
    query_count = min(len(histories), MAX_QUERIES_PER_EXAMPLE * max_users)
    chunk_size, user_count = USERS_PER_BLOCK * BLOCKS_PER_CHUNK, 0
    for start in range(0, query_count, chunk_size):

        def label_block(block: slice, start: int = start) -> LabelledCandidates:
            rows = slice(start + block.start, start + block.stop)
            expected = targets.slice_rows(rows)
            candidates = pipeline.extract_features(histories.slice_rows(rows), expected).candidates
            row = candidates.pairs.row
            is_target = expected.find_entries(row, candidates.pairs.col) >= 0
            labels = (is_target / expected.degree[row]).astype(np.float32)
            return LabelledCandidates(candidates, labels)

        size = min(chunk_size, query_count - start)
        for block in map_blocks(label_block, size, USERS_PER_BLOCK, log.threads):
            user_count += int(np.count_nonzero(block.candidates.pairs.degree))
            if len(block.labels):
                yield block
        if user_count >= max_users:
            return


def describe_features(source: FoldPipeline) -> tuple[list[str], ndarray]:
    """Return each feature's name, and the scale at which its median magnitude is 1."""
    pipeline, histories = source.pipeline, source.fold.histories
    histories = histories.slice_rows(slice(0, min(PROBE_USERS, len(histories))))
    extraction = pipeline.extract_features(histories)
    extractors, names = pipeline.get_extractors(pipeline.select_head(histories)), []
    for extractor, count in zip(extractors, extraction.feature_counts, strict=True):
        names += [f"{extractor.name}.{name}" for name in extractor.feature_names or range(count)]
    columns = np.abs(extraction.candidates.features.T)
    medians = [np.median(column[column > 0]) if column.any() else 1 for column in columns]
    return names, 1 / np.maximum(np.array(medians, np.float32), 1e-12)


def fit_head(
    sources: Sequence[FoldPipeline],
    reranker_class: type[Reranker],
    setup: TrainingSetup,
    max_users: int,
) -> Head | None:
    """Fit the reranker of the head that answers the queries of `sources`.

    Args:
        sources: The folds, latest first.
        reranker_class: The reranker to fit.
        setup: Its inputs. The feature names and scales are filled in here.
        max_users: The number of examples to learn from, over all folds.

    Returns:
        The head with its reranker, or None if no target is among any user's candidates.
    """
    examples = itertools.chain.from_iterable(
        iterate_examples(source, max_users // len(sources)) for source in sources
    )
    if (first := next(examples, None)) is None:
        return None
    names, scales = describe_features(sources[0])
    setup = setup._replace(feature_names=names, feature_scales=scales)
    reranker = reranker_class.fit(itertools.chain([first], examples), setup)
    fold, pipeline = sources[0]
    return replace(pipeline.select_head(fold.histories), reranker=reranker)
