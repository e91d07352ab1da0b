"""Parsing of the tables of an update, with the state of the first conversion."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from recbole_kgil.data.tables import FORMAT_VERSION, Tables
from recbole_kgil.errors import OptionError
from recbole_kgil.ingest.attribute_tables import (
    AttributeTable,
    get_configured_kind,
    read_item_table,
    read_user_table,
)
from recbole_kgil.ingest.graph import build_graph
from recbole_kgil.ingest.items import build_catalogue, build_verbatim_columns
from recbole_kgil.ingest.log_attributes import extract_log_item_columns
from recbole_kgil.ingest.parser import build_event_frame, parse_later_log, resolve_reading_options
from recbole_kgil.ingest.readers.formats import TableSources
from recbole_kgil.ingest.record import ConversionState, ConversionSummary, load_state
from recbole_kgil.ingest.source_table import drop_ignored_columns, read_source_table
from recbole_kgil.ingest.tables import (
    check_column_kinds,
    check_required_tables,
    resolve_item_options,
)
from recbole_kgil.ingest.users import build_user_attributes
from recbole_kgil.options.conversion import ReadingOptions
from recbole_kgil.options.resolve import validate_options


def _check_kinds_unchanged(flags: ReadingOptions, state: ConversionState) -> None:
    if state.item_attributes and flags.fact_columns:
        raise OptionError("An update keeps the run's attribute columns. Remove --fact_columns.")
    for name, column in (state.item_attributes | state.user_attributes).items():
        if get_configured_kind(name, flags) not in (None, column.kind):
            raise OptionError(
                f"An update keeps the kind of {name}, which is {column.kind}. Remove it from"
                " --column_kinds."
            )


def _extend_record(
    conversion: Mapping[str, Any] | None, state: ConversionState
) -> dict[str, Any] | None:
    """Return `conversion` with `state`, or None without a record or a fitted column."""
    is_fitted = state.item_attributes or state.user_attributes
    if conversion is None and not (is_fitted or state.vector_dimensions or state.text_columns):
        return None
    return {
        "format_version": FORMAT_VERSION,
        **(conversion or {}),
        "choices": state.to_json_value(),
    }


def read_update(
    conversion: Mapping[str, Any] | None,
    *,
    interactions: TableSources | None = None,
    items: TableSources | None = None,
    users: TableSources | None = None,
    triplets: TableSources | None = None,
    links: TableSources | None = None,
    names: TableSources | None = None,
    known_items: Collection[str] = (),
    auxiliary_types: Collection[str] = (),
    **flags: Any,
) -> Tables:
    """Parse tables with the roles, bins, vocabulary and time format of a conversion.

    Args:
        conversion: The run's conversion record. With None, columns are found by their names.
        interactions: New events.
        items: Rows of the item table. A column that no earlier table had is fitted now. If the
            run's graph did not come from item columns, each value is kept as it is instead,
            because new bins or words would match none of its entities.
        users: Rows of the user table.
        triplets: Head, relation and tail columns.
        links: Item and entity columns.
        names: Id and display name columns.
        known_items: The run's items. The log's own columns do not change their attributes.
        auxiliary_types: The run's auxiliary event types.
        flags: Reading options, which override those of the record.

    Returns:
        The tables. Their `conversion` is the record for the updated run.

    Raises:
        DataError: If a table is malformed, or lacks a feedback column of the converted log.
        OptionError: If a flag is invalid, or would change a fitted column.
    """
    given = {"interactions": interactions, "items": items, "users": users}
    given |= {"triplets": triplets, "links": links, "names": names}
    sources = {name: source for name, source in given.items() if source is not None}
    state, summary = load_state(conversion, auxiliary_types), ConversionSummary()
    flag_options = validate_options(ReadingOptions, flags)
    check_required_tables(flag_options, sources)
    _check_kinds_unchanged(flag_options, state)
    first_options = validate_options(ReadingOptions, state.options)
    options = resolve_reading_options(state, flags)
    tables = {
        name: drop_ignored_columns(read_source_table(source, name, options, first_options), options)
        for name, source in sources.items()
    }

    item_options, no_ids = resolve_item_options(options, tables), pd.Index([], object)
    known_ids = pd.Index(
        known_items if isinstance(known_items, pd.Index) else [*known_items], object
    )
    events = pd.DataFrame({"user": pd.Categorical([]), "item": pd.Categorical([])})
    item_table = AttributeTable("items", no_ids, {})
    if table := tables.get("interactions"):
        log = parse_later_log(table, state, flags, summary)
        events = build_event_frame(log)
        item_table = extract_log_item_columns(log, item_options, state, summary, is_first=False)
        item_table = item_table.drop_ids(known_ids)
    if table := tables.get("items"):  # all may be new, so the id column is found by its name
        item_table = read_item_table(table, no_ids, item_options, state, summary)
    user_table = user_attributes = None
    if table := tables.get("users"):
        user_table = read_user_table(table, no_ids, options, state, summary)
        user_attributes = build_user_attributes(user_table, options, state, summary)
    check_column_kinds(options, item_table, user_table)

    is_unfitted = "items" in tables and not state.item_attributes
    has_other_graph = state.has_triplets or not state.log_columns
    is_verbatim = is_unfitted and has_other_graph and len(known_ids) and not options.column_kinds
    had_links = state.has_links
    if is_verbatim:
        state.item_attributes = build_verbatim_columns(item_table, item_options)
        state.has_links |= "triplets" not in tables  # a new item's id may be an entity's id
    is_first = is_unfitted and not is_verbatim and not state.log_columns
    catalogue = build_catalogue(item_table, item_options, state, summary, is_first, known_ids)
    logged_items = events["item"].cat.categories.astype(object)
    if "triplets" in tables:
        logged_items = logged_items.union(known_ids, sort=False)
    graph = build_graph(catalogue, logged_items, tables, options, state, summary)
    state.has_links = had_links  # the links of an update apply to its own rows
    if is_verbatim:
        state.item_attributes = {}
    kg, link, display_names = (table.reset_index(drop=True).astype("category") for table in graph)
    item_values = catalogue.values
    if item_values is not None:
        item_values = item_values.astype({"item": "category", "attribute": "category"})
    return Tables(
        events,
        kg,
        link,
        display_names,
        notes=[*summary.row_notes, *summary.notes],
        conversion=_extend_record(conversion, state),
        user_attributes=user_attributes,
        item_values=item_values,
        item_vectors=catalogue.vectors,
    )
