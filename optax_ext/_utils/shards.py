"""Inspects how arrays are sharded, mainly inside `shard_map` and `pmap`."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

AxisName = Hashable | Sequence[Hashable] | None
Axes = tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True)
class AllSharded:
    """Wraps an `axis_name` to declare that every leaf is sharded over those axes.

    A norm or a statistic must add up the shards of a leaf, but count its replicas once.
    Under `pmap`, `vmap` or `shard_map(check_vma=False)`, JAX does not record which leaves
    are replicated, so a plain `axis_name` raises an error there.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_ext as ox
        >>> def norm(shard):
        ...     return ox.gradient_statistics(shard, axis_name=ox.AllSharded("x")).norm
        >>> print(jax.vmap(norm, axis_name="x")(jnp.array([3.0, 4.0])))
        [5. 5.]
    """

    axis_name: AxisName


def to_axes(axis_name: AxisName) -> Axes:
    """Normalizes `axis_name` to a tuple of axis names."""
    if isinstance(axis_name, AllSharded):
        return to_axes(axis_name.axis_name)
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def resolve_reduction_axes(axis_name: AxisName) -> Axes:
    """Returns `axis_name` as a tuple of axes over which shards can be summed.

    A sum over devices must distinguish sharded leaves from replicated ones, so this
    function checks that JAX or the caller provides that information.

    Raises:
        ValueError: If JAX does not record whether leaves are sharded over one of the axes,
            and `axis_name` is not an `AllSharded`.
    """
    axes = to_axes(axis_name)
    if not isinstance(axis_name, AllSharded):
        for axis in axes:
            if lax.axis_size(axis) > 1 and not _has_varying_types(axis):
                raise ValueError(
                    f"axis_name has {axis!r}, but under pmap, vmap or check_vma=False, JAX "
                    "does not record whether a leaf is a shard or a replica. If gradients "
                    "are the same on each device, as after pmean, leave axis_name out. If "
                    f"every leaf is a shard, pass optax_ext.AllSharded({axis_name!r})."
                )
    return axes


def is_sharded_over(leaves: Sequence[jax.Array], axis: Hashable) -> np.ndarray:
    """Returns, for each leaf, whether it is sharded over `axis` rather than replicated."""
    is_tracked = _has_varying_types(axis)
    return np.array(
        [not is_tracked or axis in get_varying_axes(leaf) for leaf in leaves], bool
    )


def _has_varying_types(axis: Hashable) -> bool:
    """Returns whether JAX tracks which arrays differ between the devices of `axis`."""
    # `axis_index` differs on every device, so it serves as a test value. Its type records
    # that difference only under `shard_map(check_vma=True)`.
    return axis in get_varying_axes(lax.axis_index(axis))


def is_counted_on_shard(leaves: Sequence[jax.Array], axes: Axes) -> jax.Array:
    """Returns, for each leaf, whether this device contributes it to a sum over `axes`.

    Every device contributes its shard of a sharded leaf. Of a replicated leaf, only the
    device with index 0 contributes its copy.
    """
    counted = jnp.ones(len(leaves), bool)
    for axis in axes:
        counted &= is_sharded_over(leaves, axis) | (lax.axis_index(axis) == 0)
    return counted


def count_shards(leaves: Sequence[jax.Array], axes: Axes) -> np.ndarray:
    """Returns the number of distinct shards that each leaf has over `axes`."""
    counts = np.ones(len(leaves), np.int64)
    for axis in axes:
        counts *= np.where(is_sharded_over(leaves, axis), lax.axis_size(axis), 1)
    return counts


def cast_varying_like(
    value: jax.Array, reference: jax.Array | jax.core.ShapedArray
) -> jax.Array:
    """Marks `value` as varying over every manual axis over which `reference` varies."""
    axes = tuple(get_varying_axes(reference) - get_varying_axes(value))
    return lax.pcast(value, axes, to="varying") if axes else value


def cast_varying_over(value: jax.Array, axes: Axes) -> jax.Array:
    """Marks `value` as varying over `axes`, so its gradient is not summed over them."""
    return cast_varying_like(value, lax.axis_index(axes)) if axes else value


def is_possibly_partitioned(array: jax.Array) -> bool:
    """Returns whether `array` may be sharded over automatic or explicit mesh axes."""
    sharding = jax.typeof(array).sharding
    # On automatic axes, the sharding is unknown while tracing.
    return sharding.mesh.size > 1 and bool(sharding.mesh.auto_axes or any(sharding.spec))


def check_reduced(name: str, grads: Any) -> None:
    """Raises ValueError if a leaf of `grads` has not yet been summed across devices."""
    for leaf in jax.tree.leaves(grads):
        if isinstance(leaf, jax.Array):
            aval = jax.typeof(leaf)
            if axes := aval.sharding.spec.unreduced | aval.manual_axis_type.unreduced:
                raise ValueError(
                    f"{name!r} got gradients that are still unreduced over {set(axes)}. "
                    "Sum them first, with jax.sharding.reshard or in shard_map with psum. "
                    "accumulated_value_and_grad with data_axis= sums them once per step."
                )


def get_varying_axes(value: jax.Array | jax.core.ShapedArray) -> frozenset[Hashable]:
    """Returns the manual mesh axes over which `value` can differ between devices."""
    aval = value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)
    return aval.manual_axis_type.varying
