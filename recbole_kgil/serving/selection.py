"""The exact top k under boosts, caps, a novel share and per-user exclusions.

A list is built in descending order of boosted score. An item is skipped if it would exceed a cap,
or take a slot that is reserved for novel items.
"""

import math
import sys
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.selection import select_under_caps
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import select_top_entries, select_top_k
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.parallel import map_blocks
from recbole_kgil.scoring.protocols import TopItemSearch
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.scorer import USERS_PER_BLOCK, Scorer
from recbole_kgil.serving.filters import CompiledRules

# Scores and item indices (rows, k), best first. Item 0 fills the slots that no item is left for.
TopK: TypeAlias = tuple[ndarray, ndarray]

_OVERFETCH_FACTOR = 3  # ranked items examined per round under caps, as a multiple of k
_MIN_SEARCH_USERS = 200  # from which a search over all items repays building it
_SAMPLE_SIZE = 12  # users who show whether one round of selection is enough
_MAX_UNFILLED_SHARE = 0.4  # of those; above it, dense scores alone are cheaper
_NO_SCORES = np.empty((0, 0), np.float32)


class Selector(NamedTuple):
    """Selects `k` items per row under `rules`."""

    rules: CompiledRules
    k: int
    max_repeats: int  # of a user's positive items in one list; k is no limit

    @classmethod
    def from_rules(cls, rules: CompiledRules, k: int, item_count: int) -> "Selector":
        """Create a selector for lists of `k` items, of which at most `item_count` exist."""
        k = min(k, sys.maxsize)  # a larger integer has no float
        novel_count = math.ceil(rules.min_novel_share * k - 1e-9)
        return cls(rules, min(k, item_count), min(k - novel_count, item_count))

    @property
    def has_caps(self) -> bool:
        return self.max_repeats < self.k or len(self.rules.caps.limits) > 0

    @property
    def has_rules(self) -> bool:
        return self.rules.is_filtered or self.rules.boosts is not None or self.has_caps

    @property
    def fetch_count(self) -> int:
        return self.k * _OVERFETCH_FACTOR if self.has_caps else self.k

    def _apply_caps(self, ranked: TopK, positives: Csr, dense_scores: ndarray) -> TopK:
        if not self.has_caps:
            return ranked
        shape = len(ranked[1]), self.k
        top = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64)
        caps = self.rules.caps
        select_under_caps(*ranked, *caps, positives, self.max_repeats, *top, dense_scores)
        return top

    def _add_boosts(self, scores: ndarray) -> ndarray:
        """Add the boosts to `scores` (rows, items) in place, and return them."""
        if (boosts := self.rules.boosts) is not None:
            width = min(scores.shape[1], len(boosts))
            scores[:, :width] += boosts[:width]
        return scores

    def select_from_scores(self, scores: ndarray, excluded: Csr, positives: Csr) -> TopK:
        """Select from every item's score. `scores` (rows, items) is overwritten."""
        rows, scores, top = np.arange(len(scores)), self._add_boosts(scores), None
        while True:  # each round adds an item to every unfinished list, so there are at most k
            ranked = select_top_k(scores, self.rules.allowed, excluded, self.fetch_count)
            selected = self._apply_caps(ranked, positives, scores)
            if top is None:
                top = selected
            else:
                top[0][rows], top[1][rows] = selected
            pending = ((selected[1][:, -1] == 0) & (ranked[1][:, -1] != 0)).nonzero()[0]
            if not len(pending):
                return top
            if len(pending) < len(rows):
                rows, scores = rows[pending], scores[pending]
                excluded, positives = excluded.select_rows(pending), positives.select_rows(pending)

    def _rank_densely(
        self, scorer: Scorer, histories: Histories, excluded: Csr, threads: int | None
    ) -> TopK:
        def rank_block(block: slice) -> TopK:
            rows, hidden = histories.slice_rows(block), excluded.slice_rows(block)
            return self.select_from_scores(scorer.compute_scores(rows), hidden, rows.positives)

        return self._concatenate(map_blocks(rank_block, len(histories), scorer.block_size, threads))

    def _fills_majority_of_lists(self, scorer: Scorer, histories: Histories) -> bool:
        """Return whether one round of selection fills most lists of a sample of `histories`."""
        sample = histories.slice_rows(slice(0, _SAMPLE_SIZE))
        scores = self._add_boosts(scorer.compute_scores(sample))
        ranked = select_top_k(scores, self.rules.allowed, sample.excluded, self.fetch_count)
        _, items = self._apply_caps(ranked, sample.positives, _NO_SCORES)
        return np.mean(items[:, -1] == 0) <= _MAX_UNFILLED_SHARE

    def _create_search(self, scorer: Scorer, histories: Histories) -> TopItemSearch | None:
        """Return a search over the allowed items' boosted scores, if it beats dense scores.

        Dense scores cost little beside a pipeline's reranker, but twice a search that never stores
        them. Building the search takes time in proportion to the number of allowed items.
        """
        ranker, allowed, boosts = scorer.ranker, self.rules.allowed, self.rules.boosts
        if scorer.pipeline is not None or not isinstance(ranker, VectorRanker):
            return None
        share = np.count_nonzero(allowed[: len(ranker.bias)]) / len(allowed)
        if not share or len(histories) < max(_MIN_SEARCH_USERS * share, _SAMPLE_SIZE):
            return None
        if self.has_caps and not self._fills_majority_of_lists(scorer, histories):
            return None
        if boosts is not None:
            ranker = replace(ranker, bias=ranker.bias + boosts[: len(ranker.bias)])
        return ranker.create_top_item_search(allowed)

    def rank_for_users(self, scorer: Scorer, histories: Histories, excluded: Csr) -> TopK:
        """Return each user's list. `excluded` (users, items) replaces `histories.excluded`."""
        if (search := self._create_search(scorer, histories)) is None:
            return self._rank_densely(scorer, histories, excluded, scorer.max_threads)
        histories = replace(histories, excluded=excluded)

        def rank_block(block: slice) -> TopK:
            rows = histories.slice_rows(block)
            candidates, bounds = search(rows, self.fetch_count)
            ranked = select_top_entries(candidates, rows.excluded, self.fetch_count)
            scores, items = self._apply_caps(ranked, rows.positives, _NO_SCORES)
            if len(inexact := np.flatnonzero((scores[:, -1] <= bounds) | rows.is_cold_start)):
                rows = rows.select_rows(inexact)
                scores[inexact], items[inexact] = self._rank_densely(scorer, rows, rows.excluded, 1)
            return scores, items

        blocks = map_blocks(rank_block, len(histories), USERS_PER_BLOCK[1], scorer.max_threads)
        return self._concatenate(blocks)

    def rank_similar_items(self, scorer: Scorer, items: ndarray) -> TopK:
        """Return the list of similar items for each of `items`."""

        def rank_block(block: slice) -> TopK:
            scores = scorer.compute_similarity_scores(items[block])
            empty = Csr.create_empty(len(scores), len(self.rules.allowed))
            return self.select_from_scores(scores, empty, empty)

        return self._concatenate(
            map_blocks(rank_block, len(items), scorer.block_size, scorer.max_threads)
        )

    def _concatenate(self, blocks: list[TopK]) -> TopK:
        if len(blocks) == 1:
            return blocks[0]
        empty = np.empty((0, self.k), np.float32), np.empty((0, self.k), np.int64)
        scores, items = map(np.concatenate, zip(empty, *blocks, strict=True))
        return scores, items
