"""The data that a scorer is built from."""

from dataclasses import dataclass

import numpy as np

from recbole_kgil.data.erasures import Erasures
from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.user_attributes import UserAttributes


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All users, items and events at one time. A later snapshot only appends to the id maps.

    Attributes:
        users: An erased user keeps an index, whose id is blank, and has no events or attributes.
        knowledge: The items and the knowledge graph.
        events: Oldest first. A removed item keeps its events.
        offered: `(items,)` bool: whether an item may be recommended. False for the padding.
        event_types: The names of the auxiliary event types; type n is at index n - 1.
        user_attributes: None if no user table was given.
        erasures: None if no user was erased.
    """

    users: IdMap
    knowledge: Knowledge
    events: Interactions
    offered: np.ndarray
    event_types: tuple[str, ...] = ()
    user_attributes: UserAttributes | None = None
    erasures: Erasures | None = None

    @property
    def items(self) -> IdMap:
        return self.knowledge.items

    @classmethod
    def from_events(cls, users: IdMap, knowledge: Knowledge, events: Interactions) -> "Snapshot":
        """Build a snapshot in which every item may be recommended."""
        return cls(users, knowledge, events, np.arange(len(knowledge.items)) > 0)
