"""Negative sampling and training batches, from the training split alone."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from recbole.data.dataloader import TrainDataLoader
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.data.utils import get_dataloader
from recbole.sampler import KGSampler, Sampler
from recbole.utils import ModelType

from recbole_kgil.models.protocols import SupportsPhases
from recbole_kgil.nn.negatives import count_negative_sets, sample_by_weight
from recbole_kgil.options.baselines import AllNegativesOptions
from recbole_kgil.options.kgil import RecipeOptions
from recbole_kgil.recbole.config import KGILConfig

# Bounds on users x negatives under n_negatives=null. At a low temperature, fewer items dominate
# the softmax denominator, and a larger sample is needed to find them.
SCORES_PER_STEP = 20_000_000
LOW_TEMPERATURE_SCORES_PER_STEP = 50_000_000
LOW_TEMPERATURE = 0.1  # exclusive
MIN_NEGATIVES, MAX_NEGATIVES = 128, 2048


class TrainSampler(Sampler):
    """RecBole's sampler, vectorized.

    Unless `new_items` is set, it draws only items that occur in `train`: the existence of other
    items is information from the held-out splits.
    """

    def __init__(
        self,
        train: Dataset,
        distribution: str = "uniform",
        alpha: float = 1.0,
        new_items: bool = False,
    ) -> None:
        items = train.inter_feat[train.iid_field].numpy()
        self._degree = np.bincount(items, minlength=train.item_num)
        self._items = np.arange(1, train.item_num) if new_items else np.flatnonzero(self._degree)
        super().__init__("train", train, distribution, alpha)
        del self.used_ids  # built below on first use: shared negatives never need it

    def get_used_ids(self) -> None:
        return None

    @cached_property
    def used_ids(self) -> np.ndarray:
        """Each user's items. Empty for a user with all items, so that sampling terminates."""
        matrix = self.datasets[0].inter_matrix("csr")
        rows = np.split(matrix.indices, matrix.indptr[1:-1])
        return np.array([set(row.tolist() if len(row) < len(self._items) else ()) for row in rows])

    def _uni_sampling(self, sample_num: int) -> np.ndarray:
        return self._items[np.random.randint(len(self._items), size=sample_num)]

    def _build_alias_table(self) -> None:
        self._cumulative = np.cumsum(self._degree[self._items].astype(float) ** self.alpha)

    def _pop_sampling(self, sample_num: int) -> np.ndarray:
        points = np.random.random(sample_num) * self._cumulative[-1]
        return self._items[np.searchsorted(self._cumulative, points)]


class SharedNegativeLoader:
    """Batches in which groups of users share a set of negatives, all on the training device.

    By default there is one batch, because a graph model propagates over the whole graph at every
    step, however few pairs it scores.

    Attributes:
        shape: The number of sets, and the number of negatives in each.
    """

    def __init__(self, train: Dataset, options: RecipeOptions, device: torch.device) -> None:
        self.dataset, self.batch_size = train, options.train_batch_size or len(train)
        self.options = options
        self._pairs = {
            f: train.inter_feat[f].to(device) for f in (train.uid_field, train.iid_field)
        }
        users, items = self._pairs.values()
        degree = torch.bincount(items)
        self._cumulative = (degree.double() ** options.negative_power * (degree > 0)).cumsum(0)
        self._user_count = int(torch.bincount(users).count_nonzero())
        self.set_temperature(options.temperature or LOW_TEMPERATURE)

    def set_temperature(self, temperature: float) -> None:
        """Set `shape` for training at `temperature`, on which `n_negatives=None` depends."""
        is_low = temperature < LOW_TEMPERATURE
        scores = LOW_TEMPERATURE_SCORES_PER_STEP if is_low else SCORES_PER_STEP
        power_of_two = 1 << (scores // self._user_count).bit_length() >> 1
        count = self.options.n_negatives or min(max(power_of_two, MIN_NEGATIVES), MAX_NEGATIVES)
        self.shape = count_negative_sets(self._user_count), count

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    def __iter__(self) -> Iterator[Interaction]:
        data, batches = self.dataset, [self._pairs]
        if len(self) > 1:
            order = torch.randperm(len(data), device=self._cumulative.device)
            columns = [each[order].split(self.batch_size) for each in self._pairs.values()]
            batches = [dict(zip(self._pairs, p, strict=True)) for p in zip(*columns, strict=True)]
        for pairs in batches:
            negatives = sample_by_weight(self._cumulative, self.shape)
            yield Interaction(pairs | {data.config["NEG_PREFIX"] + data.iid_field: negatives})


def build_training_loader(config: KGILConfig, train: Dataset) -> Any:
    """Return the training batches that the model and the loss of `config` need."""
    options = config.options
    if isinstance(options, RecipeOptions) and options.loss == "softmax":
        return SharedNegativeLoader(train, options, config["device"])
    negatives = options.train_neg_sample_args
    new_items = isinstance(options, AllNegativesOptions) and options.sample_new_items
    sampler = TrainSampler(train, negatives.distribution, negatives.alpha, new_items)
    if issubclass(config.model_class, SupportsPhases):  # it needs no batches of triplets
        return TrainDataLoader(config, train, sampler, shuffle=True)
    kg_sampler = [KGSampler(train)] if config["MODEL_TYPE"] == ModelType.KNOWLEDGE else []
    return get_dataloader(config, "train")(config, train, sampler, *kg_sampler, shuffle=True)
