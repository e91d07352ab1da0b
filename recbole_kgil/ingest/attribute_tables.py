"""The item table and the user table as columns of text, indexed by id."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from recbole_kgil.data.tables import ItemVectorTable
from recbole_kgil.errors import DataError
from recbole_kgil.ingest import kinds, roles, times
from recbole_kgil.ingest.readers.cells import format_cell
from recbole_kgil.ingest.readers.headers import UNNAMED
from recbole_kgil.ingest.record import ConversionState, ConversionSummary
from recbole_kgil.ingest.source_table import SourceTable
from recbole_kgil.ingest.vectors import parse_vector_column
from recbole_kgil.options.conversion import Kind, ReadingOptions

_TOTAL_LABELS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class AttributeTable:
    """The descriptive columns of items or of users."""

    table_name: str  # items, users or interactions
    ids: pd.Index
    columns: dict[str, pd.Series]  # text, indexed by id; an id may have several rows
    vectors: dict[str, ItemVectorTable] = field(default_factory=dict)  # by column

    def drop_ids(self, ids: Collection[str]) -> "AttributeTable":
        """Return the table without the rows of `ids` in its text columns."""
        columns = {name: values[~values.index.isin(ids)] for name, values in self.columns.items()}
        return replace(self, ids=self.ids[~self.ids.isin(ids)], columns=columns)

    def append_new_ids(self, other: "AttributeTable") -> "AttributeTable":
        """Return the table with the text rows of the ids that only `other` has."""
        new = other.drop_ids(self.ids)
        columns = {
            name: pd.concat([values, new.columns.get(name)])
            for name, values in self.columns.items()
        }
        return replace(self, ids=self.ids.append(new.ids), columns=columns)


def get_configured_kind(column: str, options: ReadingOptions) -> Kind | None:
    """Return the kind that the option column_kinds gives `column`, in any spelling."""
    key = roles.normalize_column_name(column)
    configured = (options.column_kinds or {}).items()
    return next((k for name, k in configured if roles.normalize_column_name(name) == key), None)


def _compute_id_coverage(table: SourceTable, column: str, logged_ids: pd.Index) -> float:
    """Return the fraction of `logged_ids` that occur in `column`."""
    texts = pd.Index(np.asarray(table.encode_column(column).texts))
    texts = texts.append(texts.str.replace(r"\.0+$", "", regex=True))
    return float(logged_ids.isin(texts).mean())


def _find_join_column(
    table: SourceTable, kind: str, logged_ids: pd.Index, log_column: str | None
) -> str:
    """Return the column with the log's ids. Row numbers may match too, so names take priority."""
    tiers = [
        [*filter(None, [table.find_column(log_column)])],
        roles.find_role_columns(table.columns, kind),
        roles.find_role_columns(table.columns, "id"),
    ]
    if logged_ids.empty:
        return table.resolve_column("id", None, next(filter(None, tiers), []))
    coverage = {c: _compute_id_coverage(table, c, logged_ids) for tier in tiers for c in tier}
    if not (best_named := max(coverage.values(), default=0)):
        if logged_ids.isin(table.columns).any():
            raise DataError(f"{table.source} has no header row: {table.spec.header_hint}.")
        coverage = {c: _compute_id_coverage(table, c, logged_ids) for c in table.table.column_names}
        matching = [column for column in table.columns if coverage[column] >= 0.5]
        tiers = [[c for c in matching if len(table.encode_column(c).texts) == len(table)]]
        if not any(map(table.spec.is_known, table.columns[:1])):
            tiers.append([UNNAMED] if coverage.get(UNNAMED, 0) >= 0.5 else [])
        # Variant rows repeat an id. Integers such as a stock level may match by chance.
        tiers.append([c for c in matching if not table.encode_column(c).is_integer])
    for tier in tiers:
        best = max((coverage[column] for column in tier), default=0)
        if best > 0 and best >= best_named / 2:
            return table.resolve_column("id", None, [c for c in tier if coverage[c] == best])
    raise table.build_column_error(
        f"has no column with the log's {kind}s (such as {logged_ids[0]}), whose ids must be"
        " written identically in both",
        "id_column",
    )


