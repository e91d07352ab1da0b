"""Item attributes from the columns of a log, such as a description or a price."""

import numpy as np
import pandas as pd

from recbole_kgil.ingest import roles
from recbole_kgil.ingest.attribute_tables import AttributeTable, expand_columns
from recbole_kgil.ingest.events import ParsedLog
from recbole_kgil.ingest.readers.cells import is_missing
from recbole_kgil.ingest.readers.columns import EncodedColumn
from recbole_kgil.ingest.record import ConversionState, ConversionSummary
from recbole_kgil.options.conversion import ReadingOptions

_SAMPLE_ROWS = 200_000
_MIN_COMPARISONS = 3
_MIN_ITEM_AGREEMENT = 0.5
_MAX_USER_AGREEMENT = 0.9  # a column that is this constant within a user describes the user


def _find_modal_values(keys: np.ndarray, values: EncodedColumn) -> pd.DataFrame:
    """Return each key's most frequent value, its row count, and the key's non-missing rows."""
    is_present = ~is_missing(values.texts)[values.codes]
    pairs = keys[is_present].astype(np.int64) << 32 | values.codes[is_present]
    pairs, counts = np.unique(pairs, return_counts=True)
    table = pd.DataFrame({"key": pairs >> 32, "value": pairs & 0xFFFFFFFF, "count": counts})
    table["total"] = table.groupby("key")["count"].transform("sum")
    return table.sort_values("count", ascending=False, kind="stable").drop_duplicates("key")


def _find_first_values(keys: np.ndarray, values: EncodedColumn) -> pd.DataFrame:
    """Return each key's first value, which does not depend on how updates are batched."""
    table = pd.DataFrame({"key": keys, "value": values.codes})
    return table[~is_missing(values.texts)[values.codes]].drop_duplicates("key")


class _PairSample:
    """One row per (user, item) pair, for a sample of the users or of the items.

    One user's repeats of an item agree on both kinds of column, and so are no evidence.
    """

    def __init__(self, log: ParsedLog, group_role: str) -> None:
        users, items = log.ids["user"], log.ids["item"]
        self._table, groups = log.table.table, log.ids[group_role]
        stride = len(self._table) // _SAMPLE_ROWS + 1
        self._mask = (groups.codes % stride == 0) & ~groups.blank_mask
        pairs = users.codes[self._mask].astype(np.int64) << 32 | items.codes[self._mask]
        self._mask[np.flatnonzero(self._mask)[pd.Index(pairs).duplicated()]] = False
        self._groups = groups.codes[self._mask]

    def measure_agreement(self, column: str) -> tuple[float, float] | None:
        """Return how often a group's rows agree on `column`, and the rate expected by chance."""
        if not len(self._groups):
            return None
        values = EncodedColumn.from_column(self._table[column].filter(self._mask))
        modes = _find_modal_values(self._groups, values)
        if (comparison_count := (modes["total"] - 1).sum()) < _MIN_COMPARISONS:
            return None
        counts = np.bincount(values.codes)[~is_missing(values.texts)]
        return (modes["count"] - 1).sum() / comparison_count, counts.max() / counts.sum()


def _exceeds_chance(agreement: float, chance: float, fraction: float) -> bool:
    """Return whether `agreement` exceeds `fraction` of the way from `chance` to 1."""
    return bool(agreement > chance + fraction * (1 - chance))


def _describes_items(column: str, by_user: _PairSample, by_item: _PairSample) -> bool:
    """Return whether a column is a function of the item, and not of the user."""
    user_result, item_result = by_user.measure_agreement(column), by_item.measure_agreement(column)
    if user_result is not None and _exceeds_chance(*user_result, _MAX_USER_AGREEMENT):
        return False
    if item_result is None:  # too few items have two users, so only the name can tell
        is_title = "title" in roles.split_words(column)
        is_constant = user_result is not None and user_result[1] == 1
        return not is_constant and bool(
            is_title or roles.find_label_columns([column], "description")
        )
    return _exceeds_chance(*item_result, _MIN_ITEM_AGREEMENT)


def _select_item_columns(log: ParsedLog, options: ReadingOptions) -> list[str]:
    names = [*(options.fact_columns or ()), *(options.column_kinds or ()), options.name_column]
    requested = set(map(log.table.find_column, [*names, *(options.text_columns or ())]))
    candidates = [c for c in log.table.columns if c not in requested | log.used_columns]
    if candidates:
        samples = _PairSample(log, "user"), _PairSample(log, "item")
        requested |= {column for column in candidates if _describes_items(column, *samples)}
    return [column for column in log.table.columns if column in requested]


def extract_log_item_columns(
    log: ParsedLog,
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
    is_first: bool,
) -> AttributeTable:
    """Return the columns of `log` that describe items, with one value per item.

    The first log selects the columns and stores them in `state`; an item takes its most frequent
    value. In a later log an item takes its first value.
    """
    if is_first:
        state.log_attribute_columns = _select_item_columns(log, options)
    items = log.ids["item"]
    ids, columns = np.asarray(items.texts), {}
    select_values = _find_modal_values if is_first else _find_first_values
    for name in state.log_attribute_columns:
        if column := log.table.find_column(name):
            values = log.table.encode_column(column)
            selected = select_values(items.codes, values).sort_values("key")
            texts = pd.Series(np.asarray(values.texts)[selected["value"]], ids[selected["key"]])
            columns[name] = texts[texts.index != ""]
    described_ids = pd.Index(ids[ids != ""] if columns else [], object)
    return AttributeTable(
        "interactions", described_ids, expand_columns(columns, "interactions", summary)
    )
