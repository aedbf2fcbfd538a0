"""Compares segment reductions with jraph, and with recorded results of PyTorch.

`record_pytorch.py` records those results.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from tests.record_pytorch import EDGES, RECEIVERS
from tests.test_coming_from import PYTORCH


def compute_value_and_gradient(function):
    def loss_fn(rows):
        return jnp.sin(value := function(rows)).sum(), value

    gradient, value = jax.jit(jax.grad(loss_fn, has_aux=True))(EDGES)
    return value, gradient


def make_reduce_fn(reduction):
    return lambda x: ox.segment_reduce(x, RECEIVERS, 4, reduction)


def assert_arrays_close(actual_arrays, expected_arrays):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", PYTORCH["scatter_reduce"])
def test_pytorch_scatter_reduce(name):
    actual = compute_value_and_gradient(make_reduce_fn(name.removeprefix("a")))
    assert_arrays_close(actual, PYTORCH["scatter_reduce"][name])


JRAPH = {
    "segment_sum": make_reduce_fn("sum"),
    "segment_mean": make_reduce_fn("mean"),
    "segment_variance": make_reduce_fn("var"),
    "segment_max_or_constant": make_reduce_fn("max"),
    "segment_min_or_constant": make_reduce_fn("min"),
    "segment_softmax": lambda x: ox.segment_softmax(x, RECEIVERS, 4),
    "segment_normalize": lambda x: ox.segment_normalize(x, RECEIVERS, 4, eps=1e-8),
    "partition_softmax": lambda x: ox.lengths_softmax(x, [2, 0, 4]),
}


@pytest.mark.parametrize("name", JRAPH)
def test_jraph(name):
    jraph_fn = getattr(pytest.importorskip("jraph"), name)
    segments = (jnp.array([2, 0, 4]), 6) if "partition" in name else (RECEIVERS, 4)
    expected = compute_value_and_gradient(lambda x: jraph_fn(x, *segments))
    assert_arrays_close(compute_value_and_gradient(JRAPH[name]), expected)
