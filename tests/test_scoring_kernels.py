"""Scoring's sparse and dense operations, compared with dense float64 NumPy."""

import numpy as np
import pytest
from helpers import to_dense
from hypothesis import given
from hypothesis import strategies as st

from recbole_kgil.errors import TrainingError
from recbole_kgil.kernels import simd
from recbole_kgil.scoring import paths
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import (
    Affine,
    InnerProductSearch,
    multiply_sparse_dense,
    select_top_entries,
    select_top_k,
)

generators = st.integers(0, 2**31).map(np.random.default_rng)
sizes = st.integers(1, 40)


def build_random_csr(random, n_rows, n_cols, count=None):
    """Return a random matrix. Some rows are empty, and sometimes all are."""
    count = random.integers(0, 200) if count is None else count
    row, col = random.integers(n_rows, size=count), random.integers(n_cols, size=count)
    return Csr.from_pairs(row, col, (n_rows, n_cols), random.random(count) + 0.1)


def build_row(col, weight, n_cols):
    return Csr.from_arrays(np.array([0, len(col)]), np.array(col), np.array(weight), n_cols)


@given(random=generators, n_rows=sizes, n_cols=sizes, count=st.integers(0, 200))
def test_a_sparse_matrix_behaves_as_its_dense_form(random, n_rows, n_cols, count):
    row, col = random.integers(n_rows, size=count), random.integers(n_cols, size=count)
    weight, table = random.random(count) + 0.1, np.zeros((n_rows, n_cols))
    np.add.at(table, (row, col), weight)
    matrix = Csr.from_pairs(row, col, table.shape, weight)
    np.testing.assert_allclose(to_dense(matrix), table, 1e-6)
    np.testing.assert_array_equal([matrix.row, matrix.col], table.nonzero())
    np.testing.assert_array_equal(to_dense(Csr.from_pairs(row, col, table.shape)), table > 0)

    table, chosen = to_dense(matrix), random.integers(n_rows, size=7)
    block = slice(*sorted(random.integers(n_rows + 1, size=2)))
    np.testing.assert_array_equal(to_dense(matrix.transpose()), table.T)
    np.testing.assert_array_equal(to_dense(matrix.select_rows(chosen)), table[chosen])
    np.testing.assert_array_equal(to_dense(matrix.slice_rows(block)), table[block])
    heavy = matrix.filter_entries(matrix.weight > 0.5)
    np.testing.assert_array_equal(to_dense(heavy), table * (table > 0.5))
    np.testing.assert_allclose(matrix.sum_rows(matrix.weight), table.sum(1), 1e-5)
    at = matrix.find_entries(*np.indices(table.shape))
    np.testing.assert_array_equal(np.append(matrix.weight, 0)[at], table)
    vectors = random.normal(size=(n_cols, 5))
    np.testing.assert_allclose(multiply_sparse_dense(matrix, vectors), table @ vectors, atol=1e-3)


@given(random=generators, n_rows=sizes, n_middles=sizes, n_ends=sizes, k=st.integers(1, 20))
def test_select_top_paths(random, n_rows, n_middles, n_ends, k):
    first, second = (
        build_random_csr(random, n_rows, n_middles),
        build_random_csr(random, n_middles, n_ends),
    )
    excluded = build_random_csr(random, n_rows, n_ends, 30)
    scale = random.random(n_ends) * (random.random(n_ends) < 0.8)
    visible = to_dense(first) @ to_dense(second) * scale * (to_dense(excluded) == 0)
    ids, values = paths.select_top_paths(first, second, scale, excluded, k)
    expected = np.sort(np.pad(visible, ((0, 0), (k, 0))))[:, -k:]
    np.testing.assert_allclose(np.sort(values), expected, 1e-5)
    np.testing.assert_allclose(np.take_along_axis(visible, ids, 1) * (values > 0), values, 1e-5)
    assert not ids[values == 0].any()
    assert all(len(set(own[own > 0])) == (own > 0).sum() for own in ids)


@pytest.mark.parametrize("k", [1, 3, 5])
def test_ties_are_broken_by_order_of_first_visit(k):
    second, empty = build_row(range(6), [1, 1, 1, 1, 1, 2], 6), Csr.create_empty(1, 6)
    ids, _ = paths.select_top_paths(build_row([0], [1], 1), second, np.ones(6), empty, k)
    assert sorted(ids[0]) == [*range(k - 1), 5]


