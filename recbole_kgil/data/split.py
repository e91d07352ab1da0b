"""Assignment of events to the train, validation and test splits. It never depends on the model."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.data.columns import is_member
from recbole_kgil.data.events import compute_influence
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.tables import SPLITS, TEST, TRAIN, VALID
from recbole_kgil.data.task import SplitKind
from recbole_kgil.errors import DataError
from recbole_kgil.options.data import DataOptions, EvalArgs, Split

MAX_TIE_SHARE = 0.1  # of all events: how far equal timestamps may move a cut back
MIN_TEMPORAL_TRAIN_RATIO = 1 / 2  # of the requested training share
MIN_GROUPED_TRAIN_RATIO = 2 / 3  # likewise, before the minimum holdout per user is lifted
MIN_ROTATED_GROUPS = 20
MIN_REPEAT_SHARE = 0.05  # see detect_repeats
MAX_REPEAT_SAMPLE_SIZE = 1_000_000  # events

logger = logging.getLogger(__name__)


class SplitAssignment(NamedTuple):
    """Events, with the split of each."""

    events: Interactions
    labels: np.ndarray  # (events,) int8: TRAIN, VALID or TEST
    order: SplitKind

    def select_events(self, label: int) -> Interactions:
        """Return the events of one split, as a view if they are contiguous."""
        mask = self.labels == label
        start = int(mask.argmax())
        span = slice(start, start + np.count_nonzero(mask))
        return self.events[span if mask[span].all() else mask]


def _compute_holdout_counts(sizes: np.ndarray, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's number of validation and test rows, by RecBole's rules.

    Those hold out at least one row of each kind from every group. Where the groups are so small
    that too little is left to train on, the groups take turns instead, in the requested shares.
    """
    _, valid_share, test_share = split.shares
    valid, test = (valid_share * sizes).astype(int), (test_share * sizes).astype(int)
    test = test + (split.has_test & (test == 0) & (sizes - valid - test > 1))
    valid = valid + (split.has_valid & (valid == 0) & (sizes - valid - test > 1))
    holdout_share = valid_share + test_share
    min_train_count = MIN_GROUPED_TRAIN_RATIO * (1 - holdout_share) * sizes.sum()
    if (
        split.RS is None
        or np.count_nonzero(sizes > 1) < MIN_ROTATED_GROUPS
        or (sizes - valid - test).sum() >= min_train_count
    ):
        return valid, test
    holdout = np.minimum(_round_cumulatively(holdout_share * sizes), valid + test)
    test = _round_cumulatively(test_share / holdout_share * holdout)
    return holdout - test, test


def _round_cumulatively(values: np.ndarray) -> np.ndarray:
    """Round each value up or down, so that the running sum stays within 0.5 of the exact one."""
    return np.diff(np.floor(values.cumsum() + 0.5), prepend=0).astype(int)


def _assign_last_rows(group: np.ndarray, split: Split) -> np.ndarray:
    """Return the labels that hold out the last rows of each group."""
    group = pd.factorize(group)[0]
    from_end = pd.Series(group).groupby(group).cumcount(ascending=False).to_numpy()
    valid, test = _compute_holdout_counts(np.bincount(group), split)
    labels = np.full(len(group), TRAIN, np.int8)
    labels[from_end < (test + valid)[group]] = VALID
    labels[from_end < test[group]] = TEST
    return labels


def _number_positive_units(events: Interactions, repeatable: bool) -> np.ndarray:
    """Number the units of a random split by first row: pairs or, if `repeatable`, single events.

    A row outside every unit gets -1, and stays in train. So does an auxiliary event, unless it
    follows the pair's first positive event, which it would reveal.
    """
    is_positive = events.compute_unordered_positive_mask()
    if repeatable or (events.time is None and events.weight is None and events.basket is None):
        return np.where(is_positive, is_positive.cumsum() - 1, -1)
    keys = events.pair_keys
    units = pd.Index(pd.unique(keys[is_positive])).get_indexer(keys)
    is_evidence = events.is_auxiliary
    if events.time is not None and is_evidence.any():
        positive_times = pd.Series(np.where(is_positive, events.time, np.inf))
        is_evidence &= events.time < positive_times.groupby(units).transform("min").to_numpy()
    return np.where(is_evidence, -1, units)


