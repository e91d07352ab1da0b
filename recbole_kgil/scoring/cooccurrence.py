"""Item co-occurrence within groups of events, limited to pairs that several users share."""

import numpy as np
from numpy import ndarray

from recbole_kgil.kernels.cooccurrence import select_cooccurrences
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.parallel import map_blocks
from recbole_kgil.scoring.paths import ROWS_PER_BLOCK, stack_rows

MAX_USERS_PER_ITEM = 1024  # an item with more users is sampled at a fixed stride, and rescaled


def find_cooccurrences(
    log: InteractionLog,
    sources: Csr,
    targets: Csr,
    group_user: ndarray,
    norms: tuple[ndarray, ndarray],
    k: int,
    min_rate: ndarray | None = None,
) -> Csr:
    """Return each item's k strongest co-occurrences that at least `log.min_users` users share.

    A group is a basket, or all events of a user. The value of (i, j) is the sum of i's weights in
    the groups that contain j, times both items' norms. The diagonal is left out.

    Args:
        log: Supplies `min_users` and `threads`.
        sources: groups -> items, with positive weights.
        targets: groups -> distinct items. Its weights are ignored.
        group_user: (groups,) the user of each group, in ascending order.
        norms: (items,) factors for the source and for the target item.
        k: The number of entries that each row keeps.
        min_rate: (items,) if given, a pair is kept only if the groups with j have more than this
            share of i's total weight.

    Returns:
        items -> items, with unsorted columns.
    """
    item_count, by_item = targets.n_cols, sources.transpose()
    source_norm, target_norm = (norm.astype(np.float32) for norm in norms)
    min_rate = np.zeros(item_count) if min_rate is None else min_rate
    inputs = targets, group_user.astype(np.int64), target_norm, min_rate.astype(np.float32)

    def search_block(block: slice) -> Csr:
        shape = block.stop - block.start, k
        ids, best = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        limits = log.min_users, MAX_USERS_PER_ITEM
        select_cooccurrences(by_item.slice_rows(block), *inputs, block.start, *limits, ids, best)
        return Csr.from_padded(ids, best * source_norm[block, None], item_count)

    return stack_rows(map_blocks(search_block, item_count, ROWS_PER_BLOCK, log.threads))


def has_entry(table: Csr, row: int, column: int) -> bool:
    """Return whether `table`, whose columns may be unsorted, has the entry (row, column)."""
    return bool((table.col[table.get_row_slice(row)] == column).any())


def look_up_pair_values(pairs: Csr, values: ndarray, candidates: Csr) -> ndarray:
    """Return the rows of `values`, one for each entry of `pairs`, at `candidates`; 0 if absent."""
    padded = np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])
    return padded[pairs.find_entries(candidates.row, candidates.col)]
