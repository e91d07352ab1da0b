"""RecBole's KGCN and KGNN-LS (Wang et al., 2019), the latter with label propagation to items."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import KnowledgeRecommender
from recbole.model.knowledge_aware_recommender import kgcn, kgnnls
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from recbole_kgil.recbole.config import KGILConfig

MIN_LABEL = 1e-3  # keeps the logarithm finite where no label arrives


class _KGConvolution(KnowledgeRecommender):
    restore_projections: tuple[Tensor, Tensor] | None = None

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the pairs only. RecBole's loader would also sample triplets that are not used."""
        yield train_data, lambda batch: {"loss": self.calculate_loss(batch).sum()}

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        """Score all items, transforming each entity once and not once per user.

        This needs one hop and the sum aggregator. Other settings are scored pair by pair.
        """
        if self.n_iter != 1 or self.aggregator_class != "sum":
            raise NotImplementedError
        if self.restore_projections is None:
            layer, entities = self.linear_layers[0], self.entity_embedding.weight
            neighborhood = (entities @ layer.weight.T)[self.adj_entity[: self.n_items]]
            item_terms = layer(entities[: self.n_items])
            self.restore_projections = item_terms, neighborhood / self.neighbor_sample_size
        item_terms, neighborhood = self.restore_projections
        users = self.user_embedding(interaction[self.USER_ID])
        interest = self.relation_embedding.weight @ users.T / self.embedding_size
        weights = interest[self.adj_relation[: self.n_items]].softmax(1)
        return (
            (torch.baddbmm(item_terms[:, None], weights.mT, neighborhood).tanh() * users)
            .sum(2)
            .T.flatten()
        )


class KGCN(_KGConvolution, kgcn.KGCN):
    pass


class KGNNLS(_KGConvolution, kgnnls.KGNNLS):
    """RecBole propagates labels over the sampled neighbors alone. Almost none of those is an
    item, so its loss is a constant. Here a neighbor that is not an item has the mean label of all
    its other items, which is what one more step of propagation gives it.
    """

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        adjacency = csr_array(dataset.kg_graph("coo"))
        linked = ((adjacency + adjacency.T)[: self.n_items] > 0).astype(np.float32)
        self.interactions = csr_array(dataset.inter_matrix("csr"), dtype=np.float32)
        self.positive_neighbor_counts = (
            self.interactions @ linked
        ).sorted_indices()  # users x entities
        self.item_neighbor_counts = linked.sum(0)

    def get_interaction_table(self, user_id: Tensor, item_id: Tensor, y: Tensor) -> tuple:
        return None, None  # skips RecBole's label dictionary, which is not used here

    def sample_neg_interaction(self, pos_interaction_table: None, offset: None) -> None:
        """Skip the negative labels of that dictionary."""

    def compute_neighbor_labels(self, user: Tensor, item: Tensor) -> Tensor:
        """Return the labels of each item's sampled neighbors, with the item's own held out."""
        neighbors = self.adj_entity[item].cpu().numpy().ravel()
        users, items = (ids.cpu().numpy().repeat(self.neighbor_sample_size) for ids in (user, item))
        others = self.positive_neighbor_counts[users, neighbors] - self.interactions[users, items]
        labels = others / np.maximum(self.item_neighbor_counts[neighbors] - 1, 1)
        is_item = neighbors < self.n_items
        labels[is_item] = self.interactions[users, neighbors * is_item][is_item]
        labels[neighbors == items] = 0
        return torch.from_numpy(labels).float().view(len(item), -1).to(item.device)

    def calculate_ls_loss(self, user: Tensor, item: Tensor, target: Tensor) -> Tensor:
        interest = self.user_embedding(user) @ self.relation_embedding.weight.T
        weights = (interest.gather(1, self.adj_relation[item]) / self.embedding_size).softmax(1)
        predicted = (weights * self.compute_neighbor_labels(user, item)).sum(1)
        return binary_cross_entropy(MIN_LABEL + (1 - 2 * MIN_LABEL) * predicted, target)
