"""Inference of a column's role from its name."""

import re
from collections.abc import Iterable
from functools import lru_cache

from recbole_kgil.ingest.readers.headers import normalize_header_cell

_ID_SUFFIXES = ("id", "uuid", "code", "no", "nr", "number", "key", "idx")
_ID, _BARE, _NAME = range(3)  # the forms of a noun: user_id, user, user_name
_SUFFIX_FORMS = dict.fromkeys(_ID_SUFFIXES, _ID) | {"": _BARE, "name": _NAME, "title": _NAME}
_ENTITY_NOUNS = {  # each matches alone, or followed by a key of _SUFFIX_FORMS
    "user": "user customer member visitor client reader reviewer buyer shopper listener viewer",
    "item": "item product movie film book article track song artist video game business"
    " recipe course anime sku asin isbn",
    "head": "head subject source",
    "relation": "relation predicate property",
    "tail": "tail object target",
    "entity": "entity",
}
_ROLE_NAMES = {
    "user": "uid",
    "item": "iid parentasin stockcode",
    "head": "h",
    "relation": "r rel",
    "tail": "t",
    "rating": "rating ratings score stars overall userrating bookrating starrating",
    "label": "label liked like clicked click isclick purchased relevant votedup",
    "weight": "weight quantity qty plays playcount count listens listencount units",
    "event": "event eventtype eventname action actiontype behavior behaviour behaviortype"
    " interaction interactiontype",
    "time": "timestamp time date datetime createdat ts",
    "name": "name title label displayname",
    "description": "description desc summary overview synopsis plot abstract blurb text",
    "feature": "feature attribute property key featurename attributename field",
    "value": "value featurevalue attributevalue",
    "id": "id",
}
_ID_NAMES = ("user", "uid", "item", "iid", "sku", "asin", "isbn", "stockcode")  # without a suffix
_TABLE_ROLES = {
    "interactions": ("user", "item", "time", "rating", "label", "weight", "event"),
    "items": ("id", "item", "name", "description", "feature", "value"),
    "users": ("id", "user", "feature", "value"),
    "triplets": ("head", "relation", "tail"),
    "links": ("item", "entity"),
    "names": ("id", "item", "entity", "name"),
}
_NON_EVENT_TIME_WORDS = {
    *("birth", "signup", "registration", "join", "joined", "release", "published")
}
# In order of preference. A bare `order` or `visit` is usually a position, not an id.
_BASKET_NOUNS = ("basket", "order", "invoice", "transaction", "receipt", "cart", "session", "visit")
_BASKET_NAMES = [
    *(noun + suffix for noun in _BASKET_NOUNS for suffix in _ID_SUFFIXES),
    *("basket", "invoice", "receipt", "session", "usersession"),
]


def split_words(column: str) -> list[str]:
    """Return the lower-case words of a name such as InvoiceDate, invoice_date or `Invoice date`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)
    return re.findall(r"[^\W_]+", normalize_header_cell(spaced))


@lru_cache(4096)
def normalize_column_name(column: str) -> str:
    """Return the key under which the spellings of one column name compare equal."""
    return "".join(split_words(column)) or column


@lru_cache(4096)
def _match_role(column: str, role: str) -> tuple[str, int] | None:
    """Return the noun and its form if the name of `column` matches `role`."""
    key = normalize_column_name(column)
    if key in _ROLE_NAMES.get(role, "").split():
        return key, _BARE
    for noun in _ENTITY_NOUNS.get(role, "").split():
        if key.startswith(noun) and (suffix := key.removeprefix(noun)) in _SUFFIX_FORMS:
            return noun, _SUFFIX_FORMS[suffix]
    return None


def find_role_columns(columns: Iterable[str], role: str) -> list[str]:
    """Return the columns whose names match `role`. An id column supersedes a name column."""
    matches = {column: match for column in columns if (match := _match_role(column, role))}
    has_id = any(
        form == _ID or (form == _BARE and noun in _ID_NAMES) for noun, form in matches.values()
    )
    return [
        column
        for column, (noun, form) in matches.items()
        if not (has_id and form == _NAME)
        and not any(noun == other and other_form < form for other, other_form in matches.values())
    ]


def find_label_columns(columns: Iterable[str], role: str) -> list[str]:
    """Return the columns for the role name or description: `title`, or else `product_title`."""
    columns = list(columns)
    return find_role_columns(columns, role) or [
        column
        for column in columns
        if find_role_columns(split_words(column)[-1:], role)
        and find_role_columns(["".join(split_words(column)[:-1])], "item")
        and split_words(column)[0] != "artist"
    ]


def find_basket_column(columns: Iterable[str]) -> str | None:
    """Return the column whose name best matches a basket, order or session id."""
    by_key = {normalize_column_name(column): column for column in columns}
    return next((by_key[name] for name in _BASKET_NAMES if name in by_key), None)


def is_date_name(column: str) -> bool:
    """Return whether a name denotes a date, unlike `time`, which may denote a duration."""
    words = split_words(column)
    return "date" in column.lower() or words[-1:] in (["at"], ["on"], ["day"], ["when"])


@lru_cache(4096)
def may_be_time(column: str) -> bool:
    """Return whether a name, such as InvoiceDate or watch_time, may denote the event's time."""
    words = split_words(column)
    is_temporal = normalize_column_name(column).endswith(("date", "time", "timestamp"))
    is_temporal |= words[-1:] == ["at"] or (words[-1:] == ["on"] and words[0].endswith("ed"))
    is_temporal |= bool({"date", "time", "timestamp", "datetime", "ts", "day", "when"} & {*words})
    return is_temporal and not _NON_EVENT_TIME_WORDS & {*words}


def is_identifier(column: str) -> bool:
    """Return whether a name denotes nominal codes, whose numeric distance has no meaning."""
    codes = (*_ID_SUFFIXES, "zip", "postcode", "zipcode", "ean", "upc", "gtin", "isbn", "sku")
    classes = ("category", "brand", "genre", "class", "type", "group", "department", "index")
    return bool(set(split_words(column)[-1:]) & {*codes, *classes})


def is_known_column_name(cell: str, table_name: str) -> bool:
    """Return whether `cell` matches a role of the table `table_name`."""
    return len(cell) < 40 and any(_match_role(cell, role) for role in _TABLE_ROLES[table_name])
