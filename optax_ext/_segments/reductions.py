"""Implements each segment reduction and normalization, such as mean and softmax.

The functions take a `Layout`, which assigns rows to segments. The same code therefore
handles segment ids, segment lengths and embedding bags.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._rows.gather_scatter import broadcast_per_row, gather_clipped, gather_or_zero
from optax_ext._segments.autodiff import (
    broadcast_segment_sums,
    find_extrema,
    multiply_entries,
    propagate_nan,
    sum_entries,
)
from optax_ext._segments.dispatch import reduce_entries
from optax_ext._segments.layout import Layout
from optax_ext._segments.reference import (
    MAX,
    MIN,
    SUM,
    Monoid,
    Operands,
    fill_padding,
    gather_by_segment,
    gather_rows,
    get_lowest_value,
    multiply_by_weights,
)
from optax_ext._utils.numerics import compute_safe_sqrt, round_to_power_of_two
from optax_ext._utils.pytrees import get_compute_dtype, is_inexact, upcast_array
from optax_ext._xla.autodiff import preserve_custom_jvp
from optax_ext._xla.platforms import run_with_fast_path
from optax_ext._xla.sequences import has_out_of_range

Reduction: TypeAlias = Literal[
    "sum", "mean", "sqrtn", "var", "std", "prod", "count",
    "max", "min", "argmax", "argmin", "logsumexp", "logmeanexp",
]  # fmt: skip


def _compute_sum(layout: Layout, operands: Operands) -> jax.Array:
    if not is_inexact(operands.source):
        operands = operands._replace(source=_promote_integers(operands.source))
    return sum_entries(multiply_by_weights, layout, operands)


def _compute_product(layout: Layout, operands: Operands) -> jax.Array:
    if not is_inexact(operands.source):
        operands = operands._replace(source=_promote_integers(operands.source))
    return multiply_entries(layout, operands)


def _promote_integers(source: jax.Array) -> jax.Array:
    """Converts `source` to the integer dtype that `jnp.sum` would return for it."""
    return source.astype(jax.eval_shape(jnp.sum, np.zeros((), source.dtype)).dtype)


def _compute_mean(layout: Layout, operands: Operands) -> jax.Array:
    return _divide_or_zero(_compute_sum(layout, operands), _sum_weights(layout, operands))


def _compute_sqrtn(layout: Layout, operands: Operands) -> jax.Array:
    if operands.weights is not None:
        # Multiplying all weights of a segment by a positive constant does not change the
        # result. Scale them so that the largest magnitude in each segment is about 1, which
        # keeps the sum of their squares from overflowing or underflowing.
        magnitudes = jnp.abs(lax.stop_gradient(operands.weights))
        maxima = round_to_power_of_two(
            find_extrema(MAX, layout.remove_lookup(), magnitudes)
        )
        weights = operands.weights / gather_clipped(maxima, layout.segment_ids)
        operands = operands._replace(weights=weights)
    sums = _compute_sum(layout, operands)
    return _divide_or_zero(sums, compute_safe_sqrt(_sum_weights(layout, operands, power=2)))


def _count_entries(layout: Layout, operands: Operands) -> jax.Array:
    """Returns the number of rows in each segment, not counting padding."""
    if layout.runs is not None and layout.is_padding is None:
        return layout.runs.lengths
    ones = Operands(jnp.ones(layout.entry_count, jnp.int32))
    return reduce_entries(SUM, multiply_by_weights, layout.remove_lookup(), ones)


def _sum_weights(layout: Layout, operands: Operands, power: int = 1) -> jax.Array:
    """Returns the sum of `weights ** power` in each segment. The default weights are 1."""
    source, weights = operands.source, operands.weights
    if weights is None:
        counts = broadcast_per_row(_count_entries(layout, operands), source)
        return counts.astype(get_compute_dtype(source.dtype))
    sums = sum_entries(
        lambda rows, *_: rows**power, layout.remove_lookup(), Operands(weights)
    )
    return broadcast_per_row(sums, source)


def _divide_or_zero(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """Returns `dividend / divisor`, or 0 with a zero gradient where `divisor` is 0."""
    return jnp.where(divisor == 0, 0, dividend / jnp.where(divisor == 0, 1, divisor))


def _compute_variance(layout: Layout, operands: Operands, sqrt: bool = False) -> jax.Array:
    """Returns each segment's variance or, with `sqrt`, its standard deviation."""
    if not is_inexact(operands.source):
        operands = operands._replace(source=_center_integers(layout, operands))
        layout = layout.remove_lookup()

    def compute_result(operands: Operands) -> jax.Array:
        variance = _compute_central_moment(layout, operands)
        return compute_safe_sqrt(variance) if sqrt else variance

    def compute_with_scales() -> jax.Array:
        scales = _compute_safe_scales(layout, operands)
        result = compute_result(operands._replace(scales=scales)) * (1 / scales)
        return result if sqrt else result * (1 / scales)

    if layout.row_indices is not None:
        # `operands.source` is an embedding table here, so always rescale. Checking first
        # with `_has_extreme_values` would read the entire table, and branching on the check
        # with `lax.cond` would make the table's gradient dense.
        return compute_with_scales()
    needs_scales = _has_extreme_values(operands.source)
    return run_with_fast_path(
        compute_with_scales, needs_scales, lambda: compute_result(operands)
    )


