"""Small JSON files that have a format version, and are validated against a type on reading."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from recbole_kgil.errors import RunError
from recbole_kgil.files import write_text

FORMAT_VERSION = 3  # of records and of tensor files

RecordType = TypeVar("RecordType")


def serialize_record(values: dict[str, Any]) -> str:
    """Return `values` as JSON, with the format version as the first key."""
    return json.dumps({"format_version": FORMAT_VERSION} | values, indent=2, default=str)


def save_record(path: Path, values: dict[str, Any]) -> None:
    """Write `values` to `path` atomically, with the format version."""
    write_text(path, serialize_record(values) + "\n")


def read_format_version(path: Path) -> int:
    """Return the format version of a file that `load_record` has accepted."""
    return json.loads(path.read_bytes())["format_version"]


def load_record(path: Path, record_type: type[RecordType], **overrides: Any) -> RecordType:
    """Read a file that `save_record` wrote.

    Args:
        path: The file.
        record_type: A type that pydantic can validate, such as a TypedDict of the stored keys.
        overrides: Values that replace stored ones.

    Returns:
        The record, without its format version.

    Raises:
        RunError: The file is damaged or has a newer format.
    """
    try:
        values = json.loads(path.read_bytes())
        if (version := values.pop("format_version")) > FORMAT_VERSION:
            raise RunError(
                f"{path} is from a newer release, with format {version}. Upgrade recbole-kgil."
            )
        return TypeAdapter(record_type).validate_python(values | overrides)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RunError(f"{path} is damaged: {' '.join(str(error).split())[:200]}.") from None
