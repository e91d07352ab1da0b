"""`evaluate --interactions`, against recall recomputed from the output of `recommend`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import PAIRS, write_dataset
from scipy import stats

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.errors import DataError, KGILError

QUIET = {"topk": [5, 10], "show_progress": False, "repeatable": False}


@pytest.fixture(scope="module")
def log():
    """A log in which a customer mostly buys from one aisle. New ids appear after day 60."""
    random = np.random.default_rng(0)
    day = np.sort(random.uniform(0, 90, 2400))
    user = random.integers(np.where(day > 60, 130, 120))
    aisle = np.where(random.random(len(day)) < 0.85, user % 6, random.integers(6, size=len(day)))
    item = 6 * random.integers(np.where(day > 70, 26, 24)) + aisle
    time = 1_704_067_200 + (day * 86_400).astype(int)
    rating = random.choice([1, 5], len(day), p=[0.1, 0.9])
    return pd.DataFrame({"user": 100 + user, "item": 1 + item, "rating": rating, "time": time})


@pytest.fixture(scope="module")
def periods(log):
    return log[:1600], log[1600:1900], log[1900:]


@pytest.fixture(scope="module")
def runs(periods, tmp_path_factory):
    """Run directories by name. `updated` has seen the first two periods, the others the first."""
    root = tmp_path_factory.mktemp("fresh")
    items = pd.DataFrame({"item": np.arange(1, 145), "aisle": np.resize([*"abcdef"], 144)})
    users = pd.DataFrame({"user": np.arange(100, 210), "tier": np.resize(["gold", "<b>"], 110)})
    recbole_kgil.convert(
        name="shop", data_path=root, interactions=periods[0], items=items, users=users
    )
    for name, options in {
        "ItemKNN": {"model": "ItemKNN"},
        "Pop": {"model": "Pop"},
        "BuyAgain": {"model": "BuyAgain", "repeatable": True},
        "BPR": {"model": "BPR", "epochs": 1, "embedding_size": 16, "repeatable": True},
    }.items():
        recbole_kgil.run(dataset="shop", data_path=root, output_dir=root / name, **QUIET | options)
    recbole_kgil.update(root / "ItemKNN", interactions=periods[1], output_dir=root / "updated")
    return {path.name: path for path in root.iterdir()}


def recompute_recall(run, rows, history=None, k=10):
    """Return each user's recall, from `recommend`. Pairs in `history` are no targets."""
    pair = ["user", "item"]
    targets = rows.drop_duplicates(pair, keep="last").query("rating > 1")[pair]
    if history is not None:
        targets = targets[~targets.set_index(pair).index.isin(history.set_index(pair).index)]
    lists = recbole_kgil.recommend(run, targets["user"].unique().tolist(), k=k)
    return targets.merge(lists, how="left")["rank"].notna().groupby(targets["user"].values).mean()


@pytest.mark.parametrize("name", ["ItemKNN", "updated", "BuyAgain", "BPR"])
def test_recall_equals_that_of_the_recommended_lists(runs, periods, name):
    history = {"ItemKNN": periods[0], "updated": pd.concat(periods[:2])}.get(name)
    result = recbole_kgil.evaluate(runs[name], interactions=periods[2], output="users.csv")
    for k in 5, 10:
        expected = recompute_recall(runs[name], periods[2], history, k)
        assert result["test"][f"recall@{k}"] == pytest.approx(expected.mean())
    by_user = pd.read_csv("users.csv", index_col="user").sort_index()
    assert by_user["recall@10"].tolist() == pytest.approx(expected.tolist()) and expected.any()
    counts = result["counts"]
    assert (counts["users"], counts["targets"]) == (len(expected), by_user["targets"].sum())
    assert counts["cold_start_users"] == by_user["history_events"].eq(0).sum()
    assert counts["unknown_item_targets"] > 0


def test_stored_rules_apply_to_the_evaluated_lists(runs, periods):
    rules = {"where": ["aisle!=a"], "max_per": {"aisle": 4}}
    recbole_kgil.update(runs["ItemKNN"], rules=rules, output_dir="ruled")
    result = recbole_kgil.evaluate("ruled", interactions=periods[2], baseline=runs["ItemKNN"])
    expected = recompute_recall("ruled", periods[2], periods[0]).mean()
    assert result["test"]["recall@10"] == pytest.approx(expected)
    assert result["difference"]["recall@10"]["mean"] < 0


