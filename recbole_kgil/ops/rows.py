"""Row selection whose gradient is sparse, which avoids a dense table of zeros on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


class _SparseGradientSink(Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        ctx.accepts_sparse = True
        return table.view_as(table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to_dense()


class _SelectRows(Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor | int) -> Tensor:
        ctx.index, ctx.shape = index, table.shape
        return _index_rows(table, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_prefix = isinstance(ctx.index, int)
        rows = torch.arange(ctx.index, device=grad.device) if is_prefix else ctx.index
        flags: dict[str, Any] = {"is_coalesced": is_prefix, "check_invariants": False}
        return torch.sparse_coo_tensor(rows[None], grad.contiguous(), ctx.shape, **flags), None


def _index_rows(table: Tensor, index: Tensor | int) -> Tensor:
    return table[:index] if isinstance(index, int) else table.index_select(0, index)


def accept_sparse_gradients(table: Tensor) -> Tensor:
    """Return a view of `table` to which `select_rows` passes sparse gradients.

    They are added in place to the dense gradient, provided that the rows are selected after the
    whole table is used. Other devices get `table` itself: summing sparse tensors synchronizes.
    """
    return _SparseGradientSink.apply(table) if table.device.type == "cpu" else table


def select_rows(table: Tensor, index: Tensor | int) -> Tensor:
    """Return the distinct rows `index` of `table` or, for an integer, the first `index` rows."""
    sparse = getattr(table.grad_fn, "accepts_sparse", False)
    return _SelectRows.apply(table, index) if sparse else _index_rows(table, index)
