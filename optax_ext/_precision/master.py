"""Keeps float32 copies of half-precision parameters, so that small updates are not lost."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._gradients import upcasting, wrapping
from optax_ext._gradients.upcasting import MasterWeightsState
from optax_ext._precision.rounding import round_to_dtype
from optax_ext._precision.stochastic import is_half_precision_handler, is_rounding_state
from optax_ext._rows.sparse_rows import get_rows, is_sparse, replace_values, set_rows
from optax_ext._utils import pytrees, shards, states, validation
from optax_ext._xla import placement


def master_weights(
    inner: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Trains a float32 copy of each half-precision parameter.

    A bfloat16 parameter loses every update below about 1/256 of its magnitude. Its copy
    accumulates those updates, and each step sets the parameter to the rounded copy. If
    other code changes a parameter, the copy is reset to the new value.

    Do not chain a transformation that changes the updates after `master_weights`. The
    updates are computed so that `param + update` is exactly representable in the
    parameter's dtype, and changing them would break that property.

    Args:
        inner: The optimizer. It receives the copies as its parameters, and gradients in at
            least float32, so its moments are at least float32 too. It is passed
            `SparseRows` and all extra arguments.

    Returns:
        A gradient transformation that needs `params` if any of them has half precision.
        Its updates are at least float32.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx, params = ox.master_weights(optax.sgd(1e-3)), jnp.ones(1, jnp.bfloat16)
        >>> state = tx.init(params)
        >>> for _ in range(125):
        ...     params, state = ox.apply_gradients(tx, jnp.ones_like(params), state, params)
        >>> print(params)
        [0.875]

    References:
        Micikevicius et al., Mixed Precision Training, 2018.
    """
    return create_master_weights(inner, copy_rounded_params=True)


