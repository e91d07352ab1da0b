"""Options that select, filter and split the data. They are the same for every model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    SerializerFunctionWrapHandler,
    Tag,
    field_validator,
    model_serializer,
    model_validator,
)

from recbole_kgil.options.recbole_keys import drop_recbole_keys
from recbole_kgil.options.types import (
    Encoding,
    Interval,
    ListOption,
    Name,
    NestedOption,
    Options,
    define_option,
)


class Split(Options):
    """RecBole's split method: by ratios (RS), or leave-one-out (LS)."""

    RS: ListOption[NonNegativeFloat] | None = None
    LS: Literal["valid_and_test", "valid_only", "test_only"] | None = None

    @property
    def shares(self) -> tuple[float, float, float]:
        """The train, validation and test shares, which sum to 1. Leave-one-out has 1, 0 and 0."""
        train, valid, test = ratios = self.RS or (1, 0, 0)
        return train / sum(ratios), valid / sum(ratios), test / sum(ratios)

    @property
    def has_valid(self) -> bool:
        return self.RS[1] > 0 if self.RS else self.LS != "test_only"

    @property
    def has_test(self) -> bool:
        return self.RS[2] > 0 if self.RS else self.LS != "valid_only"

    @model_validator(mode="after")
    def _check_single_method(self) -> Self:
        if (self.RS is None) == (self.LS is None) or (self.RS and len(self.RS) != 3):
            raise ValueError("must be {RS: [train, valid, test]} or {LS: valid_and_test}")
        if self.RS and not self.RS[0]:
            raise ValueError("must leave a share above 0 for training")
        return self


def _check_mode(mode: str) -> str:
    if mode.lower() == "labeled":
        raise ValueError("is not supported: items are ranked, with full, uniN or popN")
    if not re.fullmatch(r"full|(uni|pop)[1-9]\d{0,4}", mode.lower()):
        raise ValueError("must be full, or uniN or popN with N from 1 to 99999, as in uni100")
    return mode.lower()


Mode = Annotated[str, AfterValidator(_check_mode)]


class Modes(Options):
    """Which items a user's targets are ranked among: all, or N sampled ones for each target."""

    valid: Mode = "full"
    test: Mode = "full"

    @model_validator(mode="before")
    @classmethod
    def _expand_single_mode(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"valid": given, "test": given}
        if isinstance(given, dict) and len(given) == 1:
            [mode] = given.values()
            return {"valid": mode, "test": mode} | given
        return given


class EvalArgs(Options):
    """RecBole's keys and defaults. Only the keys that were given are written out."""

    split: NestedOption[Split] = Split(RS=[0.8, 0.1, 0.1])
    order: Literal["RO", "TO"] = "RO"
    group_by: Literal["user"] | None = "user"
    mode: NestedOption[Modes] = Modes()

    @property
    def is_grouped_by_user(self) -> bool:
        return self.group_by == "user" or self.split.LS is not None

    @property
    def has_default_split(self) -> bool:
        return (self.split, self.order, self.group_by) == (EvalArgs().split, "RO", "user")

    def merge_over(self, defaults: "EvalArgs") -> "EvalArgs":
        """Fill in the keys that were not given from `defaults`, unless `order` was given."""
        if "order" in self.model_fields_set:
            return self
        return defaults.model_copy(
            update={key: getattr(self, key) for key in self.model_fields_set}
        )

    def to_recbole_dict(self) -> dict[str, Any]:
        """Return all four keys as RecBole's Config holds them."""
        split = self.split.model_dump(exclude_none=True)
        mode = self.mode.model_dump()
        return {"split": split, "order": self.order, "group_by": self.group_by, "mode": mode}

    @model_serializer(mode="wrap")
    def _serialize_given_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


Columns = NestedOption[dict[Literal["inter", "user", "item", "kg", "link"], ListOption[str]]]
Token = Annotated[str, Field(coerce_numbers_to_str=True)]
AllowedValues = Annotated[
    Annotated[Interval, Tag("interval")] | Annotated[ListOption[Token], Tag("tokens")],
    Discriminator(lambda given: "interval" if isinstance(given, str) else "tokens"),
]


def _get_file_columns(columns: Mapping[Any, list[str]] | None, kind: str) -> list[str]:
    return (columns or {}).get(kind, [])


