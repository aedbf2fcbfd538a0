"""Helpers that create gradients and run transformations, shared by all tests."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

DATA_DIRECTORY = Path(__file__).parent / "data"

eager_and_jit = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def create_random_tree(seed, dtypes=("float32",) * 3, scale=1.0):
    """Returns a nested dict with a kernel, a bias and a scalar, of the three `dtypes`.

    The values are normally distributed with mean 0 and standard deviation `scale`.
    """
    rng = np.random.default_rng(seed)
    kernel, bias, gain = (
        jnp.asarray(scale * rng.standard_normal(shape), dtype)
        for shape, dtype in zip([(4, 8), (8,), ()], dtypes, strict=True)
    )
    return {"layer": {"kernel": kernel, "bias": bias}, "gain": gain}


def flatten_to_float64(tree):
    """Returns all elements of `tree` as one float64 NumPy vector."""
    return np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)])


def run_updates(tx, grads, wrap=jax.jit, params=None, state=None, **extras):
    """Calls `wrap(tx.update)` on each of `grads`, and returns all updates and the state.

    Each keyword argument in `extras` is a sequence with one value for each gradient.
    `params` defaults to the first gradient, and `state` to `tx.init(params)`.
    """
    grads = [jnp.asarray(g, jnp.float32) if isinstance(g, float) else g for g in grads]
    params = grads[0] if params is None else params
    state = tx.init(params) if state is None else state
    update, all_updates = wrap(tx.update), []
    for i, grad in enumerate(grads):
        updates, state = update(grad, state, params, **{k: v[i] for k, v in extras.items()})
        all_updates.append(updates)
    return all_updates, state


def scan_updates(tx, grads, read=lambda state: None, **extras):
    """Runs `tx.update` in a `scan` over the first axis of `grads` and `extras`.

    Returns the stacked updates, `read(state)` stacked over all steps, and the final state.
    """
    grads = jax.tree.map(lambda g: jnp.asarray(g, jnp.float32), grads)
    params = jax.tree.map(lambda g: jnp.zeros_like(g[0]), grads)

    def run_step(state, inputs):
        updates, state = tx.update(inputs[0], state, params, **inputs[1])
        return state, (updates, read(state))

    state, outputs = jax.lax.scan(run_step, tx.init(params), (grads, extras))
    return *jax.device_get(outputs), state


def sample_lognormal(seed, size, sigma=0.25):
    """Returns float32 log-normal samples with a median of 1, to use as gradient norms."""
    return np.random.default_rng(seed).lognormal(0, sigma, size).astype(np.float32)


def record_extra_args(*names):
    """Returns an identity transformation that stores the extra arguments `names`."""

    def update(updates, state, params=None, **extras):
        return updates, {name: extras[name] for name in names}

    def init(params):
        return {name: jnp.zeros(()) for name in names}

    return optax.GradientTransformationExtraArgs(init, update)


def compile_step(tx, params):
    """Compiles an optimizer step of `tx` that donates the parameters and the state."""

    def run_step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return (
        jax.jit(run_step, donate_argnums=(0, 1))
        .lower(params, tx.init(params), params)
        .compile()
    )
