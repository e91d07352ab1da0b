"""A whole hyperparameter search: the trials, then one test of the best configuration."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

from recbole_kgil.datasets.loading import LoadedDataset, load_data
from recbole_kgil.distributed.cluster import (
    LOCAL_ADDRESS,
    allocate_cluster_resources,
    connect_to_ray,
)
from recbole_kgil.distributed.jobs import Job, estimate_resources
from recbole_kgil.distributed.runner import Failure, pack_files, run_jobs, unpack_files
from recbole_kgil.errors import RunError, TrainingError
from recbole_kgil.evaluation.metrics import is_higher_better
from recbole_kgil.experiments.tune.digests import matches_digest
from recbole_kgil.experiments.tune.journal import (
    BEST_RUN_DIRECTORY,
    Journal,
    Search,
    Trial,
    select_best_trial,
)
from recbole_kgil.experiments.tune.objective import require_validation
from recbole_kgil.experiments.tune.request import TuneRequest
from recbole_kgil.experiments.tune.search_loop import SearchLoop
from recbole_kgil.experiments.tune.space import get_setting
from recbole_kgil.files import atomic_write
from recbole_kgil.options.listing import format_value
from recbole_kgil.runs.train import train_new_run
from recbole_kgil.serving.output import write_table
from recbole_kgil.store.directory import (
    RunDirectory,
    create_timestamped_directory,
    lock_directory,
    write_config,
)
from recbole_kgil.store.result import Result

logger = logging.getLogger(__name__)


def _write_trials(journal: Journal, metric: str, directory: Path) -> None:
    base_params = {name: get_setting(journal.settings, name) for name in journal.space}
    rows = [
        {"trial": number, "status": trial.status, f"valid_{metric}": trial.score}
        | {"last_epoch": trial.curve[-1][0] if trial.curve else 0, "seconds": trial.seconds}
        | {name: format_value(value) for name, value in (base_params | trial.params).items()}
        | {"error": trial.error}
        for number, trial in enumerate(journal.trials, 1)
    ]
    write_table([pd.DataFrame(rows)], directory / "trials.csv")


def _run_remaining_trials(request: TuneRequest, data: LoadedDataset, directory: Path) -> None:
    options, base, journal, _ = request
    metric = base.selection_metric
    loop = SearchLoop(
        journal.space,
        journal.budget,
        seed=base.seed,
        maximize=is_higher_better(metric),
        includes_base=journal.includes_base,
        completed=journal.trials,
    )

    def save_trial(trial: Trial) -> None:
        journal.trials.append(trial)
        journal.save_to(directory)
        _write_trials(journal, metric, directory)
        logger.log(
            logging.WARNING if trial.error else logging.INFO,
            "Trial %d of %d %s: %s; %s",
            len(journal.trials),
            journal.budget,
            trial.status,
            trial.error or f"valid {metric} {trial.score:.4f}",
            format_value(trial.params) if trial.params else "base configuration",
        )

    with connect_to_ray(options.ray_address):
        from recbole_kgil.experiments.tune.trials import run_trials

        resources = estimate_resources(base, data.splits)
        allocation = allocate_cluster_resources(options, resources, loop.remaining_trials)
        logger.info(
            "Running %d trials in %s, with concurrency=%d and threads=%d",
            loop.remaining_trials,
            directory,
            allocation.concurrency,
            allocation.threads,
        )
        run_trials(loop, Job.from_options(base), data, journal.grace_epochs, allocation, save_trial)


def _require_best_trial(request: TuneRequest, directory: Path) -> Trial:
    trials = request.journal.trials
    best = select_best_trial(trials, is_higher_better(request.run_options.selection_metric))
    if best is None:
        raise TrainingError(
            f"Every trial failed. The first error: {trials[0].error}"
            f" See {directory / 'trials.csv'}."
        )
    return best


def _train_and_pack_run(job: Job, data: LoadedDataset) -> dict[Path, bytes]:
    """Train and test `job` in a temporary run directory, and return that directory's files."""
    options = job.resolve_options()
    with tempfile.TemporaryDirectory(prefix="kgil") as path:
        run = RunDirectory(Path(path))
        write_config(run.config_path, options)
        train_new_run(options, run, data)
        return pack_files(run.path, run.path.rglob("*"))


def _test_best_trial(request: TuneRequest, data: LoadedDataset, directory: Path) -> None:
    best = _require_best_trial(request, directory)
    job = Job.from_options(request.run_options).with_settings(**best.params, threads=best.threads)
    options = job.resolve_options()
    comment = (
        "# The best configuration on validation. Pass it to --config_files to repeat the run.\n"
    )
    write_config(directory / "best.yaml", options, comment)
    logger.info("Retraining the best configuration, to test it")
    cluster = request.tune_options
    if cluster.ray_address == LOCAL_ADDRESS:
        cluster = cluster.model_copy(update={"ray_address": None})
    resources = estimate_resources(options, data.splits)
    ((_, files),) = run_jobs(_train_and_pack_run, [(job, data)], cluster, resources)
    if isinstance(files, Failure):
        raise TrainingError(
            f"Retraining the best configuration failed: {files.cause} Retry with"
            f" --resume={directory}."
        )
    with atomic_write(directory / BEST_RUN_DIRECTORY) as temporary:
        unpack_files(temporary, files)
        path = RunDirectory(temporary).result_path
        replace(Result.load(path), output_dir=directory / BEST_RUN_DIRECTORY).save(path)


def _load_search(request: TuneRequest, directory: Path) -> Search:
    result = Result.load(RunDirectory(directory / BEST_RUN_DIRECTORY).result_path)
    params = _require_best_trial(request, directory).params
    return Search(params, result, request.journal.trials, directory)


def run_search(request: TuneRequest) -> Search:
    """Run the remaining trials of `request`, then retrain and test the best configuration.

    Raises:
        OptionError: The validation split is empty.
        RunError: The data has changed since the search started, or the search has been tested.
        TrainingError: Every trial failed, or the final run failed.
    """
    base, journal = request.run_options, request.journal
    if request.finished_directory:
        return _load_search(request, request.finished_directory)
    data = load_data(base)
    logger.info("%s", data.description)
    require_validation(data)
    directory = base.output_dir or create_timestamped_directory(
        base.checkpoint_dir, f"tune-{base.model}-{base.dataset}"
    )
    if journal.data_digest and not matches_digest(journal.data_digest, base, data.splits):
        raise RunError(
            f"{data.directory} has changed since the search in {directory} read it, or is now"
            " split differently, so new trials would not be comparable. Start a new search."
        )
    result_path = RunDirectory(directory / BEST_RUN_DIRECTORY).result_path
    is_unfinished = len(journal.trials) < journal.budget
    if is_unfinished and result_path.exists():
        raise RunError(
            f"The search in {directory} has already tested its best configuration, so trials"
            " cannot be raised. Start a new search."
        )
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory):
        if is_unfinished:
            journal.data_digest = data.splits.digest
            journal.save_to(directory)
            _run_remaining_trials(request, data, directory)
        if not result_path.exists():
            _test_best_trial(request, data, directory)
    return _load_search(request, directory)
