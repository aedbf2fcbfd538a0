"""Gives an initial optimizer state the sharding that it has after the first step."""

import functools
from typing import Any, TypeVar

import jax

from optax_ext._utils.pytrees import is_inexact
from optax_ext._utils.validation import is_traced
from optax_ext._xla.hints import propagate_sharding

State = TypeVar("State")


def shard_like_params(params: Any, state: State) -> State:
    """Returns the initial optimizer `state`, sharded to match `params`.

    Outside `jit`, `init` creates counters on a single device, which would make the second
    training step recompile. They are therefore replicated over the mesh of `params`. Under
    `jit`, XLA would replicate zero-initialized arrays such as moments, because they depend
    on no input. Each is therefore given the sharding of its parameter.
    """
    params_on_mesh = {
        path: leaf
        for path, leaf in jax.tree.leaves_with_path(params)
        if isinstance(leaf, jax.Array) and is_inexact(leaf) and _get_mesh(leaf).size > 1
    }
    arrays = params_on_mesh.values()
    if not arrays or any(_get_mesh(array).manual_axes for array in arrays):
        return state
    if any(map(is_traced, arrays)):
        shard_leaf = functools.partial(_shard_like_matching_param, params_on_mesh)
        return jax.tree.map_with_path(shard_leaf, state)
    meshes = {getattr(array.sharding, "mesh", None) for array in arrays}
    if len(meshes) > 1 or (mesh := meshes.pop()) is None:
        return state

    def replicate_if_uncommitted(leaf: jax.Array) -> jax.Array:
        if is_traced(leaf) or leaf.committed:
            return leaf
        return jax.device_put(leaf, jax.NamedSharding(mesh, jax.P()))

    return jax.tree.map(replicate_if_uncommitted, state)


def _shard_like_matching_param(
    params: dict[tuple, jax.Array], path: tuple, leaf: jax.Array
) -> Any:
    """Returns the optimizer state `leaf` with the sharding of its parameter.

    The parameter is the item of `params` whose key is a suffix of `path`. If there is none,
    or if its shape differs, `leaf` is returned unchanged.
    """
    suffixes = (path[start:] for start in range(len(path) + 1))
    param = next((params[suffix] for suffix in suffixes if suffix in params), None)
    if param is None or param.shape != leaf.shape:
        return leaf
    if not (is_traced(param) and is_traced(leaf) and is_inexact(leaf)):
        return leaf
    leaf_sharding, param_sharding = jax.typeof(leaf).sharding, jax.typeof(param).sharding
    if not leaf_sharding.mesh.empty and leaf_sharding.spec != param_sharding.spec:
        return leaf  # The optimizer that created this leaf chose a different sharding.
    return propagate_sharding(param, leaf)


def _get_mesh(array: jax.Array) -> jax.sharding.AbstractMesh:
    return jax.typeof(array).sharding.mesh
