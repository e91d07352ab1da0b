"""A knowledge graph, indexed for message passing."""

from functools import cached_property

import torch
from torch import Tensor

from recbole_kgil.graph.adjacency import Adjacency, compute_offsets


class KnowledgeGraph:
    """Triplets and their inverses, grouped by head. The inverse of relation r is r + n_relations.

    Args:
        triplets: (triplets, 3): head, relation, tail.
        n_entities: The number of entities.
        n_relations: The number of relations, without inverses.
        n_items: The number of items, which are the first entities.
        edges: A subset of the edges. By default, every triplet in both directions.
    """

    def __init__(
        self,
        triplets: Tensor,
        n_entities: int,
        n_relations: int,
        n_items: int,
        edges: Adjacency | None = None,
    ) -> None:
        self.triplets, self.n_relations = triplets, n_relations
        head, relation, tail = triplets.unbind(1)
        self.edges = edges or Adjacency.from_edges(
            torch.cat([head, tail]),
            torch.cat([tail, head]),
            (n_entities, n_entities),
            torch.cat([relation, relation + n_relations]),
            2 * n_relations,
        )
        self.item_edges = self.edges.slice_rows(0, n_items)
        self.triplet_of_edge = self.edges.origin % max(len(triplets), 1)

    @cached_property
    def edge_to_triplet(self) -> Adjacency:
        """An adjacency of one row, whose n-th column index is the triplet of edge n."""
        edges = self.edges
        return Adjacency(
            edges.ptr[[0, -1]], self.triplet_of_edge, None, edges.origin, len(self.triplets), 1
        )

    def sample_edges(self, weights: Tensor, max_neighbors: int) -> tuple[Tensor, Tensor]:
        """Keep `max_neighbors` edges of each entity by priority sampling, alike in every run.

        The heaviest edges are always kept, and the others in proportion to their weight. Keeping
        only the heaviest would bias the sums of high-degree entities.

        Args:
            weights: (edges,) positive.
            max_neighbors: The sample size for each entity.

        Returns:
            The ascending indices of the kept edges, and new weights (edges,) under which a sum
            over the kept edges estimates the sum over all.
        """
        edges, is_large = self.edges, self.edges.degree > max_neighbors
        candidates = is_large.index_select(0, edges.row).nonzero()[:, 0]
        row, hashed = edges.row[candidates].long(), edges.origin[candidates].long()
        for _ in range(2):
            hashed = (hashed ^ hashed >> 16) * 0x45D9F3B + 1 & 0xFFFFFFFF
        priority = weights[candidates] / ((hashed + 1) / 2**32)
        order = ((row << 32) - priority.view(torch.int32)).argsort(stable=True)  # descending
        starts = compute_offsets(edges.degree * is_large)
        rank = torch.arange(len(row), device=row.device) - starts[row]
        threshold = weights.new_zeros(edges.n_rows)
        threshold[is_large] = priority[order[rank == max_neighbors]]
        is_kept = torch.ones_like(weights, dtype=torch.bool)
        is_kept[candidates[order[rank >= max_neighbors]]] = False
        return is_kept.nonzero()[:, 0], weights.maximum(threshold.index_select(0, edges.row))

    def drop_unreachable_edges(self, kept: Tensor, depth: int) -> Tensor:
        """Return the edges of `kept` whose messages can reach an item in `depth` layers."""
        row, col = self.edges.row[kept], self.edges.col[kept]
        is_needed = torch.arange(self.edges.n_rows, device=row.device) < self.item_edges.n_rows
        for _ in range(depth - 1):
            is_needed = is_needed.index_fill(0, col[is_needed[row]].long(), True)
        return kept[is_needed[row]]

    def select_edges(self, kept: Tensor) -> tuple["KnowledgeGraph", Tensor]:
        """Return the subgraph of the ascending edges `kept`, and the indices of its triplets."""
        edges = self.edges
        assert edges.rel is not None
        used, triplet = self.triplet_of_edge[kept].unique(return_inverse=True)
        origin = triplet + len(used) * (edges.origin[kept] >= len(self.triplets))
        ptr = torch.searchsorted(kept, edges.ptr)
        subset = Adjacency(
            ptr, edges.col[kept], edges.rel[kept], origin.int(), edges.n_cols, edges.n_rels
        )
        sizes = edges.n_rows, self.n_relations, self.item_edges.n_rows
        return KnowledgeGraph(self.triplets[used], *sizes, subset), used.long()
