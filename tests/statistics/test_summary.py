"""Tests `gradient_statistics` against NumPy in float64."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import eager_and_jit, flatten_to_float64

pytestmark = pytest.mark.optimized


def assert_matches_float64(stats, tree, rtol=1e-4):
    x = flatten_to_float64(tree)
    expected = ox.GradientStatistics(
        x.mean(), x.std(), x.max(), x.min(), np.sqrt(x @ x), 0, np.abs(x).mean(), 0, 0
    )
    for field in ("mean", "std_dev", "max", "min", "norm", "mean_abs"):
        actual = float(getattr(stats, field))
        np.testing.assert_allclose(
            actual, getattr(expected, field), rtol=rtol, err_msg=field
        )
    assert (stats.num_zeros, stats.num_nonfinite, stats.size) == ((x == 0).sum(), 0, x.size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "mean", "dtype"),
    [
        ((50_000_000,), 0, "float32"),
        ((50_000_000,), 1e4, "float32"),
        ((10_000_001, 5), 0.3, "bfloat16"),
        ((5, 10_000_001), 3.5, "float16"),
    ],
)
def test_sums_of_fifty_million_elements_are_accurate(shape, mean, dtype):
    x = np.random.default_rng(0).standard_normal(shape, np.float32) + np.float32(mean)
    x = jnp.asarray(x, dtype)
    assert_matches_float64(ox.gradient_statistics(x), x)


@hypothesis.given(st.integers(-30, 36), st.sampled_from([0.5, -3, 1000]), st.integers(0, 9))
def test_statistics_are_accurate_at_any_scale_and_offset(exponent, offset, seed):
    rng = np.random.default_rng(seed)
    scale = 10.0**exponent / abs(offset)
    shapes = [(), (7,), (7,), (3, 5), (150, 150)]
    tree = [np.float32((rng.standard_normal(shape) + offset) * scale) for shape in shapes]
    assert_matches_float64(ox.gradient_statistics(tree), tree)


@eager_and_jit
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([300, -300], "float16"),
        ([1e-4, 1e-4], "float16"),
        ([1e20, -1e20], "float32"),
        ([1 + 1e-4, 1 - 1e-4], "float32"),
        ([0.1, 0.1], "float32"),
        ([0.0, -0.0], "float32"),
    ],
)
def test_inputs_whose_naive_variance_overflows_or_cancels(wrap, values, dtype):
    x = jnp.array(values * 4096, dtype)
    stats = wrap(ox.gradient_statistics)(x)
    np.testing.assert_allclose(
        stats.std_dev, flatten_to_float64(x).std(), rtol=1e-4, atol=1e-15
    )
    np.testing.assert_allclose(stats.norm, np.linalg.norm(flatten_to_float64(x)), rtol=1e-4)
    np.testing.assert_allclose(
        stats.mean, flatten_to_float64(x).mean(), atol=1e-6 * abs(values[0])
    )


def test_values_near_the_float32_maximum_do_not_overflow():
    stats = ox.gradient_statistics([jnp.full(5000, 3e38), jnp.full(5000, -1e38)])
    np.testing.assert_allclose(
        [stats.mean, stats.std_dev, stats.mean_abs], [1e38, 2e38, 2e38], rtol=1e-5
    )


@eager_and_jit
@pytest.mark.parametrize("nonfinite", [np.nan, -np.nan, np.inf, -np.inf])
def test_nonfinite_elements_are_counted_and_propagate_as_in_numpy(wrap, nonfinite):
    tree = [jnp.ones(8192).at[77].set(nonfinite), jnp.zeros(3)]
    stats, x = wrap(ox.gradient_statistics)(tree), flatten_to_float64(tree)
    assert (stats.num_nonfinite, stats.num_zeros) == (1, 3)
    actual = [stats.max, stats.min, stats.mean, stats.norm]
    np.testing.assert_array_equal(actual, [x.max(), x.min(), x.mean(), abs(nonfinite)])


def test_counts_are_exact_beyond_float32_precision():
    stats = ox.gradient_statistics([jnp.zeros(2**24 + 3), jnp.ones(2)])
    assert (int(stats.num_zeros), int(stats.size)) == (2**24 + 3, 2**24 + 5)


@pytest.mark.parametrize(
    ("leaf_count", "dtype"), [(1, "int32"), (3, "uint32"), (7, "float32")]
)
def test_count_dtype_holds_the_size_of_the_tree(leaf_count, dtype):
    tree = [jax.ShapeDtypeStruct((2**15, 2**15), jnp.bfloat16)] * leaf_count
    stats = jax.eval_shape(ox.gradient_statistics, tree)
    assert stats.size.dtype == stats.num_zeros.dtype == dtype


def test_zero_tolerance_is_inclusive_and_validated():
    x = jnp.array([0, 1e-3, -1e-3, 2e-3, np.nan])
    assert ox.gradient_statistics(x, zero_tolerance=1e-3).num_zeros == 3
    with pytest.raises(ValueError, match=r"zero_tolerance .* -1"):
        ox.gradient_statistics(x, zero_tolerance=-1)


def test_complex_elements_count_by_magnitude():
    assert_matches_float64(
        ox.gradient_statistics(jnp.array([3 + 4j, 0, -2j])), [5.0, 0.0, 2.0]
    )


def test_tree_without_floating_point_elements_gives_zeros():
    assert ox.gradient_statistics([None, jnp.arange(3), jnp.zeros(0)]) == (0,) * 9
