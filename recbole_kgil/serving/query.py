"""Validated requests. Python, the command line and HTTP all build theirs here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import pandas as pd

from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.options.serving import (
    AudienceOptions,
    AudienceParameters,
    ExplainOptions,
    ExplainParameters,
    RecommendOptions,
    RecommendParameters,
    ScoreOptions,
    reject_unknown_options,
)
from recbole_kgil.options.types import Options
from recbole_kgil.serving.events import Event, read_events
from recbole_kgil.serving.ids import IdKind, IdReader, format_ids, reset_named_index
from recbole_kgil.serving.rules import Rules

OptionsType = TypeVar("OptionsType", bound=Options)


def _validate_scalars(
    options_type: type[OptionsType], parameters: Mapping[str, Any]
) -> OptionsType:
    names = options_type.model_fields
    return validate_options(options_type, {k: v for k, v in parameters.items() if k in names})


def _read_optional_ids(
    parameters: Mapping[str, Any], name: str, kind: IdKind, reader: IdReader
) -> list[str] | None:
    """Return the non-empty id list `parameters[name]`, or None if it is absent."""
    value = parameters.get(name)
    return None if value is None else reader.read_ids(value, kind, name, allow_empty=False)


def _read_rules(
    parameters: Mapping[str, Any], reader: IdReader
) -> tuple[Rules, dict[str, list[str]]]:
    """Return the rules for all users, and each user's own excluded items."""
    value, name = parameters.get("exclude_items"), "exclude_items"
    if not reader.has_users(value):
        return Rules.from_parameters(parameters, reader), {}
    exclusions: dict[str, list[str]] = {}
    if isinstance(value, Mapping):
        for user, items in value.items():
            excluded = exclusions.setdefault(reader.read_id(user, "user", name), [])
            excluded += reader.read_ids(items, "item", name)
    else:
        users, items = reader.read_ids(value, "user", name), reader.read_ids(value, "item", name)
        for user, item in zip(users, items, strict=True):
            exclusions.setdefault(user, []).append(item)
    return Rules.from_parameters({**parameters, name: None}, reader), exclusions


@dataclass(frozen=True)
class RecommendQuery:
    """A validated request for item lists. It is plain data in the caller's ids, and picklable.

    Attributes:
        options: The scalar parameters.
        users: The users to rank items for; None is all users, or a `similar_to` request.
        anonymous: `users` are only labels of their histories and baskets.
        history: Each user's fresh events, oldest first.
        basket: Each user's basket.
        exclusions: Each user's own excluded items.
        similar_to: The items to find similar items for.
        rules: The rules that apply to every list.
    """

    options: RecommendOptions
    users: list[str] | None = None
    anonymous: bool = False
    history: dict[str, list[Event]] = field(default_factory=dict)
    basket: dict[str, list[str]] = field(default_factory=dict)
    exclusions: dict[str, list[str]] = field(default_factory=dict)
    similar_to: list[str] | None = None
    rules: Rules = field(default_factory=Rules)

    @classmethod
    def from_keywords(cls, reader: IdReader, /, **parameters: Any) -> Self:
        """Validate the parameters of `recommend`.

        Raises:
            OptionError: A parameter is unknown or invalid, or two of them conflict.
            DataError: An id list or a table is invalid.
        """
        reject_unknown_options(parameters, RecommendParameters.model_fields, "recommend")
        options = _validate_scalars(RecommendOptions, parameters)
        users = _read_optional_ids(parameters, "users", "user", reader)
        similar_to = _read_optional_ids(parameters, "similar_to", "item", reader)
        rules, exclusions = _read_rules(parameters, reader)
        context = {
            name: read_events(parameters[name], users, name, reader)
            for name in ("history", "basket")
            if parameters.get(name) is not None
        }
        if similar_to and (users or context):
            raise OptionError("Give only one of similar_to, and users, history or basket.")
        if similar_to and (options.exclude == "none" or exclusions or rules.min_novel_share):
            raise OptionError(
                "similar_to has no user, so it takes no exclude=none, min_novel_share or per-user"
                " exclude_items."
            )
        if users and context and options.exclude == "history":
            raise OptionError(
                "exclude=history reproduces the test, so a known user cannot have a history or a"
                f" basket. Omit exclude or {next(iter(context))}."
            )
        if anonymous := bool(context and not users):
            users = [*dict.fromkeys(user for by_user in context.values() for user in by_user)]
            if not users:
                raise DataError(
                    f"{next(iter(context))} has no user. For an anonymous user without events,"
                    " give an empty list."
                )
        basket = {
            user: [event.item for event in events if event.weight > 0 or event.event_type]
            for user, events in context.get("basket", {}).items()
        }
        history = context.get("history", {})
        return cls(options, users, anonymous, history, basket, exclusions, similar_to, rules)

    @property
    def event_count(self) -> int:
        """The number of fresh events, basket items and per-user exclusions, over all lists."""
        by_user = [each for each in (self.history, self.basket, self.exclusions) if each]
        return sum(len(each.get(user, ())) for each in by_user for user in self.users or each)

    def restrict_to(self, keys: list[str]) -> Self:
        """Return this request for only the users, or the `similar_to` items, in `keys`."""
        if self.similar_to is not None:
            return replace(self, similar_to=keys)

        def select_keys(by_user: dict[str, Any]) -> dict[str, Any]:
            return {user: by_user[user] for user in keys if user in by_user}

        return replace(
            self,
            users=keys,
            history=select_keys(self.history),
            basket=select_keys(self.basket),
            exclusions=select_keys(self.exclusions),
        )


