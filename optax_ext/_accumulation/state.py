"""Defines the state of `accumulate`, and functions that update and report its counters."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._accumulation.policy import Window, WindowPolicy
from optax_ext._gradients.norms import Norm
from optax_ext._gradients.sums import Coefficients, add_weighted
from optax_ext._utils import counters, pytrees, states


class WindowTotals(NamedTuple):
    """Running totals of the current window. All fields are 0 for an empty window.

    A window is the sequence of micro-batches that are accumulated for one optimizer step.

    Attributes:
        micro_step: The number of micro-batches, including those dropped for NaN or inf.
        contributors: The number of micro-batches with a finite gradient and a positive
            weight.
        weight: The total weight of those micro-batches.
        mean_value: The weighted mean of the finite `value` arguments.
        value_weight: The total weight of the micro-batches with a finite `value`.
        mean_of_squares: The weighted mean of the squared gradient norms. It stays 0 unless
            the policy sets `needs_norms`.
    """

    micro_step: jax.Array
    contributors: jax.Array
    weight: counters.CompensatedSum
    mean_value: jax.Array
    value_weight: jax.Array
    mean_of_squares: jax.Array

    @classmethod
    def create_zero(cls) -> "WindowTotals":
        return cls(
            micro_step=counters.create_counter(),
            contributors=counters.create_counter(),
            weight=counters.CompensatedSum.create_zero(),
            mean_value=jnp.zeros((), jnp.float32),
            value_weight=jnp.zeros((), jnp.float32),
            mean_of_squares=jnp.zeros((), jnp.float32),
        )


class AccumulateState(NamedTuple):
    """State of `accumulate`, which stores it in a dict as `{name: state}`.

    A window is the sequence of micro-batches that are accumulated for one optimizer step.
    The policy decides when a window closes, that is, when it is complete.

    Attributes:
        step_count: The number of times the inner optimizer has run.
        weight_before: The total weight of all closed windows.
        window_totals: The running totals of the current window.
        target: The size at which the current window closes, in the unit of the policy.
        progress: The fraction of `target` that the current window has reached.
        has_updated: Whether the last call ran the inner optimizer.
        nonfinite: Counts of the micro-batches that were dropped for NaN, inf or a negative
            weight.
        policy_state: The state of the window policy.
        accumulator: The gradient of the current window, divided by `accumulator_scale`.
            While the window has no weight, it holds stale values, which are ignored.
        inner_state: The state of the inner optimizer.
        micro_batch_count: The number of calls to `update`.
        last_value: The mean `value` of the last closed window that had one, or 0.
        config: A dict whose key records the reduction and the type of policy.
        accumulator_scale: The factor by which `accumulator` must be multiplied. It is 1
            unless gradients are sparse. 0 means that `accumulator` must be cleared before
            the next sparse gradient is added.
    """

    step_count: jax.Array
    weight_before: counters.CompensatedSum
    window_totals: WindowTotals
    target: jax.Array
    progress: jax.Array
    has_updated: jax.Array
    nonfinite: counters.NonfiniteCounts
    policy_state: Any
    accumulator: optax.Updates
    inner_state: optax.OptState
    # States pickled by earlier releases lack these fields. The defaults allow such a state
    # to be unpickled and then passed to `migrate_state`.
    micro_batch_count: Any = None
    last_value: Any = None
    config: Any = None
    accumulator_scale: Any = None

    def after_skip(self, **extra_args: Any) -> "AccumulateState":
        """Returns the state unchanged when an outer wrapper skips a call.

        The schedules in `inner_state` count steps of the inner optimizer, so they must not
        advance for a skipped micro-batch.
        """
        return self


def strip_large_fields(state: AccumulateState) -> AccumulateState:
    """Returns `state` with `accumulator` and `inner_state` set to None.

    This avoids passing their large arrays to jitted functions that need only the scalars.
    """
    return state._replace(accumulator=None, inner_state=None)


@functools.partial(jax.jit, static_argnames=("is_mean", "needs_norms"))
def record_micro_batch(
    state: AccumulateState,
    norm: Norm,
    weight: jax.Array,
    value: jax.Array | None,
    is_mean: bool,
    needs_norms: bool,
) -> tuple[AccumulateState, Coefficients]:
    """Adds one micro-batch's `weight`, loss `value` and gradient `norm` to the totals.

    Returns:
        The new state, and the coefficients with which the caller must add the gradient to
        the accumulator. The gradient's coefficient is 0 if the micro-batch is dropped.
    """
    is_valid = norm.finite & (weight > 0) & jnp.isfinite(weight)
    # A micro-batch of weight 0 is padding, so a NaN in its gradient is not counted.
    nonfinite = state.nonfinite.record_step(is_valid)
    nonfinite = optax.tree.where(weight == 0, state.nonfinite, nonfinite)
    weight = jnp.where(is_valid, weight, 0)

    old = state.window_totals
    totals = old._replace(
        micro_step=counters.increment_counter(old.micro_step),
        contributors=counters.increment_counter(old.contributors, is_valid),
        weight=old.weight.add_value(weight),
    )
    if value is not None:
        value_weight = jnp.where(jnp.isfinite(value), weight, 0)
        coefficients = Coefficients.create_for_mean(old.value_weight, value_weight)
        totals = totals._replace(
            mean_value=add_weighted(value, old.mean_value, coefficients),
            value_weight=old.value_weight + value_weight,
        )
    if needs_norms:
        coefficients = Coefficients.create_for_mean(old.weight.high, weight)
        mean_of_squares = add_weighted(norm.value**2, old.mean_of_squares, coefficients)
        totals = totals._replace(mean_of_squares=mean_of_squares)

    # If `old_weight` is 0, no gradient has been accumulated yet, and the accumulator still
    # holds the previous step's updates. `coefficients.old` is then 0 for both a mean and a
    # sum, which discards those stale values.
    old_weight, weight = old.weight.high.astype(float), weight.astype(float)
    if is_mean:
        coefficients = Coefficients.create_for_mean(old_weight, weight)
    else:
        coefficients = Coefficients(jnp.sign(old_weight), weight)
    state = state._replace(
        window_totals=totals,
        nonfinite=nonfinite,
        micro_batch_count=counters.increment_counter(state.micro_batch_count),
    )
    return state, coefficients


@jax.jit
def get_window(state: AccumulateState) -> Window:
    """Returns the counts and weights from which a policy decides when to run a step."""
    return Window(
        step_count=counters.to_int32(state.step_count),
        weight_before=state.weight_before.high,
        micro_step=counters.to_int32(state.window_totals.micro_step),
        contributors=counters.to_int32(state.window_totals.contributors),
        weight=state.window_totals.weight.high,
    )


def measure_window(
    state: AccumulateState, policy: WindowPolicy
) -> tuple[jax.Array, jax.Array]:
    """Returns the amount accumulated so far, and the amount at which the optimizer runs.

    `policy` chooses the unit of both values, such as micro-batches or tokens.
    """
    size, target = states.remove_weak_types(
        policy.gauge(state.policy_state, get_window(strip_large_fields(state)))
    )
    return size.astype(pytrees.promote_dtypes(size.dtype, target.dtype)), target


def update_progress(state: AccumulateState, policy: WindowPolicy) -> AccumulateState:
    """Recomputes the `target` and `progress` fields for `accumulation_status`."""
    size, target = (x.astype(jnp.float32) for x in measure_window(state, policy))
    return state._replace(
        target=jnp.copy(target), progress=size / jnp.where(target > 0, target, 1)
    )


@jax.jit
def maybe_close_window(
    should_close: jax.Array, has_updated: jax.Array, state: AccumulateState
) -> AccumulateState:
    """Resets the running totals of the accumulated micro-batches if `should_close`.

    Before the reset, the total weight of the micro-batches is added to `weight_before`, and
    their mean loss is stored as `last_value`. `step_count` is incremented if `has_updated`
    is true.
    """
    totals = state.window_totals
    closed_weight = jax.tree.map(lambda x: jnp.where(should_close, x, 0), totals.weight)
    has_value = should_close & (totals.value_weight > 0)
    return state._replace(
        step_count=counters.increment_counter(state.step_count, has_updated),
        weight_before=state.weight_before.add_value(closed_weight.high).add_value(
            closed_weight.low
        ),
        window_totals=optax.tree.where(should_close, WindowTotals.create_zero(), totals),
        has_updated=has_updated,
        last_value=jnp.where(has_value, totals.mean_value, state.last_value),
    )


class AccumulationStatus(NamedTuple):
    """The progress of `accumulate` after its last call.

    A window is the sequence of micro-batches that are accumulated for one optimizer step.

    Attributes:
        step_count: The number of times the inner optimizer has run.
        micro_step: The number of micro-batches in the current window. It is 0 directly
            after a window has closed.
        target: The size at which the current window closes, as a float32. It is a number
            of micro-batches, or a weight if the policy is `by_weight`.
        progress: The fraction of `target` reached, which is at least 0 and less than 1.
        has_updated: Whether the last call ran the inner optimizer.
        total_weight: The weight accumulated since `init`, rounded to float32.
        window_weight: The weight accumulated in the current window.
    """

    step_count: jax.Array
    micro_step: jax.Array
    target: jax.Array
    progress: jax.Array
    has_updated: jax.Array
    total_weight: jax.Array
    window_weight: jax.Array


def accumulation_status(opt_state: Any, *, name: str | None = None) -> AccumulationStatus:
    """Reads the progress of `accumulate` from an optimizer state, inside or outside `jit`.

    Args:
        opt_state: The state of the entire optimizer, or an `nnx.Optimizer`.
        name: The `name` of the `accumulate` to read, if the optimizer has several.

    Returns:
        The status. Its arrays are copies, so they remain valid if the state is donated.
    """
    state = states.find_state(opt_state, AccumulateState, "accumulate", name)
    return _get_status(strip_large_fields(state))


def get_accumulation_metrics(state: AccumulateState) -> dict[str, jax.Array]:
    """Returns the status, the counts of dropped micro-batches and the policy's metrics."""
    policy_metrics: dict[str, jax.Array] = getattr(state.policy_state, "metrics", dict)()
    metrics = {**state.nonfinite._asdict(), "value": state.last_value, **policy_metrics}
    return _get_status(strip_large_fields(state))._asdict() | states.copy_tree(metrics)


@jax.jit
def _get_status(state: AccumulateState) -> AccumulationStatus:
    status = AccumulationStatus(
        step_count=state.step_count,
        micro_step=state.window_totals.micro_step,
        target=state.target,
        progress=state.progress,
        has_updated=state.has_updated,
        total_weight=state.weight_before.add_value(state.window_totals.weight.high).high,
        window_weight=state.window_totals.weight.high,
    )
    return states.copy_tree(status)
