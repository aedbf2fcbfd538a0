"""Defines two functions that a training step can call on an optimizer state.

`loss_scale` returns the factor by which to multiply the loss. `parameters_moved` returns
whether the last call to the optimizer's `update` changed the parameters, as opposed to
skipping the gradient or only accumulating it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._accumulation.state import AccumulateState
from optax_ext._clipping.skip import SkipState, has_inner_run
from optax_ext._monitoring import stages
from optax_ext._monitoring.ordering import check_transformation_order
from optax_ext._monitoring.stages import Effect
from optax_ext._precision.loss_scale import LossScaleState
from optax_ext._rows.sparse_rows import LazyRowsState
from optax_ext._utils import states, validation

# A `_Flag` says whether a transformation produced a real update, instead of the zeros of a
# skipped or accumulating call. It is a boolean JAX scalar, or the Python constant True if
# the transformation produces an update on every call.
_Flag = Any


def loss_scale(opt_state: Any, *, name: str | None = None) -> jax.Array:
    """Returns the current scale of `dynamic_loss_scale`. Multiply the float32 loss by it.

    Args:
        opt_state: The whole optimizer state, or an `nnx.Optimizer`.
        name: The name of the `dynamic_loss_scale` to read, if there are several.

    Returns:
        A float32 scalar, inside or outside `jit`. It stays valid when the state is donated.

    Raises:
        ValueError: The transformations are in an order that gives a wrong result.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> print(ox.loss_scale(ox.dynamic_loss_scale(optax.sgd(0.1)).init(jnp.zeros(1))))
        32768.0
    """
    state = states.find_state(opt_state, LossScaleState, "dynamic_loss_scale", name)
    check_transformation_order(opt_state)
    return states.copy_tree(state.scale)


def parameters_moved(
    opt_state: Any, *, max_consecutive_errors: int | None = None
) -> jax.Array:
    """Returns whether the optimizer's last `update` call made a step on the parameters.

    Use it to update a moving average of the parameters only after real steps. The result is
    false if the call only accumulated its gradient, or if the step was skipped. This
    library's wrappers, `optax.MultiSteps`, `optax.apply_every` and `optax.apply_if_finite`
    are recognized at any depth. The result is true if any group of an `optax.partition`
    made a step, and always true for an optimizer without such a wrapper.

    Args:
        opt_state: The whole optimizer state, or an `nnx.Optimizer`.
        max_consecutive_errors: The value that was passed to `optax.apply_if_finite`, if the
            optimizer uses that wrapper. After this many consecutive non-finite gradients
            the wrapper stops skipping them, and its state does not store the limit.

    Returns:
        A boolean scalar, inside or outside `jit`. It stays valid when the state is donated.

    Raises:
        ValueError: The state does not record whether a wrapper made a step, as for
            `optax.conditionally_mask`, or the order of the transformations is wrong.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx = ox.accumulate(ox.skip_spikes(optax.sgd(0.1), threshold=10.0), steps=2)
        >>> state = tx.init(jnp.zeros(1))
        >>> for grad in [1.0, 1.0, 99.0, 99.0]:
        ...     _, state = tx.update(jnp.array([grad]), state)
        ...     print(ox.parameters_moved(state))
        False
        True
        False
        False
    """
    if max_consecutive_errors is not None:
        max_consecutive_errors = validation.check_integer(
            "max_consecutive_errors", max_consecutive_errors, at_least=0, static=True
        )
    check_transformation_order(opt_state)
    return states.copy_tree(_has_nonzero_output(opt_state, True, max_consecutive_errors))


def _has_nonzero_output(node: Any, has_input: _Flag, max_errors: int | None) -> _Flag:
    """Returns whether a transformation produced a real update in its last call.

    `node` is the transformation's state. The result is false if it emitted zeros because a
    step was skipped or a gradient was only accumulated. `has_input` is false if the
    transformation received such zeros from an earlier one. `max_errors` is the
    `max_consecutive_errors` of `optax.apply_if_finite`, or None.
    """
    children = [child for _, child in stages.get_children(node)]

    def evaluate_children(nodes: list[Any], has_input: _Flag) -> list[_Flag]:
        return [_has_nonzero_output(x, has_input, max_errors) for x in nodes]

    if (groups := _get_parallel_groups(node, children)) is not None:
        return _reduce_or(evaluate_children(groups, has_input)) if groups else has_input
    if stages.is_chain(node):
        for child in children:
            has_input = _has_nonzero_output(child, has_input, max_errors)
        return has_input
    effect = stages.classify_state(node)
    if effect is Effect.MOMENTUM:
        return True
    if isinstance(node, LazyRowsState):  # `lazy_rows` does not update all-zero rows.
        return has_input

    # Gradient accumulation can make a step from the gradients that it stored earlier, even
    # if its input in this call is zero.
    has_input = True if effect is Effect.ACCUMULATION else has_input
    flags = evaluate_children(children, has_input)
    if isinstance(node, optax.ConditionallyTransformState) and flags[0] is not has_input:
        raise _create_unrecorded_step_error("optax.conditionally_transform")
    if effect is Effect.UNKNOWN:
        # `node` may be a container, such as a Flax `TrainState`, that also holds tuples
        # which are not optimizer states. The flag of such a tuple is the constant True,
        # which would hide a skipped step, so constant flags are removed.
        flags = [flag for flag in flags if flag is not True]
    output = _reduce_or(flags) if flags else has_input
    has_run = _has_run_inner(node, max_errors)
    return has_run if output is True else output if has_run is True else has_run & output


def _get_parallel_groups(node: Any, children: list[Any]) -> list[Any] | None:
    """Returns the states of the branches of `node` that each train some of the parameters.

    `children` are the states directly inside `node`. The result is None unless `node` is
    the state of an `optax.partition`, or of a chain of only `optax.masked` transformations.
    """
    is_masked_chain = stages.is_chain(node) and all(
        isinstance(child, optax.MaskedState) for child in children
    )
    if not (is_masked_chain or isinstance(node, optax.PartitionState)):
        return None
    # A branch whose whole state is `EmptyState` is assumed to be `optax.set_to_zero`, which
    # freezes its parameters, so it is omitted.
    return [x for x in children if not isinstance(x.inner_state, optax.EmptyState)]


def _reduce_or(flags: list[_Flag]) -> _Flag:
    is_always_true = any(flag is True for flag in flags)
    return True if is_always_true else functools.reduce(jnp.logical_or, flags)


def _has_run_inner(node: Any, max_errors: int | None) -> _Flag:
    """Returns whether the wrapper with the state `node` ran its optimizer in the last call.

    The result is the constant True if `node` is not a wrapper that skips or accumulates.
    """
    unwrap = states.unwrap_variables
    if isinstance(node, AccumulateState):
        return unwrap(node.has_updated)
    if isinstance(node, LossScaleState):
        return unwrap(node.inner_ran)
    if isinstance(node, SkipState):
        return has_inner_run(unwrap(node._replace(inner_state=None)))
    if isinstance(node, optax.MultiStepsState):
        if jax.tree.leaves(node.skip_state) and "should_skip" not in node.skip_state:
            raise _create_unrecorded_step_error(
                'a should_skip_update_fn that does not return {"should_skip": ...}'
            )
        return _has_multisteps_run(
            unwrap(node._replace(inner_opt_state=None, acc_grads=None))
        )
    if isinstance(node, optax.ApplyEvery):
        return _has_apply_every_run(unwrap(node))
    if isinstance(node, optax.ApplyIfFiniteState):
        if max_errors is None:
            raise ValueError(
                "The state of optax.apply_if_finite does not show whether it skipped a "
                "non-finite gradient, or applied it at its limit. Pass that limit, as in "
                "parameters_moved(state, max_consecutive_errors=5)."
            )
        return _has_apply_if_finite_run(unwrap(node.notfinite_count), max_errors)
    if isinstance(node, optax.ConditionallyMaskState):
        raise _create_unrecorded_step_error("optax.conditionally_mask")
    return True


def _create_unrecorded_step_error(wrapper: str) -> ValueError:
    return ValueError(
        f"parameters_moved cannot read {wrapper}, because its state does not record "
        "whether it made a step. Evaluate its condition yourself, or use skip_spikes."
    )


@jax.jit
def _has_multisteps_run(state: optax.MultiStepsState) -> jax.Array:
    has_closed_window = (state.mini_step == 0) & (state.gradient_step > 0)
    if jax.tree.leaves(state.skip_state):
        # A skipped call changes neither `mini_step` nor `gradient_step`, so
        # `has_closed_window` may still be true from the previous call.
        return has_closed_window & ~state.skip_state["should_skip"]
    return has_closed_window


@jax.jit
def _has_apply_every_run(state: optax.ApplyEvery) -> jax.Array:
    # `state.count` is 0 after a step, but also before the first call. The gradient sum
    # `state.grad_acc` distinguishes the two, because it is all zeros before the first call.
    are_nonzero = [
        x.any(range(state.count.ndim, x.ndim)) for x in jax.tree.leaves(state.grad_acc)
    ]
    return (state.count == 0) & jnp.array(are_nonzero).any(axis=0)


@functools.partial(jax.jit, static_argnames="max_errors")
def _has_apply_if_finite_run(error_count: jax.Array, max_errors: int) -> jax.Array:
    return (error_count == 0) | (error_count > min(max_errors, 2**31 - 1))
