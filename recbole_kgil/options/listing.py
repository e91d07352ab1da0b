"""Formatting of options, for --help, messages and the files under properties/."""

import json
from collections.abc import Iterable

from pydantic_core import to_jsonable_python

from recbole_kgil.options.types import Options


def format_value(value: object) -> str:
    """Return `value` as it is written in YAML or in a flag."""
    if isinstance(value, dict):
        pairs = (
            f"{key}: {format_value(inner)}" for key, inner in value.items() if inner is not None
        )
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    if value is None:
        return "null"
    if isinstance(value, str) and value != value.strip():
        return json.dumps(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_option_lines(
    options_class: type[Options],
    names: Iterable[str] | None = None,
    template: str = "{name}: {default}",
) -> list[str]:
    """Return one line for each option, with its default and its description.

    Args:
        options_class: The options.
        names: The options to list; all by default.
        template: The format of a line, before the description.
    """
    lines = []
    for name in names or options_class.model_fields:
        field = options_class.model_fields[name]
        setting = template.format(
            name=name, default=format_value(to_jsonable_python(field.default))
        )
        lines.append(f"{setting:<34}  # {field.description}")
    return lines
