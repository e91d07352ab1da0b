"""The commands that use a saved run."""

import argparse
import csv
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from recbole_kgil.api import serving as api
from recbole_kgil.cli.parsing import Command, CommandParser
from recbole_kgil.logs import log_to_console
from recbole_kgil.options.conversion import ReadingOptions
from recbole_kgil.options.serving import (
    AudienceParameters,
    ExplainOptions,
    ExplainParameters,
    ListFlag,
    LoadOptions,
    RecommendParameters,
    ScoreOptions,
    ServerOptions,
    UpdateOptions,
    find_list_flags,
    reject_unknown_options,
)
from recbole_kgil.options.types import Options

if TYPE_CHECKING:
    from pandas import DataFrame

_UPDATE_TABLES = {
    "interactions": "new events: a file, a directory of files or URL#QUERY; may be repeated",
    "items": "rows of the item table; a known item's values replace its earlier ones",
    "users": "rows of the user attribute table; a user needs no event",
    "triplets": "more triplets",
    "links": "items and their entities",
    "names": "display names",
}
_UPDATE_ID_LISTS = {
    "remove_users": "erase these users' ids, events and attributes",
    "restore_users": "lift these users' erasure, so that a table may add their earlier events",
    "remove_items": "stop recommending these items",
    "restore_items": "recommend these removed items again",
}


def _parse_ids(text: str) -> "list[str] | DataFrame":
    """Parse A,B,"C,D" on one or more lines, or read @FILE."""
    if text.startswith("@"):
        from recbole_kgil.serving.ids import read_id_file

        return read_id_file(text[1:])
    rows = csv.reader(io.StringIO(text, newline=None), skipinitialspace=True)
    try:
        return [cell for row in rows for cell in row if cell.strip()]
    except csv.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


