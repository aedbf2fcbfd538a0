"""Tests the values, derivatives and memory use of every segment reduction."""

import functools
import itertools

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext as ox
from tests.segments.helpers import (
    EMPTY_RESULTS,
    lengths_to_ids,
    make_reduction_fns,
    reduce_in_float64,
)

WEIGHTED = ["sum", "mean", "sqrtn", "var", "std"]
SMOOTH = [*WEIGHTED, "prod", "max", "min", "logsumexp", "logmeanexp"]
COUNTING = ["count", "argmax", "argmin"]
every_reduction = pytest.mark.parametrize("reduction", SMOOTH)


@pytest.mark.parametrize(("wrap", "data_type"), [(jax.jit, int), (lambda f: f, float)])
def test_documented_example(wrap, data_type):
    data, weights = np.array([2, 4, 3, 1, 2, 10], data_type), np.array([8, 2, 1, 4, 1, 0.6])
    for reduction, w, expected in [
        ("sum", None, [6, 6, 10]),
        ("mean", None, [3, 2, 10]),
        ("max", None, [4, 3, 10]),
        ("sum", weights, [24, 9, 6]),
    ]:
        for function in make_reduction_fns([2, 3, 1], reduction, 6):
            np.testing.assert_allclose(wrap(function)(data, w), expected, rtol=1e-6)


@pytest.mark.parametrize("reduction", SMOOTH + COUNTING)
@settings(max_examples=6)
@given(
    lengths=st.lists(st.sampled_from([0, 0, 1, 2, 8, 9, 30]), max_size=4),
    padding=st.sampled_from([0, 3]),
    shape=st.sampled_from([(), (3,), (2, 1), (1, 2, 3)]),
    weight_rank=st.integers(0, 3),
    dtype=st.sampled_from(["float32", "float32", "float16"]),
    api_index=st.integers(0, 2),
)
def test_reduction_matches_float64_reference(
    reduction, lengths, padding, shape, weight_rank, dtype, api_index
):
    rng, used = np.random.default_rng(0), sum(lengths)
    rows = rng.standard_normal((used + padding, *shape)).astype(dtype)
    weights = rng.uniform(0.5, 2, rows.shape[: weight_rank or 1]).astype(dtype)
    rows[used:], weights[used:] = np.nan, np.inf
    weights = weights if weight_rank and reduction in WEIGHTED else None
    expected = reduce_in_float64(
        rows, lengths_to_ids(lengths, len(rows)), len(lengths), reduction, weights
    )
    result_dtype = "int32" if reduction in COUNTING else dtype
    with jax.numpy_dtype_promotion("strict"):
        actual = make_reduction_fns(lengths, reduction, len(rows))[api_index](rows, weights)
    assert (actual.shape, actual.dtype) == (expected.shape, result_dtype)
    np.testing.assert_allclose(actual, expected, 1e-3 if dtype == "float16" else 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("reduction", "padding_index"), list(zip(SMOOTH, itertools.cycle([-1, 2])))
)
def test_padding_index_with_2d_indices_and_with_lengths(reduction, padding_index):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((5, 3), np.float32)
    table[padding_index] = np.nan
    indices = rng.choice([0, 1, 3, padding_index], (4, 19))
    indices[1] = padding_index
    ids = np.where(indices == padding_index, -1, np.arange(4)[:, None]).ravel()
    expected = reduce_in_float64(table[indices.ravel()], ids, 4, reduction)
    bag = jax.jit(
        functools.partial(
            ox.embedding_bag, reduction=reduction, padding_index=padding_index
        )
    )
    for arguments in [(indices,), (indices.ravel(), [19] * 4)]:
        actual, vjp_fn = jax.vjp(lambda t, a=arguments: bag(t, *a), table)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
        (gradient,) = vjp_fn(jnp.ones_like(actual))
        assert np.isfinite(gradient).all()
        assert not gradient[padding_index].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reduction", "api_index"),
    [
        *zip(SMOOTH, itertools.cycle([2, 1, 0])),
        ("sum", 1),
        ("var", 1),
        ("prod", 1),
        ("max", 1),
    ],
)
def test_derivatives_to_second_order(reduction, api_index):
    rng = np.random.default_rng(0)
    lengths = [2, 11, 1] + [0] * ("log" not in reduction)
    arguments = [
        rng.standard_normal((16, 2)),
        rng.uniform(0.5, 2, (16, 2)[: 1 + api_index % 2]),
    ][: 1 + (reduction in WEIGHTED)]
    with jax.enable_x64():
        function = jax.jit(make_reduction_fns(lengths, reduction, 16)[api_index])
        jax.test_util.check_grads(
            function, arguments, order=2, modes=["fwd", "rev"], eps=1e-6
        )


