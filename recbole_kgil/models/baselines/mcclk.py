"""RecBole's MCCLK (Zou et al., 2022) on our operations."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Self

import torch
from recbole.data.interaction import Interaction, cat_interactions
from recbole.model.knowledge_aware_recommender import mcclk
from torch import Tensor
from torch.nn.functional import normalize

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency
from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.relational import RelationalModel
from recbole_kgil.models.baselines.tables import AUXILIARY_BATCH_SIZE, EmbeddingTables, TripleBatch
from recbole_kgil.nn import losses
from recbole_kgil.options.baselines import MCCLKOptions


def _merge_batches(batches: Iterable[Interaction], count: int) -> Iterator[Interaction]:
    remaining = (batch for batch in batches)  # RecBole's loaders restart at each iter()
    while group := [*islice(remaining, count)]:
        yield cat_interactions(group)


class _NeighborIndex:
    """Each entity's k nearest neighbors by cosine, computed on demand."""

    def __init__(self, entities: Tensor, k: int) -> None:
        self.entities = normalize(entities)
        self.k = min(k, len(entities))
        self.ids = torch.full((len(entities), self.k), -1, device=entities.device)
        self.cosine = entities.new_zeros(self.ids.shape)

    def find_neighbors(self, rows: Tensor) -> Tensor:
        entities = self.entities
        if len(new := rows[self.ids[rows, 0] < 0]):
            no_exclusions = Adjacency.create_empty(len(new), len(entities)).to(entities.device)
            no_bias = entities.new_zeros(len(entities))
            found = ops.top_k_products(entities[new], entities, no_bias, no_exclusions, self.k)
            self.cosine[new], self.ids[new] = found
        return self.ids[rows].flatten()

    def build_graph(self, rows: Tensor, mixing_weight: float) -> tuple[Adjacency, Tensor]:
        """Return the edges of `rows`, and their normalized cosines times `mixing_weight`."""
        neighbors = self.find_neighbors(rows)
        self.find_neighbors(neighbors.unique())
        scale = self.cosine.sum(1).clamp(min=1e-6).rsqrt()
        weight = mixing_weight * (self.cosine * scale[:, None])[rows].flatten() * scale[neighbors]
        shape = len(self.entities), len(self.entities)
        graph = Adjacency.from_edges(rows.repeat_interleave(self.k), neighbors, shape)
        return graph, weight[graph.origin, None]


