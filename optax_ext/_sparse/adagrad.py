"""Adagrad with one accumulator for each row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._gradients.wrapping import take_stacked_paths
from optax_ext._rows import packing
from optax_ext._rows.sparse_rows import (
    LazyRowsState,
    SparseRows,
    get_rows,
    is_sparse,
    set_rows,
)
from optax_ext._rows.uncoalesced import CompactRows
from optax_ext._utils import pytrees, shards, states, validation
from optax_ext._utils.numerics import compute_safe_sqrt
from optax_ext._utils.pytrees import broadcast_mask
from optax_ext._xla import hints, placement


class RowwiseAdagradState(NamedTuple):
    """The accumulators of `rowwise_adagrad`.

    Attributes:
        sum_of_squares: A dict that maps the path of each parameter to an array with one
            accumulator for each row. If this were a pytree with the structure of the
            parameters, it would inherit their Flax partitioning annotations. Those
            annotations name more axes than the accumulators have.
    """

    sum_of_squares: Any


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: validation.Scalar = 0.0,
    eps: validation.Scalar = 1e-8,
    *,
    stacked: Any | Callable[[Any], Any] = None,
    axis_name: shards.AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns an Adagrad optimizer that stores one accumulator for each row.

    The update rule and the defaults match the row-wise Adagrad of the FBGEMM library. Each
    step adds the mean square of a row's gradient to that row's accumulator. For a table of
    width 64, the state is therefore 64 times smaller than Adagrad's. Each element of a
    vector is treated as a row. The optimizer accepts dense gradients and `SparseRows`, and
    does not need to be wrapped in `lazy_rows`.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: The initial value of the accumulators.
        eps: A constant that is added to the square root of each accumulator.
        stacked: Selects the 3-D parameters that hold several tables, with shape `[tables,
            rows, width]`, and so need `tables * rows` accumulators. It is a pytree of
            booleans that is a prefix of the parameters, or a function that takes the
            parameters and returns such a pytree.
        axis_name: Inside `shard_map`, the mesh axes over which the columns of the
            parameters are sharded. Do not list axes that shard the rows.

    Returns:
        A gradient transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx = ox.rowwise_adagrad(1.0)
        >>> grad = jnp.array([[1.0, 7.0]])
        >>> updates, _ = tx.update(grad, tx.init(grad))
        >>> print(f"{updates[0, 0]:.1f} {updates[0, 1]:.1f}")
        -0.2 -1.4
    """
    if not callable(learning_rate):
        learning_rate = validation.check_number("learning_rate", learning_rate, at_least=0)
    initial_value = validation.check_number(
        "initial_accumulator_value", initial_accumulator_value, at_least=0
    )
    eps = validation.check_number("eps", eps, at_least=0)

    axes = shards.to_axes(axis_name)
    learning_rate_tx = optax.scale_by_learning_rate(learning_rate)

    def init(params: optax.Params) -> LazyRowsState:
        is_stack = _index_by_path(params, broadcast_mask("stacked", stacked, params))
        sums = {}
        for path, param in _index_by_path(params).items():
            index_ndim = 2 if is_stack[path] and jnp.ndim(param) == 3 else 1
            # `template` provides the shape, dtype and sharding of the accumulators. Its
            # values are not used.
            template = _compute_mean_square(param, index_ndim, axes)
            sums[path] = hints.propagate_sharding(
                template, jnp.full_like(template, initial_value)
            )
        inner_state = (
            RowwiseAdagradState(states.replace_empty_with_leaf(sums)),
            learning_rate_tx.init(params),
        )
        # Wrappers such as `skip_spikes` look for a `LazyRowsState` to detect that the
        # optimizer accepts sparse gradients.
        state = LazyRowsState(states.remove_weak_types(inner_state))
        return placement.shard_like_params(params, state)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, LazyRowsState]:
        validation.check_state_type("rowwise_adagrad", state, LazyRowsState)
        packing.check_unpacked("rowwise_adagrad", updates)
        shards.check_reduced("rowwise_adagrad", updates)
        adagrad_state, learning_rate_state = state.inner_state
        updates = pytrees.cast_to_update_dtypes(updates, params)
        grads, old_sums = _index_by_path(updates), adagrad_state.sum_of_squares
        if grads and (mismatched := set(grads) ^ set(old_sums)):
            raise ValueError(
                "rowwise_adagrad was initialized for other parameters: the paths "
                f"{sorted(mismatched)[:5]} are in only one of its state and the gradients."
            )
        stacked_paths = take_stacked_paths(extra_args)
        is_stack = _index_by_path(
            updates, [key in stacked_paths for key, _ in jax.tree.leaves_with_path(updates)]
        )
        directions: dict[str, Any] = {}
        sums = {}
        for path, grad in grads.items():
            _check_accumulator_shape(path, grad, old_sums[path], is_stack[path])
            scale_fn: Callable[..., Any] = (
                _scale_sparse_gradient if is_sparse(grad) else _scale_dense_gradient
            )
            directions[path], sums[path] = scale_fn(grad, old_sums[path], eps, axes)
        scaled, learning_rate_state = learning_rate_tx.update(
            directions, learning_rate_state
        )
        leaves = (
            scaled[path].astype(jnp.result_type(pytrees.get_stored_values(grad)))
            for path, grad in grads.items()
        )
        updates = jax.tree.map(lambda x: next(leaves) if _has_rows(x) else x, updates)
        adagrad_state = RowwiseAdagradState(sums) if grads else adagrad_state
        return updates, LazyRowsState((adagrad_state, learning_rate_state))

    return optax.GradientTransformationExtraArgs(init, update)


