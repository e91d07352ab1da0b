"""Tests that every model must pass, for a model of your history to inherit. They need pytest."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
import torch
from recbole.data.interaction import Interaction

from recbole_kgil.api.evaluation import evaluate
from recbole_kgil.api.serving import recommend
from recbole_kgil.api.training import run
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.loading.rebuilding import load_model
from recbole_kgil.loading.runs import StoredRun, open_run
from recbole_kgil.models.module_ranker import compute_all_scores
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.registry import register_temporarily, resolve_options
from recbole_kgil.runs.fitting import fit_model
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.inputs import load_inputs
from recbole_kgil.store.result import Result

TOP_K = 10
METRIC = f"recall@{TOP_K}"
_DATA_SIZES = {"users": 200, "items": 100, "items_per_user": 24, "items_per_attribute": 10}
_COMMON_OPTIONS = {"topk": TOP_K, "use_gpu": False, "show_progress": False}


@cache
def _create_dataset(root: Path, **shape: Any) -> dict[str, Any]:
    """Write a synthetic data set once for all test classes, and return its options."""
    name = "-".join(["planted", *(f"{key}{value}" for key, value in shape.items())])
    synthesize(name, root, **_DATA_SIZES | {"useful_relations": 1} | shape)
    return {"dataset": name, "data_path": root}


def _get_random_states() -> tuple:
    numpy_state = [np.asarray(part).tolist() for part in np.random.get_state()]
    return random.getstate(), numpy_state, torch.get_rng_state().tolist()


class ModelContract:
    """Trains a model on small synthetic data, stores it, loads it and ranks with it.

    Attributes:
        model: A model's name, or a class. A class that is not registered yet is registered.
        options: Options for the run. Keep it short: the data has 200 users and 100 items.
        data: Keywords of `synthesize`, such as `{"days": 100}` for a log with times.
        gain: Its test recall must reach this multiple of Pop's.

    Example:
        >>> class TestMyModel(ModelContract):  # doctest: +SKIP
        ...     model = MyModel
        ...     options = {"epochs": 20, "learning_rate": 0.02, "embedding_size": 16}
    """

    model: ClassVar[str | type]
    options: ClassVar[dict[str, Any]] = {"epochs": 20}
    data: ClassVar[dict[str, Any]] = {}
    gain: ClassVar[float] = 1.2

    @pytest.fixture(scope="class")
    def settings(self, tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, Any]]:
        data = _create_dataset(tmp_path_factory.getbasetemp() / "contract-data", **self.data)
        with register_temporarily(self.model) as name:
            yield {"model": name, **data, **_COMMON_OPTIONS, **self.options}

    @pytest.fixture(scope="class")
    def result(self, settings: dict[str, Any], tmp_path_factory: pytest.TempPathFactory) -> Result:
        return run(**settings, output_dir=tmp_path_factory.mktemp("run"))

    @pytest.fixture(scope="class")
    def stored(self, result: Result) -> StoredRun:
        return open_run(result.output_dir)

    def test_it_learns_more_than_popularity(self, result: Result) -> None:
        """The data has both item popularity and user preferences."""
        _, splits, _ = load_inputs(RunDirectory(result.output_dir))
        shared = {"model": "Pop", "repeatable": splits.repeatable, **_COMMON_OPTIONS}
        config = KGILConfig(resolve_options((), shared))
        popular = Holdout(config, splits, "test").evaluate_scorer(
            fit_model(config, splits).test_scorer
        )
        gain = result.test[METRIC] / popular[METRIC]
        assert gain >= self.gain, f"{result.model} reaches {gain:.2f} times Pop's {METRIC}"

    def test_the_stored_run_gives_the_reported_metrics(self, result: Result) -> None:
        assert evaluate(result.output_dir) == {
            "valid": result.valid,
            "test": result.test,
        }

    def test_its_weights_alone_give_the_stored_scores(self, stored: StoredRun) -> None:
        """Any other state that training changes must therefore be a buffer."""
        options, splits, _ = load_inputs(stored.directory)
        model = load_model(stored.directory, KGILConfig(options), splits)
        users = torch.arange(1, 6)
        user, item = torch.cartesian_prod(users, torch.arange(splits.n_items)).T
        with torch.no_grad():
            all_scores = compute_all_scores(model, users, splits.n_items).float()
            pair_scores = model.predict(Interaction({model.USER_ID: user, model.ITEM_ID: item}))
        torch.testing.assert_close(
            pair_scores.view_as(all_scores).float(), all_scores, rtol=1e-4, atol=1e-4
        )
        if (scorer := stored.load_validation_scorer()).pipeline is None:
            scores = scorer.compute_scores(scorer.build_histories(users.numpy()))
            trained = np.flatnonzero(scorer.item_degree)
            np.testing.assert_allclose(
                scores[:, trained], all_scores[:, trained], rtol=1e-4, atol=1e-4
            )

    def test_lists_are_the_top_items_outside_the_history(self, stored: StoredRun) -> None:
        scorer, splits = stored.load_serving_scorer(), stored.splits
        users = np.arange(1, 21)
        histories = scorer.build_histories(users)
        best, lists = scorer.top_k(histories, TOP_K)
        scores = scorer.compute_scores(histories)[:, : len(splits.items)]
        scores[:, ~scorer.data.offered[: scores.shape[1]]] = -np.inf
        if not scorer.repeatable:
            for events in splits.train, splits.valid, splits.test:
                history = events[(events.user <= len(users)) & (events.item < scores.shape[1])]
                scores[history.user - 1, history.item] = -np.inf
        assert np.isfinite(best).all()
        assert all(len(set(items)) == TOP_K for items in lists.tolist())
        for expected in np.take_along_axis(scores, lists, 1), -np.sort(-scores)[:, :TOP_K]:
            np.testing.assert_allclose(best, expected, rtol=1e-4, atol=1e-4)

    def test_a_users_list_is_deterministic_and_independent_of_the_batch(
        self, stored: StoredRun
    ) -> None:
        scorer = stored.load_serving_scorer()
        together = scorer.build_histories(np.arange(1, 21))
        first, second = scorer.top_k(together, TOP_K), scorer.top_k(together, TOP_K)
        np.testing.assert_array_equal(first, second)
        alone = scorer.top_k(scorer.build_histories(np.array([7])), TOP_K)
        np.testing.assert_allclose(alone[0][0], first[0][6], rtol=1e-4, atol=1e-4)

    def test_recommend_preserves_the_global_random_state(self, stored: StoredRun) -> None:
        before, user = _get_random_states(), stored.splits.users[1]
        recommendations = recommend(stored.directory.path, [user], k=3)
        assert recommendations["rank"].tolist() == [1, 2, 3]
        assert _get_random_states() == before

    def test_one_seed_gives_one_model(self, stored: StoredRun) -> None:
        options, splits, _ = load_inputs(stored.directory, {"epochs": 1})
        splits = replace(splits, valid=splits.valid[:0], test=splits.test[:0])
        scores = []
        for _ in range(2):
            scorer = fit_model(KGILConfig(options), splits).validation_scorer
            scores.append(scorer.compute_scores(scorer.build_histories(np.arange(1, 6))))
        first, second = (each[:, 1 : splits.n_items] for each in scores)
        np.testing.assert_array_equal(first, second)
