"""Defines `split_batch`, and the types that describe a batch split into micro-batches."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_ext._utils import pytrees, validation


class Group(NamedTuple):
    """Micro-batches of one static shape. One compiled loop runs over them.

    Attributes:
        inputs: The arguments that follow `params` in a call of the model. Each leaf has
            shape `[micro_batches, examples, ...]`.
        count: How many of the stacked micro-batches are in use. It may be traced.
    """

    inputs: tuple[Any, ...]
    count: Any

    @property
    def capacity(self) -> int:
        """The number of stacked micro-batches, used or not."""
        return len(jax.tree.leaves(self.inputs)[0])

    @property
    def row_count(self) -> int:
        """The number of examples per micro-batch, which is the size of axis 1 of `inputs`.

        It is 1 if no leaf of `inputs` has a second axis.
        """
        shapes = map(np.shape, jax.tree.leaves(self.inputs))
        return next((shape[1] for shape in shapes if len(shape) > 1), 1)


class Layout(NamedTuple):
    """How a batch is distributed over micro-batches.

    Attributes:
        groups: The micro-batches, grouped by shape.
        get_batch: Returns the whole batch, with the examples in the caller's order.
        merge_outputs: Merges the values of one model output from all micro-batches. Its
            argument has one array of shape `[micro_batches, examples, ...]` for each item
            of `groups`. It returns the array that the model would return for the whole
            batch.
        is_by_length: Whether the number of micro-batches depends on the examples' lengths.
    """

    groups: list[Group]
    get_batch: Callable[[], Any]
    merge_outputs: Callable[[list[jax.Array]], jax.Array]
    is_by_length: bool = True


class DeferredSplit(abc.ABC):
    """A batch whose micro-batches are formed once the number of replicas is known."""

    @abc.abstractmethod
    def create_layout(self, replica_count: int) -> Layout:
        """Splits the batch into micro-batches, and returns them as a `Layout`.

        The size of each micro-batch is a multiple of `replica_count`.
        """


def split_batch(batch: Any, count: int) -> Any:
    """Splits the leading axis of each leaf into `count` micro-batches.

    Micro-batch `i` takes examples `i`, `i + count` and so on. For a sharded batch, this
    interleaving moves no examples between devices, provided that `count` divides the number
    of examples per device.

    Args:
        batch: A tree of arrays whose leading axis indexes the examples.
        count: The number of micro-batches. It must divide the number of examples.

    Returns:
        The tree, with leaves of shape `[count, examples / count, ...]`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> print(ox.split_batch(jnp.arange(6), 2))
        [[0 2 4]
         [1 3 5]]
    """
    count = validation.check_integer("count", count, at_least=1, static=True)
    example_count = get_leading_size("batch", batch)
    if example_count % count:
        raise ValueError(
            f"count must divide the batch's {example_count} examples, got {count}. "
            "Pad the batch with examples of weight 0."
        )
    return optax.microbatching.reshape_batch_axis(batch, example_count // count)


def create_stacked_layout(micro_batches: Any, steps: Any) -> Layout:
    """Wraps `micro_batches`, whose leading axis indexes micro-batches, in a `Layout`.

    Only the first `steps` micro-batches are used, or all of them if `steps` is None.
    """
    capacity = get_leading_size("micro_batches", micro_batches)
    count: Any = capacity
    if steps is not None:
        count = validation.check_integer("steps", steps, at_least=0)
    if not validation.is_traced(count) and count > capacity:
        raise ValueError(f"steps is {count}, but there are only {capacity} micro-batches.")
    if validation.is_traced(count):
        count = jnp.minimum(count, capacity)
    return Layout(
        groups=[Group((micro_batches,), count)],
        get_batch=lambda: jax.tree.map(_undo_split, micro_batches),
        merge_outputs=lambda stacks: _undo_split(*stacks),
        is_by_length=False,
    )


def get_leading_size(name: str, tree: Any) -> int:
    """Returns the size of the first axis, which all leaves of `tree` must share."""
    leaves = jax.tree.leaves(tree)
    shapes = dict(zip(pytrees.get_leaf_paths(tree), map(np.shape, leaves), strict=True))
    sizes = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"All leaves of {name} need a leading axis of one size, at least 1, got shapes "
            f"{dict(list(shapes.items())[:8])}."
        )
    return sizes.pop()


def _undo_split(stack: Any) -> Any:
    """Inverts `split_batch` for one array, merging the first two axes of `stack`.

    An array with fewer than two axes has no axis of examples, and is returned unchanged.
    """
    if np.ndim(stack) < 2:
        return stack
    return lax.collapse(jnp.swapaxes(stack, 0, 1), 0, 2)