def test_strided_sampling_of_a_hub_preserves_its_total_weight():
    hub, empty = build_row(range(30), np.ones(30), 30), Csr.create_empty(1, 30)
    _, values = paths.select_top_paths(
        build_row([0], [1], 1), hub, np.ones(30), empty, 30, max_fan_out=10
    )
    assert (np.count_nonzero(values), values.sum()) == (10, 30)


@given(random=generators, size=sizes, k=st.integers(1, 9))
def test_neighbours_exclude_the_diagonal_in_every_block(random, size, k, monkeypatch):
    monkeypatch.setattr(paths, "ROWS_PER_BLOCK", 7)
    first, second = build_random_csr(random, size, 20), build_random_csr(random, 20, size)
    product = to_dense(first) @ to_dense(second) * (1 - np.eye(size))
    nearest = to_dense(paths.find_neighbours(first, second, np.ones(size), k, threads=2))
    np.testing.assert_allclose(nearest, product * (nearest > 0), 1e-5)
    np.testing.assert_allclose(nearest.sum(1), np.sort(product)[:, -k:].sum(1), 1e-5)


@given(random=generators, n_rows=sizes, n_middles=sizes, n_ends=sizes)
def test_sum_paths(random, n_rows, n_middles, n_ends):
    first, second = (
        build_random_csr(random, n_rows, n_middles),
        build_random_csr(random, n_middles, n_ends),
    )
    pairs, weights = build_random_csr(random, n_rows, n_ends), random.random((len(first.col), 2))
    one, other = (to_dense(first.with_weights(column)) for column in weights.T)
    products = one @ to_dense(second), other @ to_dense(second), one @ to_dense(second) ** 2
    expected = np.stack([product[pairs.row, pairs.col] for product in products], 1)
    np.testing.assert_allclose(paths.sum_paths(first, weights, second, pairs), expected, 1e-5)

    own, end = first.slice_rows(slice(0, 1)), int(random.integers(n_ends))
    terms = paths.compute_path_terms(own, weights[first.get_row_slice(0)], second, end)
    np.testing.assert_allclose(terms.sum(0), [product[0, end] for product in products], 1e-5)


def test_a_row_may_repeat_a_column_more_often_than_there_are_columns():
    second, one = build_row([1] * 50_000, np.ones(50_000), 2), build_row([0], [1], 1)
    assert paths.sum_paths(one, np.ones((1, 1)), second, build_row([1], [1], 2))[0, 0] == 50_000


def test_negative_paths_count_as_none():
    second = build_row([1] * 2000, [1, -1] * 1000, 2)
    ids, values = paths.select_top_paths(
        build_row([0], [1], 1), second, np.ones(2), Csr.create_empty(1, 2), 2
    )
    assert (ids.tolist(), values.tolist()) == ([[1, 0]], [[1000, 0]])


@pytest.mark.parametrize("lanes", [16, 64])
@given(
    random=generators,
    n_rows=st.integers(0, 20),
    depth=sizes,
    width=st.integers(1, 150),
    relu=st.booleans(),
)
def test_affine(lanes, random, n_rows, depth, width, relu, monkeypatch):
    monkeypatch.setattr(simd, "LANES", lanes)
    weight, bias = random.normal(size=(width, depth)), random.normal(size=width)
    x, layer = random.normal(size=(n_rows, depth + 3)), Affine(weight, bias, relu)
    expected, floor = x[:, :depth] @ weight.T + bias, 0 if relu else -np.inf
    out = layer(x)
    np.testing.assert_allclose(out[:, :width], np.maximum(expected, floor), atol=1e-4)
    assert (out[:, width:] == floor).all()
    np.testing.assert_array_equal(layer(x[-1:]), out[-1:])


SCORES = {
    "normal": lambda random, shape: random.normal(size=shape),
    "negative": lambda random, shape: -1 - random.random(shape),
    "tied": lambda random, shape: random.integers(-2, 2, shape),
    "zeros": lambda random, shape: random.choice([0.0, -0.0], shape),
    "rising": lambda random, shape: np.indices(shape)[1],
    "absent": lambda random, shape: np.where(random.random(shape) < 0.01, -3, -np.inf),
}


