"""External ids: reading them from a request, resolving them, and typing them in a response."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
import pandas as pd

from recbole_kgil.data.ids import IdMap
from recbole_kgil.errors import DataError
from recbole_kgil.ingest import roles
from recbole_kgil.ingest.parser import EventParser
from recbole_kgil.ingest.readers.sql import is_sql_url
from recbole_kgil.ingest.readers.text import read_ids
from recbole_kgil.ingest.source_table import read_source_table
from recbole_kgil.options.conversion import ReadingOptions
from recbole_kgil.options.resolve import validate_options

Id: TypeAlias = str | int | np.integer
Ids: TypeAlias = Id | Iterable[Id] | pd.DataFrame
IdKind: TypeAlias = Literal["user", "item"]
WarningCallback: TypeAlias = Callable[[str], None]

_DELIMITED_SUFFIXES = (".csv", ".tsv")
_TABLE_SUFFIXES = (".parquet", ".jsonl", ".xlsx", ".gz", ".zip")


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def format_id(value: object, keyword: str) -> str:
    """Return one id as text. `keyword` labels the `DataError` for a value that is no id."""
    if isinstance(value, str):
        return value.strip()
    if type(value) is int:  # fast path
        return str(value)
    if value is None or isinstance(value, bool | np.bool_ | bytes):
        raise DataError(f"{keyword}: an id is text or an integer, not {value!r:.40}.")
    if isinstance(value, SupportsIndex) and getattr(value, "ndim", 0) == 0:
        return str(value.__index__())
    if not _is_scalar(value):
        raise DataError(f"{keyword}: an id is text or an integer, not a list or a mapping.")
    if pd.isna(value):
        raise DataError(f"{keyword} has a missing value. Remove it.")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return f"{value:.0f}"  # pandas stores an integer column with a missing value as floats
    return str(value)


def format_ids(values: object, keyword: str) -> list[str]:
    """Return one id, or a collection of ids, as a list of texts."""
    if isinstance(values, Mapping):
        raise DataError(f"{keyword} takes a list, not a mapping.")
    if isinstance(values, np.ndarray | pd.Series | pd.Index):
        values = values.tolist()
    if not isinstance(values, Iterable) or _is_scalar(values):
        return [format_id(values, keyword)]
    return [value.strip() if type(value) is str else format_id(value, keyword) for value in values]


def read_table_file(source: str, encoding: str = "utf-8") -> pd.DataFrame:
    """Read a table file or a SQL source, with every cell as text."""
    options = validate_options(ReadingOptions, {"encoding": encoding})
    table = read_source_table(source, "interactions", options)
    return pd.DataFrame({name: table.get_texts(name) for name in table.columns})


def read_id_file(source: str) -> list[str] | pd.DataFrame:
    """Read the argument of "@FILE": a table with a header, or else one id on each line."""
    suffix = Path(source).suffix.lower()
    if is_sql_url(source) or suffix in _TABLE_SUFFIXES:
        return read_table_file(source)
    lines = read_ids(Path(source))
    cells = re.split('[,;\t"]', lines[0]) if lines and suffix in _DELIMITED_SUFFIXES else []
    has_header = any(roles.is_known_column_name(cell, "interactions") for cell in cells)
    return read_table_file(source) if has_header else lines


def reset_named_index(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its named index levels as columns."""
    levels = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(levels) if levels else table


