"""Computes reductions, such as sums, of pytree leaves with few kernels and memory reads.

Arrays are not transposed, which would copy them. Sharded arrays are not flattened either,
which would gather their shards onto every device.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._utils import shards
from optax_ext._xla import cuda_reductions
from optax_ext._xla.hints import add_barrier
from optax_ext._xla.platforms import Optimization, dispatch_by_platform

Axes = tuple[int, ...]
CombineFn = Callable[[jax.Array, jax.Array], jax.Array]


class BatchedLeaves:
    """Reduces many arrays in few kernels, with one result for each array or layer.

    The unit that is reduced to one value is called a row. An ordinary leaf is a single row.
    A leaf that stacks several layers along an axis has one row for each layer.

    A kernel takes microseconds to launch and milliseconds to compile whatever its size, so
    small leaves of the same shape and dtype are copied into one array and reduced together.

    Args:
        leaves: At least one array.
        stacked: For each leaf, the non-negative axis that indexes its layers. True means
            axis 0, and None or False means that the leaf has no layer axis, which is the
            default.
        max_copied_size: Only leaves with at most this many elements are copied into a
            shared array.

    Attributes:
        row_counts: For each leaf, its number of layers, or 1 if it does not stack layers.
        row_sizes: The number of elements in each ordinary leaf and in each layer.
    """

    def __init__(
        self,
        leaves: Sequence[jax.Array],
        stacked: Sequence[int | None] | None = None,
        max_copied_size: int = 2**12 - 1,
    ) -> None:
        layer_axes = [
            None if axis is None or axis is False else int(axis)
            for axis in stacked or [None] * len(leaves)
        ]
        groups: dict[Any, list[int]] = {}
        row_counts = []
        for index, (leaf, axis) in enumerate(zip(leaves, layer_axes, strict=True)):
            is_copied = axis is None and _can_stack(leaf, max_copied_size)
            groups.setdefault(jax.typeof(leaf) if is_copied else index, []).append(index)
            row_counts.append(1 if axis is None else leaf.shape[axis])
        self.row_counts = np.array(row_counts)
        leaf_sizes = np.array([leaf.size for leaf in leaves])
        self.row_sizes = np.repeat(leaf_sizes // np.maximum(row_counts, 1), row_counts)

        self._arrays: list[tuple[jax.Array, Axes]] = []
        self._leaf_indices = list(groups.values())
        for indices in self._leaf_indices:
            array, row_axis = leaves[indices[0]], layer_axes[indices[0]]
            if len(indices) > 1:
                group, row_axis = [leaves[index] for index in indices], 0
                array = self._dispatch(cuda_reductions.stack_leaves, jnp.stack, group)
            reduced_axes = tuple(axis for axis in range(array.ndim) if axis != row_axis)
            self._arrays.append((array, reduced_axes))

    def map(self, array_fn: Callable[[jax.Array, Axes], Any]) -> list[Any]:
        """Returns `array_fn(array, axes)` for each array that this object holds.

        Each `array` is either one leaf or several small leaves stacked together. `axes` are
        the axes to reduce in order to get one value per leaf, or one value per layer for a
        leaf that contains several layers.
        """
        return [array_fn(array, axes) for array, axes in self._arrays]

    def concatenate_rows(self, mapped: list[jax.Array]) -> jax.Array:
        """Concatenates `mapped`, a list that `self.map` returned, into one vector.

        The vector follows the order of the leaves. It has one element for each ordinary
        leaf, and one for each layer of a leaf that stacks layers.
        """
        (vector,) = self._dispatch(
            cuda_reductions.concatenate_columns,
            _concatenate_columns,
            _transpose_results([[values] for values in mapped]),
        )
        return self._sort_rows([vector], range(len(mapped)))[0]

    def reduce(
        self,
        reduce_fn: Callable[..., list[jax.Array]],
        *mapped: list[jax.Array],
        combine_fns: Sequence[Callable[..., Any]] | None = None,
    ) -> list[jax.Array]:
        """Applies `reduce_fn` to all leaves, and returns a vector for each of its results.

        Each vector has one element for each row, in the order of the leaves. A row is a
        whole leaf, or one layer of a leaf that stacks layers.

        Args:
            reduce_fn: A function that returns a list of reductions of `array` over `axes`.
                Their dtypes must be the same for every array.
            *mapped: Additional arguments for `reduce_fn`, as lists returned by `self.map`.
                The call for array `i` is `reduce_fn(array, axes, *(x[i] for x in mapped))`.
            combine_fns: A GPU may reduce a large leaf in chunks. For each result of
                `reduce_fn`, this gives the reduction that combines the values of the
                chunks, such as `lax.reduce_max`. By default they are summed.
        """
        return self._dispatch(
            lambda: self._reduce_on_cuda(reduce_fn, mapped, combine_fns),
            lambda: self.reduce_each_array(reduce_fn, *mapped),
        )

    def reduce_each_array(
        self, reduce_fn: Callable[..., list[jax.Array]], *mapped: list[jax.Array]
    ) -> list[jax.Array]:
        """Returns the same result as `reduce`, without the CUDA-specific optimizations."""
        results = [
            reduce_fn(array, axes, *arguments)
            for (array, axes), *arguments in zip(self._arrays, *mapped, strict=True)
        ]
        vectors = _concatenate_columns(_transpose_results(results))
        return self._sort_rows(vectors, range(len(results)))

    def _dispatch(self, cuda_fn: Any, reference_fn: Any, *operands: Any) -> Any:
        """Calls `cuda_fn` on CUDA if there are many leaves, and else `reference_fn`."""
        if len(self.row_counts) < cuda_reductions.MIN_LEAF_COUNT:
            return reference_fn(*operands)
        return dispatch_by_platform(
            Optimization.BATCHED_REDUCTIONS, cuda_fn, reference_fn, *operands
        )

    def _reduce_on_cuda(
        self, reduce_fn: Any, mapped: Sequence[list[jax.Array]], combine_fns: Any
    ) -> list[jax.Array]:
        """Implements `reduce` for CUDA. Large arrays are reduced in chunks if possible."""
        arguments = [[values[i] for values in mapped] for i in range(len(self._arrays))]
        single_rows = {
            i: x for i, (x, axes) in enumerate(self._arrays) if len(axes) == x.ndim
        }
        results, array_order = [], []
        for count, indices in cuda_reductions.group_by_chunk_count(single_rows).items():
            calls = [(single_rows[index], *arguments[index]) for index in indices]
            results.append(
                cuda_reductions.reduce_in_chunks(reduce_fn, calls, count, combine_fns)
            )
            array_order += indices
        remaining = sorted(set(range(len(self._arrays))) - set(array_order))
        results += [reduce_fn(*self._arrays[i], *arguments[i]) for i in remaining]
        vectors = cuda_reductions.concatenate_columns(_transpose_results(results))
        return self._sort_rows(vectors, array_order + remaining)

    def _sort_rows(
        self, vectors: list[jax.Array], array_order: Sequence[int]
    ) -> list[jax.Array]:
        """Sorts the elements of each vector into the original order of the leaves.

        Each of `vectors` has one element per leaf or layer. It is the concatenation of the
        results for `self._arrays[i]`, for each `i` in `array_order`.
        """
        leaf_order = [leaf for index in array_order for leaf in self._leaf_indices[index]]
        leaf_of_row = np.repeat(leaf_order, self.row_counts[leaf_order])
        return _permute_vectors(vectors, np.argsort(leaf_of_row, kind="stable"))


def _can_stack(leaf: jax.Array, max_size: int) -> bool:
    # On automatic mesh axes the sharding is unknown while tracing, and stacking leaves
    # with different shardings would move them between devices.
    mesh = jax.typeof(leaf).sharding.mesh
    return leaf.size <= max_size and (mesh.size <= 1 or not mesh.auto_axes)


@jax.jit
def _transpose_results(results: list[list[jax.Array]]) -> list[list[jax.Array]]:
    """Transposes the nested list `results`, and reshapes its scalars to length 1."""
    return [
        [_replicate_vector(x) if x.ndim else lax.reshape(x, (1,)) for x in column]
        for column in zip(*results, strict=True)
    ]


def _concatenate_columns(columns: list[list[jax.Array]]) -> list[jax.Array]:
    return [lax.concatenate(column, 0) for column in columns]


@jax.jit
def _permute_vectors(vectors: list[jax.Array], order: jax.Array) -> list[jax.Array]:
    return [vector[order] for vector in vectors]


def _replicate_vector(vector: jax.Array) -> jax.Array:
    """Returns `vector`, which has one value per layer, replicated on all devices."""
    if len(vector) == 1 or not shards.is_possibly_partitioned(vector):
        return vector
    # The column sums of `diag(vector)` equal `vector`. Computing them compiles to an
    # all-reduce, and XLA merges the all-reduces of all leaves into one. Replicating
    # `vector` directly would compile to an all-gather, which XLA does not merge.
    diagonal = jnp.where(np.eye(len(vector), dtype=bool), vector[:, None], 0)
    return diagonal.sum(0, vector.dtype)


class Reduction(NamedTuple):
    """A reduction of `element_fn(array, *arguments)`, which is a sum by default.

    Attributes:
        element_fn: An element-wise function of the array.
        arguments: The arrays that `element_fn` takes after the reduced array.
        combine_fn: The associative function that combines two elements.
        identity: The identity element of `combine_fn`.
    """

    element_fn: Callable[..., jax.Array]
    arguments: tuple[Any, ...] = ()
    combine_fn: CombineFn = lax.add
    identity: Any = 0


def reduce_jointly(
    array: jax.Array,
    axes: Axes,
    float_sums: list[Reduction],
    integer_reductions: list[Reduction],
) -> list[jax.Array]:
    """Applies all the given reductions to `array` over `axes`.

    Returns the results of `float_sums`, followed by those of `integer_reductions`. An
    accelerator computes all of them in one pass over `array`, and a CPU uses several.
    """

    def reduce_together(array: jax.Array) -> list[jax.Array]:
        operands = _evaluate_operands(array, float_sums + integer_reductions)
        return reduce_in_one_pass(operands, axes)

    reduce_apart = functools.partial(
        reduce_separately,
        axes=axes,
        float_sums=float_sums,
        integer_reductions=integer_reductions,
    )
    return dispatch_by_platform(
        Optimization.SEPARATE_SUMS, reduce_apart, reduce_together, array
    )


Operand = tuple[jax.Array, CombineFn, Any]


def reduce_in_one_pass(operands: Sequence[Operand], axes: Axes) -> list[jax.Array]:
    """Reduces each `(array, combine_fn, identity)` over `axes`, all in the same loop."""
    arrays = [array for array, _, _ in operands]
    if not axes or not operands:
        return arrays
    combine_fns = [combine_fn for _, combine_fn, _ in operands]
    return lax.reduce(
        arrays,
        [np.array(identity, array.dtype) for array, _, identity in operands],
        lambda xs, ys: [fn(x, y) for fn, x, y in zip(combine_fns, xs, ys, strict=True)],
        axes,
    )


def reduce_separately(
    array: jax.Array,
    axes: Axes,
    float_sums: list[Reduction],
    integer_reductions: list[Reduction],
) -> list[jax.Array]:
    """Returns the results of `float_sums` and then of `integer_reductions`, on a CPU.

    Each floating-point sum makes its own pass over `array`, and runs at memory bandwidth.
    In a combined reduction, XLA would add floats sequentially, which is slow and
    inaccurate. The integer reductions share one pass, because XLA vectorizes a combined
    reduction of integers, whereas a separate count is 15 times slower than a sum.
    """
    # Without the barrier, XLA would store the subexpressions that the reductions have in
    # common in a temporary array.
    integer_input, sum_inputs = add_barrier(
        (array, [(array, *reduction.arguments) for reduction in float_sums])
    )
    sums = [
        reduction.element_fn(*inputs).sum(axes)
        for reduction, inputs in zip(float_sums, sum_inputs, strict=True)
    ]
    operands = _evaluate_operands(integer_input, integer_reductions)
    return sums + _reduce_in_two_stages(operands, axes)


def _evaluate_operands(array: jax.Array, reductions: list[Reduction]) -> list[Operand]:
    return [
        (element_fn(array, *arguments), combine_fn, identity)
        for element_fn, arguments, combine_fn, identity in reductions
    ]


def _reduce_in_two_stages(operands: list[Operand], axes: Axes) -> list[jax.Array]:
    """Reduces the last of `axes` first, so that a CPU can divide the work among threads."""

    def replace_arrays(arrays: list[jax.Array]) -> list[Operand]:
        return [(x, *operand[1:]) for x, operand in zip(arrays, operands, strict=True)]

    if not axes or not operands or not shards.is_possibly_partitioned(operands[0][0]):
        partials = reduce_in_one_pass(operands, axes[-1:])
        return reduce_in_one_pass(replace_arrays(partials), axes[:-1])
    # The last of `axes` may be sharded. It is split into blocks that do not cross a shard
    # boundary, so that each device can reduce its blocks without communication.
    array, axis = operands[0][0], axes[-1]
    block_count = math.gcd(array.shape[axis], jax.typeof(array).sharding.mesh.size)
    block_size = array.shape[axis] // block_count
    shape = (*array.shape[:axis], block_count, block_size, *array.shape[axis + 1 :])
    blocks = replace_arrays([jnp.reshape(x, shape) for x, _, _ in operands])
    partials = reduce_in_one_pass(blocks, (axis + 1,))
    # The operands are now reduced separately. On CPU devices, a joint reduction would need
    # all-gathers for every leaf. A single-operand reduction needs only an all-reduce, and
    # XLA merges the all-reduces of all leaves.
    return [reduce_in_one_pass([x], axes)[0] for x in replace_arrays(partials)]
