"""Optional capabilities of a model, beyond RecBole's own contract."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from recbole_kgil.graph import Adjacency
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.scorer import Scorer


@runtime_checkable
class SupportsPretraining(Protocol):
    """A model whose initial weights are computed from the data."""

    def pretrain(self) -> None:
        """Set the initial weights. It is not called when stored weights are loaded."""


@runtime_checkable
class SupportsPhases(Protocol):
    """A model that defines its own epoch."""

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        """Yield an epoch's phases: batches, each with the function that returns named losses."""


@runtime_checkable
class SupportsRanker(Protocol):
    """A model that is served from arrays. Any other model is served by its PyTorch module."""

    def build_ranker(self, log: InteractionLog) -> Ranker:
        """Return the ranker, given the `log` of the rows that the model was built on."""


@runtime_checkable
class SupportsAttention(Protocol):
    """A model that can be explained and audited by its attention weights."""

    def compute_triplet_attention_weights(self) -> tuple[Adjacency, Tensor]:
        """Return the edges of a `KnowledgeGraph` that starts with the data's triplets, and their
        weights.
        """

    def compute_history_attention(self) -> Tensor:
        """Return a weight for each training pair, sorted by user and then by item."""


@runtime_checkable
class SupportsTripletRelevance(Protocol):
    """A model that can be audited by the relevance of triplets."""

    def get_triplet_relevance(self) -> Tensor | None:
        """Return a value from 0 to 1 for each triplet, or None if the options compute none."""


@runtime_checkable
class SupportsAttachedScorer(Protocol):
    """A model whose `predict` needs the result of stages that follow its last epoch."""

    def attach_scorer(self, scorer: Scorer) -> None:
        """Make `predict` and `full_sort_predict` use `scorer`."""
