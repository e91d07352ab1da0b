"""Temporary workarounds that RecBole 1.2.0 needs on current libraries."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import recbole.trainer.trainer
import scipy.sparse
import torch
import torch.utils.deterministic


class _TemporaryPatch:
    """Sets a missing attribute while at least one call, in any thread, needs it."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self.owner, self.name, self.value = owner, name, value
        self.lock = threading.Lock()
        self.reference_count = 0
        self.is_applied = False  # stays false if the attribute exists, as after `plug_in`

    def __enter__(self) -> None:
        with self.lock:
            if self.name not in vars(self.owner):
                setattr(self.owner, self.name, self.value)
                self.is_applied = True
            self.reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if self.is_applied and not self.reference_count:
                delattr(self.owner, self.name)
                self.is_applied = False


# RecBole's metrics and `Interaction` still use np.float, which NumPy has removed.
NUMPY_FLOAT = _TemporaryPatch(np, "float", float)
# GCMC, NGCF and others fill their graphs through a private method that SciPy has removed.
DOK_UPDATE = _TemporaryPatch(
    scipy.sparse.dok_matrix, "_update", lambda matrix, entries: matrix._dict.update(entries)
)


@contextmanager
def patch_removed_attributes() -> Iterator[None]:
    """Restore, within the block, the NumPy and SciPy attributes that RecBole uses."""
    with NUMPY_FLOAT, DOK_UPDATE:
        yield


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed as RecBole's `init_seed` does, then restore the generators and cuDNN flags."""
    cudnn = torch.backends.cudnn
    generators = [torch.default_generator, *torch.cuda.default_generators]  # of GPUs in use
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]
    benchmark, deterministic = cudnn.benchmark, cudnn.deterministic
    try:
        random.seed(seed)
        np.random.seed(seed)
        for generator in generators:
            generator.manual_seed(seed)
        cudnn.benchmark = False
        cudnn.deterministic = True
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        cudnn.benchmark = benchmark
        cudnn.deterministic = deterministic


@contextmanager
def disable_tensorboard() -> Iterator[None]:
    """Stop `Trainer.__init__` from opening ./log_tensorboard, for which it has no option."""
    module = recbole.trainer.trainer
    original, module.get_tensorboard = module.get_tensorboard, lambda logger: None
    try:
        yield
    finally:
        module.get_tensorboard = original


@contextmanager
def use_deterministic_algorithms() -> Iterator[None]:
    """Make the backward pass of `table[ids]`, which RecBole's models use, deterministic."""
    deterministic: Any = torch.utils.deterministic
    mode, fills_memory = (
        torch.get_deterministic_debug_mode(),
        deterministic.fill_uninitialized_memory,
    )
    torch.set_deterministic_debug_mode("warn")  # use_deterministic_algorithms imports the compiler
    deterministic.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        deterministic.fill_uninitialized_memory = fills_memory


def clear_cached_vectors(model: Any) -> None:
    """Clear the `restore_*` caches, which RecBole's models keep when their weights change."""
    for name in [name for name in vars(model) if name.startswith("restore_")]:
        setattr(model, name, None)
