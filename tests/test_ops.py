"""Each operation against its definition in float64, on arbitrary graphs."""

import pytest
import torch
from helpers import BACKENDS
from hypothesis import given
from hypothesis import strategies as st

from recbole_kgil import ops
from recbole_kgil.errors import TrainingError
from recbole_kgil.graph import Adjacency, NegativeSets
from recbole_kgil.kernels import simd
from recbole_kgil.ops import sparse

backends = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
pytestmark = pytest.mark.usefixtures("checked_csr")
seeds = st.integers(0, 2**31)


def build_random_graph(n_rows, n_cols, n_edges, hub=False):
    row, col = torch.randint(n_rows, (n_edges,)), torch.randint(n_cols, (n_edges,))
    if hub:
        row[: n_edges // 2], col[n_edges // 4 : 3 * n_edges // 4] = n_rows - 1, 0
    return Adjacency.from_edges(row, col, (n_rows, n_cols), torch.randint(3, (n_edges,)), 3)


@st.composite
def draw_graphs(draw):
    """Draw a graph with empty rows, parallel edges, and sometimes a large hub or no edge."""
    torch.manual_seed(draw(seeds))
    sizes = draw(st.integers(1, 70)), draw(st.integers(1, 70)), draw(st.integers(0, 400))
    return build_random_graph(*sizes, hub=draw(st.booleans()))


def assert_matches_reference(backend, compute_actual, compute_expected, *operands):
    singles = [operand.clone().requires_grad_() for operand in operands]
    doubles = [operand.double().requires_grad_() for operand in operands]
    with backend():
        actual, expected = compute_actual(*singles), compute_expected(*doubles)
        probe = torch.randn(expected.shape)
        actual.backward(probe)
    expected.backward(probe.double())
    gradients = [(a.grad, b.grad) for a, b in zip(singles, doubles, strict=True)]
    for value, reference in [(actual, expected), *gradients]:
        torch.testing.assert_close(value.double(), reference, rtol=2e-4, atol=2e-4)


def sum_by_row(graph, values):
    return values.new_zeros(graph.n_rows, *values.shape[1:]).index_add(0, graph.row, values)


@backends
@pytest.mark.parametrize(("envs", "width"), [((1, 1), 16), ((3, 1), 16), ((1, 3), 16), ((2, 2), 7)])
@given(graph=draw_graphs())
def test_aggregate(backend, envs, width, graph, monkeypatch):
    monkeypatch.setattr(sparse, "GROUP_BLOCK_SIZE", 50)
    weight, x = torch.randn(graph.n_edges, envs[0]), torch.randn(graph.n_cols, envs[1], width)

    def compute_expected(weight, x, relations=None):
        messages = weight[:, :, None] * x[graph.col]
        return sum_by_row(
            graph, messages if relations is None else messages * relations[graph.rel, None]
        )

    for operands in (weight, x), (weight, x, torch.randn(3, width)):
        assert_matches_reference(
            backend,
            lambda *args: ops.aggregate_neighbors(graph, *args),
            compute_expected,
            *operands,
        )


@backends
@given(graph=draw_graphs())
def test_edge_dot(backend, graph):
    assert_matches_reference(
        backend,
        lambda a, b: ops.compute_edge_dots(graph, a, b),
        lambda a, b: (a[graph.row] * b[graph.col]).sum(2),
        torch.randn(graph.n_rows, 3, 16),
        torch.randn(graph.n_cols, 3, 16),
    )


@backends
@given(graph=draw_graphs(), offset=st.sampled_from([0, 200, -200]))
def test_row_softmax_and_gathers(backend, graph, offset):
    def compute_actual(row_values, column_values, edge_values):
        logits = (
            ops.gather_row_values(graph, row_values)
            * ops.gather_column_values(graph, column_values)
            + edge_values
        )
        return ops.compute_row_softmax(graph, logits) * ops.gather_row_values(
            graph, ops.sum_rows(graph, logits / 200)
        )

    def compute_expected(row_values, column_values, edge_values):
        logits = row_values[graph.row] * column_values[graph.col] + edge_values
        share = logits.exp() / sum_by_row(graph, logits.exp())[graph.row]
        return share * sum_by_row(graph, logits / 200)[graph.row]

    sizes = graph.n_rows, graph.n_cols, graph.n_edges
    row_values, column_values, edge_values = (torch.randn(size, 1) for size in sizes)
    assert_matches_reference(
        backend,
        lambda *a: compute_actual(*a) / 50,
        lambda *a: compute_expected(*a) / 50,
        row_values,
        column_values,
        edge_values + offset,
    )


@backends
@pytest.mark.parametrize("lanes", [16, 64])
@given(
    seed=seeds,
    n=st.integers(1, 300),
    sets=st.integers(1, 3),
    k=st.integers(1, 150),
    width=st.sampled_from([7, 16]),
)
def test_log_partition_of_unit_vectors(backend, lanes, seed, n, sets, k, width, monkeypatch):
    monkeypatch.setattr(simd, "LANES", lanes)
    torch.manual_seed(seed)
    weight = torch.rand(n) / n

    def compute_actual(queries, keys):
        unit_keys = ops.normalize_vectors(keys).unflatten(0, (sets, k))
        return ops.compute_log_partition(ops.normalize_vectors(queries), unit_keys, weight, 50.0)

    def compute_expected(queries, keys):
        queries, keys = (x / x.norm(dim=2, keepdim=True) for x in (queries, keys))
        set_keys = keys.unflatten(0, (sets, k))[torch.arange(n) // -(-n // sets)]
        return weight.double() @ (50 * torch.einsum("nmd,nkmd->nmk", queries, set_keys)).logsumexp(
            2
        )

    assert_matches_reference(
        backend,
        compute_actual,
        compute_expected,
        torch.randn(n, 2, width),
        torch.randn(sets * k, 2, width),
    )


@backends
@given(graph=draw_graphs(), sets=st.integers(1, 3))
def test_sampled_softmax(backend, graph, sets, monkeypatch):
    monkeypatch.setattr(sparse, "SCORE_BLOCK_SIZE", 500)
    pairs, weight = merge_edges(graph), torch.rand(graph.n_rows) / 50
    order, ids = torch.randperm(graph.n_rows), torch.randint(graph.n_cols, (sets, 70))
    negatives = NegativeSets(order, ids, torch.rand(ids.shape) + 0.1)

    def compute_expected(users, items):
        users, items = (x / x.norm(dim=2, keepdim=True) for x in (users, items))
        scores = 5 * torch.einsum("umd,imd->uim", users, items)
        index = order.argsort()[pairs.row] // -(-graph.n_rows // sets)
        logits = scores[pairs.row[:, None], ids[index]] + negatives.weights[index, :, None].log()
        losses = logits.logsumexp(1) - scores[pairs.row, pairs.col]
        return weight.double()[pairs.row] @ losses

    def compute_actual(users, items):
        return ops.compute_sampled_softmax(pairs, weight, users, items, negatives, 5.0)

    tables = torch.randn(graph.n_rows, 2, 16), torch.randn(graph.n_cols, 2, 16)
    assert_matches_reference(backend, compute_actual, compute_expected, *tables)


@pytest.mark.parametrize("whole", [0, 1])
@pytest.mark.parametrize("index", [4, torch.tensor([7, 0, 3])], ids=["first", "chosen"])
def test_selected_rows_have_the_dense_gradient(whole, index):
    def build_loss(select, share):
        def compute_loss(a, b):
            table = share(a + b)  # a sum passes one gradient tensor to both of its terms
            return sum([table.square().sum()] * whole) + select(table, index).sin().sum()

        return compute_loss

    compute_expected = build_loss(
        lambda x, at: x[:at] if isinstance(at, int) else x[at], lambda x: x
    )
    assert_matches_reference(
        BACKENDS["numba"],
        build_loss(ops.select_rows, ops.accept_sparse_gradients),
        compute_expected,
        *torch.randn(2, 9, 3, 4),
    )


def merge_edges(graph):
    return Adjacency.from_union([graph])


@backends
@pytest.mark.parametrize("lanes", [16, 64])
@given(excluded=draw_graphs().map(merge_edges), k=st.integers(1, 70))
def test_top_k(backend, lanes, excluded, k, monkeypatch):
    monkeypatch.setattr(simd, "LANES", lanes)
    k = min(k, excluded.n_cols)
    users, items = torch.randn(excluded.n_rows, 5), torch.randn(excluded.n_cols, 5)
    bias = torch.randn(excluded.n_cols).index_fill(0, torch.tensor(0), -torch.inf)
    scores = users @ items.T + bias
    masked = scores.index_put((excluded.row, excluded.col), torch.tensor(-torch.inf))
    with backend():
        results = (
            ops.top_k(scores, excluded, k),
            ops.top_k_products(users, items, bias, excluded, k),
        )
    for best, ids in results:
        torch.testing.assert_close(best, masked.topk(k).values)
        torch.testing.assert_close(masked.gather(1, ids), best)
        assert (ids[best == -torch.inf] == 0).all()


@backends
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("column", [0, 50, 99])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_score_is_rejected(backend, k, column, value):
    scores, excluded = torch.randn(2, 100), Adjacency.create_empty(2, 100)
    scores[1, column] = value
    with backend(), pytest.raises(TrainingError, match="NaN"):
        ops.top_k(scores, excluded, k)
    with backend(), pytest.raises(TrainingError, match="NaN"):
        ops.top_k_products(torch.ones(2, 2), scores.T, torch.zeros(100), excluded, k)


def test_bad_ids_and_shapes_are_rejected_before_any_kernel():
    ids = torch.tensor([0, 1])
    for row, col, rel in (ids + 1, ids, ids), (ids, ids - 1, ids), (ids, ids, ids + 5):
        with pytest.raises(IndexError, match="must lie in"):
            Adjacency.from_edges(row, col, (2, 2), rel, 2)
    graph, table = Adjacency.from_edges(ids, ids, (2, 2), ids, 2), torch.ones(2, 1, 16)
    for call in (
        lambda: ops.aggregate_neighbors(graph, torch.ones(1, 1), table),
        lambda: ops.aggregate_neighbors(graph, torch.ones(2, 1), table[:1]),
        lambda: ops.aggregate_neighbors(graph, torch.ones(2, 2), table.expand(2, 3, 16)),
        lambda: ops.aggregate_neighbors(graph, torch.ones(2, 1), table, torch.ones(1, 16)),
        lambda: ops.compute_edge_dots(graph, table, table[:, :, :8]),
        lambda: ops.compute_row_softmax(graph, torch.ones(3, 1)),
        lambda: ops.gather_column_values(graph, torch.ones(1, 1)),
        lambda: ops.compute_sampled_softmax(graph, torch.ones(2), table, table[:1], None, 1.0),
        lambda: ops.top_k(torch.ones(2, 2), graph, 3),
        lambda: ops.top_k(torch.ones(3, 2), graph, 1),
    ):
        with pytest.raises(ValueError, match="must"):
            call()
    with pytest.raises(TypeError, match="float32"):
        ops.aggregate_neighbors(graph, torch.ones(2, 1), table.half())
