"""RecBole's atomic files as DataFrames. Every id stays text."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.data.ids import PAD
from recbole_kgil.errors import DataError
from recbole_kgil.ingest.readers.columns import EncodedColumn, compact_text, concatenate_columns
from recbole_kgil.ingest.readers.delimited import detect_layout, read_columns
from recbole_kgil.ingest.readers.headers import TableSpec, normalize_header_cell


def reject_first_invalid_line(path: Path, is_invalid: pd.Series, cause: str) -> None:
    """Raise DataError with `cause` for the first true element of a mask indexed by line number."""
    if is_invalid.any():
        raise DataError(f"{path}, line {is_invalid.idxmax()}: {cause}.")


def parse_categorical_numbers(column: pd.Series) -> pd.Series:
    """Parse the texts of a categorical column as numbers, with NaN for any other text."""
    column = column.cat.remove_unused_categories()
    texts = column.cat.categories.astype(str)
    # A hash such as 81e3104049863b72 overflows the exponent in pandas and crashes the process.
    texts = texts.where(~texts.str.contains(r"[eE][-+]?\d{5}"), "")
    values = pd.to_numeric(texts, errors="coerce").to_numpy()
    return pd.Series(values[column.cat.codes], column.index)


def require_numbers(path: Path, column: pd.Series) -> pd.Series:
    """Return a column of `read_table` as floats.

    Raises:
        DataError: If a cell is not a number. The message names its line of `path`.
    """
    if column.dtype != "category":
        return column
    parsed = parse_categorical_numbers(column).astype(float)
    if (is_invalid := parsed.isna()).any():
        cause = f"{column.name} must be a number, but is `{column[is_invalid.idxmax()]}`"
        reject_first_invalid_line(path, is_invalid, cause)
    return parsed


def _compact_numbers(cells: pa.Array) -> pa.Array:
    """Return `cells` as float64 if all are finite numbers, and otherwise dictionary-encoded."""
    with suppress(pa.ArrowInvalid):
        values = pc.utf8_trim_whitespace(cells).cast(pa.float64())
        if pc.all(pc.is_finite(values), min_count=0).as_py():
            return values
    return compact_text(cells)


def _merge_chunks(chunks: Sequence[pa.Array]) -> np.ndarray | pd.Categorical:
    if all(pa.types.is_floating(chunk.type) for chunk in chunks):
        return np.concatenate(chunks)
    column = concatenate_columns([pa.chunked_array([chunk]) for chunk in chunks])
    return EncodedColumn.from_column(column).to_categorical()


def read_table(
    path: Path,
    ids: Sequence[str],
    numbers: Sequence[str] = (),
    *,
    row_name: str,
    encoding: str = "utf-8",
    separator: str | None = None,
    optional: Sequence[str] = (),
    optional_numbers: Sequence[str] = (),
    others: bool = False,
) -> pd.DataFrame:
    """Read an atomic file in batches.

    Args:
        path: The file.
        ids: Required columns, read as categoricals without blank cells.
        numbers: Required columns, read as floats.
        row_name: The noun for one row, for error messages.
        encoding: The text encoding.
        separator: The field separator. None detects it.
        optional: Columns that are read as categoricals if present.
        optional_numbers: Columns that are read if present, as floats if every cell is a number.
        others: Whether to read the remaining columns too, as categoricals under their header cells.

    Returns:
        The columns, indexed by line number. `attrs["floats"]` lists those declared as `:float`.

    Raises:
        DataError: If a required column is missing, or a row is malformed.
    """
    keys = {name: normalize_header_cell(name) for name in (*ids, *numbers)}
    required_keys = set(keys.values())
    spec = TableSpec(
        row_name,
        lambda cell: normalize_header_cell(cell) in required_keys,
        encoding=encoding,
        is_atomic=True,
    )
    layout = detect_layout(path, spec, separator)
    header = layout.header.names
    header_keys = [normalize_header_cell(cell) for cell in header]
    for name in *optional, *optional_numbers:
        if normalize_header_cell(name) in header_keys:
            keys[name] = normalize_header_cell(name)
    for name, key in keys.items():
        if (count := header_keys.count(key)) != 1:
            raise DataError(
                f"{path} needs one column named {name}, but has {count} in"
                f" `{' '.join(header)[:100]}`. Give it a header with {', '.join(keys)}."
            )
    indices = {name: header_keys.index(key) for name, key in keys.items()}
    if others:
        indices |= {cell: i for i, cell in enumerate(header) if cell and i not in indices.values()}
    numeric = {*numbers, *optional_numbers} - {*ids, *optional}

    def compact(name: str, cells: pa.Array) -> pa.Array:
        return _compact_numbers(cells) if name in numeric else compact_text(cells)

    chunks, line_numbers = read_columns(path, layout, spec, indices, compact)
    if line_numbers.empty:
        raise DataError(f"{path} has a header but no {row_name}.")
    columns = {}
    for name in indices:
        columns[name] = _merge_chunks(chunks.pop(name))
        pa.default_memory_pool().release_unused()
    table = pd.DataFrame(columns, line_numbers, copy=False)
    is_header = pd.Series(True, line_numbers)
    for name, index in indices.items():
        is_header &= table[name] == header[index]
    reject_first_invalid_line(path, is_header, "the header appears again; remove this line")
    table.attrs["floats"] = [name for name, i in indices.items() if ":float" in header[i].lower()]
    for name in ids:
        reject_first_invalid_line(path, table[name] == "", f"{name} is blank")
        cause = f"{name} is {PAD}, an id reserved for padding"
        reject_first_invalid_line(path, table[name] == PAD, cause)
    for name in numbers:
        table[name] = require_numbers(path, table[name])
    return table
