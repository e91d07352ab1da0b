"""KGRec (Yang et al., 2023): attention scores pick triplets to reconstruct and edges to drop."""

import math
from typing import NamedTuple

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.model.abstract_recommender import KnowledgeRecommender
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from recbole_kgil import ops
from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import (
    EmbeddingTables,
    TableModel,
    TripleBatch,
    create_embedding_table,
)
from recbole_kgil.models.graphs import build_knowledge_graph
from recbole_kgil.nn.mlp import build_mlp
from recbole_kgil.options.baselines import KGRecOptions
from recbole_kgil.recbole.config import KGILConfig

HEAD_COUNT = 2


def _sample_gumbel(template: Tensor) -> Tensor:
    return -torch.empty_like(template).exponential_().log()


def _select_top_edges(scores: Tensor, candidates: Tensor, count: int) -> Tensor:
    """Return a mask (edges, 1) of the `count` highest `scores` among `candidates`."""
    scores = scores.masked_fill(candidates == 0, -torch.inf)
    top = scores.topk(min(count, len(scores)), 0, sorted=False).indices
    return torch.zeros_like(candidates).scatter_(0, top, 1.0) * candidates


class EdgeMasks(NamedTuple):
    """One step's sampled masks, with 0 or 1 for each edge."""

    triplets: Tensor  # the encoder's input
    masked: Tensor  # the reconstruction targets
    pairs: Tensor
    view_triplets: Tensor
    view_pairs: Tensor


class KGRec(TableModel, KnowledgeRecommender):
    options: KGRecOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        width = self.options.embedding_size
        self.edges = build_knowledge_graph(dataset, self.device).edges
        self.users = create_embedding_table(self.n_users, width)
        self.entities = create_embedding_table(self.n_entities, width)
        self.relations = create_embedding_table(self.edges.n_rels, width)
        self.query = create_embedding_table(width, width)
        self.heads = nn.ModuleList(build_mlp(width, width, width) for _ in range(2))
        self.history_weights = self.graph.compute_edge_weights(1, 0)

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.users, self.entities)]

    def compute_logits(self, entities: Tensor) -> Tensor:
        """Return (W e_h) . (W e_t * e_r) / sqrt(d / heads), for each head -> (edges, HEADS)"""
        (groups, members), keys = self.edges.relation_groups, entities @ self.query
        queries = keys.index_select(0, groups.row) * self.relations.index_select(0, groups.col)
        sides = (side.unflatten(1, (HEAD_COUNT, -1)) for side in (queries, keys))
        return ops.compute_edge_dots(members, *sides) / math.sqrt(keys.shape[1] / HEAD_COUNT)

    @torch.no_grad()
    def sample_masks(self) -> EdgeMasks:
        options, edges, by_user = self.options, self.edges, self.graph.by_user
        kept = layers.sample_edge_mask(edges, options.node_dropout_rate, True)
        pairs = layers.sample_edge_mask(by_user, options.node_dropout_rate, True)
        attention = layers.compute_masked_softmax(
            edges, self.compute_logits(self.entities).mean(1, keepdim=True), kept
        )
        rationale = attention * ops.gather_row_values(edges, ops.sum_rows(edges, kept))
        noisy, keep_rate = rationale + _sample_gumbel(rationale), 1 - options.ssl_drop_rate
        masked = _select_top_edges(noisy, kept, options.mae_size)
        masked = masked.maximum(_select_top_edges(torch.rand_like(kept), kept, options.mae_size))
        inverse = edges.transpose
        tail_rationale = (
            layers.compute_mean_weights(inverse, kept[inverse.origin]) * rationale[inverse.origin]
        )
        item_weights = ops.sum_rows(inverse, tail_rationale)[by_user.col]
        view_pairs = _select_top_edges(
            item_weights + _sample_gumbel(item_weights), pairs, int(keep_rate * pairs.sum())
        )
        view_triplets = _select_top_edges(noisy, kept, int(keep_rate * kept.sum()))
        return EdgeMasks(kept - masked, masked, pairs, view_triplets, view_pairs)

    def _normalize_rows(self, x: Tensor) -> Tensor:
        return layers.normalize_rows(x, self.options.mess_dropout_rate, self.training)

    def _propagate_layer(self, entities: Tensor, kept: Tensor) -> Tensor:
        parts = (
            self.compute_logits(entities).split(1, 1),
            entities.chunk(HEAD_COUNT, 1),
            self.relations.chunk(HEAD_COUNT, 1),
        )
        heads = [
            layers.aggregate_neighbors(
                self.edges, layers.compute_masked_softmax(self.edges, logits, kept), x, relations
            )
            for logits, x, relations in zip(*parts, strict=True)
        ]
        return torch.cat(heads, 1)

    def compute_tables(self) -> EmbeddingTables:
        masks = self.sample_masks() if self.training else None
        kept = masks.triplets if masks else layers.sample_edge_mask(self.edges, 0, False)
        item_weights = self.history_weights * masks.pairs if masks else self.history_weights
        all_users, all_entities, entities = self.users, self.entities, self.entities
        for _ in range(self.options.context_hops):
            users = self._normalize_rows(
                layers.aggregate_neighbors(
                    self.graph.by_user, item_weights, entities[: self.n_items]
                )
            )
            entities = self._normalize_rows(self._propagate_layer(entities, kept))
            all_users, all_entities = all_users + users, all_entities + entities
        return EmbeddingTables(all_users, all_entities, masks)

    def _encode_views(self, masks: EdgeMasks) -> tuple[Tensor, Tensor]:
        """Return the item embeddings of the interaction view and of the knowledge graph view."""
        graph, weight = self.graph, self.history_weights * masks.view_pairs
        mean = layers.compute_mean_weights(self.edges, masks.view_triplets)
        users = self.users
        entities = self.entities
        interaction_view = kg_view = items = entities[: self.n_items]
        for _ in range(self.options.context_hops):
            users, items = (
                self._normalize_rows(layers.aggregate_neighbors(graph.by_user, weight, items)),
                self._normalize_rows(
                    layers.aggregate_neighbors(graph.by_item, graph.transpose_values(weight), users)
                ),
            )
            entities = self._normalize_rows(
                layers.aggregate_neighbors(self.edges, mean, entities, self.relations)
            )
            interaction_view, kg_view = interaction_view + items, kg_view + entities[: self.n_items]
        return interaction_view, kg_view

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        options, edges, masks = self.options, self.edges, tables.extra
        assert edges.rel is not None
        edge = masks.masked.nonzero()[:, 0]
        head, tail = (tables.items.index_select(0, end[edge]) for end in (edges.row, edges.col))
        plausibility = (head * tail * self.relations.index_select(0, edges.rel[edge])).sum(1)
        views = zip(self.heads, self._encode_views(masks), strict=True)
        interaction_view, kg_view = (normalize(project(view[1:])) for project, view in views)
        other = torch.randperm(len(interaction_view), device=interaction_view.device)
        pairs = (
            (interaction_view, kg_view),
            (interaction_view, kg_view.index_select(0, other)),
            (interaction_view.index_select(0, other), kg_view),
        )
        cosines = torch.stack([(a * b).sum(1) for a, b in pairs]) / options.ssl_tau
        return super().compute_auxiliary_losses(tables, batch) | {
            "reconstruction": options.mae_weight
            * softplus(-plausibility).sum()
            / max(len(plausibility), 1),
            "contrast": options.ssl_weight * (cosines.logsumexp(0) - cosines[0]).mean(),
        }
