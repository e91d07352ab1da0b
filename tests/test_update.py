"""update: new rows and removals in a new run."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from shop import DAY

import recbole_kgil
from recbole_kgil import KGILError
from recbole_kgil.cli import main
from recbole_kgil.loading.runs import open_run
from recbole_kgil.serving import updating
from recbole_kgil.store import tensors

ERASED_USER = 7_310_002


def read_files(run):
    return {path.name: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


def recommend_all(run):
    return recbole_kgil.recommend(run, k=200)


def test_weekly_updates_equal_one_update_and_repeating_changes_nothing(shop):
    before = read_files(shop.run)
    once = recbole_kgil.update(shop.run, interactions=shop.later, output_dir="once")
    assert (once.events, once.users) == (len(shop.later), 12)
    assert once.items == len(set(shop.later["product_id"]) - set(shop.products["product_id"]))
    weekly = shop.run
    for week, rows in shop.later.groupby(shop.later["timestamp"] // (7 * DAY)):
        weekly = recbole_kgil.update(weekly, interactions=rows, output_dir=f"week-{week}")
    all_rows = pd.concat([shop.past, shop.later])
    twice = recbole_kgil.update(once, interactions=all_rows, output_dir="twice")
    assert (twice.events, twice.users, twice.items, twice.facts) == (0, 0, 0, 0)
    expected = recommend_all(once)
    assert_frame_equal(recommend_all(weekly), expected, check_exact=True)
    assert_frame_equal(recommend_all(twice), expected, check_exact=True)
    ours, theirs = ["user", "item"], ["customer_id", "product_id"]
    assert expected.merge(all_rows, left_on=ours, right_on=theirs).empty
    assert set(expected["item"]) >= set(shop.later["product_id"])
    assert read_files(shop.run) == before


def test_a_new_user_is_served_from_their_events(shop):
    run = recbole_kgil.update(shop.run, interactions=shop.later, output_dir="new")
    new_users = sorted(set(shop.later["customer_id"]) - set(shop.past["customer_id"]))

    def compute_aisle_precision(directory):
        top = recbole_kgil.recommend(directory, new_users, k=5)
        return np.mean((top["user"] - 7_310_001) % 6 == (top["item"] - 1) % 6)

    assert compute_aisle_precision(run) > 0.6 > compute_aisle_precision(shop.run)


def test_items_are_added_changed_removed_and_restored(shop, capsys):
    Path("items.csv").write_text("product_id,title,aisle\nnew,Teapot,Tea\n6,Thing 6,Tea\n")
    arguments = [
        "update",
        str(shop.run),
        "--items=items.csv",
        "--remove_items=1,7",
        "--output_dir=a",
    ]
    assert main(arguments) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["items"], summary["facts"], summary["removed_items"]) == (1, 1, 2)
    run = recbole_kgil.load("a")
    tea = run.recommend(history=[], where="aisle=Tea", k=200, reasons=True)
    assert set(tea["item"]) == {"new", "6", *map(str, range(13, 149, 6))}
    assert "Teapot" in set(tea["name"])
    assert "6" not in set(run.recommend(history=[], where="aisle=Wine", k=200)["item"])
    assert not {"1", "7"} & set(run.recommend(similar_to="13", k=200)["item"])
    old, new = (recbole_kgil.audit(directory) for directory in (shop.run, "a"))
    kept = old.merge(new, on=["head", "relation", "tail"])
    assert len(kept) == len(old) - 1 and kept["relevance_x"].equals(kept["relevance_y"])
    back = recbole_kgil.update("a", restore_items=[7], output_dir="b")
    assert {"1", "7"} & set(recommend_all(back)["item"]) == {"7"}


def test_a_removed_user_is_in_none_of_the_read_files(shop):
    own = shop.past[shop.past["customer_id"] == ERASED_USER]
    others = shop.past.loc[shop.past["customer_id"] != ERASED_USER, "timestamp"]
    times = own["timestamp"][~own["timestamp"].isin(others)]
    traces = [str(ERASED_USER).encode(), *(np.float64(time).tobytes() for time in times)]
    assert all(trace in b"".join(read_files(shop.run).values()) for trace in traces)
    done = recbole_kgil.update(shop.run, remove_users=[ERASED_USER], output_dir="new")
    assert (done.removed_users, done.events) == (1, -len(own))
    assert not any(trace in b"".join(read_files(done).values()) for trace in traces)
    assert read_files(done)["result.json"] == read_files(shop.run)["result.json"]
    run = recbole_kgil.load(done)
    assert set(run.recommend(k=1)["user"]) == set(shop.past["customer_id"]) - {ERASED_USER}
    for unknown_id in ERASED_USER, "":
        with pytest.raises(KGILError, match="no user"):
            run.recommend([unknown_id], unknown="error")
    run.export("vectors")
    ids = json.loads(Path("vectors/user_ids.json").read_text())
    assert set(ids) == set(map(str, shop.past["customer_id"])) - {str(ERASED_USER)}
    assert len(np.load("vectors/user_vectors.npy")) == len(ids)


def test_the_user_whom_convert_gave_as_its_example_can_be_removed(shop):
    first = shop.past["customer_id"].iloc[0]
    done = recbole_kgil.update(shop.run, remove_users=first, output_dir="new")
    assert str(first).encode() not in b"".join(read_files(done).values())


def test_an_update_has_no_test_and_is_never_trained_over(shop):
    new = recbole_kgil.update(shop.run, remove_users=ERASED_USER, output_dir="new").output_dir
    before = read_files(new)
    for call in (
        recbole_kgil.resume,
        recbole_kgil.evaluate,
        partial(recbole_kgil.recommend, exclude="history"),
    ):
        with pytest.raises(KGILError, match="came from an update"):
            call(new)
    assert read_files(new) == before


def test_an_interrupted_update_leaves_no_run(shop, monkeypatch):
    def interrupt(path, *_, **__):
        Path(path).write_bytes(b"half")
        assert not Path("new").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(tensors, "save_tensors", interrupt)
    assert main(["update", str(shop.run), "--remove_items=1", "--output_dir=new"]) == 130
    assert not any(Path().iterdir())


def test_an_update_reports_when_retraining_is_due(shop, caplog):
    small = recbole_kgil.update(shop.run, interactions=shop.later[:20], output_dir="a")
    assert not small.training_due and "due" not in caplog.text
    many_rows = shop.past.assign(customer_id=shop.past["customer_id"] + 1000)
    due = recbole_kgil.update(
        small, interactions=pd.concat([many_rows, shop.later]), output_dir="b"
    )
    assert (
        due.training_due
        and due.untrained_share > updating.RETRAINING_THRESHOLD > small.untrained_share
    )
    assert "Retraining is due" in caplog.text


def test_a_mistake_is_named_and_writes_nothing(shop):
    for keyarguments, message in [
        ({}, "needs a change"),
        ({"remove_items": 1, "output_dir": shop.run}, "never overwritten"),
        ({"remove_items": 1, "output_dir": shop.run / "next"}, "inside the old run"),
        ({"remove_items": 1, "restore_items": 1}, "Keep one"),
        ({"remove_items": 1, "epochs": 3}, "no option epochs"),
        ({"interactions": shop.later, "epochs": 3}, "epochs"),
        ({"interactions": "absent.csv"}, "absent.csv"),
    ]:
        with pytest.raises(KGILError, match=message):
            recbole_kgil.update(shop.run, **{"output_dir": "new"} | keyarguments)
    assert not any(Path().iterdir())


def test_an_erasure_survives_overlapping_files_and_retraining(shop):
    erased = recbole_kgil.update(
        shop.run, remove_users=[f"{ERASED_USER}.0"], remove_items=1, output_dir="a"
    )
    overlapping = recbole_kgil.update(erased, interactions=shop.past, output_dir="b")
    retrained = recbole_kgil.retrain(overlapping, output_dir="c").output_dir
    last = recbole_kgil.update(retrained, interactions=shop.past, output_dir="d")
    assert erased.removed_users == 1 and overlapping.events == last.events == 0
    for run in "abcd":
        assert str(ERASED_USER).encode() not in b"".join(read_files(run).values())
    assert 1 not in set(recommend_all(last)["item"])
    later = shop.later[shop.later["customer_id"] == ERASED_USER]
    returned = recbole_kgil.update(last, interactions=pd.concat([shop.past, later]), output_dir="e")
    assert (returned.users, returned.events) == (1, len(later))


def test_swapped_columns_are_refused_unless_the_check_is_off(shop):
    rows = shop.later[:50].rename(
        columns={"customer_id": "product_id", "product_id": "customer_id"}
    )
    with pytest.raises(KGILError, match="look swapped"):
        recbole_kgil.update(shop.run, interactions=rows, output_dir="new")
    assert (
        recbole_kgil.update(shop.run, interactions=rows, check_ids=False, output_dir="new").events
        == 50
    )


def test_a_user_table_adds_users_without_events(shop):
    table = pd.DataFrame(
        {"customer_id": range(7_310_111, 7_310_131), "tier": ["gold", "basic"] * 10}
    )
    update = recbole_kgil.update(shop.run, users=table, threads=1, output_dir="new")
    assert (update.users, update.events) == (10, 0)
    assert len(recbole_kgil.recommend(update, [7_310_130], k=3, unknown="error")) == 3
    snapshot = open_run(update.output_dir).load_serving_scorer().data
    assert set(snapshot.user_attributes.values[1:]) == {"tier=gold", "tier=basic"}
