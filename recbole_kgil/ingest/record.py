"""NAME.json, the conversion record: how the tables were parsed, and a summary of the result."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recbole_kgil.data.tables import FORMAT_VERSION
from recbole_kgil.errors import DataError
from recbole_kgil.options.conversion import Kind

_MAX_UNUSED_COLUMNS_SHOWN = 30  # per table
_MAX_CELL_WIDTH = 32
_UNUSED_ROLES = ("not used", "dropped")
_PUBLIC_EVENT_ROLES = ("item", "name", "attribute", "name, attribute", "vector")


def _declare_field(key: str, default: Any = ...) -> Any:
    """Declare a field that is stored under `key`, so that renaming the field keeps the format."""
    return Field(default, alias=key)


class _StoredModel(BaseModel):
    model_config = ConfigDict(populate_by_name=True)


class AttributeColumn(_StoredModel):
    """The fitted mapping from one column's cells to attribute values."""

    relation: str = _declare_field("relation")
    kind: Kind = _declare_field("kind")
    separator: str | None = _declare_field("separator", None)  # of a list without brackets
    decimal_comma: bool = _declare_field("decimal_comma", False)
    date_order: str | None = _declare_field("date_order", None)
    bin_edges: list[float] | None = _declare_field("edges", None)  # None keeps each number
    word_idf: dict[str, float] = _declare_field("words", {})  # the vocabulary of a text column
    spellings: dict[str, str] = _declare_field("spellings", {})  # by case-folded value


class ConversionState(_StoredModel):
    """Everything that was inferred from the first tables and applies to later ones."""

    options: dict[str, Any] = _declare_field("options", {})  # as given, plus the log's roles

    log_columns: list[str] = _declare_field("log_columns", [])
    time_format: str | None = _declare_field("time_spelling", None)
    has_integer_ids: dict[Literal["user", "item"], bool] = _declare_field("whole_ids", {})
    decimal_commas: dict[str, bool] = _declare_field("decimal_commas", {})  # by role
    rating_threshold: float | None = _declare_field("rating_threshold", None)  # if inferred
    target_events: list[str] = _declare_field("target_events", [])  # empty: every type
    auxiliary_types: list[str] = Field(default=[], exclude=True)  # of the run; not stored
    status_columns: list[str] = _declare_field("status_columns", [])  # that marked a row
    has_per_user_baskets: bool = _declare_field("per_user_baskets", False)
    is_ordered: bool = _declare_field("ordered", False)

    log_attribute_columns: list[str] = _declare_field("log_facts", [])
    item_id_column: str | None = _declare_field("item_id", None)
    item_name_column: str | None = _declare_field("item_name", None)
    item_attributes: dict[str, AttributeColumn] = _declare_field("facts", {})
    unused_item_columns: list[str] = _declare_field("unused_item_columns", [])
    vector_dimensions: dict[str, int] = _declare_field("vector_dimensions", {})  # by column
    text_columns: list[str] = _declare_field("text_columns", [])  # the encoder's input
    text_dimension: int = _declare_field("text_dimension", 0)
    has_links: bool = _declare_field("has_links", False)
    has_triplets: bool = _declare_field("has_triplets", False)
    tail_namespace: str | None = _declare_field("tail_space", None)  # None: one per relation

    user_id_column: str | None = _declare_field("user_id", None)
    user_attributes: dict[str, AttributeColumn] = _declare_field("user_attributes", {})
    unused_user_columns: list[str] = _declare_field("unused_user_columns", [])

    @property
    def is_legacy(self) -> bool:
        """Whether a log was converted at format 1 or 2, whose parsing rules its updates keep."""
        return "user_column" in self.options and not self.log_columns

    def to_json_value(self) -> dict[str, Any]:
        """Return the value of the record's key `choices`."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class ColumnSummary(_StoredModel):
    """One row of the summary table."""

    table: str = _declare_field("table")
    column: str = _declare_field("column")
    role: str = _declare_field("role")
    kind: str = _declare_field("kind", "")
    example: str = _declare_field("example", "")

    @property
    def may_identify_user(self) -> bool:
        """Whether `example` may be a user's data, which is printed but never stored."""
        is_event_data = self.table == "interactions" and self.role not in _PUBLIC_EVENT_ROLES
        return is_event_data or self.table == "users"


