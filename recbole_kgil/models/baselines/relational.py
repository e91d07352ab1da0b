"""Base class of RecBole's KGIN and MCCLK: their graphs, and dropout on both."""

from typing import Any

from recbole.data.dataset import KnowledgeBasedDataset
from torch import Tensor, nn

from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import TableModel
from recbole_kgil.models.graphs import build_directed_edges
from recbole_kgil.options.baselines import RelationalOptions
from recbole_kgil.recbole.config import KGILConfig


class RelationalModel(TableModel):
    DEFAULT_TEMPERATURE: float  # of the model's own contrastive term

    options: RelationalOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        self.edges = build_directed_edges(dataset, self.device)
        self.item_edges = self.edges.slice_rows(0, self.n_items)
        self.history_weights = self.graph.compute_edge_weights(1, 0)

    def get_recbole_settings(self, config: KGILConfig) -> dict[str, Any]:
        temperature = None if self.options.loss == "softmax" else self.options.temperature
        return config.final_config_dict | {"temperature": temperature or self.DEFAULT_TEMPERATURE}

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.user_embedding.weight, self.entity_embedding.weight)]

    def get_norm_inter_matrix(self, mode: str) -> tuple[None, None]:
        return None, None  # skips RecBole's matrices, which are not used here

    def sample_dropout_masks(self) -> tuple[Tensor, Tensor]:
        """Return this step's triplet mask, and the weights of each user's items after dropout."""
        rate = self.options.mess_dropout_rate  # RecBole drops interactions at this rate
        kept = layers.sample_edge_mask(self.edges, self.options.node_dropout_rate, self.training)
        return kept, nn.functional.dropout(self.history_weights, rate, self.training)

    def normalize_rows(self, x: Tensor) -> Tensor:
        return layers.normalize_rows(x, self.options.mess_dropout_rate, self.training)

    def compute_l2_penalty(self, *rows: Tensor) -> Tensor:
        return self.reg_weight * self.reg_loss(*rows).sum()