def _get_unit_users(events: Interactions, units: np.ndarray) -> np.ndarray:
    users = np.zeros(units.max() + 1, np.int64)
    users[units[units >= 0]] = events.user[units >= 0]
    return users


def _split_randomly(events: Interactions, args: EvalArgs, options: DataOptions) -> np.ndarray:
    """Return the split that stock RecBole makes with this seed, without its loops over rows."""
    import torch

    units = _number_positive_units(events, bool(options.repeatable))
    group = _get_unit_users(events, units) * args.is_grouped_by_user
    generator = torch.Generator().manual_seed(options.seed)
    order = torch.randperm(len(group), generator=generator).numpy()
    labels = np.full(len(group) + 1, TRAIN, np.int8)  # the last is for unit -1
    labels[order] = _assign_last_rows(group[order], args.split)
    return labels[units]


def _split_per_user(events: Interactions, split: Split) -> np.ndarray:
    """Hold out each user's last positive events. Others go with the positive event before."""
    is_positive = events.has_positive_weight
    labels = np.full(len(events), TRAIN, np.int8)
    labels[is_positive] = _assign_last_rows(events.user[is_positive], split)
    return pd.Series(labels).groupby(events.user).cummax().to_numpy()


def find_time_cuts(
    events: Interactions, valid_share: float, test_share: float
) -> tuple[float, float] | None:
    """Find the times at which the validation and test periods of a global temporal split start.

    The shares are of the positive events, weighted by the square of `compute_influence`. Events
    at the time of a cut fall after it, unless that moves it back by more than `MAX_TIE_SHARE`.

    Args:
        events: Events with times, oldest first.
        valid_share: The share for validation. It may be 0.
        test_share: The share for the test. It may be 0, and then its start is infinite.

    Returns:
        The two start times, or None if equal timestamps leave too little to train on.
    """
    assert events.time is not None
    rows = slice(None) if events.weight is None else events.has_positive_weight
    times, influence = events.time[rows], compute_influence(events.user[rows])
    influence **= 2  # the further an account is above the limit, the less it counts in total
    if not len(times):
        return None
    mass_before = np.zeros(len(times) + 1)
    np.cumsum(influence, dtype=np.float64, out=mass_before[1:])
    total = mass_before[-1]

    def find_cut(mass_after: float) -> tuple[float, bool]:
        """Return the time of a cut, and whether it moved past a group of equal timestamps."""
        if not mass_after:
            return np.inf, False
        row = max(int(mass_before.searchsorted(total - mass_after, "right")) - 1, 0)
        start, end = times.searchsorted(times[row]), times.searchsorted(times[row], "right")
        if mass_before[row] - mass_before[start] > MAX_TIE_SHARE * total and end < len(times):
            return times[end], True
        return times[row], False

    valid_mass, test_mass = (
        max(int(share * total), share > 0) for share in (valid_share, test_share)
    )
    valid_start, has_moved = find_cut(valid_mass + test_mass)
    test_start, _ = find_cut(test_mass)
    if has_moved and valid_share and test_share:  # divide what is left in the requested ratio
        remainder = total - mass_before[times.searchsorted(valid_start)]
        test_start, _ = find_cut(remainder * test_share / (valid_share + test_share))
    if valid_share:  # validation gets at least the last timestamp before the test
        valid_start = min(valid_start, times[max(int(times.searchsorted(test_start)) - 1, 0)])
    train_mass = mass_before[times.searchsorted(valid_start)]
    if train_mass < MIN_TEMPORAL_TRAIN_RATIO * (1 - valid_share - test_share) * total:
        return None
    return float(valid_start), float(test_start)


