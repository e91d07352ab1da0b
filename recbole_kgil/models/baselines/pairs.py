"""Base class of the baselines that score one user-item pair at a time."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import KnowledgeRecommender
from recbole.utils import InputType
from torch import Tensor
from torch.nn.functional import normalize

from recbole_kgil.models.baselines.tables import TripleBatch
from recbole_kgil.models.graphs import build_interaction_graph
from recbole_kgil.nn import losses
from recbole_kgil.nn.spectral import compute_spectral_vectors
from recbole_kgil.options.baselines import EmbeddingOptions
from recbole_kgil.recbole.config import KGILConfig


class PairModel(KnowledgeRecommender):
    input_type = InputType.PAIRWISE
    options: EmbeddingOptions
    restore_shared: tuple[Tensor, ...] | None = None  # RecBole's prefix for evaluation caches

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        self.options = cast(EmbeddingOptions, config.options)
        self.graph = build_interaction_graph(dataset, self.device)

    def compute_spectral_vectors(self) -> tuple[Tensor, Tensor]:
        """Return unit vectors of users and items, which are zero without interactions."""
        users, items = compute_spectral_vectors(
            self.graph, self.options.embedding_size, self.options.seed
        )
        return normalize(users), normalize(items)

    def compute_shared_tensors(self) -> tuple[Tensor, ...]:
        """Return the tensors that all pairs need, which are computed once."""
        return ()

    def score_pairs(self, shared: tuple[Tensor, ...], user: Tensor, item: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_ranking_loss(self, positive: Tensor, negative: Tensor) -> Tensor:
        return losses.compute_binary_cross_entropy(positive, negative)

    def get_regularized_rows(self, batch: TripleBatch) -> list[Tensor]:
        raise NotImplementedError

    def named_losses(self, interaction: Interaction) -> dict[str, Tensor]:
        batch = TripleBatch(
            *(interaction[f] for f in (self.USER_ID, self.ITEM_ID, self.NEG_ITEM_ID))
        )
        self.restore_shared, shared = None, self.compute_shared_tensors()
        scores = (self.score_pairs(shared, batch.user, item) for item in batch[1:])
        penalty = self.options.reg_weight * losses.compute_l2_penalty(
            *self.get_regularized_rows(batch)
        )
        return {"ranking": self.compute_ranking_loss(*scores), "l2": penalty}

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        return torch.stack([*self.named_losses(interaction).values()]).sum()

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        yield train_data, self.named_losses

    def predict(self, interaction: Interaction) -> Tensor:
        if self.restore_shared is None:
            self.restore_shared = self.compute_shared_tensors()
        return self.score_pairs(
            self.restore_shared, interaction[self.USER_ID], interaction[self.ITEM_ID]
        )
