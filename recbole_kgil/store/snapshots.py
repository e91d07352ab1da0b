"""The stored layout of a snapshot: ids, knowledge graph and events, under explicit keys.

A decoder raises one of the errors that `translate_decode_errors` converts. It checks every index
and length, because kernels do not.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from recbole_kgil.data.erasures import Erasures
from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.user_attributes import UserAttributes

State = dict[str, Any]


def encode_ids(ids: IdMap) -> State:
    """Return the ids as two arrays: concatenated UTF-8, and the offset of each id."""
    offsets, utf8 = ids.to_buffers()
    return {"offsets": offsets, "utf8": utf8}


def _decode_ids(state: State) -> IdMap:
    return IdMap.from_buffers(state["offsets"], state["utf8"])


def encode_names(names: dict[str, str]) -> State:
    """Return display names as two columns, so that no id is mistaken for a key of the format."""
    return {"ids": encode_ids(IdMap(names)), "names": encode_ids(IdMap(names.values()))}


def _decode_names(state: State) -> dict[str, str]:
    return dict(zip(_decode_ids(state["ids"]), _decode_ids(state["names"]), strict=True))


def check_indices(name: str, indices: np.ndarray, size: int) -> None:
    """Raise ValueError unless `indices` is a vector of integers in [0, `size`)."""
    if indices.ndim != 1 or indices.dtype not in (np.int32, np.int64):
        raise ValueError(f"{name} must be a vector of integers, not {indices.dtype}{indices.shape}")
    if len(indices) and not 0 <= indices.min() <= indices.max() < size:
        raise ValueError(f"{name} has indices outside [0, {size})")


def _check_shapes(name: str, arrays: Iterable[np.ndarray | None], shape: tuple[int, ...]) -> None:
    for array in arrays:
        if array is not None and array.shape != shape:
            raise ValueError(f"an array of {name} has the shape {array.shape}, expected {shape}")


def _encode_events(events: Interactions) -> State:
    return {
        "user": events.user,
        "item": events.item,
        "time": events.time,
        "weight": events.weight,
        "event_type": events.event_type,
        "basket": events.basket,
        "returned": events.returned,
    }


def _decode_events(state: State, user_count: int, item_count: int, type_count: int) -> Interactions:
    check_indices("events.user", state["user"], user_count)
    check_indices("events.item", state["item"], item_count)
    _check_shapes("events", state.values(), state["user"].shape)
    if (event_type := state.get("event_type")) is not None:
        bounds = np.array([event_type.min(initial=0), event_type.max(initial=0)], np.int64)
        check_indices("events.event_type", bounds, type_count + 1)
    return Interactions(
        user=state["user"],
        item=state["item"],
        time=state["time"],
        weight=state["weight"],
        event_type=event_type,
        basket=state.get("basket"),
        returned=state.get("returned"),
    )


def _encode_knowledge(knowledge: Knowledge) -> State:
    return {
        "items": encode_ids(knowledge.items),
        "entities": encode_ids(knowledge.entities),
        "relations": encode_ids(knowledge.relations),
        "item_entity": knowledge.item_entity,
        "triplets": knowledge.triplets,
        "item_names": encode_names(knowledge.item_names),
        "entity_names": encode_names(knowledge.entity_names),
        "item_vectors": knowledge.item_vectors,
        "item_values": [*knowledge.item_values.items()],
    }


def _decode_knowledge(state: State) -> Knowledge:
    items, entities, relations = (
        _decode_ids(state[key]) for key in ("items", "entities", "relations")
    )
    item_values, item_vectors = dict(state.get("item_values", ())), state.get("item_vectors")
    _check_shapes("items", [state["item_entity"], *item_values.values()], (len(items),))
    if item_vectors is not None:
        _check_shapes("item_vectors", [item_vectors], (len(items), item_vectors.shape[-1]))
    check_indices("item_entity", state["item_entity"], len(entities))
    for column, ids in zip(state["triplets"].T, (entities, relations, entities), strict=True):
        check_indices("triplets", column, len(ids))
    return Knowledge(
        items=items,
        entities=entities,
        relations=relations,
        item_entity=state["item_entity"],
        triplets=state["triplets"],
        item_names=_decode_names(state["item_names"]),
        entity_names=_decode_names(state["entity_names"]),
        item_vectors=item_vectors,
        item_values=item_values,
    )


def _encode_user_attributes(attributes: UserAttributes | None) -> State | None:
    if attributes is None:
        return None
    return {"values": encode_ids(attributes.values), "pairs": attributes.pairs}


def _decode_user_attributes(state: State | None, user_count: int) -> UserAttributes | None:
    if state is None:
        return None
    values = _decode_ids(state["values"])
    for column, size in zip(state["pairs"].T, (user_count, len(values)), strict=True):
        check_indices("user_attributes", column, size)
    return UserAttributes(values=values, pairs=state["pairs"])


def _encode_erasures(erasures: Erasures | None) -> State | None:
    if erasures is None:
        return None
    return {"salt": erasures.salt, "digests": erasures.digests, "times": erasures.times}


def _decode_erasures(state: State | None) -> Erasures | None:
    if state is None:
        return None
    _check_shapes("erasures", [state["digests"], state["times"]], (len(state["digests"]),))
    return Erasures(salt=state["salt"], digests=state["digests"], times=state["times"])


def encode_snapshot(snapshot: Snapshot) -> State:
    """Return `snapshot` as values for `save_tensors`. The arrays are not copied."""
    return {
        "users": encode_ids(snapshot.users),
        "knowledge": _encode_knowledge(snapshot.knowledge),
        "events": _encode_events(snapshot.events),
        "offered": snapshot.offered,
        "event_types": [*snapshot.event_types],
        "user_attributes": _encode_user_attributes(snapshot.user_attributes),
        "erasures": _encode_erasures(snapshot.erasures),
    }


def decode_snapshot(state: State) -> Snapshot:
    """Return the snapshot that `encode_snapshot` gave `state` for. The arrays are not copied."""
    users, knowledge = _decode_ids(state["users"]), _decode_knowledge(state["knowledge"])
    item_count, event_types = len(knowledge.items), tuple(state.get("event_types", ()))
    return Snapshot(
        users=users,
        knowledge=knowledge,
        events=_decode_events(state["events"], len(users), item_count, len(event_types)),
        offered=state["offered"].astype(bool).reshape(item_count),
        event_types=event_types,
        user_attributes=_decode_user_attributes(state.get("user_attributes"), len(users)),
        erasures=_decode_erasures(state.get("erasures")),
    )
