"""Converts `SparseRows` to and from a pytree that `jit` and loops accept."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from optax_ext._rows.coalescing import TableSpec
from optax_ext._rows.gather_scatter import gather_clipped, gather_or_zero, replicate_rows
from optax_ext._rows.sparse_rows import SparseRows, is_sparse
from optax_ext._utils import validation


def _raise_not_a_key(*args: Any) -> NoReturn:
    raise TypeError("Packed row indices are not random keys. Call unpack_sparse first.")


# Code that maps over a pytree, such as `optax.tree.add` or `optax.sgd`, would add or scale
# integer row indices as if they were gradients. PRNG key dtypes are the only dtypes that
# JAX can pass around but not compute with, so the indices are stored in this custom key
# dtype. Arithmetic on them then raises an error, whose message includes `tag`.
_OPAQUE_INDICES = define_prng_impl(
    key_shape=(1,),
    seed=_raise_not_a_key,
    split=_raise_not_a_key,
    random_bits=_raise_not_a_key,
    fold_in=_raise_not_a_key,
    name="optax_ext_packed_indices",
    tag="indices of a packed gradient: call optax_ext.unpack_sparse first",
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Holds the contents of a `SparseRows` as a pytree, which `jit` can return.

    `indices` is stored with a PRNG key dtype, so that accidental arithmetic on it raises an
    error.
    """

    indices: jax.Array
    rows: jax.Array
    table: TableSpec = dataclasses.field(metadata={"static": True})
    stacked: bool = dataclasses.field(metadata={"static": True})


def pack_sparse(tree: Any, size: int | None = None) -> Any:
    """Converts each `SparseRows` in a tree to a pytree that `jit` and `scan` accept.

    Call `unpack_sparse` before you compute with the result. Arithmetic on a packed gradient
    raises an error, because it would also change the row indices.

    Args:
        tree: Gradients or updates. Other leaves are returned unchanged.
        size: The fixed number of rows to store. Set it to carry a sum through a loop, since
            the number of stored rows otherwise grows with each addition. If a leaf has more
            than `size` distinct rows, all of its rows become NaN.

    Returns:
        A tree of arrays.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_ext as ox
        >>> gradient = ox.sparse_value_and_grad(lambda table, i: table[i].sum())
        >>> packed = jax.jit(lambda *x: ox.pack_sparse(gradient(*x)[1]))(jnp.ones(3), 1)
        >>> print(ox.unpack_sparse(packed).todense())
        [0. 1. 0.]
    """
    if size is not None:
        size = validation.check_integer("size", size, at_least=1, static=True)

    def pack_leaf(leaf: Any) -> Any:
        if not is_sparse(leaf):
            return leaf
        indices, rows = (
            (leaf.indices, leaf.rows) if size is None else _resize_rows(leaf, size)
        )
        indices = jax.random.wrap_key_data(
            indices.astype(jnp.uint32)[..., None], impl=_OPAQUE_INDICES
        )
        return PackedRows(indices, rows, leaf.table, leaf.stacked)

    return jax.tree.map(pack_leaf, tree)


def _resize_rows(leaf: SparseRows, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns exactly `size` indices and rows of `leaf`, by adding or removing padding.

    If `leaf` has more than `size` rows that are not padding, all returned rows are NaN.
    """
    indices, rows = replicate_rows(leaf.indices), replicate_rows(leaf.rows)
    is_valid = indices < leaf.height
    (positions,) = jnp.nonzero(is_valid, size=size, fill_value=len(indices))
    return (
        jnp.where(
            positions < len(indices), gather_clipped(indices, positions), leaf.height
        ),
        jnp.where(is_valid.sum() > size, jnp.nan, gather_or_zero(rows, positions)),
    )


def unpack_sparse(tree: Any) -> Any:
    """Converts the result of `pack_sparse` back to a tree with `SparseRows`.

    Args:
        tree: A result of `pack_sparse`. If `scan` or `vmap` has stacked several packed
            gradients along a leading axis, they are summed.

    Returns:
        The tree with a `SparseRows` for each packed gradient.
    """

    def unpack_leaf(leaf: Any) -> Any:
        if not _is_packed(leaf):
            return leaf
        shape, sharding = leaf.table
        indices = jax.random.key_data(leaf.indices)[..., 0].astype(jnp.int32)
        return SparseRows(
            indices, leaf.rows, shape, sharding=sharding, stacked=leaf.stacked
        )

    return jax.tree.map(unpack_leaf, tree, is_leaf=_is_packed)


def check_unpacked(name: str, grads: Any) -> None:
    """Raises `ValueError` if `grads` contains a gradient packed by `pack_sparse`.

    `name` is the name of the calling transformation, which the error message includes.
    """
    if any(map(_is_packed, jax.tree.leaves(grads, _is_packed))):
        raise ValueError(f"{name} got packed gradients. Call unpack_sparse on them first.")


def _is_packed(leaf: Any) -> bool:
    return isinstance(leaf, PackedRows)
