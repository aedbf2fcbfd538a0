"""A small regression problem, and its reference result on one device."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext as ox

SHARDED = {
    "up": {"kernel": jax.P("data", "model"), "bias": jax.P("model")},
    "down": {"kernel": jax.P("model", None), "bias": jax.P(None)},
}
REPLICATED = jax.tree.map(lambda _: jax.P(), SHARDED)

# A `jax.jit` that compiles faster by disabling machine code optimization. That optimization
# takes most of the compile time, and does not affect sharding.
jit_unoptimized = functools.partial(
    jax.jit, compiler_options={"xla_backend_optimization_level": 0}
)

_rng = np.random.default_rng(0)


def _sample_normal(*shape):
    return _rng.normal(0, 0.5, shape).astype(np.float32)


PARAMS = {
    "up": {"kernel": _sample_normal(4, 8), "bias": _sample_normal(8)},
    "down": {"kernel": _sample_normal(8, 2), "bias": _sample_normal(2)},
}
# Each batch is `(inputs, targets, mask)`. The targets of one batch are NaN. Those of
# another are so large that its gradient must be rescaled to compute the norm without
# overflow. Training on all batches ends with a partly accumulated gradient.
BATCHES = [
    (_sample_normal(8, 4), scale * _sample_normal(8, 2), np.arange(8) < 3 + index % 5)
    for index, scale in enumerate([1, 1, 2, np.nan, 1, 1e12, 2, 3, 1, 1, 1])
]


def create_full_chain(**options):
    optimizer = optax.chain(
        ox.clip_by_adaptive_norm(ox.quantile_threshold(0.5), per_leaf=True, **options),
        optax.adamw(0.01),
    )
    return ox.accumulate(
        optax.chain(
            ox.collect_statistics(per_leaf=True, **options),
            ox.skip_spikes(optimizer, **options),
        ),
        steps=2,
        **options,
    )


TX = create_full_chain()


def make_mesh(axis_type="Auto", shape=(2, 2)):
    types = (jax.sharding.AxisType[axis_type],) * 2
    return jax.make_mesh(shape, ("data", "model"), types, devices=jax.devices("cpu"))


def shard_tree(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))


def predict_outputs(params, x):
    for layer in (params["up"], params["down"]):
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"][None])
    return x


def compute_gradients(apply, params, batch):
    """Returns the gradient of the mean loss, and the extra arguments for `update`."""
    x, y, mask = batch

    def loss_fn(params):
        return jnp.mean(((apply(params, x) - y) ** 2).sum(1), where=mask)

    value, grads = jax.value_and_grad(loss_fn)(params)
    return grads, {"value": value, "weight": mask.sum()}


def run_step(params, state, batch, apply=predict_outputs, update=TX.update):
    grads, extras = compute_gradients(apply, params, batch)
    updates, state = update(grads, state, params, **extras)
    return optax.apply_updates(params, updates), state


jitted_step = jit_unoptimized(run_step)


def train_model(step, params, state, batches=BATCHES):
    for batch in batches:
        # Wait for each step. On a CPU with few cores, several queued programs that
        # communicate between devices can deadlock while they wait for threads.
        params, state = jax.block_until_ready(step(params, state, batch))
    return params, state


@functools.cache
def _train_on_one_device():
    with jax.set_mesh(None):
        params, state = train_model(jitted_step, PARAMS, TX.init(PARAMS))
        metrics = jax.device_get(ox.metrics(state))
    assert metrics["accumulate/nonfinite_steps"] == metrics["skip/skipped_steps"] == 1
    assert metrics["clip/clipped_steps"] > 0
    return jax.device_get(params), metrics


def assert_equals_one_device(params, state):
    actual = jax.device_get((params, ox.metrics(state)))
    chex.assert_trees_all_close(actual, _train_on_one_device(), rtol=1e-4, atol=1e-6)


def assert_state_sharding(params, state):
    """Asserts that each array in `state` is sharded like the parameter of equal shape.

    An array whose shape matches no leaf of `params` must be replicated.
    """
    by_shape = {param.shape: param.sharding for param in jax.tree.leaves(params)}
    replicated = jax.NamedSharding(jax.tree.leaves(params)[0].sharding.mesh, jax.P())
    for path, leaf in jax.tree.leaves_with_path(state):
        expected = by_shape.get(leaf.shape, replicated)
        assert leaf.sharding.is_equivalent_to(expected, leaf.ndim), path
