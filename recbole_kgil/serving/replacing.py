"""The check that an output file overwrites only an earlier output of the same command."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from recbole_kgil.errors import OptionError
from recbole_kgil.store.directory import RunDirectory

# Patterns for the first bytes of each output. For Parquet they match the column names, as in CSV.
RECOMMENDATIONS_HEADER = rb"(user|similar_to),rank,item,score(,name,reason)?\r?\n"
AUDIENCE_HEADER = rb"item,rank,user,score\r?\n"
AUDIT_HEADER = rb"head,relation,tail,relevance\r?\n"
AUDIT_SUMMARY_HEADER = rb"relation,triplets,mean,median,doubtful\r?\n"
AUDIT_PLOT_HEADER = rb"(?s)\x89PNG.*Software\0recbole-kgil audit"
EXPLANATION_HEADER = (
    rb"Why .* for .*: score "
    rb'|<!doctype html><html lang="en">.*Content-Security-Policy.*<title>Why '
    rb'|(?s:\{\s*"format_version": \d+,\s*"model": .*"values_are": )'
)

_RUN_RECORDS = ("result.json", "source.json", "conversion.json", "rules.json")


def _read_header(path: Path) -> bytes:
    if path.suffix.lower() == ".parquet":
        try:
            return (",".join(pyarrow.parquet.read_schema(path).names) + "\n").encode()
        except pa.ArrowException:
            return b""
    with open(path, "rb") as file:
        return file.read(1 << 16)


def check_output_replaceable(path: Path, header: bytes | None) -> None:
    """Check that writing to `path` would destroy nothing but an earlier output.

    Args:
        path: The output file.
        header: The pattern that an earlier output matches; None if it has no distinct header.

    Raises:
        OptionError: `path` is a record of a run, or has other content.
    """
    if path.name.lower() in _RUN_RECORDS and RunDirectory(path.parent).config_path.exists():
        raise OptionError(f"output={path}: that name belongs to the run. Choose another.")
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    if header is None:
        raise OptionError(f"output={path} already exists. Choose another name, or remove it.")
    if not (path.is_file() and re.match(header, _read_header(path))):
        raise OptionError(
            f"output={path} already exists, and is not an earlier output of this command."
            " Choose another name, or remove it."
        )