def _compute_central_moment(layout: Layout, operands: Operands) -> jax.Array:
    """Returns the weighted mean of the squared deviations from each segment's mean.

    It makes three passes over the rows. The first estimates the mean, the second corrects
    that estimate, and the third sums the squared deviations from the corrected mean. This
    avoids the catastrophic cancellation of the formula `mean(x**2) - mean(x)**2`.
    """
    weight_sums = _sum_weights(layout, operands)

    def compute_deviation(rows: jax.Array, weights: Any, mean: jax.Array) -> jax.Array:
        return multiply_by_weights(rows - mean, weights)

    def compute_square(rows: jax.Array, weights: Any, mean: jax.Array) -> jax.Array:
        if weights is None:
            return jnp.square(rows - mean)
        # Weighting before squaring lets a weight of 0 cancel a square that would overflow.
        return compute_deviation(rows, weights, mean) * (rows - mean)

    estimate = lax.stop_gradient(
        _divide_or_zero(_compute_sum(layout, operands), weight_sums)
    )
    deviations = sum_entries(compute_deviation, layout, operands._replace(context=estimate))
    correction = _divide_or_zero(deviations, weight_sums)
    mean = estimate + correction
    squares = sum_entries(
        compute_square, layout, operands._replace(context=mean), is_stationary=True
    )
    variance = _divide_or_zero(squares, weight_sums)
    # `mean` differs from the exact `estimate + correction` by `rounding_error`. Measuring
    # deviations from `mean` has made `variance` too large by `rounding_error**2`, so
    # subtract that, but never more than the magnitude of `variance`.
    rounding_error = correction - (mean - estimate)
    excess = jnp.minimum(rounding_error**2, jnp.abs(variance))
    return variance - lax.stop_gradient(excess)


