"""Conversion of the S3-Rec layout, which next-item recommenders use, to atomic files."""

import json
from pathlib import Path

import pandas as pd

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.kgat import read_user_lines
from recbole_kgil.ingest.record import ConversionState, ConversionSummary, write_record
from recbole_kgil.ingest.tables import write_atomic_files

_ATTRIBUTE_FILE_SUFFIX = "_item2attributes.json"
_LEAVE_ONE_OUT = {"order": "TO", "split": {"LS": "valid_and_test"}}


def find_sequence_file(source: Path) -> Path | None:
    """Return the sequence file that `source` is or holds, or None for another layout."""
    if source.is_file():
        return source if source.with_name(source.stem + _ATTRIBUTE_FILE_SUFFIX).exists() else None
    found = sorted(source.glob(f"*{_ATTRIBUTE_FILE_SUFFIX}"))
    files = [path.with_name(path.name.replace(_ATTRIBUTE_FILE_SUFFIX, ".txt")) for path in found]
    if len(files) > 1:
        raise DataError(f"{source} holds several data sets. Name one, as in: convert {files[0]}")
    return files[0] if files else None


def _read_attributes(path: Path, encoding: str) -> pd.Series:
    try:
        listed = json.loads(path.read_text(encoding).removeprefix("\ufeff"))
        pairs = [(int(item), int(value)) for item, values in listed.items() for value in values]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise DataError(
            f'{path} must map each item to its attributes\' numbers, as in {{"4": [1, 2]}}.'
        ) from None
    table = pd.DataFrame(pairs, columns=["item", "attribute"]).drop_duplicates().astype(str)
    return table.set_index("item")["attribute"]


def convert_sequences(source: Path, target: Path, name: str, encoding: str = "utf-8") -> None:
    """Convert the sequence file `source`. An item's position in its sequence is its time."""
    events = read_user_lines(source, encoding)
    events["time"] = events.groupby("user").cumcount() + 1.0
    attributes = _read_attributes(source.with_name(source.stem + _ATTRIBUTE_FILE_SUFFIX), encoding)
    items = attributes.index.unique()
    tails = "attribute=" + attributes.to_numpy()
    files = {
        "inter": events.sort_values("time", kind="stable"),
        "kg": pd.DataFrame({"head": attributes.index, "relation": "attribute", "tail": tails}),
        "link": pd.DataFrame({"item": items, "entity": items}),
    }
    write_atomic_files(files, target, name)
    counts = (
        f"{len(events):,} events of {events['user'].nunique():,} users with"
        f" {events['item'].nunique():,} items; {len(attributes):,} triplets."
    )
    split = "Each user's last item is the test, and the one before it validation."
    choices = ConversionState(options={"tails": "own"})
    write_record(
        target, name, choices, ConversionSummary(notes=[counts, split]), eval_args=_LEAVE_ONE_OUT
    )
