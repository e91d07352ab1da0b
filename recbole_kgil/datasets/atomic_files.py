"""Reading single atomic files, restricted to the columns and rows that the options allow."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from recbole_kgil.data.columns import compute_row_keys, get_codes, mark_duplicates
from recbole_kgil.data.events import compute_relative_times, get_identity_columns
from recbole_kgil.data.interactions import WITHDRAWAL_WEIGHT, Interactions
from recbole_kgil.data.tables import ItemVectorTable
from recbole_kgil.datasets.filters import is_within_intervals
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.ingest.readers.atomic_table import (
    parse_categorical_numbers,
    read_table,
    require_numbers,
)
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.listing import format_value

WEIGHT_COLUMN = "weight"
RETURNED_COLUMN = "returned"
_TOKEN_COLUMNS = {"event_type": "event_type", "basket_id": "basket"}  # and their names in Tables
EVENT_COLUMNS = (WEIGHT_COLUMN, RETURNED_COLUMN, *_TOKEN_COLUMNS)  # read wherever they exist
MAX_WEIGHT = 1e30  # weights are kept in single precision


class AtomicReader:
    """Reads the files of one data set, and records which rows it drops."""

    def __init__(self, directory: Path, options: DataOptions) -> None:
        self.directory = directory
        self.options = options
        self.notes: list[str] = []  # rows that were dropped, and why
        self.filtered_columns: set[str] = set()  # the columns of val_interval that a file had

    def get_path(self, suffix: str) -> Path:
        """Return the path of NAME.`suffix`."""
        return self.directory / f"{self.options.dataset}.{suffix}"

    def filter_rows(
        self, table: pd.DataFrame, kept: pd.Series | np.ndarray, note: str
    ) -> pd.DataFrame:
        """Return the `kept` rows, and record `note` with the number of the others."""
        if kept.all():
            return table
        self.notes.append(f"{note}: {len(kept) - kept.sum():,}")
        return table[kept]

    def _read_table(
        self,
        path: Path,
        row_name: str,
        ids: dict[str, str],
        numbers: Sequence[str] = (),
        optional: Sequence[str] = (),
        optional_tokens: Iterable[str] = (),
    ) -> pd.DataFrame:
        """Read the given columns, and those of val_interval that the file has.

        `ids` maps a role to its column, which the result has under both names.
        """
        options, kind = self.options, path.suffix[1:]
        for column in (*ids.values(), *numbers):
            if not options.loads_column(kind, column):
                key = "unload_col" if kind in (options.unload_col or {}) else "load_col"
                raise OptionError(f"{key} leaves out {column}, which {path.name} must supply.")
        if not path.exists():
            raise DataError(f"{path} is missing: it lists each {row_name}.")
        filters = options.val_interval or {}
        numeric = [column for column in (*optional, *filters) if options.loads_column(kind, column)]
        tokens = [column for column in numeric if isinstance(filters.get(column), list)]
        tokens += [column for column in optional_tokens if options.loads_column(kind, column)]
        table = read_table(
            path,
            [*ids.values()],
            numbers,
            row_name=row_name,
            encoding=options.encoding,
            separator=options.field_separator,
            optional=tokens,
            optional_numbers=numeric,
        )
        aliased = pd.DataFrame(
            {**{name: table[name] for name in table}, **{r: table[c] for r, c in ids.items()}},
            copy=False,
        )
        aliased.attrs = table.attrs
        return aliased

    def _filter_by_value(self, table: pd.DataFrame, path: Path) -> pd.DataFrame:
        for column, allowed in (self.options.val_interval or {}).items():
            if column not in table:
                continue
            self.filtered_columns.add(column)
            if isinstance(allowed, str):
                kept = is_within_intervals(require_numbers(path, table[column]).to_numpy(), allowed)
            elif column in table.attrs["floats"]:
                raise OptionError(
                    f"val_interval: {column} in {path.name} is a float column, so it takes an"
                    ' interval in quotes, such as "[3,inf)".'
                )
            else:
                kept = table[column].isin(allowed).to_numpy()
            note = f"rows of {path.name} dropped for {column} outside {format_value(allowed)}"
            table = self.filter_rows(table, kept, note)
        return table

    def _read_filtered_table(self, suffix: str, row_name: str, ids: dict[str, str]) -> pd.DataFrame:
        path = self.get_path(suffix)
        table = self._read_table(path, row_name, ids)
        return self._filter_by_value(table, path)

    def _drop_duplicates(self, table: pd.DataFrame, path: Path, *columns: str) -> pd.DataFrame:
        first = ~mark_duplicates([get_codes(table[column]) for column in columns])
        return self.filter_rows(
            table[[*columns]], first, f"duplicate rows in {path.name}, counted once"
        )

    def _parse_times(self, table: pd.DataFrame, path: Path) -> pd.Series | None:
        column = self.options.TIME_FIELD
        if column not in table:
            return None
        times = (
            parse_categorical_numbers(table[column])
            if table[column].dtype == "category"
            else table[column]
        )
        if (finite := np.isfinite(times)).all():
            return times.astype(float, copy=False)
        self.notes.append(
            f"{column} is not used: {path.name}, line {finite.idxmin()} has no number"
        )
        return None

    def _parse_weights(self, table: pd.DataFrame, path: Path) -> np.ndarray | None:
        options = self.options
        weights = is_positive = None
        if WEIGHT_COLUMN in table and options.uses_column("inter", WEIGHT_COLUMN):
            weights = (
                _parse_implicit_column(path, table[WEIGHT_COLUMN])
                .clip(WITHDRAWAL_WEIGHT, MAX_WEIGHT)
                .to_numpy()
            )
        if options.threshold:
            [(column, minimum)] = options.threshold.items()
            is_positive = require_numbers(path, table[column]) >= minimum
        elif options.LABEL_FIELD in table and options.uses_column("inter", options.LABEL_FIELD):
            is_positive = _parse_implicit_column(path, table[options.LABEL_FIELD]) > 0
        if is_positive is None:
            return weights
        return np.where(is_positive, 1.0 if weights is None else weights, WITHDRAWAL_WEIGHT)

    def _drop_duplicate_pairs(
        self, table: pd.DataFrame, times: pd.Series | None, path: Path
    ) -> pd.DataFrame:
        if times is not None:  # RecBole's own sort, whose order of ties its split depends on
            table = table.loc[times.sort_values().index]
        kept = ~compute_row_keys(table, "_user", "_item").duplicated(keep=self.options.rm_dup_inter)
        return self.filter_rows(table, kept, f"rows of {path.name} dropped by rm_dup_inter")

    def _parse_optional_columns(self, table: pd.DataFrame, path: Path) -> dict[str, pd.Series]:
        columns = {
            name: table[column]
            for column, name in (_TOKEN_COLUMNS | {RETURNED_COLUMN: "returned"}).items()
            if column in table and self.options.uses_column("inter", column)
        }
        if "returned" in columns:
            columns["returned"] = _parse_implicit_column(path, columns["returned"])
        if "event_type" in columns and "" not in columns["event_type"].cat.categories:
            del columns["event_type"]
            self.notes.append(
                f"event_type of {path.name} is not used: it is empty in no row, so no type is the"
                " target. `convert --target_events` writes such a file"
            )
        return columns

    def read_events(self, path: Path, needs_times: bool, is_ordered: bool) -> pd.DataFrame:
        """Read an interaction file as the columns of `Tables.inter`. Identical rows count once.

        Args:
            path: The file.
            needs_times: Whether the split is by time.
            is_ordered: Whether each user's rows are in time order, and have no timestamps. They
                then get relative times.
        """
        options = self.options
        ids = {"_user": options.USER_ID_FIELD, "_item": options.ITEM_ID_FIELD}
        numbers = {*(options.threshold or ())}
        if needs_times and not is_ordered:
            numbers.add(options.TIME_FIELD)
        optional = [options.TIME_FIELD, WEIGHT_COLUMN, RETURNED_COLUMN, options.LABEL_FIELD]
        table = self._read_table(
            path, "interaction", ids, sorted(numbers), optional, _TOKEN_COLUMNS
        )
        if is_ordered:
            times = pd.Series(compute_relative_times(get_codes(table["_user"])), table.index)
        else:
            times = self._parse_times(table, path)
        if needs_times and times is None:
            raise DataError(f"{path} cannot be split by time: {self.notes[-1]}.")
        if options.rm_dup_inter:
            table = self._drop_duplicate_pairs(table, times, path)
        table = self._filter_by_value(table, path)
        columns = {"user": table["_user"], "item": table["_item"]}
        if times is not None and (needs_times or options.uses_times):
            columns["time"] = times.reindex(table.index, copy=False)
        if (weights := self._parse_weights(table, path)) is not None:
            columns["weight"] = pd.Series(weights, table.index, np.float32)
        columns |= self._parse_optional_columns(table, path)
        arrays: dict[str, Any] = {
            name: get_codes(column) if column.dtype == "category" else column.to_numpy()
            for name, column in columns.items()
        }
        # The last copy of a positive event is the one that follows a withdrawal between the two.
        keep: Literal["first", "last"] = "first" if weights is None else "last"
        is_duplicate = mark_duplicates(get_identity_columns(Interactions(**arrays)), keep)
        note = f"duplicate rows in {path.name}, counted once"
        return self.filter_rows(pd.DataFrame(columns, copy=False), ~is_duplicate, note)

    def read_listed_ids(self, kind: str, column: str) -> pd.Series:
        """Return the ids in NAME.user or NAME.item whose rows val_interval keeps."""
        return self._read_filtered_table(kind, kind, {"_id": column})["_id"]

    def read_feature_columns(self, kind: str, id_column: str) -> pd.DataFrame:
        """Read the ids of NAME.user or NAME.item, and the columns that a model may be given."""
        options = self.options
        table = read_table(
            self.get_path(kind),
            [id_column],
            row_name=kind,
            encoding=options.encoding,
            separator=options.field_separator,
            others=True,
        )
        used = [
            c for c in table if c == id_column or options.uses_column(kind, c.partition(":")[0])
        ]
        return table[used].reset_index(drop=True)

    def _read_converted_file(
        self, suffix: str, row_name: str, ids: Sequence[str], numbers: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Read a file that only `convert` writes, whose columns no option renames."""
        path, encoding = self.get_path(suffix), self.options.encoding
        table = read_table(path, ids, numbers, row_name=row_name, encoding=encoding)
        return table.rename(columns={"user_id": "user", "item_id": "item"})

    def read_user_attributes(self) -> pd.DataFrame:
        """Read NAME.userattr as the columns user, attribute and value."""
        return self._read_converted_file("userattr", "attribute", ["user_id", "attribute", "value"])

    def read_item_values(self) -> pd.DataFrame:
        """Read NAME.itemvalue as the columns item, attribute and value."""
        return self._read_converted_file("itemvalue", "value", ["item_id", "attribute"], ["value"])

    def read_item_vectors(self) -> ItemVectorTable:
        """Read the ids in NAME.itemvec, and their vectors in NAME.itemvec.npy."""
        ids = pd.Index(self._read_converted_file("itemvec", "item", ["item_id"])["item"], object)
        path = self.get_path("itemvec.npy")
        try:
            with open(path, "rb") as file:
                matrix = np.lib.format.read_array(file).astype(np.float32, copy=False)
        except (OSError, ValueError, TypeError) as error:
            raise DataError(f"Cannot read {path} as a matrix of numbers: {error}.") from None
        if matrix.ndim != 2 or len(matrix) != len(ids) or not np.isfinite(matrix).all():
            raise DataError(
                f"{path} has shape {matrix.shape}, but must hold one row of finite numbers for"
                f" each of the {len(ids):,} items in {path.stem}."
            )
        return ItemVectorTable(ids, matrix)

    def read_triplets(self) -> pd.DataFrame:
        """Read NAME.kg as the distinct rows of head, relation and tail."""
        ids = {
            "head": self.options.HEAD_ENTITY_ID_FIELD,
            "relation": self.options.RELATION_ID_FIELD,
            "tail": self.options.TAIL_ENTITY_ID_FIELD,
        }
        return self._drop_duplicates(
            self._read_filtered_table("kg", "triplet", ids), self.get_path("kg"), *ids
        )

    def read_links(self) -> pd.DataFrame:
        """Read NAME.link as the columns item and entity. An item may have only one entity."""
        path = self.get_path("link")
        ids = {"item": self.options.ITEM_ID_FIELD, "entity": self.options.ENTITY_ID_FIELD}
        table = self._drop_duplicates(
            self._read_table(path, "link from an item to its entity", ids), path, *ids
        )
        repeated = table[table["item"].duplicated()]
        if len(repeated):
            item = repeated["item"].iloc[0]
            first, second = table["entity"][table["item"] == item].iloc[:2]
            raise DataError(
                f"{path}, line {repeated.index[0]}: item {item} is linked to two entities,"
                f" {first} and {second}. Keep one."
            )
        return table

    def read_names(self) -> pd.DataFrame:
        """Read NAME.names as the columns kind, id and name; empty if there is no such file."""
        columns = ["kind", "id", "name"]
        if not self.get_path("names").exists():
            return create_empty_table(*columns)
        return self._read_table(self.get_path("names"), "name", {c: c for c in columns})[columns]


def _parse_implicit_column(path: Path, column: pd.Series) -> pd.Series:
    """Parse a numeric column that no option names, and that may therefore be unrelated."""
    try:
        return require_numbers(path, column)
    except DataError as error:
        hint = f"To ignore the column, give --unload_col='{{inter: [{column.name}]}}'."
        raise DataError(f"{error} {hint}") from None


def create_empty_table(*columns: str) -> pd.DataFrame:
    """Return a table with categorical `columns` and no rows."""
    return pd.DataFrame({column: pd.Categorical([]) for column in columns})
