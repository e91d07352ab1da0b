"""Default KGIL's loss on torch.sparse: the peer of the `step` case.

It uses the model's own parameters, pruned graph, samplers and small dense layers. Every sum over
edges is a CSR product, whose transpose is sorted once and not at each step.
"""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, normalize, pad

from recbole_kgil.graph import Adjacency
from recbole_kgil.models.kgil import KGIL

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def _build_csr(graph: Adjacency, values: Tensor) -> Tensor:
    shape = graph.n_rows, graph.n_cols
    return torch.sparse_csr_tensor(
        graph.ptr_int32, graph.col, values.contiguous(), shape, check_invariants=False
    )


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, graph: Adjacency, values: Tensor, table: Tensor) -> Tensor:
        ctx.graph = graph
        ctx.save_for_backward(values, table)
        return _build_csr(graph, values) @ table

    @staticmethod
    def backward(ctx, grad: Tensor):
        graph, (values, table), grad = ctx.graph, ctx.saved_tensors, grad.contiguous()
        grad_values = None
        if ctx.needs_input_grad[1]:
            pattern = _build_csr(graph, values)
            grad_values = torch.sparse.sampled_addmm(pattern, grad, table.T, beta=0).values()
        reverse = graph.transpose
        return None, grad_values, _build_csr(reverse, values.index_select(0, reverse.origin)) @ grad


multiply_sparse = _SparseProduct.apply


class PlainKGIL:
    def __init__(self, model: KGIL) -> None:
        assert (model.options.n_layers, model.options.extra_kg_layers) == (1, 1)
        self.model, self.pairs, self.messages = model, model.graph.by_user, model.message_graph
        self.user, self.item = self.pairs.row.long(), self.pairs.col.long()

    def _aggregate_knowledge(self, edges: Adjacency, weight: Tensor, entities: Tensor) -> Tensor:
        """Tails are summed for each (head, relation) first, so no tensor is edges x width."""
        groups, members = edges.relation_groups
        sums = multiply_sparse(members, weight[: edges.n_edges], entities)
        messages = sums * self.model.relations.index_select(0, groups.col)
        heads = messages.new_zeros(edges.n_rows, messages.shape[1])
        return heads.index_add_(0, groups.row.long(), messages)

    def _propagate_knowledge(self, weight: Tensor) -> Tensor:
        kg = self.messages.kg
        first = self._aggregate_knowledge(kg.edges, weight, self.model.entities)
        return first[: self.model.n_items] + self._aggregate_knowledge(kg.item_edges, weight, first)

    def _encode_users(self, items: Tensor) -> Tensor:
        model, attention = self.model, self.model.interaction_attention
        item_terms = (items @ attention.item)[:, 0].index_select(0, self.item)
        user_terms = (model.users @ attention.user)[:, 0].index_select(0, self.user)
        logits = leaky_relu(item_terms + user_terms, 0.2)
        exponentials = (logits - logits.detach().max()).exp()
        totals = logits.new_zeros(model.n_users).index_add(0, self.user, exponentials)
        weights = exponentials / totals.index_select(0, self.user)
        return multiply_sparse(self.pairs, weights * model.to_users[:, 0], items)

    def _compute_ranking_loss(self, users: Tensor, items: Tensor, negatives: Tensor) -> Tensor:
        recipe, degree = self.model.recipe, self.model.graph.user_degree
        users, items = normalize(users) / recipe.temperature, normalize(items)
        sets = recipe.build_negative_sets(negatives)
        members = pad(sets.users, (0, -len(sets.users) % len(negatives)))
        queries = users.index_select(0, members).unflatten(0, (len(negatives), -1))
        keys = items.index_select(0, sets.items.flatten()).unflatten(0, negatives.shape)
        log_weights = sets.weights.log()[:, None]
        if users.is_cuda:
            partition = torch.baddbmm(log_weights, queries, keys.mT).logsumexp(2).flatten()
        else:  # one set at a time, so that its scores stay in the cache
            operands = zip(log_weights, queries, keys.mT, strict=True)
            partition = torch.cat([torch.addmm(*each).logsumexp(1) for each in operands])
        weight = degree.clamp(min=1).rsqrt()
        positives = multiply_sparse(self.pairs, weight.index_select(0, self.user), items)
        total = (weight * degree)[members] @ partition - (users * positives).sum()
        return total / (weight * degree).sum()

    def compute_loss(self, negatives: Tensor) -> Tensor:
        """Return the sum of `named_losses` at the model's `step_index`."""
        model, options, messages = self.model, self.model.options, self.messages
        masks = model.sample_masks(model.triplet_scores.index_select(0, messages.triplet_index))
        has_invariance = model.step_index % options.inv_interval == 0
        if not has_invariance:
            masks = masks.mean(1, keepdim=True)
        to_heads = messages.weights * masks.index_select(0, messages.kg.triplet_of_edge)
        knowledge = torch.stack([self._propagate_knowledge(w) for w in to_heads.T.contiguous()], 1)
        embeddings = model.entities[: model.n_items]
        users = self._encode_users(embeddings)
        items = multiply_sparse(model.graph.by_item, model.to_items[:, 0], model.users)
        items = torch.add(items[:, None], knowledge, alpha=options.kg_weight)
        if not has_invariance:
            return self._compute_ranking_loss(users, items[:, 0], negatives)
        item, user = model.sample_nodes()
        ranking = self._compute_ranking_loss(users, items.mean(1), negatives)
        nodes = torch.cat([users[user, None].expand(-1, options.n_envs, -1), items[item]])
        kg_invariance = model.compute_kg_invariance(embeddings[item, None] + knowledge[item])
        invariances = kg_invariance, model.compute_interaction_invariance(nodes)
        return sum(model.combine_losses(ranking, *invariances).values())
