"""Loss functions. KGIL's return one value for each environment."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, normalize

from recbole_kgil import ops


def compute_bpr_loss(users: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """Return eq. 14, summed over the batch: three of (B, M, d) -> (M,)"""
    return -logsigmoid((users * (positives - negatives)).sum(2)).sum(0)


class InvarianceLoss(nn.Module):
    """A contrastive loss between environments, with its projection head."""

    def __init__(self, width: int, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature
        self.head = nn.Sequential(nn.Linear(width, width), nn.ELU(), nn.Linear(width, width))

    def forward(self, nodes: Tensor) -> Tensor:
        """Return eq. 8 and 9, or 13: nodes (n, M, d) -> (M,)

        Environment m pairs with m + 1, and the last with the first. Its negatives are the other
        nodes in environment m; the positive is not in the denominator.
        """
        views = normalize(self.head(nodes.transpose(0, 1)), dim=2)
        positive = (views * views.roll(-1, 0)).sum(2) / self.temperature
        if len(nodes) < 2:
            return -positive.mean(1)
        diagonal_mask = torch.diag(views.new_full((len(nodes),), -torch.inf))
        negatives = torch.baddbmm(
            diagonal_mask, views, views.transpose(1, 2), alpha=1 / self.temperature
        )
        return (negatives.logsumexp(2) - positive).mean(1)


def compute_binary_cross_entropy(positive: Tensor, negative: Tensor) -> Tensor:
    """Return the mean logistic loss of `positive` and `negative` logits."""
    return -logsigmoid(torch.cat([positive, -negative])).mean()


def compute_l2_penalty(*rows: Tensor) -> Tensor:
    """Return half the squared norm of all `rows`, divided by the batch size."""
    return torch.stack([side.square().sum() for side in rows]).sum() / (2 * len(rows[0]))


def compute_info_nce_loss(first: Tensor, second: Tensor, ids: Tensor, temperature: float) -> Tensor:
    """Return InfoNCE of the rows `ids` of `first` (n, d) against all rows of `second` (n, d)."""
    ids, counts = ids.unique(return_counts=True)
    anchors, views = normalize(first.index_select(0, ids)), normalize(second)
    weight = counts / counts.sum()
    log_partition = ops.compute_log_partition(
        anchors[:, None], views[None, :, None], weight, 1 / temperature
    )[0]
    return log_partition - (anchors * views.index_select(0, ids)).sum(1) @ weight / temperature
