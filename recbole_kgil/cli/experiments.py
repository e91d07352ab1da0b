"""The commands that train many runs."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import get_args

from recbole_kgil.api import experiments
from recbole_kgil.cli.parsing import Command, CommandParser
from recbole_kgil.options.experiments import (
    JoinOptions,
    ReproduceOptions,
    StudyKind,
    StudyOptions,
    TuneOptions,
)

_RUN_OPTIONS = "It also takes the options of a run, such as --data_path and --threads."


def run_tune(arguments: Sequence[str]) -> None:
    """Search a model's hyperparameters on validation, and test the best configuration once."""
    parser = CommandParser("tune", f"{run_tune.__doc__}\n{_RUN_OPTIONS}")
    parser.add_config_files()
    parser.add_argument("--resume", metavar="DIRECTORY", help="continue an interrupted search")
    parser.add_options(TuneOptions)
    args, options = parser.parse_with_options(arguments)
    search = experiments.tune(config_files=args.config_files, resume=args.resume, **options)
    summary = asdict(search) | {"trials": Counter(trial.status for trial in search.trials)}
    print(json.dumps(summary, indent=2, default=str))


def run_study(arguments: Sequence[str]) -> None:
    """Run one of the paper's experiments over seeds, or a backtest, and write its report."""
    parser = CommandParser("study", f"{run_study.__doc__}\n{_RUN_OPTIONS}")
    parser.add_argument("kind", metavar="KIND", help=", ".join(get_args(StudyKind)))
    parser.add_config_files()
    parser.add_options(StudyOptions, [name for name in StudyOptions.model_fields if name != "kind"])
    args, options = parser.parse_with_options(arguments)
    kind = args.kind.replace("_", "-")
    study = experiments.study(kind, config_files=args.config_files, **options)
    tables = (study.output_dir / "tables.md").read_text("utf-8")
    print(f"{tables}\n{study.verdict}\nReport: {study.output_dir / 'report.html'}")


def run_table(arguments: Sequence[str]) -> None:
    """Print one LaTeX table of studies on several data sets, with the best scores in bold."""
    parser = CommandParser("table", str(run_table.__doc__))
    parser.add_argument(
        "studies", metavar="DIRECTORY", nargs="+", help="finished studies of one kind"
    )
    parser.add_argument("--metrics", help=JoinOptions.model_fields["metrics"].description)
    args = parser.parse_args(arguments)
    print(experiments.table(args.studies, metrics=args.metrics), end="")


def run_reproduce(arguments: Sequence[str]) -> None:
    """Write the KGIL paper's Table 2 as Markdown and LaTeX, with published and measured rows."""
    parser = CommandParser("reproduce", f"{run_reproduce.__doc__}\n{_RUN_OPTIONS}")
    parser.add_options(ReproduceOptions)
    _, options = parser.parse_with_options(arguments)
    print(experiments.reproduce(**options), end="")


COMMANDS: dict[str, Command] = {
    "tune": run_tune,
    "study": run_study,
    "table": run_table,
    "reproduce": run_reproduce,
}
