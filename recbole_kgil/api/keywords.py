"""Validation of the API functions' keyword arguments."""

from typing import Any

from recbole_kgil.errors import OptionError
from recbole_kgil.options.resolve import (
    ConfigFiles,
    merge_layers,
    read_layers,
    reject_inactive_options,
)
from recbole_kgil.options.run import RunOptions
from recbole_kgil.registry import resolve_options


def drop_none_values(**keywords: Any) -> dict[str, Any]:
    """Return the keyword arguments whose value is not None."""
    return {key: value for key, value in keywords.items() if value is not None}


def resolve_run_options(config_files: ConfigFiles, keywords: dict[str, Any]) -> RunOptions:
    """Return a new run's options. Raise `OptionError` for an invalid or an inactive one."""
    layers = read_layers(config_files, keywords)
    options = resolve_options((), merge_layers(layers))
    reject_inactive_options(options, layers)
    return options


def check_allowed_options(
    options: dict[str, Any], allowed: tuple[str, ...], command: str
) -> dict[str, Any]:
    """Return `options`, or raise `OptionError` if one of them is not in `allowed`."""
    if others := sorted(set(options) - set(allowed)):
        raise OptionError(
            f"{command} uses the run's stored options, so {others[0]} cannot be given."
            f" It takes {', '.join(allowed)}."
        )
    return options
