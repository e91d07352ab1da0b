"""Evaluation of a saved run on its own validation and test splits."""

from collections.abc import Mapping
from typing import Any

from recbole_kgil.errors import RunError
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.loading.runs import StoredRun
from recbole_kgil.options.run import MACHINE_OPTIONS
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.resources import configure_compute
from recbole_kgil.scoring.split_views import fold_in_validation
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.inputs import load_inputs
from recbole_kgil.store.source import check_source_unchanged


def evaluate_run(
    directory: RunDirectory, overrides: Mapping[str, Any], stored_data: bool
) -> dict[str, dict[str, float]]:
    """Return the metrics of all `test` users, and of the `valid` users that a run reports.

    Args:
        directory: A trained run.
        overrides: Ranking and machine options that replace the run's own.
        stored_data: Do not check that the run's source files are unchanged.

    Raises:
        OptionError: `fold_in_valid` is set for a model without incremental updates.
        RunError: The run is an update or is damaged, or its source files have changed.
    """
    if directory.is_update:
        raise RunError(
            f"{directory.path} came from an update, so it has no test split. Score it on rows"
            " that it has not seen, with --interactions=FILE."
        )
    options, splits, _ = load_inputs(directory, {"valid_metric": None, "gpu_id": 0, **overrides})
    if not stored_data:
        check_source_unchanged(directory)
    config = KGILConfig(options)
    machine_options = {key: getattr(options, key) for key in MACHINE_OPTIONS if key in overrides}
    run = StoredRun(directory.path, machine_options)
    with configure_compute(options.threads):
        validation_scorer, test_scorer = run.load_validation_scorer(), run.load_test_scorer()
        if "fold_in_valid" in overrides and not splits.task.has_global_cutoff:
            if not options.fold_in_valid:
                test_scorer = validation_scorer
            elif len(test_scorer.data.events) == len(splits.train):
                test_scorer = fold_in_validation(validation_scorer, splits)
        valid = Holdout(config, splits, "valid").select_reported_users()
        return {
            "valid": valid.evaluate_scorer(validation_scorer),
            "test": Holdout(config, splits, "test").evaluate_scorer(test_scorer),
        }


def compute_vector_metrics(run: StoredRun) -> dict[str, dict[str, float]] | None:
    """Return the test metrics of the `whole_model` and of its `vectors_alone`.

    An updated run has no test split, and gives None.
    """
    if run.is_update:
        return None
    options, splits, _ = load_inputs(run.directory, {"use_gpu": False})
    test = Holdout(KGILConfig(options), splits, "test").select_reported_users()
    scorer = run.load_test_scorer()
    return {
        "whole_model": test.evaluate_scorer(scorer),
        "vectors_alone": test.evaluate_scorer(scorer.without_pipeline()),
    }
