"""Baselines without epochs: item counts and item-to-item weights, each fitted as a ranker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from numpy import ndarray
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.model.general_recommender import itemknn
from recbole.utils import InputType, ModelType
from scipy.sparse import csr_array
from torch import Tensor, nn

from recbole_kgil.errors import OptionError
from recbole_kgil.options.baselines import BuyAgainOptions, TrendingOptions
from recbole_kgil.options.stock import EASEOptions, ItemKNNOptions
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.scoring.channels.ease import MAX_ITEMS, PENALTY, fit_ease_weights
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import multiply_sparse_dense
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.rankers.counts import HALF_LIVES, CountRanker
from recbole_kgil.scoring.rankers.item_weights import ItemWeightRanker
from recbole_kgil.scoring.split_views import build_training_log

PENALTY_FACTORS = (1, 0.5, 2, 0.25, 4)  # the grid for EASE, relative to its default penalty

RankerMetric = Callable[[Ranker], float]  # a validation score, where higher is better


def check_has_timestamps(dataset: KGDataset, model: str) -> None:
    """Raise `OptionError`, naming `model`, if the interactions of `dataset` have no timestamps."""
    if dataset.splits.train.time is None:
        raise OptionError(
            f"{model} needs the time of each interaction, and this data has none. Convert it with"
            " a time column, or use another model."
        )


class ClosedFormModel(GeneralRecommender):
    """A subclass implements `fit_ranker` and, for `SELECTED_OPTIONS`, `search_hyperparameters`."""

    input_type = InputType.POINTWISE
    type = ModelType.TRADITIONAL
    PLACEHOLDER = "fake_loss"  # RecBole's name for the parameter that an optimizer needs
    SELECTED_OPTIONS: tuple[str, ...] = ()  # selected on validation if they are null

    def __init__(self, config: KGILConfig, dataset: KGDataset) -> None:
        super().__init__(config, dataset)
        self.options: Any = config.options
        self.dataset = dataset
        self.register_parameter(self.PLACEHOLDER, nn.Parameter(torch.zeros(1)))
        self.null_options = [name for name in self.SELECTED_OPTIONS if config[name] is None]
        for name in self.null_options:  # stored with the weights; 0 until it is selected
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))
        self._cached_ranker: tuple[InteractionLog, Ranker] | None = None

    def fit_ranker(self, log: InteractionLog) -> Ranker:
        """Return the ranker of `log`, at the current hyperparameters."""
        raise NotImplementedError

    def search_hyperparameters(self, log: InteractionLog, metric: RankerMetric) -> dict[str, float]:
        """Return the values of `SELECTED_OPTIONS` that maximize `metric`."""
        return {}

    def get_hyperparameter(self, name: str, fallback: float) -> float:
        """Return the option `name` as given, or as selected, or else `fallback`."""
        if name not in self.null_options:
            return getattr(self.options, name)
        return float(self.get_buffer(name)) or fallback

    def select_hyperparameters(self, log: InteractionLog, metric: RankerMetric) -> dict[str, float]:
        """Select the null options by `metric`, store them with the weights, and return them."""
        selected = self.search_hyperparameters(log, metric) if self.null_options else {}
        for name in self.null_options:
            self.get_buffer(name).fill_(selected[name])
        self._cached_ranker = None
        return {name: selected[name] for name in self.null_options}

    def build_ranker(self, log: InteractionLog) -> Ranker:
        """Return the ranker of `log`, which is fitted once."""
        if self._cached_ranker is None or self._cached_ranker[0] is not log:
            self._cached_ranker = log, self.fit_ranker(log)
        return self._cached_ranker[1]

    @cached_property
    def _training_log(self) -> InteractionLog:
        return build_training_log(self.dataset.splits, self.dataset.splits.repeatable)

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        return self.get_parameter(self.PLACEHOLDER).sum() * 0

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        histories = self._training_log.build_histories(interaction[self.USER_ID].cpu().numpy())
        scores = self.build_ranker(self._training_log).compute_scores(histories)
        return torch.from_numpy(scores[:, : self.n_items]).to(self.device).flatten()

    def predict(self, interaction: Interaction) -> Tensor:
        users, row = interaction[self.USER_ID].unique(return_inverse=True)
        scores = self.full_sort_predict(Interaction({self.USER_ID: users})).view(len(users), -1)
        return scores[row, interaction[self.ITEM_ID]]


class Pop(ClosedFormModel):
    """Counts an item's distinct users. RecBole's counts batches, sampled negatives included."""

    def fit_ranker(self, log: InteractionLog) -> CountRanker:
        return CountRanker.from_log(log)


class Trending(ClosedFormModel):
    """Popularity with exponential time decay."""

    SELECTED_OPTIONS: tuple[str, ...] = ("half_life",)
    options: TrendingOptions

    def __init__(self, config: KGILConfig, dataset: KGDataset) -> None:
        super().__init__(config, dataset)
        check_has_timestamps(dataset, self.options.model)

    def search_hyperparameters(self, log: InteractionLog, metric: RankerMetric) -> dict[str, float]:
        half_life = self.options.half_life or CountRanker.select_half_lives(log, metric).half_life
        return {"half_life": cast(float, half_life)}

    def fit_ranker(self, log: InteractionLog) -> CountRanker:
        half_lives = (self.get_hyperparameter(name, log.horizon) for name in self.SELECTED_OPTIONS)
        return CountRanker.from_log(log, next(half_lives), next(half_lives, None))


class BuyAgain(Trending):
    """Ranks a user's own items by their decayed counts, and then the trending items."""

    SELECTED_OPTIONS = ("half_life", "own_half_life")
    options: BuyAgainOptions

    def __init__(self, config: KGILConfig, dataset: KGDataset) -> None:
        super().__init__(config, dataset)
        if not dataset.splits.repeatable:
            raise OptionError(
                "BuyAgain recommends items of the user's history: set repeatable=true."
            )

    def search_hyperparameters(self, log: InteractionLog, metric: RankerMetric) -> dict[str, float]:
        selected = super().search_hyperparameters(log, metric)
        own_half_life = self.options.own_half_life or max(
            (log.horizon * factor for factor in HALF_LIVES),
            key=lambda value: metric(CountRanker.from_log(log, selected["half_life"], value)),
        )
        return selected | {"own_half_life": own_half_life}


