"""A run's data file: its options and split data, so that it never needs the source files again.

The file holds each event once, in time order. "positions" gives the index there of each row of
train, valid and test in turn, and is None where that is the identity. A trained run's scorer files
refer to this file for every array of their snapshots that it contains.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.errors import RunError
from recbole_kgil.options.run import RunOptions
from recbole_kgil.registry import resolve_options
from recbole_kgil.store import tensors
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.migration import migrate_data, migrate_settings, migrate_snapshot
from recbole_kgil.store.snapshots import State, check_indices, decode_snapshot, encode_snapshot

_SHARED_ROWS = "__shared_rows__"  # replaces an array that is a prefix of one in the data file


class RunInputs(NamedTuple):
    options: RunOptions
    splits: SplitDataset
    counts: dict[str, int]


@contextmanager
def translate_decode_errors(path: Path, content: str) -> Iterator[None]:
    """Convert the errors of decoding a malformed file to a RunError about `path` and `content`."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise RunError(f"{path} does not hold {content}: {error}.") from None


def resolve_stored_options(settings: Mapping[str, Any]) -> RunOptions:
    """Return validated options from stored values of the current format."""
    return resolve_options((), settings)


def count_rows(splits: SplitDataset) -> dict[str, int]:
    """Return the counts of `Result.data` for splits that were not read from files."""
    return {
        "users": len(splits.users) - 1,
        "items": len(splits.items) - 1,
        "train": splits.train.pair_count,
        "valid": splits.valid.pair_count,
        "test": splits.test.pair_count,
        "triplets": len(splits.knowledge.triplets),
    }


def _encode_splits(splits: SplitDataset) -> State:
    parts = splits.train, splits.valid, splits.test
    events, positions = Interactions.concatenate(parts), None
    if events.time is not None and (events.time[1:] < events.time[:-1]).any():
        time_order = events.time.argsort(kind="stable")
        events, positions = events[time_order], np.empty_like(time_order)
        positions[time_order] = np.arange(len(events))
    no_events = events[:0]
    empty_splits = replace(splits, train=no_events, valid=no_events, test=no_events)
    snapshot = replace(empty_splits.build_serving_snapshot(), events=events)
    return {
        "snapshot": encode_snapshot(snapshot),
        "splits": {
            "sizes": [len(part) for part in parts],
            "positions": positions,
            "n_users": splits.n_users,
            "n_items": splits.n_items,
            "order": splits.order,
            "repeatable": splits.repeatable,
        },
    }


def _decode_splits(state: State) -> SplitDataset:
    snapshot, layout = decode_snapshot(state["snapshot"]), state["splits"]
    events, (train_size, valid_size, test_size) = snapshot.events, layout["sizes"]
    if layout["positions"] is not None:
        check_indices("positions", layout["positions"], len(events))
        events = events[layout["positions"]]
    if train_size + valid_size + test_size != len(events):
        raise ValueError(f"the split sizes {layout['sizes']} do not add up to {len(events)}")
    removed_items = np.flatnonzero(~snapshot.offered[1:]) + 1
    return SplitDataset(
        users=snapshot.users,
        knowledge=snapshot.knowledge,
        train=events[:train_size],
        valid=events[train_size : train_size + valid_size],
        test=events[train_size + valid_size :],
        n_users=layout["n_users"],
        n_items=layout["n_items"],
        order=layout["order"],
        event_types=snapshot.event_types,
        user_attributes=snapshot.user_attributes,
        repeatable=layout["repeatable"],
        removed_items=removed_items if len(removed_items) else None,
        erasures=snapshot.erasures,
    )


def save_inputs(
    directory: RunDirectory, options: RunOptions, splits: SplitDataset, counts: dict[str, int]
) -> None:
    """Write the run's data file."""
    options = options.with_repeatable(splits.repeatable)
    state = {"options": options.dump_settings(), "counts": counts, **_encode_splits(splits)}
    tensors.save_tensors(directory.data_path, state)


