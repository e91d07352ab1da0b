"""YAML parsing that leaves scalars as text, for each option's type to convert."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from recbole_kgil.errors import OptionError

MAX_BYTES = 100_000
MAX_DEPTH = 16


class _Loader(yaml.BaseLoader):
    """Keeps `007` and `2024-10-11` as text, and rejects duplicate keys and excessive nesting."""

    depth = node_count = 0

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        self.node_count += 1
        if self.node_count > MAX_BYTES:
            raise yaml.YAMLError("its aliases expand too far")
        self.constructed_objects.clear()  # so that each use of an alias counts
        return super().construct_object(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.tag == "null":
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} has a value without a key")
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(key.value)
        return mapping


_Loader.add_implicit_resolver("null", re.compile(r"^(~|null|Null|NULL|)$"), ["~", "n", "N", ""])
_Loader.add_constructor("null", lambda loader, node: None)


def parse_yaml(text: str, source: str) -> Any:
    """Return the lists, mappings and strings in `text`, or raise `OptionError` naming `source`."""
    if len(text) > MAX_BYTES:
        raise OptionError(f"{source} is over the limit of {MAX_BYTES:,} bytes for options.")
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error)
        raise OptionError(f"{source} is not usable YAML: {cause}.") from None


def parse_value(value: Any) -> Any:
    """Convert text to the number, boolean, null, list or mapping that it spells, recursively."""
    if isinstance(value, list):
        return [parse_value(part) for part in value]
    if isinstance(value, dict):
        return {key: parse_value(part) for key, part in value.items()}
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[", "{")):
        return parse_value(parse_yaml(value, repr(value)))
    if re.fullmatch(r"-?\d+", value):
        return int(value)
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", value):
        return float(value)
    return {"true": True, "false": False, "null": None, "none": None}.get(value.lower(), value)


def read_options_text(path: str | Path) -> str:
    """Return the text of a config file, or raise `OptionError` if it is unreadable or too large."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise OptionError(f"{path} is over the limit of {MAX_BYTES:,} bytes for options.")
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise OptionError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeError:
        raise OptionError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_options_file(path: str | Path) -> dict[str, Any]:
    """Return the options in a YAML file, or raise `OptionError` if it is not a valid mapping."""
    values = parse_yaml(read_options_text(path), str(path))
    if values is not None and not isinstance(values, dict):
        raise OptionError(f"{path} must hold lines of the form `option: value`.")
    return values or {}
