"""A request's fresh events and baskets: from the caller's lists and tables to scorer input."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.data.events import resolve_returns
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.serving.ids import IdReader, IdResolver, reset_named_index

ANONYMOUS_USER_ID = "new"  # in the user column, for a user known only by a history or a basket

# Times below this fraction of the log's current time are sequence numbers, not timestamps.
_MIN_TIME_RATIO = 0.01


class Event(NamedTuple):
    """One event of a request, in the caller's ids."""

    item: str
    time: float = math.nan  # NaN is the time of the request
    weight: float = 1.0
    returned: float = 0.0
    event_type: str = ""  # "" is the target type


def _parse_rows(
    rows: pd.DataFrame | list[Mapping], keyword: str, reader: IdReader
) -> tuple[list[str] | None, list[Event]]:
    """Return each row's user, if there is such a column, and its event; oldest first."""
    parsed = reader.event_parser.parse_request(rows, name=keyword)
    times = repeat(math.nan) if parsed.time is None else parsed.time.tolist()
    columns = parsed.item, times, parsed.weight.tolist(), parsed.returned.tolist()
    users = parsed.user if parsed.user is not None or keyword != "basket" else parsed.basket
    return users, [*map(Event, *columns, parsed.event_type)]


def _parse_events(
    value: object, keyword: str, reader: IdReader
) -> tuple[list[str] | None, list[Event]]:
    """Parse a table, or a list of item ids and records, as `_parse_rows` does."""
    if isinstance(value, pd.DataFrame):
        table = reset_named_index(value)
        if not reader.has_users(table):
            _check_single_user(table, keyword, reader)
        item_column = reader.find_id_column(table, "item", keyword)
        if not reader.find_columns(table, "item"):
            table = table.rename(columns={item_column: "item"})
        return _parse_rows(table, keyword, reader)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | np.ndarray):
        value = list(value)
        if any(isinstance(row, Mapping) for row in value):
            rows = [
                row if isinstance(row, Mapping) else {"item": reader.read_id(row, "item", keyword)}
                for row in value
            ]
            return _parse_rows(rows, keyword, reader)
    return None, [Event(item) for item in reader.read_ids(value, "item", keyword) if item]


def _check_single_user(table: pd.DataFrame, keyword: str, reader: IdReader) -> None:
    """Reject a table without a user column if an unrecognized column might be one."""
    unknown = [name for name in table if not reader.is_event_column(name)]
    if len(unknown) > (0 if reader.find_columns(table, "item") else 1):
        raise DataError(
            f"{keyword}: the table has no user column among {', '.join(map(str, table)):.200}."
            f" Name it user, or remove {unknown[0]!s:.80} if the rows are one user's."
        )


def read_events(
    value: object, users: list[str] | None, keyword: str, reader: IdReader
) -> dict[str, list[Event]]:
    """Return each user's events, oldest first.

    Args:
        value: One user's items or records, a mapping from users to those, or a table.
        users: The request's users. A list without user ids belongs to the only one of them, or
            to an anonymous user if this is None.
        keyword: "history" or "basket". Baskets without a user are keyed by their basket id.
        reader: The run's id reader.

    Raises:
        DataError: An id, a column or a cell is invalid.
        OptionError: `value` has no user ids, and there are several `users`.
    """
    if isinstance(value, Mapping):
        return {
            reader.read_id(user, "user", keyword): _parse_events(rows, keyword, reader)[1]
            for user, rows in value.items()
        }
    row_users, events = _parse_events(value, keyword, reader)
    if row_users is not None and (not users or reader.has_users(value) or isinstance(value, list)):
        grouped: dict[str, list[Event]] = {}
        if reader.has_users(value):  # users in order of their first row, not of time
            grouped = {user: [] for user in reader.read_ids(value, "user", keyword) if user}
        for user, event in zip(row_users, events, strict=True):
            grouped.setdefault(user, []).append(event)
        return grouped
    if users is not None and len(users) != 1:
        raise OptionError(
            f"{keyword} is one user's items, but there are several users. Give one user, or a"
            " mapping or a table from users to their items."
        )
    return {users[0] if users else ANONYMOUS_USER_ID: events}


def index_events(
    by_row: list[list[Event]], users: np.ndarray, log: InteractionLog, resolver: IdResolver
) -> Interactions:
    """Return the events as `Scorer.build_histories` takes them: `user` is the row number.

    Events with an unknown item or type are reported to `resolver`, and dropped.

    Args:
        by_row: Each row's events, oldest first.
        users: (rows,) each row's user index; 0 for an anonymous user.
        log: The scorer's log.
        resolver: Handles unknown ids.
    """
    rows = np.repeat(np.arange(len(by_row)), [*map(len, by_row)])
    if not len(rows):
        return Interactions(rows, rows)
    ids, times, weights, returned, types = zip(*(e for row in by_row for e in row), strict=True)
    events = Interactions(rows, resolver(log.data.items, [*ids], "item"))
    is_known = events.item > 0
    if any(types):
        numbers = {name: number for number, name in enumerate(("", *log.data.event_types))}
        resolver.report_unknown([name for name in types if name not in numbers], "event type")
        event_type = np.array([numbers.get(name, -1) for name in types], np.int16)
        events, is_known = replace(events, event_type=event_type), is_known & (event_type >= 0)
    if weights.count(1) < len(weights):
        events = replace(events, weight=np.array(weights, np.float32))
    if log.data.events.time is not None and not all(map(math.isnan, times)):
        events = replace(events, time=_complete_times(rows, np.array(times), log.now))
    if any(returned):
        events = _apply_returns(
            replace(events, returned=np.array(returned, np.float32)), users, log
        )
    return events if is_known.all() else events[is_known]


def _complete_times(rows: np.ndarray, times: np.ndarray, now: float) -> np.ndarray | None:
    """Give each event without a time its row's latest time, or `now` if that is later."""
    if np.nanmax(times) < _MIN_TIME_RATIO * now:
        return None
    latest = np.full(rows[-1] + 1, now)
    np.fmax.at(latest, rows, times)
    return np.where(np.isnan(times), latest[rows], times)


def _apply_returns(fresh: Interactions, users: np.ndarray, log: InteractionLog) -> Interactions:
    """Resolve the returns in `fresh` against the same users' stored and fresh purchases."""
    stored = log.data.events
    stored = stored[stored.find_pair_rows(replace(fresh, user=users[fresh.user]))]
    # A request may name one user in several rows, and each row needs its own copy of the events.
    copies = pd.merge(
        pd.DataFrame({"user": stored.user, "event": np.arange(len(stored))}),
        pd.DataFrame({"user": users, "row": np.arange(len(users))}),
    ).sort_values("event")
    earlier = replace(stored[copies["event"].to_numpy()], user=copies["row"].to_numpy())
    resolved = resolve_returns(Interactions.concatenate([earlier, fresh]))
    return replace(fresh, weight=resolved.weights[-len(fresh) :], returned=None)
