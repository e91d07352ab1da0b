"""Saving and loading a scorer: one file with its rows, vectors and tables."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from recbole_kgil.scoring.attention import AttentionWeights
from recbole_kgil.scoring.attribute_index import ItemAttributeIndex
from recbole_kgil.scoring.component import find_registered
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.pipeline import Head, Pipeline, find_component_class
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.rankers.counts import CountRanker
from recbole_kgil.scoring.rankers.item_weights import ItemWeightRanker
from recbole_kgil.scoring.rankers.vectors import FoldIn, VectorRanker
from recbole_kgil.scoring.rerankers import RERANKERS
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.stored import get_storage_keys
from recbole_kgil.store import tensors
from recbole_kgil.store.inputs import read_snapshot, translate_decode_errors
from recbole_kgil.store.scorer_migration import migrate_scorer
from recbole_kgil.store.snapshots import State, encode_snapshot
from recbole_kgil.store.validation import validate_indexes, validate_scorer

MIN_INDEXED_EVENTS = 1 << 20  # a smaller log's indexes are rebuilt on loading, and not stored
_TYPE_KEY = "__part__"
_RANKERS: dict[str, Any] = {
    ranker.kind: ranker for ranker in (VectorRanker, ItemWeightRanker, CountRanker)
}
# These keys are part of the stored format, and do not follow a rename.
_PART_TYPES: dict[str, Any] = {
    "Attention": AttentionWeights,
    "Facts": ItemAttributeIndex,
    "FoldIn": FoldIn,
    "Histories": Histories,
}
_PART_KEYS = {part_type: key for key, part_type in _PART_TYPES.items()}


def _encode_fields(instance: Any) -> State:
    keys = get_storage_keys(instance)
    return {key: _encode_value(getattr(instance, name)) for name, key in keys.items()}


def _encode_value(value: Any) -> Any:
    if isinstance(value, Csr):
        ptr, col, weight, n_cols = value
        return {_TYPE_KEY: "Csr", "ptr": ptr, "col": col, "weight": weight, "n_cols": n_cols}
    if is_dataclass(value):
        return {_TYPE_KEY: _PART_KEYS[type(value)], **_encode_fields(value)}
    if isinstance(value, dict):
        return {name: _encode_value(inner) for name, inner in value.items()}
    return value


def _decode_fields(dataclass_type: Any, state: State, **shared: Any) -> Any:
    names = {key: name for name, key in get_storage_keys(dataclass_type).items()}
    values = {names[key]: _decode_value(state[key]) for key in state if key != _TYPE_KEY}
    return dataclass_type(**values | shared)


def _decode_value(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if _TYPE_KEY not in value:
        return {name: _decode_value(inner) for name, inner in value.items()}
    if value[_TYPE_KEY] == "Csr":
        return Csr.from_arrays(value["ptr"], value["col"], value["weight"], value["n_cols"])
    return _decode_fields(_PART_TYPES[value[_TYPE_KEY]], value)


def _encode_pipeline(pipeline: Pipeline) -> State:
    def encode_head(head: Head) -> State:
        assert head.reranker is not None
        return {
            "retrievers": head.retrievers,
            "extractors": head.extractors,
            "context": head.context,
            "reranker": {"name": head.reranker.name, "fields": _encode_fields(head.reranker)},
            "weight": head.weight,
            "offset": head.offset,
        }

    return {
        "components": {name: _encode_fields(each) for name, each in pipeline.components.items()},
        "heads": {name: encode_head(head) for name, head in pipeline.heads.items()},
        "shortlist_size": pipeline.shortlist_size,
    }


def _decode_pipeline(state: State, log: InteractionLog, embedding: VectorRanker) -> Pipeline:
    def decode_head(head: State) -> Head:
        reranker_class = find_registered(RERANKERS, "reranker", head["reranker"]["name"])
        reranker = _decode_fields(reranker_class, head["reranker"]["fields"])
        return Head(
            head["retrievers"],
            head["extractors"],
            head["context"],
            reranker,
            head["weight"],
            head["offset"],
        )

    components = {
        name: _decode_fields(find_component_class(name), fields, log=log, embedding=embedding)
        for name, fields in state["components"].items()
    }
    heads = {name: decode_head(head) for name, head in state["heads"].items()}
    return Pipeline(log, embedding, components, heads, state["shortlist_size"])


def _encode_indexes(log: InteractionLog, include_derived: bool) -> State:
    """Return the log's cached indexes that are worth storing, by the name of their property."""
    indexes = {"facts": vars(log).get("facts")}
    if include_derived and len(log.data.events) >= MIN_INDEXED_EVENTS:
        indexes |= {
            "all_user_histories": log.all_user_histories,
            "item_degree": log.item_degree,
            "events_by_user": [*log.events_by_user],
            "by_item": vars(log).get("by_item"),
        }
    return {name: _encode_value(index) for name, index in indexes.items() if index is not None}


