"""Events with time and weight, and the splits that respect them."""

import numpy as np
import pytest
from event_logs import (
    COLUMNS,
    LEAVE_ONE_OUT,
    LOG,
    TEMPORAL,
    list_split_rows,
    load_split_dataset,
    write_log,
    write_table,
)
from hypothesis import given
from hypothesis import strategies as st

import recbole_kgil
from recbole_kgil.data import synthetic
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.split import find_time_cuts
from recbole_kgil.datasets.loading import load_data, load_snapshot
from recbole_kgil.errors import DataError
from recbole_kgil.registry import resolve_options

EVENTS = st.lists(
    st.tuples(
        st.sampled_from("abc"),
        st.sampled_from("uvwxyz"),
        st.integers(0, 12),
        st.sampled_from([1, 1, 1, 2, 0, -1]),
    ),
    max_size=40,
)


def count_rows(splits):
    return [len(splits.train), len(splits.valid), len(splits.test)]


def test_the_cuts_are_at_80_and_90_percent_of_the_positive_events(tmp_path):
    views = [("u0", f"v{n}", 100 + n / 10, 0) for n in range(30)]
    splits = load_split_dataset(write_log(tmp_path, (LOG + views)[::-1]), eval_args=TEMPORAL)
    train, valid, test = list_split_rows(splits)
    assert splits.order == "time" and (valid, test) == (LOG[40:45], LOG[45:])
    assert set(train) == set(LOG[:40] + views) and (np.diff(splits.train.time) >= 0).all()


def test_equal_times_stay_on_one_side(tmp_path):
    log = [(user, item, min(time, 135), weight) for user, item, time, weight in LOG]
    splits = load_split_dataset(write_log(tmp_path, log), eval_args=TEMPORAL)
    assert list_split_rows(splits) == [log[:34], [log[34]], log[35:]]


@given(start=st.integers(0, 999), length=st.integers(1, 1000))
def test_a_mass_of_equal_timestamps_leaves_enough_to_train_on(start, length):
    rows = np.arange(1000)
    times = np.where((start <= rows) & (rows < start + length), start, rows).astype(float)
    cuts = find_time_cuts(Interactions(rows % 100, rows, times), 0.1, 0.1)
    if cuts is None:  # only where no later timestamps are left for validation and test
        assert start + length >= 998 and start <= 400
    else:
        train, valid, test = np.diff([0, *times.searchsorted(cuts), 1000])
        assert train >= (400 if start + length >= 998 else 690) and valid and test


def test_a_bulk_import_at_the_end_falls_back_to_a_random_split(tmp_path):
    log = [(user, item, min(time, 103), weight) for user, item, time, weight in LOG]
    data = write_log(tmp_path, log, metadata={"split_by_time": True})
    splits = load_split_dataset(data)
    assert splits.order == "random" and count_rows(splits)[0] > len(LOG) / 2
    with pytest.raises(DataError, match="too many equal timestamps"):
        load_split_dataset(data, eval_args=TEMPORAL)


@pytest.mark.parametrize(
    "extra_times",
    [np.full(50_000, 9999), np.linspace(9900, 9999, 2500), np.zeros(50_000), np.full(10, 1e9)],
    ids=["burst_at_the_end", "last_hours", "burst_at_the_start", "wrong_dates"],
)
def test_one_account_barely_moves_the_cuts(extra_times):
    rows = np.arange(10_000)
    clean = Interactions(rows % 1000, rows, rows.astype(float))
    assert find_time_cuts(clean, 0.1, 0.1) == (8000, 9000)
    bot = Interactions(np.full(len(extra_times), 1000), np.arange(len(extra_times)), extra_times)
    cuts = find_time_cuts(Interactions.concatenate([clean, bot]).sort_by_time(), 0.1, 0.1)
    assert cuts == pytest.approx((8000, 9000), abs=10)


@given(future=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 40)), min_size=10, max_size=10))
def test_nothing_after_the_cut_changes_what_a_model_is_given(tmp_path, future):
    def get_model_input(log, catalogue):
        data = write_log(tmp_path, log)
        write_table(
            tmp_path, "link", [(item, item) for item in catalogue], ["item_id", "entity_id"]
        )
        splits = load_split_dataset(data, eval_args=TEMPORAL, include_new_items=True)
        snapshot = splits.build_training_snapshot()
        events = snapshot.events.user.tolist(), snapshot.events.item.tolist()
        return events, snapshot.users.ids, snapshot.items.ids, splits.repeatable

    catalogue = [f"i{n}" for n in range(30)]
    other = [(f"u{u}", f"i{i}", 200 + n, 1) for n, (u, i) in enumerate(future)]
    expected = get_model_input(LOG, catalogue)
    assert get_model_input(other + LOG[:40], catalogue[::-1]) == expected
    assert set(expected[2][1:]) == set(catalogue)


