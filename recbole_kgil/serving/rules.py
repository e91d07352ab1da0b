"""Business rules: their syntax in requests and YAML files, and their stored form."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from recbole_kgil.errors import KGILError, OptionError, RunError
from recbole_kgil.loading.runs import open_run
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.options.serving import RuleParameters, reject_unknown_options
from recbole_kgil.options.yaml_files import read_options_file
from recbole_kgil.serving.ids import IdReader, format_id, format_ids, read_id_file

COMPARISONS = ("<", "<=", ">", ">=")

# An attribute in angle brackets is an IRI, whose ">" is no operator.
_CONDITION = re.compile(r"(<[^<>]*>\s*|[^=<>]+?)(!=|<=|>=|==|=|<|>)(.*)", re.DOTALL)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d[T\d :.+Z-]{0,30}")


class Condition(NamedTuple):
    """A test of an item attribute.

    "=" holds if the item has any of `values`, and "!=" if it has none of them. A comparison has
    one value, a number or a date.
    """

    attribute: str
    operator: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.attribute}{self.operator}{'|'.join(self.values)}"


class Cap(NamedTuple):
    """At most `limit` items of a list have the same value of `attribute`."""

    attribute: str
    limit: int


class Boost(NamedTuple):
    """`amount` is added to the score of each item that meets `condition`."""

    condition: Condition
    amount: float


def parse_number(text: str) -> float | None:
    """Return a finite number, an ISO date as Unix seconds, or None for any other text."""
    try:
        number = pd.Timestamp(text).timestamp() if _ISO_DATE.fullmatch(text) else float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _create_condition(attribute: str, operator: str, values: list[str], keyword: str) -> Condition:
    condition = Condition(attribute.strip(), "=" if operator == "==" else operator, tuple(values))
    if operator in COMPARISONS and (len(values) != 1 or parse_number(values[0]) is None):
        raise OptionError(
            f"{keyword}={condition!s:.80}: {operator} needs one number or ISO date, as in price<20."
        )
    return condition


def _parse_condition(text: str, keyword: str) -> Condition:
    match = _CONDITION.fullmatch(text)
    if not match or not match[3].strip():
        raise OptionError(
            f"{keyword}={text:.80}: must be RELATION=VALUE, as in genre=Comedy. The other"
            " operators are !=, <, <=, > and >=."
        )
    return _create_condition(match[1], match[2], [*map(str.strip, match[3].split("|"))], keyword)


def _parse_conditions(where: object) -> tuple[Condition, ...]:
    if not isinstance(where, Mapping):
        return tuple(_parse_condition(text, "where") for text in format_ids(where, "where"))
    conditions = []
    for key, values in where.items():
        attribute, operator = format_id(key, "where"), "="
        if (match := _CONDITION.fullmatch(attribute)) and not match[3] and attribute[0] != "<":
            attribute, operator = match[1], match[2]  # as in {"price<": 20}
        values = format_ids(values, "where")
        conditions.append(_create_condition(attribute, operator, values, "where"))
    return tuple(conditions)


def _split_pairs(value: object, separator: str, keyword: str) -> list[tuple[str, str]]:
    """Return the (key, value) texts of a mapping, or of "KEY<separator>VALUE" texts."""
    if isinstance(value, Mapping):
        return [(format_id(key, keyword), str(number)) for key, number in value.items()]
    parts = (text.rpartition(separator) for text in format_ids(value, keyword))
    return [(key.strip(), number) if found else (number, "") for key, found, number in parts]


def _parse_caps(max_per: object) -> tuple[Cap, ...]:
    caps = []
    for attribute, text in _split_pairs(max_per, "=", "max_per"):
        limit = parse_number(text)
        if not attribute or limit is None or not limit.is_integer() or limit < 1:
            raise OptionError(
                f"max_per={attribute:.80}={text:.20}: must be ATTRIBUTE=N with an integer N of at"
                " least 1, as in brand=2."
            )
        caps.append(Cap(attribute, int(min(limit, 2**31 - 1))))
    return tuple(caps)


def _parse_boosts(boost: object) -> tuple[Boost, ...]:
    boosts = []
    for condition, text in _split_pairs(boost, ":", "boost"):
        amount = parse_number(text)
        if amount is None or abs(amount) > 1e6:
            raise OptionError(
                f"boost={condition:.80}:{text:.20}: must be CONDITION:AMOUNT with an AMOUNT from"
                " -1e6 to 1e6, as in brand=Acme:0.5."
            )
        boosts.append(Boost(_parse_condition(condition, "boost"), amount))
    return tuple(boosts)


@dataclass(frozen=True)
class Rules:
    """Parsed rules, in the caller's ids. The fields are those of `RuleParameters`."""

    items: tuple[str, ...] | None = None
    exclude_items: tuple[str, ...] = ()
    where: tuple[Condition, ...] = ()
    max_per: tuple[Cap, ...] = ()
    boost: tuple[Boost, ...] = ()
    min_novel_share: float = 0.0

    @property
    def count(self) -> int:
        """The number of conditions, caps and boosts."""
        return len(self.where) + len(self.max_per) + len(self.boost)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], reader: IdReader) -> Self:
        """Parse the rules among `parameters`. A value of None is no rule.

        Raises:
            OptionError: A rule has invalid syntax.
            DataError: An id is invalid, or `items` is empty.
        """
        rules: dict[str, Any] = {}
        for name in "items", "exclude_items":
            if (ids := parameters.get(name)) is not None:
                rules[name] = tuple(reader.read_ids(ids, "item", name, allow_empty=name != "items"))
        parsers = {"where": _parse_conditions, "max_per": _parse_caps, "boost": _parse_boosts}
        for name, parse in parsers.items():
            if (value := parameters.get(name)) is not None:
                rules[name] = parse(value)
        if (share := parameters.get("min_novel_share")) is not None:
            validated = validate_options(RuleParameters, {"min_novel_share": share})
            rules["min_novel_share"] = validated.min_novel_share
        return cls(**rules)

    def to_document(self) -> dict[str, Any]:
        """Return the JSON object that a run stores. It is empty if there is no rule."""
        document = {
            "items": self.items and [*self.items],
            "exclude_items": [*self.exclude_items],
            "where": [*map(_encode_condition, self.where)],
            "max_per": [{"attribute": cap.attribute, "limit": cap.limit} for cap in self.max_per],
            "boost": [
                {**_encode_condition(boost.condition), "amount": boost.amount}
                for boost in self.boost
            ],
            "min_novel_share": self.min_novel_share,
        }
        return {key: value for key, value in document.items() if value}

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        """Invert `to_document`.

        Raises:
            RunError: The document is malformed.
        """
        try:
            rules = cls(
                items=tuple(map(str, document["items"])) if "items" in document else None,
                exclude_items=tuple(map(str, document.get("exclude_items", ()))),
                where=tuple(map(_decode_condition, document.get("where", ()))),
                max_per=_parse_caps(
                    [f"{cap['attribute']}={cap['limit']}" for cap in document.get("max_per", ())]
                ),
                boost=tuple(
                    Boost(_decode_condition(boost), float(boost["amount"]))
                    for boost in document.get("boost", ())
                ),
                min_novel_share=float(document.get("min_novel_share", 0)),
            )
            if rules.to_document() == document and 0 <= rules.min_novel_share <= 1:
                return rules
        except (KGILError, KeyError, TypeError, ValueError):
            pass
        raise RunError("The run's rules.json is malformed. Replace it with update --rules=F.yaml.")


