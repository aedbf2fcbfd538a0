"""The accumulator of `accumulate`, which has one buffer for each floating-point parameter.

The accumulated gradient equals `scale * buffers`, where `scale` is a scalar. For dense
gradients, `scale` is 1. For sparse gradients, rescaling the running mean changes only
`scale`, so each micro-batch writes only the rows for which it has a gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._gradients.sums import Coefficients, add_weighted, rescale_total
from optax_ext._rows.sparse_rows import densify, is_sparse
from optax_ext._utils.pytrees import get_inexact_leaves, is_inexact, is_low_precision
from optax_ext._xla import conditional

# With sparse gradients, the buffers store the gradient divided by `scale`, so they grow as
# `scale` shrinks. Below this value, `scale` is multiplied into them and reset to 1.
_MIN_SCALE = 2.0**-10


def create_accumulator(
    params: optax.Params, get_dtype: Callable[[Any], jnp.dtype]
) -> optax.Updates:
    """Returns a tree like `params` with a buffer of zeros for each floating-point leaf."""

    def create_buffer(param: Any) -> jax.Array | None:
        if _needs_buffer(param):
            return jnp.zeros_like(param, get_dtype(param))
        if not hasattr(param, "shape") and not isinstance(param, int):
            return None
        # An integer, boolean or empty parameter needs no buffer. It gets a boolean
        # placeholder, so that the parameters' shardings also apply to the accumulator.
        if 0 in np.shape(param):
            return jnp.zeros(np.maximum(np.shape(param), 1), bool)
        return jnp.zeros_like(param, bool)

    return jax.tree.map(create_buffer, params)


def _needs_buffer(leaf: Any) -> bool:
    # An empty array gets no buffer because Orbax cannot save arrays without elements.
    return is_inexact(leaf) and 0 not in np.shape(leaf)


def get_buffers(accumulator: optax.Updates, grads: optax.Updates) -> list[jax.Array]:
    """Returns the buffer for each floating-point leaf of `grads`, after checking shapes."""
    structure: Any
    items, structure = jax.tree.flatten_with_path(grads, is_leaf=lambda x: x is None)
    try:
        entries = structure.flatten_up_to(accumulator)
    except ValueError as error:
        raise ValueError(
            "The gradients must have the structure of the parameters passed to init: "
            f"{error}"
        ) from error
    buffers = []
    for (path, grad), entry in zip(items, entries, strict=True):
        if not is_inexact(grad):
            if get_inexact_leaves(entry):
                raise ValueError(
                    "Expected a floating-point gradient at "
                    f"updates{jax.tree_util.keystr(path)}, got "
                    f"{getattr(grad, 'dtype', grad)}. Pass zeros for an unused parameter, "
                    "or pass None to init for a frozen one."
                )
            continue
        # `accumulator` has no buffer for an array with zero elements, so the gradient
        # itself is used as the buffer.
        buffer = entry if _needs_buffer(grad) else densify(grad)
        if not is_inexact(buffer) or jnp.shape(buffer) != np.shape(grad):
            expected = f"has shape {jnp.shape(buffer)}" if is_inexact(buffer) else None
            raise ValueError(
                f"The gradient at updates{jax.tree_util.keystr(path)} has shape "
                f"{np.shape(grad)}, but the parameter passed to init "
                f"{expected or 'is not a floating-point array'}."
            )
        buffers.append(buffer)
    return buffers


def set_buffers(
    accumulator: optax.Updates, grads: optax.Updates, buffers: list[jax.Array]
) -> optax.Updates:
    """Returns `accumulator` with its floating-point arrays replaced by `buffers`.

    `buffers` has one array for each floating-point leaf of `grads`, as in `get_buffers`.
    """
    remaining = iter(buffers)

    def set_buffer(grad: Any, entry: Any) -> Any:
        if not is_inexact(grad):
            return entry
        buffer = next(remaining)
        return buffer.astype(entry.dtype) if is_inexact(entry) else entry

    return jax.tree.map(set_buffer, grads, accumulator, is_leaf=lambda x: x is None)


def replace_gradients(grads: optax.Updates, arrays: list[jax.Array]) -> optax.Updates:
    """Replaces the floating-point leaves of `grads`, dense or sparse, with `arrays`."""
    remaining = iter(arrays)
    return jax.tree.map(lambda leaf: next(remaining) if is_inexact(leaf) else leaf, grads)


def has_sparse_leaves(grads: optax.Updates) -> bool:
    return any(map(is_sparse, jax.tree.leaves(grads)))


def add_gradients(
    buffers: list[jax.Array],
    scale: jax.Array,
    grads: optax.Updates,
    coefficients: Coefficients,
    is_mean: bool,
) -> tuple[list[jax.Array], jax.Array]:
    """Computes `coefficients.old * scale * buffers + coefficients.new * grads`.

    Returns:
        New buffers and a new scale, whose product is that sum.
    """
    buffer_factor = coefficients.old * scale.astype(coefficients.old.dtype)
    one = jnp.ones_like(coefficients.old)
    if has_sparse_leaves(grads):
        # The buffers store the gradient divided by `scale`. That quotient could overflow a
        # low-precision dtype, so such buffers do not allow a `scale` below 1.
        min_scale = 1 if any(map(is_low_precision, buffers)) else _MIN_SCALE
        # `coefficients.old` is 0 when nothing has been accumulated for this step yet. A
        # positive `scale` then means that the buffers have already been zeroed.
        is_cleared = (coefficients.old == 0) & (scale > 0)
        should_rescale = ~is_cleared & (buffer_factor < min_scale)
        buffers = maybe_rescale_buffers(should_rescale, buffers, buffer_factor)
        scale = jnp.where(is_cleared | should_rescale, 1, buffer_factor)
        coefficients, is_mean = Coefficients(one, coefficients.new / scale), False
    else:
        scale, coefficients = one, Coefficients(buffer_factor, coefficients.new)
    leaves = filter(is_inexact, jax.tree.leaves(grads))
    buffers = [
        add_weighted(grad, buffer, coefficients, is_mean)
        for grad, buffer in zip(leaves, buffers, strict=True)
    ]
    return buffers, scale.astype(jnp.float32)


def maybe_rescale_buffers(
    condition: jax.Array, buffers: list[jax.Array], factor: jax.Array
) -> list[jax.Array]:
    """Multiplies `buffers` by `factor` if `condition` is true.

    The conditional lets XLA multiply `buffers` in place, without a copy.
    """
    return conditional.run_conditionally(
        condition, lambda arrays: [rescale_total(x, factor) for x in arrays], buffers
    )


@functools.partial(jax.jit, static_argnames="dtypes")
def read_updates(
    has_updated: jax.Array, buffers: list[jax.Array], dtypes: tuple[np.dtype, ...]
) -> list[jax.Array]:
    """Returns `buffers` cast to `dtypes` if `has_updated` is true, and otherwise zeros.

    When the inner optimizer runs, it stores its updates in `buffers`.
    """
    pairs = zip(buffers, dtypes, strict=True)
    return [jnp.where(has_updated, buffer.astype(dtype), 0) for buffer, dtype in pairs]
