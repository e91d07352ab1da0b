"""The KGIL paper's Table 2: one comparison study for each benchmark, beside published scores."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from typing_extensions import TypedDict

from recbole_kgil.errors import OptionError, RunError, TrainingError
from recbole_kgil.experiments.study.measure import RunMeasurement
from recbole_kgil.experiments.study.published import (
    OTHER_SCORES,
    OTHER_SOURCES,
    PUBLISHED_SCORES,
    find_published_scores,
)
from recbole_kgil.experiments.study.request import StudyRequest, build_study_request
from recbole_kgil.experiments.study.study import StudyRun, run_study
from recbole_kgil.experiments.study.tables import (
    DIGITS,
    Bold,
    TextTable,
    escape_latex,
    escape_markdown,
    format_mean_and_deviation,
    to_latex,
    to_markdown,
)
from recbole_kgil.files import write_text
from recbole_kgil.logs import log_to_console
from recbole_kgil.options.experiments import ClusterOptions, ReproduceOptions
from recbole_kgil.options.listing import format_value
from recbole_kgil.options.run import MACHINE_OPTIONS, PATH_OPTIONS
from recbole_kgil.registry import find_model
from recbole_kgil.serving.output import write_table
from recbole_kgil.store import records
from recbole_kgil.store.directory import check_path_unused

RUNS_DIRECTORY = "finished-runs"
METRICS = {"recall@20": "Recall@20", "ndcg@20": "NDCG@20"}
_SHARED_SETTINGS = {"fold_in_valid": True, "metrics": ["Recall", "NDCG"], "topk": [20]}
_MODEL_SETTINGS = {"LightGCN": {"loss": "softmax"}}
_MODEL_TITLES = {"LightGCN": "LightGCN, our recipe"}
_PAPER_NAMES = {"BPR": "BPRMF", "GCMC": "GC-MC", "KGNNLS": "KGNN-LS"}


class Benchmark(NamedTuple):
    """A data set under one protocol."""

    title: str
    dataset: str
    protocol: str  # published disregards the order of a user's items; clean uses it


BENCHMARKS = {
    "lastfm": Benchmark("Last-FM", "lastfm", "published"),
    "yelp2018": Benchmark("Yelp2018", "yelp2018", "published"),
    "mind": Benchmark("MIND", "mind", "published"),
    "amazon-book": Benchmark("Amazon-Book", "amazon-book", "published"),
    "ifashion": Benchmark("iFashion", "ifashion", "published"),
    "mind-ordered": Benchmark("MIND", "mind", "clean"),
    "amazon-book-ordered": Benchmark("Amazon-Book", "amazon-book", "clean"),
}
_TABLES = {
    "The KGIL paper's Table 2, under the published, order-blind protocol": [
        "lastfm",
        "yelp2018",
        "mind",
    ],
    "Other benchmarks, under the published, order-blind protocol": ["amazon-book", "ifashion"],
    "With the order of each user's items: not comparable with any published score": [
        "mind-ordered",
        "amazon-book-ordered",
    ],
}


class RunRecord(TypedDict):
    """The stored schema of one finished run."""

    benchmark: str
    model: str
    seed: int
    valid: dict[str, float]
    test: dict[str, float]
    seconds: float
    overrides: dict[str, Any]  # the user's options that can change a score
    matches_published: bool  # whether the data has the published counts


def _build_request(
    name: str, options: ReproduceOptions, overrides: Mapping[str, Any]
) -> StudyRequest:
    if fixed := sorted(overrides.keys() & {"dataset", "protocol", "model", *_SHARED_SETTINGS}):
        raise OptionError(
            f"reproduce sets {fixed[0]} itself. Select runs with --datasets, --models and --seeds."
        )
    models = [find_model(model).name for model in options.models]
    settings = {
        "kind": "compare",
        "dataset": BENCHMARKS[name].dataset,
        "protocol": BENCHMARKS[name].protocol,
        "variants": {model: {"model": model, **_MODEL_SETTINGS.get(model, {})} for model in models},
        "seeds": options.seeds,
        "output_dir": options.output_dir / name,
    }
    return build_study_request((), {**overrides, **_SHARED_SETTINGS, **settings})


def _save_run(
    directory: Path,
    benchmark: str,
    overrides: Mapping[str, Any],
    run: StudyRun,
    measurement: RunMeasurement,
) -> None:
    """Record a finished run, replacing that of the same benchmark, model and seed."""
    variant = run.cell.variant
    ignored = {"seed", "cache_dir", *MACHINE_OPTIONS, *PATH_OPTIONS, *ClusterOptions.model_fields}
    published = find_published_scores(variant.resolve_options(), run.data)
    record: RunRecord = {
        "benchmark": benchmark,
        "model": variant.label,
        "seed": run.seed,
        "valid": measurement["valid"],
        "test": measurement["test"],
        "seconds": measurement["seconds"],
        "overrides": {key: value for key, value in overrides.items() if key not in ignored},
        "matches_published": published is not None,
    }
    path = directory / RUNS_DIRECTORY / f"{benchmark}.{variant.label}.{run.seed}.json"
    records.save_record(path, dict(record))


def _load_runs(directory: Path) -> pd.DataFrame:
    paths = sorted((directory / RUNS_DIRECTORY).glob("[!.]*.json"))
    if not paths:
        raise RunError(f"{directory} contains no finished run of reproduce.")
    return pd.DataFrame(
        {"benchmark": record["benchmark"], "model": record["model"], "seed": record["seed"]}
        | record["test"]
        | {f"valid_{name}": score for name, score in record["valid"].items()}
        | {"seconds": record["seconds"], "matches_published": record["matches_published"]}
        | {"overrides": format_value(record["overrides"]) if record["overrides"] else ""}
        for record in (records.load_record(path, RunRecord) for path in paths)
    )


def _get_published_scores(benchmark: Benchmark) -> dict[str, tuple[float, ...]]:
    if benchmark.protocol != "published":
        return {}
    scores = PUBLISHED_SCORES[benchmark.dataset].scores | OTHER_SCORES[benchmark.dataset]
    return {f"{_PAPER_NAMES.get(model, model)} †": values for model, values in scores.items()}


def _format_columns(name: str, runs: pd.DataFrame) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the title and the cells, by row label, of each column of the benchmark `name`."""
    published = _get_published_scores(BENCHMARKS[name])
    by_model = runs[runs["benchmark"] == name].groupby("label")
    for index, (metric, title) in enumerate(METRICS.items()):
        means = {row: values[index] for row, values in published.items() if index < len(values)}
        means |= by_model[metric].mean().round(DIGITS).to_dict()
        deviations, best = by_model[metric].std(), max(means.values(), default=None)
        cells = {
            row: format_mean_and_deviation(mean, deviations.get(row)) for row, mean in means.items()
        }
        yield (
            title,
            {row: Bold(text) if means[row] == best else text for row, text in cells.items()},
        )
    times = {row: f"{each['seconds'].mean():.0f} ({len(each)})" for row, each in by_model}
    yield "seconds (runs)", times


