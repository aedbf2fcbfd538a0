"""Cases that compare a composed schedule with the same formula in optax."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox
from benchmarks.harness import BenchmarkCase, Implementation

CALL_COUNT = 1000


def make_cases() -> Iterator[BenchmarkCase]:
    schedule = ox.linear(0.0, 1.0, 100) * ox.cosine(3e-4, 0.0, 10_000)
    warmup = optax.linear_schedule(0.0, 1.0, 100)
    decay = optax.cosine_decay_schedule(3e-4, 10_000)

    def make_case(
        name: str, make_step: Callable[[Any], Any], make_inputs: Any, jit: bool
    ) -> BenchmarkCase:
        return BenchmarkCase(
            name,
            Implementation("", make_step(schedule), jit=jit),
            Implementation("optax", make_step(lambda x: warmup(x) * decay(x)), jit=jit),
            make_inputs,
        )

    def make_scan_step(schedule: Any) -> Any:
        return lambda counts: jax.lax.map(schedule, counts).sum()

    def make_logging_step(schedule: Any) -> Any:
        return lambda count: float(schedule(count))

    counts = list(range(0, 9 * CALL_COUNT, 9))

    def make_jax_counts() -> list[jax.Array]:
        return [jnp.int32(count) for count in counts]

    yield make_case(f"{CALL_COUNT} `jit` calls", lambda x: x, make_jax_counts, jit=True)
    yield make_case(
        f"{100 * CALL_COUNT} counts in one `scan`",
        make_scan_step,
        lambda: [jnp.array(counts * 100)],
        jit=True,
    )
    yield make_case(
        f"{CALL_COUNT} Python ints", make_logging_step, lambda: counts, jit=False
    )
    yield make_case(
        f"{CALL_COUNT} JAX counts, eager", make_logging_step, make_jax_counts, jit=False
    )
