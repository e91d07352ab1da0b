"""The reader of delimited text, for users' tables and for atomic files.

It reads one batch at a time and compacts each batch before it reads the next, so memory does not
depend on the length of repeated texts.
"""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.readers.cells import contains_substring
from recbole_kgil.ingest.readers.columns import compact_text, concatenate_columns
from recbole_kgil.ingest.readers.headers import (
    SAMPLE_ROWS,
    HeaderLocation,
    TableSpec,
    index_column_names,
    locate_header,
)
from recbole_kgil.ingest.readers.text import iterate_lines, read_lines

# Of two separators that fit equally well, the earlier is chosen.
SEPARATORS = {"\t": "tabs", "::": "`::`", ";": "semicolons", ",": "commas", "|": "bars"}
SEPARATORS[" "] = "spaces"
MAX_HEADER_LENGTH = 100_000  # characters; the csv module rejects longer fields
BATCH_BYTES = 1 << 26  # text that is held before it is compacted
_BLOCK_BYTES = 1 << 19

_Batch: TypeAlias = tuple[pa.Table, pd.Index]  # string columns, and the line number of each row


class DelimitedLayout(NamedTuple):
    """The structure of a delimited file."""

    separator: str
    header: HeaderLocation
    row_width: int  # cells in the first data row, including trailing blank ones
    skipped_lines: int  # lines above the first data row
    is_quoted: bool  # between tabs, a quote is usually an ordinary character


class _IrregularFileError(Exception):
    """Arrow's CSV reader cannot read the file, or cannot give correct line numbers for it."""


def _split_line(line: str, separator: str) -> list[str]:
    line = line[:MAX_HEADER_LENGTH]
    if len(separator) > 1:
        return [cell.strip() for cell in line.split(separator)]
    cells = csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(cells)]


def detect_layout(path: Path, spec: TableSpec, separator: str | None = None) -> DelimitedLayout:
    """Detect the header, and the separator unless it is given, from the first lines of a file.

    Raises:
        DataError: If the file is empty or is not text.
    """
    sample, line_numbers = read_lines(path, spec.encoding, SAMPLE_ROWS)
    if not (lines := sample.to_pylist()):
        raise DataError(f"{path} is empty.")
    candidates = [each for each in SEPARATORS if each == "\t" or contains_substring(sample, each)]
    layouts = []
    for candidate in [separator] if separator else candidates:
        rows = [_split_line(line, candidate) for line in lines]
        header = locate_header(rows, spec)
        row_width = len(rows[min(header.row + header.is_header, len(rows) - 1)])
        skipped_lines = int(line_numbers[header.row]) - 1 + header.is_header
        is_quoted = candidate not in ("\t", "::")
        is_quoted |= spec.is_atomic and candidate == "\t" and lines[header.row].startswith('"')
        layouts.append(DelimitedLayout(candidate, header, row_width, skipped_lines, is_quoted))

    def score_layout(layout: DelimitedLayout) -> tuple[bool, bool, int, float]:
        header = layout.header
        known_count, fits = min(header.known_name_count, 2), header.width_match_ratio > 0.8
        # Words between spaces may be a title or a sentence.
        is_table = layout.separator != " " or fits or (spec.is_atomic and known_count > 1)
        is_table &= len(header.names) > 1
        return is_table, fits or known_count > 1, known_count, header.width_match_ratio

    layout = max(layouts, key=score_layout)
    if not any(layout.header.names):
        raise DataError(f"{path} is empty.")
    return layout


def _count_regular_lines(path: Path, separator: str) -> int:
    """Count lines, and reject what Arrow would misread: a NUL, or a space before a quote."""
    line_count, last_byte = 0, b"\n"
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            if b"\0" in block or (b'"' in block and f'{separator} "'.encode() in block):
                raise _IrregularFileError
            line_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            last_byte = block[-1:]
    return line_count + (last_byte != b"\n")


def _iterate_regular_rows(path: Path, layout: DelimitedLayout, spec: TableSpec) -> Iterator[_Batch]:
    """Read a file in which each line is one row of the header's width, with Arrow's parser."""
    separator = layout.separator
    if separator == " " or len(separator.encode()) > 1:
        raise _IrregularFileError
    if layout.row_width != len(layout.header.names):
        raise _IrregularFileError
    line_count = _count_regular_lines(path, separator)
    names = [str(index) for index in range(layout.row_width)]
    next_line, last_cell = layout.skipped_lines + 1, ""
    try:
        with pyarrow.csv.open_csv(
            pa.input_stream(path, compression=None),
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=layout.skipped_lines,
                encoding=spec.encoding,
                block_size=_BLOCK_BYTES,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, quote_char=layout.is_quoted and '"', ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ) as reader:
            for block in filter(len, reader):
                yield pa.table(block), pd.RangeIndex(next_line, next_line + len(block))
                next_line, last_cell = next_line + len(block), block[-1][-1].as_py()
    except (pa.ArrowInvalid, UnicodeError):
        raise _IrregularFileError from None
    if next_line != line_count + 1 or "\n" in last_cell:  # a quoted cell spans several lines
        raise _IrregularFileError


