"""CKAN (Wang et al., 2020): users and items as attentive sums over sampled sets of triplets."""

from collections.abc import Iterator

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.model.abstract_recommender import KnowledgeRecommender
from torch import Tensor

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency
from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import (
    EmbeddingTables,
    TableModel,
    TripleBatch,
    create_embedding_table,
)
from recbole_kgil.models.graphs import build_knowledge_graph
from recbole_kgil.nn import losses
from recbole_kgil.nn.mlp import build_mlp
from recbole_kgil.options.baselines import CKANOptions
from recbole_kgil.recbole.config import KGILConfig


def _sample_neighbors(graph: Adjacency, nodes: Tensor) -> Tensor:
    edge = layers.sample_edges(graph, nodes)
    return torch.where(edge >= 0, graph.col[edge].long(), -1)


class CKAN(TableModel, KnowledgeRecommender):
    """A user's sets start from its items, and an item's from the items of its users."""

    options: CKANOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        width = self.options.embedding_size
        self.edges = build_knowledge_graph(dataset, self.device).edges
        self.entities = create_embedding_table(self.n_entities, width)
        self.relations = create_embedding_table(self.edges.n_rels, width)
        self.attention = build_mlp(2 * width, width, width, 1)
        graph, size = self.graph, self.options.set_size
        users, items = (
            torch.arange(n, device=self.device)[:, None].expand(-1, size)
            for n in (self.n_users, self.n_items)
        )
        related = _sample_neighbors(graph.by_user, _sample_neighbors(graph.by_item, items))
        starts = _sample_neighbors(graph.by_user, users), torch.where(related >= 0, related, items)
        self.sets = [[*self._sample_triplet_sets(start, self.options.n_layers)] for start in starts]
        self.history_weights = self.graph.compute_edge_weights(1, 0)

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        unused_users = self.entities.new_empty(self.n_users, self.options.embedding_size)
        return [(unused_users, self.entities)]

    def _sample_triplet_sets(self, heads: Tensor, hops: int) -> Iterator[tuple[Adjacency, Tensor]]:
        """Yield each hop's edges to the sampled tails, and their (head, relation) groups."""
        for _ in range(hops):
            edge = layers.sample_edges(self.edges, heads)
            owner, sampled = (edge >= 0).nonzero()[:, 0], edge[edge >= 0]
            tails = Adjacency.from_edges(
                owner, self.edges.col[sampled], (len(edge), self.n_entities)
            )
            yield tails, self.edges.relation_groups[1].row[sampled][tails.origin]
            heads = torch.where(edge >= 0, self.edges.col[edge].long(), -1)

    def compute_tables(self) -> EmbeddingTables:
        groups = self.edges.relation_groups[0]
        endpoints = (
            self.entities.index_select(0, groups.row),
            self.relations.index_select(0, groups.col),
        )
        logits = self.attention(torch.cat(endpoints, 1)).sigmoid()
        items = self.entities[: self.n_items]
        sides = [
            [layers.aggregate_neighbors(self.graph.by_user, self.history_weights, items)],
            [items],
        ]
        for parts, sets in zip(sides, self.sets, strict=True):
            for tails, group in sets:
                weight = ops.compute_row_softmax(tails, logits.index_select(0, group))
                parts.append(layers.aggregate_neighbors(tails, weight, self.entities))
        return EmbeddingTables(torch.cat(sides[0], 1), torch.cat(sides[1], 1))

    def compute_ranking_loss(self, tables: EmbeddingTables, batch: TripleBatch) -> Tensor:
        return losses.compute_binary_cross_entropy(
            *batch.compute_scores(tables.users, tables.items)
        )
