"""Loading a data set's splits, from its name or from a run's snapshot."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.encoding import EncodedDataset, encode_tables
from recbole_kgil.data.events import mark_repeated_rows
from recbole_kgil.data.numbering import build_dataset
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.tables import SPLITS, Tables
from recbole_kgil.data.task import SplitKind
from recbole_kgil.datasets.atomic import describe_unread_columns, read_atomic_dataset
from recbole_kgil.datasets.description import resolve_eval_args
from recbole_kgil.datasets.locate import locate_dataset
from recbole_kgil.datasets.report import Report, describe_dataset
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.options.data import EvalArgs, Split
from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.options.run import RunOptions

logger = logging.getLogger(__name__)


class LoadedDataset(NamedTuple):
    """A split data set, and what a run records about it."""

    splits: SplitDataset
    counts: dict[str, int]  # as in result.json
    directory: Path
    description: str  # for the log
    conversion: dict[str, Any] | None = None  # NAME.json: how `convert` read the user's tables


def check_item_count(k: int, splits: SplitDataset) -> None:
    """Raise an OptionError if the data has fewer than `k` ranked items."""
    if k > (item_count := splits.n_items - 1):
        raise OptionError(
            f"topk asks for {k} items, but the data has {item_count}. Lower it, as in"
            f" --topk={min(5, item_count)}."
        )


def check_has_triplets(options: RunOptions, triplet_count: int) -> None:
    """Raise a DataError if the model needs a knowledge graph. KGIL and KGILPlus never do."""
    if options.needs_kg and not triplet_count and not isinstance(options, KGILOptions):
        raise DataError(
            f"{options.model} needs a knowledge graph, but {options.dataset} has no triplets"
            f" ({options.dataset}.kg). Add them, or choose a model that needs none, such as"
            " KGILPlus or EASE."
        )


def _read_dataset(directory: Path, options: RunOptions) -> tuple[EncodedDataset, Tables]:
    """Return the encoded data set, and its tables without the events."""
    tables = read_atomic_dataset(directory, options, options.needs_kg)
    encoded = encode_tables(tables)
    if not encoded.snapshot.events.compute_unordered_positive_mask().any():
        raise DataError(f"{directory} has no positive interactions (weight > 0).")
    return encoded, replace(tables, inter=tables.inter[:0].copy())


def check_dataset(options: RunOptions) -> Report:
    """Read the data set that `options` name, and return its counts and warnings."""
    directory = locate_dataset(options, options.show_progress)
    encoded, tables = _read_dataset(directory, options)
    notes = tables.notes + describe_unread_columns(directory, options)
    return describe_dataset(encoded, notes, options, tables.conversion)


def _split_dataset(
    encoded: EncodedDataset,
    args: EvalArgs,
    options: RunOptions,
    report: Report,
    directory: Path,
    conversion: dict[str, Any] | None,
) -> LoadedDataset:
    splits = build_dataset(encoded, args, options)
    check_item_count(max(options.topk), splits)
    counts = {"users": report.users, "items": report.items}
    counts |= {split: getattr(splits, split).pair_count for split in SPLITS}
    counts["triplets"] = report.triplets
    description = f"{options.dataset} ({directory}): {report}"
    if options.repeatable is None:
        outcome = "true: users' earlier items" if splits.repeatable else "false: only new items"
        description += f"\nChose repeatable={outcome} are recommended. --repeatable overrides it."
    return LoadedDataset(splits, counts, directory, description, conversion)


def load_splits(options: RunOptions, seeds: Iterable[int]) -> dict[int, LoadedDataset]:
    """Read a data set's files once, and split it with each seed.

    Args:
        options: They name the data set, its filters and its split.
        seeds: Each replaces `options.seed`.

    Raises:
        DataError: If the files are missing or malformed, or cannot be split.
        OptionError: If an option does not fit the data.
    """
    directory = locate_dataset(options, options.show_progress)
    encoded, tables = _read_dataset(directory, options)
    check_has_triplets(options, len(tables.kg))
    for warning in describe_unread_columns(directory, options):
        logger.warning("%s", warning)
    report = describe_dataset(encoded, tables.notes, options, tables.conversion)
    return {
        seed: _split_dataset(
            encoded,
            tables.eval_args,
            options.model_copy(update={"seed": seed}),
            report,
            directory,
            tables.conversion,
        )
        for seed in seeds
    }


def load_data(options: RunOptions) -> LoadedDataset:
    """Read and split a data set with `options.seed`. See `load_splits`."""
    return load_splits(options, [options.seed])[options.seed]


def _resolve_snapshot_args(
    order: SplitKind, options: RunOptions, conversion: dict[str, Any] | None
) -> EvalArgs:
    """Return the run's `eval_args`, or the default ones for `order` if those did not apply."""
    args = resolve_eval_args(conversion, options)
    if order == "random":
        return args.model_copy(update={"order": "RO"})
    if args.order == "TO":
        return args
    if order == "time":
        return EvalArgs(order="TO", group_by=None)
    return EvalArgs(order="TO", split=Split(LS="valid_and_test"))


def load_snapshot(
    snapshot: Snapshot,
    order: SplitKind,
    options: RunOptions,
    conversion: dict[str, Any] | None,
    directory: Path,
) -> LoadedDataset:
    """Split the rows that a run serves, for retraining. Removals and erasures carry over.

    The filters of `options` are not applied again. Pre-split data gets the default split of the
    same kind.

    Args:
        snapshot: All rows of the run.
        order: The kind of the run's split.
        options: The run's options.
        conversion: The run's NAME.json.
        directory: The run's directory, for the log.

    Raises:
        DataError: If too few rows are left to split.
    """
    events = snapshot.events
    if (is_repeated := mark_repeated_rows(events)).any():  # pre-split files may overlap
        events = events[np.flatnonzero(~is_repeated)]
    encoded = EncodedDataset(replace(snapshot, events=events))
    args = _resolve_snapshot_args(order, options, conversion)
    report = describe_dataset(encoded, [], options, conversion)
    return _split_dataset(encoded, args, options, report, directory, conversion)
