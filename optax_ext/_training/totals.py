"""The running totals of a loop over micro-batches.

Each result of a micro-batch has a `Total`, which creates a buffer before the loop, updates
it in each iteration, and combines the buffers of all replicas afterwards.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._rows.coalescing import TableSpec
from optax_ext._rows.uncoalesced import UncoalescedRows, concatenate_rows, is_uncoalesced
from optax_ext._utils import pytrees, shards


class Total(Protocol):
    """Combines one result, such as a gradient, over all micro-batches of a step."""

    def create_buffer(self) -> Any:
        """Returns the initial running total, before any micro-batch is added."""

    def add_result(self, buffer: Any, result: Any, group: int, index: jax.Array) -> Any:
        """Returns the running total `buffer` with one micro-batch's `result` added.

        Micro-batches of the same shape form a group. `group` is the index of that group,
        and `index` is the index of the micro-batch within it.
        """

    def reduce_replicas(self, buffer: Any, axes: shards.Axes) -> Any:
        """Returns the final total, by reducing `buffer` over the mesh axes `axes`."""


class Sum:
    """Sums the results of micro-batches, in a dtype of at least 32 bits.

    The sum is a dense array shaped like `template`. A sparse result is scatter-added to it.
    """

    def __init__(self, template: Any) -> None:
        self._template = template

    def create_buffer(self) -> jax.Array:
        return _create_zeros(self._template)

    def add_result(self, buffer: Any, result: Any, group: int, index: jax.Array) -> Any:
        # Do not use `result` anywhere except in this addition, not even to check it for
        # NaN. XLA can then fuse the addition into the matrix product that computes a
        # gradient. It can also move the gradient's all-reduce out of the loop over
        # micro-batches.
        if is_uncoalesced(result):
            return result.add_to(buffer)
        return buffer + result.astype(buffer.dtype)

    def reduce_replicas(self, buffer: Any, axes: shards.Axes) -> Any:
        return lax.psum(buffer, axes)


class Extreme:
    """The element-wise "max" or "min" of arrays like `template`."""

    def __init__(self, template: Any, reduction: str) -> None:
        self._template, self._is_max = template, reduction == "max"

    def create_buffer(self) -> jax.Array:
        dtype = self._template.dtype
        bounds: Any = (-jnp.inf, jnp.inf) if pytrees.is_inexact(self._template) else (0, 1)
        if jnp.issubdtype(dtype, jnp.integer):
            bounds = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return jnp.full_like(self._template, jnp.array(bounds[not self._is_max], dtype))

    def add_result(self, buffer: Any, result: Any, group: int, index: jax.Array) -> Any:
        return (jnp.maximum if self._is_max else jnp.minimum)(buffer, result)

    def reduce_replicas(self, buffer: Any, axes: shards.Axes) -> Any:
        # The buffers are gathered and reduced locally, because `lax.pmax` and `lax.pmin` do
        # not propagate NaN on every platform.
        gathered = gather_replicas(buffer[None], axes)
        return gathered.max(axis=0) if self._is_max else gathered.min(axis=0)


class Stack:
    """Stores the result of each of this replica's micro-batches, without reducing them.

    Micro-batches of the same shape form a group, and each group has one array of stacked
    results. `templates[i]` gives the shape and dtype of one result in group `i`, and
    `capacities[i]` is the number of micro-batches in that group.
    """

    def __init__(self, templates: Sequence[Any], capacities: Sequence[int]) -> None:
        self._templates, self._capacities = templates, capacities

    def create_buffer(self) -> list[Any]:
        def create_stack(template: Any, capacity: int) -> Any:
            entry = self._create_entry(template)
            return jax.tree.map(lambda x: lax.broadcast(x, [capacity]), entry)

        return list(map(create_stack, self._templates, self._capacities))

    def add_result(self, buffer: Any, result: Any, group: int, index: jax.Array) -> Any:
        stack = jax.tree.map(lambda x, new: x.at[index].set(new), buffer[group], result)
        return [*buffer[:group], stack, *buffer[group + 1 :]]

    def reduce_replicas(self, buffer: Any, axes: shards.Axes) -> Any:
        return buffer

    def _create_entry(self, template: Any) -> Any:
        """Returns the initial value of one micro-batch's result: zeros like `template`.

        A micro-batch that is not run keeps this value.
        """
        return jnp.zeros_like(template)


class _SparseStack(Stack):
    """Stores each micro-batch's sparse gradient of an embedding table.

    The gradients are concatenated after the loop. `row_count` is the number of table rows.
    """

    def __init__(
        self, templates: Sequence[Any], capacities: Sequence[int], row_count: int
    ) -> None:
        super().__init__(templates, capacities)
        self._row_count = row_count

    def reduce_replicas(self, buffer: Any, axes: shards.Axes) -> Any:
        return concatenate_rows([gather_replicas(x, axes).flatten_stack() for x in buffer])

    def _create_entry(self, template: Any) -> Any:
        zeros = jax.tree.map(_create_zeros, template)
        # The index `self._row_count` is out of range, so it marks every row as unused.
        return zeros._replace(indices=zeros.indices + self._row_count)


class _TableSum(Sum):
    """Sums the sparse gradients of an embedding table in a dense array.

    This is used when storing every micro-batch's gradient rows would take more memory.
    """

    def __init__(self, table: jax.Array, index_ndim: int) -> None:
        super().__init__(table)
        self._index_ndim = index_ndim

    def reduce_replicas(self, buffer: Any, axes: shards.Axes) -> Any:
        return UncoalescedRows.from_dense(lax.psum(buffer, axes), self._index_ndim)


def choose_gradient_total(
    param: jax.Array, templates: Sequence[Any], capacities: Sequence[int], sparse: bool
) -> Total:
    """Returns the `Total` that sums the gradient of `param` over micro-batches.

    Micro-batches of the same shape form a group. For each group, `templates` has the shape
    and dtype of one gradient, and `capacities` has the number of micro-batches. The result
    is sparse only if `sparse` is true and all `templates` are sparse.
    """
    dense_templates = [x for x in templates if not is_uncoalesced(x)]
    if dense_templates or not sparse:
        return Sum(dense_templates[0] if dense_templates else param)
    row_count = templates[0].count_rows(param.shape)
    stored_count = sum(x.rows.size * n for x, n in zip(templates, capacities, strict=True))
    if any(x.indices is None for x in templates) or TableSpec.from_array(
        param
    ).is_filled_by(stored_count, row_count):
        return _TableSum(param, templates[0].get_index_ndim(param.shape))
    return _SparseStack(templates, capacities, row_count)


def divide_total(total: Any, divisor: jax.Array) -> Any:
    """Divides a dense or sparse floating-point `total` by a scalar."""
    if is_uncoalesced(total):
        values = divide_total(total.rows.values, divisor)
        return total._replace(rows=total.rows._replace(values=values))
    # Multiplying by `1 / divisor` instead would make XLA store a copy of `total` on a CPU.
    return total / divisor.astype(total.dtype)


def gather_replicas(tree: Any, axes: shards.Axes) -> Any:
    """Concatenates the leaves of all replicas along their first axis."""
    if not axes:
        return tree
    tree = jax.tree.map(lambda x: shards.cast_varying_over(x, axes), tree)
    return lax.all_gather(tree, axes, tiled=True, to="invarying")


def _create_zeros(template: Any) -> jax.Array:
    """Returns zeros shaped like `template`, in a type of at least 32 bits."""
    dtype = template.dtype
    if pytrees.is_inexact(template):
        return jnp.zeros_like(template, pytrees.get_compute_dtype(dtype))
    return jnp.zeros_like(template, dtype if dtype.itemsize >= 4 else jnp.int32)
