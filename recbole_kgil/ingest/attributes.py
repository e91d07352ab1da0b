"""Conversion of one column to discrete attribute values that items or users can share."""

import re
from typing import Any

import numpy as np
import pandas as pd

from recbole_kgil.ingest import kinds, times
from recbole_kgil.ingest.readers.cells import TRUE_TOKENS, parse_numbers, resolve_decimal_comma
from recbole_kgil.ingest.record import AttributeColumn
from recbole_kgil.ingest.source_table import INTEGRAL_FLOAT_PATTERN
from recbole_kgil.options.conversion import Kind, ReadingOptions

MAX_UNBINNED_VALUES = 12  # a column with so few distinct numbers, such as doors, is not binned
MAX_QUANTILES = 16  # a bin spans two adjacent quantile intervals
MAX_WORDS = 24  # keywords per item
MAX_BIGRAM_TEXT_WORDS = 12  # texts up to this mean length also yield bigrams
MAX_VOCABULARY = 50_000


def collapse_whitespace(texts: pd.Series) -> pd.Series:
    """Return trimmed NFC texts with each run of whitespace replaced by one space."""
    texts = texts.astype(str).str.normalize("NFC")
    return texts.str.replace(r"[\s\x00]+", " ", regex=True).str.strip()


def parse_numeric_values(values: pd.Series, column: AttributeColumn) -> pd.Series:
    """Return the numbers, or Unix seconds, of the values that parse as the kind of `column`."""
    texts = kinds.to_arrow_strings(values)
    if column.kind == "date":
        numbers = times.parse_dates(texts, column.date_order or times.MONTH_FIRST)
    else:
        numbers = parse_numbers(texts, column.decimal_comma)
    return pd.Series(numbers, values.index).dropna()


def _compute_bin_edges(numbers: pd.Series) -> list[float] | None:
    if numbers.nunique() <= min(MAX_UNBINNED_VALUES, max(len(numbers) * 2 / 3, 1)):
        return None
    count = int(np.clip(2 * np.sqrt(len(numbers)), 3, MAX_QUANTILES))
    edges = np.unique(np.quantile(numbers, np.arange(1, count) / count, method="higher"))
    edges = edges[edges > numbers.min()]
    if len(edges) < 2 and numbers.nunique() > 3:  # one value dominates, such as a discount of 0
        return _compute_bin_edges(numbers.drop_duplicates()) or edges.tolist()
    return edges.tolist() or None


def _format_number(number: float, kind: Kind) -> str:
    if kind == "date":
        return str(np.datetime64(int(number), "s").astype("datetime64[D]"))
    return f"{number + 0:.12g}"


def _assign_bins(numbers: pd.Series, column: AttributeColumn) -> pd.Series:
    """Label each number with its bins. Bins overlap by half, so close numbers share one."""
    if column.bin_edges is None:
        return numbers.map(lambda number: _format_number(number, column.kind))
    edges = [_format_number(edge, column.kind) for edge in column.bin_edges]
    interval = np.searchsorted(column.bin_edges, numbers, side="right")
    if len(edges) == 1:
        labels = np.array([f"under {edges[0]}", f"from {edges[0]}"])
        return pd.Series(labels[interval], numbers.index)
    inner = [f"{low} to {high}" for low, high in zip(edges, edges[2:], strict=False)]
    labels = np.array([f"under {edges[1]}", *inner, f"from {edges[-2]}"], object)
    bins = (np.clip(index, 0, len(labels) - 1) for index in (interval - 1, interval))
    return pd.concat([pd.Series(labels[index], numbers.index) for index in bins])


def _count_words(
    values: pd.Series, vocabulary: list[str] | None, use_bigrams: bool
) -> tuple[Any, np.ndarray]:
    from sklearn.feature_extraction.text import CountVectorizer

    vectorizer = CountVectorizer(
        preprocessor=lambda text: re.sub(r"<[^<>]{1,200}>|&\w+;", " ", text).casefold(),
        token_pattern=r"\b[^\W\d_]\w+",
        stop_words="english",
        ngram_range=(1, 2 if use_bigrams else 1),
        vocabulary=vocabulary,
        max_features=MAX_VOCABULARY,
    )
    counts = vectorizer.fit_transform(kinds.join_paragraphs(values).str.normalize("NFC"))
    return counts.tocoo(), vectorizer.get_feature_names_out()


def _fit_vocabulary(values: pd.Series) -> dict[str, float]:
    """Return the IDF of each word that occurs in at least two items and at most half of them."""
    values = values.groupby(level=0).agg(" ".join) if values.index.has_duplicates else values
    use_bigrams = values.str.split().str.len().mean() <= MAX_BIGRAM_TEXT_WORDS
    try:
        counts, words = _count_words(values, None, use_bigrams)
    except ValueError:  # the vocabulary is empty
        return {}
    frequencies = np.bincount(counts.col, minlength=len(words))
    is_informative = (frequencies >= 2) & (frequencies <= max(len(values) / 2, 2))
    by_word = dict(zip(words, frequencies, strict=True))
    is_informative &= [  # a bigram must be rarer than each of its words
        " " not in word or all(by_word.get(part) != by_word[word] for part in word.split())
        for word in words
    ]
    idf = np.log1p(len(values) / frequencies[is_informative]).round(3)
    return dict(zip(words[is_informative], idf.tolist(), strict=True))


