"""Conversion of a published data set in its repository's layout to atomic files."""

from pathlib import Path

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.kgat import convert_kgat
from recbole_kgil.ingest.readers.sql import is_sql_url
from recbole_kgil.ingest.sequences import convert_sequences, find_sequence_file
from recbole_kgil.options.conversion import Tails


def convert_directory(
    source: str | Path,
    target: Path,
    name: str,
    encoding: str = "utf-8",
    tails: Tails | None = None,
    ordered: bool = False,
) -> None:
    """Convert a data set in the KGAT or the S3-Rec layout.

    Args:
        source: Its directory, or for S3-Rec its file of sequences.
        target: An existing empty directory.
        name: The name of the new data set.
        encoding: The text encoding of the files.
        tails: Whether the triplets' tails are items, or are numbered separately.
        ordered: Whether a KGAT line is in time order. An S3-Rec line always is.

    Raises:
        DataError: If `source` has neither layout, or a file is malformed.
    """
    if is_sql_url(source):
        raise DataError("Pass a database URL as --interactions, not as the directory.")
    source = Path(source)
    if sequences := find_sequence_file(source):
        if tails == "items":
            raise DataError(f"The attributes of {sequences} are not items. Remove --tails.")
        convert_sequences(sequences, target, name, encoding)
    elif (source / "train.txt").exists():
        convert_kgat(source, target, name, encoding, tails, ordered=ordered)
    else:
        raise DataError(
            f"{source} is not a directory with train.txt, or with NAME.txt and"
            f" NAME_item2attributes.json. Pass your own log as --interactions={source}."
        )
