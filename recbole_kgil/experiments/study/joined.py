"""One LaTeX table of several studies: a row for each model, and columns for each data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired

import pandas as pd

from recbole_kgil.errors import OptionError, RunError, suggest_name
from recbole_kgil.evaluation.metrics import is_higher_better
from recbole_kgil.evaluation.statistics import SIGNIFICANCE_LEVEL
from recbole_kgil.experiments.study.request import STUDY_FILE, StudyIdentity
from recbole_kgil.experiments.study.summary import CELL_COLUMNS
from recbole_kgil.experiments.study.tables import (
    DIGITS,
    Bold,
    TextTable,
    format_mean_and_deviation,
    to_latex,
)
from recbole_kgil.store import records


class _StudyRecord(StudyIdentity):
    metric: NotRequired[str]  # of the significance tests; absent before format 3


class FinishedStudy(NamedTuple):
    """A study as read from its directory."""

    directory: Path
    kind: str
    dataset: str
    metrics: list[str]
    summary: pd.DataFrame  # the means and standard deviations, indexed by cell
    significant: set[tuple[str, tuple[str, ...]]]  # (metric, cell) where both tests reject


def _load_study(directory: Path) -> FinishedStudy:
    path = directory / "summary.csv"
    if not ((directory / STUDY_FILE).is_file() and path.is_file()):
        raise RunError(
            f"{directory} contains no finished study. Name a directory that study wrote."
        )
    record = records.load_record(directory / STUDY_FILE, _StudyRecord)
    try:
        summary = pd.read_csv(path, converters=dict.fromkeys(CELL_COLUMNS, str), encoding="utf-8")
        summary = summary.set_index(CELL_COLUMNS, verify_integrity=True)
        metrics = [name for name in summary if "@" in name and f"{name}_sd" in summary]
        metrics = [name for name in metrics if not name.startswith("valid_")]
        if not metrics:
            raise ValueError
        p_values = summary.reindex(columns=["p_holm", "p_users_holm"]).astype(float)
        cells = summary.index[(p_values < SIGNIFICANCE_LEVEL).all(axis=1)]
        significant = {(record["metric"], cell) for cell in cells if "metric" in record}
        summary = summary[metrics + [f"{name}_sd" for name in metrics]].astype(float)
    except (ValueError, KeyError):
        raise RunError(
            f"{path} is not as study wrote it. Run the study again: its finished runs are cached."
        ) from None
    return FinishedStudy(
        directory, record["kind"], record["dataset"], metrics, summary, significant
    )


def _select_metrics(studies: list[FinishedStudy], requested: Sequence[str] | None) -> list[str]:
    if not requested:
        shared = [name for name in studies[0].metrics if all(name in s.metrics for s in studies)]
        if not shared:
            raise OptionError("The studies share no metric. Run them with equal topk and metrics.")
        return shared
    metrics = list(dict.fromkeys(name.lower() for name in requested))
    for study in studies:
        for name in metrics:
            if name not in study.metrics:
                raise OptionError(
                    f"{study.directory} has no {name}.{suggest_name(name, study.metrics)} It has"
                    f" {', '.join(study.metrics)}."
                )
    return metrics


def _format_column(study: FinishedStudy, metric: str) -> dict[tuple[str, ...], str]:
    """Return the text of each cell, with the best rounded mean of each group in bold.

    A group is the models at one setting or, in an ablation and similar, one model's settings.
    """
    means, deviations = study.summary[metric], study.summary[f"{metric}_sd"]
    rounded = means.map(lambda mean: round(mean, DIGITS))
    levels = ["part", "setting"]
    if study.kind in ("ablation", "sensitivity", "kg-value"):
        levels = ["model", "part"]
    best = rounded.groupby(levels).transform("max" if is_higher_better(metric) else "min")
    texts = (
        format_mean_and_deviation(means[cell], deviations[cell])
        + "†" * ((metric, cell) in study.significant)
        for cell in means.index
    )
    return {
        cell: Bold(text) if is_best else text
        for cell, text, is_best in zip(means.index, texts, rounded == best, strict=True)
    }


def _format_row_name(model: str, part: str, setting: str) -> str:
    if part in ("variant", "graph"):
        return f"{model}, {setting}"
    return f"{model}, {part} {setting}" if part else model


def format_joined_table(directories: Sequence[Path], metrics: Sequence[str] | None) -> str:
    """Return the LaTeX table of the studies in `directories`.

    Args:
        directories: Finished studies of one kind.
        metrics: The columns of each study; None selects all that they share.

    Raises:
        OptionError: The kinds differ, or a study lacks one of `metrics`.
        RunError: A directory contains no finished study.
    """
    if not directories:
        raise OptionError("studies is empty. Name the directory of at least one study.")
    studies = [_load_study(directory) for directory in dict.fromkeys(directories)]
    first = studies[0]
    for study in studies:
        if study.kind != first.kind:
            raise OptionError(
                f"{first.directory} contains a {first.kind} study, but {study.directory} a"
                f" {study.kind} study. A table joins studies of one kind."
            )
    metrics = _select_metrics(studies, metrics)
    titles = [study.dataset for study in studies]
    if len(set(titles)) < len(titles):
        titles = [f"{study.dataset} ({study.directory.as_posix()})" for study in studies]
    cells = list(dict.fromkeys(cell for study in studies for cell in study.summary.index))
    columns: dict[tuple[str, str], list[str | None]] = {
        ("", "model"): [_format_row_name(*cell) for cell in cells]
    }
    for title, study in zip(titles, studies, strict=True):
        for metric in metrics:
            columns[title, metric] = list(map(_format_column(study, metric).get, cells))
    caption = f"{first.kind}: test scores, mean ± standard deviation over seeds. The best is bold."
    if any(metric in metrics for study in studies for metric, _ in study.significant):
        caption += (
            " † differs from the reference by paired t-tests over both seeds and users"
            f" (p < {SIGNIFICANCE_LEVEL}, with Holm's correction)."
        )
    return to_latex(TextTable(caption, pd.DataFrame(columns)))
