"""Merging and validation of options from defaults, config files and flags, in that order."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.listing import format_value
from recbole_kgil.options.recbole_keys import RECBOLE_KEYS
from recbole_kgil.options.run import RunOptions
from recbole_kgil.options.types import Options, parse_structure
from recbole_kgil.options.yaml_files import read_options_file

OptionsType = TypeVar("OptionsType", bound=Options)
ConfigFiles = str | Path | Iterable[str | Path]

_PARTIAL_OPTIONS = ("eval_args", "train_neg_sample_args")  # a later layer changes only its keys
_LIMITS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def find_recbole_directory() -> Path:
    """Return RecBole's package directory, without importing it."""
    spec = find_spec("recbole")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def read_layers(config_files: ConfigFiles, overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the options of each config file, followed by `overrides`."""
    files = [config_files] if isinstance(config_files, str | Path) else config_files
    return [*map(read_options_file, files), dict(overrides)]


def merge_config_files(config_files: ConfigFiles, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the config files and `overrides`, merged in that order."""
    return merge_layers(read_layers(config_files, overrides))


def merge_layers(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge option mappings, so that later values win. A key `a.b` sets `b` inside option `a`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if key in _PARTIAL_OPTIONS:
                value = parse_structure(value)
                if isinstance(value, dict) and isinstance(merged.get(key), dict):
                    value = merged[key] | value
            merged = _set_nested_value(merged, str(key).split("."), value)
    return merged


def _set_nested_value(parent: Any, path: list[str], value: Any) -> dict[str, Any]:
    """Return a copy of the mapping `parent` with `value` at `path`."""
    parent = parse_structure(parent)
    values = dict(parent) if isinstance(parent, Mapping) else {}
    key, *rest = path
    values[key] = _set_nested_value(values.get(key), rest, value) if rest else value
    return values


def validate_options(options_class: type[OptionsType], values: Mapping[str, Any]) -> OptionsType:
    """Return `values` as an instance of `options_class`.

    Raises:
        OptionError: With one line for each unknown option or invalid value.
    """
    try:
        return options_class.model_validate(values)
    except ValidationError as error:
        problems = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
        lines = [_format_problem(options_class, problem) for problem in reversed(problems.values())]
        raise OptionError("\n".join(lines)) from None


def reject_inactive_options(options: RunOptions, layers: Sequence[Mapping[str, Any]] = ()) -> None:
    """Reject an option that differs from its default and has no effect.

    Args:
        options: Options that a user requested, not stored or derived ones.
        layers: Where they came from. A later layer may disable a component without resetting the
            options that an earlier layer set for it.

    Raises:
        OptionError: It names the option, and the setting that disables it.
    """
    last_set = {key: index for index, layer in enumerate(layers) for key in layer}
    for name, cause in options.find_inactive_options().items():
        if not options.has_default(name) and last_set.get(name, 0) >= last_set.get(cause, 0):
            value, setting = (format_value(getattr(options, key)) for key in (name, cause))
            raise OptionError(f"{name}={value} has no effect with {cause}={setting}. Remove it.")


def _find_nested_class(annotation: Any) -> type[Options] | None:
    if isinstance(annotation, type) and issubclass(annotation, Options):
        return annotation
    return next(filter(None, map(_find_nested_class, get_args(annotation))), None)


def list_constraints(annotation: Any) -> list[Any]:
    """Return `annotation`, and every type and constraint that is nested in it."""
    inner = [*get_args(annotation), *getattr(annotation, "metadata", [])]
    return [annotation, *(found for part in inner for found in list_constraints(part))]


def _format_problem(options_class: type[Options], problem: ErrorDetails) -> str:
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
    owner: type[Options] | None = options_class
    field, path = None, []
    for part in map(str, problem["loc"]):
        if owner is None:
            break
        path.append(part)
        if part not in owner.model_fields:
            known = [*owner.model_fields]
            if issubclass(owner, DataOptions):
                known += sorted(RECBOLE_KEYS)
            return f"Unknown option {'.'.join(path)}.{suggest_name(part, known)}"
        field = owner.model_fields[part]
        owner = _find_nested_class(field.annotation)
    if field is None:
        return f"{cause}."
    if problem["type"] == "missing":
        return f"{'.'.join(path)} is required."
    if problem["type"] == "model_type":
        cause = "must be a mapping, as in {key: value}"
    limits = [
        f"{words} {getattr(constraint, name)}"
        for constraint in list_constraints(field) + list_constraints(field.annotation)
        for name, words in _LIMITS.items()
        if getattr(constraint, name, None) is not None
    ]
    if limits and problem["type"].startswith(("greater", "less", "int_", "float_", "finite")):
        noun = "a whole number" if int in list_constraints(field.annotation) else "a number"
        cause = f"must be {noun}, {' and '.join(limits)}"
    return f"{'.'.join(path)}={str(problem['input'])[:80]}: {cause}."
