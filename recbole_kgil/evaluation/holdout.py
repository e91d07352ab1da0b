"""Top-k evaluation of a scorer on the validation or test split."""

import copy
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy import ndarray
from tqdm import tqdm

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.datasets.loading import check_item_count
from recbole_kgil.evaluation.metrics import MetricEvaluator, Rankings
from recbole_kgil.evaluation.sampled import sample_candidates, split_into_blocks
from recbole_kgil.graph import Adjacency
from recbole_kgil.logs import track_progress
from recbole_kgil.nn.vectors import Vectors
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import select_top_entries
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.counts import CountRanker
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import (
    build_ground_truth,
    build_known_histories,
    build_test_histories,
)

BATCH_SIZE = 48 * 96  # users between progress updates; a multiple of the scorer's block size
MAX_REPORTED_USERS = 200_000  # a run reports a test split with more users on a sample
REPORTED_SAMPLE_SIZE = 30_000
MAX_REPORTED_VALIDATION_USERS = 16_384


class DeviceScorer:
    """The ranking methods of a `Scorer`, for a model in training, computed on its device.

    As in the trained model's scorer, a cold-start user gets the scores of `fallback`.
    """

    def __init__(self, vectors: Vectors, fallback: Scorer) -> None:
        self.vectors, self.fallback = vectors, fallback

    def top_k(self, histories: Histories, k: int) -> tuple[ndarray, ndarray]:
        """Return the scores and items (users, k), best first."""
        log, excluded = self.fallback.log, histories.excluded
        users, row_pointers, columns, unavailable = (
            torch.from_numpy(array).to(self.vectors.items.device)
            for array in (histories.user, excluded.ptr, excluded.col, ~log.data.offered)
        )
        adjacency = Adjacency(row_pointers, columns, None, columns, log.n_items, 1)
        top = self.vectors.top_k(users, adjacency, k, unavailable)
        scores, items = (tensor.detach().cpu().numpy() for tensor in top)
        cold = np.flatnonzero(histories.positives.degree == 0)
        scores[cold], items[cold] = self.fallback.top_k(histories.select_rows(cold), k)
        return scores, items

    def score_pairs(self, histories: Histories, rows: ndarray, items: ndarray) -> ndarray:
        """Return the score of each (row, item); -inf for an item that has no vector."""
        vectors = self.vectors
        scores = self.fallback.score_pairs(histories, rows, items)
        is_warm = histories.positives.degree[rows] > 0
        scores[is_warm] = -np.inf
        pairs = np.flatnonzero(is_warm & (items < len(vectors.items)))
        for block in split_into_blocks(len(pairs), vectors.items.shape[1]):
            user, item = histories.user[rows[pairs[block]]], items[pairs[block]].astype(np.int64)
            products = (vectors.users[user] * vectors.items[item]).sum(1) + vectors.bias[item]
            scores[pairs[block]] = products.detach().cpu().numpy()
        return scores


