"""The baselines without epochs, against reference values that are computed here."""

import shutil

import numpy as np
import pytest
import torch
from helpers import build_untrained_model

import recbole_kgil
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.models.module_ranker import compute_all_scores
from recbole_kgil.scoring.log import USER_WEIGHT_RANK
from recbole_kgil.scoring.split_views import build_training_log


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    synthesize("log", root, users=60, items=50, items_per_user=12, days=80, drift=0.4, repeats=0.2)
    return {
        "dataset": "log",
        "data_path": root,
        "topk": 5,
        "use_gpu": False,
        "show_progress": False,
    }


def compute_untrained_scores(settings, **options):
    model, _, _, splits = build_untrained_model(settings, **options)
    return compute_all_scores(model, torch.arange(splits.n_users), splits.n_items).numpy(), splits


def build_pair_matrix(splits):
    matrix = np.zeros((splits.n_users, splits.n_items))
    matrix[splits.train.user, splits.train.item] = 1
    return matrix


def compute_decayed_pairs(splits, half_life, combine):
    """Return users x items, with the decayed events of each pair reduced by the ufunc `combine`."""
    events, now = splits.train, build_training_log(splits, splits.repeatable).now
    matrix = np.zeros((splits.n_users, splits.n_items))
    age = np.maximum(now - events.time, 0)
    combine.at(matrix, (events.user, events.item), 0.5 ** (age / half_life))
    return matrix


def test_pop_counts_distinct_users(log):
    scores, splits = compute_untrained_scores(log, model="Pop")
    users = build_pair_matrix(splits).sum(0)
    np.testing.assert_allclose(scores[1], users / users.max(), rtol=1e-6)


def test_trending_decays_each_users_latest_event_with_its_half_life(log):
    scores, splits = compute_untrained_scores(log, model="Trending", half_life=2e6, repeatable=True)
    pairs = compute_decayed_pairs(splits, 2e6, np.maximum)
    totals = pairs.sum(1, keepdims=True)
    limit = np.sort(totals, None)[-USER_WEIGHT_RANK]  # of each user's total weight
    counts = (pairs * limit / np.maximum(totals, limit)).sum(0)
    np.testing.assert_allclose(scores[1], counts / counts.max(), rtol=1e-4)


def test_buy_again_ranks_a_users_own_items_before_the_trending_ones(log):
    options = {"repeatable": True, "half_life": 2e6}
    scores, splits = compute_untrained_scores(log, model="BuyAgain", own_half_life=3e6, **options)
    trending = compute_untrained_scores(log, model="Trending", **options)[0][3]
    own = compute_decayed_pairs(splits, 3e6, np.add)[3]
    np.testing.assert_allclose(scores[3], own, atol=1e-5)
    assert scores[3, own > 0].min() > scores[3, own == 0].max()
    assert scores[3, own == 0].argsort().tolist() == trending[own == 0].argsort().tolist()


@pytest.mark.parametrize(
    ("name", "setting", "fixed"),
    [
        ("Trending", "half_life", {}),
        ("BuyAgain", "own_half_life", {"repeatable": True, "half_life": 1e6}),
        ("EASE", "reg_weight", {}),
    ],
)
def test_a_null_option_is_selected_on_validation(log, name, setting, fixed):
    result = recbole_kgil.run(name, **log, **fixed)
    (selected,) = result.settled.values()
    results = [
        recbole_kgil.run(name, **log, **fixed, **{setting: selected * f}) for f in (1, 0.5, 2)
    ]
    assert (results[0].valid, results[0].test, results[0].settled) == (
        result.valid,
        result.test,
        {},
    )
    recalls = [each.valid["recall@5"] for each in results]
    assert recalls[0] == max(recalls) > min(recalls)


def test_ease_solves_its_regression(log):
    scores, splits = compute_untrained_scores(log, model="EASE", reg_weight=9)
    x = build_pair_matrix(splits)
    others = np.delete(x, 4, 1)
    weights = np.linalg.solve(others.T @ others + 9 * np.eye(others.shape[1]), others.T @ x[:, 4])
    np.testing.assert_allclose(scores[:, 4], others @ weights, atol=1e-5)


def test_itemknn_sums_shrunk_cosines(log):
    scores, splits = compute_untrained_scores(log, model="ItemKNN")
    x = build_pair_matrix(splits)
    cosines = x.T @ x / (np.sqrt(np.outer(x.sum(0), x.sum(0))) + 20)
    np.fill_diagonal(cosines, 0)
    np.testing.assert_allclose(scores, x @ cosines, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "Pop"},
        {"model": "Trending", "half_life": 5e5},
        {"model": "ItemKNN"},
        {"model": "EASE", "reg_weight": 9},
    ],
    ids=lambda options: options["model"],
)
def test_a_users_repeated_events_count_once(log, tmp_path, options):
    all_scores = []
    for count in 1, 300:
        root = tmp_path / str(count)
        path = shutil.copytree(log["data_path"], root) / "log/log.inter"
        *_, last = rows = path.read_text().splitlines()
        items, time = [row.split("\t")[1] for row in rows[1:3]], last.split("\t")[2]
        path.write_text("\n".join([*rows, *(f"bot\t{item}\t{time}" for item in items * count)]))
        no_holdout = {"order": "TO", "group_by": "none", "split": {"RS": [1, 0, 0]}}
        changes = {"data_path": root, "eval_args": no_holdout, "repeatable": True}
        all_scores.append(compute_untrained_scores(log, **options, **changes)[0])
    np.testing.assert_allclose(*all_scores, atol=1e-5)
