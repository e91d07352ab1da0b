"""The base class of models whose score is an inner product of user and item vectors."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender
from torch import Tensor

from recbole_kgil.models.recipe import SampledSoftmax, ScoringSettings
from recbole_kgil.nn.vectors import Vectors
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import FoldIn, VectorRanker, hash_rows


class VectorRecommender(AbstractRecommender):
    """Implements RecBole's model interface, given `named_losses` and `compute_vectors`."""

    _vectors: Vectors | None = None

    def named_losses(self, interaction: Interaction) -> dict[str, Tensor]:
        """Return the weighted terms of the loss for a training batch."""
        raise NotImplementedError

    def compute_vectors(self) -> Vectors:
        """Return the user and item vectors of the current weights."""
        raise NotImplementedError

    def unpack_batch(self, interaction: Interaction) -> tuple[Tensor, ...]:
        """Return a training batch's users, positive items and negative items."""
        return tuple(interaction[f] for f in (self.USER_ID, self.ITEM_ID, self.NEG_ITEM_ID))

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the phases of an epoch: batches, with the function that returns their losses."""
        yield train_data, self.named_losses

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        self._vectors = None
        return torch.stack([*self.named_losses(interaction).values()]).sum()

    def train(self, mode: bool = True) -> Self:
        self._vectors = None
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._vectors = None
        super()._load_from_state_dict(*args)

    @torch.no_grad()
    def get_vectors(self) -> Vectors:
        """Return `compute_vectors` in evaluation mode, cached until the weights can change."""
        if self.training:
            try:
                return self.eval().get_vectors()
            finally:
                self.train()
        if self._vectors is None:
            self._vectors = self.compute_vectors()
        return self._vectors

    def predict(self, interaction: Interaction) -> Tensor:
        users, items, bias = self.get_vectors()
        user, item = interaction[self.USER_ID], interaction[self.ITEM_ID]
        return (users[user] * items[item]).sum(1) + bias[item]

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        users, items, bias = self.get_vectors()
        return torch.addmm(bias, users[interaction[self.USER_ID]], items.T).view(-1)

    def get_ranking_vectors(self, log: InteractionLog) -> Vectors:
        """Return `get_vectors` with the trend of `log`, the training interactions, in the bias."""
        recipe, vectors = getattr(self, "recipe", None), self.get_vectors()
        return recipe.add_trend(vectors, log) if isinstance(recipe, SampledSoftmax) else vectors

    def build_ranker(self, log: InteractionLog) -> VectorRanker:
        """Return the ranker of the current weights. `log` has the training interactions."""
        users, items, bias = map(copy_to_array, self.get_ranking_vectors(log))
        return VectorRanker(users, items, bias)


def copy_to_array(tensor: Tensor) -> np.ndarray:
    """Return a C-contiguous copy of `tensor` on the host."""
    return np.array(tensor.detach().cpu().numpy(), order="C")


def build_fold_in_ranker(
    vectors: Vectors,
    fold_in: FoldIn,
    log: InteractionLog,
    learned: np.ndarray,
    settings: ScoringSettings,
    use_attributes: bool,
    keeps_user_vectors: bool,
) -> VectorRanker:
    """Return a ranker that supports new users and incremental updates.

    Args:
        vectors: The trained vectors.
        fold_in: Computes a user vector from a history.
        log: The training interactions.
        learned: (items,) bool, whether the item keeps its trained vector. Others are imputed.
        settings: The bias and the weighting of histories.
        use_attributes: Whether attributes contribute to imputed vectors.
        keeps_user_vectors: Whether a user whose items are unchanged keeps the trained vector.
            Otherwise every user is folded in.
    """
    users, items, bias = map(copy_to_array, vectors)
    return VectorRanker(
        users,
        items,
        bias,
        fold_in=fold_in,
        learned=learned,
        trained_on=hash_rows(log.by_user)[: len(users)] * keeps_user_vectors,
        popularity=settings.popularity,
        trend=settings.trend,
        trend_half_life=settings.trend_half_life,
        recency_power=settings.recency_power,
        use_attributes=use_attributes,
    ).update_from_log(log)
