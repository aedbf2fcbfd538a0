"""Accumulates the gradients of several micro-batches, and then runs an inner optimizer.

`_process_micro_batch` implements the algorithm. `state.py` updates the scalar fields of the
state, and `buffers.py` updates the accumulated gradient.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_ext._accumulation.buffers import (
    add_gradients,
    create_accumulator,
    get_buffers,
    has_sparse_leaves,
    maybe_rescale_buffers,
    read_updates,
    replace_gradients,
    set_buffers,
)
from optax_ext._accumulation.policy import (
    WindowNorms,
    WindowPolicy,
    convert_to_policy,
    get_policy_state_name,
)
from optax_ext._accumulation.state import (
    AccumulateState,
    WindowTotals,
    get_window,
    maybe_close_window,
    measure_window,
    record_micro_batch,
    strip_large_fields,
    update_progress,
)
from optax_ext._gradients import wrapping
from optax_ext._gradients.named import create_named_transformation
from optax_ext._gradients.norms import Norm, compute_norm
from optax_ext._gradients.sums import Coefficients
from optax_ext._gradients.upcasting import init_upcast_state
from optax_ext._gradients.update_collector import take_collector
from optax_ext._utils import counters, pytrees, shards, states, validation
from optax_ext._utils.batch_size import BatchSize, set_batch_size
from optax_ext._xla import conditional, hints
from optax_ext._xla.scalars import pack_scalar_writes


def accumulate(
    inner: optax.GradientTransformation,
    steps: int | jax.Array | optax.Schedule | WindowPolicy,
    *,
    reduction: Literal["mean", "sum"] = "mean",
    accumulator_dtype: DTypeLike | None = None,
    axis_name: shards.AxisName = None,
    name: str = "accumulate",
) -> optax.GradientTransformationExtraArgs:
    """Accumulates weighted gradients, and runs `inner` once per window of micro-batches.

    A window is the sequence of micro-batches that are accumulated for one step of `inner`.
    Each call to `update` adds one micro-batch. The call that completes (closes) the window
    returns the updates of `inner`, and all other calls return zeros. `update` takes these
    keyword arguments:

    - `weight`: The number of items, such as tokens, that the micro-batch's *mean* loss
      averages over. The default is 1. `inner` receives the total weight of the window.
    - `value`: The loss of the micro-batch. `inner` receives the loss of the window,
      reduced in the same way as the gradient. If `value` is NaN or inf, the gradient is
      still accumulated, and `value` is excluded from the mean.
    - `grad`: The gradient, for a line search. `inner` receives the window's gradient.
    - `flush`: If true, closes the window after this micro-batch. It may be traced, and is
      passed on to `inner`.
    - `inner` receives any other argument from the call that closes the window.

    A micro-batch is dropped if its gradient or weight contains NaN or inf, or if its weight
    is negative. It is then counted in the metric `<name>/nonfinite_steps`. A micro-batch of
    weight 0 is ignored, and is not counted in that metric. Dropped and ignored
    micro-batches still count toward the length of the window. If a window closes with a
    total weight of 0, `inner` does not run.

    Args:
        inner: The optimizer. It receives gradients in at least float32, and its state is
            initialized from parameters with at least the precision of the accumulator.
            `SparseRows` gradients are converted to dense arrays for it. If it uses
            `lazy_rows`, it still skips the rows for which no micro-batch had a gradient.
        steps: The number of micro-batches in a window, or a `WindowPolicy` such as
            `by_rules`. It may also be a schedule, which takes the number of steps that
            `inner` has run and returns the number of micro-batches. A schedule's value is
            rounded up, to at least 1.
        reduction: With `"mean"`, `inner` receives `sum(weight * grad) / sum(weight)`. With
            `"sum"`, it receives `sum(weight * grad)`.
        accumulator_dtype: The dtype in which the window's gradient is stored. The default
            is the parameter's dtype, promoted to at least float32. Values outside the range
            of the dtype are clamped to it.
        axis_name: The manual mesh axes over which the leaves are sharded.
        name: The prefix of this transformation's keys in `metrics`. It is also the `name`
            to pass to `accumulation_status`.

    Returns:
        A gradient transformation.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx = ox.accumulate(optax.sgd(1.0), steps=2)
        >>> state = tx.init(jnp.zeros(1))
        >>> for grad, tokens in [(1.0, 10), (3.0, 100)]:
        ...     updates, state = tx.update(jnp.array([grad]), state, weight=tokens)
        ...     print(updates.round(3))
        [0.]
        [-2.818]
    """
    optimizer = wrapping.check_transformation(inner)
    policy = convert_to_policy(steps)
    validation.check_choice("reduction", reduction, ("mean", "sum"))
    if accumulator_dtype is not None:
        accumulator_dtype = validation.check_float_dtype(
            "accumulator_dtype", accumulator_dtype
        )
    config = _Config(
        optimizer, policy, reduction == "mean", accumulator_dtype, axis_name, name
    )
    return create_named_transformation(
        name,
        AccumulateState,
        functools.partial(_init_state, config),
        functools.partial(_process_micro_batch, config),
        reduction=reduction,
        policy=get_policy_state_name(policy),
    )


class _Config(NamedTuple):
    """The validated arguments of `accumulate`."""

    inner: optax.GradientTransformationExtraArgs
    policy: WindowPolicy
    is_mean: bool
    accumulator_dtype: DTypeLike | None
    axis_name: shards.AxisName
    name: str

    def get_buffer_dtype(self, param: Any) -> jnp.dtype:
        if self.accumulator_dtype is None or jnp.iscomplexobj(param):
            return pytrees.get_compute_dtype(jnp.result_type(param))
        return jnp.dtype(self.accumulator_dtype)

    def compute_norm(self, leaves: list[jax.Array]) -> Norm:
        # `resolve_reduction_axes` raises an error if replicated leaves might be counted
        # more than once. That check is needed only if the policy uses the norm's value.
        # Otherwise the norm is only tested for NaN and inf, which repeated counting does
        # not affect.
        if self.policy.needs_norms:
            axes = shards.resolve_reduction_axes(self.axis_name)
        else:
            axes = shards.to_axes(self.axis_name)
        return compute_norm(jax.lax.stop_gradient(leaves), axes=axes)


class _Carry(NamedTuple):
    """The values that change only on a call that runs the inner optimizer.

    Attributes:
        buffers: The accumulated gradient before the step, and the updates after it. Reusing
            the buffers saves the memory and the writes of a separate tree of updates.
        inner_state: The state of the inner optimizer.
        policy_state: The state of the policy that decides how many micro-batches to
            accumulate.
        params: The parameters, if `accumulate` itself applies the updates to them.
            Otherwise None.
    """

    buffers: list[jax.Array]
    inner_state: optax.OptState
    policy_state: Any
    params: optax.Params | None


def _init_state(config: _Config, params: optax.Params) -> AccumulateState:
    state = AccumulateState(
        step_count=counters.create_counter(),
        weight_before=counters.CompensatedSum.create_zero(),
        window_totals=WindowTotals.create_zero(),
        target=jnp.zeros(()),
        progress=jnp.zeros(()),
        has_updated=jnp.zeros((), bool),
        nonfinite=counters.NonfiniteCounts.create_zero(),
        policy_state=states.remove_weak_types(config.policy.init()),
        accumulator=create_accumulator(params, config.get_buffer_dtype),
        inner_state=init_upcast_state(config.inner, params, config.get_buffer_dtype),
        micro_batch_count=counters.create_counter(),
        last_value=jnp.zeros((), jnp.float32),
        accumulator_scale=jnp.ones((), jnp.float32),
    )
    return update_progress(state, config.policy)


def _process_micro_batch(
    config: _Config, grads: Any, state: AccumulateState, params: Any, /, **extra_args: Any
) -> tuple[optax.Updates, AccumulateState]:
    """Accumulates `grads`, and runs the inner optimizer if that completes the window.

    A window is the sequence of micro-batches that make up one optimizer step. Returns the
    updates, which are zeros if the optimizer did not run, and the new state.
    """
    _check_call(config, state, extra_args)
    collector = take_collector(extra_args)

    # Add the micro-batch. `scalars` is the new state without its parameter-sized fields.
    buffers = get_buffers(state.accumulator, grads)
    scalars, coefficients = _measure_micro_batch(config, grads, state, extra_args)
    buffers, scale = add_gradients(
        buffers, state.accumulator_scale, grads, coefficients, config.is_mean
    )
    scalars = scalars._replace(accumulator_scale=scale)

    # The window (the micro-batches of one optimizer step) closes when `size` reaches
    # `target`. Unlike `size >= target`, the negated `<` is also true for a NaN target.
    size, target = measure_window(scalars, config.policy)
    flush = validation.check_scalar("flush", extra_args.get("flush", False), bool)
    should_close = ~(size < target.astype(size.dtype)) | flush
    has_weight = scalars.window_totals.weight.high > 0
    should_step = should_close & has_weight

    # Run the inner optimizer, which overwrites the buffers with its updates.
    carry = _Carry(
        buffers, state.inner_state, state.policy_state, params if collector else None
    )
    updates, carry = _maybe_run_inner(
        config, should_step, carry, scalars, grads, params, extra_args
    )
    if collector:
        jax.tree.map_with_path(collector.record_param, params, updates, carry.params)

    # After an optimizer step, `buffers` hold the updates. A dense gradient overwrites them
    # completely, but a sparse gradient writes only some rows, so they must be zeroed first.
    # If there is a `collector`, the updates have already been applied to the parameters,
    # and `buffers` are zeroed here. Otherwise the caller still needs the updates, so
    # `scale` is set to 0, which makes the next call zero `buffers`.
    buffers, is_sparse = carry.buffers, has_sparse_leaves(grads)
    should_clear = is_sparse and collector is not None
    if should_clear:
        buffers = conditional.run_conditionally(should_step, optax.tree.zeros_like, buffers)
    scale = jnp.where(has_weight, scale, float(is_sparse))
    scale = jnp.where(should_step, float(should_clear), scale)

    scalars = maybe_close_window(should_close, should_step, scalars)
    scalars = scalars._replace(policy_state=carry.policy_state, accumulator_scale=scale)
    scalars = update_progress(scalars, config.policy)
    return updates, pack_scalar_writes(scalars, strip_large_fields(state))._replace(
        accumulator=set_buffers(state.accumulator, grads, buffers),
        inner_state=carry.inner_state,
    )


def _check_call(
    config: _Config, state: AccumulateState, extra_args: dict[str, Any]
) -> None:
    if state.accumulator_scale is None:
        raise ValueError(
            f"The state of {config.name!r} was saved by an earlier release. "
            f"{states.MIGRATION_HINT}"
        )
    validation.check_keyword_spelling(config.name, extra_args, ("weight", "flush"))
    if config.policy.needs_weight and extra_args.get("weight") is None:
        raise ValueError(
            f"The window policy of {config.name!r} needs each micro-batch's weight: call "
            "update(grads, state, params, weight=number_of_tokens). With Flax Linen, use "
            "optax_ext.linen.TrainState, which passes weight on to the optimizer."
        )


def _measure_micro_batch(
    config: _Config, grads: Any, state: AccumulateState, extra_args: dict[str, Any]
) -> tuple[AccumulateState, Coefficients]:
    """Records one micro-batch's weight, loss and gradient norm in the state.

    Returns the new state without its parameter-sized fields, and the coefficients with
    which to add `grads` to the accumulated gradient.
    """
    weight, value = extra_args.get("weight"), extra_args.get("value")
    weight = validation.check_scalar("weight", 1 if weight is None else weight, jnp.float32)
    if value is not None:
        value = validation.check_scalar("value", value, jnp.float32)
    norm = config.compute_norm(pytrees.get_inexact_leaves(grads))
    if (overflowed := extra_args.get("overflowed")) is not None:
        # `dynamic_loss_scale` replaces a non-finite gradient with zeros and sets this flag.
        norm = norm._replace(mantissa=jnp.where(overflowed, jnp.inf, norm.mantissa))
    scalars, needs_norms = strip_large_fields(state), config.policy.needs_norms
    return record_micro_batch(scalars, norm, weight, value, config.is_mean, needs_norms)


def _maybe_run_inner(
    config: _Config,
    should_step: jax.Array,
    carry: _Carry,
    scalars: AccumulateState,
    grads: Any,
    params: Any,
    extra_args: dict[str, Any],
) -> tuple[optax.Updates, _Carry]:
    """Runs the inner optimizer on the accumulated gradient if `should_step` is true.

    `grads` is the last micro-batch's gradient, and supplies only structure and dtypes.

    Returns:
        The updates and the new `carry`. If `should_step` is false, the updates are zeros
        and the values in `carry` are unchanged.
    """
    window, totals = get_window(scalars), scalars.window_totals
    batch_scale = jnp.ones((), jnp.float32) if config.is_mean else window.weight
    inner_args = wrapping.add_stacked_paths(
        _reduce_extra_args(extra_args, totals, batch_scale),
        grads,
        replace_gradients(grads, carry.buffers),
        carry.inner_state,
    )
    update_dtypes = tuple(pytrees.get_update_dtypes(grads, params))

    def run_inner(carry: _Carry) -> _Carry:
        buffers = [pytrees.upcast_array(buffer) for buffer in carry.buffers]
        if has_sparse_leaves(grads):
            scale = scalars.accumulator_scale
            buffers = maybe_rescale_buffers(scale != 1, buffers, scale)
        norms = _compute_window_norms(config, buffers, totals)
        policy_state = config.policy.update(carry.policy_state, window, norms)
        validation.check_no_truncation("A window policy", carry.policy_state, policy_state)

        window_grads = replace_gradients(grads, buffers)
        call = wrapping.InnerUpdate(
            config.inner,
            params if carry.params is None else carry.params,
            inner_args | ({"grad": window_grads} if "grad" in inner_args else {}),
        )
        batch_size = BatchSize(window.weight, batch_scale)
        updates, inner_state = call(
            window_grads, set_batch_size(carry.inner_state, batch_size)
        )
        # Scalars in `inner_state`, such as norms, are computed from the gradient buffers,
        # which the updates then overwrite. Making the updates depend on those scalars fixes
        # that order, so XLA does not have to copy the buffers.
        buffers = hints.add_scalar_dependencies(
            inner_state, pytrees.get_inexact_leaves(updates)
        )
        if carry.params is None:
            return _Carry(buffers, inner_state, policy_state, None)
        buffers = hints.materialize_arrays(buffers, should_step)
        leaves = [x.astype(dtype) for x, dtype in zip(buffers, update_dtypes, strict=True)]
        new_params = optax.apply_updates(carry.params, replace_gradients(grads, leaves))
        return _Carry(buffers, inner_state, policy_state, new_params)

    # `run_inner` stores each update in its gradient's buffer, so the buffer needs at least
    # the precision of the update.
    buffers = [
        buffer.astype(pytrees.promote_dtypes(buffer.dtype, dtype))
        for buffer, dtype in zip(carry.buffers, update_dtypes, strict=True)
    ]
    carry = conditional.run_conditionally(
        should_step, run_inner, carry._replace(buffers=buffers)
    )
    leaves = read_updates(should_step, carry.buffers, update_dtypes)
    return replace_gradients(grads, leaves), carry


def _reduce_extra_args(
    extra_args: dict[str, Any], totals: WindowTotals, batch_scale: jax.Array
) -> dict[str, Any]:
    """Returns the keyword arguments for the inner optimizer's `update`.

    The last micro-batch's `weight` is replaced by the total weight of the accumulated
    micro-batches, and its `value` by their mean loss times `batch_scale`.
    """
    inner_args = dict(extra_args)
    inner_args.pop("overflowed", None)
    if inner_args.get("flush") is False:
        del inner_args["flush"]
    if inner_args.pop("weight", None) is not None:
        inner_args["weight"] = totals.weight.high
    if (value := inner_args.get("value")) is not None:
        # If no accumulated micro-batch had a finite loss, the last loss is passed on.
        value = jnp.asarray(value, jnp.float32)
        mean_value = jnp.where(totals.value_weight > 0, totals.mean_value, value)
        inner_args["value"] = mean_value * batch_scale
    return inner_args


def _compute_window_norms(
    config: _Config, buffers: list[jax.Array], totals: WindowTotals
) -> WindowNorms | None:
    """Returns the squared gradient norms for the policy, or None if it needs none.

    They are the mean of the micro-batches' squared norms, and the squared norm of their
    mean gradient, which is computed from the accumulated `buffers`.
    """
    if not config.policy.needs_norms:
        return None
    norm = config.compute_norm(buffers).value.astype(jnp.float32)
    norm_of_mean = norm if config.is_mean else norm / totals.weight.high
    return WindowNorms(totals.mean_of_squares, norm_of_mean**2)
