"""Compiler hints that change how XLA fuses, orders or shards a computation.

They do not change any computed value.
"""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._utils import shards
from optax_ext._utils.pytrees import get_inexact_leaves
from optax_ext._utils.validation import is_traced
from optax_ext._xla.platforms import Optimization, dispatch_by_platform

Tree = TypeVar("Tree")


def add_barrier(values: Tree) -> Tree:
    """Returns `values`, and stops XLA from simplifying or fusing across this point.

    For example, XLA would rewrite `(x * c) ** 2` as `x ** 2 * c ** 2`, which can overflow.
    It would also write a cast or a large broadcast to memory if several operations use it.
    """
    return lax.optimization_barrier(values)


def create_unshared_zero(like: jax.Array) -> jax.Array:
    """Returns a scalar zero of `like`'s dtype that XLA cannot deduplicate.

    A loop over micro-batches starts from an array of zeros. If the caller broadcast an
    ordinary zero to the same shape, XLA would use one array for both, and would then keep a
    second gradient-sized buffer in memory.
    """
    return add_barrier(jnp.zeros((), jnp.result_type(like)))


def materialize_flag(flag: jax.Array) -> jax.Array:
    """Returns the boolean `flag`, and makes a CPU compute it only once.

    XLA would otherwise recompute `flag` in every kernel that reads it. XLA does not
    duplicate divisions, so `flag` is passed through a division that preserves its value.
    """

    def pass_through_division(flag: jax.Array) -> jax.Array:
        return 1 / jnp.where(flag, 1.0, -1.0) > 0

    return dispatch_by_platform(
        Optimization.FUSION_HINTS, pass_through_division, lambda x: x, flag
    )


def materialize_arrays(arrays: list[jax.Array], opaque_true: jax.Array) -> list[jax.Array]:
    """Returns `arrays` unchanged, and on a CPU forces XLA to write them to memory.

    `arrays` are optimizer updates. XLA would otherwise recompute each update in the kernel
    that adds it to its parameter, and would copy the parameter because two kernels read it.
    XLA never duplicates a division by an array, so each update is divided by an array of
    ones. `opaque_true` must be true at run time, but must not be a compile-time constant.
    """

    def divide_by_ones(arrays: list[jax.Array]) -> list[jax.Array]:
        return [x / (opaque_true | jnp.isnan(x)).astype(x.dtype) for x in arrays]

    return dispatch_by_platform(Optimization.FUSION_HINTS, divide_by_ones, list, arrays)


def unzip_vectors(vectors: list[jax.Array], is_valid: jax.Array) -> list[list[jax.Array]]:
    """Returns `[vector[i] for vector in vectors]` for each index `i`.

    The result is correct only if the boolean `is_valid` is true. On a CPU, the indices are
    computed from `is_valid`, so that XLA cannot treat them as constants. With constant
    indices, XLA would compile a separate kernel for each index, even for operands of the
    same shape. Loading hundreds of kernels takes longer than running them.
    """
    constant = list(np.arange(len(vectors[0]), dtype=np.uint32))
    hide_indices = functools.partial(
        lax.cond, is_valid, lambda: constant, lambda: constant[::-1]
    )
    indices = dispatch_by_platform(
        Optimization.FUSION_HINTS, hide_indices, lambda: constant
    )
    return [_get_entries(vectors, index) for index in indices]


@jax.jit
def _get_entries(vectors: list[jax.Array], index: jax.Array) -> list[jax.Array]:
    # Dividing by `one` does not change the values, but XLA cannot prove that `one` is 1.
    # XLA therefore computes each result once, instead of reading `vector[index]` in the
    # inner loop of every kernel that uses it. The division costs an extra kernel, so for
    # vectors longer than 256 the divisor is the constant 1, which XLA optimizes away.
    one = jnp.minimum(index + 1, 1) if len(vectors[0]) <= 256 else 1
    return [vector[index] / jnp.asarray(one, vector.dtype) for vector in vectors]


def add_dependency(reads: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value`, with a false data dependency that makes XLA compute `reads` first.

    XLA updates a buffer in place only if data dependencies order all reads of the buffer
    before the write. Otherwise it copies the buffer.
    """
    return _select_zero_if(_create_opaque_false(reads), value)


def add_scalar_dependencies(state: Any, values: list[jax.Array]) -> list[jax.Array]:
    """Returns `values` unchanged, but makes XLA compute the scalars in `state` first.

    This adds an artificial data dependency on each floating-point scalar in `state`. Such a
    scalar, for example a norm, may be computed from a buffer that `values` overwrite.
    Without a guaranteed order, XLA would have to copy that buffer.
    """
    scalars = [
        x.real.astype(jnp.float32)
        for x in get_inexact_leaves(state)
        if is_traced(x) and not x.ndim and not shards.get_varying_axes(x)
    ]
    if not scalars:
        return values
    opaque_false = _create_opaque_false(jnp.stack(scalars))
    return [_select_zero_if(opaque_false, value) for value in values]


def group_collectives(values: list[jax.Array]) -> list[jax.Array]:
    """Returns `values` unchanged, but makes each array depend on all of the others.

    On CPU devices, XLA then merges the collectives that compute the arrays into one.
    """
    if not any(map(shards.is_possibly_partitioned, values)):
        return values
    return dispatch_by_platform(
        Optimization.FUSION_HINTS,
        lambda values: add_scalar_dependencies(list(map(jnp.sum, values)), values),
        list,
        values,
    )


def propagate_sharding(source: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value`, sharded like `source` under `jit`. Their shapes must match.

    XLA propagates shardings along data dependencies, so this function makes `value` depend
    on `source` through a `where` whose condition is always false.
    """
    if not is_traced(source) or jax.typeof(source).sharding.mesh.size <= 1:
        return value
    return jnp.where(add_barrier(False) & jnp.isnan(source), 0, value)


def _create_opaque_false(values: jax.Array) -> jax.Array:
    """Returns False, computed from `values` in a way that XLA does not simplify."""
    total = values.sum().real
    return (total > 0) & (total < 0)


@jax.jit
def _select_zero_if(condition: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.where(condition, 0, value)
