"""Compares `low_precision_state` with the same optimizer using a float32 state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox

ADAM = optax.adam(1e-2)


def run_steps(tx, params, get_gradient, step_count):
    """Runs `step_count` steps of `tx`, and returns the final parameters and state.

    `get_gradient` maps the index of a step to its gradient.
    """

    def run_step(step, carry):
        return ox.apply_gradients(tx, get_gradient(step), carry[1], carry[0])

    return jax.lax.fori_loop(0, step_count, run_step, (params, tx.init(params)))


def test_second_moment_decays_as_in_float32():
    def get_gradient(step):
        return jnp.full(2000, jnp.where(step < 1000, 1.0, 0.05))

    _, state = run_steps(ox.low_precision_state(ADAM), jnp.zeros(2000), get_gradient, 4000)
    nu = optax.tree.get(state, "nu")
    expected = (1 - 0.999**1000) * 0.999**3000 + 0.05**2 * (1 - 0.999**3000)
    assert nu.dtype == jnp.bfloat16
    assert np.float64(nu).mean() == pytest.approx(expected, rel=0.01)


def test_only_moments_are_stored_in_low_precision():
    # Muon's state has a vector of three coefficients, with the same shape as "bias".
    # `inject_hyperparams` stores a scalar, with the same shape as "gain".
    # `low_precision_state` must not mistake either for a moment of that parameter.
    params = {"kernel": jnp.ones((3, 2)), "bias": jnp.ones(3), "gain": jnp.ones(())}
    inner = optax.chain(optax.contrib.muon(0.1), optax.inject_hyperparams(optax.scale)(0.1))
    for path, leaf in jax.tree.leaves_with_path(ox.low_precision_state(inner).init(params)):
        name = jax.tree_util.keystr(path)
        assert (leaf.dtype == jnp.bfloat16) == (".mu[" in name or ".nu[" in name), name


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: ox.accumulate(tx, 2),
        lambda tx: ox.skip_spikes(tx, 100.0),
        lambda tx: ox.dynamic_loss_scale(tx, initial=1),
    ],
    ids=["alone", "accumulate", "skip_spikes", "dynamic_loss_scale"],
)
def test_follows_the_float32_run_inside_wrappers(wrap):
    gradients = jnp.bfloat16(np.random.default_rng(0).normal(0.5, 1, (20, 32)))
    tx, params = wrap(ox.low_precision_state(ADAM)), jnp.zeros(32)
    actual, state = run_steps(tx, params, gradients.__getitem__, 20)
    expected, _ = run_steps(wrap(ADAM), params, jnp.float32(gradients).__getitem__, 20)
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert optax.tree.get(state, "mu").dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "tx",
    [
        ox.lazy_rows(ox.low_precision_state(ADAM)),
        ox.low_precision_state(ox.lazy_rows(ADAM)),
    ],
    ids=["inside", "outside"],
)
def test_lazy_rows_keeps_untouched_moments(tx):
    table = jnp.zeros((6, 4))

    def get_gradient(step):
        row_index = jnp.where(step == 0, 0, 1 + step % 2)
        return ox.SparseRows(row_index[None], jnp.ones((1, 4)), table.shape)

    actual, state = run_steps(tx, table, get_gradient, 20)
    expected, _ = run_steps(ox.lazy_rows(ADAM), table, get_gradient, 20)
    np.testing.assert_allclose(actual, expected, rtol=0.02)
    mu = optax.tree.get(state, "mu")
    assert mu.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(mu[0]), 0.1, rtol=2**-7)
    assert not mu[3:].any()


@pytest.mark.parametrize(
    "inner",
    [
        optax.chain(optax.adam(1e-4), ox.round_stochastically()),
        ox.master_weights(optax.adam(1e-4)),
    ],
    ids=["round_stochastically", "master_weights"],
)
def test_inner_handling_of_half_precision_parameters_still_works(inner):
    params = jnp.ones(4000, jnp.bfloat16)
    actual, _ = run_steps(ox.low_precision_state(inner), params, lambda _: params, 78)
    assert 1 - np.float64(actual).mean() == pytest.approx(78e-4, rel=0.05)


def test_values_beyond_the_range_of_the_dtype_are_clamped():
    tx, grads = ox.low_precision_state(ADAM, jnp.float16), jnp.full(2, 1e5)
    _, state = jax.jit(tx.update)(grads, tx.init(grads))
    assert optax.tree.get(state, "nu").tolist() == [65504] * 2


def test_seed_selects_the_random_numbers():
    def compute_state(seed):
        tx, grads = ox.low_precision_state(optax.trace(0.9), seed=seed), jnp.full(64, 0.3)
        return tx.update(grads, tx.init(grads))[1].inner_state.trace

    chex.assert_trees_all_equal(compute_state(0), compute_state(0))
    assert (compute_state(0) != compute_state(1)).any()


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="dtype must be a floating-point"):
        ox.low_precision_state(ADAM, jnp.int8)
    with pytest.raises(ValueError, match="the state that its own init returned"):
        ox.low_precision_state(ADAM).update(1.0, ADAM.init(1.0))


@pytest.mark.examples
def test_demo_model_ends_within_2_percent_of_the_float32_loss():
    from benchmarks.half_precision import compute_held_out_losses

    losses = compute_held_out_losses(
        steps=300, rows=2, run_names=["float32", "low_precision_state"]
    )
    assert losses["low_precision_state"] == pytest.approx(losses["float32"], rel=0.02)
