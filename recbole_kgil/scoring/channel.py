"""Feature extractors, and channels: components that both retrieve and extract features."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy import ndarray

from recbole_kgil.scoring.component import Component, Settings
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.retriever import Retriever

__all__ = [
    "CHANNELS",
    "Channel",
    "FeatureExtractor",
    "Path",
    "Settings",
    "Terms",
    "register_channel",
]


class Path(NamedTuple):
    """One term of a score, with the path from the user to the item if it has one."""

    part: str
    value: float = 0.0
    had: int | None = None  # the item in the user's history
    had_relation: int | None = None  # from that item to the entity; None if it is the entity
    entity: int | None = None  # a node index
    relation: int | None = None  # from the explained item to the entity; see `format_relation`


class Terms(NamedTuple):
    """The terms that one candidate's features are the sums of."""

    paths: list[Path]
    values: ndarray  # (paths, features)


@dataclass(frozen=True, eq=False)
class FeatureExtractor(Component, Protocol):
    """Computes features of (user, candidate) pairs. It needs `name`, `description` and `features`.

    Attributes:
        description: A noun phrase for its part of the score, to follow "from".
    """

    description: ClassVar[str]

    @property
    def part(self) -> str:
        """The name of the score's part that it contributes to."""
        return self.name

    @property
    def feature_names(self) -> list[str] | None:
        """The name of each column of `features`. None numbers them."""
        return None

    @property
    def item_embeddings(self) -> ndarray | None:
        """(items, d) unit or zero rows that item-to-item similarity should use too."""
        return None

    def features(self, profile: Any, candidates: Csr) -> ndarray:
        """Return (candidates, features): positive for the item, negative against it, else 0."""

    def explain(self, profile: Any, item: int) -> Terms:
        """Return the terms of one user's features for `item`. The default is a single term."""
        values = self.features(profile, Csr.from_columns(np.array([item]), self.log.n_items))
        return Terms([Path(self.part)], values)

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        """Return one sentence for `path`, or None if no true sentence can be given."""
        if path.had is None:
            return f"From {self.description}"
        return f"Because you chose {self.get_name(path.had)}"

    def get_name(self, node: int) -> str:
        """Return the display name of an item or entity."""
        return self.log.data.knowledge.get_node_name(node)

    def by_history_item(self, items: ndarray, values: ndarray) -> Terms:
        """Return terms with one path for each of the history's `items`."""
        return Terms([Path(self.part, had=had) for had in items.tolist()], values)


@dataclass(frozen=True, eq=False)
class Channel(FeatureExtractor, Retriever, Protocol):
    """A source of evidence: a feature extractor that may also retrieve candidates."""


ChannelType = TypeVar("ChannelType", bound=Channel)
CHANNELS: dict[str, type[Channel]] = {}


def register_channel(channel: type[ChannelType]) -> type[ChannelType]:
    """Make KGILPlus use a channel wherever it applies, and return it.

    A run that uses it loads only where it is registered too.
    """
    CHANNELS[channel.name] = channel
    return channel
