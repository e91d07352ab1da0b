"""Writes a run's vectors and ids in plain formats, for an external serving system."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from recbole_kgil.files import atomic_write
from recbole_kgil.loading.runs import StoredRun
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.store.directory import check_path_unused

FORMAT_VERSION = 1


def _collect_vectors(scorer: Scorer) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the ids and vectors of each kind, without padding and removed users and items.

    The last column is the item bias; it is 1 for a user and 0 for an entity.
    """
    data = scorer.data
    users, items, bias = scorer.get_vectors()
    has_id = ~data.users.is_blank & (np.arange(len(users)) > 0)
    tables = {
        "user": (data.users, np.column_stack([users, np.ones(len(users), np.float32)]), has_id),
        "item": (data.items, np.column_stack([items, bias]), data.offered),
    }
    if isinstance(scorer.ranker, VectorRanker) and (entities := scorer.ranker.entities) is not None:
        is_trained = entities.any(1) & (np.arange(len(entities)) > 0)
        tables["entity"] = data.knowledge.entities, np.pad(entities, ((0, 0), (0, 1))), is_trained
    return {
        kind: (ids.take(np.flatnonzero(mask)), vectors[mask])
        for kind, (ids, vectors, mask) in tables.items()
    }


def export_vectors(run: StoredRun, scorer: Scorer, directory: Path) -> dict[str, Any]:
    """Create `directory` with the vectors of `scorer`, and return the content of export.json.

    Raises:
        OptionError: The model's score is not an inner product.
        RunError: `directory` exists.
    """
    check_path_unused(directory)
    tables = _collect_vectors(scorer)
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": scorer.model,
        "score": "user_vectors[u] . item_vectors[i]; row n has the n-th id of the JSON list",
        "vectors": {kind: len(ids) for kind, (ids, _) in tables.items()},
        "left_out": None,
    }
    if scorer.pipeline is not None:
        from recbole_kgil.runs.evaluate import compute_vector_metrics  # imports RecBole

        description["left_out"] = "the reranker: every part but embedding and popularity"
        description["test"] = compute_vector_metrics(run)
    with atomic_write(directory) as temporary:
        temporary.mkdir()
        for kind, (ids, vectors) in tables.items():
            np.save(temporary / f"{kind}_vectors.npy", vectors.astype(np.float32))
            text = json.dumps(ids.tolist(), ensure_ascii=False, indent=0)
            (temporary / f"{kind}_ids.json").write_text(text, encoding="utf-8")
        (temporary / "export.json").write_text(json.dumps(description, indent=2), encoding="utf-8")
    return description
