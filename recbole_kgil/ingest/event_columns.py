"""Assignment of the columns of a log to roles."""

import json
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.errors import DataError
from recbole_kgil.ingest import feedback, kinds, roles, times
from recbole_kgil.ingest.readers.cells import is_missing
from recbole_kgil.ingest.readers.columns import build_array
from recbole_kgil.ingest.record import ConversionState
from recbole_kgil.ingest.source_table import SourceTable
from recbole_kgil.options.conversion import ReadingOptions

# first: infers the state. update: needs every feedback column of the first log. holdout: a
# validation or test table, which may omit them. request: may also omit users, times and cells.
ParseMode: TypeAlias = Literal["first", "update", "holdout", "request"]

MAX_EVENT_TYPES = 100  # a column named `event` with more values lists concerts or the like
_FEEDBACK_ROLES = ("rating", "label", "weight", "event")
_ROLES = ("user", "item", "time", *_FEEDBACK_ROLES, "basket")
_ITEM_LIST_NAMES = ("items", "itemids", "products", "productids", "lineitems")


class EventColumns(NamedTuple):
    """The columns of a log that the parser reads."""

    by_role: dict[str, str]  # the roles in _ROLES, and clock
    statuses: list[str]


def _get_configured_column(
    table: SourceTable, role: str, options: ReadingOptions, state: ConversionState
) -> str | None:
    """Return the column that an option names, or else the one that had `role` at first."""
    key = f"{role}_column"
    return getattr(options, key) or table.find_column(state.options.get(key))


def _parse_item_list(cell: str) -> list:
    try:
        values = json.loads(cell)
    except (ValueError, RecursionError):
        return kinds.split_list_cell(cell, None) if cell else []
    return values if isinstance(values, list) else [cell]


def _read_item_lists(table: SourceTable, column: str) -> pa.Array | None:
    """Return a column as a list array if it has typed lists or bracketed lists as text."""
    cells = table.table[column]
    if pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type):
        return cells.combine_chunks()
    example = table.get_example(column)
    if not (example.startswith("[") and example.endswith("]")):
        return None
    encoded = table.encode_column(column)
    is_list = encoded.match_texts(r"""(?s)^\[\s*([{"'\d].*)?\]$""")
    if not (is_list | is_missing(encoded.texts)).all():
        return None
    lists = [_parse_item_list(cell) for cell in encoded.texts.to_pylist()]
    offsets = np.cumsum([0, *map(len, lists)])
    values = build_array([value for values in lists for value in values])
    return pa.LargeListArray.from_arrays(offsets, values).take(encoded.codes)


def explode_item_lists(
    table: SourceTable, options: ReadingOptions, state: ConversionState
) -> tuple[SourceTable, str | None]:
    """Give each element of a list-valued item column its own row.

    An element is an id, or an object with an item id, whose other fields become columns.

    Returns:
        The table, and the name of the item column if it was exploded.
    """
    name = _get_configured_column(table, "item", options, state)
    candidates = roles.find_role_columns(table.columns, "item")
    candidates = candidates or [*filter(None, map(table.find_column, _ITEM_LIST_NAMES))]
    column = table.find_column(name or (candidates[0] if len(candidates) == 1 else None))
    if column is None or (lists := _read_item_lists(table, column)) is None:
        return table, None
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(lists)), np.maximum(lengths, 1))
    has_element = lengths[rows] > 0  # an empty list becomes one row without an item
    elements = lists.flatten().take(pa.array(np.cumsum(has_element) - 1, mask=~has_element))
    fields = {column: elements}
    if pa.types.is_struct(elements.type):
        fields = dict(zip((field.name for field in elements.type), elements.flatten(), strict=True))
        ids = roles.find_role_columns(fields, "item") or roles.find_role_columns(fields, "id")
        if not ids:
            raise DataError(
                f"{table.source}: the objects in {column} have no item id among"
                f" {', '.join(fields)}. Name that field item_id."
            )
        item_ids = fields.pop(ids[0])
        fields = {f"{column}.{k}" if table.find_column(k) else k: v for k, v in fields.items()}
        fields[column] = item_ids
    exploded = table.table.drop_columns([column]).take(rows)
    for field_name, cells in fields.items():
        exploded = exploded.append_column(field_name, cells)
    return table.replace_table(exploded, rows), column


def _find_time_columns(table: SourceTable, name: str | None, free: list[str]) -> dict[str, str]:
    """Return the time column, and the column of times of day if that is separate."""
    candidates = [column for column in free if roles.may_be_time(column)]
    if name is not None and not candidates:
        return {"time": table.resolve_column("time", name)}
    clocks = [column for column in candidates if times.is_clock(table, column)]
    named = [c for c in roles.find_role_columns(free, "time") if c not in clocks]
    named = [column for column in named if table.get_example(column)]
    dated = [column for column in candidates if times.looks_like_time(table, column)]
    named_dated = [column for column in named if column in dated]
    precise = [column for column in named_dated if roles.normalize_column_name(column) != "date"]
    column = table.resolve_optional_column("time", name, precise or named_dated or dated or named)
    if column is None:
        return {}
    example = table.get_example(column)
    if len(clocks) == 1 and ":" not in example and times.are_dates(pa.array([example]))[0]:
        return {"time": column, "clock": clocks[0]}
    return {"time": column}