def _split_by_time(
    events: Interactions, valid_share: float, test_share: float
) -> np.ndarray | None:
    """Return the labels of a global temporal split, or None if the times allow none."""
    assert events.time is not None
    if (cuts := find_time_cuts(events, valid_share, test_share)) is None:
        return None
    sizes = np.diff([0, *events.time.searchsorted(cuts), len(events)])
    return np.array([TRAIN, VALID, TEST], np.int8).repeat(sizes)


def sample_holdout_rows(users: np.ndarray, ratio: float, seed: int) -> np.ndarray:
    """Mark about `ratio` of the rows: a fifth of each sampled user's, and never the only one.

    Taking many rows from some users, and not a few from all, weights light and heavy users as a
    test set does, and leaves fewer users to rank.
    """
    random = np.random.default_rng(seed)
    users = pd.factorize(users)[0]
    sizes, influence = np.bincount(users), compute_influence(users)
    quota = np.minimum(np.maximum(np.round(max(ratio, 0.2) * sizes), 1), sizes - 1)
    queue = random.permutation(len(sizes))
    mass = (quota * (np.bincount(users, influence) / sizes))[queue]
    quota[queue[mass.cumsum() - mass >= ratio * influence.sum(dtype=np.float64)]] = 0
    order = random.permutation(len(users))
    is_held_out = np.empty(len(users), bool)
    is_held_out[order] = pd.Series(order).groupby(users[order]).cumcount() < quota[users[order]]
    return is_held_out


def sample_holdout_items(items: np.ndarray, ratio: float, seed: int) -> np.ndarray:
    """Mark every row of about `ratio` of the items."""
    items, distinct = pd.factorize(items)
    count = max(round(ratio * len(distinct)), 1)
    return (np.random.default_rng(seed).permutation(len(distinct)) < count)[items]


def infer_split_order(events: Interactions, labels: np.ndarray, options: DataOptions) -> SplitKind:
    """Infer from the times of pre-split files how they were split."""
    if events.time is None or options.disregards_given_times or not np.ptp(events.time):
        return "random"
    spans = pd.Series(events.time).groupby(labels).agg(["min", "max"])
    if (spans["max"].to_numpy()[:-1] <= spans["min"].to_numpy()[1:]).all():
        return "time"
    order = events.compute_time_order()
    goes_back = pd.Series(labels[order]).groupby(events.user[order]).diff() < 0
    return "sequence" if VALID in spans.index and not goes_back.any() else "random"


def _mark_leaked_rows(events: Interactions, labels: np.ndarray) -> np.ndarray:
    """Mark the target-type rows of a pair that is positive in a later split."""
    keys, is_leaked = events.pair_keys, np.zeros(len(events), bool)
    for later in VALID, TEST:
        if (is_target := events.has_positive_weight & (labels == later)).any():
            is_leaked |= (labels < later) & is_member(keys, keys[is_target])
    return is_leaked & ~events.is_auxiliary


def _drop_times(assignment: SplitAssignment, repeatable: bool) -> SplitAssignment:
    """Hide the times from the models. A repeat of an earlier split's pair is then dropped."""
    events, labels, order = assignment
    if not repeatable and order != "random":
        target_labels = pd.Series(np.where(events.is_auxiliary, TEST, labels))
        is_kept = labels <= target_labels.groupby(events.pair_keys).transform("min").to_numpy()
        events, labels = events[is_kept], labels[is_kept]
    return SplitAssignment(replace(events, time=None), labels, "random")


def _sample_validation_rows(train: Interactions, options: DataOptions) -> np.ndarray:
    if options.valid_holdout == "items":
        return sample_holdout_items(train.item, options.valid_ratio, options.seed)
    units = _number_positive_units(train, bool(options.repeatable))
    users = _get_unit_users(train, units)
    return np.append(sample_holdout_rows(users, options.valid_ratio, options.seed), False)[units]


