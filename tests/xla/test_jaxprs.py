"""Tests the JAX internals behind `_xla/jaxprs.py`, so that a change in JAX fails here."""

import jax
import jax.numpy as jnp
import pytest

from optax_ext._xla import jaxprs


def test_is_checkpoint_recognizes_only_jax_checkpoint():
    def apply_both(x):
        return jax.jit(jnp.cos)(jax.checkpoint(jnp.sin)(x))

    equations = jax.make_jaxpr(apply_both)(1.0).eqns
    assert list(map(jaxprs.is_checkpoint, equations)) == [True, False]


def test_is_literal_distinguishes_constants_from_variables():
    (equation,) = jax.make_jaxpr(lambda x: jax.lax.add(x, 2.0))(1.0).eqns
    assert list(map(jaxprs.is_literal, equation.invars)) == [False, True]


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(jnp.sin),
        jax.checkpoint(jnp.sin),
        lambda x: jax.lax.cond(x > 0, jnp.sin, jnp.cos, x),
        lambda x: jax.lax.while_loop(lambda x: x > 0.5, jnp.sin, x),
        lambda x: jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=2)[0],
    ],
    ids=["jit", "checkpoint", "cond", "while_loop", "scan"],
)
def test_walk_equations_enters_nested_jaxprs(function):
    equations = jax.make_jaxpr(function)(1.0).eqns
    nested = [inner for outer in equations for inner in jaxprs.walk_equations(outer)]
    assert jax.lax.sin_p in [equation.primitive for equation in nested]


def test_later_equations_read_the_selected_outputs():
    def compute_outputs(x):
        doubled = 2 * x
        return doubled, doubled + 1, x

    jaxpr = jax.make_jaxpr(compute_outputs)(1.0)
    outputs = jaxprs.evaluate_with_selection(jaxpr, [3.0], lambda index, x: 10 * x)
    assert outputs == [60, 610, 30]