class MCCLK(RelationalModel, mcclk.MCCLK):
    """The graph of similar entities is found without an entities x entities matrix, and only as
    far as it reaches the items. It has no gradient, and in training it is rebuilt once an
    epoch rather than at every step.
    """

    DEFAULT_TEMPERATURE = 0.8
    options: MCCLKOptions
    _similar: list[tuple[Adjacency, Tensor]] | None = None

    def train(self, mode: bool = True) -> Self:
        self._similar = None
        return super().train(mode)

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        """Yield at max_steps `max_steps` batches, since each step propagates over both graphs."""
        max_steps = self.options.max_steps
        if max_steps is not None and self.recipe is None and len(train_data) > max_steps:
            train_data = _merge_batches(train_data, math.ceil(len(train_data) / max_steps))
        yield train_data, self.named_losses

    def _encode_without_attention(self) -> Tensor:
        mean = layers.compute_mean_weights(self.edges, self.sample_dropout_masks()[0])
        total = entities = self.entity_embedding.weight
        for _ in range(self.options.n_hops):
            relations = self.gcn.relation_embedding.weight
            entities = self.normalize_rows(
                layers.aggregate_neighbors(self.edges, mean, entities, relations)
            )
            total = total + entities
        return total

    @torch.no_grad()
    def _build_similarity_graphs(self) -> list[tuple[Adjacency, Tensor]]:
        if self.options.build_graph_separately:
            kg_entities = self._encode_without_attention()
        else:
            kg_entities = self._encode_structural_view(self.edges)[1]
        by_kg, raw = (
            _NeighborIndex(x, self.options.k) for x in (kg_entities, self.entity_embedding.weight)
        )
        rows = torch.arange(self.n_items, device=kg_entities.device)
        for _ in range(self.item_agg_layer - 1):
            rows = torch.cat([rows, by_kg.find_neighbors(rows), raw.find_neighbors(rows)]).unique()
        mixing_weight = self.options.lambda_coeff
        return [by_kg.build_graph(rows, 1 - mixing_weight), raw.build_graph(rows, mixing_weight)]

    def _encode_semantic_view(self) -> Tensor:
        if self._similar is None or not self.training:
            self._similar = self._build_similarity_graphs()
        entities = self.entity_embedding.weight
        total = entities[: self.n_items]
        for _ in range(self.item_agg_layer):
            entities = torch.stack(
                [layers.aggregate_neighbors(*each, entities) for each in self._similar]
            ).sum(0)
            total = total + entities[: self.n_items]
        return total / (self.item_agg_layer + 1)

    def _encode_structural_view(self, last: Adjacency) -> tuple[Tensor, Tensor]:
        """Return the users, and the entities that are rows of `last`, the last hop's edges."""
        kept, history_weights = self.sample_dropout_masks()
        mean, hops = layers.compute_mean_weights(self.edges, kept), self.options.n_hops
        relations = self.gcn.relation_embedding.weight
        all_users = users = self.user_embedding.weight
        entities = self.entity_embedding.weight
        all_entities = entities[: last.n_rows]
        for edges in [self.edges] * (hops - 1) + [last]:
            lengths = entities.square() @ relations.square().T  # |e * r| squared
            logits = layers.select_by_relation(lengths, edges.row, edges)
            logits = logits * layers.select_by_relation(lengths, edges.col, edges)
            edge_slice = slice(edges.n_edges)
            weight = (
                layers.compute_masked_softmax(edges, logits, kept[edge_slice]) * mean[edge_slice]
            )
            history = layers.aggregate_neighbors(
                self.graph.by_user, history_weights, entities[: self.n_items]
            )
            users = self.normalize_rows(
                history * (1 + (users @ relations.T).softmax(1) @ relations)
            )
            entities = self.normalize_rows(
                layers.aggregate_neighbors(edges, weight, entities, relations)
            )
            all_users = all_users + users
            all_entities = all_entities + entities[: last.n_rows]
        return all_users / (hops + 1), all_entities / (hops + 1)

    def compute_tables(self) -> EmbeddingTables:
        semantic = self._encode_semantic_view()
        kg_users, kg_items = self._encode_structural_view(self.item_edges)
        weights = (
            self.history_weights,
            self.graph.transpose_values(self.graph.compute_edge_weights(0, 1)),
        )
        raw = self.user_embedding.weight, self.entity_embedding.weight[: self.n_items]
        users, items = layers.propagate_light_gcn(self.graph, [weights] * self.lightgcn_layer, *raw)
        joined = torch.cat([kg_users, users], 1), torch.cat([kg_items, semantic + items], 1)
        return EmbeddingTables(*joined, (kg_users, users, semantic, items, kg_items))

    def compute_ranking_loss(self, tables: EmbeddingTables, batch: TripleBatch) -> Tensor:
        if self.options.loss_type == "BPR":
            return super().compute_ranking_loss(tables, batch)
        return losses.compute_binary_cross_entropy(
            *batch.compute_scores(tables.users, tables.items)
        )

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        """Return the L2 and contrastive terms. The latter are quadratic, so they use a sample."""
        sample = TripleBatch(*(ids[:AUXILIARY_BATCH_SIZE] for ids in batch))
        both = torch.cat([sample.positive, sample.negative])
        kg_users, users = (side.index_select(0, sample.user) for side in tables.extra[:2])
        semantic, items, kg_items = (side.index_select(0, both) for side in tables.extra[2:])
        local_loss = self.local_level_loss(semantic, items)
        global_loss = self.global_level_loss_1(kg_users, users)
        global_loss = global_loss + self.global_level_loss_2(kg_items, semantic + items)
        contrast = self.beta * (self.alpha * local_loss + (1 - self.alpha) * global_loss)
        return super().compute_auxiliary_losses(tables, batch) | {"contrast": contrast}
