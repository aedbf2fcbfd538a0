"""Defines `lazy_rows`, which runs an optimizer only on rows with a nonzero gradient."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from optax_ext._gradients import wrapping
from optax_ext._gradients.update_collector import take_collector
from optax_ext._rows import packing
from optax_ext._rows.sparse_rows import (
    LazyRowsState,
    convert_stack_to_sparse,
    densify,
    is_sparse,
)
from optax_ext._sparse import row_steps, rowwise
from optax_ext._utils import pytrees, shards, states, validation
from optax_ext._utils.pytrees import broadcast_mask
from optax_ext._xla import placement


def lazy_rows(
    inner: optax.GradientTransformation,
    *,
    where: Any | Callable[[Any], Any] = None,
    stacked: Any | Callable[[Any], Any] = None,
    axis_name: shards.AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` only on the rows whose gradient is not exactly zero.

    A row whose gradient is zero is called untouched. That row and its optimizer state
    remain bitwise unchanged. Plain SGD and Adagrad therefore give the same result as
    without `lazy_rows`. Momentum, moving averages and weight decay, however, affect a row
    only in steps where its gradient is nonzero. All rows share step counts, such as the
    count that Adam uses for bias correction.

    `SparseRows` and dense gradients give the same result, but only `SparseRows` save time.
    Each element of a vector is treated as a row.

    Args:
        inner: An optimizer that updates each row independently, as all element-wise
            optimizers do. One that combines rows, such as Adafactor, LAMB or clipping by
            norm, raises `ValueError` on the first update. Combining the elements of a
            vector with a dense gradient is allowed. `inner` receives all extra arguments.
        where: Selects the leaves whose untouched rows are skipped. It is a pytree of
            booleans that is a prefix of the gradients, or a function that takes the
            gradients and returns such a pytree. `inner` updates all rows of the other
            leaves. By default, every leaf is selected.
        stacked: Selects the 3-D leaves that are stacks of tables, `[tables, rows, width]`,
            in the same format as `where`. It is needed only for dense gradients, because
            `SparseRows` record whether they are stacked.
        axis_name: Inside `shard_map`, the mesh axes over which the columns of the
            parameters are sharded. Do not list axes that shard the rows.

    Returns:
        A gradient transformation, whose updates are sparse where the gradients are.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> table, tx = jnp.zeros(4), ox.lazy_rows(optax.adam(0.5))
        >>> grad = ox.SparseRows([2], jnp.array([8.0]), table.shape)
        >>> updates, _ = tx.update(grad, tx.init(table), table)
        >>> print(optax.apply_updates(table, updates).round(3))
        [ 0.   0.  -0.5  0. ]
    """
    optimizer = wrapping.check_transformation(inner)
    axes = shards.to_axes(axis_name)

    def init(params: optax.Params) -> LazyRowsState:
        return placement.shard_like_params(
            params, LazyRowsState(states.remove_weak_types(optimizer.init(params)))
        )

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, LazyRowsState]:
        advice = "To continue from a state of inner, pass LazyRowsState(state)."
        validation.check_state_type("lazy_rows", state, LazyRowsState, advice)
        packing.check_unpacked("lazy_rows", updates)
        shards.check_reduced("lazy_rows", updates)
        collector = take_collector(extra_args)
        stacked_paths = wrapping.take_stacked_paths(extra_args)

        # Collect in `table_indices` the gradient leaves whose all-zero rows are to be
        # skipped. All other leaves are converted to dense arrays and updated in full.
        items, structure = jax.tree.flatten_with_path(
            pytrees.cast_to_update_dtypes(updates, params)
        )
        is_selected = broadcast_mask("where", where, updates, default=True)
        is_stacked = broadcast_mask("stacked", stacked, updates)
        leaves, table_indices, dense_stack_indices = [], [], []
        for index, (path, grad) in enumerate(items):
            if not (is_selected[index] and _has_rows(grad)):
                leaves.append(densify(grad))
                continue
            table_indices.append(index)
            is_stack = is_stacked[index] or path in stacked_paths
            if is_stack and not is_sparse(grad) and grad.ndim == 3:
                # A dense gradient is masked along its first axis only, but the rows of a
                # `[tables, rows, width]` array span two axes. `SparseRows` supports that,
                # so convert `grad`. Its update is converted back before it is returned.
                dense_stack_indices.append(index)
                grad = convert_stack_to_sparse(grad)
            leaves.append(grad)
        grads = jax.tree.unflatten(structure, leaves)

        inner_state = states.remove_weak_types(state.inner_state)
        call = wrapping.InnerUpdate(optimizer, params, extra_args)
        state_tables = rowwise.match_state_to_tables(
            call, grads, table_indices, inner_state
        )
        if dense_indices := [i for i in table_indices if not is_sparse(leaves[i])]:
            call = call._replace(
                inner=row_steps.mask_untouched_rows(
                    optimizer, dense_indices, state_tables, axes
                )
            )
        if any(map(is_sparse, leaves)):
            updates, inner_state = row_steps.run_sparse_step(
                call, grads, inner_state, state_tables, axes, collector
            )
        else:
            updates, inner_state = row_steps.run_dense_step(call, grads, inner_state)

        leaves = jax.tree.leaves(updates)
        dense_stacks = {index: densify(leaves[index]) for index in dense_stack_indices}
        return pytrees.replace_leaves_at(updates, dense_stacks), LazyRowsState(inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _has_rows(grad: Any) -> bool:
    return is_sparse(grad) or (
        pytrees.is_inexact(grad) and np.ndim(grad) > 0 and np.size(grad) > 0
    )
