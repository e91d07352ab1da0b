"""Conversion of a user's tables to atomic files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.ingest import roles
from recbole_kgil.ingest.attribute_tables import AttributeTable, read_item_table, read_user_table
from recbole_kgil.ingest.events import ParsedLog, parse_log
from recbole_kgil.ingest.graph import GraphTables, build_graph, check_items_linked
from recbole_kgil.ingest.items import build_catalogue, find_column
from recbole_kgil.ingest.log_attributes import extract_log_item_columns
from recbole_kgil.ingest.readers.formats import TableSources
from recbole_kgil.ingest.readers.writing import write_atomic
from recbole_kgil.ingest.record import ConversionState, ConversionSummary, write_record
from recbole_kgil.ingest.source_table import SourceTable, drop_ignored_columns, read_source_table
from recbole_kgil.ingest.users import build_user_attributes
from recbole_kgil.options.conversion import ConversionOptions, ReadingOptions

_ATOMIC_FIELDS = {"time": "timestamp"} | {
    role: f"{role}_id" for role in ("user", "item", "head", "relation", "tail", "entity", "basket")
}
_REQUIRED_TABLES = {  # each option needs one of these tables
    **{f"{name}_header": [name] for name in ("items", "users", "triplets", "links", "names")},
    **dict.fromkeys(["head_column", "relation_column", "tail_column", "tails"], ("triplets",)),
    "entity_column": ["links"],
    "id_column": ["items", "users", "names"],
}


def check_required_tables(options: ReadingOptions, sources: Mapping[str, TableSources]) -> None:
    """Raise OptionError for an option whose table is not among `sources`."""
    for key, tables in _REQUIRED_TABLES.items():
        if getattr(options, key) is not None and not sources.keys() & set(tables):
            raise OptionError(f"--{key} has no effect without --{' or --'.join(tables)}.")


def resolve_item_options(
    options: ReadingOptions, tables: Mapping[str, SourceTable]
) -> ReadingOptions:
    """Return `options` without the column names that refer to another table."""
    item_table = tables.get("items") or tables.get("interactions")
    changes: dict[str, object] = {}
    for key, other_names in ("id_column", ["names", "users"]), ("name_column", ["names"]):
        name = getattr(options, key)
        is_elsewhere = any(tables[n].find_column(name) for n in other_names if n in tables)
        if is_elsewhere and not (item_table and item_table.find_column(name)):
            changes[key] = None
    if "users" in tables and "items" not in tables and options.column_kinds:
        # A kind for a user column must not select the log's copy of it as an item attribute.
        configured = options.column_kinds.items()
        changes["column_kinds"] = {
            c: k for c, k in configured if not tables["users"].find_column(c)
        }
    return options.model_copy(update=changes)


def check_column_kinds(options: ReadingOptions, *attribute_tables: AttributeTable | None) -> None:
    """Raise DataError if column_kinds names a column that none of `attribute_tables` has."""
    columns = [name for t in attribute_tables if t for name in (*t.columns, *t.vectors)]
    for name in options.column_kinds or ():
        if roles.normalize_column_name(name) != "year":  # may be derived from the titles
            find_column(columns, name, "column_kinds")


def get_used_ids(column: pd.Series) -> pd.Index:
    """Return the categories that occur in a categorical column."""
    occurs = np.zeros(len(column.cat.categories), bool)
    occurs[column.array.codes] = True
    return column.cat.categories[occurs]


def _read_source_tables(
    sources: Mapping[str, TableSources], options: ReadingOptions
) -> dict[str, SourceTable]:
    tables = {}
    for name, source in sources.items():
        if name in ("valid", "test"):  # these may have a header where the first log has none
            own_options = options.model_copy(update={"interactions_header": None})
            tables[name] = read_source_table(source, "interactions", own_options, options)
        else:
            tables[name] = read_source_table(source, name, options)
    for column in options.ignore_columns or ():
        if not any(table.find_column(column) for table in tables.values()):
            raise DataError(f"No table has the column {column}. Remove it from --ignore_columns.")
    return {name: drop_ignored_columns(table, options) for name, table in tables.items()}


def _parse_logs(
    tables: Mapping[str, SourceTable],
    options: ConversionOptions,
    state: ConversionState,
    summary: ConversionSummary,
) -> dict[str, ParsedLog]:
    """Return the parsed log of each split, by the suffix of its atomic file."""
    first = parse_log(tables["interactions"], options, state, summary, "first")
    if "test" not in tables:
        return {"inter": first}
    later_options = options.model_copy(update={f"{role}_column": None for role in first.by_role})
    logs = {"train.inter": first}
    for split in filter(tables.__contains__, ("valid", "test")):
        logs[f"{split}.inter"] = parse_log(tables[split], later_options, state, summary, "holdout")
    return logs


def _resolve_temporal_split(
    events: pd.DataFrame, table: SourceTable, options: ConversionOptions
) -> bool:
    if options.ordered:
        return True
    if options.split_by_time and "time" not in events:
        raise table.build_column_error("has no time column to split by", "time_column")
    if options.split_by_time is False or "time" not in events:
        return False
    time = events["time"].to_numpy()
    distinct_count = np.count_nonzero(time[1:] != time[:-1]) + 1
    if options.split_by_time and distinct_count < 3:
        raise DataError(
            f"{table.source} has fewer than three distinct times. Remove --split_by_time to split"
            " at random, or replace it with --ordered if each user's rows are in time order."
        )
    return bool(distinct_count >= 3)


def _collect_ids(frames: Mapping[str, pd.DataFrame], column: str) -> pd.Index:
    return pd.Index(pd.unique(np.concatenate([get_used_ids(f[column]) for f in frames.values()])))


def _format_counts(event_count: int, user_count: int, items: pd.Index, graph: GraphTables) -> str:
    text = f"{event_count:,} events of {user_count:,} users with {len(items):,} items"
    if graph.kg.empty:
        return f"{text}, and no triplets."
    entities = graph.link["entity"]
    has_triplet = entities.isin(graph.kg["head"]) | entities.isin(graph.kg["tail"])
    described_count = items.isin(graph.link["item"][has_triplet]).sum()
    text += f"; {len(graph.kg):,} triplets about {described_count:,} of those"
    new_count = (~graph.link["item"].isin(items)).sum()
    return f"{text}, and {new_count:,} more items in the catalogue." if new_count else f"{text}."


def _describe_split(is_given: bool, is_temporal: bool, is_ordered: bool) -> str:
    if is_given:
        return "Split: as given."
    if is_ordered:
        return "Split: by row order; each user's last events are the test set."
    return (
        "Split: temporal; the latest events are the test set." if is_temporal else "Split: random."
    )


def write_atomic_files(files: Mapping[str, pd.DataFrame | None], target: Path, name: str) -> None:
    """Write each non-empty table of `files`, keyed by suffix, to `target`/`name`.SUFFIX."""
    for suffix, table in files.items():
        if table is not None and len(table):
            fields = table.rename(columns=_ATOMIC_FIELDS, copy=False)
            write_atomic(fields, target / f"{name}.{suffix}")


def convert_tables(
    sources: Mapping[str, TableSources], target: Path, options: ConversionOptions
) -> ConversionSummary:
    """Write the atomic files and the conversion record of a data set.

    Args:
        sources: interactions, and any of valid, test, items, users, triplets, links and names.
        target: An existing empty directory.
        options: The conversion options.

    Returns:
        The summary, including the examples that the stored record omits.

    Raises:
        DataError: If a table is malformed or ambiguous.
        OptionError: If an option needs a table that is absent.
    """
    check_required_tables(options, sources)
    if options.text_columns and not options.text_encoder:
        raise OptionError("--text_columns has no effect without --text_encoder.")
    tables = _read_source_tables(sources, options)
    given = options.model_dump(include=set(ReadingOptions.model_fields), exclude_defaults=True)
    state, summary = ConversionState(options=given, is_ordered=options.ordered), ConversionSummary()
    logs = _parse_logs(tables, options, state, summary)
    frames = {suffix: log.to_frame() for suffix, log in logs.items()}
    if not all("time" in frame for frame in frames.values()):
        frames = {key: frame.drop(columns="time", errors="ignore") for key, frame in frames.items()}
    first, *later_logs = logs.values()
    is_temporal = "inter" in frames and _resolve_temporal_split(
        frames["inter"], first.table, options
    )
    logged_users, logged_items = _collect_ids(frames, "user"), _collect_ids(frames, "item")

    item_options = resolve_item_options(options, tables)
    if "items" in tables:
        items = read_item_table(tables["items"], logged_items, item_options, state, summary)
    else:
        items = extract_log_item_columns(first, item_options, state, summary, is_first=True)
        for log in later_logs:
            later_items = extract_log_item_columns(log, item_options, state, summary, False)
            items = items.append_new_ids(later_items)
    users = user_attributes = None
    if "users" in tables:
        is_for_items = "items" in tables and item_options.id_column is not None
        user_options = options.model_copy(update={"id_column": None} if is_for_items else {})
        users = read_user_table(tables["users"], logged_users, user_options, state, summary)
        user_attributes = build_user_attributes(users, options, state, summary)
    check_column_kinds(options, items, users)
    catalogue = build_catalogue(items, item_options, state, summary, is_first=True)
    graph = build_graph(catalogue, logged_items, tables, options, state, summary)
    if tables.keys() & {"items", "triplets", "links"}:
        check_items_linked(graph, logged_items, first.table.source)

    event_count = sum(map(len, frames.values()))
    summary.notes.append(_format_counts(event_count, len(logged_users), logged_items, graph))
    summary.notes.append(_describe_split("test" in tables, is_temporal, options.ordered))
    files = frames | graph._asdict() | {"userattr": user_attributes, "itemvalue": catalogue.values}
    if catalogue.vectors is not None:
        files["itemvec"] = pd.DataFrame({"item": catalogue.vectors.ids})
        np.save(target / f"{options.name}.itemvec.npy", catalogue.vectors.matrix)
    write_atomic_files(files, target, options.name)
    is_typed = all(part.is_typed for part in first.table.parts)
    types = {role: first.table.table[first.by_role[role]].type for role in ("user", "item")}
    record = {
        "split_by_time": is_temporal,
        "integer_ids": [
            role for role, type_ in types.items() if is_typed and pa.types.is_integer(type_)
        ],
    }
    if options.ordered:
        record["ordered"] = True
    write_record(target, options.name, state, summary, **record)
    return summary
