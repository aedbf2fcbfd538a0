"""Tests realistic inputs on which common implementations give wrong results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import eager_and_jit, run_updates


@eager_and_jit
def test_clipping_four_shards_to_one_gives_a_norm_of_one(wrap):
    tx = ox.clip_by_adaptive_norm(1.0, axis_name="x")
    clip = jax.shard_map(
        lambda grad: tx.update(grad, tx.init(grad))[0],
        mesh=jax.sharding.Mesh(jax.devices("cpu"), "x"),
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    )
    np.testing.assert_allclose(wrap(clip)(np.full(4, 7, np.float32)), 0.5, rtol=1e-6)


@eager_and_jit
def test_moving_mean_ignores_a_nan(wrap):
    tx = ox.clip_by_adaptive_norm(ox.ema_threshold(2.0, warmup_steps=1))
    updates, state = run_updates(tx, [1.0, np.nan, 9.0], wrap)
    np.testing.assert_allclose(updates, [1, 0, 2], rtol=1e-6)
    assert ox.metrics(state)["clip/nonfinite_steps"] == 1


def test_hyperparam_dtype_keeps_adam_finite_on_bfloat16():
    adam = optax.inject_hyperparams(optax.adam, hyperparam_dtype=jnp.float32)
    tx = ox.skip_spikes(adam(ox.constant(0.5)))
    (update,), state = run_updates(tx, [jnp.ones((), jnp.bfloat16)])
    assert ox.metrics(state)["hyperparams/b2"] == pytest.approx(0.999)
    assert float(update) == pytest.approx(-0.5, rel=0.01)


@pytest.mark.parametrize(
    "create",
    [
        lambda axis: ox.clip_by_adaptive_norm(axis_name=axis),
        lambda axis: ox.skip_spikes(optax.identity(), axis_name=axis),
        lambda axis: ox.collect_statistics(axis_name=axis),
    ],
)
def test_replicas_under_pmap_are_not_counted_as_shards(create):
    def compute_norm(axis_name):
        def measure_norm(grad):
            tx = create(axis_name)
            metrics = ox.metrics(tx.update(grad, tx.init(grad))[1])
            return next(
                x for key, x in metrics.items() if key.endswith(("/norm", "/pre_clip_norm"))
            )

        return jax.pmap(measure_norm, "x", backend="cpu")(np.float32([[3, 4]] * 4))[0]

    with pytest.raises(ValueError, match=r"AllSharded\('x'\)"):
        compute_norm("x")
    assert (compute_norm(None), compute_norm(ox.AllSharded("x"))) == (5, 10)
