"""Converts segment ids, segment lengths or bags of indices to a common `Layout`.

An *entry* is one use of a row in a segment. `lengths_reduce` and `segment_reduce` have one
entry for each row of the data, and `embedding_bag` has one for each index.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._rows.gather_scatter import canonicalize_indices
from optax_ext._utils import shards
from optax_ext._xla.platforms import run_with_fast_path
from optax_ext._xla.sequences import compute_cumsum, convert_ends_to_ids, has_out_of_range

_STATIC = {"static": True}


class Runs(NamedTuple):
    """The end offset and the length of each segment, for segments stored consecutively."""

    ends: jax.Array
    lengths: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Describes which rows a segment reduction reads, and which segment each belongs to.

    An *entry* is one use of a row in a segment: one row of `data` in a segment reduction,
    or one index in an embedding bag. Padding entries belong to no segment.

    Attributes:
        segment_ids: The segment of each entry, or `segment_count` for padding.
        segment_count: The number of segments.
        runs: The end offset and the length of each segment's range of entries (its *run*),
            or None if the entries of a segment need not be consecutive.
        row_indices: The table row that each entry reads, or None if entry `i` reads row
            `i`. An index may be out of range only for padding or in an invalid segment.
        is_padding: For each entry, whether it is padding even though it lies within a
            segment's range in `runs`. None if there can be no such entry.
        is_invalid: Marks the segments with an invalid length or index. Their results become
            NaN. None if no segment can be invalid.
        is_sorted: Whether `segment_ids` are known to ascend.
        run_length: The number of entries in every segment's range, if that number is the
            same for all segments and is known at trace time. Otherwise None.
        row_axes: The mesh axes over which the rows of the table are sharded.
        has_sparse_gradient: Whether the table's gradient is returned as `SparseRows`. If
            so, the derivative omits the partial sums that limit rounding error, because
            `coalesce_rows` computes them when it sums the gradient's duplicate rows.
    """

    segment_ids: jax.Array
    segment_count: int = dataclasses.field(metadata=_STATIC)
    runs: Runs | None = None
    row_indices: jax.Array | None = None
    is_padding: jax.Array | None = None
    is_invalid: jax.Array | None = None
    is_sorted: bool = dataclasses.field(default=False, metadata=_STATIC)
    run_length: int | None = dataclasses.field(default=None, metadata=_STATIC)
    row_axes: shards.Axes = dataclasses.field(default=(), metadata=_STATIC)
    has_sparse_gradient: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def entry_count(self) -> int:
        """The total number of rows that the segments read, including padding."""
        return len(self.segment_ids)

    @property
    def is_used(self) -> jax.Array:
        """A mask over `segment_ids` that is true where the id is not padding."""
        return self.segment_ids < self.segment_count

    def remove_lookup(self) -> "Layout":
        """Returns a copy of this `Layout` with `row_indices` set to None.

        A reduction with the copy assigns row `i` of its input to segment `segment_ids[i]`,
        instead of looking up rows in a table. Use it for an array such as the weights,
        which already has one row for each element of `segment_ids`.
        """
        return dataclasses.replace(self, row_indices=None)


class ArrayAxis(NamedTuple):
    """The size of an array axis, and the explicit mesh axes over which it is sharded."""

    size: int
    mesh_axes: Any = None