class IdReader:
    """Reads a request's ids as `convert` read those of the run's data.

    Args:
        conversion: The run's conversion record, or None if its data was not converted.
        load_event_types: Returns the run's auxiliary event types. It is called on first need.
    """

    def __init__(
        self,
        conversion: dict[str, Any] | None,
        load_event_types: Callable[[], tuple[str, ...]] = tuple,
    ) -> None:
        self._conversion, self._load_event_types = conversion, load_event_types
        self._id_parser = EventParser(conversion)
        self._options = (conversion or {}).get("choices", {}).get("options", {})

    @cached_property
    def event_parser(self) -> EventParser:
        """The parser of event tables. Without a conversion record it needs the event types."""
        return EventParser(self._conversion, self._load_event_types())

    def find_columns(self, table: pd.DataFrame, role: str) -> list[str]:
        """Return the columns named as in the run's data, or else named like `role`."""
        names = [name for name in table if isinstance(name, str)]
        for expected in self._options.get(f"{role}_column") or role, role:
            key = roles.normalize_column_name(expected)
            if found := [name for name in names if roles.normalize_column_name(name) == key]:
                return found
        return roles.find_role_columns(names, role)

    def is_event_column(self, name: object) -> bool:
        """Return whether a column has a role in an event, in the run's data or by its name."""
        return isinstance(name, str) and (
            name in ("type", *self._options.values())
            or roles.is_known_column_name(name, "interactions")
        )

    def has_users(self, value: object) -> bool:
        """Return whether `value` is a mapping, or a table with a user column."""
        if isinstance(value, pd.DataFrame):
            return bool(self.find_columns(reset_named_index(value), "user"))
        return isinstance(value, Mapping)

    def find_id_column(self, table: pd.DataFrame, kind: IdKind, keyword: str) -> str:
        """Return the name of the column of users or items. It is never chosen by position.

        Raises:
            DataError: There is no such column, or more than one.
        """
        found = self.find_columns(table, kind)
        if not found and not self.find_columns(table, "item" if kind == "user" else "user"):
            found = [*table] if table.shape[1] == 1 else self.find_columns(table, "id")
        if len(found) != 1:
            raise DataError(
                f"{keyword}: the table has no clear {kind} column among"
                f" {', '.join(map(str, table)):.200}. Name it {kind}."
            )
        return found[0]

    def read_id(self, value: object, kind: IdKind, keyword: str) -> str:
        """Return one id, normalized."""
        return self._id_parser.normalize_ids([format_id(value, keyword)], kind)[0]

    def read_ids(
        self, value: object, kind: IdKind, keyword: str, allow_empty: bool = True
    ) -> list[str]:
        """Return the normalized ids of one id, a collection of ids, or a table with their column.

        Raises:
            DataError: A value is no id, a table lacks the column, or the list is empty without
                `allow_empty`. The message starts with `keyword`.
        """
        if isinstance(value, pd.DataFrame):
            table = reset_named_index(value)
            value = table[self.find_id_column(table, kind, keyword)]
        ids = self._id_parser.normalize_ids(format_ids(value, keyword), kind)
        if not ids and not allow_empty:
            raise DataError(f"{keyword}: the list of {kind}s is empty.")
        return ids


class IdResolver(NamedTuple):
    """Maps ids to indices, and handles unknown ids as the request's `unknown` specifies."""

    unknown: str
    warn: WarningCallback

    def __call__(
        self, known: IdMap, ids: list[str], kind: IdKind, outcome: str = "skipped"
    ) -> np.ndarray:
        """Return the index of each id; 0 for an unknown one, which is reported."""
        indices = known.to_index(ids)
        if not indices.all():
            self.report_unknown([ids[at] for at in np.flatnonzero(indices == 0)], kind, outcome)
        return indices

    def report_unknown(self, ids: list[str], kind: str, outcome: str = "skipped") -> None:
        """Warn or raise `DataError` if there are `ids`. It names no id but the caller's own."""
        if not ids:
            return
        message = f"This run has no {kind} {ids[0]:.80}"
        if other_count := len(set(ids)) - 1:
            message += f" (and {other_count:,} more)"
        if self.unknown == "error":
            fix = "give --history alone" if kind == "user" else "add it with update"
            raise DataError(f"{message}. Check the id, or {fix}.")
        self.warn(f"{message}: {outcome}.")


def restore_id_dtype(ids: Iterable[str], is_integer: bool) -> np.ndarray:
    """Return `ids` as int64 if `is_integer` and each is an integer's exact text, else as text."""
    texts = np.array(ids, object)
    if is_integer:
        try:
            numbers = texts.astype(np.int64)
        except (ValueError, OverflowError):
            return texts
        if all(str(number) == text for number, text in zip(numbers.tolist(), texts, strict=True)):
            return numbers
    return texts


class ResponseIds:
    """Ids that `convert` read from an integer column are returned as integers, so tables merge.

    An update may add ids that are not integers; then all ids of that kind are text.
    """

    def __init__(self, users: IdMap, items: IdMap, integer_kinds: Iterable[str]) -> None:
        self._users = users
        self._items = items
        self._integer_kinds = set(integer_kinds)

    @cached_property
    def items(self) -> np.ndarray:
        """(items,): each item's id, by index."""
        return restore_id_dtype(["0", *self._items[1:]], "item" in self._integer_kinds)

    @property
    def has_integer_items(self) -> bool:
        return self.items.dtype != object

    @cached_property
    def has_integer_users(self) -> bool:
        if "user" not in self._integer_kinds:
            return False
        return restore_id_dtype([*filter(None, self._users[1:])], True).dtype != object