def load_data_state(directory: RunDirectory) -> State:
    """Return the undecoded content of the run's data file, in the current layout.

    Raises:
        RunError: The file is missing or damaged, or the run is an update.
    """
    if directory.is_update:
        raise RunError(
            f"{directory.path} came from an update, so it has no test split. Use the run that was"
            " trained."
        )
    with translate_decode_errors(directory.data_path, "a run's data"):
        return migrate_data(tensors.load_tensors(directory.data_path))


def load_splits(directory: RunDirectory) -> SplitDataset:
    """Return the run's split data. Raises RunError as `load_data_state` does."""
    with translate_decode_errors(directory.data_path, "a run's data"):
        return _decode_splits(load_data_state(directory))


def load_inputs(directory: RunDirectory, overrides: Mapping[str, Any] = {}) -> RunInputs:
    """Return the run's options with `overrides` applied, its split data and its counts.

    Raises:
        RunError: As for `load_data_state`.
        OptionError: An override is invalid, or the run's model is not registered.
    """
    state = load_data_state(directory)
    with translate_decode_errors(directory.data_path, "a run's data"):
        settings = migrate_settings(state["options"], state["format_version"])
        options = resolve_stored_options(settings | dict(overrides))
        return RunInputs(options, _decode_splits(state), state["counts"])


def _select_shared_state(data_state: State, event_count: int) -> State:
    """Return the data file's snapshot with the first `event_count` rows of the splits."""
    state, positions = data_state["snapshot"], data_state["splits"]["positions"]
    if positions is None or event_count >= len(positions):
        return state
    rows = np.sort(positions[:event_count])
    columns = state["events"].items()
    return state | {"events": {key: column[rows] for key, column in columns if column is not None}}


def _replace_shared_arrays(value: Any, shared: Any) -> Any:
    if isinstance(value, dict) and isinstance(shared, dict):
        return {key: _replace_shared_arrays(inner, shared.get(key)) for key, inner in value.items()}
    if isinstance(value, np.ndarray) and isinstance(shared, np.ndarray):
        is_prefix = value.dtype == shared.dtype and np.array_equal(value, shared[: len(value)])
        return {_SHARED_ROWS: len(value)} if is_prefix else value
    return value


def _restore_shared_arrays(value: Any, shared: Any) -> Any:
    if not isinstance(value, dict) or shared is None:
        return value
    if _SHARED_ROWS in value:
        return shared[: value[_SHARED_ROWS]]
    return {key: _restore_shared_arrays(inner, shared.get(key)) for key, inner in value.items()}


def encode_shared_snapshot(snapshot: Snapshot, data_state: State) -> State:
    """Return `snapshot` encoded, with references in place of the arrays that the data file has.

    Args:
        snapshot: The rows of one of the run's scorers.
        data_state: The result of `load_data_state` for that run.
    """
    event_count = len(snapshot.events)
    shared = _select_shared_state(data_state, event_count)
    reference = {"checksum": data_state["checksum"], "event_count": event_count}
    return _replace_shared_arrays(encode_snapshot(snapshot), shared) | {"data_file": reference}


def read_snapshot(scorer_state: State, path: Path) -> Snapshot:
    """Return the snapshot of a scorer file of any format.

    Args:
        scorer_state: The result of `load_tensors` for the file.
        path: The file, beside which is the data file that it may refer to.

    Raises:
        RunError: That data file is missing, damaged or from another run.
    """
    if "snapshot" not in scorer_state:
        return decode_snapshot(migrate_snapshot(scorer_state))
    state = scorer_state["snapshot"]
    if (reference := state.get("data_file")) is not None:
        data_path = RunDirectory(path.parent).data_path
        data_state = migrate_data(tensors.load_tensors(data_path))
        if data_state["checksum"] != reference["checksum"]:
            raise RunError(f"{data_path} and {path} are from different runs. Copy a run whole.")
        shared = _select_shared_state(data_state, reference["event_count"])
        state = _restore_shared_arrays(state, shared)
    return decode_snapshot(state)
