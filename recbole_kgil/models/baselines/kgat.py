"""KGAT (Wang et al., 2019), with RecBole's aggregators and without dgl."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import KnowledgeRecommender
from recbole.model.knowledge_aware_recommender import kgat
from torch import Tensor, nn

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency, KnowledgeGraph
from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import EmbeddingTables, TableModel, create_embedding_table
from recbole_kgil.models.graphs import build_knowledge_graph
from recbole_kgil.options.baselines import KGATOptions
from recbole_kgil.recbole.config import KGILConfig


class KGAT(TableModel, KnowledgeRecommender):
    """The collaborative KG has entities first and users after them. Interactions are one more
    relation, and every edge has its inverse. As in the paper, TransR trains on all of it.
    """

    attention: Tensor

    options: KGATOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        widths = [self.options.embedding_size, *self.options.layers]
        relation_width = self.options.kg_embedding_size
        pairs, n_nodes = self.graph, self.n_entities + self.n_users
        interaction_relation = torch.full_like(pairs.users, self.n_relations - 1)
        interaction_triplets = torch.stack(
            [pairs.users + self.n_entities, interaction_relation, pairs.items], 1
        )
        triplets = torch.cat(
            [build_knowledge_graph(dataset, self.device).triplets, interaction_triplets]
        )
        self.edges = KnowledgeGraph(triplets, n_nodes, self.n_relations, self.n_items).edges
        self.nodes = create_embedding_table(n_nodes, widths[0])
        self.relations = create_embedding_table(self.edges.n_rels, relation_width)
        self.projections = nn.Parameter(
            torch.stack(
                [create_embedding_table(widths[0], relation_width).data for _ in self.relations]
            )
        )
        self.aggregator_layers = nn.ModuleList(
            kgat.Aggregator(*sizes, self.options.mess_dropout, self.options.aggregator_type)
            for sizes in pairwise(widths)
        )
        self.register_buffer("attention", 1 / self.edges.degree[self.edges.row, None])

    @torch.no_grad()
    def update_attentive_A(self) -> None:
        """Set the attention to each head's softmax of (W_r e_t) . tanh(W_r e_h + e_r)."""
        groups, members = self.edges.relation_groups
        heads = layers.multiply_by_relation(self.nodes[groups.row], groups.col, self.projections)
        queries = (heads + self.relations[groups.col]).tanh()
        queries = layers.multiply_by_relation(queries, groups.col, self.projections.mT)
        self.attention = ops.compute_row_softmax(
            self.edges, layers.compute_edge_products(members, queries, self.nodes)
        )

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.nodes[self.n_entities :], self.nodes)]

    def _apply_aggregator(self, layer: kgat.Aggregator, embeddings: Tensor) -> Tensor:
        neighborhood = layers.aggregate_neighbors(self.edges, self.attention, embeddings)
        if layer.aggregator_type == "gcn":
            output = layer.activation(layer.W(embeddings + neighborhood))
        elif layer.aggregator_type == "graphsage":
            output = layer.activation(layer.W(torch.cat([embeddings, neighborhood], 1)))
        else:
            output = layer.activation(layer.W1(embeddings + neighborhood)) + layer.activation(
                layer.W2(embeddings * neighborhood)
            )
        return layer.message_dropout(output)

    def compute_tables(self) -> EmbeddingTables:
        nodes, outputs = self.nodes, [self.nodes]
        for layer in self.aggregator_layers:
            nodes = self._apply_aggregator(layer, nodes)
            outputs.append(layers.normalize_rows(nodes))
        entities, users = torch.cat(outputs, 1).split([self.n_entities, self.n_users])
        return EmbeddingTables(users, entities)

    def compute_triplet_attention_weights(self) -> tuple[Adjacency, Tensor]:
        return self.edges, self.attention[:, 0]

    def compute_history_attention(self) -> Tensor:
        return self.attention[self.edges.ptr[self.n_entities] :, 0]

    def compute_kg_losses(self, batch: Interaction) -> dict[str, Tensor]:
        return {
            "kg": layers.compute_translation_loss(
                batch, self.nodes, self.relations, self.projections
            )
        }

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        yield train_data, self.named_losses
        yield layers.sample_triplet_batches(self.edges, len(train_data)), self.compute_kg_losses
        self.update_attentive_A()
