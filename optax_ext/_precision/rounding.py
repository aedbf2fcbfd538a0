"""Rounds float32 values to the numbers that a low-precision dtype can represent.

The results stay in float32. Casting to the dtype and back is unreliable, because XLA may
remove the pair of casts. `lax.reduce_precision` is unsuitable too, because it flushes
subnormal numbers to zero.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._utils import validation
from optax_ext._xla import hints

# The exponent bias and the number of mantissa bits of an IEEE 754 float32.
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23


def compute_spacing(values: jax.Array, dtype: Any) -> jax.Array:
    """Returns the distance between adjacent numbers of `dtype` at each of `values`."""
    return _compute_power_of_two(_compute_spacing_exponent(values, dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to_dtype(
    values: jax.Array, dtype: Any, random_bits: jax.Array | None = None
) -> jax.Array:
    """Rounds float32 `values` to numbers of `dtype`, and returns them in float32.

    Without `random_bits`, each value is rounded to the nearest number, as by a cast. With a
    random uint32 for each value, it is rounded up or down with the probabilities that make
    the expected result equal to the value.
    """
    if random_bits is not None and dtype == jnp.bfloat16:
        return _round_to_bfloat16_randomly(values, random_bits)
    exponent = _compute_spacing_exponent(values, dtype)
    multiples = values * _compute_power_of_two(-exponent)
    if random_bits is None:
        integers = jnp.round(multiples)
    else:
        uniform = (random_bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
        floor = jnp.floor(multiples)
        integers = jnp.where(uniform < multiples - floor, floor + 1, floor)
    return integers * _compute_power_of_two(exponent)


@round_to_dtype.defjvp
def _round_to_dtype_jvp(dtype: Any, primals: Any, tangents: Any) -> Any:
    # The tangent passes through unchanged, as it does through a cast.
    return round_to_dtype(primals[0], dtype, primals[1]), tangents[0]


def _round_to_bfloat16_randomly(values: jax.Array, random_bits: jax.Array) -> jax.Array:
    """Rounds float32 `values` stochastically to bfloat16 numbers, returned in float32.

    A bfloat16 is the upper 16 bits of a float32. This function adds 16 random bits to the
    lower 16 bits, and then clears the lower bits. The addition carries into the upper bits
    with the probability that makes the rounding unbiased.

    The result equals that of the general code in `round_to_dtype`, and takes half as many
    operations. That code rounds toward +inf if `random_bits` is small. To match it,
    `random_bits` is inverted for positive values.
    """
    noise = jnp.where(values < 0, random_bits, ~random_bits) >> 16
    bits = (lax.bitcast_convert_type(values, jnp.uint32) + noise) & np.uint32(0xFFFF0000)
    # NaN is returned unchanged, because adding `noise` to its bit pattern could carry into
    # the sign bit and produce a zero.
    return jnp.where(jnp.isnan(values), values, lax.bitcast_convert_type(bits, jnp.float32))


def _compute_spacing_exponent(values: jax.Array, dtype: Any) -> jax.Array:
    """Returns the base-2 logarithm of `compute_spacing(values, dtype)`."""
    info = jnp.finfo(dtype)
    bits = lax.bitcast_convert_type(jnp.abs(values), jnp.int32)
    exponent = jnp.maximum((bits >> _MANTISSA_BITS) - _EXPONENT_BIAS, int(info.minexp))
    return jnp.maximum(exponent - int(info.nmant), 1 - _EXPONENT_BIAS)


def _compute_power_of_two(exponent: jax.Array) -> jax.Array:
    bits = (exponent + _EXPONENT_BIAS) << _MANTISSA_BITS
    return lax.bitcast_convert_type(bits, jnp.float32)


def hash_leaf_paths(seed: Any, paths: Sequence[str]) -> list[jax.Array]:
    """Returns a uint32 scalar for each leaf path, which depends on the path and `seed`."""
    hashes = np.array([zlib.crc32(path.encode()) for path in paths], np.uint32)
    is_traced = validation.is_traced(seed)
    seed = jnp.uint32(seed) if is_traced else np.array([seed % 2**32], np.uint32)
    hashes = hash_bits(hash_bits(seed + np.uint32(1)) + hashes + np.uint32(1))
    # Without an optimization barrier, XLA embeds each hash as a constant in the kernel that
    # rounds its leaf, and so compiles one kernel per leaf instead of one per shape. The
    # hashes are returned as separate scalars, because XLA merges kernels that read the same
    # vector, which also prevents it from reusing a compiled kernel.
    return hints.add_barrier(list(hashes))


def generate_random_bits(
    key: jax.Array, values: jax.Array, row_indices: jax.Array | None = None
) -> jax.Array:
    """Returns a random uint32 for each element of `values`.

    Each number is a hash of the uint32 `key` and of the element's flat index. If `values`
    holds only some rows of a larger array, `row_indices` gives their indices, and the flat
    index refers to the larger array. `jax.random` is not used, because it is slower and
    cannot generate the numbers for selected rows only.
    """
    positions = _compute_flat_positions(values, row_indices)
    return hash_bits(positions * np.uint32(0x9E3779B1) + key)


def _compute_flat_positions(values: jax.Array, row_indices: jax.Array | None) -> jax.Array:
    positions = jnp.zeros_like(values, jnp.uint32)
    for axis, size in enumerate(values.shape):
        indices = lax.iota(np.uint32, size) if axis or row_indices is None else row_indices
        indices = lax.expand_dims(indices.astype(np.uint32), range(axis))
        stride = np.uint32(math.prod(values.shape[axis + 1 :]) % 2**32)
        positions += lax.expand_dims(indices, range(axis + 1, values.ndim)) * stride
    return positions


def hash_bits(bits: Any) -> Any:
    """Hashes each uint32 in `bits` with the final mixing step of MurmurHash3.

    Each bit of the result depends on every bit of the input.
    """
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
