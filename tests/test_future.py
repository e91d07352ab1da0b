"""Nothing at or after a cut reaches what is computed before it, and the model uses time."""

import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from helpers import compute_all_scores, have_equal_weights
from numpy.testing import assert_array_equal

import recbole_kgil
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.loading.runs import open_run

USER, ITEM, TIME = "user_id:token", "item_id:token", "timestamp:float"
SHORT_TRAINING = {"embedding_size": 16, "epochs": 3, "eval_step": 1}
MODELS = {
    "KGILPlus": SHORT_TRAINING | {"n_negatives": 32, "shortlist_size": 12, "repeatable": True},
    "KGIL": SHORT_TRAINING | {"n_negatives": 32, "inv_sample_size": 16, "temperature": 0.2},
    "BPR": SHORT_TRAINING,
}


@contextmanager
def edit_log(settings, root):
    """Yield the log's rows for editing, then write them to a copy under `root`."""
    file = shutil.copytree(settings["data_path"] / "log", root / "log") / "log.inter"
    rows = pd.read_csv(file, sep="\t", dtype={USER: str, ITEM: str})
    yield rows
    rows.to_csv(file, sep="\t", index=False)


def resample_future(settings, root, cut):
    """Resample the users and items from `cut` on, with some new ids."""
    random = np.random.default_rng(0)
    with edit_log(settings, root) as rows:
        later = rows[TIME] >= cut
        for column in USER, ITEM:
            others = [*rows[column].unique(), *(f"late{number}" for number in range(20))]
            rows.loc[later, column] = random.choice(others, later.sum())
    return root


@pytest.mark.parametrize("model", MODELS)
def test_changing_the_future_changes_nothing_before_it(logs, tmp_path, model):
    data = {key: logs["time"][key] for key in ("dataset", "data_path", "use_gpu", "show_progress")}

    def train_run(**changes):
        return open_run(recbole_kgil.run(model, **data | MODELS[model] | changes).output_dir)

    first = train_run()
    cut = first.splits.test.time.min()
    second = train_run(data_path=resample_future(data, tmp_path / "test", cut))
    assert second.result.test != first.result.test
    assert second.splits.users != first.splits.users and second.splits.items != first.splits.items
    for name in "valid", "best_epoch", "settled":
        assert getattr(second.result, name) == getattr(first.result, name)
    assert have_equal_weights(first.directory.path, second.directory.path)
    assert_array_equal(
        compute_all_scores(first.load_validation_scorer()),
        compute_all_scores(second.load_validation_scorer()),
    )
    tested = first.load_test_scorer()
    assert len(tested.data.events) == len(first.splits.train) + len(first.splits.valid)
    users = np.arange(len(tested.data.users))
    one, other = (
        run.load_test_scorer().top_k(run.build_test_histories(users), 20) for run in (first, second)
    )
    assert_array_equal(one, other)

    # Validation may choose the epoch and settings. With those fixed, it has no other effect.
    fixed, cut = {"epochs": 2, "eval_step": 2}, first.splits.valid.time.min()
    if model != "BPR":
        fixed |= {"temperature": 0.2, "popularity": 0.5, "new_item_offset": 0.0}
        fixed |= {"trend": 0.5, "trend_half_life": 1.0, "recency_power": 0.5}
    first = train_run(**fixed)
    third = train_run(**fixed, data_path=resample_future(data, tmp_path / "valid", cut))
    assert third.result.valid != first.result.valid
    assert have_equal_weights(first.directory.path, third.directory.path)
    assert_array_equal(
        compute_all_scores(first.load_validation_scorer()),
        compute_all_scores(third.load_validation_scorer()),
    )


def test_the_validation_item_is_input_for_the_next_item_and_is_in_no_table(logs, tmp_path):
    """One user's validation item changes. Only their own test list may."""
    settings = logs["sequence"] | {"popularity": 0.5, "new_item_offset": 0.0, "recency_power": 0.5}
    first = open_run(recbole_kgil.run(**settings).output_dir)
    splits = first.splits
    user, time = splits.users[splits.valid.user[0]], splits.valid.time[0]
    with edit_log(settings, tmp_path) as rows:
        own, trained = rows[USER] == user, (splits.items[item] for item in splits.train.item)
        other = next(item for item in trained if item not in set(rows[ITEM][own]))
        rows.loc[own & (rows[TIME] == time), ITEM] = other
    second = open_run(recbole_kgil.run(**settings | {"data_path": tmp_path}).output_dir)

    assert_array_equal(
        compute_all_scores(first.load_test_scorer()), compute_all_scores(second.load_test_scorer())
    )
    users = np.arange(len(splits.users))
    before, after = (
        compute_all_scores(run.load_test_scorer(), run.build_test_histories(users))
        for run in (first, second)
    )
    assert np.flatnonzero((before != after).any(1)).tolist() == [splits.valid.user[0]]
    history = second.build_test_histories(splits.valid.user[:1])
    assert second.splits.items[history.events.col[-1]] == other


def test_the_next_item_changes_no_score(logs, plus_runs, tmp_path):
    """Items that only the test has are ranked too, as in RecBole, so they stay as they are."""
    first, settings = plus_runs("sequence"), logs["sequence"]
    splits = first.splits
    with edit_log(settings, tmp_path) as rows:
        moved = rows[TIME].isin(splits.test.time[np.isin(splits.test.item, splits.train.item)])
        rows.loc[moved, ITEM] = np.roll(rows[ITEM][moved], 1)
    second = open_run(recbole_kgil.run(**settings | {"data_path": tmp_path}).output_dir)
    assert second.result.test != first.result.test and second.result.valid == first.result.valid
    users = np.arange(len(splits.users))
    assert_array_equal(
        *(
            compute_all_scores(r.load_test_scorer(), r.build_test_histories(users))
            for r in (first, second)
        )
    )


@pytest.fixture(
    scope="module",
    params=[(0.6, 0), (0.3, 0.4)],
    ids=["drifting", "repeating"],
)
def synthetic_result(request, tmp_path_factory):
    """The result of KGILPlus on a log that no default was tuned on."""
    root, (drift, repeats) = tmp_path_factory.mktemp("synthetic"), request.param
    synthesize("log", root, users=500, items=400, days=90, drift=drift, repeats=repeats, seed=7)
    settings = {"embedding_size": 16, "show_progress": False}
    return recbole_kgil.run("KGILPlus", "log", data_path=root, output_dir=root / "run", **settings)


def test_no_simple_baseline_beats_kgilplus(synthetic_result):
    assert {"Pop", "Trending"} <= set(synthetic_result.baselines)
    best = max(metrics["recall@20"] for metrics in synthetic_result.baselines.values())
    assert synthetic_result.test["recall@20"] > best - 0.01


@pytest.mark.parametrize("synthetic_result", [(0.6, 0)], indirect=True, ids=["drifting"])
def test_a_cold_start_user_gets_trending_items_and_not_the_all_time_list(synthetic_result):
    run = open_run(synthetic_result.output_dir)
    scorer, targets = run.load_test_scorer(), run.splits.test.item
    learned = scorer.top_k(scorer.build_histories(np.array([0])), 20)[1]
    all_time = np.argsort(-scorer.item_degree)[:20]
    assert np.isin(targets, learned).mean() > 2 * np.isin(targets, all_time).mean()
