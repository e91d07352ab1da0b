"""Segments of an evaluation: by a user attribute, by an item attribute, or by user activity."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.scoring.csr import Csr

ACTIVITY = "activity"
NO_VALUE = "(none)"
MAX_SEGMENTS = 50
_ACTIVITY_BOUNDS = [-1, 0, 4, 19, 99, np.inf]
_ACTIVITY_LABELS = ["0 events", "1-4 events", "5-19 events", "20-99 events", "100+ events"]

logger = logging.getLogger(__name__)


class Segments(NamedTuple):
    """The segments of each target. One with several attribute values is in several segments."""

    target_keys: np.ndarray  # (targets,): the user or the item of each target
    labels: pd.Series  # segment names, indexed by key; a key may repeat
    user_labels: np.ndarray | None  # (users,); None for an item attribute

    def iterate_masks(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the target mask of the `MAX_SEGMENTS` largest segments."""
        sizes = self.labels.loc[self.target_keys].value_counts(sort=False)
        sizes = sizes[sizes > 0].sort_index()
        if len(sizes) > MAX_SEGMENTS:
            logger.warning(
                "by has %d segments: reporting the %d largest.", len(sizes), MAX_SEGMENTS
            )
            sizes = sizes.nlargest(MAX_SEGMENTS)
        for name in sizes.index:
            yield name, np.isin(self.target_keys, self.labels.index[self.labels == name])


def _list_user_values(data: Snapshot) -> pd.DataFrame:
    """Return the columns `attribute` and `value`, indexed by user."""
    if data.user_attributes is None:
        return pd.DataFrame(columns=["attribute", "value"])
    texts, (user, value) = data.user_attributes.values, data.user_attributes.pairs.T
    parts = pd.DataFrame(
        [text.partition("=")[::2] for text in texts], columns=["attribute", "value"]
    )
    return parts.iloc[value].set_index(user)


def _list_item_values(data: Snapshot, relation: str) -> pd.Series:
    """Return the names of the tails of `relation`, indexed by item."""
    knowledge = data.knowledge
    triplets = knowledge.triplets[
        knowledge.triplets[:, 1] == knowledge.relations.to_index([relation])
    ]
    tails = pd.Series(knowledge.entities.take(triplets[:, 2]), triplets[:, 0], name="tail")
    linked = pd.DataFrame({"entity": knowledge.item_entity}).join(tails, on="entity", how="inner")
    return linked["tail"].map(lambda tail: knowledge.entity_names.get(tail, tail))


def _restrict_labels(labels: pd.Series, keys: np.ndarray) -> pd.Series:
    """Return the distinct labels of `keys`, with `NO_VALUE` for a key that has none."""
    joined = pd.DataFrame({"key": np.unique(keys)}).join(labels.rename("label"), on="key")
    return joined.drop_duplicates().set_index("key")["label"].astype(object).fillna(NO_VALUE)


def build_segments(
    by: str, data: Snapshot, users: np.ndarray, history_counts: np.ndarray, targets: Csr
) -> Segments:
    """Assign each target to the segments of the attribute `by`.

    Args:
        by: A user attribute, else a relation of the items, else `activity`; in any letter case.
        data: The run's data.
        users: The evaluated users (users,), ascending.
        history_counts: Their numbers of stored events (users,).
        targets: Their targets (users, items).

    Raises:
        OptionError: The run has no attribute `by`.
    """
    user_values = _list_user_values(data)
    user_attributes, relations = (
        list(user_values["attribute"].unique()),
        data.knowledge.relations[1:],
    )
    known = [*user_attributes, *relations, ACTIVITY]
    name = by if by in known else next((n for n in known if n.lower() == by.lower()), None)
    if name is None:
        hint = suggest_name(by, known) or f" It has: {', '.join(known):.300}."
        raise OptionError(f"by={by:.80}: the run has no such user or item attribute.{hint}")
    if name in user_attributes:
        labels = _restrict_labels(user_values.loc[user_values["attribute"] == name, "value"], users)
        user_labels = labels.groupby(level=0).agg("|".join).to_numpy()
    elif name in relations:
        labels = _restrict_labels(_list_item_values(data, name), targets.col)
        return Segments(targets.col, labels, None)
    else:
        labels = pd.cut(pd.Series(history_counts, users), _ACTIVITY_BOUNDS, labels=_ACTIVITY_LABELS)
        user_labels = labels.to_numpy(object)
    return Segments(users[targets.row], labels, user_labels)
