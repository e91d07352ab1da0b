"""Full-ranking evaluation: the metrics, the evaluated users, and the simple rules."""

import logging
import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, build_untrained_model, write_dataset
from recbole.data import data_preparation
from recbole.evaluator import metrics as recbole_metrics
from recbole.evaluator import register
from recbole.trainer import Trainer

import recbole_kgil
from recbole_kgil.errors import OptionError
from recbole_kgil.evaluation import holdout as holdout_module
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.evaluation.rules import evaluate_test_split
from recbole_kgil.loading.runs import open_run
from recbole_kgil.models.module_ranker import ModuleRanker
from recbole_kgil.models.vectors import VectorRecommender
from recbole_kgil.options.recbole_keys import TOP_K_METRICS
from recbole_kgil.recbole import compat
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import build_training_log


class MinimalModel:
    """Implements only the part of RecBole's model interface that ranking needs."""

    USER_ID, device = "user_id", "cpu"

    def __init__(self, predict):
        self.full_sort_predict = predict


def build_module_scorer(predict, splits):
    log = build_training_log(splits, repeatable=False)
    ranker = ModuleRanker(log, {"eval_batch_size": 5000}, {}, splits.n_users, splits.n_items)
    vars(ranker)["module"] = MinimalModel(predict)
    return Scorer("Module", log, ranker, len(splits.train))


def build_alphabetical_scorer(splits):
    """Return a scorer that ranks item a first, then b, and so on, for every user."""
    scores = torch.tensor([-float(ord(item[0])) for item in splits.items.ids[: splits.n_items]])
    return build_module_scorer(lambda batch: scores.repeat(len(batch)), splits)


def register_metric(monkeypatch, metric):
    name = metric.__name__.lower()
    monkeypatch.setitem(register.metrics_dict, name, metric)
    monkeypatch.setitem(register.metric_information, name, metric.metric_need)
    monkeypatch.setitem(register.metric_types, name, metric.metric_type)


def select_data_options(settings):
    return {key: settings[key] for key in ("dataset", "data_path", "show_progress")}


def test_every_metric_equals_stock_recboles(planted):
    changes = {"metrics": list(TOP_K_METRICS), "topk": [1, 7, 20], "eval_batch_size": 5000}
    model, config, dataset, splits = build_untrained_model(planted, **changes)
    with compat.patch_removed_attributes():
        train, *loaders = data_preparation(config, dataset)
        stock = Trainer(config, model)
        stock.eval_collector.data_collect(train.general_dataloader)
        stock_metrics = [dict(stock.evaluate(loader, load_best_model=False)) for loader in loaders]
    log = build_training_log(splits, repeatable=False)
    scorer = Scorer("KGIL", log, VectorRecommender.build_ranker(model, log), 0)
    for split, metrics in zip(("valid", "test"), stock_metrics, strict=True):
        holdout = Holdout(config, splits, split)
        lists = holdout.rank_items(scorer)
        assert holdout.compute_metrics(lists) == pytest.approx(metrics, abs=1e-6)
        module_scorer = build_module_scorer(model.full_sort_predict, splits)
        assert np.array_equal(holdout.rank_items(module_scorer), lists)
        assert np.array_equal(holdout.rank_items_by_vectors(model.get_vectors(), log), lists)
        by_user = holdout.compute_user_metrics(lists)
        assert {"recall@7", "averagepopularity@7"} <= by_user.keys()
        for name, values in by_user.items():
            assert values.mean() == pytest.approx(metrics[name], abs=1e-6)


def test_a_metric_registered_with_recbole_is_computed_and_can_select(tmp_path, monkeypatch):
    class Misses(recbole_metrics.Hit):
        def calculate_metric(self, data):
            hits = super().calculate_metric(data)
            return {key.replace("hit", "misses"): 1 - float(value) for key, value in hits.items()}

    class NeedsScores(recbole_metrics.Hit):
        metric_need = ["rec.score"]

    register_metric(monkeypatch, Misses)
    register_metric(monkeypatch, NeedsScores)
    settings = write_dataset(tmp_path) | {"topk": [3], "show_progress": False}
    result = recbole_kgil.run("EASE", **settings, metrics="Hit,Misses", valid_metric="Misses@3")
    assert result.test["misses@3"] == pytest.approx(1 - result.test["hit@3"])
    study = recbole_kgil.study("compare", **settings, models="Pop", seeds=1, metrics="Hit,Misses")
    assert study.runs["misses@3"][0] == pytest.approx(1 - study.runs["hit@3"][0])
    with pytest.raises(OptionError, match=r"(?i)NeedsScores.*rec.score"):
        recbole_kgil.run("Pop", **settings, metrics="NeedsScores")


@pytest.mark.parametrize(
    ("protocol", "recall", "dcg"),
    [("clean", 2 / 3, 1 + 1 / 2), ("published", 1 / 3, 1 / math.log2(3))],
)
def test_a_test_pair_that_is_also_in_train(tmp_path, protocol, recall, dcg):
    """User u has a, b and c before the test, and is tested on a, e and h."""
    train = [("u", "a"), ("u", "b"), *(("v", item) for item in "adefgh")]
    test = [("u", item) for item in "aeh"]
    data = write_dataset(tmp_path, train=train, valid=[("u", "c")], test=test)
    _, config, _, splits = build_untrained_model(TINY | data, protocol=protocol)
    ideal = 1 + 1 / math.log2(3) + 1 / 2
    metrics = Holdout(config, splits, "test").evaluate_scorer(build_alphabetical_scorer(splits))
    assert metrics == pytest.approx({"recall@3": recall, "ndcg@3": dcg / ideal})


