"""RecBole's RippleNet (Wang et al., 2018), with each hop continuing from the previous one."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.model.knowledge_aware_recommender import ripplenet
from torch import Tensor
from torch.nn.functional import embedding

from recbole_kgil.graph import Adjacency
from recbole_kgil.models.baselines import layers
from recbole_kgil.models.graphs import build_directed_edges
from recbole_kgil.options.stock import RippleNetOptions
from recbole_kgil.recbole.config import KGILConfig


def sample_next_hop(edges: Adjacency, memories: Tensor) -> Tensor:
    """Sample triplets whose heads are a user's current tails: (users, 3, n) -> (users, 3, n)

    A user whose tails have no edge keeps the previous hop's triplets.
    """
    assert edges.rel is not None
    tails = memories[:, 2]
    degree = edges.degree[tails]
    has_edges = degree.sum(1) > 0
    sampled = degree[has_edges].float().multinomial(tails.shape[1], replacement=True)
    edge = layers.sample_edges(edges, tails[has_edges].gather(1, sampled))
    next_memories = memories.clone()
    next_memories[has_edges] = torch.stack(
        [edges.row[edge], edges.rel[edge], edges.col[edge]], 1
    ).long()
    return next_memories


class RippleNet(ripplenet.RippleNet):
    """RecBole looks tensors up in a dict keyed by ints, so each of its later hops is a copy of
    the first. It also copies a width x width matrix for every triplet of a batch.
    """

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        options = cast(RippleNetOptions, config.options)
        first = torch.zeros(self.n_users, 3, self.n_memory, dtype=torch.long, device=self.device)
        for user, hops in self.ripple_set.items():
            first[user] = torch.stack(hops[0])
        self.memories = [first]  # for each hop, (users, 3, n): heads, relations and tails
        edges = build_directed_edges(dataset, self.device)
        for _ in range(1, self.n_hop):
            self.memories.append(
                sample_next_hop(edges, self.memories[-1]) if options.use_hops else first
            )

    def _get_relation_matrices(self) -> Tensor:
        return self.relation_embedding.weight.unflatten(1, (self.embedding_size, -1))

    def _project_entities(self, entities: Tensor, relations: Tensor) -> Tensor:
        """Return R e, for entities and relations (users, n) -> (users, n, d)"""
        pairs, inverse = (entities * self.n_relations + relations).unique(return_inverse=True)
        vectors = self.entity_embedding(pairs // self.n_relations)
        projected = layers.multiply_by_relation(
            vectors, pairs % self.n_relations, self._get_relation_matrices().mT
        )
        return embedding(inverse, projected)

    def _compute_scores(self, user: Tensor, items: Tensor) -> Tensor:
        """Return each user's scores of item vectors: (users or 1, items, d) -> (users, items)"""
        total = items.new_zeros(())
        for memories in self.memories:
            heads, relations, tails = memories[user].unbind(1)
            attention = (self._project_entities(heads, relations) @ items.mT).softmax(1)
            response = attention.mT @ self.entity_embedding(tails)
            items = self.transform_matrix(items + response)
            total = total + response
        return (items * total).sum(2)

    def forward(self, interaction: Interaction) -> Tensor:
        items = self.entity_embedding(interaction[self.ITEM_ID])
        return self._compute_scores(interaction[self.USER_ID], items[:, None])[:, 0]

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        items = self.entity_embedding.weight[None, : self.n_items]
        return self._compute_scores(interaction[self.USER_ID], items).view(-1)

    def named_losses(self, interaction: Interaction) -> dict[str, Tensor]:
        """Return RecBole's loss terms, computing each distinct user of the batch once."""
        users, repeats = interaction[self.USER_ID].unique(return_counts=True)
        weight = repeats[:, None] / (repeats.sum() * self.n_memory)
        kg_score = self.transform_matrix.weight.new_zeros(())
        norms = self.l2_loss(self.transform_matrix.weight).sum()
        for memories in self.memories:
            heads, relations, tails = memories[users].unbind(1)
            plausibility = (
                self.entity_embedding(heads) * self._project_entities(tails, relations)
            ).sum(2)
            kg_score = kg_score + (weight * plausibility.sigmoid()).sum()
            tables = self.entity_embedding, self.relation_embedding, self.entity_embedding
            for table, ids in zip(tables, (heads, relations, tails), strict=True):
                squares = embedding(ids, table.weight.square().sum(1, keepdim=True))[..., 0]
                norms = norms + ((weight * squares).sum() / (repeats.sum() * self.n_memory)).sqrt()
        return {
            "ranking": self.loss(self.forward(interaction), interaction[self.LABEL]),
            "kg": -self.kg_weight * kg_score,
            "l2": self.reg_weight * norms,
        }

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        return torch.stack([*self.named_losses(interaction).values()]).sum()

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        yield train_data, self.named_losses