def test_a_model_is_given_no_user_or_item_from_after_the_cut(tmp_path):
    data = write_log(tmp_path, [*LOG, ("late", "new", 999, 1)])
    splits = load_split_dataset(data, eval_args=TEMPORAL)
    assert (splits.users[splits.n_users], splits.items[splits.n_items]) == ("late", "new")


@pytest.mark.parametrize(
    ("metadata", "eval_args", "order", "sizes"),
    [
        ({"split_by_time": True}, None, "time", [40, 5, 5]),
        ({"split_by_time": True}, {"split": {"RS": [9, 1, 0]}}, "time", [45, 5, 0]),
        ({"split_by_time": True}, {"split": {"RS": [9, 0, 1]}}, "time", [45, 0, 5]),
        ({"split_by_time": True}, {"split": {"RS": [1, 0, 0]}}, "time", [50, 0, 0]),
        ({"split_by_time": True}, {"order": "TO"}, "sequence", [36, 7, 7]),
        ({"split_by_time": True}, {"order": "RO"}, "random", [36, 7, 7]),
        ({"split_by_time": False}, None, "random", [36, 7, 7]),
        ({"eval_args": LEAVE_ONE_OUT}, None, "sequence", [36, 7, 7]),
        ({"eval_args": LEAVE_ONE_OUT}, {"split": {"LS": "test_only"}}, "sequence", [43, 0, 7]),
    ],
    ids=str,
)
def test_a_data_set_has_a_default_split_that_retraining_repeats(
    tmp_path, metadata, eval_args, order, sizes
):
    settings = write_log(tmp_path, metadata=metadata) | {"eval_args": eval_args, "repeatable": True}
    options = resolve_options((), settings | {"topk": [1]})
    loaded = load_data(options)
    snapshot = loaded.splits.build_serving_snapshot()
    retrained = load_snapshot(snapshot, order, options, loaded.conversion, tmp_path)
    for splits in loaded.splits, load_split_dataset(options.dump_settings()), retrained.splits:
        assert splits.order == order and count_rows(splits) == sizes
        assert list_split_rows(splits) == list_split_rows(loaded.splits)


def test_the_next_item_is_positive_and_other_events_follow_the_positive_one_before(tmp_path):
    log = [("u", f"i{n}", n, weight) for n, weight in enumerate([0, 1, 0, 1, 0, 1, 0])]
    splits = load_split_dataset(write_log(tmp_path, log), eval_args=LEAVE_ONE_OUT)
    assert splits.order == "sequence" and list_split_rows(splits) == [log[:3], log[3:5], log[5:]]


@given(events=EVENTS)
def test_a_random_split_keeps_a_pair_whole_and_holds_out_only_positives(tmp_path, events):
    log, positive = LOG + events, set()
    for user, item, _, weight in sorted(log, key=lambda row: row[2]):
        if weight > 0:
            positive.add((user, item))
        elif weight < 0:
            positive.discard((user, item))
    data = write_log(tmp_path, log)
    parts = list_split_rows(load_split_dataset(data, repeatable=False))
    train, valid, test = ({row[:2] for row in part} for part in parts)
    assert sorted(row for part in parts for row in part) == sorted(set(log))
    assert not (train & valid or train & test or valid & test) and valid | test <= positive
    report = recbole_kgil.check(**data)
    assert report.interactions == len(positive)
    assert report.seen_only == len({row[:2] for row in log} - positive)


def test_a_label_of_zero_is_non_positive(tmp_path):
    log = [*LOG, ("u0", "i0", 1_704_067_200, 0), ("u0", "other", 7, -3)]
    data = write_log(tmp_path, log, (*COLUMNS[:3], "label"))
    report = recbole_kgil.check(**data)
    assert (report.interactions, report.seen_only) == (len({row[:2] for row in LOG}) - 1, 2)
    assert (report.first_time, report.last_time) == ("1970-01-01T00:00:07Z", "2024-01-01T00:00:00Z")
    assert recbole_kgil.check(**data, load_col={"inter": COLUMNS[:2]}).seen_only == 0


def test_a_non_numeric_label_is_refused_with_a_hint(tmp_path):
    data = write_log(tmp_path, [(*row[:3], "new") for row in LOG], (*COLUMNS[:3], "label"))
    with pytest.raises(DataError, match=r"line 2: label must be .*'{inter: \[label\]}'"):
        load_split_dataset(data)
    assert load_split_dataset(data, unload_col="{inter: [label]}").train.weight is None


def test_non_numeric_times_matter_only_to_a_temporal_split(tmp_path):
    data = write_log(tmp_path, [*LOG, ("u0", "i0", "yesterday", 1)])
    assert load_split_dataset(data).train.time is None
    assert "line 52 has no number" in str(recbole_kgil.check(**data))
    with pytest.raises(DataError, match="line 52: timestamp must be a number"):
        load_split_dataset(data, eval_args=TEMPORAL)


