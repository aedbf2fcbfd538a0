"""Limits the rounding error of a scatter-add in which one id occurs very often.

A scatter-add sums the values that have the same id one at a time. In float32, such a
running sum of n values has a relative error of up to n * 1.5e-8, which is 1.5% for a
million values. This module divides the values of a frequent id into several groups, sums
each group, and then adds up the sums of the groups.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._rows.gather_scatter import (
    broadcast_per_row,
    gather_clipped,
    gather_or_zero,
    scatter_add,
    scatter_set,
)
from optax_ext._xla import conditional
from optax_ext._xla.platforms import (
    Optimization,
    dispatch_by_platform,
    reduce_any_unbatched,
    run_with_fast_path,
)
from optax_ext._xla.sequences import search_sorted

# In a forward pass, a sum of more than this many values is split into partial sums. At this
# length, a float32 running sum has a relative error of at most about 1e-4.
MAX_FORWARD_ADDENDS = 2**13
# In a derivative, a sum of more than this many values is split into partial sums. At this
# length, a float32 running sum has a relative error of at most 4e-3, which is the precision
# of bfloat16. The limit is higher than `MAX_FORWARD_ADDENDS` because detecting long sums
# slows the backward pass, and inputs within the limit skip that detection.
MAX_BACKWARD_ADDENDS = 2**18

_HASH_MULTIPLIER = np.uint32(0x9E3779B1)


class SplitSums:
    """Splits the long sums of a scatter-add into partial sums, to limit rounding error.

    The scatter adds values (addends) that each have an id. The addends of a very frequent
    id are divided into groups. Each group is summed separately, and the group sums are then
    added together.

    Frequent ids are found by sampling one addend out of every `_stride` consecutive ones,
    which is cheaper than counting every id. There is one group for each sampled addend,
    which is called the *leader* of that group. The number of groups available to an id is
    therefore proportional to its frequency.

    Args:
        ids: The id of each addend, in any order. The id `id_count` marks padding.
            `len(ids)` must be greater than `max_addends`.
        id_count: The number of possible ids.
        max_addends: The largest number of addends that one id may have without being split.

    Attributes:
        group_count: The number of groups. An addend that is in no group is assigned this
            out-of-range value as its group index.
        group_ids: The id that each group belongs to, in ascending order.
        is_needed: A boolean scalar that is true if any id is frequent.
    """

    def __init__(self, ids: jax.Array, id_count: int, max_addends: int) -> None:
        self._ids, self._id_count = ids, id_count
        self._stride = min(max_addends // 32, 2048)
        # An id that occurs `max_addends` times in `ids` is sampled `expected_samples` times
        # on average. An id counts as frequent if it is sampled at least `_min_samples`
        # times. That threshold is three standard deviations below the average, so that an
        # id with `max_addends` occurrences is rarely missed.
        expected_samples = max_addends // self._stride
        self._min_samples = expected_samples - 3 * math.isqrt(expected_samples)
        self.group_count = len(ids) // self._stride
        stretches = jnp.arange(self.group_count, dtype=jnp.int32)
        positions = stretches * self._stride + _hash_into_range(stretches, self._stride)
        self.group_ids, self._leader_positions = lax.sort_key_val(
            gather_clipped(ids, positions), positions
        )
        # `group_ids` holds the sampled ids in sorted order. An id was therefore sampled at
        # least `_min_samples` times if two elements `_min_samples - 1` apart both equal it.
        window_starts = self.group_ids[: 1 - self._min_samples]
        window_ends = self.group_ids[self._min_samples - 1 :]
        self.is_needed = reduce_any_unbatched(
            (window_starts == window_ends) & (window_ends < id_count)
        )

    def assign_groups(self) -> jax.Array:
        """Returns, for each element of `ids`, the index of the partial sum it is added to.

        Each partial sum is called a group. The result is `group_count`, meaning no group,
        for elements whose id is not frequent enough to need partial sums.
        """
        ids, id_count = self._ids, self._id_count
        # `group_ids` holds the sampled ids in sorted order, so two binary searches count
        # how often an id was sampled. `queries` holds the ids to search for: either all
        # possible ids or the elements of `ids`, whichever array is shorter.
        queries = jnp.arange(id_count + 1, dtype=jnp.int32) if id_count < len(ids) else ids
        first, end = search_sorted(self.group_ids, jnp.stack([queries - 1, queries]))
        is_frequent = (end - first >= self._min_samples) & (queries < id_count)
        sample_counts = jnp.where(is_frequent, end - first, 0)
        # An id that occurs about n times (`addend_counts`) uses at most sqrt(n) groups.
        # With more groups, adding up the group sums would itself be a long, inaccurate sum.
        addend_counts = sample_counts.astype(jnp.float32) * self._stride
        max_groups = jnp.sqrt(addend_counts).astype(jnp.int32)
        first = jnp.where(sample_counts > 0, first, self.group_count)
        used_groups = jnp.minimum(sample_counts, max_groups)
        if queries is not ids:
            first, used_groups = (gather_clipped(x, ids) for x in (first, used_groups))
        return first + _hash_into_range(jnp.arange(len(ids), dtype=jnp.int32), used_groups)

    def assign_groups_if_needed(self) -> jax.Array:
        """Returns `assign_groups()`, but on a CPU skips that call unless `is_needed`.

        If `is_needed` is false, no id is frequent, so every element of the result is
        `group_count`, which means "no group".
        """
        no_groups_fn = functools.partial(jnp.full_like, self._ids, self.group_count)
        return run_with_fast_path(self.assign_groups, self.is_needed, no_groups_fn)

    def get_leader_groups(self) -> jax.Array:
        """Returns, for each element of `ids`, the index of the group that it leads.

        A group is a set of elements that form one partial sum. Its leader is the one
        sampled element that represents it. All other elements get `group_count`.
        """
        groups = jnp.arange(self.group_count, dtype=jnp.int32)
        no_groups = jnp.full_like(self._ids, self.group_count)
        return scatter_set(no_groups, self._leader_positions, groups)

    def get_slots(self, ids: jax.Array, groups: jax.Array) -> jax.Array:
        """Returns, for each element of `ids`, the output row that its value is added to.

        The output has one row for each possible id, followed by one row for each partial
        sum (group). `groups[i]` is the group of element `i`, or `group_count` if it has
        none. An element is added to its group's row if it has a group, and otherwise to its
        id's row. Padding elements get an out-of-range row.
        """
        is_ungrouped = (groups == self.group_count) & (ids < self._id_count)
        return jnp.where(is_ungrouped, ids, self._id_count + groups)

    def merge_groups(self, partial_sums: jax.Array) -> jax.Array:
        """Returns the total for each id, computed from `partial_sums`.

        The first `id_count` rows of `partial_sums` hold one sum for each id. Each remaining
        row holds an additional partial sum, for the id at the corresponding position of
        `self.group_ids`. This method adds each of those rows to the row of its id.
        """
        id_count = self._id_count
        return scatter_add(partial_sums[:id_count], self.group_ids, partial_sums[id_count:])

    def sum_by_id(self, rows: jax.Array, ids: jax.Array, groups: jax.Array) -> jax.Array:
        """Returns `segment_sum(rows, ids)`, with less rounding error for frequent ids.

        `groups` is the result of `assign_groups`. Rows in the same group are summed first,
        and those partial sums are then added to the totals of their ids.
        """
        slots, slot_count = self.get_slots(ids, groups), self._id_count + self.group_count
        return self.merge_groups(jax.ops.segment_sum(rows, slots, slot_count))


def merge_frequent_rows(rows: jax.Array, ids: jax.Array, id_count: int) -> jax.Array:
    """Pre-sums the `rows` of very frequent `ids`, to make a later scatter-add accurate.

    A scatter-add sums the rows of an id one at a time, so its rounding error grows with
    their number. This function divides the rows of each very frequent id into groups, and
    sums each group. Each group's sum overwrites one row that has the same id, and the id's
    remaining rows become zeros, which add no rounding error.

    The result has the shape of `rows`, and the same total for each id. Rows of other ids
    are unchanged. `ids[i]` is the id of `rows[i]`, or `id_count` for padding.
    """
    if len(ids) <= MAX_BACKWARD_ADDENDS:
        return rows
    split = SplitSums(ids, id_count, MAX_BACKWARD_ADDENDS)

    def merge_rows(rows: jax.Array) -> jax.Array:
        groups = split.assign_groups()
        group_sums = scatter_add(jnp.zeros_like(rows[: split.group_count]), groups, rows)
        merged = gather_or_zero(group_sums, split.get_leader_groups())
        return jnp.where(broadcast_per_row(groups < split.group_count, rows), merged, rows)

    branch_fn = functools.partial(
        conditional.run_conditionally, split.is_needed, merge_rows
    )
    return dispatch_by_platform(Optimization.BRANCHES, branch_fn, merge_rows, rows)


def _hash_into_range(values: jax.Array, limits: jax.Array | int) -> jax.Array:
    """Hashes each of `values` to a pseudo-random integer in `[0, limits)`.

    Callers use this instead of a regular pattern such as `values % limits`, which could
    coincide with a periodic pattern in their data and bias a sample.
    """
    hashed = values.astype(jnp.uint32) * _HASH_MULTIPLIER
    hashed = (hashed ^ hashed >> 16) * _HASH_MULTIPLIER >> 16
    return (hashed * jnp.asarray(limits, jnp.uint32) >> 16).astype(jnp.int32)
