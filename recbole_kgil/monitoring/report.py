"""The self-contained HTML report of one run."""

from html import escape
from pathlib import Path

import numpy as np
import pandas as pd

from recbole_kgil.files import write_text
from recbole_kgil.monitoring.served_run import ServedRun
from recbole_kgil.options.evaluation import ReportOptions
from recbole_kgil.pages import render_page, render_table
from recbole_kgil.serving.replacing import check_output_replaceable

MAX_LISTED_USERS = 5000  # whose lists give the coverage and popularity figures
TOP_ITEM_COUNT = 20
MAX_NAME_LENGTH = 120
BAR_WIDTH_REM = 8
REPORT_HEADER = rb'<!doctype html><html lang="en">.*<title>Run report: '
# Popularity bands: the upper bound of each, as a share of the items in descending popularity.
_POPULARITY_BANDS = {0.01: "top 1%", 0.05: "1% to 5%", 0.2: "5% to 20%", 1.0: "other 80%"}
_STYLE = """
h2 { font-size: 1.1rem; margin-top: 2.2rem }
h3 { font-size: .95rem; margin: 1.6rem 0 .3rem; overflow-wrap: anywhere }
td, th { font-size: 13px; font-variant-numeric: tabular-nums; vertical-align: top }
td { overflow-wrap: break-word; max-width: 26rem }
small, .note { color: #5b6577 }
.bar { white-space: nowrap }
.bar span { display: inline-block; height: .65rem; margin-right: .4rem; background: #3d6fb6 }
.bar.muted span { background: #aab6c8 }
.figures { display: flex; flex-wrap: wrap; gap: .6rem 2.2rem; margin: 1rem 0 }
.figures b { display: block; font-size: 1.35rem }
.user { display: grid; grid-template-columns: 2fr 3fr; gap: 0 1.5rem; align-items: start }
@media (max-width: 46rem) { .user { grid-template-columns: 1fr } }
"""


def _render_note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _render_figures(figures: dict[str, str]) -> str:
    cells = (f"<div><b>{escape(value)}</b>{escape(name)}</div>" for name, value in figures.items())
    return f'<div class="figures">{"".join(cells)}</div>'


def _render_bars(
    values: np.ndarray, template: str, scale: float = 0, muted: bool = False
) -> list[str]:
    """Return a labelled bar for each value. A full bar is `scale`, by default the maximum."""
    widths = BAR_WIDTH_REM * values / (scale or values.max(initial=0) or 1)
    return [
        f'<div class="bar{" muted" * muted}"><span style="width:{width:.2f}rem"></span>'
        f"{template.format(value)}</div>"
        for value, width in zip(values, widths, strict=True)
    ]


def _render_columns(columns: dict[str, list[str]]) -> str:
    """Return a table whose cells are HTML."""
    table = pd.DataFrame({escape(name): cells for name, cells in columns.items()})
    return render_table(table, escape_cells=False)


def _render_items(run: ServedRun, items: np.ndarray) -> list[str]:
    """Return each item's name, followed by its id if that differs."""
    knowledge, cells = run.scorer.data.knowledge, []
    for item in items.tolist():
        name, item_id = knowledge.get_node_name(item), knowledge.items[item]
        suffix = f" <small><bdi>{escape(item_id[:MAX_NAME_LENGTH])}</bdi></small>"
        cells.append(f"<bdi>{escape(name[:MAX_NAME_LENGTH])}</bdi>{suffix * (name != item_id)}")
    return cells


def _render_overview(run: ServedRun, user_count: int) -> str:
    data = run.scorer.data
    figures = {
        "model": run.scorer.model,
        "users": f"{user_count:,}",
        "recommendable items": f"{data.offered.sum():,}",
        "events": f"{len(data.events):,}",
    }
    if run.has_unix_times:
        figures["latest event"] = f"{pd.Timestamp(run.scorer.log.now, unit='s'):%Y-%m-%d}"
    note = "Lists omit the items that a user has interacted with (repeatable=false)."
    if run.scorer.repeatable:
        note = "Lists may include items that a user has interacted with (repeatable=true)."
    if run.stored.rules:
        note += f" The lists obey the stored rules: {', '.join(run.stored.rules)}."
    return _render_figures(figures) + _render_note(note)


def _render_accuracy(run: ServedRun) -> str:
    result = run.stored.result
    if result is None or not result.test:
        note = "This run has no test metrics. Score it with evaluate --interactions."
        return "<h2>Accuracy</h2>" + _render_note(note)
    rules = {f"{name} (simple rule)": metrics for name, metrics in result.baselines.items()}
    scores = pd.DataFrame({result.model: result.test} | rules).T
    columns = {"model": [escape(name) for name in scores.index]}
    columns |= {name: _render_bars(scores[name].to_numpy(), "{:.4f}") for name in scores}
    note = f"On the {result.data['test']:,} test targets of {result.dataset}, without stored rules."
    if result.test_sample:
        note += f" They belong to a sample of {result.test_sample['users']:,} users."
    if run.stored.is_update:
        note += " These are the metrics of the trained run, before its updates."
    if not rules:
        note += " The run records no simple rule; train it again to compare."
    return "<h2>Accuracy</h2>" + _render_columns(columns) + _render_note(note)


