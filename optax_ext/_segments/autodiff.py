"""Differentiable sums, extrema and products over segments.

`dispatch.reduce_entries` computes the forward values. JAX cannot transpose its optimized
implementations, so the functions here have custom JVP rules. Those rules call
`_compute_sum_tangent`, which is a gather followed by `jax.ops.segment_sum`. JAX can
transpose that to compute gradients, and can differentiate it again.

The rules never gather from a table's tangent inside `lax.cond`. If they did, XLA would
store the gathered rows, and `sparse_value_and_grad` could not return a sparse gradient.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from optax_ext._rows.gather_scatter import broadcast_per_row, gather_clipped, scatter_set
from optax_ext._rows.split_sums import MAX_BACKWARD_ADDENDS, SplitSums
from optax_ext._segments.dispatch import reduce_entries
from optax_ext._segments.layout import Layout
from optax_ext._segments.reference import (
    MAX,
    PRODUCT,
    SUM,
    ElementFn,
    Monoid,
    Operands,
    compute_entry_values,
    fill_padding,
    gather_by_segment,
    gather_rows,
    mask_row_indices,
    multiply_by_weights,
)
from optax_ext._xla.autodiff import apply_self_adjoint, preserve_custom_jvp
from optax_ext._xla.platforms import run_with_fast_path

# The nonzero tangents of `Operands`, keyed by field name.
Tangents = dict[str, Any]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def sum_entries(
    element_fn: ElementFn, layout: Layout, operands: Operands, is_stationary: bool = False
) -> jax.Array:
    """Returns, for each segment of `layout`, the sum of `element_fn` applied to its rows.

    `operands.context` holds one row for each segment, which `element_fn` also receives.
    `is_stationary=True` promises that the derivative of the sum with respect to that
    context is zero, so that derivative is not computed. An example is a sum of squared
    deviations whose context is the segment's mean.
    """
    return reduce_entries(SUM, element_fn, layout, operands)


@functools.partial(sum_entries.defjvp, symbolic_zeros=True)
def _sum_entries_jvp(
    element_fn: ElementFn, is_stationary: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    nonzero = {
        name: tangent
        for name, tangent in tangents[1]._asdict().items()
        if tangent is not None and not isinstance(tangent, SymbolicZero)
    }
    if is_stationary:
        nonzero.pop("context", None)
    sums = preserve_custom_jvp(
        lambda *x: sum_entries(element_fn, *x, is_stationary), *primals
    )
    layout, operands = primals
    return sums, _compute_sum_tangent(element_fn, layout, operands, nonzero)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def find_extrema(monoid: Monoid, layout: Layout, source: jax.Array) -> jax.Array:
    """Returns each segment's maximum or minimum. Tied rows share the gradient equally."""
    return reduce_entries(monoid, multiply_by_weights, layout, Operands(source))