def test_the_difference_is_paired_over_users_on_the_targets_of_the_run(runs, periods):
    result = recbole_kgil.evaluate(
        runs["updated"],
        interactions=periods[2],
        baseline=runs["Pop"],
        metrics="Recall,ItemCoverage",
    )
    updated, baseline = (
        recompute_recall(runs[name], periods[2], pd.concat(periods[:2]))
        for name in ("updated", "Pop")
    )
    expected = stats.bootstrap([updated - baseline], np.mean, method="percentile", rng=0)
    difference = result["difference"]["recall@10"]
    assert difference["mean"] == pytest.approx(updated.mean() - baseline.mean())
    assert difference["interval"] == pytest.approx(
        list(expected.confidence_interval), abs=0.3 * expected.standard_error
    )
    assert result["difference"]["itemcoverage@10"]["interval"] is None


@pytest.mark.parametrize(
    ("run", "baseline", "requirement", "status"),
    [
        ("ItemKNN", "Pop", "better", 0),
        ("Pop", "ItemKNN", "not_worse", 1),
        ("Pop", "Pop", "not_worse", 0),
        ("Pop", "Pop", "better", 1),
    ],
)
def test_the_exit_status_gates_a_promotion(
    runs, periods, capsys, run, baseline, requirement, status
):
    periods[2].to_csv("new.csv", index=False)
    flags = ["--interactions=new.csv", f"--baseline={runs[baseline]}", f"--require={requirement}"]
    assert main(["evaluate", str(runs[run]), *flags]) == status
    assert json.loads(capsys.readouterr().out)["passed"] == (status == 0)


def test_a_lower_is_better_metric_gates_in_its_own_direction(runs, periods):
    options = {"interactions": periods[2], "metrics": "AveragePopularity", "require": "better"}
    assert recbole_kgil.evaluate(runs["ItemKNN"], baseline=runs["Pop"], **options)["passed"]


def test_segments_equal_evaluations_of_their_own_rows(runs, periods):
    rows, run = periods[2], runs["ItemKNN"]
    subsets = {
        ("Tier", "gold"): rows.query("user < 210 and user % 2 == 0"),
        ("tier", "(none)"): rows.query("user >= 210"),
        ("aisle", "b"): rows.query("item <= 144 and item % 6 == 2"),
        ("activity", "0 events"): rows[~rows["user"].isin(periods[0]["user"])],
    }
    for (by, name), subset in subsets.items():
        options = {"baseline": runs["Pop"], "output": "users.parquet"}
        segments = recbole_kgil.evaluate(run, interactions=rows, by=by, **options)["segments"]
        if by != "aisle":
            labels = pd.read_parquet("users.parquet")["segment"]
            assert labels.eq(name).sum() == segments[name]["counts"]["users"]
        expected = recbole_kgil.evaluate(run, interactions=subset, **options)
        assert segments[name]["test"] == pytest.approx(expected["test"])
        assert segments[name]["baseline"] == pytest.approx(expected["baseline"])


@pytest.mark.parametrize("name", ["ItemKNN", "BPR"])
@pytest.mark.parametrize("index", [0, -1], ids=["training row", "test row"])
def test_one_row_that_the_run_has_seen_is_refused(runs, periods, name, index):
    rows = pd.concat([periods[0].query("rating > 1").iloc[[index]], periods[2]])
    with pytest.raises(DataError, match=r"already seen 1 of the 501 rows.*latest event, 2024-"):
        recbole_kgil.evaluate(runs[name], interactions=rows)


def test_rows_that_only_the_baseline_has_seen_are_refused(runs, periods):
    with pytest.raises(DataError, match="updated has already seen 300 of the 300 rows"):
        recbole_kgil.evaluate(runs["ItemKNN"], interactions=periods[1], baseline=runs["updated"])


def test_without_timestamps_a_stored_pair_is_refused(tmp_path):
    run = recbole_kgil.run("Pop", **write_dataset(tmp_path), **QUIET).output_dir
    rows = pd.DataFrame([("new", "i0"), PAIRS[0]], columns=["user", "item"])
    assert recbole_kgil.evaluate(run, interactions=rows[:1])["counts"]["cold_start_users"] == 1
    with pytest.raises(DataError, match="such as user u0 with item i0"):
        recbole_kgil.evaluate(run, interactions=rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interactions": None}, "came from an update.*--interactions"),
        ({"interactions": None, "by": "tier"}, "by needs interactions"),
        ({"require": "better"}, "needs baseline"),
        ({"by": "teir"}, "Did you mean tier?"),
        ({"output": "users.txt"}, "must end in .csv"),
        ({"output": "notes.csv"}, "already exists"),
        ({"fold_in_valid": True}, "fold_in_valid cannot be given"),
        ({"min_rating": 9}, "(?i)rating|target"),
        ({"baseline": "missing"}, "missing"),
    ],
)
def test_an_invalid_request_is_named(runs, periods, options, message):
    Path("notes.csv").write_text("a,b\n")
    with pytest.raises(KGILError, match=message):
        recbole_kgil.evaluate(runs["updated"], **{"interactions": periods[2]} | options)
