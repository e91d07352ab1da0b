"""KGIL's attention over the knowledge graph and over interactions."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency, KnowledgeGraph
from recbole_kgil.nn.generators import compute_group_means

RELEVANCE_EXPONENT = 4  # of a triplet's relevance in its attention weight
FULL_TRUST_MARGIN = 0.25  # of real over corrupted triplets, from which a relation has weight 1
MIN_TRUST = 0.1  # before squaring, so that an item without interactions has a nonzero vector


def compute_relevance_attention(kg: KnowledgeGraph, relevance: Tensor) -> Tensor:
    """Return each head's attention, proportional to relevance^4 / sqrt(tail degree).

    `relevance` (triplets,) -> (edges, 1)
    """
    edges = kg.edges
    log_relevance = ops.gather_column_values(kg.edge_to_triplet, relevance.log()[:, None])
    log_degree = ops.gather_column_values(edges, edges.degree[:, None].float().log())
    return ops.compute_row_softmax(edges, RELEVANCE_EXPONENT * log_relevance - log_degree / 2)


def compute_relation_trust(kg: KnowledgeGraph, relevance: Tensor) -> Tensor:
    """Return the weight of each edge's relation, from 0.01 to 1: (triplets,) -> (edges, 1)

    A relation whose triplets are indistinguishable from corrupted ones has mean relevance 1/2.
    """
    margin = compute_group_means(2 * relevance[:, None] - 1, kg.triplets[:, 1], kg.n_relations)
    trust = (margin / FULL_TRUST_MARGIN).clamp(MIN_TRUST, 1).square()
    return ops.gather_column_values(kg.edge_to_triplet, trust)


class KnowledgeAttention(nn.Module):
    """Eq. 3 to 5: attention over a head's relations, and then over its triplets."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, width)))
        self.key = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, width)))

    def compute_relation_scores(
        self, groups: Adjacency, entities: Tensor, relations: Tensor
    ) -> Tensor:
        """Return eq. 3 and 4, a softmax over each head's distinct relations: (groups, 1)"""
        keys = relations @ self.key @ self.query.T / math.sqrt(relations.shape[1])
        logits = ops.compute_edge_dots(groups, entities, keys[:, None])
        return ops.compute_row_softmax(groups, logits)

    def forward(self, edges: Adjacency, entities: Tensor, relations: Tensor) -> Tensor:
        """Return eq. 5: entities (N, 1, d), relations (R, d) -> (edges, 1)

        (e_h || g e_r) . (e_t || g e_r) equals e_h . e_t + g^2 |e_r|^2.
        """
        groups, members = edges.relation_groups
        norms = ops.gather_column_values(groups, relations.square().sum(1, keepdim=True))
        group_terms = self.compute_relation_scores(groups, entities, relations).square() * norms
        logits = ops.compute_edge_dots(edges, entities, entities)
        return ops.compute_row_softmax(edges, logits + ops.gather_row_values(members, group_terms))


class InteractionAttention(nn.Module):
    """Eq. 10: attention over a user's items. It is uniform at initialization."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.item = nn.Parameter(torch.zeros(width, 1))
        self.user = nn.Parameter(torch.zeros(width, 1))

    def forward(self, by_user: Adjacency, users: Tensor, items: Tensor) -> Tensor:
        """Return the weights: users (U, 1, d), items (I, 1, d) -> (edges, 1)"""
        item_terms = ops.gather_column_values(by_user, items.squeeze(1) @ self.item)
        user_terms = ops.gather_row_values(by_user, users.squeeze(1) @ self.user)
        return ops.compute_row_softmax(by_user, leaky_relu(item_terms + user_terms, 0.2))