@pytest.mark.parametrize("draw", SCORES.values(), ids=SCORES)
@given(
    random=generators,
    n_items=st.sampled_from([1, 7, 64, 65, 1023, 1024, 1025, 2600]),
    k=st.sampled_from([1, 2, 20, 256, 257]),
    share=st.sampled_from([0, 0.01, 0.5, 1]),
    extra_columns=st.sampled_from([-1, 0, 9]),
)
def test_top_k_is_a_stable_sort_of_the_eligible_items(
    draw, random, n_items, k, share, extra_columns
):
    scores = draw(random, (3, n_items + extra_columns)).astype(np.float32)
    allowed, excluded = random.random(n_items) < share, build_random_csr(random, 3, n_items)
    eligible_scores, width = (
        np.full((3, n_items + k), -np.inf),
        min(n_items, n_items + extra_columns),
    )
    eligible_scores[:, :width] = np.where(allowed[:width], scores[:, :width], -np.inf)
    eligible_scores[excluded.row, excluded.col] = -np.inf
    order, before = np.argsort(-eligible_scores, 1, kind="stable")[:, :k], scores.copy()
    best, ids = select_top_k(scores, allowed, excluded, k)
    np.testing.assert_array_equal(best, np.take_along_axis(eligible_scores, order, 1))
    np.testing.assert_array_equal(ids, order * (best > -np.inf))
    np.testing.assert_array_equal(scores, before)


@pytest.mark.parametrize("n_rows", [1, 6, 13])
@pytest.mark.parametrize(("n_items", "share"), [(1, 1), (70, 0), (70, 0.5), (700, 0.9)])
@pytest.mark.parametrize("k", [1, 9, 80])
def test_fused_and_sparse_top_k_equal_the_dense_one(n_rows, n_items, share, k):
    random = np.random.default_rng(k)
    users, items = (random.normal(size=(n, 5)).astype(np.float32) for n in (n_rows, n_items))
    bias, allowed = random.normal(size=n_items).astype(np.float32), random.random(n_items) < share
    scores, excluded = Affine(items, bias)(users), build_random_csr(random, n_rows, n_items)
    expected = select_top_k(scores, allowed, excluded, k)
    np.testing.assert_array_equal(
        InnerProductSearch(items, bias, allowed)(users, excluded, k), expected
    )
    row, col = np.tile(allowed, (n_rows, 1)).nonzero()
    entries = Csr.from_pairs(row, col, (n_rows, n_items), scores[row, col])
    np.testing.assert_array_equal(select_top_entries(entries, excluded, k), expected)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize(("n_items", "index"), [(100, 0), (100, 99), (2000, 0), (2000, 1500)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_score_is_rejected(k, n_items, index, value):
    scores = np.random.default_rng(0).normal(size=(2, n_items)).astype(np.float32)
    scores[1, index] = value
    with pytest.raises(TrainingError, match="NaN"):
        select_top_k(scores, np.ones(n_items, bool), Csr.create_empty(2, n_items), k)


def test_bad_ids_and_shapes_are_refused_before_any_kernel():
    ids, ones = np.array([0, 1]), np.ones(2)
    square, scores = Csr.from_pairs(ids, ids, (2, 2)), np.ones((2, 2), np.float32)
    for call in (
        lambda: Csr.from_pairs(ids + 1, ids, (2, 2)),
        lambda: Csr.from_pairs(ids, ids - 1, (2, 2)),
        lambda: Csr.from_columns(ids + 2**31, 2**40),
        lambda: square.select_rows(ids + 1),
    ):
        with pytest.raises(IndexError, match="must be in"):
            call()
    for call in (
        lambda: Csr.from_arrays(np.array([0, 3]), ids, None, 2),
        lambda: Csr.from_arrays(np.array([0, 3, 2]), ids, None, 2),
        lambda: Csr.from_arrays(np.array([0, np.nan, 2]), ids, None, 2),
        lambda: paths.select_top_paths(square, Csr.create_empty(1, 2), ones, square, 1),
        lambda: paths.select_top_paths(square, square, ones[:1], square, 1),
        lambda: paths.select_top_paths(square, square, ones, square, 1, max_fan_out=-1),
        lambda: paths.sum_paths(square, np.ones((1, 1)), square, square),
        lambda: multiply_sparse_dense(square, np.ones((1, 3))),
        lambda: Affine(np.ones((100, 2)), ones),
        lambda: Affine(np.ones((2, 3)), ones)(scores),
        lambda: select_top_k(scores, ones > 0, Csr.create_empty(1, 2), 1),
        lambda: select_top_k(scores, ones > 0, square, 0),
    ):
        with pytest.raises((ValueError, TypeError)):
            call()