class ConversionSummary(_StoredModel):
    """The report that convert prints."""

    columns: list[ColumnSummary] = _declare_field("columns", [])
    skipped_rows: dict[str, int] = _declare_field("left_out", {})  # by reason
    non_positive_rows: dict[str, int] = _declare_field("seen_only", {})
    auxiliary_rows: dict[str, int] = _declare_field("auxiliary", {})  # by event type
    notes: list[str] = _declare_field("notes", [])

    def add_column(
        self, table: str, column: str, role: str, kind: str = "", example: str = ""
    ) -> None:
        """Add a row. It replaces an earlier row of the same column that marks it as unused."""
        same = [row for row in self.columns if (row.table, row.column) == (table, column)]
        if role in _UNUSED_ROLES and any(row.role not in _UNUSED_ROLES for row in same):
            return
        for row in same:
            if row.role in (role, *_UNUSED_ROLES):
                self.columns.remove(row)
        self.columns.append(
            ColumnSummary(table=table, column=column, role=role, kind=kind, example=example)
        )

    @property
    def row_notes(self) -> list[str]:
        """One line for each count of skipped, non-positive or auxiliary rows."""
        groups = {"Rows skipped": self.skipped_rows, "Non-positive": self.non_positive_rows}
        groups["Auxiliary events"] = self.auxiliary_rows
        return [
            f"{group}, {reason}: {count:,}"
            for group, counts in groups.items()
            for reason, count in counts.items()
            if count
        ]

    def __str__(self) -> str:
        rows = [["table", "column", "role", "read as", "example"]]
        for table in dict.fromkeys(row.table for row in self.columns):
            unused_count = 0
            for row in (row for row in self.columns if row.table == table):
                unused_count += row.role in _UNUSED_ROLES
                if row.role not in _UNUSED_ROLES or unused_count <= _MAX_UNUSED_COLUMNS_SHOWN:
                    column, example = _truncate_text(row.column), _truncate_text(row.example)
                    rows.append([table, column, row.role, row.kind, example])
            if (hidden_count := unused_count - _MAX_UNUSED_COLUMNS_SHOWN) > 0:
                rows.append([table, f"and {hidden_count:,} more", "not used", "", ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*(lines if self.columns else ()), *self.row_notes, *self.notes])


def _truncate_text(text: str) -> str:
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."


def write_record(
    directory: Path, name: str, state: ConversionState, summary: ConversionSummary, **others: Any
) -> None:
    """Write NAME.json in `directory`. `others` are further top-level keys."""
    summary = summary.model_copy(deep=True)
    for row in summary.columns:
        row.example = "" if row.may_identify_user else _truncate_text(row.example)
    record = {"format_version": FORMAT_VERSION, "split_by_time": False, **others}
    record |= {"summary": summary.model_dump(by_alias=True), "choices": state.to_json_value()}
    text = json.dumps(record, indent=1, ensure_ascii=False)
    (directory / f"{name}.json").write_text(f"{text}\n", encoding="utf-8")


def read_summary(directory: Path, name: str) -> ConversionSummary:
    """Return the summary in the NAME.json of `directory`."""
    record = json.loads((directory / f"{name}.json").read_text(encoding="utf-8"))
    return ConversionSummary.model_validate(record["summary"])


def load_state(
    conversion: Mapping[str, Any] | None, auxiliary_types: Collection[str] = ()
) -> ConversionState:
    """Return the state in a conversion record, or an empty state for None.

    Args:
        conversion: The contents of NAME.json.
        auxiliary_types: The run's auxiliary event types, which atomic files give without a record.

    Raises:
        DataError: If the record is corrupt, or has a format newer than FORMAT_VERSION.
    """
    if conversion is None:
        return ConversionState(auxiliary_types=[*auxiliary_types])
    version = conversion.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise DataError(
            f"The data was converted at format {version}, and this release reads up to format"
            f" {FORMAT_VERSION}. Upgrade recbole-kgil."
        )
    try:
        state = ConversionState.model_validate(conversion.get("choices", {}))
    except ValidationError:
        raise DataError("The conversion record is corrupt. Convert and train again.") from None
    state.auxiliary_types = [*auxiliary_types]
    state.is_ordered |= bool(conversion.get("ordered"))
    return state
