"""Inference of the kind of an attribute column. A column is a Series of text, indexed by id."""

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recbole_kgil.ingest import roles, times
from recbole_kgil.ingest.readers.cells import (
    FALSE_TOKENS,
    TRUE_TOKENS,
    format_cell,
    has_decimal_comma,
    is_missing,
    parse_numbers,
)
from recbole_kgil.options.conversion import Kind

# Lists as JSON, Python, NumPy and PostgreSQL write them.
BRACKETED_LIST_PATTERN = r"(?s)\[.*\]$|\{.*\}$|\(\s*['\"].*\)$"
_ELEMENT_PATTERN = re.compile(
    r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s,\[\]{}()][^,\[\]{}]*)"""
)
_VECTOR_PATTERN = r"[\[{(][-+\d.eE,\s]+[\]})]"
_URL_PATTERN = r"""[\["'\s]*(?:https?:)?//"""
_IMAGE_PATTERN = r"(?i)\.(?:jpe?g|png|gif|webp|svg|avif|bmp|tiff?)\b"
_IMAGE_WORDS = {"image", "images", "img", "picture", "photo", "thumbnail", "poster", "cover"}
_LIST_COLUMN_NAMES = {
    *("tags", "genres", "keywords", "categories", "labels", "topics", "actors", "cast")
}
_PROPER_NAMES = {"author", "brand", "director", "artist", "publisher", "maker", "manufacturer"}
_SEPARATORS = ("::", ";", ",", " > ", "/", "\n")
_MIN_MATCH_RATIO = 0.8  # of a column's values that must match a kind
_MIN_TEXT_WORDS = 8  # a longer average value is prose


def to_arrow_strings(values: pd.Series) -> pa.Array:
    """Return the values of a text Series as an Arrow array."""
    return pa.array(values.to_numpy(), pa.string())


def drop_missing(values: pd.Series) -> pd.Series:
    """Return the trimmed values that are not missing-value tokens."""
    values = values.astype(str).str.strip()
    return values[~is_missing(to_arrow_strings(values))]


def normalize_flags(values: pd.Series) -> pd.Series:
    """Return the values as they appear in TRUE_TOKENS and FALSE_TOKENS."""
    return values.str.casefold().str.replace(r"\.0+$", "", regex=True)


def _flatten_values(value: Any) -> list[str]:
    """Return the leaves of nested lists. An object such as {"id": 1, "name": "A"} is its name."""
    if isinstance(value, dict):
        return _flatten_values(value["name"] if "name" in value else [*value.values()])
    if isinstance(value, list):
        return [leaf for part in value for leaf in _flatten_values(part)]
    return [format_cell(value)]


def split_list_cell(cell: str, separator: str | None) -> list[str]:
    """Return the elements of a bracketed list, or else `cell` split at `separator`."""
    if not re.match(BRACKETED_LIST_PATTERN, cell):
        return cell.split(separator) if separator else [cell]
    with suppress(ValueError, RecursionError):
        return _flatten_values(json.loads(cell))
    if re.fullmatch(r"\[[\d\s.-]*\]", cell):  # as NumPy prints numbers
        return cell[1:-1].split()
    parts = _ELEMENT_PATTERN.findall(cell[1:-1])
    elements = [re.sub(r"\\(.)", r"\1", "".join(part)) for part in parts]
    return re.findall(r"'name': ['\"](.*?)['\"][,}]", cell) or elements


def join_paragraphs(values: pd.Series) -> pd.Series:
    """Return the values with each list of quoted strings joined into one text."""
    is_list = values.str.match(r"""(?s)\[\s*(["'].*)?\]$""")
    if not is_list.any():
        return values
    values = values.copy()
    values[is_list.to_numpy()] = [" ".join(split_list_cell(c, None)) for c in values[is_list]]
    return values


def _has_recurring_parts(cells: pd.Series, separator: str) -> bool:
    """Return whether parts also occur alone or at other positions, unlike in `Oslo, Norway`."""
    parts = cells.str.casefold().drop_duplicates().str.split(separator, regex=False)
    table = parts.reset_index(drop=True).explode().str.strip().rename("part").reset_index()
    table["is_later"] = table["index"].duplicated()
    has_siblings = table["index"].duplicated(keep=False)
    by_part = table.groupby("part")["is_later"]
    occurs_alone = table["part"].isin(table["part"][~has_siblings])
    is_movable = occurs_alone | (by_part.transform("nunique") > 1)
    recurs = has_siblings & (by_part.transform("size") > 1)
    is_short = table["part"].str.split().str.len().mean() <= 4
    return bool(is_short and recurs.mean() > 0.15 and is_movable[recurs].mean() > 0.5)


def detect_list_separator(
    column: str, values: pd.Series, separator: str | None, is_list: bool
) -> str | None:
    """Return the separator between the values of a cell, or None if each cell is one value.

    Args:
        column: The column's name.
        values: Its non-missing values.
        separator: The option tag_separator.
        is_list: Whether the column is known to be a list.
    """

    def occurs(text: str) -> bool:
        return bool(values.str.contains(text, regex=False).any())

    if re.search(r":\s*token_seq$", column, re.IGNORECASE):
        return separator if separator and occurs(separator) else " "
    if separator is not None:
        return separator if is_list or occurs(separator) else None
    candidates = [*filter(occurs, ("|", *_SEPARATORS))]
    if "/" in candidates and values.str.contains(r"\d/\d|://").any():  # a fraction or a URL
        candidates.remove("/")
    if "|" in candidates and values.str.split("|").explode().str.split().str.len().mean() <= 8:
        return "|"
    detected = [candidate for candidate in candidates if _has_recurring_parts(values, candidate)]
    if is_list or _LIST_COLUMN_NAMES & set(roles.split_words(column)[-1:]):
        detected += [candidate for candidate in candidates if candidate != "/"]
    return detected[0] if detected else None


def _is_text(column: str, values: pd.Series) -> bool:
    word_counts = values.str.split().str.len()
    is_varied = values.nunique() > len(values) / 2
    if roles.find_label_columns([column], "description"):
        return bool(word_counts.max() > 3 or (is_varied and word_counts.max() > 1))
    is_name = bool(_PROPER_NAMES & set(roles.split_words(column)))
    mean_count = word_counts.mean()
    return bool(mean_count > _MIN_TEXT_WORDS or (is_varied and mean_count >= 3 and not is_name))


def _are_quantities(column: str, values: pd.Series, numbers: np.ndarray) -> bool:
    """Return False for nominal codes and row numbers."""
    if roles.is_identifier(column) or values.str.match(r"0\d").any():
        return False
    is_row_number = np.nanmin(numbers) in (0, 1) and (np.diff(np.sort(numbers)) == 1).all()
    return not is_row_number


def _is_resource_address(column: str, values: pd.Series) -> bool:
    """Return whether the values locate images or per-item pages, unlike shared entity IRIs."""
    if values.str.contains(_IMAGE_PATTERN).mean() > _MIN_MATCH_RATIO:
        return True
    if values.str.match(_URL_PATTERN).mean() <= _MIN_MATCH_RATIO:
        return False
    if _IMAGE_WORDS & set(roles.split_words(column)):
        return True
    has_several = values.str.contains(r"(?s)//.+https?://").any()
    return not has_several and values.nunique() > _MIN_MATCH_RATIO * len(values)


def is_vector_column(column: str, values: pd.Series) -> bool:
    """Return whether non-missing `values` are RecBole's float_seq, or equally long float lists."""
    if re.search(r":\s*float_seq$", column, re.IGNORECASE):
        return bool(values[:1000].str.split().str.len().nunique() == 1)
    sample = values[values != "[]"][:100]
    if sample.empty or sample.str.fullmatch(_VECTOR_PATTERN).mean() < _MIN_MATCH_RATIO:
        return False
    lengths = sample.str.count(r"[^\s,\[\]{}()]+")
    is_varied = sample.nunique() > len(sample) / 2  # unlike a list of sizes such as [7.5, 8]
    has_floats = sample.str.contains(r"\.\d*[1-9]").mean() > 0.5
    is_named = any(word.startswith(("emb", "vec")) for word in roles.split_words(column))
    is_uniform = lengths.nunique() == 1 and lengths.iloc[0] > 1
    return bool(is_named or (is_uniform and is_varied and has_floats))


def _infer_bracketed_kind(column: str, values: pd.Series) -> Kind:
    elements = values[:1000].map(lambda cell: split_list_cell(cell, None)).explode().dropna()
    word_counts = elements.astype(str).str.split().str.len()
    is_description = roles.find_label_columns([column], "description") and word_counts.max() > 3
    return "text" if is_description or word_counts.mean() > _MIN_TEXT_WORDS else "list"


def infer_kind(column: str, values: pd.Series, separator: str | None) -> Kind:
    """Return the kind of `column` from its name, its non-missing `values` and tag_separator."""
    if re.search(r":\s*float_seq$", column, re.IGNORECASE) or values.empty:
        return "ignore"
    if _is_resource_address(column, values):
        return "ignore"
    flags = normalize_flags(values)
    if flags.isin([*TRUE_TOKENS, *FALSE_TOKENS]).all() and not roles.is_identifier(column):
        letters = set(flags) & set("ynxtf")
        if any(letters <= set(pair) for pair in ("yn", "tf", "x")):
            return "flag"
    if values.str.match(BRACKETED_LIST_PATTERN).mean() > 0.5:
        return _infer_bracketed_kind(column, values)
    texts = to_arrow_strings(values)
    numbers = parse_numbers(texts, has_decimal_comma(texts))
    is_token_list = ":token_seq" in column and values.str.contains(r"\d \d").any()
    if np.isfinite(numbers).mean() >= _MIN_MATCH_RATIO and not is_token_list:
        if detect_list_separator(column, values, separator, is_list=False) not in (None, ","):
            return "list"
        return "number" if _are_quantities(column, values, numbers) else "category"
    if times.are_dates(texts).mean() >= _MIN_MATCH_RATIO and values.str.len().max() <= 35:
        sample = texts[:200]
        parsed = times.parse_dates(sample, times.infer_date_order(sample) or times.MONTH_FIRST)
        if np.isfinite(parsed).mean() >= _MIN_MATCH_RATIO:
            return "date"
    is_description = bool(roles.find_label_columns([column], "description"))
    if not is_description and detect_list_separator(column, values, separator, is_list=False):
        return "list"
    return "text" if _is_text(column, values) else "category"
