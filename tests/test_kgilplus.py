"""KGILPlus's training: its folds, its reranker, new items and degenerate data."""

import numpy as np
import pytest
import torch
from helpers import (
    PAIRS,
    TINY,
    compute_all_scores,
    drop_inactive_options,
    reload_model,
    to_dense,
    write_dataset,
)
from numpy.testing import assert_allclose, assert_array_equal

import recbole_kgil
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.errors import OptionError
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.loading.runs import open_run
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.scoring.rerankers import GatedReranker
from recbole_kgil.scoring.rerankers.fitting import GateNetworks
from recbole_kgil.scoring.rerankers.inputs import compress_features
from recbole_kgil.store.inputs import load_inputs
from recbole_kgil.training import kgilplus, new_items
from recbole_kgil.training.folds import build_folds


@pytest.fixture(scope="module")
def settings(planted):
    return drop_inactive_options(planted, model="KGILPlus", shortlist_size=24, epochs=6)


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    return recbole_kgil.run(**settings, output_dir=tmp_path_factory.mktemp("plus"))


def test_the_score_is_the_sum_of_its_named_parts(trained):
    scorer = open_run(trained.output_dir).load_test_scorer()
    history = scorer.build_histories(np.array([1]))
    parts = scorer.score_parts(history, np.arange(len(scorer.data.items)))
    paths = {"prior", "similar_items", "similar_users", "attributes"}
    assert set(parts) >= {"embedding", "popularity", *paths}
    assert all(parts[name].min() == 0 < parts[name].max() for name in paths)
    assert_allclose(sum(parts.values()), compute_all_scores(scorer, history)[0], atol=1e-4)


def test_the_numpy_reranker_equals_the_pytorch_one(plus_runs):
    scorer = plus_runs("time").load_validation_scorer()
    scales = scorer.pipeline.heads["default"].reranker.scales
    candidates = scorer.pipeline.extract_features(scorer.log.all_user_histories).candidates
    candidates.features[::2, 0] *= -1
    strength, means = compress_features(candidates, scales)
    inputs = np.hstack([strength, means[candidates.pairs.row], candidates.context])
    torch.manual_seed(0)
    networks = GateNetworks(torch.from_numpy(inputs), len(scales), 16)
    with torch.no_grad():
        for parameter in networks.parameters():
            parameter += 0.3 * torch.randn(parameter.shape)
        logits = networks(torch.from_numpy(inputs), torch.from_numpy(candidates.base))
        expected = logits / networks.base_weight
    reranker = GatedReranker(scales, *networks.export_parameters())
    prior, contributions = reranker.compute_contributions(candidates)
    assert_allclose(candidates.base + prior + contributions.sum(1), expected, 1e-3, 1e-3)
    assert (contributions * candidates.features >= 0).all()
    assert not contributions[candidates.features == 0].any()

    features, row = np.float64(candidates.features), candidates.pairs.row
    strength = np.sign(features) * np.log1p(np.abs(features) * scales)
    columns = np.column_stack([strength, candidates.context[:, 0]])
    means = np.array([columns[row == user].mean(0) for user in range(row.max() + 1)])
    assert_allclose(inputs, np.hstack([strength, means[row], candidates.context]), atol=1e-4)


@pytest.mark.parametrize("kind", ["random", "time"])
def test_the_embedding_of_a_large_log_trains_on_a_sample_of_users(logs, plus_runs, kind):
    result = recbole_kgil.run(**logs[kind], max_embedding_events=700)
    scorer = open_run(result.output_dir).load_serving_scorer()
    assert 30 < len(reload_model(result)[0].users) < 0.9 * len(scorer.data.users)
    assert scorer.get_vectors()[0][scorer.log.user_degree > 2].any(1).all()
    assert result.test["recall@20"] > 0.8 * plus_runs(kind).result.test["recall@20"]
    assert recbole_kgil.evaluate(result.output_dir)["test"] == result.test


