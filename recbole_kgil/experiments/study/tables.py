"""Tables of formatted scores, rendered as Markdown, LaTeX and HTML."""

import re
from collections.abc import Iterator
from html import escape
from typing import Any, NamedTuple

import pandas as pd

from recbole_kgil.evaluation.statistics import SIGNIFICANCE_LEVEL
from recbole_kgil.experiments.study.findings import Study
from recbole_kgil.pages import render_table

DIGITS = 4
_LATEX_ESCAPES = {
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "†": r"\dag{}",
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    # The default font encoding has other glyphs at these code points.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these would be arguments of the preceding line break.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}
_LATEX_LIGATURE = re.compile(r"([-',])(?=\1)")  # such as two hyphens, which become a dash


class Bold(str):
    """The text of a cell that is rendered in bold."""


class TextTable(NamedTuple):
    """A table of unescaped text. Two column levels give groups of columns."""

    title: str
    cells: pd.DataFrame  # the first column labels the rows; NaN is a missing score


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX on one line. Unlike pandas, it also escapes < > | and ligatures."""
    escaped = " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))
    escaped = _LATEX_LIGATURE.sub(r"\1{}", escaped)
    return rf"\textbf{{{escaped}}}" if isinstance(text, Bold) else escaped


def escape_markdown(text: str) -> str:
    """Return `text` as Markdown on one line."""
    escaped = re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))
    return f"**{escaped}**" if isinstance(text, Bold) else escaped


def to_markdown(table: TextTable) -> str:
    """Render `table` as a Markdown section."""
    cells = table.cells.map(escape_markdown, na_action="ignore").fillna("-")
    names = [name if isinstance(name, str) else " ".join(name) for name in cells.columns]
    cells.columns = [escape_markdown(name) for name in names]
    grid = cells.to_markdown(index=False, tablefmt="github", disable_numparse=True)
    return f"## {escape_markdown(table.title)}\n\n{grid}\n"


def to_latex(table: TextTable) -> str:
    """Render `table` as LaTeX that needs the booktabs package."""
    style = table.cells.style.hide().format(escape_latex, na_rep="--")
    return style.format_index(escape_latex, axis="columns").to_latex(
        column_format="l" + "r" * (table.cells.shape[1] - 1),
        position_float="centering",
        hrules=True,
        caption=escape_latex(table.title),
        multicol_align="c",
    )


def to_html(table: TextTable) -> str:
    """Render `table` as an HTML section."""
    return f"<h2>{escape(table.title)}</h2>{render_table(table.cells)}"


def format_mean_and_deviation(mean: float, deviation: float) -> str:
    """Return `mean ± deviation`, or only the mean if `deviation` is NaN."""
    text = f"{mean:.{DIGITS}f}"
    return text if pd.isna(deviation) else f"{text} ± {deviation:.{DIGITS}f}"


def _format_p_value(p_value: float) -> str:
    if pd.isna(p_value):
        return ""
    text = "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"
    return f"{text} *" if p_value < SIGNIFICANCE_LEVEL else text


def _format_range(template: str, low: float, high: float) -> str:
    return "" if pd.isna(low) else f"{template.format(low)} to {template.format(high)}"


def _format_comparison(study: Study, row: pd.Series) -> dict[str, str]:
    change = "" if pd.isna(row["change_%"]) else f"{row['change_%']:+.1f}%"
    cells = {f"change in {study.metric}": "reference" if row["is_reference"] else change}
    if study.kind == "backtest":
        interval = _format_range("{:+.1f}%", row["change_low_%"], row["change_high_%"])
        cells["95% interval of change"] = interval
    if study.kind != "backtest" or study.summary["seeds"].max() > 1:
        cells["p over seeds"] = _format_p_value(row["p_holm"])
    return cells | {"p over users": _format_p_value(row["p_users_holm"])}


def _format_row(study: Study, row: Any) -> dict[str, str]:
    cells = {"model": row["model"]} | ({row["part"]: row["setting"]} if row["part"] else {})
    for group in study.groups:
        if (group.grouping, str(group.number)) == (row["part"], row["setting"]):
            cells["training pairs"] = _format_range("{}", *group.degrees)
            cells["members"] = f"{group.members:,}"
    if study.summary["seeds"].nunique() > 1:
        cells["seeds"] = str(row["seeds"])
    for name in f"valid_{study.metric}", *study.metrics:
        if name in row:
            text = format_mean_and_deviation(row[name], row[f"{name}_sd"])
            cells[name.replace("valid_", "valid ")] = text
        if name == study.metric and study.kind == "backtest":
            cells["95% interval"] = _format_range("{:.4f}", row["low"], row["high"])
    cells |= _format_comparison(study, row)
    if study.kind == "compare":
        cells |= {"seconds": f"{row['seconds']:.1f}", "MB": f"{row['peak_memory_mb']:.0f}"}
        if published := study.published:
            scores = zip(published.metrics, published.scores.get(row["model"], ()), strict=False)
            cells |= {f"published {name}": f"{score:.4f}" for name, score in scores}
    return cells


def build_tables(study: Study) -> Iterator[TextTable]:
    """Yield one table for each part of the study's summary."""
    for part, rows in study.summary.groupby("part", sort=False):
        if study.kind in ("cold-start", "backtest"):  # by group or window; "all" comes last
            order = pd.to_numeric(rows["setting"], errors="coerce").sort_values(kind="stable")
            rows = rows.loc[order.index]
        title = f"{study.kind} on {study.dataset}"
        if len(rows) < len(study.summary):
            title += f": {part}"
        formatted = [_format_row(study, row) for _, row in rows.iterrows()]
        yield TextTable(title, pd.DataFrame(formatted).fillna(""))
