"""The base of channels whose paths go through an attribute that an item shares with a history."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.attribute_index import MatchWeights, format_relation
from recbole_kgil.scoring.channel import Channel, Path, Terms
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories


class AttributeOptions(ComponentOptions):
    profile_size: int = define_option(64, "strongest attributes that retrieve items", ge=1)
    max_attribute_degree: int = define_option(
        1024, "an attribute with more triplets retrieves nothing, but counts in features", ge=1
    )


@dataclass(frozen=True, eq=False)
class AttributeMatches(Channel):
    """Matches are summed as they are found, so their number costs no memory.

    The settings "powers" and "factors" are the arguments of `MatchWeights`.
    """

    @cached_property
    def match_weights(self) -> MatchWeights:
        settings = self.settings
        return MatchWeights(settings["powers"][:5], settings["factors"], self.log.data.knowledge)

    @cached_property
    def _retrieval_weights(self) -> ndarray:
        index = self.log.facts
        return np.sqrt(index.rarity) * (index.sizes[:, 2] <= self.settings["max_attribute_degree"])

    @cached_property
    def _item_scales(self) -> list[ndarray]:
        """One for warm items and one for new items, which are retrieved apart."""
        damping = (self.log.facts.of_items.degree + np.float32(1)).astype(np.float32) ** -0.25
        groups = self.log.warm_items, self.log.new_items
        return [items * damping for items in groups if items.any()]

    def retrieve_by_attributes(self, items: Csr, skipped: Csr, size: int) -> list[ndarray]:
        """Return the items that best match the strongest attributes of each row of `items`."""
        index, node_count = self.log.facts, len(self._retrieval_weights)
        top = paths.select_top_paths(
            items,
            index.of_items,
            self._retrieval_weights,
            Csr.create_empty(items.n_rows, node_count),
            self.settings["profile_size"],
        )
        attributes = Csr.from_padded(*top, node_count)
        return [
            paths.select_top_paths(attributes, index.members, scale, skipped, size)[0]
            for scale in self._item_scales
        ]

    def sum_matches(self, items: Csr, candidates: Csr) -> ndarray:
        """Return (candidates, features) for the weighted history `items`."""
        index = self.log.facts
        return index.sum_matches(items, index.of_items, candidates, self.match_weights, True)

    def compute_terms(self, items: Csr, item: int) -> Terms:
        """Divide each attribute's term among the paths from the history to that attribute."""
        index, history_items = self.log.facts, items.col.tolist()
        terms = index.compute_match_terms(items, index.of_items, item, self.match_weights, True)
        paths_by_node = index.find_attribute_paths(items, index.of_items.weight, item)
        found, values = [], [np.empty((0, terms.shape[1]))]
        for offset in np.flatnonzero(terms.any(1)):
            entry = index.of_items.ptr[item] + offset
            node, relation = int(index.of_items.col[entry]), int(index.relation[entry])
            shares = np.array(
                [items.weight[row] * weight for row, _, weight in paths_by_node[node]]
            )
            values.append(np.outer(shares / shares.sum(), terms[offset]))
            found += [
                Path(self.part, 0.0, history_items[row], None if via < 0 else via, node, relation)
                for row, via, _ in paths_by_node[node]
            ]
        return Terms(found, np.concatenate(values))

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        if path.had is None or path.entity is None or path.relation is None:
            return None
        history_name, name = self.get_name(path.had), self.get_name(item)
        if history_name == name:  # a variant with the same title
            return None
        # Where one title contains the other, naming a shared attribute is redundant.
        if path.had_relation is None or f" {name} " in f" {history_name} ":
            return f"Related to {history_name}, which you chose"
        relation = format_relation(self.log.data.knowledge, path.relation).replace("_", " ")
        return f"Shares its {relation} ({self.get_name(path.entity)}) with {history_name}"