def test_the_selected_reranker_weight_is_the_best_on_validation(logs, monkeypatch):
    monkeypatch.setattr(kgilplus, "MIN_WEIGHT_SELECTION_TARGETS", 1)
    monkeypatch.setattr(kgilplus, "RERANKER_WEIGHTS", (0.001, 1.0))
    selected = recbole_kgil.run(**logs["repeats"])
    scores = {
        weight: recbole_kgil.run(**logs["repeats"], reranker_weight=weight).valid["recall@20"]
        for weight in kgilplus.RERANKER_WEIGHTS
    }
    assert selected.valid["recall@20"] == max(scores.values()) > min(scores.values())
    assert selected.valid["recall@20"] == scores[selected.settled["reranker_weight"]]


def test_the_kg_helps_where_it_is_planted(trained, settings):
    without = recbole_kgil.run(**drop_inactive_options(settings, use_kg=False))
    assert trained.test["recall@20"] > 1.15 * without.test["recall@20"]


def test_useful_relations_get_more_relevance_than_useless_ones(trained):
    mean = recbole_kgil.audit(trained.output_dir).groupby("relation")["relevance"].mean()
    assert min(mean["useful_0"], mean["useful_1"]) > max(mean["useless_0"], mean["useless_1"]) + 0.1


def test_random_folds_partition_the_pairs_and_hide_some_users_and_items(trained):
    log = open_run(trained.output_dir).load_test_scorer().log
    folds = build_folds(log, 0.08, False, 0)
    assert len({fold.histories.user.tobytes() for fold in folds}) == len(folds) > 0
    for fold in folds:
        kept = to_dense(fold.log.by_user)[fold.histories.user]
        assert_array_equal(
            kept + to_dense(fold.targets), to_dense(log.by_user)[fold.histories.user]
        )
        assert ((fold.log.item_degree == 0) & (log.item_degree > 3)).sum() > 5
        assert fold.histories.is_cold_start.any()


@pytest.mark.parametrize("kind", ["time", "repeats"])
def test_a_temporal_fold_has_the_past_as_input_and_later_events_as_targets(plus_runs, kind):
    log = plus_runs(kind).load_validation_scorer().log
    events, folds = log.data.events, build_folds(log, 0.08, False, 0)
    for fold in folds:
        assert (
            len(fold.log.data.events)
            == (events.time <= fold.log.data.events.time[-1]).sum()
            < len(events)
        )
        later = events[events.time > fold.log.data.events.time[-1]]
        targets = fold.histories.user[fold.targets.row] << 32 | fold.targets.col
        assert np.isin(targets, later.pair_keys).all()
        assert np.isin(targets, fold.log.data.events.pair_keys).any() == (kind == "repeats")
    assert any((fold.log.user_degree[fold.histories.user] == 0).any() for fold in folds)


def test_a_next_item_fold_has_the_event_after_its_input_as_target(plus_runs):
    log = plus_runs("sequence").load_validation_scorer().log
    for fold in build_folds(log, 0.08, False, 0):
        whole, known = (
            each.build_histories(fold.histories.user).events for each in (log, fold.log)
        )
        assert (fold.targets.degree == 1).all()
        assert_array_equal(fold.targets.col, whole.col[whole.ptr[:-1] + known.degree])


def test_new_items_are_ranked_and_validation_can_select_their_offset(settings, tmp_path):
    source, directory = settings["data_path"] / "planted", tmp_path / "fresh"
    header, *rows = (source / "planted.inter").read_text().splitlines()
    directory.mkdir()
    for split, is_new in ("train", False), ("test", True):
        kept = [row for row in rows if row.endswith("7") == is_new]  # a tenth of the items
        (directory / f"fresh.{split}.inter").write_text("\n".join([header, *kept]))
    for suffix in "kg", "link":
        (directory / f"fresh.{suffix}").write_bytes((source / f"planted.{suffix}").read_bytes())
    settings = settings | {"dataset": "fresh", "data_path": tmp_path, "topk": [10]}
    default = recbole_kgil.run(**settings)
    selected = recbole_kgil.run(**settings, valid_holdout="items", valid_ratio=0.1)
    assert "new_item_offset" not in default.settled and default.valid["recall@10"] > 0.15
    assert selected.settled["new_item_offset"] > 0
    assert selected.test["recall@10"] > default.test["recall@10"] > 0.2

    run = open_run(selected.output_dir)
    valid = Holdout(KGILConfig(load_inputs(run.directory).options), run.splits, "valid")
    scores = [
        valid.evaluate_scorer(run.load_test_scorer().with_new_item_offset(each))
        for each in new_items.OFFSETS
    ]
    assert selected.valid["recall@10"] == pytest.approx(
        max(s["recall@10"] for s in scores), abs=1e-3
    )


