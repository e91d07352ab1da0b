"""Parsing of events and ids for a stored run, with the rules of its conversion."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from recbole_kgil.errors import DataError
from recbole_kgil.ingest import roles
from recbole_kgil.ingest.events import ParsedLog, parse_log
from recbole_kgil.ingest.readers.columns import EncodedColumn
from recbole_kgil.ingest.readers.formats import TablePart, TableSources
from recbole_kgil.ingest.readers.records import build_record_table
from recbole_kgil.ingest.record import ConversionState, ConversionSummary, load_state
from recbole_kgil.ingest.source_table import (
    INTEGRAL_FLOAT_PATTERN,
    SourceTable,
    build_table_spec,
    drop_ignored_columns,
    read_source_table,
)
from recbole_kgil.options.conversion import ReadingOptions
from recbole_kgil.options.resolve import validate_options

IdKind: TypeAlias = Literal["user", "item"]

_PERSISTENT_OPTIONS = (
    *("encoding", "ignore_columns", "min_rating", "events", "target_events", "tag_separator"),
    *("tails", "decimal_comma", "text_encoder"),
)
_INTEGRAL_FLOAT = re.compile(INTEGRAL_FLOAT_PATTERN, re.ASCII)


class RequestEvents(NamedTuple):
    """The events of a request, oldest first."""

    user: list[str] | None  # None without a user column
    item: list[str]
    time: np.ndarray | None  # (events,) float64 Unix seconds; NaN, sorted last, for a blank cell
    weight: np.ndarray  # (events,) float32
    returned: np.ndarray  # (events,) float32; a return has the weight 0 and is not resolved
    event_type: list[str]  # "" for the target type
    basket: list[str] | None


def resolve_reading_options(state: ConversionState, flags: Mapping[str, Any]) -> ReadingOptions:
    """Return the options for later tables: `flags` over the persistent options of `state`.

    Raises:
        OptionError: If a flag is unknown or invalid.
    """
    stored = {key: value for key, value in state.options.items() if key in _PERSISTENT_OPTIONS}
    options = validate_options(ReadingOptions, stored | dict(flags))
    ignored = [*dict.fromkeys([*stored.get("ignore_columns", ()), *(options.ignore_columns or ())])]
    return options.model_copy(update={"ignore_columns": ignored or None})


def parse_later_log(
    table: SourceTable, state: ConversionState, flags: Mapping[str, Any], summary: ConversionSummary
) -> ParsedLog:
    """Parse the log of an update.

    Raises:
        DataError: If it lacks a column that the first log or one of `flags` requires.
    """
    log = parse_log(table, resolve_reading_options(state, flags), state, summary, "update")
    flag_roles = {"min_rating": "rating", "events": "event", "target_events": "event"}
    for flag, role in (flag_roles | {"time_format": "time"}).items():
        if role not in log.by_role and flags.get(flag) is not None:
            raise table.build_column_error(f"has no {role} column for --{flag}", f"{role}_column")
    for role in ("rating", "event"):
        if role not in log.by_role and f"{role}_column" in state.options:
            summary.notes.append(f"{table.source} has no {role} column: every row is positive")
    return log


def build_event_frame(log: ParsedLog) -> pd.DataFrame:
    """Return the events of `log` as `Tables.inter`, without the ids of skipped rows."""
    frame = log.to_frame()
    for column in ("user", "item"):
        frame[column] = frame[column].cat.remove_unused_categories()
    return frame


class EventParser:
    """Parses tables and ids as `convert` parsed the data of a run. It is immutable.

    Args:
        conversion: The run's conversion record, or None if it was trained on other atomic files.
        auxiliary_types: The run's auxiliary event types.

    Raises:
        DataError: If the record is corrupt, or is from a newer release.
    """

    def __init__(
        self, conversion: Mapping[str, Any] | None, auxiliary_types: Collection[str] = ()
    ) -> None:
        self._state = load_state(conversion, auxiliary_types)
        self._first_options = validate_options(ReadingOptions, self._state.options)
        self._options = resolve_reading_options(self._state, {})

    def normalize_ids(self, ids: list[str], kind: IdKind) -> list[str]:
        """Return `ids` as convert writes them: among integer ids, 14251.0 becomes 14251."""
        if not self._state.has_integer_ids.get(kind):
            return ids
        return [_INTEGRAL_FLOAT.sub(r"\1", text) if "." in text else text for text in ids]

    def _read_request_table(
        self, source: TableSources | Sequence[Mapping[str, Any]], name: str, options: ReadingOptions
    ) -> SourceTable:
        rows: Any = source
        if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
            part = TablePart(build_record_table(rows), pd.RangeIndex(1, len(rows) + 1), name, "row")
            spec = build_table_spec("interactions", options)
            if rows and not part.table.num_columns:
                raise DataError(f"{name}: each row needs an item.")
            return SourceTable.from_parts([part], spec)
        table = read_source_table(rows, "interactions", options, self._first_options, True)
        if isinstance(source, pd.DataFrame):
            table.parts[0] = table.parts[0]._replace(name=name)
        return table

    def parse_request(
        self, source: TableSources | Sequence[Mapping[str, Any]], name: str = "history"
    ) -> RequestEvents:
        """Parse the events of a request. Only the item column is required.

        A row without a rating, a quantity or a type is a positive interaction of the target type.

        Args:
            source: A list of mappings, or any table that convert reads.
            name: The request parameter, for error messages.

        Raises:
            DataError: If a column is ambiguous, or a cell is invalid.
        """
        table = self._read_request_table(source, name, self._options)
        if not len(table):
            empty = np.empty(0, np.float32)
            return RequestEvents(None, [], None, empty, empty, [], None)
        if self._options.ignore_columns:
            table = drop_ignored_columns(table, self._options)
        fields = parse_log(table, self._options, self._state, ConversionSummary(), "request").fields
        arrays = {k: v for k, v in fields.items() if isinstance(v, np.ndarray)}
        texts = {
            k: v.to_numpy().tolist() for k, v in fields.items() if isinstance(v, EncodedColumn)
        }
        event_count = len(texts["item"])
        return RequestEvents(
            user=texts.get("user"),
            item=texts["item"],
            time=arrays.get("time"),
            weight=arrays.get("weight", np.ones(event_count, np.float32)),
            returned=arrays.get("returned", np.zeros(event_count, np.float32)),
            event_type=texts.get("event_type", [""] * event_count),
            basket=texts.get("basket"),
        )

    def parse_table(self, source: TableSources, **flags: Any) -> pd.DataFrame:
        """Parse a log as `update` does.

        Args:
            source: Any table that convert reads.
            flags: Reading options, which override those of the conversion.

        Returns:
            The events in the shape of `Tables.inter`, oldest first. Returns are not resolved.

        Raises:
            DataError: If a column is missing or ambiguous, or a cell is invalid.
            OptionError: If a flag is unknown or invalid.
        """
        options = resolve_reading_options(self._state, flags)
        table = read_source_table(source, "interactions", options, self._first_options)
        table = drop_ignored_columns(table, options)
        return build_event_frame(parse_later_log(table, self._state, flags, ConversionSummary()))

    def read_ids(
        self,
        source: TableSources | Sequence[Mapping[str, Any]],
        kinds: Sequence[IdKind] = ("user", "item"),
        name: str = "pairs",
        encoding: str = "utf-8",
    ) -> dict[str, list[str]]:
        """Return the id columns of a table, in row order.

        Args:
            source: A list of mappings, or any table that convert reads.
            kinds: The columns to return.
            name: The request parameter, for error messages.
            encoding: The encoding of a text file.

        Raises:
            DataError: If a column is missing or ambiguous, or an id is blank.
        """
        table = self._read_request_table(
            source, name, validate_options(ReadingOptions, {"encoding": encoding})
        )
        ids: dict[str, list[str]] = {kind: [] for kind in kinds}
        for kind in kinds if len(table) else ():
            column = table.find_column(self._state.options.get(f"{kind}_column"))
            column = column or table.find_column(kind)
            candidates = [column] if column else roles.find_role_columns(table.columns, kind)
            if len(candidates) != 1:
                raise DataError(
                    f"{table.source} has no clear {kind} column among"
                    f" {', '.join(table.columns):.200}. Name it {kind}."
                )
            is_integer = self._state.has_integer_ids.get(kind)
            ids[kind] = table.parse_ids(candidates[0], is_integer).tolist()
        return ids
