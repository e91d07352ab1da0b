"""Selection of the score's settings on validation, under a shift in popularity."""

import numpy as np
import pytest
import torch

import recbole_kgil
from recbole_kgil import registry
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.registry import resolve_options
from recbole_kgil.runs.fitting import fit_model
from recbole_kgil.training.selection import find_local_maximum


@pytest.mark.parametrize("peak", [(0, 0), (2, 5), (5, 5)])
@pytest.mark.parametrize("start", [(0, 0), (4, 1)])
def test_the_search_finds_the_peak_and_scores_each_point_once(peak, start):
    visited = []

    def score(point):
        visited.append((point["a"], point["b"]))
        return -abs(point["a"] - peak[0]) - abs(point["b"] - peak[1])

    best = find_local_maximum({"a": range(6), "b": range(6)}, {"a": start[0], "b": start[1]}, score)
    assert (best["a"], best["b"]) == peak
    assert len(visited) == len(set(visited))


def write_log(root, draw_item):
    """Return the options of a log in which `draw_item(random, user, time)` gives each item."""
    random = np.random.default_rng(0)
    events = zip(random.integers(300, size=6000), np.sort(random.random(6000)), strict=True)
    rows = [f"u{u}\ti{draw_item(random, u, t)}\t{t}\n" for u, t in events]
    (root / "log").mkdir()
    (root / "log" / "log.inter").write_text(
        "".join(["user_id:token\titem_id:token\ttimestamp:float\n", *rows])
    )
    settings = {"dataset": "log", "data_path": root, "repeatable": False, "show_progress": False}
    return settings | {"eval_args": {"order": "TO", "group_by": "none"}}


def train_and_test(settings, **changes):
    if changes.get("model") != "Pop":
        settings = {"use_kg": False, "embedding_size": 16, "n_negatives": 64} | settings
        settings |= {"model": "KGIL", "epochs": 6, "temperature": 0.2}
    options = resolve_options((), settings | changes | {"use_gpu": False, "topk": 10})
    config, splits = KGILConfig(options), load_data(options).splits
    fitted = fit_model(config, splits)
    return fitted, Holdout(config, splits, "test").evaluate_scorer(fitted.test_scorer)["recall@10"]


def test_kgil_follows_a_shift_in_popularity(tmp_path):
    def draw_item(random, user, time):
        if random.random() < 0.5:
            return random.integers(400)
        return int(60 * time) + random.integers(10)  # a window of items that moves with time

    settings = write_log(tmp_path, draw_item)
    fitted, recall = train_and_test(settings)
    assert fitted.selected_hyperparameters["trend"] > 0
    assert recall > 2 * train_and_test(settings, model="Pop")[1]
    assert recall > 1.5 * train_and_test(settings, trend=0)[1]


def test_kgil_matches_pop_where_only_popularity_is_predictive(tmp_path):
    settings = write_log(tmp_path, lambda random, *_: int(400 * random.random() ** 2.5))
    settings["eval_args"] = {"order": "RO"}
    kgil = train_and_test(settings, initializer="xavier", epochs=1)[0].validation_metrics
    pop = train_and_test(settings, model="Pop")[0].validation_metrics
    assert kgil["recall@10"] >= 0.97 * pop["recall@10"]  # ties are broken differently


def test_recent_items_weigh_more_where_tastes_change(tmp_path):
    def draw_item(random, user, time):
        taste = user % 12 if time < 0.6 else user // 12 % 12
        return 30 * taste + random.integers(30)

    settings = write_log(tmp_path, draw_item)
    fitted, recall = train_and_test(settings)
    assert fitted.selected_hyperparameters["recency_power"] > 0
    assert recall > 1.3 * train_and_test(settings, recency_power=0)[1]


class MaxPoolingKGIL(recbole_kgil.KGIL):
    def sum_layers(self, layers):
        return torch.maximum(layers[0], layers[-1])


def test_a_subclass_without_an_exact_fold_in_is_tested_with_its_own_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    recbole_kgil.register(MaxPoolingKGIL)
    settings = write_log(tmp_path, lambda random, user, _: 30 * (user % 12) + random.integers(30))
    fitted = train_and_test(settings, model="MaxPoolingKGIL", epochs=2)[0]
    assert "recency_power" not in fitted.selected_hyperparameters
    assert fitted.test_scorer.ranker.current[1:].all()
