"""The stored layout: every optional field is kept, and events are stored once."""

from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.erasures import Erasures
from recbole_kgil.data.ids import PAD, IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.user_attributes import UserAttributes
from recbole_kgil.errors import RunError
from recbole_kgil.registry import resolve_options
from recbole_kgil.store import inputs, tensors
from recbole_kgil.store.directory import RunDirectory

DIRECTORY = RunDirectory(Path("run"))


def build_events(times, random):
    size = len(times)
    return Interactions(
        user=random.integers(1, 4, size),
        item=random.integers(1, 3, size),
        time=np.array(times, float),
        weight=random.choice(np.float32([-1, 0, 2.5]), size),
        event_type=random.integers(3, size=size, dtype=np.int16),
        basket=random.integers(2**63, size=size),
        returned=random.random(size, np.float32),
    )


def build_splits(train_times=(3, 1, 2), valid_times=(2,), test_times=(0, 9)):
    """Return a data set in which no field has its default value."""
    random = np.random.default_rng(0)
    knowledge = Knowledge(
        items=IdMap([PAD, "__tensor__", "é\n"]),
        entities=IdMap([PAD, "e1", "e2"]),
        relations=IdMap([PAD, "r"]),
        item_entity=np.array([0, 1, 0]),
        triplets=np.array([[1, 1, 2]]),
        item_names={"__tensor__": "Tea"},
        entity_names={"e2": ""},
        item_vectors=random.random((3, 4), np.float32),
        item_values={"__tensor__": np.array([np.nan, 1.5, 2])},
    )
    return SplitDataset(
        IdMap([PAD, "ada", "ben", "0"]),
        knowledge,
        *(build_events(times, random) for times in (train_times, valid_times, test_times)),
        n_users=4,
        n_items=3,
        order="sequence",
        event_types=("view", "cart"),
        user_attributes=UserAttributes(IdMap([PAD, "city=Oslo"]), np.array([[1, 1], [3, 1]])),
        repeatable=True,
        removed_items=np.array([2]),
        erasures=Erasures().add_users(["cy"], np.array([5.0])),
    )


def assert_equal_fields(actual, expected):
    """Compare by reflection, so that a new field that is not stored fails a test."""
    if is_dataclass(expected):
        for field in fields(expected):
            assert_equal_fields(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        np.testing.assert_equal(actual, expected)
    else:
        assert actual == expected


def save_splits(splits):
    inputs.save_inputs(DIRECTORY, resolve_options((), {}), splits, {})


def test_the_example_sets_every_field():
    splits = build_splits()
    for part in splits, splits.knowledge, splits.train, splits.build_serving_snapshot():
        assert all(getattr(part, field.name) is not None for field in fields(part))


times = st.lists(st.integers(0, 5), max_size=6)


@given(train_times=times.filter(len), valid_times=times, test_times=times)
def test_splits_and_their_snapshots_round_trip_with_events_stored_once(
    train_times, valid_times, test_times
):
    splits = build_splits(train_times, valid_times, test_times)
    save_splits(splits)
    assert_equal_fields(inputs.load_splits(DIRECTORY), splits)
    data_state, path = inputs.load_data_state(DIRECTORY), DIRECTORY.test_scorer_path
    for snapshot in (
        splits.build_training_snapshot(),
        splits.merge_valid_into_train().build_training_snapshot(),
        splits.build_serving_snapshot(),
    ):
        tensors.save_tensors(
            path, {"snapshot": inputs.encode_shared_snapshot(snapshot, data_state)}
        )
        assert not [name for name in load_file(path) if "/events/" in name or "/users/" in name]
        assert_equal_fields(inputs.read_snapshot(tensors.load_tensors(path), path), snapshot)


def test_a_column_that_differs_from_the_data_file_is_stored_and_another_runs_file_is_refused():
    splits, path = build_splits(), DIRECTORY.serving_scorer_path
    save_splits(splits)
    snapshot = splits.build_serving_snapshot()
    snapshot = replace(snapshot, events=replace(snapshot.events, weight=snapshot.events.weight + 1))
    state = inputs.encode_shared_snapshot(snapshot, inputs.load_data_state(DIRECTORY))
    tensors.save_tensors(path, {"snapshot": state})
    assert [name for name in load_file(path) if "/events/" in name] == ["/snapshot/events/weight"]
    assert_equal_fields(inputs.read_snapshot(tensors.load_tensors(path), path), snapshot)
    save_splits(build_splits(test_times=(0, 8)))
    with pytest.raises(RunError, match="from different runs"):
        inputs.read_snapshot(tensors.load_tensors(path), path)
