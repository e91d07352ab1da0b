"""Counts and warnings for a data set."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import combinations
from typing import Any

import numpy as np

from recbole_kgil.data.columns import count_distinct, is_member
from recbole_kgil.data.encoding import EncodedDataset
from recbole_kgil.data.id_matching import find_near_matches
from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.split import infer_split_order
from recbole_kgil.data.tables import SPLITS, TEST, TRAIN
from recbole_kgil.data.task import TASKS
from recbole_kgil.datasets.description import is_ordered
from recbole_kgil.options.data import DataOptions

_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True)
class Report:
    """Counts of a data set, without padding and inverse triplets.

    Attributes:
        users: Users with an event.
        items: Items that are ranked.
        interactions: Pairs with a positive event that is not withdrawn.
        seen_only: The other pairs with an event of the target type.
        triplets: Distinct triplets.
        entities: Entities that are not items.
        relations: Relations with a triplet.
        linked_items: Ranked items with an entity.
        items_with_facts: Ranked items whose entity has a triplet.
        first_time: The earliest event time, in ISO 8601 and UTC.
        last_time: The latest event time.
        warnings: Dropped rows, and signs of a mistake in the files.
        auxiliary_events: Events of the types that are evidence only.
        baskets: Distinct baskets or sessions.
        users_with_attributes: Users with an attribute, whether or not they have an event.
        items_with_vectors: Items with a vector.
    """

    users: int
    items: int
    interactions: int
    seen_only: int
    triplets: int
    entities: int
    relations: int
    linked_items: int
    items_with_facts: int
    first_time: str | None
    last_time: str | None
    warnings: list[str]
    auxiliary_events: int = 0
    baskets: int = 0
    users_with_attributes: int = 0
    items_with_vectors: int = 0

    def __str__(self) -> str:
        lines = [
            f"{self.users:,} users, {self.items:,} items, {self.interactions:,} interactions,"
            f" {self.triplets:,} triplets of {self.relations:,} relations;"
            f" {self.linked_items:,} items are linked and {self.items_with_facts:,} have triplets"
        ]
        optional_counts = {
            "non-positive pairs": self.seen_only,
            "auxiliary events": self.auxiliary_events,
            "baskets": self.baskets,
            "users with attributes": self.users_with_attributes,
            "items with vectors": self.items_with_vectors,
        }
        if present := [f"{count:,} {name}" for name, count in optional_counts.items() if count]:
            lines.append(", ".join(present))
        if self.first_time:
            lines.append(f"from {self.first_time} to {self.last_time}")
        return "\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])


def _format_iso_time(seconds: float) -> str | None:
    """Format Unix seconds. Return None for a number outside the range of dates."""
    try:
        return f"{_EPOCH + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"
    except OverflowError:
        return None


def _mark_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """Return a mask `(size,)` of `indices`, without the padding."""
    mask = np.zeros(size, bool)
    mask[indices] = True
    mask[0] = False
    return mask


def _describe_near_matches(
    ids: IdMap, is_unmatched: np.ndarray, is_unused: np.ndarray, kind: str, suffix: str
) -> list[str]:
    unmatched, unused = (ids.select(np.flatnonzero(mask)) for mask in (is_unmatched, is_unused))
    if not (matches := find_near_matches(unmatched, unused)):
        return []
    example = " and ".join(next(iter(matches.items())))
    return [
        f"{kind} ids that nearly match one in the {suffix} file: {len(matches):,} (such as"
        f" {example}; ids are text, so these are distinct)"
    ]


def _collect_split_warnings(
    events: Interactions, labels: np.ndarray, options: DataOptions
) -> list[str]:
    warnings, protocol = [], options.protocol
    task = TASKS[infer_split_order(events, labels, options)]
    if not options.repeatable and not task.predicts_future:
        keys, is_target_type = events.pair_keys, ~events.is_auxiliary
        by_split = [keys[is_target_type & (labels == label)] for label in range(len(SPLITS))]
        for early, late in combinations(range(len(SPLITS)), 2):
            if shared_count := is_member(by_split[late], by_split[early]).sum():
                action = "removes them from" if protocol == "clean" else "leaves them in"
                warnings.append(
                    f"{SPLITS[late]} pairs that are also in {SPLITS[early]}: {shared_count:,}"
                    f" (the {protocol} protocol {action} {SPLITS[early]})"
                )
    for kind, indices in ("user", events.user), ("item", events.item):
        in_train, in_test = (np.bincount(indices, labels == label) > 0 for label in (TRAIN, TEST))
        if cold_start_count := (in_test & ~in_train).sum():
            warnings.append(f"{kind}s in test but not in train: {cold_start_count:,}")
    return warnings


def _count_pairs(events: Interactions) -> tuple[int, int]:
    """Return the number of positive pairs, and of the other pairs of the target type."""
    keys = events.pair_keys
    if events.weight is None:
        return count_distinct(keys, in_place=True), 0
    positive_count = count_distinct(keys[events.compute_unordered_positive_mask()])
    return positive_count, count_distinct(keys[~events.is_auxiliary]) - positive_count


def describe_dataset(
    encoded: EncodedDataset,
    notes: list[str],
    options: DataOptions,
    conversion: dict[str, Any] | None,
) -> Report:
    """Count a data set, and collect its warnings.

    Args:
        encoded: The data set.
        notes: Warnings from reading its files.
        options: The data options.
        conversion: Its NAME.json. The relative times of ordered data are not shown as dates.
    """
    snapshot, labels = encoded
    events, knowledge, attributes = snapshot.events, snapshot.knowledge, snapshot.user_attributes
    item_entity, triplets, vectors = (
        knowledge.item_entity,
        knowledge.triplets,
        knowledge.item_vectors,
    )
    has_link = item_entity > 0
    has_vector = np.zeros_like(has_link) if vectors is None else vectors.any(axis=1)
    is_ranked = _mark_indices(events.item, len(snapshot.items))
    if options.include_new_items:
        is_ranked |= has_link | has_vector
    has_triplet = _mark_indices(triplets[:, ::2], len(knowledge.entities))
    is_attribute = has_triplet & ~_mark_indices(item_entity, len(knowledge.entities))
    is_unlinked, is_unranked = is_ranked & ~has_link, has_link & ~is_ranked
    is_isolated = is_ranked & has_link & ~has_triplet[item_entity]

    warnings = list(notes)
    if len(triplets) and is_unlinked.any():
        warnings.append(f"items with no link: {is_unlinked.sum():,} (kept, without triplets)")
        warnings += _describe_near_matches(snapshot.items, is_unlinked, is_unranked, "item", "link")
    if len(triplets) and is_isolated.any():
        warnings.append(f"linked items with no triplet: {is_isolated.sum():,} (kept)")
        isolated = _mark_indices(item_entity[is_isolated], len(knowledge.entities))
        warnings += _describe_near_matches(
            knowledge.entities, isolated, is_attribute, "entity", "kg"
        )
    if is_unranked.any():
        warnings.append(
            f"linked items with no interaction: {is_unranked.sum():,}"
            " (not ranked; --include_new_items=true adds them)"
        )
    if labels is not None:
        warnings += _collect_split_warnings(events, labels, options)
    first_time = last_time = None
    if events.time is not None and len(events) and not is_ordered(conversion):
        first_time, last_time = map(_format_iso_time, (events.time.min(), events.time.max()))
        if last_time is None:
            warnings.append("the times are too large for Unix seconds, so no dates are shown")
    positive_count, non_positive_count = _count_pairs(events)
    return Report(
        users=int(_mark_indices(events.user, len(snapshot.users)).sum()),
        items=int(is_ranked.sum()),
        interactions=positive_count,
        seen_only=non_positive_count,
        triplets=len(triplets),
        entities=int(is_attribute.sum()),
        relations=count_distinct(triplets[:, 1]),
        linked_items=int((is_ranked & has_link).sum()),
        items_with_facts=int((is_ranked & has_triplet[item_entity]).sum()),
        first_time=first_time,
        last_time=last_time,
        warnings=warnings,
        auxiliary_events=int(events.is_auxiliary.sum()),
        baskets=0 if events.basket is None else count_distinct(events.basket[events.basket != 0]),
        users_with_attributes=0 if attributes is None else count_distinct(attributes.pairs[:, 0]),
        items_with_vectors=int(has_vector.sum()),
    )
