"""A study's summary as one figure."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from recbole_kgil.evaluation.statistics import SIGNIFICANCE_LEVEL
from recbole_kgil.experiments.study.findings import ALL_WINDOWS, STALENESS_PART, WINDOW_PART, Study

_MARKERS = "osD^vP<>X"


def _get_line_style(index: int, count: int) -> tuple[float, dict[str, Any]]:
    """Return the horizontal offset and the style of series `index` of `count`."""
    offset = (index - (count - 1) / 2) * min(0.4 / count, 0.12)
    style = {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)]}
    return offset, style | {"capsize": 2, "markersize": 5, "linewidth": 1.2}


def _draw_comparison(study: Study) -> Figure:
    published, metric = study.published, study.metric
    rows = study.summary.sort_values(metric)
    figure = Figure(figsize=(10, 1.5 + 0.36 * len(rows)), layout="constrained")
    scores, time, memory = figure.subplots(1, 3, sharey=True, width_ratios=[2.4, 1, 1])
    deviation = rows[f"{metric}_sd"].fillna(0)
    scores.errorbar(
        rows[metric], rows["model"], xerr=deviation, fmt="o", capsize=3, label="measured"
    )
    if published and metric in published.metrics:
        models = [name for name in rows["model"] if name in published.scores]
        values = [published.scores[name][published.metrics.index(metric)] for name in models]
        if models:
            scores.plot(values, models, "x", color="C3", label="published")
            scores.legend(loc="lower right")
    scores.set_xlabel(f"test {metric} (mean ± standard deviation)")
    scores.grid(alpha=0.3)
    for axes, name, label in (time, "seconds", "seconds"), (memory, "peak_memory_mb", "peak MB"):
        axes.bar_label(axes.barh(rows["model"], rows[name], 0.6, color="#9db4d6"), fmt="%.0f")
        axes.set_xlabel(label)
        axes.margins(x=0.25)
    return figure


def _draw_series(axes: Axes, rows: pd.DataFrame, columns: list[str], from_origin: bool) -> None:
    """Draw one line for each model. `columns` names the value and its lower and upper bound."""
    models = rows["model"].unique()
    for index, model in enumerate(models):
        series = rows[rows["model"] == model]
        points = np.column_stack([series["setting"].astype(int), series[columns]])
        x, y, low, high = (np.vstack([np.zeros(4), points]) if from_origin else points).T
        offset, style = _get_line_style(index, len(models))
        errors = np.nan_to_num([y - low, high - y]).clip(min=0)
        axes.errorbar(x + offset / 2 * (x > 0), y, errors, label=model, **style)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(axis="y", alpha=0.3)
    if len(models):
        axes.legend(fontsize="small")


def _draw_backtest(study: Study) -> Figure:
    summary = study.summary[study.summary["setting"] != ALL_WINDOWS]
    stale = summary[(summary["part"] == STALENESS_PART) & ~summary["is_reference"]]
    figure = Figure(figsize=(10, 4), layout="constrained")
    scores, *staleness = figure.subplots(1, 2 if len(stale) else 1, squeeze=False)[0]
    windows = summary[summary["part"] == WINDOW_PART]
    _draw_series(scores, windows, [study.metric, "low", "high"], from_origin=False)
    scores.set(title="Retrained before each window", xlabel=WINDOW_PART)
    scores.set_ylabel(f"{study.metric} (95% interval)")
    for axes in staleness:
        _draw_series(axes, stale, ["change_%", "change_low_%", "change_high_%"], from_origin=True)
        axes.axhline(0, color="grey", linewidth=0.8, zorder=0)
        axes.set(title="Staleness", xlabel=STALENESS_PART)
        axes.set_ylabel("change from retraining, % (95% interval)")
    return figure


def _draw_panel(study: Study, rows: pd.DataFrame, scores: Axes, changes: Axes) -> None:
    models, metric = study.summary["model"].unique(), study.metric
    settings = pd.Index(rows["setting"].unique())
    numbers = pd.to_numeric(settings.str.rstrip("%"), errors="coerce")
    is_numeric = not numbers.isna().any()
    if is_numeric:
        settings = settings[numbers.argsort()]
    for index, model in enumerate(models):
        series = rows[rows["model"] == model]
        if series.empty:
            continue
        offset, style = _get_line_style(index, len(models))
        style["linestyle"] = "-" if is_numeric else ""
        x = series["setting"].map(settings.get_loc) + offset
        scores.errorbar(x, series[metric], series[f"{metric}_sd"].fillna(0), label=model, **style)
        change = series["change_%"].mask(series["is_reference"], 0)
        changes.errorbar(x, change, series["margin_%"].fillna(0), **style)
        for point in np.column_stack([x, change])[series["p_holm"] < SIGNIFICANCE_LEVEL]:
            changes.annotate(
                "*", point, (4, 0), textcoords="offset points", color=style["color"], size=13
            )
    changes.axhline(0, color="grey", linewidth=0.8, zorder=0)
    changes.set_xticks(range(len(settings)), settings)
    part = rows["part"].iloc[0]
    changes.set_xlabel(f"{part} (1: lowest degree)" if study.kind == "cold-start" else part)
    changes.set_xlim(-0.5, len(settings) - 0.5)
    for axes in scores, changes:
        axes.grid(axis="y", alpha=0.3)


def draw_figure(study: Study) -> Figure:
    """Return the figure of `study`: its scores, and their change from the reference."""
    if study.kind == "compare":
        return _draw_comparison(study)
    if study.kind == "backtest":
        return _draw_backtest(study)
    parts = [rows for _, rows in study.summary.groupby("part", sort=False)]
    figure = Figure(figsize=(max(4 * len(parts), 9), 5.4), layout="constrained")
    grid = figure.subplots(2, len(parts), sharex="col", squeeze=False)
    for rows, column in zip(parts, grid.T, strict=True):
        _draw_panel(study, rows, *column)
    grid[0, 0].set_ylabel(f"test {study.metric}\n(mean ± standard deviation)")
    grid[1, 0].set_ylabel("change from the reference, %\n(95% interval; * p < 0.05 over seeds)")
    lines = {bars.get_label(): bars for axes in grid[0] for bars in axes.containers}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=min(len(lines), 5))
    return figure