def _complete_given_split(
    events: Interactions, labels: np.ndarray, options: DataOptions
) -> SplitAssignment:
    """Apply the protocol to pre-split events, and hold out validation rows if they have none."""
    order = infer_split_order(events, labels, options)
    needs_validation = options.valid_ratio > 0 and not (labels == VALID).any()
    rows: np.ndarray | slice = slice(None)
    if order != "random":
        rows = events.compute_time_order()
    elif options.protocol == "clean" and not options.repeatable:
        rows = ~_mark_leaked_rows(events, labels)
    events, labels = events[rows], labels[rows].copy()
    train_rows = np.flatnonzero(labels == TRAIN)
    if needs_validation and (train := events[train_rows]).has_positive_weight.any():
        by_time = _split_by_time(train, options.valid_ratio, 0) if order == "time" else None
        if by_time is None:
            labels[train_rows[_sample_validation_rows(train, options)]] = VALID
            order = "random"
        else:
            labels[train_rows] = by_time
    return SplitAssignment(events, labels, order)


def _split_log(events: Interactions, args: EvalArgs, options: DataOptions) -> SplitAssignment:
    if args.order == "RO":
        return SplitAssignment(events, _split_randomly(events, args, options), "random")
    events = events.sort_by_time()
    if args.is_grouped_by_user:
        return SplitAssignment(events, _split_per_user(events, args.split), "sequence")
    if (labels := _split_by_time(events, *args.split.shares[1:])) is not None:
        return SplitAssignment(events, labels, "time")
    cause = f"{options.dataset} has too many equal timestamps for a temporal split"
    if options.eval_args and "order" in options.eval_args.model_fields_set:
        raise DataError(f"{cause}. Split at random with --eval_args='{{order: RO}}'.")
    logger.warning("%s, so it is split at random.", cause)
    return _split_log(events, EvalArgs(split=args.split), options)


def split_events(
    events: Interactions, given_labels: np.ndarray | None, args: EvalArgs, options: DataOptions
) -> SplitAssignment:
    """Assign each event to a split.

    Args:
        events: Distinct events, in the order of their files.
        given_labels: The split of each event, if the files are pre-split.
        args: How to split otherwise.
        options: The data options. `repeatable=None` counts as false.

    Raises:
        DataError: If a split that is needed gets no positive event.
    """
    if given_labels is None:
        assignment = _split_log(events, args, options)
        is_required = True, args.split.has_valid, args.split.has_test
    else:
        assignment = _complete_given_split(events, given_labels, options)
        is_required = True, options.valid_ratio > 0, True
    if events.time is not None and not options.uses_times:
        assignment = _drop_times(assignment, bool(options.repeatable))
    positive_labels = assignment.labels[assignment.events.has_positive_weight]
    for label, name in enumerate(SPLITS):
        if is_required[label] and not (positive_labels == label).any():
            raise DataError(
                f"{options.dataset} is too small to split: no interaction is left for {name}."
                " Some users need at least three different items."
            )
    return assignment


def detect_repeats(train: Interactions) -> bool:
    """Return whether users commonly come back to an item, so that repeats should be targets.

    A repeat is a positive event later than the first of its pair, or in another basket. The
    share of repeats is averaged over users, so that no account decides it.
    """
    occasion = train.basket if train.time is None else train.time
    if occasion is None:
        return False
    stride = -(-len(train) // MAX_REPEAT_SAMPLE_SIZE)
    rows = train.has_positive_weight & (train.user % stride == train.user[0] % stride)
    sample = train[rows]
    first = pd.Series(occasion[rows]).groupby(sample.pair_keys).transform("min")
    shares = (first < occasion[rows]).groupby(sample.user).agg(["mean", "size"])
    return bool(shares["mean"][shares["size"] > 1].mean() >= MIN_REPEAT_SHARE)
