"""A whole study: hyperparameter searches, the runs that are not cached, and the report."""

import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from recbole_kgil.datasets.loading import LoadedDataset, check_has_triplets, load_splits
from recbole_kgil.distributed.cluster import connect_to_ray
from recbole_kgil.distributed.jobs import Job
from recbole_kgil.distributed.runner import Failure
from recbole_kgil.errors import OptionError, TrainingError
from recbole_kgil.evaluation.metrics import is_higher_better
from recbole_kgil.experiments.study.backtest import (
    BacktestMeasurement,
    BacktestRun,
    BacktestTask,
    Window,
    build_backtest_rows,
    cut_window,
    measure_backtest,
    plan_windows,
)
from recbole_kgil.experiments.study.budget import VariantSearch, build_trials_table, tune_variants
from recbole_kgil.experiments.study.cache import PlannedRun, RunCache
from recbole_kgil.experiments.study.findings import Group, Study
from recbole_kgil.experiments.study.measure import RunMeasurement, decode_user_scores, measure_run
from recbole_kgil.experiments.study.plan import Cell
from recbole_kgil.experiments.study.published import find_published_scores
from recbole_kgil.experiments.study.report import write_report
from recbole_kgil.experiments.study.request import STUDY_FILE, StudyRequest
from recbole_kgil.experiments.study.summary import summarize_runs
from recbole_kgil.experiments.tune.objective import require_validation
from recbole_kgil.models.building import check_available_memory
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.store import records
from recbole_kgil.store.directory import create_timestamped_directory, lock_directory

logger = logging.getLogger(__name__)


class StudyRun(NamedTuple):
    """One cell with one seed."""

    cell: Cell
    seed: int
    data: LoadedDataset
    tuned_params: dict[str, Any]

    def to_planned_run(self, argument: Any, description: str) -> PlannedRun:
        options = self.cell.variant.resolve_options(**self.cell.changes)
        job = Job.from_options(options, argument)
        job = job.with_settings(**self.tuned_params, seed=self.seed, show_progress=False)
        return PlannedRun(f"{description}, seed {self.seed}", job, self.data)


MeasurementCallback = Callable[[StudyRun, RunMeasurement], None]


class StudyResults(NamedTuple):
    """The finished runs of a study, as the rows that `summarize_runs` takes."""

    rows: list[dict[str, Any]]
    groups: list[Group]
    run_count: int
    failures: list[str]


def _list_runs(
    request: StudyRequest, data_by_seed: dict[int, LoadedDataset], searches: list[VariantSearch]
) -> list[StudyRun]:
    tuned_params = {
        (search.variant.label, seed): search.loop.best_params
        for search in searches
        for seed in search.seeds
    }
    return [
        StudyRun(cell, seed, data, tuned_params.get((cell.variant.label, seed), {}))
        for cell in request.cells
        for seed, data in data_by_seed.items()
    ]


def _list_failures(planned: list[PlannedRun], outcomes: dict[int, Any]) -> list[str]:
    return [
        f"{run.name}: {outcomes[index].cause}"
        for index, run in enumerate(planned)
        if isinstance(outcomes[index], Failure)
    ]


def _build_result_rows(
    run: StudyRun, measurement: RunMeasurement, request: StudyRequest
) -> Iterator[dict[str, Any]]:
    cell, users = run.cell, run.data.splits.users
    label, first_label = cell.variant.label, request.variants[0].label
    row = {"model": label, "part": cell.part, "setting": cell.setting, "seed": run.seed}
    if request.study_options.kind == "cold-start":
        for group in measurement["groups"]:
            part, setting = group["grouping"], str(group["number"])
            yield (row | {"part": part, "setting": setting} | group["test"]) | {
                "members": group["members"],
                "fewest_pairs": group["degrees"][0],
                "most_pairs": group["degrees"][1],
                "reference": (first_label, part, setting),
                "user_scores": decode_user_scores(group["user_scores"], request.metric, users),
            }
        return
    references = (
        (label, other.part, other.setting)
        for other in request.cells
        if other.is_reference and other.variant is cell.variant and other.part == cell.part
    )
    valid = {f"valid_{name}": score for name, score in measurement["valid"].items()}
    yield (row | measurement["test"] | valid) | {
        "best_epoch": measurement["best_epoch"],
        "seconds": measurement["seconds"],
        "peak_memory_mb": measurement["peak_memory_mb"],
        "reference": next(references, (first_label, "", "")),
        "user_scores": decode_user_scores(measurement["user_scores"], request.metric, users),
    }


def _run_cells(
    request: StudyRequest,
    runs: list[StudyRun],
    cache: RunCache,
    on_measurement: MeasurementCallback | None,
) -> StudyResults:
    planned = [run.to_planned_run(run.cell.perturbation, run.cell.description) for run in runs]
    outcomes: dict[int, Any] = {}
    for index, outcome in cache.load_or_run(measure_run, RunMeasurement, planned):
        outcomes[index] = outcome
        if on_measurement and not isinstance(outcome, Failure):
            on_measurement(runs[index], outcome)
    finished = [i for i in range(len(runs)) if not isinstance(outcomes[i], Failure)]
    rows = [row for i in finished for row in _build_result_rows(runs[i], outcomes[i], request)]
    groups = [
        Group(group["grouping"], group["number"], group["members"], group["degrees"], group["test"])
        for index in finished[:1]
        for group in outcomes[index]["groups"]
    ]
    return StudyResults(rows, groups, len(planned), _list_failures(planned, outcomes))


