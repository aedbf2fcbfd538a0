"""The CUDA implementation of `BatchedLeaves`, which compiles faster for many leaves.

`BatchedLeaves` concatenates arrays, with one operand for each leaf of a model. XLA's GPU
compiler would fuse such a concatenation with adjacent operations and duplicate it in
several kernels, which takes most of the compile time of an optimizer step. Optimization
barriers around every concatenation in this module prevent that fusion.

The compiler also reduces each large array in two kernels: the first reduces chunks, and the
second combines the results of the chunks. `reduce_in_chunks` shares the second kernel
between arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._utils import shards
from optax_ext._xla.hints import add_barrier

# A tree needs at least this many leaves to use this module. With fewer, plain reductions
# compile quickly and need fewer kernels.
MIN_LEAF_COUNT = 16
# XLA splits a concatenation with more operands than this into several kernels.
_MAX_KERNEL_OPERANDS = 128
# A large array is reduced in equal chunks. These constants limit the number of chunks and
# the elements per chunk. The resulting number is close to what XLA would choose, and is
# enough to use the whole GPU.
_MIN_CHUNK_COUNT, _MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 1024, 512, 4096
# Arrays are reduced in chunks only if at least this many have the same chunk count. With
# fewer, concatenating the results of the chunks adds more kernels than it saves.
_MIN_ARRAY_COUNT = 24


@jax.jit
def stack_leaves(leaves: list[jax.Array]) -> jax.Array:
    """Returns `jnp.stack(leaves)`."""
    operands = add_barrier([lax.expand_dims(leaf, (0,)) for leaf in leaves])
    return add_barrier(lax.concatenate(operands, 0))


@jax.jit
def concatenate_columns(columns: list[list[jax.Array]]) -> list[jax.Array]:
    """Returns `[jnp.concatenate(column) for column in columns]`, using few GPU kernels.

    Each column is a list of vectors, and the vectors' shapes must be the same in every
    column. To save kernel launches, several columns of one dtype are concatenated in a
    single operation, and the result is split again. Each operation processes only whole
    columns, so most operations are identical and share one compiled kernel.
    """
    columns_per_kernel = max(_MAX_KERNEL_OPERANDS // len(columns[0]), 1)
    vectors: dict[int, jax.Array] = {}
    for dtype in dict.fromkeys(column[0].dtype for column in columns):
        same_dtype = [i for i, column in enumerate(columns) if column[0].dtype == dtype]
        for start in range(0, len(same_dtype), columns_per_kernel):
            indices = same_dtype[start : start + columns_per_kernel]
            operands = add_barrier([vector for i in indices for vector in columns[i]])
            parts = jnp.split(add_barrier(lax.concatenate(operands, 0)), len(indices))
            vectors.update(zip(indices, parts, strict=True))
    return [vectors[index] for index in range(len(columns))]


def group_by_chunk_count(arrays: dict[int, jax.Array]) -> dict[int, list[int]]:
    """Returns `{chunk_count: keys}` for the `arrays` that are worth reducing in chunks.

    An array qualifies if it is not sharded and divides into `chunk_count` equal chunks of a
    suitable size. A chunk count with fewer than `_MIN_ARRAY_COUNT` arrays is omitted.
    """
    groups: dict[int, list[int]] = {}
    for key, array in arrays.items():
        chunk_count = _MIN_CHUNK_COUNT
        while array.size > chunk_count * _MAX_CHUNK_SIZE:
            chunk_count *= 2
        chunk_size, remainder = divmod(array.size, chunk_count)
        # Reshaping a sharded array could move its elements between devices.
        is_local = not shards.is_possibly_partitioned(array)
        if is_local and chunk_size >= _MIN_CHUNK_SIZE and not remainder:
            groups.setdefault(chunk_count, []).append(key)
    return {count: keys for count, keys in groups.items() if len(keys) >= _MIN_ARRAY_COUNT}


def reduce_in_chunks(
    reduce_fn: Callable[..., list[jax.Array]],
    calls: list[tuple[jax.Array, ...]],
    chunk_count: int,
    combine_fns: Sequence[Callable[..., Any]] | None,
) -> list[jax.Array]:
    """Reduces each array in `calls` over all of its axes, one chunk at a time.

    Returns one vector for each output of `reduce_fn`. Element `i` of a vector is the result
    for the array in `calls[i]`.

    Args:
        reduce_fn: Takes `(array, axes, *scalars)`, and returns a list of reductions of
            `array` over `axes`.
        calls: One tuple `(array, *scalars)` for each array. The scalars are passed to
            `reduce_fn` as additional arguments.
        chunk_count: The number of equal chunks into which each array is divided.
        combine_fns: One function, such as `lax.reduce_max`, for each output of `reduce_fn`.
            It combines the per-chunk values into one value. If None, the values are summed.
    """
    results = [
        reduce_fn(
            lax.reshape(array, (chunk_count, array.size // chunk_count)),
            (1,),
            *(lax.expand_dims(scalar, (0,)) for scalar in scalars),
        )
        for array, *scalars in calls
    ]
    # `concatenate_columns` is called separately for each output of `reduce_fn`. Outputs of
    # the same dtype then produce identical operations, which share a compiled kernel.
    vectors = [concatenate_columns([list(x)])[0] for x in zip(*results, strict=True)]
    combine_fns = combine_fns or [lax.reduce_sum] * len(vectors)
    return [
        combine_fn(vector.reshape(len(calls), chunk_count), (1,))
        for combine_fn, vector in zip(combine_fns, vectors, strict=True)
    ]
