"""Extracts row indices and rows from the gathers and scatters of a backward pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from optax_ext._rows.gather_scatter import canonicalize_indices
from optax_ext._rows.uncoalesced import CompactRows, UncoalescedRows
from optax_ext._utils.pytrees import is_inexact
from optax_ext._xla import jaxprs

# `Producers.bind_equation` records the equation and operands for only these primitives.
RECORDED_PRIMITIVES = ("broadcast_in_dim", "gather", "mul")


class Scatter:
    """Determines which rows of a table a scatter equation writes, and with what values.

    Attributes:
        index_ndim: The number of leading axes of the table that enumerate rows: 2 for a
            stack of tables with shape `[tables, rows, width]`, and otherwise 1.
        selects_rows: Whether the scatter can be represented as a sparse gradient. Its
            indices must select rows rather than only columns, and the table's sharding must
            be supported.
        writes_full_rows: Whether it writes every column of the rows that it selects.
        size: The number of rows that it writes.
    """

    def __init__(self, equation: core.JaxprEqn) -> None:
        self._dimensions = dimensions = equation.params["dimension_numbers"]
        self._clips = equation.params["mode"] == lax.GatherScatterMode.CLIP
        avals: Any = [var.aval for var in equation.invars]
        self._table, starts, updates = avals
        shape, indexed_axes = self._table.shape, dimensions.scatter_dims_to_operand_dims
        batch_axes = dimensions.operand_batching_dims
        # `_window` is the shape of the slice of the table that the scatter writes for one
        # vector of start indices.
        unit_axes = {*dimensions.inserted_window_dims, *batch_axes}
        sizes = iter(updates.shape[axis] for axis in dimensions.update_window_dims)
        self._window = [1 if i in unit_axes else next(sizes) for i in range(len(shape))]
        self._batch_shape = starts.shape[:-1]

        selected_axes = [i for i in (*indexed_axes, *batch_axes) if self._window[i] == 1]
        is_stack = len(shape) == 3 and 1 in selected_axes and shape[1] > 1
        self.index_ndim = index_ndim = 2 if is_stack else 1
        self.writes_full_rows = tuple(self._window[index_ndim:]) == shape[index_ndim:]
        self.size = math.prod([*self._batch_shape, *self._window[:index_ndim]])
        self.selects_rows = (
            index_ndim - 1 in selected_axes
            and min(indexed_axes, default=index_ndim) < index_ndim
            and all(axis < index_ndim for axis in batch_axes)
            and (self.writes_full_rows or not any(self._table.sharding.spec[1:]))
            and has_contiguous_shards(self._table, index_ndim)
        )

    def compute_indices(self, starts: Any) -> jax.Array:
        """Returns the table row index of each row that the scatter writes, as a 1-D array.

        `starts` is the scatter's operand of start indices. A row that the scatter drops as
        out of bounds gets the table's row count as its index, which marks padding.
        """
        shape, index_ndim = self._table.shape, self.index_ndim
        window_starts, is_in_bounds = self._locate_windows(starts)
        grid = (len(is_in_bounds), *self._window[:index_ndim])
        indices: Any = 0
        for axis in range(index_ndim):
            offsets = lax.broadcasted_iota(jnp.int32, grid, 1 + axis)
            start = lax.broadcast_in_dim(window_starts[axis], grid, [0])
            indices = indices * shape[axis] + start + offsets
        is_in_bounds = lax.broadcast_in_dim(is_in_bounds, grid, [0])
        return jnp.where(is_in_bounds, indices, math.prod(shape[:index_ndim])).ravel()

    def extract_rows(
        self, starts: Any, updates: Any, compact_updates: CompactRows | None
    ) -> UncoalescedRows:
        """Returns the rows that the scatter writes, with their row indices in the table.

        `starts` and `updates` are the scatter's operands. `compact_updates` is `updates` as
        `CompactRows`, or None. It is used instead of `updates` if it holds complete table
        rows, which avoids materializing repeated rows.
        """
        window_axes, index_ndim = self._dimensions.update_window_dims, self.index_ndim
        row_shape, ndim = self._table.shape[index_ndim:], jnp.ndim(updates)
        last_axes = tuple(range(ndim - len(window_axes), ndim))
        if (
            compact_updates is not None
            and window_axes == last_axes
            and compact_updates.values.shape[1:] == row_shape
        ):
            gradient = UncoalescedRows(self.compute_indices(starts), compact_updates)
            return reshard_like_columns(self._table, gradient)
        rows = jnp.moveaxis(updates, window_axes, last_axes)
        rows = _reshard_array(self._table, rows, len(row_shape))
        if not self.writes_full_rows:
            # The scatter writes only some columns. Expand each update to complete rows, by
            # writing it into zeros at the column offsets that the scatter uses.
            zeros = jnp.zeros((*self._window[:index_ndim], *row_shape), rows.dtype)
            columns = self._locate_windows(starts)[0][index_ndim:]
            offsets = [jnp.zeros_like(columns[0])] * index_ndim + columns
            rows = rows.reshape(len(columns[0]), *self._window)
            rows = jax.vmap(lax.dynamic_update_slice, (None, 0, 0))(zeros, rows, offsets)
        indices = self.compute_indices(starts)
        return UncoalescedRows(indices, CompactRows(rows.reshape(self.size, *row_shape)))

    def _locate_windows(self, starts: Any) -> tuple[list[jax.Array], jax.Array]:
        """Returns the offsets of the slices that the scatter writes, and a validity mask.

        `starts` is the scatter's operand of start indices. The offsets are a list with one
        array for each axis of the table, and are clipped to the valid range. The mask is
        false for each slice that the scatter drops because it is out of bounds.
        """
        dimensions, starts = self._dimensions, _reshard_array(self._table, starts, 0)
        window_starts = [jnp.zeros(self._batch_shape, jnp.int32)] * len(self._window)
        is_in_bounds = jnp.ones(self._batch_shape, bool)
        batch_axes = (
            dimensions.operand_batching_dims,
            dimensions.scatter_indices_batching_dims,
        )
        for axis, index_axis in zip(*batch_axes, strict=True):
            window_starts[axis] = lax.broadcasted_iota(
                jnp.int32, self._batch_shape, index_axis
            )
        for i, axis in enumerate(dimensions.scatter_dims_to_operand_dims):
            limit = self._table.shape[axis] - self._window[axis] + 1
            window_starts[axis] = clip_indices(starts[..., i], limit)
            is_in_bounds &= (
                self._clips or canonicalize_indices(starts[..., i], limit) < limit
            )
        return [x.ravel() for x in window_starts], is_in_bounds.ravel()


class Producers:
    """Records the jaxpr equation that produced each array.

    The records show whether an array is all zeros, or consists of repeated rows.

    In the backward pass of `embedding_bag`, a gather or a broadcast copies each bag's
    cotangent once for each index in the bag, and a `mul` applies the weights. Recognizing
    those equations lets the gradient be stored as `CompactRows`, without the copies.
    """

    def __init__(self) -> None:
        # Arrays are not hashable, so the key is `id(array)`. Each record holds a reference
        # to its array, which prevents the id from being reused.
        self._records: dict[int, tuple[Any, core.JaxprEqn, list[Any]]] = {}

    def bind_equation(self, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        """Executes `equation` on `operands`, and returns its results.

        A broadcast, a gather, or a multiplication of repeated rows is also recorded in
        `self._records` as the producer of its result.
        """
        results, name = jaxprs.bind_equation(equation, operands), equation.primitive.name
        if name in RECORDED_PRIMITIVES and (
            name != "mul" or any(map(self.has_repeated_rows, operands))
        ):
            self._records[id(results[0])] = results[0], equation, operands
        return results

    def is_zero(self, value: Any) -> bool:
        """Returns whether `value` is a literal zero or a broadcast of one."""
        if id(value) not in self._records:
            return not isinstance(value, jax.Array) and np.ndim(value) == 0 and value == 0
        _, equation, operands = self._records[id(value)]
        return equation.primitive.name == "broadcast_in_dim" and self.is_zero(operands[0])

    def has_repeated_rows(self, value: Any) -> bool:
        """Returns whether `value` is known to repeat the rows of a smaller array.

        That is true if `value` is the result of a gather or a broadcast that is larger than
        its operand. It is also true if `value` is such a result multiplied by another
        array.
        """
        if id(value) not in self._records or not is_inexact(value):
            return False
        _, equation, (source, *_) = self._records[id(value)]
        is_expanded = np.ndim(source) > 0 and np.size(source) < np.size(value)
        return equation.primitive.name == "mul" or is_expanded

    def find_compact_rows(self, value: Any, row_ndim: int) -> CompactRows | None:
        """Returns `value` as `CompactRows`, which stores each repeated row only once.

        The result is None unless the recorded equations show that `value` repeats the rows
        of a smaller array. The last `row_ndim` axes of `value` form one row, and the axes
        before them are flattened.
        """
        if (
            not self.has_repeated_rows(value)
            or jax.typeof(value).sharding.mesh.explicit_axes
        ):
            return None
        _, equation, operands = self._records[id(value)]
        batch_shape = value.shape[: value.ndim - row_ndim]
        name, params = equation.primitive.name, equation.params
        if name == "mul":
            for rows, factors in (operands, operands[::-1]):
                is_per_row = math.prod(np.shape(factors)[len(batch_shape) :]) == 1
                is_scaling = is_per_row and np.shape(rows) == value.shape
                if is_scaling and (compact := self.find_compact_rows(rows, row_ndim)):
                    factors = jnp.broadcast_to(factors, batch_shape + (1,) * row_ndim)
                    return compact.scale_rows(factors.ravel())
            return None
        source = jnp.asarray(operands[0])
        batch_ndim = source.ndim - row_ndim
        if batch_ndim < 0 or source.shape[batch_ndim:] != value.shape[len(batch_shape) :]:
            return None
        if name == "gather":
            sources = _get_gathered_indices(params, operands[1], source, batch_shape)
            return None if sources is None else CompactRows(source, sources)
        axes = tuple(params["broadcast_dimensions"])
        if axes[batch_ndim:] != tuple(range(len(batch_shape), value.ndim)):
            return None
        source_batch, row_shape = source.shape[:batch_ndim], source.shape[batch_ndim:]
        sources = jnp.arange(math.prod(source_batch), dtype=jnp.int32).reshape(source_batch)
        sources = lax.broadcast_in_dim(sources, batch_shape, axes[:batch_ndim])
        return CompactRows(source.reshape(-1, *row_shape), sources.ravel())


def _get_gathered_indices(
    params: Any, starts: Any, source: jax.Array, batch_shape: tuple[int, ...]
) -> jax.Array | None:
    """Returns the indices of the rows of `source` that a gather reads, as a 1-D array.

    `params` holds the parameters of the gather equation, and `starts` is its index operand.
    The index `len(source)` represents a row of zeros. The result is None if the gather does
    not read complete rows, or if it fills out-of-range rows with a nonzero value.
    """
    row_axes = tuple(range(len(batch_shape), len(batch_shape) + source.ndim - 1))
    if params["dimension_numbers"] != lax.GatherDimensionNumbers(row_axes, (0,), (0,)):
        return None
    if np.shape(starts) != (*batch_shape, 1):
        return None
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return clip_indices(jnp.ravel(starts), len(source))
    if params["fill_value"] != 0:
        return None
    return canonicalize_indices(jnp.ravel(starts), len(source))


def clip_indices(indices: Any, limit: int) -> jax.Array:
    """Clips integers of any dtype to `[0, limit)`, and converts them to int32."""
    return jnp.minimum(canonicalize_indices(jnp.maximum(indices, 0), limit), limit - 1)


def has_contiguous_shards(table_aval: Any, index_ndim: int) -> bool:
    """Returns whether each device holds one contiguous range of the table's row indices.

    The first `index_ndim` axes of `table_aval` enumerate its rows in row-major order. The
    result is false if there are two such axes and the second one is sharded.
    """
    return not any(table_aval.sharding.spec[1:index_ndim])


def reshard_like_columns(table_aval: Any, gradient: UncoalescedRows) -> UncoalescedRows:
    """Returns `gradient` with its columns sharded like the columns of `table_aval`.

    The row axis and the indices of `gradient` are replicated. This has an effect only on
    explicit mesh axes.
    """
    row_ndim = gradient.rows.values.ndim - 1
    return jax.tree.map(
        lambda x: _reshard_array(table_aval, x, row_ndim if x.ndim > 1 else 0), gradient
    )


def _reshard_array(table_aval: Any, array: Any, row_ndim: int) -> jax.Array:
    """Shards the last `row_ndim` axes of `array` like the last axes of `table_aval`.

    The other axes are replicated. Without explicit mesh axes, no resharding is done.
    """
    array, sharding = jnp.asarray(array), table_aval.sharding
    if not sharding.mesh.explicit_axes:
        return array
    column_spec = tuple(sharding.spec)[table_aval.ndim - min(row_ndim, array.ndim) :]
    spec = jax.P(*[None] * (array.ndim - len(column_spec)), *column_spec)
    return jax.sharding.reshard(array, sharding.update(spec=spec))