def _run_backtest(
    request: StudyRequest, runs: list[StudyRun], cache: RunCache, windows: list[Window]
) -> StudyResults:
    tasks: list[tuple[StudyRun, str | None]] = [(run, run.cell.variant.label) for run in runs]
    tasks += [(run, None) for run in runs if run.cell is request.cells[0]]
    planned, keys = [], []
    for run, label in tasks:
        for index in range(len(windows)):
            task = BacktestTask(windows[index:], fits_rules=label is None)
            planned.append(run.to_planned_run(task, f"{label or 'rules'}, window {index + 1}"))
            keys.append((label, run.seed, index))
    outcomes: dict[int, Any] = dict(
        cache.load_or_run(measure_backtest, BacktestMeasurement, planned)
    )
    finished = [
        BacktestRun(*key, outcomes[index])
        for index, key in enumerate(keys)
        if not isinstance(outcomes[index], Failure)
    ]
    users = runs[0].data.splits.users
    rows = list(build_backtest_rows(finished, request.variants[0].label, request.metric, users))
    return StudyResults(rows, [], len(planned), _list_failures(planned, outcomes))


def _build_study(
    request: StudyRequest,
    data: LoadedDataset,
    results: StudyResults,
    searches: list[VariantSearch],
    directory: Path,
) -> Study:
    if not results.rows:
        raise TrainingError(f"Every run failed. The first was {results.failures[0]}")
    options, kind = request.run_options, request.study_options.kind
    runs = pd.DataFrame(results.rows)
    metrics = [name for name in runs if "@" in name and not name.startswith("valid_")]
    extras = [f"valid_{request.metric}", "seconds", "peak_memory_mb"]
    measures = metrics + [name for name in extras if name in runs]
    return Study(
        kind=kind,
        dataset=options.dataset,
        metric=request.metric,
        metrics=metrics,
        more_is_better=is_higher_better(request.metric),
        runs=runs.drop(columns=["reference", "user_scores"]),
        summary=summarize_runs(runs, measures, request.metric),
        groups=results.groups,
        published=find_published_scores(options, data),
        failures=results.failures,
        output_dir=directory,
        trials=build_trials_table(searches, options.selection_metric) if searches else None,
    )


def _load_data_by_seed(request: StudyRequest) -> dict[int, LoadedDataset]:
    """Load each seed's split, and check it against the options of every cell."""
    cell_options = [cell.variant.resolve_options(**cell.changes) for cell in request.cells]
    data_by_seed = load_splits(max(cell_options, key=lambda each: each.needs_kg), request.seeds)
    data = data_by_seed[request.run_options.seed]
    logger.info("%s", data.description)
    if request.study_options.kind != "backtest":  # which cuts its own splits
        if not len(data.splits.test):
            raise OptionError("A study compares test scores, but eval_args leaves no test split.")
        if request.study_options.trials > 1:
            require_validation(data)
    for options in cell_options:
        check_has_triplets(options, data.counts["triplets"])
        if request.study_options.ray_address is None:
            check_available_memory(KGILConfig(options), data.splits)
    return data_by_seed


def _save_description(request: StudyRequest, directory: Path) -> None:
    record = {
        "kind": request.study_options.kind,
        "dataset": request.run_options.dataset,
        "metric": request.metric,
        "seeds": list(request.seeds),
        "trials": request.study_options.trials,
        "labels": [variant.label for variant in request.variants],
        "models": [variant.resolve_options().dump_settings() for variant in request.variants],
    }
    records.save_record(directory / STUDY_FILE, record)


def run_study(request: StudyRequest, on_measurement: MeasurementCallback | None = None) -> Study:
    """Run the uncached runs of `request`, and write its report.

    Args:
        request: The validated study.
        on_measurement: Called for each cached or newly finished run; not in a backtest.

    Raises:
        OptionError: The data has no test split, or no validation split for `trials` above 1.
        DataError: The data cannot be split into the windows of a backtest.
        TrainingError: A run failed. The report of the other runs is written first.
    """
    options, base = request.study_options, request.run_options
    data_by_seed = tuning_data = _load_data_by_seed(request)
    data, windows = data_by_seed[base.seed], []
    if options.kind == "backtest":  # hyperparameters are selected before the first window
        windows = plan_windows(data.splits, options)
        first_window = data._replace(splits=cut_window(data.splits, windows[0], base))
        tuning_data = dict.fromkeys(data_by_seed, first_window)
    # Connect first, so that an unreachable cluster leaves no directory behind.
    with connect_to_ray(options.ray_address) if options.ray_address else nullcontext():
        directory = base.output_dir or create_timestamped_directory(
            base.checkpoint_dir, f"{options.kind}-{base.dataset}"
        )
        default_cache = (base.output_dir or base.checkpoint_dir) / "study-runs"
        cache = RunCache(options.cache_dir or default_cache, options)
        directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(directory):
            _save_description(request, directory)
            searches = tune_variants(request, tuning_data, cache) if options.trials > 1 else []
            runs = _list_runs(request, data_by_seed, searches)
            if windows:
                results = _run_backtest(request, runs, cache, windows)
            else:
                results = _run_cells(request, runs, cache, on_measurement)
            study = _build_study(request, data, results, searches, directory)
            write_report(study, request)
    if study.failures:
        raise TrainingError(
            f"{len(study.failures)} of {results.run_count} runs failed, and the report in"
            f" {directory} omits them. The first was {study.failures[0]}"
        )
    return study
