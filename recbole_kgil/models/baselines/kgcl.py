"""KGCL (Yang et al., 2022): views keep the interactions of items with stable KG embeddings."""

from collections.abc import Iterator
from typing import Any

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import KnowledgeRecommender
from torch import Tensor
from torch.nn.functional import cosine_similarity, leaky_relu

from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import (
    EmbeddingTables,
    TableModel,
    TripleBatch,
    create_embedding_table,
)
from recbole_kgil.models.graphs import build_knowledge_graph
from recbole_kgil.nn import losses
from recbole_kgil.options.baselines import KGCLOptions
from recbole_kgil.recbole.config import KGILConfig

MIN_KEEP_PROBABILITY = 0.3  # the paper's p_tau


class KGCL(TableModel, KnowledgeRecommender):
    views: list[tuple[Tensor, Tensor]] | None = None  # kept triplets, and interactions' weights

    options: KGCLOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        width, self.kg = self.options.embedding_size, build_knowledge_graph(dataset, self.device)
        self.users = create_embedding_table(self.n_users, width)
        self.entities = create_embedding_table(self.n_entities, width)
        self.relations = create_embedding_table(self.kg.edges.n_rels, width)
        self.of_entity = create_embedding_table(width, width)
        self.of_item = create_embedding_table(width, width)
        self.full_view = (
            layers.sample_edge_mask(self.kg.item_edges, 0, False),
            self.graph.compute_edge_weights(0.5, 0.5),
        )

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.users, self.entities)]

    def encode_items(self, kept: Tensor) -> Tensor:
        """Return x_i + sum of alpha x_e, with alpha = softmax LeakyReLU(r . W [x_e || x_i])."""
        edges, items = self.kg.item_edges, self.entities[: self.n_items]
        logits = layers.select_by_relation(
            self.entities @ (self.of_entity @ self.relations.T), edges.col, edges
        )
        logits = logits + layers.select_by_relation(
            items @ (self.of_item @ self.relations.T), edges.row, edges
        )
        attention = layers.compute_masked_softmax(edges, leaky_relu(logits, 0.2), kept)
        return items + layers.aggregate_neighbors(edges, attention, self.entities)

    def _propagate_view(self, kept: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        weights, items = (weight, self.graph.transpose_values(weight)), self.encode_items(kept)
        return layers.propagate_light_gcn(
            self.graph, [weights] * self.options.n_layers, self.users, items
        )

    def compute_tables(self) -> EmbeddingTables:
        return EmbeddingTables(*self._propagate_view(*self.full_view))

    def compute_keep_rates(self, first: Tensor, second: Tensor) -> Tensor:
        """Return each item's keep probability, from the similarity of its two KG views."""
        stability = cosine_similarity(self.encode_items(first), self.encode_items(second)).exp()
        low, high = stability.aminmax()
        scaled = ((stability - low) / (high - low).clamp(min=1e-9)).clamp(min=MIN_KEEP_PROBABILITY)
        return ((1 - self.options.inter_drop_rate) * scaled / scaled.mean()).clamp(max=1)

    @torch.no_grad()
    def sample_views(self) -> list[tuple[Tensor, Tensor]]:
        kept = [
            layers.sample_edge_mask(self.kg.item_edges, self.options.kg_drop_rate, True)
            for _ in range(2)
        ]
        probability = self.compute_keep_rates(*kept)[self.graph.by_user.col, None]
        return [
            (k, layers.compute_symmetric_weights(self.graph, probability.bernoulli())) for k in kept
        ]

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        self.views = self.views or self.sample_views()
        views = (self._propagate_view(*view) for view in self.views)
        sides, tau = zip(*views, batch[:2], strict=True), self.options.ssl_tau
        contrast = torch.stack(
            [losses.compute_info_nce_loss(a, b, ids, tau) for a, b, ids in sides]
        ).sum()
        penalty = self.compute_l2_penalty(*batch.select_rows(self.users, self.entities))
        return {"contrast": self.options.ssl_weight * contrast, "l2": penalty}

    def compute_kg_losses(self, batch: Interaction) -> dict[str, Tensor]:
        return {"kg": layers.compute_translation_loss(batch, self.entities, self.relations)}

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        self.views = None
        yield layers.sample_triplet_batches(self.kg.edges, len(train_data)), self.compute_kg_losses
        yield train_data, self.named_losses