def _parse_mapping(cell: str) -> dict:
    """Parse a mapping as JSON or Python writes it. Any other text gives an empty mapping."""
    import yaml

    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        try:
            tokens = [*yaml.scan(cell, yaml.BaseLoader)]
            if not any(isinstance(token, yaml.AliasToken) for token in tokens):
                return dict(yaml.load(cell, yaml.BaseLoader))
        except (yaml.YAMLError, RecursionError, ValueError, TypeError):
            pass
    return {}


def _find_long_format_columns(columns: Collection[str]) -> tuple[str, str] | None:
    """Return the feature and value columns of a table with one row per attribute."""
    features, values = (roles.find_role_columns(columns, role) for role in ("feature", "value"))
    return (features[0], values[0]) if len(features) == len(values) == 1 else None


def expand_columns(
    columns: dict[str, pd.Series], table_name: str, summary: ConversionSummary
) -> dict[str, pd.Series]:
    """Pivot a feature and a value column, and give each key of a column of objects a column."""
    expanded = dict(columns)
    if long_format := _find_long_format_columns(columns):
        features, values = map(expanded.pop, long_format)
        keys = features.map(roles.normalize_column_name).to_numpy()
        for key, rows in values.groupby(keys, sort=False).indices.items():
            if key:
                expanded[features.iloc[rows[0]]] = values.iloc[rows]
    for name, values in columns.items():
        values = kinds.drop_missing(values) if name in expanded else values[:0]
        if values.empty or not values.str.match(r"""\{\s*(["'][^"']*["']\s*:|\})""").all():
            continue
        entries = [(id_, *e) for id_, cell in values.items() for e in _parse_mapping(cell).items()]
        if entries:
            del expanded[name]
            table = pd.DataFrame(entries, columns=["id", "key", "value"], dtype=object)
            for key, rows in table.set_index("id").groupby("key", sort=False)["value"]:
                is_clear = key not in expanded and key not in ("id", "name")
                expanded[key if is_clear else f"{name}.{key}"] = rows.map(format_cell)
    for name in columns:
        if name not in expanded:
            summary.add_column(table_name, name, "expanded", "several columns")
    return expanded


def _keep_latest_values(
    table: SourceTable, id_column: str, options: ReadingOptions, summary: ConversionSummary
) -> SourceTable:
    """Reduce a history of (time, id, feature, value) rows to each feature's latest values."""
    long_format = _find_long_format_columns(table.columns)
    dated = [c for c in table.columns if roles.may_be_time(c) and times.looks_like_time(table, c)]
    if long_format is None or len(dated) != 1:
        return table
    try:
        seconds = pd.Series(times.parse_times(table, dated[0], None)[0])
    except DataError:  # the option may be meant for the log alone, so inference comes first
        seconds = pd.Series(times.parse_times(table, dated[0], options.time_format)[0])
    keys = [table.encode_column(column).codes for column in (id_column, long_format[0])]
    is_latest = (seconds == seconds.groupby(keys).transform("max")).to_numpy()
    example = table.get_example(dated[0])
    summary.add_column(table.spec.table_name, dated[0], "time", "latest value applies", example)
    return table.replace_table(table.table.drop_columns(dated)).filter_rows(is_latest)


