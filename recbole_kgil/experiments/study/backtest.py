"""Backtests: rolling temporal splits, and the staleness of a model with and without updates."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from typing_extensions import TypedDict

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.split import find_time_cuts
from recbole_kgil.datasets.loading import LoadedDataset
from recbole_kgil.distributed.jobs import Job
from recbole_kgil.errors import DataError
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.evaluation.rules import build_rule_scorers
from recbole_kgil.experiments.study.findings import ALL_WINDOWS, STALENESS_PART, WINDOW_PART
from recbole_kgil.experiments.study.measure import Scores, decode_user_scores, score_rankings
from recbole_kgil.options.experiments import StudyOptions
from recbole_kgil.options.run import RunOptions
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.resources import configure_compute
from recbole_kgil.runs.fitting import fit_model
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import build_training_log, fold_in_validation

MIN_VALIDATION_SHARE = 0.05
RETRAINED, UPDATED, NOT_UPDATED = "retrained", "updated", "not updated"


class Window(NamedTuple):
    """The timestamps of one split. Each interval includes its start and excludes its end."""

    valid_start: float
    test_start: float
    test_end: float


class BacktestTask(NamedTuple):
    """Fit at the start of `windows[0]`, and test on each of `windows`."""

    windows: list[Window]
    fits_rules: bool  # the simple rules instead of the job's model


# These TypedDicts are the schema of a cached run: their keys are stored.
class WindowScores(Scores):
    name: str  # RETRAINED, UPDATED or NOT_UPDATED; or a simple rule's name
    age: int  # windows since training


class BacktestMeasurement(TypedDict):
    scores: list[WindowScores]
    seconds: float


def _merge_splits(splits: SplitDataset) -> Interactions:
    return Interactions.concatenate([splits.train, splits.valid, splits.test])


def plan_windows(splits: SplitDataset, options: StudyOptions) -> list[Window]:
    """Return consecutive test windows that end the log, each with the same share of its events.

    Raises:
        DataError: The data has no global temporal split, or too few distinct timestamps.
    """
    events = _merge_splits(splits)
    if events.time is None or not splits.task.has_global_cutoff:
        raise DataError(
            "A backtest needs timestamps and a global temporal split, and this data set has none."
            " Use unsplit data with a time column, and leave eval_args at its default."
        )
    share = options.resolved_window_share
    cuts = [
        find_time_cuts(events, max(share, MIN_VALIDATION_SHARE), remaining * share)
        or (-np.inf, -np.inf)
        for remaining in range(options.windows, 0, -1)
    ]
    ends = [*(test_start for _, test_start in cuts[1:]), np.inf]
    windows = [Window._make(map(float, [*cut, end])) for cut, end in zip(cuts, ends, strict=True)]
    if not all(a < b for window in windows for a, b in pairwise([events.time[0], *window])):
        raise DataError(
            f"The log has too few distinct timestamps for windows={options.windows} with"
            f" window_share={share:g}. Lower windows, or raise window_share."
        )
    return windows


def cut_window(splits: SplitDataset, window: Window, options: RunOptions) -> SplitDataset:
    """Return the temporal split of `window`, without any later event.

    Ids are numbered by first appearance, so the ids known at `valid_start` are a prefix.
    """
    events = _merge_splits(splits)
    assert events.time is not None
    part = np.searchsorted(window, events.time, "right")
    train, valid, test = (events[part == index] for index in range(3))
    n_users, n_items = int(train.user.max()) + 1, int(train.item.max()) + 1
    if options.include_new_items:
        n_items = max(n_items, splits.n_items)
    return replace(splits, train=train, valid=valid, test=test, n_users=n_users, n_items=n_items)


def _generate_scorers(
    config: KGILConfig, splits: SplitDataset, task: BacktestTask
) -> Iterator[tuple[int, SplitDataset, dict[str, Scorer]]]:
    """Yield each age, the split of that window, and the scorers to test on it, by name."""
    options = config.options
    first = cut_window(splits, task.windows[0], options)
    if task.fits_rules:
        log = build_training_log(first, splits.repeatable, options.threads)
        yield 0, first, {rule.model: rule for rule in build_rule_scorers(config, first, log)}
        return
    trained = fit_model(config, first).test_scorer
    yield 0, first, {RETRAINED: trained}
    for age, window in enumerate(task.windows[1:], 1):
        later, scorers = cut_window(splits, window, options), {NOT_UPDATED: trained}
        if trained.supports_incremental_update:
            scorers[UPDATED] = fold_in_validation(trained, later)
        yield age, later, scorers


def measure_backtest(job: Job, data: LoadedDataset) -> BacktestMeasurement:
    """Run the `BacktestTask` in `job.argument`."""
    start, config = time.perf_counter(), job.build_config(data.splits)
    scores: list[WindowScores] = []
    with configure_compute(config.options.threads):
        for age, splits, scorers in _generate_scorers(config, data.splits, job.argument):
            # With an empty validation split, a scorer gets no input beyond its own events.
            test = Holdout(config, splits.merge_valid_into_train(), "test").select_reported_users()
            if not len(test):
                raise DataError("A test window has no target. Raise window_share.")
            for name, scorer in scorers.items():
                rankings = test.build_rankings(test.rank_items(scorer))
                scores.append(
                    {"name": name, "age": age, **score_rankings(test.evaluator, rankings)}
                )
    return {"scores": scores, "seconds": round(time.perf_counter() - start, 2)}


class BacktestRun(NamedTuple):
    """A finished `BacktestTask`."""

    label: str | None  # None for the simple rules
    seed: int
    window: int  # index of the window at whose start it was fitted
    measurement: BacktestMeasurement


def _pool_windows(scores: Sequence[Scores], metric: str, users: IdMap) -> dict[str, Any]:
    """Return the mean metrics over windows, and one value per user with the same mean.

    A user's value is their weighted contribution to all windows, so that tests and intervals
    treat the user, not the user and window, as the independent unit.
    """
    by_window = [decode_user_scores(each["user_scores"], metric, users) for each in scores]
    contributions = pd.concat([each / len(each) for each in by_window]).groupby(level=0).sum()
    means = pd.DataFrame([each["test"] for each in scores]).mean().to_dict()
    return means | {"user_scores": contributions * len(contributions) / len(scores)}


def build_backtest_rows(
    runs: Sequence[BacktestRun], first_label: str, metric: str, users: IdMap
) -> Iterator[dict[str, Any]]:
    """Yield the rows that `summarize_runs` takes.

    In the part `window`, every model and rule is compared with `first_label`. In the staleness
    part, a model of each age is compared with the same model retrained for the same windows.
    """
    labels = {run.label for run in runs}
    retrained: dict[tuple[str, int], dict[int, Scores]] = defaultdict(dict)
    stale: dict[tuple[str, int, int, str], dict[int, Scores]] = defaultdict(dict)
    for label, seed, window, measurement in runs:
        for scores in measurement["scores"]:
            name, age = scores["name"], scores["age"]
            if label is None:
                retrained[f"{name} (rule)" if name in labels else name, seed][window] = scores
            elif age == 0:
                retrained[label, seed][window] = scores
            else:
                stale[label, seed, age, name][window + age] = scores

    def build_row(
        cell: tuple[str, str, str], seed: int, reference: str, scores: Sequence[Scores]
    ) -> dict[str, Any]:
        model, part, setting = cell
        row = {"model": model, "part": part, "setting": setting, "seed": seed}
        row["reference"] = reference, part, setting
        return row | _pool_windows(scores, metric, users)

    windows = {run.window for run in runs}
    for (label, seed), by_window in retrained.items():
        for window, scores_of_window in by_window.items():
            cell = label, WINDOW_PART, str(window + 1)
            yield build_row(cell, seed, first_label, [scores_of_window])
        if by_window.keys() == windows:
            cell = label, WINDOW_PART, ALL_WINDOWS
            yield build_row(cell, seed, first_label, list(by_window.values()))
    for (label, seed, age, name), by_window in stale.items():
        if by_window.keys() != {window for window in windows if window >= age}:
            continue  # a run failed, so the windows would differ from those of the reference
        reference = f"{label}, {RETRAINED}"
        cell = f"{label}, {name}", STALENESS_PART, str(age)
        if name == NOT_UPDATED and by_window.keys() <= retrained[label, seed].keys():
            fresh = [retrained[label, seed][window] for window in by_window]
            yield build_row((reference, *cell[1:]), seed, reference, fresh)
        yield build_row(cell, seed, reference, list(by_window.values()))
