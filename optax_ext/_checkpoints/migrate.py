"""Defines `migrate_state`, which copies a saved optimizer state into a new one."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._checkpoints import pickles
from optax_ext._checkpoints.context import Migration
from optax_ext._checkpoints.indexing import flatten_state, index_state, is_placeholder
from optax_ext._checkpoints.leaves import migrate_leaves
from optax_ext._checkpoints.named_states import migrate_named_states
from optax_ext._utils import validation

OptState = TypeVar("OptState")

# Old pickles refer to classes that have been moved or renamed. Users unpickle a state
# before they call `migrate_state`, so the old names must be registered at import time.
pickles.register_legacy_classes()


def migrate_state(
    saved: Any,
    fresh: OptState,
    *,
    renamed: Mapping[str, str | None] | None = None,
    discard: Collection[str] = (),
) -> OptState:
    """Converts a saved optimizer state for a later release or a changed optimizer.

    The states of this library are matched by their `name`, and moments by their field (such
    as `mu`) and their parameter's path. Call this function outside `jit`, in every process.

    In the table, a rule is an adaptive threshold such as `spike_threshold`, and a policy
    chooses how many micro-batches `accumulate` combines. An open window is the gradient
    that `accumulate` has collected since its last step.

    | What changed since the save | Result |
    |---|---|
    | The release, or a rule's `window` | Everything is carried over. |
    | `reduction` | The open window is converted. Moments keep their old scale. |
    | A layer or a transformation was added | Its state is initialized, with a warning. |
    | The kind of rule or policy, or `per_leaf` | That history restarts, with a warning. |
    | A parameter was frozen or masked | Its moments are dropped, with a warning. |
    | A constant of `optax.inject_hyperparams` | The saved value is kept, with a warning. |
    | Moments or an open window have no destination | `ValueError` |

    Optimizers with identical states, such as `optax.adam` and `optax.adamax`, cannot be
    told apart. Pass `discard=["mu", "nu"]` when you switch between them.

    A state that was saved by release 0.2.0 or earlier does not record its threshold rule,
    its `reduction`, or which parameter each per-leaf clipping state belongs to. First
    migrate it to an optimizer in which those are unchanged. Then call this function again
    to change them.

    Args:
        saved: A live or unpickled state, or the plain containers that are returned by
            Orbax without a target and by `flax.serialization.msgpack_restore`.
        fresh: The state that the current optimizer's `init` returns.
        renamed: Maps old paths of parameters or layers to new ones, as in
            `{"blocks/0/mlp": "blocks/0/ffn"}`. If a parameter or layer was removed or
            changed its shape, map its path to None.
        discard: The parts of `saved` to ignore. Each is a field such as `"trace"`, a
            hyperparameter such as `"hyperparams/learning_rate"`, or the `name` of one of
            this library's transformations. A step count is ignored along with the other
            fields of its state.

    Returns:
        A state with the structure, dtypes and shardings of `fresh`.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx, grads = ox.accumulate(optax.sgd(1.0), 2), {"a": jnp.array(1.0)}
        >>> _, saved = tx.update(grads, tx.init(grads))
        >>> grads = {"z": jnp.array(3.0)}
        >>> state = ox.migrate_state(saved, tx.init(grads), renamed={"a": "z"})
        >>> print(tx.update(grads, state)[0]["z"])
        -2.0
    """
    _check_concrete_leaves("saved", saved)
    _check_concrete_leaves("fresh", fresh)
    if saved is None and jax.tree.leaves(fresh):
        raise ValueError("saved must be the optimizer state from a checkpoint, got None.")
    if isinstance(discard, str):
        raise ValueError(f"discard must be a list of names, such as [{discard!r}].")

    migration = Migration(index_state(saved), index_state(fresh), renamed or {}, discard)
    values = migrate_named_states(migration) | migrate_leaves(migration)
    migration.report_differences()
    leaves = [
        _convert_like(leaf, values[path]) if path in values else leaf
        for path, leaf in flatten_state(fresh).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(fresh, is_leaf=is_placeholder), leaves)


def _check_concrete_leaves(name: str, state: Any) -> None:
    for leaf in jax.tree.leaves(state):
        if validation.is_traced(leaf) or not isinstance(
            leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float
        ):
            raise ValueError(
                f"{name} must hold the values of an optimizer state, but it has a "
                f"{type(leaf).__name__}. Call migrate_state(saved, tx.init(params)) "
                "outside jit, after reading the checkpoint."
            )


def _convert_like(template: Any, value: Any) -> Any:
    """Returns `value` with the dtype and the sharding of `template`."""
    if not isinstance(template, jax.Array):
        return np.asarray(value, np.result_type(template))
    if jnp.issubdtype(template.dtype, jax.dtypes.prng_key):
        return value
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    sharding = template.sharding if template.committed else None
    return jax.device_put(value.astype(template.dtype), sharding)
