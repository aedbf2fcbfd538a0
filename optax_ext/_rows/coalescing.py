"""Coalesces `UncoalescedRows`: sums the rows that share an index.

The cost depends on the number of rows to add, not on the size of the table. JAX requires
static shapes, so the result has as many rows as the input. The rows that are not needed are
padding: they are zero and have an out-of-range index.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._rows import chunks, row_shards
from optax_ext._rows.gather_scatter import (
    gather_clipped,
    gather_or_zero,
    get_explicit_sharding,
    scatter_add,
    scatter_set,
)
from optax_ext._rows.split_sums import MAX_BACKWARD_ADDENDS, SplitSums, merge_frequent_rows
from optax_ext._rows.uncoalesced import CompactRows, UncoalescedRows, concatenate_rows
from optax_ext._utils import shards
from optax_ext._xla.platforms import Optimization, dispatch_by_platform
from optax_ext._xla.sequences import compute_cumsum, search_sorted

_HASH_SLOTS_PER_INDEX = 4


class TableSpec(NamedTuple):
    """The shape of a table, and its sharding or None.

    On explicit mesh axes, the sharding is part of the table's type. On automatic mesh axes,
    it is known only if the loss function applies a sharding constraint to the table's rows.
    `embedding_bag` does that when it is called with `table_axis`.
    """

    shape: tuple[int, ...]
    sharding: Any = None

    @classmethod
    def from_array(cls, array: Any) -> "TableSpec":
        """Returns a `TableSpec` with the shape and the explicit sharding of `array`."""
        return cls(jnp.shape(array), get_explicit_sharding(array))

    def create_zeros(self, rows: jax.Array) -> jax.Array:
        """Returns an array of zeros with shape `self.shape` and the dtype of `rows`.

        Inside `shard_map`, the result is marked as varying over the same mesh axes as
        `rows`.
        """
        sharding = None if row_shards.get_auto_row_axes(self.sharding) else self.sharding
        if sharding is None and rows.ndim == len(self.shape):
            sharding = get_explicit_sharding(rows)
        zeros = jnp.zeros(self.shape, rows.dtype, out_sharding=sharding)
        return shards.cast_varying_like(zeros, rows)

    def is_filled_by(self, addend_count: int, row_count: int) -> bool:
        """Returns whether a sparse gradient would use as much memory as a dense one.

        The sparse gradient has `addend_count` rows, and the table has `row_count` rows.
        Every device stores all rows of a sparse gradient, but only its own shard of a dense
        gradient. `addend_count` is therefore compared with the number of rows in one shard.
        The result is false for an empty table.
        """
        return addend_count * row_shards.count_row_shards(self.sharding) >= row_count > 0


def sum_into_table(parts: Iterable[UncoalescedRows], table: TableSpec) -> UncoalescedRows:
    """Returns the sum of the gradients in `parts`, as a dense table.

    The sum has the shape `table.shape`, and is wrapped in an `UncoalescedRows`.
    """
    first, *others = parts
    total = first.add_to(table.create_zeros(first.rows.values))
    for part in others:
        total = part.add_to(total)
    return UncoalescedRows.from_dense(total, first.get_index_ndim(table.shape))


def coalesce_rows(
    gradients: Sequence[UncoalescedRows], tables: Sequence[TableSpec]
) -> list[UncoalescedRows]:
    """Returns each of `gradients` with the rows that share an index summed into one row.

    `tables[i]` describes the table that `gradients[i]` belongs to. Unused rows of a result
    are padding: they are zero, and their index is the table's row count.

    Gradients whose rows have the same shape, dtype and sharding are processed together,
    which needs fewer kernels. If a table's rows are sharded, the result's indices are
    sharded too: on each device, the indices of rows on other devices become padding.
    """
    results, row_counts, groups = {}, {}, collections.defaultdict(list)
    for i, (gradient, table) in enumerate(zip(gradients, tables, strict=True)):
        row_count = row_counts[i] = gradient.count_rows(table.shape)
        values = gradient.rows.values
        if not gradient.rows.size or not row_count:
            zeros = CompactRows(jnp.zeros((1, *values.shape[1:]), values.dtype))
            results[i] = UncoalescedRows(jnp.full(1, row_count, jnp.int32), zeros)
        elif gradient.indices is None or table.is_filled_by(gradient.rows.size, row_count):
            results[i] = _coalesce_densely(gradient, table)
        else:
            aval = jax.typeof(values)
            row_type = aval.shape[1:], aval.dtype, aval.sharding
            is_compact = gradient.rows.sources is not None
            groups[row_type, shards.get_varying_axes(values), is_compact].append(i)
    for group in groups.values():
        for batch in _split_at_int32_limit({i: row_counts[i] for i in group}):
            coalesced = _coalesce_together(
                [gradients[i] for i in batch], tuple(row_counts[i] for i in batch)
            )
            for i, gradient in zip(batch, coalesced, strict=True):
                results[i] = _assign_to_shards(gradient, tables[i])
    return [results[i] for i in range(len(gradients))]


def _split_at_int32_limit(row_counts: dict[int, int]) -> list[list[int]]:
    """Divides tables into batches, so that each batch's total row count fits in int32.

    `row_counts` maps the key of each table to its number of rows. Each batch in the result
    is a list of those keys.
    """
    batches: list[list[int]] = []
    for key, row_count in row_counts.items():
        if not batches or row_count + sum(row_counts[i] for i in batches[-1]) >= 2**31:
            batches.append([])
        batches[-1].append(key)
    return batches


@functools.partial(jax.jit, static_argnums=1)
def _coalesce_together(
    gradients: list[UncoalescedRows], row_counts: tuple[int, ...]
) -> list[UncoalescedRows]:
    """Returns each of `gradients` with the rows that share an index summed.

    `row_counts[i]` is the number of rows in the table of `gradients[i]`. To process all
    gradients in one pass, their indices are offset as if the tables were concatenated. The
    result is then split into one gradient for each table.
    """
    if len(gradients) == 1:
        return [_sum_duplicates(*gradients, *row_counts)]
    *offsets, total = itertools.accumulate(row_counts, initial=0)
    shifted = [
        gradient.shift_indices(offset, row_count, total)
        for gradient, offset, row_count in zip(gradients, offsets, row_counts, strict=True)
    ]
    combined = _sum_duplicates(concatenate_rows(shifted), total)
    # `combined` lists the indices in order of first occurrence, so the indices from
    # `gradients[i]` are contiguous. They are `combined.indices[bounds[i] : bounds[i + 1]]`.
    bounds = search_sorted(
        combined.get_indices(), jnp.array([*offsets, total], jnp.int32) - 1
    )

    def extract_table(i: int, size: int) -> UncoalescedRows:
        positions = bounds[i] + jnp.arange(size, dtype=jnp.int32)
        is_used = positions < bounds[i + 1]
        indices = gather_clipped(combined.get_indices(), positions) - offsets[i]
        rows = combined.rows.select_rows(jnp.where(is_used, positions, combined.rows.size))
        return UncoalescedRows(jnp.where(is_used, indices, row_counts[i]), rows)

    return [extract_table(i, gradient.rows.size) for i, gradient in enumerate(gradients)]


@functools.partial(jax.jit, static_argnums=1)
def _coalesce_densely(gradient: UncoalescedRows, table: TableSpec) -> UncoalescedRows:
    """Converts `gradient` to a dense table, and returns every row with its index.

    A row that is all zeros gets the table's row count as its index, which marks it as
    padding. Inside `shard_map`, no row is marked as padding.
    """
    if gradient.indices is not None:
        gradient = sum_into_table([gradient], table)
    rows = gradient.rows.to_array()
    is_used = (rows != 0).any(range(1, rows.ndim))
    if jax.sharding.get_abstract_mesh().manual_axes:
        is_used |= True  # Another shard may hold nonzero columns of the same row.
    # Adding `zeros_like(is_used)` makes `indices` inherit the row sharding of `rows`.
    indices = jnp.zeros_like(is_used, jnp.int32) + lax.iota(jnp.int32, len(rows))
    return UncoalescedRows(jnp.where(is_used, indices, len(rows)), CompactRows(rows))


@functools.partial(jax.jit, static_argnums=1)
def _assign_to_shards(gradient: UncoalescedRows, table: TableSpec) -> UncoalescedRows:
    """Returns `gradient` with a separate copy of its indices for each shard of `table`.

    In each copy, the indices of rows that belong to other shards are replaced by the
    table's row count, which marks padding. If the rows of `table` are not sharded,
    `gradient` is returned unchanged.
    """
    if not (axes := row_shards.get_row_axes(table.sharding)):
        return gradient
    row_count, values = gradient.count_rows(table.shape), gradient.rows.values

    def mask_remote_rows(shard_index: Any, indices: Any, sources: Any, factors: Any) -> Any:
        is_local = indices // (row_count // lax.axis_size(axes)) == shard_index
        factors = None if factors is None else jnp.where(is_local, factors, 0)
        indices = jnp.where(is_local, indices, row_count)
        return indices, jnp.where(is_local, sources, len(values)), factors

    indices, sources, factors = row_shards.map_over_shards(
        mask_remote_rows,
        axes,
        table.sharding.mesh,
        inputs_sharded=False,
        outputs_sharded=True,
    )(gradient.indices, gradient.rows.get_sources(), gradient.rows.factors)
    return UncoalescedRows(indices, CompactRows(values, sources, factors))


@functools.partial(jax.jit, static_argnums=1)
def _sum_duplicates(gradient: UncoalescedRows, row_count: int) -> UncoalescedRows:
    """Returns `gradient` with the rows that have the same index summed into one row.

    The distinct indices are listed in order of first occurrence. The result has as many
    rows as `gradient`, and its unused rows have the padding index `row_count`.
    """
    indices, rows, size = gradient.get_indices(), gradient.rows, gradient.rows.size
    first_positions = _find_first_positions(indices, row_count)
    is_first = first_positions == jnp.arange(size, dtype=jnp.int32)
    order, distinct_count = _partition_positions(is_first)
    kept = jnp.where(jnp.arange(size, dtype=jnp.int32) < distinct_count, order, size)
    distinct_indices = jnp.where(kept < size, gather_clipped(indices, kept), row_count)
    if rows.sources is None:
        sums = _sum_expanded_rows(rows.to_array(), first_positions, order, distinct_count)
        return UncoalescedRows(distinct_indices, CompactRows(sums))
    rows = _sum_compact_rows(rows, first_positions).select_rows(kept)
    return UncoalescedRows(distinct_indices, rows)


def _partition_positions(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the positions in `mask` with the true ones first, and `mask.sum()`.

    For example, `[False, True, False, True]` gives `[1, 3, 0, 2]` and 2.
    """
    positions, counts = jnp.arange(len(mask), dtype=jnp.int32), compute_cumsum(mask)
    targets = jnp.where(mask, counts - 1, counts[-1] + positions - counts)
    return scatter_set(jnp.zeros_like(targets), targets, positions), counts[-1]


