"""Passes the batch size from `accumulate` to the clipping and skipping rules inside it.

The size is written into the rule's state, because not every optimizer between `accumulate`
and the rule forwards extra arguments.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_ext._utils import shards


class BatchSize(NamedTuple):
    """The size of the batch from which the next gradient is computed.

    `accumulate` sets both fields. Without `accumulate`, both are 1.

    Attributes:
        batch_weight: The total weight of the batch, such as its number of tokens.
        batch_scale: The ratio of the gradient to the batch's mean gradient. It is 1 for
            `reduction="mean"`, and `batch_weight` for `reduction="sum"`.
    """

    batch_weight: jax.Array
    batch_scale: jax.Array


def set_batch_size(opt_state: Any, size: BatchSize) -> Any:
    """Returns `opt_state` with every `BatchSize` in it set to `size`."""

    def cast_like(old: jax.Array, new: jax.Array) -> jax.Array:
        new = jnp.broadcast_to(new, old.shape).astype(old.dtype)
        return shards.cast_varying_like(new, old)

    def is_batch_size(node: Any) -> bool:
        return isinstance(node, BatchSize)

    return jax.tree.map(
        lambda node: jax.tree.map(cast_like, node, size) if is_batch_size(node) else node,
        opt_state,
        is_leaf=is_batch_size,
    )
