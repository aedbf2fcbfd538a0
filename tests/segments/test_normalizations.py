"""Tests softmax and normalization over the rows that share a segment id."""

import functools

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext as ox
from tests.segments.helpers import lengths_to_ids

FORMULAS = {
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x)),
    "log": lambda x: x - np.logaddexp.reduce(x),
    "normalize": lambda x: (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5),
}
every_kind = pytest.mark.parametrize("kind", FORMULAS)


def normalize_in_float64(kind, rows, ids):
    result = np.full(rows.shape, -np.inf if kind == "log" else 0.0)
    for segment in set(ids) - {-1}:
        result[ids == segment] = FORMULAS[kind](np.asarray(rows, float)[ids == segment])
    return result


def make_normalization_fns(kind, lengths, rows):
    """Yields equivalent functions that normalize an array within segments of `lengths`.

    `kind` selects normalization ("normalize"), log-softmax ("log") or softmax. The first
    function shuffles the `rows` rows and passes segment ids. The second, which exists only
    for softmax and log-softmax, calls `lengths_softmax`.
    """
    ids, order = lengths_to_ids(lengths, rows), np.random.default_rng(0).permutation(rows)
    softmax = functools.partial(ox.segment_softmax, log=kind == "log")
    by_ids = ox.segment_normalize if kind == "normalize" else softmax
    yield lambda x: by_ids(x[order], ids[order], len(lengths))[np.argsort(order)]
    if kind != "normalize":
        yield lambda x: ox.lengths_softmax(x, lengths, log=kind == "log")


@every_kind
@settings(max_examples=8)
@given(
    lengths=st.lists(st.sampled_from([0, 0, 1, 2, 9, 30]), max_size=4),
    padding=st.sampled_from([0, 3]),
    shape=st.sampled_from([(), (3,), (2, 1)]),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
)
def test_normalization_matches_float64_reference(kind, lengths, padding, shape, dtype):
    rows = np.random.default_rng(0).normal(30, 2, (sum(lengths) + padding, *shape))
    rows[sum(lengths) :] = np.nan
    rows = rows.astype(jnp.dtype(dtype))
    expected = normalize_in_float64(kind, rows, lengths_to_ids(lengths, len(rows)))
    with jax.numpy_dtype_promotion("strict"):
        for function in make_normalization_fns(kind, lengths, len(rows)):
            actual, error = function(rows), max(float(jnp.finfo(dtype).eps), 1e-5)
            assert (actual.shape, actual.dtype) == (rows.shape, dtype)
            np.testing.assert_allclose(np.asarray(actual, float), expected, error, 1e-6)


@pytest.mark.slow
@every_kind
def test_derivatives_to_second_order(kind):
    rows = np.random.default_rng(0).standard_normal((16, 2))
    with jax.enable_x64():
        for function in make_normalization_fns(kind, [2, 0, 11, 1], 16):
            used = jax.jit(lambda x, f=function: f(x)[:14])
            jax.test_util.check_grads(used, [rows], 2, ["fwd", "rev"], eps=1e-6)


@every_kind
def test_nonfinite_padding_and_cotangents_do_not_affect_the_gradient(kind):
    rows, cotangent = np.float32([[1, 2, 4, np.nan, np.inf], [1, 5, 2, np.inf, np.nan]])
    clean = jax.vjp(next(make_normalization_fns(kind, [3], 3)), rows[:3])[1](cotangent[:3])
    for function in make_normalization_fns(kind, [3, 0], 5):
        (gradient,) = jax.vjp(function, rows)[1](cotangent)
        np.testing.assert_allclose(gradient, np.pad(*clean, (0, 2)), atol=1e-6)


@pytest.mark.parametrize(("kind", "zero", "one"), [("softmax", 0, 1), ("log", -np.inf, 0)])
def test_logits_of_minus_infinity(kind, zero, one):
    rows = np.float32([-np.inf, -np.inf, -np.inf, 3, np.nan])
    for function in make_normalization_fns(kind, [2, 0, 2], 5):
        result, vjp_fn = jax.vjp(function, rows)
        assert result.tolist() == [zero, zero, zero, one, zero]
        assert np.isfinite(vjp_fn(jnp.arange(5.0))).all()


@every_kind
def test_nan_affects_only_its_segment(kind):
    for function in make_normalization_fns(kind, [2, 2], 4):
        assert np.isnan(function(np.float32([1, np.nan, 1, 2]))).tolist() == [1, 1, 0, 0]


def test_bfloat16_logits_near_30_sum_to_one():
    logits = jnp.asarray(np.random.default_rng(0).normal(30, 1, (50, 40)), jnp.bfloat16)
    for function in make_normalization_fns("softmax", [40] * 50, 2000):
        probabilities, vjp_fn = jax.vjp(function, logits.ravel())
        np.testing.assert_allclose(
            np.asarray(probabilities, float).reshape(50, 40).sum(1), 1, 2e-3
        )
        assert jnp.isfinite(*vjp_fn(logits.ravel())).all()


@pytest.mark.parametrize("eps", [0, 1e-5])
def test_normalizing_one_row_equal_rows_and_large_ones(eps):
    def normalize_rows(rows):
        return ox.segment_normalize(rows, [0, 1, 1, 1, 2, 2], 4, eps=eps)

    result, vjp_fn = jax.vjp(
        normalize_rows, np.float32([5, 0.1, 0.1, 0.1, 2**24, 2**24 + 2])
    )
    np.testing.assert_allclose(result, [0, 0, 0, 0, -1, 1], atol=1e-5)
    assert np.isfinite(vjp_fn(jnp.arange(6.0))).all()


def test_traced_lengths_that_are_invalid_give_nan():
    result = jax.jit(ox.lengths_softmax)(np.ones(4), np.array([2, 3]))
    np.testing.assert_array_equal(result, [0.5, 0.5, np.nan, np.nan])


@pytest.mark.optimized
@every_kind
def test_long_segment_has_small_rounding_error(kind):
    size = 10**6
    rows, cotangent = np.resize(np.float32([0, 1]), size), np.resize([0.1, 0.2, 0.3], size)
    values = FORMULAS[kind](rows.astype(float))
    expected = {
        "softmax": values * (cotangent - values @ cotangent),
        "log": cotangent - np.exp(values) * cotangent.sum(),
        "normalize": 2
        * (cotangent - cotangent.mean() - values * (values @ cotangent) / size),
    }[kind]
    for function in make_normalization_fns(kind, [size], size):
        result, vjp_fn = jax.vjp(function, rows)
        np.testing.assert_allclose(result, values, rtol=1e-4)
        (gradient,) = vjp_fn(cotangent.astype(np.float32))
        np.testing.assert_allclose(gradient, expected, atol=2e-4 * abs(expected).max())


@every_kind
def test_vmap_and_checkpoint(kind):
    rows = np.random.default_rng(0).standard_normal((3, 7), np.float32)
    for function in make_normalization_fns(kind, [4, 3], 7):
        gradient = jax.grad(jax.checkpoint(lambda x, f=function: f(x) @ jnp.arange(7.0)))
        expected = np.stack(list(map(gradient, rows)))
        np.testing.assert_allclose(jax.vmap(gradient)(rows), expected, 1e-5, 1e-5)
