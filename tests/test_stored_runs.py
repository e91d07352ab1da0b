"""Runs that earlier releases wrote still open, and give the same lists.

Each directory in stored_runs/ has lists of 5 items that its own release gave:

    recommended.csv   exclude="history"
    served.csv        the defaults
    visitors.csv      history=VISITOR_HISTORIES
    baskets.csv       basket=BASKETS
    after_update.csv  after an update with format-2-converted/new_rows.csv

In format-1-kgilplus-shared, items share entities or have none, and validation is folded in.
format-1-ease was trained on format-1-converted, which is `examples/` converted. The runs of format
2, except format-2-kgilplus, were trained on format-2-converted. format-2-updated is
format-2-kgilplus-temporal with more rows, the user c3 erased and the item p2 removed.
write_stored_runs.py writes the runs of the current format.
"""

import json
import shutil

import pandas as pd
import pytest
from helpers import ROOT

import recbole_kgil
from recbole_kgil.loading.runs import open_run
from recbole_kgil.store.records import FORMAT_VERSION

STORED = ROOT / "tests" / "stored_runs"
VISITOR_HISTORIES = {"anonymous": [], "visitor": ["p1", "p5"]}
BASKETS = {"one item": ["p4"], "two items": ["p0", "p7"]}
QUERIES = {
    "recommended.csv": {"exclude": "history"},
    "served.csv": {},
    "visitors.csv": {"history": VISITOR_HISTORIES},
    "baskets.csv": {"basket": BASKETS},
}


def parametrize_runs(*patterns):
    runs = sorted({path.parent for pattern in patterns for path in STORED.glob(pattern)})
    return pytest.mark.parametrize("run", runs, ids=lambda path: path.name)


def read_lists(path):
    return pd.read_csv(path, dtype={"user": str, "item": str})


def assert_same_lists(lists, path):
    expected, columns = read_lists(path), ["user", "rank", "item"]
    assert lists[columns].values.tolist() == expected[columns].values.tolist()
    assert lists["score"].tolist() == pytest.approx(expected["score"].tolist(), rel=1e-4, abs=1e-5)


def test_each_format_has_a_stored_run():
    versions = {int(path.parent.name.split("-")[1]) for path in STORED.glob("*/recommended.csv")}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@parametrize_runs("*/recommended.csv", "*/visitors.csv")
def test_a_run_gives_its_lists(run):
    files, recommender = sorted(run.iterdir()), recbole_kgil.load(run, use_gpu=False)
    for name, query in QUERIES.items():
        if (run / name).exists():
            assert_same_lists(recommender.recommend(k=5, **query), run / name)
    assert sorted(run.iterdir()) == files


@parametrize_runs("*/recommended.csv")
def test_a_run_gives_its_metrics(run):
    result = json.loads((run / "result.json").read_text())
    assert recbole_kgil.resume(run).test == result["test"]
    metrics = recbole_kgil.evaluate(run, use_gpu=False)
    for split in "valid", "test":
        assert metrics[split] == pytest.approx(result[split])


@parametrize_runs("*/after_update.csv")
def test_an_update_gives_nearly_the_lists_that_it_gave(run):
    """An update now bounds each user's influence and hides rare pairs, which changes some ranks."""
    new_rows = STORED / "format-2-converted" / "new_rows.csv"
    updated = recbole_kgil.update(run, interactions=new_rows, output_dir="updated")
    lists, expected = recbole_kgil.recommend(updated, k=5), read_lists(run / "after_update.csv")
    assert set(lists["user"]) == set(expected["user"])
    assert len(lists.merge(expected, on=["user", "item"])) >= 0.8 * len(expected)


@parametrize_runs("format-1-kgil*/recommended.csv", "*-kgilplus/recommended.csv")
def test_a_run_is_explained_audited_and_updated(run):
    recommender = recbole_kgil.load(run, use_gpu=False)
    snapshot = open_run(run).load_serving_scorer().data
    best = recommender.recommend(snapshot.users[1], k=1).iloc[0]
    assert recommender.explain(best["user"], best["item"]).reason
    assert len(recommender.audit()) == len(snapshot.knowledge.triplets)
    event = pd.DataFrame({"user": ["newcomer"], "item": [best["item"]]})
    if snapshot.events.time is not None:
        event["timestamp"] = snapshot.events.time.max()
    if snapshot.event_types:
        event["event"] = "purchase"
    recbole_kgil.update(run, interactions=event, output_dir="updated")
    assert len(recbole_kgil.recommend("updated", "newcomer", k=3, unknown="error")) == 3


@pytest.mark.parametrize(
    ("version", "dataset", "item", "item_name"),
    [(1, "books", "b1", "The Distant Harbour"), (2, "shop", "p1", "Thing 1")],
)
def test_converted_data_gives_the_split_and_names_that_it_gave(version, dataset, item, item_name):
    old = open_run(STORED / f"format-{version}-ease")
    settings = {"data_path": STORED / f"format-{version}-converted", "show_progress": False}
    settings |= {key: old.settings[key] for key in ("topk", "reg_weight")}
    result = recbole_kgil.run("EASE", dataset, repeatable=False, **settings)
    assert result.test == pytest.approx(old.result.test)
    for count in "users", "items", "train":
        assert result.data[count] == old.result.data[count]
    knowledge = open_run(result.output_dir).splits.knowledge
    assert knowledge.get_node_name(knowledge.items.to_index([item])[0]) == item_name


def test_an_unfinished_run_recommends_and_resumes():
    run = shutil.copytree(STORED / "format-1-unfinished", "interrupted")
    assert len(recbole_kgil.recommend(run, "0")) == 10
    result = recbole_kgil.resume(run)
    assert "after epoch 3" in (result.output_dir / "run.log").read_text()
    metrics = recbole_kgil.evaluate(run)
    assert (metrics["valid"], metrics["test"]) == (result.valid, result.test)
    assert open_run(run).load_serving_scorer().pipeline is not None
    assert result.test["recall@10"] > 0.3