@pytest.mark.parametrize("option", [{"unused_col": {"inter": ["timestamp"]}}, {"use_order": False}])
def test_unused_times_split_the_data_and_reach_no_model(tmp_path, option):
    data = write_log(tmp_path, [*LOG, ("u0", "i0", 999, 1)]) | {"eval_args": TEMPORAL}
    splits, blind = load_split_dataset(data), load_split_dataset(data, **option)
    assert (splits.test.user[-1], splits.test.item[-1]) == (1, 1)
    assert blind.train.time is None and (blind.train.pairs == splits.train.pairs).all()
    assert (blind.test.pairs == splits.test.pairs[:-1]).all()


def test_pre_split_files_in_time_order_are_a_temporal_split(tmp_path):
    splits = load_split_dataset(write_log(tmp_path, train=LOG[:40], test=LOG[40:]))
    assert splits.order == "time" and list_split_rows(splits) == [LOG[:38], LOG[38:40], LOG[40:]]
    assert load_split_dataset(write_log(tmp_path, train=LOG[10:], test=LOG[:10])).order == "random"
    parts = {"train": [*LOG[:36], ("z", "i0", 900, 1)], "valid": LOG[36:43], "test": LOG[43:]}
    assert load_split_dataset(write_log(tmp_path, **parts)).order == "sequence"


def test_ordered_rows_get_relative_times(tmp_path):
    rows = [(user, f"i{n}") for user, count in (("a", 10), ("b", 20)) for n in range(count)]
    data = write_log(tmp_path, rows, COLUMNS[:2], {"ordered": True, "split_by_time": True})
    _, valid, test = list_split_rows(load_split_dataset(data))
    assert [row[:3] for row in valid] == [("b", "i16", 0.85), ("a", "i8", 0.9), ("b", "i17", 0.9)]
    assert [row[:3] for row in test] == [("b", "i18", 0.95), ("a", "i9", 1), ("b", "i19", 1)]
    assert recbole_kgil.check(**data).first_time is None


@pytest.mark.parametrize(
    ("repeats", "expected"),
    [
        ([], False),
        ([("u0", "i0", 100 + n / 1000, 1) for n in range(5000)], False),
        ([(f"u{n}", f"i{n}", 100 + n, 2) for n in range(50)], False),
        ([(f"u{n}", f"i{n}", 150 + n, 1) for n in range(50)], True),
        ([(f"u{n}", f"i{n}", 900 + n, 1) for n in range(50)], False),
    ],
    ids=["none", "one_bot", "same_moment", "most_users", "after_the_cut"],
)
def test_repeatable_is_decided_from_the_training_split(tmp_path, repeats, expected):
    log = [(f"u{n % 50}", f"i{n}", 100 + n, 1) for n in range(400)]
    data = write_log(tmp_path, log + repeats) | {"eval_args": TEMPORAL, "topk": [1]}
    loaded = load_data(resolve_options((), data))
    assert loaded.splits.repeatable == expected
    assert f"repeatable={str(expected).lower()}" in loaded.description
    assert load_split_dataset(data, repeatable=not expected).repeatable != expected


def test_pre_split_data_without_a_temporal_split_keeps_its_protocol(tmp_path):
    repeats = [(user, item, time + 0.5, 1) for user, item, time, _ in LOG[:40]]
    later = write_log(tmp_path, train=LOG[:40] + repeats, test=LOG[45:])
    assert load_split_dataset(later).repeatable
    assert not load_split_dataset(later, protocol="published").repeatable


def test_only_some_kg_models_work_without_a_kg(tmp_path):
    data = write_log(tmp_path)
    for model in "KGIL", "KGILPlus", "BPR":
        assert load_split_dataset(data, model=model).knowledge.triplets.shape == (0, 3)
    with pytest.raises(DataError, match="KGAT needs a knowledge graph"):
        load_split_dataset(data, model="KGAT")


@pytest.mark.parametrize(("drift", "repeats"), [(0, 0), (0.8, 0), (0, 0.4)])
def test_a_synthetic_log_has_the_requested_drift_and_repeats(tmp_path, monkeypatch, drift, repeats):
    monkeypatch.setattr(synthetic, "BLOCK_EVENT_COUNT", 3000)
    sizes = {"users": 400, "items": 300, "days": 60}
    synthetic.synthesize("log", tmp_path, **sizes, drift=drift, repeats=repeats)
    splits = load_split_dataset({"dataset": "log", "data_path": tmp_path})
    train = splits.train
    early, late = (np.bincount(part, minlength=301) for part in np.array_split(train.item, 2))
    assert splits.order == "time" and np.ptp(train.time) == pytest.approx(48 * 86_400, rel=0.1)
    assert len(splits.users) == 401 and (np.corrcoef(early, late)[0, 1] < 0.5) == bool(drift)
    assert 1 - len(train.pairs) / len(train) == pytest.approx(repeats, abs=0.06)
