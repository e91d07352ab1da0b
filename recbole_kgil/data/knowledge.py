"""The items and their knowledge graph."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recbole_kgil.data.ids import IdMap


class NodeGraph(NamedTuple):
    """The graph as RecBole numbers it: item n is node n, and the other entities follow.

    Items that share an entity each have a copy of its triplets.
    """

    entity: np.ndarray  # (nodes,): each node's entity; 0 for an item without a link
    triplets: np.ndarray  # (triplets, 3): head node, relation, tail node
    origin: np.ndarray  # (triplets,): the row of `Knowledge.triplets` that each is a copy of


@dataclass(frozen=True, eq=False)
class Knowledge:
    """Items, entities and triplets.

    Items and entities are numbered separately, so adding either renumbers nothing.
    """

    items: IdMap
    entities: IdMap
    relations: IdMap
    item_entity: np.ndarray  # (items,): 0 for an item without a link
    triplets: np.ndarray  # (triplets, 3): head entity, relation, tail entity
    item_names: dict[str, str] = field(default_factory=dict)  # display names, by id
    entity_names: dict[str, str] = field(default_factory=dict)
    item_vectors: np.ndarray | None = None  # (items, d) float32; a zero row is no vector
    item_values: dict[str, np.ndarray] = field(default_factory=dict)  # (items,) float64 or NaN

    def select_items(self, items: IdMap, rows: np.ndarray | slice) -> "Knowledge":
        """Return the knowledge of the items at `rows`, whose ids are `items`.

        The entities of the other items stay in the graph, as entities that are not items.
        """
        return replace(
            self,
            items=items,
            item_entity=self.item_entity[rows],
            item_vectors=None if self.item_vectors is None else self.item_vectors[rows],
            item_values={name: values[rows] for name, values in self.item_values.items()},
        )

    def truncate_items(self, count: int) -> "Knowledge":
        """Return the knowledge of the first `count` items."""
        if count == len(self.items):
            return self
        return self.select_items(self.items.take_first(count), slice(count))

    def extend_items(self, items: IdMap) -> "Knowledge":
        """Return the knowledge for `items`, which appends to `self.items` unlinked items."""
        if not (new_count := len(items) - len(self.items)):
            return self
        padding, vectors = (0, new_count), self.item_vectors
        return replace(
            self,
            items=items,
            item_entity=np.pad(self.item_entity, padding),
            item_vectors=None if vectors is None else np.pad(vectors, (padding, (0, 0))),
            item_values={
                name: np.pad(values, padding, constant_values=np.nan)
                for name, values in self.item_values.items()
            },
        )

    @cached_property
    def nodes(self) -> NodeGraph:
        """The graph with items and other entities in one numbering."""
        is_attribute = np.zeros(len(self.entities), bool)
        is_attribute[self.triplets[:, ::2]] = True
        is_attribute[self.item_entity] = False
        entity = np.concatenate([self.item_entity, np.flatnonzero(is_attribute)])
        by_entity = np.argsort(entity, kind="stable")
        n_copies = np.bincount(entity, minlength=len(self.entities))
        first_copy = n_copies.cumsum() - n_copies
        triplets, origin = self.triplets, np.arange(len(self.triplets))
        for end in (0, 2):
            copies = n_copies[triplets[:, end]]
            triplets, origin = triplets.repeat(copies, 0), origin.repeat(copies)
            nth = np.arange(len(triplets)) - (copies.cumsum() - copies).repeat(copies)
            triplets[:, end] = by_entity[first_copy[triplets[:, end]] + nth]
        return NodeGraph(entity, triplets, origin)

    def get_node_id(self, node: int) -> str:
        """Return the item id of `node`, or its entity id if it is not an item."""
        if node < len(self.items):
            return self.items[node]
        return self.entities[self.nodes.entity[node]]

    def get_node_name(self, node: int) -> str:
        """Return the display name of `node`, else its entity's, else its id."""
        node_id = self.get_node_id(node)
        if node >= len(self.items):
            return self.entity_names.get(node_id, node_id)
        entity = self.entities[self.item_entity[node]]
        return self.item_names.get(node_id) or self.entity_names.get(entity, node_id)
