"""Concatenates short examples into fixed-length rows, for models that take segment ids."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._rows.gather_scatter import gather_or_zero
from optax_ext._training.micro_batches import DeferredSplit, Group, Layout
from optax_ext._training.padded_batch import PaddedBatch, replicate_array

# Packing runs a sequential loop with one iteration per example. To keep that loop short, a
# batch is split into chunks of at most this many examples, which are packed in parallel.
_MAX_CHUNK_SIZE = 256


def pack_by_length(
    batch: Any, mask: Any, *, max_tokens: int, sequence_axis: Any = 1
) -> "PackedBatch":
    """Concatenates the examples of a padded batch into rows, to avoid computing padding.

    Pass the result to `accumulated_value_and_grad(loss, forward=forward)`. The model is
    then called as `forward(params, micro_batch, segment_ids, positions, *shared_args)`,
    and must return arrays of shape `[rows, length, ...]`, with one entry for each token.
    It must not let tokens with different segment ids interact.

    - `segment_ids` count from 1 in each row, and are 0 at padding.
    - `positions` restart at 0 in each example.
    - A leaf without a sequence axis gains one, as axis 1: each token has the value of its
      example.

    `loss` receives the outputs unpacked to the shape of the padded batch, with zeros at
    padding. Call `pack_by_length` inside `jit`. All micro-batches have the same shape, so
    new example lengths cause no recompilation.

    Args:
        batch: A tree of arrays whose leading axis indexes the examples.
        mask: Shape `[examples, length]`, true at every token that the model reads, the
            prompt included. Padding may be on either side or in the middle.
        max_tokens: The maximum number of tokens in one micro-batch, including padding,
            summed over all replicas.
        sequence_axis: The axis of the tokens, or a pytree prefix of `batch` with None for
            leaves that are not sequences. A leaf with only one axis is not a sequence.

    Returns:
        The `micro_batches` argument of `accumulated_value_and_grad`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> def forward(scale, tokens, segment_ids, positions):
        ...     return scale * tokens
        >>> def loss(scale, outputs, tokens):
        ...     return outputs.mean(axis=1, where=tokens > 0).mean()
        >>> tokens = jnp.array([[0, 0, 4], [1, 3, 0]])
        >>> value_and_grad = ox.accumulated_value_and_grad(loss, forward=forward)
        >>> print(*value_and_grad(2.0, ox.pack_by_length(tokens, tokens > 0, max_tokens=3)))
        6.0 3.0
    """
    return PackedBatch(PaddedBatch.from_arguments(batch, mask, max_tokens, sequence_axis))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedBatch(DeferredSplit):
    """The result of `pack_by_length`."""

    padded: PaddedBatch

    def create_layout(self, replica_count: int) -> Layout:
        padded = self.padded
        example_count, length = padded.mask.shape
        multiple = padded.get_row_multiple(replica_count)
        row_count = multiple * min(
            padded.max_tokens // length // multiple, math.ceil(example_count / multiple)
        )
        plan = _plan_packing(replicate_array(padded.mask), row_count)
        leaves, structure = jax.tree.flatten(jax.tree.map(replicate_array, padded.batch))
        stacks = [
            _pack_leaf(leaf, axis, plan)
            for leaf, axis in zip(leaves, padded.sequence_axes, strict=True)
        ]
        inputs = jax.tree.unflatten(structure, stacks), plan.segment_ids, plan.positions

        def merge_outputs(stacks: list[jax.Array]) -> jax.Array:
            (stack,) = stacks
            if stack.shape[2:3] != (length,):
                raise ValueError(
                    "With pack_by_length, each output of forward needs one entry for each "
                    f"token, so its second axis must have size {length}. Got shape "
                    f"{stack.shape[1:]}. Reduce over an example's tokens in loss instead."
                )
            return padded.shard_examples(_unpack_output(replicate_array(stack), plan.slots))

        group = Group(jax.tree.map(padded.shard_stack, inputs), plan.micro_batch_count)
        return Layout([group], lambda: padded.batch, merge_outputs)


class _PackingPlan(NamedTuple):
    """The mapping of tokens between the padded batch and the packed micro-batches.

    A packed array has shape `[micro_batches, rows, length]`. Each of its rows holds the
    tokens of one or more examples, concatenated.

    Attributes:
        slots: For each position of the padded batch, its index in a flattened packed
            array. The index of padding is out of range.
        sources: A packed array with each token's index in the flattened padded batch. The
            index is out of range at padding.
        segment_ids: A packed array that numbers the examples within each row, starting at
            1.
        positions: A packed array with each token's position within its example.
        micro_batch_count: The number of micro-batches that hold any token.
    """

    slots: jax.Array
    sources: jax.Array
    segment_ids: jax.Array
    positions: jax.Array
    micro_batch_count: jax.Array


@functools.partial(jax.jit, static_argnums=1)
def _plan_packing(mask: jax.Array, row_count: int) -> _PackingPlan:
    """Computes the index of each token of `mask` in the packed micro-batches.

    Each micro-batch has `row_count` rows of `mask.shape[1]` positions, and each row holds
    one or more whole examples.
    """
    example_count, length = mask.shape
    positions = jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1
    starts, segment_ids, used_rows = _assign_rows(positions[:, -1] + 1, length)
    shape = (math.ceil(example_count / row_count), row_count, length)
    slots = jnp.where(mask, starts[:, None] + positions, math.prod(shape))
    sources = jnp.full(math.prod(shape), mask.size, jnp.int32)
    indices = jnp.arange(mask.size, dtype=jnp.int32)
    sources = sources.at[slots.ravel()].set(indices, mode="drop").reshape(shape)
    return _PackingPlan(
        slots=slots,
        sources=sources,
        segment_ids=gather_or_zero(segment_ids, sources // length),
        positions=gather_or_zero(positions.ravel(), sources),
        micro_batch_count=(used_rows + row_count - 1) // row_count,
    )


def _assign_rows(lengths: jax.Array, row_length: int) -> tuple[jax.Array, ...]:
    """Packs examples of the given `lengths` into rows of `row_length` tokens.

    It uses the first-fit decreasing heuristic for bin packing. An example's segment id is
    its number within its row, starting at 1.

    Returns:
        The flat index of each example's first token, each example's segment id, and the
        number of rows in use.
    """
    chunk_count = math.ceil(len(lengths) / _MAX_CHUNK_SIZE)
    order = jnp.argsort(lengths, descending=True)
    # The examples are divided into chunks that are packed independently, one per column of
    # `chunks`. Each chunk takes every `chunk_count`-th example in order of length, so that
    # it has short examples to fill the space that its long examples leave.
    chunks = jnp.pad(lengths[order], (0, -len(lengths) % chunk_count))
    chunks = chunks.reshape(-1, chunk_count)
    fit_chunks = jax.vmap(functools.partial(_pack_first_fit, row_length=row_length), 1, -1)
    starts, segment_ids, used_rows = fit_chunks(chunks)
    starts += (jnp.cumsum(used_rows) - used_rows)[None] * row_length
    by_rank = jnp.stack([starts.ravel(), segment_ids.ravel()], axis=1)[: len(lengths)]
    by_example = jnp.zeros_like(by_rank).at[order].set(by_rank)
    return by_example[:, 0], by_example[:, 1], used_rows.sum()


def _pack_first_fit(lengths: jax.Array, row_length: int) -> tuple[jax.Array, ...]:
    """Appends each example to the first row of `row_length` tokens in which it fits.

    Returns the index of each example's first token in the flattened rows, each example's
    number within its row (starting at 1), and the number of non-empty rows.
    """
    rows = jnp.arange(len(lengths), dtype=jnp.int32)

    def add_example(carry: Any, length: jax.Array) -> Any:
        token_counts, example_counts = carry
        row = jnp.argmax(token_counts + length <= row_length).astype(jnp.int32)
        placement = row * row_length + token_counts[row], example_counts[row] + 1
        added = (rows == row).astype(jnp.int32)
        return (token_counts + added * length, example_counts + added), placement

    empty = jnp.zeros_like(lengths)
    (token_counts, _), placements = lax.scan(add_example, (empty, empty), lengths)
    return *placements, jnp.sum(token_counts > 0, dtype=jnp.int32)


@functools.partial(jax.jit, static_argnums=1)
def _pack_leaf(leaf: jax.Array, sequence_axis: int | None, plan: _PackingPlan) -> jax.Array:
    if sequence_axis is None:
        # Each token gets the value of its example. Padding gets the last example's value,
        # because zero could be invalid, for example if the model divides by this leaf.
        return leaf.at[plan.sources // plan.sources.shape[-1]].get(mode="clip")
    tokens = lax.collapse(jnp.moveaxis(leaf, sequence_axis, 1), 0, 2)
    return jnp.moveaxis(gather_or_zero(tokens, plan.sources), 2, sequence_axis + 1)


@jax.jit
def _unpack_output(stack: jax.Array, slots: jax.Array) -> jax.Array:
    return gather_or_zero(lax.collapse(stack, 0, 3), slots)
