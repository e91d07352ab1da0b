"""Requests to a loaded run: the forms of id lists, filters, outputs and errors."""

import inspect
import io
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from pandas.testing import assert_frame_equal

import recbole_kgil
from recbole_kgil import DataError, KGILError, OptionError
from recbole_kgil.cli import main
from recbole_kgil.serving import handler
from recbole_kgil.serving.http import schemas

ANN, BEN, CAT = 7_310_002, 7_310_003, 7_310_004


@pytest.fixture(scope="module")
def run(shop):
    return recbole_kgil.load(shop.run)


def run_command(capsys, *arguments):
    assert main([*map(str, arguments)]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def assert_same_lists(first, second):
    assert first["item"].tolist() == second["item"].tolist()
    np.testing.assert_allclose(first["score"], second["score"], rtol=1e-4, atol=1e-5)


def test_the_response_has_integer_ids_and_excludes_every_interaction(run, shop):
    lists = run.recommend(k=200)
    response_columns, log_columns = ["user", "item"], ["customer_id", "product_id"]
    assert lists.merge(shop.past, left_on=response_columns, right_on=log_columns).empty
    pair_count = len(shop.past.drop_duplicates(log_columns))
    assert len(lists) == shop.past["customer_id"].nunique() * len(shop.products) - pair_count
    assert len(run.recommend(ANN, k=200, exclude="none")) == len(shop.products)
    assert set(run.recommend(ANN, new_items=True)["item"]) == {145, 146, 147, 148}


def test_a_response_is_an_independent_dataframe(run):
    lists = run.recommend(ANN, reasons=True)
    plain = pd.DataFrame({name: lists[name].to_numpy().copy() for name in lists})
    assert_frame_equal(lists, plain)
    lists.loc[0, ["item", "score"]] = 0
    lists.columns.name = "changed"
    del lists["rank"]
    assert_frame_equal(run.recommend(ANN, reasons=True), plain)


def test_every_form_of_an_id_list_gives_the_same_response(run):
    expected = run.recommend([str(ANN), str(BEN)], items=["3", "9", "146"], exclude="none")
    assert len(expected) == 6
    for users, items in [
        (np.array([ANN, BEN]), {np.int32(3), 9, 146.0}),
        (pd.Series([ANN, BEN], dtype="Int64"), pd.Index([" 3", "9", "146"])),
        (iter([np.int64(ANN), np.array(BEN)]), pd.DataFrame({"anything": [3, 9, 146]})),
        (
            pd.DataFrame({"item_id": [1, 2], "user_id": [ANN, BEN]}),
            pd.DataFrame({"customer_id": [1, 2, 4], "product_id": [3, 9, 146]}),
        ),
    ]:
        assert_frame_equal(run.recommend(users, items=items, exclude="none"), expected)


def test_histories_are_read_by_name_and_in_time_order(run, monkeypatch):
    monkeypatch.setattr(handler, "MAX_BLOCK_ROWS", 10)
    histories = {1: [7, 13], 2: [8, 14, 20]}
    separate = pd.concat(run.recommend(history=items) for items in histories.values())
    table = pd.DataFrame({"user_id": [1, 2, 1, 2, 2], "item_id": [7, 8, 13, 14, 20]})
    shuffled = table.assign(timestamp=range(5)).iloc[[0, 4, 2, 3, 1], ::-1]
    for given in histories, table, shuffled, table.set_index("user_id"):
        lists = run.recommend(history=given)
        assert_same_lists(lists, separate)
        assert lists["user"].tolist() == [1] * 10 + [2] * 10
    parsed = run.build_query(history=shuffled).history
    assert [[event.item for event in parsed[user]] for user in "12"] == [
        ["7", "13"],
        ["8", "14", "20"],
    ]


def test_fresh_events_follow_the_stored_ones(run):
    before = run.recommend(ANN, k=200)
    clicked = before["item"][:2].tolist()
    after = run.recommend([ANN, BEN], history={ANN: clicked}, k=200)
    own = after[after["user"] == ANN]
    assert set(own["item"]) == set(before["item"]) - set(clicked)
    assert own["score"].tolist() != before["score"][2:].tolist()
    assert_same_lists(after[after["user"] == BEN], run.recommend(BEN, k=200))
    assert_same_lists(own, run.recommend(ANN, history=clicked, k=200))


def test_unknown_ids_warn_or_fail(run, caplog):
    lists = run.recommend([ANN, "731002"], exclude_items=["nothing"])
    assert_same_lists(lists[10:], run.recommend(history=[]))
    assert_same_lists(run.recommend(history=[7, "today"]), run.recommend(history=[7]))
    assert run.recommend(similar_to="today").empty
    assert "no user 731002" in caplog.text and "no item today" in caplog.text
    for request in {"users": "731002"}, {"history": "today"}, {"items": ["7", "[PAD]"]}:
        with pytest.raises(DataError, match="This run has no") as error:
            run.recommend(**request, unknown="error")
        assert "7310" not in str(error.value).replace("731002", "")


def test_a_filtered_list_is_the_top_of_what_is_allowed(run, shop):
    full_ranking = run.recommend([ANN, BEN], k=200)
    full_ranking = full_ranking.merge(
        shop.products, how="left", left_on="item", right_on="product_id"
    )
    excluded = full_ranking["item"][:4].tolist()
    for request, passes in [
        ({"where": "aisle=Wine"}, "aisle == 'Wine'"),
        ({"where": ["Aisle = wine", "colour=red"]}, "aisle == 'Wine' and colour == 'red'"),
        ({"where": "aisle=Wine|Jam"}, "aisle in ('Wine', 'Jam')"),
        ({"where": {"aisle": ["Wine", "aisle=Jam"]}}, "aisle in ('Wine', 'Jam')"),
        (
            {"exclude_items": excluded, "items": range(1, 99)},
            f"item < 99 and item not in {excluded}",
        ),
    ]:
        expected = full_ranking.query(passes).groupby("user").head(3)
        assert_same_lists(run.recommend([ANN, BEN], k=3, **request), expected)
    assert run.recommend(ANN, where=["aisle=Wine", "aisle=Jam"]).empty


def test_pairs_get_the_scores_of_the_lists(run, shop, capsys):
    lists = run.recommend([ANN, BEN, 5], k=200, exclude="none").sample(frac=1, random_state=0)
    pairs = lists.rename(columns={"user": "customer_id"}).drop(columns="score")
    scored = run.score(pairs)
    assert_same_lists(scored, lists)
    assert list(scored) == [*pairs, "score"] and "score" not in pairs
    assert run.score([(ANN, 7), (ANN, "today")])["score"].isna().tolist() == [False, True]
    pairs.to_csv("pairs.csv", index=False)
    assert_same_lists(run_command(capsys, "score", shop.run, "--pairs=pairs.csv"), lists)


def test_the_command_gives_the_lists_and_reasons_of_python(run, shop, capsys):
    flags = [f"--users={ANN}", "--history=7,8", "--where=aisle=Tea|Jam", "--exclude_items=1"]
    lists = run_command(capsys, "recommend", "--reasons", shop.run, *flags)
    keywords = {"history": [7, 8], "where": "aisle=Tea|Jam", "exclude_items": 1, "reasons": True}
    assert_frame_equal(lists, run.recommend(ANN, **keywords), check_dtype=False)
    assert lists["name"].tolist() == [f"Thing {item}" for item in lists["item"]]
    explanation = run.explain(ANN, lists["item"][0], history=[7, 8])
    assert (
        explanation.reason == lists["reason"][0]
        and explanation.exact
        and isinstance(explanation, pd.DataFrame)
    )
    assert explanation["value"].sum() == pytest.approx(lists["score"][0], rel=1e-4)
    assert_same_lists(
        run_command(capsys, "recommend", shop.run, "--history="), run.recommend("who")
    )


def test_the_partitions_of_a_query_concatenate_to_its_response(run):
    for query in run.build_query(k=3), run.build_query(history={"a": [1], "b": [], "c": [2, 3]}):
        partitions = pickle.loads(pickle.dumps(run.split_query(query, 2)))
        assert_same_lists(pd.concat(map(run.run_query, partitions)), run.run_query(query))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"top": 3}, "recommend has no option top"),
        ({"users": []}, "list of users is empty"),
        ({"users": {ANN: [1]}}, "not a mapping"),
        ({"users": [ANN, None]}, "not None"),
        ({"users": [ANN, np.nan]}, "missing value"),
        ({"history": [[1, 2], [3]]}, "not a list"),
        ({"history": pd.DataFrame({"a": [1], "b": [2]})}, "no user column"),
        ({"history": pd.DataFrame({"user_id": [1]})}, "no clear item column"),
        ({"items": pd.DataFrame({"user_id": [1]})}, "no clear item column"),
        ({"users": [ANN, BEN], "history": [1]}, "several users"),
        ({"users": ANN, "history": [1], "exclude": "history"}, "reproduces the test"),
        ({"users": ANN, "similar_to": 1}, "only one of"),
        ({"where": "Wine"}, "must be RELATION=VALUE"),
        ({"where": "aisel=Wine"}, "Did you mean aisle"),
        ({"where": "aisle=Wines"}, "Did you mean wine"),
        ({"k": 0}, "at least 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_parameter_is_named(run, parameters, message):
    with pytest.raises(KGILError, match=message):
        run.recommend(**parameters)


def test_python_the_command_and_http_have_the_same_parameters(capsys):
    names = set(schemas.RecommendRequest.model_json_schema()["properties"])
    assert {"users", "basket", "max_per", "k"} <= names
    for function in recbole_kgil.recommend, recbole_kgil.Recommender.recommend:
        assert names <= set(inspect.signature(function).parameters)
    with pytest.raises(SystemExit):
        main(["recommend", "--help"])
    assert names <= set(re.findall(r"--(\w+)", capsys.readouterr().out))
    assert names <= set(re.findall(r"(\w+): ", recbole_kgil.Recommender.recommend.__doc__))


def test_an_output_replaces_only_an_output_of_the_same_command(run, shop, capsys):
    commands = {
        "recommend": (["--k=1"], ["csv", "parquet"]),
        "explain": ([f"--user={ANN}", "--item=7"], ["json", "html", "txt"]),
        "audit": ([], ["csv"]),
    }
    for command, (flags, suffixes) in commands.items():
        for suffix in suffixes:
            arguments = [command, str(shop.run), *flags]
            assert main([*arguments, f"--output={command}.{suffix}"]) == 0
            assert main([*arguments, f"--output={command}.{suffix}"]) == 0
            own = Path(f"own.{suffix}")
            (shop.past.to_parquet if suffix == "parquet" else shop.past.to_csv)(own)
            before = own.read_bytes()
            assert main([*arguments, f"--output={own}"]) == 2 and own.read_bytes() == before
    assert main(["recommend", str(shop.run), "--output=audit.csv"]) == 2
    Path("more-relations.csv").write_text("relation,meaning\n")
    for call in (
        lambda: run.audit("more.csv"),
        lambda: run.explain(ANN, 7, output=shop.run / "result.json"),
        lambda: run.explain(ANN, 7, output=shop.run / "conversion.json"),
    ):
        with pytest.raises(OptionError, match="Choose another"):
            call()
    assert not Path("more.csv").exists()


HOST_PROGRAM = """
import os, random, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import recbole_kgil

def capture_state():
    return random.getstate(), np.random.get_state()[1].tolist(), dict(os.environ), np.geterr()

before = capture_state()
run = recbole_kgil.load(sys.argv[1], threads=2)
lists = run.recommend()
run.explain(lists["user"][0], lists["item"][0])
assert capture_state() == before
assert not {"torch", "recbole"} & set(sys.modules)
with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(lambda _: run.recommend().equals(lists), range(8)))
if (child := os.fork()) == 0:
    os._exit(0 if run.recommend().equals(lists) else 1)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_host_keeps_its_state_and_may_fork_and_use_threads(shop):
    environment = os.environ | {"NUMBA_THREADING_LAYER": "workqueue", "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-c", HOST_PROGRAM, shop.run], env=environment, check=True, timeout=300
    )