def test_a_cold_start_user_gets_the_most_popular_items(tmp_path):
    train = [(f"u{n}", item) for index, item in enumerate("abcde") for n in range(index + 1)]
    data = write_dataset(tmp_path, train=train, valid=[("new", "d")], test=[("new", "e")])
    model, config, _, splits = build_untrained_model(TINY | data)
    test, scorer = Holdout(config, splits, "test"), build_alphabetical_scorer(splits)
    for lists in (
        test.rank_items(scorer),
        test.rank_items_by_vectors(model.get_vectors(), scorer.log),
    ):
        assert [splits.items[item] for item in lists[0]] == ["e", "c", "b"]


def test_a_sample_of_users_is_ranked_and_scored_as_in_the_full_split(planted):
    model, config, _, splits = build_untrained_model(planted)
    scorer = build_module_scorer(model.full_sort_predict, splits)
    full = Holdout(config, splits, "valid")
    sample = full.sample_users(50)
    assert len(set(sample.users)) == 50 and (sample.users == full.sample_users(50).users).all()
    lists = full.rank_items(scorer)[np.isin(full.users, sample.users)]
    assert (sample.rank_items(scorer) == lists).all()
    pairs = splits.valid.pairs
    recalls = [
        np.isin(pairs[pairs[:, 0] == user, 1], items).mean()
        for user, items in zip(sample.users, lists, strict=True)
    ]
    assert sample.evaluate_scorer(scorer)["recall@20"] == pytest.approx(np.mean(recalls))
    assert full.sample_users(10**6) is full


def test_past_the_user_limit_a_run_reports_a_sample_and_evaluate_scores_all(planted, monkeypatch):
    settings = select_data_options(planted)
    full = recbole_kgil.run("ItemKNN", **settings)
    monkeypatch.setattr(holdout_module, "MAX_REPORTED_USERS", 200)
    monkeypatch.setattr(holdout_module, "REPORTED_SAMPLE_SIZE", 150)
    monkeypatch.setattr(holdout_module, "MAX_REPORTED_VALIDATION_USERS", 100)
    sampled = recbole_kgil.run("ItemKNN", **settings)
    assert full.test_sample is None and sampled.test_sample["users"] == 150
    low, high = sampled.test_sample["intervals"]["recall@20"]
    assert low < full.test["recall@20"] < high and sampled.test != full.test
    evaluated = recbole_kgil.evaluate(sampled.output_dir)
    assert evaluated["test"] == pytest.approx(full.test)
    assert evaluated["valid"] == pytest.approx(sampled.valid) != full.valid


def test_only_the_scored_targets_are_counted(logs, caplog):
    settings = select_data_options(logs["time"]) | {"model": "Pop", "repeatable": False}
    run = open_run(recbole_kgil.run(**settings).output_dir)
    _, config, _, splits = build_untrained_model(settings)
    earlier = {*splits.train.pair_keys, *splits.valid.pair_keys}
    expected = len(set(splits.test.pair_keys) - earlier)
    with caplog.at_level(logging.INFO):
        report = evaluate_test_split(
            config, splits, run.load_validation_scorer(), run.load_test_scorer()
        )
    assert report.counts["targets"] == run.result.data["test"] == expected < len(splits.test.pairs)
    assert f"on {expected} targets" in caplog.text


@pytest.mark.parametrize(
    ("task", "options", "rules"),
    [
        ("random", {"fold_in_valid": True}, ["Pop"]),
        ("sequence", {}, ["Pop", "Trending"]),
        ("time", {"repeatable": True}, ["Pop", "Trending", "BuyAgain"]),
    ],
)
def test_each_simple_rule_scores_as_its_own_run(logs, task, options, rules):
    settings = select_data_options(logs[task]) | {"repeatable": False} | options
    settings["eval_args"] = logs[task].get("eval_args")
    result = recbole_kgil.run(rules[-1], **settings)
    assert list(result.baselines) == rules
    assert result.baselines[rules[-1]] == pytest.approx(result.test)


def test_the_event_rule_learns_which_type_precedes_a_purchase():
    """Each user buys the item in their cart, and none of the ten items that they viewed later."""
    random, rows = np.random.default_rng(0), []
    for user, start in enumerate(np.linspace(0, 1000, 400)):
        first, bought, *viewed = random.permutation(60)[:12]
        rows += [(user, first, "purchase", start - 2000), (user, bought, "cart", start - 200)]
        rows += [(user, item, "view", start - 190) for item in viewed]
        rows.append((user, bought, "purchase", start))
    log = pd.DataFrame(rows, columns=["user", "item", "event", "time"])
    recbole_kgil.convert(name="shop", interactions=log.assign(time=1.7e9 + 600 * log["time"]))
    result = recbole_kgil.run("Pop", "shop", topk=[1], show_progress=False)
    assert result.baselines["RecentEvents"]["recall@1"] > 0.9 > result.test["recall@1"]


def test_coverage_under_a_temporal_split_counts_the_validation_items(logs):
    settings = select_data_options(logs["time"]) | {"repeatable": False}
    result = recbole_kgil.run("Trending", **settings, metrics="Recall,ItemCoverage", topk=[120])
    splits = open_run(result.output_dir).splits
    assert splits.merge_valid_into_train().n_items > splits.n_items
    assert 0.9 < result.test["itemcoverage@120"] <= 1
