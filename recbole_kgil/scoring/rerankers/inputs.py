"""The inputs of the gated reranker's network, and sampled training batches of them."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import multiply_sparse_dense
from recbole_kgil.scoring.reranker import Candidates, LabelledCandidates

NEGATIVES_PER_TARGET = 3  # in addition to the option `negatives`


class Batch(NamedTuple):
    """Sampled candidates of users who have a target among their candidates."""

    inputs: ndarray  # (candidates, any): the results of `compress_features`, then the context
    base: ndarray  # (candidates,)
    labels: ndarray  # (candidates,)
    importance_weight: ndarray  # (candidates,): 1 / the probability of being sampled
    sizes: ndarray  # (users,): the number of candidates of each


def compress_features(candidates: Candidates, scales: ndarray) -> tuple[ndarray, ndarray]:
    """Return the signed logarithms, and each user's means of those and of the cosine."""
    pairs, features = candidates.pairs, candidates.features
    strength = np.abs(features)
    strength *= scales
    strength += 1
    np.copysign(np.log(strength, out=strength), features, out=strength)
    shares = (1 / np.maximum(pairs.degree, 1)).astype(np.float32).repeat(pairs.degree)
    averaging = Csr(pairs.ptr, np.arange(len(shares), dtype=np.int32), shares, len(shares))
    tables = strength, candidates.context[:, :1]
    return strength, np.hstack([multiply_sparse_dense(averaging, each) for each in tables])


def sample_batch(
    block: LabelledCandidates, scales: ndarray, negatives: int, random: np.random.Generator
) -> Batch:
    """Keep every target, and about `negatives` other candidates of each user.

    Candidates with strong features dominate a softmax, so they are sampled more often.
    """
    (candidates, labels), pairs = block, block.candidates.pairs
    (strength, means), row = compress_features(candidates, scales), pairs.row
    weight = np.einsum("ij->i", strength) ** 2 + 1
    share = 0.75 * weight / pairs.sum_rows(weight)[row] + 0.25 / pairs.degree[row]
    count = negatives + NEGATIVES_PER_TARGET * np.bincount(row, labels > 0)[row]
    probability = np.where(labels > 0, 1, np.minimum(count * share, 1))
    keep = np.flatnonzero(random.random(len(row)) < probability)
    sizes = np.bincount(row[keep])
    return Batch(
        inputs=np.hstack([strength[keep], means[row[keep]], candidates.context[keep]]),
        base=candidates.base[keep],
        labels=labels[keep],
        importance_weight=(1 / probability[keep]).astype(np.float32),
        sizes=sizes[sizes > 0],
    )
