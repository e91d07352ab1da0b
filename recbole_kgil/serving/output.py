"""Response tables: DataFrames, and CSV or Parquet files."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from pandas._libs.internals import BlockPlacement
from pandas.core.internals.blocks import new_block_2d
from pandas.core.internals.managers import BlockManager

from recbole_kgil.errors import OptionError
from recbole_kgil.files import atomic_write

# A spreadsheet evaluates a cell that starts like a formula, unless an apostrophe precedes it.
# Cells that already start with apostrophes get one more, so that the escaping is reversible.
_FORMULA = re.compile(r"^('*(?:[=@\t\r\n\uff1d\uff0b\uff0d\uff20]|[+-](?!\d+(?:\.\d+)?\Z)))")
_NEEDS_QUOTES = re.compile('[,;\t"\r\n]')  # some spreadsheets split at a semicolon or a tab


@cache
def _build_column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def build_dataframe(columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Wrap arrays of equal length in a DataFrame, without copying them.

    It uses private names of pandas 2, and takes a quarter of the constructor's time.
    """
    arrays = [*columns.values()]
    blocks = [new_block_2d(array[None], BlockPlacement(i)) for i, array in enumerate(arrays)]
    axes = [
        _build_column_index(tuple(columns)).copy(deep=True),
        pd.RangeIndex.from_range(range(len(arrays[0]))),
    ]
    return pd.DataFrame._from_mgr(BlockManager(tuple(blocks), axes, verify_integrity=False), axes)


def _escape_cell(text: str) -> str:
    text = _FORMULA.sub(r"'\1", text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _format_cells(column: pd.Series) -> pa.Array:
    """Return a column's CSV cells. A missing value is an empty cell."""
    if column.dtype != object:
        return pa.array(column).cast(pa.string()).fill_null("")
    codes, distinct = pd.factorize(column)
    return pa.array([*(_escape_cell(str(text)) for text in distinct), ""]).take(
        codes % (len(distinct) + 1)
    )


def write_csv(blocks: Iterable[pd.DataFrame], file: TextIO) -> None:
    """Write `blocks` to `file` as one CSV table, with formula-like text escaped.

    Arrow's own writer quotes all text, and that of pandas takes several times as long.
    """
    for index, block in enumerate(blocks):
        lines = pc.binary_join_element_wise(*(_format_cells(block[name]) for name in block), ",")
        if index == 0:
            file.write(",".join(_escape_cell(str(name)) for name in block) + "\n")
        file.write("\n".join([*lines.to_pylist(), ""]))


def check_table_suffix(path: Path) -> str:
    """Return ".csv" or ".parquet", and raise `OptionError` for any other suffix of `path`."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise OptionError(f"output={path}: must end in .csv or .parquet.")
    return suffix


def write_table(blocks: Iterable[pd.DataFrame], path: Path) -> None:
    """Write `blocks` atomically to a .csv or .parquet file, with one block in memory at a time."""
    suffix = check_table_suffix(path)
    with atomic_write(path) as temporary_path:
        if suffix == ".csv":
            with open(temporary_path, "w", encoding="utf-8", newline="") as file:
                write_csv(blocks, file)
            return
        tables = (pa.Table.from_pandas(block, preserve_index=False) for block in blocks)
        first = next(tables)
        schema = pa.schema(
            f.with_type(pa.string()) if f.type == pa.null() else f for f in first.schema
        )
        with pyarrow.parquet.ParquetWriter(temporary_path, schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(schema))
