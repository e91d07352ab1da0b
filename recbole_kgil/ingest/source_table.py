"""A user's table in any format, with access to its columns by role, as ids or as text."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.data.ids import PAD
from recbole_kgil.errors import DataError
from recbole_kgil.ingest import roles
from recbole_kgil.ingest.readers.cells import (
    MAX_EXACT_FLOAT_INTEGER,
    cast_to_text,
    contains_substring,
    is_missing,
)
from recbole_kgil.ingest.readers.columns import EncodedColumn, concatenate_tables, map_texts
from recbole_kgil.ingest.readers.formats import TablePart, TableSources, read_parts
from recbole_kgil.ingest.readers.headers import UNNAMED, TableSpec
from recbole_kgil.options.conversion import ReadingOptions

INTEGRAL_FLOAT_PATTERN = r"^(-?\d+)\.0+$"


@dataclass(frozen=True)
class SourceTable:
    """The rows of one input table, with the origin of each for error messages."""

    table: pa.Table
    spec: TableSpec
    parts: list[TablePart]  # with their tables emptied
    origins: np.ndarray | None = None  # (rows,) index among the parts' rows; None is the identity
    _encoded: dict[str, EncodedColumn] = field(default_factory=dict)

    @classmethod
    def from_parts(cls, parts: list[TablePart], spec: TableSpec) -> "SourceTable":
        """Concatenate `parts`, which have the same column names."""
        table = concatenate_tables([part.table for part in parts])
        return cls(table, spec, [part._replace(table=None) for part in parts])

    def __len__(self) -> int:
        return len(self.table)

    @property
    def source(self) -> str:
        """The display name of the first file."""
        return self.parts[0].name

    @property
    def columns(self) -> list[str]:
        """The names of the named columns."""
        return [column for column in self.table.column_names if column != UNNAMED]

    def replace_table(self, table: pa.Table, rows: np.ndarray | None = None) -> "SourceTable":
        """Return a copy with other cells. `rows` gives each new row's index in this table."""
        origins = self.origins
        if rows is not None:
            origins = rows if origins is None else origins[rows]
        return replace(self, table=table, origins=origins, _encoded={})

    def filter_rows(self, mask: np.ndarray) -> "SourceTable":
        """Return the rows where `mask` is true."""
        if mask.all():
            return self
        return self.replace_table(self.table.filter(mask), np.flatnonzero(mask))

    def reject_first_invalid_row(
        self, is_invalid: np.ndarray, cause: str, column: str | None = None
    ) -> None:
        """Raise DataError with the file and line of the first invalid row, if there is one.

        Args:
            is_invalid: (rows,) mask.
            cause: The message. `{}` stands for the row's cell in `column`.
            column: The column whose cell is quoted.
        """
        if not is_invalid.any():
            return
        row = int(is_invalid.argmax())
        if column is not None:
            cell = cast_to_text(self.table[column].slice(row, 1))[0].as_py().strip()
            cause = cause.replace("{}", f"`{cell[:60]}`" if cell else "blank")
        row = row if self.origins is None else self.origins[row]
        for part in self.parts:
            if row < len(part.row_numbers):
                raise DataError(f"{part.name}, {part.unit} {part.row_numbers[row]}: {cause}.")
            row -= len(part.row_numbers)

    def find_column(self, name: str | None) -> str | None:
        """Return the column called `name`, ignoring case and word separators."""
        if name is None or name in self.table.column_names:
            return name
        key = roles.normalize_column_name(name)
        return next((c for c in self.columns if roles.normalize_column_name(c) == key), None)

    def build_column_error(
        self, cause: str, flag: str, candidates: Iterable[str] = ()
    ) -> DataError:
        """Return an error that asks for `flag`. A first row that may be data is not quoted."""
        if candidates or self.spec.header or any(map(self.spec.is_known, self.columns)):
            hint = f"Choose one with --{flag}, from: {', '.join(candidates or self.columns)}"
        else:
            hint = f"If its first row is data, {self.spec.header_hint}. Otherwise pass --{flag}"
        return DataError(f"{self.source} {cause}. {hint}.")

    def resolve_optional_column(
        self, role: str, name: str | None, candidates: list[str] | None = None
    ) -> str | None:
        """Return the column for `role`: the one called `name`, or else the only candidate.

        Raises:
            DataError: If there is no column `name`, or there are several candidates.
        """
        if name is not None:
            if (column := self.find_column(name)) is None:
                raise self.build_column_error(f"has no column {name}", f"{role}_column")
            return column
        if candidates is None:
            candidates = roles.find_role_columns(self.columns, role)
        if len(candidates) > 1:
            cause = f"has no clear {role} column"
            raise self.build_column_error(cause, f"{role}_column", candidates)
        return candidates[0] if candidates else None

    def resolve_column(
        self, role: str, name: str | None, candidates: list[str] | None = None
    ) -> str:
        """Return `resolve_optional_column`, or raise DataError if that is None."""
        if (column := self.resolve_optional_column(role, name, candidates)) is None:
            raise self.build_column_error(f"has no clear {role} column", f"{role}_column")
        return column

    def encode_column(self, column: str) -> EncodedColumn:
        """Return a column dictionary-encoded. The result is cached."""
        if column not in self._encoded:
            encoded = EncodedColumn.from_column(self.table[column])
            if contains_substring(encoded.texts, "\0"):  # pandas truncates a string there
                raise DataError(f"{self.source}: {column} contains a NUL character. Remove it.")
            self._encoded[column] = encoded
        return self._encoded[column]

    def get_texts(self, column: str) -> np.ndarray:
        """Return the trimmed text of every cell of `column`."""
        return self.encode_column(column).to_numpy()

    def sample_texts(self, column: str, row_count: int) -> pa.Array:
        """Return the trimmed text of the first `row_count` cells of `column`."""
        texts = cast_to_text(self.table[column].slice(0, row_count))
        return pc.utf8_trim_whitespace(texts.combine_chunks())

    def get_example(self, column: str) -> str:
        """Return an early non-blank cell of `column`, or ""."""
        return next(filter(None, self.sample_texts(column, 200).to_pylist()), "")

    def parse_optional_ids(self, column: str, is_integer: bool | None = None) -> EncodedColumn:
        """Return a column as ids, which may be blank.

        Args:
            column: The column's name.
            is_integer: Whether the ids are integers, so that 7.0 is 7 and NULL is blank. None
                infers it from the column.

        Raises:
            DataError: If an id is reserved, has a tab or a line break, or is a rounded float.
        """
        ids = self.encode_column(column)
        if pa.types.is_floating(self.table[column].type):
            is_rounded = np.abs(self.table[column].to_numpy()) > np.float64(MAX_EXACT_FLOAT_INTEGER)
            cause = f"{column} is {{}}, a float that has lost digits. Pass these ids as text"
            self.reject_first_invalid_row(is_rounded, cause, column)
        if pc.all(pc.ascii_is_decimal(ids.texts)).as_py():
            return ids
        if ids.is_integer if is_integer is None else is_integer:
            texts = pc.replace_substring_regex(ids.texts, INTEGRAL_FLOAT_PATTERN, r"\1")
            ids = ids.replace_texts(pc.if_else(is_missing(texts), "", texts))
        for is_invalid, cause in (
            (np.asarray(pc.equal(ids.texts, PAD)), f"is {PAD}, an id reserved for padding"),
            (ids.match_texts("[\t\r\n]"), "contains a tab or a line break"),
        ):
            if is_invalid.any():
                self.reject_first_invalid_row(is_invalid[ids.codes], f"{column} {cause}")
        return ids

    def parse_ids(self, column: str, is_integer: bool | None = None) -> np.ndarray:
        """Return `parse_optional_ids` as an array of str, or raise DataError for a blank id."""
        ids = self.parse_optional_ids(column, is_integer)
        self.reject_first_invalid_row(ids.blank_mask, f"{column} is blank")
        return ids.to_numpy()


