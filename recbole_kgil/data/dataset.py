"""A data set after splitting and numbering: all that a run needs of its files."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from recbole_kgil.data.erasures import Erasures
from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.task import TASKS, SplitKind, Task
from recbole_kgil.data.user_attributes import UserAttributes


@dataclass(frozen=True, eq=False)
class SplitDataset:
    """The train, validation and test events, with their id maps.

    Ids are numbered as they appear in train, then valid, then test, so the indices that training
    uses do not depend on what is held out. Under a global temporal split, the users of the user
    table and the ranked items of the catalogue directly follow those of train, sorted by id.

    Attributes:
        users: The ids of all users.
        knowledge: All items, and the knowledge graph.
        train: The training events.
        valid: The validation events; may be empty.
        test: The test events; may be empty.
        n_users: A model has parameters for the users below this index.
        n_items: A model ranks the items below this index.
        order: The key of the `task`.
        event_types: The names of the auxiliary event types; type n is at index n - 1.
        user_attributes: The attributes of all users.
        repeatable: Whether an item that a user has interacted with can be a target again.
        removed_items: Indices of the items that an update removed before retraining.
        erasures: The users that an update erased before retraining.
    """

    users: IdMap
    knowledge: Knowledge
    train: Interactions
    valid: Interactions
    test: Interactions
    n_users: int
    n_items: int
    order: SplitKind = "random"
    event_types: tuple[str, ...] = ()
    user_attributes: UserAttributes | None = None
    repeatable: bool = False
    removed_items: np.ndarray | None = None
    erasures: Erasures | None = None

    @property
    def task(self) -> Task:
        return TASKS[self.order]

    @property
    def items(self) -> IdMap:
        return self.knowledge.items

    @cached_property
    def training_knowledge(self) -> Knowledge:
        """The knowledge of the first `n_items` items, which is what a model is given."""
        return self.knowledge.truncate_items(self.n_items)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 digest that differs whenever the data given to a model does.

        Searches and studies store it, so an optional part enters only where it is present.
        """
        knowledge, parts = self.knowledge, (self.train, self.valid, self.test)
        columns: list[np.ndarray | None] = [knowledge.item_entity, knowledge.triplets]
        for events in parts:
            columns += [events.user, events.item, events.time, events.weight]
        maps = self.users, knowledge.items, knowledge.entities, knowledge.relations
        lengths = [None if column is None else len(column) for column in columns]
        outline = [[[*ids] for ids in maps], lengths, self.n_users, self.n_items, self.order]
        outline += [*self.event_types, *knowledge.item_values]
        columns += [column for events in parts for column in (events.event_type, events.basket)]
        columns += [knowledge.item_vectors, *knowledge.item_values.values()]
        if self.user_attributes is not None:
            outline.append([*self.user_attributes.values])
            columns.append(self.user_attributes.pairs)
        total = hashlib.sha256(json.dumps(outline).encode())
        for column in columns:
            if column is not None:
                total.update(np.ascontiguousarray(column, "<f8").reshape(-1).data)
        return total.hexdigest()

    def merge_valid_into_train(self) -> "SplitDataset":
        """Return the data set with the validation events appended to the training events."""
        return replace(
            self,
            train=Interactions.concatenate([self.train, self.valid]),
            valid=self.valid[:0],
            n_users=max(self.n_users, int(self.valid.user.max(initial=0)) + 1),
            n_items=max(self.n_items, int(self.valid.item.max(initial=0)) + 1),
        )

    def build_training_snapshot(self) -> Snapshot:
        """Return the training events, with the users and items that a model is given."""
        attributes = self.user_attributes
        return Snapshot(
            self.users.take_first(self.n_users),
            self.training_knowledge,
            self.train.sort_by_time(),
            np.arange(self.n_items) > 0,
            self.event_types,
            None if attributes is None else attributes.take_first_users(self.n_users),
        )

    def build_serving_snapshot(self) -> Snapshot:
        """Return the events of all splits, oldest first, with the removals and erasures."""
        offered = np.arange(len(self.items)) > 0
        if self.removed_items is not None:
            offered[self.removed_items] = False
        return Snapshot(
            self.users,
            self.knowledge,
            Interactions.concatenate([self.train, self.valid, self.test]).sort_by_time(),
            offered,
            self.event_types,
            self.user_attributes,
            self.erasures,
        )
