"""Sampled evaluation (RecBole's uniN and popN): N sampled negatives for each target."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy import ndarray

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.options.data import DataOptions
from recbole_kgil.scoring.csr import Csr, build_row_pointers

MAX_BLOCK_VALUES = 1 << 22
MAX_DRAWS = 50  # per negative; a user who interacted with nearly every item gets fewer negatives


def split_into_blocks(row_count: int, row_width: int) -> Iterator[slice]:
    """Return row slices that each cover at most `MAX_BLOCK_VALUES` values, or one row."""
    size = max(MAX_BLOCK_VALUES // row_width, 1)
    return (slice(start, min(start + size, row_count)) for start in range(0, row_count, size))


def _to_dense_mask(pairs: Csr) -> ndarray:
    mask = np.zeros((pairs.n_rows, pairs.n_cols), bool)
    mask[pairs.row, pairs.col] = True
    return mask


def _add_negatives(
    targets: Csr, interacted: Csr, negatives_per_target: int, draw_items: Callable[[int], ndarray]
) -> tuple[ndarray, ndarray]:
    """Return each row's candidate count, and the candidates. Draws are with replacement."""
    selected = _to_dense_mask(targets)
    excluded = selected | _to_dense_mask(interacted)
    target_rows = targets.row
    for block in split_into_blocks(len(target_rows), negatives_per_target):
        rows = target_rows[block].repeat(negatives_per_target)
        for _ in range(MAX_DRAWS):
            items = draw_items(len(rows))
            is_valid = ~excluded[rows, items]
            selected[rows[is_valid], items[is_valid]] = True
            if not len(rows := rows[~is_valid]):
                break
    return selected.sum(1), selected.nonzero()[1].astype(np.int32)


def sample_candidates(
    splits: SplitDataset, split: str, users: ndarray, targets: Csr, options: DataOptions
) -> Csr | None:
    """Sample the items that each user ranks.

    The sample depends only on the data and the seed, so it is the same for every model and epoch.
    The validation sample does not depend on the test split.

    Args:
        splits: The data set.
        split: `valid` or `test`.
        users: The evaluated users (users,).
        targets: Their targets (users, items).
        options: Supplies the evaluation mode and the seed.

    Returns:
        The targets and their negatives (users, items), or None if the mode is `full`.
    """
    mode = getattr(options.modes, split)
    if mode == "full" or not len(users):
        return None
    parts = [splits.train, splits.valid]
    n_items = splits.n_items
    if split == "test":
        parts.append(splits.test)
        n_items = splits.merge_valid_into_train().n_items
    events = Interactions.concatenate(parts)
    population = np.arange(1, n_items)
    if mode.startswith("pop"):
        population = events.pairs[events.pairs[:, 1] < n_items, 1]
    interacted = Csr.create_empty(len(users), targets.n_cols)
    if not splits.repeatable:
        shape = len(splits.users), targets.n_cols
        interacted = Csr.from_pairs(events.user, events.item, shape).select_rows(users)
    random = np.random.default_rng([options.seed, len(parts)])
    blocks = [
        _add_negatives(
            targets.slice_rows(block),
            interacted.slice_rows(block),
            int(mode[3:]),
            lambda count: random.choice(population, count),
        )
        for block in split_into_blocks(len(users), targets.n_cols)
    ]
    counts, items = map(np.concatenate, zip(*blocks, strict=True))
    return Csr.from_arrays(build_row_pointers(counts), items, None, targets.n_cols)
