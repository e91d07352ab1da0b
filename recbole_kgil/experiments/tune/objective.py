"""The objective of a search: train one configuration, and score it on validation."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from typing_extensions import TypedDict

from recbole_kgil.datasets.loading import LoadedDataset
from recbole_kgil.distributed.jobs import Job
from recbole_kgil.distributed.runner import Failure
from recbole_kgil.errors import OptionError
from recbole_kgil.experiments.tune.journal import Trial
from recbole_kgil.runs.fitting import fit_model


class TrialOutcome(TypedDict):
    """The validation score and duration of a trial. A study stores it under these keys."""

    score: float
    seconds: float


def require_validation(data: LoadedDataset) -> None:
    """Raise `OptionError` if `data` has an empty validation split."""
    if not len(data.splits.valid):
        raise OptionError(
            "Hyperparameters are selected on validation, but the validation split is empty. Give"
            " it a share in eval_args, or set valid_ratio."
        )


def drop_test_split(data: LoadedDataset) -> LoadedDataset:
    """Return `data` with an empty test split, so that no trial can read a test pair."""
    return data._replace(splits=replace(data.splits, test=data.splits.test[:0]))


def run_trial(
    job: Job, data: LoadedDataset, on_validation: Callable[[int, float], None] | None = None
) -> TrialOutcome:
    """Train `job` on `data`. `on_validation` receives the epoch and score of each validation."""
    start = time.perf_counter()
    config = job.build_config(data.splits)
    metrics = fit_model(config, data.splits, None, on_validation).validation_metrics
    score = metrics[config.options.selection_metric]
    return {"score": score, "seconds": round(time.perf_counter() - start, 2)}


def build_trial(
    params: dict[str, Any],
    outcome: TrialOutcome | Failure,
    curve: list[tuple[int, float]] = [],
    threads: int = 0,
    is_pruned: bool = False,
) -> Trial:
    """Return the `Trial` that records `outcome` for `params`."""
    if isinstance(outcome, Failure):
        return Trial(params, "failed", None, list(curve), 0.0, threads, outcome.cause)
    score, seconds = outcome["score"], outcome["seconds"]
    return Trial(
        params, "pruned" if is_pruned else "finished", score, list(curve), seconds, threads
    )
