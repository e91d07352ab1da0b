"""A moving average of the weights, kept in the optimizer's state so that checkpoints have it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

WARM_UP = 3  # until the decay is reached, the mean covers about a third of the steps so far


@torch.no_grad()
def update_average(optimizer: torch.optim.Optimizer, decay: float, step: int) -> None:
    """Update the average of each parameter after `step`, which counts from 1."""
    rate = max(1 - decay, WARM_UP / (step + WARM_UP - 1))
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            if state and "average" in state:
                state["average"].lerp_(parameter, rate)
            elif state:
                state["average"] = parameter.detach().clone()


@contextmanager
def use_averaged_weights(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Replace each parameter by its moving average within the `with` block."""

    def swap_weights() -> None:
        for parameter, state in optimizer.state.items():
            if "average" in state:
                parameter.data, state["average"] = state["average"], parameter.data

    swap_weights()
    try:
        yield
    finally:
        swap_weights()
