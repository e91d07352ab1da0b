"""A model's attention weights, for explanations and audits. They are no part of the score."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.attribute_index import count_relations, remap_triplet_values
from recbole_kgil.scoring.channel import Path
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.stored import stored_as


@dataclass(frozen=True, eq=False)
class AttentionWeights:
    to_triplets: ndarray = stored_as("to_triplets")  # (triplets, 2): from the head and the tail
    to_items: Csr = stored_as("to_items")  # users -> items

    def update_from_log(self, old: InteractionLog, log: InteractionLog) -> "AttentionWeights":
        """Give each new triplet the median weight, and drop the pairs that `log` lacks."""
        median = float(np.median(self.to_triplets)) if self.to_triplets.size else 1.0
        to_triplets = remap_triplet_values(
            self.to_triplets, old.data.knowledge, log.data.knowledge, median
        )
        keep = log.by_user.find_entries(self.to_items.row, self.to_items.col) >= 0
        return AttentionWeights(to_triplets, self.to_items.filter_entries(keep))

    def _compute_item_shares(self, history: Histories) -> ndarray:
        """Return the weight of each history item; uniform for a pair unseen in training."""
        items, user = history.positives.col, int(history.user[0])
        shares = np.full(len(items), 1 / max(len(items), 1))
        if user < self.to_items.n_rows:
            own = self.to_items.slice_rows(slice(user, user + 1))
            index = own.find_entries(np.zeros(len(items)), items)
            shares[index >= 0] = own.weight[index[index >= 0]]
        return shares

    def find_paths(self, log: InteractionLog, history: Histories, item: int) -> list[Path]:
        """Return each path from one history to `item`, with the product of its weights."""
        attributes, shares, history_items = (
            log.facts,
            self._compute_item_shares(history),
            history.positives.col.tolist(),
        )
        weight = self.to_triplets[
            attributes.triplet, attributes.relation // count_relations(log.data.knowledge)
        ]
        paths_by_node = attributes.find_attribute_paths(history.positives, weight, item)
        own, paths = attributes.of_items.get_row_slice(item), []
        for attribute in range(own.start, own.stop):
            node, relation = (
                int(attributes.of_items.col[attribute]),
                int(attributes.relation[attribute]),
            )
            for entry, via_relation, share in paths_by_node.get(node, []):
                if history_items[entry] != item:
                    value = float(weight[attribute] * share * shares[entry])
                    by_relation = None if via_relation < 0 else via_relation
                    paths.append(
                        Path("attributes", value, history_items[entry], by_relation, node, relation)
                    )
        return paths
