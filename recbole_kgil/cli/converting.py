"""The command that converts data."""

from collections.abc import Sequence

from recbole_kgil.api.converting import run_conversion
from recbole_kgil.cli.parsing import CommandParser
from recbole_kgil.options.conversion import ConversionOptions

_TABLE_HELP = {
    "interactions": "the log, with a user and an item column; no other table is required",
    "valid": "the validation rows of your own split",
    "test": "the test rows of your own split",
    "items": "an item table, whose other columns become item attributes",
    "users": "a user table, whose other columns become user attributes",
    "triplets": "head, relation and tail columns",
    "links": "item and entity columns; without it, an item is the entity with the same id",
    "names": "id and display name columns, for items or entities",
}
_FORMAT_HELP = """\
A table is CSV or other delimited text, Excel, JSON lines, Parquet or N-Triples, plain or
compressed; a directory of such files; or a database query, as in
'postgresql://host/shop#SELECT * FROM orders'. Its flag may be repeated."""


def run_convert_command(arguments: Sequence[str]) -> None:
    """Convert your own tables, or a directory in the KGAT or S3-Rec layout, to atomic files."""
    parser = CommandParser("convert", f"{run_convert_command.__doc__}\n\n{_FORMAT_HELP}")
    parser.add_argument("directory", nargs="?", help="a published data set, instead of tables")
    parser.add_argument("--name", required=True, help="name of the new data set")
    for name, description in _TABLE_HELP.items():
        parser.add_argument(f"--{name}", action="append", metavar="TABLE", help=description)
    parser.add_options(
        ConversionOptions, [n for n in ConversionOptions.model_fields if n != "name"]
    )
    parsed, options = parser.parse_with_options(arguments)
    sources = {name: getattr(parsed, name) for name in _TABLE_HELP}
    target, summary = run_conversion(parsed.directory, sources, options | {"name": parsed.name})
    print(f"{summary}\nWritten to {target}")


COMMANDS = {"convert": run_convert_command}
