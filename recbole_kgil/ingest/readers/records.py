"""The readers of record-oriented text: JSON, JSON lines and N-Triples."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.readers.columns import build_array, compact_array, concatenate_tables
from recbole_kgil.ingest.readers.text import iterate_lines, read_lines

_TERM = r"<[^<>]*>|_:\S+"
_TRIPLE_PATTERN = (
    rf"^\s*(?P<head>{_TERM})\s*(?P<relation><[^<>]*>)\s*"
    rf'(?P<tail>{_TERM}|"(?:[^"\\]|\\.)*")(?:@[\w-]+|\^\^<[^<>]*>)?\s*\.\s*(?:#.*)?$'
)
_ESCAPE_PATTERN = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5})|(.))")


def build_record_table(records: Sequence[Mapping[Any, Any]]) -> pa.Table:
    """Return a table with one column for each key of `records`. An absent key is a null."""
    keys = dict.fromkeys(key for record in records for key in record)
    return pa.table({str(k): build_array([record.get(k) for record in records]) for k in keys})


def _convert_json_values(path: Path, values: list[Any], row_labels: Sequence[str]) -> pa.Table:
    records = [dict(enumerate(value)) if isinstance(value, list) else value for value in values]
    for record, label in zip(records, row_labels, strict=True):
        if not isinstance(record, dict):
            raise DataError(f'{path}, {label}: expected a JSON object, as in {{"user": 1}}.')
    table = build_record_table(records)
    return pa.table([*map(compact_array, table.columns)], table.column_names)


def _parse_json(path: Path, text: str, line_number: int | None = None) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        location = f"line {line_number or error.lineno}"
        raise DataError(
            f"{path}, {location}: invalid JSON at column {error.colno} ({error.msg})."
        ) from None
    except (RecursionError, ValueError):
        location = f", line {line_number}" if line_number else ""
        raise DataError(f"{path}{location}: a JSON value is too long or too deep.") from None


def read_json(path: Path, encoding: str) -> tuple[pa.Table, pd.Index, str]:
    """Read a JSON array of objects, or JSON lines in batches.

    Returns:
        The table, the number of each row, and whether those count a "row" or a "line".

    Raises:
        DataError: If the file is empty or invalid. The message names the line.
    """
    with open(path, encoding=encoding, errors="replace") as file:
        start = file.read(1 << 12).lstrip("\ufeff \t\r\n")
    if start.startswith("["):
        text = path.read_text(encoding).removeprefix("\ufeff")
        values = _parse_json(path, text)
        row_numbers = pd.RangeIndex(1, len(values) + 1)
        labels = [f"row {number}" for number in row_numbers]
        return _convert_json_values(path, values, labels), row_numbers, "row"
    if not len(read_lines(path, encoding, 1)[0]):
        raise DataError(f"{path} is empty.")
    tables, numbers = [], []
    for lines, line_numbers in iterate_lines(path, encoding):
        if len(lines):
            pairs = zip(lines.to_pylist(), line_numbers.tolist(), strict=True)
            values = [_parse_json(path, line, number) for line, number in pairs]
            labels = [f"line {number}" for number in line_numbers.tolist()]
            tables.append(_convert_json_values(path, values, labels))
            numbers.append(line_numbers)
    return concatenate_tables(tables), pd.Index(np.concatenate(numbers)), "line"


def _unescape_term(term: str) -> str:
    """Return an IRI or a literal without its delimiters and escapes, on one line."""

    def decode_escape(match: re.Match[str]) -> str:
        if match[3]:
            return " " if match[3] in "tbnrf" else match[3]
        return chr(int(match[1] or match[2], 16))

    text = term if term.startswith("_:") else term[1:-1]
    if "\\" in text:  # the round trip joins surrogate pairs
        text = _ESCAPE_PATTERN.sub(decode_escape, text)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return " ".join(text.split())


def read_ntriples(path: Path, encoding: str) -> tuple[pa.Table, pd.Index]:
    """Read N-Triples as head, relation and tail columns, and return each row's line number.

    An id is an IRI without its angle brackets, or a literal without its language or data type.
    A triple with an empty literal is skipped.

    Raises:
        DataError: If a line is neither a triple nor a comment.
    """
    tables, numbers = [], []
    for lines, line_numbers in iterate_lines(path, encoding):
        is_triple = ~np.asarray(pc.match_substring_regex(lines, r"^\s*#"), bool)
        terms = pc.extract_regex(lines.filter(is_triple), _TRIPLE_PATTERN)
        line_numbers = line_numbers[is_triple]
        if terms.null_count:
            raise DataError(
                f"{path}, line {line_numbers[np.argmax(terms.is_null())]}: expected an N-Triples"
                " statement, as in `<head> <relation> <tail> .`"
            )
        columns = {}
        for name in ("head", "relation", "tail"):
            encoded = terms.field(name).dictionary_encode()
            texts = pa.array(map(_unescape_term, encoded.dictionary.to_pylist()), pa.string())
            columns[name] = pa.DictionaryArray.from_arrays(encoded.indices, texts)
        has_tail = np.asarray(pc.not_equal(columns["tail"].cast(pa.string()), ""), bool)
        tables.append(pa.table(columns).filter(has_tail))
        numbers.append(line_numbers[has_tail])
    return pa.concat_tables(tables), pd.Index(np.concatenate(numbers))
