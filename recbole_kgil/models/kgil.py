"""KGIL: Knowledge Graph Invariant Learning. Each of the paper's equations is one method."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor
from torch.nn.functional import leaky_relu
from torch.utils.checkpoint import checkpoint

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency
from recbole_kgil.models.kgil_base import KGILBase
from recbole_kgil.models.recipe import SampledSoftmax
from recbole_kgil.models.vectors import build_fold_in_ranker, copy_to_array
from recbole_kgil.nn.generators import sample_gumbel_masks
from recbole_kgil.nn.vectors import Vectors
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import FoldIn, VectorRanker

_FOLD_IN_EQUATIONS = "compute_interaction_attention", "aggregate_interactions", "sum_layers"


class Encoding(NamedTuple):
    """The nodes' vectors in M environments."""

    users: Tensor  # (U, M or 1, d): eq. 12
    items: Tensor  # (I, M, d): eq. 12
    knowledge: list[Tensor]  # the items in the KG's layers 0 to L, each (I, M or 1, d)


class PropagationInputs(NamedTuple):
    """What is computed once for all environments."""

    entities: Tensor  # (N, 1, d)
    items: Tensor  # (I, 1, d)
    to_users: Tensor  # (pairs, 1): eq. 10, times eq. 11's factor
    to_heads: Tensor | None  # (edges, M): eq. 5, times eq. 2's masks


def _average_environments(table: Tensor) -> Tensor:
    return table if table.shape[1] == 1 else table.sum(1, keepdim=True) / table.shape[1]