@pytest.mark.parametrize("model", ["KGIL", "KGILPlus"])
def test_folding_in_validation_changes_the_test_alone(logs, model):
    settings = {key: value for key, value in logs["random"].items() if key != "shortlist_size"}
    result = recbole_kgil.run(**settings | {"model": model}, fold_in_valid=True)
    assert recbole_kgil.evaluate(result.output_dir) == {"valid": result.valid, "test": result.test}
    without = recbole_kgil.evaluate(result.output_dir, fold_in_valid=False)
    assert without["valid"] == result.valid and without["test"] != result.test


def test_channels_can_be_selected_and_an_invalid_one_is_rejected(logs):
    run = recbole_kgil.run(**logs["time"], channels="trends").output_dir
    assert open_run(run).load_serving_scorer().pipeline.heads["default"].extractors == ["trends"]
    for channels, cause in ("trend", "Did you mean trends"), ("trends", "does not apply"):
        with pytest.raises(OptionError, match=cause):
            recbole_kgil.run(**logs["random"], channels=channels)


def add_timestamps(text, suffix):
    if suffix != "inter":
        return text
    header, *rows = text.splitlines()
    rows = [f"{row}\t{at * 11 % len(rows)}" for at, row in enumerate(rows)]
    return "\n".join([f"{header}\ttimestamp:float", *rows])


EDGE_CASES = {
    "tiny": ({}, {}),
    "no_kg": (
        {"edit": lambda text, suffix: add_timestamps(text, suffix) if suffix == "inter" else None},
        {},
    ),
    "one_user": ({"pairs": [("u0", f"i{item}") for item in range(12)]}, {}),
    "one_triplet": ({"facts": [("e0", "r", "a")]}, {}),
    "no_validation": ({}, {"split": {"RS": [9, 0, 1]}}),
    "no_test": ({}, {"split": {"RS": [9, 1, 0]}}),
    "neither": ({}, {"split": {"RS": [1, 0, 0]}}),
}
ORDERS = {
    "random": {},
    "time": {"order": "TO", "group_by": "none"},
    "sequence": {"order": "TO", "group_by": "user"},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("edge", EDGE_CASES)
def test_degenerate_data_is_trained_served_and_explained(tmp_path, edge, order):
    tables, split = EDGE_CASES[edge]
    data = write_dataset(tmp_path, **{"pairs": PAIRS, "edit": add_timestamps} | tables)
    result = recbole_kgil.run("KGILPlus", **TINY | data, eval_args=ORDERS[order] | split)
    assert bool(result.valid) == (edge not in ("no_validation", "neither"))
    assert bool(result.test) == (edge not in ("no_test", "neither"))
    assert recbole_kgil.evaluate(result.output_dir) == {"valid": result.valid, "test": result.test}
    scorer = open_run(result.output_dir).load_serving_scorer()
    for user in 0, 1:
        history = scorer.build_histories(np.array([user]))
        scores, items = scorer.top_k(history, 3)
        explanation = scorer.explain_score(history, int(items[0, 0]))
        assert items.all() and explanation.exact and explanation.reason
        assert sum(path.value for path in explanation.paths) == pytest.approx(
            scores[0, 0], abs=1e-4
        )


def test_without_a_reranker_the_embedding_explains_the_score(trained):
    scorer = open_run(trained.output_dir).load_serving_scorer().without_pipeline()
    history = scorer.build_histories(np.array([1]))
    explanation = scorer.explain_score(history, 7)
    assert [path.part for path in explanation.paths] == ["embedding", "popularity"]
    assert sum(path.value for path in explanation.paths) == pytest.approx(
        compute_all_scores(scorer)[1, 7]
    )


def test_synthetic_data_depends_on_its_seed_alone(tmp_path):
    directories = [
        synthesize("s", tmp_path / name, seed=seed)
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    ]
    first, again, other = ((directory / "s.inter").read_bytes() for directory in directories)
    assert first == again != other
    report = recbole_kgil.check("s", data_path=tmp_path / "a")
    assert (report.users, report.triplets, report.relations) == (1000, 4000, 4)
