"""Event types, baskets, item vectors and user attributes, from `convert` to served lists."""

import numpy as np
import pandas as pd
import pytest

import recbole_kgil
from recbole_kgil.loading.runs import open_run

START_TIME, DAY = 1_704_067_200, 86_400
USER_COUNT, ITEM_COUNT, TOPIC_COUNT = 300, 120, 10
SHORT_RUN = {"embedding_size": 16, "epochs": 2, "n_negatives": 32, "temperature": 0.2}
SHORT_RUN |= {"shortlist_size": 12, "use_gpu": False, "show_progress": False}


def train_run(directory, options={}, **tables):
    recbole_kgil.convert(name="shop", data_path=directory, quiet=True, **tables)
    settings = SHORT_RUN | options | {"data_path": directory, "output_dir": directory / "run"}
    return recbole_kgil.run("KGILPlus", "shop", **settings).output_dir


def get_topic(item_id):
    return int(item_id[1:]) % TOPIC_COUNT


def sample_topic_items(random, topic, count):
    ranks = random.permutation(ITEM_COUNT // TOPIC_COUNT)[:count]
    return [f"i{topic + TOPIC_COUNT * rank}" for rank in ranks]


@pytest.fixture(scope="module")
def funnel_run(tmp_path_factory):
    """Each session views four items of one topic, and buys the one in the cart three days later."""
    random, rows = np.random.default_rng(0), []
    for user in np.arange(USER_COUNT).repeat(4):
        time = START_TIME + int(random.integers(60 * DAY))
        items = sample_topic_items(random, random.integers(TOPIC_COUNT), 4)
        rows += [(f"u{user}", item, "view", time + step) for step, item in enumerate(items)]
        rows.append((f"u{user}", items[0], "cart", time + 9))
        rows.append((f"u{user}", items[0], "purchase", time + 3 * DAY))
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "event", "timestamp"])
    events = events[events["timestamp"] < START_TIME + 60 * DAY]
    return train_run(tmp_path_factory.mktemp("funnel"), interactions=events)


def test_fresh_views_personalise_an_anonymous_list(funnel_run):
    run = recbole_kgil.load(funnel_run)
    for topic in 2, 7:
        views = [{"item": f"i{topic + step}", "event_type": "view"} for step in (0, 10, 20)]
        items = run.recommend(history=views, k=3)["item"]
        assert [*map(get_topic, items)] == [topic] * 3


def test_an_item_in_the_cart_ranks_first_and_its_reason_names_the_type(funnel_run):
    history = [{"item": item, "event_type": "view"} for item in ("i3", "i13", "i23")]
    history.insert(1, {"item": "i3", "event_type": "cart"})
    best = recbole_kgil.load(funnel_run).recommend(history=history, k=1, reasons=True).iloc[0]
    assert best["item"] == "i3"
    assert best["reason"].startswith("You showed interest in this") and "cart" in best["reason"]


def build_basket_log(with_times):
    """Milk is in 60% of all baskets, and sausages are in half of those with buns."""
    random, rows = np.random.default_rng(0), []
    for basket, user in enumerate(np.arange(USER_COUNT).repeat(5)):
        items = sample_topic_items(random, random.integers(TOPIC_COUNT), 3)
        items += ["milk"] * (random.random() < 0.6)
        items += ["buns", "sausages"][: random.choice(3, p=[0.9, 0.05, 0.05])]
        time = START_TIME + int(random.integers(60 * DAY))
        rows += [(f"u{user}", item, f"o{basket}", time) for item in items]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "order_id", "timestamp"])
    return events if with_times else events.drop(columns="timestamp")


@pytest.fixture(scope="module", params=[True, False], ids=["temporal", "random"])
def basket_run(request, tmp_path_factory):
    events = build_basket_log(with_times=request.param)
    return train_run(tmp_path_factory.mktemp("baskets"), {"repeatable": True}, interactions=events)


