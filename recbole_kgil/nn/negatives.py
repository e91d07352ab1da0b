"""Hard negatives for the sampled softmax, by importance sampling within clusters of users.

At a low temperature, a few items dominate a user's softmax denominator, and a sample by popularity
rarely contains them. The items of similar users do. Importance weights keep the expected
denominator unchanged.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from recbole_kgil.graph import InteractionGraph, NegativeSets
from recbole_kgil.graph.adjacency import compute_offsets

USERS_PER_SET = 192  # on average, unless MAX_SETS applies
MAX_SETS = 256
CLUSTERING_WIDTH = 32  # the leading spectral dimensions that clustering reads
POWER_ITERATIONS = 8


def count_negative_sets(user_count: int) -> int:
    """Return the number of sets of negatives for `user_count` users, a power of two."""
    return min(1 << round(math.log2(max(user_count / USERS_PER_SET, 1))), MAX_SETS)


def sample_by_weight(cumulative: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return indices (G, K) drawn in proportion to the weights whose running sum is `cumulative`.

    Each row is an independent stratified sample, in random column order.
    """
    device, count = cumulative.device, shape[1]
    offsets = torch.rand(shape, dtype=cumulative.dtype, device=device)
    points = (torch.arange(count, device=device) + offsets) * (cumulative[-1] / count)
    indices = torch.searchsorted(cumulative[:-1], points, right=True)
    return indices.index_select(1, torch.randperm(count, device=device))


def cluster_rows(vectors: Tensor, cluster_count: int) -> Tensor:
    """Return an order of the rows of `vectors` (n, d) in which similar rows are adjacent.

    Rows are split recursively at the median of their principal component. Consecutive groups of
    ceil(n / `cluster_count`) rows are the clusters; `cluster_count` is a power of two.
    """
    row_count = len(vectors)
    table = pad(normalize(vectors), (0, 0, 0, -row_count % cluster_count))
    order = torch.arange(len(table), device=table.device)
    for level in range(cluster_count.bit_length() - 1):
        order = order.view(1 << level, -1)
        rows = table.index_select(0, order.flatten()).unflatten(0, order.shape)
        rows -= rows.mean(1, keepdim=True)
        covariance, direction = rows.mT @ rows, rows.new_ones(len(rows), rows.shape[2], 1)
        for _ in range(POWER_ITERATIONS):
            direction = normalize(covariance @ direction, dim=1)
        projection = (rows @ direction)[:, :, 0].masked_fill_(order >= row_count, torch.inf)
        order = order.gather(1, projection.argsort(dim=1, stable=True))
    return order.flatten()[:row_count]


class HardNegativeSampler:
    """Replaces part of each set of negatives by items of the cluster that shares the set.

    Args:
        graph: The training pairs.
        user_vectors: (U, d) the vectors by which users are clustered.
        power: The given negatives are drawn by item degree to this power.
    """

    def __init__(self, graph: InteractionGraph, user_vectors: Tensor, power: float) -> None:
        active, pairs = graph.active_users, graph.by_user
        self.set_count = count_negative_sets(len(active))
        self.users = active[cluster_rows(user_vectors[active, :CLUSTERING_WIDTH], self.set_count)]
        cluster = active.new_zeros(pairs.n_rows)
        cluster_size = math.ceil(len(active) / self.set_count)
        cluster[self.users] = torch.arange(len(active), device=active.device) // cluster_size
        base = graph.item_degree**power * (graph.item_degree > 0)
        self.base_probability = base / base.sum()

        # One sorted entry for each (cluster, item), weighted by its share of the cluster's loss.
        self.item_count = pairs.n_cols
        keys, order = (cluster[pairs.row] * self.item_count + pairs.col).sort(stable=True)
        self.keys, counts = keys.unique_consecutive(return_counts=True)
        cumulative = compute_offsets(graph.user_degree.rsqrt()[pairs.row[order]].double())
        self.cumulative = cumulative[compute_offsets(counts)]
        self.first_keys = torch.arange(self.set_count + 1, device=keys.device) * self.item_count
        bounds = self.cumulative[torch.searchsorted(self.keys, self.first_keys)]
        self.starts, self.totals = bounds[:-1, None], bounds.diff()[:, None]

    def _get_cluster_probability(self, entries: Tensor) -> Tensor:
        mass = self.cumulative[entries + 1] - self.cumulative[entries]
        return (mass / self.totals.clamp(min=1e-9)).float()

    def resample_negatives(self, negatives: Tensor, share: float) -> NegativeSets:
        """Return `negatives` (G, K) with a `share` of each row redrawn, and importance weights."""
        count, last = int(share * negatives.shape[1]), len(self.keys) - 1
        strata = torch.arange(count, device=negatives.device)
        offsets = torch.rand(self.set_count, count, dtype=torch.float64, device=negatives.device)
        points = self.starts + self.totals * (strata + offsets) / max(count, 1)
        entries = (torch.searchsorted(self.cumulative, points, right=True) - 1).clamp_(max=last)
        kept = negatives[:, count:]
        kept_keys = self.first_keys[:-1, None] + kept
        kept_entries = torch.searchsorted(self.keys, kept_keys).clamp_(max=last)
        is_in_cluster = self.keys[kept_entries] == kept_keys
        in_cluster = torch.cat(
            [
                self._get_cluster_probability(entries),
                self._get_cluster_probability(kept_entries) * is_in_cluster,
            ],
            1,
        )
        items = torch.cat([self.keys[entries] % self.item_count, kept], 1)
        base = self.base_probability[items]
        proposal = torch.lerp(base, in_cluster, count / negatives.shape[1])
        return NegativeSets(self.users, items, base / proposal.clamp(min=1e-30))
