"""Differentiable operations along a graph's edges.

Node tables are (nodes, M, d) and edge values are (edges, M), for M environments. An operand
that all environments share has 1 in place of M, and is read once for all of them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from recbole_kgil.graph import Adjacency
from recbole_kgil.ops.backend import get_backend


def check_shape(name: str, tensor: Tensor, *sizes: int | tuple[int, ...]) -> None:
    """Raise `ValueError` unless `tensor` has the shape `sizes`. A tuple lists allowed sizes."""
    allowed = [size if isinstance(size, tuple) else (size,) for size in sizes]
    if tensor.dim() != len(allowed) or any(
        size not in choices for size, choices in zip(tensor.shape, allowed, strict=True)
    ):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have {sizes}")


class _Aggregate(Function):
    @staticmethod
    def forward(
        ctx: Any, graph: Adjacency, weight: Tensor, x: Tensor, scale: Tensor | None
    ) -> Tensor:
        ctx.graph, ctx.backend = graph, get_backend(x)
        ctx.save_for_backward(weight, x, scale)
        return ctx.backend.aggregate_neighbors(graph, weight, x, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_weight_grad = ctx.needs_input_grad[1]
        return None, *ctx.backend.compute_aggregate_gradients(
            ctx.graph, *ctx.saved_tensors, grad, needs_weight_grad
        )


def aggregate_neighbors(
    graph: Adjacency, weight: Tensor, x: Tensor, relations: Tensor | None = None
) -> Tensor:
    """Sum weight * relations[rel] * x[col] over the edges of each row.

    Args:
        graph: The edges.
        weight: (edges, M or 1)
        x: (columns, M or 1, d)
        relations: (n_rels, d), or None for no relation factor.

    Returns:
        (rows, M or 1, d)

    Raises:
        ValueError: A shape does not match `graph`.
    """
    envs = (1, max(weight.shape[-1], x.shape[1]))
    check_shape("weight", weight, graph.n_edges, envs)
    check_shape("x", x, graph.n_cols, envs, x.shape[-1])
    if relations is None:
        return _Aggregate.apply(graph, weight, x, None)
    if graph.rel is None:
        raise ValueError("relations must be None, because graph.rel is None")
    check_shape("relations", relations, graph.n_rels, x.shape[2])
    return _Aggregate.apply(graph, weight, x, relations[:, None])


class _EdgeDot(Function):
    @staticmethod
    def forward(ctx: Any, graph: Adjacency, left: Tensor, right: Tensor) -> Tensor:
        ctx.graph, ctx.backend = graph, get_backend(left)
        ctx.save_for_backward(left, right)
        return ctx.backend.compute_edge_dots(graph, left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        return (
            None,
            ctx.backend.aggregate_neighbors(ctx.graph, grad, right, None),
            ctx.backend.aggregate_neighbors(ctx.graph, grad, left, None, transpose=True),
        )


def compute_edge_dots(graph: Adjacency, left: Tensor, right: Tensor) -> Tensor:
    """Return left[row] . right[col] for each edge: (rows, M, d), (columns, M, d) -> (edges, M)"""
    check_shape("left", left, graph.n_rows, left.shape[1], left.shape[-1])
    check_shape("right", right, graph.n_cols, *left.shape[1:])
    return _EdgeDot.apply(graph, left, right)


class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, graph: Adjacency, values: Tensor, by_column: bool) -> Tensor:
        ctx.graph, ctx.by_column, ctx.backend = graph, by_column, get_backend(values)
        return ctx.backend.gather_values(values, graph.col if by_column else graph.row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.backend.sum_rows(ctx.graph, grad, transpose=ctx.by_column), None


def gather_row_values(graph: Adjacency, values: Tensor) -> Tensor:
    """Return the value of each edge's row: (rows, M) -> (edges, M)"""
    check_shape("values", values, graph.n_rows, values.shape[-1])
    return _Gather.apply(graph, values, False)


def gather_column_values(graph: Adjacency, values: Tensor) -> Tensor:
    """Return the value of each edge's column: (columns, M) -> (edges, M)"""
    check_shape("values", values, graph.n_cols, values.shape[-1])
    return _Gather.apply(graph, values, True)


class _RowSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, graph: Adjacency, logits: Tensor) -> Tensor:
        ctx.graph, ctx.backend = graph, get_backend(logits)
        out = ctx.backend.subtract_row_max(graph, logits).exp_()
        out /= gather_row_values(graph, ctx.backend.sum_rows(graph, out))
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (out,) = ctx.saved_tensors
        scaled = grad * out
        mean = gather_row_values(ctx.graph, ctx.backend.sum_rows(ctx.graph, scaled))
        return None, torch.addcmul(scaled, mean, out, value=-1)


def compute_row_softmax(graph: Adjacency, logits: Tensor) -> Tensor:
    """Return the softmax over each row's edges: (edges, 1) -> (edges, 1)"""
    check_shape("logits", logits, graph.n_edges, 1)
    return _RowSoftmax.apply(graph, logits)


class _RowSum(Function):
    @staticmethod
    def forward(ctx: Any, graph: Adjacency, values: Tensor) -> Tensor:
        ctx.graph = graph
        return get_backend(values).sum_rows(graph, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, gather_row_values(ctx.graph, grad)


def sum_rows(graph: Adjacency, values: Tensor) -> Tensor:
    """Return the sum over each row's edges: (edges, M) -> (rows, M)"""
    check_shape("values", values, graph.n_edges, values.shape[-1])
    return _RowSum.apply(graph, values)