def _find_filler_rows(table: pa.Table) -> np.ndarray:
    """Return a mask of the empty rows, and of the repeated headers of concatenated files."""
    is_filler = np.ones(len(table), bool)
    for name in table.column_names:
        if name != UNNAMED and is_filler.any():  # few rows remain after the first column
            cells = table[name] if is_filler.all() else table[name].filter(is_filler)
            if pa.types.is_integer(cells.type):
                matches = np.asarray(cells.is_null(), bool)
            else:
                fillers = pa.array(["", name])

                def match_fillers(texts: pa.Array, fillers: pa.Array = fillers) -> pa.Array:
                    return pc.or_(pc.is_in(texts, fillers), pc.ascii_is_space(texts))

                matches = map_texts(cells, match_fillers)
            is_filler[is_filler.copy()] = matches
    return is_filler


def build_table_spec(
    table_name: str, options: ReadingOptions, earlier: ReadingOptions | None = None
) -> TableSpec:
    """Return the parameters for reading a table. See `read_source_table` for the arguments."""
    named = {
        roles.normalize_column_name(value)
        for each in (options, earlier)
        for key, value in each or ()
        if key.endswith("_column") and value
    }
    header = getattr(options, f"{table_name}_header")

    def is_known(cell: str) -> bool:
        is_named = roles.normalize_column_name(cell[:100]) in named
        return is_named or roles.is_known_column_name(cell, table_name)

    return TableSpec(
        table_name,
        is_known,
        header or getattr(earlier, f"{table_name}_header", None),
        prefer_own_header=header is None,
        encoding=options.encoding,
        is_high_cardinality=roles.may_be_time,
    )


def read_source_table(
    sources: TableSources,
    table_name: str,
    options: ReadingOptions,
    earlier: ReadingOptions | None = None,
    allow_empty: bool = False,
) -> SourceTable:
    """Read a table without its empty rows and repeated headers.

    Args:
        sources: A file, a directory, a database URL, a DataFrame, an Arrow table, or a list.
        table_name: interactions, items, users, triplets, links or names.
        options: The reading options.
        earlier: The options of the first conversion, if this table follows it.
        allow_empty: Whether a table without rows is valid.

    Raises:
        DataError: If the table cannot be read, or has no rows.
    """
    spec = build_table_spec(table_name, options, earlier)
    table = SourceTable.from_parts(read_parts(sources, spec), spec)
    table = table.filter_rows(~_find_filler_rows(table.table))
    if not len(table) and not allow_empty:
        raise DataError(f"{table.source} has no rows.")
    return table


def drop_ignored_columns(table: SourceTable, options: ReadingOptions) -> SourceTable:
    """Return `table` without the columns in `options.ignore_columns`."""
    ignored = set(filter(None, map(table.find_column, options.ignore_columns or ())))
    return table.replace_table(table.table.drop_columns([*ignored]))
