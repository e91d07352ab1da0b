"""The trained model that evaluation and serving use."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy import ndarray

from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.errors import OptionError
from recbole_kgil.scoring.attention import AttentionWeights
from recbole_kgil.scoring.attribute_index import remap_triplet_values
from recbole_kgil.scoring.csr import Csr, group_indices
from recbole_kgil.scoring.dense import pad_rows, select_top_entries, select_top_k
from recbole_kgil.scoring.explanation import (
    PipelineExplainer,
    RankerExplainer,
    ScoreExplanation,
)
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import DEFAULT_RELEVANCE, InteractionLog
from recbole_kgil.scoring.parallel import map_blocks
from recbole_kgil.scoring.pipeline import DEFAULT_HEAD, Pipeline
from recbole_kgil.scoring.protocols import Ranker, SupportsSearch, TopItemSearch, TorchRanker
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.similarity import ItemSimilarity

SCORES_PER_BLOCK = 1 << 21
USERS_PER_BLOCK = 24, 96  # minimum and maximum; multiples of `dense.BLOCK_ROWS`


@dataclass(frozen=True, eq=False)
class Scorer:
    """A ranker scores every item, and an optional pipeline rescores each user's candidates.

    It is immutable, and safe to share between threads and forked processes.

    Attributes:
        model: The model's name.
        log: The rows that it answers from.
        ranker: The first-stage model.
        trained_events: The number of events in training.
        pipeline: KGILPlus's retrievers, feature extractors and rerankers.
        attention: The attention weights of a model that has them, for explanations.
        triplet_relevance: (triplets,) for an audit.
    """

    model: str
    log: InteractionLog
    ranker: Ranker
    trained_events: int
    pipeline: Pipeline | None = None
    attention: AttentionWeights | None = None
    triplet_relevance: ndarray | None = None

    @property
    def data(self) -> Snapshot:
        return self.log.data

    @property
    def repeatable(self) -> bool:
        return self.log.repeatable

    @property
    def item_degree(self) -> ndarray:
        return self.log.item_degree

    @property
    def supports_incremental_update(self) -> bool:
        return self.ranker.supports_incremental_update

    @cached_property
    def supports_cold_start_users(self) -> bool:
        """If false, a user without positive interactions gets the most popular items."""
        if self.pipeline is None:
            return self.ranker.supports_cold_start_users
        context = self.pipeline.heads[DEFAULT_HEAD].context
        return "is_cold_start" in context or self.log.task.predicts_future

    @cached_property
    def max_threads(self) -> int | None:
        """The number of blocks that may be scored concurrently; None is the CPU count."""
        return 1 if isinstance(self.ranker, TorchRanker) else self.log.threads

    @cached_property
    def block_size(self) -> int:
        """The number of users in one call of `compute_scores`."""
        if isinstance(self.ranker, TorchRanker):
            return max(self.ranker.scores_per_block // self.log.n_items, 1)
        minimum, maximum = USERS_PER_BLOCK
        return min(max(SCORES_PER_BLOCK // self.log.n_items // minimum, 1) * minimum, maximum)

    def _require_incremental_update(self) -> None:
        if not self.supports_incremental_update:
            raise OptionError(
                f"{self.model} cannot use interactions that it was not trained on. KGILPlus, KGIL,"
                " EASE, ItemKNN, Pop, Trending and BuyAgain can."
            )

    def _require_vectors(self) -> VectorRanker:
        if not isinstance(self.ranker, VectorRanker):
            raise OptionError(f"{self.model}'s score is not an inner product of two vectors.")
        return self.ranker

    def build_histories(
        self, users: ndarray, fresh: Interactions | None = None, basket: Csr | None = None
    ) -> Histories:
        """Return the histories of `users`. See `InteractionLog.build_histories`.

        Raises:
            OptionError: There are new positive events, and the model cannot use any.
        """
        if basket is not None or (fresh is not None and (fresh.weights > 0).any()):
            self._require_incremental_update()
        return self.log.build_histories(np.asarray(users, np.int64), fresh, basket)

    def update_from_snapshot(self, data: Snapshot) -> "Scorer":
        """Return the trained model on `data`. The result does not depend on earlier updates.

        Raises:
            OptionError: The model does not support incremental updates.
        """
        self._require_incremental_update()
        return self.rebuild_from_log(self.log.replace_snapshot(data))

    def rebuild_from_log(self, log: InteractionLog) -> "Scorer":
        """Return the scorer with every table that depends on the rows updated to `log`."""
        scorer = replace(self, log=log, ranker=self.ranker.update_from_log(log))
        relevance = self.triplet_relevance
        if relevance is not None:
            old, new = self.data.knowledge, log.data.knowledge
            relevance = remap_triplet_values(relevance, old, new, DEFAULT_RELEVANCE)
        return replace(
            scorer,
            pipeline=self.pipeline and self.pipeline.update(log, scorer._require_vectors()),
            attention=self.attention and self.attention.update_from_log(self.log, log),
            triplet_relevance=relevance,
        )

    def without_pipeline(self) -> "Scorer":
        """Return the scorer in which the first-stage model ranks alone."""
        return replace(self, pipeline=None)

    def with_new_item_offset(self, offset: float) -> "Scorer":
        """Return the scorer that adds `offset` to the score of each item without users."""
        ranker = self._require_vectors().rebuild_bias(self.log, offset)
        pipeline = self.pipeline and self.pipeline.replace_embedding(ranker)
        return replace(self, ranker=ranker, pipeline=pipeline)

    def compute_scores(self, histories: Histories) -> ndarray:
        """Return every item's score for one block of users. See `Ranker.compute_scores`."""
        if self.pipeline is None:
            scores = self.ranker.compute_scores(histories)
        else:
            candidates, users = self.pipeline.score_candidates(histories)
            scores = self.pipeline.embedding.score_vectors(users)
            scores[candidates.row, candidates.col] = candidates.weight
        if not self.supports_cold_start_users and (is_cold := histories.is_cold_start).any():
            width = min(scores.shape[1], self.log.n_items)
            scores[is_cold, :width] = self.item_degree[:width]
        return scores

    @cached_property
    def _search(self) -> TopItemSearch | None:
        if isinstance(self.ranker, SupportsSearch):
            return self.ranker.create_top_item_search(self.data.offered)
        return None

    def score_candidates(self, histories: Histories, count: int) -> tuple[Csr, ndarray]:
        """Score the likely top items of one block of users, without a dense score matrix.

        Args:
            histories: The users.
            count: About how many items each user needs. A pipeline scores all its candidates.

        Returns:
            users -> items with their exact scores and sorted columns, which may include excluded
            items; and (users,) an upper bound on the score of any other offered item that is not
            excluded. The bound is infinite where only `compute_scores` can tell.
        """
        if self.pipeline is not None:
            candidates, users = self.pipeline.score_candidates(histories)
            bounds = self.pipeline.compute_score_bounds(users)
        elif self._search is not None:
            candidates, bounds = self._search(histories, count)
        else:
            candidates = Csr.create_empty(len(histories), self.log.n_items)
            bounds = np.full(len(histories), np.inf, np.float32)
        if not self.supports_cold_start_users and (is_cold := histories.is_cold_start).any():
            candidates = candidates.filter_entries(~is_cold.repeat(candidates.degree))
            bounds = np.where(is_cold, np.float32(np.inf), bounds)
        return candidates, bounds

    def top_k(
        self,
        histories: Histories,
        k: int,
        *,
        allowed: ndarray | None = None,
        keep_seen: bool = False,
        threads: int | None = None,
    ) -> tuple[ndarray, ndarray]:
        """Return the exact top k scores and items (users, k), best first, padded with item 0.

        Args:
            histories: The users.
            k: The list length.
            allowed: (items,) bool, a filter.
            keep_seen: Whether to rank the users' excluded items too.
            threads: Overrides the log's thread count.
        """
        eligible = self.data.offered if allowed is None else self.data.offered & allowed

        def get_excluded(block: Histories) -> Csr:
            return Csr.create_empty(len(block), len(eligible)) if keep_seen else block.excluded

        def rank_densely(users: Histories, threads: int | None) -> tuple[ndarray, ndarray]:
            def rank_block(rows: slice) -> tuple[ndarray, ndarray]:
                block = users.slice_rows(rows)
                return select_top_k(self.compute_scores(block), eligible, get_excluded(block), k)

            return _join_blocks(map_blocks(rank_block, len(users), self.block_size, threads), k)

        def rank_candidates(rows: slice) -> tuple[ndarray, ndarray]:
            block = histories.slice_rows(rows)
            candidates, bounds = self.score_candidates(block, k)
            candidates = candidates.filter_entries(eligible[candidates.col])
            scores, items = select_top_entries(candidates, get_excluded(block), k)
            if len(uncertain := np.flatnonzero(scores[:, -1] <= bounds)):
                scores[uncertain], items[uncertain] = rank_densely(block.select_rows(uncertain), 1)
            return scores, items

        threads = 1 if isinstance(self.ranker, TorchRanker) else threads or self.log.threads
        if self.pipeline is None and (self._search is None or allowed is not None or keep_seen):
            return rank_densely(histories, threads)
        blocks = map_blocks(rank_candidates, len(histories), USERS_PER_BLOCK[1], threads)
        return _join_blocks(blocks, k)

    def score_pairs(self, histories: Histories, rows: ndarray, items: ndarray) -> ndarray:
        """Return the score of each (row, item); -inf for an item that the model cannot score."""
        ptr, order = group_indices(rows, len(histories))
        result = np.full(len(rows), -np.inf, np.float32)

        def score_block(block: slice) -> None:
            scores = self.compute_scores(histories.slice_rows(block))
            pairs = order[ptr[block.start] : ptr[block.stop]]
            pairs = pairs[items[pairs] < scores.shape[1]]
            result[pairs] = scores[rows[pairs] - block.start, items[pairs]]

        map_blocks(score_block, len(histories), self.block_size, self.max_threads)
        return result

    @cached_property
    def _similarity(self) -> ItemSimilarity:
        return ItemSimilarity(self.log, self.ranker, self.pipeline)

    def compute_similarity_scores(self, items: ndarray) -> ndarray:
        """Return a new array (items, at least n_items) of similarities; -inf for the item itself.

        They are cosines of item vectors or, without vectors, the scores for a history of that one
        item. An item that has stopped selling scores below every other.
        """
        rows = np.arange(len(items))
        if self._similarity.has_vectors:
            scores = self._similarity.compute_cosines(items)
        else:
            history = self.build_histories(np.zeros(len(items)), Interactions(rows, items))
            scores = self.compute_scores(history)
        self._similarity.demote_stale_items(scores)
        has_column = items < scores.shape[1]
        scores[rows[has_column], items[has_column]] = -np.inf
        return scores

    def find_similar_items(
        self, items: ndarray, k: int, *, allowed: ndarray | None = None
    ) -> tuple[ndarray, ndarray]:
        """Return the top k of `compute_similarity_scores`, in the form of `top_k`."""
        eligible = self.data.offered if allowed is None else self.data.offered & allowed

        def rank_block(block: slice) -> tuple[ndarray, ndarray]:
            scores = self.compute_similarity_scores(items[block])
            return select_top_k(scores, eligible, Csr.create_empty(len(scores), len(eligible)), k)

        return _join_blocks(
            map_blocks(rank_block, len(items), self.block_size, self.max_threads), k
        )

    def get_vectors(self) -> tuple[ndarray, ndarray, ndarray]:
        """Return the user vectors, the item vectors and the item bias.

        Raises:
            OptionError: The model's score is not an inner product.
        """
        ranker = self._require_vectors()
        items, bias = (pad_rows(table, self.log.n_items) for table in (ranker.items, ranker.bias))
        return ranker.compute_user_vectors(self.log.all_user_histories), items, bias

    def get_triplet_scores(self) -> tuple[ndarray, str]:
        """Return a score for each triplet, and whether it is "relevance" or "attention".

        Raises:
            OptionError: The model has neither.
        """
        if self.triplet_relevance is not None:
            return self.triplet_relevance, "relevance"
        if self.attention is not None:
            return self.attention.to_triplets[:, 0], "attention"
        raise OptionError(
            "audit needs a finished run that uses the KG: KGILPlus with use_relevance, KGIL or"
            f" KGAT. This run of {self.model} has no triplet scores."
        )

    def _create_explainer(self, history: Histories) -> PipelineExplainer | RankerExplainer:
        by_popularity = bool(history.is_cold_start[0]) and not self.supports_cold_start_users
        if self.pipeline is not None and not by_popularity:
            return PipelineExplainer(self.pipeline, history)
        return RankerExplainer(self.log, self.ranker, self.attention, history, by_popularity)

    def score_parts(self, history: Histories, items: ndarray) -> dict[str, ndarray]:
        """Return the named parts of one user's score for each item."""
        return self._create_explainer(history).compute_parts(items)

    def explain_score(self, history: Histories, item: int) -> ScoreExplanation:
        """Explain one user's score for `item`.

        Raises:
            OptionError: The model has no pipeline, attention weights or fold-in vectors.
        """
        has_fold_in = isinstance(self.ranker, VectorRanker) and self.supports_incremental_update
        if self.attention is None and not has_fold_in:
            raise OptionError(
                "explain needs a run of KGILPlus or KGIL, or of KGAT with a KG. This run is of"
                f" {self.model}."
            )
        return self._create_explainer(history).explain_item(item)

    def format_reasons(self, histories: Histories, items: ndarray) -> list[list[str]]:
        """Return one sentence for each of the items (users, k)."""
        reasons = []
        for row, own_items in enumerate(items.tolist()):
            explainer = self._create_explainer(histories.slice_rows(slice(row, row + 1)))
            reasons.append([*map(explainer.format_reason, own_items)])
        return reasons


def _join_blocks(blocks: list[tuple[ndarray, ndarray]], k: int) -> tuple[ndarray, ndarray]:
    if len(blocks) == 1:
        return blocks[0]
    empty = np.empty((0, k), np.float32), np.empty((0, k), np.int64)
    scores, items = map(np.concatenate, zip(empty, *blocks, strict=True))
    return scores, items
