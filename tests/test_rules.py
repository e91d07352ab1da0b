"""Business rules, in a request and stored with a run, against a brute-force ranking."""

import io
import json
import math
import operator
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from grocery import AISLES, ITEM_COUNT, TAGS, create_grocery
from hypothesis import given, settings
from hypothesis import strategies as st

import recbole_kgil
from recbole_kgil import KGILError, RunError
from recbole_kgil.cli import main
from recbole_kgil.serving import selection

USERS = ["14000", "14003", "14041"]
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@pytest.fixture(scope="module")
def grocery(tmp_path_factory):
    return create_grocery(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def run(grocery):
    return recbole_kgil.load(grocery.run)


@pytest.fixture(scope="module")
def attributes(grocery):
    """For each item, a list of its values of each attribute."""
    return {
        item: {"item": [item]}
        | {
            name: value if isinstance(value, list) else [] if pd.isna(value) else [value]
            for name, value in row.items()
        }
        for item, row in grocery.products.to_dict("index").items()
    }


def format_condition(attribute, sign, values):
    return f"{attribute}{sign}{'|'.join(map(str, values))}"


def meets_condition(item_attributes, attribute, sign, values):
    if sign in COMPARISONS:
        return any(COMPARISONS[sign](own, values[0]) for own in item_attributes[attribute])
    return bool(set(item_attributes[attribute]) & set(values)) == (sign == "=")


def rank_by_brute_force(scores, attributes, k, rules, purchased=(), excluded=()):
    """Return (item, score) pairs: scan the whole boosted ranking, and skip what breaks a rule."""
    boosted = {
        item: score + sum(a for c, a in rules["boost"] if meets_condition(attributes[item], *c))
        for item, score in scores.items()
    }
    max_repeats = k - math.ceil(rules["min_novel_share"] * k)
    selected, counts = [], Counter()
    for item in sorted(boosted, key=lambda item: -boosted[item]):
        caps = [
            ((name, value), limit)
            for name, limit in rules["max_per"].items()
            for value in attributes[item][name]
        ] + [("repeat", max_repeats)] * (item in purchased)
        if (
            len(selected) < k
            and (rules["items"] is None or item in rules["items"])
            and item not in (*rules["exclude_items"], *excluded)
            and all(meets_condition(attributes[item], *each) for each in rules["where"])
            and all(counts[group] < limit for group, limit in caps)
        ):
            selected.append((item, boosted[item]))
            counts.update(group for group, _ in caps)
    return selected


def format_rules(rules):
    return rules | {
        "where": [format_condition(*condition) for condition in rules["where"]],
        "boost": [f"{format_condition(*each)}:{amount}" for each, amount in rules["boost"]],
    }


def assert_list_equals(table, expected):
    assert table["item"].tolist() == [item for item, _ in expected]
    assert table["rank"].tolist() == list(range(1, len(expected) + 1))
    np.testing.assert_allclose(table["score"], [score for _, score in expected], atol=1e-4)


def draw_subset(values, max_size, min_size=1):
    return st.lists(st.sampled_from(values), min_size=min_size, max_size=max_size, unique=True)


ITEMS = [f"p{n}" for n in range(ITEM_COUNT)]
PRICES = [1 + n / 4 for n in range(90)]
EQUALITY = st.sampled_from(["=", "!=", "!="])
CONDITIONS = st.one_of(
    st.tuples(st.just("aisle"), EQUALITY, draw_subset(AISLES, 4)),
    st.tuples(st.just("tags"), EQUALITY, draw_subset(TAGS, 2)),
    st.tuples(st.just("brand"), EQUALITY, draw_subset([f"Brand {n}" for n in range(5)], 3)),
    st.tuples(st.just("item"), EQUALITY, draw_subset(ITEMS, 3)),
    st.tuples(st.just("price"), st.sampled_from([*COMPARISONS, "!="]), draw_subset(PRICES, 1)),
)
RULES = st.fixed_dictionaries(
    {
        "items": st.none() | st.integers(2, 5).map(lambda n: sorted({*ITEMS} - {*ITEMS[::n]})),
        "exclude_items": draw_subset(ITEMS, 5, min_size=0),
        "where": st.lists(CONDITIONS, max_size=2),
        "max_per": st.dictionaries(
            st.sampled_from(["aisle", "brand", "tags", "price"]), st.integers(1, 4), max_size=3
        ),
        "boost": st.lists(
            st.tuples(CONDITIONS, st.sampled_from([-30, -0.5, 0.25, 2, 30])), max_size=2
        ),
        "min_novel_share": st.sampled_from([0, 0, 0.25, 0.5, 1]),
    }
)


@settings(max_examples=100)
@given(
    rules=RULES,
    k=st.sampled_from([1, 2, 4, 12, 200]),
    context=st.sampled_from([{}, {"exclude": "none"}, {"basket": {USERS[0]: ["p4"]}}]),
)
def test_a_users_list_is_the_true_top_k_under_any_rules(
    run, grocery, attributes, rules, k, context
):
    unrestricted = run.recommend(USERS, k=ITEM_COUNT, **context)
    lists = run.recommend(USERS, k=k, **context, **format_rules(rules))
    purchases = grocery.log[grocery.log["event"] == "purchase"]
    for user in USERS:
        scores = unrestricted[unrestricted["user"] == user].set_index("item")["score"].to_dict()
        purchased = set(purchases.loc[purchases["CustomerID"] == f"{user}.0", "StockCode"])
        expected = rank_by_brute_force(scores, attributes, k, rules, purchased)
        assert_list_equals(lists[lists["user"] == user], expected)


@pytest.fixture(scope="module")
def first_stage_run(grocery):
    """The run without its pipeline, whose batches are ranked among candidates where possible."""
    run = recbole_kgil.load(grocery.run)
    handler = run.get_handler()
    handler.scorer = handler.scorer.without_pipeline()
    return run


@given(rules=RULES, k=st.sampled_from([1, 4]), exclude=st.sampled_from(["all", "none"]))
def test_a_batch_ranked_among_candidates_equals_the_dense_ranking(
    first_stage_run, monkeypatch, rules, k, exclude
):
    parameters = format_rules(rules) | {"k": k, "exclude": exclude}
    monkeypatch.setattr(selection, "_SAMPLE_SIZE", 1000)  # the batch is too small for candidates
    expected = first_stage_run.recommend(**parameters)
    monkeypatch.setattr(selection, "_SAMPLE_SIZE", 2)
    monkeypatch.setattr(selection, "_MIN_SEARCH_USERS", 0)
    monkeypatch.setattr(selection, "_MAX_UNFILLED_SHARE", 1)
    pd.testing.assert_frame_equal(first_stage_run.recommend(**parameters), expected, atol=1e-4)


@given(rules=RULES, k=st.sampled_from([1, 4, 12]))
def test_similar_items_are_the_true_top_k_under_any_rules(run, attributes, rules, k):
    rules["min_novel_share"] = 0
    lists = run.recommend(similar_to=["p1", "p8"], k=k, **format_rules(rules))
    for item in "p1", "p8":
        scores = run.recommend(similar_to=item, k=ITEM_COUNT).set_index("item")["score"].to_dict()
        expected = rank_by_brute_force(scores, attributes, k, rules)
        assert_list_equals(lists[lists["similar_to"] == item], expected)


def test_every_form_of_a_rule_gives_the_same_list(run, grocery, capsys):
    flags = ["--where=price<=15", "--where", "aisle != tea|JAM", "--max_per=Brand=1"]
    flags += ["--boost=tags=vegan:+1.5", "--min_novel_share=0.5", "--k=4"]
    assert main(["recommend", str(grocery.run), f"--users={USERS[0]}", *flags]) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    lists = run.recommend(
        USERS[0],
        k=4,
        where={"price<=": 15, "aisle!=": ["Tea", "Jam"]},
        max_per={"brand": 1},
        boost={"tags=vegan": 1.5},
        min_novel_share=0.5,
    )
    assert len(lists) == 4
    assert_list_equals(printed, [*zip(lists["item"], lists["score"], strict=True)])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"where": "price<cheap"}, "needs one number"),
        ({"where": "price<nan"}, "needs one number"),
        ({"where": "aisle>3"}, "no numeric values of aisle"),
        ({"where": "aisle!=Teas"}, "Did you mean tea"),
        ({"where": "item=p999"}, "no item p999"),
        ({"max_per": "aisle"}, "must be ATTRIBUTE=N"),
        ({"max_per": {"aisle": 0}}, "at least 1"),
        ({"max_per": "aisel=2"}, "max_per: .* Did you mean aisle"),
        ({"boost": "aisle=Tea"}, "must be CONDITION:AMOUNT"),
        ({"boost": {"aisle=Tea": math.inf}}, "must be CONDITION:AMOUNT"),
        ({"min_novel_share": 30}, "at most 1"),
        ({"similar_to": "p1", "exclude_items": {"14000": "p2"}}, "similar_to has no user"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_rule_is_named(run, parameters, message):
    with pytest.raises(KGILError, match=message):
        run.recommend(**parameters)


RULES_FILE = """
items: "@stock.csv"
where: [aisle!=Wine, price<20]
max_per: {aisle: 2}
boost: {tags=local: 3}
"""
STORED = {
    "items": ITEMS[6:],
    "exclude_items": [],
    "where": [("aisle", "!=", ["Wine"]), ("price", "<", [20])],
    "max_per": {"aisle": 2},
    "boost": [(("tags", "=", ["local"]), 3)],
    "min_novel_share": 0,
}


@pytest.fixture(scope="module")
def ruled_run(grocery, tmp_path_factory):
    root = tmp_path_factory.mktemp("rules")
    (root / "rules.yaml").write_text(RULES_FILE)
    (root / "stock.csv").write_text("\n".join(["sku", *STORED["items"]]))
    flags = [f"--rules={root / 'rules.yaml'}", f"--output_dir={root / 'run'}", "--threads=1"]
    assert main(["update", str(grocery.run), *flags]) == 0
    return root / "run"


def test_every_request_obeys_the_stored_rules_and_cannot_relax_them(run, ruled_run, attributes):
    ruled = recbole_kgil.load(ruled_run)
    for subject in {"users": USERS[0]}, {"history": []}, {"basket": "p4"}, {"similar_to": "p4"}:
        scores = run.recommend(**subject, k=ITEM_COUNT).set_index("item")["score"].to_dict()
        expected = rank_by_brute_force(scores, attributes, 12, STORED)
        assert_list_equals(ruled.recommend(**subject, k=12), expected)
        lists = ruled.recommend(**subject, k=12, items=ITEMS, max_per=["aisle=9", "brand=2"])
        stricter = STORED | {"max_per": {"aisle": 2, "brand": 2}}
        assert_list_equals(lists, rank_by_brute_force(scores, attributes, 12, stricter))
    assert set(ruled.audience(["p1", "p10", "p6"])["item"]) == {"p6"}  # out of stock; wine


def test_score_and_explain_include_the_stored_boosts(ruled_run):
    ruled = recbole_kgil.load(ruled_run)
    top = ruled.recommend(USERS[0], k=1, where="tags=local").iloc[0]
    explanation = ruled.explain(USERS[0], top["item"])
    assert explanation.set_index("part").loc["boost", "value"] == 3
    scores = explanation["value"].sum(), ruled.score([(USERS[0], top["item"])])["score"][0]
    assert [explanation.score, *scores] == pytest.approx([top["score"]] * 3, abs=1e-3)


def test_stored_rules_survive_update_and_retrain_until_they_are_replaced(ruled_run, grocery):
    def list_aisles(directory):
        items = recbole_kgil.recommend(directory, USERS[0], k=ITEM_COUNT)["item"]
        return grocery.products.loc[items, "aisle"].value_counts().to_dict()

    recbole_kgil.update(ruled_run, remove_items="p7", output_dir="updated")
    recbole_kgil.retrain("updated", output_dir="retrained")
    assert list_aisles("retrained") == list_aisles("updated") == dict.fromkeys(AISLES[:5], 2)
    recbole_kgil.update("retrained", rules={}, output_dir="cleared")
    assert list_aisles("cleared")["Wine"] == 16


def test_a_stored_rule_outlives_the_last_item_with_its_value(grocery):
    special = pd.DataFrame({"StockCode": ["p1"], "aisle": ["Postage"]})
    recbole_kgil.update(
        grocery.run, items=special, rules={"where": "aisle!=Postage"}, output_dir="a"
    )
    recbole_kgil.update("a", items=special.assign(aisle="Tea"), output_dir="b")
    listed = [set(recbole_kgil.recommend(each, history=[], k=200)["item"]) for each in "ab"]
    assert listed[1] - listed[0] == {"p1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wher: aisle=Tea", "Did you mean where"),
        ("where: aisle!=Postag", "no item has aisle=Postag"),
        ("where: [aisle=Tea, aisle=Jam]", "no item passes"),
        ("exclude_items: {14000: p1}", "cannot be per user"),
        ("items: []", "is empty"),
        ("items:\nwhere: aisle=Tea", "items has no value"),
    ],
)
def test_invalid_rules_are_not_stored(grocery, capsys, text, message):
    Path("rules.yaml").write_text(text)
    assert main(["update", str(grocery.run), "--rules=rules.yaml", "--output_dir=new"]) == 2
    assert message in capsys.readouterr().err and not Path("new").exists()


@pytest.mark.parametrize("document", [{"where": [{"attribute": "aisle"}]}, {"wher": []}])
def test_malformed_stored_rules_are_not_ignored(grocery, document):
    recbole_kgil.update(grocery.run, rules={"max_per": "aisle=1"}, output_dir="new")
    Path("new/rules.json").write_text(json.dumps(document))
    with pytest.raises(RunError, match=r"rules\.json"):
        recbole_kgil.load("new")


def test_lists_are_written_to_a_database_and_ids_are_read_from_one(run, grocery):
    with closing(sqlite3.connect("shop.db")) as connection:
        pd.DataFrame({"sku": ITEMS[:30]}).to_sql("stock", connection, index=False)
        command = ["recommend", str(grocery.run), "--items=@sqlite:///shop.db#stock"]
        for k in 3, 2:
            assert main([*command, f"--k={k}", "--output=sqlite:///shop.db#lists"]) == 0
        assert main([*command, "--output=sqlite:///shop.db#stock"]) == 2
        written = pd.read_sql("select * from lists", connection)
    expected = run.recommend(k=2, items=ITEMS[:30])
    pd.testing.assert_frame_equal(written, expected, check_dtype=False)
