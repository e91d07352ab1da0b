"""The commands that train a run."""

import argparse
from collections.abc import Sequence

from recbole_kgil.api.training import resume, retrain, run
from recbole_kgil.cli.parsing import Command, CommandParser
from recbole_kgil.options.run import RunOptions
from recbole_kgil.registry import find_model
from recbole_kgil.version import __version__


def _parse_model_name(arguments: Sequence[str]) -> str:
    """Return the value of --model, which determines the other options."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model", nargs="?")
    return parser.parse_known_args(arguments)[0].model or "KGIL"


def run_train(arguments: Sequence[str], command_list: str) -> None:
    """Train a model, select on validation, and test it."""
    parser = CommandParser("", f"{run_train.__doc__}\n\n{command_list}")
    parser.add_config_files()
    parser.add_argument("--resume", metavar="RUN", help="continue an interrupted run")
    parser.add_stored_data_flag()
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_options(find_model(_parse_model_name(arguments)).options)
    args, options = parser.parse_with_options(arguments)
    if args.stored_data and not args.resume:
        parser.error("--stored_data has no effect without --resume")
    options["config_files"] = args.config_files
    if args.resume:
        print(resume(args.resume, stored_data=args.stored_data, **options).to_json())
    else:
        print(run(**options).to_json())


def run_retrain(arguments: Sequence[str]) -> None:
    """Train again on every row that a run serves, with its options, removals and rules.

    Any training option of the run's model may be given too, such as --seed or --epochs.
    """
    parser = CommandParser("retrain", str(run_retrain.__doc__))
    parser.add_argument("run", help="the directory of a trained or updated run")
    parser.add_argument("--output_dir", required=True, metavar="NEW", help="the new run directory")
    parser.add_config_files()
    parser.add_options(RunOptions, ["threads", "use_gpu", "gpu_id", "show_progress"])
    args, options = parser.parse_with_options(arguments)
    print(retrain(args.run, args.output_dir, args.config_files, **options).to_json())


COMMANDS: dict[str, Command] = {"retrain": run_retrain}
