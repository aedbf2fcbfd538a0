"""Trains the demo's model at a learning rate of 1e-5, in float32 and in bfloat16."""

import argparse
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import optax_ext as ox
from examples import train_lm

ADAMW, ROUNDING = optax.adamw(1e-5), ox.round_stochastically()

# For each run: the dtype of the parameters, and the optimizer.
RUNS = {
    "float32": ("float32", ADAMW),
    "bfloat16": ("bfloat16", ADAMW),
    "master_weights": ("bfloat16", ox.master_weights(ADAMW)),
    "round_stochastically": ("bfloat16", optax.chain(ADAMW, ROUNDING)),
    "low_precision_state": (
        "bfloat16",
        optax.chain(ox.low_precision_state(ADAMW), ROUNDING),
    ),
}
RUNS_WITH_FLOAT32_MOMENTS = tuple(name for name in RUNS if name != "low_precision_state")


def compute_held_out_losses(
    steps: int,
    rows: int = train_lm.MICRO_BATCH_SIZE,
    run_names: Iterable[str] = RUNS_WITH_FLOAT32_MOMENTS,
) -> dict[str, float]:
    """Trains a model for each of `run_names`, and returns the held-out losses by name.

    Each run takes `steps` steps on batches of `rows` lines of text. The model always
    computes in float32, so the runs differ only in how they store parameters and optimizer
    state.
    """
    train_rows, test_rows = train_lm.load_rows()
    graph, initial_params = nnx.split(train_lm.Transformer(nnx.Rngs(0)))

    def compute_loss(params: nnx.State, batch: jax.Array) -> jax.Array:
        model = nnx.merge(graph, optax.tree.cast(params, jnp.float32))
        return train_lm.compute_mean_loss(model, batch)

    compute_grads, losses = jax.jit(jax.grad(compute_loss)), {}
    for name in run_names:
        dtype, tx = RUNS[name]
        params = optax.tree.cast(initial_params, dtype)
        # Initializing from the float32 `initial_params` gives Adam float32 moments. Only
        # `master_weights` must be initialized from `params`, because it needs their dtype.
        state = tx.init(params if name == "master_weights" else initial_params)
        apply_gradients = jax.jit(lambda *args, tx=tx: ox.apply_gradients(tx, *args))
        for step in range(steps):
            batch = train_lm.sample_micro_batches(step, train_rows)[0, :rows]
            params, state = apply_gradients(compute_grads(params, batch), state, params)
        losses[name] = float(jax.jit(compute_loss)(params, test_rows[:128]))
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    for run, loss in compute_held_out_losses(
        arguments.steps, run_names=arguments.runs
    ).items():
        print(f"{run:22}{loss:.3f}")
