"""The event parser that convert, update and request tables share."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.errors import DataError
from recbole_kgil.ingest import times
from recbole_kgil.ingest.event_columns import (
    EventColumns,
    ParseMode,
    explode_item_lists,
    find_event_columns,
)
from recbole_kgil.ingest.feedback import FeedbackParser
from recbole_kgil.ingest.readers.cells import cast_to_text, is_missing
from recbole_kgil.ingest.readers.columns import EncodedColumn, map_texts
from recbole_kgil.ingest.record import ConversionState, ConversionSummary
from recbole_kgil.ingest.source_table import SourceTable
from recbole_kgil.options.conversion import ReadingOptions

_MIN_PARALLEL_ROWS = 100_000


@dataclass(frozen=True)
class ParsedLog:
    """The events of a log, and the table that they were parsed from."""

    # Oldest first. user, item, event_type and basket are encoded; time, weight and returned are
    # arrays. A field is absent if every row has its default. Returns are not resolved.
    fields: dict[str, EncodedColumn | np.ndarray]
    table: SourceTable  # one row per event, including the rows without a user or an item
    used_columns: set[str]
    by_role: dict[str, str]
    ids: dict[str, EncodedColumn]  # the user and the item of each row of `table`

    def to_frame(self) -> pd.DataFrame:
        """Return the events in the shape of `Tables.inter`."""
        columns = {
            name: values.to_categorical() if isinstance(values, EncodedColumn) else values
            for name, values in self.fields.items()
        }
        return pd.DataFrame(columns, copy=False)


def _argsort_times(seconds: np.ndarray) -> np.ndarray | slice:
    """Return a stable ordering of the rows by time, with NaN last."""
    if (seconds[1:] >= seconds[:-1]).all():
        return slice(None)
    index_bits = len(seconds).bit_length()
    fits = max(-seconds.min(), seconds.max()) < 2 ** (63 - index_bits)
    if not fits or ((keys := seconds.astype(np.int64)) != seconds).any():
        return np.argsort(seconds, kind="stable")
    keys <<= index_bits  # sorting packed (time, index) keys is ten times faster than argsort
    keys |= np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    keys &= 2**index_bits - 1
    return keys


def _parse_event_times(
    table: SourceTable,
    by_role: dict[str, str],
    options: ReadingOptions,
    state: ConversionState,
    mode: ParseMode,
) -> np.ndarray:
    column = by_role["time"]
    if "clock" in by_role:
        date, clock = (cast_to_text(table.table[by_role[role]]) for role in ("time", "clock"))
        joined = pc.utf8_trim_whitespace(pc.binary_join_element_wise(date, clock, " "))
        table = table.replace_table(pa.table({column: joined}))
    if mode == "request" and not (has_time := ~map_texts(table.table[column], is_missing)).all():
        seconds = np.full(len(table), np.nan)
        if has_time.any():
            timed = table.filter_rows(has_time)
            seconds[has_time] = times.parse_times(timed, column, None, state.time_format)[0]
        return seconds
    seconds, time_format = times.parse_times(table, column, options.time_format, state.time_format)
    if mode == "first":
        state.time_format = time_format
    return seconds


def _parse_baskets(
    table: SourceTable,
    column: str,
    users: EncodedColumn | None,
    state: ConversionState,
    is_first: bool,
) -> EncodedColumn:
    """Return the basket ids, prefixed with the user id if they are only unique per user."""
    baskets = table.parse_optional_ids(column, is_integer=True)
    has_basket = ~baskets.blank_mask
    if users is not None and is_first:
        owners = np.empty(len(baskets.texts), np.int32)
        owners[baskets.codes] = users.codes
        shared_count = ((owners[baskets.codes] != users.codes) & has_basket).sum()
        state.has_per_user_baskets = bool(shared_count > 0.05 * has_basket.sum())
    if users is None or not state.has_per_user_baskets:
        return baskets
    codes, keys = pd.factorize(users.codes.astype(np.int64) << 32 | baskets.codes)
    basket_ids = baskets.texts.take(keys & 0xFFFFFFFF)
    texts = pc.binary_join_element_wise(users.texts.take(keys >> 32), basket_ids, ":")
    prefixed = EncodedColumn(texts, codes.astype(np.int32))
    return prefixed.replace_texts(pc.if_else(pc.equal(basket_ids, ""), "", texts))


def _parse_id_columns(
    table: SourceTable, by_role: dict[str, str], state: ConversionState, mode: ParseMode
) -> dict[str, EncodedColumn]:
    if len(table) >= _MIN_PARALLEL_ROWS:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            names = [name for role, name in by_role.items() if role not in ("time", "clock")]
            [*pool.map(table.encode_column, names)]
    ids: dict[str, EncodedColumn] = {}
    for role in ("user", "item"):
        if column := by_role.get(role):
            if mode == "first":
                state.has_integer_ids[role] = table.encode_column(column).is_integer
            # Without a record, a request's ids stay as they are, as in a plain list of ids.
            is_integer = state.has_integer_ids.get(role, False if mode == "request" else None)
            ids[role] = table.parse_optional_ids(column, is_integer)
            if mode == "request":
                table.reject_first_invalid_row(ids[role].blank_mask, f"{column} is blank")
    return ids


def _describe_roles(
    by_role: dict[str, str], options: ReadingOptions, state: ConversionState
) -> Iterator[tuple[str, str, str]]:
    """Yield the column, the role and the interpretation of each role column."""
    threshold = state.rating_threshold if options.min_rating is None else options.min_rating
    targets = state.target_events or options.events
    descriptions = {
        "user": "integer ids" if state.has_integer_ids["user"] else "ids",
        "item": "integer ids" if state.has_integer_ids["item"] else "ids",
        "time": state.time_format or "",
        "clock": "time of day",
        "rating": "positive above 0" if threshold is None else f"positive from {threshold:g}",
        "label": "positive above 0",
        "weight": "positive above 0",
        "event": f"target: {', '.join(targets)}" if targets else "target: every positive type",
        "basket": "ids per user" if state.has_per_user_baskets else "ids",
    }
    return ((column, role, descriptions[role]) for role, column in by_role.items())


def _record_first_log(
    table: SourceTable,
    columns: EventColumns,
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
) -> None:
    by_role = columns.by_role
    state.log_columns = table.columns
    state.options |= {f"{role}_column": c for role, c in by_role.items() if role != "clock"}
    rows = [*_describe_roles(by_role, options, state)]
    rows += [(column, "status", "non-positive values") for column in state.status_columns]
    for column in table.columns:
        matches = [row for row in rows if row[0] == column] or [(column, "not used", "")]
        for _, role, description in matches:
            summary.add_column("interactions", column, role, description, table.get_example(column))


def _count_rows(summary: ConversionSummary, parser: FeedbackParser) -> None:
    summary.non_positive_rows = dict(Counter(summary.non_positive_rows) + parser.reasons)
    if (types := parser.event_types) is not None:
        counts = np.bincount(types.codes, minlength=len(types.texts)).tolist()
        by_type = Counter(dict(zip(types.texts.to_pylist()[1:], counts[1:], strict=True)))
        summary.auxiliary_rows = dict(Counter(summary.auxiliary_rows) + by_type)


def parse_log(
    table: SourceTable,
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
    mode: ParseMode,
) -> ParsedLog:
    """Parse the rows of a log into events.

    Args:
        table: A log with at least one row.
        options: The reading options.
        state: Filled in the mode "first", and only read in the other modes.
        summary: Receives the counts of skipped, non-positive and auxiliary rows.
        mode: The purpose of the table; see ParseMode.

    Raises:
        DataError: If a column is missing or ambiguous, or a cell is invalid.
    """
    is_first = mode == "first"
    table, exploded_column = explode_item_lists(table, options, state)
    if exploded_column:
        options = options.model_copy(update={"item_column": exploded_column})
    columns = find_event_columns(table, options, state, mode)
    by_role = columns.by_role
    ids = _parse_id_columns(table, by_role, state, mode)
    lacks_item = ids["item"].blank_mask
    lacks_user = ids["user"].blank_mask if "user" in ids else lacks_item
    is_kept = ~(lacks_user | lacks_item)
    if not is_kept.any():
        raise DataError(f"No row of {table.source} has both a user and an item.")
    fields: dict[str, EncodedColumn | np.ndarray] = {**ids}
    kept = table
    if not is_kept.all():
        skipped = {"no user": lacks_user.sum(), "no item": (lacks_item & ~lacks_user).sum()}
        counts = Counter({reason: int(count) for reason, count in skipped.items()})
        summary.skipped_rows = dict(Counter(summary.skipped_rows) + counts)
        needed = {c for role, c in by_role.items() if role not in ids} | {*columns.statuses}
        kept = table.replace_table(table.table.select([*needed] or [by_role["item"]]))
        kept = kept.filter_rows(is_kept)
        fields = {role: column.select_rows(is_kept) for role, column in ids.items()}

    parser = FeedbackParser(kept, by_role, options, state, is_first, mode == "request")
    parser.parse(columns.statuses)
    if is_first and not (parser.weights > 0).any():
        reasons = "; ".join(parser.reasons) or "every event type is auxiliary"
        raise DataError(f"No row of {table.source} is a positive interaction: {reasons}.")
    _count_rows(summary, parser)
    if "time" in by_role:
        fields["time"] = _parse_event_times(kept, by_role, options, state, mode)
    if (parser.weights != 1).any():
        fields["weight"] = parser.weights
    if parser.returned is not None:
        fields["returned"] = parser.returned
    if parser.event_types is not None:
        fields["event_type"] = parser.event_types
    if "basket" in by_role:
        users = fields.get("user")
        assert not isinstance(users, np.ndarray)
        baskets = _parse_baskets(kept, by_role["basket"], users, state, is_first)
        if is_first and not options.basket_column and len(baskets.texts) in (1, len(kept)):
            del by_role["basket"]  # a constant or a row id groups nothing
            state.has_per_user_baskets = False
        else:
            fields["basket"] = baskets
    if isinstance(seconds := fields.get("time"), np.ndarray):
        order = _argsort_times(seconds)
        for name, values in fields.items():
            is_array = isinstance(values, np.ndarray)
            fields[name] = values[order] if is_array else values.select_rows(order)  # type: ignore
    if is_first:
        state.status_columns = parser.status_columns
        _record_first_log(table, columns, options, state, summary)
    return ParsedLog(fields, table, {*by_role.values(), *parser.status_columns}, by_role, ids)
