"""KGIL's training loop, its samplers and its reproducibility."""

import json
import logging
import re

import numpy as np
import pytest
import torch
from helpers import (
    PAIRS,
    ROOT,
    TINY,
    build_untrained_model,
    drop_inactive_options,
    have_equal_weights,
    load_run_weights,
    reload_model,
    write_dataset,
)
from recbole.data.dataloader import TrainDataLoader
from recbole.data.interaction import Interaction
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recbole_kgil
from recbole_kgil.errors import TrainingError
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.scoring.split_views import build_training_log
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.training.kgil import KGILTrainer
from recbole_kgil.training.sampling import TrainSampler, build_training_loader

PAPER = ROOT / "properties" / "kgil_paper.yaml"
CHANCE = 20 / 400


def build_trainer(planted, tmp_path, **changes):
    model, config, dataset, splits = build_untrained_model(planted, **changes)
    return (
        KGILTrainer(config, model, RunDirectory(tmp_path)),
        build_training_loader(config, dataset),
        splits,
    )


def find_changed_parameters(model, action):
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    action()
    return {name for name, now in model.named_parameters() if not torch.equal(now, before[name])}


def list_generator_parameters(model):
    return {f"generators.{name}" for name, _ in model.generators.named_parameters()}


def test_a_generator_step_raises_the_variance_and_moves_only_generators(planted, tmp_path):
    trainer, _, _ = build_trainer(planted, tmp_path, generator_learning_rate=1e-3)
    model, scores = trainer.model, trainer.model.triplet_scores.clone()
    torch.manual_seed(1)
    before = model.evaluate_generators().item()
    torch.manual_seed(1)
    assert find_changed_parameters(model, trainer.update_generators) == list_generator_parameters(
        model
    )
    torch.manual_seed(1)
    assert model.evaluate_generators().item() > before
    assert not torch.equal(model.triplet_scores, scores)


def test_model_steps_move_everything_else_and_generators_wait_for_step_t(planted, tmp_path):
    trainer, loader, _ = build_trainer(planted, tmp_path, generator_interval=3, inv_interval=1)
    model = trainer.model
    moves = [
        find_changed_parameters(model, lambda: trainer.train_step(next(iter(loader))))
        for _ in range(6)
    ]
    all_names = {name for name, _ in model.named_parameters()}
    assert [bool(moved & list_generator_parameters(model)) for moved in moves] == [
        False,
        False,
        True,
    ] * 2
    assert moves[1] == all_names - list_generator_parameters(model)


@pytest.mark.parametrize("model", ["KGIL", "KGILPlus"])
def test_one_seed_gives_one_result(planted, model):
    settings = drop_inactive_options(planted, model=model, epochs=3)
    first, second = (recbole_kgil.run(**settings) for _ in range(2))
    assert first.output_dir != second.output_dir
    assert (first.valid, first.test) == (second.valid, second.test)
    assert have_equal_weights(first.output_dir, second.output_dir)
    assert first.test["recall@20"] > 4 * CHANCE
    assert recbole_kgil.run(**settings, seed=1).test != first.test


@pytest.mark.parametrize(
    ("model", "files"), [("KGIL", []), ("KGIL", [PAPER]), ("KGILPlus", [])], ids=str
)
def test_the_test_file_changes_no_weight(tmp_path, model, files):
    unseen = sorted({(u, i) for u, _ in PAIRS for _, i in PAIRS} - set(PAIRS))
    results = []
    for name, test in ("a", unseen[:9]), ("b", unseen[-20:]):
        data = write_dataset(tmp_path, name, train=PAIRS, test=test)
        settings = TINY | data | {"model": model, "temperature": None, "generator_interval": 1}
        settings = drop_inactive_options(settings, **({"loss": "bpr"} if files else {}))
        results.append(recbole_kgil.run(config_files=files, **settings))
    assert results[0].test != results[1].test
    assert have_equal_weights(results[0].output_dir, results[1].output_dir)


def test_users_and_items_that_only_the_test_file_has_change_no_weight(tmp_path):
    runs = []
    for name, test in ("a", [("u0", "i2")]), ("b", [("new_user", "i1"), ("u1", "new_item")]):
        data = write_dataset(tmp_path, name, train=PAIRS, test=test)
        runs.append(load_run_weights(recbole_kgil.run(**TINY | data, popularity=0.5).output_dir))
    torch.testing.assert_close(runs[0]["users"], runs[1]["users"][:-1], atol=1e-3, rtol=0)
    assert not runs[1]["users"][-1].any()


def test_the_paper_recipe_learns_on_recboles_loader(planted):
    settings = drop_inactive_options(
        planted, loss="bpr", train_batch_size=512, epochs=30, learning_rate=0.02, eval_step=10
    )
    result = recbole_kgil.run(config_files=PAPER, **settings)
    assert result.test["recall@20"] > 3 * CHANCE
    _, config, dataset, _ = build_untrained_model(planted, loss="bpr")
    assert type(build_training_loader(config, dataset)) is TrainDataLoader


