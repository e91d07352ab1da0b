"""The query side of a request: everything that a scorer is told about a batch of users."""

from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from recbole_kgil.data.interactions import Interactions
from recbole_kgil.scoring.csr import Csr, group_indices
from recbole_kgil.scoring.stored import stored_as


@dataclass(frozen=True, eq=False)
class Histories:
    """One row for each user. An optional part is None where the data has none.

    Attributes:
        user: (rows,) the user's index in the log; 0 for a cold-start or anonymous user.
        fresh: (rows,) bool, whether the row has events that the log lacks.
        positives: The distinct items of the positive interactions.
        excluded: The items that must not be recommended.
        events: The positive events with repeats, oldest first, and their weights.
        age: (events,) the time since each event; 0 in a log without timestamps.
        repeatable: Whether an item may be recommended to a user who has it.
        auxiliary: The events of auxiliary types, such as views, oldest first.
        auxiliary_type: (auxiliary events,) their types, from 1.
        auxiliary_age: (auxiliary events,) their ages.
        basket: The items of the basket to complete.
        attributes: The indices of the user's attribute values.
    """

    user: ndarray = stored_as("user")
    fresh: ndarray = stored_as("fresh")
    positives: Csr = stored_as("positives")
    excluded: Csr = stored_as("excluded")
    events: Csr = stored_as("events")
    age: ndarray = stored_as("age")
    repeatable: bool = stored_as("repeatable")
    auxiliary: Csr | None = stored_as("auxiliary", None)
    auxiliary_type: ndarray | None = stored_as("auxiliary_type", None)
    auxiliary_age: ndarray | None = stored_as("auxiliary_age", None)
    basket: Csr | None = stored_as("basket", None)
    attributes: Csr | None = stored_as("attributes", None)

    @classmethod
    def from_events(
        cls, events: Interactions, user: ndarray, n_items: int, now: float, repeatable: bool
    ) -> "Histories":
        """Group events, sorted by time, into rows. `events.user` holds indices into `user`."""
        shape = len(user), n_items

        def group_events(selected: Interactions) -> tuple[Csr, ndarray, ndarray]:
            ptr, order = group_indices(selected.user, len(user))
            weight = None if selected.weight is None else selected.weight[order]
            age = np.zeros(len(order)) if selected.time is None else now - selected.time[order]
            grouped = Csr.from_arrays(ptr, selected.item[order], weight, n_items)
            return grouped, np.maximum(age, 0, out=age), order

        auxiliary = auxiliary_type = auxiliary_age = None
        if events.event_type is not None and (is_auxiliary := events.event_type > 0).any():
            auxiliary, auxiliary_age, order = group_events(
                replace(events, weight=None)[is_auxiliary]
            )
            auxiliary_type, events = events.event_type[is_auxiliary][order], events[~is_auxiliary]
        positive_events = events.select_positives()
        excluded = positives = Csr.from_pairs(positive_events.user, positive_events.item, shape)
        if positive_events is not events:
            excluded = Csr.from_pairs(events.user, events.item, shape)
        if repeatable and excluded is positives:
            excluded = Csr.create_empty(*shape)
        elif repeatable:
            is_positive = positives.find_entries(excluded.row, excluded.col) >= 0
            excluded = excluded.filter_entries(~is_positive)
        return cls(
            user,
            np.zeros(len(user), bool),
            positives,
            excluded,
            *group_events(positive_events)[:2],
            repeatable,
            auxiliary,
            auxiliary_type,
            auxiliary_age,
        )

    def __len__(self) -> int:
        return len(self.user)

    @property
    def non_candidates(self) -> Csr:
        """The items that retrievers skip."""
        return self.excluded if self.repeatable else self.positives

    @property
    def is_cold_start(self) -> ndarray:
        """(rows,) bool, whether the row has no positive interaction."""
        return self.positives.degree == 0

    def select_rows(self, rows: ndarray) -> "Histories":
        """Return the given rows, in that order."""
        events, entries = self.events.select_rows_with_entries(rows)
        positives = excluded = self.positives.select_rows(rows)
        if self.excluded.col is not self.positives.col:
            excluded = self.excluded.select_rows(rows)
        auxiliary = auxiliary_type = auxiliary_age = None
        if self.auxiliary is not None:
            assert self.auxiliary_type is not None and self.auxiliary_age is not None
            auxiliary, indices = self.auxiliary.select_rows_with_entries(rows)
            auxiliary_type, auxiliary_age = (
                self.auxiliary_type[indices],
                self.auxiliary_age[indices],
            )
        return Histories(
            self.user[rows],
            self.fresh[rows],
            positives,
            excluded,
            events,
            self.age[entries],
            self.repeatable,
            auxiliary,
            auxiliary_type,
            auxiliary_age,
            None if self.basket is None else self.basket.select_rows(rows),
            None if self.attributes is None else self.attributes.select_rows(rows),
        )

    def slice_rows(self, block: slice) -> "Histories":
        """Return a contiguous block of rows."""
        if block == slice(0, len(self)):
            return self
        return self.select_rows(np.arange(block.start, block.stop))

    def exclude_items(self, row: ndarray, item: ndarray) -> "Histories":
        """Return a copy in which each (row, item) is excluded too. Scores do not change."""
        excluded = self.excluded
        pairs = np.concatenate([excluded.row, row]), np.concatenate([excluded.col, item])
        return replace(self, excluded=Csr.from_pairs(*pairs, (len(self), excluded.n_cols)))
