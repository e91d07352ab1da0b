"""The CPU backend: passes tensors to the numba kernels without copying them."""

import math

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from recbole_kgil.graph import Adjacency, NegativeSets
from recbole_kgil.graph.adjacency import check_indices
from recbole_kgil.kernels import message as kernels
from recbole_kgil.kernels import ranking as ranking_kernels
from recbole_kgil.kernels import simd
from recbole_kgil.kernels import softmax as softmax_kernels


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a contiguous array that shares the memory of `tensor` where possible."""
    return tensor.detach().contiguous().numpy()


def to_tiles(tensor: Tensor | None) -> np.ndarray | None:
    """View (n, a, b) as n tiles, and (n, a) as n column tiles."""
    if tensor is None:
        return None
    if tensor.dtype != torch.float32:
        raise TypeError(f"the kernels take float32, not {tensor.dtype}")
    return simd.view_as_tiles(to_array(tensor if tensor.dim() == 3 else tensor[:, :, None]))


def _allocate_tensor(*shape: int) -> Tensor:
    """Return an uninitialized float32 tensor that is aligned to a cache line.

    PyTorch asks for aligned memory, for which glibc cannot reuse a freed block of the very same
    size. A step's heap would grow by half.
    """
    raw = np.empty(math.prod(shape) + 16, np.float32)
    start = -raw.ctypes.data % 64 // 4
    return torch.from_numpy(raw[start : start + len(raw) - 16].reshape(shape))


def sync_thread_count() -> None:
    """Set numba's thread count to PyTorch's."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # numba's start-up resets a shared OpenMP pool
        torch.set_num_threads(threads)


def _get_row_arrays(graph: Adjacency) -> tuple[np.ndarray, np.ndarray]:
    sync_thread_count()
    return to_array(graph.partition_offsets), to_array(graph.ptr)


def _get_edge_arrays(
    graph: Adjacency, relations: bool, slots: bool
) -> tuple[np.ndarray | None, ...]:
    rel = to_array(graph.rel) if relations and graph.rel is not None else None
    return (
        *_get_row_arrays(graph),
        to_array(graph.col),
        rel,
        to_array(graph.origin) if slots else None,
    )


def aggregate_neighbors(
    graph: Adjacency, weight: Tensor, x: Tensor, scale: Tensor | None, transpose: bool = False
) -> Tensor:
    graph = graph.transpose if transpose else graph
    out = _allocate_tensor(graph.n_rows, max(weight.shape[1], x.shape[1]), x.shape[2])
    edge_arrays = _get_edge_arrays(graph, scale is not None, transpose)
    kernels.aggregate_neighbors(
        *edge_arrays, to_tiles(weight), to_tiles(x), to_tiles(scale), to_tiles(out)
    )
    return out