class KGIL(KGILBase):
    """The paper's model, as a RecBole knowledge recommender. `KGILTrainer` trains it.

    A subclass replaces an equation by overriding its method. Node tables are (nodes, M, d), and
    edge values (edges, M). A tensor that all environments share has 1 in place of M.

    Example:
        >>> model = KGIL(config, train.dataset).to(config["device"])
        >>> KGILTrainer(config, model).fit(train, valid)
    """

    TRAINER_NAME = "KGILTrainer"
    KEEPS_UNTRAINED_ITEMS = True  # otherwise their vectors are imputed from their attributes
    step_index = 0  # of the current training step; the trainer sets it

    def _initialize_parameters(self) -> None:
        super()._initialize_parameters()
        self.refresh_triplet_scores()

    def score_triplets(self, triplets: Tensor, entities: Tensor, relations: Tensor) -> Tensor:
        """Return eq. 1's logits (T, M) for triplets (T, 3), entities (N, d), relations (R, d)."""
        return self.generators(triplets, entities, relations)

    def sample_masks(self, scores: Tensor) -> Tensor:
        """Return eq. 2's masks (T, M) for `scores` (T, M). They have noise only in training."""
        masks = sample_gumbel_masks(scores, self.options.mask_temperature, noisy=self.training)
        return 2 * masks if self.options.generators == "balanced" else masks  # of mean 1

    def compute_triplet_attention(self, edges: Adjacency, entities: Tensor) -> Tensor:
        """Return eq. 3 to 5: a weight (edges, 1) for the KG's `edges`, given entities (N, 1, d)."""
        weights = self.message_graph.weights
        if self.options.use_kg_attention and self.options.kg_attention == "paper":
            return self.kg_attention(edges, entities, self.relations) * weights
        return weights

    def aggregate_knowledge(self, edges: Adjacency, weights: Tensor, entities: Tensor) -> Tensor:
        """Return one layer of eq. 6, (edges.n_rows, M, d).

        Args:
            edges: Heads to tails. In the last layer, only the items are heads.
            weights: (edges, M) attention times masks.
            entities: (N, M or 1, d) the previous layer.
        """
        if self.options.normalization == "paper":
            weights = weights / ops.gather_row_values(edges, edges.degree[:, None].float())
        return ops.aggregate_neighbors(edges, weights, entities, self.relations)

    def sum_knowledge_layers(self, layers: Sequence[Tensor]) -> Tensor:
        """Return eq. 7, (n, M, d), for n entities' KG layers 0 to L, each (n, M or 1, d)."""
        return reduce(torch.add, layers)

    def compute_kg_invariance(self, items: Tensor) -> Tensor:
        """Return eq. 8 and 9, (M,), for eq. 7 of a sample of items (n, M, d)."""
        return self.kg_invariance(items)

    def compute_interaction_attention(self, users: Tensor, items: Tensor) -> Tensor:
        """Return eq. 10, (pairs, 1) on `graph.by_user`, for users (U, 1, d) and items (I, 1, d)."""
        pairs = self.graph.by_user
        if self.options.use_interaction_attention:
            return self.interaction_attention(pairs, users, items)
        return ops.gather_row_values(pairs, 1 / self.graph.user_degree[:, None])

    def aggregate_interactions(
        self, users: Tensor, items: Tensor, weights: Tensor, knowledge: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return one layer of eq. 11: the next users and items.

        Args:
            users: (U, M or 1, d) the previous layer.
            items: (I, M or 1, d) the previous layer.
            weights: (pairs, 1) eq. 10 times `to_users`.
            knowledge: (I, M, d) the items in the KG's layer, or None without a KG.
        """
        next_users = ops.aggregate_neighbors(self.graph.by_user, weights, items)
        next_items = ops.aggregate_neighbors(self.graph.by_item, self.to_items, users)
        if knowledge is not None:
            next_items = torch.add(next_items, knowledge, alpha=self.options.kg_weight)
        return next_users, next_items

    def sum_layers(self, layers: Sequence[Tensor]) -> Tensor:
        """Return eq. 12 for the users' or the items' layers 0 to L, each (n, M or 1, d)."""
        return reduce(torch.add, layers if self.options.sum_layer_zero else layers[1:])

    def compute_interaction_invariance(self, nodes: Tensor) -> Tensor:
        """Return eq. 13, (M,), for eq. 12 of a sample of users and items (n, M, d)."""
        return self.interaction_invariance(nodes)

    def compute_ranking_loss(
        self, users: Tensor, items: Tensor, batch: tuple[Tensor, ...]
    ) -> Tensor:
        """Return eq. 14, (M,), for users (U, M, d), items (I, M, d) and a batch.

        The batch is user ids (B,), item ids (B,) and negatives: (B,) under `loss=bpr`, and shared
        sets (G, K) under `loss=softmax`. M is 1 under `rank_on=mean`.
        """
        return self.recipe(users, items, batch)

    def combine_losses(
        self, ranking: Tensor, kg_invariance: Tensor, interaction_invariance: Tensor
    ) -> dict[str, Tensor]:
        """Return eq. 15 as named scalar terms, given each loss for each environment."""
        options, invariance = self.options, kg_invariance + interaction_invariance
        return {
            "ranking": ranking.mean(),
            "kg_invariance": options.inv_weight * kg_invariance.mean(),
            "interaction_invariance": options.inv_weight * interaction_invariance.mean(),
            "variance": options.var_weight * invariance.var(correction=0),
        }

    def compute_generator_objective(self, invariance: Tensor) -> Tensor:
        """Return eq. 16, which the generators maximize, for the invariance losses' sum (M,)."""
        return invariance.var(correction=0)

    def _compute_triplet_scores(self) -> Tensor:
        entities, relations = self.entities.detach(), self.relations[: self.n_relations].detach()
        return self.score_triplets(self.message_graph.kg.triplets, entities, relations)

    @torch.no_grad()
    def refresh_triplet_scores(self) -> None:
        """Store the generators' current scores, which the masks of later steps use."""
        if self.learns_generators:
            index = self.message_graph.triplet_index
            self.triplet_scores.index_copy_(0, index, self._compute_triplet_scores())

    def _build_inputs(
        self, scores: Tensor | None = None, merge_envs: bool = False
    ) -> PropagationInputs:
        entities = ops.accept_sparse_gradients(self.entities[:, None])
        items = ops.accept_sparse_gradients(ops.select_rows(entities, self.n_items))
        to_heads = None
        if self.options.use_kg:
            kg = self.message_graph.kg
            to_heads = self.compute_triplet_attention(kg.edges, entities)
            if self.options.has_environments:
                if scores is None:
                    scores = self.triplet_scores.index_select(0, self.message_graph.triplet_index)
                masks = self.sample_masks(scores)
                if merge_envs:
                    masks = masks @ masks.new_full((masks.shape[1], 1), 1 / masks.shape[1])
                to_heads = to_heads * ops.gather_column_values(kg.edge_to_triplet, masks)
        to_users = self.compute_interaction_attention(self.users[:, None], items) * self.to_users
        return PropagationInputs(entities, items, to_users, to_heads)

    def _propagate_knowledge(self, entities: Tensor, weights: Tensor) -> list[Tensor]:
        """Return the KG's layers from 1. The last has only the items' rows."""
        kg, layers = self.message_graph.kg, [entities]
        for _ in range(self.options.n_layers + self.options.extra_kg_layers - 1):
            layer = self.aggregate_knowledge(kg.edges, weights, layers[-1])
            layers.append(ops.accept_sparse_gradients(layer))
        last = self.aggregate_knowledge(kg.item_edges, weights[: kg.item_edges.n_edges], layers[-1])
        return [*layers[1:], last]

    def _propagate_layers(
        self, inputs: PropagationInputs, layer_count: int
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Return the layers from 0 of the users, of the items, and of the items in the KG."""
        users, items, knowledge = [self.users[:, None]], [inputs.items], [inputs.items]
        if inputs.to_heads is not None and layer_count:
            for layer in self._propagate_knowledge(inputs.entities, inputs.to_heads):
                rows = layer if len(layer) == self.n_items else ops.select_rows(layer, self.n_items)
                knowledge.append(ops.accept_sparse_gradients(rows))
        for number in range(1, layer_count + 1):
            stop = None if number == self.options.n_layers else number + 1  # extra_kg_layers
            term = reduce(torch.add, knowledge[number:stop]) if len(knowledge) > 1 else None
            layer_users, layer_items = self.aggregate_interactions(
                users[-1], items[-1], inputs.to_users, term
            )
            users.append(layer_users)
            items.append(layer_items)
        return users, items, knowledge

    def _encode_nodes(self, inputs: PropagationInputs) -> Encoding:
        users, items, knowledge = self._propagate_layers(inputs, self.options.n_layers)
        sums = (ops.accept_sparse_gradients(self.sum_layers(side)) for side in (users, items))
        return Encoding(next(sums), next(sums), knowledge)

    def _map_environments(
        self, read: Callable[[Encoding], tuple[Tensor, ...]], scores: Tensor | None = None
    ) -> Sequence[Tensor]:
        """Return what `read` takes from the encodings, concatenated along dimension 1.

        If the environments do not fit in `step_memory` together, each block of them is freed once
        read, and recomputed in the backward pass.
        """
        inputs = self._build_inputs(scores)
        if inputs.to_heads is None or self.envs_per_block >= self.options.n_envs:
            return read(self._encode_nodes(inputs))

        def read_block(to_heads: Tensor) -> tuple[Tensor, ...]:
            return read(self._encode_nodes(inputs._replace(to_heads=to_heads.contiguous())))

        weights = inputs.to_heads.split(self.envs_per_block, 1)
        blocks = [checkpoint(read_block, weight, use_reentrant=False) for weight in weights]
        return [torch.cat(parts, 1) for parts in zip(*blocks, strict=True)]

    def sample_nodes(self) -> tuple[Tensor, Tensor]:
        """Return the items and the users of one invariance loss."""
        size = self.options.inv_sample_size
        item, user = (
            ids.index_select(0, torch.randperm(len(ids), device=ids.device)[:size])
            for ids in (self.graph.active_items, self.graph.active_users)
        )
        return item, user

    def _gather_nodes(self, encoding: Encoding, item: Tensor, user: Tensor) -> tuple[Tensor, ...]:
        """Return eq. 7 of the given items, and eq. 12 of the given users and items."""
        layers = [ops.select_rows(layer, item) for layer in encoding.knowledge]
        items, users = ops.select_rows(encoding.items, item), ops.select_rows(encoding.users, user)
        nodes = torch.cat([users.expand(-1, items.shape[1], -1), items])
        return self.sum_knowledge_layers(layers), nodes

    def _compute_invariance_losses(self, items: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        return self.compute_kg_invariance(items), self.compute_interaction_invariance(nodes)

    def named_losses(self, interaction: Interaction) -> dict[str, Tensor]:
        """Return the weighted terms of eq. 15 for a training batch.

        The masks come from `triplet_scores`, so the generators get no gradient. Between every
        `inv_interval` steps there is only the ranking loss, under the environments' mean mask.
        """
        options, batch = self.options, self.unpack_batch(interaction)
        if not options.has_environments or self.step_index % options.inv_interval:
            users, items, _ = self._encode_nodes(self._build_inputs(merge_envs=True))
            return {"ranking": self.compute_ranking_loss(users, items, batch).mean()}
        sample = cache(self.sample_nodes)

        def read_losses(encoding: Encoding) -> tuple[Tensor, ...]:
            users = encoding.users.expand(-1, encoding.items.shape[1], -1)
            ranking = self.compute_ranking_loss(users, encoding.items, batch)[None]
            return ranking, *self._gather_nodes(encoding, *sample())

        def read_tables(encoding: Encoding) -> tuple[Tensor, ...]:
            return *self._compute_mean_terms(encoding), *self._gather_nodes(encoding, *sample())

        if options.rank_on == "each":
            ranking, *sampled = self._map_environments(read_losses)
        else:
            users, items, *sampled = self._map_environments(read_tables)
            users, items = _average_environments(users), _average_environments(items)
            ranking = self.compute_ranking_loss(users, items, batch)
        return self.combine_losses(ranking, *self._compute_invariance_losses(*sampled))

    def _compute_mean_terms(self, encoding: Encoding) -> tuple[Tensor, ...]:
        """Return a block's users and items (n, 1, d), whose mean over blocks is that over M."""
        env_count, tables = self.options.n_envs, map(_average_environments, encoding[:2])
        if not self.options.has_environments or self.envs_per_block >= env_count:
            return tuple(tables)
        block_count = -(-env_count // self.envs_per_block)
        return tuple(
            table * (encoding.items.shape[1] * block_count / env_count) for table in tables
        )

    def evaluate_generators(self) -> Tensor:
        """Return eq. 16 on a sample of nodes, with a gradient for the generators."""
        sample = cache(self.sample_nodes)
        sampled = self._map_environments(
            lambda encoding: self._gather_nodes(encoding, *sample()), self._compute_triplet_scores()
        )
        kg_invariance, interaction_invariance = self._compute_invariance_losses(*sampled)
        return self.compute_generator_objective(kg_invariance + interaction_invariance)

    def compute_vectors(self) -> Vectors:
        """Return the mean of the environments' vectors, as in the paper's section 3.3.3."""
        return self.recipe.compute_vectors(*self._map_environments(self._compute_mean_terms))

    def compute_triplet_attention_weights(self) -> tuple[Adjacency, Tensor]:
        """Return the whole KG's edges and their attention, which is 0 for a pruned edge."""
        graph = self.message_graph
        weights = self.compute_triplet_attention(graph.kg.edges, self.entities[:, None])[:, 0]
        whole = weights.new_zeros(self.kg.edges.n_edges)
        return self.kg.edges, whole.index_copy_(0, graph.edge_index, weights)

    def compute_history_attention(self) -> Tensor:
        """Return eq. 10 for each training pair, by user and then by item."""
        tables = self.users[:, None], self.entities[: self.n_items, None]
        return self.compute_interaction_attention(*tables)[:, 0]

    @torch.no_grad()
    def compute_entity_vectors(self) -> Tensor:
        """Return eq. 7 without masks for every entity: (N, d)"""
        edges, layers = self.message_graph.kg.edges, [self.entities[:, None]]
        weights = self.compute_triplet_attention(edges, layers[0])
        for _ in range(self.options.n_layers + self.options.extra_kg_layers):
            layers.append(self.aggregate_knowledge(edges, weights, layers[-1]))
        return self.sum_knowledge_layers(layers)[:, 0]

    @property
    def has_exact_fold_in(self) -> bool:
        """False for a subclass that overrides eq. 10, 11 or 12, but not `build_fold_in`."""
        inherited = {
            name: getattr(type(self), name) is getattr(KGIL, name)
            for name in ("build_fold_in", *_FOLD_IN_EQUATIONS)
        }
        return not inherited["build_fold_in"] or all(inherited.values())

    @torch.no_grad()
    def build_fold_in(self) -> FoldIn:
        """Return eq. 10 to 12 in closed form, for a user whose own embedding is zero."""
        options, items = self.options, self.entities[: self.n_items]
        sources = items
        if options.n_layers > 1:
            layers = self._propagate_layers(self._build_inputs(), options.n_layers - 1)[1]
            sources = reduce(torch.add, layers).mean(1)
        weights = torch.ones_like(self.graph.item_degree)
        if options.use_interaction_attention:
            logits = leaky_relu(items @ self.interaction_attention.item, 0.2)[:, 0]
            weights = (logits - logits.max()).clamp(min=-60).exp()
        size_power, length = -1.0, None
        if options.normalization != "paper":
            sources = sources * self.graph.item_degree.clamp(min=1).rsqrt()[:, None]
            size_power = 0.5
        if isinstance(self.recipe, SampledSoftmax):
            length = 1 / float(self.recipe.temperature)
        return FoldIn(copy_to_array(sources), copy_to_array(weights), size_power, length)

    def build_ranker(self, log: InteractionLog) -> VectorRanker:
        """Return the ranker of the current weights. `log` has the training interactions."""
        options = self.options
        ranker = build_fold_in_ranker(
            self.get_vectors(),
            self.build_fold_in(),
            log,
            learned=(log.item_degree > 0) | self.KEEPS_UNTRAINED_ITEMS,
            settings=self.recipe.settings,
            use_attributes=options.use_kg,
            keeps_user_vectors=not (log.task.predicts_future and self.has_exact_fold_in),
        )
        if not options.use_kg:
            return ranker
        knowledge = log.data.knowledge
        entities = np.zeros((len(knowledge.entities), options.embedding_size), np.float32)
        node_entity = knowledge.nodes.entity
        entities[node_entity] = copy_to_array(self.compute_entity_vectors())[: len(node_entity)]
        entities[0] = 0  # the padding entity, which unlinked items map to
        ranker = replace(ranker, entities=entities, impute_popularity=options.use_fact_popularity)
        return ranker.rebuild_bias(log, 0.0)
