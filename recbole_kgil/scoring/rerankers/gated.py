"""The default reranker: a network sets a weight for each feature of each candidate."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options import types
from recbole_kgil.options.types import define_option
from recbole_kgil.scoring.dense import Affine
from recbole_kgil.scoring.reranker import (
    Candidates,
    LabelledCandidates,
    Reranker,
    TrainingSetup,
    register_reranker,
)
from recbole_kgil.scoring.rerankers.inputs import compress_features
from recbole_kgil.scoring.stored import stored_as

USERS_PER_CHUNK = 6  # so that the activations of their candidates stay in the CPU cache

Layers = list[list[ndarray]]  # the weight and the bias of each layer


def _compute_softplus(x: ndarray) -> ndarray:
    result = np.exp(np.minimum(x, 20))
    result += 1
    return np.maximum(np.log(result, out=result), x, out=result)


class _Network:
    """A multilayer perceptron with ReLU activations and a softplus output."""

    def __init__(self, layers: Layers) -> None:
        *hidden, (last_weight, last_bias) = layers
        self.layers = [Affine(weight, bias, relu=True) for weight, bias in hidden]
        self.layers.append(Affine(last_weight, last_bias))
        self.output_count = len(last_bias)

    def __call__(self, x: ndarray) -> ndarray:
        for layer in self.layers:
            x = layer(x)
        return _compute_softplus(x[:, : self.output_count])


class _GateNetwork:
    """A `_Network` whose first layer takes the per-user inputs once for each user."""

    def __init__(self, layers: Layers, feature_count: int) -> None:
        (weight, bias), per_user = layers[0], slice(feature_count, 2 * feature_count + 1)
        self.per_user = Affine(weight[:, per_user], bias)
        self.per_candidate = Affine(np.delete(weight, per_user, 1), np.zeros_like(bias))
        self.other_layers = _Network(layers[1:])

    def __call__(self, strength: ndarray, means: ndarray, candidates: Candidates) -> ndarray:
        hidden = self.per_candidate(np.hstack([strength, candidates.context]))
        hidden += self.per_user(means).repeat(candidates.pairs.degree, 0)
        return self.other_layers(np.maximum(hidden, 0, out=hidden))


@register_reranker
@dataclass(frozen=True, eq=False)
class GatedReranker(Reranker):
    """A feature x contributes gate * sign(x) * log(1 + scale * |x|).

    The gates are a function of all features, and are positive, so a contribution has the sign of
    its feature and is 0 without evidence. The prior is a function of the context alone.
    """

    name: ClassVar[str] = "gated"

    class Options(types.Options):
        hidden_size: int = define_option(64, "width of the gates' first layer", ge=2, le=1024)
        learning_rate: float = define_option(0.01, "peak step size of AdamW", gt=0)
        weight_decay: float = define_option(0.05, "decoupled weight decay", ge=0)
        negatives: int = define_option(28, "sampled non-targets for each user", ge=1)
        max_epochs: int | None = define_option(
            None, "passes over the examples; null chooses by the task", ge=1
        )

    scales: ndarray = stored_as("scales")  # (features,)
    gates: Layers = stored_as("gates")
    prior: Layers = stored_as("prior")
    gate_gain: float = stored_as("gate_gain")
    prior_gain: float = stored_as("prior_gain")

    @classmethod
    def fit(cls, examples: Iterable[LabelledCandidates], setup: TrainingSetup) -> Self:
        from recbole_kgil.scoring.rerankers.fitting import fit_networks  # imports PyTorch

        return cls(setup.feature_scales, *fit_networks(examples, setup))

    @cached_property
    def _networks(self) -> tuple[_GateNetwork, _Network]:
        return _GateNetwork(self.gates, len(self.scales)), _Network(self.prior)

    def compute_contributions(self, candidates: Candidates) -> tuple[ndarray, ndarray]:
        (gates, prior), (pairs, base, context, features) = self._networks, candidates
        priors, contributions = np.empty_like(base), np.empty_like(features)
        for start in range(0, pairs.n_rows, USERS_PER_CHUNK):
            stop = min(start + USERS_PER_CHUNK, pairs.n_rows)
            entries = slice(pairs.ptr[start], pairs.ptr[stop])
            chunk = Candidates(
                pairs.slice_rows(slice(start, stop)),
                base[entries],
                context[entries],
                features[entries],
            )
            strength, means = compress_features(chunk, self.scales)
            weights = gates(strength, means, chunk)
            weights *= self.gate_gain
            np.multiply(weights, strength, out=contributions[entries])
            priors[entries] = self.prior_gain * prior(chunk.context)[:, 0]
        return priors, contributions
