"""Reading a data set's atomic files into tables, with RecBole's filters applied."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import union_categoricals

from recbole_kgil.data.columns import build_vocabulary, get_distinct_ids
from recbole_kgil.data.tables import SPLITS, TEST, TRAIN, VALID, Tables
from recbole_kgil.datasets.atomic_files import EVENT_COLUMNS, AtomicReader, create_empty_table
from recbole_kgil.datasets.description import is_ordered, read_conversion, resolve_eval_args
from recbole_kgil.datasets.filters import CountLimits, compute_count_mask
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.ingest.updates import read_update
from recbole_kgil.options.data import DataOptions, EvalArgs

_COLUMN_DEFAULTS = {"weight": 1.0, "returned": 0.0, "event_type": "", "basket": ""}


def _find_interaction_files(directory: Path, options: DataOptions) -> dict[int | None, Path]:
    """Return the files by split, or NAME.inter under the key None."""
    name, suffixes = options.dataset, options.benchmark_filename
    if suffixes:
        splits = (TRAIN, VALID, TEST) if len(suffixes) == 3 else (TRAIN, TEST)
        paths = [directory / f"{name}.{suffix}.inter" for suffix in suffixes]
        return dict(zip(splits, paths, strict=True))
    unsplit = directory / f"{name}.inter"
    parts = {split: directory / f"{name}.{suffix}.inter" for split, suffix in enumerate(SPLITS)}
    if not any(path.exists() for path in parts.values()):
        return {None: unsplit}
    if unsplit.exists():
        raise DataError(
            f"{directory} has both {unsplit.name} and pre-split files. Move one kind away, or"
            " choose the pre-split ones with --benchmark_filename=train,valid,test."
        )
    return {split: path for split, path in parts.items() if split != VALID or path.exists()}


def _reject_ineffective_options(options: DataOptions, files: dict[int | None, Path]) -> None:
    """Raise an OptionError for an option that has no effect on these files."""
    holdout = "valid_ratio", "valid_holdout"
    if None in files:
        ineffective = [*holdout, "protocol"]
        reason = "is not pre-split: eval_args splits it"
    else:
        ineffective = ["user_inter_num_interval", "item_inter_num_interval"]
        reason = "is pre-split"
        if VALID in files:
            ineffective += holdout
        if options.eval_args and not options.eval_args.has_default_split:
            ineffective.append("eval_args")
    for name in ineffective:
        if not options.has_default(name):
            raise OptionError(f"{name} has no effect, since {options.dataset} {reason}. Remove it.")


def _read_pre_split_interactions(
    reader: AtomicReader, files: dict[int | None, Path], ordered: bool
) -> pd.DataFrame:
    ordered &= not reader.options.disregards_given_times
    parts = [reader.read_events(path, False, ordered) for path in files.values()]
    columns = {}
    for name in "user", "item", *_COLUMN_DEFAULTS:
        if not any(name in part for part in parts):
            continue
        default = _COLUMN_DEFAULTS.get(name)
        values = [part.get(name, pd.Series(default, part.index)) for part in parts]
        if isinstance(default, float):
            columns[name] = np.concatenate(values)
        else:
            columns[name] = union_categoricals([column.astype("category") for column in values])
    sizes = np.array([len(part) for part in parts])
    labels = np.repeat(np.array([*files], np.int8), sizes)
    if all("time" in part for part in parts):
        times = np.concatenate([part["time"] for part in parts])
        if ordered:  # each file follows the one before, for a period in proportion to its size
            periods = sizes / sizes[0]
            times = np.repeat(periods.cumsum() - periods, sizes) + times * periods.repeat(sizes)
        columns["time"] = times
    return pd.DataFrame(columns | {"split": labels})


def _read_interactions(reader: AtomicReader, args: EvalArgs, ordered: bool) -> pd.DataFrame:
    options = reader.options
    files = _find_interaction_files(reader.directory, options)
    _reject_ineffective_options(options, files)
    if None in files:
        inter = reader.read_events(files[None], args.order == "TO", ordered)
    else:
        inter = _read_pre_split_interactions(reader, files, ordered)
    for kind, column in ("user", options.USER_ID_FIELD), ("item", options.ITEM_ID_FIELD):
        path = reader.get_path(kind)
        if options.filter_inter_by_user_or_item and options.requests_file(kind) and path.exists():
            is_listed = inter[kind].isin(reader.read_listed_ids(kind, column))
            note = f"interactions dropped for lack of a row in {path.name}"
            inter = reader.filter_rows(inter, is_listed, note)
    limits: CountLimits = {
        ("user",): options.user_inter_num_interval,
        ("item",): options.item_inter_num_interval,
    }
    note = "interactions dropped by user_ and item_inter_num_interval"
    return reader.filter_rows(inter, compute_count_mask(inter, limits), note)


def _uses_item_file(reader: AtomicReader, needs_kg: bool) -> bool:
    options = reader.options
    if not reader.get_path("item").exists():
        return False
    if options.requests_file("item") and not options.requests_file("kg"):
        return True
    return (needs_kg or options.include_new_items) and not reader.get_path("kg").exists()


def _read_feature_file(
    reader: AtomicReader, kind: str, id_column: str, conversion: dict[str, Any] | None = None
) -> Tables:
    """Read RecBole's NAME.item or NAME.user as `convert` reads an item or user table."""
    options, table = reader.options, reader.read_feature_columns(kind, id_column)
    arguments: dict[str, Any] = {f"{kind}s": table, "id_column": id_column}
    if not options.has_default("seq_separator"):
        arguments["tag_separator"] = options.seq_separator
    try:
        tables = read_update(conversion, **arguments)
    except DataError as error:
        name = reader.get_path(kind).name
        raise DataError(f"{error} ({name} is read as `convert --{kind}s` reads it.)") from None
    reader.notes += tables.notes
    return tables


