"""The reader of Excel workbooks."""

import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.readers.cells import format_cell
from recbole_kgil.ingest.readers.compression import check_decompressed_size
from recbole_kgil.ingest.readers.headers import (
    SAMPLE_ROWS,
    TableSpec,
    index_column_names,
    locate_header,
)

MAX_WORKBOOK_BYTES = 2**29  # decompressed
MAX_WORKBOOK_CELLS = 50_000_000  # in the used range of a sheet


def _has_header(sheet: Any, spec: TableSpec) -> bool:
    """Return whether one of the first rows of `sheet` has known column names."""
    rows = sheet.iter_rows(max_row=SAMPLE_ROWS, max_col=SAMPLE_ROWS, values_only=True)
    min_count = 2 if spec.table_name in ("interactions", "triplets", "links") else 1
    return any(sum(spec.is_known(str(cell)) for cell in row) >= min_count for row in rows)


def _select_sheet(path: Path, book: Any, title: str | None, spec: TableSpec) -> Any:
    shapes = {sheet.title: (sheet.max_row or 2, sheet.max_column or 2) for sheet in book}
    candidates = [sheet.title for sheet in book if _has_header(sheet, spec)]
    candidates = candidates or [name for name in shapes if min(shapes[name]) > 1] or [*shapes][:1]
    if title not in shapes and (title is not None or len(candidates) > 1):
        raise DataError(
            f"{path} has the sheets {', '.join(candidates)}. Name one, as in"
            f" {path}#{candidates[0]}."
        )
    title = title or candidates[0]
    if np.prod(shapes[title]) > MAX_WORKBOOK_CELLS:
        raise DataError(
            f"{path}: the sheet {title} spans more than the limit of {MAX_WORKBOOK_CELLS:,} cells."
            " Delete unused cells far from the table, or save it as CSV."
        )
    return book[title]


def _check_formulas(path: Path, title: str, empty_cells: set[tuple[int, int]]) -> None:
    """Raise DataError if one of `empty_cells`, as (row, column), contains a formula."""
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True)) as book:
        book[title].reset_dimensions()
        for cell in (cell for row in book[title].rows for cell in row):
            if cell.data_type == "f" and (cell.row, cell.column) in empty_cells:
                raise DataError(
                    f"{path}, cell {cell.coordinate}: the formula has no stored value. Open the"
                    " workbook in a spreadsheet application and save it, which computes the values."
                )


def _read_cells(
    path: Path, title: str | None, spec: TableSpec
) -> tuple[pd.DataFrame, str, set[tuple[int, int]]]:
    """Return a sheet's texts, its title, and the cells that are stored without a value."""
    import openpyxl
    from openpyxl.cell.read_only import EMPTY_CELL

    rows = []
    empty_cells: set[tuple[int, int]] = set()
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheet = _select_sheet(path, book, title, spec)
        sheet.reset_dimensions()  # some programs store a wrong used range
        for row in sheet.rows:
            rows.append(["" if cell.data_type == "e" else format_cell(cell.value) for cell in row])
            empty_cells.update(  # a formula whose value is "" has the data type str
                (cell.row, cell.column)
                for cell in row
                if cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n"
            )
    return pd.DataFrame(rows, dtype=object).replace({None: ""}), sheet.title, empty_cells


def read_workbook(path: Path, title: str | None, spec: TableSpec) -> tuple[pa.Table, pd.Index]:
    """Read one sheet of an .xlsx file as text.

    Args:
        path: The workbook.
        title: The sheet's title. None selects the only sheet that looks like the table.
        spec: The table's parameters.

    Returns:
        The named columns, and the number of each row in the sheet.

    Raises:
        DataError: If the sheet is ambiguous, empty or too large, or a formula has no value.
    """
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_decompressed_size(path, size, MAX_WORKBOOK_BYTES)
    with warnings.catch_warnings(action="ignore"):  # about unsupported styles and extensions
        cells, title, empty_cells = _read_cells(path, title, spec)
        is_filled = cells != ""
        cells = cells.loc[is_filled.any(axis=1), is_filled.any(axis=0)]
        if cells.empty:
            raise DataError(f"{path} is empty.")
        header = locate_header(cells[:SAMPLE_ROWS].map(str.strip).to_numpy().tolist(), spec)
        first_row = cells.index[header.row] + 1  # a formula in a title does not matter
        if empty_cells := {cell for cell in empty_cells if cell[0] >= first_row}:
            _check_formulas(path, title, empty_cells)
    rows = cells[header.row + header.is_header :]
    indices = index_column_names(header, str(path), spec)
    columns = {name: pa.array(rows.iloc[:, i], pa.string()) for name, i in indices.items()}
    return pa.table(columns), rows.index + 1
