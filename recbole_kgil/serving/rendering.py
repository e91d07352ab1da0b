"""Renders an explanation as text, JSON or a self-contained HTML page."""

import json
import textwrap
from collections import defaultdict
from html import escape
from typing import Any

import pandas as pd

from recbole_kgil.pages import render_page

_NOTES = {
    "contributions": "The contributions add up to the score.",
    "attention weights": "These are attention weights: they show which paths the model uses, and"
    " are not parts of the score.",
}
_LIFTS_HEADING = "Lift over the mean of this user's candidates"
_STYLE = """
h1 { font-size: 1.1rem; font-weight: 500; color: #535e70; margin-bottom: .3rem }
h1, p, td { overflow-wrap: anywhere }
h2 { font-size: 1.05rem; margin: 2rem 0 .5rem }
.reason { font-size: 1.6rem; line-height: 1.25; font-weight: 600; margin: 0 }
.diagram { overflow-x: auto }
svg { width: 100%; min-width: 48rem; margin-bottom: 1rem }
text { font-size: 13px; text-anchor: middle; dominant-baseline: central }
rect { fill: #eef2f8; stroke: #8a97ad }
.end rect { fill: #fdf0d5; stroke: #c89a35 }
path { fill: none; stroke: #3b6fb6; opacity: .55 }
path.down { stroke: #b6553b }
td:first-child, th:first-child { text-align: right; width: 6rem; overflow-wrap: normal }
td:first-child { font-variant-numeric: tabular-nums }
td.bar { width: 35% }
.bar div { height: .8rem; background: #3b6fb6 }
.bar .down { background: #b6553b }
"""


def _describe_part(table: pd.DataFrame, part: str) -> str:
    return table.attrs["descriptions"].get(part, part)


def _describe_row(table: pd.DataFrame, row: Any) -> str:
    item = table.attrs["item_name"]
    if row.had is None:
        return _describe_part(table, row.part)
    if row.entity is None:
        return f"had {row.had_name} → {_describe_part(table, row.part)} → {item}"
    shared = f" → {row.had_relation} → {row.entity_name}" if row.had_relation else ""
    return f"had {row.had_name}{shared} ← {row.relation} ← {item}"


def _format_title(table: pd.DataFrame) -> str:
    attrs = table.attrs
    return f"Why {attrs['item_name']} for user {attrs['user']}: score {attrs['score']:.3f}"


def _format_note(table: pd.DataFrame) -> str:
    note = _NOTES[table.attrs["values_are"]]
    return f"{note} No path contributes to this score." if table["had"].isna().all() else note


def _select_lifts(table: pd.DataFrame) -> dict[str, float]:
    """Return the lifts to display: all but the prior's, and those that round to zero."""
    lifts = table.attrs["lifts"].items()
    return {part: lift for part, lift in lifts if round(lift, 3) and part != "prior"}


def _format_value(table: pd.DataFrame, value: float) -> str:
    """Format a contribution with fixed decimals, and an attention weight with 4 digits."""
    return f"{value:.4f}" if table.attrs["values_are"] == "contributions" else f"{value:.4g}"


def render_text(table: pd.DataFrame) -> str:
    """Return an explanation as lines for a terminal."""
    lines = [_format_title(table), table.attrs["reason"], ""]
    if lifts := _select_lifts(table):
        lines.append(f"{_LIFTS_HEADING}:")
        lines += [f"{lift:+10.3f}  {_describe_part(table, part)}" for part, lift in lifts.items()]
        lines.append("")
    lines.append(_format_note(table))
    lines += [
        f"{_format_value(table, row.value):>10}  {_describe_row(table, row)}"
        for row in table.itertuples()
    ]
    return "\n".join(lines)


def render_dict(table: pd.DataFrame) -> dict[str, Any]:
    """Return an explanation as a JSON-serializable object."""
    return {"format_version": 1, **table.attrs, "rows": table.to_dict("records")}


def render_json(table: pd.DataFrame) -> str:
    """Return an explanation as indented JSON."""
    return json.dumps(render_dict(table), indent=2, ensure_ascii=False)


