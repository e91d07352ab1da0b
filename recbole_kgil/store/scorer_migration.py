"""Migration of a stored scorer from format 2, which had a fixed pipeline, to format 3."""

from recbole_kgil.store.snapshots import State

_RENAMED_SETTINGS = {
    "alone": "single_steps",
    "events": "max_events",
    "fades": "step_decays",
    "far": "extra_tables",
    "hub": "max_attribute_degree",
    "items": "max_items",
    "leaders": "max_items",
    "profile": "profile_size",
    "reach": "max_fan_out",
}
# The values that format 2 had in its code, for each of its built-in channels.
_IMPLICIT_SETTINGS: dict[str, State] = {
    "attribute_transitions": {},
    "attributes": {},
    "ease": {},
    "novelty": {},
    "recent_attributes": {"candidate_ratio": 0.5},
    "recent_items": {"max_fan_out": 2048},
    "recent_taste": {"candidate_ratio": 0.5},
    "recent_users": {"candidate_ratio": 0.5},
    "repeats": {"candidate_ratio": 2.0},
    "similar_items": {"second_hop_items": 0},
    "similar_users": {"candidate_ratio": 0.5, "half_life": None},
    "transitions": {},
    "trends": {"candidate_ratio": 1.5, "use_growth": False},
}
EMBEDDING_SETTINGS = {"max_items": 2**31 - 1}
CONTEXT = ["cosine", "item_degree", "history_size", "is_new", "new_cosine"]


def _migrate_settings(name: str, settings: State, horizon: float) -> State:
    """Rename a built-in channel's settings, and express its half-lives in horizons."""
    if name not in _IMPLICIT_SETTINGS:
        return settings
    settings = {_RENAMED_SETTINGS.get(key, key): value for key, value in settings.items()}
    if settings.get("half_life"):
        settings["half_life"] /= horizon
    if "half_lives" in settings and not settings.get("by_steps"):
        settings["half_lives"] = [each / horizon for each in settings["half_lives"]]
    return _IMPLICIT_SETTINGS[name] | settings


def _migrate_pipeline(state: State) -> State:
    log, channels = state["log"], state["channels"]
    components = {
        name: fields | {"settings": _migrate_settings(name, fields["settings"], log["horizon"])}
        for name, fields in channels.items()
    }
    head = {
        "retrievers": ["embedding", *channels],
        "extractors": [*channels],
        "context": CONTEXT + ["idle_time", "is_cold_start"] * (log["order"] == "time"),
        "reranker": {"name": "gated", "fields": state["reranker"]},
        "weight": 1.0,
        "offset": 0.0,
    }
    return {
        "components": components | {"embedding": {"settings": EMBEDDING_SETTINGS}},
        "heads": {"default": head},
        "shortlist_size": state["shortlist_size"],
    }


def migrate_scorer(state: State) -> State:
    """Return a scorer file's content in the layout of format 3. Its rows are left as they are."""
    if state["format_version"] >= 3:
        return state
    time = state["events"]["time"]
    now = float(time.max()) if time is not None and len(time) else 0.0
    return state | {
        "log": state["log"] | {"now": now},
        "indexes": {} if state["facts"] is None else {"facts": state["facts"]},
        "pipeline": None if state["channels"] is None else _migrate_pipeline(state),
    }
