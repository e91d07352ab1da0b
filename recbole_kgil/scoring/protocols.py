"""The protocols of rankers: the first-stage models that score every item."""

from typing import ClassVar, Protocol, Self, runtime_checkable

from numpy import ndarray

from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog


class Ranker(Protocol):
    """Scores every item. It is a frozen dataclass, whose fields are all that is stored of it."""

    kind: ClassVar[str]  # its name in a stored scorer

    @property
    def supports_incremental_update(self) -> bool:
        """Whether it can use events that it was not trained on."""
        return False

    @property
    def supports_cold_start_users(self) -> bool:
        """If false, a user without positive interactions gets the most popular items."""
        return False

    def compute_scores(self, histories: Histories) -> ndarray:
        """Return a new float32 array (rows, items).

        Extra columns at its end are ignored, and items without a column are never recommended.
        """

    def update_from_log(self, log: InteractionLog) -> Self:
        """Return the ranker for a later log."""
        return self


class TopItemSearch(Protocol):
    """Finds each user's top items among fixed ones, without computing a dense score matrix."""

    def __call__(self, histories: Histories, count: int) -> tuple[Csr, ndarray]:
        """Return exact scores of about `count` items, and a bound on the other, included items."""


@runtime_checkable
class SupportsSearch(Protocol):
    """A ranker with a faster way to its top items than `compute_scores`."""

    def create_top_item_search(self, offered: ndarray) -> TopItemSearch:
        """Return a search among the items that the mask `offered` selects."""


@runtime_checkable
class TorchRanker(Protocol):
    """A ranker that calls PyTorch, which has its own threads and needs its own memory."""

    @property
    def scores_per_block(self) -> int: ...
