"""Options for reading and converting a user's tables."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.types import (
    Encoding,
    ListOption,
    Name,
    Options,
    define_option,
    override_default,
    parse_structure,
)

Kind = Literal["category", "list", "number", "date", "text", "flag", "vector", "ignore"]
Tails = Literal["own", "items"]


def _parse_kinds(value: Any) -> Any:
    value = parse_structure(value)
    if not isinstance(value, str):
        return value
    pairs = [re.fullmatch(r"\s*(.+?)\s*[=:]\s*(\w+)\s*", pair) for pair in value.split(",")]
    if not all(pairs):
        raise ValueError("must be columns with their kinds, as in zip=category,blurb=text")
    return {pair[1]: pair[2].lower() for pair in pairs if pair}


def _parse_names(value: Any) -> Any:
    """Split at commas only: a name may contain spaces, and may be a number."""
    value = parse_structure(value)
    if isinstance(value, str | int):
        value = str(value).split(",")
    return [str(name).strip() for name in value] if isinstance(value, list | tuple) else value


Names = Annotated[ListOption[str], BeforeValidator(_parse_names)]


def _declare_column_option(content: str) -> Any:
    return define_option(None, f"column of {content}; null finds it by its name")


def _declare_header_option(table: str) -> Any:
    return define_option(None, f"column names of {table}, for a file without a header")


class ReadingOptions(Options):
    """Options for reading tables, in convert and in update."""

    encoding: Encoding = define_option("utf-8", "text encoding of the files")
    interactions_header: Names | None = _declare_header_option("interactions")
    items_header: Names | None = _declare_header_option("items")
    users_header: Names | None = _declare_header_option("users")
    triplets_header: Names | None = _declare_header_option("triplets")
    links_header: Names | None = _declare_header_option("links")
    names_header: Names | None = _declare_header_option("names")
    user_column: str | None = _declare_column_option("user ids")
    item_column: str | None = _declare_column_option("item ids")
    time_column: str | None = _declare_column_option("timestamps")
    rating_column: str | None = _declare_column_option("ratings")
    label_column: str | None = _declare_column_option("labels, where 0 or false is non-positive")
    weight_column: str | None = _declare_column_option("weights, such as quantities or plays")
    event_column: str | None = _declare_column_option("event types")
    basket_column: str | None = _declare_column_option("basket, order or session ids")
    head_column: str | None = _declare_column_option("the triplets' heads")
    relation_column: str | None = _declare_column_option("the triplets' relations")
    tail_column: str | None = _declare_column_option("the triplets' tails")
    entity_column: str | None = _declare_column_option("entity ids in the links")
    id_column: str | None = _declare_column_option("ids in the item, user or name table")
    name_column: str | None = _declare_column_option("display names")
    ignore_columns: Names | None = define_option(None, "columns to exclude, in any table")
    time_format: str | None = define_option(
        None, "a format such as %d/%m/%Y, or a unit such as milliseconds; null infers it"
    )
    decimal_comma: bool | None = define_option(
        None, "whether numbers are written as 1.200,5; null infers it"
    )
    min_rating: float | None = define_option(
        None, "lowest positive rating; null is the midpoint of the rating scale"
    )
    events: Names | None = define_option(
        None, "the event types to use; rows of any other type are non-positive"
    )
    target_events: Names | None = define_option(
        None,
        "the event types to predict, with the others as auxiliary evidence; null takes the"
        " purchase-like type if there is one",
    )
    fact_columns: ListOption[str] | None = define_option(
        None, "item columns that become attributes; null takes every column with shared values"
    )
    column_kinds: Annotated[dict[str, Kind], BeforeValidator(_parse_kinds)] | None = define_option(
        None, "as in zip=category,blurb=text; also list, number, date, flag, vector and ignore"
    )
    tag_separator: str | None = define_option(
        None, "separator of several values in one cell; null infers it", min_length=1
    )
    text_encoder: str | None = define_option(
        None,
        "name or directory of a sentence-transformers model that encodes item text to vectors",
        min_length=1,
    )
    text_columns: Names | None = define_option(
        None, "item columns for text_encoder; null takes the name and the categorical attributes"
    )
    tails: Tails | None = define_option(
        None, "own if the triplets' tails are numbered separately from the items, else items"
    )


class ConversionOptions(ReadingOptions):
    """Options of convert."""

    name: Name = define_option("", "name of the new data set")
    data_path: Path = override_default(DataOptions, "data_path", "dataset_atomic")
    split_by_time: bool | None = define_option(
        None, "test on the latest events; null does so if there are times, false splits at random"
    )
    ordered: bool = define_option(
        False, "each user's rows are in time order; use that order instead of timestamps"
    )