class _RunParser(CommandParser):
    """The parser of a command whose first argument is a run."""

    def __init__(self, command: str, function: Command) -> None:
        super().__init__(command, str(function.__doc__))
        self.add_argument("run", help="the run directory")
        self._id_lists: list[str] = []

    def add_list_flag(self, name: str, description: str | None, flag: ListFlag) -> None:
        """Add a flag that may be repeated."""
        parse = _parse_ids if flag.has_ids else str
        self.add_argument(
            f"--{name}", type=parse, action="append", metavar=flag.metavar, help=description
        )
        self._id_lists += [name] * flag.has_ids

    def add_parameters(self, parameters_type: type[Options]) -> None:
        """Add a flag for each field of `parameters_type`."""
        fields, list_flags = parameters_type.model_fields, find_list_flags(parameters_type)
        for name, flag in list_flags.items():
            self.add_list_flag(name, fields[name].description, flag)
        self.add_options(parameters_type, [name for name in fields if name not in list_flags])

    def add_output_flag(self) -> None:
        """Add --output, for a table."""
        description = (
            "a .csv or .parquet file, or a database table as URL#TABLE; default: print CSV"
        )
        self.add_argument("--output", help=description)

    def parse_keywords(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return the run and every given flag as keywords of the command's API function."""
        args, options = self.parse_with_options(arguments)
        keywords = {name: value for name, value in vars(args).items() if value is not None}
        del keywords["debug"]
        for name in keywords.keys() & self._id_lists:
            parts = keywords[name]
            if len(parts) > 1 and not all(isinstance(part, list) for part in parts):
                self.error(f"--{name} has a table, so it cannot be repeated")
            keywords[name] = parts[0] if len(parts) == 1 else [i for part in parts for i in part]
        return options | keywords


def _create_writer(
    output: str | None, header: bytes | None
) -> Callable[[Iterable["DataFrame"]], None]:
    """Return a function that writes blocks to `output`, after checking that it may be replaced.

    `header` matches the start of an earlier output of the same command.
    """
    from recbole_kgil.ingest.readers.sql import is_sql_url, write_sql
    from recbole_kgil.serving.output import check_table_suffix, write_csv, write_table
    from recbole_kgil.serving.replacing import check_output_replaceable

    if not output:
        return partial(write_csv, file=sys.stdout)
    if is_sql_url(output):
        return partial(write_sql, address=output)
    check_table_suffix(Path(output))
    check_output_replaceable(Path(output), header)
    return partial(write_table, path=Path(output))


def _show_progress(blocks: Iterable["DataFrame"]) -> Iterator["DataFrame"]:
    """Yield `blocks` with a progress bar, which starts after the first block's warnings."""
    blocks = iter(blocks)
    yield next(blocks)
    with tqdm(blocks, "recommend", unit=" blocks", initial=1, delay=1, leave=False) as progress:
        yield from progress


def run_recommend(arguments: Sequence[str]) -> None:
    """List the top items for users, a history, a basket or other items, under business rules."""
    parser = _RunParser("recommend", run_recommend)
    parser.add_parameters(RecommendParameters)
    parser.add_output_flag()
    parser.add_argument("--ray_address", help="distribute the users over this running Ray cluster")
    parser.add_options(LoadOptions)
    keywords = parser.parse_keywords(arguments)
    from recbole_kgil.serving.replacing import RECOMMENDATIONS_HEADER

    write = _create_writer(keywords.pop("output", None), RECOMMENDATIONS_HEADER)
    run, threads, ray_address = (keywords.pop(n, None) for n in ("run", "threads", "ray_address"))
    with log_to_console():
        write(_show_progress(api.stream_recommendations(run, threads, ray_address, keywords)))


def run_audience(arguments: Sequence[str]) -> None:
    """List the users who are most likely to interact with each of some items next."""
    parser = _RunParser("audience", run_audience)
    parser.add_parameters(AudienceParameters)
    parser.add_output_flag()
    parser.add_options(LoadOptions)
    keywords = parser.parse_keywords(arguments)
    keywords.setdefault("items", None)
    from recbole_kgil.serving.replacing import AUDIENCE_HEADER

    write = _create_writer(keywords.pop("output", None), AUDIENCE_HEADER)
    with log_to_console():
        write([api.audience(**keywords)])


def run_score(arguments: Sequence[str]) -> None:
    """Score a table of (user, item) pairs."""
    parser = _RunParser("score", run_score)
    description = "a table with a user and an item column: a file, or URL#QUERY"
    parser.add_argument("--pairs", required=True, metavar="FILE", help=description)
    parser.add_argument("--encoding", default="utf-8", help="the text encoding of --pairs")
    parser.add_output_flag()
    parser.add_options(ScoreOptions)
    args, options = parser.parse_with_options(arguments)
    reject_unknown_options(options, ScoreOptions.model_fields, "score")
    from recbole_kgil.serving.ids import read_table_file

    write = _create_writer(args.output, None)
    with log_to_console():
        write([api.score(args.run, read_table_file(args.pairs, args.encoding), **options)])


def run_explain(arguments: Sequence[str]) -> None:
    """Explain one item's score for one user: a reason, the score's parts, and the paths."""
    parser = _RunParser("explain", run_explain)
    fields = ExplainParameters.model_fields
    parser.add_argument("--user", help=fields["user"].description)
    parser.add_argument("--item", required=True, help=fields["item"].description)
    for name, flag in find_list_flags(ExplainParameters).items():
        parser.add_list_flag(name, fields[name].description, flag)
    parser.add_argument("--output", help="also write a .json, .html or .txt file")
    parser.add_options(ExplainOptions)
    keywords = parser.parse_keywords(arguments)
    from recbole_kgil.serving.rendering import render_text

    with log_to_console():
        print(render_text(api.explain(**keywords)))


def run_audit(arguments: Sequence[str]) -> None:
    """Write each triplet's relevance, with a summary and a plot by relation."""
    parser = _RunParser("audit", run_audit)
    parser.add_argument("--output", help="a .csv or .parquet file; default: print the summary only")
    args = parser.parse_args(arguments)
    with log_to_console():
        table = api.audit(args.run, args.output)
    from recbole_kgil.serving.auditing import summarize_by_relation

    print(summarize_by_relation(table).to_string(index=False, float_format="{:.3f}".format))


def run_export(arguments: Sequence[str]) -> None:
    """Write the user, item and entity vectors, with their ids."""
    parser = _RunParser("export", run_export)
    parser.add_argument("--output", required=True, help="the directory to create")
    args = parser.parse_args(arguments)
    with log_to_console():
        print(json.dumps(api.export(args.run, args.output), indent=2))


def run_update(arguments: Sequence[str]) -> None:
    """Write a new run with new rows, removals or business rules, without training."""
    parser = _RunParser("update", run_update)
    parser.add_argument("--output_dir", required=True, metavar="NEW", help="the new run directory")
    for name, description in _UPDATE_TABLES.items():
        parser.add_argument(f"--{name}", action="append", metavar="FILE", help=description)
    for name, description in _UPDATE_ID_LISTS.items():
        parser.add_list_flag(name, description, ListFlag())
    description = "a YAML file of rules that every later request obeys; replaces the stored rules"
    parser.add_argument("--rules", metavar="FILE", help=description)
    parser.add_options(UpdateOptions)
    parser.add_options(ReadingOptions)
    keywords = parser.parse_keywords(arguments)
    with log_to_console():
        print(api.update(**keywords).to_json())


def run_serve(arguments: Sequence[str]) -> None:
    """Serve requests over HTTP. If RUN is a symbolic link, follow it to each new run."""
    parser = _RunParser("serve", run_serve)
    parser.add_options(ServerOptions)
    args, options = parser.parse_with_options(arguments)
    reject_unknown_options(options, ServerOptions.model_fields, "serve")
    api.serve(args.run, **options)


COMMANDS: dict[str, Command] = {
    "recommend": run_recommend,
    "audience": run_audience,
    "explain": run_explain,
    "score": run_score,
    "update": run_update,
    "serve": run_serve,
    "audit": run_audit,
    "export": run_export,
}