def _iterate_data_lines(
    path: Path, layout: DelimitedLayout, spec: TableSpec
) -> Iterator[tuple[pa.Array, np.ndarray]]:
    for lines, line_numbers in iterate_lines(path, spec.encoding):
        start = int(np.searchsorted(line_numbers, layout.skipped_lines, side="right"))
        if start < len(lines):
            yield lines[start:], line_numbers[start:]


def _has_quoted_tabs(path: Path, layout: DelimitedLayout, spec: TableSpec) -> bool:
    """Return whether a quoted cell of a tab-separated file contains a tab or a line break."""
    has_uneven_row = has_open_quote = False
    for lines, _ in _iterate_data_lines(path, layout, spec):
        is_uneven = pc.not_equal(pc.count_substring(lines, "\t"), len(layout.header.names) - 1)
        is_open = pc.match_substring_regex(lines, '(^|\t)"([^"\t]|"")*(\t|$)')
        has_uneven_row |= pc.any(is_uneven).as_py()
        has_open_quote |= pc.any(is_open).as_py()
    return has_uneven_row and has_open_quote


def _iterate_fields(
    path: Path, layout: DelimitedLayout, spec: TableSpec
) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Yield the rows as lists of fields, with the number of each row's first line."""
    cause = "a quoted field must close just before a separator or the end of the line"
    pending_lines, pending_numbers = pa.array([], pa.large_string()), np.empty(0, np.int64)
    for lines, line_numbers in _iterate_data_lines(path, layout, spec):
        if len(pending_lines):  # a quoted field continues from the previous block
            lines = pa.concat_arrays([pending_lines, lines])
            line_numbers = np.concatenate([pending_numbers, line_numbers])
        if not layout.is_quoted or not contains_substring(lines, '"'):
            if layout.separator == " ":
                yield pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines)), line_numbers
            else:
                yield pc.split_pattern(lines, layout.separator), line_numbers
            continue
        rows, starts = [], [0]
        texts = (f"{line}\n" for line in pc.utf8_trim(lines, " ").to_pylist())
        reader = csv.reader(texts, delimiter=layout.separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if spec.is_atomic and reader.line_num > starts[-1] + 1:
                    raise csv.Error
                rows.append(row)
                starts.append(reader.line_num)
        except csv.Error:
            if reader.line_num < len(lines):
                raise DataError(f"{path}, line {line_numbers[starts[-1]]}: {cause}.") from None
        pending_lines, pending_numbers = lines[starts[-1] :], line_numbers[starts[-1] :]
        yield pa.array(rows, pa.list_(pa.large_string())), line_numbers[starts[:-1]]
    if len(pending_lines):
        raise DataError(f"{path}, line {pending_numbers[0]}: {cause}.")


def _check_widths(
    path: Path, fields: pa.Array, line_numbers: np.ndarray, layout: DelimitedLayout
) -> None:
    width = len(layout.header.names)
    counts = pc.list_value_length(fields).to_numpy()
    is_invalid = counts < width
    if counts.max() > width:  # trailing separators are allowed
        extra = pc.list_slice(fields, width)
        is_filled = pc.not_equal(pc.utf8_trim_whitespace(extra.flatten()), "")
        is_invalid[pc.list_parent_indices(extra).filter(is_filled).to_numpy()] = True
    if is_invalid.any():
        row = int(is_invalid.argmax())
        cause = f"{counts[row]} fields, but the header has {width}"
        if counts[row] == 1:
            name = SEPARATORS.get(layout.separator, repr(layout.separator))
            cause = f"1 field; the row is not separated by {name} as the header is"
        raise DataError(f"{path}, line {line_numbers[row]}: {cause}.")


def _iterate_irregular_rows(
    path: Path, layout: DelimitedLayout, spec: TableSpec
) -> Iterator[_Batch]:
    """Read a file line by line, so that each error has a line number."""
    indices = range(len(layout.header.names))
    for fields, line_numbers in _iterate_fields(path, layout, spec):
        joined = pc.utf8_trim_whitespace(pc.binary_join(fields, pa.scalar("", pa.large_string())))
        is_filled = pc.binary_length(joined).to_numpy() > 0
        fields, line_numbers = fields.filter(is_filled), line_numbers[is_filled]
        if len(fields):
            _check_widths(path, fields, line_numbers, layout)
            columns = {str(i): pc.list_element(fields, i).cast(pa.string()) for i in indices}
            yield pa.table(columns), pd.Index(line_numbers)


def _drop_blank_rows(table: pa.Table, line_numbers: pd.Index) -> _Batch:
    is_blank = np.ones(len(table), bool)
    for column in table.columns:
        is_blank &= np.asarray(pc.or_(pc.equal(column, ""), pc.ascii_is_space(column)))
        if not is_blank.any():
            return table, line_numbers
    return table.filter(~is_blank), line_numbers[~is_blank]


def _merge_blocks(blocks: Iterator[_Batch]) -> Iterator[_Batch]:
    """Merge consecutive blocks into batches of about BATCH_BYTES, without blank rows."""
    while True:
        tables, numbers, byte_count = [], [], 0
        for table, line_numbers in blocks:
            tables.append(table)
            numbers.append(line_numbers)
            if (byte_count := byte_count + table.nbytes) >= BATCH_BYTES:
                break
        if not tables:
            return
        yield _drop_blank_rows(pa.concat_tables(tables), numbers[0].append(numbers[1:]))


def _strip_quotes(cells: pa.Array) -> pa.Array:
    """Unquote fully quoted cells: between tabs, Excel quotes cells and other programs do not."""
    if not pc.any(pc.starts_with(cells, '"')).as_py():
        return cells
    inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, '^"([^"]|"")*"$'), inner, cells)


