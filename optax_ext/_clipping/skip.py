"""Skips the optimizer step when the gradient norm or the loss exceeds a threshold."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._clipping import rule
from optax_ext._clipping.spike import spike_threshold
from optax_ext._clipping.stats import OutlierCounts
from optax_ext._gradients import step_counters, wrapping
from optax_ext._gradients.named import create_named_transformation
from optax_ext._gradients.norms import compute_norm
from optax_ext._utils import counters, pytrees, shards, states, validation


class SkipMetrics(NamedTuple):
    """The values that `metrics` reports for `skip_spikes`.

    Attributes:
        total_steps: The number of `update` calls so far. If the threshold is a schedule,
            this is its argument.
        skipped_steps: The number of skipped steps, including those with NaN or inf.
        consecutive_skips: The number of steps skipped since the last one that was applied.
        norm: The norm of the last finite gradient.
        current_threshold: The threshold that `norm` was compared with.
        value_threshold: The threshold that the last finite loss was compared with.
    """

    total_steps: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    norm: jax.Array
    current_threshold: jax.Array
    value_threshold: jax.Array


class SkipState(NamedTuple):
    """State of `skip_spikes`, which stores it in a dict under its `name`.

    Attributes:
        metrics: The step counts, the last norm and the last thresholds.
        nonfinite: The counts of steps whose gradient or loss contained NaN or inf.
        rule_state: The state of the rule for the gradient norm.
        value_rule_state: The state of the rule for the loss.
        inner_state: The state of the wrapped optimizer.
        outliers: The counts of skipped finite steps, for `diagnose`.
        config: A dict whose only key records the names of both rules.
    """

    metrics: SkipMetrics
    nonfinite: counters.NonfiniteCounts
    rule_state: Any
    value_rule_state: Any
    inner_state: optax.OptState
    # Version 1 pickles lack these fields. The defaults let them load for `migrate_state`.
    outliers: Any = None
    config: Any = None


def skip_spikes(
    inner: optax.GradientTransformation,
    threshold: rule.Threshold | None = None,
    *,
    value_threshold: rule.Threshold | None = None,
    axis_name: shards.AxisName = None,
    name: str = "skip",
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` unless the gradient's norm exceeds a threshold or is NaN or inf.

    A skipped step returns zero updates, and leaves the moments and the bias correction of
    `inner` unchanged. With clipping, in contrast, the gradient would still affect the
    moments. Schedules inside `inner` advance on a skipped step, so skipping does not delay
    them.

    An adaptive threshold also records the norms of skipped steps, so training resumes if
    the norm increases permanently. With the default threshold, it resumes after at most six
    steps.

    Put `skip_spikes` inside `accumulate`. In the opposite order, `accumulate` would not
    receive a skipped micro-batch, or the `flush` argument that was passed with it.

    Args:
        inner: The optimizer, which receives all extra arguments. `SparseRows` gradients are
            converted to dense arrays for it, except where it uses `lazy_rows`.
        threshold: The threshold for the global norm: a number, a `ThresholdRule`, or a
            schedule that takes the number of earlier `update` calls. The default skips a
            step whose norm exceeds 4 times the median. If norms of a similar size recur, it
            skips at most six of them in any 4,000 steps. See `spike_threshold`.
        value_threshold: A number, rule or schedule that limits the loss, and may be
            negative. If it is set, pass the loss as `update(..., value=loss)`. A step whose
            loss is NaN or inf is then skipped too. `zscore_threshold(6)` works well if all
            batches come from one distribution. By default the loss is ignored.
        axis_name: The manual mesh axes over which the leaves are sharded.
        name: The prefix of this transformation's keys in `metrics`.

    Returns:
        A gradient transformation.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx = ox.skip_spikes(optax.sgd(1.0))
        >>> state = tx.init(jnp.zeros(1))
        >>> for norm in [2.0, 200.0, 3.0]:
        ...     updates, state = tx.update(jnp.array([norm]), state)
        ...     print(updates)
        [-2.]
        [0.]
        [-3.]
    """
    optimizer = wrapping.check_transformation(inner)
    uses_value = value_threshold is not None
    if threshold is None:
        threshold = spike_threshold(4.0, max_removed=0.0, initial=math.inf)
    threshold = rule.check_threshold("threshold", threshold)
    value_threshold = rule.check_threshold(
        "value_threshold", value_threshold if uses_value else math.inf, minimum=None
    )
    if rule.get_rule_name(value_threshold) == "spike":
        raise ValueError(
            "value_threshold cannot be spike_threshold: that rule compares ratios, which "
            "depend on the offset of the loss. Use zscore_threshold(6), or a number."
        )

    def init(params: optax.Params) -> SkipState:
        limit, rule_state = rule.init_threshold(threshold)
        value_limit, value_rule_state = rule.init_threshold(value_threshold)
        counts = [counters.create_counter() for _ in range(3)]
        norm = jnp.zeros((), jnp.float32)
        return SkipState(
            metrics=SkipMetrics._make([*counts, norm, limit, value_limit]),
            nonfinite=counters.NonfiniteCounts.create_zero(),
            rule_state=rule_state,
            value_rule_state=value_rule_state,
            inner_state=states.remove_weak_types(optimizer.init(params)),
            outliers=OutlierCounts.create_empty(),
        )

    def update(updates: Any, state: SkipState, params: Any, **extra_args: Any) -> Any:
        updates = pytrees.cast_to_update_dtypes(updates, params)
        axes = shards.resolve_reduction_axes(axis_name)
        scaled_norm = compute_norm(pytrees.get_inexact_leaves(updates), axes=axes)
        if uses_value and extra_args.get("value") is None:
            raise ValueError(
                f"{name!r} has a value_threshold, so it needs the loss: call "
                "update(grads, state, params, value=loss)."
            )
        value = extra_args["value"] if uses_value else 0
        value = validation.check_scalar("value", value, "float32")
        norm, is_finite = scaled_norm.value, scaled_norm.finite & jnp.isfinite(value)

        step = state.metrics.total_steps
        value_limit, value_rule_state = rule.update_threshold(
            value_threshold, value, is_finite, state.value_rule_state, step
        )
        limit, rule_state = rule.update_threshold(
            threshold, norm, is_finite & (norm > 0), state.rule_state, step
        )
        is_applied = is_finite & ~(value > value_limit) & ~(norm > limit)

        inner_update = wrapping.InnerUpdate(optimizer, params, extra_args)
        updates, inner_state = wrapping.update_conditionally(
            is_applied, inner_update, updates, state.inner_state
        )
        inner_state = step_counters.advance_if_skipped(~is_applied, inner_state, extra_args)
        # `inner_state` is set to None to avoid passing its large arrays through the jitted
        # `_record_step`. It is restored below.
        state = _record_step(
            state._replace(inner_state=None),
            norm,
            limit,
            value_limit,
            is_finite,
            is_applied,
        )
        return updates, state._replace(
            rule_state=rule_state,
            value_rule_state=value_rule_state,
            inner_state=inner_state,
        )

    settings = {
        "threshold": rule.get_rule_name(threshold),
        "value_threshold": rule.get_rule_name(value_threshold),
    }
    return create_named_transformation(name, SkipState, init, update, **settings)