def get_array_axes(array: jax.Array) -> list[ArrayAxis]:
    return list(map(ArrayAxis, array.shape, jax.typeof(array).sharding.spec))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SegmentsByIds:
    """Segments given by one id for each row. Out-of-range ids mark padding."""

    segment_ids: jax.Array
    segment_count: int = dataclasses.field(metadata=_STATIC)
    is_sorted: bool = dataclasses.field(metadata=_STATIC)
    entry_ndim = 1

    def build_layout(self) -> Layout:
        # `canonicalize_indices` replaces negative ids by `segment_count`, the largest id.
        # Sorted ids are therefore certain to stay sorted only if their dtype is unsigned.
        is_unsigned = jnp.issubdtype(self.segment_ids.dtype, jnp.unsignedinteger)
        segment_ids = canonicalize_indices(self.segment_ids, self.segment_count)
        return Layout(
            segment_ids, self.segment_count, is_sorted=self.is_sorted and is_unsigned
        )

    def get_result_axes(self) -> list[ArrayAxis]:
        """Returns the leading axes of the result, which enumerate the segments."""
        return [ArrayAxis(self.segment_count)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SegmentsByLengths:
    """Consecutive segments of `entry_count` rows, given by their lengths.

    A negative or too large length invalidates its segment and all later segments, because
    their offsets depend on it.
    """

    lengths: jax.Array
    entry_count: int = dataclasses.field(metadata=_STATIC)
    entry_ndim = 1

    def build_layout(self) -> Layout:
        segment_count, entry_count = len(self.lengths), self.entry_count
        # The int32 cumulative sum can overflow, but only after it has exceeded
        # `entry_count`. That is harmless, because all segments from that point on are
        # marked invalid.
        ends = compute_cumsum(canonicalize_indices(self.lengths, entry_count + 1))
        first_invalid = jnp.append(ends > entry_count, True).argmax()
        is_invalid = jnp.arange(segment_count, dtype=first_invalid.dtype) >= first_invalid
        # Extend the first invalid segment to the last row. The result of that segment is
        # NaN, so the gradients of all remaining rows become NaN too.
        ends = jnp.where(is_invalid, entry_count, ends)
        runs = Runs(ends, jnp.diff(ends, prepend=np.int32(0)))
        segment_ids = convert_ends_to_ids(ends, entry_count)
        return Layout(
            segment_ids, segment_count, runs, is_invalid=is_invalid, is_sorted=True
        )

    def get_result_axes(self) -> list[ArrayAxis]:
        return get_array_axes(self.lengths)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bags:
    """The bags of an `embedding_bag` call, as indices into a table of `row_count` rows.

    Each bag lies along the last axis of `indices`. If `indices` and `lengths` are both 1-D,
    the bags are consecutive runs of `indices` instead. An index outside the table
    invalidates its bag or, with `ignore_invalid`, counts as padding.
    """

    indices: jax.Array
    lengths: jax.Array | None
    row_count: int = dataclasses.field(metadata=_STATIC)
    padding_index: int | None = dataclasses.field(metadata=_STATIC)
    ignore_invalid: bool = dataclasses.field(metadata=_STATIC)

    @property
    def entry_ndim(self) -> int:
        """The number of axes of `indices`. A weights array starts with the same axes."""
        return self.indices.ndim

    def build_layout(self) -> Layout:
        layout, indices = self._build_runs(), self.indices.reshape(-1)
        row_indices = indices
        if indices.dtype != jnp.int32:
            row_indices = canonicalize_indices(indices, self.row_count)
        layout = dataclasses.replace(layout, row_indices=row_indices)

        masks = [] if layout.is_padding is None else [layout.is_padding]
        if self.ignore_invalid:
            masks.append((row_indices < 0) | (row_indices >= self.row_count))
        limits = jnp.iinfo(indices.dtype)
        if (
            self.padding_index is not None
            and limits.min <= self.padding_index <= limits.max
        ):
            masks.append(indices == jnp.asarray(self.padding_index, indices.dtype))
        if masks:
            layout = add_padding(layout, functools.reduce(jnp.logical_or, masks))
        return layout if self.ignore_invalid else _check_row_indices(layout, self.row_count)

    def get_result_axes(self) -> list[ArrayAxis]:
        if self.lengths is None:
            return get_array_axes(self.indices)[:-1]
        return get_array_axes(self.lengths)

    def _build_runs(self) -> Layout:
        """Returns a `Layout` that assigns each position in `indices` to its bag.

        It uses only `lengths` and the shape of `indices`, not the index values.
        """
        *bag_shape, length = self.indices.shape
        if self.lengths is not None and self.lengths.ndim == self.indices.ndim:
            return SegmentsByLengths(self.lengths, length).build_layout()
        bag_count = math.prod(bag_shape)
        ends = jnp.arange(1, bag_count + 1, dtype=jnp.int32) * length
        layout = Layout(
            segment_ids=jnp.repeat(jnp.arange(bag_count, dtype=jnp.int32), length),
            segment_count=bag_count,
            runs=Runs(ends, jnp.full(bag_count, length, jnp.int32)),
            is_invalid=jnp.zeros(bag_count, bool),
            is_sorted=True,
            run_length=length,
        )
        if self.lengths is None:
            return layout
        lengths = canonicalize_indices(self.lengths.reshape(-1), length + 1)
        is_padding = jnp.arange(length, dtype=jnp.int32)[None] >= lengths[:, None]
        return dataclasses.replace(
            layout, is_padding=is_padding.reshape(-1), is_invalid=lengths > length
        )


Segments: TypeAlias = SegmentsByIds | SegmentsByLengths | Bags


def add_padding(layout: Layout, is_padding: jax.Array) -> Layout:
    """Returns a copy of `layout` with padding wherever the mask `is_padding` is true.

    A padding position belongs to no segment. The mask replaces `layout.is_padding`, so it
    must include all positions that `layout.is_padding` already marks.
    """
    segment_ids = jnp.where(is_padding, layout.segment_count, layout.segment_ids)
    return dataclasses.replace(
        layout, segment_ids=segment_ids, is_padding=is_padding, is_sorted=False
    )


def _check_row_indices(layout: Layout, row_count: int) -> Layout:
    """Returns `layout` with `is_invalid` set for each bag with an out-of-range index.

    The valid range is `[0, row_count)`. Padding indices are not checked.
    """
    assert layout.runs is not None
    assert layout.is_invalid is not None
    assert layout.row_indices is not None
    ends, indices = layout.runs.ends, layout.row_indices
    is_invalid = shards.cast_varying_like(layout.is_invalid, indices)
    is_used = jnp.arange(len(indices), dtype=jnp.int32) < ends.max(initial=0)
    if layout.is_padding is not None:
        is_used &= ~layout.is_padding

    def find_invalid_bags() -> jax.Array:
        is_outside = (indices < 0) | (indices >= row_count)
        if layout.is_padding is not None:
            is_outside &= ~layout.is_padding
        bag_ids = convert_ends_to_ids(ends, len(indices))
        bag_ids = jnp.where(is_outside, bag_ids, layout.segment_count)
        return is_invalid.at[bag_ids].set(True, mode="drop")

    # Out-of-range indices are rare. A CPU therefore runs `find_invalid_bags` only if the
    # cheaper `has_out_of_range` check finds such an index.
    has_invalid = has_out_of_range(indices, is_used, row_count)
    invalid_bags = run_with_fast_path(find_invalid_bags, has_invalid, lambda: is_invalid)
    return dataclasses.replace(layout, is_invalid=invalid_bags)
