"""Runs operations on row-sharded tables so that each device handles its local rows.

With automatic partitioning, XLA would instead send each gathered row to every device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._rows.gather_scatter import Index, replicate_rows
from optax_ext._utils import shards


def get_row_axes(sharding: Any) -> shards.Axes:
    """Returns the mesh axes over which the first array axis is sharded.

    `sharding` is a sharding, an array or None. For an array, only explicit mesh axes are
    returned, because an array's type does not record automatic mesh axes.
    """
    if isinstance(sharding, jax.Array):
        sharding = jax.typeof(sharding).sharding
    return shards.to_axes(next(iter(getattr(sharding, "spec", ())), None))


def count_row_shards(sharding: Any) -> int:
    """Returns the number of shards into which `sharding` divides the first axis."""
    return math.prod(sharding.mesh.shape[axis] for axis in get_row_axes(sharding))


def get_mesh(array: jax.Array) -> jax.sharding.AbstractMesh:
    """Returns the current mesh or, if none is set, the one that `array` is placed on."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(array).sharding.mesh if mesh.empty else mesh


def constrain_rows(array: jax.Array, axes: shards.Axes = ()) -> jax.Array:
    """Returns `array` with its first axis sharded over the automatic mesh axes `axes`.

    If `axes` is empty, the first axis is replicated. The other axes are unconstrained.
    """
    if not array.ndim:
        return array
    spec = jax.P(axes or None, *[jax.P.UNCONSTRAINED] * (array.ndim - 1))
    return lax.with_sharding_constraint(array, spec)


def map_over_shards(
    function: Callable,
    axes: shards.Axes,
    mesh: Any,
    *,
    inputs_sharded: bool | tuple[bool, ...],
    outputs_sharded: bool,
) -> Callable:
    """Wraps `function(shard_index, *arguments)` in a `shard_map` over `axes`.

    `inputs_sharded` is true if the first axis of each argument is sharded over `axes`, and
    false if the arguments are replicated. It may also be a tuple with one such flag for
    each argument. `outputs_sharded` is the corresponding flag for the results.
    """
    in_specs, out_specs = jax.tree.map(
        lambda is_sharded: jax.P(axes) if is_sharded else jax.P(),
        (inputs_sharded, outputs_sharded),
    )
    mapped_fn = jax.shard_map(
        lambda shard_index, arguments: function(shard_index[0], *arguments),
        mesh=mesh,
        in_specs=(jax.P(axes), in_specs),
        out_specs=out_specs,
        axis_names=set(axes),
    )
    return lambda *arguments: mapped_fn(get_shard_indices(axes, mesh), arguments)


def get_shard_indices(axes: shards.Axes, mesh: Any) -> jax.Array:
    """Returns `arange(shard_count)`, for the number of shards over the mesh `axes`.

    When this array is passed to a `shard_map` and sharded over `axes`, each shard receives
    its own index. It is a substitute for `lax.axis_index`, because XLA fails to partition a
    program with many `lax.axis_index` calls if only some mesh axes are manual.
    """
    indices = np.arange(math.prod(mesh.shape[axis] for axis in axes), dtype=np.int32)
    if not set(axes) <= set(mesh.explicit_axes):
        return jnp.asarray(indices)
    return jax.sharding.reshard(indices, jax.NamedSharding(mesh, jax.P(axes)))


def get_auto_row_axes(sharding: Any) -> shards.Axes:
    """Returns the mesh axes over which `sharding` divides the first array axis.

    The result is `()` unless all of those mesh axes are automatic.
    """
    axes = get_row_axes(sharding)
    return axes if axes and set(axes) <= set(sharding.mesh.auto_axes) else ()


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="sharding")
def apply_at_rows(
    operation: Callable[..., jax.Array],
    index_ndim: int,
    table: Any,
    indices: jax.Array,
    *rows: Any,
    sharding: Any = None,
) -> jax.Array:
    """Returns `operation(table, indices, *rows)`, without communication where possible.

    Args:
        operation: A gather, which takes no `rows`, or a scatter.
        index_ndim: 1 if `table` is a single table, or 2 if it is a stack of shape `[tables,
            rows, width]`. For a stack, row `r` of table `t` has the index `t * rows + r`.
        table: The array to read or write.
        indices: Global row indices. If they are sharded, each shard may contain only
            padding and the indices of the rows that are on the same device.
        *rows: The rows to write, one for each index.
        sharding: The sharding of `table`. It must be the one that `coalesce_rows` used to
            compute `indices`. It is needed only on automatic mesh axes, where the types of
            `indices` and `table` do not record that they are sharded.
    """

    def apply(table: jax.Array, indices: jax.Array, *rows: Any) -> jax.Array:
        index: Index = jnp.divmod(indices, table.shape[1]) if index_ndim == 2 else indices
        return operation(table, index, *rows)

    def apply_to_shard(shard_index: Any, shard: Any, indices: Any, *rows: Any) -> jax.Array:
        first_row = shard_index * math.prod(shard.shape[:index_ndim])
        return apply(shard, indices - first_row, *rows)

    axes, mesh = get_row_axes(indices), jax.typeof(indices).sharding.mesh
    auto_axes = get_auto_row_axes(sharding)
    if auto_axes and len(indices) % count_row_shards(sharding) == 0:
        axes, mesh = auto_axes, sharding.mesh
    if not axes:
        return apply(table, indices, *rows)
    if axes in (auto_axes, get_row_axes(table)):
        return map_over_shards(
            apply_to_shard, axes, mesh, inputs_sharded=True, outputs_sharded=True
        )(table, indices, *rows)
    result = apply(table, replicate_rows(indices), *map(replicate_rows, rows))
    return result if rows else shard_rows(result, axes, mesh)


def gather_all_rows(array: jax.Array) -> jax.Array:
    """Replicates the first axis of `array`, using an all-reduce instead of an all-gather.

    On CPUs, XLA combines all-reduces into one collective but leaves all-gathers separate,
    so all-gathers would add several collectives for every table of a model.
    """
    if not (axes := get_row_axes(array)):
        return array

    def sum_padded_shards(shard_index: jax.Array, shard: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(shard, shape=(len(array), *shard.shape[1:]))
        start = shard_index * len(shard)
        return lax.psum(lax.dynamic_update_slice_in_dim(zeros, shard, start, 0), axes)

    mesh = jax.typeof(array).sharding.mesh
    return map_over_shards(
        sum_padded_shards, axes, mesh, inputs_sharded=True, outputs_sharded=False
    )(array)


def shard_rows(array: jax.Array, axes: shards.Axes, mesh: Any) -> jax.Array:
    """Shards the first axis of a replicated `array` over `axes`.

    `jax.sharding.reshard` would give the same result, but its backward pass is an
    all-gather, whereas that of this function is an all-reduce. On CPUs, XLA combines
    several all-reduces into one collective, but does not combine all-gathers.
    """

    def slice_shard(shard_index: jax.Array, array: jax.Array) -> jax.Array:
        size = len(array) // lax.axis_size(axes)
        return lax.dynamic_slice_in_dim(array, shard_index * size, size)

    if not axes:
        return array
    return map_over_shards(
        slice_shard, axes, mesh, inputs_sharded=False, outputs_sharded=True
    )(array)
