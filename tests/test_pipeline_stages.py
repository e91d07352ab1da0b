"""Replacing each stage of KGILPlus with one small class, and the stages' typed options."""

import re
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
import pytest
from helpers import ROOT, compute_all_scores, to_dense
from numpy.testing import assert_allclose, assert_array_equal

import recbole_kgil
from recbole_kgil.errors import OptionError, RunError
from recbole_kgil.loading.runs import open_run
from recbole_kgil.scoring.channel import CHANNELS, Channel, register_channel
from recbole_kgil.scoring.reranker import RERANKERS, Reranker, register_reranker
from recbole_kgil.scoring.retriever import RETRIEVERS, Retriever, register_retriever
from recbole_kgil.scoring.stored import SHARED_FIELDS


@dataclass(frozen=True, eq=False)
class EvenItems(Retriever):
    name: ClassVar[str] = "even_items"

    def candidates(self, profile, size):
        return [np.tile(np.arange(0, self.log.n_items, 2), (len(profile), 1))]


@dataclass(frozen=True, eq=False)
class DegreeDifference(Channel):
    """The item's degree minus the mean degree in training, which updates do not change."""

    name: ClassVar[str] = "degree_difference"
    description: ClassVar[str] = "the item's degree"

    mean_degree: float

    @classmethod
    def fit(cls, log, embedding, settings):
        return cls(log, embedding, settings, float(log.item_degree.mean()))

    def update(self, log, embedding):
        return type(self)(log, embedding, self.settings, self.mean_degree)

    def features(self, profile, candidates):
        return self.log.item_degree[candidates.col, None] - self.mean_degree


@dataclass(frozen=True, eq=False)
class RidgeRegression(Reranker):
    name: ClassVar[str] = "ridge"

    weights: np.ndarray

    @classmethod
    def fit(cls, examples, setup):
        blocks = list(examples)
        features = np.vstack([block.candidates.features for block in blocks]) * setup.feature_scales
        labels = np.concatenate([block.labels for block in blocks])
        gram = features.T @ features + 100 * np.eye(features.shape[1])
        return cls(np.linalg.solve(gram, features.T @ (100 * labels)) * setup.feature_scales)

    def compute_contributions(self, candidates):
        return np.zeros_like(candidates.base), candidates.features * self.weights


@pytest.fixture(autouse=True)
def restore_registries():
    registries = CHANNELS, RETRIEVERS, RERANKERS
    originals = [dict(registry) for registry in registries]
    yield
    for registry, original in zip(registries, originals, strict=True):
        registry.clear()
        registry.update(original)


def train_and_check(settings):
    """Train and reload a run, check its lists and explanations, and return it."""
    run = open_run(recbole_kgil.run(**settings).output_dir)
    scorer, path = run.load_serving_scorer(), run.directory.path
    user, scores = scorer.data.users[1], compute_all_scores(scorer)[1]
    is_eligible = scorer.data.offered & (to_dense(scorer.log.all_user_histories.excluded)[1] == 0)
    top = recbole_kgil.recommend(path, user, k=100, reasons=True)
    assert_allclose(top["score"], np.sort(scores[is_eligible])[::-1][:100], atol=1e-4)
    for row in top.iloc[::33].itertuples():
        explanation = recbole_kgil.explain(path, user, row.item, top=999)
        assert explanation["value"].sum() == pytest.approx(row.score, abs=1e-3) and row.reason
    return run


def test_a_retriever_can_be_replaced(logs):
    register_retriever(EvenItems)
    run = train_and_check(logs["time"] | {"retrievers": ["even_items"]})
    scorer = run.load_serving_scorer()
    candidates, _ = scorer.score_candidates(scorer.build_histories(np.array([1])), 1)
    assert_array_equal(candidates.col, np.arange(2, scorer.log.n_items, 2))


def test_a_signed_feature_can_be_added_and_is_fitted_only_once(logs):
    register_channel(DegreeDifference)
    run = train_and_check(logs["time"])
    scorer, trained = run.load_serving_scorer(), run.load_validation_scorer()
    history, items = scorer.build_histories(np.array([1])), np.arange(scorer.log.n_items)
    part = scorer.score_parts(history, items)["degree_difference"]
    assert part.min() < 0 < part.max()
    channel = scorer.pipeline.components["degree_difference"]
    assert channel.mean_degree == trained.item_degree.mean() != scorer.item_degree.mean()
    del CHANNELS["degree_difference"]
    with pytest.raises(RunError, match="channel degree_difference"):
        open_run(run.directory.path).load_serving_scorer()


def test_the_reranker_can_be_replaced(logs):
    register_reranker(RidgeRegression)
    run = train_and_check(logs["time"] | {"reranker": "ridge"})
    reranker = run.load_serving_scorer().pipeline.heads["default"].reranker
    assert isinstance(reranker, RidgeRegression) and reranker.weights.min() < 0


def test_the_documented_channel_runs_as_written(logs):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/kgilplus.md").read_text(), re.S)
    exec(example[1], {"__name__": __name__})
    scorer = train_and_check(logs["random"]).load_serving_scorer()
    assert "many_facts" in scorer.pipeline.heads["default"].extractors


def test_channel_options_reach_channels_and_the_reranker(logs):
    options = {"similar_items": {"neighbours": 3}, "gated": {"hidden_size": 6}}
    run = recbole_kgil.run(**logs["time"], channels="similar_items", channel_options=options)
    pipeline = open_run(run.output_dir).load_serving_scorer().pipeline
    assert pipeline.components["similar_items"].cosines.degree.max() == 3
    assert len(pipeline.heads["default"].reranker.gates[0][1]) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channel_options": {"similar_items": {"neighbors": 3}}}, "neighbours"),
        ({"channel_options": {"similar_items": {"neighbours": 0}}}, "similar_items: neighbours"),
        ({"channel_options": {"gated": {"hidden_size": "wide"}}}, "gated: hidden_size"),
        ({"channel_options": {"repeats": {}}}, "uses no repeats"),
        ({"retrievers": "embeding"}, "Did you mean embedding"),
        ({"reranker": "trees"}, "trees is not registered"),
    ],
)
def test_invalid_stage_options_are_rejected(logs, options, message):
    with pytest.raises(OptionError, match=message):
        recbole_kgil.run(**logs["time"] | options)


def test_built_in_stages_declare_a_storage_key_for_every_field():
    for stage in *CHANNELS.values(), *RETRIEVERS.values(), *RERANKERS.values():
        assert all(field.metadata or field.name in SHARED_FIELDS for field in fields(stage)), stage
