"""The meaning of each row of a log: positive, non-positive, a withdrawal, a return or auxiliary."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.data.interactions import NON_POSITIVE_WEIGHT, WITHDRAWAL_WEIGHT
from recbole_kgil.errors import DataError
from recbole_kgil.ingest import roles
from recbole_kgil.ingest.readers.cells import (
    FALSE_TOKENS,
    TRUE_TOKENS,
    has_decimal_comma,
    is_missing,
    parse_numbers,
    resolve_decimal_comma,
)
from recbole_kgil.ingest.readers.columns import EncodedColumn
from recbole_kgil.ingest.record import ConversionState
from recbole_kgil.ingest.source_table import SourceTable
from recbole_kgil.options.conversion import ReadingOptions

MIN_POSITIVE_RATING_SHARE = 0.2  # below this, an inferred rating scale is probably wrong
_RATING_SCALE_MAXIMA = (1, 2, 3, 5, 7, 10, 20, 100)
_TRUE_VALUES, _FALSE_VALUES = pa.array(TRUE_TOKENS), pa.array(FALSE_TOKENS)

# Event types, as case-folded text.
_RETURN_TYPE = re.compile("return|refund|cancel")
_NEGATIVE_TYPE = re.compile(
    "dislike|unlike|return|refund|cancel|remov|thumbs?.?down|down.?vote|vote.?down"
    "|not.?interested|hide"
)
_NON_PURCHASE_OBJECT = re.compile("cart|basket|bag|list|fav|compar|search|visit")
_EXPOSURE_TYPE = re.compile("impression|skip|shown|ignore")
_PURCHASE_TYPE = re.compile(
    r"((in.?app|ecommerce|product|item|completed?|placed?).?)?"
    r"(purchase[ds]?|buy|bought|order(ed|s)?|transaction|sale|paid|pay|payment|booking|booked)"
    r"(.?(completed?|placed|made))?|checkout.?completed?"
)

# Status columns, by normalized name: the values that mark a row, and the weight of such a row.
_CANCELLED = "(cancell?ed|refunded|returned|voided)"
_STATUS_RULES = [
    (
        "(order(item|line)?|line|payment|financial|fulfill?ment|transaction|purchase|shipment"
        "|delivery|booking|invoice)?(status|state)",
        r"^(order|payment|fully)?[ _-]?(cancel(l?ed)?|refund(ed)?|return(ed)?|void(ed)?|failed"
        r"|declined|rejected|charge.?back|reversed)($|[^a-z])",
        NON_POSITIVE_WEIGHT,
    ),
    (f"(is|was)?{_CANCELLED}", r"^(1(\.0+)?|true|yes|y|t|x)$", NON_POSITIVE_WEIGHT),
    (f"{_CANCELLED}(at|on|date)", r"^\D*[1-9]", NON_POSITIVE_WEIGHT),
    ("(is)?(disliked|downvoted)", r"^(1(\.0+)?|true|yes|y|t|x)$", WITHDRAWAL_WEIGHT),
    (
        "vote(type)?|thumbs?|reaction|feedback|sentiment|rating|label",
        r"^(-1(\.0+)?|(thumbs?|vote)?[ _-]?down([ _-]?voted?)?|disliked?|negative|👎)$",
        WITHDRAWAL_WEIGHT,
    ),
]


def _find_status_rule(column: str) -> tuple[str, float] | None:
    key = roles.normalize_column_name(column)
    rules = ((values, weight) for name, values, weight in _STATUS_RULES if re.fullmatch(name, key))
    return next(rules, None)


def find_status_columns(columns: Iterable[str]) -> list[str]:
    """Return the columns whose names denote an order status, a cancellation or a vote."""
    return [column for column in columns if _find_status_rule(column)]


def _parse_feedback_numbers(texts: pa.Array, decimal_comma: bool) -> np.ndarray:
    """Parse numbers, with true as 1 and false as 0."""
    numbers = parse_numbers(texts, decimal_comma)
    if np.isnan(numbers).any():
        for tokens, number in ((_TRUE_VALUES, 1), (_FALSE_VALUES, 0)):
            numbers[np.asarray(pc.is_in(pc.utf8_lower(texts), tokens))] = number
    return numbers


def is_numeric_column(table: SourceTable, column: str) -> bool:
    """Return whether at least half of a column's distinct non-missing values are numbers."""
    texts = table.encode_column(column).texts
    is_present = ~is_missing(texts)
    numbers = _parse_feedback_numbers(texts, has_decimal_comma(texts))
    return bool(is_present.any() and np.isfinite(numbers[is_present]).mean() >= 0.5)


def infer_rating_threshold(values: np.ndarray, counts: np.ndarray) -> float | None:
    """Return the midpoint of the rating scale, or None if no common scale fits.

    Args:
        values: (distinct ratings,) finite.
        counts: (distinct ratings,) the number of rows with each. The extreme 0.1% of the rows at
            each end are ignored, so that a mistyped rating does not change the scale.
    """
    low, high = np.quantile(values, [0.001, 0.999], weights=counts, method="inverted_cdf")
    if low < 0 and -low >= high / 2:  # a symmetric scale has its midpoint at 0
        return None
    maximum = next((each for each in _RATING_SCALE_MAXIMA if high <= each), None)
    if maximum is None or (maximum > 10 and high < 0.7 * maximum):
        return None
    is_zero_based = maximum in (1, 100) or 0 <= low < 1
    return maximum / 2 if is_zero_based else (maximum + 1) / 2


