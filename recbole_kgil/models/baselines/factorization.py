"""FM and NFM as rankers, as in the KGAT paper: an item's entities are its features."""

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.model.abstract_recommender import KnowledgeRecommender
from torch import Tensor, nn
from torch.nn.functional import softplus

from recbole_kgil.graph import Adjacency
from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.pairs import PairModel
from recbole_kgil.models.baselines.tables import (
    EmbeddingTables,
    TableModel,
    TripleBatch,
    create_embedding_table,
)
from recbole_kgil.models.graphs import build_knowledge_graph
from recbole_kgil.nn.mlp import build_mlp
from recbole_kgil.options.baselines import NFMOptions
from recbole_kgil.recbole.config import KGILConfig


class ItemFeatures(nn.Module):
    """Item features: the id has the value 1, and each of n entities 1 / sqrt(n)."""

    def __init__(self, dataset: KnowledgeBasedDataset, width: int, device: torch.device) -> None:
        super().__init__()
        self.attributes = Adjacency.from_union([build_knowledge_graph(dataset, device).item_edges])
        self.value = self.attributes.degree.float().rsqrt()[self.attributes.row, None]
        self.factors = create_embedding_table(dataset.entity_num, width)
        self.linear = nn.Parameter(torch.zeros(dataset.entity_num, 1))

    def _sum_features(self, x: Tensor, power: int = 1) -> Tensor:
        return x[: self.attributes.n_rows] + layers.aggregate_neighbors(
            self.attributes, self.value**power, x
        )

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each item's summed factors, pooled pairwise products and linear term."""
        total = self._sum_features(self.factors)
        pooled = (total.square() - self._sum_features(self.factors.square(), 2)) / 2
        return total, pooled, self._sum_features(self.linear)


class FM(TableModel, KnowledgeRecommender):
    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        self.users = create_embedding_table(self.n_users, self.options.embedding_size)
        self.features = ItemFeatures(dataset, self.options.embedding_size, self.device)

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.users, self.features.factors)]

    def compute_tables(self) -> EmbeddingTables:
        """Return the tables. Terms without the user are one more column of the item table."""
        total, pooled, linear = self.features()
        items = torch.cat([total, pooled.sum(1, keepdim=True) + linear], 1)
        return EmbeddingTables(
            nn.functional.pad(self.users, (0, 1), value=float(self.recipe is None)), items
        )


class NFM(PairModel):
    """Neural FM. It is pretrained: from random vectors it learns little more than popularity."""

    options: NFMOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        width = self.options.embedding_size
        self.users = create_embedding_table(self.n_users, width)
        self.features = ItemFeatures(dataset, width, self.device)
        hidden = build_mlp(width, *self.options.mlp_hidden_size, 1)
        self.network = nn.Sequential(nn.Dropout(self.options.dropout_prob), hidden)

    @torch.no_grad()
    def pretrain(self) -> None:
        if self.options.initializer == "spectral":
            self.users[:], self.features.factors[: self.n_items] = self.compute_spectral_vectors()

    def compute_shared_tensors(self) -> tuple[Tensor, ...]:
        return self.features()

    def score_pairs(self, shared: tuple[Tensor, ...], user: Tensor, item: Tensor) -> Tensor:
        total, pooled, linear = (part.index_select(0, item) for part in shared)
        return (self.network(self.users.index_select(0, user) * total + pooled) + linear)[:, 0]

    def compute_ranking_loss(self, positive: Tensor, negative: Tensor) -> Tensor:
        return softplus(negative - positive).mean()

    def get_regularized_rows(self, batch: TripleBatch) -> list[Tensor]:
        return batch.select_rows(self.users, self.features.factors)
