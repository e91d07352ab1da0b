"""Processing blocks of rows in a thread pool."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from recbole_kgil.resources import get_cpu_count

BlockResult = TypeVar("BlockResult")


def get_default_thread_count() -> int:
    """Return OMP_NUM_THREADS, which limits PyTorch too, or else the CPU count."""
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(int(limit), 1)
    return get_cpu_count()


def map_blocks(
    function: Callable[[slice], BlockResult], n_rows: int, size: int, threads: int | None
) -> list[BlockResult]:
    """Call `function` on each block of `size` rows, and return the results in order.

    The blocks do not depend on `threads`, and no thread outlives the call.
    """
    blocks = [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]
    if len(blocks) <= 1 or (threads := threads or get_default_thread_count()) == 1:
        return [function(block) for block in blocks]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, blocks))
    finally:
        pool.shutdown(cancel_futures=True)