def create_master_weights(
    inner: optax.GradientTransformation, *, copy_rounded_params: bool
) -> optax.GradientTransformationExtraArgs:
    """Builds `master_weights(inner)`.

    `copy_rounded_params` says whether to also keep float32 copies of the parameters that
    `inner` rounds with `round_stochastically`. Their gradients and moments are float32 in
    either case.
    """
    optimizer = wrapping.check_transformation(inner)

    def select_copied_paths(params: optax.Params, inner_state: optax.OptState) -> set[str]:
        items = pytrees.get_inexact_items(params)
        paths = {path for path, param in items if pytrees.is_low_precision(param)}
        if copy_rounded_params or not paths:
            return paths
        return _exclude_rounded_paths(paths, inner_state)

    def init(params: optax.Params) -> MasterWeightsState:
        inner_state = optimizer.init(pytrees.upcast_tree(params))
        copied_paths = select_copied_paths(params, inner_state)
        paths = iter(pytrees.get_leaf_paths(params))
        master = jax.tree.map(
            lambda x: jnp.float32(x) if next(paths) in copied_paths else optax.MaskedNode(),
            params,
        )
        inner_params = _replace_with_copies(params, master)
        if any(map(pytrees.is_low_precision, jax.tree.leaves(inner_params))) and any(
            states.find_nodes(inner_state, upcasting.is_master_weights_state)
        ):
            # `inner` contains another `master_weights`, which saw only float32 parameters
            # above and so made no copies. The outer `master_weights` also left some
            # half-precision parameters without a float32 copy. Initialize `inner` again
            # with those parameters in half precision, so that the nested
            # `master_weights` can copy them.
            inner_state = upcasting.init_upcast_state(optimizer, inner_params)
        state = MasterWeightsState(master, inner_state)
        return placement.shard_like_params(params, states.remove_weak_types(state))

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, MasterWeightsState]:
        validation.check_state_type(
            "master_weights", state, MasterWeightsState, states.MIGRATION_HINT
        )
        shards.check_reduced("master_weights", updates)
        master, copied_paths = state.master, set(pytrees.get_leaf_paths(state.master))
        if copied_paths:
            validation.require_params("master_weights", params)
        if changed := copied_paths ^ select_copied_paths(params, state.inner_state):
            raise ValueError(
                f"master_weights was initialized for other dtypes: {sorted(changed)[:5]} "
                "have half precision in only one of init and update. Cast the parameters "
                "before calling init."
            )

        def map_copied(function: Callable[..., Any], default: Any, *trees: Any) -> Any:
            """Maps `function(param, *leaves)` over the parameters that have a float32 copy.

            `leaves` are the parameter's leaves in `trees`. For a parameter without a copy,
            the result holds the corresponding leaf of the tree `default`.
            """

            def map_leaf(param: Any, copy: Any, default_leaf: Any, *leaves: Any) -> Any:
                return function(param, *leaves) if _is_copy(copy) else default_leaf

            if not copied_paths:
                return default
            return jax.tree.map(map_leaf, params, state.master, default, *trees)

        grads = pytrees.upcast_tree(pytrees.cast_to_update_dtypes(updates, params))
        master = map_copied(_sync_copy, master, master, grads)
        inner_params = _replace_with_copies(params, master) if copied_paths else params
        call = wrapping.InnerUpdate(optimizer, inner_params, extra_args)
        updates, inner_state = call(grads, state.inner_state)
        master = map_copied(_update_copy, master, master, grads, updates)
        updates = map_copied(_compute_rounded_update, updates, master, updates)
        inner_state = jax.tree.map(
            lambda old, new: states.cast_strongly(jnp.result_type(old), new),
            state.inner_state,
            inner_state,
        )
        return updates, MasterWeightsState(master, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_copy(node: Any) -> bool:
    return not isinstance(node, optax.MaskedNode)


def _replace_with_copies(params: optax.Params, master: optax.Params) -> optax.Params:
    return jax.tree.map(lambda x, copy: copy if _is_copy(copy) else x, params, master)


def _exclude_rounded_paths(paths: set[str], opt_state: optax.OptState) -> set[str]:
    """Returns `paths` without the paths of parameters that are rounded stochastically.

    A parameter is rounded if a `round_stochastically` in `opt_state` applies to it, which
    may be true in only some branches of an `optax.partition`. `opt_state` does not list the
    parameters of a branch. They are inferred from the paths of the branch's moments,
    because the path of a moment ends with the path of its parameter.
    """
    if not any(states.find_nodes(opt_state, is_rounding_state)):
        return paths
    nodes = jax.tree.leaves(
        opt_state,
        is_leaf=lambda x: isinstance(x, optax.MaskedState) or is_rounding_state(x),
    )
    if any(map(is_rounding_state, nodes)):
        return set()
    return paths.intersection(
        suffix
        for group in nodes
        if isinstance(group, optax.MaskedState)
        and not any(states.find_nodes(group, is_half_precision_handler))
        for path in pytrees.get_leaf_paths(group)
        for suffix in upcasting.get_path_suffixes(path)
    )


def _sync_copy(param: jax.Array, copy: jax.Array, grad: Any) -> jax.Array:
    """Returns `copy`, the float32 copy of `param`, with outdated elements reset to `param`.

    An element of `copy` is outdated if it does not round to the corresponding element of
    `param`. That happens when other code has changed the parameter. If the gradient `grad`
    is sparse, only the rows that it contains are compared.
    """
    copy_rows, param_rows = (
        get_rows(grad, copy),
        pytrees.upcast_array(get_rows(grad, param)),
    )
    is_in_sync = round_to_dtype(copy_rows, param.dtype) == param_rows
    return set_rows(grad, copy, jnp.where(is_in_sync, copy_rows, param_rows))


def _update_copy(param: jax.Array, copy: jax.Array, grad: Any, update: Any) -> jax.Array:
    if is_sparse(grad) and not is_sparse(update):
        # The caller synchronized `copy` with `param` only in the rows of the sparse `grad`.
        # A dense `update` changes every row, so all rows must be synchronized first.
        copy = _sync_copy(param, copy, update)
    return copy + update.astype(copy.dtype)


def _compute_rounded_update(param: jax.Array, copy: jax.Array, update: Any) -> Any:
    """Returns the difference between `copy`, rounded to the dtype of `param`, and `param`.

    `copy` is the float32 copy of `param`. If `update` is sparse, the result is sparse too,
    and contains the same rows.
    """
    target = round_to_dtype(get_rows(update, copy), param.dtype)
    return replace_values(update, target - pytrees.upcast_array(get_rows(update, param)))
