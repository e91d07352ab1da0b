"""Rows and removals applied to a snapshot, against plain Python and against one conversion."""

import os
from dataclasses import replace
from itertools import pairwise
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest
from event_logs import list_rows
from hypothesis import given
from hypothesis import strategies as st

import recbole_kgil
from recbole_kgil.data.changes import Changes, apply_changes, index_new_events
from recbole_kgil.data.id_matching import check_ids_match
from recbole_kgil.data.ids import PAD, IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.tables import ItemVectorTable, Tables
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.errors import DataError
from recbole_kgil.ingest.updates import read_update
from recbole_kgil.registry import resolve_options

USERS, ITEMS = st.sampled_from("uv"), st.sampled_from("ij")


def build_snapshot(has_times=True):
    """User u has interacted with item i, whose entity e is red and big."""
    knowledge = Knowledge(
        IdMap([PAD, "i"]),
        IdMap([PAD, "e", "red", "big"]),
        IdMap([PAD, "colour", "size"]),
        np.array([0, 1]),
        np.array([[1, 1, 2], [1, 2, 3]]),
    )
    events = Interactions(np.array([1]), np.array([1]), np.array([-1.0]) if has_times else None)
    return Snapshot.from_events(IdMap([PAD, "u"]), knowledge, events)


def build_tables(inter=None, kg=(), link=(), **optional):
    return Tables(
        pd.DataFrame(columns=["user", "item"]) if inter is None else inter,
        pd.DataFrame(kg, columns=["head", "relation", "tail"]),
        pd.DataFrame(link, columns=["item", "entity"]),
        pd.DataFrame(columns=["kind", "id", "name"]),
        **optional,
    )


def add_rows(snapshot, rows, columns=("user", "item", "time"), **changes):
    inter = pd.DataFrame(rows, columns=columns)
    return apply_changes(snapshot, Changes(build_tables(inter), **changes))


def list_pairs(snapshot, events):
    return [row[:2] for row in list_rows(snapshot, events)]


def get_triplets(snapshot):
    knowledge = snapshot.knowledge
    return {
        (knowledge.entities[head], knowledge.relations[relation], knowledge.entities[tail])
        for head, relation, tail in knowledge.triplets
    }


@pytest.mark.parametrize("rows_have_times", [False, True])
@pytest.mark.parametrize("run_has_times", [False, True])
@given(
    rows=st.lists(st.tuples(USERS, ITEMS, st.sampled_from([-1, 0, 1, 3])), max_size=12),
    cut=st.integers(0, 12),
)
def test_batches_and_repeats_give_the_result_of_one_update(
    rows, cut, run_has_times, rows_have_times
):
    positive, logged = {("u", "i")}, {("u", "i"), *(row[:2] for row in rows)}
    for user, item, weight in rows:
        if weight > 0:
            positive.add((user, item))
        if weight < 0:
            positive.discard((user, item))
    columns = ["user", "item", "weight", "time"][: 3 + rows_have_times]
    rows = [(*row, time)[: len(columns)] for time, row in enumerate(rows)]
    start = build_snapshot(run_has_times)
    once = add_rows(start, rows, columns)
    batched = add_rows(add_rows(start, rows[:cut], columns), rows[cut:], columns)
    for snapshot in once, batched, add_rows(batched, rows, columns):
        assert set(list_pairs(snapshot, snapshot.events.select_positives())) == positive
        assert set(list_pairs(snapshot, snapshot.events)) == logged
        assert (snapshot.users, snapshot.items) == (once.users, once.items)
        assert (snapshot.events.time is not None) == run_has_times
        assert len(snapshot.events) == len(once.events)
        if run_has_times and rows_have_times:
            assert list_pairs(snapshot, snapshot.events) == [("u", "i"), *(r[:2] for r in rows)]


@given(quantities=st.lists(st.sampled_from([-3, -2, -1, 1, 2]), max_size=8), data=st.data())
def test_a_return_withdraws_only_when_nothing_is_left(quantities, data):
    held, expected = 0, []
    for quantity in quantities:
        held = max(held + quantity, 0)
        expected.append(quantity if quantity > 0 else 0 if held else -1)
    rows = [("v", "j", time, max(q, 0), max(-q, 0)) for time, q in enumerate(quantities)]
    snapshot = build_snapshot()
    for row in data.draw(st.permutations(rows)):
        snapshot = add_rows(snapshot, [row], ["user", "item", "time", "weight", "returned"])
    assert snapshot.events.weights[1:].tolist() == expected


