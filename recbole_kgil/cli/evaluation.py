"""The commands that measure a saved run."""

import json
import sys
from collections.abc import Sequence

from recbole_kgil.api import evaluation, keywords
from recbole_kgil.cli.parsing import Command, CommandParser
from recbole_kgil.logs import log_to_console
from recbole_kgil.options.conversion import ReadingOptions
from recbole_kgil.options.evaluation import FreshEvaluationOptions, ReportOptions
from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.options.run import MACHINE_OPTIONS, RANKING_OPTIONS

REQUIREMENT_FAILED_STATUS = 1


def run_evaluate(arguments: Sequence[str]) -> int:
    """Score a saved run on its held-out splits, or on new rows and against another run."""
    parser = CommandParser("evaluate", str(run_evaluate.__doc__))
    parser.add_argument("run", help="the run directory")
    parser.add_argument(
        "--interactions",
        action="append",
        metavar="FILE",
        help="rows that the run has not seen, as a file or SQLURL#QUERY; may be repeated",
    )
    parser.add_stored_data_flag()
    parser.add_options(FreshEvaluationOptions)
    parser.add_options(KGILOptions, RANKING_OPTIONS + MACHINE_OPTIONS)
    parser.add_options(ReadingOptions)
    args, options = parser.parse_with_options(arguments)
    with log_to_console(show_progress=False):
        result = evaluation.evaluate(
            args.run, args.stored_data, interactions=args.interactions, **options
        )
    print(json.dumps(result, indent=2))
    if result.get("passed", True):
        return 0
    print(f"{args.run} fails --require={options['require']}.", file=sys.stderr)
    return REQUIREMENT_FAILED_STATUS


def run_report(arguments: Sequence[str]) -> None:
    """Write an HTML report of a run: accuracy, popularity bias, top items and sample users."""
    parser = CommandParser("report", str(run_report.__doc__))
    parser.add_argument("run", help="the run directory")
    parser.add_options(ReportOptions)
    args, options = parser.parse_with_options(arguments)
    keywords.check_allowed_options(options, tuple(ReportOptions.model_fields), "report")
    print(evaluation.report(args.run, **options))


COMMANDS: dict[str, Command] = {"evaluate": run_evaluate, "report": run_report}
