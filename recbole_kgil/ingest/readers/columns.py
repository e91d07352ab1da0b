"""Dictionary-encoded columns, which store each distinct text once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.ingest.readers.cells import cast_to_text, format_cell, is_missing

_INTEGER_PATTERN = r"^-?\d+(\.0+)?$"


@dataclass(frozen=True)
class EncodedColumn:
    """A column as its distinct trimmed texts and one index into them per row."""

    texts: pa.Array  # (distinct values,) string, in order of first occurrence
    codes: np.ndarray  # (rows,) int32

    @classmethod
    def from_column(cls, column: pa.ChunkedArray) -> "EncodedColumn":
        """Encode a non-empty column of any type."""
        if pa.types.is_dictionary(column.type):
            return cls._merge_dictionaries(column)
        if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
            column = cast_to_text(column)
        chunks = column.dictionary_encode("encode").chunks
        dictionary = chunks[-1].dictionary
        texts = pc.utf8_trim_whitespace(cast_to_text(pa.chunked_array([dictionary])))
        codes = np.concatenate([chunk.indices for chunk in chunks])
        return cls(dictionary, codes).replace_texts(texts.combine_chunks())

    @classmethod
    def _merge_dictionaries(cls, column: pa.ChunkedArray) -> "EncodedColumn":
        """Encode chunks with separate dictionaries, without decoding their rows."""
        codes, dictionaries = np.empty(len(column), np.int32), []
        row_offset = code_offset = 0
        for chunk in filter(len, column.chunks):
            indices = chunk.indices.dictionary_encode("encode")  # drops unused entries
            dictionaries.append(chunk.dictionary.take(indices.dictionary))
            codes[row_offset : row_offset + len(chunk)] = indices.indices.to_numpy() + code_offset
            row_offset += len(chunk)
            code_offset += len(indices.dictionary)
        merged = cls.from_column(pa.chunked_array(dictionaries))
        return cls(merged.texts, merged.codes[codes])

    def replace_texts(self, texts: pa.Array) -> "EncodedColumn":
        """Return the column with `texts` as its dictionary, merging entries that are equal."""
        if texts.equals(self.texts):
            return self
        merged = texts.dictionary_encode()
        return EncodedColumn(merged.dictionary, merged.indices.to_numpy()[self.codes])

    def select_rows(self, rows: np.ndarray | slice) -> "EncodedColumn":
        """Return the selected rows, with the same dictionary."""
        return EncodedColumn(self.texts, self.codes[rows])

    def match_texts(self, pattern: str) -> np.ndarray:
        """Return a mask of the distinct texts that match a regular expression."""
        return np.asarray(pc.match_substring_regex(self.texts, pattern))

    @property
    def blank_mask(self) -> np.ndarray:
        """(rows,) mask of the empty cells."""
        return np.asarray(pc.binary_length(self.texts).to_numpy() == 0)[self.codes]

    @property
    def is_integer(self) -> bool:
        """Whether every non-missing value is an integer, possibly written as 17850.0."""
        others = self.texts.filter(pc.invert(pc.ascii_is_decimal(self.texts)))
        if len(others):
            others = others.filter(pc.invert(pc.match_substring_regex(others, _INTEGER_PATTERN)))
        return len(others) < len(self.texts) and bool(is_missing(others).all())

    def to_categorical(self) -> pd.Categorical:
        """Return the rows as a pandas Categorical."""
        return pa.DictionaryArray.from_arrays(self.codes, self.texts).to_pandas().array

    def to_numpy(self) -> np.ndarray:
        """Return the rows as an object array of str."""
        return np.asarray(self.texts)[self.codes]


def build_array(values: Sequence[Any] | pd.Series) -> pa.Array:
    """Convert Python values to an Arrow array, as text if they have no common type."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array(map(format_cell, values), pa.string())


def compact_array(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a string array dictionary-encoded, and any other array unchanged."""
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    return cells.dictionary_encode() if pa.types.is_string(cells.type) else cells


def _parse_canonical_integers(cells: pa.Array) -> pa.Array | None:
    """Return strings as integers if casting back gives the same strings, and otherwise None."""
    if not pc.all(pc.ascii_is_decimal(cells[:100])).as_py():  # avoids a scan of most text columns
        return None
    lengths = pc.binary_length(cells)
    max_length = pc.max(lengths).as_py()
    has_leading_zero = pc.and_(pc.starts_with(cells, "0"), pc.greater(lengths, 1))
    if max_length > 18 or pc.any(has_leading_zero).as_py():
        return None
    if not pc.all(pc.ascii_is_decimal(cells)).as_py():
        return None
    return cells.cast(pa.int32() if max_length < 10 else pa.int64())


def compact_text(cells: pa.Array, use_dictionary: bool = True) -> pa.Array:
    """Return a smaller lossless form of strings: integers if possible, or else a dictionary."""
    if (integers := _parse_canonical_integers(cells)) is not None:
        return integers
    return cells.dictionary_encode() if use_dictionary else cells


def map_texts(column: pa.ChunkedArray, function: Callable[[pa.Array], Any]) -> np.ndarray:
    """Apply an element-wise `function` to the text of a non-empty column, chunk by chunk."""
    results = []
    for chunk in filter(len, column.chunks):
        is_encoded = pa.types.is_dictionary(chunk.type) and not chunk.null_count
        if is_encoded := is_encoded and len(chunk.dictionary) <= len(chunk):
            values = chunk.dictionary
        else:
            values = chunk
        result = np.asarray(function(cast_to_text(pa.chunked_array([values])).combine_chunks()))
        results.append(result[chunk.indices.to_numpy()] if is_encoded else result)
    return np.concatenate(results)


def concatenate_columns(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Concatenate columns under their common type, or as text if they have none."""
    if len({column.type for column in columns}) > 1:
        with suppress(pa.ArrowException):
            tables = [pa.table([column], ["cells"]) for column in columns]
            return pa.concat_tables(tables, promote_options="permissive")["cells"]
        columns = [pa.chunked_array([compact_array(cast_to_text(column))]) for column in columns]
    return pa.chunked_array([c for column in columns for c in column.chunks], columns[0].type)


def concatenate_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate tables by column name. A column that a table lacks is null there."""
    if len(tables) == 1:
        return tables[0]
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        columns[name] = concatenate_columns(
            [
                table[name]
                if name in table.column_names
                else pa.chunked_array([pa.nulls(len(table))])
                for table in tables
            ]
        )
    return pa.table(columns)
