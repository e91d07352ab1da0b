"""Retraining: a new run from the options and the rows of a stored one."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.task import Task
from recbole_kgil.datasets.loading import load_snapshot
from recbole_kgil.errors import OptionError, RunError
from recbole_kgil.files import atomic_write
from recbole_kgil.loading.runs import StoredRun, open_run, write_inherited_records
from recbole_kgil.logs import log_to_console, log_to_file
from recbole_kgil.models.building import check_available_memory
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.resolve import merge_layers, reject_inactive_options
from recbole_kgil.options.run import RunOptions
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.runs.train import train_on_inputs
from recbole_kgil.store.directory import (
    RunDirectory,
    check_path_unused,
    lock_directory,
    write_config,
)
from recbole_kgil.store.inputs import RunInputs, resolve_stored_options, save_inputs
from recbole_kgil.store.result import Result

# These chose the run's rows and its task, which retraining takes as they are stored.
_FIXED_OPTIONS = {"model", "checkpoint_dir", *DataOptions.model_fields} - {"seed", "repeatable"}

logger = logging.getLogger(__name__)


def _load_rows(run: StoredRun) -> tuple[Snapshot, Task, bool]:
    """Return all rows of `run`, its task, and whether items are repeatable."""
    if run.is_update:
        scorer = run.load_serving_scorer()
        return scorer.data, scorer.log.task, scorer.repeatable
    # Not the serving scorer's rows: a model without incremental update has no held-out positives.
    return run.splits.build_serving_snapshot(), run.splits.task, run.splits.repeatable


def _apply_overrides(stored: RunOptions, overrides: Mapping[str, Any]) -> RunOptions:
    settings = stored.dump_settings()
    options = resolve_stored_options(merge_layers([settings, overrides]))
    for name in sorted(_FIXED_OPTIONS):
        if (value := getattr(stored, name)) != getattr(options, name):
            raise OptionError(
                f"retrain keeps the run's {name}={value}. Omit it, or train a new run."
            )
    # The middle layer exempts the stored values: only an override must have an effect.
    causes = dict.fromkeys(options.find_inactive_options().values())
    reject_inactive_options(options, [settings, causes, overrides])
    return options


def retrain_run(path: Path, output_directory: Path, overrides: Mapping[str, Any]) -> Result:
    """Split the rows of the run at `path` anew, and train on them in `output_directory`.

    Args:
        path: A finished run of any format, trained or updated.
        output_directory: The new run directory.
        overrides: Option values that replace the run's.

    Raises:
        RunError: The run is unfinished or damaged, or `output_directory` has content.
        OptionError: An override is invalid, or changes the model or the selection of rows.
    """
    start, run = time.perf_counter(), open_run(path.resolve())  # a link may be repointed meanwhile
    check_path_unused(output_directory)
    if output_directory.resolve().is_relative_to(run.directory.path):
        raise OptionError(f"output_dir={output_directory} is inside {path}. Choose one beside it.")
    if not run.is_finished and run.directory.config_path.exists():
        raise RunError(f"{path} is unfinished. Finish it with --resume={path}, and then retrain.")
    snapshot, task, repeatable = _load_rows(run)
    options = _apply_overrides(run.load_options().with_repeatable(repeatable), overrides)
    data = load_snapshot(snapshot, task.key, options, run.conversion, path)
    inputs = RunInputs(options.with_repeatable(data.splits.repeatable), data.splits, data.counts)
    check_available_memory(KGILConfig(inputs.options), data.splits)
    # These files appear together. With config.yaml alone, --resume would read the source files,
    # which still have the erased users.
    with atomic_write(output_directory) as temporary_path:
        staged = RunDirectory(temporary_path)
        write_config(staged.config_path, inputs.options)
        write_inherited_records(staged, run.conversion, run.rules)
        save_inputs(staged, *inputs)
    del run, snapshot  # frees the old run's memory before training
    directory = RunDirectory(output_directory)
    with (
        lock_directory(output_directory),
        log_to_console(options.show_progress),
        log_to_file(directory.log_path),
    ):
        logger.info("%s", data.description)
        return train_on_inputs(inputs, directory, start)
