"""Negative sampling, user clustering and the pruning of the knowledge graph."""

import pytest
import torch
from helpers import build_untrained_model
from hypothesis import given
from hypothesis import strategies as st

from recbole_kgil.graph import InteractionGraph, KnowledgeGraph
from recbole_kgil.nn.negatives import HardNegativeSampler, cluster_rows, sample_by_weight
from recbole_kgil.training.proxy import sample_user_subgraph


def test_indices_are_drawn_in_proportion_to_their_weights():
    torch.manual_seed(0)
    weights = torch.tensor([0, 1, 0, 5, 2, 0], dtype=torch.float64)
    drawn = sample_by_weight(weights.cumsum(0), (4000, 5))
    shares = drawn.flatten().bincount(minlength=6) / drawn.numel()
    assert shares.tolist() == pytest.approx((weights / 8).tolist(), rel=0.05)


@given(row_count=st.integers(1, 90), levels=st.integers(0, 4))
def test_clustering_returns_a_permutation(row_count, levels):
    torch.manual_seed(row_count)
    order = cluster_rows(torch.randn(row_count, 5), 2**levels)
    assert sorted(order.tolist()) == list(range(row_count))


def test_hard_negatives_estimate_the_same_denominator_with_less_variance():
    torch.manual_seed(0)
    community = torch.arange(768) % 4  # each has its own 50 of the 200 items
    users = torch.arange(768).repeat_interleave(6)
    graph = InteractionGraph(
        users, 50 * community[users] + torch.randint(50, users.shape), 768, 200
    )
    directions = torch.tensor([[2.0, 1], [2, -1], [-2, 1], [-2, -1]])
    sampler = HardNegativeSampler(graph, directions[community], power=0.75)
    communities = community[sampler.users].view(4, -1)
    assert (communities == communities[:, :1]).all()

    terms = torch.where(torch.arange(200) // 50 == communities[:, :1], 20.0, 1.0)
    weights = graph.item_degree**0.75
    expected, errors = terms @ weights / weights.sum(), {}
    for share in 0.0, 0.5:
        draws = (torch.multinomial(weights, 64, True).view(4, 16) for _ in range(300))
        sets = [sampler.resample_negatives(negatives, share) for negatives in draws]
        estimates = torch.stack([(terms.gather(1, s.items) * s.weights).mean(1) for s in sets])
        assert estimates.mean(0).tolist() == pytest.approx(expected.tolist(), rel=0.06)
        errors[share] = estimates.std(0).mean()
    assert errors[0.5] < 0.6 * errors[0.0]


def test_sampled_edges_estimate_each_entitys_weighted_sum():
    torch.manual_seed(0)
    heads = torch.arange(400).repeat_interleave(50)
    triplets = torch.stack([heads, 0 * heads, 400 + torch.arange(20_000)], 1)
    kg = KnowledgeGraph(triplets, 20_400, 1, 400)
    weights = torch.rand(40_000) ** 2 + 1e-6
    weights[:20_000:50] = 1000
    kept, estimates = kg.sample_edges(weights, 8)
    kept = kept[kept < 20_000]
    assert kg.edges.row[kept].bincount().tolist() == [8] * 400
    assert (weights[kept] == 1000).sum() == 400
    for low, high in (0, 0.3), (0.3, 1):  # keeping the heaviest edges would drop the first range
        is_in_range = (low < weights) & (weights <= high)
        expected = (weights * is_in_range)[:20_000].sum().item()
        assert (estimates * is_in_range)[kept].sum().item() == pytest.approx(expected, rel=0.15)


@given(seed=st.integers(0, 999), max_neighbors=st.integers(1, 6), depth=st.integers(1, 3))
def test_pruning_keeps_the_sampled_edges_that_reach_an_item(seed, max_neighbors, depth):
    torch.manual_seed(seed)
    kg = KnowledgeGraph(torch.stack([torch.randint(n, (60,)) for n in (25, 3, 25)], 1), 25, 3, 4)
    sampled = kg.sample_edges(torch.rand(120) + 0.01, max_neighbors)[0]
    counts = kg.edges.row[sampled].bincount(minlength=25)
    assert torch.equal(counts, kg.edges.degree.clamp(max=max_neighbors))
    rows, cols = kg.edges.row.tolist(), kg.edges.col.tolist()
    expected, heads = [], set(range(4))
    for _ in range(depth):
        expected = [edge for edge in sampled.tolist() if rows[edge] in heads]
        heads |= {cols[edge] for edge in expected}
    kept = kg.drop_unreachable_edges(sampled, depth)
    assert kept.tolist() == expected

    pruned, triplet_index = kg.select_edges(kept)
    for field in "row", "col", "rel":
        assert torch.equal(getattr(pruned.edges, field), getattr(kg.edges, field)[kept])
    assert torch.equal(triplet_index[pruned.triplet_of_edge], kg.triplet_of_edge[kept].long())


def test_attention_is_renormalized_after_pruning_and_follows_loaded_relevance(planted):
    model = build_untrained_model(planted, max_neighbors=2, use_relation_trust=False)[0]
    edges, before = model.compute_triplet_attention_weights()
    totals = torch.zeros(edges.n_rows).index_add(0, edges.row, before)[1 : model.n_items]
    assert totals.tolist() == pytest.approx([1] * len(totals), abs=1e-5)
    assert edges.row[before > 0].bincount().max() == 2
    state = model.state_dict() | {"triplet_relevance": 1 - 0.9 * model.triplet_relevance}
    model.load_state_dict(state)
    assert not torch.equal(model.compute_triplet_attention_weights()[1] > 0, before > 0)


def test_a_user_sample_is_bounded_and_has_the_required_users():
    users = torch.arange(1, 1001).repeat_interleave(5)
    graph = InteractionGraph(users, torch.arange(5000) % 77, 1001, 77)
    subgraph, sampled = sample_user_subgraph(graph, 500, seed=0, required=torch.tensor([3, 4]))
    assert 350 < subgraph.by_user.n_edges < 650
    assert {3, 4} <= set(sampled.tolist())
    assert graph.by_user.has_edges(sampled[subgraph.users], subgraph.items).all()