def sample_order_lines(random, count):
    """Sample rows that are out of order, with duplicates, equal times, returns and views."""
    rows = pd.DataFrame(
        {
            "user_id": random.choice([*"uvw"], count),
            "item_id": random.choice([*"ijkm"], count),
            "timestamp": 1_700_000_000 + random.integers(5, size=count),
            "quantity": random.choice([-2, -1, -1, 1, 2, 3], count),
            "event_type": random.choice(["purchase", "view"], count, p=[0.8, 0.2]),
        }
    )
    return rows.assign(order_id=rows["user_id"] + rows["timestamp"].astype(str))


def convert_orders(root, rows):
    name = uuid4().hex
    recbole_kgil.convert(name=name, data_path=root, interactions=rows, quiet=True)
    options = {"dataset": name, "data_path": root, "topk": [1]}
    loaded = load_data(resolve_options((), options | {"eval_args": {"split": {"RS": [1, 0, 0]}}}))
    return loaded.splits.build_serving_snapshot(), loaded.conversion


def summarize_events(snapshot):
    events, types = snapshot.events, np.array(["", *snapshot.event_types])
    assert (np.diff(events.time) >= 0).all()
    columns = types[events.get_column("event_type")], events.basket, events.positive_mask
    return sorted(zip(list_rows(snapshot, events), *columns, strict=True))


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 8))))
def test_updates_in_any_batching_equal_one_conversion(tmp_path, seed):
    random = np.random.default_rng(seed)
    rows = sample_order_lines(random, 120)
    bounds = np.unique([*random.integers(40, 120, size=4), 120])
    snapshot, conversion = convert_orders(tmp_path, rows[: bounds[0]])
    given_rows = [rows[: bounds[0]]]
    for start, end in pairwise(bounds):
        given_rows.append(rows[start - random.integers(20) : end])  # overlapping exports
        tables = read_update(conversion, interactions=given_rows[-1])
        snapshot = apply_changes(snapshot, Changes(tables))
    expected, _ = convert_orders(tmp_path, pd.concat(given_rows))
    assert summarize_events(snapshot) == summarize_events(expected)


def test_a_late_row_is_inserted_in_time_order():
    snapshot = add_rows(build_snapshot(), [("u", "i", -5, -1)], ["user", "item", "time", "weight"])
    assert snapshot.events.time.tolist() == [-5, -1]
    assert len(snapshot.events.select_positives()) == 1


def test_rows_without_times_do_not_take_another_users_wrong_date():
    snapshot = add_rows(build_snapshot(), [("typo", "i", 1e12), ("u", "j", 9)])
    inter = pd.DataFrame({"user": ["u", "v"], "item": "k"})
    snapshot = apply_changes(snapshot, Changes(build_tables(inter)), now=5)
    assert list_rows(snapshot, snapshot.events)[1:4] == [
        ("v", "k", 5, 1),
        ("u", "j", 9, 1),
        ("u", "k", 9, 1),
    ]


def test_known_rows_leave_the_stored_arrays_untouched():
    start = build_snapshot()
    snapshot = add_rows(start, [("u", "i", -1)])
    assert snapshot.events is start.events and snapshot.knowledge is start.knowledge


def test_new_events_are_indexed_without_being_added():
    rows = [("w", "i", 3, 1, 0), ("u", "i", -1, 1, 0), ("u", "i", 2, 0, 1)]
    inter = pd.DataFrame(rows, columns=["user", "item", "time", "weight", "returned"])
    new = index_new_events(build_snapshot(), inter)
    assert list_rows(new, new.events) == [("u", "i", -1, 1), ("u", "i", 2, -1), ("w", "i", 3, 1)]
    assert new.is_stored.tolist() == [True, False, False]


def test_an_item_row_replaces_its_values_and_a_triplet_adds_to_them():
    tables = build_tables(
        kg=[("i", "colour", "blue"), ("j", "colour", "red")], link=[("i", "i"), ("j", "j")]
    )
    kept = {("e", "size", "big"), ("e", "colour", "blue"), ("j", "colour", "red")}
    for replaces, expected in (True, kept), (False, kept | {("e", "colour", "red")}):
        changes = Changes(tables, replaces_triplets=replaces)
        snapshot = apply_changes(build_snapshot(), changes)
        assert get_triplets(snapshot) == expected
        assert snapshot.offered.tolist() == [False, True, True]
        assert apply_changes(snapshot, changes).knowledge.triplets is snapshot.knowledge.triplets


def test_item_vectors_and_values_follow_the_items():
    def describe_item(snapshot, item, vector, price):
        tables = build_tables(
            item_vectors=ItemVectorTable(pd.Index([item]), np.array([vector], np.float32)),
            item_values=pd.DataFrame({"item": [item], "attribute": "price", "value": price}),
        )
        return apply_changes(snapshot, Changes(tables))

    first = describe_item(build_snapshot(), "j", [1, 2], 9.5)
    second = describe_item(add_rows(first, [("u", "k", 0)]), "j", [3, 4], 7.0)
    assert second.knowledge.item_vectors.tolist() == [[0, 0], [0, 0], [3, 4], [0, 0]]
    np.testing.assert_equal(second.knowledge.item_values["price"], [np.nan, np.nan, 7, np.nan])
    assert (
        first.knowledge.item_vectors[2, 0] == 1 and first.knowledge.item_values["price"][2] == 9.5
    )
    with pytest.raises(DataError, match="3 dimensions, but the run's have 2"):
        describe_item(first, "j", [1, 2, 3], 1.0)


