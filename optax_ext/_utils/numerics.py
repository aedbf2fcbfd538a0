"""Arithmetic that avoids overflow and underflow, and has finite derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def get_candidate_scales(dtype: np.dtype) -> np.ndarray:
    """Returns three powers of two: 1, a large one and a small one.

    Every normal number of `dtype`, divided by one of the three, can be squared without
    overflow or underflow.
    """
    large = 2.0 ** (jnp.finfo(dtype).maxexp * 2 // 3)
    return np.array([1, large, 1 / large], dtype)


def select_scale_index(magnitude: jax.Array) -> jax.Array:
    """Selects a divisor for `magnitude` so that its square cannot overflow or underflow.

    The result indexes `get_candidate_scales`: 0 for no scaling, 1 for the large scale,
    which prevents overflow, and 2 for the small scale, which prevents underflow.
    """
    info = jnp.finfo(magnitude.dtype)
    # For numbers above `low`, squaring does not underflow, even when it is applied to the
    # difference between two adjacent floats.
    low = 2 * info.tiny**0.5 / info.eps
    high = low * get_candidate_scales(magnitude.dtype)[1]
    return jnp.where(magnitude > high, 1, jnp.where(magnitude < low, 2, 0))


def select_by_index(index: jax.Array, options: Any) -> jax.Array:
    """Returns `options[index]` element-wise, where each `index` is 0, 1 or 2."""
    return jnp.where(index == 0, options[0], jnp.where(index == 1, options[1], options[2]))


def maybe_scale(values: jax.Array, factor: jax.Array | None) -> jax.Array:
    """Returns `values * factor`, or `values` if `factor` is None."""
    return values if factor is None else values * factor


def round_to_power_of_two(magnitude: jax.Array) -> jax.Array:
    """Rounds `magnitude` down to a power of two.

    Callers divide values by the result so that their squares do not overflow or underflow.
    The result is 1 for NaN and inf, and is clipped so that its reciprocal is not subnormal.
    """
    info = jnp.finfo(magnitude.dtype)
    clipped = jnp.where(jnp.isfinite(magnitude), lax.stop_gradient(magnitude), 1)
    # XLA flushes subnormal numbers to zero, so the bounds leave a margin of 2^8.
    clipped = jnp.clip(clipped, info.tiny * 2**8, 2**-8 / info.tiny)
    bits = lax.bitcast_convert_type(clipped, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, magnitude.dtype)


def compute_safe_sqrt(square: jax.Array) -> jax.Array:
    """Returns the square root of `square`, with a derivative of 0 instead of NaN at 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def compute_hypot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `sqrt(a**2 + b**2)` without overflow or underflow in the squares.

    Some versions of `jnp.hypot` compute 0 / 0 internally, which fails `jax_debug_nans`.
    """
    scale = round_to_power_of_two(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    return compute_safe_sqrt((a / scale) ** 2 + (b / scale) ** 2) * scale