def _get_sign_class(value: float) -> str:
    return "down" if value < 0 else "up"


def _render_node(label: str, kind: str, x: float, y: float) -> str:
    """Return an SVG box. A long label keeps its end, where a public KG's relations differ."""
    short = label if len(label) <= 50 else f"{label[:20]}…{label[-28:]}"
    lines = textwrap.wrap(short, 27, max_lines=2, placeholder="…")
    top = y - 8 * (len(lines) - 1)
    texts = "".join(
        f'<text x="{x}" y="{top + 16 * n:.0f}">{escape(line)}</text>'
        for n, line in enumerate(lines)
    )
    frame = f'<rect x="{x - 100}" y="{y - 19:.0f}" width="200" height="38" rx="6"/>'
    return f'<g class="{kind}"><title>{escape(label)}</title>{frame}{texts}</g>'


def _render_path_diagram(table: pd.DataFrame) -> str:
    """Return an SVG of the paths: user, history items, shared entities, explained item."""
    flows: dict[tuple, float] = defaultdict(float)
    columns: list[dict[Any, str]] = [
        {0: f"user {table.attrs['user']}"},
        {},
        {},
        {0: table.attrs["item_name"]},
    ]
    for row in table[table["had"].notna()].itertuples():
        middle = row.part, row.relation, row.entity
        columns[1][row.had] = row.had_name
        columns[2][middle] = (
            f"{row.relation}: {row.entity_name}" if row.entity else _describe_part(table, row.part)
        )
        for step, ends in enumerate([(0, row.had), (row.had, middle), (middle, 0)]):
            flows[step, *ends] += row.value
    if not flows:
        return ""
    height = 48 * max(map(len, columns))
    position = {
        (step, key): (110 + 280 * step, height * (index + 0.5) / len(column))
        for step, column in enumerate(columns)
        for index, key in enumerate(column)
    }
    shapes = []
    max_flow = max(map(abs, flows.values())) or 1
    for (step, start, end), value in flows.items():
        (x, y), (_, y2) = position[step, start], position[step + 1, end]
        curve = f"M{x + 100} {y:.0f}C{x + 140} {y:.0f} {x + 140} {y2:.0f} {x + 180} {y2:.0f}"
        width = 1 + 11 * abs(value) / max_flow
        shapes.append(
            f'<path class="{_get_sign_class(value)}" d="{curve}" stroke-width="{width:.1f}"/>'
        )
    for (step, key), (x, y) in position.items():
        label = columns[step][key]
        kind = "end" if step in (0, 3) else "middle"
        shapes.append(_render_node(label, kind, x, y))
    svg = f'<svg viewBox="0 0 1060 {height}" role="img">{"".join(shapes)}</svg>'
    return f"<h2>Top paths</h2><div class=diagram>{svg}</div>"


def _render_lift_table(table: pd.DataFrame) -> str:
    if not (lifts := _select_lifts(table)):
        return ""
    largest = max(map(abs, lifts.values()))
    rows = "".join(
        f"<tr><td>{lift:+.3f}</td><td>{escape(_describe_part(table, part))}</td><td class=bar>"
        f'<div class="{_get_sign_class(lift)}" style="width: {abs(lift) / largest:.0%}"></div>'
        "</td></tr>"
        for part, lift in lifts.items()
    )
    return f"<h2>{_LIFTS_HEADING}</h2><table>{rows}</table>"


def render_html(table: pd.DataFrame) -> str:
    """Return an explanation as an HTML page with a diagram of its paths."""
    rows = "".join(
        f"<tr><td>{_format_value(table, row.value)}</td>"
        f"<td>{escape(_describe_row(table, row))}</td></tr>"
        for row in table.itertuples()
    )
    header = f"<tr><th>{escape(table.attrs['values_are'])}</th><th>from</th></tr>"
    body = (
        f"<p class=reason>{escape(table.attrs['reason'])}</p>"
        f"{_render_lift_table(table)}{_render_path_diagram(table)}"
        f"<h2>All rows</h2><p>{escape(_format_note(table))}</p><table>{header}{rows}</table>"
    )
    return render_page(_format_title(table), body, _STYLE)
