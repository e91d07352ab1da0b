"""Layers that several baselines use. Tables are (nodes, d), and edge values are (edges, 1)."""

from collections.abc import Iterator, Sequence

import torch
from recbole.data.interaction import Interaction
from torch import Tensor
from torch.nn.functional import softplus

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency, InteractionGraph


def aggregate_neighbors(
    graph: Adjacency, weight: Tensor, x: Tensor, relations: Tensor | None = None
) -> Tensor:
    """Return each row's weighted sum of `x`, multiplied by the edges' `relations` if given."""
    return ops.aggregate_neighbors(graph, weight, x[:, None], relations).squeeze(1)


def compute_edge_products(graph: Adjacency, left: Tensor, right: Tensor) -> Tensor:
    """Return the inner product of each edge's row in `left` and its column in `right`."""
    return ops.compute_edge_dots(graph, left[:, None], right[:, None])


def normalize_rows(x: Tensor, rate: float = 0.0, training: bool = False) -> Tensor:
    """Apply dropout, then L2 normalization. Uniform samples are cheaper than Bernoulli ones."""
    if training and rate:
        x = x * torch.rand_like(x).ge_(rate)
    return ops.normalize_vectors(x[:, None]).squeeze(1)


def sample_edge_mask(graph: Adjacency, rate: float, training: bool) -> Tensor:
    """Return 1 for each edge that dropout keeps, which is every edge outside training."""
    shape, device = (graph.n_edges, 1), graph.col.device
    if training and rate:
        return (torch.rand(shape, device=device) >= rate).float()
    return torch.ones(shape, device=device)


def compute_mean_weights(graph: Adjacency, kept: Tensor) -> Tensor:
    """Return weights that average each row's kept edges."""
    return kept / ops.gather_row_values(graph, ops.sum_rows(graph, kept).clamp(min=1))


def compute_masked_softmax(graph: Adjacency, logits: Tensor, kept: Tensor) -> Tensor:
    """Return the softmax of `logits` over each row's kept edges, and 0 for the others."""
    return ops.compute_row_softmax(graph, logits.masked_fill(kept == 0, -1e30)) * kept


def select_by_relation(table: Tensor, nodes: Tensor, graph: Adjacency) -> Tensor:
    """Return `table` (nodes, relations) at each edge's entry of `nodes` and its relation."""
    assert graph.rel is not None
    return table.reshape(-1, 1).index_select(0, nodes.long() * table.shape[1] + graph.rel)


def compute_symmetric_weights(graph: InteractionGraph, kept: Tensor) -> Tensor:
    """Return 1 / sqrt(user degree * item degree), counting only the kept interactions."""
    user_degree = ops.sum_rows(graph.by_user, kept)
    item_degree = ops.sum_rows(graph.by_item, graph.transpose_values(kept))
    degrees = ops.gather_row_values(graph.by_user, user_degree) * ops.gather_column_values(
        graph.by_user, item_degree
    )
    return kept * degrees.clamp(min=1).rsqrt()


def propagate_light_gcn(
    graph: InteractionGraph, weights: Sequence[tuple[Tensor, Tensor]], users: Tensor, items: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mean of layers 0 to L, given each layer's edge weights to users and to items."""
    user_sum, item_sum = users, items
    for to_users, to_items in weights:
        users, items = (
            aggregate_neighbors(graph.by_user, to_users, items),
            aggregate_neighbors(graph.by_item, to_items, users),
        )
        user_sum, item_sum = user_sum + users, item_sum + items
    return user_sum / (len(weights) + 1), item_sum / (len(weights) + 1)


def sample_edges(graph: Adjacency, nodes: Tensor) -> Tensor:
    """Return a random edge of each node, or -1 where the node is -1 or has no edge."""
    degree = graph.degree[nodes] * (nodes >= 0)
    edge = graph.ptr[:-1][nodes] + (torch.rand(nodes.shape).to(degree.device) * degree).long()
    return torch.where(degree > 0, edge, -1)


def sample_triplet_batches(graph: Adjacency, count: int, size: int = 2048) -> Iterator[Interaction]:
    """Yield `count` batches of random (head, relation, tail), each with a negative tail."""
    assert graph.rel is not None
    for _ in range(count):
        edge = torch.randint(graph.n_edges, (size,), device=graph.col.device)
        other = torch.randint_like(edge, 1, graph.n_cols)
        endpoints = {"head": graph.row[edge], "tail": graph.col[edge], "other": other}
        yield Interaction({"relation": graph.rel[edge]} | endpoints)


def compute_translation_loss(
    batch: Interaction, entities: Tensor, relations: Tensor, projections: Tensor | None = None
) -> Tensor:
    """Return the TransR loss with `projections` (R, d, k), or else the TransE loss."""
    head, tail, other = (entities.index_select(0, batch[end]) for end in ("head", "tail", "other"))
    differences, relation = torch.stack([head - tail, head - other], 1), batch["relation"]
    if projections is not None:
        differences = multiply_by_relation(differences, relation, projections)
    distances = (differences + relations.index_select(0, relation)[:, None]).square().sum(2)
    return softplus(distances[:, 0] - distances[:, 1]).mean()


def multiply_by_relation(x: Tensor, relation: Tensor, matrices: Tensor) -> Tensor:
    """Return x[n] @ matrices[relation[n]], without a copy of a matrix for each row."""
    order = relation.argsort(stable=True)
    segments = x.index_select(0, order).split(relation.bincount(minlength=len(matrices)).tolist())
    products = [
        segment @ matrix for segment, matrix in zip(segments, matrices, strict=True) if len(segment)
    ]
    return torch.cat(products).index_select(0, order.argsort())
