"""KRDN (Zhu et al., 2023): prunes triplets, and interactions on which two views disagree."""

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.model.abstract_recommender import KnowledgeRecommender
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from recbole_kgil import ops
from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import (
    EmbeddingTables,
    TableModel,
    TripleBatch,
    create_embedding_table,
)
from recbole_kgil.models.graphs import build_knowledge_graph
from recbole_kgil.options.baselines import KRDNOptions
from recbole_kgil.recbole.config import KGILConfig


class KRDN(TableModel, KnowledgeRecommender):
    """Each triplet is kept with a learned probability, whose gradient is estimated by DisARM
    from two antithetic samples. Evaluation keeps those above 0.5. A batch shares its negatives.
    """

    options: KRDNOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        width, self.kg = self.options.embedding_size, build_knowledge_graph(dataset, self.device)
        edges = self.kg.edges
        self.is_item_attribute = ((edges.row < self.n_items) != (edges.col < self.n_items)).float()[
            :, None
        ]
        self.users = create_embedding_table(self.n_users, width)
        self.entities = create_embedding_table(self.n_entities, width)
        self.cf_users = create_embedding_table(self.n_users, width)
        self.cf_items = create_embedding_table(self.n_items, width)
        self.relations = create_embedding_table(edges.n_rels, width)
        self.keep_logits = nn.Parameter(
            torch.empty(len(self.kg.triplets), 1).uniform_(0.5, 0.99).logit()
        )
        self.across, self.within = (
            nn.ModuleList(nn.Linear(width, width) for _ in range(self.options.context_hops))
            for _ in range(2)
        )

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.users, self.entities), (self.cf_users, self.cf_items)]

    def _average_relations(self, weight: Tensor) -> Tensor:
        groups, members = self.kg.edges.relation_groups
        return layers.aggregate_neighbors(groups, ops.sum_rows(members, weight), self.relations)

    def _propagate_entities(self, hop: int, entities: Tensor, kept: Tensor) -> Tensor:
        """Apply one layer. A relation multiplies on item-attribute edges, and adds on others."""
        edges = self.kg.edges
        across, within = (
            layers.compute_mean_weights(edges, kept * k)
            for k in (self.is_item_attribute, 1 - self.is_item_attribute)
        )
        product = self.across[hop](
            layers.aggregate_neighbors(edges, across, entities, self.relations)
        )
        total = self.within[hop](
            layers.aggregate_neighbors(edges, within, entities) + self._average_relations(within)
        )
        return (leaky_relu(product) + leaky_relu(total)) / 2

    def _propagate_users(
        self, users: list[Tensor], keys: list[Tensor], items: list[Tensor], pairs: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Return both views' user vectors, and the mask of interactions on which they agree."""
        by_user = self.graph.by_user
        for _ in range(self.options.max_iter):
            affinity = (
                layers.compute_edge_products(by_user, *view).sigmoid()
                for view in zip(users, keys, strict=True)
            )
            weights = [layers.compute_masked_softmax(by_user, logits, pairs) for logits in affinity]
            agreed = (
                (weights[0].sigmoid() - weights[1].sigmoid()).abs() < self.options.gamma
            ).float()
            views = zip(weights, items, strict=True)
            users = [
                layers.normalize_rows(layers.aggregate_neighbors(by_user, weight * agreed, x))
                for weight, x in views
            ]
        return users, agreed

    def propagate_views(self, triplets: Tensor, pairs: Tensor) -> EmbeddingTables:
        """Return both views' unit vectors, concatenated, given triplet and interaction masks."""
        graph, kept = self.graph, triplets.index_select(0, self.kg.triplet_of_edge)
        relation = self._average_relations(layers.compute_mean_weights(self.kg.edges, kept))[
            : self.n_items
        ]
        user_weights = layers.compute_mean_weights(graph.by_item, graph.transpose_values(pairs))
        users, entities, cf_items = [self.users, self.cf_users], self.entities, self.cf_items
        totals = [*users, entities[: self.n_items], cf_items]
        for hop in range(self.options.context_hops):
            items = [entities[: self.n_items], cf_items]
            cf_items = layers.normalize_rows(
                layers.aggregate_neighbors(graph.by_item, user_weights, users[1])
            )
            users, agreed = self._propagate_users(
                users, [items[0] * relation, items[1]], items, pairs
            )
            entities = layers.normalize_rows(self._propagate_entities(hop, entities, kept))
            outputs = *users, entities[: self.n_items], cf_items
            totals = [total + output for total, output in zip(totals, outputs, strict=True)]
        unit_vectors = [layers.normalize_rows(total) for total in totals]
        return EmbeddingTables(
            torch.cat(unit_vectors[:2], 1), torch.cat(unit_vectors[2:], 1), agreed
        )

    def compute_tables(self) -> EmbeddingTables:
        pairs = layers.sample_edge_mask(
            self.graph.by_user, self.options.node_dropout_rate, self.training
        )
        probability = self.keep_logits.detach().sigmoid()
        return self.propagate_views(
            probability.bernoulli() if self.training else (probability > 0.5).float(), pairs
        )

    def compute_ranking_loss(self, tables: EmbeddingTables, batch: TripleBatch) -> Tensor:
        """Return, over both views, 1 - cosine of agreed pairs plus the hard negatives' excess."""
        batch = batch._replace(negative=batch.negative[: self.options.n_negatives])
        rows = batch.select_rows(tables.users, tables.items)
        user, positive, negative = (side.unflatten(1, (2, -1)).transpose(0, 1) for side in rows)
        agreed = tables.extra[self.graph.by_user.find_edges(batch.user, batch.positive)[1], 0]
        excess = (user @ negative.mT - self.options.margin).relu()
        hard = excess.sum(2) / (excess > 0).sum(2).clamp(min=1)
        return (agreed * (1 - (user * positive).sum(2)) + hard).sum(0).mean()

    @torch.no_grad()
    def estimate_keep_gradient(self, noise: Tensor, pairs: Tensor, batch: TripleBatch) -> Tensor:
        """Return DisARM's estimate of the ranking loss's gradient with respect to `keep_logits`."""
        probability = self.keep_logits.sigmoid()
        first, second = (noise > 1 - probability).float(), (noise < probability).float()
        one, other = (
            self.compute_ranking_loss(self.propagate_views(k, pairs), batch)
            for k in (first, second)
        )
        return (one - other) / 2 * (first - second) * self.keep_logits.abs().sigmoid()

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        pairs = layers.sample_edge_mask(self.graph.by_user, self.options.node_dropout_rate, True)
        gradient = self.estimate_keep_gradient(torch.rand_like(self.keep_logits), pairs, batch)
        surrogate = (
            (self.keep_logits - self.keep_logits.detach()) * gradient
        ).sum()  # zero, with that gradient
        return {
            "l2": self.compute_l2_penalty(*batch.select_rows(self.users, self.entities)) + surrogate
        }
