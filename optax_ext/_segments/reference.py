"""The reference implementation of a segment reduction, for any platform.

Every reduction is built from one operation, `reduce_entries`. For a weighted embedding bag
it computes

    rows = table[layout.row_indices]
    jax.ops.segment_sum(rows * weights, layout.segment_ids, layout.segment_count)

Unlike this formula, `reduce_entries` splits very long sums into partial sums, because a
float32 running sum of a million values can have an error of more than 1%.

Although `rows` is written as an array here, the forward pass avoids storing it. On a GPU,
XLA fuses the gather into the scatter of `segment_sum`, so each row is added to its bag as
it is read. On a CPU, XLA does not fuse them, so `dispatch.py` selects
`cpu.reduce_in_blocks`. That function gathers and adds up to 8 rows of a bag in one fused
kernel, and stores only their sum. It processes long bags in a loop over chunks, which
bounds the memory for those sums.

A variance or standard deviation of an integer table is an exception: it gathers all rows
first, in order to center them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._rows.gather_scatter import (
    broadcast_per_row,
    canonicalize_indices,
    gather_clipped,
    gather_or_zero,
    scatter_add,
)
from optax_ext._rows.split_sums import MAX_FORWARD_ADDENDS, SplitSums
from optax_ext._segments.layout import Layout
from optax_ext._utils.pytrees import is_inexact, upcast_array
from optax_ext._xla.platforms import run_with_fast_path
from optax_ext._xla.sequences import convert_ends_to_ids


class Monoid(NamedTuple):
    """An associative operation, such as addition, and the JAX functions that apply it.

    Attributes:
        combine: Combines two arrays element by element.
        reduce_segments: Combines rows by segment id, like `jax.ops.segment_sum`.
        get_identity: Returns the identity element for a dtype.
        scatter_method: The name of the corresponding method of `array.at[indices]`.
        all_reduce: Combines an array across mesh axes, like `lax.psum`.
    """

    combine: Callable[[Any, Any], jax.Array]
    reduce_segments: Callable[..., jax.Array]
    get_identity: Callable[[np.dtype], Any]
    scatter_method: str
    all_reduce: Callable[..., jax.Array]

    def scatter_into(
        self, results: jax.Array, ids: jax.Array, rows: jax.Array
    ) -> jax.Array:
        """Combines `rows` into `results[ids]`. Rows with an out-of-range id are dropped."""
        scatter_fn = getattr(results.at[ids], self.scatter_method)
        return scatter_fn(rows, mode="drop", wrap_negative_indices=False)


def get_lowest_value(dtype: np.dtype) -> Any:
    return jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf


def _get_highest_value(dtype: np.dtype) -> Any:
    return jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else np.inf


def _multiply_across_shards(rows: jax.Array, axes: Any) -> jax.Array:
    return lax.all_gather(rows, axes).prod(0, dtype=rows.dtype)


SUM = Monoid(jnp.add, jax.ops.segment_sum, lambda dtype: 0, "add", lax.psum)
PRODUCT = Monoid(
    jnp.multiply, jax.ops.segment_prod, lambda dtype: 1, "multiply", _multiply_across_shards
)
MAX = Monoid(jnp.maximum, jax.ops.segment_max, get_lowest_value, "max", lax.pmax)
MIN = Monoid(jnp.minimum, jax.ops.segment_min, _get_highest_value, "min", lax.pmin)


class Operands(NamedTuple):
    """The input arrays of a segment reduction.

    An *entry* is one use of a row of `source` in a segment.

    Attributes:
        source: The data, or the table of an embedding bag.
        weights: An array whose element `i` holds the weights of entry `i`, or None.
        context: One row for each segment, such as the segment's mean, or None.
        scales: One row for each segment, which multiplies that segment's rows, or None.
    """

    source: jax.Array
    weights: jax.Array | None = None
    context: jax.Array | None = None
    scales: jax.Array | None = None


# `element_fn(rows, weights, context)` transforms rows before they are reduced, for example
# by weighting or squaring them. Row `i` of its result may depend only on row `i` of each
# argument. `weights` and `context` come from `Operands`, and may be None.
ElementFn = Callable[..., jax.Array]


def multiply_by_weights(
    rows: jax.Array, weights: jax.Array | None, context: None = None
) -> jax.Array:
    """Returns `rows * weights`, or `rows` if `weights` is None.

    `context` is unused. It is there to match the signature of an `ElementFn`.
    """
    return rows if weights is None else rows * weights


def scatter_entries(
    monoid: Monoid,
    element_fn: ElementFn,
    layout: Layout,
    operands: Operands,
    ids: jax.Array,
    id_count: int,
) -> jax.Array:
    """Applies `element_fn` to the rows that `layout` reads, and reduces them by `ids`.

    The result has `id_count` rows. Row `i` combines, with `monoid`, the values with id `i`.
    """
    values = compute_entry_values(element_fn, layout, operands)
    is_sorted = layout.is_sorted and ids is layout.segment_ids
    return monoid.reduce_segments(values, ids, id_count, indices_are_sorted=is_sorted)


def reduce_entries(
    monoid: Monoid,
    element_fn: ElementFn,
    layout: Layout,
    operands: Operands,
    scatter_fn: Callable[..., jax.Array] = scatter_entries,
) -> jax.Array:
    """Returns one row for each segment of `layout`: the reduction of that segment's rows.

    The rows are read from `operands.source`, transformed by `element_fn`, and combined with
    `monoid`, such as `SUM` or `MAX`. Very long sums are computed from partial sums, to
    limit rounding error. `scatter_fn` lets a caller substitute another implementation of
    `scatter_entries`, with the same signature and result.
    """
    ids, segment_count = layout.segment_ids, layout.segment_count
    scatter = functools.partial(scatter_fn, monoid, element_fn, layout, operands)
    if not has_long_sums(monoid, element_fn, layout, operands):
        return scatter(ids, segment_count)
    if layout.runs is not None:
        values = compute_entry_values(element_fn, layout, operands)
        return _sum_long_runs(values, layout, layout.runs.ends)

    split = SplitSums(ids, segment_count, MAX_FORWARD_ADDENDS)

    # `scatter` is called inside each branch, and computes the values that it scatters. XLA
    # can then fuse that computation with the scatter instead of storing the values.
    def sum_in_groups() -> jax.Array:
        slots = split.get_slots(ids, split.assign_groups())
        return split.merge_groups(scatter(slots, segment_count + split.group_count))

    return run_with_fast_path(
        sum_in_groups, split.is_needed, lambda: scatter(ids, segment_count)
    )


def has_long_sums(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> bool:
    """Returns whether a segment may sum more than `MAX_FORWARD_ADDENDS` float rows.

    Adding that many rows one at a time would cause too much rounding error.
    """
    max_length = layout.run_length or layout.entry_count
    if monoid is not SUM or max_length <= MAX_FORWARD_ADDENDS:
        return False
    return is_inexact(infer_entry_values(element_fn, layout, operands))


def _sum_long_runs(values: jax.Array, layout: Layout, ends: jax.Array) -> jax.Array:
    """Sums `values` over consecutive segments, using partial sums to limit rounding error.

    `ends` holds the end offset of each segment. `values` is cut into pieces at each segment
    boundary, and also after every `interval` rows. Each piece is summed, and then the
    pieces of each segment are summed. Pieces are numbered in order, so `piece_ids` is
    sorted if `layout.segment_ids` is.
    """
    interval = math.isqrt(len(values))
    piece_count = layout.segment_count + len(values) // interval
    cuts_before = jnp.arange(len(values), dtype=jnp.int32) // interval
    piece_ids = jnp.where(layout.is_used, layout.segment_ids + cuts_before, piece_count)
    sums = jax.ops.segment_sum(
        values, piece_ids, piece_count, indices_are_sorted=layout.is_sorted
    )
    # Add each piece that ends at a multiple of `interval` to the last piece of its segment.
    # `sums[last_pieces]` then holds the total of each segment.
    last_pieces = jnp.arange(layout.segment_count, dtype=jnp.int32) + ends // interval
    cut_segments = convert_ends_to_ids(ends, len(values))[interval - 1 :: interval]
    cut_pieces = cut_segments + jnp.arange(len(cut_segments), dtype=jnp.int32)
    cut_sums = gather_clipped(sums, cut_pieces)
    sums = scatter_add(sums, gather_clipped(last_pieces, cut_segments), cut_sums)
    return gather_clipped(sums, last_pieces)


def compute_entry_values(
    element_fn: ElementFn, layout: Layout, operands: Operands, *, zero_padding: bool = False
) -> jax.Array:
    """Returns `element_fn(rows, weights, context)` for the rows that `layout` reads.

    The result has one row for each element of `layout.segment_ids`, and is not yet reduced.
    With `zero_padding`, padding rows are replaced by zeros before `element_fn` is applied,
    so that they get no gradient. A forward pass does not need that, because the scatter
    that reduces the result drops padding rows.
    """
    source, weights, context, scales = operands
    rows = gather_rows(layout, source)
    if scales is not None:
        rows *= gather_by_segment(layout, scales)
    if zero_padding:
        rows = jnp.where(
            broadcast_per_row(layout.is_used, rows), rows, jnp.zeros_like(rows)
        )
    if weights is not None:
        weights = broadcast_per_row(fill_padding(layout, weights, 0), rows)
    if context is not None:
        context = gather_by_segment(layout, context, zero_padding=zero_padding)
    return element_fn(rows, weights, context)


def infer_entry_values(element_fn: ElementFn, layout: Layout, operands: Operands) -> Any:
    """Returns the shape and dtype of `compute_entry_values`, without computing it."""
    return jax.eval_shape(lambda: compute_entry_values(element_fn, layout, operands))


def gather_rows(
    layout: Layout, source: jax.Array, *, zero_padding: bool = False
) -> jax.Array:
    """Returns `source[layout.row_indices]`, with floats converted to at least float32.

    If `layout.row_indices` is None, all of `source` is returned, and `zero_padding` has no
    effect. Otherwise, `zero_padding=True` gives rows of zeros for padding and for
    out-of-range indices.
    """
    # The gradient of a gather is a scatter-add in the same dtype. Converting `source`
    # before the gather therefore makes the gradient accumulate in at least float32.
    rows = upcast_floats(source)
    if layout.row_indices is None:
        return rows
    if zero_padding or not len(rows):
        return gather_or_zero(rows, mask_row_indices(layout, len(rows)))
    return gather_clipped(rows, layout.row_indices)


def gather_by_segment(
    layout: Layout, results: jax.Array, *, zero_padding: bool = False
) -> jax.Array:
    """Returns `results[layout.segment_ids]`: each segment's result, repeated for its rows.

    Padding rows get zeros if `zero_padding` is true, and arbitrary values otherwise.
    """
    # `gather_clipped` is preferred because it needs no mask. On a CPU, XLA may fuse the
    # mask in `gather_or_zero` with a subsequent `exp`, which makes the computation three
    # times slower for rows with few columns.
    if zero_padding or not layout.segment_count:
        return gather_or_zero(results, layout.segment_ids)
    return gather_clipped(results, layout.segment_ids)


def mask_row_indices(layout: Layout, row_count: int) -> jax.Array:
    """Returns `layout.row_indices` with each unusable index replaced by `row_count`.

    An index is unusable if it is padding, or if it is outside `[0, row_count)`.
    """
    assert layout.row_indices is not None
    indices = canonicalize_indices(layout.row_indices, row_count)
    return jnp.where(layout.is_used, indices, row_count)


def fill_padding(layout: Layout, rows: jax.Array, fill_value: float) -> jax.Array:
    """Returns `rows` with `fill_value` in each row that `layout` marks as padding."""
    return jnp.where(broadcast_per_row(layout.is_used, rows), rows, fill_value)


def upcast_floats(rows: jax.Array) -> jax.Array:
    """Converts floating-point `rows` to at least float32. Integer `rows` are unchanged."""
    return upcast_array(rows) if is_inexact(rows) else rows