def _sum_expanded_rows(
    rows: jax.Array, first_positions: jax.Array, order: jax.Array, distinct_count: Any
) -> jax.Array:
    """Sums the `rows` that have the same table index, and pads the sums with zero rows.

    `first_positions[i]` is the position of the first row that has the same table index as
    row `i`, or `len(rows)` if row `i` is padding. `order` is a permutation of the positions
    that starts with those `distinct_count` first occurrences. The result has the shape of
    `rows`, and lists the sums in the same order as `order`.
    """
    size = len(rows)
    ranks = scatter_set(jnp.zeros_like(order), order, jnp.arange(size, dtype=jnp.int32))
    targets = jnp.where(
        first_positions < size, gather_clipped(ranks, first_positions), size
    )

    def sum_all_rows() -> jax.Array:
        zeros = jnp.zeros_like(rows)
        return scatter_add(zeros, targets, merge_frequent_rows(rows, targets, size))

    def sum_in_place() -> jax.Array:
        # `rows[order]` starts with the first occurrence of each table index, and the
        # duplicates follow. The loop adds each duplicate row to the first occurrence of its
        # index, and then overwrites the duplicate with zeros.
        ordered_targets = jnp.append(gather_clipped(targets, order), np.int32(size))

        def add_chunk(chunk: list[jax.Array], sums: jax.Array) -> jax.Array:
            (positions,) = chunk
            duplicates = gather_clipped(sums, positions)
            sums = scatter_add(sums, gather_clipped(ordered_targets, positions), duplicates)
            return scatter_set(sums, positions, jnp.zeros_like(duplicates))

        sums = merge_frequent_rows(gather_clipped(rows, order), ordered_targets[:-1], size)
        return chunks.iterate_chunks(add_chunk, [span], sums)

    # `distinct_count * 0 + size` equals `size`, but is a traced value. `dispatch_chunked`
    # selects `sum_in_place` only if `span.stop` is traced.
    span = chunks.Span.from_rows(
        CompactRows(rows), distinct_count, distinct_count * 0 + size
    )
    return chunks.dispatch_chunked(sum_in_place, sum_all_rows, [span], rows)


