"""The optional parts of the schema, from atomic files through the splits to retraining."""

import numpy as np
import pandas as pd
import pytest
from event_logs import (
    COLUMNS,
    LOG,
    TEMPORAL,
    list_rows,
    list_split_rows,
    load_split_dataset,
    write_log,
    write_table,
)

import recbole_kgil
from recbole_kgil.data.changes import Changes, apply_changes
from recbole_kgil.datasets.loading import load_snapshot
from recbole_kgil.errors import DataError
from recbole_kgil.loading.runs import open_run
from recbole_kgil.registry import resolve_options

SHOP_COLUMNS = (*COLUMNS, "event_type", "basket_id")
PURCHASES = [(*row, "", f"b{row[2] // 14}") for row in LOG]
VIEWS = [(user, item, time - 0.5, 1, "view", "") for user, item, time, _ in LOG]
ITEM_IDS = [f"i{n}" for n in range(25)]


def write_shop(root):
    """Write a log with every optional file. Item n has the price n and the vector (n, 1)."""
    data = write_log(root, [*PURCHASES, *VIEWS, ("late", "i24", 999, 1, "", "")], SHOP_COLUMNS)
    users = [(user, "initial", user[0]) for user in ("visitor", "u1", "late")]
    write_table(root, "userattr", users, ["user_id", "attribute", "value"])
    prices = [(item, "price", item[1:]) for item in ITEM_IDS]
    write_table(root, "itemvalue", prices, ["item_id", "attribute", "value"])
    write_table(root, "itemvec", ITEM_IDS, ["item_id"])
    np.save(root / "log" / "log.itemvec.npy", [(n, 1) for n in range(25)])
    return data


def get_user_attributes(snapshot):
    attributes = snapshot.user_attributes
    return {snapshot.users[user]: attributes.values[value] for user, value in attributes.pairs}


def assert_item_columns_aligned(knowledge):
    numbers = [int(item[1:]) for item in knowledge.items[1:]]
    assert knowledge.item_vectors.tolist() == [[0, 0], *([n, 1] for n in numbers)]
    assert knowledge.item_values["price"][1:].tolist() == numbers


@pytest.mark.parametrize("eval_args", [TEMPORAL, {"order": "RO"}], ids=["temporal", "random"])
def test_every_optional_part_follows_the_numbering(tmp_path, eval_args):
    splits = load_split_dataset(write_shop(tmp_path), eval_args=eval_args)
    served, trained = splits.build_serving_snapshot(), splits.build_training_snapshot()
    for snapshot in served, trained:
        assert_item_columns_aligned(snapshot.knowledge)
        assert get_user_attributes(snapshot) == {
            user: f"initial={user[0]}" for user in ("visitor", "u1", "late")
        }
    assert set(served.items[1:]) == set(ITEM_IDS) and len(trained.items) < len(served.items)
    events = served.events
    assert served.event_types == ("view",)
    assert list_rows(served, events[events.is_auxiliary]) == [(*row[:3], 0) for row in VIEWS]
    baskets = events.basket[~events.is_auxiliary][:-1]
    expected = [(row[0], row[-1]) for row in PURCHASES]
    assert len(set(baskets)) == len(set(expected)) == len(set(zip(baskets, expected, strict=True)))
    assert baskets.min() > 0 and not events.basket[events.is_auxiliary].any()


def test_check_counts_the_optional_parts(tmp_path):
    report = recbole_kgil.check(**write_shop(tmp_path))
    assert (report.users, report.seen_only, report.auxiliary_events) == (8, 0, 50)
    assert (report.users_with_attributes, report.items_with_vectors) == (3, 25)


