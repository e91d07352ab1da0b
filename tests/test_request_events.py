"""Fresh events, baskets, per-user exclusions and audiences."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from grocery import END, ITEM_COUNT, create_grocery
from pandas.testing import assert_frame_equal

import recbole_kgil
from recbole_kgil import DataError
from recbole_kgil.cli import main
from recbole_kgil.serving import audience

ANN, BEN = "14000", "14001"


@pytest.fixture(scope="module")
def grocery(tmp_path_factory):
    return create_grocery(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def run(grocery):
    return recbole_kgil.load(grocery.run)


def make_orders(quantities, user="99999.0", item="p10"):
    times = [str(END + pd.Timedelta(hours=hour)) for hour in range(len(quantities))]
    columns = {"CustomerID": user, "StockCode": item, "Quantity": quantities, "InvoiceDate": times}
    return pd.DataFrame(columns).assign(event="purchase")


def list_items(run, *users, **parameters):
    return run.recommend(*users, **{"k": ITEM_COUNT} | parameters)["item"].tolist()


def run_command(capsys, *arguments):
    assert main([*map(str, arguments)]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"user": str})


def test_ids_are_read_as_convert_reads_them(run, grocery):
    expected = run.recommend(ANN, unknown="error")
    for users in "14000.0", 14000.0, pd.DataFrame({"CustomerID": ["14000.00"]}):
        assert_frame_equal(run.recommend(users, unknown="error"), expected)
    pair = ("14000.0", expected["item"][0])
    assert run.score([pair], unknown="error")["score"][0] == pytest.approx(expected["score"][0])
    assert run.explain(*pair, unknown="error").attrs["user"] == ANN
    recbole_kgil.update(grocery.run, remove_users=["14000.0"], output_dir="erased")
    with pytest.raises(DataError, match="no user 14000"):
        recbole_kgil.recommend("erased", ANN, unknown="error")


@pytest.mark.parametrize(
    ("quantities", "is_listed"), [([-1], False), ([2, -1], True), ([2, -1, -1], False)]
)
def test_returns_in_a_history_table_add_up(run, quantities, is_listed):
    # A repeatable run lists an item that the user keeps, and hides one that they returned.
    assert ("p10" in list_items(run, history=make_orders(quantities))) == is_listed


def test_a_fresh_return_counts_against_stored_purchases(run, grocery):
    purchases = grocery.log.query("event == 'purchase' and CustomerID == '14000.0'")
    item, quantity = next(purchases.groupby("StockCode")["Quantity"].sum().items())
    assert item in list_items(run, ANN, history=make_orders([1 - quantity], ANN, item))
    assert item not in list_items(run, ANN, history=make_orders([-quantity], ANN, item))


def test_an_exclusion_table_applies_to_its_own_users(run, grocery, capsys):
    before = run.recommend([ANN, BEN], k=ITEM_COUNT)
    top = before.query("rank <= 2").assign(user=BEN)
    is_excluded = (before["user"] == BEN) & before["item"].isin(top["item"])
    expected = before[~is_excluded].groupby("user").head(3)
    top[["user", "item"]].to_csv("sent.csv", index=False)
    flags = f"--users={ANN},{BEN}", "--k=3", "--exclude_items=@sent.csv"
    for lists in (
        run.recommend([ANN, BEN], k=3, exclude_items=top),
        run.recommend([ANN, BEN], k=3, exclude_items={"14001.0": top["item"]}),
        run_command(capsys, "recommend", grocery.run, *flags),
    ):
        assert lists["item"].tolist() == expected["item"].tolist()
        np.testing.assert_allclose(lists["score"], expected["score"], atol=1e-4)


def test_fresh_events_keep_their_type_and_time(run, grocery, capsys):
    def get_score(**event):
        lists = run.recommend(BEN, history=[{"item": item, **event}], k=ITEM_COUNT)
        return lists.set_index("item")["score"][item]

    item = list_items(run, BEN, items=[f"p{n}" for n in range(0, 40, 2)], min_novel_share=1)[-1]
    viewed = get_score(event_type="view")
    assert viewed != get_score(event_type="purchase") == get_score()
    assert viewed > get_score(event_type="view", time=str(END - pd.Timedelta(days=50)))
    assert item in list_items(
        run, BEN, history=[{"item": item, "event_type": "view"}], min_novel_share=1
    )

    Path("clicks.csv").write_text(f"StockCode,event\n{item},view\n")
    flags = f"--users={BEN}", "--history=@clicks.csv", f"--items={item}"
    assert run_command(capsys, "recommend", grocery.run, *flags)["score"][0] == pytest.approx(
        viewed
    )
    with pytest.raises(DataError, match="veiw"):
        run.recommend(BEN, history=[{"item": item, "event_type": "veiw"}], unknown="error")


def test_event_types_are_known_without_a_conversion_record(run, grocery):
    copy = shutil.copytree(grocery.run, "copy", ignore=shutil.ignore_patterns("conversion.json"))
    history = [{"item": "p4", "event_type": "view"}]
    expected = run.recommend(BEN, history=history)
    assert_frame_equal(recbole_kgil.recommend(copy, BEN, history=history), expected)


def test_a_basket_is_completed_with_what_is_bought_together(run, grocery, capsys):
    baskets = {f"cart{n}": [f"p{n}"] for n in range(0, 40, 2)}
    lists = run.recommend(basket=baskets, k=1, reasons=True)
    assert (lists["item"] == [f"p{n + 1}" for n in range(0, 40, 2)]).mean() >= 0.9
    assert lists["reason"].str.contains(r"\bp\d*[02468]\b").mean() >= 0.9
    table = pd.DataFrame({"InvoiceNo": [*baskets], "StockCode": [i for (i,) in baskets.values()]})
    assert_frame_equal(run.recommend(basket=table, k=1, reasons=True), lists)

    printed = run_command(capsys, "recommend", grocery.run, f"--users={ANN}", "--basket=p6,p8")
    assert {"p7", "p9"} <= set(printed["item"][:5])
    for exclude in "all", "none":
        assert not {"p6", "p8"} & set(list_items(run, ANN, basket=["p6", "p8"], exclude=exclude))
    explanation = run.explain(ANN, printed["item"][0], basket=["p6", "p8"])
    assert explanation["value"].sum() == pytest.approx(printed["score"][0], abs=1e-3)


def test_a_response_has_no_attribute_of_another_user(run):
    for subject, own in ({"users": ANN}, "region0"), ({"history": []}, ""), ({"basket": "p6"}, ""):
        lists = run.recommend(**subject, k=5, reasons=True)
        keywords = {"user" if key == "users" else key: value for key, value in subject.items()}
        explanations = [run.explain(item=item, top=1000, **keywords) for item in lists["item"]]
        text = lists.to_csv() + "".join(each.to_csv() + str(each.attrs) for each in explanations)
        assert {f"region{n}" for n in range(6) if f"region{n}" in text} <= {own}


def test_audience_scores_are_standardized_scores_plus_log_activity(run, grocery, capsys):
    scores = run.recommend(k=ITEM_COUNT, exclude="none").pivot(index="user", columns="item")[
        "score"
    ]
    z = (scores["p6"] - scores.mean(axis=1)) / scores.std(axis=1, ddof=0)
    log = run.get_handler().scorer.log
    events = grocery.log.drop_duplicates(["CustomerID", "StockCode", "InvoiceDate", "event"])
    age = (log.now - pd.to_datetime(events["InvoiceDate"]).astype("int64") / 1e9).clip(lower=0)
    decayed = (0.5 ** (age / (2 * log.horizon))).groupby(events["CustomerID"].str[:-2]).sum()
    expected = (0.5 * z + np.log(decayed + 0.1)).nlargest(10)
    members = run_command(capsys, "audience", grocery.run, "--items=p6,p7", "--k=10")
    assert list(members) == ["item", "rank", "user", "score"]
    assert members["rank"].tolist() == [*range(1, 11)] * 2
    assert members["user"][:10].tolist() == expected.index.tolist()
    np.testing.assert_allclose(members["score"][:10], expected, atol=1e-3)


def test_an_audience_obeys_exclusions_and_filters(grocery, caplog):
    recbole_kgil.update(
        grocery.run,
        interactions=make_orders([-999], ANN, "p6"),
        remove_users=BEN,
        remove_items="p8",
        output_dir="updated",
    )
    run = recbole_kgil.load("updated")

    def list_users(item="p6", **parameters):
        return run.audience(item, **parameters)["user"].tolist()

    all_users = list_users(exclude="none")
    assert ANN in all_users and not {BEN, ""} & set(all_users)
    first, second, *rest = list_users()
    assert [first, second, *rest] == [user for user in all_users if user != ANN]
    assert list_users(exclude_users=first, exclude_items={second: "p6", rest[0]: "p7"}) == rest
    assert list_users(users=[second, first]) == [first, second]
    assert list_users("p8") == list_users(where="aisle=Tea") == list_users("unknown") == []
    assert "no audience: p8" in caplog.text


def test_candidate_pools_find_the_best_users_whatever_else_is_requested(run, monkeypatch):
    exhaustive = run.audience("p6", k=3)
    monkeypatch.setattr(audience, "MIN_POOL_SIZE", 15)
    assert_frame_equal(run.audience("p6", k=3), exhaustive)
    assert_frame_equal(run.audience(["p6", "p30"], k=3)[:3], exhaustive)
