"""RecBole's KTUP (Cao et al., 2019), ranking without noise and without a vector for each pair."""

import torch
from recbole.data.interaction import Interaction
from recbole.model.knowledge_aware_recommender import ktup
from torch import Tensor


class KTUP(ktup.KTUP):
    """KTUP that takes the most probable preference in evaluation, where RecBole samples one."""

    restore_items: tuple[Tensor, Tensor] | None = None

    def st_gumbel_softmax(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        if self.training:
            return super().st_gumbel_softmax(logits, temperature)
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        """Return -|d - (d . n) n + r|^2, expanded, for d = user - item and preference (r, n)."""
        if self.L1_flag or not self.use_st_gumbel:
            raise NotImplementedError
        shift = (self.pref_embedding.weight + self.relation_embedding.weight) / 2
        normal = (self.pref_norm_embedding.weight + self.relation_norm_embedding.weight) / 2
        axes = torch.stack([shift, normal]).mT
        if self.restore_items is None:
            items = self.item_embedding.weight + self.entity_embedding.weight[: self.n_items]
            self.restore_items = items, items @ axes
        items, item_projections = self.restore_items
        users = self.user_embedding(interaction[self.USER_ID])
        user_projections = users @ axes  # (2, users, preferences)
        preference = (
            (user_projections[0, :, None] + item_projections[0]).argmax(2).expand(2, -1, -1)
        )
        along_shift, along_normal = user_projections.gather(
            2, preference
        ) - item_projections.mT.gather(1, preference)
        shift_squared = shift.square().sum(1)[preference[0]]
        normal_squared = normal.square().sum(1)[preference[0]]
        overlap = (shift * normal).sum(1)[preference[0]]
        distance = users.square().sum(1, keepdim=True) + items.square().sum(1) - 2 * users @ items.T
        projected = along_normal * (along_normal * (normal_squared - 2) - 2 * overlap)
        return -(distance + projected + shift_squared + 2 * along_shift).view(-1)
