"""Compares the CPU and CUDA implementations of statistics with the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext._xla.cuda_reductions import MIN_LEAF_COUNT
from optax_ext._xla.platforms import override_platform

pytestmark = pytest.mark.optimized

TX = ox.collect_statistics(stacked={"layers": 1, "leaves": False})


@jax.jit
def measure_each_leaf(grads):
    return TX.update(grads, TX.init(grads))[1]


def create_gradients(scale, offset, special_value):
    """Returns leaves of several shapes and dtypes, each containing `special_value`."""
    rng = np.random.default_rng(0)

    def create_leaf(shape, dtype):
        values = (rng.standard_normal(shape) + offset) * scale
        values.flat[-1] = special_value
        return jnp.asarray(values.astype(dtype))

    leaves = [
        create_leaf((40,), np.float32),
        create_leaf((20, 9), jnp.bfloat16),
        # The CUDA implementation is used only for a tree with many leaves, so add
        # `MIN_LEAF_COUNT` more.
        *(create_leaf((40,), np.float32) for _ in range(MIN_LEAF_COUNT)),
        create_leaf((30,), np.complex64),
    ]
    return {"layers": create_leaf((5, 3, 8), np.float32), "leaves": leaves}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("scale", "offset", "special_value"),
    [
        pytest.param(1.0, 0.5, 0.0, id="plain_sums"),
        pytest.param(1e-3, 1e4, 10.0, id="needs_center"),
        pytest.param(1e30, 0.5, -0.0, id="needs_large_scale"),
        pytest.param(1e-30, -1e3, -1e-27, id="needs_small_scale"),
        pytest.param(1.0, 0.5, np.nan, id="nan"),
        pytest.param(1.0, 0.5, -np.inf, id="inf"),
        pytest.param(0.0, 0.0, 0.0, id="zeros"),
    ],
)
def test_implementation_matches_reference(platform, scale, offset, special_value):
    grads = create_gradients(scale, offset, special_value)
    with override_platform(platform):
        actual = ox.fetch_metrics(measure_each_leaf(grads))
    with override_platform("tpu"):
        expected = ox.fetch_metrics(measure_each_leaf(grads))
    assert actual == pytest.approx(expected, rel=1e-4, abs=0, nan_ok=True)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_subnormal_elements_are_not_counted_as_zeros(platform):
    with override_platform(platform):
        assert ox.gradient_statistics(np.float32([0, 1e-40, -1e-40, 1])).num_zeros == 1