def _read_item_tables(reader: AtomicReader, needs_kg: bool) -> Tables:
    """Read everything that describes items. The result has no events."""
    options, names = reader.options, reader.read_names()
    kg, link = create_empty_table("head", "relation", "tail"), create_empty_table("item", "entity")
    tables = Tables(create_empty_table("user", "item"), kg, link, names)
    has_links = reader.get_path("link").exists()
    if _uses_item_file(reader, needs_kg):
        tables = _read_feature_file(reader, "item", options.ITEM_ID_FIELD)
        tables.names = tables.names if names.empty else pd.concat([names, tables.names])
    elif reader.get_path("kg").exists() and (needs_kg or has_links):
        tables.kg, tables.link = reader.read_triplets(), reader.read_links()
    elif has_links:
        tables.link = reader.read_links()
    if reader.get_path("itemvalue").exists():
        tables.item_values = reader.read_item_values()
    if reader.get_path("itemvec").exists():
        tables.item_vectors = reader.read_item_vectors()
    limits: CountLimits = {
        ("head", "tail"): options.entity_kg_num_interval,
        ("relation",): options.relation_kg_num_interval,
    }
    note = "triplets dropped by entity_ and relation_kg_num_interval"
    tables.kg = reader.filter_rows(tables.kg, compute_count_mask(tables.kg, limits), note)
    return tables


def _add_user_attributes(reader: AtomicReader, tables: Tables) -> Tables:
    """Read NAME.userattr, or else NAME.user unless load_col leaves that file out."""
    options, conversion, table = reader.options, tables.conversion, None
    if reader.get_path("userattr").exists():
        table = reader.read_user_attributes()
    elif reader.get_path("user").exists() and (
        options.load_col is None or options.requests_file("user")
    ):
        try:
            parsed = _read_feature_file(reader, "user", options.USER_ID_FIELD, conversion)
            table, conversion = (
                parsed.user_attributes,
                parsed.conversion,
            )  # an update needs its bins
        except DataError as error:
            if options.requests_file("user"):
                raise
            reader.notes.append(f"{reader.get_path('user').name} is not used: {error}")
    if table is None:
        return tables
    logged = tables.inter["user"].cat.categories
    filtered_out = logged[~logged.isin(get_distinct_ids(tables.inter["user"]))]
    table = table[~table["user"].isin(filtered_out)]
    return replace(tables, user_attributes=table, conversion=conversion)


def _check_filter_columns(options: DataOptions, filtered_columns: set[str]) -> None:
    for column in options.val_interval or ():
        if column in filtered_columns:
            continue
        if not options.loads_column("inter", column):
            key = "unload_col" if "inter" in (options.unload_col or {}) else "load_col"
            raise OptionError(f"{key} leaves out {column}, which val_interval needs.")
        raise DataError(
            f"val_interval needs a column named {column}, which no file of {options.dataset} that"
            " is read has. A .user or .item file is filtered if load_col names it."
        )


def describe_unread_columns(directory: Path, options: DataOptions) -> list[str]:
    """Return a warning for each column that load_col names, but that has no effect."""
    fields = [value for name, value in options if name.endswith("_FIELD")]
    read = {"*", *fields, *EVENT_COLUMNS, *(options.threshold or ()), *(options.val_interval or ())}
    attribute_files = {"user"}
    if not (options.requests_file("kg") and (directory / f"{options.dataset}.kg").exists()):
        attribute_files.add("item")
    return [
        f"load_col names the column {column} of {options.dataset}.{kind}, which no model reads."
        " Remove it, or use it in threshold or val_interval."
        for kind, columns in (options.load_col or {}).items()
        for column in columns
        if kind not in attribute_files and column not in read and options.uses_column(kind, column)
    ]


def read_atomic_dataset(directory: Path, options: DataOptions, needs_kg: bool = True) -> Tables:
    """Read a data set's atomic files. Filters apply in RecBole's order; duplicates count once.

    Args:
        directory: The data set's directory.
        options: The data options.
        needs_kg: Whether to read NAME.item as triplets where there is no NAME.kg.

    Raises:
        DataError: If a file is missing or malformed, or the filters leave no interaction.
        OptionError: If an option does not fit the files.
    """
    reader, item_reader = AtomicReader(directory, options), AtomicReader(directory, options)
    conversion = read_conversion(directory, options.dataset)
    eval_args = resolve_eval_args(conversion, options)
    with ThreadPoolExecutor(1) as executor:
        needs_kg |= options.drop_unlinked_items
        future = executor.submit(_read_item_tables, item_reader, needs_kg)
        inter = _read_interactions(reader, eval_args, is_ordered(conversion))
    tables = future.result()
    _check_filter_columns(options, reader.filtered_columns | item_reader.filtered_columns)
    if options.drop_unlinked_items:
        entities = build_vocabulary(get_distinct_ids(tables.kg[end]) for end in ("head", "tail"))
        tables.link = tables.link[tables.link["entity"].isin(entities)]
        is_linked = inter["item"].isin(get_distinct_ids(tables.link["item"]))
        inter = reader.filter_rows(inter, is_linked, "interactions dropped by drop_unlinked_items")
    if inter.empty:
        raise DataError(f"No interaction is left in {directory}: {'; '.join(reader.notes)}.")
    inter.index = pd.RangeIndex(len(inter))
    tables = replace(tables, inter=inter, conversion=conversion, eval_args=eval_args)
    tables = _add_user_attributes(reader, tables)
    pa.default_memory_pool().release_unused()
    return replace(tables, notes=reader.notes + item_reader.notes)
