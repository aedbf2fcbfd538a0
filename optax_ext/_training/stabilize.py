"""Builds the recommended chain of transformations around an optimizer."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._accumulation.accumulate import accumulate
from optax_ext._accumulation.policy import WindowPolicy
from optax_ext._clipping.clip import clip_by_adaptive_norm
from optax_ext._clipping.rule import Threshold
from optax_ext._clipping.skip import skip_spikes
from optax_ext._gradients import wrapping
from optax_ext._precision.loss_scale import DEFAULT_INITIAL_SCALE, create_loss_scaling
from optax_ext._precision.master import create_master_weights
from optax_ext._statistics.collect import collect_statistics
from optax_ext._utils import pytrees, shards


def stabilize_optimizer(
    optimizer: optax.GradientTransformation,
    *,
    clip_threshold: Threshold | Literal["default"] | None = "default",
    skip_threshold: Threshold | Literal["default"] | None = "default",
    statistics: bool | optax.GradientTransformation = True,
    accumulation_steps: int | jax.Array | optax.Schedule | WindowPolicy | None = None,
    loss_scale: bool | float = False,
    freeze_mask: Any | Callable[[Any], Any] = None,
    axis_name: shards.AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` in this library's transformations, in the correct order.

    A gradient passes through these stages:

    | Stage | Enabled | Prefix in `metrics` |
    |---|---|---|
    | Frozen parameters are removed | by `freeze_mask` | |
    | `dynamic_loss_scale` | by `loss_scale` | `loss_scale/` |
    | `accumulate` | by `accumulation_steps` | `accumulate/` |
    | `master_weights` | for half-precision parameters | `master_weights/` |
    | `collect_statistics` | by default | `grad/` |
    | `skip_spikes` | by default | `skip/` |
    | `clip_by_adaptive_norm` | by default | `clip/` |
    | `optimizer` | always | `hyperparams/` |

    Args:
        optimizer: Any optax optimizer, including its weight decay and its schedule. If it
            has `round_stochastically`, the rounded parameters get no master weights. If it
            has `master_weights`, there is still only one copy of each parameter.
        clip_threshold: The `threshold` of `clip_by_adaptive_norm`. None disables clipping.
        skip_threshold: The `threshold` of `skip_spikes`. None disables skipping, and
            `jnp.inf` skips only gradients that hold NaN or inf.
        statistics: Whether to collect statistics of the gradient. For other settings, pass
            the transformation itself, such as `collect_statistics(per_leaf=True)`.
        accumulation_steps: The `steps` of `accumulate`. `update` then also takes `weight=`,
            `value=` and `flush=`. Omit it if you use `accumulated_value_and_grad`.
        loss_scale: True enables dynamic loss scaling, for float16 gradients. A number also
            sets the initial scale. You must multiply the loss by `loss_scale(state)`.
        freeze_mask: Marks the parameters that are not trained with True. It is a pytree
            prefix of booleans, or a function from the parameters to one. Frozen parameters
            get no optimizer state, and their gradients count in no norm.
        axis_name: The manual mesh axes over which the leaves are sharded.

    Returns:
        A gradient transformation. It needs `params` if `optimizer` does, or if any of them
        has half precision. Its updates of trained parameters are at least float32.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx, params = ox.stabilize_optimizer(optax.sgd(1.0)), jnp.zeros(1)
        >>> state = tx.init(params)
        >>> for grad in [0.5, jnp.nan, 0.25]:
        ...     params, state = ox.apply_gradients(tx, jnp.array([grad]), state, params)
        >>> print(params, ox.metrics(state)["skip/skipped_steps"])
        [-0.75] 1
    """
    tx = wrapping.check_transformation(optimizer, "optimizer")
    if clip_threshold is not None:
        threshold = _resolve_threshold("clip_threshold", clip_threshold)
        tx = optax.chain(clip_by_adaptive_norm(threshold, axis_name=axis_name), tx)
    # `skip_spikes` wraps the clipping, so that it sees the unclipped gradient norm.
    if skip_threshold is not None:
        threshold = _resolve_threshold("skip_threshold", skip_threshold)
        tx = skip_spikes(tx, threshold, axis_name=axis_name)
    # Statistics are collected before `skip_spikes` runs, so they include skipped gradients.
    if not _is_bool(statistics):
        tx = optax.chain(wrapping.check_transformation(statistics, "statistics"), tx)
    elif statistics:
        tx = optax.chain(collect_statistics(axis_name=axis_name), tx)
    # `create_master_weights` also casts gradients to float32 before they reach `tx`. A
    # half-precision gradient could otherwise underflow when it is clipped.
    tx = create_master_weights(tx, copy_rounded_params=False)
    if accumulation_steps is not None:
        tx = accumulate(tx, accumulation_steps, axis_name=axis_name)
    if not _is_bool(loss_scale) or loss_scale:
        tx = create_loss_scaling(
            tx,
            DEFAULT_INITIAL_SCALE if _is_bool(loss_scale) else loss_scale,
            axis_name=axis_name,
            inner_skips_nonfinite=skip_threshold is not None,
        )
    return tx if freeze_mask is None else _exclude_frozen_params(tx, freeze_mask)


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _resolve_threshold(name: str, threshold: Any) -> Threshold | None:
    """Validates `threshold` and returns it, with the string `"default"` replaced by None.

    `skip_spikes` and `clip_by_adaptive_norm` use their default threshold when given None.
    """
    is_string = isinstance(threshold, str)
    if _is_bool(threshold) or (is_string and threshold != "default"):
        raise ValueError(
            f'{name} must be a number, a schedule, a ThresholdRule, "default", or None to '
            f"disable it, got {threshold!r}."
        )
    return None if is_string else threshold


def _exclude_frozen_params(
    tx: optax.GradientTransformation, freeze_mask: Any
) -> optax.GradientTransformationExtraArgs:
    """Applies `tx` to the trainable parameters, and gives the frozen ones zero updates.

    The state and results equal those of `optax.selective_transform`. Unlike that function,
    this one accepts `SparseRows`, Flax variables, and a function as `freeze_mask`.
    """

    def create_partition(params: Any) -> optax.GradientTransformationExtraArgs:
        flags = pytrees.broadcast_mask("freeze_mask", freeze_mask, params)
        labels = ["freeze" if flag else "train" for flag in flags]
        return optax.partition(
            {"train": tx, "freeze": optax.stateless(zero_updates)},
            lambda tree: jax.tree.unflatten(jax.tree.structure(tree), labels),
        )

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        # If `freeze_mask` is a function, it may test dtypes, and those of `updates` can
        # differ from those of `params`. So it receives `params` whenever they are
        # available.
        partition = create_partition(updates if params is None else params)
        return partition.update(updates, state, params, **extra_args)

    def zero_updates(updates: optax.Updates, params: Any) -> optax.Updates:
        zeros = map(jnp.zeros_like, pytrees.get_inexact_leaves(updates))
        return pytrees.replace_inexact_leaves(updates, zeros)

    return optax.GradientTransformationExtraArgs(
        lambda params: create_partition(params).init(params), update
    )
