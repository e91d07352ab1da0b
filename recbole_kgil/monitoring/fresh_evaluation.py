"""Evaluation of a run's served lists on rows that it has not seen, alone or against a baseline."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.data.changes import NewEvents, index_new_events
from recbole_kgil.data.ids import IdMap
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.evaluation.metrics import MetricEvaluator, Rankings, is_higher_better
from recbole_kgil.evaluation.statistics import compute_bootstrap_interval, compute_intervals
from recbole_kgil.ingest.parser import EventParser
from recbole_kgil.ingest.readers.formats import TableSources
from recbole_kgil.loading.runs import open_run
from recbole_kgil.monitoring.segments import build_segments
from recbole_kgil.monitoring.served_run import ServedRun
from recbole_kgil.options.evaluation import FreshEvaluationOptions
from recbole_kgil.options.experiments import check_test_metric
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.options.run import RunOptions
from recbole_kgil.scoring.split_views import build_ground_truth
from recbole_kgil.serving.output import check_table_suffix, write_table
from recbole_kgil.serving.replacing import check_output_replaceable

USER_METRICS_HEADER = rb"user,history_events,targets,"

logger = logging.getLogger(__name__)


class Comparison(NamedTuple):
    """The lists of a run, and optionally of a baseline, for the same users and targets."""

    evaluator: MetricEvaluator
    run: Rankings
    baseline: Rankings | None

    def select_targets(self, mask: np.ndarray) -> "Comparison":
        baseline = self.baseline and self.baseline.select_targets(mask)
        return Comparison(self.evaluator, self.run.select_targets(mask), baseline)

    def summarize_metrics(self) -> dict[str, Any]:
        """Return `test` and `interval` and, with a baseline, `baseline` and `difference`."""
        means = self.evaluator.compute_metrics(self.run)
        by_user = self.evaluator.compute_user_metrics(self.run)
        summary: dict[str, Any] = {"test": means, "interval": compute_intervals(by_user)}
        if self.baseline is None:
            return summary
        summary["baseline"] = self.evaluator.compute_metrics(self.baseline)
        summary["difference"] = {
            name: {"mean": mean - summary["baseline"][name], "interval": None}
            for name, mean in means.items()
        }
        for name, values in self.evaluator.compute_user_metrics(self.baseline).items():
            differences = by_user[name] - values
            summary["difference"][name]["interval"] = compute_bootstrap_interval(differences)
        return summary

    def build_user_columns(self) -> dict[str, np.ndarray]:
        """Return each user's metrics; those of the baseline have the prefix `baseline_`."""
        columns = self.evaluator.compute_user_metrics(self.run)
        if self.baseline is not None:
            by_user = self.evaluator.compute_user_metrics(self.baseline)
            columns |= {f"baseline_{name}": values for name, values in by_user.items()}
        return columns


def _format_time(timestamp: float, is_unix_time: bool) -> str:
    return str(pd.Timestamp(timestamp, unit="s")) + " UTC" if is_unix_time else f"{timestamp:g}"


def _index_unseen_rows(run: ServedRun, rows: pd.DataFrame) -> NewEvents:
    """Return `rows` in the numbering of `run`, or raise `DataError` if it has any of them."""
    snapshot = run.scorer.data
    if not run.scorer.supports_incremental_update and not run.stored.is_update:
        # Such a scorer holds its held-out rows only as exclusions, but they chose its epoch.
        snapshot = replace(snapshot, events=run.stored.splits.build_serving_snapshot().events)
    new = index_new_events(snapshot, rows)
    has_times = new.events.time is not None and snapshot.events.time is not None
    latest = _format_time(run.scorer.log.now, run.has_unix_times)
    if new.is_stored.any():
        first = new.is_stored.argmax()
        user, item = new.users[new.events.user[first]], new.items[new.events.item[first]]
        raise DataError(
            f"{run.path} has already seen {new.is_stored.sum():,} of the {len(new.events):,} rows"
            f" in interactions, such as user {user:.80} with item {item:.80}. Give only "
            + (f"rows after its latest event, {latest}." if has_times else "pairs that it lacks.")
        )
    if has_times and (older_count := (new.events.get_column("time") < run.scorer.log.now).sum()):
        logger.warning(
            "%s rows are older than the latest event of %s (%s), so it is scored with knowledge of"
            " later events.",
            f"{older_count:,}",
            run.path,
            latest,
        )
    return new


def _resolve_run_options(path: Path, overrides: Mapping[str, Any]) -> RunOptions:
    """Return the run's metric options with `overrides`. They need no model class."""
    settings = open_run(path).settings
    keys = ["metrics", "topk"]
    if not overrides.keys() & set(keys):
        keys.append("valid_metric")
    stored = {key: settings[key] for key in keys if key in settings}
    return validate_options(RunOptions, stored | dict(overrides))