def _extract_keywords(values: pd.Series, column: AttributeColumn) -> pd.Series:
    """Return the MAX_WORDS words of each item with the highest TF-IDF."""
    if not column.word_idf or values.empty:
        return values[:0]
    vocabulary = [*column.word_idf]
    counts, words = _count_words(values, vocabulary, any(" " in word for word in vocabulary))
    scores = counts.data * np.array([*column.word_idf.values()])[counts.col]
    order = np.lexsort((counts.col, -scores, counts.row))
    keywords = pd.Series(words[counts.col[order]], values.index[counts.row[order]])
    return keywords.groupby(level=0).head(MAX_WORDS)


def _normalize_categories(values: pd.Series, column: AttributeColumn) -> pd.Series:
    """Map Jazz and JAZZ, or 7 and 7.0, to their first spelling, and store it in `column`."""
    values = collapse_whitespace(kinds.drop_missing(values))
    values = values.str.replace(INTEGRAL_FLOAT_PATTERN, r"\1", regex=True)
    folded = values.str.normalize("NFKC").str.casefold().str.removesuffix(".")
    is_first = ~folded.duplicated().to_numpy()
    column.spellings = dict(zip(folded[is_first], values[is_first], strict=True)) | column.spellings
    return folded.map(column.spellings)


def fit_column(
    name: str, relation: str, values: pd.Series, kind: Kind | None, options: ReadingOptions
) -> AttributeColumn:
    """Fit the separator, bins or vocabulary of a column.

    Args:
        name: The column's name.
        relation: The name of its attribute.
        values: Its non-missing values, indexed by id.
        kind: Its kind. None infers it.
        options: The reading options.

    Raises:
        DataError: If the decimal separator is ambiguous.
    """
    separator = options.tag_separator
    kind = kind or kinds.infer_kind(name, values, separator)
    column = AttributeColumn(relation=relation, kind=kind)
    if kind == "list":
        plain = values[~values.str.match(kinds.BRACKETED_LIST_PATTERN)]
        if len(plain) >= len(values) / 2:
            column.separator = kinds.detect_list_separator(name, plain, separator, is_list=True)
    elif kind == "text":
        column.word_idf = _fit_vocabulary(values)
    elif kind == "number":
        texts = kinds.to_arrow_strings(values)
        column.decimal_comma = resolve_decimal_comma(texts, name, options.decimal_comma)
    elif kind == "date":
        column.date_order = times.infer_date_order(kinds.to_arrow_strings(values))
    if kind in ("number", "date"):
        column.bin_edges = _compute_bin_edges(parse_numeric_values(values, column))
    return column


def extract_attribute_values(values: pd.Series, column: AttributeColumn) -> pd.Series:
    """Return the distinct attribute values of each id, from a column's non-missing `values`."""
    if column.kind in ("ignore", "vector") or values.empty:
        return values[:0]
    if column.kind == "flag":
        result = values[kinds.normalize_flags(values).isin(TRUE_TOKENS)].map(lambda _: "yes")
    elif column.kind in ("number", "date"):
        result = _assign_bins(parse_numeric_values(values, column), column)
    elif column.kind == "text":
        result = _extract_keywords(values, column)
    elif column.kind == "list":
        elements = values.map(lambda cell: kinds.split_list_cell(cell, column.separator))
        result = _normalize_categories(elements.explode().dropna(), column)
    else:
        result = _normalize_categories(values, column)
    return result[~pd.MultiIndex.from_arrays([result.index, result]).duplicated()].astype(object)


def count_unparsed_values(column: AttributeColumn, values: pd.Series, extracted: pd.Series) -> int:
    """Return how many `values` of a number or date column gave nothing in `extracted`."""
    if column.kind not in ("number", "date"):
        return 0
    return int((~values.index.isin(extracted.index)).sum())


def describe_column(column: AttributeColumn, values: pd.Series, extracted: pd.Series) -> str:
    """Return the summary's description of a column, from its cells and its attribute values."""
    count = f"{extracted.nunique():,}"
    if column.kind == "flag":
        return f"flag, true for {len(extracted):,}"
    if column.kind == "text":
        return f"text, {count} words"
    text = f"{column.kind}, {count} {'values' if column.bin_edges is None else 'bins'}"
    unparsed_count = count_unparsed_values(column, values, extracted)
    return f"{text}; {unparsed_count:,} unparsed" if unparsed_count else text