def test_bought_together_prefers_lift_to_popularity(basket_run):
    best = recbole_kgil.load(basket_run).recommend(basket=["buns"], k=1, reasons=True).iloc[0]
    assert (best["item"], best["reason"]) == ("sausages", "Often chosen together with buns")


def test_a_known_user_gets_items_that_complete_the_basket(basket_run):
    lists = recbole_kgil.load(basket_run).recommend(["u1"], basket=["i4", "i14"], k=6)
    items = set(lists["item"]) - {"milk"}
    assert not items & {"i4", "i14"}
    assert {*map(get_topic, items)} == {4}


@pytest.fixture(scope="module")
def profile_run(tmp_path_factory):
    """A user's job decides their topic, and an item's vector lies near its topic's centre."""
    random = np.random.default_rng(0)
    topics = np.arange(USER_COUNT) % TOPIC_COUNT
    rows = [
        (f"u{user}", item)
        for user, topic in enumerate(topics)
        for item in sample_topic_items(random, topic, 6)
    ]
    users = pd.DataFrame({"user_id": [f"u{user}" for user in range(USER_COUNT)]})
    users["job"] = [f"trade-{topic}" for topic in topics]
    indices = np.arange(ITEM_COUNT + TOPIC_COUNT)  # the last ten items have no events
    vectors = random.normal(size=(TOPIC_COUNT, 24))[indices % TOPIC_COUNT] + 5
    vectors += 0.2 * random.normal(size=vectors.shape)
    items = pd.DataFrame({"item_id": [f"i{i}" for i in indices], "embedding": list(vectors)})
    return train_run(
        tmp_path_factory.mktemp("profiles"),
        interactions=pd.DataFrame(rows, columns=["user_id", "item_id"]),
        users=users,
        items=items,
        column_kinds={"embedding": "vector"},
    )


def test_attributes_personalise_a_cold_start_list_and_reasons_hide_values(profile_run, tmp_path):
    users = pd.DataFrame({"user_id": ["ada", "bob"], "job": ["trade-3", "trade-8"]})
    recbole_kgil.update(profile_run, users=users, output_dir=tmp_path / "run")
    lists = recbole_kgil.recommend(tmp_path / "run", ["ada", "bob"], k=4, reasons=True)
    assert [*map(get_topic, lists["item"])] == [3] * 4 + [8] * 4
    assert set(lists["reason"]) == {"Popular with people who share your job"}


def test_vectors_rank_items_without_events(profile_run):
    run = recbole_kgil.load(profile_run)
    assert run.recommend(["u4", "u7"], new_items=True, k=1)["item"].tolist() == ["i124", "i127"]
    assert {*map(get_topic, run.recommend(similar_to="i125", k=5)["item"])} == {5}


def assert_explanations_add_up(run_directory, basket_size, expected_parts):
    scorer = open_run(run_directory).load_serving_scorer()
    parts = set()
    for user in range(1, 9):
        basket = None
        if basket_size:
            own = scorer.log.by_user.select_rows(np.array([user]))
            basket = own.filter_entries(np.arange(len(own.col)) < basket_size)
        history = scorer.build_histories(np.array([user]), basket=basket)
        scores, items = scorer.top_k(history, 3)
        for score, item in zip(scores[0], items[0], strict=True):
            paths = scorer.explain_score(history, int(item)).paths
            assert sum(path.value for path in paths) == pytest.approx(score, rel=1e-3, abs=1e-3)
            parts |= {path.part for path in paths}
    assert expected_parts <= parts


def test_event_type_explanations_add_up(funnel_run):
    assert_explanations_add_up(funnel_run, 0, {"own_events", "event_types"})


def test_basket_explanations_add_up(basket_run):
    assert_explanations_add_up(basket_run, 2, {"bought_together", "own_baskets"})


def test_vector_and_attribute_explanations_add_up(profile_run):
    assert_explanations_add_up(profile_run, 0, {"item_vectors", "user_attributes"})
