"""RecBole's collaborative filtering models, with RecBole's parameter names."""

from typing import Any

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.model.general_recommender import bpr, gcmc, lightgcn, ngcf, sgl
from torch import Tensor

from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import EmbeddingTables, TableModel, TripleBatch
from recbole_kgil.nn import losses
from recbole_kgil.options.baselines import LightGCNOptions, SGLOptions
from recbole_kgil.recbole.config import KGILConfig


class BPR(TableModel, bpr.BPR):
    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.user_embedding.weight, self.item_embedding.weight)]

    def compute_tables(self) -> EmbeddingTables:
        return EmbeddingTables(self.user_embedding.weight, self.item_embedding.weight)


class LightGCN(TableModel, lightgcn.LightGCN):
    options: LightGCNOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        self.tables = self.user_embedding.weight, self.item_embedding.weight
        weight = self.graph.compute_edge_weights(0.5, 0.5)
        self.weights = weight, self.graph.transpose_values(weight)

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [self.tables]

    def get_norm_adj_mat(self) -> Tensor:
        return torch.empty(0)  # skips RecBole's matrix, which is not used here

    def compute_tables(self) -> EmbeddingTables:
        return EmbeddingTables(
            *layers.propagate_light_gcn(self.graph, [self.weights] * self.n_layers, *self.tables)
        )

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        norms = self.reg_loss(*batch.select_rows(*self.tables), require_pow=self.require_pow)
        return {"l2": self.reg_weight * norms.sum()}


class SGL(TableModel, sgl.SGL):
    """RecBole's views and contrastive loss. Its sums over a batch are means here."""

    options: SGLOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        self.tables = self.user_embedding.weight, self.item_embedding.weight
        self.full_graph_weights = self._compute_edge_weights(
            torch.ones(self.graph.by_user.n_edges, device=self.device)
        )

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [self.tables]

    def create_adjust_matrix(self, is_sub: bool) -> None:
        """Skip RecBole's adjacency matrices, which are not used here."""

    def csr2tensor(self, matrix: None) -> None:
        """Skip the conversion of those matrices."""

    def _compute_edge_weights(self, keep_mask: Tensor) -> tuple[Tensor, Tensor]:
        weight = layers.compute_symmetric_weights(self.graph, keep_mask[:, None].float())
        return weight, self.graph.transpose_values(weight)

    def _sample_keep_mask(self, size: int) -> Tensor:
        return torch.randperm(size).to(self.device) >= int(size * self.drop_ratio)

    def _sample_view(self) -> tuple[Tensor, Tensor]:
        pairs = self.graph.by_user
        if self.options.type == "ND":
            return self._compute_edge_weights(
                self._sample_keep_mask(pairs.n_rows)[pairs.row]
                & self._sample_keep_mask(pairs.n_cols)[pairs.col]
            )
        return self._compute_edge_weights(self._sample_keep_mask(pairs.n_edges))

    def graph_construction(self) -> None:
        """Sample two views, as edge weights per layer. RecBole calls this before each epoch."""
        sample_count = self.n_layers if self.options.type == "RW" else 1
        self.views = [
            [self._sample_view() for _ in range(sample_count)] * (self.n_layers // sample_count)
            for _ in range(2)
        ]

    def forward(self, view: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        return layers.propagate_light_gcn(self.graph, view, *self.tables)

    def compute_tables(self) -> EmbeddingTables:
        return EmbeddingTables(*self.forward([self.full_graph_weights] * self.n_layers))

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        sides = zip(*map(self.forward, self.views), (batch.user, batch.positive), strict=True)
        users, items = (
            losses.compute_info_nce_loss(a, b, ids, self.ssl_tau) for a, b, ids in sides
        )
        return {
            "contrast": self.ssl_weight * (users + items),
            "l2": self.compute_l2_penalty(*batch.select_rows(*self.tables)),
        }


class NGCF(ngcf.NGCF):
    """NGCF without message dropout in evaluation, where RecBole leaves it on."""

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        self.dropout_in_training = config["message_dropout"]

    def train(self, mode: bool = True) -> Any:
        self.message_dropout = self.dropout_in_training * mode
        return super().train(mode)


class GCMC(gcmc.GCMC):
    """GCMC that encodes the graph once per evaluation, not once per block of users."""

    restore_tables: tuple[Tensor, Tensor] | None = None

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        if self.restore_tables is None:
            self.restore_tables = self.GcEncoder(self.user_features, self.item_features)
        return self.BiDecoder(*self.restore_tables, interaction[self.USER_ID], None)[:, 1]
