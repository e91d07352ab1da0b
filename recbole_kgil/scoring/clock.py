"""The current time and time scale of an event log, robust to misdated rows and bulk accounts."""

import numpy as np
from numpy import ndarray

from recbole_kgil.data.events import compute_influence
from recbole_kgil.data.interactions import Interactions

SECONDS_PER_DAY = 86_400.0
BINS_PER_HORIZON = 8
MIN_WINDOW_SHARE = 0.003  # of all events, for a window of two bins to count as real traffic
MAX_REQUIRED_USERS = 5  # the current time is one that this many users have reached
_FREQUENCY_DAYS = {
    "daily": 1,
    "weekly": 7,
    "every two weeks": 14,
    "monthly": 30,
    "every two months": 61,
    "every three months": 91,
    "twice a year": 183,
    "yearly": 365,
}


def is_unix_time(time: float) -> bool:
    """Return whether `time` is Unix seconds between 1973 and 2128. Other times have no unit."""
    return 1e8 < time < 5e9


def format_frequency(seconds: float) -> str:
    """Return the usual term for an event that recurs every `seconds`, such as "weekly"."""
    days = seconds / SECONDS_PER_DAY
    return min(_FREQUENCY_DAYS, key=lambda term: abs(np.log(_FREQUENCY_DAYS[term] / days)))


def compute_decay(age: ndarray, half_life: float) -> ndarray:
    """Return the exponential decay of each age as float32. It is always positive."""
    return np.exp2(-np.minimum(age / half_life, 60).astype(np.float32))


def estimate_horizon(events: Interactions) -> float:
    """Return the duration of the last eighth of the positive events, which are sorted by time.

    This is about the time that a model must look ahead, and the unit of every half-life. The
    earliest and latest 1% of events are ignored.
    """
    positives = events.select_positives()
    if positives.time is None or not len(positives):
        return 1.0
    cumulative = np.cumsum(compute_influence(positives.user), dtype=np.float64)
    quantiles = np.array([0.01, 0.99 - 1 / 8, 0.99]) * cumulative[-1]
    first, start, last = positives.time[np.searchsorted(cumulative, quantiles)]
    return float(last - start or (last - first) / 8 or 1)


def estimate_current_time(events: Interactions, horizon: float) -> float:
    """Return the latest time with real traffic from several users, in events sorted by time."""
    if events.time is None or not len(events):
        return 0.0
    bins = np.floor(events.time * (BINS_PER_HORIZON / horizon))
    starts = np.append(0, np.flatnonzero(bins[1:] != bins[:-1]) + 1)
    mass = np.add.reduceat(compute_influence(events.user), starts, dtype=np.float64)
    follows_previous = np.diff(bins[starts], prepend=-np.inf) == 1
    window_mass = mass + np.roll(mass, 1) * follows_previous
    ascending = np.sort(mass)
    median_mass = ascending[np.searchsorted(ascending.cumsum(), mass.sum() / 2)]
    min_mass = min(MIN_WINDOW_SHARE * mass.sum(), median_mass / 2)
    user_count = np.count_nonzero(np.bincount(events.user))
    required_users = int(np.clip(user_count // 20, 1, MAX_REQUIRED_USERS))
    stops = np.append(starts[1:], len(events))
    for index in np.flatnonzero(window_mass >= min_mass)[::-1]:
        window = slice(starts[index - follows_previous[index]], stops[index])
        offsets = np.unique(events.user[window][::-1], return_index=True)[1]
        if len(offsets) >= required_users:
            return float(events.time[window.stop - 1 - np.sort(offsets)[required_users - 1]])
    return float(events.time[-1])
