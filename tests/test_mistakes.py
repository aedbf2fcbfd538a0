"""Tests that each common usage mistake raises an error that says how to fix it."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox

ONES, SGD = jnp.ones(2), optax.sgd(0.1)
CLIP = ox.clip_by_adaptive_norm()


def run_update(tx, **extra_args):
    return jax.jit(tx.update)(ONES, tx.init(ONES), ONES, **extra_args)[1]


# Maps a phrase that an error message must contain to a function that causes the error.
MISTAKES = {
    "such as optax.adam(1e-3), got 4": lambda: ox.accumulate(4, SGD),
    "update(grads, state, params)": lambda: CLIP.update(ONES, ONES, CLIP.init(ONES)),
    "sequence(schedules, boundaries)": lambda: ox.sequence([10], [0.1, 0.2]),
    "cosine(initial, final, steps)": lambda: ox.cosine(3e-4, 10_000, 0.0),
    "weight=number_of_tokens": lambda: run_update(ox.accumulate(SGD, ox.by_weight(9))),
    "its argument is weight=": lambda: run_update(ox.accumulate(SGD, 2), weights=9),
    "(a) & (b) for `a and b`": lambda: run_update(
        ox.accumulate(SGD, ox.by_rules(1, (lambda s: s > 1 and s < 5, 2)))
    ),
    "jnp.where(c, a, b)": lambda: run_update(
        ox.accumulate(SGD, lambda s: 2 if s < 9 else 8)
    ),
    "threshold needs a concrete": lambda: run_update(
        ox.clip_by_adaptive_norm(lambda s: max(s, 1))
    ),
    "write by_weight()": lambda: ox.accumulate(SGD, ox.by_weight),
    "with the name= argument": lambda: ox.metrics(run_update(optax.chain(CLIP, CLIP))),
    "whole state of an optimizer that includes accumulate": lambda: ox.accumulation_status(
        run_update(CLIP)
    ),
    "Pass the whole state, or the nnx.Optimizer": lambda: ox.diagnose({"params": ONES}),
}


@pytest.mark.parametrize("advice", MISTAKES)
def test_error_message_contains_the_fix(advice):
    with pytest.raises(ValueError, match=re.escape(advice)):
        MISTAKES[advice]()
