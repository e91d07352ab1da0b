"""User-item events as parallel arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from recbole_kgil.data.columns import count_distinct, is_member

NON_POSITIVE_WEIGHT = 0.0  # an event that shows no interest, such as an impression
WITHDRAWAL_WEIGHT = -1.0  # one that also cancels the pair's earlier positive events
# The optional columns besides `time`, each with the value that its absence stands for.
_COLUMN_DEFAULTS = {
    "weight": np.float32(1),
    "event_type": np.int16(0),
    "basket": np.int64(0),
    "returned": np.float32(0),
}


@dataclass(frozen=True, eq=False)
class Interactions:
    """Events, oldest first. A (user, item) pair may repeat. All columns have shape `(events,)`.

    Attributes:
        user: User indices.
        item: Item indices.
        time: Unix seconds, or any number that orders the events; float64.
        weight: Above 0 is a positive event, 0 a non-positive one, and below 0 a withdrawal;
            float32. None is 1 throughout.
        event_type: 0 is the target type. n > 0 is the auxiliary type `event_types[n - 1]`, which
            has weight 0, is evidence only, and hides nothing; int16.
        basket: Equal within one basket or session, and 0 outside any; int64.
        returned: The quantity that the event returns, or 0; float32. The weight of such an event
            is derived: see `resolve_returns`.
    """

    user: np.ndarray
    item: np.ndarray
    time: np.ndarray | None = None
    weight: np.ndarray | None = None
    event_type: np.ndarray | None = None
    basket: np.ndarray | None = None
    returned: np.ndarray | None = None

    @classmethod
    def from_pairs(cls, pairs: np.ndarray) -> "Interactions":
        """Build positive events without times from `(events, 2)` user and item indices."""
        user, item = np.ascontiguousarray(pairs.T, np.int64)
        return cls(user, item)

    @classmethod
    def concatenate(cls, parts: Sequence["Interactions"]) -> "Interactions":
        """Join `parts` in the order given. The result has times only if every part has them."""
        parts = [part for part in parts if len(part)] or parts[:1]
        times = [part.time for part in parts if part.time is not None]
        optional = {
            name: np.concatenate([part.get_column(name) for part in parts])
            for name in _COLUMN_DEFAULTS
            if any(getattr(part, name) is not None for part in parts)
        }
        return cls(
            np.concatenate([part.user for part in parts]),
            np.concatenate([part.item for part in parts]),
            np.concatenate(times) if len(times) == len(parts) else None,
            **optional,
        )

    def __len__(self) -> int:
        return len(self.user)

    def __getitem__(self, rows: np.ndarray | slice) -> "Interactions":
        optional = {
            name: column[rows]
            for name in ("time", *_COLUMN_DEFAULTS)
            if (column := getattr(self, name)) is not None
        }
        return Interactions(self.user[rows], self.item[rows], **optional)

    def get_column(self, name: str) -> np.ndarray:
        """Return the optional column `name`, filled with its default value if it is absent."""
        column = getattr(self, name)
        return np.full(len(self), _COLUMN_DEFAULTS[name]) if column is None else column

    @property
    def weights(self) -> np.ndarray:
        """The `weight` column, or ones."""
        return self.get_column("weight")

    @property
    def is_auxiliary(self) -> np.ndarray:
        """A mask of the events of an auxiliary type."""
        return self.get_column("event_type") > 0

    @property
    def pair_keys(self) -> np.ndarray:
        """One int64 for each event, equal where the user and the item are equal."""
        keys = self.user.astype(np.int64)
        keys <<= 32
        keys |= self.item
        return keys

    @property
    def has_positive_weight(self) -> np.ndarray:
        """A mask of the positive events, withdrawn ones included."""
        return np.ones(len(self), bool) if self.weight is None else self.weight > 0

    @property
    def positive_mask(self) -> np.ndarray:
        """A mask of the positive events that no later event withdraws."""
        mask = self.has_positive_weight
        if self.weight is None or not (is_withdrawal := self.weight < 0).any():
            return mask
        rows = self.find_pair_rows(self[is_withdrawal])
        withdrawal_rows = pd.Series(np.where(is_withdrawal[rows], rows, -1))
        mask[rows] &= rows > withdrawal_rows.groupby(self[rows].pair_keys).transform("max").values
        return mask

    def find_pair_rows(self, other: "Interactions") -> np.ndarray:
        """Return the indices of the events whose (user, item) pair occurs in `other`."""
        rows = np.flatnonzero(np.isin(self.user, other.user, kind="table"))
        return rows[is_member(self[rows].pair_keys, other.pair_keys)]

    def select_positives(self) -> "Interactions":
        """Return the positive events that no later event withdraws."""
        if self.weight is None or (self.weight > 0).all():
            return self
        return self[self.positive_mask]

    def compute_time_order(self) -> np.ndarray | slice:
        """Return the index that stably sorts the events by time: a slice if they are sorted."""
        if self.time is None or (self.time[1:] >= self.time[:-1]).all():
            return slice(None)
        return self.time.argsort(kind="stable")

    def sort_by_time(self) -> "Interactions":
        """Return the events oldest first. Ties, and events without times, keep their order."""
        order = self.compute_time_order()
        return self if isinstance(order, slice) else self[order]

    def compute_unordered_positive_mask(self) -> np.ndarray:
        """Return `positive_mask` for events that are not yet sorted by time."""
        if self.weight is None or (self.weight >= 0).all():
            return self.has_positive_weight
        mask, order = np.empty(len(self), bool), self.compute_time_order()
        mask[order] = self[order].positive_mask
        return mask

    @cached_property
    def pairs(self) -> np.ndarray:
        """The distinct positive (user, item) pairs in order of first appearance, `(pairs, 2)`."""
        keys = pd.unique(self.select_positives().pair_keys)
        pairs = np.empty((len(keys), 2), np.int64)
        np.right_shift(keys, 32, out=pairs[:, 0])
        np.bitwise_and(keys, 0xFFFFFFFF, out=pairs[:, 1])
        return pairs

    @cached_property
    def pair_count(self) -> int:
        """The length of `pairs`, computed without building them."""
        return count_distinct(self.select_positives().pair_keys, in_place=True)
