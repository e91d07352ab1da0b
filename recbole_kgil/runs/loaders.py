"""A stored run as RecBole's config, model, dataset and data loaders."""

from pathlib import Path
from typing import Any, NamedTuple

from recbole.model.abstract_recommender import AbstractRecommender

from recbole_kgil.errors import RunError
from recbole_kgil.loading.rebuilding import load_model
from recbole_kgil.loading.runs import open_run
from recbole_kgil.models.attached import ScorerBackedModel
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.recbole.loaders import build_loaders
from recbole_kgil.store.inputs import load_inputs


class RecBoleObjects(NamedTuple):
    config: KGILConfig
    model: AbstractRecommender
    dataset: KGDataset
    train_data: Any
    valid_data: Any
    test_data: Any


def load_recbole_objects(path: Path) -> RecBoleObjects:
    """Return the RecBole objects of the trained run at `path`.

    Raises:
        RunError: `path` is not the directory of a trained run, or a file in it is damaged.
    """
    if path.is_file():
        raise RunError(
            f"{path} is a file. Pass a run directory: RecBole's checkpoints are pickles, and are"
            " not opened."
        )
    run = open_run(path)
    options, splits, _ = load_inputs(run.directory, {"gpu_id": 0})
    model = load_model(run.directory, KGILConfig(options), splits)
    config = KGILConfig(options)
    if isinstance(model, ScorerBackedModel):
        model.requires_grad_()  # a script may train it further
        model.attach_scorer(
            run.load_test_scorer() if config["fold_in_valid"] else run.load_validation_scorer()
        )
    return RecBoleObjects(config, model, *build_loaders(config, splits))