def _build_table(title: str, names: list[str], runs: pd.DataFrame) -> TextTable:
    published = [row for name in names for row in _get_published_scores(BENCHMARKS[name])]
    measured = runs.loc[runs["benchmark"].isin(names), "label"]
    rows = list(dict.fromkeys([*published, *measured]))
    columns: dict[tuple[str, str], list[Any]] = {("", "Method"): rows}
    for name in names:
        for column, cells in _format_columns(name, runs):
            columns[BENCHMARKS[name].title, column] = list(map(cells.get, rows))
    return TextTable(title, pd.DataFrame(columns))


def _list_notes(runs: pd.DataFrame) -> list[str]:
    notes = [
        "Rows without † are measured: the mean ± standard deviation over seeds, with"
        " fold_in_valid=true. Hyperparameters and epochs are selected on validation. Seconds are"
        " the mean time to train and test one run, followed by the number of runs.",
        "† Published, usually with the epoch selected on test. Last-FM, Yelp2018 and MIND are from"
        f" {PUBLISHED_SCORES['lastfm'].source}, Amazon-Book from"
        f" {PUBLISHED_SCORES['amazon-book'].source}, and iFashion from"
        f" {PUBLISHED_SCORES['ifashion'].source}. Otherwise, {OTHER_SOURCES}",
        "On MIND and Amazon-Book, a user's items are listed in time order, and the test follows"
        " them. This was found by scoring on the test files. The published models do not read that"
        " order, so only the order-blind tables compare with their scores.",
    ]
    for overrides, group in runs[runs["overrides"] != ""].groupby("overrides"):
        benchmarks = ", ".join(group["benchmark"].unique())
        notes.append(f"{len(group)} runs on {benchmarks} have non-default options: {overrides}.")
    for name in runs.loc[~runs["matches_published"], "benchmark"].unique():
        if BENCHMARKS[name].protocol == "published":
            notes.append(f"The data of {name} does not have the published counts.")
    return notes