def _has_rows(leaf: Any) -> bool:
    return pytrees.is_inexact(leaf) and 0 not in np.shape(leaf)


def _index_by_path(tree: Any, values: list[Any] | None = None) -> dict[str, Any]:
    """Returns a dict from path to leaf, for the non-empty inexact arrays in `tree`.

    If `values` is given, it has one element for each leaf of `tree`, and the dict holds
    those elements instead of the leaves.
    """
    leaves = jax.tree.leaves(tree)
    items = zip(pytrees.get_leaf_paths(tree), leaves, values or leaves, strict=True)
    # A tree that is a single array has an empty path, which is not a usable key.
    return {path or "leaf": value for path, leaf, value in items if _has_rows(leaf)}


def _check_accumulator_shape(path: str, grad: Any, sums: Any, is_stack: bool) -> None:
    """Checks that `sums` has one element for each row of `grad`."""
    dense_index_ndim = 2 if is_stack else np.ndim(sums)
    index_ndim = grad.depth if is_sparse(grad) else dense_index_ndim
    if np.shape(sums) != np.shape(grad)[:index_ndim]:
        raise ValueError(
            f"rowwise_adagrad has accumulators of shape {np.shape(sums)} for {path!r}, but "
            f"its gradient needs shape {np.shape(grad)[:index_ndim]}. If the parameter is "
            "a stack of tables, select it with stacked=."
        )


def _scale_dense_gradient(
    grad: Any, sums: jax.Array, eps: Any, axes: shards.Axes
) -> tuple[jax.Array, jax.Array]:
    """Returns `grad / (sqrt(new_sums) + eps)`, and the new accumulators `new_sums`.

    `new_sums` is `sums` plus the mean square of each row of `grad`. `axes` are the manual
    mesh axes over which the columns of `grad` are sharded.
    """
    grad, index_ndim = pytrees.upcast_array(jnp.asarray(grad)), np.ndim(sums)
    mean_squares = _compute_mean_square(grad, index_ndim, axes)
    factors, new_sums = _update_accumulators(sums, mean_squares, eps)
    factors = jnp.expand_dims(factors, range(index_ndim, grad.ndim))
    return grad * factors.astype(grad.dtype), new_sums


def _scale_sparse_gradient(
    grad: SparseRows, sums: jax.Array, eps: Any, axes: shards.Axes
) -> tuple[SparseRows, jax.Array]:
    """Returns `grad` with each row divided by `sqrt(new_sums) + eps`, and `new_sums`.

    `sums` has one Adagrad accumulator for each row of the table. `new_sums` is `sums` with
    the mean square of each row of `grad` added at that row's index.
    """
    # Row `i` of the gradient is `rows.values[rows.sources[i]] * rows.factors[i]`. Its mean
    # square is therefore that of a row of `rows.values`, times the squared factor.
    # Computing it that way avoids materializing the gradient's rows.
    rows = grad.compact.upcast_rows()
    stored_squares = _compute_mean_square(rows.values, 1, axes)
    mean_squares = CompactRows(stored_squares, rows.sources).to_array()
    if rows.factors is not None:
        mean_squares *= jnp.abs(rows.factors) ** 2
    factors, new_sums = _update_accumulators(get_rows(grad, sums), mean_squares, eps)
    return grad.with_rows(rows.scale_rows(factors)), set_rows(grad, sums, new_sums)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _compute_mean_square(leaf: jax.Array, index_ndim: int, axes: shards.Axes) -> jax.Array:
    """Averages the squares of `leaf` over all axes after the first `index_ndim`."""
    leaf = pytrees.upcast_array(leaf)
    mean = (leaf * leaf.conj()).real.mean(range(index_ndim, leaf.ndim))
    return jax.lax.pmean(mean, axes) if axes and leaf.ndim > index_ndim else mean


@jax.jit
def _update_accumulators(
    sums: jax.Array, mean_squares: jax.Array, eps: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns `1 / (sqrt(new_sums) + eps)` and `new_sums = sums + mean_squares`.

    The first result is the factor for each row's gradient. It is 0 where the divisor is 0.
    """
    sums += mean_squares.astype(sums.dtype)
    divisor = compute_safe_sqrt(sums) + jnp.asarray(eps, sums.dtype)
    return 1 / jnp.where(divisor > 0, divisor, jnp.inf), sums
