"""PyTorch's fused Adam, without the wrappers that import its compiler, which takes a second."""

from collections.abc import Iterable
from inspect import unwrap
from typing import Any

import torch


class Adam(torch.optim.Adam):
    """`torch.optim.Adam` with `fused=True`. `settings` are its other keywords."""

    def __init__(self, parameters: Iterable[Any], learning_rate: float, **settings: Any) -> None:
        super().__init__(parameters, learning_rate, fused=True, **settings)

    add_param_group = unwrap(torch.optim.Adam.add_param_group)
    state_dict = unwrap(torch.optim.Adam.state_dict)
    zero_grad = unwrap(torch.optim.Adam.zero_grad)
    step = torch.no_grad()(unwrap(torch.optim.Adam.step))