class DataOptions(Options):
    """Which files are read, and how their rows are filtered and split."""

    dataset: Name = define_option(
        "ml-100k", "a directory under data_path, or a name in the catalogue"
    )
    data_path: Path = define_option("dataset_atomic", "holds one directory per data set")
    encoding: Encoding = define_option("utf-8", "text encoding of the data files")
    field_separator: str | None = define_option(
        None, "column separator; null takes the header's", min_length=1, max_length=1
    )
    seq_separator: str = define_option(
        " ", "separates the values in a token_seq cell", min_length=1
    )
    USER_ID_FIELD: str = define_option("user_id", "user column")
    ITEM_ID_FIELD: str = define_option("item_id", "item column")
    TIME_FIELD: str = define_option("timestamp", "time column")
    LABEL_FIELD: str = define_option("label", "a row with 0 or less in this column is non-positive")
    HEAD_ENTITY_ID_FIELD: str = define_option("head_id", "head column of the kg file")
    RELATION_ID_FIELD: str = define_option("relation_id", "relation column of the kg file")
    TAIL_ENTITY_ID_FIELD: str = define_option("tail_id", "tail column of the kg file")
    ENTITY_ID_FIELD: str = define_option("entity_id", "entity column of the link file")
    load_col: Columns | None = define_option(
        None, "columns that may be read, by file; null allows all"
    )
    unload_col: Columns | None = define_option(None, "columns that are not read, by file")
    unused_col: Columns | None = define_option(
        None, "columns that filter and split, but reach no model"
    )
    threshold: NestedOption[dict[str, float]] | None = define_option(
        None, "rows below it are non-positive, as in {rating: 4}", min_length=1, max_length=1
    )
    rm_dup_inter: Literal["first", "last"] | None = define_option(
        None, "keep only the first or last row of a pair"
    )
    val_interval: NestedOption[dict[str, AllowedValues]] | None = define_option(
        None, 'keep rows by value, as in {rating: "[4,inf)", genre: [Drama, War]}'
    )
    filter_inter_by_user_or_item: bool = define_option(
        True, "keep only the ids in a .user or .item file that load_col names"
    )
    user_inter_num_interval: Interval | None = define_option(
        None, 'keep users by their number of rows, as in "[5,inf)"'
    )
    item_inter_num_interval: Interval | None = define_option(
        None, "keep items by their number of rows"
    )
    entity_kg_num_interval: Interval | None = define_option(
        None, "keep entities by their number of triplets"
    )
    relation_kg_num_interval: Interval | None = define_option(
        None, "keep relations by their number of triplets"
    )
    drop_unlinked_items: bool = define_option(
        False, "drop items without triplets, as stock RecBole does for KG models"
    )
    include_new_items: bool = define_option(
        False, "also rank linked items that have no interaction"
    )
    benchmark_filename: ListOption[Name] | None = define_option(
        None, "suffixes of pre-split files, if not [train, valid, test]", min_length=2, max_length=3
    )
    eval_args: NestedOption[EvalArgs] | None = define_option(
        None,
        "how NAME.inter is split; null is the data set's default, or 80/10/10 at random by user",
    )
    use_order: bool = define_option(
        True, "models get the events' times or order; false is the order-blind protocol"
    )
    repeatable: bool | None = define_option(
        None, "a user's earlier items may be recommended again; null decides from train"
    )
    valid_ratio: float = define_option(
        0.05, "share of train held out when pre-split data has no validation file", ge=0, le=0.5
    )
    valid_holdout: Literal["pairs", "items"] = define_option(
        "pairs", "what valid_ratio holds out; items selects settings for cold-start items"
    )
    protocol: Literal["clean", "published"] = define_option(
        "clean", "clean removes test pairs from train; published leaves and hides them"
    )
    seed: int = define_option(2020, "seeds the split and the training", ge=0, lt=2**32)

    @property
    def modes(self) -> Modes:
        return (self.eval_args or EvalArgs()).mode

    @property
    def uses_times(self) -> bool:
        """Whether a model may be given the times, or the order, of the events."""
        return self.use_order and self.uses_column("inter", self.TIME_FIELD)

    @property
    def disregards_given_times(self) -> bool:
        """Whether pre-split files count as a random split whatever their times are."""
        return self.protocol == "published" or self.valid_holdout == "items"

    def with_repeatable(self, repeatable: bool) -> Self:
        """Return a copy in which `repeatable` has the value that the split was made with."""
        return self.model_copy(update={"repeatable": repeatable})

    def requests_file(self, kind: str) -> bool:
        """Return whether load_col names the file with this suffix."""
        return kind in (self.load_col or {})

    def loads_column(self, kind: str, column: str) -> bool:
        """Return whether load_col and unload_col allow `column` of the file `kind` to be read."""
        allowed = _get_file_columns(self.load_col, kind) or ["*"]
        return bool({column, "*"} & set(allowed)) and column not in _get_file_columns(
            self.unload_col, kind
        )

    def uses_column(self, kind: str, column: str) -> bool:
        """Return whether a model may be given this column."""
        return self.loads_column(kind, column) and column not in _get_file_columns(
            self.unused_col, kind
        )

    @model_validator(mode="before")
    @classmethod
    def _drop_recbole_keys(cls, given: Any) -> Any:
        return drop_recbole_keys(given, cls.model_fields) if isinstance(given, dict) else given

    @field_validator(
        "user_inter_num_interval",
        "item_inter_num_interval",
        "entity_kg_num_interval",
        "relation_kg_num_interval",
    )
    @classmethod
    def _normalize_unbounded_interval(cls, interval: str | None) -> str | None:
        """Map RecBole's default, which keeps every row, to None."""
        return None if interval and interval.replace(" ", "") == "[0,inf)" else interval

    @field_validator("field_separator", mode="before")
    @classmethod
    def _unescape_tab(cls, separator: object) -> object:
        return "\t" if separator == r"\t" else separator
