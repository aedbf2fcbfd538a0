"""Computes the statistics of a tree by measuring each row and pooling the results.

A row is a leaf, or one layer of a stacked leaf. `reference.py` and `cpu.py` measure rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._statistics import cpu, reference
from optax_ext._statistics.reference import Moments, RowStatistics
from optax_ext._utils import shards, validation
from optax_ext._utils.numerics import compute_hypot, round_to_power_of_two
from optax_ext._utils.pytrees import get_real_dtype, get_stored_values, is_inexact
from optax_ext._xla.platforms import Optimization, dispatch_by_platform
from optax_ext._xla.reductions import BatchedLeaves


class GradientStatistics(NamedTuple):
    """Statistics over the elements of a tree. A complex element counts as its magnitude.

    As in NumPy, a NaN element makes every floating-point field NaN. The counts are int32
    for a tree with fewer than 2^31 elements, and uint32 for one with fewer than 2^32.
    For a larger tree they are int64 if `jax_enable_x64` is set, and float32 otherwise.

    Attributes:
        mean: The signed mean.
        std_dev: The population standard deviation.
        max: The largest element.
        min: The smallest element.
        norm: The L2 norm.
        num_zeros: The number of elements whose magnitude is at most `zero_tolerance`.
        mean_abs: The mean magnitude.
        num_nonfinite: The number of elements that are NaN or inf.
        size: The number of elements. If it is 0, every other field is 0 too.
    """

    mean: jax.Array
    std_dev: jax.Array
    max: jax.Array
    min: jax.Array
    norm: jax.Array
    num_zeros: jax.Array
    mean_abs: jax.Array
    num_nonfinite: jax.Array
    size: jax.Array


def gradient_statistics(
    tree: Any, *, zero_tolerance: validation.Scalar = 0.0, axis_name: shards.AxisName = None
) -> GradientStatistics:
    """Measures all floating-point elements of a tree together.

    The statistics are computed in at least float32, and are accurate over the whole range
    of that type. They are not differentiable: their gradient is zero.

    Args:
        tree: Gradients, updates, parameters or any other tree of arrays.
        zero_tolerance: The largest magnitude that `num_zeros` counts as zero.
        axis_name: Inside `jax.shard_map`, the mesh axes over which the leaves are sharded.
            The statistics then cover all shards.

    Returns:
        The statistics, as scalars.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> stats = ox.gradient_statistics({"w": jnp.array([3.0, 0.0, -4.0])})
        >>> print(stats.norm.round(3), stats.min, stats.num_zeros)
        5.0 -4.0 1
    """
    tolerance = validation.check_number("zero_tolerance", zero_tolerance, at_least=0)
    shards.check_reduced("gradient_statistics", tree)
    leaves = [x for x in jax.tree.leaves(tree) if is_inexact(x) and 0 not in np.shape(x)]
    mesh_axes = shards.resolve_reduction_axes(axis_name)
    layer_axes = (None,) * len(leaves)
    return compute_statistics(leaves, layer_axes, tolerance, mesh_axes, per_row=False)[0]


def create_zero_statistics(shape: tuple[int, ...], size: int) -> GradientStatistics:
    """Returns a `GradientStatistics` whose fields are zero arrays of `shape`.

    `size` is the number of elements in the measured tree. It determines the dtype of the
    fields that hold counts. The other fields are float32.
    """
    count_fields = ("num_zeros", "num_nonfinite", "size")
    return GradientStatistics(
        *(
            jnp.zeros(shape, _get_count_dtype(size) if name in count_fields else np.float32)
            for name in GradientStatistics._fields
        )
    )


def compute_statistics(
    leaves: Sequence[Any],
    layer_axes: tuple[int | None, ...],
    zero_tolerance: validation.Scalar,
    mesh_axes: shards.Axes,
    per_row: bool,
) -> tuple[GradientStatistics, GradientStatistics | None]:
    """Returns the statistics of all `leaves` together, and those of each row.

    A row is a leaf, or one layer of a leaf that stacks several layers along an axis.

    Args:
        leaves: Non-empty floating-point arrays or sparse leaves.
        layer_axes: For each leaf, the axis along which it stacks layers, or None if the
            leaf is a single row. It must be None for a sparse leaf.
        zero_tolerance: The largest magnitude that counts as zero.
        mesh_axes: The manual mesh axes over which the leaves are sharded.
        per_row: Whether to compute the second result, whose fields are vectors with one
            entry for each row. Otherwise it is None.
    """
    if not leaves:
        return create_zero_statistics((), 0), None
    arrays = [get_stored_values(leaf) for leaf in leaves]
    dense_sizes = tuple(math.prod(np.shape(leaf)) for leaf in leaves)
    return _compute_statistics(
        arrays, zero_tolerance, dense_sizes, layer_axes, mesh_axes, per_row
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _compute_statistics(
    arrays: list[jax.Array],
    zero_tolerance: jax.Array,
    dense_sizes: tuple[int, ...],
    layer_axes: tuple[int | None, ...],
    mesh_axes: shards.Axes,
    per_row: bool,
) -> tuple[GradientStatistics, GradientStatistics | None]:
    """Returns the statistics of all `arrays` together, and those of each leaf or layer.

    This is the jitted part of `compute_statistics`. For a sparse leaf, `arrays` has only
    the stored values, and `dense_sizes` has the number of elements in its dense form.
    """
    arrays = lax.stop_gradient(arrays)
    batch = BatchedLeaves(arrays, layer_axes, max_copied_size=2**14)
    row_counts = batch.row_counts
    local_sizes = np.repeat(np.array(dense_sizes) // row_counts, row_counts)
    sizes = local_sizes * np.repeat(shards.count_shards(arrays, mesh_axes), row_counts)
    dtype, count_dtype = get_real_dtype(arrays), _get_count_dtype(int(sizes.sum()))

    # The counts within one leaf or layer use uint32 whenever they fit, because
    # `count_dtype` may be float32, which is inexact.
    row_count_dtype = np.dtype(np.uint32) if batch.row_sizes.max() < 2**32 else count_dtype
    arguments = (batch, dtype, row_count_dtype, zero_tolerance)
    moments, *counts = dispatch_by_platform(
        Optimization.SEPARATE_SUMS,
        lambda: cpu.compute_row_statistics(*arguments),
        lambda: reference.compute_row_statistics(*arguments),
    )
    rows = RowStatistics(moments, *(count.astype(count_dtype) for count in counts))

    if (local_sizes > batch.row_sizes).any():
        rows = _include_implicit_zeros(rows, batch.row_sizes, local_sizes)
    if mesh_axes:
        is_counted = jnp.repeat(shards.is_counted_on_shard(arrays, mesh_axes), row_counts)
        rows = _pool_shards(rows, is_counted, mesh_axes)
    overall = _finalize_statistics(_pool_rows(rows, sizes), sizes.sum())
    return overall, _finalize_statistics(rows, sizes) if per_row else None


def _get_count_dtype(size: int) -> np.dtype:
    """Returns the dtype of the counts for a tree with `size` elements."""
    if size < 2**32:
        return np.dtype(np.int32 if size < 2**31 else np.uint32)
    has_int64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    return np.dtype(np.int64 if has_int64 else np.float32)


def _include_implicit_zeros(
    rows: RowStatistics, stored_sizes: np.ndarray, dense_sizes: np.ndarray
) -> RowStatistics:
    """Returns the statistics `rows`, corrected for the zeros that sparse leaves omit.

    `rows` describes only the stored elements. For each leaf or layer, `stored_sizes` has
    the number of stored elements, and `dense_sizes` the number including the omitted zeros.
    """
    mean, std_dev, mean_abs, maximum, minimum = rows.moments
    implicit_count = dense_sizes - stored_sizes
    stored_fraction = (stored_sizes / dense_sizes).astype(mean.dtype)
    implicit_fraction = (implicit_count / dense_sizes).astype(mean.dtype)
    moments = Moments(
        mean=mean * stored_fraction,
        std_dev=compute_hypot(std_dev, mean * np.sqrt(implicit_fraction))
        * np.sqrt(stored_fraction),
        mean_abs=mean_abs * stored_fraction,
        max=jnp.where(implicit_count > 0, jnp.maximum(maximum, 0), maximum),
        min=jnp.where(implicit_count > 0, jnp.minimum(minimum, 0), minimum),
    )
    zero_count = rows.zero_count + implicit_count.astype(rows.zero_count.dtype)
    return RowStatistics(moments, zero_count, rows.nonfinite_count)


def _pool_shards(
    rows: RowStatistics, is_counted: jax.Array, mesh_axes: shards.Axes
) -> RowStatistics:
    """Combines the statistics of each leaf or layer over its shards on `mesh_axes`.

    A leaf may be replicated over some of `mesh_axes`. `is_counted` is true on only one of
    its replicas, so that its zeros and non-finite elements are counted once.
    """
    moments, *counts = rows
    counts = lax.psum([jnp.where(is_counted, count, 0) for count in counts], mesh_axes)
    # An unweighted `pmean` is correct because all shards have the same size. `is_counted`
    # is not needed for `moments`, because including every shard the same number of times
    # changes neither the means, the standard deviation nor the extremes.
    extremes = lax.pmax(moments.max, mesh_axes), lax.pmin(moments.min, mesh_axes)
    moments = _pool_moments(moments, *extremes, lambda x: lax.pmean(x, mesh_axes))
    return RowStatistics(moments, *counts)


def _pool_rows(rows: RowStatistics, sizes: np.ndarray) -> RowStatistics:
    """Combines the per-leaf or per-layer statistics in `rows` into those of the tree.

    `sizes` has the number of elements in each leaf or layer.
    """
    moments, *counts = rows
    weights = (sizes / sizes.sum()).astype(moments.mean.dtype)
    extremes = moments.max.max(), moments.min.min()
    moments = _pool_moments(moments, *extremes, lambda x: jnp.sum(x * weights))
    return RowStatistics(moments, *(count.sum(dtype=count.dtype) for count in counts))


def _pool_moments(
    groups: Moments,
    maximum: jax.Array,
    minimum: jax.Array,
    average_fn: Callable[[jax.Array], jax.Array],
) -> Moments:
    """Returns the moments of the union of several groups of elements.

    `maximum` and `minimum` are the extremes of the union. `average_fn` averages a value
    over the groups, weighted by their sizes.
    """
    # Dividing by the largest magnitude keeps the squares from overflowing or underflowing.
    scale = round_to_power_of_two(jnp.maximum(maximum, -minimum))
    means, std_devs = groups.mean / scale, groups.std_dev / scale
    mean = jnp.clip(average_fn(means), minimum / scale, maximum / scale)
    variance = average_fn(std_devs**2 + (means - mean) ** 2)
    mean_abs = average_fn(groups.mean_abs / scale) * scale
    return Moments(mean * scale, jnp.sqrt(variance) * scale, mean_abs, maximum, minimum)


def _finalize_statistics(statistics: RowStatistics, size: Any) -> GradientStatistics:
    """Converts `statistics`, which describe `size` elements, to a `GradientStatistics`.

    The norm is computed from the mean and the standard deviation. If any element was NaN,
    every floating-point field of the result is NaN.
    """
    moments, zero_count, nonfinite_count = statistics
    # XLA's max and min reductions may ignore NaN. `mean_abs` is NaN if and only if an
    # element is NaN, so it is used to detect NaN.
    has_nan = jnp.isnan(moments.mean_abs)
    moments = moments._replace(
        max=jnp.where(has_nan, moments.mean_abs, moments.max),
        min=jnp.where(has_nan, moments.mean_abs, moments.min),
    )
    moments = reference.remove_rounding_if_constant(moments, nonfinite_count)
    root_mean_square = compute_hypot(moments.mean, moments.std_dev)
    norm = root_mean_square * np.sqrt(size).astype(moments.mean.dtype)
    return GradientStatistics(
        **moments._asdict(),
        norm=jnp.where(nonfinite_count > 0, moments.mean_abs, norm),
        num_zeros=zero_count,
        num_nonfinite=nonfinite_count,
        size=jnp.asarray(np.asarray(size, zero_count.dtype)),
    )
