"""Measurements that rank all items for many users."""

from functools import partial
from pathlib import Path

import numpy as np
from harness import ModelSetup, measure_time
from recbole.data.dataloader import FullSortEvalDataLoader
from recbole.sampler import Sampler
from recbole.trainer import Trainer
from scipy.sparse import csr_matrix

import recbole_kgil
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.recbole import compat
from recbole_kgil.scoring.split_views import build_training_log

SHORT_RUN_OPTIONS = {"epochs": 5, "temperature": 0.1, "popularity": 0.6}


def measure_evaluation(settings):
    setup = ModelSetup(settings)
    holdout = Holdout(setup.config, setup.splits, "test")
    log = build_training_log(setup.splits, False)
    vectors = setup.model.eval().get_vectors()
    return measure_time(
        lambda: holdout.compute_metrics(holdout.rank_items_by_vectors(vectors, log)), 2, 5
    )


def measure_stock_evaluation(settings):
    """Return the best time of several batch sizes. RecBole's default is one user per batch."""
    setup = ModelSetup(settings)
    config, splits = setup.config, setup.dataset.build()
    config["checkpoint_dir"], measurements = setup.scratch.name, []
    sampler = Sampler(["train", "valid", "test"], splits).set_phase("test")
    with compat.disable_tensorboard():
        trainer = Trainer(config, setup.model)
    for users in 64, 256, 1024:
        config["eval_batch_size"] = users * setup.splits.n_items
        loader = FullSortEvalDataLoader(config, splits[2], sampler)
        with compat.patch_removed_attributes():
            evaluate = partial(trainer.evaluate, loader, load_best_model=False)
            measurements.append(measure_time(evaluate, 0, 1))
    return min(measurements, key=lambda measurement: measurement[0])


def _load_short_run(settings):
    directory = Path(settings["checkpoint_dir"], f"short-{settings['dataset']}")
    if not directory.exists():
        recbole_kgil.run(**settings | SHORT_RUN_OPTIONS, output_dir=directory)
    return recbole_kgil.load(directory)


def measure_top_20(settings):
    run = _load_short_run(settings)
    seconds, table = measure_time(lambda: run.recommend(k=20), 1, 5)
    return seconds, {"mean_score": float(table["score"].mean())}


def measure_implicit_top_20(settings):
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    scorer = _load_short_run(settings).get_handler().scorer
    (users, items, bias), by_user = scorer.get_vectors(), scorer.log.by_user
    interactions = csr_matrix(
        (by_user.weight, by_user.col, by_user.ptr), (by_user.n_rows, by_user.n_cols)
    )
    with threadpool_limits(1, "blas"):  # implicit's documented setting
        peer = AlternatingLeastSquares(users.shape[1] + 1)
        peer.user_factors = np.column_stack([users, np.ones(len(users))]).astype(np.float32)
        peer.item_factors = np.column_stack([items, bias]).astype(np.float32)
        user_indices = np.arange(1, len(users))
        seconds, (_, scores) = measure_time(
            lambda: peer.recommend(user_indices, interactions[1:], 20, True, [0]), 1, 5
        )
    return seconds, {"mean_score": float(scores.mean())}
