"""Arithmetic on step counts that works for both NumPy arrays and JAX tracers.

A concrete count is converted to NumPy int64 or float64, which is exact and much faster than
eager JAX. A traced integer count is converted to uint32, because int32 can overflow when an
offset is added. It is converted to floating point only after all offsets have been applied,
because float32 cannot represent consecutive integers above 2^24.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._utils.counters import to_int32
from optax_ext._utils.states import copy_tree
from optax_ext._utils.validation import is_traced


def get_namespace(*values: Any) -> Any:
    """Returns `jax.numpy` if any of `values` is traced, and `numpy` otherwise."""
    return jnp if any(map(is_traced, values)) else np


def select_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return get_namespace(condition, if_true, if_false).where(condition, if_true, if_false)


def normalize_count(count: Any) -> Any:
    """Converts the step `count` to a dtype that is safe for arithmetic, and clips it at 0.

    A concrete count becomes NumPy int64 or float64. A traced integer becomes uint32, or
    int64 if it has 64 bits, and a traced float gets JAX's default float dtype.
    """
    if not is_traced(count):
        array = np.asarray(jax.device_get(count) if isinstance(count, jax.Array) else count)
        if array.dtype.kind in "iu":
            return np.maximum(array.astype(np.int64), 0)
        if array.dtype.kind == "f" or jnp.issubdtype(array.dtype, jnp.floating):
            return np.maximum(array.astype(np.float64), 0)
        raise ValueError(f"count must be a real number or an array of them, got {count!r}.")
    count = jnp.maximum(count, 0)
    if not _is_integer(count):
        return to_float(count)
    return count.astype(jnp.int64 if count.dtype.itemsize == 8 else jnp.uint32)


def convert_result(value: Any, original_count: Any, count: Any) -> Any:
    """Broadcasts a schedule's `value` to the shape of the normalized `count`.

    The result is a JAX array if `original_count`, the caller's argument, is one. Otherwise
    it is a NumPy array, or a Python float for a scalar count.
    """
    if is_traced(count) or is_traced(value):
        return jnp.broadcast_to(jnp.asarray(value, _get_float_dtype()), count.shape)
    if isinstance(original_count, jax.Array):
        # A jitted call creates a device array in a quarter of the time of `device_put`.
        return copy_tree(np.full(count.shape, value, _get_float_dtype()))
    return np.full(count.shape, value, np.float64) if count.ndim else float(value)


def call_external_schedule(schedule: Any, count: Any) -> Any:
    """Evaluates `schedule`, which is not built into this library, at the step `count`.

    Such a schedule may accept only a scalar JAX count, which is what optax passes. So
    `count` is converted to a JAX array, and `schedule` is vectorized if it has several
    elements. The result is converted to floating point.
    """
    if is_traced(count):
        argument = to_int32(count) if count.dtype == jnp.uint32 else count
    else:
        fits_int32 = count.dtype.kind == "i" and np.all(count < 2**31)
        argument = jnp.asarray(count, jnp.int32 if fits_int32 else _get_float_dtype())
    value = jnp.vectorize(schedule)(argument) if argument.ndim else schedule(argument)
    return to_float(value if is_traced(value) else jax.device_get(value))


def to_float(value: Any) -> Any:
    """Converts a tracer to JAX's default float dtype, and any other value to float64."""
    if is_traced(value):
        return value.astype(_get_float_dtype())
    return np.asarray(value, np.float64)


def has_reached(count: Any, boundary: int) -> Any:
    count, boundary = _promote_operands(count, boundary)
    return count >= boundary


def count_steps_since(count: Any, boundary: int) -> Any:
    """Returns `max(count - boundary, 0)` without unsigned underflow."""
    count, boundary = _promote_operands(count, boundary)
    return get_namespace(count).maximum(count, boundary) - boundary


def count_steps_until(count: Any, boundary: int) -> Any:
    """Returns `max(boundary - count, 0)` without unsigned underflow."""
    count, boundary = _promote_operands(count, boundary)
    return boundary - get_namespace(count).minimum(count, boundary)


def limit_count(count: Any, maximum: int) -> Any:
    count, maximum = _promote_operands(count, maximum)
    return get_namespace(count).minimum(count, maximum)


def add_steps(count: Any, steps: int) -> Any:
    """Returns `count + steps`. A uint32 count saturates at its maximum."""
    count, steps = _promote_operands(count, steps)
    total = count + steps
    if count.dtype != np.uint32:
        return total
    return select_where(total < count, np.uint32(np.iinfo(np.uint32).max), total)


def divide_count(count: Any, period: int) -> tuple[Any, Any]:
    """Returns the number of complete periods in `count`, and the remainder."""
    count, period = _promote_operands(count, period)
    return divmod(count, period)


def _promote_operands(count: Any, steps: int) -> tuple[Any, Any]:
    """Returns `count` and `steps` in a common dtype, if `count` is traced.

    That dtype is the integer dtype of `count` if `steps` fits in it, and floating point
    otherwise. If `count` is concrete, both are returned unchanged.
    """
    if not is_traced(count):
        return count, steps
    if _is_integer(count) and steps <= jnp.iinfo(count.dtype).max:
        return count, np.asarray(steps, count.dtype)
    return to_float(count), float(steps)


def _is_integer(count: jax.Array) -> bool:
    return jnp.issubdtype(count.dtype, jnp.integer)


def _get_float_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.float64)
