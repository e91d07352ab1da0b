"""Explicit storage keys for dataclass fields, so that a rename does not break saved runs."""

from dataclasses import MISSING, field, fields
from typing import Any

_KEY = "storage_key"
# These fields refer to objects that a scorer stores once for all of its components.
SHARED_FIELDS = ("log", "embedding")


def stored_as(key: str, default: Any = MISSING) -> Any:
    """Declare a dataclass field that is saved under `key`.

    Args:
        key: The name in the file. It must never change.
        default: The field's default, which also applies to files that lack the key.
    """
    return field(default=default, metadata={_KEY: key})


def get_storage_keys(dataclass_type: Any) -> dict[str, str]:
    """Return the storage key of each field name. A field without `stored_as` uses its name."""
    return {
        each.name: each.metadata.get(_KEY, each.name)
        for each in fields(dataclass_type)
        if each.name not in SHARED_FIELDS
    }
