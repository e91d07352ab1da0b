"""Conversion of the KGAT layout, which many KG recommenders use, to atomic files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.data.ids import PAD
from recbole_kgil.data.tables import SPLITS
from recbole_kgil.errors import DataError
from recbole_kgil.ingest.graph import TAILS_HINT
from recbole_kgil.ingest.readers.compression import open_decompressed
from recbole_kgil.ingest.readers.text import filter_non_blank, read_lines
from recbole_kgil.ingest.record import ConversionState, ConversionSummary, write_record
from recbole_kgil.ingest.tables import write_atomic_files
from recbole_kgil.options.conversion import Tails

_KG_FILES = ("kg_final.txt", "kg.txt", "kg_final.txt.zip", "kg.txt.zip")


def _read_integers(path: Path, encoding: str) -> tuple[np.ndarray, np.ndarray]:
    """Return every integer in a file, and the line number of each."""
    lines, numbers = read_lines(path, encoding)
    for separator in ",;":
        lines = pc.replace_substring(lines, separator, " ")
    rows = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
    cells, line = rows.flatten(), numbers[pc.list_parent_indices(rows).to_numpy()]
    cells, line = filter_non_blank(cells, line, cells)
    if not len(cells):
        raise DataError(f"{path} is empty.")
    is_integer = pc.and_(pc.ascii_is_decimal(cells), pc.less(pc.binary_length(cells), 19))
    if (bad := pc.index(is_integer, False).as_py()) >= 0:
        raise DataError(
            f"{path}, line {line[bad]}: `{cells[bad].as_py()[:40]}` is not a whole number."
            " This layout has numbers only, and no header."
        )
    return cells.cast(pa.int64()).to_numpy(), line


def read_user_lines(path: Path, encoding: str) -> pd.DataFrame:
    """Read lines of a user id followed by item ids, as the columns user and item."""
    values, line = _read_integers(path, encoding)
    first = np.diff(line, prepend=0) > 0
    users = values[first][first.cumsum() - 1]
    pairs = pd.DataFrame({"user": users[~first], "item": values[~first]})
    if pairs.empty:
        raise DataError(f"{path} has no interaction: a line is a user, then that user's items.")
    return pairs


def _read_triplets(path: Path, encoding: str) -> pd.DataFrame:
    values, line = _read_integers(path, encoding)
    counts = np.bincount(line)
    if (wrong := np.flatnonzero((counts != 0) & (counts != 3))).size:
        cause = f"{counts[wrong[0]]} fields, but a triplet is `head relation tail`"
        raise DataError(f"{path}, line {wrong[0]}: {cause}.")
    return pd.DataFrame(values.reshape(-1, 3), columns=["head", "relation", "tail"])


def _read_kg(directory: Path, encoding: str) -> pd.DataFrame:
    path = next((directory / name for name in _KG_FILES if (directory / name).exists()), None)
    if path is None:
        raise DataError(f"{directory} has no triplets: expected {' or '.join(_KG_FILES[:3])}.")
    member_name = path.name.removesuffix(".zip")
    with open_decompressed(path) as members:
        files = [file for name, file in members.items() if Path(name).name == member_name]
        if len(files) != 1:
            raise DataError(f"{path} must hold one {member_name}.")
        return _read_triplets(files[0], encoding)


def _read_relation_names(path: Path, numbers: list[int], encoding: str) -> list[str]:
    """Return the names in relation_list.txt, or the numbers if the names are not distinct."""
    lines = read_lines(path, encoding)[0].to_pylist() if path.exists() else []
    words = [line.replace('"', "").split() for line in lines]
    known = {row[-1]: " ".join(row[:-1]) for row in words if len(row) > 1}
    names = [known.get(str(number), str(number)) for number in numbers]
    return names if len({*names, PAD}) > len(names) else [str(number) for number in numbers]


def _check_tail_numbering(kg: pd.DataFrame, last_item: int, source: Path) -> None:
    """Raise a DataError if the tails seem to restart from 0 while only items are heads."""
    tails = kg["tail"].unique()
    low = tails[tails <= last_item]
    if kg["head"].max() <= last_item and len(low) >= 0.9 * max(min(tails.max(), last_item), 1):
        raise DataError(
            f"The tails of the triplets in {source} are numbered from {low.min()}, as the items"
            f" are. {TAILS_HINT}"
        )


def convert_kgat(
    source: Path,
    target: Path,
    name: str,
    encoding: str = "utf-8",
    tails: Tails | None = None,
    ordered: bool = False,
    item_heads_only: bool = False,
) -> None:
    """Convert a directory in the KGAT layout. Ids and the order of each user's line are kept.

    Args:
        source: The directory of train.txt, test.txt and the triplets.
        target: The directory for the atomic files.
        name: The data set's name.
        encoding: The text encoding of the files.
        tails: "own" if the tails are numbered separately from the items, else "items".
        ordered: Whether each line is in time order, with the test after it.
        item_heads_only: Whether to keep only the triplets whose head is an item.

    Raises:
        DataError: If a file is missing or malformed, or `tails` is None and is ambiguous.
    """
    files, summary = {}, ConversionSummary()
    for split in SPLITS:
        path = source / f"{split}.txt"
        if split != "valid" or path.exists():
            pairs = read_user_lines(path, encoding)
            files[f"{split}.inter"] = pairs.drop_duplicates()
            repeats = len(pairs) - len(files[f"{split}.inter"])
            summary.skipped_rows[f"duplicate pair in {path.name}"] = repeats
    pairs = pd.concat(files.values())
    last_item = pairs["item"].max()
    kg = _read_kg(source, encoding)
    if item_heads_only:
        kg = kg[kg["head"] <= last_item].copy()
    relations = kg["relation"].astype("category").cat
    names = _read_relation_names(source / "relation_list.txt", [*relations.categories], encoding)
    kg["relation"] = relations.rename_categories(names)
    if tails is None:
        _check_tail_numbering(kg, last_item, source)
    ends = [pairs["item"], kg["head"]]
    if tails == "own":
        kg["tail"] = kg["tail"].astype("category").cat.rename_categories("attribute={}".format)
    else:
        ends.append(kg["tail"])
    # Item n is entity n, and items come first: an entity below the last item is an item too.
    entities = pd.concat(ends).unique()
    linked = np.sort(entities[entities <= last_item])
    files |= {"kg": kg, "link": pd.DataFrame({"item": linked, "entity": linked})}
    write_atomic_files(files, target, name)
    summary.notes.append(
        f"{len(pairs):,} events of {pairs['user'].nunique():,} users with"
        f" {pairs['item'].nunique():,} items; {len(kg):,} triplets. The split is the directory's."
    )
    write_record(
        target,
        name,
        ConversionState(options={"tails": tails or "items"}, tail_namespace="attribute"),
        summary,
        ordered=ordered,
    )
