"""Conversion of cells of any type to text, and of text to numbers."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.errors import DataError

MAX_EXACT_FLOAT_INTEGER = 2**53  # float64 cannot represent every integer above this value
MISSING_VALUE_TOKENS = frozenset(
    [
        *("", "-", "--", "\u2013", "\u2014", "?", "n/a", "n.a.", "na", "#n/a", "<na>", "nan"),
        *("nat", "null", "(null)", "none", "\\n", "unknown", "undefined", "not available"),
        "(no genres listed)",
        *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),  # spreadsheet errors
    ]
)
TRUE_TOKENS = ("1", "true", "yes", "y", "t", "x")
FALSE_TOKENS = ("0", "false", "no", "n", "f")
_MISSING_VALUES = pa.array(sorted(MISSING_VALUE_TOKENS))
_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?$"
_DECORATION_PATTERN = r"[$€£¥₹%'’\s]|^(USD|EUR|GBP)|(USD|EUR|GBP)$"  # noqa: RUF001
_DECIMAL_COMMA_PATTERN = r"^[-+]?(\d*,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+|\d{1,3}(\.\d{3})+,\d+)$"


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


def format_cell(value: Any) -> str:
    """Return a Python value as text: JSON for a list or a mapping, and "" for a null."""
    if isinstance(value, str):
        return value
    if pd.api.types.is_list_like(value):
        return json.dumps(value, default=_to_json_value, ensure_ascii=False)
    if pd.isna(value):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_FLOAT_INTEGER:
        return f"{value:.0f}"  # pandas stores an integer column with a null as floats
    return str(value)


def cast_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column as strings: "" for a null, and no decimals for an integral float."""
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        values = column.to_pylist()
        if pa.types.is_map(column.type):
            values = [dict(pairs or ()) for pairs in values]
        return pa.chunked_array([map(format_cell, values)], pa.string())
    if pa.types.is_floating(column.type):
        values = column.to_numpy()
        is_integral = np.floor(values) == values
        is_integral &= np.abs(values) <= np.float64(MAX_EXACT_FLOAT_INTEGER)
        text = pa.array(np.where(is_integral, values, 0).astype(np.int64)).cast(pa.string())
        if not is_integral.all():
            decimals = pa.array(values, from_pandas=True).cast(pa.string())
            text = pc.if_else(is_integral, text, decimals)
        column = pa.chunked_array([text])
    text = column.cast(pa.string())
    return text.fill_null("") if text.null_count else text


def is_missing(texts: pa.Array) -> np.ndarray:
    """Return a mask of the texts that are in MISSING_VALUE_TOKENS, ignoring case."""
    return np.asarray(pc.is_in(pc.utf8_lower(texts), _MISSING_VALUES))


def contains_substring(texts: pa.Array, substring: str) -> bool:
    """Return whether any of `texts` contains `substring`."""
    return bool(pc.any(pc.match_substring(texts, substring)).as_py())


def _strip_decoration(texts: pa.Array) -> pa.Array:
    """Remove currency and percent signs, apostrophes and spaces; write (5) and 5- as -5."""
    texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKC"), _DECORATION_PATTERN, "")
    texts = pc.replace_substring(texts, "\u2212", "-")
    return pc.replace_substring_regex(texts, r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2")


def has_decimal_comma(texts: pa.Array) -> bool:
    """Return whether a comma occurs where a thousands separator cannot, as in 4,5 or 1.234,50."""
    return contains_substring(texts, ",") and bool(
        pc.any(pc.match_substring_regex(_strip_decoration(texts), _DECIMAL_COMMA_PATTERN)).as_py()
    )


def resolve_decimal_comma(texts: pa.Array, column: str, decimal_comma: bool | None) -> bool:
    """Return whether `texts` use a decimal comma.

    Args:
        texts: The cells of a numeric column.
        column: The column's name, for the error message.
        decimal_comma: The configured value. None infers it from `texts`.

    Raises:
        DataError: If the format is ambiguous, such as 1.200 in a column with 3 and 40.
    """
    if decimal_comma is not None:
        return decimal_comma
    if has_decimal_comma(texts):
        return True
    if not contains_substring(texts, "."):
        return False
    texts = _strip_decoration(texts)
    with_point = texts.filter(pc.match_substring(texts, "."))
    is_grouped = pc.match_substring_regex(with_point, r"^-?[1-9]\d?\d?(\.\d{3})+$")
    is_small_integer = pc.match_substring_regex(texts, r"^\d\d?\d?$")
    if pc.all(is_grouped).as_py() and pc.any(is_small_integer).as_py():
        raise DataError(
            f"{column} has numbers such as {with_point[0]}. Pass --decimal_comma=true if the point"
            " separates thousands, or --decimal_comma=false if it is a decimal point."
        )
    return False


def parse_numbers(texts: pa.Array, decimal_comma: bool) -> np.ndarray:
    """Parse numbers that may have currency signs and thousands separators.

    Args:
        texts: The cells to parse.
        decimal_comma: Whether the comma is the decimal separator.

    Returns:
        (texts,) float64, with NaN where a text is not a number.
    """
    with suppress(pa.ArrowInvalid):  # small integers need none of the regular expressions
        if len(texts) <= 1000 and not contains_substring(pc.ascii_lower(texts), "x"):
            return np.array(texts.cast(pa.int64()), np.float64)
    texts = _strip_decoration(texts)
    thousands = "." if decimal_comma else ","
    pattern = rf"^[-+]?[1-9]\d?\d?(\{thousands}\d{{3}})+([.,]\d+)?$"
    is_grouped = pc.match_substring_regex(texts, pattern)
    texts = pc.if_else(is_grouped, pc.replace_substring(texts, thousands, ""), texts)
    if decimal_comma:
        texts = pc.replace_substring(texts, ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(texts, _NUMBER_PATTERN), texts, "nan")
    return np.array(numbers.cast(pa.float64()))
