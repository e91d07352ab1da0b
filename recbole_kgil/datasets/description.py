"""NAME.json: the metadata that `convert` or the catalogue writes for a data set."""

import json
from pathlib import Path
from typing import Any

from recbole_kgil.data.tables import FORMAT_VERSION
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.options.data import DataOptions, EvalArgs
from recbole_kgil.options.resolve import validate_options


def read_conversion(directory: Path, name: str) -> dict[str, Any] | None:
    """Read NAME.json. Return None if it is absent, or unrelated: ours has a format_version.

    Raises:
        DataError: If it is not JSON, or is from a newer release.
    """
    path = directory / f"{name}.json"
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not JSON: {error}. Convert again, or move it away.") from None
    if not isinstance(values, dict) or not isinstance(values.get("format_version"), int):
        return None
    if values["format_version"] > FORMAT_VERSION:
        raise DataError(f"{path} is from a newer release. Upgrade recbole-kgil.")
    return values


def is_ordered(conversion: dict[str, Any] | None) -> bool:
    """Return whether each user's rows are in time order, without timestamps."""
    return bool((conversion or {}).get("ordered"))


def resolve_eval_args(conversion: dict[str, Any] | None, options: DataOptions) -> EvalArgs:
    """Return `options.eval_args`, with the data set's defaults for the keys that it lacks."""
    metadata = conversion or {}
    default = EvalArgs(order="TO", group_by=None) if metadata.get("split_by_time") else EvalArgs()
    if metadata.get("eval_args"):
        try:
            default = validate_options(EvalArgs, metadata["eval_args"])
        except OptionError as error:
            raise DataError(f"eval_args in {options.dataset}.json: {error}") from None
    return default if options.eval_args is None else options.eval_args.merge_over(default)