def compute_aggregate_gradients(
    graph: Adjacency,
    weight: Tensor,
    x: Tensor,
    scale: Tensor | None,
    grad: Tensor,
    needs_weight_grad: bool,
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    reverse = graph.transpose
    parts, *edge_arrays = _get_edge_arrays(reverse, scale is not None, True)
    if scale is not None:
        # Each partition has a gradient table of all relations, which must not outgrow its edges.
        n_parts = min(reverse.n_edges // (4 * graph.n_rels) + 1, len(reverse.partition_offsets) - 1)
        parts = to_array(
            reverse.partition_offsets[
                torch.arange(n_parts + 1) * (len(reverse.partition_offsets) - 1) // n_parts
            ]
        )
    grad_weight = _allocate_tensor(*weight.shape) if needs_weight_grad else None
    grad_x = _allocate_tensor(*x.shape)
    grad_scale = None if scale is None else x.new_zeros(n_parts * graph.n_rels, 1, x.shape[2])
    operands = weight, x, scale, grad, grad_weight, grad_x, grad_scale
    kernels.compute_aggregate_gradients(parts, *edge_arrays, *map(to_tiles, operands), graph.n_rels)
    if grad_scale is not None:
        grad_scale = grad_scale.unflatten(0, (n_parts, -1)).sum(0)
    return grad_weight, grad_x, grad_scale


def compute_edge_dots(graph: Adjacency, left: Tensor, right: Tensor) -> Tensor:
    out = _allocate_tensor(graph.n_edges, left.shape[1])
    kernels.compute_edge_dots(
        *_get_row_arrays(graph), to_array(graph.col), to_tiles(left), to_tiles(right), to_tiles(out)
    )
    return out


def subtract_row_max(graph: Adjacency, values: Tensor) -> Tensor:
    out = _allocate_tensor(*values.shape)
    kernels.subtract_row_max(
        *_get_row_arrays(graph), to_array(values).ravel(), to_array(out).ravel()
    )
    return out


def gather_values(values: Tensor, index: Tensor) -> Tensor:
    sync_thread_count()
    out = _allocate_tensor(len(index), values.shape[1])
    kernels.gather_values(to_array(index), to_tiles(values[:, None]), to_tiles(out[:, None]))
    return out


def sum_rows(graph: Adjacency, values: Tensor, transpose: bool = False) -> Tensor:
    graph = graph.transpose if transpose else graph
    out = _allocate_tensor(graph.n_rows, values.shape[1])
    slot = to_array(graph.origin) if transpose else None
    kernels.sum_rows(
        *_get_row_arrays(graph), slot, to_tiles(values[:, None]), to_tiles(out[:, None])
    )
    return out


def compute_row_dots(left: Tensor, right: Tensor) -> Tensor:
    sync_thread_count()
    out = _allocate_tensor(*left.shape[:2])
    kernels.compute_row_dots(to_tiles(left), to_tiles(right), to_tiles(out))
    return out


def scale_rows(x: Tensor, factor: Tensor) -> Tensor:
    return torch.mul(x, factor[:, :, None], out=_allocate_tensor(*x.shape))


def add_scaled_rows(a: Tensor, x: Tensor, b: Tensor, y: Tensor) -> Tensor:
    out = _allocate_tensor(*x.shape)
    kernels.add_scaled_rows(*map(to_tiles, (a, x, b, y, out)))
    return out


def compute_log_partition(
    queries: Tensor, table: Tensor, sets: NegativeSets, weight: Tensor, scale: float | Tensor
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    sync_thread_count()
    check_indices("user", sets.users, len(queries))
    check_indices("negative", sets.items, len(table))
    (_, env_count, width), lanes = queries.shape, simd.LANES
    padding = 0, -sets.items.shape[1] % softmax_kernels.BLOCK_SIZE
    key_ids, key_weights = pad(sets.items, padding), pad(sets.weights, padding)
    totals = torch.zeros(len(key_ids), env_count, dtype=torch.float64)
    grad_queries = _allocate_tensor(*queries.shape).zero_()
    grad_keys = _allocate_tensor(len(key_ids), env_count, key_ids.shape[1], width + -width % lanes)
    rows = softmax_kernels.TILE_ROWS
    tiles = (to_tiles(torch.empty(1, *shape)) for shape in ((rows, 1), (1, lanes), (rows, lanes)))
    inputs = queries, sets.users, weight, table, key_ids, key_weights
    softmax_kernels.compute_log_partition(
        *map(to_array, (*inputs, totals, grad_queries, grad_keys)),
        *tiles,
        np.float32(float(scale)),
        lanes,
    )
    grad_keys = grad_keys[:, :, :, :width].transpose(1, 2).flatten(0, 1)
    return totals.sum(0).float(), grad_queries, (key_ids.flatten(), grad_keys)


def _pack_rows(table: Tensor, size: int, fill: float = 0.0) -> Tensor:
    """Return (n, d) as (n / size, d, size), the layout that the product kernel reads."""
    padded = pad(table, (0, 0, 0, -len(table) % size), value=fill)
    return padded.unflatten(0, (-1, size)).transpose(1, 2).contiguous()


def _allocate_top_k(excluded: Adjacency, k: int, n_rows: int) -> tuple[Tensor, Tensor]:
    sync_thread_count()
    best = torch.full((n_rows, k), -torch.inf)
    best[excluded.n_rows :] = torch.inf  # nothing enters a padding row
    return best, torch.zeros(n_rows, k, dtype=torch.int64)


def select_top_k(scores: Tensor, excluded: Adjacency, k: int) -> tuple[Tensor, Tensor]:
    best, ids = _allocate_top_k(excluded, k, len(scores))
    allowed = torch.ones(excluded.n_cols, dtype=torch.bool)
    ranking_kernels.select_top_k(
        *map(to_array, (scores.float(), allowed, excluded.ptr, excluded.col, best, ids))
    )
    return best, ids


def select_top_k_products(
    users: Tensor, items: Tensor, bias: Tensor, excluded: Adjacency, k: int
) -> tuple[Tensor, Tensor]:
    rows, lanes = 6, simd.LANES
    left, right = _pack_rows(users, rows), _pack_rows(items, lanes)
    best, ids = _allocate_top_k(excluded, k, len(left) * rows)
    threads = numba.get_num_threads()
    scores, thresholds = torch.empty(threads, rows, lanes), best[:, -1].clone()
    ranking_kernels.top_k_products(
        to_tiles(left.flatten(0, 1)),
        to_tiles(right.view(-1, 1, lanes)),
        to_tiles(_pack_rows(bias[:, None], lanes, -torch.inf)),
        to_tiles(scores),
        to_tiles(thresholds.view(-1, rows)),
        *map(to_array, (scores, thresholds, excluded.ptr, excluded.col, best, ids)),
    )
    return best[: len(users)], ids[: len(users)]