@every_reduction
def test_padding_and_empty_segments_have_zero_gradient(reduction):
    rows = jnp.array([1.0, 2.0, 3.0, np.nan, np.inf])
    weights = jnp.array([1.0, 2.0, 1.0, 5.0, np.nan]) if reduction in WEIGHTED else None
    for function in make_reduction_fns([2, 1, 0], reduction, 5):
        result, vjp_fn = jax.vjp(function, rows, weights)
        assert result[2] == EMPTY_RESULTS.get(reduction, 0)
        for gradient in jax.tree.leaves(vjp_fn(jnp.ones(3))):
            assert np.isfinite(gradient).all()
            assert not gradient[3:].any()
        assert not np.any(jax.tree.leaves(vjp_fn(jnp.array([0.0, 0.0, 1.0]))))


@pytest.mark.parametrize(
    ("reduction", "rows", "lengths"),
    [
        *((reduction, 0, [0, 0]) for reduction in SMOOTH),
        ("sum", 0, []),
        ("std", 0, []),
        ("sqrtn", 3, []),
        ("prod", 3, []),
        ("logsumexp", 3, []),
        ("mean", 3, [0]),
        ("var", 3, [0]),
        ("max", 3, [0]),
    ],
)
def test_empty_data_and_empty_segments(reduction, rows, lengths):
    data = jnp.ones((rows, 2))
    functions = [
        *make_reduction_fns(lengths, reduction, rows),
        lambda x: ox.embedding_bag(
            x, np.zeros((len(lengths), 0), int), reduction=reduction
        ),
    ]
    for function in functions:
        result, vjp_fn = jax.vjp(function, data)
        np.testing.assert_array_equal(
            result, np.full((len(lengths), 2), EMPTY_RESULTS.get(reduction, 0))
        )
        np.testing.assert_array_equal(vjp_fn(jnp.ones_like(result))[0], 0 * data)


@pytest.mark.parametrize(
    ("reduction", "weights"),
    [("mean", [1.0, -1.0]), ("sqrtn", [0.0, 0.0]), ("std", [0.0, 0.0])],
)
def test_zero_weight_sum_gives_zero(reduction, weights):
    for function in make_reduction_fns([2], reduction, 2):
        gradient_fn = jax.value_and_grad(lambda x, w, f=function: f(x, w)[0], (0, 1))
        with jax.numpy_dtype_promotion("strict"):
            value, gradients = gradient_fn(jnp.array([3.0, 5.0]), jnp.array(weights))
        assert value == 0
        assert not np.any(gradients)


@pytest.mark.parametrize(("reduction", "sign"), [("max", 1), ("min", -1)])
def test_ties_share_the_gradient(reduction, sign):
    data = sign * jnp.array([0.0, -1.0, 0.0, 5.0])
    for function in make_reduction_fns([3], reduction, 4):
        assert jax.grad(lambda x, f=function: f(x)[0])(data).tolist() == [0.5, 0, 0.5, 0]


@every_reduction
def test_nan_and_inf_propagate_to_their_segment(reduction):
    data = np.ones((5000 + 4, 2), np.float32)
    data[77, 0], data[5000:5002], data[5002] = np.nan, -np.inf, np.inf
    lengths = [5000, 2, 2]
    with np.errstate(invalid="ignore"):
        expected = reduce_in_float64(data, lengths_to_ids(lengths, len(data)), 3, reduction)
    for function in make_reduction_fns(lengths, reduction, len(data)):
        np.testing.assert_allclose(function(data), expected, rtol=1e-5)


def test_logsumexp_of_large_values():
    np.testing.assert_allclose(
        ox.lengths_reduce([1e4, 1e4, -1e4], [2, 1], "logmeanexp"), [1e4, -1e4]
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_sums_in_float32(dtype):
    ones = jnp.ones(5000, dtype)
    for function in make_reduction_fns([5000], "sum", 5000):
        assert function(ones).dtype == dtype
        assert function(ones)[0] == jnp.asarray(5000, dtype)
    gradient = jax.grad(lambda t: ox.embedding_bag(t, np.zeros((50, 100), int)).sum())(
        ones[:1]
    )
    assert gradient[0] == jnp.asarray(5000, dtype)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "lengths", [[10**6], [0] * 5000 + [10**6] + [1] * 300_000, [30_000] * 30]
)
def test_long_segments_have_small_rounding_error(lengths):
    data = jnp.full(sum(lengths), 0.1)
    for function in make_reduction_fns(lengths, "sum", len(data)):
        np.testing.assert_allclose(function(data), 0.1 * np.array(lengths), rtol=1e-4)


@pytest.mark.optimized
@pytest.mark.parametrize("period", [2, 32, 100])
def test_interleaved_ids_have_small_rounding_error(period):
    sums = ox.segment_reduce(
        jnp.full(3_200_000, 0.1), np.arange(3_200_000) % period, period - 1
    )
    np.testing.assert_allclose(sums, 320_000 / period, rtol=1e-4)


