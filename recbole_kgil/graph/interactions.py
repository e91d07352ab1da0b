"""The bipartite graph of users and items, and the negatives that are sampled from it."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from recbole_kgil.graph.adjacency import Adjacency


class NegativeSets(NamedTuple):
    """G sets of K negative items, each shared by a group of users.

    Attributes:
        users: (n,) distinct users. Consecutive groups of ceil(n / G) share a set.
        items: (G, K) the negatives.
        weights: (G, K) the importance weight of each negative in the softmax denominator.
    """

    users: Tensor
    items: Tensor
    weights: Tensor


class InteractionGraph:
    """The training pairs, indexed by user and by item.

    Args:
        users: (pairs,) user indices.
        items: (pairs,) item indices.
        n_users: The number of users, including the padding index 0.
        n_items: The number of items, likewise.
    """

    def __init__(self, users: Tensor, items: Tensor, n_users: int, n_items: int) -> None:
        self.users, self.items = users, items
        self.by_user = Adjacency.from_edges(users, items, (n_users, n_items))

    @property
    def by_item(self) -> Adjacency:
        return self.by_user.transpose

    @cached_property
    def user_degree(self) -> Tensor:
        return self.by_user.degree.float()

    @cached_property
    def item_degree(self) -> Tensor:
        return torch.bincount(self.items, minlength=self.by_user.n_cols).float()

    @cached_property
    def active_users(self) -> Tensor:
        """The indices of the users who have a pair."""
        return self.user_degree.nonzero()[:, 0]

    @cached_property
    def active_items(self) -> Tensor:
        """The indices of the items that have a pair."""
        return self.item_degree.nonzero()[:, 0]

    def compute_edge_weights(self, user_power: float, item_power: float) -> Tensor:
        """Return user degree^-user_power * item degree^-item_power on `by_user`: (edges, 1)"""
        user_factor = self.user_degree.pow(-user_power).index_select(0, self.by_user.row)
        item_factor = self.item_degree.pow(-item_power).index_select(0, self.by_user.col)
        return user_factor.mul_(item_factor)[:, None]

    def transpose_values(self, weights: Tensor) -> Tensor:
        """Reorder values on the edges of `by_user` into the edge order of `by_item`."""
        return weights.index_select(0, self.by_item.origin)
