"""Migration of KGILPlus from format 1, which stored its reranker among the model's weights."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from recbole_kgil.scoring.component import Settings
from recbole_kgil.scoring.pipeline import DEFAULT_HEAD, Head, Pipeline
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.rerankers import GatedReranker
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.store.scorer_migration import CONTEXT, EMBEDDING_SETTINGS

FEATURE_COUNT = 11  # three of similar items, two of similar users, six of attributes
ABSENT = -1


def _read_settings(
    weights: dict[str, ndarray], use_kg: bool
) -> tuple[dict[str, Settings], list[int]]:
    """Return the channels' settings, and the format 1 index of each of their features."""
    knn = {"shrink": 2.0, "max_fan_out": 2048}
    settings: dict[str, Settings] = {
        "similar_items": {"neighbours": 128, "second_hop_items": 0, **knn},
        "similar_users": {"neighbours": 96, "candidate_ratio": 0.5, "half_life": None, **knn},
    }
    features = [0, 2, 1, 3, 4]
    if weights["paths.ridge"]:  # EASE replaced the squared cosines
        settings["ease"] = {"max_items": 4096, "penalty": 7.0}
        features = [0, 2, ABSENT, 3, 4, 1]
    if use_kg:
        settings["attributes"] = {
            "profile_size": 128,
            "max_attribute_degree": 1024,
            "powers": weights["paths.combiner.slopes"][[0, 1, 2, 3, 5, 4]],
            "factors": np.exp(weights["paths.combiner.relation_weight"]).reshape(2, -1, 6),
        }
        features += range(5, FEATURE_COUNT)
    return settings, features


def _read_reranker(weights: dict[str, ndarray], features: list[int]) -> GatedReranker:
    def read_layers(name: str, *numbers: int) -> list[list[ndarray]]:
        prefixes = (f"paths.combiner.{name}.{number}" for number in numbers)
        return [[weights[f"{prefix}.weight"], weights[f"{prefix}.bias"]] for prefix in prefixes]

    gates, prior, old = (
        read_layers("gates", 0, 2, 4),
        read_layers("prior", 0, 2),
        np.array(features),
    )
    rest = np.arange(2 * FEATURE_COUNT, gates[0][0].shape[1])
    gates[0][0] = gates[0][0][:, np.concatenate([old, FEATURE_COUNT + old, rest])]
    gates[-1] = [gates[-1][0][old], gates[-1][1][old] - 2]
    prior[-1][1] = prior[-1][1] + 1
    scales = np.exp(weights["paths.combiner.log_scale"])[old] * (old != ABSENT)
    return GatedReranker(scales, gates, prior, gate_gain=1.0, prior_gain=4.0)


def attach_format_1_pipeline(scorer: Scorer, weights: dict[str, ndarray], options: Any) -> Scorer:
    """Return `scorer`, which has only the embedding, with the pipeline that `weights` describe."""
    relevance = weights["paths.triplet_relevance"] if options.use_kg else None
    log = replace(scorer.log, relevance=relevance)
    assert isinstance(scorer.ranker, VectorRanker)
    offset = float(weights["paths.new_item_offset"])
    embedding = replace(scorer.ranker, new_item_offset=offset).update_from_log(log)
    settings, features = _read_settings(weights, options.use_kg)
    head = Head(["embedding", *settings], [*settings], CONTEXT, _read_reranker(weights, features))
    settings["embedding"] = EMBEDDING_SETTINGS
    pipeline = Pipeline.fit(log, embedding, settings, {DEFAULT_HEAD: head}, options.shortlist_size)
    # Format 1 used PyTorch's square roots. NumPy's differ in the last bit, which can break a tie.
    item_weight = (torch.from_numpy(log.item_degree) + 2.0).rsqrt().sqrt().numpy()
    similar_users: Any = pipeline.components["similar_users"]
    pipeline.components["similar_users"] = replace(similar_users, item_weight=item_weight)
    return replace(
        scorer,
        log=log,
        ranker=embedding,
        pipeline=pipeline,
        attention=None,
        triplet_relevance=relevance if options.use_relevance else None,
    )