def test_training_stops_early_and_restores_the_best_weights(planted, tmp_path, monkeypatch):
    changes = {"epochs": 50, "eval_step": 1, "stopping_step": 2, "popularity": 0.5}
    trainer, _, splits = build_trainer(planted, tmp_path, **changes)
    script, snapshots = iter([0.1, 0.3, 0.30001, 0.2, 0.3, 0.1, 0.9]), []

    def compute_metrics(*_):
        snapshots.append(trainer.model.users.detach().clone())
        return {"recall@20": next(script)}

    monkeypatch.setattr(trainer, "compute_metrics", compute_metrics)
    trainer.train_on_splits(splits)
    assert (trainer.progress.best_epoch, trainer.progress.epoch) == (3, 6)
    assert torch.equal(trainer.model.users, snapshots[2]) and not torch.equal(
        snapshots[2], snapshots[5]
    )
    assert torch.equal(load_run_weights(tmp_path)["users"], snapshots[2])


def test_a_nan_loss_stops_the_run(planted, tmp_path):
    trainer, _, splits = build_trainer(planted, tmp_path)
    trainer.model.users.data[3] = torch.nan
    with (
        torch.autograd.set_detect_anomaly(False),
        pytest.raises(TrainingError, match="ranking loss became nan in epoch 1"),
    ):
        trainer.train_on_splits(splits)


def test_a_nan_score_stops_the_run(planted, tmp_path):
    trainer, _, splits = build_trainer(planted, tmp_path)
    trainer.model.entities.data[3] = torch.nan
    with pytest.raises(TrainingError, match="NaN"):
        trainer.compute_metrics(
            build_training_log(splits, False), Holdout(trainer.config, splits, "valid")
        )


def test_loss_terms_reach_the_log_and_tensorboard(planted):
    run = recbole_kgil.run(**planted).output_dir
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    log = (run / "run.log").read_text()
    assert re.search(r"masks: kept_1 0\.\d+, spread_1 0\.\d+, .* spread_3 0\.\d+", log)
    for part in "ranking", "kg_invariance", "interaction_invariance", "variance":
        epochs = range(1, 13, 1 if part == "ranking" else 4)
        assert [event.step for event in events.Scalars(f"loss/{part}")] == list(epochs)
        assert f"{part} {events.Scalars(f'loss/{part}')[0].value:.4g}" in log
    assert [event.step for event in events.Scalars("loss/generator_variance")] == [4, 8, 12]
    assert not logging.getLogger("recbole_kgil").handlers


def test_selected_values_are_reported_stored_and_never_override_the_user(planted):
    result = recbole_kgil.run(**planted | {"temperature": None, "epochs": 1})
    recipe = reload_model(result)[0].recipe
    assert result.settled == {k: getattr(recipe, k).item() for k in ("temperature", "popularity")}
    fixed = recbole_kgil.run(**planted | {"temperature": 0.33, "popularity": 0.25, "epochs": 1})
    assert json.loads((fixed.output_dir / "result.json").read_text())["settled"] == {}
    assert load_run_weights(fixed.output_dir)["recipe.popularity"] == 0.25


def test_negatives_follow_the_training_split_alone(tmp_path):
    data = write_dataset(tmp_path, train=PAIRS, valid=[("u0", "late")], test=[("u1", "later")])
    _, _, dataset, splits = build_untrained_model(TINY | data)
    np.random.seed(0)
    degree = np.bincount(splits.train.pairs[:, 1], minlength=splits.n_items)
    for distribution, weight in ("popularity", degree**0.5), ("uniform", degree > 0):
        drawn = TrainSampler(dataset, distribution, 0.5).sampling(200_000)
        share = np.bincount(drawn, minlength=len(degree)) / len(drawn)
        np.testing.assert_allclose(share, weight / weight.sum(), rtol=0.05)
    users = np.tile(splits.train.pairs[:, 0], 20)
    negatives = TrainSampler(dataset).sample_by_user_ids(users, None, 1).tolist()
    assert not set(zip(users, negatives, strict=True)) & set(map(tuple, splits.train.pairs))


def test_scores_never_come_from_stale_vectors(planted):
    model = build_untrained_model(planted)[0].eval()
    batch = Interaction({"user_id": torch.tensor([1, 2])})
    first = model.full_sort_predict(batch)
    assert torch.equal(first, model.train().full_sort_predict(batch)) and model.training
    model.eval().full_sort_predict(batch)
    model.load_state_dict(build_untrained_model(planted, initializer="xavier")[0].state_dict())
    assert not torch.allclose(first, model.full_sort_predict(batch))
