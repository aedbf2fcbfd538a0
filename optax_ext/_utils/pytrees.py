"""Selects, casts and names the leaves of pytrees."""

import abc
import collections
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._utils import validation


class SparseLeaf(abc.ABC):
    """A leaf that stores only some of its rows, and whose other elements are zero.

    Norms and scaling need only the stored rows, so `get_inexact_leaves` returns those.
    """

    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    @abc.abstractmethod
    def rows(self) -> jax.Array:
        """The stored rows."""

    @abc.abstractmethod
    def with_rows(self, rows: jax.Array) -> "SparseLeaf":
        """Returns this leaf with its stored rows replaced by `rows`."""

    @abc.abstractmethod
    def astype(self, dtype: Any) -> "SparseLeaf":
        """Returns this leaf with its stored rows cast to `dtype`."""


def get_stored_values(leaf: Any) -> Any:
    """Returns the stored rows of a sparse leaf, and any other leaf unchanged."""
    return leaf.rows if isinstance(leaf, SparseLeaf) else leaf


def is_inexact(leaf: Any) -> bool:
    """Returns whether `leaf` has a real or complex floating-point type."""
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def is_low_precision(leaf: Any) -> bool:
    """Returns whether `leaf` has a floating-point type of fewer than 32 bits."""
    return is_inexact(leaf) and hasattr(leaf, "dtype") and leaf.dtype.itemsize < 4


