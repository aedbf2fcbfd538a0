"""Sorts padded examples by length, and trims them to a few static lengths."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._training.micro_batches import DeferredSplit, Group, Layout
from optax_ext._training.padded_batch import PaddedBatch, replicate_array
from optax_ext._utils import validation

# Examples are sorted into buckets by length. Examples that do not fill a whole micro-batch
# move to the next longer bucket, where they need more padding. Smaller micro-batches leave
# fewer such examples, so a micro-batch holds at most this fraction of all examples. The
# limit is never below the micro-batch size of the longest bucket.
_MAX_BATCH_FRACTION = 1 / 8


def split_by_length(
    batch: Any,
    mask: Any,
    *,
    max_tokens: int,
    bucket_lengths: Sequence[int] | None = None,
    sequence_axis: Any = 1,
) -> "BucketedBatch":
    """Splits a padded batch into micro-batches that omit most of the trailing padding.

    Examples are sorted by length, and each is trimmed to one of `bucket_lengths` that is
    long enough for its tokens. `accumulated_value_and_grad` then returns the same value and
    gradient as for the padded batch, provided that the model's results do not depend on
    trailing padding. Call `split_by_length` inside `jit`. The model is compiled once for
    each bucket length, and new example lengths cause no recompilation.

    Args:
        batch: A tree of arrays whose leading axis indexes the examples.
        mask: Shape `[examples, length]`, true at every token that the model reads, the
            prompt included. An example ends at its last true position.
        max_tokens: The maximum number of tokens in one micro-batch, including padding,
            summed over all replicas.
        bucket_lengths: The lengths to trim to. The padded length is always one of them.
            The default is 1/8, 1/4, 1/2 and all of the padded length.
        sequence_axis: The axis to trim, or a pytree prefix of `batch` with None for leaves
            that are not sequences. A leaf with only one axis is never trimmed.

    Returns:
        The `micro_batches` argument of `accumulated_value_and_grad`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> def loss(scale, tokens):
        ...     return jnp.mean(scale * tokens, where=tokens > 0)
        >>> tokens = jnp.array([[3, 0, 0, 0], [1, 2, 3, 4], [5, 0, 0, 0]])
        >>> value_and_grad = ox.accumulated_value_and_grad(loss, weight=jnp.count_nonzero)
        >>> micro_batches = ox.split_by_length(tokens, tokens > 0, max_tokens=4)
        >>> print(*value_and_grad(2.0, micro_batches))
        6.0 3.0
    """
    padded = PaddedBatch.from_arguments(batch, mask, max_tokens, sequence_axis)
    length = padded.mask.shape[1]
    if bucket_lengths is None:
        bucket_lengths = [math.ceil(length / divisor) for divisor in (8, 4, 2)]
    if not hasattr(bucket_lengths, "__iter__"):
        raise ValueError(f"bucket_lengths must be a sequence, got {bucket_lengths!r}.")
    lengths = {
        min(validation.check_integer("bucket_lengths", x, at_least=1, static=True), length)
        for x in bucket_lengths
    }
    return BucketedBatch(padded, tuple(sorted({*lengths, length})))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BucketedBatch(DeferredSplit):
    """The result of `split_by_length`. `bucket_lengths` is in ascending order."""

    padded: PaddedBatch
    bucket_lengths: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def create_layout(self, replica_count: int) -> Layout:
        padded, row_counts = self.padded, self._choose_row_counts(replica_count)
        indices, counts, slots = _assign_buckets(
            replicate_array(padded.mask), self.bucket_lengths, row_counts
        )
        leaves, structure = jax.tree.flatten(jax.tree.map(replicate_array, padded.batch))

        def create_group(length: int, examples: jax.Array, count: jax.Array) -> Group:
            trimmed = [
                leaf if axis is None else lax.slice_in_dim(leaf, 0, length, axis=axis)
                for leaf, axis in zip(leaves, padded.sequence_axes, strict=True)
            ]
            stacks = [padded.shard_stack(x.at[examples].get(mode="clip")) for x in trimmed]
            return Group((jax.tree.unflatten(structure, stacks),), count)

        def merge_outputs(stacks: list[jax.Array]) -> jax.Array:
            return padded.shard_examples(
                _restore_example_order(list(map(replicate_array, stacks)), slots)
            )

        groups = list(map(create_group, self.bucket_lengths, indices, counts))
        return Layout(groups, lambda: padded.batch, merge_outputs)

    def _choose_row_counts(self, replica_count: int) -> tuple[int, ...]:
        """Returns the number of examples per micro-batch for each of `bucket_lengths`.

        `base` is the micro-batch size for the longest length. It is chosen to divide the
        number of examples, and every other size is a multiple of it. So the examples that
        the shorter lengths leave over fill a whole number of micro-batches of size `base`.
        This avoids dummy examples, which would affect a mean loss or the model's state.
        """
        example_count, length = self.padded.mask.shape
        multiple = self.padded.get_row_multiple(replica_count)
        if example_count % multiple:
            raise ValueError(
                f"split_by_length gives each of the {multiple} replicas equal work, so the "
                f"number of examples must be a multiple of {multiple}, got {example_count}."
            )
        most_rows = min(self.padded.max_tokens // length, example_count)
        candidates = range(multiple, most_rows + 1, multiple)
        base = max(rows for rows in candidates if example_count % rows == 0)
        limit = max(base, int(example_count * _MAX_BATCH_FRACTION))
        shorter = (
            min(self.padded.max_tokens // bucket_length, limit) // base * base
            for bucket_length in self.bucket_lengths[:-1]
        )
        return *shorter, base


@functools.partial(jax.jit, static_argnums=(1, 2))
def _assign_buckets(
    mask: jax.Array, bucket_lengths: tuple[int, ...], row_counts: tuple[int, ...]
) -> tuple[list[jax.Array], list[jax.Array], list[jax.Array]]:
    """Fills micro-batches with examples in order of length, from the shortest bucket up.

    A micro-batch of bucket `i` has `row_counts[i]` rows. Each row is one example of at most
    `bucket_lengths[i]` tokens.

    Returns:
        `(indices, counts, slots)`, three lists with one item for each bucket.
        `indices[i][m, r]` is the index of the example in row `r` of micro-batch `m`.
        `counts[i]` is the number of micro-batches in use. `slots[i][e]` is the index of
        example `e` in the flattened `indices[i]`, or -1 if it is in another bucket.
    """
    example_count, padded_length = mask.shape
    ends = jnp.arange(1, padded_length + 1, dtype=jnp.int32)
    lengths = jnp.where(mask, ends[None], 0).max(axis=1)
    order = jnp.argsort(lengths).astype(jnp.int32)
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(example_count, dtype=jnp.int32))
    indices, counts, slots, start = [], [], [], jnp.int32(0)
    for length, row_count in zip(bucket_lengths, row_counts, strict=True):
        count = (jnp.sum(lengths <= length, dtype=jnp.int32) - start) // row_count
        rows = start + jnp.arange(example_count // row_count * row_count, dtype=jnp.int32)
        end = start + count * row_count
        indices.append(order.at[rows.reshape(-1, row_count)].get(mode="clip"))
        counts.append(count)
        slots.append(jnp.where((start <= ranks) & (ranks < end), ranks - start, -1))
        start = end
    return indices, counts, slots


@jax.jit
def _restore_example_order(stacks: list[jax.Array], slots: list[jax.Array]) -> jax.Array:
    """Merges the model outputs of all length buckets, in the original order of examples.

    `stacks[i]` has the outputs of bucket `i`, with shape `[micro_batches, examples, ...]`.
    `slots[i]` has each example's index in those two axes when flattened, or -1 if the
    example is in another bucket. Outputs are zero-padded to the shape of the last bucket.
    """
    shape = (len(slots[0]), *stacks[-1].shape[2:])
    merged = jnp.zeros(shape, stacks[-1].dtype)
    for stack, slot in zip(stacks, slots, strict=True):
        rows = lax.collapse(stack, 0, 2).at[slot].get(mode="clip")
        rows = jnp.pad(rows, [(0, a - b) for a, b in zip(shape, rows.shape, strict=True)])
        merged = jnp.where(lax.expand_dims(slot >= 0, range(1, len(shape))), rows, merged)
    return merged
