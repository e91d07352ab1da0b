"""Builds RecBole's own class for one of our models, with a substitute for torch_scatter."""

import sys
import types

import torch
from recbole.utils import init_seed

from recbole_kgil.recbole import compat


def scatter_mean(src, index, dim_size, dim):
    total = src.new_zeros(dim_size, src.shape[1]).index_add(dim, index, src)
    return total / index.bincount(minlength=dim_size).clamp(min=1)[:, None]


def scatter_softmax(src, index, dim):
    shape, expanded_index = (int(index.max()) + 1, src.shape[1]), index[:, None].expand_as(src)
    maxima = src.new_full(shape, -torch.inf).scatter_reduce(
        dim, expanded_index, src.detach(), "amax"
    )
    exponentials = (src - maxima[index]).exp()
    return exponentials / exponentials.new_zeros(shape).index_add(dim, index, exponentials)[index]


def install_scatter_module():
    module = sys.modules["torch_scatter"] = types.ModuleType("torch_scatter")
    module.scatter_mean, module.scatter_softmax = scatter_mean, scatter_softmax


def build_stock_model(model, config, dataset):
    """Return the stock model that `model` subclasses, with the same weights."""
    install_scatter_module()
    stock_class = next(
        base for base in type(model).mro()[1:] if base.__name__ == type(model).__name__
    )
    settings = config.final_config_dict | {"temperature": getattr(model, "temperature", 0)}
    init_seed(config["seed"], reproducibility=True)  # so that it samples the same neighbours
    with compat.patch_removed_attributes():
        stock_model = stock_class(settings, dataset)
    stock_model.load_state_dict(model.state_dict())
    return stock_model
