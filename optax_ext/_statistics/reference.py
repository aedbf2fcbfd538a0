"""The reference implementation of per-row statistics, which GPUs and TPUs run.

A row is a leaf, or one layer of a stacked leaf. Each array is read once and nothing
branches on its values, so two numerical hazards are handled in advance:

- Squares overflow or underflow over much of the float32 range. The sums are therefore
  computed at three scales, and the scale that fits the row's largest magnitude is used.
- `mean(x**2) - mean(x)**2` cancels if the mean is large compared with the standard
  deviation. The sums are therefore taken over deviations from a center, which is
  estimated from nine elements of the row.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._utils.numerics import (
    get_candidate_scales,
    select_by_index,
    select_scale_index,
)
from optax_ext._utils.pytrees import upcast_array
from optax_ext._xla import hints
from optax_ext._xla.reductions import Axes, BatchedLeaves, reduce_in_one_pass


class Moments(NamedTuple):
    """The mean, standard deviation, mean magnitude, maximum and minimum of some elements.

    Each field is a scalar, or a vector with one value for each leaf or layer.
    """

    mean: jax.Array
    std_dev: jax.Array
    mean_abs: jax.Array
    max: jax.Array
    min: jax.Array


class RowStatistics(NamedTuple):
    """The statistics of several arrays, stored as vectors with one element per row.

    A row is a pytree leaf, or one layer of a leaf that stacks several layers.
    """

    moments: Moments
    zero_count: jax.Array
    nonfinite_count: jax.Array


def compute_row_statistics(
    batch: BatchedLeaves, dtype: np.dtype, count_dtype: np.dtype, zero_tolerance: jax.Array
) -> RowStatistics:
    """Returns the statistics of each leaf in `batch`, or each layer of a stacked leaf.

    Sums are computed in `dtype`, and counts in `count_dtype`.
    """
    reduce_array = functools.partial(
        _reduce_array,
        dtype=dtype,
        count_dtype=count_dtype,
        zero_tolerance=zero_tolerance,
        factors=create_scale_factors(dtype),
    )
    centers = batch.map(estimate_center)
    combine_fns = [lax.reduce_max, lax.reduce_min] + [lax.reduce_sum] * 9
    maximum, minimum, zero_count, nonfinite_count, unscaled_squares, *scaled = batch.reduce(
        reduce_array, centers, combine_fns=combine_fns
    )
    # `convert_totals_to_statistics` needs each sum at three scales: 1, large and small. To
    # save compile time, `_reduce_array` omits the sum of deviations and the sum of
    # magnitudes at scale 1. They are recovered here by undoing the large or the small
    # scale. That is accurate because these two sums contain no squares, which are what
    # overflows or underflows.
    _, large_scale, small_scale = get_candidate_scales(dtype)
    is_large = jnp.maximum(maximum, -minimum) >= 1
    deviations, magnitudes = (
        jnp.where(is_large, scaled[i] * large_scale, scaled[i + 3] * small_scale)
        for i in (0, 2)
    )
    sums = [deviations, unscaled_squares, magnitudes, *scaled]
    totals = [maximum, minimum, zero_count, nonfinite_count, *sums]
    center = batch.concatenate_rows([x.astype(dtype) for x in centers])
    return convert_totals_to_statistics(totals, center, batch.row_sizes)


def create_scale_factors(dtype: np.dtype) -> list[jax.Array]:
    """Returns two factors by which to multiply values of `dtype` before squaring them.

    The first prevents overflow for large values, and the second prevents underflow for
    small values.
    """
    # The barrier stops XLA from rewriting (x * c)**2 as x**2 * c**2, which overflows.
    return hints.add_barrier(list(1 / get_candidate_scales(dtype)[1:]))


@functools.partial(jax.jit, static_argnames=("axes", "dtype", "count_dtype"))
def _reduce_array(
    array: jax.Array,
    axes: Axes,
    center: jax.Array,
    *,
    dtype: np.dtype,
    count_dtype: np.dtype,
    zero_tolerance: jax.Array,
    factors: list[jax.Array],
) -> list[jax.Array]:
    """Reduces `array` over `axes` in one pass, and returns eleven results.

    The first five are the maximum, the minimum, the number of zeros, the number of
    non-finite elements, and the sum of squared deviations from `center`. For each of the
    two `factors`, three sums of scaled values follow: of the deviations, of their squares,
    and of the magnitudes.
    """
    values = to_real_values(array)
    # Bit patterns are compared because some devices treat subnormal floats as zero.
    is_zero = to_bits(jnp.abs(values)) <= to_bits(jnp.asarray(zero_tolerance, values.dtype))
    is_nonfinite = ~jnp.isfinite(values)
    values, center = values.astype(dtype), center.astype(dtype)
    reductions = [
        (values, lax.max, -np.inf),
        (values, lax.min, np.inf),
        (is_zero.astype(count_dtype), lax.add, 0),
        (is_nonfinite.astype(count_dtype), lax.add, 0),
        (jnp.square(values - lax.expand_dims(center, axes)), lax.add, 0),
    ]
    for factor in factors:
        deviation = values * factor - lax.expand_dims(center * factor, axes)
        addends = [deviation, jnp.square(deviation), jnp.abs(values * factor)]
        reductions += [(addend, lax.add, 0) for addend in addends]
    return reduce_in_one_pass(reductions, axes)


def convert_totals_to_statistics(
    totals: list[jax.Array], center: jax.Array | int, row_sizes: np.ndarray
) -> RowStatistics:
    """Computes the mean, standard deviation and other statistics of each row from sums.

    A row is a leaf, or one layer of a stacked leaf.

    Args:
        totals: A list of vectors with one element for each row. The first four are the
            maximum, the minimum, the number of zeros and the number of non-finite elements.
            The next three are the sums of the deviations from `center`, of the squared
            deviations, and of the magnitudes. These three sums may be repeated for each
            further scale in `get_candidate_scales`, with the elements divided by that
            scale.
        center: The value of each row from which the deviations were measured.
        row_sizes: The number of elements in each row.
    """
    maximum, minimum, zero_count, nonfinite_count, *sums = totals
    scale: jax.Array | int = 1
    if len(sums) > 3:
        scale_index = select_scale_index(jnp.maximum(maximum, -minimum))
        scale = select_by_index(scale_index, get_candidate_scales(maximum.dtype))
        sums = [select_by_index(scale_index, sums[i::3]) for i in range(3)]
    mean_deviation, mean_square, mean_abs = (x / row_sizes.astype(x.dtype) for x in sums)
    variance = jnp.maximum(mean_square - mean_deviation * mean_deviation, 0)
    moments = Moments(
        mean=(center / scale + mean_deviation) * scale,
        std_dev=jnp.sqrt(variance) * scale,
        mean_abs=mean_abs * scale,
        max=maximum,
        min=minimum,
    )
    moments = remove_rounding_if_constant(moments, nonfinite_count)
    return RowStatistics(moments, zero_count, nonfinite_count)


def remove_rounding_if_constant(moments: Moments, nonfinite_count: jax.Array) -> Moments:
    """Corrects the rounding error in `moments` if they describe equal, finite elements.

    In that case the mean is set to the elements' common value, and `std_dev` is set to 0.
    """
    is_constant = (moments.max == moments.min) & (nonfinite_count == 0)
    return moments._replace(
        mean=jnp.where(is_constant, moments.max, moments.mean),
        std_dev=jnp.where(is_constant, 0, moments.std_dev),
    )


@functools.partial(jax.jit, static_argnames="axes")
def estimate_center(array: jax.Array, axes: Axes) -> jax.Array:
    """Returns a value near the mean of `array` over `axes`, or 0 if the values vary widely.

    The caller subtracts this value from the elements to avoid cancellation in the variance.
    It is estimated from nine pseudorandomly chosen elements, in three sets of three. The
    estimate is the median of the three sets' medians, so outliers almost never affect it.
    If any set's median differs from the estimate by at least a quarter of the estimate's
    magnitude, the result is 0.
    """
    if not axes:
        return jnp.nan_to_num(to_real_values(array), posinf=0, neginf=0)
    sample = to_real_values(_sample_elements(array, axes, count=9))
    _, medians, _ = _sort_three(*jnp.split(sample, 3))
    low, center, high = _sort_three(*jnp.split(medians, 3))
    is_clustered = jnp.maximum(high - center, center - low) < jnp.abs(center) / 4
    return jnp.where(is_clustered, center, 0)[0]


def _sample_elements(array: jax.Array, axes: Axes, count: int) -> jax.Array:
    """Samples `array` at `count` fixed pseudorandom indices along `axes`.

    The result has the samples on axis 0, followed by the axis that is not in `axes`, if
    any.
    """
    rng = np.random.default_rng(0)
    index = tuple(
        rng.integers(0, size, count) if axis in axes else slice(None)
        for axis, size in enumerate(array.shape)
    )
    sharding = jax.typeof(array).sharding
    spec = [name for axis, name in enumerate(sharding.spec) if axis not in axes]
    # `sample_axis` is the axis of `sample` that holds the `count` samples. NumPy's indexing
    # rules make it axis 0, unless `index` starts with a slice.
    sample_axis = 0 if 0 in axes else 1
    spec.insert(sample_axis, None)
    out_sharding = sharding.update(spec=jax.P(*spec)) if any(sharding.spec) else None
    indexed = jnp.asarray(array).at[index]
    sample = indexed.get(mode="promise_in_bounds", out_sharding=out_sharding)
    return jnp.moveaxis(sample, sample_axis, 0)


def _sort_three(a: jax.Array, b: jax.Array, c: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the element-wise minimum, median and maximum of three arrays."""
    low, high = lax.min(a, b), lax.max(a, b)
    return lax.min(low, c), lax.clamp(low, c, high), lax.max(high, c)


def to_real_values(array: jax.Array) -> jax.Array:
    """Returns `abs(array)` if `array` is complex, or else `array` in at least float32."""
    return jnp.abs(array) if jnp.iscomplexobj(array) else upcast_array(array)


def to_bits(values: jax.Array) -> jax.Array:
    """Returns the bit patterns of the floats `values` as signed integers.

    For non-negative floats, the integers have the same order as the floats.
    """
    return lax.bitcast_convert_type(values, jnp.dtype(f"int{values.dtype.itemsize * 8}"))