def _to_scaled_latex(table: TextTable) -> str:
    """Render `table` scaled to the line width, which needs the graphicx package."""
    latex = to_latex(table).replace(
        r"\begin{tabular}", r"\resizebox{\linewidth}{!}{\begin{tabular}"
    )
    return latex.replace(r"\end{tabular}", r"\end{tabular}}")


def write_paper_table(directory: Path) -> str:
    """Write table2.md, table2.tex and results.csv from the finished runs in `directory`.

    Returns:
        The content of table2.md.

    Raises:
        RunError: No run has finished.
    """
    runs = _load_runs(directory)
    write_table([runs], directory / "results.csv")
    order = {model: index for index, model in enumerate(ReproduceOptions().models)}
    runs = runs.sort_values("model", key=lambda models: models.map(order), kind="stable")
    runs["label"] = runs["model"].replace(_MODEL_TITLES)
    tables = [
        _build_table(title, names, runs)
        for title, names in _TABLES.items()
        if runs["benchmark"].isin(names).any()
    ]
    notes = _list_notes(runs)
    markdown = "\n".join([*map(to_markdown, tables), *(f"{escape_markdown(n)}\n" for n in notes)])
    write_text(directory / "table2.md", markdown)
    latex = [*map(_to_scaled_latex, tables), *(f"{escape_latex(note)}\n" for note in notes)]
    write_text(directory / "table2.tex", "\n".join(latex))
    return markdown


def reproduce_paper_table(options: ReproduceOptions, overrides: Mapping[str, Any]) -> str:
    """Run the selected runs that are not cached, and write the table of all finished runs.

    Args:
        options: The benchmarks, models and seeds, and the output directory.
        overrides: Options of a study or a run, for every selected run.

    Returns:
        The table as Markdown.

    Raises:
        OptionError: An option is invalid, or is one that the benchmarks fix.
        RunError: `output_dir` contains something else, or no finished run.
        TrainingError: A run failed. All other runs are completed and reported first.
    """
    directory = options.output_dir
    if options.report_only:
        if overrides:
            raise OptionError(f"{min(overrides)} has no effect with report_only=true. Remove it.")
        return write_paper_table(directory)
    if not (directory / RUNS_DIRECTORY).is_dir():
        check_path_unused(directory)
    requests = {name: _build_request(name, options, overrides) for name in options.datasets}
    (directory / RUNS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    errors = []
    for name, request in requests.items():
        try:
            with log_to_console(request.run_options.show_progress):
                run_study(request, partial(_save_run, directory, name, overrides))
        except TrainingError as error:
            errors.append(error)
    if errors and not any((directory / RUNS_DIRECTORY).iterdir()):
        raise errors[0]
    markdown = write_paper_table(directory)
    if errors:
        raise errors[0]
    return markdown
