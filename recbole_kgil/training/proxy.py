"""A cheap proxy of a graph model, for hyperparameter selection and for the reranker's folds."""

from typing import Self

import torch
from torch import Tensor, nn

from recbole_kgil import ops
from recbole_kgil.graph import InteractionGraph
from recbole_kgil.models.recipe import SampledSoftmax, ScoringSettings
from recbole_kgil.models.vectors import build_fold_in_ranker, copy_to_array
from recbole_kgil.nn.adam import Adam
from recbole_kgil.nn.negatives import count_negative_sets, sample_by_weight
from recbole_kgil.nn.spectral import compute_spectral_vectors
from recbole_kgil.nn.vectors import Vectors
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import FoldIn, VectorRanker
from recbole_kgil.training.sampling import SharedNegativeLoader

LEARNING_RATE = 0.06
BETAS = 0.6, 0.999
STEP_COUNT = 10
SCORES_PER_STEP = 1 << 20  # users x negatives, if that leaves a quarter of the model's negatives
MAX_FOLD_PAIRS = 2_000_000  # above this, the proxy of a fold trains on a sample of users


def sample_user_subgraph(
    graph: InteractionGraph, max_pairs: int, seed: int, required: Tensor | None = None
) -> tuple[InteractionGraph, Tensor]:
    """Return the graph of a seeded sample of users with about `max_pairs` pairs, and those users.

    The users, who include `required`, are renumbered in ascending order. Items keep their indices.
    """
    pairs, device = graph.by_user, graph.users.device
    if pairs.n_edges <= max_pairs:
        return graph, torch.arange(pairs.n_rows, device=device)
    random = torch.rand(pairs.n_rows, generator=torch.Generator().manual_seed(seed))
    is_sampled = (random < max_pairs / pairs.n_edges).to(device)
    is_sampled[0] = True  # the padding user
    if required is not None:
        is_sampled[required] = True
    users = is_sampled.nonzero()[:, 0]
    sampled = pairs.select_rows(users)
    subgraph = InteractionGraph(sampled.row.long(), sampled.col.long(), len(users), pairs.n_cols)
    return subgraph, users


class ProxyModel:
    """One layer over the interactions, without the KG, attention or environments.

    Args:
        graph: The pairs to train on. The proxy runs on its device.
        initial: The user (U, d) and item (I, d) embeddings that each fit starts from.
        is_sample: Whether `graph` has only a renumbered sample of the users.
    """

    def __init__(
        self, graph: InteractionGraph, initial: tuple[Tensor, Tensor], is_sample: bool = False
    ) -> None:
        self.graph, self.initial, self.is_sample = graph, initial, is_sample
        self.to_users = graph.compute_edge_weights(0.5, 0.5)
        self.to_items = graph.transpose_values(self.to_users)
        self.recipe: SampledSoftmax | None = None

    @classmethod
    def from_index(
        cls, log: InteractionLog, width: int, seed: int, device: torch.device | str = "cpu"
    ) -> Self:
        """Return a proxy of dimension `width` on the positive interactions of `log`."""
        pairs = log.by_user
        users, items = (torch.tensor(ids).to(device).long() for ids in (pairs.row, pairs.col))
        whole = InteractionGraph(users, items, pairs.n_rows, pairs.n_cols)
        graph = sample_user_subgraph(whole, MAX_FOLD_PAIRS, seed)[0]
        return cls(graph, compute_spectral_vectors(graph, width, seed), graph is not whole)

    def _encode_nodes(self) -> tuple[Tensor, Tensor]:
        users, items = self.tables
        return (
            ops.aggregate_neighbors(self.graph.by_user, self.to_users, items),
            ops.aggregate_neighbors(self.graph.by_item, self.to_items, users),
        )

    def fit(self, loader: SharedNegativeLoader, temperature: float) -> None:
        """Train on all pairs for STEP_COUNT steps, with the negative sampling of `loader`."""
        graph, user_count = self.graph, len(self.graph.active_users)
        if self.recipe is None:
            self.recipe = SampledSoftmax(graph, loader.options).to(graph.users.device)
            self.recipe.spectral_vectors = self.initial
        self.recipe.set_hyperparameters(temperature=temperature)
        self.temperature = temperature
        self.tables = [nn.Parameter(table[:, None].clone()) for table in self.initial]
        optimizer = Adam(self.tables, LEARNING_RATE, betas=BETAS)
        count = min(max(SCORES_PER_STEP // user_count, -(-loader.shape[1] // 4)), loader.shape[1])
        degree = graph.item_degree.double()
        cumulative = (degree**loader.options.negative_power * (degree > 0)).cumsum(0)
        for _ in range(STEP_COUNT):
            negatives = sample_by_weight(cumulative, (count_negative_sets(user_count), count))
            batch = graph.users, graph.items, negatives
            self.recipe(*self._encode_nodes(), batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def compute_vectors(self) -> Vectors:
        """Return the vectors of the last fit."""
        assert self.recipe is not None
        return self.recipe.compute_vectors(*self._encode_nodes())

    def build_fold_in(self) -> FoldIn:
        """Return the last fit's user vector as a function of the user's items."""
        weights = self.graph.item_degree.clamp(min=1).rsqrt()
        sources = copy_to_array(self.tables[1][:, 0])
        return FoldIn(sources, copy_to_array(weights), 0, 1 / self.temperature)

    def build_ranker(
        self, log: InteractionLog, popularity: float, use_attributes: bool
    ) -> VectorRanker:
        """Return the ranker of the last fit, on the `log` that was given to `from_index`."""
        vectors = self.compute_vectors()
        return build_fold_in_ranker(
            vectors._replace(users=vectors.users[: 1 if self.is_sample else None]),
            self.build_fold_in(),
            log,
            learned=copy_to_array(self.graph.item_degree > 0),
            settings=ScoringSettings(popularity),
            use_attributes=use_attributes,
            keeps_user_vectors=not log.task.predicts_future,
        )
