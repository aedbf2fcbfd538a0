"""Tests that `parameters_moved` is true exactly when an update changed the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox

SGD = optax.sgd(1.0)
WINDOW, SKIP = ox.accumulate(SGD, 2), ox.skip_spikes(SGD, 10.0)
GRADIENTS = [1.0, 1.0, 99.0, 1.0, 1.0, 99.0, 99.0, 1.0, 1.0]


def assert_flag_matches_movement(tx, gradients, **options):
    @jax.jit
    def run_step(params, state, grad):
        updates, state = tx.update([grad, grad], state, params)
        has_moved = (updates[0] != 0) | (updates[1] != 0)
        return state, has_moved, ox.parameters_moved(state, **options)

    params = [jnp.ones(()), jnp.ones(())]
    state = tx.init(params)
    for index, grad in enumerate(gradients):
        state, expected, actual = run_step(params, state, jnp.float32(grad))
        assert actual == expected, index


def skip_large_updates(*args):
    return optax.skip_large_updates(*args, max_squared_norm=100.0)


OPTIMIZERS = {
    "adamw after skip": optax.chain(
        ox.skip_spikes(optax.identity(), 10.0), optax.adamw(0.1)
    ),
    "scale after skip": optax.chain(SKIP, optax.scale(0.5)),
    "skip in window": ox.accumulate(SKIP, 2),
    "MultiSteps that skips": optax.MultiSteps(
        SGD, 2, should_skip_update_fn=skip_large_updates
    ),
    "apply_every": optax.chain(SGD, optax.apply_every(3)),
    "one group accumulates": optax.partition({0: WINDOW, 1: SGD}, [0, 1]),
    "both groups wait": optax.partition({0: WINDOW, 1: SKIP}, [0, 1]),
    "masked groups": optax.chain(
        optax.masked(WINDOW, [True, False]), optax.masked(SKIP, [False, True])
    ),
    "frozen group": optax.selective_transform(WINDOW, freeze_mask=[False, True]),
}


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_flag_is_true_exactly_when_parameters_move(tx):
    assert_flag_matches_movement(tx, GRADIENTS)


def test_apply_every_has_not_moved_before_the_first_call():
    assert not ox.parameters_moved(optax.apply_every(2).init(jnp.ones(2)))


def test_apply_if_finite_moves_after_it_gives_up():
    tx = optax.apply_if_finite(SGD, 2)
    assert_flag_matches_movement(tx, [1.0, *[np.nan] * 4, 1.0], max_consecutive_errors=2)


def test_other_tuples_in_a_train_state_are_ignored():
    state = WINDOW.init(jnp.ones(2))
    assert not ox.parameters_moved({"params": (jnp.ones(2),), "opt_state": state})


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.apply_if_finite(SGD, 2), "max_consecutive_errors="),
        (optax.conditionally_mask(SGD, lambda step: step > 0), "conditionally_mask"),
        (
            optax.conditionally_transform(SKIP, lambda step: step > 0),
            "conditionally_transform",
        ),
        (
            optax.MultiSteps(
                SGD, 2, should_skip_update_fn=lambda *_: (jnp.array(False), {"norm": 0.0})
            ),
            "should_skip_update_fn",
        ),
    ],
)
def test_wrapper_whose_state_does_not_record_a_step_raises(tx, message):
    with pytest.raises(ValueError, match=message):
        ox.parameters_moved(tx.init(jnp.ones(2)))
