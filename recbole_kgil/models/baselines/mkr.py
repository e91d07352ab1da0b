"""RecBole's MKR (Wang et al., 2019), with its authors' activation."""

from typing import cast

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.model.init import xavier_normal_initialization
from recbole.model.knowledge_aware_recommender import mkr
from recbole.model.layers import MLPLayers
from torch import Tensor, nn
from torch.nn.functional import linear

from recbole_kgil.options.stock import MKROptions
from recbole_kgil.recbole.config import KGILConfig


class CrossCompress(mkr.CrossCompressUnit):
    """(v e^T) w is v (e . w), so no pair needs RecBole's width x width matrix."""

    def forward(self, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        item, entity = inputs

        def compress(entity_layer: nn.Linear, item_layer: nn.Linear) -> Tensor:
            first = item * linear(entity, entity_layer.weight) + entity_layer.bias
            return first + entity * linear(item, item_layer.weight) + item_layer.bias

        return compress(self.fc_vv, self.fc_ev), compress(self.fc_ve, self.fc_ee)


class MKR(mkr.MKR):
    """MKR with ReLU. With RecBole's sigmoid all user vectors are nearly equal."""

    restore_items: Tensor | None = None

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        options = cast(MKROptions, config.options)
        for name in "user_mlp", "tail_mlp", "kge_mlp":
            widths = self.get_submodule(name).layers
            self.add_module(name, MLPLayers(widths, self.dropout_prob, options.activation))
        for name, _ in [*self.cc_unit.named_children()]:
            self.cc_unit.add_module(name, CrossCompress(self.embedding_size))
        self.apply(xavier_normal_initialization)

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        if not self.use_inner_product:
            raise NotImplementedError
        if self.restore_items is None:
            items = torch.arange(self.n_items, device=self.device)
            self.restore_items = self.forward(torch.zeros_like(items), items, items)[1]
        users = self.user_mlp(self.user_embeddings_lookup(interaction[self.USER_ID]))
        return (users @ self.restore_items.T).view(-1)