def test_removals_win_over_rows_of_the_same_update():
    rows = [(user, "j", 5) for user in "uvw"]
    removals = {"remove_users": ["u", "v", PAD], "remove_items": ["j", "absent"]}
    for has_times in False, True:
        snapshot = add_rows(add_rows(build_snapshot(has_times), rows, **removals), rows)
        assert snapshot.users.ids == [PAD, "", "w"]
        assert list_pairs(snapshot, snapshot.events) == [("w", "j")]
        assert snapshot.offered.tolist() == [False, True, False]
    restored = apply_changes(snapshot, Changes(restore_items=["j", PAD]))
    assert restored.offered.tolist() == [False, True, True]


def test_an_erasure_covers_old_rows_and_a_later_event_starts_afresh():
    old_rows = [("u", "i", -1), ("u", "j", 4), ("w", "j", 6)]
    erased = apply_changes(add_rows(build_snapshot(), old_rows), Changes(remove_users=["u", "x"]))
    snapshot = add_rows(erased, [*old_rows, ("u", "k", 6), ("x", "k", 2), ("u", "m", 7)])
    assert list_pairs(snapshot, snapshot.events) == [("w", "j"), ("u", "m")]
    assert snapshot.users.ids == [PAD, "", "w", "u"]
    assert len(add_rows(erased, [("u", "k")], ["user", "item"]).events) == 1
    assert len(add_rows(erased, old_rows, restore_users=["u"]).events) == 3


def test_user_attributes_are_replaced_by_column_and_erased_with_their_user():
    def describe_users(snapshot, *rows):
        table = pd.DataFrame(rows, columns=["user", "attribute", "value"])
        return apply_changes(snapshot, Changes(build_tables(user_attributes=table)))

    def get_attributes(snapshot):
        attributes = snapshot.user_attributes
        return {(snapshot.users[user], attributes.values[v]) for user, v in attributes.pairs}

    rows = ("u", "zip", "111"), ("u", "job", "cook"), ("new", "job", "cook")
    snapshot = describe_users(describe_users(build_snapshot(), *rows), ("u", "zip", "222"))
    assert get_attributes(snapshot) == {("u", "zip=222"), ("u", "job=cook"), ("new", "job=cook")}
    erased = apply_changes(snapshot, Changes(remove_users=["u"]))
    assert set(erased.user_attributes.values) == {PAD, "", "job=cook"}
    assert get_attributes(describe_users(erased, *rows)) == {("new", "job=cook")}
    returned = describe_users(add_rows(erased, [("u", "i", 8)]), rows[0])
    assert ("u", "zip=111") in get_attributes(returned)


KNOWN_USERS, KNOWN_ITEMS = [f"ann{n}" for n in range(60)], [f"{n:03}" for n in range(50, 150)]


@pytest.mark.parametrize(
    ("users", "items", "message"),
    [
        (KNOWN_ITEMS[:60], KNOWN_USERS, "look swapped"),
        (KNOWN_USERS, [str(n) for n in range(90, 150)], "10 new item ids .* such as 90 and 090"),
        (KNOWN_USERS[:1], ["100.0"], "such as 100.0 and 100"),
        (["ANN1"], KNOWN_ITEMS[:1], "such as ANN1 and ann1"),
        (KNOWN_USERS, [f"sku-{n}" for n in range(60)], "None of the 60 items"),
        ([f"new{n}" for n in range(60)], KNOWN_ITEMS[:60], None),
        (["new"], ["150"], None),
        (KNOWN_USERS[:4], ["90", "151", "152", "153"], None),
    ],
    ids=["swapped", "zeros", "float", "case", "prefix", "new_users", "new_pair", "one_near_match"],
)
def test_ids_that_plainly_do_not_match_are_refused(users, items, message):
    start = build_snapshot()
    knowledge = replace(start.knowledge, items=IdMap([PAD, *KNOWN_ITEMS]))
    snapshot = replace(start, users=IdMap([PAD, *KNOWN_USERS]), knowledge=knowledge)
    inter = pd.DataFrame({"user": users, "item": items}, dtype="category")
    if message is None:
        assert check_ids_match(snapshot, inter, has_item_table=False) is None
    else:
        with pytest.raises(DataError, match=message):
            check_ids_match(snapshot, inter, has_item_table=False)