def _find_feedback_column(
    table: SourceTable, role: str, name: str | None, free: list[str], is_required: bool
) -> str | None:
    candidates = roles.find_role_columns(free, role)
    if not is_required and role == "event":
        candidates = [c for c in candidates if len(table.encode_column(c).texts) <= MAX_EVENT_TYPES]
    elif not is_required:
        candidates = [column for column in candidates if feedback.is_numeric_column(table, column)]
    if role == "weight" and len(candidates) > 1:  # next to a quantity, `weight` is a mass
        candidates = [c for c in candidates if roles.normalize_column_name(c) != "weight"]
    if is_required:
        return table.resolve_column(role, name, candidates)
    return table.resolve_optional_column(role, name, candidates)


def _check_feedback_columns(
    table: SourceTable,
    columns: EventColumns,
    options: ReadingOptions,
    state: ConversionState,
    mode: ParseMode,
) -> None:
    """Reject a table that lacks a feedback column of the first log: its rows would be positive."""
    missing = {
        name: f"--{role}_column"
        for role in _FEEDBACK_ROLES
        if (name := state.options.get(f"{role}_column")) and role not in columns.by_role
    }
    missing |= {name: "" for name in state.status_columns if not table.find_column(name)}
    ignored = {*map(roles.normalize_column_name, options.ignore_columns or ())}
    for name, flag in missing.items():
        if roles.normalize_column_name(name) in ignored:
            continue
        message = f"{table.source} has no column {name}, which the converted log has"
        if mode == "update" and not state.is_legacy:
            raise DataError(
                f"{message}. Add it{flag and f', name its replacement with {flag}'}, or pass"
                f" --ignore_columns={name} to read these rows without it."
            )
        known_names = [*state.log_columns, *state.log_attribute_columns, *columns.by_role.values()]
        known = [*map(table.find_column, known_names), *columns.statuses]
        for column in table.columns if flag and flag != "--event_column" else ():
            is_candidate = column not in known and not roles.is_identifier(column)
            if is_candidate and feedback.is_numeric_column(table, column):
                raise DataError(
                    f"{message}, and has the unknown numeric column {column}. Rename that to"
                    f" {name}, or remove it."
                )


def find_event_columns(
    table: SourceTable, options: ReadingOptions, state: ConversionState, mode: ParseMode
) -> EventColumns:
    """Assign columns to roles: by `options`, then as in the first log, then by their names.

    Raises:
        DataError: If a required column is missing, or a role has several candidates.
    """
    is_first = mode == "first"
    names = {role: _get_configured_column(table, role, options, state) for role in _ROLES}
    if mode == "request":
        aliases = {"user": ["user"], "item": ["item"], "time": ["time"]}
        aliases["event"] = ["event_type", "event", "type"]
        for role, alias_names in aliases.items():
            names[role] = names[role] or next((n for n in alias_names if n in table.columns), None)
    taken = set(map(table.find_column, names.values()))
    free = [column for column in table.columns if column not in taken]
    by_role = {}
    for role in ("user", "item"):
        candidates = roles.find_role_columns(free, role)
        if role == "item" or mode != "request" or names[role] or candidates:
            by_role[role] = table.resolve_column(role, names[role], candidates)
    if by_role.get("user") == by_role["item"]:
        cause = f"cannot have both users and items in {by_role['item']}"
        raise table.build_column_error(cause, "item_column")
    is_required = {
        "rating": options.min_rating is not None,
        "event": options.events is not None or options.target_events is not None,
    }
    for role in _FEEDBACK_ROLES:
        required = is_first and is_required.get(role, False)
        if column := _find_feedback_column(table, role, names[role], free, required):
            by_role[role] = column
    free = [column for column in free if column not in by_role.values()]
    statuses = [] if state.is_legacy else feedback.find_status_columns(free)
    free = [column for column in free if column not in statuses]
    if not state.is_ordered:
        by_role |= _find_time_columns(table, names["time"], free)
    if options.time_format and "time" not in by_role and is_first:
        raise table.build_column_error("has no time column for --time_format", "time_column")
    if names["basket"]:
        by_role["basket"] = table.resolve_column("basket", names["basket"])
    elif (is_first or "user_column" not in state.options or "basket_column" in state.options) and (
        basket := roles.find_basket_column(free)
    ):
        by_role["basket"] = basket
    columns = EventColumns(by_role, statuses)
    if not is_first:
        _check_feedback_columns(table, columns, options, state, mode)
    return columns
