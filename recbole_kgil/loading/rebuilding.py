"""A run's model from its stored weights, and the scorer of a run that has no scorer file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recbole.model.abstract_recommender import AbstractRecommender

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.errors import RunError
from recbole_kgil.loading.migration import attach_format_1_pipeline
from recbole_kgil.models.building import restore_model
from recbole_kgil.models.scorers import build_model_scorer
from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.resources import configure_compute
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import build_training_log
from recbole_kgil.store import tensors
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.inputs import load_inputs, translate_decode_errors


def _load_weights(directory: RunDirectory) -> dict[str, Any]:
    if not directory.model_path.exists():
        raise RunError(
            f"{directory.path} has no model yet. Continue it with --resume={directory.path}."
        )
    with translate_decode_errors(directory.model_path, "weights"):
        return dict(tensors.load_tensors(directory.model_path)["weights"])


def load_model(
    directory: RunDirectory, config: KGILConfig, splits: SplitDataset
) -> AbstractRecommender:
    """Return the run's model with the weights of its best validation epoch.

    Raises:
        RunError: The weights are missing, damaged or of another model.
    """
    return restore_model(config, splits, _load_weights(directory))


def _is_finished_format_1(directory: RunDirectory) -> bool:
    """Later formats write their scorers before the result."""
    return directory.result_path.exists() and not directory.serving_scorer_path.exists()


def rebuild_scorer(
    directory: RunDirectory, machine_options: Mapping[str, Any], is_test: bool
) -> Scorer:
    """Return a scorer built from the weights of a run that is unfinished or of format 1.

    Args:
        directory: The run directory.
        machine_options: Overrides of the stored threads, use_gpu, gpu_id and eval_batch_size.
        is_test: Build the test scorer, and not the validation scorer.

    Raises:
        RunError: The data file or the weights are missing or damaged.
    """
    options, splits, _ = load_inputs(directory, {"gpu_id": 0, **machine_options})
    if is_test and isinstance(options, KGILOptions) and options.fold_in_valid:
        splits = splits.merge_valid_into_train()
    weights = _load_weights(directory)
    log = build_training_log(splits, splits.repeatable, options.threads)
    if _is_finished_format_1(directory):
        log = replace(log, min_users=1)  # its lists must stay as they were
    with configure_compute(options.threads):
        model = restore_model(KGILConfig(options), splits, weights)
        scorer = build_model_scorer(model, options, log)
    if weights.get("paths.fitted"):
        with translate_decode_errors(directory.model_path, "KGILPlus's weights"):
            return attach_format_1_pipeline(scorer, weights, options)
    return scorer
