"""Features of how well a triplet agrees with others of the same relation and attribute."""

import torch
from torch import Tensor

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency, KnowledgeGraph

SKETCH_SIZE = 64  # dimension of the random projection of an entity's set of neighbors
CPU_BLOCK_SIZE = 1 << 11  # triplets whose vectors fit in the cache together
GPU_BLOCK_SIZE = 1 << 18


def _sum_neighbors(graph: Adjacency, table: Tensor) -> Tensor:
    return ops.aggregate_neighbors(graph, table.new_ones(graph.n_edges, 1), table[:, None])[:, 0]


def _compute_similarities(vector: Tensor, peer_sum: Tensor, peer_count: Tensor) -> list[Tensor]:
    """Return the cosine of `vector` with `peer_sum`, the peers' coherence, and the projection."""
    norm, peer_norm = vector.norm(dim=1), peer_sum.norm(dim=1)
    projection = torch.linalg.vecdot(vector, peer_sum) / norm.clamp(min=1e-2)
    cosine = projection / peer_norm.clamp(min=1e-3)
    return [3 * cosine, peer_norm / peer_count.clamp(min=1), projection.asinh()]


class AgreementFeatures:
    """Compares the subject of each triplet with its peers.

    The subject is the end at which the relation usually has items, and the other end is the
    attribute. The peers are the other subjects of that relation and attribute. The subject of a
    true triplet resembles its peers, both in its collaborative vector and in its other neighbors.
    The second comparison also applies to items without interactions.

    Args:
        kg: The triplets.
        items: (items, d) collaborative vectors.
        item_degree: (items,) the number of interactions.
    """

    N_FEATURES = 13

    def __init__(self, kg: KnowledgeGraph, items: Tensor, item_degree: Tensor) -> None:
        n_entities = kg.edges.n_rows
        self.degree = items.new_zeros(n_entities)
        self.degree[: len(items)] = item_degree
        self.is_warm = (self.degree > 0).float()
        head, self.relation, tail = kg.triplets.T.contiguous()
        tail_excess = self.is_warm[tail] - self.is_warm[head]
        is_inverted = (torch.bincount(self.relation, tail_excess, kg.n_relations) > 0)[
            self.relation
        ]
        self.subject = torch.where(is_inverted, tail, head)
        self.attribute = torch.where(is_inverted, head, tail)
        group_keys = self.attribute * kg.n_relations + self.relation
        keys, self.group = group_keys.unique(return_inverse=True)
        self.members = Adjacency.from_edges(self.group, self.subject, (len(keys), n_entities))
        self.kg_degree = kg.edges.degree.float()

        self.vectors = items.new_zeros(n_entities, items.shape[1])
        self.vectors[: len(items)] = ops.normalize_vectors(items[:, None])[:, 0]
        self.vectors *= self.is_warm[:, None]
        self.codes = torch.randn(n_entities, SKETCH_SIZE).to(items.device)
        self.codes /= SKETCH_SIZE**0.5 * (self.kg_degree + 1).log1p()[:, None]  # down-weights hubs
        self.sketch = _sum_neighbors(kg.edges, self.codes)

        self.group_size = self.members.degree.float()
        self.group_warm_count = _sum_neighbors(self.members, self.is_warm[:, None])[:, 0]
        self.group_vectors = _sum_neighbors(self.members, self.vectors)
        self.group_sketch = _sum_neighbors(self.members, self.sketch)
        self.group_sketch -= self.group_size[:, None] * self.codes[keys // kg.n_relations]

    def sample_same_relation(self, triplet: Tensor) -> Tensor:
        """Return a random triplet of the same relation for each `triplet`."""
        counts, relation = torch.bincount(self.relation), self.relation[triplet]
        offset = torch.randint(1 << 62, triplet.shape).to(triplet.device) % counts[relation]
        return self.relation.argsort(stable=True)[(counts.cumsum(0) - counts)[relation] + offset]

    def has_attribute(self, triplet: Tensor, donor: Tensor) -> Tensor:
        """Return whether the subject of each `triplet` already has the attribute of `donor`."""
        return self.members.has_edges(self.group[donor], self.subject[triplet])

    def compute_features(self, triplet: Tensor, donor: Tensor | None = None) -> Tensor:
        """Return the features (n, N_FEATURES) of each `triplet`.

        With `donor`, those of a corrupted triplet: `donor` with the subject of `triplet`.
        """
        size = CPU_BLOCK_SIZE if triplet.device.type == "cpu" else GPU_BLOCK_SIZE
        blocks = triplet.split(size)
        pairs = zip(blocks, blocks if donor is None else donor.split(size), strict=True)
        return torch.cat([self._compute_block_features(*pair) for pair in pairs])

    def _get_subject_vectors(self, triplet: Tensor) -> tuple[Tensor, Tensor]:
        """Return the subject's collaborative vector, and the sketch of its other neighbors."""
        subject = self.subject.take(triplet)
        sketch = self.sketch.index_select(0, subject)
        sketch -= self.codes.index_select(0, self.attribute.take(triplet))
        return self.vectors.index_select(0, subject), sketch

    def _compute_block_features(self, triplet: Tensor, donor: Tensor) -> Tensor:
        subject = self.subject.take(triplet)
        group, attribute = self.group.take(donor), self.attribute.take(donor)
        vector, sketch = vectors = self._get_subject_vectors(triplet)
        replaced = vectors if donor is triplet else self._get_subject_vectors(donor)
        peer_count = self.group_size.take(group) - 1
        warm_count = self.group_warm_count.take(group) - self.is_warm.take(self.subject.take(donor))
        peer_vectors = self.group_vectors.index_select(0, group).sub_(replaced[0])
        peer_sketch = self.group_sketch.index_select(0, group).sub_(replaced[1])
        columns = [
            *_compute_similarities(vector, peer_vectors, warm_count),
            *_compute_similarities(sketch, peer_sketch, peer_count),
            3 * torch.linalg.vecdot(vector, self.vectors.index_select(0, attribute)),
            peer_count.log1p() / 2,
            warm_count.log1p() / 2,
            self.degree.take(subject).log1p() / 2,
            self.is_warm.take(subject),
            self.kg_degree.take(subject).log() / 2,
            self.kg_degree.take(attribute).log() / 2,
        ]
        return torch.stack(columns, 1)