def _sum_compact_rows(rows: CompactRows, first_positions: jax.Array) -> CompactRows:
    """Replaces each row whose table index repeats by the sum of all rows with that index.

    `first_positions[i]` is the position of the first row that has the same table index as
    row `i`. The sums are appended to `rows.values`, and the rows whose index is unique keep
    referring to their existing entries of `rows.values`. Each sum combines at least two
    rows, so there are at most `rows.size // 2` sums.
    """
    sources, size, value_count = rows.get_sources(), rows.size, len(rows.values)
    is_duplicate = first_positions < jnp.arange(size, dtype=jnp.int32)
    originals = jnp.where(is_duplicate, first_positions, size)
    has_duplicates = scatter_set(
        jnp.zeros_like(originals), originals, jnp.ones_like(originals)
    )
    # The table indices that occur more than once are numbered 1, 2, 3 and so on.
    # `sum_numbers[i]` is the number assigned to the table index of row `i`, or 0 if that
    # index occurs only once.
    sum_numbers = has_duplicates * compute_cumsum(has_duplicates)
    sum_numbers = gather_or_zero(sum_numbers, first_positions)
    is_summed, sum_count = sum_numbers > 0, size // 2
    sum_indices = targets = jnp.where(is_summed, sum_numbers - 1, sum_count)

    # Adding more than `MAX_BACKWARD_ADDENDS` rows one at a time causes too much rounding
    # error. `SplitSums` therefore divides the rows of a very frequent index into groups.
    # Each group is summed into its own temporary row of `buffer`, and these partial sums
    # are added to the final sums at the end of this function. So `buffer` holds
    # `rows.values`, then `sum_count` final sums, then `split.group_count` partial sums.
    split, appended_count = None, sum_count
    if size > MAX_BACKWARD_ADDENDS:
        split = SplitSums(sum_indices, sum_count, MAX_BACKWARD_ADDENDS)
        appended_count += split.group_count
        groups = split.assign_groups_if_needed()
        targets = jnp.where(groups < split.group_count, sum_count + groups, sum_indices)
    targets = value_count + jnp.where(is_summed, targets, appended_count)
    buffer = jnp.pad(rows.values, [(0, appended_count)] + [(0, 0)] * (rows.values.ndim - 1))

    def add_in_chunks() -> jax.Array:
        order = jnp.append(_partition_positions(is_summed)[0], np.int32(size))

        def add_chunk(chunk: list[jax.Array], values: jax.Array) -> jax.Array:
            positions = gather_clipped(order, *chunk)
            is_used = positions < size
            slots = jnp.where(is_used, gather_clipped(targets, positions), len(values))
            return scatter_add(values, slots, rows.gather_unmasked(positions))

        return chunks.iterate_chunks(add_chunk, [span], buffer)

    span = chunks.Span.from_rows(rows, 0, is_summed.sum(dtype=jnp.int32))
    values = chunks.dispatch_chunked(
        add_in_chunks, lambda: scatter_add(buffer, targets, rows.to_array()), [span], buffer
    )
    if split:
        group_ids = jnp.where(split.group_ids < sum_count, split.group_ids, appended_count)
        group_targets = value_count + group_ids
        values = scatter_add(values, group_targets, values[value_count + sum_count :])
    # An out-of-range entry of `sources` represents a row of zeros. `values` is longer than
    # `rows.values`, so such entries are set to `len(values)` to stay out of range.
    sources = jnp.where(sources < value_count, sources, len(values))
    factors = None if rows.factors is None else jnp.where(is_summed, 1, rows.factors)
    sources = jnp.where(is_summed, value_count + sum_indices, sources)
    return CompactRows(values, sources, factors)


