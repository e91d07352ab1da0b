"""The backend for CUDA and other devices: PyTorch's sparse products.

A relational aggregation is two products: edges to (row, relation) groups, and groups to rows.
Groups are processed in blocks, so no tensor has size edges x width. cuSPARSE requires distinct
columns in a row, so parallel edges are merged first.

Whatever depends on the values in a graph is computed on first use and cached. After that no
training operation here synchronizes with the host.
"""

import warnings
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from recbole_kgil.graph import Adjacency, NegativeSets

GROUP_BLOCK_SIZE = 1 << 20
SCORE_BLOCK_SIZE = 1 << 27


class _GroupBlock(NamedTuple):
    members: Adjacency  # groups -> columns
    edges: slice  # of the whole graph
    row: Tensor  # (groups,)
    relation: Tensor  # (groups,)


_group_blocks: WeakKeyDictionary[Adjacency, list[_GroupBlock]] = WeakKeyDictionary()


def _get_group_blocks(graph: Adjacency) -> list[_GroupBlock]:
    if graph not in _group_blocks:
        relations, groups = graph.relation_groups
        blocks = _group_blocks[graph] = []
        for start in range(0, groups.n_rows, GROUP_BLOCK_SIZE):
            stop = min(start + GROUP_BLOCK_SIZE, groups.n_rows)
            edges = slice(int(groups.ptr[start]), int(groups.ptr[stop]))
            keys = relations.row[start:stop], relations.col[start:stop]
            blocks.append(_GroupBlock(groups.slice_rows(start, stop), edges, *keys))
    return _group_blocks[graph]


def _build_csr(graph: Adjacency, values: Tensor) -> Tensor:
    shape = graph.n_rows, graph.n_cols
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls the CSR layout beta
        return torch.sparse_csr_tensor(
            graph.ptr_int32, graph.col, values.contiguous(), shape, check_invariants=False
        )


def _multiply_sparse(graph: Adjacency, weight: Tensor, x: Tensor) -> Tensor:
    if not graph.is_canonical:
        graph, merged_index = graph.merged_edges
        merged = weight.new_zeros(graph.n_edges, weight.shape[1])
        weight = merged.index_add_(0, merged_index, weight)
    if weight.shape[1] == 1:
        return (_build_csr(graph, weight[:, 0]) @ x.flatten(1)).unflatten(1, x.shape[1:])
    envs = zip(weight.unbind(1), x.expand(-1, weight.shape[1], -1).unbind(1), strict=True)
    return torch.stack([_build_csr(graph, w) @ table.contiguous() for w, table in envs], 1)


def aggregate_neighbors(
    graph: Adjacency, weight: Tensor, x: Tensor, scale: Tensor | None, transpose: bool = False
) -> Tensor:
    if transpose:
        graph = graph.transpose
        weight = gather_values(weight, graph.origin)
    if scale is None:
        return _multiply_sparse(graph, weight, x)
    out = x.new_zeros(graph.n_rows, max(weight.shape[1], x.shape[1]), x.shape[2])
    for members, edges, row, relation in _get_group_blocks(graph):
        sums = _multiply_sparse(members, weight[edges], x)
        out.index_add_(0, row, sums.mul_(gather_values(scale, relation)))
    return out


