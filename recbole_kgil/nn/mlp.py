"""A plain multi-layer perceptron."""

from itertools import pairwise

from torch import nn


def build_mlp(*sizes: int) -> nn.Sequential:
    """Return linear layers between consecutive `sizes`, with a ReLU after all but the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])
