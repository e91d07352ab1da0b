"""No single row or account changes other users' lists, and no list or reason reveals one user."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recbole_kgil
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.loading.runs import open_run
from recbole_kgil.scoring.channel import Path
from recbole_kgil.scoring.clock import SECONDS_PER_DAY, estimate_current_time, estimate_horizon
from recbole_kgil.scoring.rankers.counts import compute_item_counts

SHORT_RUN = {"embedding_size": 16, "epochs": 4, "n_negatives": 32, "temperature": 0.2}
SHORT_RUN |= {"use_gpu": False, "show_progress": False, "repeatable": False}


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    root = tmp_path_factory.mktemp("influence")
    synthesize("log", root, users=900, items=300, items_per_user=12, days=120, drift=0.3)
    result = recbole_kgil.run(
        "KGILPlus", "log", data_path=root, output_dir=root / "run", shortlist_size=16, **SHORT_RUN
    )
    return open_run(result.output_dir).load_serving_scorer()


def add_account(scorer, items, times):
    """Return the scorer updated with the events of one new user."""
    data = scorer.data
    added = Interactions(np.full(len(items), len(data.users)), np.array(items), np.array(times))
    events = Interactions.concatenate([data.events, added]).sort_by_time()
    users = data.users.append_ids(["account"])
    return scorer.update_from_snapshot(replace(data, users=users, events=events))


def compute_overlap(first, second):
    users = np.arange(200)
    before, after = (each.top_k(each.build_histories(users), 10)[1] for each in (first, second))
    return (before[:, :, None] == after[:, None]).any(2).mean()


@pytest.mark.parametrize("days_ahead", [30, 30_000])
def test_one_future_timestamp_does_not_change_other_lists(scorer, days_ahead):
    later = add_account(scorer, [5], [scorer.log.now + days_ahead * SECONDS_PER_DAY])
    assert later.log.now == scorer.log.now and compute_overlap(scorer, later) > 0.97


@pytest.mark.parametrize(("event_count", "item_count"), [(200, 1), (3000, 10), (20_000, 100)])
def test_one_account_counts_once_for_each_item(scorer, event_count, item_count):
    rarest = np.argsort(scorer.item_degree + 1e9 * ~scorer.data.offered)[:item_count]
    times = scorer.log.now - np.arange(event_count) % 3600
    later = add_account(scorer, np.resize(rarest, event_count), times)
    before, after = (compute_item_counts(each.log, scorer.log.horizon) for each in (scorer, later))
    assert (after - before).max() <= 1.05
    assert compute_overlap(scorer, later) > 0.9


@given(seed=st.integers(0, 2**31), offset=st.sampled_from([-1e9, 1e7, 1e9]), equal=st.booleans())
def test_misdated_rows_move_neither_the_current_time_nor_the_horizon(seed, offset, equal):
    random = np.random.default_rng(seed)
    user, time = random.integers(1, 500, 20_000), np.sort(random.random(20_000)) * 1e7
    wrong, rows = time.copy(), random.choice(len(time), 20, replace=False)
    wrong[rows] = 2 * offset + (0 if equal else time[rows])
    clean, misdated = (Interactions(user, user, each).sort_by_time() for each in (time, wrong))
    horizon = estimate_horizon(clean)
    assert horizon == pytest.approx(1e7 / 8, rel=0.1)
    assert estimate_horizon(misdated) == pytest.approx(horizon, rel=0.05)
    assert estimate_current_time(misdated, horizon) == pytest.approx(time[-1], abs=0.01 * horizon)


def test_the_current_time_follows_real_traffic_after_a_gap():
    time = np.append(np.linspace(0, 1000, 5000), np.linspace(2000, 2010, 50))
    user = np.arange(len(time)) % 300 + 1
    assert estimate_current_time(Interactions(user, user, time), 125) > 2005


def test_trending_counts_a_pair_at_its_first_event_where_repeats_are_no_targets(scorer):
    log, item = scorer.log, int(scorer.item_degree.argmax())
    later = add_account(scorer, [item, item], [log.now - 3 * log.horizon, log.now - 1]).log
    added = compute_item_counts(later, log.horizon) - compute_item_counts(log, log.horizon)
    assert added[item] == pytest.approx(1 / 8, abs=0.02)


@pytest.mark.parametrize("model", ["KGILPlus", "KGIL", "EASE", "ItemKNN"])
@pytest.mark.parametrize("timestamps", [False, True])
def test_an_item_with_one_user_does_not_reveal_that_users_other_items(model, timestamps):
    """Users belong to 10 groups with 12 items each. One user of each group has a unique item."""
    random = np.random.default_rng(0)
    rows = [(user, f"unique{user}") for user in range(10)]
    for user in range(200):
        rows += [(user, f"{user % 10}-{item}") for item in random.permutation(12)[:8]]
    table = pd.DataFrame(rows, columns=["user", "item"])
    if timestamps:
        table["timestamp"] = 1.7e9 + 1e7 * random.random(len(table)) * (table.index >= 10)
    recbole_kgil.convert(name="groups", interactions=table)
    options = SHORT_RUN if model.startswith("KGIL") else {"show_progress": False}
    run = recbole_kgil.load(recbole_kgil.run(model, "groups", **options).output_dir)

    def compute_group_share(query, item_format):
        lists = (run.recommend(**{query: [item_format.format(n)]}, k=5) for n in range(10))
        return np.mean([top["item"].str.startswith(f"{n}-").mean() for n, top in enumerate(lists)])

    for query in "history", "similar_to":
        assert compute_group_share(query, "unique{}") <= 0.2
    assert compute_group_share("similar_to", "{}-0") > 0.6


def test_no_reason_explains_an_item_by_itself(scorer):
    histories = scorer.build_histories(np.arange(1, 30))
    items = histories.events.col[histories.events.ptr[1:] - 1, None]
    reasons = np.array(scorer.format_reasons(histories, items))[:, 0]
    assert all(
        reason.split()[-1] != scorer.data.items[item]
        for reason, item in zip(reasons, items[:, 0], strict=True)
    )


@pytest.mark.parametrize(
    ("history_name", "expected"),
    [
        ("photo frame", None),
        ("triple photo frame", "Related to triple photo frame, which you chose"),
        ("photo frames set", "(oak) with photo frames set"),
    ],
)
def test_a_reason_does_not_repeat_the_title_of_its_item(
    scorer, monkeypatch, history_name, expected
):
    channel = scorer.pipeline.components["attributes"]
    names = {1: "photo frame", 2: history_name, 3: "oak"}
    monkeypatch.setattr(type(channel), "get_name", lambda self, node: names[node])
    path = Path("attributes", 1.0, had=2, had_relation=1, entity=3, relation=1)
    reason = channel.reason(scorer.build_histories(np.array([1])), path, 1)
    assert reason is None if expected is None else reason.endswith(expected)


@pytest.mark.parametrize("name", ["similar_items", "recent_items", "recent_users", "transitions"])
def test_a_reason_about_other_users_needs_three_of_them(scorer, name):
    events, history = scorer.data.events, scorer.build_histories(np.array([1]))
    first, last = np.full((2, len(scorer.data.users), scorer.log.n_items), np.nan)
    for index, (user, item) in enumerate(zip(events.user, events.item, strict=True)):
        first[user, item], last[user, item] = np.fmin(first[user, item], index), index
    first[1] = np.nan
    source, channel = int(history.events.col[-1]), scorer.pipeline.components[name]
    counts = (first[:, source, None] < last + 1e9 * (name != "transitions")).sum(0)
    items = np.flatnonzero(np.arange(len(counts)) != source)
    has_reason = [bool(channel.reason(history, Path(name, had=source), item)) for item in items]
    assert has_reason == (counts[items] >= 3).tolist() and 0 < sum(has_reason) < len(items)


def test_similar_items_do_not_lead_with_one_that_stopped_selling(scorer):
    log, events, query = (
        scorer.log,
        scorer.data.events,
        np.array([int(scorer.item_degree.argmax())]),
    )
    nearest = scorer.find_similar_items(query, 1)[1][0, 0]
    is_kept = (events.item != nearest) | (events.time < log.now - 2.5 * log.horizon)
    later = scorer.update_from_snapshot(replace(scorer.data, events=events[is_kept]))
    ranking = later.find_similar_items(query, log.n_items - 2)[1][0].tolist()
    assert later.item_degree[nearest] and ranking.index(nearest) > log.n_items // 3