def compute_aggregate_gradients(
    graph: Adjacency,
    weight: Tensor,
    x: Tensor,
    scale: Tensor | None,
    grad: Tensor,
    needs_weight_grad: bool,
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    grad_x = aggregate_neighbors(graph, weight, grad, scale, transpose=True).sum_to_size(x.shape)
    if scale is None:
        if not needs_weight_grad:
            return None, grad_x, None
        return compute_edge_dots(graph, grad, x).sum_to_size(weight.shape), grad_x, None
    grad_weight, grad_scale = torch.zeros_like(weight), torch.zeros_like(scale)
    for members, edges, row, relation in _get_group_blocks(graph):
        incoming = gather_values(grad, row)
        per_group = _multiply_sparse(members, weight[edges], x).mul_(incoming).sum(1, keepdim=True)
        grad_scale.index_add_(0, relation, per_group)
        if needs_weight_grad:
            dots = compute_edge_dots(members, incoming * gather_values(scale, relation), x)
            grad_weight[edges] = dots.sum_to_size(weight[edges].shape)
    return grad_weight if needs_weight_grad else None, grad_x, grad_scale


def compute_edge_dots(graph: Adjacency, left: Tensor, right: Tensor) -> Tensor:
    if not graph.is_canonical:
        distinct, merged_index = graph.merged_edges
        return gather_values(compute_edge_dots(distinct, left, right), merged_index)
    pattern = _build_csr(graph, left.new_zeros(graph.n_edges))
    envs = zip(left.unbind(1), right.expand(-1, left.shape[1], -1).unbind(1), strict=True)
    dots = [torch.sparse.sampled_addmm(pattern, a.contiguous(), b.contiguous().T) for a, b in envs]
    return torch.stack([dot.values() for dot in dots], 1)


def subtract_row_max(graph: Adjacency, values: Tensor) -> Tensor:
    maximum = torch.segment_reduce(values, "max", offsets=graph.ptr, unsafe=True)
    return values - gather_values(maximum, graph.row)


def gather_values(values: Tensor, index: Tensor) -> Tensor:
    return values.index_select(0, index)


def sum_rows(graph: Adjacency, values: Tensor, transpose: bool = False) -> Tensor:
    count, index = (graph.n_cols, graph.col) if transpose else (graph.n_rows, graph.row)
    return values.new_zeros(count, values.shape[1]).index_add_(0, index, values)


def compute_row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(2)


def scale_rows(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor[:, :, None]


def add_scaled_rows(a: Tensor, x: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return torch.addcmul(a[:, :, None] * x, b[:, :, None], y)


def select_top_k(scores: Tensor, excluded: Adjacency, k: int) -> tuple[Tensor, Tensor]:
    scores = scores.index_put((excluded.row, excluded.col), scores.new_full((), -torch.inf))
    best, ids = scores.topk(k)
    return best, ids.masked_fill_(best == -torch.inf, 0)


def select_top_k_products(
    users: Tensor, items: Tensor, bias: Tensor, excluded: Adjacency, k: int
) -> tuple[Tensor, Tensor]:
    size, blocks = max(SCORE_BLOCK_SIZE // len(items), 1), []
    for start in range(0, len(users), size):
        scores = torch.addmm(bias, users[start : start + size], items.T)
        blocks.append(select_top_k(scores, excluded.slice_rows(start, start + size), k))
    best, ids = map(torch.cat, zip(*blocks, strict=True))
    return best, ids


def compute_log_partition(
    queries: Tensor, table: Tensor, sets: NegativeSets, weight: Tensor, scale: float | Tensor
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """Return the totals (M,), the queries' gradient, and the table's as (indices, rows)."""
    set_count, key_ids = len(sets.items), sets.items.flatten()
    padding = 0, -len(sets.users) % set_count  # with copies of row 0, of weight 0
    members = pad(sets.users, padding).view(set_count, -1)
    weights = pad(gather_values(weight, sets.users), padding).view(set_count, 1, -1)
    keys = (gather_values(table, key_ids) * scale).unflatten(0, sets.items.shape).transpose(1, 2)
    log_weights = sets.weights.log()[:, None, None]
    total = queries.new_zeros(queries.shape[1])
    grad_queries, grad_keys = torch.zeros_like(queries), torch.zeros_like(keys)
    size = max(SCORE_BLOCK_SIZE // (len(key_ids) * len(total)), 1)
    for ids, row_weight in zip(members.split(size, 1), weights.split(size, 2), strict=True):
        block = gather_values(queries, ids.flatten()).unflatten(0, ids.shape).transpose(1, 2)
        terms = (block @ keys.mT).add_(log_weights).exp_()  # (G, M, size, K)
        partition = terms.sum(3)
        total += (partition.log() * row_weight).sum((0, 2))
        factor = (row_weight / partition)[..., None]
        grad_block = (terms @ keys).mul_(factor).transpose(1, 2)
        grad_queries.index_add_(0, ids.flatten(), grad_block.flatten(0, 1))
        grad_keys += terms.mT @ (block * (factor * scale))
    return total, grad_queries, (key_ids, grad_keys.transpose(1, 2).flatten(0, 1))
