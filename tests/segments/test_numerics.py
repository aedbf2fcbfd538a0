"""Tests segment reductions where naive formulas overflow, cancel or divide by zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from tests.segments.helpers import lengths_to_ids, make_reduction_fns, reduce_in_float64


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("rows", "step"), [(2, 1), (8000, 1), (8000, 2**-10), (400_000, 1)]
)
def test_variance_is_accurate_when_mean_is_large(rows, step):
    signs = np.resize(np.float32([-1, 1]), rows)
    for function in make_reduction_fns([rows, 0], "var", rows):
        variance, vjp_fn = jax.vjp(function, 2000 + step * signs)
        np.testing.assert_allclose(variance, [step**2, 0], rtol=1e-5)
        np.testing.assert_allclose(*vjp_fn(jnp.ones(2)), 2 * step * signs / rows, rtol=1e-4)


@pytest.mark.parametrize("weights", [None, np.float32([0.3, 0.7, 0.1, 1.9])])
def test_std_of_one_row_or_equal_rows_is_zero(weights):
    for function in make_reduction_fns([1, 3, 0], "std", 4):
        result, vjp_fn = jax.vjp(function, np.float32([3.3, 0.1, 0.1, 0.1]), weights)
        assert not np.any(result)
        assert not np.any(jax.tree.leaves(vjp_fn(jnp.ones(3))))


@pytest.mark.parametrize(
    "factors", [[2, 0, 3, 5], [0, 2, 0, 5], [0, 0, 0, 5], [1e-30, 1e-30, 2, 1]]
)
def test_product_derivatives_with_zero_factors(factors):
    rows, positions = np.float32([*factors, np.nan]), range(4)
    derivatives = [np.prod(np.delete(factors, i)) for i in positions]
    second_derivatives = [
        [(i != j) * np.prod(np.delete(factors, [i, j])) for i in positions]
        for j in positions
    ]
    for function in make_reduction_fns([4, 0], "prod", 5):
        assert function(rows).tolist() == [0, 1]
        for derivative, expected in (
            (jax.grad, derivatives),
            (jax.hessian, second_derivatives),
        ):
            actual = jax.jit(derivative(lambda x, f=function: f(x).sum()))(rows)
            np.testing.assert_allclose(actual, np.pad(expected, (0, 1)), 1e-6, 1e-38)


@pytest.mark.parametrize(("reduction", "sign"), [("argmax", 1), ("argmin", -1)])
def test_argmax_returns_first_index_on_ties(reduction, sign):
    rows = sign * np.float32([1, 7, 7, -np.inf, -np.inf, 9, np.nan, np.nan, 99])
    lengths, expected = [3, 0, 2, 3], [1, -1, 3, 6]
    assert ox.lengths_reduce(rows, lengths, reduction).tolist() == expected
    assert (
        ox.segment_reduce(rows, lengths_to_ids(lengths, 9), 4, reduction).tolist()
        == expected
    )
    bags = ox.embedding_bag(
        rows, [[0, 2, 1], [8, 4, 0]], [3, 2], reduction, dtype="float16"
    )
    assert (bags.tolist(), bags.dtype) == ([1, 3], "int32")


def test_argmax_can_index_rows_under_grad():
    def sum_selected_rows(rows):
        return rows[ox.segment_reduce(rows, [1, 0, 1], 2, "argmax")].sum()

    assert jax.grad(sum_selected_rows)(jnp.array([1.0, 2.0, 3.0])).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("reduction", "shape", "with_lengths"),
    [
        ("mean", (11,), True),
        ("mean", (2, 3, 11), False),
        ("std", (11,), False),
        ("std", (2, 3, 11), True),
        ("count", (11,), False),
        ("count", (4, 11), True),
        ("argmin", (4, 11), False),
        ("argmin", (2, 3, 11), True),
    ],
)
def test_bags_of_any_rank(reduction, shape, with_lengths):
    rng, size = np.random.default_rng(0), int(np.prod(shape[:-1]))
    table, indices = (
        rng.standard_normal((40, 2, 3), np.float32),
        rng.integers(-1, 40, shape),
    )
    weights = rng.random((*shape, 2), np.float32) if reduction in ("mean", "std") else None
    lengths = rng.integers(0, 12, shape[:-1]) if with_lengths else None
    used = np.arange(11) < (lengths[..., None] if with_lengths else 11)
    ids = np.where(used & (indices >= 0), np.arange(size).reshape(*shape[:-1], 1), -1)
    flat = None if weights is None else weights.reshape(-1, 2)
    expected = reduce_in_float64(table[indices.ravel()], ids.ravel(), size, reduction, flat)
    actual = ox.embedding_bag(
        table,
        np.where(used, indices, 999),
        lengths,
        reduction,
        weights=weights,
        padding_index=-1,
    )
    assert actual.shape == shape[:-1] + expected.shape[1:]
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, 1e-5, 1e-6)


def test_invalid_length_of_padded_bag_affects_only_that_bag():
    bags = jax.jit(ox.embedding_bag)(
        np.ones(3), np.zeros((4, 2), int), np.array([1, 3, -1, 2])
    )
    np.testing.assert_array_equal(bags, [1, np.nan, np.nan, 2])


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["var", "prod", "softmax"])
def test_second_derivatives_through_a_loop(reduction):
    def loss_fn(rows):
        if reduction == "softmax":
            return jnp.sin(ox.lengths_softmax(rows, [2, 2])).sum()
        return jnp.sin(ox.segment_reduce(rows, [0, 0, 1, 1, -1], 2, reduction)).sum()

    def compute_hvp(loss_fn):
        return jax.jit(jax.grad(lambda x: jax.grad(loss_fn)(x)[:4] @ jnp.arange(4.0)))(rows)

    rows = np.float32([1, 2, 3, 5, np.nan])
    looped = compute_hvp(lambda x: jax.lax.map(loss_fn, x[None]).sum())
    np.testing.assert_allclose(looped, compute_hvp(loss_fn), rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    ("reduction", "values", "weights"),
    [
        ("std", np.int32([0, 10, 20]) + 1_700_000_000, None),
        ("var", np.uint32([0, 10, 20]) + 4_294_967_000, None),
        ("std", np.int32([-(2**31), 2**31 - 1, 2**31 - 1]), None),
        ("var", np.int8([-128, 127, 0]), None),
        ("std", np.int32([0, 1_700_000_001, 1_700_000_004]), np.float32([0, 1, 3])),
    ],
)
def test_variance_of_large_integers_is_exact(reduction, values, weights):
    expected = reduce_in_float64(values, np.zeros(3, int), 2, reduction, weights)
    for function in make_reduction_fns([3, 0], reduction, 3):
        np.testing.assert_allclose(function(values, weights), expected, rtol=1e-6)


def test_normalizations_of_large_integers_are_exact():
    values, ids = np.int32([0, 1, 2, 5]) + 1_700_000_000, [0, 0, 0, -1]
    normalized = ox.segment_normalize(values, ids, 1, eps=0)
    np.testing.assert_allclose(normalized, [-(1.5**0.5), 0, 1.5**0.5, 0], atol=1e-6)
    expected = np.exp([0, 1, 2, -np.inf]) / np.exp([0, 1, 2]).sum()
    np.testing.assert_allclose(ox.segment_softmax(values, ids, 1), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("reduction", "dtype", "value"),
    [("sum", "uint8", 200), ("sum", "int16", -30_000), ("prod", "int8", 100)],
)
def test_integer_sums_and_products_are_promoted_as_in_jax_numpy(reduction, dtype, value):
    values = np.full(4, value, dtype)
    expected = getattr(jnp, reduction)(values)
    for function in make_reduction_fns([4], reduction, 4):
        actual = function(values)
        assert (actual.tolist(), actual.dtype) == ([expected], expected.dtype)


@pytest.mark.optimized
@pytest.mark.parametrize("api_index", range(3))
def test_std_and_its_gradient_at_any_scale(api_index):
    scales = np.float32([1e-30, 1, 1e20, 1e38])
    rows = np.float32([-1, 1, 1, 3])[:, None] * scales[None]
    std, vjp_fn = jax.vjp(make_reduction_fns([2, 2], "std", 4)[api_index], rows)
    np.testing.assert_allclose(std, [scales, scales], rtol=1e-6)
    expected = np.repeat([[-0.5], [0.5], [-0.5], [0.5]], 4, axis=1)
    np.testing.assert_allclose(*vjp_fn(jnp.ones_like(std)), expected, rtol=1e-5)


@pytest.mark.optimized
def test_variance_is_finite_when_the_sum_of_squares_is_not():
    rows = np.resize(np.float32([-1e19, 1e19]), 100)
    np.testing.assert_allclose(ox.lengths_reduce(rows, [100], "var"), 1e38, rtol=1e-5)
    masked = ox.lengths_reduce([1.0, 3.0, 1e30], [3], "var", weights=[1, 1, 0])
    np.testing.assert_allclose(masked, 1, rtol=1e-6)


@pytest.mark.optimized
@pytest.mark.parametrize("eps", [0, 1e-5])
def test_normalize_at_any_scale(eps):
    rows = np.float32([[-1e20, -3e38, -1, -1e-30], [1e20, 3e38, 1, 1e-30]])
    expected = rows / np.sqrt(np.float64(rows) ** 2 + eps)
    actual = ox.segment_normalize(rows, [0, 0], 1, eps=eps)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
