"""Top-k selection with excluded items.

Both functions return scores and ids of shape (users, k), best first. A user with fewer than k
items left gets the padding id 0 and a score of -inf in the remaining ranks.
"""

import torch
from torch import Tensor

from recbole_kgil.errors import TrainingError
from recbole_kgil.graph import Adjacency
from recbole_kgil.ops.backend import get_backend
from recbole_kgil.ops.message import check_shape

MAX_UNPACKED_USERS = 8  # up to this many, packing the items costs more than the product


def _check_finite(is_finite: bool | Tensor) -> None:
    if not is_finite:
        raise TrainingError(
            "The model gave a score that is NaN or infinite. Try a lower learning_rate."
        )


def _check_k(k: int, excluded: Adjacency) -> None:
    if not 1 <= k <= excluded.n_cols:
        raise ValueError(f"k must lie in [1, {excluded.n_cols}], but is {k}")


def top_k(scores: Tensor, excluded: Adjacency, k: int) -> tuple[Tensor, Tensor]:
    """Return the top `k` of `scores` (users, items), without the edges of `excluded`."""
    check_shape("scores", scores, excluded.n_rows, excluded.n_cols)
    _check_k(k, excluded)
    best, ids = get_backend(scores).select_top_k(scores, excluded, k)
    _check_finite((best < float("inf")).all())
    return best, ids


def top_k_products(
    users: Tensor, items: Tensor, bias: Tensor, excluded: Adjacency, k: int
) -> tuple[Tensor, Tensor]:
    """Return the top `k` of users @ items.T + bias. A bias of -inf excludes an item for all."""
    check_shape("users", users, excluded.n_rows, users.shape[-1])
    check_shape("items", items, excluded.n_cols, users.shape[1])
    check_shape("bias", bias, excluded.n_cols)
    _check_k(k, excluded)
    if len(users) <= MAX_UNPACKED_USERS:
        return top_k(torch.addmm(bias, users, items.T), excluded, k)
    bound = users.norm() * items.norm() + bias.max().clamp(min=0)  # no score is above it
    _check_finite(bound.isfinite())
    return get_backend(users).select_top_k_products(users, items, bias, excluded, k)
