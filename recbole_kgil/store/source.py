"""Checksums of the data files that a run read, to detect later changes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import TypedDict

from recbole_kgil.errors import RunError
from recbole_kgil.store import records
from recbole_kgil.store.directory import RunDirectory

_SUFFIXES = (
    *(".inter", ".kg", ".link", ".item", ".user"),
    *(".userattr", ".itemvalue", ".itemvec", ".npy"),
)


class _SourceRecord(TypedDict):
    folder: str
    checksums: dict[str, str]


@dataclass(frozen=True)
class DataSource:
    directory: Path
    checksums: dict[str, str]  # SHA-256, by file name


def checksum_source(directory: Path) -> DataSource:
    """Return the checksums of the data files in `directory`."""
    checksums = {}
    for path in sorted(directory.iterdir()):
        if path.suffix in _SUFFIXES and path.is_file():
            with open(path, "rb") as file:
                checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return DataSource(directory.resolve(), checksums)


def save_source(run: RunDirectory, source: DataSource) -> None:
    """Write the run's source.json."""
    records.save_record(
        run.source_path, {"folder": str(source.directory), "checksums": source.checksums}
    )


def check_source_unchanged(run: RunDirectory) -> None:
    """Compare the run's data files with their checksums. Deleted files pass: the run has a copy.

    Raises:
        RunError: A file has changed since the run read it.
    """
    if not run.source_path.exists():
        return
    record = records.load_record(run.source_path, _SourceRecord)
    if not (directory := Path(record["folder"])).is_dir():
        return
    for name, checksum in checksum_source(directory).checksums.items():
        if record["checksums"].get(name, checksum) != checksum:
            raise RunError(
                f"{directory / name} has changed since {run.path} read it. Train a new run on"
                " the new data, or add --stored_data to use the run's stored copy."
            )
