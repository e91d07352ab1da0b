"""Conversion of formats 1 and 2 to the current layout of options, data and snapshots."""

from typing import Any

import numpy as np

from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.tables import SPLITS
from recbole_kgil.registry import find_model
from recbole_kgil.store.snapshots import State, encode_ids, encode_names


def migrate_settings(settings: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return stored option values that give the behaviour they gave in `format_version`.

    An options class may declare `FORMAT_2`, the values of options that formats 1 and 2 lack, and
    `FORMAT_1`, values that also replace those of format 1. Other new options take their defaults.
    """
    if format_version > 2:
        return settings
    added: dict[str, Any] = {"repeatable": False}
    replaced: dict[str, Any] = {}
    for options_class in reversed(find_model(settings["model"]).options.__mro__):
        added |= vars(options_class).get("FORMAT_2", {})
        if format_version == 1:
            replaced |= vars(options_class).get("FORMAT_1", {})
    return added | settings | replaced


def _convert_format_1_corpus(corpus: State) -> State:
    """Return format 2's "dataset". Item n was entity n, and stays so for the weights to fit."""
    items, entities = corpus["items"], corpus["entities"]
    names = {int(node): name for node, name in corpus["names"].items()}
    knowledge = {
        "items": items,
        "entities": entities,
        "relations": corpus["relations"],
        "item_entity": np.array([node if entities[node] else 0 for node in range(len(items))]),
        "triplets": corpus["triplets"],
        "item_names": [(items[node], name) for node, name in names.items() if node < len(items)],
        "entity_names": [(entities[node], name) for node, name in names.items()],
    }
    dataset = {
        "users": corpus["users"],
        "knowledge": knowledge,
        "n_users": len(corpus["users"]),
        "n_items": len(items),
        "order": "random",
    }
    for split in SPLITS:
        user, item = corpus[split].T
        dataset[split] = {"user": user, "item": item, "time": None, "weight": None}
    return dataset


def migrate_snapshot(state: State) -> State:
    """Return the snapshot in a scorer file of format 2: ids were lists, and indices int32."""
    knowledge, events = state["knowledge"], state["events"]
    return {
        "users": encode_ids(IdMap(state["users"])),
        "knowledge": {
            **{
                key: encode_ids(IdMap(knowledge[key])) for key in ("items", "entities", "relations")
            },
            **{key: knowledge[key].astype(np.int64) for key in ("item_entity", "triplets")},
            **{key: encode_names(dict(knowledge[key])) for key in ("item_names", "entity_names")},
        },
        "events": events | {key: events[key].astype(np.int64) for key in ("user", "item")},
        "offered": state["offered"],
    }


def _concatenate_events(parts: list[State]) -> State:
    parts = [part for part in parts if len(part["user"])] or parts[:1]
    events: State = {"time": None, "weight": None}
    for key in "user", "item", "time":
        if all(part[key] is not None for part in parts):
            events[key] = np.concatenate([part[key] for part in parts])
    if any(part["weight"] is not None for part in parts):
        events["weight"] = np.concatenate(
            [
                np.ones(len(part["user"]), np.float32) if part["weight"] is None else part["weight"]
                for part in parts
            ]
        )
    return events


def migrate_data(state: State) -> State:
    """Return the content of a data file of any format in the current layout, except its options."""
    if state["format_version"] > 2:
        return state
    dataset = _convert_format_1_corpus(state["corpus"]) if "corpus" in state else state["dataset"]
    events = _concatenate_events([dataset[split] for split in SPLITS])
    offered = np.arange(len(dataset["knowledge"]["items"])) > 0
    return state | {
        "snapshot": migrate_snapshot(dataset | {"events": events, "offered": offered}),
        "splits": {
            "sizes": [len(dataset[split]["user"]) for split in SPLITS],
            "positions": None,
            "n_users": dataset["n_users"],
            "n_items": dataset["n_items"],
            "order": dataset["order"],
            "repeatable": state["options"].get("repeatable", False),
        },
    }
