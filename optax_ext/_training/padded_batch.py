"""Defines `PaddedBatch`, the validated input of `split_by_length` and `pack_by_length`."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._training.micro_batches import get_leading_size
from optax_ext._utils import pytrees, shards, validation
from optax_ext._xla import hints


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaddedBatch:
    """A batch, the mask of its tokens, and the token budget of a micro-batch.

    Attributes:
        batch: A tree of arrays whose leading axis indexes the examples.
        mask: Booleans of shape `[examples, length]`, which are false at padding.
        max_tokens: The maximum number of tokens in one micro-batch, including padding,
            summed over all replicas.
        sequence_axes: The sequence axis of each leaf of `batch`, or None if it has none.
    """

    batch: Any
    mask: jax.Array
    max_tokens: int = dataclasses.field(metadata={"static": True})
    sequence_axes: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_arguments(
        cls, batch: Any, mask: Any, max_tokens: int, sequence_axis: Any
    ) -> Self:
        """Validates the arguments of `split_by_length` or `pack_by_length`."""
        example_count, mask = get_leading_size("batch", batch), jnp.asarray(mask)
        if mask.ndim != 2 or len(mask) != example_count or not mask.size:
            raise ValueError(
                f"mask must have shape [examples, length], with the batch's "
                f"{example_count} examples, got shape {mask.shape}."
            )
        length = mask.shape[1]
        max_tokens = validation.check_integer("max_tokens", max_tokens, static=True)
        if max_tokens < length:
            raise ValueError(
                f"max_tokens must hold at least one example of the padded length {length}, "
                f"got {max_tokens}."
            )
        axes = _resolve_sequence_axes(batch, sequence_axis, length)
        return cls(jax.tree.map(jnp.asarray, batch), mask.astype(bool), max_tokens, axes)

    def get_row_multiple(self, replica_count: int) -> int:
        """Returns the number of devices across which each micro-batch is split.

        The number of rows (sequences) in a micro-batch must be a multiple of this number.
        """
        mesh = jax.typeof(self._get_sharded_leaf()).sharding.mesh
        explicit_count = math.prod(mesh.shape[axis] for axis in self._get_explicit_axes())
        multiple, length = math.lcm(replica_count, explicit_count), self.mask.shape[1]
        if self.max_tokens < multiple * length:
            raise ValueError(
                f"max_tokens counts the positions on all {multiple} replicas together, and "
                f"each needs room for one example of length {length}. It must be at least "
                f"{multiple * length}, got {self.max_tokens}."
            )
        return multiple

    def shard_stack(self, stack: jax.Array) -> jax.Array:
        """Shards axis 1 of `stack` over the same devices as the examples of the batch.

        `stack` has shape `[micro_batches, rows, ...]`, where a row is one sequence.
        """
        sharding = jax.typeof(stack).sharding
        if axes := self._get_explicit_axes():
            stack = jax.sharding.reshard(stack, sharding.update(spec=jax.P(None, axes)))
        is_key = jnp.issubdtype(stack.dtype, jax.dtypes.prng_key)
        if is_key or not sharding.mesh.auto_axes or sharding.mesh.size == 1:
            return stack
        # On automatic mesh axes, the sharding is unknown while tracing. The `where` below
        # changes no value, but it makes `stack` depend on `self.mask`. The compiler then
        # propagates the sharding of axis 0 of the mask to axis 1 of `stack`.
        rows = jnp.resize(self.mask[:, 0], (max(stack.shape[1], len(self.mask)),))
        never = hints.add_barrier(False) & rows[: stack.shape[1]]
        never = lax.broadcast_in_dim(never, stack.shape, [1])
        return jnp.where(never, jnp.zeros_like(stack), stack)

    def shard_examples(self, array: jax.Array) -> jax.Array:
        """Returns `array` with axis 0 sharded like axis 0 (the examples) of `self.batch`.

        Only mesh axes of type Explicit are used. Without any, `array` is returned
        unchanged.
        """
        if not (axes := self._get_explicit_axes()):
            return array
        sharding = jax.typeof(array).sharding
        return jax.sharding.reshard(array, sharding.update(spec=jax.P(axes)))

    def _get_sharded_leaf(self) -> jax.Array:
        leaves = [self.mask, *jax.tree.leaves(self.batch)]
        return next((x for x in leaves if any(jax.typeof(x).sharding.spec[:1])), self.mask)

    def _get_explicit_axes(self) -> Any:
        spec = jax.typeof(self._get_sharded_leaf()).sharding.spec
        return shards.to_axes(spec[0]) if spec else ()


def replicate_array(array: jax.Array) -> jax.Array:
    """Returns `array` replicated over the mesh, so that any device can gather from it."""
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        array = jax.sharding.reshard(array, sharding.update(spec=jax.P()))
    if sharding.mesh.auto_axes and sharding.mesh.size > 1:
        # Without the barrier, the sharding constraint would propagate backward and
        # replicate `array` for all of its other uses too.
        array = lax.with_sharding_constraint(
            hints.add_barrier(array), sharding.update(spec=jax.P())
        )
    return array


def _resolve_sequence_axes(
    batch: Any, sequence_axis: Any, length: int
) -> tuple[int | None, ...]:
    """Returns the non-negative sequence axis of each leaf of `batch`, or None."""
    prefix = jax.tree.map(
        lambda axis: "none" if axis is None else axis,
        sequence_axis,
        is_leaf=lambda axis: axis is None,
    )

    def resolve_axis(path: str, axis: Any, shape: tuple[int, ...]) -> int | None:
        if axis == "none" or len(shape) == 1:
            return None
        axis = validation.check_integer("sequence_axis", axis, static=True)
        if not 0 < abs(axis) < len(shape) or shape[axis] != length:
            raise ValueError(
                f"sequence_axis is {axis} for the leaf {path or 'batch'!r} of shape "
                f"{shape}, but it must select an axis after the first that has the mask's "
                f"length, {length}. Pass a pytree prefix of batch as sequence_axis, with "
                "None for each leaf that is not a sequence."
            )
        return axis % len(shape)

    items = pytrees.broadcast_prefix("sequence_axis", prefix, batch)
    return tuple(
        resolve_axis(path, axis, np.shape(leaf))
        for (path, axis), leaf in zip(items, jax.tree.leaves(batch), strict=True)
    )
