"""Adds a weighted leaf, dense or sparse, to a running total."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_ext._rows.sparse_rows import SparseRows, get_rows, set_rows
from optax_ext._utils.pytrees import get_compute_dtype, promote_dtypes
from optax_ext._xla.hints import create_unshared_zero


class Coefficients(NamedTuple):
    """The factors of a weighted addition: `old * running_total + new * value`.

    An operand whose coefficient is 0 contributes nothing, even if it contains NaN or inf.
    """

    old: jax.Array
    new: jax.Array

    @classmethod
    def create_for_mean(
        cls, old_weight: jax.Array, new_weight: jax.Array
    ) -> "Coefficients":
        """Returns the coefficients that add a value to a weighted mean.

        `old_weight` is the total weight of the values already in the mean, and `new_weight`
        is the weight of the added value. Unlike a running sum, a mean cannot overflow.
        """
        total_weight = jnp.where(new_weight > 0, old_weight + new_weight, 1)
        old = jnp.where(new_weight > 0, old_weight, jnp.sign(old_weight))
        # The `where` calls precede the divisions for speed. XLA computes the result of a
        # division once, but would recompute a final `where` in every kernel that uses it.
        return cls(old / total_weight, new_weight / total_weight)


@functools.singledispatch
@functools.partial(jax.jit, static_argnums=3)
def add_weighted(
    addend: Any, total: jax.Array, coefficients: Coefficients, is_mean: bool = True
) -> jax.Array:
    """Returns `coefficients.old * total + coefficients.new * addend` in `total.dtype`.

    A result outside the range of that dtype is clamped to it. `is_mean` states that the
    coefficients sum to at most 1, in which case only a downcast can overflow.
    """
    dtype = get_compute_dtype(promote_dtypes(total.dtype, addend.dtype))
    scaled_total = _scale_array(total, coefficients.old, dtype)
    result = scaled_total + _scale_array(addend, coefficients.new, dtype)
    if is_mean and dtype == total.dtype:
        return result
    return _cast_saturating(result, total.dtype)


@add_weighted.register
def _add_weighted_rows(
    addend: SparseRows, total: jax.Array, coefficients: Coefficients, is_mean: bool = True
) -> jax.Array:
    """Adds the sparse gradient `addend`, times `coefficients.new`, to the dense `total`.

    Only the rows that `addend` stores are written. The other rows are not rescaled, so
    `coefficients.old` must be 1.
    """
    rows = add_weighted(addend.rows, get_rows(addend, total), coefficients, False)
    return set_rows(addend, total, rows)


def rescale_total(total: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns `factor * total` in `total.dtype`, or zeros (never NaN) if `factor` is 0."""
    return _scale_array(total, factor, get_compute_dtype(total.dtype)).astype(total.dtype)


def _scale_array(array: jax.Array, factor: jax.Array, dtype: jnp.dtype) -> jax.Array:
    masked = jnp.where(factor > 0, array, create_unshared_zero(array))
    return masked.astype(dtype) * factor.astype(dtype)


def _cast_saturating(total: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Casts `total` to `dtype` with clamping, since inf would corrupt optimizer state."""
    if not jnp.iscomplexobj(total):
        maximum = float(jnp.finfo(dtype).max)
        total = jnp.clip(total, -maximum, maximum)
    return total.astype(dtype)
