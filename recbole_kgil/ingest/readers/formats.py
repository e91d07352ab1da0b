"""Selection of a reader by source type and file suffix."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.readers import compression
from recbole_kgil.ingest.readers.columns import build_array, compact_array, concatenate_tables
from recbole_kgil.ingest.readers.delimited import read_delimited
from recbole_kgil.ingest.readers.headers import UNNAMED, TableSpec, normalize_header_cell
from recbole_kgil.ingest.readers.records import read_json, read_ntriples
from recbole_kgil.ingest.readers.sql import is_sql_url, iterate_sql
from recbole_kgil.ingest.readers.workbooks import read_workbook

TableSource: TypeAlias = str | os.PathLike | pd.DataFrame | pa.Table
TableSources: TypeAlias = TableSource | Sequence[TableSource]

_GENERIC_FIELD_NAMES = ("id", "name", "value", "code", "type")  # ambiguous without their parent
_IGNORED_FILE_STEMS = ("readme", "license", "licence", "thumbs", "desktop")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".tar", ".tgz", ".7z", ".rar", ".pkl")


class TablePart(NamedTuple):
    """The rows of one file, DataFrame or query."""

    table: pa.Table
    row_numbers: pd.Index  # (rows,) for error messages
    name: str
    unit: str  # "line" or "row"
    is_typed: bool = False  # in a text format, an integer column is only compacted text


def _convert_frame(frame: pd.DataFrame) -> pa.Table:
    columns = [(str(name), values) for name, values in frame.items()]
    for level, name in enumerate(frame.index.names):
        if name not in frame.columns and (name is not None or frame.index.nlevels == 1):
            values = pd.Series(frame.index.get_level_values(level))
            columns.insert(level, (UNNAMED if name is None else str(name), values))
    return pa.table([build_array(values) for _, values in columns], [name for name, _ in columns])


def flatten_structs(table: pa.Table) -> pa.Table:
    """Replace each struct by its fields, under their own names where those are unambiguous."""
    top_level = set(table.column_names)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    keys = [name if name in top_level else name.rpartition(".")[2] for name in table.column_names]
    return table.rename_columns(
        [
            key if keys.count(key) == 1 and key.lower() not in _GENERIC_FIELD_NAMES else name
            for key, name in zip(keys, table.column_names, strict=True)
        ]
    )


def _check_unique_names(table: pa.Table, name: str) -> None:
    names = table.column_names
    if duplicates := [column for column in names if names.count(column) > 1]:
        raise DataError(f"{name} has two columns named {duplicates[0]}. Rename one.")


def _build_typed_part(table: pa.Table, name: str, spec: TableSpec) -> TablePart:
    """Build the part of a format whose columns have names and types."""
    _check_unique_names(table, name)
    table = flatten_structs(table)
    named = [column for column in table.column_names if column != UNNAMED]
    if spec.header and not spec.prefer_own_header:
        if len(named) != len(spec.header):
            raise DataError(f"--{spec.table_name}_header must name {len(named)} columns of {name}.")
        table = table.select(named).rename_columns(spec.header)
    return TablePart(table, pd.RangeIndex(1, len(table) + 1), name, "row", is_typed=True)


def _count_decoded_bytes(column: pa.Array | pa.ChunkedArray) -> int:
    """Return the size of a column's dictionary-encoded texts after decoding."""
    if isinstance(column, pa.ChunkedArray):
        return sum(map(_count_decoded_bytes, column.chunks))
    if pa.types.is_struct(column.type):
        return sum(map(_count_decoded_bytes, column.flatten()))
    if pa.types.is_nested(column.type):
        return _count_decoded_bytes(column.values)
    if not pa.types.is_dictionary(column.type):
        return 0
    return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0


def _read_parquet(path: Path) -> pa.Table:
    metadata = pyarrow.parquet.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
    compression.check_decompressed_size(path, size)
    # Strings stay dictionary-encoded, so their decoded size is checked before it is allocated.
    leaves = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    table = pyarrow.parquet.ParquetFile(path, read_dictionary=leaves).read()
    compression.check_decompressed_size(path, sum(map(_count_decoded_bytes, table.columns)))
    return table.rename_columns(
        [UNNAMED if name == "__index_level_0__" else name for name in table.column_names]
    )


