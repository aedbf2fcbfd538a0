"""Times a data-parallel step in two processes that communicate over the loopback device."""

import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from tabulate import tabulate

import optax_ext as ox
from benchmarks import steps
from benchmarks.harness import Implementation, Runner
from benchmarks.transformations import ADAMW
from examples.train_distributed import run_in_processes

MODEL, ROUND_COUNT = steps.Model(256, 2, 2048, 4, 64), 5


def make_scanned_accumulate_step() -> Implementation:
    """Returns a training step that calls `apply_gradients` on each micro-batch in a `scan`.

    The optimizer does the accumulation, so the gradient of every micro-batch must be summed
    across devices.
    """
    tx = ox.stabilize_optimizer(ADAMW, accumulation_steps=steps.MICRO_BATCH_COUNT)

    def init() -> Any:
        params = MODEL.make_params()
        return params, tx.init(params)

    def add_micro_batch(carry: Any, tokens: jax.Array) -> Any:
        params, state = carry
        grads = jax.grad(MODEL.compute_loss)(params, tokens)
        weight = jnp.count_nonzero(tokens)
        return ox.apply_gradients(tx, grads, state, params, weight=weight), None

    return Implementation("", lambda *args: jax.lax.scan(add_micro_batch, *args)[0], init)


def measure_milliseconds(devices: Sequence[jax.Device]) -> dict[str, float]:
    implementations = {
        "In one step, `data_axis`": steps.make_accumulated_step(MODEL, "x"),
        "In one step": steps.make_accumulated_step(MODEL),
        "A hand-written `scan`": steps.make_scan_step(MODEL),
        "A `scan` over `accumulate`": make_scanned_accumulate_step(),
    }
    with jax.set_mesh(jax.sharding.Mesh(devices, "x")):
        inputs = [jax.jit(MODEL.make_micro_batches, out_shardings=jax.P(None, "x"))()]
        runners = {name: Runner(x, inputs) for name, x in implementations.items()}
        # Both processes must make the same calls, so the number of runs cannot depend on
        # a measured time as it does in `measure_cases`. The first round is a warmup.
        _, *rounds = (
            {name: runner.time_run() for name, runner in runners.items()}
            for _ in range(ROUND_COUNT + 1)
        )
    return {name: 1e3 * statistics.median(x[name] for x in rounds) for name in runners}


if __name__ == "__main__":
    times, _ = run_in_processes(measure_milliseconds, devices=1)
    print(tabulate(times.items(), ["Window of 8", "ms"], tablefmt="github", floatfmt=".0f"))