def test_integers_and_complex_numbers():
    assert ox.lengths_reduce([2**30, 1, -5], [2, 1, 0]).tolist() == [2**30 + 1, -5, 0]
    assert ox.lengths_reduce(np.uint8([200, 7]), [2, 0], "min").tolist() == [7, 0]
    assert ox.lengths_reduce([True, True], [2]).tolist() == [2]
    assert ox.lengths_reduce([46_337, 46_339], [2, 0], "prod").tolist() == [2147210243, 1]
    assert ox.lengths_reduce([2**30, 2**30 + 1], [2], "argmax").tolist() == [1]
    assert ox.lengths_reduce([1j, 1j], [2], "prod").tolist() == [-1]
    assert ox.lengths_reduce([1, 2], [2], "mean").tolist() == [1.5]
    assert ox.lengths_reduce([1j, 3.0], [2], "mean", weights=[1, 3]).tolist() == [
        2.25 + 0.25j
    ]


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["std", "prod", "max", "logsumexp"])
def test_vmap_and_checkpoint(reduction):
    rng = np.random.default_rng(0)
    batch = (
        rng.standard_normal((3, 6, 2), np.float32),
        rng.integers(0, 6, (3, 20)),
        np.array([[1, 19], [10, 3], [9, 9]]),
    )

    def loss_fn(table, indices, lengths):
        return jnp.sum(ox.embedding_bag(table, indices, lengths, reduction) ** 2)

    expected = np.stack(
        [jax.grad(loss_fn)(*example) for example in zip(*batch, strict=True)]
    )
    outer = jax.grad(lambda *arguments: jax.vmap(loss_fn)(*arguments).sum())
    for gradient in (jax.vmap(jax.grad(jax.checkpoint(loss_fn))), outer):
        np.testing.assert_allclose(gradient(*batch), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.optimized
def test_no_gathered_rows_are_stored():
    table, indices, lengths = (
        jnp.ones((100, 64)),
        np.zeros(40_000, np.int32),
        np.full(1000, 40),
    )
    compiled = jax.jit(ox.embedding_bag).lower(table, indices, lengths).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(indices) * 64 * 4 / 3
    for reduction, weights in itertools.product(["sum", "mean"], [None, jnp.ones(40_000)]):
        _, vjp_fn = jax.vjp(
            lambda t, w, r=reduction: ox.embedding_bag(t, indices, lengths, r, weights=w),
            table,
            weights,
        )
        assert max(map(np.size, jax.tree.leaves(vjp_fn))) <= len(lengths) * 64


@pytest.mark.optimized
def test_vmap_over_lengths_shares_the_table():
    table, indices = jnp.ones((50_000, 64)), jnp.zeros((16, 200), int)
    bags = jax.jit(jax.vmap(ox.embedding_bag, (None, 0, 0)))
    compiled = bags.lower(table, indices, jnp.full((16, 10), 20)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 4


@pytest.mark.optimized
@pytest.mark.parametrize("reduction", ["mean", "logsumexp"])
def test_bfloat16_table_is_not_copied_to_float32(reduction):
    shapes = [((10**6, 64), "bfloat16"), ((400_000,), "int32"), ((1000,), "int32")]
    bags = jax.jit(lambda *x: ox.embedding_bag(*x, reduction, padding_index=-1))
    compiled = bags.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400_000 * 64 * 4 / 6


@pytest.mark.parametrize("reduction", ["sqrtn", "std", "prod", "max", "logmeanexp"])
def test_lowers_for_every_platform(reduction):
    for function in make_reduction_fns([2, 20], reduction, 22):
        gradient_fn = jax.jit(jax.value_and_grad(lambda x, f=function: f(x).sum()))
        exported = jax.export.export(gradient_fn, platforms=["cpu", "cuda", "tpu"])(
            jnp.ones((22, 2))
        )
        assert exported.out_avals[1].shape == (22, 2)


@pytest.mark.optimized
@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_bags_that_need_several_chunks(reduction):
    rng = np.random.default_rng(0)
    lengths = rng.permutation([0, 0, 100_000, *rng.integers(0, 60, 2000)])
    indices = rng.integers(-1, 500, lengths.sum() + 5)
    table = rng.random((500, 256), np.float32)
    bags = ox.embedding_bag(table, indices, lengths, reduction, padding_index=-1)
    expected = [
        getattr(table[bag[bag >= 0]].astype(float), reduction)(0)
        if any(bag >= 0)
        else np.zeros(256)
        for bag in np.split(indices, lengths.cumsum())[:-1]
    ]
    np.testing.assert_allclose(bags, expected, rtol=1e-5)
