"""Reads and writes selected rows of a table, at a cost independent of the table's size.

Unlike NumPy indexing, these functions never wrap negative indices. On explicit mesh axes
they supply the `out_sharding` that JAX requires for a gather or scatter.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Selects rows. For a single table, it is an array of row indices. For an array of shape
# `[tables, rows, width]`, it is the pair `(table_indices, row_indices)`.
Index = jax.Array | tuple[jax.Array, jax.Array]


def broadcast_per_row(values: jax.Array, rows: Any) -> jax.Array:
    """Appends axes of size 1 to `values` until it has as many axes as `rows`."""
    return lax.expand_dims(values, range(values.ndim, rows.ndim))


def canonicalize_indices(values: jax.Array, limit: int) -> jax.Array:
    """Converts integers to int32, replacing each one outside `[0, limit)` by `limit`."""
    values = values.astype(jnp.int32) if values.dtype.itemsize < 4 else values
    return jnp.where((values >= 0) & (values < limit), values, limit).astype(jnp.int32)


def clamp_to_int32(values: np.ndarray) -> np.ndarray:
    """Clips the integers `values` to the int32 range, and converts them to int32.

    Without clipping, values outside that range would wrap around.
    """
    source, target = np.iinfo(values.dtype), np.iinfo(np.int32)
    bounds = max(source.min, target.min), min(source.max, target.max)
    return values.clip(*bounds).astype(np.int32)


def gather_clipped(table: jax.Array, indices: Index) -> jax.Array:
    """Returns `table[indices]`, with out-of-range indices clipped to the valid range."""
    index_arrays = jax.tree.leaves(indices)
    return table.at[indices].get(
        mode="clip",
        wrap_negative_indices=False,
        out_sharding=get_explicit_sharding(table, index_arrays[0].ndim, len(index_arrays)),
    )


def gather_or_zero(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `table[indices]`, with a row of zeros for each out-of-range index."""
    if not len(table):
        return jnp.zeros((len(indices), *table.shape[1:]), table.dtype)
    return table.at[indices].get(
        mode="fill",
        fill_value=0,
        wrap_negative_indices=False,
        out_sharding=get_explicit_sharding(table, 1),
    )


def scatter_set(table: jax.Array, indices: Index, rows: jax.Array) -> jax.Array:
    """Writes `rows` to `table[indices]`. Rows with an out-of-range index are dropped."""
    return table.at[indices].set(rows.astype(table.dtype), **_get_scatter_options(table))


def scatter_add(table: jax.Array, indices: Index, rows: jax.Array) -> jax.Array:
    """Adds `rows` to `table[indices]`. Rows with an out-of-range index are dropped."""
    return table.at[indices].add(rows.astype(table.dtype), **_get_scatter_options(table))


def _get_scatter_options(table: jax.Array) -> dict[str, Any]:
    return {
        "mode": "drop",
        "wrap_negative_indices": False,
        "out_sharding": get_explicit_sharding(table),
    }


def replicate_rows(array: jax.Array) -> jax.Array:
    """Replicates the first axis of `array` if it is sharded over explicit mesh axes."""
    if not any(jax.typeof(array).sharding.spec[:1]):
        return array
    return jax.sharding.reshard(array, get_explicit_sharding(array, 1))


def get_explicit_sharding(
    table: jax.Array, index_ndim: int | None = None, indexed_axis_count: int = 1
) -> Any:
    """Returns the sharding of `table` over explicit mesh axes, or None if it has none.

    If `index_ndim` is given, the result is instead the sharding of `table[indices]`, where
    `indices` consists of `indexed_axis_count` arrays that each have `index_ndim` axes. In
    that sharding, the first `index_ndim` axes are replicated, and the remaining axes are
    sharded as in `table`.
    """
    sharding = jax.typeof(table).sharding
    if not any(sharding.spec):
        return None
    if index_ndim is None:
        return sharding
    column_spec = sharding.spec[indexed_axis_count:]
    return sharding.update(spec=jax.P(*[None] * index_ndim, *column_spec))
