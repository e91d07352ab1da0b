"""The command table, merged from the `COMMANDS` of each module, and the `check` command."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict

from recbole_kgil.api.checking import check
from recbole_kgil.cli import converting, evaluation, experiments, serving, training
from recbole_kgil.cli.parsing import Command, CommandParser
from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.options.data import DataOptions
from recbole_kgil.registry import import_user_module


def run_check(arguments: Sequence[str]) -> None:
    """Count a data set, and report duplicates, KG coverage and overlap between splits."""
    parser = CommandParser("check", str(run_check.__doc__))
    parser.add_config_files()
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_options(DataOptions)
    args, options = parser.parse_with_options(arguments)
    report = check(config_files=args.config_files, **options)
    print(json.dumps(asdict(report), indent=2) if args.json else report)


COMMANDS: dict[str, Command] = {
    **converting.COMMANDS,
    "check": run_check,
    **training.COMMANDS,
    **evaluation.COMMANDS,
    **serving.COMMANDS,
    **experiments.COMMANDS,
}


def _format_command_list() -> str:
    """Return the help section that lists each command with its docstring's first line."""
    lines = [
        f"  {name:<10} {str(command.__doc__).splitlines()[0]}" for name, command in COMMANDS.items()
    ]
    return "\n".join(["other commands, each with its own --help:", *lines])


def _import_modules(arguments: Sequence[str]) -> list[str]:
    """Import the module of each --import flag, and return the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--import", dest="modules", nargs="?", action="append", default=[])
    args, remaining = parser.parse_known_args(arguments)
    for module in args.modules:
        if not module:
            raise OptionError("--import needs a module name or a .py file, as in --import=mine.py.")
        import_user_module(module)
    return remaining


def run_command(arguments: Sequence[str]) -> int:
    """Run the command that `arguments[0]` names, or train if it is a flag.

    Returns:
        The exit status.

    Raises:
        OptionError: The command name is unknown, or a module of --import is missing.
    """
    arguments = _import_modules(arguments)
    if not arguments or arguments[0].startswith("-"):
        training.run_train(arguments, _format_command_list())
        return 0
    name = arguments[0]
    if name not in COMMANDS:
        raise OptionError(
            f"Unknown command {name}.{suggest_name(name, COMMANDS)} Commands:"
            f" {', '.join(COMMANDS)}. Without a command, recbole-kgil trains a model."
        )
    return COMMANDS[name](arguments[1:]) or 0