def get_inexact_leaves(tree: Any) -> list[Any]:
    """Returns the real and complex floating-point leaves of `tree`.

    A sparse leaf is represented by the array of its stored rows.
    """
    return [get_stored_values(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def replace_inexact_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """Returns `tree` with its floating-point leaves replaced, in order, by `leaves`.

    For a sparse leaf, the new array replaces only the stored rows.
    """
    new_leaves = iter(leaves)

    def replace_leaf(leaf: Any) -> Any:
        if isinstance(leaf, SparseLeaf):
            return leaf.with_rows(next(new_leaves))
        return next(new_leaves) if is_inexact(leaf) else leaf

    return jax.tree.map(replace_leaf, tree)


def replace_leaves_at(tree: Any, replacements: dict[int, Any]) -> Any:
    """Returns `tree` with leaf number `i` replaced by `replacements[i]`, for each key."""
    leaves, structure = jax.tree.flatten(tree)
    new_leaves = [replacements.get(index, leaf) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, new_leaves)


def has_same_shapes(*trees: Any) -> bool:
    """Returns whether all `trees` have the same structure and the same leaf shapes.

    The trees are flattened first, so their node classes do not have to define `==`.
    """
    first, *others = (jax.tree.flatten(jax.tree.map(np.shape, tree)) for tree in trees)
    return all(other == first for other in others)


def promote_dtypes(*dtypes: Any) -> np.dtype:
    """Returns the common type of `dtypes`, even under strict dtype promotion."""
    if len(set(dtypes)) > 1:
        # JAX does not promote 8-bit floats, but bfloat16 can represent all of them.
        dtypes = tuple(jnp.bfloat16 if _is_float8(x) else x for x in dtypes)
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def _is_float8(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1


def get_compute_dtype(dtype: Any) -> np.dtype:
    """Returns the dtype for sums: float32 if `dtype` is narrower, and else `dtype`."""
    return np.dtype(np.float32 if jnp.dtype(dtype).itemsize < 4 else dtype)


def upcast_array(leaf: jax.Array) -> jax.Array:
    """Casts `leaf` to float32 if its dtype is narrower."""
    return leaf.astype(get_compute_dtype(leaf.dtype))


def upcast_tree(tree: Any) -> Any:
    """Casts every floating-point leaf of fewer than 32 bits to float32."""
    return jax.tree.map(lambda x: x.astype(np.float32) if is_low_precision(x) else x, tree)


def get_update_dtypes(grads: Any, params: Any) -> list[np.dtype]:
    """Returns the dtype to use for the update of each floating-point leaf of `grads`.

    It is the promoted dtype of the gradient and its parameter, because a float16 gradient
    can underflow when it is multiplied by a learning rate. If `params` is None, the
    parameter's dtype is unknown, so a dtype with at least the range of float32 is returned.
    """
    grad_dtypes = [jnp.result_type(leaf) for leaf in get_inexact_leaves(grads)]
    if params is None:
        return [x if x == jnp.bfloat16 else get_compute_dtype(x) for x in grad_dtypes]
    if len({*grad_dtypes, *map(jnp.result_type, get_inexact_leaves(params))}) <= 1:
        return grad_dtypes
    param_dtypes = {path: jnp.result_type(x) for path, x in get_inexact_items(params)}
    return [
        promote_dtypes(dtype, param_dtypes.get(path, dtype))
        for dtype, (path, _) in zip(grad_dtypes, get_inexact_items(grads), strict=True)
    ]


def cast_to_update_dtypes(grads: Any, params: Any) -> Any:
    """Casts the floating-point leaves of `grads` to the results of `get_update_dtypes`."""
    dtypes = iter(get_update_dtypes(grads, params))

    def cast_leaf(leaf: Any, dtype: np.dtype) -> Any:
        if isinstance(leaf, SparseLeaf):
            return leaf.astype(dtype)
        return leaf if jnp.result_type(leaf) == dtype else jnp.asarray(leaf, dtype)

    return jax.tree.map(lambda x: cast_leaf(x, next(dtypes)) if is_inexact(x) else x, grads)


def get_real_dtype(leaves: Iterable[Any]) -> np.dtype:
    """Returns float64 if any of `leaves` has double precision, and otherwise float32."""
    dtypes = {get_compute_dtype(jnp.result_type(leaf)) for leaf in leaves}
    return np.dtype(jnp.finfo(promote_dtypes(np.float32, *dtypes)).dtype)


def get_leaf_paths(tree: Any) -> list[str]:
    """Returns a path such as `blocks/0/kernel` for each leaf of `tree`.

    Flax wraps an array in a variable whose only child is `.value`. That last key is left
    out, because `nnx.Optimizer` passes variables to `init` but plain arrays to `update`.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    child_counts = collections.Counter(path[:-1] for path in paths)
    value_key = (jax.tree_util.GetAttrKey("value"),)
    return [
        jax.tree_util.keystr(
            path[:-1] if path[-1:] == value_key and child_counts[path[:-1]] == 1 else path,
            simple=True,
            separator="/",
        )
        for path in paths
    ]


def get_inexact_items(tree: Any) -> list[tuple[str, Any]]:
    """Returns a `(path, leaf)` pair for each result of `get_inexact_leaves`."""
    pairs = zip(get_leaf_paths(tree), jax.tree.leaves(tree), strict=True)
    return [(path, get_stored_values(leaf)) for path, leaf in pairs if is_inexact(leaf)]


def broadcast_prefix(name: str, prefix: Any, tree: Any) -> list[tuple[str, Any]]:
    """Returns `(path, value)` for each leaf of `tree`, with values taken from `prefix`.

    `value` is the leaf of `prefix` at `path` or at its nearest ancestor. Matching by path
    lets the same `prefix` apply to a tree of Flax variables and to the equivalent tree of
    plain arrays. `name` is the argument name to use in error messages.
    """
    values = dict(zip(get_leaf_paths(prefix), jax.tree.leaves(prefix), strict=True))
    items = []
    for path in get_leaf_paths(tree):
        ancestor = path
        while ancestor and ancestor not in values:
            ancestor = ancestor.rpartition("/")[0]
        if ancestor not in values:
            raise ValueError(
                f"{name} has no entry for {path!r}; it has {list(values)[:5]}."
            )
        items.append((path, values[ancestor]))
    return items


def broadcast_mask(name: str, mask: Any, tree: Any, default: bool = False) -> list[bool]:
    """Expands `mask` to a list with one boolean for each leaf of `tree`.

    `mask` is a pytree prefix of booleans, or a function that takes `tree` and returns such
    a prefix. If `mask` is None, every leaf gets `default`.
    """
    leaf_count = len(jax.tree.leaves(tree))
    if mask is None or not leaf_count:
        return [default] * leaf_count
    items = broadcast_prefix(name, mask(tree) if callable(mask) else mask, tree)
    return [validation.check_bool(f"{name} at {path!r}", flag) for path, flag in items]


def get_layer_axes(stacked: Any, tree: Any) -> list[int | None]:
    """Returns each leaf's layer axis, or None for a leaf of `tree` that has none.

    A leaf has a layer axis if it holds several model layers in one array. `stacked`
    specifies these axes as a pytree prefix of `tree`, whose leaves are False (no axis),
    True (axis 0) or an integer axis. It may also be a function that takes `tree` and
    returns such a prefix, or None if no leaf has a layer axis.
    """
    leaves = jax.tree.leaves(tree)
    if stacked is None or not leaves:
        return [None] * len(leaves)

    def resolve_axis(path: str, value: Any, leaf: Any) -> int | None:
        if isinstance(value, bool | np.bool_):
            if not value:
                return None
            value = 0
        axis = validation.check_integer(f"stacked at {path!r}", value, static=True)
        if not -np.ndim(leaf) <= axis < np.ndim(leaf):
            raise ValueError(
                f"stacked selects axis {axis} of {path!r}, which has shape "
                f"{np.shape(leaf)}. Pass False for a leaf that has no layer axis."
            )
        return axis % np.ndim(leaf)

    items = broadcast_prefix(
        "stacked", stacked(tree) if callable(stacked) else stacked, tree
    )
    return [
        resolve_axis(path, value, leaf) if is_inexact(leaf) else None
        for (path, value), leaf in zip(items, leaves, strict=True)
    ]
