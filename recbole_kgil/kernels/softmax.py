"""The numba kernel of the sampled softmax: three fused matrix products on cache-sized blocks."""

from typing import Any

import numba
import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.jit import inline_kernel, parallel_kernel, serial_kernel
from recbole_kgil.kernels.simd import exp, read, write, zeros

TILE_ROWS = 4  # of a register tile of products
BLOCK_SIZE = 64  # queries, and keys, in a block; the three operands of a product then fit in L1


@inline_kernel
def _add_tile_product(
    total: Any,
    a: ndarray,
    start: int,
    row_stride: int,
    column_stride: int,
    b: ndarray,
    column: int,
    tiles: Any,
) -> Any:
    """Return `total` plus TILE_ROWS rows of `a` from `start`, times the lanes of `b` from `column`.

    The strides are those of `a`, which can therefore be read transposed.
    """
    for k in range(b.shape[0]):
        left = read(a, start + k * column_stride, row_stride, tiles[0])
        total = total + left * read(b, k * b.shape[1] + column, 0, tiles[1])
    return total


@serial_kernel
def _compute_set(
    queries: ndarray,
    query_ids: ndarray,
    weight: ndarray,
    table: ndarray,
    key_ids: ndarray,
    key_weights: ndarray,
    scale: float,
    grad_queries: ndarray,
    grad_keys: ndarray,
    env: int,
    tiles: Any,
    lanes: int,
) -> float:
    """Return the weighted log partition of one set's queries, and write both gradients."""
    size, width, padded = BLOCK_SIZE, queries.shape[2], grad_keys.shape[1]
    block_count = len(key_ids) // size
    keys = np.zeros((block_count, size, padded), np.float32)
    transposed = np.zeros((block_count, padded, size), np.float32)
    for index in range(len(key_ids)):
        source, part, offset = table[key_ids[index], env], index // size, index % size
        for axis in range(width):
            keys[part, offset, axis] = transposed[part, axis, offset] = scale * source[axis]
    grad_keys[:] = 0
    block, grad_block = np.zeros((size, padded), np.float32), np.empty((size, padded), np.float32)
    exponentials = np.empty((block_count, size, size), np.float32)
    lane_sums, factor = np.empty((size, lanes), np.float32), np.empty(size, np.float32)
    total = 0.0
    for start in range(0, len(query_ids), size):
        ids = query_ids[start : start + size]
        row_count = -(-len(ids) // TILE_ROWS) * TILE_ROWS
        block[len(ids) :], lane_sums[:], grad_block[:] = 0, 0, 0
        for row in range(len(ids)):
            source = queries[ids[row], env]
            for axis in range(width):
                block[row, axis] = source[axis]
        for part in range(block_count):
            right, out = transposed[part], exponentials[part]
            for row in range(0, row_count, TILE_ROWS):
                sums = read(lane_sums, row * lanes, lanes, tiles[2])
                for column in range(0, size, lanes):
                    scores = _add_tile_product(
                        zeros(tiles[2]), block, row * padded, padded, 1, right, column, tiles
                    )
                    terms = exp(scores) * read(key_weights, part * size + column, 0, tiles[1])
                    write(out, row * size + column, size, terms)
                    sums = sums + terms
                write(lane_sums, row * lanes, lanes, sums)
        for row in range(len(ids)):
            partition = lane_sums[row].sum()
            total += weight[ids[row]] * np.log(partition)
            factor[row] = weight[ids[row]] / partition
            for axis in range(width):
                block[row, axis] *= factor[row] * scale
        weighted = block[:row_count]
        for part in range(block_count):
            left, right = exponentials[part], keys[part]
            for column in range(0, padded, lanes):
                for row in range(0, row_count, TILE_ROWS):
                    index = row * padded + column
                    sums = read(grad_block, index, padded, tiles[2])
                    sums = _add_tile_product(sums, left, row * size, size, 1, right, column, tiles)
                    write(grad_block, index, padded, sums)
            for column in range(0, padded, lanes):
                for key in range(0, size, TILE_ROWS):
                    index = (part * size + key) * padded + column
                    sums = read(grad_keys, index, padded, tiles[2])
                    sums = _add_tile_product(sums, left, key, 1, size, weighted, column, tiles)
                    write(grad_keys, index, padded, sums)
        for row in range(len(ids)):
            target = grad_queries[ids[row], env]
            for axis in range(width):
                target[axis] = grad_block[row, axis] * factor[row]
    return total


@parallel_kernel
def compute_log_partition(
    queries: ndarray,
    query_ids: ndarray,
    weight: ndarray,
    table: ndarray,
    key_ids: ndarray,
    key_weights: ndarray,
    totals: ndarray,
    grad_queries: ndarray,
    grad_keys: ndarray,
    column_tile: ndarray,
    row_tile: ndarray,
    product_tile: ndarray,
    scale: float,
    lanes: int,
) -> None:
    """Write `totals` (G, M), the rows `query_ids` of `grad_queries`, and `grad_keys` (G, M, K, d).

    `key_ids` (G, K) is padded to a multiple of BLOCK_SIZE with keys of weight 0. One thread owns
    a set in one environment, so no gradient needs an atomic. The tiles only supply shapes.
    """
    set_count, env_count = totals.shape
    set_size = -(-len(query_ids) // set_count)
    for task in numba.prange(set_count * env_count):
        index, env = divmod(np.int64(task), env_count)
        totals[index, env] = _compute_set(
            queries,
            query_ids[index * set_size : (index + 1) * set_size],
            weight,
            table,
            key_ids[index],
            key_weights[index],
            scale,
            grad_queries,
            grad_keys[index, env],
            env,
            (column_tile, row_tile, product_tile),
            lanes,
        )
