"""Faster implementations of `reference.reduce_entries` for CPUs.

On a CPU, XLA does not fuse a scatter with the computation of its updates. The reference
implementation therefore writes every input row to a large temporary array. If the rows of
each segment are consecutive, `reduce_in_blocks` combines several rows before it writes
them. Otherwise, `reduce_in_chunks` processes the rows in chunks that fit in the cache.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._rows import chunks
from optax_ext._rows.gather_scatter import broadcast_per_row, gather_clipped
from optax_ext._segments import reference
from optax_ext._segments.layout import Layout
from optax_ext._segments.reference import ElementFn, Monoid, Operands
from optax_ext._utils import shards
from optax_ext._xla.hints import add_barrier
from optax_ext._xla.sequences import compute_cumsum, convert_ends_to_ids

_MAX_BLOCK_SIZE = 8
# The maximum number of elements in the temporary array that one loop iteration of
# `reduce_in_blocks` produces. For a larger array, the allocator would map new memory, which
# causes slow page faults.
_MAX_CHUNK_ELEMENTS = 2**21


class _Blocks(NamedTuple):
    """Equal-sized blocks of rows to reduce. All rows of a block are in the same segment.

    Attributes:
        row_indices: The index in the source array of each row, with shape `[blocks,
            block_size]`. It is -1 for padding, and for the unused end of a block.
        weights: The weight for each element of `row_indices`, or None.
        segment_ids: The segment of each block, or the segment count for an unused block.
    """

    row_indices: jax.Array
    weights: jax.Array | None
    segment_ids: jax.Array


def supports_blocks(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> bool:
    sizes = layout.segment_count, layout.entry_count, len(operands.source)
    return layout.runs is not None and 0 not in sizes


def reduce_in_blocks(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> jax.Array:
    """Reduces consecutive segments by dividing each into blocks of `block_size` rows.

    One fused kernel gathers and combines the rows of a block, so only one row for each
    block is written to memory. There are two steps. The first reduces the last block of
    every segment. Those blocks may be incomplete, so their unused positions are masked, but
    they give exactly one row for each segment and need no scatter. The second step reduces
    all earlier blocks, which are complete, and scatters them into those rows.
    """
    assert layout.runs is not None
    (ends, lengths), segment_count = layout.runs, layout.segment_count
    mean_length = -(-layout.entry_count // segment_count)
    block_size = min(max(mean_length, 2), _MAX_BLOCK_SIZE)
    offsets = jnp.arange(block_size, dtype=jnp.int32)[None]
    full_counts = jnp.maximum(lengths - 1, 0) // block_size
    gather_blocks = functools.partial(_gather_blocks, layout, operands.weights)
    reduce_blocks = functools.partial(_reduce_blocks, monoid, element_fn, operands)

    positions = (ends - lengths + full_counts * block_size)[:, None] + offsets
    all_segments = jnp.arange(segment_count, dtype=jnp.int32)
    last_blocks = gather_blocks(all_segments, positions, positions < ends[:, None])
    results = reduce_blocks(last_blocks, masked=True)

    max_blocks = (layout.entry_count - 1) // block_size
    if layout.run_length is not None:
        max_blocks = (layout.run_length - 1) // block_size * segment_count
    if not max_blocks:
        return results
    max_elements = _MAX_CHUNK_ELEMENTS
    if shards.is_possibly_partitioned(operands.source):
        max_elements //= 4  # Rows from other devices are stored before they are combined.
    row_size = math.prod(operands.source.shape[1:])
    chunk_count = max(-(-max_blocks * row_size // max_elements), 1)
    chunk_size, group_size = -(-max_blocks // chunk_count), math.isqrt(max_blocks)
    group_count = -(-chunk_size * chunk_count // group_size)

    # Number the complete blocks of all segments consecutively. Block `b` belongs to the
    # segment `segment_ids[b]`, and starts at position `starts[b]` of `layout.segment_ids`.
    block_ends = compute_cumsum(full_counts)
    blocks = jnp.arange(group_count * group_size, dtype=jnp.int32)
    segment_ids, block_count = convert_ends_to_ids(block_ends, len(blocks)), block_ends[-1]
    shifts = ends - lengths - (block_ends - full_counts) * block_size
    starts = gather_clipped(shifts, segment_ids) + blocks * block_size
    full_blocks = gather_blocks(segment_ids, starts[:, None] + offsets)

    # Partial sums limit the rounding error of long segments. Every `group_size` consecutive
    # blocks form a group. In each group, only the first segment can also have blocks in
    # earlier groups. `is_partial` marks that segment's blocks within the group. They are
    # accumulated in the group's row of `partial_results`, which is added to `results` after
    # the loop. All other blocks are added directly to `results`. Each running sum then has
    # at most about `group_size` or `group_count` terms.
    group_segments = segment_ids[::group_size]
    is_partial = segment_ids == jnp.repeat(group_segments, group_size)
    targets = [
        jnp.where(is_partial, segment_count, segment_ids),
        jnp.where(is_partial, blocks // group_size, group_count),
    ]

    def reduce_chunk(index: jax.Array, buffers: list[jax.Array]) -> list[jax.Array]:
        chunk, ids = chunks.slice_rows(
            (full_blocks, targets), index * chunk_size, chunk_size
        )
        rows = reduce_blocks(chunk, masked=layout.is_padding is not None)
        return [monoid.scatter_into(x, i, rows) for x, i in zip(buffers, ids, strict=True)]

    identity, shape = monoid.get_identity(results.dtype), (group_count, *results.shape[1:])
    buffers = [results, jnp.full_like(results, identity, shape=shape)]
    # Do not wrap this loop in `lax.cond`: under `vmap`, that would copy `operands.source`
    # for each element of the batch.
    results, partial_results = lax.fori_loop(
        jnp.zeros_like(block_count), -(-block_count // chunk_size), reduce_chunk, buffers
    )
    return monoid.scatter_into(results, group_segments, partial_results)


def _gather_blocks(
    layout: Layout,
    weights: Any,
    segment_ids: jax.Array,
    positions: jax.Array,
    is_used: Any = True,
) -> _Blocks:
    """Returns the source row indices and the weights at `positions`, as `_Blocks`.

    `positions` has shape `[blocks, block_size]`, and indexes the flat arrays of `layout`.
    The row index is -1 for padding, and wherever `is_used` is false.
    """
    indices = positions
    if layout.row_indices is not None:
        indices = gather_clipped(layout.row_indices, positions)
    if layout.is_padding is not None:
        is_used &= ~gather_clipped(layout.is_padding, positions)
    weights = None if weights is None else gather_clipped(weights, positions)
    indices = indices if is_used is True else jnp.where(is_used, indices, -1)
    return _Blocks(indices, weights, segment_ids)


def _reduce_blocks(
    monoid: Monoid, element_fn: ElementFn, operands: Operands, blocks: _Blocks, masked: bool
) -> jax.Array:
    """Gathers the rows of each of `blocks`, and combines them into one row with `monoid`.

    `masked` must be true if `blocks.row_indices` may contain -1, which marks a row to skip.
    """
    # This optimization barrier prevents two harmful XLA rewrites. XLA could share the
    # gathered rows with another reduction, which would write them to memory. It could also
    # move the float32 conversion out of the caller's loop, and convert all of `source`.
    source, by_segment, blocks = add_barrier((operands.source, operands[2:], blocks))
    context, scales = jax.tree.map(
        lambda x: gather_clipped(x, blocks.segment_ids), by_segment
    )

    def compute_values(offset: int) -> jax.Array:
        # The index -1 marks a row to skip. It is clipped to row 0, which stays in the
        # cache, so the unnecessary read is cheap.
        indices = blocks.row_indices[:, offset]
        rows = reference.upcast_floats(gather_clipped(source, indices))
        rows = rows if scales is None else rows * scales
        weights = blocks.weights
        weights = None if weights is None else broadcast_per_row(weights[:, offset], rows)
        values = element_fn(rows, weights, context)
        if not masked:
            return values
        identity = jnp.asarray(monoid.get_identity(values.dtype), values.dtype)
        return jnp.where(broadcast_per_row(indices >= 0, values), values, identity)

    block_size = blocks.row_indices.shape[1]
    return functools.reduce(monoid.combine, map(compute_values, range(block_size)))


def supports_chunks(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> bool:
    arrays = layout.segment_ids, operands.source
    if layout.runs is not None or any(map(shards.is_possibly_partitioned, arrays)):
        return False
    values = reference.infer_entry_values(element_fn, layout, operands)
    # Chunking avoids a large temporary array for the output of `element_fn`. If that output
    # is `operands.source` itself (`is_source`), no temporary array is allocated, so
    # chunking has no benefit.
    is_source = (
        element_fn is reference.multiply_by_weights
        and operands.weights is None
        and operands.scales is None
        and values.dtype == operands.source.dtype
    )
    return not is_source and chunks.needs_chunks(values.size)


def reduce_in_chunks(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> jax.Array:
    """Computes `reference.reduce_entries` in a loop over cache-sized chunks of rows."""
    return reference.reduce_entries(
        monoid, element_fn, layout, operands, _scatter_in_chunks
    )


def _scatter_in_chunks(
    monoid: Monoid,
    element_fn: ElementFn,
    layout: Layout,
    operands: Operands,
    ids: jax.Array,
    id_count: int,
) -> jax.Array:
    def scatter_chunk(chunk: Any, is_new: jax.Array, results: jax.Array) -> jax.Array:
        segment_ids, ids, rows, weights = chunk
        values = reference.compute_entry_values(
            element_fn,
            dataclasses.replace(layout, segment_ids=segment_ids),
            operands._replace(source=rows, weights=weights),
        )
        return monoid.scatter_into(results, jnp.where(is_new, ids, id_count), values)

    values = reference.infer_entry_values(element_fn, layout, operands)
    identity = monoid.get_identity(values.dtype)
    results = jnp.full((id_count, *values.shape[1:]), identity, values.dtype)
    inputs = jax.tree.leaves([ids, operands])
    results = functools.reduce(shards.cast_varying_like, inputs, results)
    entries = layout.segment_ids, ids, operands.source, operands.weights
    return chunks.iterate_slices(scatter_chunk, entries, values.size, results)
