"""Parsing of dates and numeric timestamps to Unix seconds."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.ingest import roles
from recbole_kgil.ingest.readers.cells import cast_to_text, contains_substring, parse_numbers
from recbole_kgil.ingest.readers.columns import EncodedColumn, map_texts
from recbole_kgil.ingest.source_table import SourceTable

UNITS_PER_SECOND = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
SPREADSHEET = "spreadsheet days"  # since 1899-12-30
DATES, DAY_FIRST, MONTH_FIRST = "dates", "day first", "month first"
_SPREADSHEET_UNIX_EPOCH = 25_569
_UNIT_BOUNDS = (1e11, 1e14, 1e17)  # each is the year 5138 in one unit, and 1973 in the next
_COMPACT_DATE_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_CLOCK_CODES = ("%H", "%I", "%T", "%R", "%X")
_AMBIGUOUS_DATE_PATTERN = r"^(?P<a>\d\d?)[./-] ?(?P<b>\d\d?)[./-] ?(?:\d{4}|\d\d)(?:\D|$)"
_DATE_PATTERN = (
    r"\d+[./-] ?\d+[./-] ?\d+|[A-Za-z]{3}.*\d{4}|\d[- ][A-Za-z]{3}[- ]\d\d|^\d{4}-\d\d$|^\d{8}T\d"
)
# The time zone is the token after the time of day. The output of `date` has the year after it.
_ZONED_PATTERN = (
    r"^(?P<local>.*?\d(?::\d\d)+(?:[.,]\d+)?(?: ?[AaPp]\.?[Mm]\b\.?)?) ?"
    r"(?P<zone>(?:[A-Za-z]+ ?)?[+-]\d[\d:]*(?: ?(?:[(\[].*[)\]]|[A-Z]+))?|[A-Za-z][\w/]*|)"
    r"(?P<year> \d{4}|)$"
)
_OFFSET_PATTERN = re.compile(r"(?i)(?:GMT|UTC?)? ?([+-])(\d\d?):?([0-5]\d)?(?![\d:])")
# Hours east of UTC. Abbreviations with several common meanings (CST, IST, BST, AST) are omitted.
_ZONE_HOURS = {
    **dict.fromkeys(["", "Z", "UT", "UTC", "GMT", "WET"], 0),
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "MEZ": 1,
    "MESZ": 2,
    "EET": 2,
    "EEST": 3,
    "MSK": 3,
    "SAST": 2,
    "SGT": 8,
    "HKT": 8,
    "JST": 9,
    "KST": 9,
    "AWST": 8,
    "ACST": 9.5,
    "ACDT": 10.5,
    "AEST": 10,
    "AEDT": 11,
    "NZST": 12,
    "NZDT": 13,
    "BRT": -3,
    "EDT": -4,
    "EST": -5,
    "CDT": -5,
    "MDT": -6,
    "MST": -7,
    "PDT": -7,
    "PST": -8,
    "AKDT": -8,
    "AKST": -9,
    "HST": -10,
}
_HINT = "Correct it, pass --time_format, or exclude the column with --ignore_columns"


def _parse_with_format(
    texts: pd.Index | np.ndarray, time_format: str | None, day_first: bool = False
) -> np.ndarray:
    dates = pd.to_datetime(
        texts, format=time_format, dayfirst=day_first, errors="coerce", utc=True, cache=False
    )
    return np.where(dates.isna(), np.nan, dates.as_unit("us").asi8 / 1e6)


def _parse_zone_offset(zone: str) -> float:
    """Return the seconds east of UTC, or NaN for an unknown or ambiguous time zone."""
    if (match := _OFFSET_PATTERN.match(zone)) and int(match[2]) <= 14:
        return int(f"{match[1]}1") * (3600 * int(match[2]) + 60 * int(match[3] or 0))
    return 3600 * _ZONE_HOURS.get(zone.upper(), np.nan)


def _split_time_zones(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the local times and their UTC offsets. pandas inverts GMT+2, and ignores EST."""
    local, zone, year = pc.extract_regex(texts, _ZONED_PATTERN).flatten()
    zones = zone.fill_null("").dictionary_encode()
    offsets = np.array([*map(_parse_zone_offset, zones.dictionary.to_pylist())], float)
    offsets = offsets[zones.indices.to_numpy()]
    has_other_offset = pc.match_substring_regex(texts, r"(GMT|UTC) ?[+-]")
    offsets[np.asarray(pc.and_(local.is_null(), has_other_offset), bool)] = np.nan
    return pc.coalesce(pc.binary_join_element_wise(local, year, ""), texts), offsets