def _compute_safe_scales(layout: Layout, operands: Operands, floor: Any = 0) -> jax.Array:
    """Returns scale factors that keep squared values from overflowing or underflowing.

    There is one factor, a power of two, for each segment and column of `operands.source`.
    In float32, multiplying by it moves the largest magnitude of that segment and column
    into the range from 2^-32 to 2^32. The factor is 1 if the magnitude is already in that
    range. A magnitude below `floor` is treated as `floor`.
    """
    operands, floor = lax.stop_gradient((operands, floor))
    dtype = get_compute_dtype(operands.source.dtype)
    limit = 2.0 ** (jnp.finfo(dtype).maxexp // 4)

    def compute_magnitude(rows: jax.Array, weights: Any, context: None) -> jax.Array:
        return (
            jnp.abs(rows) if weights is None else jnp.where(weights == 0, 0, jnp.abs(rows))
        )

    maxima = jnp.maximum(reduce_entries(MAX, compute_magnitude, layout, operands), floor)
    maxima = round_to_power_of_two(jnp.where(maxima > 0, maxima, 1))
    return jnp.clip(maxima, 1 / limit, limit) / maxima


def _has_extreme_values(values: jax.Array) -> jax.Array:
    """Returns whether any nonzero magnitude lies outside the range from 2^-32 to 2^32."""
    magnitudes = jnp.abs(upcast_array(lax.stop_gradient(values))).ravel()
    # Non-negative floats have the same order as their bit patterns read as integers, so the
    # range check can compare the integers `bits`.
    bits = lax.bitcast_convert_type(magnitudes.astype(jnp.float32), jnp.int32)
    low, high = np.array([2**-32, 2**32], np.float32).view(np.int32)
    return has_out_of_range(bits - low, magnitudes > 0, high - low)


def _center_integers(layout: Layout, operands: Operands) -> jax.Array:
    """Subtracts each segment's mean from its integer rows, and returns them as floats.

    The rows are read from `operands.source`. The mean is truncated to an integer, so that
    the subtraction is exact. If the rows were converted to float32 first, large values such
    as timestamps could have rounding errors larger than their differences.
    """
    source = operands.source
    means = _compute_mean(layout, operands._replace(source=source.astype(float)))
    centers = gather_by_segment(layout, lax.stop_gradient(means).astype(source.dtype))
    return _subtract_integers(gather_rows(layout, source), centers)


def _subtract_integers(minuend: jax.Array, subtrahend: jax.Array) -> jax.Array:
    """Returns `minuend - subtrahend` as floats, without overflow and rounding only once."""
    # `distance` may overflow a signed dtype, but it is correct after the cast to the
    # unsigned dtype of the same width.
    distance = jnp.maximum(minuend, subtrahend) - jnp.minimum(minuend, subtrahend)
    distance = distance.astype(f"uint{jnp.iinfo(distance.dtype).bits}").astype(float)
    return jnp.where(minuend < subtrahend, -distance, distance)


def _compute_extremum(monoid: Monoid, layout: Layout, operands: Operands) -> jax.Array:
    extrema = find_extrema(monoid, layout, operands.source)
    is_empty = _count_entries(layout, operands) == 0
    return jnp.where(broadcast_per_row(is_empty, extrema), 0, extrema)


def _locate_extremum(monoid: Monoid, layout: Layout, operands: Operands) -> jax.Array:
    """Returns the argmax or argmin of each segment and column, for `monoid` MAX or MIN.

    The result is a position in `layout.segment_ids`, or -1 for an empty segment. Ties go to
    the first position. As in NumPy, a NaN counts as the extremum.
    """
    not_found = np.int32(np.iinfo(np.int32).max)

    def select_position(rows: jax.Array, positions: Any, extrema: jax.Array) -> jax.Array:
        return jnp.where((rows == extrema) | jnp.isnan(rows), positions, not_found)

    source = lax.stop_gradient(operands.source)
    positions = jnp.arange(layout.entry_count, dtype=jnp.int32)
    # `positions` is stored in the `weights` field of `Operands`, so that `reduce_entries`
    # passes it to `select_position` as the second argument.
    candidates = Operands(source, positions, context=find_extrema(monoid, layout, source))
    first = reduce_entries(MIN, select_position, layout, candidates)
    return jnp.where(first == not_found, -1, first)


def _compute_logsumexp(layout: Layout, operands: Operands, mean: bool = False) -> jax.Array:
    shifts = _compute_logit_shifts(layout, operands.source)
    sums = sum_entries(
        lambda rows, _, shifts: jnp.exp(rows - shifts),
        layout,
        operands._replace(context=shifts),
    )
    if mean:
        sums = _divide_or_zero(sums, _sum_weights(layout, operands))
    return jnp.where(sums == 0, -jnp.inf, shifts + jnp.log(jnp.where(sums == 0, 1, sums)))


def _compute_logit_shifts(layout: Layout, logits: jax.Array) -> jax.Array:
    """Returns the maximum of `logits` in each segment, or 0 where it is not finite.

    Callers subtract this value from the logits, so that `exp` does not overflow.
    """
    maxima = find_extrema(MAX, layout, lax.stop_gradient(logits))
    return jnp.where(jnp.isfinite(maxima), maxima, 0)


class ReductionSpec(NamedTuple):
    """How to compute a reduction, and which inputs it accepts.

    Attributes:
        compute: A function that returns one result for each segment. Floating-point results
            are in at least float32.
        accepts_weights: Whether the reduction takes `weights`.
        accepts_complex: Whether it takes complex rows.
        accepts_integers: Whether `compute` takes integer rows. If not, they are converted
            to floats first.
        is_per_element: True if a segment's result has the shape of a row, and false if it
            is a scalar.
        returns_indices: Whether the results are int32 counts or indices for every input.
    """

    compute: Callable[[Layout, Operands], jax.Array]
    accepts_weights: bool = False
    accepts_complex: bool = False
    accepts_integers: bool = True
    is_per_element: bool = True
    returns_indices: bool = False


_LINEAR = {"accepts_weights": True, "accepts_complex": True}
REDUCTIONS = {
    "sum": ReductionSpec(_compute_sum, **_LINEAR),
    "mean": ReductionSpec(_compute_mean, **_LINEAR, accepts_integers=False),
    "sqrtn": ReductionSpec(_compute_sqrtn, **_LINEAR, accepts_integers=False),
    "var": ReductionSpec(_compute_variance, accepts_weights=True),
    "std": ReductionSpec(
        functools.partial(_compute_variance, sqrt=True), accepts_weights=True
    ),
    "prod": ReductionSpec(_compute_product, accepts_complex=True),
    "count": ReductionSpec(
        _count_entries, accepts_complex=True, is_per_element=False, returns_indices=True
    ),
    "max": ReductionSpec(functools.partial(_compute_extremum, MAX)),
    "min": ReductionSpec(functools.partial(_compute_extremum, MIN)),
    "argmax": ReductionSpec(functools.partial(_locate_extremum, MAX), returns_indices=True),
    "argmin": ReductionSpec(functools.partial(_locate_extremum, MIN), returns_indices=True),
    "logsumexp": ReductionSpec(_compute_logsumexp, accepts_integers=False),
    "logmeanexp": ReductionSpec(
        functools.partial(_compute_logsumexp, mean=True), accepts_integers=False
    ),
}


def compute_reduction(
    reduction: Reduction,
    layout: Layout,
    source: jax.Array,
    weights: jax.Array | None,
    dtype: Any = None,
) -> jax.Array:
    """Returns the `reduction` of each segment, with NaN for invalid segments.

    The result has `dtype` if it is given. Otherwise, if `source` is floating-point, the
    result has the dtype of `source`. Counts and indices are always int32. An integer result
    uses its dtype's lowest value instead of NaN.
    """
    spec = REDUCTIONS[reduction]
    if not layout.segment_count:
        # JAX cannot gather from an empty array, so compute one empty segment and drop it.
        padding = Layout(
            jnp.ones_like(layout.segment_ids), 1, row_indices=layout.row_indices
        )
        return compute_reduction(reduction, padding, source, weights, dtype)[:0]
    if is_inexact(source):
        dtype = source.dtype if dtype is None else dtype
    elif not spec.accepts_integers or (reduction == "sum" and weights is not None):
        source = source.astype(float)
    elif source.dtype == bool:
        source = source.astype(int)
    if weights is not None:
        weights = weights.astype(
            get_compute_dtype(source.dtype) if is_inexact(source) else float
        )

    result = spec.compute(layout, Operands(source, weights))
    if layout.is_invalid is not None:
        is_invalid = broadcast_per_row(layout.is_invalid, result)
        if is_inexact(result):
            result = propagate_nan(is_invalid, result)
        else:
            lowest = result.dtype.type(get_lowest_value(result.dtype))
            result = jnp.where(is_invalid, lowest, result)
    if spec.returns_indices:
        return result
    if layout.row_indices is not None and not layout.entry_count and len(source):
        # There are no indices, so JAX would omit the gather from `source`, and its gradient
        # would be a dense array of zeros. Gathering one out-of-range row adds only zeros to
        # `result`, but lets `sparse_value_and_grad` see a lookup and return a sparse
        # gradient.
        result += gather_or_zero(source, jnp.array([len(source)])).astype(result.dtype)
    return result if dtype is None else result.astype(dtype)


def compute_softmax(layout: Layout, logits: jax.Array, log: bool) -> jax.Array:
    """Returns the softmax, or its logarithm, of `logits` within each segment."""
    if not is_inexact(logits):
        maxima = gather_by_segment(layout, find_extrema(MAX, layout, logits))
        logits = _subtract_integers(logits, maxima)
    result = _compute_float_softmax(log, layout, upcast_array(logits))
    if layout.is_invalid is not None:
        is_invalid = gather_or_zero(layout.is_invalid, layout.segment_ids)
        result = propagate_nan(broadcast_per_row(is_invalid, result), result)
    return result.astype(logits.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_float_softmax(log: bool, layout: Layout, logits: jax.Array) -> jax.Array:
    shifted = logits - gather_by_segment(layout, _compute_logit_shifts(layout, logits))
    exponentials = jnp.exp(shifted)
    sums = _compute_sum(layout, Operands(exponentials))
    sums = jnp.where(sums == 0, 1, sums)  # A sum is 0 if all of its logits are -inf.
    if log:
        log_sums = gather_by_segment(layout, jnp.log(sums))
        return fill_padding(layout, shifted - log_sums, -jnp.inf)
    # `fill_padding` is applied to the operands of the division, not to its result, for
    # speed. If the last operation is a division, XLA computes it once and stores the
    # result. If the last operation were `fill_padding`, XLA would recompute it in every
    # operation that uses the softmax.
    numerators = fill_padding(layout, exponentials, 0)
    return numerators / fill_padding(layout, gather_by_segment(layout, sums), 1)


@_compute_float_softmax.defjvp
def _softmax_jvp(log: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    layout = primals[0]
    result = preserve_custom_jvp(functools.partial(_compute_float_softmax, log), *primals)
    probabilities = jnp.exp(result) if log else result
    tangent = fill_padding(layout, tangents[1], 0)
    if log:
        return result, tangent + broadcast_segment_sums(layout, -probabilities * tangent)
    weighted = probabilities * tangent
    return result, weighted - probabilities * broadcast_segment_sums(layout, weighted)


def normalize_rows(layout: Layout, rows: jax.Array, eps: jax.Array) -> jax.Array:
    """Returns `(rows - mean) / sqrt(variance + eps)` within each segment."""
    if not is_inexact(rows):
        rows = _center_integers(layout, Operands(rows))
    counts = gather_by_segment(
        layout, _sum_weights(layout, Operands(rows)), zero_padding=True
    )

    def broadcast_mean(rows: jax.Array) -> jax.Array:
        return _divide_or_zero(broadcast_segment_sums(layout, rows), counts)

    def normalize_values(values: jax.Array, eps: jax.Array) -> jax.Array:
        centered = fill_padding(layout, values, 0)
        # Subtracting the mean a second time removes the rounding error of the first mean.
        centered -= broadcast_mean(lax.stop_gradient(centered))
        centered -= broadcast_mean(centered)
        std = compute_safe_sqrt(broadcast_mean(centered**2) + eps)
        return fill_padding(layout, _divide_or_zero(centered, std), 0).astype(rows.dtype)

    def normalize_with_scales() -> jax.Array:
        # `eps` is multiplied by `scales**2` below. `floor=sqrt(eps)` limits how large
        # `scales` becomes for very small rows, so that this product cannot overflow.
        scales = _compute_safe_scales(layout, Operands(rows), floor=compute_safe_sqrt(eps))
        scales = gather_by_segment(layout, scales)
        return normalize_values(upcast_array(rows) * scales, eps * scales * scales)

    eps = eps.astype(get_compute_dtype(rows.dtype))
    return run_with_fast_path(
        normalize_with_scales,
        _has_extreme_values(rows),
        lambda: normalize_values(upcast_array(rows), eps),
    )
