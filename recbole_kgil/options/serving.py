"""The parameters of requests to a saved run, and the server's options.

Each request parameter is declared once, here. The Python signatures and docstrings, the command's
flags and the HTTP schemas are derived from these classes. An `...Options` class has the scalar
parameters, which pydantic validates. A `...Parameters` class adds the list parameters, with their
JSON types; `serving.query` parses those, since Python callers may also pass tables.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.options.types import Options, define_option, override_default

TOKEN_VARIABLE = "RECBOLE_KGIL_TOKEN"

Exclude = Literal["all", "history", "none"]
Unknown = Literal["warn", "error"]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class ListFlag:
    """Marks a list parameter, whose flag may be repeated.

    Attributes:
        metavar: The form of one value, for --help.
        has_ids: A value is comma-separated ids or @FILE, and not one expression.
    """

    metavar: str = "A,B|@FILE"
    has_ids: bool = True


JsonId = str | int
JsonEvents = list[JsonId | dict[str, str | float | None]]
IdList = Annotated[list[JsonId] | None, ListFlag()]
IdsByUser = Annotated[list[JsonId] | dict[str, list[JsonId]] | None, ListFlag()]
EventsByUser = Annotated[JsonEvents | dict[str, JsonEvents] | None, ListFlag()]


class FilterParameters(Options):
    """Rules that remove items."""

    exclude_items: IdsByUser = define_option(
        None, "never list these items; a mapping or a table with a user column applies per user"
    )
    where: Annotated[
        list[str] | dict[str, JsonId | list[JsonId]] | None, ListFlag("CONDITION", has_ids=False)
    ] = define_option(
        None,
        "allow only items that meet every condition: genre=Comedy, genre=Comedy|Drama,"
        " genre!=Horror, price<20 (also <=, > and >=)",
    )


class RuleParameters(FilterParameters):
    """Business rules, in a request or stored with a run."""

    items: IdList = define_option(None, "allow only these items, such as those in stock")
    max_per: Annotated[
        list[str] | dict[str, int] | None, ListFlag("ATTRIBUTE=N", has_ids=False)
    ] = define_option(None, "at most N items of a list have the same value, as in brand=2")
    boost: Annotated[
        list[str] | dict[str, float] | None, ListFlag("CONDITION:AMOUNT", has_ids=False)
    ] = define_option(
        None, "add AMOUNT to the score of each item that meets CONDITION, as in brand=Acme:0.5"
    )
    min_novel_share: float = define_option(
        0.0,
        "the share of k reserved for items that the user has no positive interaction with",
        ge=0,
        le=1,
    )


class _ContextParameters(Options):
    history: EventsByUser = define_option(
        None,
        "fresh events, oldest first: item ids, or records or a table with item, event_type and"
        " time. Without users they are an anonymous user's whole history, which may be empty",
    )
    basket: IdsByUser = define_option(
        None, "the items of a basket to complete; one item gives what is bought together with it"
    )


class _SubjectParameters(Options):
    users: IdList = define_option(
        None, "the users to rank items for; by default all, unless history or basket is given"
    )
    similar_to: IdList = define_option(None, "list the items most similar to each of these items")


class RecommendOptions(Options):
    k: int = define_option(10, "the number of items in each list", ge=1)
    new_items: bool = define_option(False, "allow only items that have no interaction")
    exclude: Exclude = define_option(
        "all",
        "`all` hides every item that the user has interacted with, but a repeatable run lists"
        " positive ones again and hides only the rest (use min_novel_share=1 to hide those too);"
        " `none` hides nothing; `history` selects the tested model, which has no test rows, and"
        " hides what the test hid",
    )
    unknown: Unknown = define_option(
        "warn",
        "`warn` treats an unknown user as a cold-start user and skips an unknown item, with a"
        " warning; `error` refuses the request",
    )
    reasons: bool = define_option(False, "add the columns name and reason")


class RecommendParameters(RecommendOptions, RuleParameters, _ContextParameters, _SubjectParameters):
    """Every parameter of `recommend`."""


class AudienceOptions(Options):
    k: int = define_option(100, "the number of users for each item", ge=1)
    exclude: Literal["all", "none"] = define_option(
        "all", "`all` omits the users from whom recommend hides the item; `none` keeps them"
    )
    unknown: Unknown = define_option(
        "warn", "`warn` skips an unknown id, with a warning; `error` refuses the request"
    )


class _AudienceSubjectParameters(Options):
    items: IdList = Field(description="the items to find users for")
    users: IdList = define_option(None, "allow only these users")
    exclude_users: IdList = define_option(None, "never list these users")


class AudienceParameters(AudienceOptions, FilterParameters, _AudienceSubjectParameters):
    """Every parameter of `audience`."""


class ExplainOptions(Options):
    top: int = define_option(10, "the number of paths to show", ge=1)
    exclude: Literal["all", "history"] = define_option(
        "all", "`all` explains the served model, which has every row; `history` the tested model"
    )
    unknown: Unknown = override_default(RecommendOptions, "unknown", "warn")


class ExplainParameters(ExplainOptions, _ContextParameters):
    """Every parameter of `explain`."""

    user: JsonId | None = define_option(None, "the user; optional if history or basket is given")
    item: JsonId = Field(description="the item to explain")


class ScoreOptions(Options):
    unknown: Unknown = override_default(RecommendOptions, "unknown", "warn")


class LoadOptions(Options):
    threads: int | None = define_option(None, "the number of threads; null uses every core", ge=1)


class UpdateOptions(LoadOptions):
    check_ids: bool = define_option(
        True, "refuse events whose ids evidently do not match the run's"
    )


def reject_unknown_options(names: Iterable[str], known: Iterable[str], command: str) -> None:
    """Raise `OptionError`, with a suggestion, for the first of `names` that is not in `known`."""
    known = [*known]
    for name in names:
        if name not in known:
            raise OptionError(
                f"{command} has no option {name!s:.80}.{suggest_name(str(name)[:80], known)} It"
                f" takes {', '.join(known)}."
            )


def find_list_flags(parameters_type: type[Options]) -> dict[str, ListFlag]:
    """Return the list parameters of `parameters_type`, by name."""
    return {
        name: marker
        for name, field in parameters_type.model_fields.items()
        for marker in field.metadata
        if isinstance(marker, ListFlag)
    }


def declare_parameters(parameters_type: type[Options]) -> Callable[[Function], Function]:
    """Return a decorator that spells out a function's `**parameters`.

    The fields of `parameters_type` become keyword-only parameters of the function's signature,
    and their descriptions replace `{parameters}` in its docstring.
    """
    fields = parameters_type.model_fields

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *explicit, _ = signature.parameters.values()
        declared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for name, field in fields.items()
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=explicit + declared)  # type: ignore[attr-defined]
        before, marker, after = (function.__doc__ or "").partition("{parameters}")
        if marker:
            indent = before.rpartition("\n")[2]
            entries = (
                textwrap.fill(f"{name}: {text[0].upper()}{text[1:]}.", 84, subsequent_indent="    ")
                for name, field in fields.items()
                if (text := field.description)
            )
            function.__doc__ = before + textwrap.indent("\n".join(entries), indent).lstrip() + after
        return function

    return decorate


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost"."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class ServerOptions(Options):
    host: str = define_option("127.0.0.1", "the address to listen on", min_length=1)
    port: int = define_option(8000, "the port; 0 selects a free one", ge=0, le=65535)
    workers: int = define_option(1, "the number of worker processes", ge=1, le=256)
    token: str | None = define_option(
        None, f"the bearer token that requests must send; null reads {TOKEN_VARIABLE}"
    )

    @model_validator(mode="after")
    def _check_token(self) -> Self:
        if self.token is None and not is_loopback(self.host):
            raise ValueError(
                f"host={self.host} accepts remote connections, so it needs a token: set"
                f" {TOKEN_VARIABLE} to a long random secret"
            )
        if self.token is not None and not self.token.strip():
            raise ValueError("token is blank: give a long random secret")
        return self
