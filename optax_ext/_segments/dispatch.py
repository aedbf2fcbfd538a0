"""Selects the implementation of a segment reduction for the platform and the sharding."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from optax_ext._rows.row_shards import get_shard_indices
from optax_ext._segments import cpu, gpu, reference
from optax_ext._segments.layout import Layout, add_padding
from optax_ext._segments.reference import ElementFn, Monoid, Operands
from optax_ext._xla.platforms import Optimization, dispatch_by_platform

# Maps each optimization to `(supports_fn, fast_fn)`. Both take the arguments of
# `reduce_entries`. `supports_fn` returns whether `fast_fn` can handle those arguments.
FAST_PATHS = {
    Optimization.BLOCK_SUMS: (cpu.supports_blocks, cpu.reduce_in_blocks),
    Optimization.CHUNKS: (cpu.supports_chunks, cpu.reduce_in_chunks),
    Optimization.FLOAT64_SUMS: (gpu.supports_float64_sum, gpu.sum_in_float64),
}


def reduce_entries(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> jax.Array:
    """Computes `reference.reduce_entries` with the fastest applicable implementation.

    Do not differentiate this function. `autodiff.py` wraps it with derivative rules.
    """
    if layout.row_axes and layout.row_indices is not None:
        return _reduce_on_each_shard(monoid, element_fn, layout, operands)
    reduce_fn: Callable[..., jax.Array]
    reduce_fn = functools.partial(reference.reduce_entries, monoid, element_fn)
    for optimization, (supports_fn, fast_fn) in FAST_PATHS.items():
        if supports_fn(monoid, element_fn, layout, operands):
            bound_fn = functools.partial(fast_fn, monoid, element_fn)
            reduce_fn = functools.partial(
                dispatch_by_platform, optimization, bound_fn, reduce_fn
            )
    return reduce_fn(layout, operands)


def _reduce_on_each_shard(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> jax.Array:
    """Computes `reduce_entries` for an embedding table whose rows are sharded.

    Each device reduces the rows in its own shard, and an all-reduce then combines the
    results. The devices therefore exchange one row for each bag instead of one row for each
    index.
    """
    axes = layout.row_axes

    def reduce_shard(
        shard_index: jax.Array, layout: Layout, operands: Operands
    ) -> jax.Array:
        assert layout.row_indices is not None
        row_count = len(operands.source)
        indices = layout.row_indices - shard_index[0] * row_count
        is_remote = (indices < 0) | (indices >= row_count)
        layout = add_padding(
            layout, is_remote | (layout.segment_ids == layout.segment_count)
        )
        layout = dataclasses.replace(layout, row_indices=indices, row_axes=())
        return monoid.all_reduce(reduce_entries(monoid, element_fn, layout, operands), axes)

    operand_specs = Operands(jax.P(axes), jax.P(), jax.P(), jax.P())  # type: ignore[arg-type]
    return jax.shard_map(
        reduce_shard,
        in_specs=(jax.P(axes), jax.P(), operand_specs),
        out_specs=jax.P(),
        axis_names=set(axes),
        check_vma=False,
    )(get_shard_indices(axes, jax.sharding.get_abstract_mesh()), layout, operands)