def _encode_condition(condition: Condition) -> dict[str, Any]:
    attribute, operator, values = condition
    return {"attribute": attribute, "operator": operator, "values": [*values]}


def _decode_condition(document: Mapping[str, Any]) -> Condition:
    if (operator := document["operator"]) not in ("=", "!=", *COMPARISONS):
        raise ValueError(f"unknown operator {operator}")
    values = [*map(str, document["values"])]
    return _create_condition(str(document["attribute"]), operator, values, "where")


def read_rules(source: str | os.PathLike[str] | Mapping[str, Any], run: Path) -> Rules:
    """Read the rules to store with a run.

    Args:
        source: A YAML file, or a mapping, with the keys of `RuleParameters`. In a file, `items`
            and `exclude_items` may be "@FILE", relative to the YAML file.
        run: The run directory, whose conversion record normalizes the ids.

    Raises:
        OptionError: The file is unreadable, a key is unknown, or a rule has invalid syntax.
        DataError: An id list is invalid, or `exclude_items` is per user.
    """
    if isinstance(source, Mapping):
        parameters = dict(source)
    else:
        parameters = read_options_file(Path(source))
        for name in "items", "exclude_items":
            if isinstance(value := parameters.get(name), str) and value.startswith("@"):
                parameters[name] = read_id_file(str(Path(source).parent / value[1:]))
    reject_unknown_options(parameters, RuleParameters.model_fields, "rules")
    if "items" in parameters and parameters["items"] is None:  # it would allow every item
        raise OptionError("rules: items has no value. List the allowed items, or remove the key.")
    reader = IdReader(open_run(run).conversion)
    if reader.has_users(parameters.get("exclude_items")):
        raise OptionError(
            "rules: exclude_items cannot be per user, since a stored rule applies to all users."
            " Pass per-user exclusions in the request."
        )
    return Rules.from_parameters(parameters, reader)
