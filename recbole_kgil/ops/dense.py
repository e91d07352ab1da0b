"""Differentiable operations on whole node tables, in few passes over memory."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from recbole_kgil.graph import Adjacency, NegativeSets
from recbole_kgil.ops.backend import get_backend
from recbole_kgil.ops.message import check_shape

MIN_NORM = 1e-6


def _normalize_forward(backend: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unit vectors and the inverse norms."""
    inverse_norm = backend.compute_row_dots(x, x).clamp_(min=MIN_NORM**2).rsqrt_()
    return backend.scale_rows(x, inverse_norm), inverse_norm


def _normalize_backward(backend: Any, grad: Tensor, out: Tensor, inverse_norm: Tensor) -> Tensor:
    radial = -inverse_norm * backend.compute_row_dots(grad, out)
    return backend.add_scaled_rows(inverse_norm, grad, radial, out)


class _Normalize(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.backend = get_backend(x)
        out, inverse_norm = _normalize_forward(ctx.backend, x)
        ctx.save_for_backward(out, inverse_norm)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _normalize_backward(ctx.backend, grad.contiguous(), *ctx.saved_tensors)


def normalize_vectors(x: Tensor) -> Tensor:
    """Scale each vector of `x` (n, M, d) to norm 1. A zero vector stays zero."""
    return _Normalize.apply(x)


class _LogPartition(Function):
    """The gradient is computed with the value, while each block of scores is in the cache."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, weight: Tensor, scale: float) -> Tensor:
        table, device = keys.flatten(0, 1), keys.device
        ids = torch.arange(len(table), device=device).view(keys.shape[:2])
        sets = NegativeSets(
            torch.arange(len(queries), device=device), ids, keys.new_ones(ids.shape)
        )
        total, grad_queries, grad_rows = get_backend(keys).compute_log_partition(
            queries, table, sets, weight, scale
        )
        grad_keys = torch.zeros_like(table).index_add_(0, *grad_rows)
        ctx.save_for_backward(grad_queries, grad_keys.view(keys.shape))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad[:, None] for saved in ctx.saved_tensors), None, None


def compute_log_partition(queries: Tensor, keys: Tensor, weight: Tensor, scale: float) -> Tensor:
    """Return the sum over n of weight[n] * log sum over k of exp(scale * queries[n] . keys[g, k]).

    Args:
        queries: (n, M, d). Consecutive groups of ceil(n / G) share a set g of keys.
        keys: (G, K, M, d)
        weight: (n,)
        scale: Its product with any dot product must be below 80 in magnitude.

    Returns:
        (M,)

    Raises:
        ValueError: The shapes do not match.
    """
    check_shape("keys", keys, *keys.shape[:2], *queries.shape[1:])
    check_shape("weight", weight, len(queries))
    return _LogPartition.apply(queries, keys, weight, scale)


class _SampledSoftmax(Function):
    """One fused operation, so that each table's gradient is allocated once."""

    @staticmethod
    def forward(
        ctx: Any,
        pairs: Adjacency,
        weight: Tensor,
        users: Tensor,
        items: Tensor,
        negatives: NegativeSets,
        scale: float | Tensor,
    ) -> Tensor:
        backend = ctx.backend = get_backend(users)
        users, user_factor = _normalize_forward(backend, users)
        items, item_factor = _normalize_forward(backend, items)
        total, grad_users, grad_negatives = backend.compute_log_partition(
            users, items, negatives, weight * pairs.degree, scale
        )
        coefficient, by_item = -scale * weight[:, None], pairs.transpose
        edge_weight = backend.gather_values(coefficient, pairs.row)
        positives = backend.aggregate_neighbors(pairs, edge_weight, items, None)
        total += backend.compute_row_dots(users, positives).sum(0)
        grad_users += positives
        del positives
        edge_weight = backend.gather_values(coefficient, by_item.col)
        grad_items = backend.aggregate_neighbors(by_item, edge_weight, users, None)
        grad_items.index_add_(0, *grad_negatives)
        ctx.save_for_backward(grad_users, users, user_factor, grad_items, items, item_factor)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = (
            _normalize_backward(ctx.backend, grad_out, out, inverse_norm * grad)
            for grad_out, out, inverse_norm in (saved[:3], saved[3:])
        )
        return None, None, *gradients, None, None


def compute_sampled_softmax(
    pairs: Adjacency,
    weight: Tensor,
    users: Tensor,
    items: Tensor,
    negatives: NegativeSets,
    scale: float | Tensor,
) -> Tensor:
    """Return the weighted sum over pairs of log sum_j w_j exp(s_uj) - s_ui, s = scale * cosine.

    Groups of users share their negatives, so the first term is a batched matrix product.

    Args:
        pairs: users -> their positive items.
        weight: (U,) the weight of each of a user's pairs.
        users: (U, M, d)
        items: (I, M, d)
        negatives: Its `users` include every user who has a pair.
        scale: The inverse temperature, at most 50.

    Returns:
        (M,)

    Raises:
        ValueError: The shapes do not match.
        IndexError: On the CPU, an index in `negatives` is out of range.
    """
    check_shape("users", users, pairs.n_rows, *users.shape[-2:])
    check_shape("items", items, pairs.n_cols, *users.shape[1:])
    check_shape("weight", weight, pairs.n_rows)
    check_shape("negatives.weights", negatives.weights, *negatives.items.shape)
    return _SampledSoftmax.apply(pairs, weight, users, items, negatives, scale)
