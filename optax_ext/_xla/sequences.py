"""Cumulative sums, searches and range checks on integer vectors, tuned by platform."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._utils import shards
from optax_ext._xla.platforms import Optimization, dispatch_by_platform


@jax.jit
def compute_cumsum(counts: jax.Array) -> jax.Array:
    """Returns the cumulative sum of a vector of integers or booleans, in int32."""

    def sum_in_loop(counts: jax.Array) -> jax.Array:
        zero = shards.cast_varying_like(jnp.zeros((), jnp.int32), counts)
        return lax.scan(lambda total, count: (total + count,) * 2, zero, counts)[1]

    counts = counts.astype(jnp.int32)
    if not len(counts):
        return counts
    # The vector is replicated because, on GPUs, XLA compiles a sharded cumulative sum to a
    # loop that launches five kernels for each element.
    totals = dispatch_by_platform(
        Optimization.SCALAR_LOOP, sum_in_loop, lax.cumsum, _replicate_on_auto_axes(counts)
    )
    return _replicate_on_auto_axes(totals)


def _replicate_on_auto_axes(vector: jax.Array) -> jax.Array:
    sharding = jax.typeof(vector).sharding
    if not sharding.mesh.auto_axes:
        return vector
    return lax.with_sharding_constraint(vector, sharding.update(spec=jax.P()))


@functools.partial(jax.jit, static_argnums=1)
def convert_ends_to_ids(ends: jax.Array, entry_count: int) -> jax.Array:
    """Returns, for each index below `entry_count`, the segment that contains it.

    `ends` has the exclusive end offset of each segment, in ascending order. For example,
    `ends=[2, 2, 3]` and `entry_count=4` give `[0, 0, 2, 3]`. An index after the last
    segment gets `len(ends)`.
    """

    def count_ends(ends: jax.Array) -> jax.Array:
        zeros = jnp.zeros(entry_count, jnp.int32)
        return compute_cumsum(zeros.at[ends].add(1, mode="drop", indices_are_sorted=True))

    def search_ends(ends: jax.Array) -> jax.Array:
        return search_sorted(ends, jnp.arange(entry_count, dtype=jnp.int32))

    return dispatch_by_platform(Optimization.MULTIWAY_SEARCH, search_ends, count_ends, ends)


def search_sorted(ascending: jax.Array, queries: jax.Array) -> jax.Array:
    """Returns `jnp.searchsorted(ascending, queries, side="right")`."""
    size, zeros = len(ascending), jnp.zeros_like(queries)
    if not size:
        return zeros

    def search_multiway() -> jax.Array:
        # Like binary search, but each iteration splits the search range into up to 32
        # parts. `counts` is the number of elements known to be at most each query.
        step_count, counts = math.ceil(math.log(size + 1, 32)), zeros
        fanout = math.floor(size ** (1 / step_count) + 1e-6) + 1
        for stride in (fanout**step for step in reversed(range(step_count))):
            probes = jnp.add.outer(np.arange(1, fanout, dtype=np.int32) * stride, counts)
            values = ascending.at[probes - 1].get(mode="clip")
            is_at_most_query = (probes <= size) & (values <= queries[None])
            counts += stride * is_at_most_query.sum(0, jnp.int32)
        return counts

    bisect_fn = functools.partial(jnp.searchsorted, ascending, queries, side="right")
    return dispatch_by_platform(Optimization.MULTIWAY_SEARCH, search_multiway, bisect_fn)


def has_out_of_range(values: jax.Array, mask: jax.Array, limit: int) -> jax.Array:
    """Returns whether any int32 value where `mask` is true lies outside `[0, limit)`."""
    # On a CPU, this joint minimum and maximum compiles to one loop, whereas `jnp.any` would
    # compile to several.
    minimum, maximum = lax.reduce(
        (jnp.where(mask, values, 0), jnp.where(mask, values, -1)),
        (np.int32(0), np.int32(-1)),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])),
        (0,),
    )
    return (minimum < 0) | (maximum >= limit)
