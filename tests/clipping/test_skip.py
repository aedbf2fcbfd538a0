"""Tests which steps `skip_spikes` skips, and what a skipped step leaves unchanged."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import (
    compile_step,
    create_random_tree,
    eager_and_jit,
    record_extra_args,
    run_updates,
    sample_lognormal,
    scan_updates,
)

IDENTITY = optax.identity()
SKIP_BY_LOSS = ox.skip_spikes(IDENTITY, value_threshold=ox.zscore_threshold(6))


@pytest.mark.parametrize(("scale", "seed"), [(1e-6, 0), (1.0, 1), (1e6, 2)])
def test_the_default_skips_only_spikes_at_any_loss_scale(scale, seed):
    norms = sample_lognormal(seed, 4000) * scale
    norms[[2000, 2010]] *= 100
    norms[3000:] *= 10
    output, _, state = scan_updates(
        ox.skip_spikes(IDENTITY), norms, value=sample_lognormal(9 + seed, 4000)
    )
    skipped = output == 0
    assert skipped[:2000].mean() < 0.005
    assert skipped[[2000, 2010]].all()
    assert skipped[3100:].mean() < 0.005
    assert ox.metrics(state)["skip/skipped_steps"] == skipped.sum()


@eager_and_jit
@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(0.1),
        optax.sgd(0.1, 0.9, nesterov=True),
        optax.chain(optax.trace(0.5), optax.add_noise(1.0, 0.5, jax.random.key(0))),
        optax.adafactor(0.1),
        ox.accumulate(optax.lion(0.1), 2),
    ],
    ids=["adamw", "sgd", "noise", "adafactor", "accumulate"],
)
def test_skipped_steps_leave_the_inner_state_unchanged(wrap, inner):
    tx, healthy = ox.skip_spikes(inner), [create_random_tree(seed) for seed in range(6)]
    spikes = [create_random_tree(7, scale=scale) for scale in (100, np.nan, 1e30)]
    first, before = run_updates(tx, healthy[:3], wrap)
    skipped, after = run_updates(tx, spikes, wrap, params=healthy[0], state=before)
    chex.assert_trees_all_equal(skipped, optax.tree.zeros_like(spikes))
    chex.assert_trees_all_equal(after["skip"].inner_state, before["skip"].inner_state)
    assert ox.metrics(after)["skip/consecutive_skips"] == 3
    rest, _ = run_updates(tx, healthy[3:], wrap, params=healthy[0], state=after)
    chex.assert_trees_all_close(
        first + rest, run_updates(inner, healthy)[0], rtol=1e-4, atol=1e-7
    )


@pytest.mark.parametrize("level", [5.0, 0.0, -5.0])
def test_loss_spikes_are_skipped_for_a_loss_of_any_sign(level):
    losses = np.random.default_rng(0).normal(level, 0.1, 1500)
    losses[500] += 3
    losses[600] -= 0.6
    losses[700] = np.nan
    losses[1000:] += 3
    output, _, state = scan_updates(SKIP_BY_LOSS, np.ones(1500), value=losses)
    skipped = np.flatnonzero(output == 0).tolist()
    assert skipped[:3] == [500, 700, 1000]
    assert skipped[-1] < 1020
    assert ox.metrics(state)["skip/nonfinite_steps"] == 1


@pytest.mark.parametrize(
    "threshold",
    [
        -1.0,
        ox.quantile_threshold(0.5, multiplier=1.5),
        ox.ema_threshold(1.5, warmup_steps=1),
    ],
)
def test_other_thresholds_accept_a_negative_loss(threshold):
    tx = ox.skip_spikes(IDENTITY, value_threshold=threshold)
    assert run_updates(tx, [1.0] * 4, value=[-2.0, -1.9, -0.5, -9.0])[0] == [1, 1, 0, 1]


def test_inside_accumulate_the_mean_loss_is_compared_and_forwarded():
    tx = ox.accumulate(ox.skip_spikes(record_extra_args("value"), value_threshold=3.0), 2)
    output, state = run_updates(tx, [1.0] * 4, value=[1.0, 4.0, 2.0, 5.0])
    assert output == [0, 1, 0, 0]
    assert optax.tree.get(state, "value") == 2.5


def test_side_effects_are_skipped_too():
    calls = []
    spy = optax.stateless(lambda g, _: jax.debug.callback(calls.append, g) or g)
    run_updates(ox.skip_spikes(spy, 2.0), [1.0, 3.0])
    jax.effects_barrier()
    assert calls == [1]


def test_a_skipped_nan_stays_out_of_meta_gradients():
    def sum_updates(rate):
        return sum(run_updates(ox.skip_spikes(optax.sgd(rate)), [1.0, np.nan, 2.0])[0])

    assert jax.grad(sum_updates)(0.1) == -3


@pytest.mark.optimized
def test_the_step_allocates_no_leaf_sized_temporary():
    params = [jnp.ones((256, 256)) for _ in range(8)]
    compiled = compile_step(ox.skip_spikes(optax.adamw(1e-3)), params)
    assert compiled.memory_analysis().temp_size_in_bytes < params[0].nbytes


def test_a_spike_in_one_leaf_skips_all_leaves():
    healthy = [jnp.ones(9)] * 8
    tx, spike = ox.skip_spikes(optax.adam(0.1)), [*healthy[:-1], jnp.full(9, 1e3)]
    before = run_updates(tx, [healthy] * 4)[1]
    (updates,), after = run_updates(tx, [spike], state=before)
    assert not np.any(updates)
    chex.assert_trees_all_equal(after["skip"].inner_state, before["skip"].inner_state)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="needs the loss"):
        run_updates(ox.skip_spikes(IDENTITY, value_threshold=1.0), [1.0])
    with pytest.raises(ValueError, match=r"inner must be .* got 2.0"):
        ox.skip_spikes(2.0, IDENTITY)
    with pytest.raises(ValueError, match=r"threshold must be .* got -1"):
        ox.skip_spikes(IDENTITY, -1)
    with pytest.raises(ValueError, match="value_threshold cannot be spike_threshold"):
        ox.skip_spikes(IDENTITY, value_threshold=ox.spike_threshold())


@pytest.mark.parametrize("level", [0.0, 0.6931])
def test_training_resumes_when_a_constant_loss_starts_to_vary(level):
    losses = level + np.array([0] * 50 + [0, 0.5, 0.4, 0.6] * 100)
    output, _, _ = scan_updates(SKIP_BY_LOSS, np.ones(len(losses)), value=losses)
    assert output[150:].all()


def test_a_loss_spike_is_detected_soon_after_the_initial_descent():
    losses = (
        2 + 8 * np.exp(-np.arange(201) / 20) + np.random.default_rng(0).normal(0, 0.02, 201)
    )
    losses[200] = 6
    output, _, _ = scan_updates(SKIP_BY_LOSS, np.ones(201), value=losses)
    assert np.flatnonzero(output == 0).tolist() == [200]


def test_an_inner_optimizer_that_changes_shapes_raises():
    with pytest.raises(ValueError, match="shapes of the gradients"):
        run_updates(
            ox.skip_spikes(optax.stateless(lambda g, _: g.sum(0))), [jnp.ones((4, 1))]
        )


SCHEDULE = ox.warmup_stable_decay(1.0, 100, 800, 100)


@pytest.mark.parametrize(
    "inner",
    [
        optax.scale_by_schedule(SCHEDULE),
        optax.inject_hyperparams(optax.scale)(SCHEDULE),
        optax.inject_hyperparams(optax.scale)(ox.on_weight(lambda n: SCHEDULE(n / 8))),
        ox.lazy_rows(optax.scale_by_schedule(SCHEDULE)),
        ox.clip_by_adaptive_norm(SCHEDULE),
    ],
    ids=["plain", "injected", "on_weight", "lazy", "threshold"],
)
def test_schedules_advance_on_skipped_steps(inner):
    norms = np.ones(1001)
    norms[5:525:20], norms[15:535:20] = 100, np.nan
    output, _, _ = scan_updates(ox.skip_spikes(inner, 2.0), norms, weight=np.full(1001, 8))
    np.testing.assert_allclose(output, SCHEDULE(np.arange(1001)) * (norms == 1), atol=1e-5)


@eager_and_jit
def test_a_skip_advances_schedules_but_not_the_bias_correction(wrap):
    windowed = optax.chain(
        ox.accumulate(optax.sgd(SCHEDULE), 2),
        optax.MultiSteps(optax.sgd(SCHEDULE), 2).gradient_transformation(),
    )
    tx = ox.skip_spikes(
        optax.chain(optax.adamw(SCHEDULE, weight_decay=SCHEDULE), windowed), 2.0
    )
    _, state = run_updates(tx, [1.0, 9.0, 9.0], wrap)
    counts = [count for _, count in optax.tree.get_all_with_path(state, "count")]
    assert counts == [1, 3, 3, 0, 0]
