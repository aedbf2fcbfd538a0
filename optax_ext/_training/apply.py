"""Runs an optimizer and applies its updates."""

import contextlib
from typing import Any

import jax
import optax

from optax_ext._accumulation.state import AccumulateState
from optax_ext._gradients import wrapping
from optax_ext._gradients.update_collector import COLLECTOR_ARGUMENT, UpdateCollector
from optax_ext._monitoring.ordering import check_transformation_order
from optax_ext._rows.sparse_rows import LazyRowsState
from optax_ext._utils import states
from optax_ext._utils.validation import is_traced


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    /,
    **extra_args: Any,
) -> tuple[optax.Params, optax.OptState]:
    """Calls `tx.update` and applies the updates to `params`.

    The result equals that of `tx.update` followed by `optax.apply_updates`, but it is
    cheaper. On a call where an `accumulate` in `tx` does not run its optimizer, the
    parameters are neither read nor written. Donate `params` and `state` to the jitted
    step, because XLA must copy them otherwise.

    Args:
        tx: Any gradient transformation.
        grads: The gradients.
        state: The state of `tx`.
        params: The parameters.
        **extra_args: Keyword arguments for `tx.update`, such as `weight` and `value`.

    Returns:
        The new parameters and the new state.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx, params = ox.accumulate(optax.sgd(1.0), steps=2), jnp.zeros(1)
        >>> state = tx.init(params)
        >>> for grad in [1.0, 3.0]:
        ...     params, state = ox.apply_gradients(tx, jnp.array([grad]), state, params)
        ...     print(params)
        [0.]
        [-2.]
    """
    return run_optimizer_step(tx, grads, state, params, extra_args)[:2]


def run_optimizer_step(
    tx: Any, grads: Any, state: Any, params: Any, extra_args: dict[str, Any]
) -> tuple[optax.Params, optax.OptState, optax.Updates]:
    """Does the work of `apply_gradients`, and returns `(params, state, updates)`."""
    optimizer = wrapping.check_transformation(tx, "tx")

    check_transformation_order(state, optimizer, params)

    def run_with_collector() -> tuple[tuple[Any, Any, Any], int]:
        """Runs the optimizer, and returns `((params, state, updates), unused_count)`.

        A transformation may compute new parameters itself and store them in `collector`.
        Such a parameter is discarded if a later transformation changes its update.
        `unused_count` is the number of discarded parameters.
        """
        collector = UpdateCollector()
        updates, new_state = optimizer.update(
            grads, state, params, **extra_args, **{COLLECTOR_ARGUMENT: collector}
        )
        new_params = collector.apply_updates(params, updates)
        return (new_params, new_state, updates), collector.unused_count

    def uses_all_precomputed_params() -> bool:
        unused_counts = []
        jax.eval_shape(lambda: unused_counts.append(run_with_collector()[1]))
        return unused_counts == [0]

    if any(states.find_nodes(state, _can_precompute_params)):
        # `run_with_collector` passes an extra keyword argument to `tx.update`, which raises
        # TypeError if it rejects unknown keywords. The argument is only an optimization, so
        # the code then falls back to the ordinary `update` call below. A TypeError with any
        # other cause is raised again by that call.
        with contextlib.suppress(TypeError):
            # `run_with_collector` lets a transformation compute new parameters itself. If a
            # later transformation changes the updates, those parameters are discarded, and
            # a jitted step would copy them on every call. Under `jit`, it is therefore used
            # only if no parameter is discarded.
            is_eager = not any(map(is_traced, jax.tree.leaves(params)))
            if is_eager or uses_all_precomputed_params():
                return run_with_collector()[0]

    updates, new_state = optimizer.update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), new_state, updates


def _can_precompute_params(state: Any) -> bool:
    return isinstance(state, AccumulateState | LazyRowsState)
