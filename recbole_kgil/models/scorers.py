"""Conversion of a trained model into a scorer."""

import numpy as np
import torch
from numpy import ndarray
from recbole.model.abstract_recommender import AbstractRecommender
from torch import Tensor

from recbole_kgil.models.module_ranker import ModuleRanker
from recbole_kgil.models.protocols import (
    SupportsAttention,
    SupportsRanker,
    SupportsTripletRelevance,
)
from recbole_kgil.options.run import RunOptions
from recbole_kgil.scoring.attention import AttentionWeights
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.scorer import Scorer


def average_by_triplet(values: Tensor, log: InteractionLog) -> ndarray:
    """Map `values` of the model's triplets to the data's triplets.

    Items that link to one entity each have a copy of its triplets, and the copies are averaged.
    """
    origin, count = log.data.knowledge.nodes.origin, len(log.data.knowledge.triplets)
    sums = np.bincount(origin, values[: len(origin)].cpu().numpy(), count)
    return (sums / np.bincount(origin, minlength=count)).astype(np.float32)


def _extract_attention(model: SupportsAttention, log: InteractionLog) -> AttentionWeights:
    edges, weight = model.compute_triplet_attention_weights()
    by_direction = torch.empty_like(weight).index_copy_(0, edges.origin.long(), weight).view(2, -1)
    to_triplets = np.stack([average_by_triplet(side, log) for side in by_direction], 1)
    return AttentionWeights(
        to_triplets, log.by_user.with_weights(model.compute_history_attention().cpu().numpy())
    )


@torch.no_grad()
def build_model_scorer(
    model: AbstractRecommender, options: RunOptions, log: InteractionLog, attention: bool = True
) -> Scorer:
    """Return the scorer of the model's current weights.

    Args:
        model: The model, which is left in evaluation mode.
        options: The run's options.
        log: The rows that the model was built on.
        attention: Whether to include the attention weights, for explanations.
    """
    model.eval()
    ranker = (
        model.build_ranker(log)
        if isinstance(model, SupportsRanker)
        else ModuleRanker.from_model(model, options, log)
    )
    has_attention = attention and options.needs_kg and len(log.data.knowledge.triplets)
    relevance = (
        model.get_triplet_relevance() if isinstance(model, SupportsTripletRelevance) else None
    )
    return Scorer(
        model=options.model,
        log=log,
        ranker=ranker,
        trained_events=len(log.data.events),
        triplet_relevance=None if relevance is None else average_by_triplet(relevance, log),
        attention=_extract_attention(model, log)
        if has_attention and isinstance(model, SupportsAttention)
        else None,
    )