class ItemKNN(ClosedFormModel):
    """RecBole's similarities, without its stored table of every user's scores."""

    options: ItemKNNOptions

    def fit_ranker(self, log: InteractionLog) -> ItemWeightRanker:
        pairs = self.dataset.inter_matrix("csr").astype(np.float32)
        similarity = itemknn.ComputeSimilarity(pairs, self.options.k, self.options.shrink)
        weights = similarity.compute_similarity("item")[1].tocsr()
        return ItemWeightRanker(
            Csr.from_arrays(weights.indptr, weights.indices, weights.data, self.n_items)
        )


def _select_columns(rows: Csr, items: ndarray) -> Csr:
    matrix = csr_array((rows.weight, rows.col, rows.ptr), (rows.n_rows, rows.n_cols))[:, items]
    return Csr.from_arrays(matrix.indptr, matrix.indices, matrix.data, len(items))


@dataclass(frozen=True, eq=False)
class _TruncatedEASERanker(Ranker):
    """EASE over the `MAX_ITEMS` items of highest degree, to compare penalties cheaply."""

    kind: ClassVar[str] = "trial"

    items: ndarray
    weights: ndarray

    @classmethod
    def from_log(cls, log: InteractionLog, penalty: float) -> Self:
        count = min(MAX_ITEMS, np.count_nonzero(log.item_degree))
        items = np.argsort(-log.item_degree, kind="stable")[:count]
        return cls(items, fit_ease_weights(_select_columns(log.by_user, items), penalty))

    def compute_scores(self, histories: Histories) -> ndarray:
        scores = np.zeros((len(histories), histories.positives.n_cols), np.float32)
        profiles = _select_columns(histories.positives, self.items)
        scores[:, self.items] = multiply_sparse_dense(profiles, self.weights)
        return scores


def _compute_default_penalty(log: InteractionLog) -> float:
    return float(round(PENALTY * log.item_degree[log.item_degree > 0].mean()))


class EASE(ClosedFormModel):
    """Ridge regression of each item on all others (Steck, 2019)."""

    PLACEHOLDER = "dummy_param"
    SELECTED_OPTIONS = ("reg_weight",)
    options: EASEOptions

    def search_hyperparameters(self, log: InteractionLog, metric: RankerMetric) -> dict[str, float]:
        penalties = [_compute_default_penalty(log) * factor for factor in PENALTY_FACTORS]
        best = max(penalties, key=lambda value: metric(_TruncatedEASERanker.from_log(log, value)))
        return {"reg_weight": best}

    def fit_ranker(self, log: InteractionLog) -> ItemWeightRanker:
        penalty = self.get_hyperparameter("reg_weight", _compute_default_penalty(log))
        return ItemWeightRanker(fit_ease_weights(log.by_user, penalty))
