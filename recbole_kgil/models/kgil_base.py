"""KGIL's parameters, graphs and initialization. The equations are in `models/kgil.py`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from recbole.config import Config
from recbole.data.dataset import KnowledgeBasedDataset
from recbole.model.abstract_recommender import KnowledgeRecommender
from recbole.utils import InputType
from torch import Tensor, nn

from recbole_kgil import ops
from recbole_kgil.graph import KnowledgeGraph
from recbole_kgil.models.attached import ScorerBackedModel
from recbole_kgil.models.graphs import build_interaction_graph, build_knowledge_graph
from recbole_kgil.models.recipe import BPRLoss, SampledSoftmax, build_recipe
from recbole_kgil.nn.attention import (
    InteractionAttention,
    KnowledgeAttention,
    compute_relation_trust,
    compute_relevance_attention,
)
from recbole_kgil.nn.generators import BalancedGenerators, Generators
from recbole_kgil.nn.losses import InvarianceLoss
from recbole_kgil.nn.spectral import compute_spectral_vectors, impute_zero_rows
from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.recbole.config import get_options, is_restoring
from recbole_kgil.recbole.dataset import to_kg_dataset
from recbole_kgil.relevance import compute_triplet_relevance
from recbole_kgil.resources import get_device_memory

STEP_MEMORY_SHARE = 1 / 3  # of the device's memory, unless `step_memory` is set


class MessageGraph(NamedTuple):
    """The part of the knowledge graph that carries messages.

    Attributes:
        kg: The whole graph, or what `max_neighbors` leaves of it.
        edge_index: (edges,) each edge's index in the whole graph.
        triplet_index: (triplets,) each triplet's index in the whole graph.
        weights: (edges, 1) the factors of the attention that training does not change.
    """

    kg: KnowledgeGraph
    edge_index: Tensor
    triplet_index: Tensor
    weights: Tensor


class KGILBase(ScorerBackedModel, KnowledgeRecommender):
    """The state of `KGIL`. With U users, I items, N entities, M environments and width d:

    Attributes:
        options: The run's typed options.
        graph: The training interactions.
        kg: The whole knowledge graph, if `options.use_kg`.
        users: (U, d) embeddings.
        entities: (N, d) embeddings, of which the first I are the items'.
        relations: (2 * relations, d) embeddings; inverse relations follow the others.
        recipe: The ranking loss, and the score that it defines.
        to_users: (pairs, 1) eq. 11's factor on `graph.by_user`, before attention.
        to_items: (pairs, 1) eq. 11's factor on `graph.by_item`.
        triplet_scores: (triplets, M) eq. 1 as of the last generator update.
        triplet_relevance: (triplets,) if `options.has_relevance`.
    """

    input_type = InputType.PAIRWISE
    triplet_scores: Tensor
    triplet_relevance: Tensor
    generators: BalancedGenerators | Generators
    recipe: BPRLoss | SampledSoftmax

    def __init__(self, config: Config, dataset: KnowledgeBasedDataset) -> None:
        options = get_options(config)
        assert isinstance(options, KGILOptions)
        dataset = to_kg_dataset(config, dataset)
        super().__init__(config, dataset)
        if not len(dataset.kg_feat):
            options = options.model_copy(update={"use_kg": False})
        self.options, width = options, options.embedding_size
        self.graph = graph = build_interaction_graph(dataset, self.device)
        self.recipe = build_recipe(options, graph)
        self.users = nn.Parameter(torch.zeros(self.n_users, width))
        entity_count = self.n_entities if options.use_kg else self.n_items
        self.entities = nn.Parameter(torch.zeros(entity_count, width))
        self.interaction_attention = InteractionAttention(width)
        powers = ((1, 0), (0, 1)) if options.normalization == "paper" else ((-0.5, 0.5), (0.5, 0.5))
        self.to_users = graph.compute_edge_weights(*powers[0])
        self.to_items = graph.transpose_values(graph.compute_edge_weights(*powers[1]))
        if options.use_kg:
            self.kg = build_knowledge_graph(dataset, self.device)
            self.relations = nn.Parameter(torch.ones(2 * self.n_relations, width))
            if options.kg_attention == "paper":
                self.kg_attention = KnowledgeAttention(width)
        if options.has_relevance:
            self.register_buffer("triplet_relevance", torch.ones(len(self.kg.triplets)))
        if options.has_environments:
            self._add_environments()
        self.to(self.device)
        self.envs_per_block = self._compute_envs_per_block()
        if not is_restoring(config):
            self._initialize_parameters()

    def _add_environments(self) -> None:
        options, width = self.options, self.options.embedding_size
        self.kg_invariance = InvarianceLoss(width, options.inv_temperature)
        self.interaction_invariance = InvarianceLoss(width, options.inv_temperature)
        if options.generators == "paper":
            self.generators = Generators(options.n_envs, self.n_relations, width)
        else:
            self.generators = BalancedGenerators(options.n_envs, width)
        self.register_buffer("triplet_scores", torch.zeros(len(self.kg.triplets), options.n_envs))

    def _compute_envs_per_block(self) -> int:
        options = self.options
        gigabytes = options.step_memory or STEP_MEMORY_SHARE * get_device_memory(self.device) / 1e9
        row_count = options.n_layers * (len(self.entities) + 2 * self.n_items + self.n_users)
        row_count += options.extra_kg_layers * len(self.entities)
        return max(int(gigabytes * 1e9 / (4 * options.embedding_size * row_count)), 1)

    @torch.no_grad()
    def _initialize_parameters(self) -> None:
        options = self.options
        if isinstance(self.recipe, SampledSoftmax):
            users, items = self.recipe.spectral_vectors
        elif options.initializer == "spectral" or options.has_relevance:
            users, items = compute_spectral_vectors(self.graph, self.users.shape[1], options.seed)
        if options.has_relevance:
            relevance = compute_triplet_relevance(self.kg, items, self.graph.item_degree, options)
            self.triplet_relevance.copy_(relevance)
        if options.initializer == "spectral":
            self.users.copy_(users)
            self.entities[: self.n_items] = items
            if options.use_kg:
                self.entities.copy_(impute_zero_rows(self.kg.edges, self.entities))
        else:
            for table in self.users, self.entities, *([self.relations] if options.use_kg else []):
                nn.init.xavier_uniform_(table)

    @property
    def learns_generators(self) -> bool:
        return self.options.has_environments and self.options.use_generators

    def get_model_parameters(self) -> Iterator[nn.Parameter]:
        """Return the parameters of eq. 15, which are all but the generators'."""
        return (p for name, p in self.named_parameters() if not name.startswith("generators."))

    @cached_property
    def message_graph(self) -> MessageGraph:
        """The pruned knowledge graph. It depends on `triplet_relevance`, a stored buffer."""
        options, kg, device = self.options, self.kg, self.entities.device
        if options.use_kg_attention and options.kg_attention == "relevance":
            weights = compute_relevance_attention(kg, self.triplet_relevance)
        else:
            weights = torch.ones(kg.edges.n_edges, 1, device=device)
        edge_index = torch.arange(kg.edges.n_edges, device=device)
        triplet_index = torch.arange(len(kg.triplets), device=device)
        if options.max_neighbors is not None:
            kept, estimates = kg.sample_edges(weights[:, 0], options.max_neighbors)
            kept = kg.drop_unreachable_edges(kept, options.n_layers + options.extra_kg_layers)
            if len(kept):
                kg, triplet_index = kg.select_edges(kept)
                edge_index, weights = kept, estimates[kept, None]
        if options.use_kg_attention and options.kg_attention == "paper":
            weights = torch.ones_like(weights)
        else:
            weights = weights / ops.gather_row_values(kg.edges, ops.sum_rows(kg.edges, weights))
        if options.use_relation_trust:
            weights = weights * compute_relation_trust(self.kg, self.triplet_relevance)[edge_index]
        return MessageGraph(kg, edge_index, triplet_index, weights)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        relevance = state.get(prefix + "triplet_relevance")
        if self.options.has_relevance and not (
            relevance is not None and torch.equal(relevance.cpu(), self.triplet_relevance.cpu())
        ):
            self.__dict__.pop("message_graph", None)
        super()._load_from_state_dict(state, prefix, *args)

    def get_triplet_relevance(self) -> Tensor | None:
        """Return the relevance of each triplet, if the options use it."""
        return self.triplet_relevance if self.options.has_relevance else None
