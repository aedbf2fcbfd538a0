"""Counters, sums and means that stay accurate over long runs without 64-bit types."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def create_counter() -> jax.Array:
    """Returns a uint32 scalar zero."""
    return jnp.zeros((), jnp.uint32)


def increment_counter(count: jax.Array, condition: ArrayLike = True) -> jax.Array:
    """Adds 1 to `count` where `condition` is true. It saturates at 2^32 - 1."""
    return jnp.maximum(count, count + jnp.asarray(condition).astype(count.dtype))


def to_int32(count: jax.Array) -> jax.Array:
    """Converts the unsigned `count` to int32, clamping it at 2^31 - 1.

    Schedules subtract from the step count, so they need a signed type.
    """
    return jnp.minimum(count, np.iinfo(np.int32).max).astype(jnp.int32)


class CompensatedSum(NamedTuple):
    """A sum stored as two float32 values, which is exact for integers up to 2^48.

    Attributes:
        high: The sum, rounded to float32.
        low: The rounding error of `high`, so that the sum is `high + low`.
    """

    high: jax.Array
    low: jax.Array

    @classmethod
    def create_zero(cls) -> "CompensatedSum":
        return cls(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))

    def add_value(self, addend: jax.Array) -> "CompensatedSum":
        """Returns this sum plus `addend`."""
        # Knuth's two-sum computes the exact rounding error of `total`.
        total = self.high + addend
        rounded_addend = total - self.high
        error = (self.high - (total - rounded_addend)) + (addend - rounded_addend)
        low = self.low + error
        # Renormalize, so that `high` is again the sum rounded to float32.
        high = total + low
        return CompensatedSum(high, low - (high - total))

    def update_mean(self, value: jax.Array, weight: jax.Array) -> "CompensatedSum":
        """Returns `mean + weight * (value - mean)`, where `mean` is the value of `self`.

        Unlike a running sum, a running mean cannot overflow. If `weight` is 0, `value` is
        ignored even if it is NaN.
        """
        return self.add_value(
            jnp.where(weight > 0, value - self.high - self.low, 0) * weight
        )


class NonfiniteCounts(NamedTuple):
    """Counts the gradients that contained NaN or inf.

    Attributes:
        nonfinite_steps: The total number of such gradients.
        consecutive_nonfinite: The number of them since the last finite gradient.
    """

    nonfinite_steps: jax.Array
    consecutive_nonfinite: jax.Array

    @classmethod
    def create_zero(cls) -> "NonfiniteCounts":
        return cls(create_counter(), create_counter())

    def record_step(self, is_finite: jax.Array) -> "NonfiniteCounts":
        """Returns the counts updated for one gradient, which is finite if `is_finite`."""
        return NonfiniteCounts(
            increment_counter(self.nonfinite_steps, ~is_finite),
            jnp.where(is_finite, 0, increment_counter(self.consecutive_nonfinite)),
        )