def test_a_random_split_keeps_earlier_views_as_evidence_and_holds_out_later_ones(tmp_path):
    purchases = [("u", f"i{n}", 10, 1, "") for n in range(10)]
    views = [("u", f"i{n}", time, 0, "view") for n in range(10) for time in (5, 15)]
    splits = load_split_dataset(write_log(tmp_path, purchases + views, SHOP_COLUMNS[:5]))
    train, _, test = list_split_rows(splits)
    assert [row[2] for row in test] == [10, 15]
    assert [row[2] for row in train if row[1] == test[0][1]] == [5]


def test_the_same_pair_in_two_baskets_is_two_events_without_times(tmp_path):
    rows = [(f"u{u}", f"i{n}", f"b{b}") for u in range(5) for n in range(6) for b in (1, 2, 2)]
    splits = load_split_dataset(write_log(tmp_path, rows, [*COLUMNS[:2], "basket_id"]))
    assert len(splits.build_serving_snapshot().events) == 60 and splits.repeatable


def test_retraining_keeps_every_row_and_every_removal(tmp_path):
    settings = write_shop(tmp_path) | {"eval_args": TEMPORAL, "topk": [1]}
    changes = Changes(remove_users=["u1", "late"], remove_items=["i4", "i24"])
    old = apply_changes(load_split_dataset(settings).build_serving_snapshot(), changes)
    loaded = load_snapshot(old, "time", resolve_options((), settings), None, tmp_path)
    new = loaded.splits.build_serving_snapshot()
    assert list_rows(new, new.events) == list_rows(old, old.events)
    assert np.array_equal(new.events.basket, old.events.basket) and new.erasures is old.erasures
    assert set(new.items.array[~new.offered][1:]) == {"i4", "i24"} and not new.users.is_blank.any()
    assert get_user_attributes(new) == {"visitor": "initial=v"}
    assert_item_columns_aligned(new.knowledge)


def test_recboles_user_file_supplies_attributes_unless_load_col_omits_it(tmp_path):
    data = write_log(tmp_path, [*LOG, ("u7", "i0", 200, 1)])
    rows = [(f"u{n}", "ab"[n % 2]) for n in range(12)]
    write_table(tmp_path, "user", rows, ["user_id:token", "job:token"])
    expected = {user: f"job={job}" for user, job in rows}
    assert get_user_attributes(load_split_dataset(data)) == expected
    del expected["u7"]
    filtered = load_split_dataset(data, user_inter_num_interval="[2,inf)")
    assert get_user_attributes(filtered) == expected
    assert load_split_dataset(data, load_col={"inter": COLUMNS}).user_attributes is None


@pytest.mark.parametrize(
    "matrix",
    [np.ones((3, 2)), np.full((25, 2), np.nan), np.full((25, 2), None)],
    ids=["rows", "nan", "pickled"],
)
def test_invalid_item_vectors_are_refused(tmp_path, matrix):
    data = write_shop(tmp_path)
    np.save(tmp_path / "log" / "log.itemvec.npy", matrix)
    with pytest.raises(DataError, match=r"log\.itemvec\.npy"):
        load_split_dataset(data)


def test_an_event_type_column_without_a_target_is_ignored(tmp_path):
    data = write_log(tmp_path, [(*row, "click") for row in LOG], SHOP_COLUMNS[:5])
    report = recbole_kgil.check(**data)
    assert not report.auxiliary_events and "event_type of log.inter is not used" in str(report)


def test_an_update_bins_user_attributes_as_recboles_user_file_was_binned(tmp_path):
    data = write_log(tmp_path)
    rows = [(f"u{n}", 18 + n) for n in range(60)]
    write_table(tmp_path, "user", rows, ["user_id:token", "age:float"])
    run = recbole_kgil.run("Pop", **data, topk=[1], show_progress=False).output_dir
    users = pd.DataFrame({"user_id": ["new"], "age": [48]})
    update = recbole_kgil.update(run, users=users, output_dir="new")
    attributes = get_user_attributes(open_run(update.output_dir).load_serving_scorer().data)
    assert attributes["new"] == attributes["u30"] != attributes["u0"]