def _find_first_positions(indices: jax.Array, row_count: int) -> jax.Array:
    """Returns, for each element of `indices`, the first position that has the same value.

    Elements equal to `row_count` are padding, and their result is `len(indices)`.
    """
    size = len(indices)
    positions = jnp.arange(size, dtype=jnp.int32)

    def find_first_in_slot(slots: jax.Array, slot_count: int) -> jax.Array:
        """Returns, for each element of `slots`, the first position with the same value.

        The result is `size` for elements that are `slot_count` or greater.
        """
        firsts = jnp.full(slot_count, size, jnp.int32).at[slots].min(positions, mode="drop")
        return firsts.at[slots].get(mode="fill", fill_value=size)

    hash_bits = min((_HASH_SLOTS_PER_INDEX * size - 1).bit_length(), 30)
    slot_count = 2**hash_bits
    if row_count <= slot_count:
        return find_first_in_slot(indices, row_count)

    def is_unresolved(firsts: jax.Array) -> jax.Array:
        return (firsts == size) & (indices < row_count)

    def run_hash_round(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Each unresolved index is hashed to a slot of a hash table, and compared with the
        # earliest index in that slot. If they are equal, its first position has been found.
        # Otherwise it is hashed again in the next round, with a new `multiplier`. Every
        # occupied slot resolves one distinct index, so the loop terminates, usually after
        # three or four rounds.
        firsts, multiplier = carry
        hashes = (indices.astype(jnp.uint32) * multiplier >> 32 - hash_bits).astype(
            jnp.int32
        )
        slots = jnp.where(is_unresolved(firsts), hashes, slot_count)
        candidates = find_first_in_slot(slots, slot_count)
        is_match = indices.at[candidates].get(mode="fill", fill_value=-1) == indices
        return jnp.where(is_match, candidates, firsts), multiplier * np.uint32(0x2C9277B5)

    def find_by_hashing() -> jax.Array:
        initial = jnp.full_like(indices, size), jnp.uint32(0x9E3779B1)
        return lax.while_loop(lambda x: is_unresolved(x[0]).any(), run_hash_round, initial)[
            0
        ]

    def find_by_sorting() -> jax.Array:
        unique = jnp.unique_all(indices, size=size)
        firsts = unique.indices[unique.inverse_indices].astype(jnp.int32)
        return jnp.where(indices < row_count, firsts, size)

    return dispatch_by_platform(Optimization.HASHING, find_by_hashing, find_by_sorting)
