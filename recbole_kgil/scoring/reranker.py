"""The reranker protocol, and the data that a reranker is given."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

from numpy import ndarray

from recbole_kgil.data.task import Task
from recbole_kgil.options.types import Options
from recbole_kgil.scoring.component import Settings
from recbole_kgil.scoring.csr import Csr


class Candidates(NamedTuple):
    """The retrieved items of a batch of users, with their features."""

    pairs: Csr  # users -> items, with sorted columns
    base: ndarray  # (candidates,): the embedding's score, with the popularity offset
    context: ndarray  # (candidates, any): features that need no channel. Column 0 is the cosine
    features: ndarray  # (candidates, features): the channels' columns, concatenated


class LabelledCandidates(NamedTuple):
    """A block of training examples. A user has either no candidates or at least one target."""

    candidates: Candidates
    labels: ndarray  # (candidates,): 1 / the user's number of targets for a target, else 0


class TrainingSetup(NamedTuple):
    """What a reranker is told besides its examples."""

    feature_names: list[str]  # "channel.feature" for each column of `Candidates.features`
    feature_scales: ndarray  # (features,): 1 / the median magnitude of the non-zero values
    settings: Settings  # the values of the reranker's `Options`
    task: Task
    max_steps: int  # the option combiner_steps
    seed: int
    device: str


@dataclass(frozen=True, eq=False)
class Reranker(Protocol):
    """Scores candidates as base + prior + the sum of one contribution for each feature.

    A subclass is a frozen dataclass whose fields are its learned parameters: arrays, lists of
    arrays and plain values. They are stored with the run.
    """

    name: ClassVar[str]
    Options: ClassVar[type[Options]] = Options

    @classmethod
    def fit(cls, examples: Iterable[LabelledCandidates], setup: TrainingSetup) -> Self:
        """Learn from at least one block of examples, which can be iterated once."""

    def compute_contributions(self, candidates: Candidates) -> tuple[ndarray, ndarray]:
        """Return the prior (candidates,) and the contributions (candidates, features)."""


RerankerType = TypeVar("RerankerType", bound=Reranker)
RERANKERS: dict[str, type[Reranker]] = {}


def register_reranker(reranker: type[RerankerType]) -> type[RerankerType]:
    """Make a reranker available to the option `reranker`, and return it.

    A run that uses it loads only where it is registered too.
    """
    RERANKERS[reranker.name] = reranker
    return reranker
