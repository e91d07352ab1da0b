"""KGIL's environment generators, and statistics within the groups of a relation."""

import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from recbole_kgil import ops

HIDDEN_SIZE = 16
BALANCED_HIDDEN_SIZE = 4
MAX_LOGIT = 1.5  # bound on a balanced generator's logits
BLOCK_SIZE = 1 << 14  # triplets scored at once


def sample_gumbel_masks(scores: Tensor, temperature: float, noisy: bool) -> Tensor:
    """Return eq. 2's masks in (0, 1) for `scores` (triplets, M). Unless `noisy`, delta is 1/2."""
    if noisy:
        scores = torch.rand(scores.shape, device=scores.device).logit_(1e-7) + scores
    return torch.sigmoid(scores / temperature)


def compute_mask_statistics(scores: Tensor) -> dict[str, float]:
    """Return the mean and standard deviation of each environment's keep probabilities."""
    spreads, means = torch.stack(torch.std_mean(scores.sigmoid(), 0, correction=0)).tolist()
    statistics: dict[str, float] = {}
    for number, (mean, spread) in enumerate(zip(means, spreads, strict=True), 1):
        statistics |= {f"kept_{number}": mean, f"spread_{number}": spread}
    return statistics


def _count_groups(group: Tensor, n_groups: int) -> Tensor:
    """Return `torch.bincount(group)` of length `n_groups`, without synchronizing a GPU."""
    return group.new_zeros(n_groups).index_add_(0, group, torch.ones_like(group))


def compute_group_means(values: Tensor, group: Tensor, n_groups: int) -> Tensor:
    """Return for each row of `values` (n, M) the mean of the rows with its `group` (n,)."""
    sums = values.new_zeros(values.shape[1], n_groups).index_add(1, group, values.T.contiguous())
    return (sums / _count_groups(group, n_groups).clamp(min=1)).index_select(1, group).T


def compute_group_ranks(values: Tensor, group: Tensor, n_groups: int) -> Tensor:
    """Return the rank of `values` (n, M) in [-2, 2] within each `group` (n,), scaled to (-1, 1)."""
    sizes = _count_groups(group, n_groups)
    keys = (values.T.double() * 2**28).long() + (group << 31)  # integers get a radix sort
    order = torch.stack([column.argsort(stable=True) for column in keys])
    positions = torch.arange(len(group), device=group.device).expand_as(order)
    starts = (sizes.cumsum(0) - sizes).index_select(0, group)
    ranks = torch.empty_like(order).scatter_(1, order, positions) - starts
    return ((2 * ranks + 1) / sizes.index_select(0, group) - 1).T


class BalancedGenerators(nn.Module):
    """Eq. 1 without W_r, constrained to exclude the trivial maximum of eq. 16.

    At that maximum one environment keeps every triplet and another none. Here a triplet's logit
    is its rank within its relation, by this generator's score relative to the other generators'.
    Each environment therefore keeps half of every relation, and only selects which half.
    """

    def __init__(self, n_envs: int, width: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(3, width, n_envs * BALANCED_HIDDEN_SIZE))
        self.second = nn.Parameter(torch.randn(n_envs, BALANCED_HIDDEN_SIZE))

    def forward(self, triplets: Tensor, entities: Tensor, relations: Tensor) -> Tensor:
        """Return logits (T, M) for triplets (T, 3), entities (N, d) and relations (R, d)."""
        head, relation, tail = triplets.T.contiguous()
        entities = ops.normalize_vectors(entities[:, None])[:, 0]
        relations = ops.normalize_vectors(relations[:, None])[:, 0]
        hidden = (entities @ self.first[0]).index_select(0, head)
        hidden += (relations @ self.first[1]).index_select(0, relation)
        hidden += (entities @ self.first[2]).index_select(0, tail)
        scores = hidden.tanh_() @ torch.block_diag(*self.second).T
        scores = scores - compute_group_means(scores, relation, len(relations))
        variance = compute_group_means(scores.square(), relation, len(relations))
        bounded = torch.tanh(scores * (variance + 1e-6).rsqrt())
        bounded = bounded - bounded.mean(1, keepdim=True)
        ranks = compute_group_ranks(bounded.detach(), relation, len(relations))
        return MAX_LOGIT * (ranks + (bounded - bounded.detach()))  # a straight-through estimator


class Generators(nn.Module):
    """Eq. 1 as printed: M independent networks, each with its own relation matrices."""

    def __init__(self, n_envs: int, n_relations: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Parameter(torch.eye(width).repeat(n_envs, n_relations, 1, 1))
        self.first = nn.Parameter(torch.randn(3, n_envs, width, HIDDEN_SIZE) / math.sqrt(3 * width))
        self.first_bias = nn.Parameter(torch.zeros(n_envs, HIDDEN_SIZE))
        self.second = nn.Parameter(torch.randn(n_envs, HIDDEN_SIZE) / math.sqrt(HIDDEN_SIZE))
        self.second_bias = nn.Parameter(torch.zeros(n_envs))

    def forward(self, triplets: Tensor, entities: Tensor, relations: Tensor) -> Tensor:
        """Return logits (T, M) for triplets (T, 3), entities (N, d) and relations (R, d).

        W_r is folded into the first layer, so a triplet costs one thin product. Blocks are
        recomputed in the backward pass rather than stored.
        """
        ends = torch.einsum("mrij,smih->rsjmh", self.projection, self.first[::2])
        biases = torch.einsum("ri,mih->rmh", relations, self.first[1]) + self.first_bias
        order = torch.argsort(triplets[:, 1], stable=True)
        counts = torch.bincount(triplets[:, 1], minlength=len(biases)).tolist()
        by_relation = triplets[order, ::2].split(counts)
        scores = [
            checkpoint(self._score_block, entities, block, weight, bias, use_reentrant=False)
            for members, weight, bias in zip(
                by_relation, ends.flatten(3).flatten(1, 2), biases, strict=True
            )
            if len(members)
            for block in members.split(BLOCK_SIZE)
        ]
        stacked = torch.cat(scores)
        return torch.empty_like(stacked).index_copy(0, order, stacked)

    def _score_block(self, entities: Tensor, ends: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        both = entities.index_select(0, ends.flatten()).view(len(ends), -1)
        hidden = torch.addmm(bias.flatten(), both, weight).relu_()
        return torch.addmm(self.second_bias, hidden, torch.block_diag(*self.second).T)
