"""Training a run: from its options and data to its result, anew or from a checkpoint."""

import json
import logging
import time
from collections.abc import Mapping
from typing import Any

from recbole_kgil.datasets.loading import LoadedDataset, load_data
from recbole_kgil.errors import OptionError
from recbole_kgil.evaluation.rules import HoldoutReport, evaluate_test_split
from recbole_kgil.files import write_text
from recbole_kgil.logs import log_stage, log_to_console, log_to_file
from recbole_kgil.models.building import check_available_memory, translate_recbole_errors
from recbole_kgil.options.run import MACHINE_OPTIONS, PATH_OPTIONS, RunOptions
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.registry import resolve_options
from recbole_kgil.resources import configure_compute, release_freed_pages
from recbole_kgil.runs.fitting import fit_model
from recbole_kgil.store.directory import RunDirectory, lock_directory, write_config
from recbole_kgil.store.finishing import finish_run
from recbole_kgil.store.inputs import RunInputs, load_inputs, save_inputs
from recbole_kgil.store.result import Result
from recbole_kgil.store.source import check_source_unchanged, checksum_source, save_source

logger = logging.getLogger(__name__)


def train_new_run(
    options: RunOptions, directory: RunDirectory, data: LoadedDataset | None = None
) -> Result:
    """Store the data in `directory`, and then train, test and store the model.

    Args:
        options: The run's options.
        directory: A locked directory with the run's config.yaml.
        data: The split data; by default it is read from the files that `options` name.

    Raises:
        KGILError: The data or the options are unusable, or training fails.
    """
    start = time.perf_counter()
    with log_to_file(directory.log_path):
        if data is None:
            with log_stage("Reading the data"):
                data = load_data(options)
                save_source(directory, checksum_source(data.directory))
        logger.info("%s", data.description)
        options = options.with_repeatable(data.splits.repeatable)
        write_config(directory.config_path, options)
        check_available_memory(KGILConfig(options), data.splits)
        if data.conversion is not None:
            write_text(directory.conversion_path, json.dumps(data.conversion, indent=2))
        save_inputs(directory, options, data.splits, data.counts)
        return train_on_inputs(RunInputs(options, data.splits, data.counts), directory, start)


def _resolve_resume_options(
    directory: RunDirectory, stored: RunOptions, overrides: Mapping[str, Any]
) -> RunOptions:
    options = resolve_options((), stored.dump_settings() | dict(overrides))
    if options.repeatable is None and stored.repeatable is not None:
        options = options.with_repeatable(stored.repeatable)
    for name, value in options:
        if value != getattr(stored, name, None) and name not in MACHINE_OPTIONS + PATH_OPTIONS:
            raise OptionError(
                f"{directory.path} was started with {name}={getattr(stored, name, None)}, which"
                " resuming cannot change. Omit it, or start a new run."
            )
    return options


def resume_run(directory: RunDirectory, overrides: Mapping[str, Any], stored_data: bool) -> Result:
    """Finish an interrupted run, or return the result of a finished one.

    Args:
        directory: The run directory.
        overrides: Option values. Only machine and path options may differ from the stored ones.
        stored_data: Skip the check that the source files are unchanged.

    Raises:
        OptionError: An override changes another option.
        RunError: The run is locked or damaged, or a source file has changed.
    """
    start = time.perf_counter()
    later_files = directory.data_path, directory.model_path, directory.serving_scorer_path
    if directory.config_path.exists() and not any(path.exists() for path in later_files):
        stored = resolve_options(directory.config_path)
        options = _resolve_resume_options(directory, stored, overrides)
        with lock_directory(directory.path), log_to_console(options.show_progress):
            return train_new_run(options, directory)
    inputs = load_inputs(directory)
    options = _resolve_resume_options(directory, inputs.options, overrides)
    if not stored_data:
        check_source_unchanged(directory)
    if directory.result_path.exists():
        return Result.load(directory.result_path)
    with (
        lock_directory(directory.path),
        log_to_console(options.show_progress),
        log_to_file(directory.log_path),
    ):
        write_config(directory.config_path, options)
        return train_on_inputs(inputs._replace(options=options), directory, start)


def _describe_test_sample(report: HoldoutReport) -> dict[str, Any] | None:
    if report.counts["scored_users"] == report.counts["users"]:
        return None
    return {
        "users": report.counts["scored_users"],
        "total_users": report.counts["users"],
        "total_targets": report.counts["targets"],
        "intervals": report.intervals,
    }


def train_on_inputs(inputs: RunInputs, directory: RunDirectory, start: float) -> Result:
    """Train, test and store the model of a run whose data file exists.

    Args:
        inputs: The content of the data file.
        directory: The locked run directory.
        start: The value of `time.perf_counter()` before the data was read.
    """
    (options, splits, counts), load_end = inputs, time.perf_counter()
    config = KGILConfig(options)
    logger.info(
        "Training %s on %s (%s training pairs) in %s",
        options.model,
        config["device"],
        f"{counts['train']:,}",
        directory.path,
    )
    with log_stage("Training"):
        fit = fit_model(config, splits, directory)
    train_end = time.perf_counter()
    release_freed_pages()
    with log_stage("Testing"), configure_compute(options.threads), translate_recbole_errors(config):
        report = evaluate_test_split(config, splits, fit.validation_scorer, fit.test_scorer)
    seconds = {
        "load": load_end - start,
        "train": train_end - load_end + fit.seconds_before_resume,
        "evaluate": time.perf_counter() - train_end,
    }
    return finish_run(
        directory,
        options,
        splits,
        fit,
        seconds,
        counts=counts
        | {"valid": fit.validation_target_count, "test": report.counts["scored_targets"]},
        test_metrics=report.metrics,
        baselines=report.baselines,
        test_sample=_describe_test_sample(report),
    )
