"""Represents a sparse gradient as rows and row indices, where an index may repeat."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._rows import chunks
from optax_ext._rows.gather_scatter import (
    broadcast_per_row,
    gather_clipped,
    gather_or_zero,
    scatter_add,
)
from optax_ext._rows.row_shards import (
    apply_at_rows,
    get_auto_row_axes,
    get_row_axes,
    map_over_shards,
)
from optax_ext._rows.split_sums import MAX_BACKWARD_ADDENDS, merge_frequent_rows
from optax_ext._utils.pytrees import upcast_array


class CompactRows(NamedTuple):
    """Rows stored as references: row `i` is `values[sources[i]] * factors[i]`.

    In the table gradient of `embedding_bag`, all rows that one bag contributes are
    multiples of the same vector, the cotangent of that bag's result. `CompactRows` stores
    that vector once, instead of once for each index in the bag.

    Attributes:
        values: The stored rows.
        sources: For each row, an index into `values`. An index past the end stands for a
            row of zeros. None means that row `i` is `values[i]`.
        factors: A scalar multiplier for each row, or None for no multiplier.
    """

    values: jax.Array
    sources: jax.Array | None = None
    factors: jax.Array | None = None

    @property
    def size(self) -> int:
        """The number of rows represented."""
        return len(self.values if self.sources is None else self.sources)

    def get_sources(self) -> jax.Array:
        """Returns `sources`, or `arange(size)` if it is None."""
        if self.sources is None:
            return jnp.arange(self.size, dtype=jnp.int32)
        return self.sources

    def to_array(self) -> jax.Array:
        """Returns all rows as one array."""
        rows = self.values
        if self.sources is not None:
            rows = _gather_on_each_shard(rows, self.sources)
        if self.factors is not None:
            rows = rows * broadcast_per_row(self.factors, rows)
        return rows

    def select_rows(self, positions: jax.Array) -> "CompactRows":
        """Returns the rows at `positions`, with zeros for positions past the end."""
        sources = self._gather_sources(positions)
        sources = jnp.where(positions < self.size, sources, len(self.values))
        factors = None if self.factors is None else gather_or_zero(self.factors, positions)
        return CompactRows(self.values, sources, factors)

    def gather_unmasked(self, positions: jax.Array) -> jax.Array:
        """Returns the rows at `positions` as an array, without zeroing padding rows.

        A position or an entry of `sources` that is out of range marks padding, and yields
        an arbitrary row. This saves a pass over the rows. Use it only if the caller
        discards the padding rows afterwards, as a scatter does.
        """
        rows = gather_clipped(self.values, self._gather_sources(positions))
        if self.factors is None:
            return rows
        return rows * broadcast_per_row(gather_clipped(self.factors, positions), rows)

    def scale_rows(self, factors: Any) -> "CompactRows":
        """Multiplies the rows by `factors`: one scalar, or one scalar for each row."""
        factors = jnp.asarray(factors, self.values.dtype)
        if self.sources is None:
            per_row = broadcast_per_row(factors, self.values) if factors.ndim else factors
            return CompactRows(self.to_array() * per_row)
        if self.factors is None:
            return self._replace(
                factors=jnp.ones_like(self.sources, factors.dtype) * factors
            )
        return self._replace(factors=self.factors * factors)

    def upcast_rows(self) -> "CompactRows":
        """Returns the same rows in at least float32."""
        factors = None if self.factors is None else upcast_array(self.factors)
        return CompactRows(upcast_array(self.values), self.sources, factors)

    def _gather_sources(self, positions: jax.Array) -> jax.Array:
        return (
            positions if self.sources is None else gather_clipped(self.sources, positions)
        )


def _gather_on_each_shard(values: jax.Array, sources: jax.Array) -> jax.Array:
    """Returns `gather_or_zero(values, sources)`, sharded in the same way as `sources`."""
    if not (axes := get_row_axes(sources)):
        return gather_or_zero(values, sources)
    return map_over_shards(
        lambda _, values, sources: gather_or_zero(values, sources),
        axes,
        jax.typeof(sources).sharding.mesh,
        inputs_sharded=(False, True),
        outputs_sharded=True,
    )(values, sources)


class UncoalescedRows(NamedTuple):
    """Rows to be added to a table, with indices that may repeat.

    If the table is an array of shape `[tables, rows, width]`, which holds several tables,
    row `r` of table `t` has the index `t * rows + r`.

    Attributes:
        indices: For each of `rows`, the index of the table row that it is added to. An
            index equal to the table's row count marks padding. If `indices` is None, `rows`
            holds every row of the table, in order.
        rows: The rows to add.
    """

    indices: jax.Array | None
    rows: CompactRows

    @classmethod
    def from_dense(cls, table: jax.Array, index_ndim: int) -> "UncoalescedRows":
        """Wraps a dense `table`, whose first `index_ndim` axes enumerate its rows."""
        return cls(None, CompactRows(lax.collapse(table, 0, index_ndim)))

    def get_index_ndim(self, shape: Sequence[int]) -> int:
        """Returns how many leading axes of `shape` enumerate the rows of the table.

        It is 1 for a single table, and 2 for a `[tables, rows, width]` stack of tables.
        """
        return len(shape) - self.rows.values.ndim + 1

    def count_rows(self, shape: Sequence[int]) -> int:
        """Returns the number of rows in a table, or stack of tables, of this `shape`."""
        return math.prod(shape[: self.get_index_ndim(shape)])

    def get_indices(self) -> jax.Array:
        """Returns `indices`, or `arange(rows.size)` if it is None."""
        if self.indices is None:
            return jnp.arange(self.rows.size, dtype=jnp.int32)
        return self.indices

    def shift_indices(
        self, offset: Any, row_count: int, new_row_count: int
    ) -> "UncoalescedRows":
        """Returns these rows with `offset` added to their indices, for a larger table.

        The current table has `row_count` rows, and the larger one has `new_row_count`. A
        table's row count is the index that marks padding, so padding indices change from
        `row_count` to `new_row_count`.
        """
        indices = self.get_indices()
        shifted = indices + jnp.asarray(offset, jnp.int32)
        return self._replace(indices=jnp.where(indices < row_count, shifted, new_row_count))

    def flatten_stack(self) -> "UncoalescedRows":
        """Merges the per-iteration outputs of a `scan` into one `UncoalescedRows`.

        Every array in `self` has a leading axis of iterations, which is merged with the
        axis after it. `sources` is offset so that it indexes the merged `values`.
        """
        values, sources, _ = self.rows
        if sources is not None:
            stack_size, value_count = values.shape[:2]
            offsets = jnp.arange(stack_size, dtype=jnp.int32)[:, None] * value_count
            padding = stack_size * value_count
            sources = jnp.where(sources < value_count, sources + offsets, padding)
        stacked = UncoalescedRows(self.indices, self.rows._replace(sources=sources))
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked)

    def add_to(
        self, table: jax.Array, distinct: bool = False, sharding: Any = None
    ) -> jax.Array:
        """Returns `table` with `self.rows` added to the rows at `self.indices`.

        The result has the dtype of `table`. If an index occurs very often, its rows are
        first combined into partial sums, to limit rounding error. Pass `distinct=True` to
        skip that step if no index repeats. `sharding` is the sharding of `table`, and is
        needed only on automatic mesh axes.
        """
        indices, rows, index_ndim = (
            self.indices,
            self.rows,
            self.get_index_ndim(table.shape),
        )
        if indices is None:
            return table + rows.to_array().reshape(table.shape).astype(table.dtype)
        row_count = self.count_rows(table.shape)
        if not distinct and rows.size > MAX_BACKWARD_ADDENDS:
            rows = CompactRows(merge_frequent_rows(rows.to_array(), indices, row_count))

        def add_all_rows() -> jax.Array:
            return apply_at_rows(
                scatter_add, index_ndim, table, indices, rows.to_array(), sharding=sharding
            )

        def add_chunk(chunk: list[jax.Array], table: jax.Array) -> jax.Array:
            (positions,) = chunk
            is_used = positions < rows.size
            targets = jnp.where(is_used, gather_clipped(indices, positions), row_count)
            addends = rows.gather_unmasked(positions)
            return apply_at_rows(scatter_add, index_ndim, table, targets, addends)

        if rows.sources is None or get_row_axes(indices) or get_auto_row_axes(sharding):
            return add_all_rows()
        spans = [chunks.Span.from_rows(rows, 0, chunks.count_used_rows(indices, row_count))]
        return chunks.dispatch_chunked(
            lambda: chunks.iterate_chunks(add_chunk, spans, table),
            add_all_rows,
            spans,
            table,
        )


def concatenate_rows(parts: Sequence[UncoalescedRows]) -> UncoalescedRows:
    """Concatenates `parts`, which must all refer to the same table."""
    if len(parts) == 1:
        return parts[0]
    indices = jnp.concatenate([part.get_indices() for part in parts])
    all_rows = [part.rows for part in parts]
    if all(rows.sources is None for rows in all_rows):
        values = jnp.concatenate([rows.to_array() for rows in all_rows])
        return UncoalescedRows(indices, CompactRows(values))
    *offsets, padding = itertools.accumulate((len(x.values) for x in all_rows), initial=0)

    def shift_sources(rows: CompactRows, offset: int) -> jax.Array:
        sources = rows.get_sources()
        return jnp.where(sources < len(rows.values), sources + offset, padding)

    def get_factors(rows: CompactRows) -> jax.Array:
        if rows.factors is None:
            return jnp.ones(rows.size, rows.values.dtype)
        return rows.factors

    has_factors = any(rows.factors is not None for rows in all_rows)
    rows = CompactRows(
        jnp.concatenate([rows.values for rows in all_rows]),
        jnp.concatenate(list(map(shift_sources, all_rows, offsets))),
        jnp.concatenate(list(map(get_factors, all_rows))) if has_factors else None,
    )
    return UncoalescedRows(indices, rows)


def is_uncoalesced(leaf: Any) -> bool:
    return isinstance(leaf, UncoalescedRows)
