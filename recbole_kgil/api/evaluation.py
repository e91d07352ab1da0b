"""Measuring a saved run: its metrics, and its HTML report."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_kgil.api import keywords
from recbole_kgil.errors import OptionError, translate_memory_errors
from recbole_kgil.options.conversion import ReadingOptions
from recbole_kgil.options.evaluation import FreshEvaluationOptions, ReportOptions, Requirement
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.options.run import MACHINE_OPTIONS, RANKING_OPTIONS
from recbole_kgil.store.directory import RunDirectory

if TYPE_CHECKING:
    from recbole_kgil.ingest.readers.formats import TableSources

RunPath = str | os.PathLike[str]
_FRESH_RUN_OPTIONS = ("metrics", "topk", "threads")


@translate_memory_errors()
def evaluate(
    run: RunPath,
    stored_data: bool = False,
    *,
    interactions: "TableSources | None" = None,
    baseline: RunPath | None = None,
    by: str | None = None,
    output: str | Path | None = None,
    require: Requirement | None = None,
    test_metric: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a saved run on its own held-out splits, or on rows that it has not seen.

    Args:
        run: The run directory. With `interactions`, it may be an updated run.
        stored_data: Use the run's own copy of the data, even if the source files have changed.
        interactions: New rows, in any form that `update` reads. They are the targets for the
            lists that `recommend` gives, with the run's stored rules.
        baseline: Another run to score on the same users and targets.
        by: Add segments: a user attribute, an item attribute, or `activity`.
        output: Write each user's metrics to this `.csv` or `.parquet` file.
        require: With `baseline`, add `passed`. `not_worse` fails if the interval of the difference
            is entirely on the worse side of 0; `better` passes only if it is on the better side.
        test_metric: The metric that `require` tests. The run's `valid_metric` by default.
        **options: `metrics`, `topk` and `threads`. With `interactions`, also the reading options
            of `convert`. Without, also `fold_in_valid` and the other machine options.

    Returns:
        Without `interactions`, the metrics of all `test` users, and of up to 16,384 `valid` users.
        With it: the metrics under `test`, their 95% bootstrap intervals under `interval`, and
        `counts`. `baseline` adds its metrics under that key, and `difference`, with each metric's
        `mean` and paired `interval`. `by` adds `segments`, each with the same keys.

    Raises:
        DataError: `run` or `baseline` has seen a row of `interactions`, or no row is a target.
        OptionError: An option is invalid or has no effect.
        RunError: A run is missing or damaged, or its source files have changed.

    Example:
        >>> evaluate("first", metrics=["Hit", "MRR"], topk=[5])["test"]["hit@5"]
        >>> evaluate("candidate", interactions="today.csv", baseline="current")["difference"]
    """
    given = keywords.drop_none_values(
        baseline=baseline and Path(baseline),
        by=by,
        output=output,
        require=require,
        test_metric=test_metric,
    )
    if interactions is None:
        if given:
            raise OptionError(f"{min(given)} needs interactions: rows that the run has not seen.")
        keywords.check_allowed_options(options, RANKING_OPTIONS + MACHINE_OPTIONS, "evaluate")
        from recbole_kgil.runs.evaluate import evaluate_run

        return evaluate_run(RunDirectory(Path(run)), options, stored_data)
    if stored_data:
        raise OptionError("stored_data has no effect with interactions. Remove it.")
    fresh_options = validate_options(FreshEvaluationOptions, given)
    reading_flags = {key: options.pop(key) for key in ReadingOptions.model_fields if key in options}
    keywords.check_allowed_options(options, (*_FRESH_RUN_OPTIONS, "show_progress"), "evaluate")
    from recbole_kgil.monitoring.fresh_evaluation import evaluate_fresh_rows

    return evaluate_fresh_rows(Path(run), interactions, fresh_options, options, reading_flags)


def report(
    run: RunPath,
    output: str | Path | None = None,
    *,
    k: int | None = None,
    sample_users: int | None = None,
    threads: int | None = None,
) -> Path:
    """Write a self-contained HTML report of a trained or updated run.

    It shows accuracy beside the simple rules, coverage and popularity bias, the most recommended
    items, and the histories, lists and reasons of sample users.

    Args:
        run: The run directory.
        output: The `.html` file. `report.html` by default. Only an earlier report is replaced.
        k: The length of each list. 10 by default.
        sample_users: The number of users whose ids and events are shown. 5 by default.
        threads: CPU threads. All cores by default.

    Returns:
        The path of the report.

    Raises:
        OptionError: An option is invalid, or `output` exists with other content.
        RunError: The run is missing or damaged.

    Example:
        >>> report("saved/books", "books.html", sample_users=0)
    """
    given = keywords.drop_none_values(
        output=output, k=k, sample_users=sample_users, threads=threads
    )
    options = validate_options(ReportOptions, given)
    from recbole_kgil.monitoring.report import write_run_report

    write_run_report(Path(run), options)
    return options.output