def _read_row_ids(
    table: SourceTable, column: str, logged_ids: pd.Index, summary: ConversionSummary
) -> tuple[SourceTable, pd.Index]:
    """Return the table without its rows that have no id or are a total, and each row's id."""
    noun = table.spec.table_name.removesuffix("s")
    ids = table.parse_optional_ids(column)
    index, is_skipped = pd.Index(ids.to_numpy()), ids.blank_mask
    if is_skipped.any():
        summary.skipped_rows[f"no id in the {noun} table"] = int(is_skipped.sum())
    if index[-1].casefold().rstrip(":") in _TOTAL_LABELS and index[-1] not in logged_ids:
        is_skipped[-1] = True
        summary.skipped_rows[f"the total of the {noun} table"] = 1
    if is_skipped.all():
        raise DataError(f"No row of {table.source} has an id in {column}.")
    summary.add_column(table.spec.table_name, column, noun, "ids", table.get_example(column))
    return table.filter_rows(~is_skipped), index[~is_skipped]


def _find_vector_columns(
    table: SourceTable, options: ReadingOptions, state: ConversionState
) -> dict[str, str]:
    """Return the vector columns of the item table, by their names in the first conversion."""
    found = {
        name: column for name in state.vector_dimensions if (column := table.find_column(name))
    }
    known_names = [*found.values(), *state.item_attributes, *state.unused_item_columns]
    known = [*map(table.find_column, known_names)]
    selected = [*map(table.find_column, options.fact_columns or ())]
    for column in table.columns:
        kind = get_configured_kind(column, options)
        if kind == "vector" and column not in found.values():
            found[column] = column
        elif kind is None and column not in known and (not selected or column in selected):
            sample = kinds.drop_missing(pd.Series(table.sample_texts(column, 200).to_pylist()))
            if not state.is_legacy and kinds.is_vector_column(column, sample):
                found[column] = column
    return found


def read_item_table(
    table: SourceTable,
    logged_items: pd.Index,
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
) -> AttributeTable:
    """Return the columns of an item table.

    Args:
        table: The item table.
        logged_items: Item ids by which to find the id column. If empty, its name decides.
        options: The reading options.
        state: Receives the name of the id column.
        summary: Receives the id column and the skipped rows.

    Raises:
        DataError: If no column has the item ids, or a vector is malformed.
    """
    column = table.resolve_optional_column("id", options.id_column, [])
    column = column or table.find_column(state.item_id_column)
    column = column or _find_join_column(
        table, "item", logged_items, state.options.get("item_column")
    )
    state.item_id_column = state.item_id_column or column
    table = _keep_latest_values(table, column, options, summary)
    table, index = _read_row_ids(table, column, logged_items, summary)
    vectors, vector_columns = {}, _find_vector_columns(table, options, state)
    for name, vector_column in vector_columns.items():
        matrix = parse_vector_column(table, vector_column, state.vector_dimensions.get(name))
        rows = np.flatnonzero(matrix.any(axis=1))
        rows = rows[~index[rows].duplicated()]
        if len(rows):
            vectors[name] = ItemVectorTable(index[rows], matrix[rows])
            description = f"{matrix.shape[1]} dimensions, {len(rows):,} items"
            summary.add_column(
                "items", name, "vector", description, table.get_example(vector_column)
            )
    others = [other for other in table.columns if other not in (column, *vector_columns.values())]
    columns = {other: pd.Series(table.get_texts(other), index) for other in others}
    return AttributeTable(
        "items", index.unique(), expand_columns(columns, "items", summary), vectors
    )


def read_user_table(
    table: SourceTable,
    logged_users: pd.Index,
    options: ReadingOptions,
    state: ConversionState,
    summary: ConversionSummary,
) -> AttributeTable:
    """Return the columns of a user table. The arguments are those of `read_item_table`."""
    log_column = options.user_column or state.options.get("user_column")
    column = table.find_column(options.id_column) or table.find_column(state.user_id_column)
    column = column or _find_join_column(table, "user", logged_users, log_column)
    state.user_id_column = state.user_id_column or column
    table = _keep_latest_values(table, column, options, summary)
    table, index = _read_row_ids(table, column, logged_users, summary)
    columns = {c: pd.Series(table.get_texts(c), index) for c in table.columns if c != column}
    return AttributeTable("users", index.unique(), expand_columns(columns, "users", summary))