def _render_coverage(run: ServedRun, list_counts: np.ndarray, list_count: int, k: int) -> str:
    items = np.flatnonzero(run.scorer.data.offered)
    degree, counts = run.scorer.item_degree[items], list_counts[items]
    rank_share = (np.argsort(np.argsort(-degree, kind="stable")) + 1) / len(items)
    band = np.searchsorted(list(_POPULARITY_BANDS), rank_share)
    sizes, interactions, recommendations = (
        np.bincount(band, weights, len(_POPULARITY_BANDS)) for weights in (None, degree, counts)
    )
    shares = [values / max(values.sum(), 1) for values in (interactions, recommendations)]
    scale = np.max(shares)
    mean_recommended = counts @ degree / max(counts.sum(), 1)
    mean_interacted = degree @ degree / max(degree.sum(), 1)
    figures = {
        "of the items are recommended": f"{np.count_nonzero(counts) / max(len(items), 1):.1%}",
        "users of a recommended item, on average": f"{mean_recommended:,.0f}",
        "users of an item in a history, on average": f"{mean_interacted:,.0f}",
    }
    columns = {
        "items by popularity": list(_POPULARITY_BANDS.values()),
        "items": [f"{size:,}" for size in sizes],
        "share of interactions": _render_bars(shares[0], "{:.1%}", scale, muted=True),
        "share of recommendations": _render_bars(shares[1], "{:.1%}", scale),
    }
    note = (
        f"From the top {k} of {list_count:,} users. Popularity is an item's number of users. A band"
        " with a larger share of recommendations than of interactions is amplified by the model."
    )
    body = _render_figures(figures) + _render_columns(columns) + _render_note(note)
    return f"<h2>Coverage and popularity bias</h2>{body}"


def _render_top_items(
    run: ServedRun, list_counts: np.ndarray, list_count: int, user_count: int
) -> str:
    items = np.argsort(-list_counts, kind="stable")[:TOP_ITEM_COUNT]
    items = items[list_counts[items] > 0]
    list_shares = list_counts[items] / max(list_count, 1)
    user_shares = run.scorer.item_degree[items] / max(user_count, 1)
    scale = np.max([list_shares, user_shares], initial=0)
    columns = {
        "item": _render_items(run, items),
        "share of lists": _render_bars(list_shares, "{:.1%}", scale),
        "share of users who interacted": _render_bars(user_shares, "{:.1%}", scale, muted=True),
    }
    note = (
        "Look here for items that should not be recommended, such as postage or fees. Exclude them"
        " with update --rules or update --remove_items."
    )
    return "<h2>Most recommended items</h2>" + _render_columns(columns) + _render_note(note)


def _render_user(run: ServedRun, user: int, k: int) -> str:
    data = run.scorer.data
    events = data.events[data.events.user == user]
    recent = events[: -k - 1 : -1]
    history = {"latest events": _render_items(run, recent.item)}
    if run.has_unix_times:
        dates = pd.to_datetime(recent.time, unit="s", errors="coerce").strftime("%Y-%m-%d")
        history["date"] = [f"<nobr>{date}</nobr>" for date in dates]
    if not recent.has_positive_weight.all():
        names = np.array(["non-positive", *data.event_types], object)
        types = np.where(recent.has_positive_weight, "", names[recent.get_column("event_type")])
        history["type"] = [escape(name) for name in types]
    (block,) = run.stream_blocks([data.users[user]], k, reasons=True)
    recommended = {
        "recommended": _render_items(run, block.item),
        "reason": [escape(reason) for reason in block.reasons or []],
    }
    user_id = escape(data.users[user][:MAX_NAME_LENGTH])
    title = f"<h3>User <bdi>{user_id}</bdi> <small>{len(events):,} events</small></h3>"
    return (
        f'{title}<div class="user">{_render_columns(history)}{_render_columns(recommended)}</div>'
    )


def write_run_report(path: Path, options: ReportOptions) -> None:
    """Write the report of the run at `path` to `options.output`.

    Raises:
        OptionError: `options.output` exists, and is not an earlier report.
        RunError: `path` is not a run, or is damaged.
    """
    check_output_replaceable(options.output, REPORT_HEADER)
    run, k = ServedRun(path, options.threads), options.k
    data = run.scorer.data
    users = np.random.default_rng(0).permutation(np.flatnonzero(run.scorer.log.user_degree))
    listed = data.users.take(users[:MAX_LISTED_USERS]).tolist()
    lists = run.rank_items(listed, k) if listed else np.empty((0, k), np.int64)
    list_counts = np.bincount(lists[lists > 0], minlength=len(data.items))
    sections = [
        _render_overview(run, len(users)),
        _render_accuracy(run),
        _render_coverage(run, list_counts, len(listed), k),
        _render_top_items(run, list_counts, len(listed), len(users)),
    ]
    if samples := users[: options.sample_users].tolist():
        sections += ["<h2>Sample users</h2>", *(_render_user(run, user, k) for user in samples)]
    title = f"Run report: {path.resolve().name}"
    write_text(options.output, render_page(title, "".join(sections), _STYLE))
