"""The output of an embedding model."""

from typing import NamedTuple

import torch
from torch import Tensor

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency


class Vectors(NamedTuple):
    """score(u, i) = users[u] . items[i] + bias[i]"""

    users: Tensor
    items: Tensor
    bias: Tensor

    def top_k(
        self, user: Tensor, excluded: Adjacency, k: int, unavailable: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each user's top `k` scores and items, without `excluded` or `unavailable` ones."""
        bias = self.bias.masked_fill(unavailable, -torch.inf)
        return ops.top_k_products(self.users[user], self.items, bias, excluded, k)

    def to(self, device: torch.device) -> "Vectors":
        """Return a copy on `device`."""
        return Vectors(*(part.to(device) for part in self))
