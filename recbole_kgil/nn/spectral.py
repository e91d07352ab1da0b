"""Initial vectors from the spectrum of the interactions."""

import math

import torch
from torch import Tensor

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency, InteractionGraph

OVERSAMPLING = 16
POWER_STEPS = 4
BLOCK_SIZE = 4096  # rows that are in float64 at once
JITTER = 0.01  # separates rows that the spectrum leaves equal or zero


def _sample_noise(active: Tensor, width: int, random: torch.Generator) -> Tensor:
    """Return Gaussian rows where `active`, so that unused ids consume no random numbers."""
    table = torch.zeros(len(active), width, device=active.device)
    table[active] = torch.randn(int(active.sum()), width, generator=random).to(active.device)
    return table


def compute_spectral_vectors(
    graph: InteractionGraph, width: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the leading singular vectors of the degree-normalized interaction matrix.

    Args:
        graph: The interactions.
        width: The number d of vectors.
        seed: Seeds the subspace iteration.

    Returns:
        Users (U, d) and items (I, d). A row without interactions is zero.
    """
    random = torch.Generator().manual_seed(seed)
    to_users = graph.compute_edge_weights(0.5, 0.5)
    to_items = graph.transpose_values(to_users)
    active = graph.user_degree > 0, graph.item_degree > 0
    basis = _sample_noise(active[1], width + OVERSAMPLING, random)
    for _ in range(POWER_STEPS):
        image = ops.aggregate_neighbors(graph.by_user, to_users, basis[:, None])
        basis = _orthonormalize_columns(
            ops.aggregate_neighbors(graph.by_item, to_items, image)[:, 0]
        )
    image = ops.aggregate_neighbors(graph.by_user, to_users, basis[:, None])[:, 0]
    values, rotation = _compute_spectrum(image)
    sides = image @ (rotation * values.rsqrt())[:, :width], basis @ rotation[:, :width]
    scale = math.sqrt(sum(int(rows.sum()) for rows in active) / (2 * width))
    users, items = (
        scale * side + JITTER / math.sqrt(width) * _sample_noise(rows, width, random)
        for side, rows in zip(sides, active, strict=True)
    )
    return users, items


def _compute_spectrum(table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared singular values, descending (inf if null), and the right vectors."""
    blocks = (block.double() for block in table.split(BLOCK_SIZE))
    values, vectors = torch.linalg.eigh(sum(block.T @ block for block in blocks))
    values = values.masked_fill(values < 1e-10 * values[-1], torch.inf)
    vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    return values.flip(0).float(), vectors.flip(1).float()


def _orthonormalize_columns(table: Tensor) -> Tensor:
    values, rotation = _compute_spectrum(table)
    return table @ (rotation * values.rsqrt())


def impute_zero_rows(edges: Adjacency, table: Tensor, hops: int = 2) -> Tensor:
    """Return `table` (N, d) with each zero row replaced by the mean of its nonzero neighbors."""
    for _ in range(hops):
        is_nonzero = table.any(1, keepdim=True)
        if (is_nonzero[:, 0] | (edges.degree == 0)).all():
            break
        counted = is_nonzero.float().index_select(0, edges.col)
        mean = ops.aggregate_neighbors(edges, counted, table[:, None])[:, 0]
        mean /= ops.sum_rows(edges, counted).clamp(min=1)
        table = torch.where(is_nonzero, table, mean)
    return table
