"""The last writes of a training run: its scorers, and then its result."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.logs import log_stage
from recbole_kgil.options.run import RunOptions
from recbole_kgil.resources import get_peak_memory_mb
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import build_serving_scorer
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.inputs import count_rows, encode_shared_snapshot, load_data_state
from recbole_kgil.store.result import Result
from recbole_kgil.store.scorers import save_scorer


class FitResult(NamedTuple):
    """What training gives, before any test row is read."""

    validation_scorer: Scorer  # has the training rows only
    test_scorer: Scorer  # under a global temporal split or fold_in_valid, the validation rows too
    validation_metrics: dict[str, float]
    best_epoch: int
    selected_hyperparameters: dict[str, float]
    seconds_before_resume: float = 0.0
    validation_target_count: int = 0  # that validation_metrics were measured on


def _has_every_row(snapshot: Snapshot, splits: SplitDataset) -> bool:
    """Return whether a snapshot of some of `splits` equals its serving snapshot."""
    return (
        len(snapshot.events) == len(splits.train) + len(splits.valid) + len(splits.test)
        and (len(snapshot.users), len(snapshot.items)) == (len(splits.users), len(splits.items))
        and splits.removed_items is None
        and splits.erasures is None
    )


def _save_scorers(directory: RunDirectory, fit: FitResult, splits: SplitDataset) -> None:
    """Write each distinct scorer, the serving scorer last, with references to the data file."""
    data_state = load_data_state(directory)

    def save_with_shared_rows(path: Path, scorer: Scorer, include_derived: bool = False) -> None:
        save_scorer(path, scorer, encode_shared_snapshot(scorer.data, data_state), include_derived)

    if fit.validation_scorer is not fit.test_scorer:
        save_with_shared_rows(directory.validation_scorer_path, fit.validation_scorer)
    serving_scorer = fit.test_scorer
    if not _has_every_row(fit.test_scorer.data, splits):
        save_with_shared_rows(directory.test_scorer_path, fit.test_scorer)
        serving_scorer = build_serving_scorer(fit.test_scorer, splits)
    save_with_shared_rows(directory.serving_scorer_path, serving_scorer, include_derived=True)


def finish_run(
    directory: RunDirectory,
    options: RunOptions,
    splits: SplitDataset,
    fit: FitResult,
    seconds: dict[str, float],
    *,
    counts: dict[str, int] | None = None,
    test_metrics: dict[str, float] = {},
    baselines: dict[str, dict[str, float]] = {},
    test_sample: dict[str, Any] | None = None,
) -> Result:
    """Write the scorers and result.json, which marks the run as finished; delete the checkpoint.

    Args:
        directory: The locked run directory, with its data file.
        options: The run's options.
        splits: The content of the data file.
        fit: The outcome of training.
        seconds: The duration of each earlier stage. "store" is added.
        counts: `Result.data`; by default `count_rows(splits)`.
        test_metrics: `Result.test`.
        baselines: `Result.baselines`.
        test_sample: `Result.test_sample`.

    Returns:
        The result that was written.
    """
    start = time.perf_counter()
    with log_stage("Storing the scorers"):
        _save_scorers(directory, fit, splits)
    seconds = seconds | {"store": time.perf_counter() - start}
    result = Result(
        model=options.model,
        dataset=options.dataset,
        seed=options.seed,
        protocol=options.protocol,
        data=counts or count_rows(splits),
        valid=fit.validation_metrics,
        test=dict(test_metrics),
        best_epoch=fit.best_epoch,
        settled=fit.selected_hyperparameters,
        seconds={stage: round(duration, 3) for stage, duration in seconds.items()},
        peak_memory_mb=get_peak_memory_mb(),
        output_dir=directory.path,
        baselines=dict(baselines),
        repeatable=fit.test_scorer.repeatable,
        test_sample=test_sample,
    )
    result.save(directory.result_path)
    directory.checkpoint_path.unlink(missing_ok=True)
    return result
