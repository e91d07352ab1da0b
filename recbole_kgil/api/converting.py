"""The public function that converts data."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_kgil.errors import OptionError
from recbole_kgil.files import atomic_write
from recbole_kgil.options.conversion import ConversionOptions
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.store.directory import check_path_unused

if TYPE_CHECKING:
    from recbole_kgil.ingest.readers.formats import TableSources
    from recbole_kgil.ingest.record import ConversionSummary


def _validate_inputs(
    directory: str | Path | None, sources: dict[str, Any], options: ConversionOptions
) -> None:
    given = options.model_dump(exclude_defaults=True).keys() - {"name", "data_path"}
    if directory is None and "interactions" not in sources:
        raise OptionError("convert needs --interactions, or a directory in the KGAT layout.")
    if directory is not None and (sources or given - {"encoding", "tails", "ordered"}):
        raise OptionError(
            "A directory in a published layout takes only --name, --data_path, --encoding, --tails"
            " and --ordered. Pass your own log as --interactions."
        )
    if "valid" in sources and "test" not in sources:
        raise OptionError("--valid needs --test too.")
    if "test" in sources and options.split_by_time:
        raise OptionError("--split_by_time cannot be combined with --test, which is a given split.")
    if options.ordered:
        for key in given & {"time_column", "time_format"}:
            raise OptionError(f"--{key} cannot be combined with --ordered, which uses no times.")
        if options.split_by_time is False:
            raise OptionError("--split_by_time=false cannot be combined with --ordered.")


def run_conversion(
    directory: str | Path | None, sources: dict[str, Any], values: dict[str, Any]
) -> tuple[Path, "ConversionSummary"]:
    """Convert `directory`, or the tables in `sources` that are not None, with the option `values`.

    Returns:
        The directory of the atomic files, and the summary to print.
    """
    options = validate_options(ConversionOptions, values)
    sources = {name: source for name, source in sources.items() if source is not None}
    _validate_inputs(directory, sources, options)
    check_path_unused(target := options.data_path / options.name)
    from recbole_kgil.ingest.layouts import convert_directory
    from recbole_kgil.ingest.record import read_summary
    from recbole_kgil.ingest.tables import convert_tables

    with atomic_write(target) as temporary:
        temporary.mkdir()
        if directory is None:
            summary = convert_tables(sources, temporary, options)
        else:
            arguments = options.name, options.encoding, options.tails, options.ordered
            convert_directory(directory, temporary, *arguments)
            summary = read_summary(temporary, options.name)
    return target, summary


def convert(
    folder: str | Path | None = None,
    name: str = "",
    data_path: str | Path = "dataset_atomic",
    *,
    interactions: "TableSources | None" = None,
    valid: "TableSources | None" = None,
    test: "TableSources | None" = None,
    items: "TableSources | None" = None,
    users: "TableSources | None" = None,
    triplets: "TableSources | None" = None,
    links: "TableSources | None" = None,
    names: "TableSources | None" = None,
    min_rating: float | None = None,
    events: list[str] | str | None = None,
    target_events: list[str] | str | None = None,
    basket_column: str | None = None,
    time_format: str | None = None,
    split_by_time: bool | None = None,
    ordered: bool = False,
    column_kinds: dict[str, str] | str | None = None,
    text_encoder: str | None = None,
    tails: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> Path:
    """Convert your own tables, or a directory in the KGAT or S3-Rec layout, to a data set.

    A table is a file, a directory of files, a DataFrame, an Arrow table, a database query written
    as "URL#QUERY", or a list of those.

    Args:
        folder: The directory of a published data set, instead of tables.
        name: The name of the new data set.
        data_path: The directory in which it is created.
        interactions: The log, with a user and an item column. No other table is required.
        valid: With `test`, the validation rows of your own split.
        test: The test rows of your own split.
        items: An item table, whose other columns become item attributes.
        users: A user table, whose other columns become user attributes.
        triplets: Head, relation and tail columns.
        links: Item and entity columns. Without them, an item is the entity with the same id.
        names: Id and display name columns.
        min_rating: The lowest positive rating. By default, the midpoint of the rating scale.
        events: The event types to use. Rows of any other type are non-positive.
        target_events: The event types to predict. By default, the purchase-like type. The other
            types are auxiliary evidence.
        basket_column: The column of basket, order or session ids. By default, found by its name.
        time_format: A format such as "%d/%m/%Y", if the dates are ambiguous.
        split_by_time: Whether the latest events are the test set. By default, if there are times.
        ordered: Whether to use the order of each user's rows instead of timestamps.
        column_kinds: Overrides of the inferred kinds, such as {"zip": "category"}.
        text_encoder: A sentence-transformers model that encodes item text to vectors.
        tails: "own" if the triplets' tails are numbered separately from the items, else "items".
        quiet: Do not print the summary. NAME.json contains it in either case.
        options: Any other flag of `recbole-kgil convert --help`, such as `user_column`.

    Returns:
        The directory of the atomic files.

    Raises:
        DataError: If a table is malformed or ambiguous. Nothing is written.
        OptionError: If an option is unknown or invalid.

    Example:
        >>> convert(name="books", interactions="ratings.csv", items="books.csv", min_rating=3)
        PosixPath('dataset_atomic/books')
    """
    options |= {"name": name, "data_path": data_path, "min_rating": min_rating, "events": events}
    options |= {"target_events": target_events, "basket_column": basket_column, "tails": tails}
    options |= {"time_format": time_format, "split_by_time": split_by_time, "ordered": ordered}
    options |= {"column_kinds": column_kinds, "text_encoder": text_encoder}
    sources = {"interactions": interactions, "valid": valid, "test": test, "items": items}
    sources |= {"users": users, "triplets": triplets, "links": links, "names": names}
    target, summary = run_conversion(folder, sources, options)
    if not quiet:
        print(summary, file=sys.stderr)
    return target
