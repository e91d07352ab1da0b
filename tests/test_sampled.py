"""Sampled evaluation, and RecBole's other validation settings."""

import numpy as np
import pytest
from helpers import TINY, build_untrained_model, write_dataset

import recbole_kgil
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.models.scorers import build_model_scorer
from recbole_kgil.scoring.split_views import build_training_log


def to_row_sets(pairs):
    return [set(pairs.col[pairs.get_row_slice(row)].tolist()) for row in range(pairs.n_rows)]


def build_holdout(planted, mode, split="test", **changes):
    model, config, _, splits = build_untrained_model(planted, eval_args={"mode": mode}, **changes)
    return Holdout(config, splits, split), model


@pytest.mark.parametrize("mode", ["uni5", "pop5"])
def test_negatives_are_items_that_the_user_never_interacted_with(planted, mode):
    test, _ = build_holdout(planted, mode)
    parts = test.splits.train, test.splits.valid, test.splits.test
    pairs = np.concatenate([part.pairs for part in parts])
    rows = zip(test.users, to_row_sets(test.candidates), to_row_sets(test.truth), strict=True)
    drawn = []
    for user, candidates, targets in rows:
        negatives = candidates - targets
        assert targets <= candidates and 3 * len(targets) <= len(negatives) <= 5 * len(targets)
        assert not negatives & {0, *pairs[pairs[:, 0] == user, 1]}
        drawn += negatives
    degree = np.bincount(pairs[:, 1])[1:]
    expected = degree.mean() if mode == "uni5" else degree @ degree / degree.sum()
    assert degree[np.array(drawn) - 1].mean() == pytest.approx(expected, rel=0.15)
    other_model, _ = build_holdout(planted, mode, n_layers=2)
    assert to_row_sets(other_model.candidates) == to_row_sets(test.candidates)


def test_lists_are_the_candidates_by_score_during_and_after_training(planted):
    mode = {"valid": "uni8", "test": "full"}
    valid, model = build_holdout(planted, mode, "valid", use_fact_popularity=False)
    assert Holdout(valid.config, valid.splits, "test").candidates is None
    valid = valid.sample_users(50)
    vectors = model.eval().get_vectors()
    scores = (vectors.users @ vectors.items.T + vectors.bias).detach().numpy()
    expected = []
    for user, candidates in zip(valid.users, to_row_sets(valid.candidates), strict=True):
        ranked = sorted(candidates, key=lambda item: -scores[user, item])
        expected.append((ranked + [0] * 20)[:20])
    log = build_training_log(valid.splits, False)
    assert valid.rank_items_by_vectors(vectors, log).tolist() == expected
    scorer = build_model_scorer(model, valid.config.options, log)
    assert valid.rank_items(scorer).tolist() == expected


def test_with_enough_negatives_the_metrics_equal_full_ranking(tmp_path):
    settings = write_dataset(tmp_path) | {"topk": [3], "show_progress": False}
    full, many, few = (
        recbole_kgil.run("EASE", **settings, eval_args={"mode": mode})
        for mode in ("full", "uni500", "uni2")
    )
    assert (many.valid, many.test) == (full.valid, full.test)
    assert few.test["recall@3"] == 1 > full.test["recall@3"]


def test_eval_step_0_keeps_the_last_epoch_and_any_metric_can_select(tmp_path):
    settings = TINY | write_dataset(tmp_path) | {"epochs": 4, "stopping_step": 0}
    result = recbole_kgil.run(**settings, eval_step=0, valid_metric="MRR@5")
    assert result.best_epoch == 4 and "mrr@5" in result.valid
