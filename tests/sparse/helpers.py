"""Helpers that train a small embedding table with sparse or dense gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext as ox

ROW_COUNT, WIDTH, USED_ROW_COUNT = 12, 4, 8


def create_params(row_count=ROW_COUNT, width=WIDTH):
    rng = np.random.default_rng(0)
    return {
        "table": jnp.asarray(rng.standard_normal((row_count, width)), jnp.float32),
        "bias": jnp.asarray(rng.standard_normal(3), jnp.float32),
    }


def create_batches(steps, size=6, used=USED_ROW_COUNT, width=WIDTH):
    """Returns `(indices, rows, bias_gradient)` for each step. An index of -1 is padding."""
    rng = np.random.default_rng(1)
    return [
        (
            rng.integers(-1, used, size),
            rng.standard_normal((size, width), np.float32),
            rng.standard_normal(3, np.float32),
        )
        for _ in range(steps)
    ]


def densify_rows(indices, rows, row_count=ROW_COUNT):
    dense = np.zeros((row_count, *rows.shape[1:]))
    np.add.at(dense, indices[indices >= 0], rows[indices >= 0])
    return dense


def create_step(tx, sparse=True):
    def run_step(params, state, batch, **extras):
        indices, rows, bias = batch
        table = ox.SparseRows(indices, rows, params["table"].shape) if sparse else rows
        updates, state = tx.update({"table": table, "bias": bias}, state, params, **extras)
        return optax.apply_updates(params, updates), state

    return run_step


def run_training(tx, data, sparse=True, wrap=jax.jit, params=None, **extras):
    """Takes a step of `tx` on each batch in `data`, and returns the parameters and state.

    The gradient of the table is a `SparseRows` if `sparse` is true, and otherwise an array.
    """
    params = create_params() if params is None else params
    state, step = tx.init(params), wrap(create_step(tx, sparse))
    for i, (indices, rows, bias) in enumerate(data):
        if not sparse:
            rows = densify_rows(indices, rows, len(params["table"])).astype(rows.dtype)
        step_extras = {key: values[i] for key, values in extras.items()}
        params, state = step(params, state, (indices, rows, bias), **step_extras)
    return params, state