@find_extrema.defjvp
def _find_extrema_jvp(
    monoid: Monoid, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    layout, source = primals
    extrema = preserve_custom_jvp(functools.partial(find_extrema, monoid), layout, source)
    bounds = lax.stop_gradient(extrema)
    if layout.is_invalid is not None:
        # An invalid bag has a NaN cotangent, which must reach the bag's rows. But an
        # out-of-range index is clipped to an unrelated table row. If that row is the
        # extremum, no valid row equals `bounds`, so none would receive the cotangent. For
        # invalid bags, `bounds` is therefore set to the identity (-inf for a maximum),
        # which makes `is_tied` true for every row.
        is_invalid = broadcast_per_row(layout.is_invalid, bounds)
        bounds = jnp.where(is_invalid, monoid.get_identity(bounds.dtype), bounds)
    operands = Operands(source, context=bounds)
    is_tied = jnp.greater_equal if monoid == MAX else jnp.less_equal

    def count_ties(rows: jax.Array, weights: None, bounds: jax.Array) -> jax.Array:
        return is_tied(rows, bounds).astype(rows.dtype)

    def select_ties(rows: jax.Array, weights: None, bounds: jax.Array) -> jax.Array:
        return jnp.where(is_tied(rows, bounds), rows, 0)

    tie_counts = reduce_entries(SUM, count_ties, layout, lax.stop_gradient(operands))
    tangent = _compute_sum_tangent(select_ties, layout, operands, {"source": tangents[1]})
    return extrema, tangent / jnp.maximum(tie_counts, 1)


@jax.custom_jvp
def multiply_entries(layout: Layout, operands: Operands) -> jax.Array:
    """Returns each segment's product. Its derivative is correct even if a row is zero."""
    return reduce_entries(PRODUCT, multiply_by_weights, layout, operands)


@multiply_entries.defjvp
def _multiply_entries_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    layout, operands = primals
    partials = _compute_leave_one_out_product(layout, operands.source)
    weighted, nonzero = operands._replace(weights=partials), {"source": tangents[1].source}
    tangent = _compute_sum_tangent(multiply_by_weights, layout, weighted, nonzero)
    return preserve_custom_jvp(multiply_entries, layout, operands), tangent


def _compute_leave_one_out_product(layout: Layout, source: jax.Array) -> jax.Array:
    """Returns, for each row that `layout` reads, the product of its segment's other rows.

    It multiplies the product of the preceding rows by that of the following rows. Dividing
    the segment's product by the row instead would fail for a row that is zero.
    """
    rows = fill_padding(layout, gather_rows(layout, source, zero_padding=True), 1)
    order = jnp.arange(len(rows), dtype=jnp.int32)
    if not layout.is_sorted:
        _, order = lax.sort_key_val(layout.segment_ids, order)
    both_directions = jnp.stack([order, order[::-1]])
    prefixes, suffixes = jax.vmap(_compute_prefix_product)(
        *(gather_clipped(x, both_directions) for x in (layout.segment_ids, rows))
    )
    return scatter_set(rows, order, prefixes * suffixes[::-1])


def _compute_prefix_product(segment_ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns the exclusive cumulative product of `rows`, restarting at each new id."""

    def combine_ranges(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        (left_restarts, left_product), (right_restarts, right_product) = left, right
        restarts = left_restarts | right_restarts
        return restarts, jnp.where(right_restarts, 1, left_product) * right_product

    is_start = broadcast_per_row(jnp.diff(segment_ids, prepend=jnp.int32(-1)) != 0, rows)
    previous_rows = jnp.where(is_start, 1, jnp.roll(rows, 1, axis=0))
    return lax.associative_scan(combine_ranges, (is_start, previous_rows))[1]


def broadcast_segment_sums(layout: Layout, rows: jax.Array) -> jax.Array:
    """Returns for each row the sum of all rows in its segment, and zeros for padding."""

    def sum_and_gather(layout: Layout, rows: jax.Array) -> jax.Array:
        sums = reduce_entries(SUM, multiply_by_weights, layout, Operands(rows))
        return gather_by_segment(layout, sums, zero_padding=True)

    return apply_self_adjoint(sum_and_gather, layout, rows)


@jax.custom_jvp
def propagate_nan(is_invalid: jax.Array, results: jax.Array) -> jax.Array:
    """Returns `results` with NaN wherever `is_invalid` is true.

    At those positions, the backward pass also turns nonzero cotangents into NaN, so that
    `skip_spikes` and gradient clipping can detect the invalid input. A cotangent that is
    exactly zero stays zero, because the loss does not use that result.
    """
    return jnp.where(is_invalid, jnp.nan, results)


@propagate_nan.defjvp
def _propagate_nan_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    is_invalid, results = primals
    tangent, largest = tangents[1], float(jnp.finfo(results.dtype).max)
    # Where `is_invalid` is true, a nonzero cotangent must become NaN and a zero cotangent
    # must stay zero. A JVP rule must be linear in `tangent`, so this loop uses
    # multiplications instead of a comparison. The backward pass applies the factors in
    # reverse order: multiplying twice by `largest` overflows any nonzero cotangent to inf,
    # and multiplying by 0 then turns inf into NaN.
    for factor in (0.0, largest, largest):
        scaled = tangent * jnp.where(is_invalid, factor, 1).astype(results.dtype)
        tangent = jnp.where(is_invalid, scaled, tangent)
    forward_mode_nan = jnp.where(is_invalid, jnp.nan, 0).astype(results.dtype)
    return propagate_nan(is_invalid, results), forward_mode_nan + tangent


def _compute_sum_tangent(
    element_fn: ElementFn, layout: Layout, operands: Operands, tangents: Tangents
) -> jax.Array:
    """Returns the tangent of the segment sums `sum_entries(element_fn, layout, operands)`.

    `tangents` maps field names of `operands` to their tangents. The result is linear in
    `tangents`, so JAX can transpose this function for the backward pass.
    """
    if "source" in tangents:
        row_tangents = gather_rows(layout, tangents["source"], zero_padding=True)
        tangents = {**tangents, "source": row_tangents}
    arguments = element_fn, layout, operands
    is_split_by_caller = (
        layout.has_sparse_gradient
        and layout.row_indices is not None
        and set(tangents) == {"source"}
    )
    if layout.entry_count > MAX_BACKWARD_ADDENDS and not is_split_by_caller:
        return _apply_with_remat(
            functools.partial(_sum_long_tangents, *arguments), tangents
        )
    entries = _apply_with_remat(
        functools.partial(_compute_entry_tangents, *arguments), tangents
    )
    return jax.ops.segment_sum(entries, layout.segment_ids, layout.segment_count)


def _apply_with_remat(
    linear_fn: Callable[[Tangents], jax.Array], tangents: Tangents
) -> jax.Array:
    """Returns `linear_fn(tangents)`, evaluated under `jax.checkpoint`.

    The backward pass then recomputes the rows that `linear_fn` gathers instead of storing
    them, which saves memory.
    """
    # With the `jax_remat3` option, JAX cannot transpose a `jax.checkpoint` call, but it can
    # transpose the JVP of one. `linear_fn` is linear, so the tangent output of its JVP
    # equals `linear_fn(tangents)`.
    zeros = jax.tree.map(jnp.zeros_like, tangents)
    return jax.jvp(jax.checkpoint(linear_fn, prevent_cse=False), [zeros], [tangents])[1]


def _compute_entry_tangents(
    element_fn: ElementFn, layout: Layout, operands: Operands, tangents: Tangents
) -> jax.Array:
    """Returns the tangent of `element_fn` for each row that `layout` reads, before summing.

    `tangents` maps field names of `operands` to their tangents. `tangents["source"]` must
    already be gathered, with one row for each element of `layout.segment_ids`.
    """
    rows = gather_rows(layout, operands.source, zero_padding=True)
    operands = operands._replace(source=rows)
    # If `layout.row_indices` is set, `gather_rows` has already zeroed the padding rows.
    # Otherwise, `compute_entry_values` must zero them.
    zero_padding, layout = layout.row_indices is None, layout.remove_lookup()

    def compute_values(inputs: dict[str, jax.Array]) -> jax.Array:
        return compute_entry_values(
            element_fn, layout, operands._replace(**inputs), zero_padding=zero_padding
        )

    primals = {name: getattr(operands, name) for name in tangents}
    return jax.jvp(compute_values, [primals], [tangents])[1]


def _sum_long_tangents(
    element_fn: ElementFn, layout: Layout, operands: Operands, tangents: Tangents
) -> jax.Array:
    """Returns the tangent of `sum_entries`, using partial sums to limit rounding error.

    Two sums can have very many terms, and both are split. One is the sum over the rows of a
    segment, which this function computes. The other is the sum over all lookups of the same
    table row, which its transpose computes in the backward pass.
    """
    segment_ids, segment_count = layout.segment_ids, layout.segment_count
    segment_split = SplitSums(segment_ids, segment_count, MAX_BACKWARD_ADDENDS)
    segment_groups = segment_split.assign_groups_if_needed()
    entry_tangents = _compute_entry_tangents(element_fn, layout, operands, tangents)
    if layout.row_indices is None or "source" not in tangents:
        return segment_split.sum_by_id(entry_tangents, segment_ids, segment_groups)

    def sum_by_segment(values: jax.Array, ids: jax.Array) -> jax.Array:
        groups = jnp.where(ids < segment_count, segment_groups, segment_split.group_count)
        return segment_split.sum_by_id(values, ids, groups)

    # The backward pass sums the cotangents of all lookups of the same table row. To split
    # that sum, `row_split` divides the lookups of each very frequent row into groups, and
    # selects one lookup of that row as each group's leader. `group_tangents` holds each
    # leader's tangent, and all lookups in a group read their tangent from there. The value
    # does not change. The backward pass, however, now sums the cotangents within each group
    # first, and adds only one sum for each group to the table's gradient.
    row_count = len(operands.source)
    row_split = SplitSums(
        mask_row_indices(layout, row_count), row_count, MAX_BACKWARD_ADDENDS
    )
    row_groups, group_count = row_split.assign_groups_if_needed(), row_split.group_count
    leaders = row_split.get_leader_groups()
    group_tangents = jax.ops.segment_sum(tangents["source"], leaders, group_count)
    group_rows = gather_clipped(operands.source, row_split.group_ids)

    def sum_frequent_rows(tangents: Tangents) -> jax.Array:
        # `row_groups` is `group_count` for lookups of infrequent table rows, which are
        # summed elsewhere. `ids` marks them as padding. Otherwise they would read an
        # unrelated row of `group_rows`, which could produce NaN.
        ids = jnp.where(row_groups < group_count, segment_ids, segment_count)
        by_group = dataclasses.replace(layout, segment_ids=ids, row_indices=row_groups)
        row_tangents = gather_rows(by_group, tangents["source"], zero_padding=True)
        values = _compute_entry_tangents(
            element_fn,
            by_group,
            operands._replace(source=group_rows),
            {**tangents, "source": row_tangents},
        )
        return sum_by_segment(values, ids)

    infrequent_ids = jnp.where(row_groups < group_count, segment_count, segment_ids)
    sums = sum_by_segment(entry_tangents, infrequent_ids)
    return sums + run_with_fast_path(
        lambda: _apply_with_remat(
            sum_frequent_rows, {**tangents, "source": group_tangents}
        ),
        row_split.is_needed,
        lambda: jnp.zeros_like(sums),
    )
