"""Selection of the score's bias and history weighting on validation users.

These settings do not affect training, so one set of vectors serves every trial. Trials rerank a
list of candidates for each user instead of all items, and the candidates follow the best setting.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from recbole_kgil import ops
from recbole_kgil.evaluation.holdout import DeviceScorer, Holdout
from recbole_kgil.graph import Adjacency
from recbole_kgil.models.recipe import ScoringSettings
from recbole_kgil.nn.vectors import Vectors
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.counts import CountRanker
from recbole_kgil.scoring.rankers.vectors import (
    UNSEEN_DEGREE,
    FoldIn,
    compute_recency_weights,
    compute_trend,
)
from recbole_kgil.scoring.scorer import Scorer

MAX_WEIGHT = 1000.0  # of a bias term; the vectors then only break ties
_WEIGHT_GRID = (*(step / 10 for step in range(11)), 1.2, 1.4, 1.7, 2, 3, 4, 8, 16, 64, MAX_WEIGHT)
GRIDS: dict[str, Sequence[float]] = {
    "trend": _WEIGHT_GRID,
    "popularity": _WEIGHT_GRID,
    "trend_half_life": tuple(2.0**power for power in range(-6, 5)),
    "recency_power": (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3),
}
CANDIDATES_PER_RANK = 4  # candidates for each user, as a multiple of the largest cut-off
MAX_ROUNDS = 4

Point = dict[str, float]


def find_local_maximum(
    grids: Mapping[str, Sequence[float]],
    start: Point,
    score: Callable[[Point], float],
    step_sizes: Sequence[int] = (1,),
) -> Point:
    """Return a grid point that scores no less than its neighbors, by pattern search from `start`.

    Args:
        grids: The ascending values of each coordinate.
        start: A value of each grid.
        score: The function to maximize. It is called once for each visited point.
        step_sizes: The distances to neighbors, along each axis and the diagonal of the first two.
    """
    axes = np.eye(len(grids), dtype=int)
    directions = [*axes, *[axes[:2].sum(0)] * (len(grids) > 1)]
    moves = [sign * size * axis for size in step_sizes for axis in directions for sign in (1, -1)]
    last = np.array([len(grid) - 1 for grid in grids.values()])

    def get_point(indices: Sequence[int]) -> Point:
        return {name: float(grids[name][index]) for name, index in zip(grids, indices, strict=True)}

    def get_neighbor(indices: tuple[int, ...], move: np.ndarray) -> tuple[int, ...]:
        return tuple(np.clip(indices + move, 0, last).tolist())

    score_indices = cache(lambda indices: score(get_point(indices)))
    best, previous = tuple(grids[name].index(start[name]) for name in grids), None
    while best != previous:
        previous = best
        for move in moves:
            while score_indices(best) < score_indices(neighbor := get_neighbor(best, move)):
                best = neighbor
    return get_point(best)


class SettingsSearch:
    """Evaluates `ScoringSettings` on a validation sample.

    Args:
        valid: The validation users.
        log: The training interactions.
        names: The fields of `ScoringSettings` to select.
    """

    def __init__(self, valid: Holdout, log: InteractionLog, names: Sequence[str]) -> None:
        self.valid, self.log = valid, log
        self.grids = {name: grid for name, grid in GRIDS.items() if name in names}
        self.fallback = Scorer("Pop", log, CountRanker.from_log(log), 0)
        self.histories = valid.build_histories(self.fallback)
        self._log_degree = np.log(np.maximum(log.item_degree, UNSEEN_DEGREE))
        self._get_trend = cache(lambda half_life: compute_trend(log, half_life))

    def _compute_bias(self, settings: ScoringSettings) -> Tensor:
        bias = settings.popularity * self._log_degree
        if settings.trend:
            bias = bias + settings.trend * self._get_trend(settings.trend_half_life)
        return torch.from_numpy(bias).float()

    def _compute_users(self, vectors: Vectors, fold_in: FoldIn | None, power: float) -> Tensor:
        """Return a vector for each validation user."""
        if fold_in is None:
            return vectors.users[torch.from_numpy(self.histories.user)]
        users = fold_in(compute_recency_weights(self.histories, power))
        return torch.from_numpy(users).to(vectors.items)

    def apply_settings(
        self, vectors: Vectors, fold_in: FoldIn | None, settings: ScoringSettings
    ) -> Vectors:
        """Return `vectors` with the bias of `settings`, and validation users folded in."""
        users = vectors.users
        if fold_in is not None:
            users = users.new_zeros(len(self.log.data.users), users.shape[1])
            rows = torch.from_numpy(self.histories.user)
            users[rows] = self._compute_users(vectors, fold_in, settings.recency_power)
        return Vectors(users, vectors.items, self._compute_bias(settings).to(vectors.items))

    def _retrieve_candidates(self, vectors: Vectors) -> Tensor:
        """Return items (users, count), padded with 0."""
        sampled, excluded = self.valid.candidates, self.histories.excluded
        if sampled is None:
            count = min(CANDIDATES_PER_RANK * self.valid.k, self.log.n_items)
            items = DeviceScorer(vectors, self.fallback).top_k(self.histories, count)[1]
        else:
            items = np.zeros((sampled.n_rows, max(sampled.degree.max(), self.valid.k)), np.int64)
            is_ranked = (sampled.col < self.log.n_items) & (
                excluded.find_entries(sampled.row, sampled.col) < 0
            )
            column = np.arange(len(sampled.col)) - sampled.ptr[sampled.row]
            items[sampled.row, column] = sampled.col * is_ranked
        return torch.from_numpy(items).long()

    def _search_candidates(
        self, vectors: Vectors, fold_in: FoldIn | None, start: ScoringSettings
    ) -> tuple[ScoringSettings, float]:
        """Return the best settings on the candidates of `start`, and their score."""
        device = vectors.items.device
        items = self._retrieve_candidates(self.apply_settings(vectors, fold_in, start)).to(device)
        rows = torch.arange(len(items), device=device).repeat_interleave(items.shape[1])
        pairs = Adjacency.from_edges(rows, items.flatten(), (len(items), len(vectors.items)))
        items = pairs.col.view(items.shape).long()

        @cache
        def compute_products(power: float) -> Tensor:
            users = self._compute_users(vectors, fold_in, power)
            products = ops.compute_edge_dots(pairs, users[:, None], vectors.items[:, None])
            return products.view(items.shape).masked_fill(items == 0, -torch.inf)

        @cache
        def score(settings: ScoringSettings) -> float:
            bias = self._compute_bias(settings).to(device)
            scores = compute_products(settings.recency_power) + bias.take(items)
            lists = items.gather(1, scores.topk(self.valid.k).indices).cpu().numpy()
            return self.valid.get_signed_metric(self.valid.compute_metrics(lists))

        point = {name: getattr(start, name) for name in self.grids}
        best = start._replace(
            **find_local_maximum(self.grids, point, lambda p: score(start._replace(**p)), (2, 1))
        )
        return best, score(best)

    @torch.no_grad()
    def select_settings(
        self,
        vectors: Vectors,
        fold_in: FoldIn | None,
        start: ScoringSettings,
        max_rounds: int = MAX_ROUNDS,
    ) -> tuple[ScoringSettings, float]:
        """Return the best settings near `start`, and their signed validation metric.

        Args:
            vectors: The model's vectors; their bias is ignored.
            fold_in: If given, it computes the user vectors instead.
            start: The fields to select have values of their grids.
            max_rounds: The maximum number of times that candidates are retrieved.
        """
        for _ in range(max_rounds):
            best, score = self._search_candidates(vectors, fold_in, start)
            if best == start:
                break
            start = best
        return best, score

    def find_count_baseline(self, settings: ScoringSettings) -> tuple[ScoringSettings, float]:
        """Return the better of the settings that rank as Pop and as Trending do, and its score."""
        settings = settings._replace(popularity=MAX_WEIGHT)
        options = [settings]
        if "trend" in self.grids:
            options = [settings._replace(trend=weight) for weight in (0.0, MAX_WEIGHT)]
        scored = []
        for option in options:
            bias = self._compute_bias(option).numpy()
            ranker = CountRanker(np.exp((bias - bias.max()) / MAX_WEIGHT), None, None)
            metrics = self.valid.evaluate_scorer(Scorer("Pop", self.log, ranker, 0))
            scored.append((option, self.valid.get_signed_metric(metrics)))
        return max(scored, key=lambda pair: pair[1])
