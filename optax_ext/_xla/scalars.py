"""Makes a GPU write all scalars of a state in two kernels, instead of one kernel each."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._utils import shards
from optax_ext._xla.hints import add_barrier
from optax_ext._xla.platforms import Optimization, dispatch_by_platform

Tree = TypeVar("Tree")


@jax.jit
def pack_scalar_writes(new: Tree, old: Tree) -> Tree:
    """Returns `new` unchanged, but makes a GPU write its scalars with fewer kernels.

    `new` and `old` are the same part of an optimizer state, after and before an update.

    On a GPU, the scalars of `new` are packed into one vector and unpacked again, because
    XLA merges kernels that read the same vector, but not those that read the same scalar.

    The scalars of `old` are packed too, so that `jit` does not remove them as unused
    arguments. If they were removed, the donated buffers that follow them would be paired
    with the wrong outputs, and XLA would copy all of those buffers.
    """
    return dispatch_by_platform(
        Optimization.PACKED_SCALARS, _pack_and_unpack, lambda new, _: new, new, old
    )


@jax.custom_jvp
def _pack_and_unpack(new: Any, old: Any) -> Any:
    leaves, structure = jax.tree.flatten(new)
    indices = [index for index, leaf in enumerate(leaves) if _is_packable(leaf)]
    packed = [
        *(leaves[index] for index in indices),
        *filter(_is_packable, jax.tree.leaves(old)),
    ]
    if not indices:
        return new
    # XLA does not merge kernels that only slice, so the bits are inverted before packing
    # and inverted again after slicing. Unlike `jnp.stack`, `lax.concatenate` keeps the
    # sharding of an axis that `vmap` adds.
    inverted = add_barrier(lax.concatenate([~_to_uint32(leaf)[None] for leaf in packed], 0))
    for position, index in enumerate(indices):
        word, dtype = ~inverted[position], leaves[index].dtype
        leaves[index] = word != 0 if dtype == jnp.bool_ else word.view(dtype)
    return jax.tree.unflatten(structure, leaves)


_pack_and_unpack.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def _is_packable(leaf: jax.Array) -> bool:
    fits_32_bits = leaf.dtype in (bool, jnp.float32, jnp.int32, jnp.uint32)
    return fits_32_bits and not leaf.ndim and not shards.get_varying_axes(leaf)


def _to_uint32(leaf: jax.Array) -> jax.Array:
    if leaf.dtype == jnp.bool_:
        return leaf.astype(jnp.uint32)
    return lax.bitcast_convert_type(leaf, jnp.uint32)
