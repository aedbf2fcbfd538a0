"""Computes the statistics of each leaf or layer on a CPU, as `reference.py` does on GPUs.

On a CPU, a conditional is cheap, but each floating-point sum needs a separate pass over the
array. So this module first sums the unmodified elements. It computes the sums again only if
the result may be inaccurate. It then subtracts an estimate of the mean, to avoid
cancellation in the variance, and if necessary rescales the elements, to avoid overflow and
underflow.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._statistics import reference
from optax_ext._statistics.reference import RowStatistics, to_bits, to_real_values
from optax_ext._utils.numerics import maybe_scale, select_scale_index
from optax_ext._utils.pytrees import get_real_dtype
from optax_ext._xla import hints
from optax_ext._xla.platforms import reduce_any_unbatched
from optax_ext._xla.reductions import Axes, BatchedLeaves, Reduction, reduce_separately


def compute_row_statistics(
    batch: BatchedLeaves, dtype: np.dtype, count_dtype: np.dtype, zero_tolerance: jax.Array
) -> RowStatistics:
    """Returns the statistics of each leaf in `batch`, or each layer of a stacked leaf.

    Sums are computed in `dtype`, and counts in `count_dtype`.
    """

    def measure_rows(factors: list[Any], use_centers: bool) -> RowStatistics:
        """Returns the statistics of each leaf or layer in `batch`.

        The sums are computed once for each of `factors`, with the elements multiplied by
        that factor to avoid overflow or underflow. A factor of None means 1. If
        `use_centers` is true, an estimate of the mean is subtracted from the elements,
        which avoids cancellation in the variance.
        """
        reduce_array = functools.partial(
            _reduce_array,
            dtype=dtype,
            count_dtype=count_dtype,
            zero_tolerance=zero_tolerance,
            factors=factors,
        )
        if not use_centers:
            totals = batch.reduce_each_array(reduce_array)
            return reference.convert_totals_to_statistics(totals, 0, batch.row_sizes)
        centers = hints.group_collectives(batch.map(reference.estimate_center))
        totals = batch.reduce_each_array(reduce_array, centers)
        center = batch.concatenate_rows([x.astype(dtype) for x in centers])
        return reference.convert_totals_to_statistics(totals, center, batch.row_sizes)

    plain = measure_rows([None], use_centers=False)
    all_factors = [None, *reference.create_scale_factors(dtype)]
    mean, std_dev, _, maximum, minimum = plain.moments
    max_magnitude = jnp.maximum(maximum, -minimum)
    needs_scale = (select_scale_index(max_magnitude) != 0) & (max_magnitude > 0)
    needs_center = (jnp.abs(mean) > 4 * std_dev) & (maximum > minimum)
    return lax.cond(
        reduce_any_unbatched(needs_scale),
        lambda: measure_rows(all_factors, use_centers=True),
        lambda: lax.cond(
            reduce_any_unbatched(needs_center),
            lambda: measure_rows([None], use_centers=True),
            lambda: plain,
        ),
    )


@functools.partial(jax.jit, static_argnames=("axes", "dtype", "count_dtype"))
def _reduce_array(
    array: jax.Array,
    axes: Axes,
    center: jax.Array | None = None,
    *,
    dtype: np.dtype,
    count_dtype: np.dtype,
    zero_tolerance: jax.Array,
    factors: list[Any],
) -> list[jax.Array]:
    """Reduces `array` over `axes`, and returns `[max, min, zeros, nonfinite, *sums]`.

    `zeros` and `nonfinite` are counts of elements. `sums` has three items for each scale
    factor in `factors`: the sum of the scaled deviations from `center`, the sum of their
    squares, and the sum of the scaled magnitudes of the elements.

    The extremes and the counts are computed on the bit patterns of the elements, because
    XLA vectorizes a reduction of several operands only if all of them are integers.
    """
    real_dtype = get_real_dtype([array])
    integer_info = np.iinfo(f"int{real_dtype.itemsize * 8}")
    magnitude_mask = np.array(integer_info.max, integer_info.dtype)
    center = None if center is None else center.astype(dtype)

    def invert_negative_bits(bits: jax.Array) -> jax.Array:
        """Converts the bit patterns of floats to integers that sort in the same order.

        Applying this function twice restores `bits`.
        """
        return jnp.where(bits < 0, bits ^ magnitude_mask, bits)

    def to_sort_key(x: jax.Array) -> jax.Array:
        return invert_negative_bits(to_bits(to_real_values(x)))

    def to_magnitude_bits(x: jax.Array) -> jax.Array:
        return to_bits(to_real_values(x)) & magnitude_mask

    def compute_deviation(x: jax.Array, factor: Any, center: Any = None) -> jax.Array:
        scaled = maybe_scale(to_real_values(x).astype(dtype), factor)
        if center is None:
            return scaled
        return scaled - lax.expand_dims(maybe_scale(center, factor), axes)

    float_sums = []
    for factor in factors:
        float_sums += [
            Reduction(compute_deviation, (factor, center)),
            Reduction(lambda *args: jnp.square(compute_deviation(*args)), (factor, center)),
            Reduction(lambda *args: jnp.abs(compute_deviation(*args)), (factor,)),
        ]
    tolerance_bits = to_bits(jnp.asarray(zero_tolerance, real_dtype))
    infinity_bits = to_bits(jnp.asarray(np.inf, real_dtype))
    # A float32 count would stop increasing at 2^24, so uint32 is used whenever the number
    # of reduced elements fits in it.
    fits_uint32 = np.prod([array.shape[axis] for axis in axes]) < 2**32
    sum_dtype = np.uint32 if fits_uint32 else count_dtype
    integer_reductions = [
        Reduction(to_sort_key, (), lax.max, integer_info.min),
        Reduction(to_sort_key, (), lax.min, integer_info.max),
        Reduction(lambda x: (to_magnitude_bits(x) <= tolerance_bits).astype(sum_dtype)),
        Reduction(lambda x: (to_magnitude_bits(x) >= infinity_bits).astype(sum_dtype)),
    ]
    *sums, max_key, min_key, zero_count, nonfinite_count = reduce_separately(
        array, axes, float_sums, integer_reductions
    )
    maximum, minimum = (
        lax.bitcast_convert_type(invert_negative_bits(key), real_dtype).astype(dtype)
        for key in (max_key, min_key)
    )
    counts = zero_count.astype(count_dtype), nonfinite_count.astype(count_dtype)
    return [maximum, minimum, *counts, *sums]