class AudienceQuery(NamedTuple):
    """A validated request for the best users of some items."""

    options: AudienceOptions
    items: list[str]
    users: list[str] | None
    exclude_users: list[str]
    exclusions: dict[str, list[str]]
    rules: Rules

    @classmethod
    def from_keywords(cls, reader: IdReader, /, **parameters: Any) -> "AudienceQuery":
        """Validate the parameters of `audience`. Raises as `RecommendQuery.from_keywords`."""
        reject_unknown_options(parameters, AudienceParameters.model_fields, "audience")
        options = _validate_scalars(AudienceOptions, parameters)
        if (items := _read_optional_ids(parameters, "items", "item", reader)) is None:
            raise OptionError("audience needs items, as in --items=I,J.")
        users = _read_optional_ids(parameters, "users", "user", reader)
        excluded = parameters.get("exclude_users")
        excluded = [] if excluded is None else reader.read_ids(excluded, "user", "exclude_users")
        rules, exclusions = _read_rules(parameters | {"items": None}, reader)
        return cls(options, [*dict.fromkeys(items)], users, excluded, exclusions, rules)


class ExplainQuery(NamedTuple):
    """A validated request for an explanation."""

    user_query: RecommendQuery
    item: str
    top: int

    @classmethod
    def from_keywords(cls, reader: IdReader, /, **parameters: Any) -> "ExplainQuery":
        """Validate the parameters of `explain`. Raises as `RecommendQuery.from_keywords`."""
        reject_unknown_options(parameters, ExplainParameters.model_fields, "explain")
        options = _validate_scalars(ExplainOptions, parameters)
        user, item, history, basket = map(parameters.get, ("user", "item", "history", "basket"))
        if item is None or (user is None and history is None and basket is None):
            raise OptionError("explain needs an item, and a user, a history or a basket.")
        user_query = RecommendQuery.from_keywords(
            reader,
            users=None if user is None else reader.read_id(user, "user", "user"),
            history=history,
            basket=basket,
            exclude=options.exclude,
            unknown=options.unknown,
        )
        if len(user_query.users or ()) != 1:
            raise OptionError("explain takes the history and the basket of one user.")
        return cls(user_query, reader.read_id(item, "item", "item"), options.top)


class ScoreQuery(NamedTuple):
    """A validated request for the scores of (user, item) pairs."""

    users: list[str]
    items: list[str]
    options: ScoreOptions

    @classmethod
    def from_keywords(cls, reader: IdReader, /, **parameters: Any) -> "ScoreQuery":
        """Validate the parameters of `score`. Raises as `RecommendQuery.from_keywords`."""
        reject_unknown_options(parameters, ("pairs", *ScoreOptions.model_fields), "score")
        options, pairs = _validate_scalars(ScoreOptions, parameters), parameters.get("pairs")
        users: object
        items: object
        if isinstance(pairs, pd.DataFrame):
            if reset_named_index(pairs).shape[1] < 2:
                raise DataError("pairs: the table needs the columns user and item.")
            users = items = pairs
        elif isinstance(pairs, str | Mapping) or not isinstance(pairs, Iterable):
            raise DataError("pairs must be a table, or a list of (user, item).")
        else:
            rows = [*map(_parse_pair, pairs)]
            users, items = [user for user, _ in rows], [item for _, item in rows]
        user_ids = reader.read_ids(users, "user", "pairs")
        return cls(user_ids, reader.read_ids(items, "item", "pairs"), options)


def _parse_pair(pair: object) -> list[str]:
    if isinstance(pair, Mapping):
        pair = [pair[kind] for kind in ("user", "item") if kind in pair]
    ids = format_ids(pair, "pairs")
    if len(ids) != 2:
        raise DataError("pairs: each pair must be a user and an item.")
    return ids
