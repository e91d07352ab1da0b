"""Detection of the header row of a table."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recbole_kgil.errors import DataError

MAX_TITLE_LINES = 20  # non-blank lines above the header
SAMPLE_ROWS = MAX_TITLE_LINES + 40
UNNAMED = "(unnamed)"  # a first column without a name, as pandas writes an index
_VALUE_PATTERN = re.compile(r"[-+]?\d[\d\s.,:/TZ+-]*( ?UTC)?")  # a number or a date
_HEADER_EXAMPLES = {
    "items": "id,title,genre",
    "users": "id,age,country",
    "triplets": "head,relation,tail",
    "links": "item,entity",
    "names": "id,name",
}

Rows = Sequence[Sequence[str]]


def normalize_header_cell(name: str) -> str:
    """Return a column name in snake case, without quotes or RecBole's `:type` suffix."""
    stem = re.sub(r":\s*(token|float)(_seq)?$", "", name.strip().strip('"').lower())
    return "_".join(stem.replace("-", " ").split())


@dataclass(frozen=True)
class TableSpec:
    """The parameters for reading one table."""

    table_name: str  # interactions, items, ...
    is_known: Callable[[str], bool]  # whether a cell is a probable column name of this table
    header: list[str] | None = None  # column names for a file without a header
    prefer_own_header: bool = False  # `header` is from an earlier file, and this file may differ
    encoding: str = "utf-8"
    is_atomic: bool = False  # RecBole's format: a header is required, and a row is one line
    is_high_cardinality: Callable[[str], bool] = lambda name: False  # not dictionary-encoded

    @property
    def header_hint(self) -> str:
        """The fix for a missing header, for error messages."""
        example = _HEADER_EXAMPLES.get(self.table_name, "user,item,rating,time")
        return f"name the columns in order, as in --{self.table_name}_header={example}"


class HeaderLocation(NamedTuple):
    """The first row of a table and its column names."""

    row: int  # index of the header, or of the first data row if there is no header
    names: list[str]
    is_header: bool
    known_name_count: int
    width_match_ratio: float  # fraction of the following rows that have len(names) cells


def _count_cells(row: Sequence[str]) -> int:
    """Return the length of `row` without its trailing blank cells."""
    count = len(row)
    while count and not row[count - 1]:
        count -= 1
    return count


def _compute_width_match(rows: Rows, width: int) -> float:
    matches = [len(row) >= width and not any(row[width:]) for row in rows if any(row)]
    return sum(matches) / len(matches) if matches else 1.0


def _has_repeated_value(row: Sequence[str], following: Rows) -> bool:
    """Return whether a cell of `row` recurs in its column, which a column name does not."""
    others = (other for other in following if other != row)
    return any(a and a == b for other in others for a, b in zip(row, other, strict=False))


def _has_values(row: Sequence[str]) -> bool:
    return any(map(_VALUE_PATTERN.fullmatch, row))


def _select_header_row(rows: Rows, spec: TableSpec) -> HeaderLocation:
    def score_row(index: int) -> tuple[bool, bool, bool, int]:
        row, following = rows[index], rows[index + 1 :]
        width = _count_cells(row)
        fits = width > 1 and _compute_width_match(following, width) > 0.5
        known_count = sum(map(spec.is_known, row))
        if known_count and not spec.is_atomic and _has_repeated_value(row, following):
            known_count = 0
        has_names = known_count > 0 and (spec.is_atomic or not _has_values(row))
        return has_names and known_count > 1, fits, has_names, known_count

    index = max(range(min(len(rows), MAX_TITLE_LINES + 1)), key=score_row)
    row, following, known_count = rows[index], rows[index + 1 :], score_row(index)[-1]
    names = list(row[: _count_cells(row)])
    is_header = spec.is_atomic or known_count > 0
    is_header = is_header or not (_has_values(row) or _has_repeated_value(row, following))
    width_match = _compute_width_match(following, len(names))
    return HeaderLocation(index, names, is_header, known_count, width_match)


def locate_header(rows: Rows, spec: TableSpec) -> HeaderLocation:
    """Find the header among `rows`, the first rows of a table with their cells trimmed."""
    found, names = _select_header_row(rows, spec), spec.header
    if names is None:
        return found
    if sorted(map(normalize_header_cell, found.names)) == sorted(map(normalize_header_cell, names)):
        return found
    if found.known_name_count > 1 and not _has_values(found.names):
        if spec.prefer_own_header:
            return found
        width_match = _compute_width_match(rows[found.row :], len(names))
        return found._replace(names=names, width_match_ratio=width_match)
    fitting = (i for i, row in enumerate(rows) if 1 < _count_cells(row) <= len(names) <= len(row))
    first = next(fitting, 0)
    if any(_count_cells(row) > len(names) for row in rows[first:]) or first > MAX_TITLE_LINES:
        first = 0
    return HeaderLocation(first, names, False, 0, _compute_width_match(rows[first:], len(names)))


def index_column_names(location: HeaderLocation, source: str, spec: TableSpec) -> dict[str, int]:
    """Return the index of each named column.

    Raises:
        DataError: If the table has no header, `spec.header` does not match the row width, or a
            name occurs twice. The message starts with `source`.
    """
    if not location.is_header and spec.header is None:
        raise DataError(f"{source} has no header row: {spec.header_hint}.")
    if location.names is spec.header and location.width_match_ratio < 0.5:
        raise DataError(
            f"--{spec.table_name}_header names {len(location.names)} columns, but the rows of"
            f" {source} have a different number. Name every column, in order."
        )
    names = [location.names[0] or UNNAMED, *location.names[1:]]
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{source} has two columns named {duplicates[0]}. Rename one.")
    return {name: index for index, name in enumerate(names) if name}
