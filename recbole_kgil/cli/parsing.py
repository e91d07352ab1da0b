"""Argument parsing: a command's own flags, and --key=value or --key value for each option."""

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, NoReturn, get_args

from pydantic.fields import FieldInfo

from recbole_kgil.errors import OptionError
from recbole_kgil.options.kgilplus import KGILPlusOptions
from recbole_kgil.options.listing import format_option_lines
from recbole_kgil.options.types import Options

# A command takes the arguments after its name. It may return an exit status; None is 0.
Command = Callable[[Sequence[str]], int | None]

_BOOLEAN_LITERALS = ("true", "false", "yes", "no", "on", "off", "1", "0", "null", "none")


class _StoreOptionAction(argparse.Action):
    """Store the value as text, for the option's own type to parse."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: Any, text: Any, flag: str | None = None
    ) -> None:
        if text is None:
            parser.error(f"{flag} needs a value")
        if self.dest in args.options:
            parser.error(f"{flag} is given twice")
        args.options[self.dest] = text


def _is_boolean(field: FieldInfo) -> bool:
    return bool in (field.annotation, *get_args(field.annotation))


def _parse_option_name(argument: str) -> str | None:
    """Return "output_dir" for --output-dir=run, and None for an argument that is no flag."""
    name = argument.partition("=")[0][2:]
    return name.replace("-", "_") if argument.startswith("--") and name.strip("-") else None


class CommandParser(argparse.ArgumentParser):
    """The parser of one command. It raises `OptionError` where argparse would exit.

    Args:
        command: The command's name; empty for training.
        description: The text above the flags in --help.
    """

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            f"recbole-kgil {command}".strip(),
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_argument("--debug", action="store_true", help="show the traceback of an error")
        self.add_argument(  # `commands.run_command` consumes it; it is declared for --help
            "--import",
            metavar="MODULE",
            help="first import this module or .py file, such as one with your own model",
        )
        self._fields: dict[str, FieldInfo] = {}
        self._boolean_options: set[str] = set()

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See `{self.prog} --help`.")

    def add_config_files(self) -> None:
        """Add the flag --config_files."""
        self.add_argument(
            "--config_files",
            nargs="+",
            action="extend",
            default=[],
            metavar="FILE",
            help="YAML files of options; a later file overrides an earlier one, and flags"
            " override all",
        )

    def add_stored_data_flag(self) -> None:
        """Add the flag --stored_data."""
        self.add_argument(
            "--stored_data",
            action="store_true",
            help="use the run's own copy of the data, even if the source files have changed",
        )

    def add_options(self, options_type: type[Options], names: Iterable[str] | None = None) -> None:
        """Add a flag and a help line for the fields `names` of `options_type`, by default all."""
        names = [*(names or options_type.model_fields)]
        self._fields |= {name: options_type.model_fields[name] for name in names}
        lines = format_option_lines(options_type, names, "  --{name}={default}")
        self.epilog = "\n".join([self.epilog or "options, with their defaults:", *lines])

    def _add_option(self, name: str, field: FieldInfo | None) -> None:
        with suppress(argparse.ArgumentError):  # the command declares a flag of that name
            self.add_argument(
                f"--{name}",
                action=_StoreOptionAction,
                nargs="?",
                const=None if field else "true",
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )
            if field and _is_boolean(field):
                self._boolean_options.add(name)

    def _normalize_argument(self, argument: str, next_argument: str) -> str:
        """Return a flag with underscores, and with =true if it is boolean and has no value."""
        name = _parse_option_name(argument)
        if name is None:
            return argument
        _, equals, value = argument.partition("=")
        has_value = equals or next_argument.lower() in _BOOLEAN_LITERALS
        if name in self._boolean_options and not has_value:
            return f"--{name}=true"
        return f"--{name}{equals}{value}"

    def parse_with_options(
        self, arguments: Sequence[str]
    ) -> tuple[argparse.Namespace, dict[str, Any]]:
        """Parse the command's own flags, and collect every other flag as an option.

        An undeclared flag is collected too. It may be a model's option, and option validation
        reports a misspelled name with a suggestion.

        Returns:
            The command's own arguments, and each option's value as text.

        Raises:
            OptionError: A flag is repeated or lacks its value, or a required argument is missing.
        """
        for name, field in self._fields.items():
            self._add_option(name, field)
        for name in filter(None, map(_parse_option_name, arguments)):
            self._add_option(name, KGILPlusOptions.model_fields.get(name))
        options: dict[str, Any] = {}
        normalized = [self._normalize_argument(*pair) for pair in pairwise([*arguments, ""])]
        args = self.parse_args(normalized, argparse.Namespace(options=options))
        del args.options
        if "config_files" in args:  # RecBole takes one argument, with spaces between the files
            names = ([name] if os.path.exists(name) else name.split() for name in args.config_files)
            args.config_files = [*chain.from_iterable(names)]
        return args, options
