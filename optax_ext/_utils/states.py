"""Finds the states of this library's transformations inside an optimizer state.

The leaves of a state must be arrays, so strings, such as a transformation's name, are
stored as dict keys.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from optax_ext._utils import counters

State = TypeVar("State")

# `optax.value_and_grad_from_state` searches the entire state for the keys "grad" and
# "value", so a transformation with one of these names is stored under another key.
ESCAPED_NAMES = {"grad": "grad_", "value": "value_"}
_UNESCAPED_NAMES = {key: name for name, key in ESCAPED_NAMES.items()}
RESERVED_NAMES = ("count", "learning_rate", "hyperparams", *_UNESCAPED_NAMES)

MIGRATION_HINT = "To resume from it, call optax_ext.migrate_state(saved, tx.init(params))."


def get_name_from_key(key: str) -> str:
    """Returns the name of the transformation whose state is stored under `key`."""
    return _UNESCAPED_NAMES.get(key, key)


def replace_empty_with_leaf(entries: dict[str, Any]) -> Any:
    """Returns `entries`, a dict keyed by parameter paths, or a scalar if it is empty.

    `optax.tree.map_params` calls an optimizer's `init` on a tree without leaves, in which
    case `entries` is empty. It requires the result to be a pytree prefix of the real state.
    A scalar is a valid prefix of any dict, but `{}` is not.
    """
    return entries or counters.create_counter()


def find_nodes(tree: Any, predicate: Callable[[Any], bool]) -> Iterator[tuple[tuple, Any]]:
    """Yields the path and value of each named tuple that satisfies `predicate`.

    Matches that are nested inside another match are included.
    """
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=predicate):
        if predicate(node):
            yield path, node
            for subpath, inner in find_nodes(node._asdict(), predicate):
                yield path + subpath, inner


def get_name_from_path(path: tuple) -> str:
    """Returns the name of the transformation whose state is at the key path `path`."""
    return get_name_from_key(jax.tree_util.keystr(path[-1:], simple=True))


def find_named_states(
    opt_state: Any, state_types: Any, unique_name: str | None = None
) -> dict[str, Any]:
    """Returns `{name: state}` for every instance of `state_types` in `opt_state`.

    Raises:
        ValueError: If two states have the same name. If `unique_name` is given, only
            duplicates of that name are an error.
    """
    found = {}
    for path, state in find_nodes(opt_state, lambda node: isinstance(node, state_types)):
        name = get_name_from_path(path)
        if name in found and unique_name in (None, name):
            raise ValueError(
                f"Two transformations are named {name!r}. "
                "Give each its own name with the name= argument."
            )
        found[name] = unwrap_variables(state)
    return found


def find_state(
    opt_state: Any, state_type: type[State], factory_name: str, name: str | None
) -> State:
    """Returns the instance of `state_type` in `opt_state` that is stored under `name`.

    If `name` is None, there must be exactly one instance. `factory_name` is used in error
    messages, and names the public function that creates the transformation.
    """
    found = find_named_states(opt_state, state_type, name)
    if not found:
        raise ValueError(
            f"Found no state of {factory_name} in this {type(opt_state).__name__}. "
            f"Pass the whole state of an optimizer that includes {factory_name}, or its "
            "nnx.Optimizer."
        )
    if name is None and len(found) == 1:
        (name,) = found
    if name not in found:
        raise ValueError(
            f"name must be one of {list(found)} to select a state of {factory_name}, "
            f"got {name!r}."
        )
    return found[name]


def unwrap_variables(tree: Any) -> Any:
    """Replaces each `nnx.Variable` in `tree` by the array that it wraps."""
    return jax.tree.map(
        lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable
    )


def is_variable(node: Any) -> bool:
    """Returns whether `node` is an `nnx.Variable`, without importing Flax."""
    return hasattr(node, "get_value")


@jax.jit
def copy_tree(tree: State) -> State:
    """Copies every leaf to a new buffer, which stays valid when `tree` is donated."""
    return jax.tree.map(jnp.copy, tree)


def remove_weak_types(state: Any) -> Any:
    """Converts each leaf to a strongly typed array, so a step cannot change its dtype."""
    arrays = jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), state
    )
    return jax.tree.map(lambda x: cast_strongly(x.dtype, x), arrays)


def cast_strongly(dtype: jnp.dtype, leaf: Any) -> jax.Array:
    """Returns `leaf` as an array of `dtype` that is not weakly typed."""
    is_strong = isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type
    return leaf if is_strong and leaf.dtype == dtype else jnp.asarray(leaf, dtype)