def read_columns(
    path: Path,
    layout: DelimitedLayout,
    spec: TableSpec,
    column_indices: Mapping[str, int],
    compact: Callable[[str, pa.Array], pa.Array],
) -> tuple[dict[str, Sequence[pa.Array]], pd.Index]:
    """Read selected columns of a delimited file in batches.

    Args:
        path: The file.
        layout: The result of `detect_layout`.
        spec: The table's parameters.
        column_indices: The index of each column to read, by name.
        compact: Maps a column's name and one batch of its cells to the array that is kept.

    Returns:
        The chunks of each column, and the line number of each non-blank row.

    Raises:
        DataError: If a row has the wrong number of fields or an unclosed quote.
    """
    # In an atomic file a quote is part of an id.
    may_be_quoted = layout.separator == "\t" and not spec.is_atomic

    def collect_batches(
        blocks: Iterator[_Batch], is_quoted: bool
    ) -> tuple[dict[str, Sequence[pa.Array]], pd.Index]:
        unquote = may_be_quoted and not is_quoted and not layout.header.names[0].endswith(":token")

        def compact_column(name: str, column: pa.ChunkedArray) -> pa.Array:
            cells = column.combine_chunks()
            return compact(name, _strip_quotes(cells) if unquote else cells)

        batches, numbers = [], []
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            for table, line_numbers in _merge_blocks(blocks):
                columns = [table.column(index) for index in column_indices.values()]
                batches.append([*pool.map(compact_column, column_indices, columns)])
                numbers.append(line_numbers)
        chunks = {name: [batch[i] for batch in batches] for i, name in enumerate(column_indices)}
        return {**chunks}, numbers[0].append(numbers[1:]) if numbers else pd.RangeIndex(0)

    try:
        return collect_batches(_iterate_regular_rows(path, layout, spec), layout.is_quoted)
    except _IrregularFileError:
        pass  # leaving the handler frees the batches that were read
    if may_be_quoted:
        layout = layout._replace(is_quoted=_has_quoted_tabs(path, layout, spec))
    return collect_batches(_iterate_irregular_rows(path, layout, spec), layout.is_quoted)


def read_delimited(path: Path, spec: TableSpec) -> tuple[pa.Table, pd.Index]:
    """Return the named columns of a user's delimited file, and each row's line number."""
    layout = detect_layout(path, spec)

    def compact(name: str, cells: pa.Array) -> pa.Array:
        return compact_text(cells, use_dictionary=not spec.is_high_cardinality(name))

    indices = index_column_names(layout.header, str(path), spec)
    chunks, line_numbers = read_columns(path, layout, spec, indices, compact)
    empty = [pa.array([], pa.string())]
    columns = {
        name: concatenate_columns([pa.chunked_array([chunk]) for chunk in chunks[name] or empty])
        for name in indices
    }
    return pa.table(columns), line_numbers
