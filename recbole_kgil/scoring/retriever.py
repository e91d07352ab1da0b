"""Candidate generation: the retriever protocol, and retrieval by the embedding."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

from numpy import ndarray

from recbole_kgil.options.types import define_option
from recbole_kgil.scoring.component import Component, ComponentOptions
from recbole_kgil.scoring.dense import InnerProductSearch
from recbole_kgil.scoring.histories import Histories

MAX_SEARCHED_ITEMS = 1 << 16  # rarer items are left to the other retrievers


@dataclass(frozen=True, eq=False)
class Retriever(Component, Protocol):
    """Selects the items that are reranked for each user."""

    def candidates(self, profile: Any, size: int) -> list[ndarray]:
        """Return lists of about `size` item indices: each (users, any), padded with 0."""
        return []


RetrieverType = TypeVar("RetrieverType", bound=Retriever)
RETRIEVERS: dict[str, type[Retriever]] = {}


def register_retriever(retriever: type[RetrieverType]) -> type[RetrieverType]:
    """Make a retriever available to the option `retrievers`, and return it.

    A run that uses it loads only where it is registered too.
    """
    RETRIEVERS[retriever.name] = retriever
    return retriever


@register_retriever
@dataclass(frozen=True, eq=False)
class EmbeddingRetriever(Retriever):
    """Exact inner-product search. New items are searched apart, since they would rarely win."""

    name: ClassVar[str] = "embedding"

    class Options(ComponentOptions):
        max_items: int = define_option(
            MAX_SEARCHED_ITEMS, "search only this many of the most popular items", ge=1
        )

    @cached_property
    def _searches(self) -> list[tuple[InnerProductSearch, float]]:
        groups = [(self.log.warm_items, 1.0)]
        if self.embedding.use_attributes and self.log.new_items.any():
            groups.append((self.log.new_items, 0.5))
        return [
            (self.embedding.build_search(items, self.settings["max_items"]), share)
            for items, share in groups
        ]

    def candidates(self, profile: Histories, size: int) -> list[ndarray]:
        users = self.embedding.compute_user_vectors(profile)
        return [
            search(users, profile.non_candidates, max(int(size * share), 1))[1]
            for search, share in self._searches
        ]
