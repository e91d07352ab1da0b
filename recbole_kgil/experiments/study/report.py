"""A study's output files: CSV results, tables, the figure and the HTML report."""

import base64
from html import escape

from matplotlib import rc_context

from recbole_kgil.experiments.study import tables
from recbole_kgil.experiments.study.figures import draw_figure
from recbole_kgil.experiments.study.findings import Study
from recbole_kgil.experiments.study.request import StudyRequest
from recbole_kgil.experiments.study.variants import Variant
from recbole_kgil.files import atomic_write, write_text
from recbole_kgil.options.listing import format_value
from recbole_kgil.options.run import PATH_OPTIONS
from recbole_kgil.pages import render_page
from recbole_kgil.serving.output import write_table

_KIND_DESCRIPTIONS = {
    "compare": "Every model has the same data and splits. The reference is the first model.",
    "ablation": "Each variant removes or changes one component. Its reference is the full model.",
    "sensitivity": "One hyperparameter changes at a time. Its reference is the model's own value.",
    "noise": "A replaced or false tail is that of a random triplet of the same relation. An added"
    " interaction gives a training user a random item. Validation and test are unchanged.",
    "cold-start": "Users by activity are five groups of equal size. In the other two groupings,"
    " each group has a fifth of the training pairs. Group sizes are the first seed's, and the"
    " reference is the first model.",
    "kg-value": "In the shuffled KG, each item has the triplets of a random item.",
    "backtest": "The log ends in consecutive test windows with equal shares of its positive"
    " interactions. Each model and simple rule is trained on all events before a window; the"
    " reference is the first model. For staleness, each trained model is also tested on every later"
    " window, unchanged and after an incremental update with the events before that window; the"
    " reference is the model retrained for the same windows. Intervals are bootstraps over users.",
}
_STYLE = """
img { max-width: 100% }
h2 { font-size: 1.05rem; margin-top: 2rem }
td, th { font-size: 13px; padding: .3rem .4rem }
td { white-space: nowrap; font-variant-numeric: tabular-nums }
"""


def _describe_budget(study: Study, request: StudyRequest) -> str:
    if study.trials is None:
        return "No hyperparameter search was run: each model has the settings below."
    is_shared = study.trials["seed"].nunique() == 1
    return (
        f"Each model had up to {request.study_options.trials} trials, scored on validation only,"
        f" {'on the first seed' if is_shared else 'for each split'}. trials.csv lists them."
    )


def _describe_settings(study: Study, request: StudyRequest, variant: Variant) -> str:
    options = variant.resolve_options()
    defaults = type(options).model_validate({"model": options.model}).dump_settings()
    settings = options.dump_settings("dataset", "show_progress", *PATH_OPTIONS)
    changed = {name: value for name, value in settings.items() if value != defaults[name]}
    note = f"{variant.label}: {format_value(changed) if changed else 'the defaults'}."
    if study.trials is None:
        return note
    if not request.spaces[variant.label]:
        return f"{note} It has no hyperparameter left to search."
    selected = study.trials[study.trials["chosen"] & (study.trials["model"] == variant.label)]
    return f"{note} Validation selected {'; '.join(selected['settings']).replace('{}', 'these')}."


def _describe_method(study: Study, request: StudyRequest) -> list[str]:
    seeds = request.seeds
    notes = [
        _KIND_DESCRIPTIONS[study.kind],
        "Scores are on the test split unless marked valid, under"
        f" protocol={request.run_options.protocol}: the mean ± standard deviation of {len(seeds)}"
        f" seeds from {seeds[0]}. Each run is selected on validation. Change and p refer to"
        f" {study.metric}, by two-sided paired t-tests, each kind with Holm's correction over the"
        " whole study; * marks p below 0.05. The test over seeds covers the variance of training,"
        " and not that of a fixed test set. The test over users covers the sampling of test"
        " users, and not the variance of training.",
        _describe_budget(study, request),
    ]
    if study.kind == "compare":
        notes.append(
            f"Published scores are from {study.published.source}, usually selected on test."
            if study.published
            else "No published score is known for this data under this protocol."
        )
    notes += [_describe_settings(study, request, variant) for variant in request.variants]
    return notes + [f"Failed, and omitted: {failure}" for failure in study.failures]


def write_report(study: Study, request: StudyRequest) -> None:
    """Write all output files into `study.output_dir`, replacing those of an earlier report."""
    directory = study.output_dir
    text_tables = list(tables.build_tables(study))
    write_table([study.runs], directory / "results.csv")
    write_table([study.summary], directory / "summary.csv")
    if study.trials is None:
        (directory / "trials.csv").unlink(missing_ok=True)
    else:
        write_table([study.trials], directory / "trials.csv")
    write_text(directory / "tables.md", "\n".join(map(tables.to_markdown, text_tables)))
    write_text(directory / "tables.tex", "\n".join(map(tables.to_latex, text_tables)))
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # labels are plain text
        figure = draw_figure(study)
        for suffix in "png", "pdf":
            with atomic_write(directory / f"figure.{suffix}") as temporary:
                figure.savefig(temporary, format=suffix, dpi=130)
    image = base64.b64encode((directory / "figure.png").read_bytes()).decode()
    body = [
        f"<p><strong>{escape(study.verdict)}</strong></p>",
        f'<img src="data:image/png;base64,{image}" alt="The tables below, as a figure">',
        *map(tables.to_html, text_tables),
        "<h2>Method</h2>",
        *(f"<p>{escape(note)}</p>" for note in _describe_method(study, request)),
    ]
    title = f"{study.kind} on {study.dataset}"
    write_text(directory / "report.html", render_page(title, "".join(body), _STYLE))