class Holdout:
    """A held-out split, in which each user ranks all items except those of the earlier splits.

    Every user with a target counts, cold-start users included, and so does a target that the
    model cannot recommend. Under `protocol=published` that includes an excluded training item.

    Args:
        config: Supplies the metrics, the cut-offs and the evaluation mode.
        splits: The data set.
        split: `valid` or `test`.

    Attributes:
        users: The indices of the users who have a target (users,), ascending.
        truth: Their targets (users, items).

    Raises:
        OptionError: A cut-off exceeds the number of items, or a metric is unsupported.
    """

    def __init__(self, config: KGILConfig, splits: SplitDataset, split: str) -> None:
        self.config, self.splits, self.split = config, splits, split
        self.k = max(config.options.topk)
        check_item_count(self.k, splits)
        earlier = [splits.train, splits.valid] if split == "test" else [splits.train]
        if not splits.task.predicts_future:
            earlier = [splits.train[:0]]
        truth = build_ground_truth(
            getattr(splits, split),
            Interactions.concatenate(earlier),
            (len(splits.users), len(splits.items)),
            splits.repeatable,
        )
        self.users = np.flatnonzero(truth.degree)
        self.truth = truth.select_rows(self.users)
        known = splits.merge_valid_into_train() if split == "test" else splits
        self.evaluator = MetricEvaluator(config, splits.train, known.n_users, known.n_items)

    def __len__(self) -> int:
        return len(self.users)

    @property
    def target_count(self) -> int:
        """The number of (user, item) pairs that the metrics count as relevant."""
        return len(self.truth.col)

    @cached_property
    def candidates(self) -> Csr | None:
        """The only items that each user ranks under uniN and popN; None for full ranking."""
        options = self.config.options
        return sample_candidates(self.splits, self.split, self.users, self.truth, options)

    def sample_users(self, max_users: int) -> Self:
        """Return this holdout restricted to a seeded sample of at most `max_users` users."""
        if len(self) <= max_users:
            return self
        random = np.random.default_rng(self.config.options.seed)
        rows, sample = np.sort(random.permutation(len(self))[:max_users]), copy.copy(self)
        sample.users, sample.truth = self.users[rows], self.truth.select_rows(rows)
        if self.candidates is not None:
            sample.candidates = self.candidates.select_rows(rows)
        return sample

    def select_reported_users(self) -> Self:
        """Return the users of a run's final metrics: all, or a sample past the size limit."""
        if self.split == "valid":
            return self.sample_users(MAX_REPORTED_VALIDATION_USERS)
        return self if len(self) <= MAX_REPORTED_USERS else self.sample_users(REPORTED_SAMPLE_SIZE)

    def build_histories(self, scorer: Scorer) -> Histories:
        """Return the input and the excluded items of each user, in the numbering of `scorer`."""
        if self.split == "test":
            return build_test_histories(scorer, self.splits, self.users)
        return build_known_histories(scorer, self.users)

    def _rank_histories(self, scorer: Scorer | DeviceScorer, histories: Histories) -> ndarray:
        if (candidates := self.candidates) is not None:
            scores = scorer.score_pairs(histories, candidates.row, candidates.col)
            scored = candidates.with_weights(scores)
            return select_top_entries(scored, histories.excluded, self.k)[1]
        lists = [np.empty((0, self.k), np.int64)]
        disable = None if self.config.options.show_progress else True  # None: unless on a terminal
        style = {"desc": self.split, "unit": "user", "leave": False, "delay": 1}
        with tqdm(total=len(self), disable=disable, **style) as bar:
            starts = range(0, len(self), BATCH_SIZE)
            for start in track_progress(starts, f"Ranking {self.split} batches", len(starts)):
                batch = histories.slice_rows(slice(start, min(start + BATCH_SIZE, len(self))))
                lists.append(scorer.top_k(batch, self.k)[1])
                bar.update(len(batch))
        return np.concatenate(lists)

    def rank_items(self, scorer: Scorer) -> ndarray:
        """Return each user's top items (users, k) under `scorer`."""
        return self._rank_histories(scorer, self.build_histories(scorer))

    def rank_items_by_vectors(self, vectors: Vectors, log: InteractionLog) -> ndarray:
        """Return each user's top items (users, k) under a model that is training on `log`."""
        fallback = Scorer("Pop", log, CountRanker.from_log(log), 0)
        return self._rank_histories(DeviceScorer(vectors, fallback), self.build_histories(fallback))

    def build_rankings(self, lists: ndarray) -> Rankings:
        """Return `lists` (users, k) paired with the users and their targets."""
        return Rankings(self.users, lists, self.truth)

    def compute_metrics(self, lists: ndarray) -> dict[str, float]:
        """Return the metrics of `lists` (users, k); empty if the split has no target."""
        return self.evaluator.compute_metrics(self.build_rankings(lists))

    def compute_user_metrics(self, lists: ndarray) -> dict[str, ndarray]:
        """Return each user's value of the metrics that are means over users."""
        return self.evaluator.compute_user_metrics(self.build_rankings(lists))

    def get_signed_metric(self, metrics: dict[str, float]) -> float:
        """Return the selection metric from `metrics`, negated if lower is better."""
        value = metrics[self.config.options.selection_metric]
        return value if self.config["valid_metric_bigger"] else -value

    def evaluate_scorer(self, scorer: Scorer) -> dict[str, float]:
        """Rank with `scorer`, and return the metrics."""
        return self.compute_metrics(self.rank_items(scorer))