def save_scorer(
    path: Path, scorer: Scorer, snapshot_state: State | None = None, include_derived: bool = True
) -> None:
    """Write a scorer atomically.

    Args:
        path: The file to write.
        scorer: The scorer.
        snapshot_state: Its encoded rows, which may refer to the run's data file.
        include_derived: Whether to store a large log's indexes, so that loading maps them.

    Raises:
        RunError: The write failed.
    """
    log = scorer.log
    state = {
        "model": scorer.model,
        "trained_events": scorer.trained_events,
        "snapshot": snapshot_state or encode_snapshot(scorer.data),
        "log": {
            "order": log.order,
            "repeatable": log.repeatable,
            "horizon": log.horizon,
            "relevance": log.relevance,
            "now": log.now,
        },
        "indexes": _encode_indexes(log, include_derived),
        "ranker": {"kind": scorer.ranker.kind, "fields": _encode_fields(scorer.ranker)},
        "pipeline": scorer.pipeline and _encode_pipeline(scorer.pipeline),
        "attention": _encode_value(scorer.attention),
        "triplet_relevance": scorer.triplet_relevance,
    }
    tensors.save_tensors(path, state)


def _decode_log(state: State, path: Path, threads: int | None) -> InteractionLog:
    values = state["log"]
    log = InteractionLog(
        read_snapshot(state, path),
        values["order"],
        values["repeatable"],
        values["horizon"],
        values["relevance"],
        threads,
    )
    indexes = _decode_value(state["indexes"])
    validate_indexes(indexes, log)
    vars(log).update(indexes, now=float(values["now"]))
    return log


def load_scorer(
    path: Path,
    machine_options: Mapping[str, Any] = {},
    find_module_ranker: Callable[[str], type[Ranker]] | None = None,
) -> Scorer:
    """Read a scorer of any format, and validate it.

    Args:
        path: The file.
        machine_options: threads and, for a ranker that runs a PyTorch module, use_gpu and the like.
        find_module_ranker: Returns the class of such a ranker, given its `kind`.

    Raises:
        RunError: The file is missing or damaged, or it uses a stage that is not registered.
    """
    state = tensors.load_tensors(path)
    with translate_decode_errors(path, "a scorer"):
        state = migrate_scorer(state)
        log = _decode_log(state, path, machine_options.get("threads"))
        kind, fields = state["ranker"]["kind"], state["ranker"]["fields"]
        if kind in _RANKERS or find_module_ranker is None:
            ranker = _decode_fields(_RANKERS[kind], fields)
        else:
            options = fields["options"] | {"gpu_id": 0, **machine_options}
            ranker = _decode_fields(
                find_module_ranker(kind), fields | {"options": options}, log=log
            )
        scorer = Scorer(
            model=state["model"],
            log=log,
            ranker=ranker,
            trained_events=state["trained_events"],
            pipeline=state["pipeline"] and _decode_pipeline(state["pipeline"], log, ranker),
            attention=_decode_value(state["attention"]),
            triplet_relevance=state["triplet_relevance"],
        )
        validate_scorer(scorer)
    return scorer
