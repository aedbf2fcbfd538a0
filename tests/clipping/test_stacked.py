"""Tests `clip_by_adaptive_norm(stacked=...)`, which clips each layer separately."""

import chex
import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext as ox
from optax_ext._clipping.stats import decode_leaf_paths
from tests.helpers import eager_and_jit, run_updates, scan_updates

LAYER_AXES = {"bias": None, "first": 0, "last": 2, "middle": 1}
STACKED = {"bias": False, "first": True, "last": -1, "middle": 1}
SHAPES = {"bias": (4,), "first": (4, 6), "last": (2, 4, 3), "middle": (4, 2, 6)}


def create_gradients(seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: np.float32(rng.normal(size=shape) * rng.lognormal(0, 1, shape))
        for name, shape in SHAPES.items()
    }


def clip_layers_in_numpy(array, axis, limit):
    array = np.float64(array)
    other_axes = tuple(x for x in range(array.ndim) if x != axis)
    norms = np.sqrt(np.sum(array**2, other_axes, keepdims=True))
    return array * limit / np.maximum(norms, limit)


def assert_clipped(actual, grads, limit):
    for name, axis in LAYER_AXES.items():
        expected = clip_layers_in_numpy(grads[name], axis, limit)
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5)


@eager_and_jit
def test_each_layer_is_clipped_like_numpy_at_any_scale(wrap):
    grads = create_gradients()
    grads["middle"][:, 1] *= 1e30
    tx = ox.clip_by_adaptive_norm(3.0, stacked=STACKED)
    (actual,), state = run_updates(tx, [jax.tree.map(jnp.asarray, grads)], wrap)
    assert_clipped(actual, grads, 3.0)
    assert decode_leaf_paths(state["clip"].leaf_paths) == [
        "bias",
        *(f"first/{layer}" for layer in range(4)),
        *(f"last/{layer}" for layer in range(3)),
        *(f"middle/{layer}" for layer in range(2)),
    ]


def test_a_spike_in_one_layer_leaves_the_other_layers_unchanged():
    grads = np.float32(np.random.default_rng(0).normal(0, 0.01, (100, 8, 3, 8)))
    grads[50::10, :, 1] *= 200
    actual, _, state = scan_updates(ox.clip_by_adaptive_norm(stacked=1), {"w": grads})
    layers = list(np.moveaxis(grads, 2, 0))
    expected, _, _ = scan_updates(ox.clip_by_adaptive_norm(per_leaf=True), layers)
    np.testing.assert_allclose(actual["w"], np.stack(expected, 2), rtol=1e-5)
    np.testing.assert_array_equal(actual["w"][:, :, ::2], grads[:, :, ::2])
    assert np.linalg.norm(actual["w"][50, :, 1]) < 0.2
    assert [finding.leaves for finding in ox.diagnose(state)] == [("w/1",)]


def test_nan_in_one_layer_zeroes_the_entire_gradient():
    grads = create_gradients()
    grads["first"][2, 0] = np.nan
    (actual,), _ = run_updates(ox.clip_by_adaptive_norm(3.0, stacked=STACKED), [grads])
    chex.assert_trees_all_equal(actual, jax.tree.map(np.zeros_like, grads))


SPECS = {"bias": P(), "first": P(None, "x"), "last": P("x"), "middle": P("x")}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_may_shard_the_layer_axis_or_another_axis(axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    specs, grads = SPECS | {"middle": P(None, "x")}, create_gradients()
    sharded = {
        k: jax.device_put(x, NamedSharding(mesh, specs[k])) for k, x in grads.items()
    }
    with jax.set_mesh(mesh):
        (actual,), _ = run_updates(
            ox.clip_by_adaptive_norm(3.0, stacked=STACKED), [sharded]
        )
    assert_clipped(actual, grads, 3.0)
    for name, leaf in actual.items():
        assert leaf.sharding.is_equivalent_to(sharded[name].sharding, leaf.ndim)


def test_axis_name_sums_the_shards_of_each_layer():
    mesh, grads = jax.make_mesh((2,), ("x",), (AxisType.Auto,)), create_gradients()
    tx = ox.clip_by_adaptive_norm(stacked=STACKED, axis_name="x")

    def update(specs):
        options = {"mesh": mesh, "in_specs": (specs, P()), "out_specs": (specs, P())}
        return jax.jit(jax.shard_map(tx.update, **options))(grads, tx.init(grads))[0]

    assert_clipped(update(SPECS), grads, 1.0)
    with pytest.raises(ValueError, match="stacked layers"):
        update(SPECS | {"first": P("x")})


@pytest.mark.parametrize(
    ("index_ndim", "axis"), [(2, 0), (2, 1), (2, 2), (1, 0), (1, 1)], ids=str
)
def test_sparse_leaves_are_clipped_like_dense_ones(index_ndim, axis):
    shape = (3, 5, 4)
    # The indices include a duplicate, and the value -1, which marks padding.
    indices = np.array([14, 0, 3, 3, -1, 12] if index_ndim == 2 else [2, 0, 2, -1])
    rows = np.random.default_rng(0).normal(size=(len(indices), *shape[index_ndim:]))
    tx = ox.clip_by_adaptive_norm(1.5, stacked={"a": axis, "b": False, "c": True})

    @jax.jit
    def clip_sparse(rows):
        sparse = ox.SparseRows(indices, rows, shape, stacked=index_ndim == 2)
        grads = {"a": sparse, "b": jnp.ones(4), "c": jnp.arange(6.0).reshape(2, 3)}
        clipped, _ = tx.update(grads, tx.init(ox.densify(grads)))
        assert isinstance(clipped["a"], ox.SparseRows)
        return ox.densify(grads), ox.densify(clipped)

    grads, actual = clip_sparse(np.float32(rows))
    for name, layer_axis in {"a": axis, "b": None, "c": 0}.items():
        expected = clip_layers_in_numpy(grads[name], layer_axis, 1.5)
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5)


def test_derivatives_match_finite_differences():
    tx = ox.clip_by_adaptive_norm(3.0, stacked=STACKED)
    grads = jax.tree.map(jnp.asarray, create_gradients())
    clip = jax.jit(lambda grads: tx.update(grads, tx.init(grads))[0])
    jax.test_util.check_grads(clip, (grads,), order=1, eps=1e-3, rtol=1e-2, atol=1e-2)


def test_an_axis_out_of_range_raises():
    with pytest.raises(ValueError, match="axis 1 of 'bias'"):
        ox.clip_by_adaptive_norm(stacked=1).init(create_gradients())