def are_dates(texts: pa.Array) -> np.ndarray:
    """Return a mask of the texts that have the shape of a date."""
    return np.asarray(pc.match_substring_regex(texts, _DATE_PATTERN))


def _extract_leading_numbers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the 25 and the 3 of 25/03/2024, or 0 and 0 for a text of another shape."""
    groups = pc.extract_regex(texts, _AMBIGUOUS_DATE_PATTERN).flatten()
    first, second = (np.asarray(group.cast(pa.int8()).fill_null(0)) for group in groups)
    return first, second


def infer_date_order(texts: pa.Array) -> str | None:
    """Return DAY_FIRST or MONTH_FIRST, DATES if the order is irrelevant, or None if ambiguous."""
    first, second = _extract_leading_numbers(texts)
    if (first > 12).any():
        return DAY_FIRST
    if (second > 12).any():
        return MONTH_FIRST
    return DATES if (first == second).all() else None


def parse_dates(texts: pa.Array, time_format: str) -> np.ndarray:
    """Parse dates to Unix seconds, with NaN where a text does not match.

    Args:
        texts: The dates. One without a time zone is in UTC.
        time_format: DATES, DAY_FIRST, MONTH_FIRST or a strptime format.

    Raises:
        OptionError: If `time_format` is not a valid strptime format.
    """
    if time_format not in (DATES, DAY_FIRST, MONTH_FIRST):
        try:
            return _parse_with_format(np.asarray(texts), time_format)
        except ValueError as error:
            raise OptionError(f"time_format={time_format}: {error}.") from None
    day_first = time_format == DAY_FIRST
    first, second = _extract_leading_numbers(texts)
    # pandas would parse 03/25 as March 25 despite dayfirst=True.
    pending = are_dates(texts) & ((second if day_first else first) <= 12)
    texts, offsets = _split_time_zones(texts)
    pending &= np.isfinite(offsets)
    cells, seconds = np.asarray(texts), np.full(len(texts), np.nan)
    with warnings.catch_warnings(action="ignore"):
        for attempt in ("ISO8601", None, "mixed"):  # "mixed" is 100 times slower
            rows = pending & (first == 0) if attempt == "ISO8601" else pending
            if rows.any():
                guess = attempt or guess_datetime_format(cells[rows.argmax()], day_first)
                seconds[rows] = _parse_with_format(cells[rows], guess or "mixed", day_first)
                pending &= np.isnan(seconds)
    return seconds - offsets


def _parse_numeric_chunk(texts: pa.Array) -> np.ndarray:
    try:
        return texts.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return parse_numbers(texts, True)


def _parse_numeric_times(table: SourceTable, column: str) -> np.ndarray | None:
    """Return the column as floats with NaN for other cells, or None if it is not numeric."""
    cells = table.table[column]
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells.to_numpy().astype(float)
    if np.isnan(parse_numbers(table.sample_texts(column, 100), True)).mean() > 0.5:
        return None
    return map_texts(cells, _parse_numeric_chunk)


def _infer_compact_format(numbers: np.ndarray) -> str | None:
    """Return the format of dates that are written as one number, such as 20240325."""
    sample = [f"{number:.0f}" for number in (numbers.min(), numbers.max(), *numbers[:50])]
    time_format = _COMPACT_DATE_FORMATS.get(len(sample[0]))
    if time_format is None or any(len(text) != len(sample[0]) for text in sample):
        return None
    if not all(text.startswith(("19", "20")) for text in sample):
        return None
    is_valid = np.isfinite(_parse_with_format(pd.Index(sample), time_format)).all()
    return time_format if is_valid else None


def _are_spreadsheet_days(column: str, numbers: np.ndarray, earlier_format: str | None) -> bool:
    """Return whether `numbers` are days from 1982 to 2064, rather than sequence positions."""
    if earlier_format in UNITS_PER_SECOND or ((numbers > 30_000) & (numbers < 60_000)).mean() < 0.9:
        return False
    return bool(earlier_format or roles.is_date_name(column) or (numbers % 1).any())


def _infer_unit(table: SourceTable, column: str, numbers: np.ndarray) -> str:
    units = [*UNITS_PER_SECOND]
    low, high = np.searchsorted(_UNIT_BOUNDS, [numbers.min(), numbers.max()])
    if low != high:
        cause = (
            f"{column} is {{}}, in {units[low]}, but other rows are in {units[high]}."
            " Write every time in one unit"
        )
        table.reject_first_invalid_row(numbers < _UNIT_BOUNDS[low], cause, column)
    return units[high]


def looks_like_time(table: SourceTable, column: str) -> bool:
    """Return whether a column starts with dates, or with numbers too large for a duration."""
    texts = table.sample_texts(column, 100)
    numbers = parse_numbers(texts, False)
    if roles.is_date_name(column) and _are_spreadsheet_days(column, numbers, None):
        return True
    return bool((are_dates(texts) | (numbers > 1.9e7)).mean() > 0.5)


def is_clock(table: SourceTable, column: str) -> bool:
    """Return whether a column starts with times of day, such as 8:30."""
    matches = pc.match_substring_regex(table.sample_texts(column, 100), r"^\d\d?:\d\d")
    return bool(np.mean(matches) > 0.5)


def _split_dates_and_clocks(
    table: SourceTable, column: str, time_format: str | None
) -> tuple[EncodedColumn, np.ndarray | float]:
    """Return the dates and the seconds since midnight: both have few distinct values to parse."""
    sample = table.sample_texts(column, 1000)
    is_numeric_date = pc.match_substring_regex(sample, r"^\d+[./-]\d+[./-]\d+(,? \d+:|$)")
    has_clock = pc.all(is_numeric_date).as_py() and contains_substring(sample, ":")
    if not has_clock or any(code in (time_format or "") for code in _CLOCK_CODES):
        return table.encode_column(column), 0
    chunks = []
    for chunk in filter(len, table.table[column].chunks):
        cells = pc.ascii_trim_whitespace(cast_to_text(pa.chunked_array([chunk])).combine_chunks())
        parts = pc.split_pattern(pc.binary_join_element_wise(cells, "", " "), " ", max_splits=1)
        chunks.append([pc.list_element(parts, index).dictionary_encode() for index in (0, 1)])
    dates, clocks = (
        EncodedColumn.from_column(pa.chunked_array(part)) for part in zip(*chunks, strict=True)
    )
    on_epoch = pc.utf8_rtrim_whitespace(
        pc.binary_join_element_wise("1970-01-01", clocks.texts, " ")
    )
    clock_seconds = parse_dates(on_epoch, DATES)[clocks.codes]
    return dates.replace_texts(pc.utf8_rtrim(dates.texts, ",")), clock_seconds


def _parse_text_times(
    table: SourceTable, column: str, time_format: str | None
) -> tuple[np.ndarray, str]:
    dates, clock_seconds = _split_dates_and_clocks(table, column, time_format)
    time_format = time_format or infer_date_order(dates.texts)
    if time_format is None:
        example = dates.texts.filter(dates.match_texts(_AMBIGUOUS_DATE_PATTERN))[-1].as_py()
        mark = next(character for character in example if not character.isdigit())
        year = "%Y" if dates.match_texts(r"^\d+\D+\d+\D+\d{4}").any() else "%y"
        raise DataError(
            f"{table.source}: {column} has dates such as `{example}`, and none determines whether"
            f" the day or the month is first. Pass --time_format=%d{mark}%m{mark}{year} or"
            f" --time_format=%m{mark}%d{mark}{year}."
        )
    seconds = parse_dates(dates.texts, time_format)[dates.codes]
    seconds += clock_seconds
    return seconds, time_format


def _parse_iso_times(column: pa.ChunkedArray) -> np.ndarray | None:
    """Parse typed times and ISO 8601 text with Arrow, which is many times faster than pandas."""
    if pa.types.is_dictionary(column.type) or pa.types.is_large_string(column.type):
        column = cast_to_text(column)
    if pa.types.is_temporal(column.type) or pa.types.is_string(column.type):
        if pa.types.is_string(column.type) and str(column[0]).endswith(" UTC"):
            column = pc.replace_substring(column, " UTC", "")
        for timestamp_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowException):
                column[:100].cast(timestamp_type, safe=False)  # a failing cast scans every row
                return column.cast(timestamp_type, safe=False).cast(pa.int64()).to_numpy() / 1e6
    return None


def _reject_unparsed_date(
    table: SourceTable, column: str, is_unparsed: np.ndarray, time_format: str
) -> None:
    expected = "a date or a number" if time_format == DATES else f"a date ({time_format})"
    cause = f"{column} must be {expected} in every row, but is {{}}. {_HINT}"
    cell = cast_to_text(table.table[column].slice(int(is_unparsed.argmax()), 1)).combine_chunks()
    if np.isnan(_split_time_zones(pc.utf8_trim_whitespace(cell))[1][0]):
        cause = f"{column} is {{}}, whose time zone is unknown or ambiguous. Export the times in"
        cause += " UTC, or with an offset such as +02:00"
    table.reject_first_invalid_row(is_unparsed, cause, column)


def parse_times(
    table: SourceTable, column: str, time_format: str | None, earlier_format: str | None = None
) -> tuple[np.ndarray, str]:
    """Parse a time column.

    Args:
        table: The rows.
        column: The column of dates or numbers.
        time_format: A strptime format or a key of UNITS_PER_SECOND. None infers it.
        earlier_format: The format of earlier data, which resolves an ambiguity in this data.

    Returns:
        (rows,) Unix seconds, and the format that was used.

    Raises:
        OptionError: If `time_format` is invalid.
        DataError: If a cell cannot be parsed, or the format or a time zone is ambiguous.
    """
    is_strptime = time_format is not None and "%" in time_format
    if time_format is not None and not is_strptime and time_format not in UNITS_PER_SECOND:
        raise OptionError(
            f"time_format={time_format}: must be a format such as %d/%m/%Y, or"
            f" {', '.join(UNITS_PER_SECOND)}."
        )
    numbers = None if is_strptime else _parse_numeric_times(table, column)
    if numbers is not None:
        cause = f"{column} must be a date or a number in every row, but is {{}}. {_HINT}"
        table.reject_first_invalid_row(~np.isfinite(numbers), cause, column)
        if time_format is None and _are_spreadsheet_days(column, numbers, earlier_format):
            return np.round((numbers - _SPREADSHEET_UNIX_EPOCH) * 86_400), SPREADSHEET
        if time_format or not (compact_format := _infer_compact_format(numbers)):
            unit = time_format or _infer_unit(table, column, numbers)
            if time_format is None and earlier_format in UNITS_PER_SECOND and numbers.max() < 1e8:
                unit = earlier_format
            numbers /= UNITS_PER_SECOND[unit]
            return numbers, unit
        time_format = compact_format
    if time_format in UNITS_PER_SECOND:
        raise DataError(f"{table.source}: {column} has no {time_format}. Remove --time_format.")
    cells, seconds, used_format = table.table[column], None, DATES
    if time_format is None or pa.types.is_temporal(cells.type):
        seconds = _parse_iso_times(cells)
    if seconds is None:
        numeric_formats = (SPREADSHEET, *UNITS_PER_SECOND, *_COMPACT_DATE_FORMATS.values())
        if earlier_format in (DATES, *numeric_formats):
            earlier_format = None
        seconds, used_format = _parse_text_times(table, column, time_format or earlier_format)
    if (is_unparsed := np.isnan(seconds)).any():
        _reject_unparsed_date(table, column, is_unparsed, used_format)
    return seconds, used_format
