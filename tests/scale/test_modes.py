import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox

RATE = ox.linear(0.5, 1.0, 2) * ox.cosine(1.0, 0.0, 100)


def test_jitted_steps_and_eager_readers_neither_transfer_nor_warn():
    inner = optax.chain(
        ox.collect_statistics(per_leaf=True, every=2),
        ox.clip_by_adaptive_norm(),
        ox.skip_spikes(optax.inject_hyperparams(optax.sgd)(ox.on_weight(RATE))),
    )
    tx = ox.accumulate(inner, ox.by_noise_scale(2, 4))
    grads, one = {"w": jnp.array([3.0, 4.0])}, jnp.ones(())
    with jax.transfer_guard("disallow"), warnings.catch_warnings(action="error"):
        state, update = jax.jit(tx.init)(grads), jax.jit(tx.update)
        for _ in range(2):
            updates, state = update(grads, state, grads, weight=one, value=one)
        metrics = ox.metrics(state)
        stats, status = ox.clipping_stats(state), ox.accumulation_status(state)
        first_rate = RATE(0)
    assert updates["w"].tolist() == pytest.approx([-0.6 * first_rate, -0.8 * first_rate])
    assert (metrics["grad/w/max"], stats.total_steps, status.step_count) == (4, 1, 1)