def _normalize_event_type(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


class FeedbackParser:
    """Computes the weight, returned quantity and event type of each row of a log.

    Attributes:
        weights: (rows,) float32. Above 0 is positive, 0 non-positive or auxiliary, and below 0 a
            withdrawal.
        returned: (rows,) float32 quantities, or None if no row is a return.
        event_types: The auxiliary type of each row and "" otherwise, or None if no row has one.
        reasons: The number of non-positive rows, by the first reason that applies to each.
        status_columns: The status columns that marked a row.
    """

    def __init__(
        self,
        table: SourceTable,
        columns: dict[str, str],
        options: ReadingOptions,
        state: ConversionState,
        is_first: bool,
        is_request: bool,
    ) -> None:
        self._table, self._columns, self._options, self._state = table, columns, options, state
        self._is_first = is_first  # the first log stores what it infers in `state`
        self._is_request = is_request  # in a request, a blank cell means a positive interaction
        self._is_auxiliary = np.zeros(len(table), bool)
        self._is_return = np.zeros(len(table), bool)
        self.weights = np.ones(len(table), np.float32)
        self.returned: np.ndarray | None = None
        self.event_types: EncodedColumn | None = None
        self.reasons: Counter[str] = Counter()
        self.status_columns: list[str] = []

    def parse(self, status_columns: Iterable[str]) -> None:
        """Fill the attributes from the role columns and `status_columns`."""
        for role, apply_column in (
            ("event", self._apply_event_types),
            ("weight", self._apply_quantities),
            ("rating", self._apply_ratings),
            ("label", self._apply_labels),
        ):
            if role in self._columns:
                apply_column(self._columns[role])
        for column in status_columns:
            self._apply_status(column)
        if (types := self.event_types) is not None:  # a withdrawal applies to the target type
            codes = np.where(self.weights < 0, np.int32(0), types.codes)
            self.event_types = EncodedColumn(types.texts, codes)

    def _mark_rows(self, mask: np.ndarray, weight: float, reason: str) -> None:
        if mask.any():
            self.reasons[reason] += int((self.weights[mask] > 0).sum())
            self.weights[mask] = np.minimum(self.weights[mask], weight)

    def _parse_role_numbers(self, role: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of each distinct text, NaN if it is missing, and each row's code."""
        column = self._columns[role]
        encoded = self._table.encode_column(column)
        decimal_comma = self._options.decimal_comma
        if decimal_comma is None and not has_decimal_comma(encoded.texts):
            decimal_comma = self._state.decimal_commas.get(role)
        name = f"{self._table.source}: {column}"
        decimal_comma = resolve_decimal_comma(encoded.texts, name, decimal_comma)
        if self._is_first:
            self._state.decimal_commas[role] = decimal_comma
        numbers = _parse_feedback_numbers(encoded.texts, decimal_comma)
        if (is_invalid := ~(np.abs(numbers) < 1e30) & ~is_missing(encoded.texts)).any():
            cause = f"{column} must be a number such as 4.5, but is {{}}. Correct it, or exclude"
            cause += " the column with --ignore_columns"
            self._table.reject_first_invalid_row(is_invalid[encoded.codes], cause, column)
        return numbers, encoded.codes

    def _apply_quantities(self, column: str) -> None:
        numbers, codes = self._parse_role_numbers("weight")
        quantities = np.nan_to_num(numbers, nan=1).astype(np.float32)[codes]
        is_return = self._is_return | ((quantities < 0) & ~self._is_auxiliary)
        if is_return.any():
            self.returned = np.where(is_return & (self.weights >= 0), np.abs(quantities), 0)
        self._mark_rows(quantities <= 0, NON_POSITIVE_WEIGHT, f"{column} of 0 or less")
        np.copyto(self.weights, quantities, where=self.weights > 0)

    def _fit_rating_threshold(self, column: str, ratings: np.ndarray, codes: np.ndarray) -> None:
        counts = np.bincount(codes[self.weights > 0], minlength=len(ratings))
        is_rated = np.isfinite(ratings) & (counts > 0)
        ratings, counts = ratings[is_rated], counts[is_rated]
        threshold = infer_rating_threshold(ratings, counts) if is_rated.any() else None
        if threshold is None:
            return
        if counts[ratings >= threshold].sum() < MIN_POSITIVE_RATING_SHARE * counts.sum():
            raise DataError(
                f"{self._table.source}: fewer than {MIN_POSITIVE_RATING_SHARE:.0%} of the values of"
                f" {column} reach {threshold:g}, the midpoint of their apparent scale. Pass the"
                f" lowest positive rating, as in --min_rating={math.ceil(threshold)}, or"
                " --min_rating=0 to make every row positive."
            )
        self._state.rating_threshold = threshold

    def _apply_ratings(self, column: str) -> None:
        ratings, codes = self._parse_role_numbers("rating")
        threshold = self._options.min_rating
        if threshold is None and self._is_first:
            self._fit_rating_threshold(column, ratings, codes)
        if threshold is None:
            threshold = self._state.rating_threshold
        if threshold is None:
            is_low, reason = ratings <= 0, f"{column} of 0 or less"
        else:
            is_low, reason = ratings < threshold, f"{column} below {threshold:g}"
        is_placeholder = self._is_auxiliary & (ratings <= 0)[codes]  # a view with the rating 0
        self._mark_rows(is_low[codes] & ~is_placeholder, WITHDRAWAL_WEIGHT, reason)
        requires_rating = "event" not in self._columns and not self._is_request
        if self._options.min_rating is not None and requires_rating:
            self._mark_rows(np.isnan(ratings)[codes], NON_POSITIVE_WEIGHT, f"no {column}")

    def _apply_labels(self, column: str) -> None:
        labels, codes = self._parse_role_numbers("label")
        is_negative = (labels <= 0)[codes] & ~self._is_auxiliary
        self._mark_rows(is_negative, WITHDRAWAL_WEIGHT, f"{column} of 0 or less")
        if not self._is_request:
            self._mark_rows(np.isnan(labels)[codes], NON_POSITIVE_WEIGHT, f"no {column}")

    def _apply_status(self, column: str) -> None:
        rule = _find_status_rule(column)
        assert rule is not None
        encoded = self._table.encode_column(column)
        texts = pc.utf8_rtrim(pc.utf8_normalize(encoded.texts, "NFKC"), ".")
        matches = np.asarray(pc.match_substring_regex(texts, rule[0], ignore_case=True))
        if matches.any():
            values = encoded.texts.filter(matches).to_pylist()
            description = " or ".join(values) if len(values) <= 4 else "is set"
            self._mark_rows(matches[encoded.codes], rule[1], f"{column} {description}")
            self.status_columns.append(column)

    def _resolve_target_types(self, column: str, types: list[str]) -> set[str]:
        """Return the types to predict. The empty set stands for every positive type."""
        options, state = self._options, self._state
        for flag in ("events", "target_events") if self._is_first else ():
            for name in map(_normalize_event_type, getattr(options, flag) or ()):
                if name not in types:
                    choices = ", ".join([*dict.fromkeys(filter(None, types))][:12])
                    raise DataError(
                        f"{self._table.source} has no {column} {name}. Choose --{flag} from:"
                        f" {choices}."
                    )
        targets = {*map(_normalize_event_type, options.target_events or ())}
        if not targets and options.events is None and (self._is_first or state.target_events):
            targets = {*state.target_events, *filter(_PURCHASE_TYPE.fullmatch, types)}
        if self._is_first:
            state.target_events = sorted(targets)
        return targets

    def _classify_event_type(self, name: str, targets: set[str]) -> str:
        """Return target, auxiliary, non-positive, return or withdrawal."""
        listed = {*map(_normalize_event_type, self._options.events or ())}
        if name in targets or (not name and (self._is_request or not listed)):
            return "target"
        if name in map(_normalize_event_type, self._state.auxiliary_types):
            return "auxiliary"
        if name in listed:
            return "auxiliary" if targets else "target"
        # Removing an item from a cart does not undo its purchase.
        if _NEGATIVE_TYPE.search(name) and not (targets and _NON_PURCHASE_OBJECT.search(name)):
            has_quantity = "weight" in self._columns and not self._state.is_legacy
            return "return" if has_quantity and _RETURN_TYPE.search(name) else "withdrawal"
        if listed:
            return "non-positive"
        return "auxiliary" if targets or _EXPOSURE_TYPE.search(name) else "target"

    def _apply_event_types(self, column: str) -> None:
        encoded = self._table.encode_column(column)
        types = [_normalize_event_type(text) for text in encoded.texts.to_pylist()]
        targets = self._resolve_target_types(column, types)
        classes = np.array([self._classify_event_type(name, targets) for name in types])
        for type_class, weight in (
            ("withdrawal", WITHDRAWAL_WEIGHT),
            ("return", NON_POSITIVE_WEIGHT),
            ("non-positive", NON_POSITIVE_WEIGHT),
        ):
            if (matches := classes == type_class).any():
                names = [*dict.fromkeys(types[index] or "blank" for index in matches.nonzero()[0])]
                reason = f"{column} {' or '.join(names[:4])}{' and others' * (len(names) > 4)}"
                self._mark_rows(matches[encoded.codes], weight, reason)
        self._is_return = (classes == "return")[encoded.codes]
        if (is_auxiliary := classes == "auxiliary").any():
            self._is_auxiliary = is_auxiliary[encoded.codes]
            self.weights[self._is_auxiliary] = 0
            labels = pa.array(["", *np.where(is_auxiliary, types, "")]).dictionary_encode()
            codes = labels.indices.to_numpy()[1:][encoded.codes]
            self.event_types = EncodedColumn(labels.dictionary, codes)
