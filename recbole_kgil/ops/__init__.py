"""The few operations that models are written over: numba on the CPU, PyTorch sparse elsewhere."""

from recbole_kgil.ops.backend import use_sparse_backend
from recbole_kgil.ops.dense import compute_log_partition, compute_sampled_softmax, normalize_vectors
from recbole_kgil.ops.message import (
    aggregate_neighbors,
    compute_edge_dots,
    compute_row_softmax,
    gather_column_values,
    gather_row_values,
    sum_rows,
)
from recbole_kgil.ops.ranking import top_k, top_k_products
from recbole_kgil.ops.rows import accept_sparse_gradients, select_rows

__all__ = [
    "accept_sparse_gradients",
    "aggregate_neighbors",
    "compute_edge_dots",
    "compute_log_partition",
    "compute_row_softmax",
    "compute_sampled_softmax",
    "gather_column_values",
    "gather_row_values",
    "normalize_vectors",
    "select_rows",
    "sum_rows",
    "top_k",
    "top_k_products",
    "use_sparse_backend",
]