def _read_query(address: str, spec: TableSpec) -> TablePart:
    name, batches = f"The {spec.table_name} query", []
    for frame in iterate_sql(address, spec.table_name):
        columns = [compact_array(build_array(values)) for _, values in frame.items()]
        batches.append(pa.table(columns, [*map(str, frame.columns)]))
        _check_unique_names(batches[-1], name)
    return _build_typed_part(concatenate_tables(batches), name, spec)


def _read_file(path: Path, name: str, sheet_title: str | None, spec: TableSpec) -> TablePart:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise DataError(f"{name}: {suffix} files are unsupported. Save the table as CSV or .xlsx.")
    try:
        if suffix in (".parquet", ".pq"):
            return _build_typed_part(_read_parquet(path), name, spec)
        if suffix in (".jsonl", ".ndjson", ".json"):
            table, row_numbers, unit = read_json(path, spec.encoding)
            return _build_typed_part(table, name, spec)._replace(row_numbers=row_numbers, unit=unit)
        if suffix in (".xlsx", ".xlsm"):
            return TablePart(*read_workbook(path, sheet_title, spec), name, "row")
    except (*compression.DECOMPRESSION_ERRORS, KeyError, TypeError, SyntaxError) as error:
        raise DataError(f"Cannot read {name} as a {suffix} table: {error}") from None
    if suffix == ".nt":
        return TablePart(*read_ntriples(path, spec.encoding), name, "line")
    return TablePart(*read_delimited(path, spec), name, "line")


def _list_files(directory: Path) -> list[Path]:
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file()
        and not compression.is_hidden(path.relative_to(directory))
        and path.stem.lower() not in _IGNORED_FILE_STEMS
    ]


def _iterate_parts(source: TableSource, spec: TableSpec) -> Iterator[TablePart]:
    if isinstance(source, pd.DataFrame):
        source = _convert_frame(source)
    if isinstance(source, pa.Table):
        yield _build_typed_part(source, f"The {spec.table_name} table", spec)
        return
    if is_sql_url(source):
        yield _read_query(str(source), spec)
        return
    if not isinstance(source, str | os.PathLike):
        raise DataError(
            f"{spec.table_name} must be a path, a database URL, a DataFrame, an Arrow table or a"
            f" list of those, but contains a {type(source).__name__}."
        )
    path, sheet_title = Path(source), None
    if not path.exists() and ".xls" in path.name.lower().partition("#")[0] and "#" in path.name:
        file_name, _, sheet_title = path.name.partition("#")
        path = path.with_name(file_name)
    if not path.exists():
        raise DataError(f"Cannot read {path}: there is no such file or directory.")
    for file in _list_files(path) if path.is_dir() else [path]:
        with compression.open_decompressed(file) as members:
            for name, member in members.items():
                if Path(name).stem.lower() not in _IGNORED_FILE_STEMS or len(members) == 1:
                    yield _read_file(member, name, sheet_title, spec)


def read_parts(sources: TableSources, spec: TableSpec) -> list[TablePart]:
    """Read every source of one table.

    Args:
        sources: A file, a directory, a database URL, a DataFrame, an Arrow table, or a list.
        spec: The table's parameters.

    Returns:
        The parts, each with the column names of the first.

    Raises:
        DataError: If a source cannot be read, or two sources have different columns.
    """
    source_list = sources if isinstance(sources, list | tuple) else [sources]
    parts = [part for source in source_list for part in _iterate_parts(source, spec)]
    if not parts:
        listed = ", ".join(map(str, source_list)) or "an empty list"
        raise DataError(f"There is no file of {spec.table_name} in {listed}.")
    if len(parts) == 1:
        return parts
    first = parts[0]
    names = [name for name in first.table.column_names if name != UNNAMED]
    keys = [normalize_header_cell(name) for name in names]
    for index, part in enumerate(parts):
        by_key = {normalize_header_cell(c): c for c in part.table.column_names if c != UNNAMED}
        if by_key.keys() != set(keys):
            raise DataError(
                f"{part.name} has the columns {', '.join(by_key.values())}, but {first.name} has"
                f" {', '.join(names)}. The files of one table need the same columns."
            )
        table = pa.table([part.table[by_key[key]] for key in keys], names)
        parts[index] = part._replace(table=table)
    return parts