def _meets_requirement(requirement: str, metric: str, difference: dict[str, Any]) -> bool:
    if difference["interval"] is None:
        raise OptionError(
            f"require={requirement}: {metric} has no interval. That needs at least two users, and"
            " a test_metric that is a mean over users."
        )
    sign = 1 if is_higher_better(metric) else -1
    min_gain, max_gain = sorted(sign * bound for bound in difference["interval"])
    return min_gain > 0 if requirement == "better" else max_gain >= 0


def _rank_users(run: ServedRun, users: list[str], k: int, items: IdMap) -> tuple[IdMap, np.ndarray]:
    """Return `items` extended by the items of `run`, and its lists (users, k) in that numbering."""
    items, indices = items.encode(run.scorer.data.items)
    return items, indices[run.rank_items(users, k)]


def evaluate_fresh_rows(
    path: Path,
    interactions: TableSources,
    options: FreshEvaluationOptions,
    run_overrides: Mapping[str, Any],
    reading_flags: Mapping[str, Any],
) -> dict[str, Any]:
    """Score the lists that `recommend` gives against the positive rows of `interactions`.

    The targets are defined by the run at `path`: unless it is repeatable, an item that a user has
    interacted with is no target. The baseline is scored against the same targets.

    Args:
        path: A trained or updated run.
        interactions: The new rows, in any form that `update` reads.
        options: The baseline, the segments, the output file and the requirement.
        run_overrides: Values that replace the `metrics` and `topk` of the run, and `threads`.
        reading_flags: Options of `convert` in which the table differs from the run's first table.

    Returns:
        The result that `recbole_kgil.evaluate` documents.

    Raises:
        DataError: Either run has seen a row, or no row is a target.
        OptionError: An option is invalid, or `output` exists with other content.
    """
    if options.output is not None:
        check_table_suffix(options.output)
        check_output_replaceable(options.output, USER_METRICS_HEADER)
    ranking = _resolve_run_options(path, run_overrides)
    metric = ranking.selection_metric
    if options.test_metric:
        metric = check_test_metric(options.test_metric, ranking.metrics, ranking.topk)
    run = ServedRun(path, ranking.threads)
    baseline = options.baseline and ServedRun(options.baseline, ranking.threads)
    parser = EventParser(run.stored.conversion, run.scorer.data.event_types)
    rows = parser.parse_table(interactions, **reading_flags)
    new, scorer, k = _index_unseen_rows(run, rows), run.scorer, max(ranking.topk)
    if baseline:
        _index_unseen_rows(baseline, rows)
        if baseline.scorer.repeatable != scorer.repeatable:
            logger.warning(
                "The runs differ in repeatable. Both are scored on the targets of %s, which has"
                " repeatable=%s.",
                path,
                str(scorer.repeatable).lower(),
            )
    shape = len(new.users), len(new.items)
    truth = build_ground_truth(new.events, scorer.data.events, shape, scorer.repeatable)
    users = np.flatnonzero(truth.degree)
    if not len(users):
        raise DataError(
            f"None of the {len(new.events):,} rows in interactions is a target: a positive"
            " interaction"
            + ("." if scorer.repeatable else " with an item that is new to its user.")
        )
    truth, user_ids = truth.select_rows(users), new.users.take(users).tolist()
    history_counts = np.bincount(scorer.data.events.user, minlength=len(new.users))[users]
    segments = options.by and build_segments(options.by, scorer.data, users, history_counts, truth)

    config = defaultdict(type(None), metrics=ranking.metrics, topk=ranking.topk)
    config["metric_decimal_place"] = 12
    evaluator = MetricEvaluator(
        config, scorer.data.events, len(scorer.data.users), scorer.log.n_items
    )
    comparison = Comparison(evaluator, Rankings(users, run.rank_items(user_ids, k), truth), None)
    if baseline:
        items, lists = _rank_users(baseline, user_ids, k, new.items)
        targets = truth._replace(n_cols=len(items))
        comparison = comparison._replace(baseline=Rankings(users, lists, targets))

    result = comparison.summarize_metrics()
    result["counts"] = {
        "rows": len(new.events),
        "users": len(users),
        "cold_start_users": int((history_counts == 0).sum()),
        "targets": len(truth.col),
        "unknown_item_targets": int((truth.col >= scorer.log.n_items).sum()),
    }
    if segments:
        result["segments"] = {}
        for name, mask in segments.iterate_masks():
            segment = comparison.select_targets(mask)
            counts = {"users": len(segment.run.users), "targets": int(mask.sum())}
            result["segments"][name] = segment.summarize_metrics() | {"counts": counts}
    if options.require:
        result["passed"] = _meets_requirement(options.require, metric, result["difference"][metric])
    if options.output is not None:
        columns = {"user": user_ids, "history_events": history_counts, "targets": truth.degree}
        if segments and segments.user_labels is not None:
            columns["segment"] = segments.user_labels
        write_table([pd.DataFrame(columns | comparison.build_user_columns())], options.output)
    return result
