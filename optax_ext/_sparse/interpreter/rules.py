"""Rules that keep a table's gradient sparse through the primitives of a backward pass.

A rule takes an equation, its operands and the `Producers` of those operands. It returns the
sparse form of the equation's result as `Addends`, which are sets of indexed rows whose sum
is that result. It returns None if the result must be computed as a dense array.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._rows.gather_scatter import gather_clipped
from optax_ext._rows.row_shards import apply_at_rows
from optax_ext._rows.uncoalesced import CompactRows, UncoalescedRows
from optax_ext._sparse.interpreter.deferred import (
    Addend,
    Addends,
    DeferredArray,
    is_deferred,
    to_dense,
)
from optax_ext._sparse.interpreter.patterns import (
    Producers,
    Scatter,
    clip_indices,
    has_contiguous_shards,
    reshard_like_columns,
)
from optax_ext._utils.pytrees import is_inexact, upcast_array
from optax_ext._xla import jaxprs

# If a scatter overwrites more rows than this, `_scatter_rule` makes the gradient dense. The
# sparse rule compares the index of every overwritten row with every index in the gradient,
# which is too slow for many rows.
_MAX_OVERWRITTEN_ROWS = 256


def _broadcast_rule(
    equation: Any, operands: list[Any], producers: Producers
) -> Addends | None:
    """Returns the result of a `broadcast_in_dim` as sparse rows, or None if it is dense.

    A backward pass initializes a gradient by broadcasting zero. That result has no rows, so
    it is an empty `Addends`. The only other supported broadcast adds a leading axis of size
    1, as in `table[None]`.
    """
    if producers.is_zero(operands[0]):
        return Addends()
    return _reshape_rule(equation, operands, producers)


def _reshape_rule(
    equation: Any, operands: list[Any], producers: Producers
) -> Addends | None:
    """Returns the result of a reshape as sparse rows, or None if it must be dense.

    Only a reshape from `[rows, width]` to `[1, rows, width]` is supported. It changes no
    row index, so the operand's `addends` are returned unchanged.
    """
    table, aval = operands[0], equation.outvars[0].aval
    if not is_deferred(table) or table.aval.ndim != 2 or equation.params.get("dimensions"):
        return None
    return table.addends if aval.shape == (1, *table.aval.shape) else None


def _copy_rule(equation: Any, operands: list[Any], producers: Producers) -> Addends | None:
    """Returns the sparse form of a gradient after a copy, a cast or a resharding.

    Returns None if the result must be dense, for example if a complex dtype is involved.
    """
    array, aval = operands[0], equation.outvars[0].aval
    if not is_deferred(array) or "c" in (array.aval.dtype.kind, aval.dtype.kind):
        return None
    if not array.addends or array.aval.sharding == aval.sharding:
        return array.addends
    if not has_contiguous_shards(aval, array.index_ndim):
        return None
    return _map_rows(
        equation, operands, array, functools.partial(reshard_like_columns, aval)
    )


def _add_rule(equation: Any, operands: list[Any], producers: Producers) -> Addends | None:
    """Returns the sparse form of the sum of two gradients, or None if either is dense."""
    if not all(map(is_deferred, operands)):
        return None
    return _merge_addends(*(x.addends for x in operands))


def _merge_addends(*sums: Addends) -> Addends | None:
    """Adds several sparse gradients, by combining the `Addend` terms of all `sums`.

    Returns None if the terms disagree on `row_ndim`, the number of axes of one row.
    """
    addends = sum(sums, Addends())
    return addends if len({x.row_ndim for x in addends} - {None}) <= 1 else None


def _scatter_add_rule(
    equation: Any, operands: list[Any], producers: Producers
) -> Addends | None:
    """Returns the result of a `scatter-add` as sparse rows, or None if it must be dense.

    A `scatter-add` computes the gradient of `table[indices]`. The result consists of the
    rows of its first operand and the scattered rows. It is None if that operand is dense,
    or if the scatter's indices do not select rows.
    """
    (array, starts, updates), scatter = operands, Scatter(equation)
    if not is_deferred(array) or not scatter.selects_rows:
        return None
    row_ndim = array.aval.ndim - scatter.index_ndim

    def get_rows() -> UncoalescedRows:
        return scatter.extract_rows(
            starts, to_dense(updates), producers.find_compact_rows(updates, row_ndim)
        )

    addend = Addend(_wrap_in_context(equation, get_rows), scatter.size, row_ndim)
    return _merge_addends(array.addends, Addends([addend]))


def _scatter_rule(
    equation: Any, operands: list[Any], producers: Producers
) -> Addends | None:
    """Returns the sparse form of a gradient after a `scatter` sets some rows to zero.

    Such a scatter is the backward pass of `table.at[rows].set(constant)`. The overwritten
    rows get an out-of-range index, which removes them from the gradient. Returns None for
    any other kind of scatter, whose result must be dense.
    """
    (array, starts, updates), scatter = operands, Scatter(equation)
    if not (
        is_deferred(array)
        and scatter.selects_rows
        and scatter.writes_full_rows
        and scatter.size <= _MAX_OVERWRITTEN_ROWS
        and scatter.index_ndim == array.index_ndim
    ):
        return None

    def drop_overwritten_rows(gradient: UncoalescedRows) -> UncoalescedRows:
        is_overwritten = jnp.isin(gradient.get_indices(), scatter.compute_indices(starts))
        indices = jnp.where(is_overwritten, array.row_count, gradient.get_indices())
        return UncoalescedRows(indices, gradient.rows)

    is_zero = not updates.addends if is_deferred(updates) else producers.is_zero(updates)
    return _map_rows(equation, operands, array, drop_overwritten_rows) if is_zero else None


def _elementwise_rule(
    equation: Any, operands: list[Any], producers: Producers
) -> Addends | None:
    """Returns the sparse form of the result of a `mul`, `div`, `neg` or `select_n`.

    The primitive is applied only to the rows that its sparse operand stores. That requires
    exactly one nonzero sparse operand, and a result that is zero wherever that operand is
    zero. Otherwise this returns None, and the result is computed densely.
    """
    name, aval = equation.primitive.name, equation.outvars[0].aval
    sparse_operands = [x for x in operands if is_deferred(x) and x.addends]
    if len(sparse_operands) != 1:
        return None
    (array,) = sparse_operands
    if array.aval.shape != aval.shape or any(aval.sharding.spec[1:]):
        return None
    if name == "div" and array is not operands[0]:
        return None
    if name == "select_n" and not all(map(is_deferred, operands[1:])):
        return None

    def apply_to_rows(gradient: UncoalescedRows) -> UncoalescedRows:
        rows = gradient.rows.to_array()

        def gather_operand(operand: Any) -> Any:
            if is_deferred(operand):
                return rows if operand is array else jnp.zeros_like(rows)
            operand = jnp.asarray(operand)
            if operand.ndim:
                operand = jnp.broadcast_to(operand, aval.shape)
                indices = gradient.get_indices()
                operand = apply_at_rows(gather_clipped, array.index_ndim, operand, indices)
            return operand.astype(rows.dtype) if is_inexact(operand) else operand

        results = _ELEMENTWISE_FUNCTIONS[name](*map(gather_operand, operands))
        return UncoalescedRows(gradient.indices, CompactRows(results))

    return _map_rows(equation, operands, array, apply_to_rows)


def _pad_rule(equation: Any, operands: list[Any], producers: Producers) -> Addends | None:
    """Returns the result of a `pad` as sparse rows, or None if it must be dense.

    A `pad` computes the gradient of `table[start:stop]`. It is supported only if it adds
    rows of zeros before and after its operand, and adds no other padding.
    """
    (before, after, interior), *column_padding = equation.params["padding_config"]
    pads_only_rows = min(before, after) >= 0 and not interior and not np.any(column_padding)
    if not pads_only_rows or not producers.is_zero(operands[1]):
        return None
    return _insert_into_zeros(equation, operands[0], before, is_lookup=False)


def _update_slice_rule(
    equation: Any, operands: list[Any], producers: Producers
) -> Addends | None:
    """Returns the result of a `dynamic_update_slice` as sparse rows, or None.

    The equation is supported only if it writes into an array of zeros. It then computes the
    gradient of a lookup with scalar indices: `table[i]`, or `tables[t, i]` for an array of
    shape `[tables, rows, width]`. None means that the result must be dense.
    """
    (zeros, update, *starts), aval = operands, equation.outvars[0].aval
    update_shape = equation.invars[1].aval.shape
    if not is_deferred(zeros) or zeros.addends or update_shape[0] != 1:
        return None
    if update_shape[1:] == aval.shape[1:]:
        start = clip_indices(starts[0], aval.shape[0])
        return _insert_into_zeros(equation, update, start, is_lookup=True)
    if any(aval.sharding.spec[1:]):
        return None
    index_ndim = 2 if aval.ndim == 3 and update_shape[1] == 1 else 1

    def get_rows() -> UncoalescedRows:
        coordinates = tuple(map(clip_indices, starts[:index_ndim], aval.shape))
        index = jnp.ravel_multi_index(coordinates, aval.shape[:index_ndim], mode="clip")
        row = jnp.zeros((*update_shape[:index_ndim], *aval.shape[index_ndim:]), aval.dtype)
        row = lax.dynamic_update_slice(row, to_dense(update), starts)
        rows = CompactRows(lax.collapse(row, 0, index_ndim))
        return UncoalescedRows(index.astype(jnp.int32)[None], rows)

    return Addends(
        [Addend(_wrap_in_context(equation, get_rows), 1, aval.ndim - index_ndim)]
    )


def _concatenate_rule(
    equation: Any, operands: list[Any], producers: Producers
) -> Addends | None:
    """Returns the result of a `concatenate` or `stack` as sparse rows, or None.

    Such an equation is the backward pass of splitting an array into several tables. The
    result is None, meaning dense, unless all operands are sparse and are joined along axis
    0.
    """
    aval, params = equation.outvars[0].aval, equation.params
    if params.get("dimension", params.get("axis")) or not all(map(is_deferred, operands)):
        return None
    lengths = [x.aval.shape[0] if x.aval.ndim == aval.ndim else 1 for x in operands]
    starts = itertools.accumulate(lengths, initial=0)
    sums = [
        _insert_into_zeros(equation, operand, start, is_lookup=False)
        for operand, start in zip(operands, starts, strict=False)
    ]
    return None if None in sums else _merge_addends(*filter(None, sums))


def _insert_into_zeros(
    equation: Any, piece: Any, start: Any, is_lookup: bool
) -> Addends | None:
    """Returns the result of `equation` as sparse rows, or None if it must be dense.

    The result of `equation` must be an array of zeros with `piece` written into it,
    beginning at index `start` of the first axis. `is_lookup` is true if `start` is the
    index of a lookup such as `table[i]`, and false if it is the start of a static slice.
    """
    aval = equation.outvars[0].aval
    if is_deferred(piece) and not piece.addends:
        return Addends()

    if not is_deferred(piece) or not piece.has_lookup:
        # `piece` has no rows from a lookup, so it is treated as a dense array. Every one of
        # its rows is stored in the sparse result.
        shape = piece.aval.shape if is_deferred(piece) else np.shape(piece)
        if len(shape) != aval.ndim:
            return None

        def get_dense_rows() -> UncoalescedRows:
            gradient = UncoalescedRows(None, CompactRows(jnp.asarray(to_dense(piece))))
            gradient = reshard_like_columns(aval, gradient)
            return gradient.shift_indices(start, shape[0], aval.shape[0])

        get_rows = _wrap_in_context(equation, get_dense_rows)
        return Addends([Addend(get_rows, shape[0], aval.ndim - 1, is_lookup)])

    # `piece` is itself a sparse gradient, for example that of one table in a stack of
    # tables. Its rows are reused, with their indices offset to its position in the result.
    index_ndim = aval.ndim - piece.aval.ndim + piece.index_ndim
    if index_ndim > 2 or not has_contiguous_shards(aval, index_ndim):
        return None
    stride = math.prod(aval.shape[1:index_ndim])

    def get_sparse_rows() -> UncoalescedRows:
        gradient = reshard_like_columns(aval, piece.to_rows())
        return gradient.shift_indices(
            start * stride, piece.row_count, aval.shape[0] * stride
        )

    size = min(piece.sparse_size, piece.row_count)
    return piece.derive_addends(_wrap_in_context(equation, get_sparse_rows), size)


def _map_rows(
    equation: Any,
    operands: list[Any],
    array: DeferredArray,
    map_fn: Callable[[UncoalescedRows], UncoalescedRows],
) -> Addends:
    """Returns the sparse form of the result of `equation`, as `map_fn(array.to_rows())`.

    `array` is the sparse gradient among `operands`. If it stores at least as many rows as
    its dense form has, `map_fn` is not used. `equation` is then executed on dense operands,
    and all rows of its result are stored.
    """
    if not array.is_full:
        get_rows = _wrap_in_context(equation, lambda: map_fn(array.to_rows()))
        return array.derive_addends(get_rows, array.sparse_size)

    def get_all_rows() -> UncoalescedRows:
        (result,) = jaxprs.bind_equation(equation, list(map(to_dense, operands)))
        return UncoalescedRows.from_dense(upcast_array(result), array.index_ndim)

    return array.derive_addends(get_all_rows, array.row_count)


def _wrap_in_context(
    equation: Any, get_rows: Callable[[], UncoalescedRows]
) -> Callable[[], UncoalescedRows]:
    """Makes `get_rows` run under the mesh and settings that `equation` was traced with."""

    def get_rows_in_context() -> UncoalescedRows:
        with equation.ctx.manager:
            return get_rows()

    return get_rows_in_context


_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "div": jnp.divide,
    "mul": jnp.multiply,
    "neg": jnp.negative,
    "select_n": lax.select_n,
}
COPY_PRIMITIVES = (
    "convert_element_type",
    "copy",
    "device_put",
    "pvary",
    "reshard",
    "sharding_constraint",
)
LOOKUP_RULES = {
    "scatter-add": _scatter_add_rule,
    "dynamic_update_slice": _update_slice_rule,
}
RULES: dict[str, Callable[[Any, list[Any], Producers], Addends | None]] = {
    **LOOKUP_RULES,
    **dict.fromkeys(_ELEMENTWISE_FUNCTIONS, _elementwise_rule),
    **dict.fromkeys(COPY_PRIMITIVES, _copy_rule),
    "add_any": _add_rule,
    "broadcast_in_dim": _broadcast_rule,
    "concatenate": _concatenate_rule,
    "pad": _pad_rule,
    "reshape": _reshape_rule,
    "scatter": _scatter_rule,
    "stack": _concatenate_rule,
}


def has_same_rows(table_aval: Any, part_aval: Any) -> bool:
    """Returns whether `part_aval` could describe all or part of the table `table_aval`.

    `part_aval` must have an inexact dtype, and one of two shapes. The first is the shape of
    `table_aval`. The second applies if `table_aval` has shape `[tables, rows, width]`: it
    is `[rows, width]` or `[n, rows, width]`. In both cases, row indices can be converted
    between the two arrays.
    """
    shape, part_shape = table_aval.shape, getattr(part_aval, "shape", ())
    is_part_of_stack = (
        len(shape) == 3 and len(part_shape) <= 3 and part_shape[-2:] == shape[1:]
    )
    return (part_shape == shape or is_part_of_stack) and is_inexact(part_aval)