def get_skip_metrics(state: SkipState) -> dict[str, jax.Array]:
    """Returns the entries of `metrics` for `state`, without the name prefix."""
    return states.copy_tree({**state.metrics._asdict(), **state.nonfinite._asdict()})


@jax.jit
def has_inner_run(state: SkipState) -> jax.Array:
    """Returns whether the last update ran the inner optimizer."""
    return (state.metrics.consecutive_skips == 0) & (state.metrics.total_steps > 0)


@jax.jit
def _record_step(
    state: SkipState,
    norm: jax.Array,
    limit: jax.Array,
    value_limit: jax.Array,
    is_finite: jax.Array,
    is_applied: jax.Array,
) -> SkipState:
    """Returns `state` with its metrics and counters updated for this step."""

    def select_if_finite(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(is_finite, new.astype(jnp.float32), old)

    previous, is_skipped = state.metrics, ~is_applied
    metrics = SkipMetrics(
        total_steps=counters.increment_counter(previous.total_steps),
        skipped_steps=counters.increment_counter(previous.skipped_steps, is_skipped),
        consecutive_skips=jnp.where(
            is_applied, 0, counters.increment_counter(previous.consecutive_skips)
        ),
        norm=select_if_finite(norm, previous.norm),
        current_threshold=select_if_finite(limit, previous.current_threshold),
        value_threshold=select_if_finite(value_limit, previous.value_threshold),
    )
    return state._replace(
        metrics=metrics,
        nonfinite=state.nonfinite.record_step(is_finite),
        outliers=state.outliers.record_step(is_finite, is_skipped, is_skipped, norm, limit),
    )
