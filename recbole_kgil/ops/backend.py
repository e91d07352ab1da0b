"""Selection of the backend that implements the operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from torch import Tensor

from recbole_kgil.ops import native, sparse

_backend_overrides: list[ModuleType] = []


def get_backend(tensor: Tensor) -> ModuleType:
    """Return the backend module for the device of `tensor`."""
    if _backend_overrides:
        return _backend_overrides[-1]
    return native if tensor.device.type == "cpu" else sparse


@contextmanager
def use_sparse_backend() -> Iterator[None]:
    """Use the GPU backend for CPU tensors too, within the `with` block."""
    _backend_overrides.append(sparse)
    try:
        yield
    finally:
        _backend_overrides.pop()
