"""Base class, field constructors and value types of options."""

import io
import re
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator
from pydantic_core.core_schema import ValidationInfo

from recbole_kgil.options.yaml_files import parse_yaml

T = TypeVar("T")


def define_option(default: Any, description: str, **limits: Any) -> Any:
    """Return a field with its `--help` text, and pydantic's `limits` such as `ge=0`."""
    return Field(default, description=description, **limits)


class Options(BaseModel):
    """Immutable, validated options. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, defer_build=True
    )

    def has_default(self, name: str) -> bool:
        """Return whether the option `name` equals its default."""
        return bool(getattr(self, name) == type(self).model_fields[name].default)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_text(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept null, none and ~ as None, and a choice in any letter case."""
        if not isinstance(value, str):
            return value
        annotation = cls.model_fields[str(info.field_name)].annotation
        members = (annotation, *get_args(annotation))
        if type(None) in members and value.lower() in ("null", "none", "~"):
            return None
        choices = [c for m in members if get_origin(m) is Literal for c in get_args(m)]
        return next((choice for choice in choices if str(choice).lower() == value.lower()), value)


def override_default(parent: type[Options], name: str, default: Any) -> Any:
    """Return the field `name` of `parent`, with its description and limits, and a new default."""
    inherited = parent.model_fields[name]
    field = Field(default, description=inherited.description)
    field.metadata = list(inherited.metadata)
    return field


def parse_structure(value: Any) -> Any:
    """Parse text that spells a list or a mapping, as a flag does. Return other values unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return parse_yaml(value, repr(value))
    return value


def _parse_list(value: Any) -> Any:
    value = parse_structure(value)
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")] if "," in value else value.split()
    return [value] if isinstance(value, int | float) else value


ListOption = Annotated[list[T], BeforeValidator(_parse_list), Field(min_length=1)]
NestedOption = Annotated[T, BeforeValidator(parse_structure)]


def parse_intervals(text: str) -> list[tuple[str, float, float, str]]:
    """Parse RecBole's notation, such as "[1,3);(4,inf)", into (bracket, low, high, bracket)."""
    intervals = []
    for part in text.split(";"):
        match = re.fullmatch(r"\s*([\[(])([^,]+),([^,]+)([\])])\s*", part)
        if not match or not float(match[2]) <= float(match[3]):
            raise ValueError('must be an interval such as "[5,inf)", in quotes')
        intervals.append((match[1], float(match[2]), float(match[3]), match[4]))
    return intervals


Interval = Annotated[str, AfterValidator(lambda text: parse_intervals(text) and text)]


def check_name(name: str) -> str:
    """Return `name`, or raise `ValueError` if it is not safe as a file name."""
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name):
        raise ValueError(
            "must be a name made of letters, digits, spaces and . _ + -, not a path"
            " (data_path is its parent directory)"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]


def _check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("must be a text encoding such as utf-8, utf-16 or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(_check_encoding)]
