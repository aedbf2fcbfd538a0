"""Tests `collect_statistics(stacked=axis)`, on one device and on meshes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext._xla.platforms import override_platform

# The `(scale, offset)` of each layer's values. They differ so much that each layer needs
# different protection against overflow, underflow or cancellation.
LAYERS = [(1, 0.5), (1, 1e4), (1e30, 0.5), (1e-30, -1e4)]


def create_stacked_leaf(layer_shape, axis):
    rng = np.random.default_rng(0)
    layers = [(rng.standard_normal(layer_shape) + offset) * x for x, offset in LAYERS]
    return np.float32(np.stack(layers, axis))


def measure_layers(grads, stacked, **options):
    tx = ox.collect_statistics(stacked=stacked, **options)
    return tx.update(grads, tx.init(grads))[1]


def assert_layers_match_numpy(state, prefix, leaf, axis):
    metrics = ox.fetch_metrics(state)
    assert f"{prefix}/{len(LAYERS)}/size" not in metrics
    for index, layer in enumerate(np.moveaxis(np.float64(leaf), axis, 0)):
        expected = {
            "mean": layer.mean(),
            "std_dev": layer.std(),
            "max": layer.max(),
            "min": layer.min(),
            "norm": np.linalg.norm(layer.ravel()),
            "size": layer.size,
        }
        actual = {field: metrics[f"{prefix}/{index}/{field}"] for field in expected}
        assert actual == pytest.approx(expected, rel=1e-4, abs=0)


def create_mesh(axis_type):
    axis_types = (getattr(jax.sharding.AxisType, axis_type),) * 2
    return jax.make_mesh((2, 2), ("x", "y"), axis_types, devices=jax.devices("cpu"))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_layer_axis_can_differ_between_leaves(platform):
    axes = {"first": 0, "middle": 1, "last": -1, "vector": np.int64(0)}
    shapes = {"first": (6, 5), "middle": (6, 3, 5), "last": (6, 5), "vector": ()}
    grads = {name: create_stacked_leaf(shapes[name], axes[name]) for name in axes}
    with override_platform(platform):
        state = measure_layers({**grads, "embed": jnp.ones(3)}, {**axes, "embed": False})
    for name, leaf in grads.items():
        assert_layers_match_numpy(state, f"grad/{name}", leaf, axes[name])
    assert ox.fetch_metrics(state)["grad/embed/size"] == 3


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("platform", "axis_type", "axis", "spec"),
    [
        ("cpu", "Auto", 1, jax.P("x", None, "y")),
        ("cpu", "Auto", 2, jax.P(None, "x", "y")),
        ("cpu", "Explicit", 1, jax.P("x", "y", None)),
        ("cpu", "Explicit", 2, jax.P("y", "x", None)),
        ("cuda", "Explicit", 1, jax.P(None, "x", "y")),
    ],
)
def test_sharded_layers_are_measured_without_moving_them(platform, axis_type, axis, spec):
    mesh, leaf = create_mesh(axis_type), create_stacked_leaf((202, 206), axis)
    grads = jax.device_put(leaf, jax.NamedSharding(mesh, spec))
    with override_platform(platform), jax.set_mesh(mesh):
        compiled = jax.jit(lambda x: measure_layers(x, axis)).lower(grads).compile()
    assert_layers_match_numpy(compiled(grads), "grad", leaf, axis)
    collective = r"= (.*?) (?:all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\("
    result_types = re.findall(collective, compiled.as_text())
    assert result_types
    # Every shard of `leaf` has an axis longer than 100. If no communicated array has a
    # dimension of three or more digits, no shard is communicated.
    assert not [x for x in result_types if re.search(r"[\[,]\d{3,}[,\]]", x)]


def test_shards_of_each_layer_are_pooled_inside_shard_map():
    leaf = create_stacked_leaf((6, 8), axis=1)
    measure_shards = jax.shard_map(
        lambda x: measure_layers(x, 1, axis_name=("x", "y")),
        mesh=create_mesh("Auto"),
        in_specs=jax.P("x", None, "y"),
        out_specs=jax.P(),
    )
    assert_layers_match_numpy(jax.jit(measure_shards)(leaf), "grad", leaf, 1)


@pytest.mark.optimized
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_stacked_leaf_is_not_copied(axis):
    shape = np.insert([512, 1024], axis, 12)
    leaf = jax.ShapeDtypeStruct(shape, jnp.float32)
    compiled = jax.jit(lambda x: measure_layers(x, axis)).lower(leaf).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 4 * leaf.size
