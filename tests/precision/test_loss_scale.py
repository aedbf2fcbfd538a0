"""Tests `dynamic_loss_scale` with and without gradient accumulation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import record_extra_args, run_updates, scan_updates

ADAM = optax.adam(ox.linear(0.1, 0.0, 100))


def test_windows_stay_aligned_with_the_data_and_every_overflow_is_counted():
    rng = np.random.default_rng(0)
    grads = np.float32(np.float16(rng.normal(0, 0.01, (200, 3)) * 1024)) / 1024
    overflows, tokens = rng.random(200) < 0.1, np.float32(rng.integers(1, 9, 200))
    tx = ox.dynamic_loss_scale(ox.accumulate(ADAM, 4), initial=2**20, growth_interval=8)

    @jax.jit
    def run_step(params, state, grad, overflow, weight):
        scaled = (grad * ox.loss_scale(state)).astype(jnp.float16)
        scaled = scaled.at[1].set(jnp.where(overflow, jnp.inf, scaled[1]))
        return *ox.apply_gradients(tx, scaled, state, params, weight=weight), scaled

    params = expected = jnp.zeros(3)
    state, adam = tx.init(params), ADAM.init(params)
    for i in range(200):
        params, state, scaled = run_step(params, state, grads[i], overflows[i], tokens[i])
        overflows[i] = not np.isfinite(scaled).all()
        assert ox.accumulation_status(state).micro_step == (i + 1) % 4
        chex.assert_tree_all_finite(state)
    for window, weights in zip(
        grads.reshape(50, 4, 3), (tokens * ~overflows).reshape(50, 4), strict=True
    ):
        if weights.any():
            updates, adam = ADAM.update(jnp.float32(weights @ window / weights.sum()), adam)
            expected += updates
    np.testing.assert_allclose(params, expected, atol=1e-4)
    metrics = ox.metrics(state)
    assert metrics["loss_scale/nonfinite_steps"] == overflows.sum() > 15
    assert metrics["accumulate/nonfinite_steps"] == overflows.sum()


def test_scale_halves_and_doubles_within_bounds():
    tx = ox.dynamic_loss_scale(optax.sgd(1.0), initial=4, growth_interval=2)
    grads = np.array([8, np.inf, 8, 8, 8, np.nan, np.nan, np.nan, 8])
    updates, scales, _ = scan_updates(tx, grads, ox.loss_scale)
    assert scales.tolist() == [4, 2, 2, 4, 4, 2, 1, 1, 1]
    assert (-updates).tolist() == [2, 0, 4, 4, 2, 0, 0, 0, 8]
    assert scan_updates(tx, np.zeros(300), ox.loss_scale)[1][-1] == 2**32


def test_overflow_advances_schedules_but_not_moments():
    tx = ox.dynamic_loss_scale(ox.skip_spikes(ADAM))
    _, before = run_updates(tx, [1.0])
    _, after = run_updates(tx, [np.inf], state=before)
    old, new = (x["loss_scale"].inner_state["skip"].inner_state for x in (before, after))
    chex.assert_trees_all_equal(old[0], new[0])
    assert new[1].count == 2
    assert ox.parameters_moved(before)
    assert not ox.parameters_moved(after)


def test_small_gradients_survive_and_value_is_passed_on():
    tx, grads = ox.dynamic_loss_scale(record_extra_args("value")), jnp.float16([2**-20])
    updates, state = tx.update(grads, tx.init(grads), grads, value=3.0)
    assert updates == 2.0**-35
    assert state["loss_scale"].inner_state == {"value": 3}


def test_nan_in_a_batch_of_weight_zero_is_not_an_overflow():
    tx = ox.dynamic_loss_scale(ox.accumulate(ADAM, 2))
    _, state = run_updates(tx, [np.nan, 1.0], weight=[0, 1])
    assert ox.loss_scale(state) == 2**15
    assert ox.metrics(state)["loss_scale/nonfinite_steps"] == 0
    assert ox.parameters_moved(state)


def test_windows_of_multisteps_stay_aligned_with_the_data():
    tx = ox.dynamic_loss_scale(optax.MultiSteps(optax.sgd(1.0), 2), initial=1)
    assert run_updates(tx, [np.inf, 4.0, 2.0, 2.0])[0] == [0, -2, 0, -2]


@pytest.mark.parametrize("initial", [0.5, 2.0**-4])
def test_scale_below_1_loses_one_step_for_each_growth(initial):
    tx = ox.dynamic_loss_scale(optax.sgd(1.0), initial=initial, growth_interval=1000)

    def run_step(state, _):
        # In float16, this gradient overflows at any scale above `initial`.
        grad = jnp.float16(60_000 / initial * ox.loss_scale(state))
        return tx.update(grad, state)[1], None

    state, _ = jax.lax.scan(run_step, tx.init(0.0), length=5010)
    assert ox.metrics(state)["loss_scale/nonfinite_steps"] == 5
    assert ox.loss_scale(state) == initial
    assert ox.diagnose(state) == []


DECAYING_SGD = optax.sgd(ox.linear(1.0, 0.0, 10))
UNCLIPPED = {"loss_scale": 1, "clip_threshold": None, "statistics": False}


@pytest.mark.parametrize(
    ("tx", "window_length"),
    [
        (ox.dynamic_loss_scale(DECAYING_SGD, initial=1), 1),
        (ox.dynamic_loss_scale(ox.accumulate(DECAYING_SGD, 1), initial=1), 1),
        (ox.dynamic_loss_scale(ox.accumulate(DECAYING_SGD, 3), initial=1), 3),
        (ox.dynamic_loss_scale(optax.MultiSteps(DECAYING_SGD, 1), initial=1), 1),
        (ox.stabilize_optimizer(DECAYING_SGD, **UNCLIPPED), 1),
        (ox.stabilize_optimizer(DECAYING_SGD, accumulation_steps=1, **UNCLIPPED), 1),
    ],
)
def test_overflowed_step_advances_the_schedule_once(tx, window_length):
    updates, _, _ = scan_updates(tx, np.repeat([np.inf, 1.0], window_length))
    assert updates[-1] == pytest.approx(-0.9)


def test_skipped_step_advances_each_kind_of_optax_schedule():
    schedule = optax.constant_schedule(0.1)
    inner = optax.chain(
        optax.scale_by_adam(),
        optax.add_decayed_weights(schedule),
        optax.scale_by_schedule(schedule),
        optax.inject_hyperparams(optax.scale)(schedule),
    )
    _, state = run_updates(ox.dynamic_loss_scale(inner), [np.inf])
    adam, decay, scaling, injected = state["loss_scale"].inner_state
    assert adam.count == 0
    assert (
        decay.count == scaling.count == injected.hyperparams_states["step_size"].count == 1
    )


def test_diagnose_reports_a_falling_scale_but_not_a_settled_one():
    def get_finding_kinds(overflows):
        *_, state = scan_updates(
            ox.dynamic_loss_scale(ADAM), np.where(overflows, np.inf, 1)
        )
        return [finding.kind for finding in ox.diagnose(state)]

    assert get_finding_kinds(np.arange(1000) % 100 == 0) == ["falling_loss_scale"]
    assert get_finding_kinds(np.arange(1000) < 10) == []


def test_partition_must_accumulate_in_all_groups_or_none():
    groups = optax.partition({0: ox.accumulate(ADAM, 2), 1: ADAM}, [0, 1])
    with pytest.raises(ValueError, match="Only some parts"):
        run_updates(ox.dynamic_loss_scale(groups), [[jnp.ones(1)] * 2])
