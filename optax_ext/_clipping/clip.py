"""Clips gradients by their L2 norm, to a fixed, scheduled or adaptive threshold."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._clipping import rule
from optax_ext._clipping.spike import spike_threshold
from optax_ext._clipping.stats import (
    ClipState,
    OutlierCounts,
    RunningStats,
    encode_leaf_paths,
)
from optax_ext._gradients import norms
from optax_ext._gradients.named import create_named_transformation
from optax_ext._gradients.norms import LayerLayout, Norm
from optax_ext._utils import counters, pytrees, shards, states, validation
from optax_ext._xla import hints

# `diagnose` counts a gradient as removed if clipping keeps less than this fraction of it.
_REMOVED_BELOW = 1 / 3


def clip_by_adaptive_norm(
    threshold: rule.Threshold | None = None,
    *,
    per_leaf: bool = False,
    stacked: Any | Callable[[Any], Any] = None,
    max_norm: validation.Scalar | None = None,
    axis_name: shards.AxisName = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Scales gradients down so that their L2 norm is at most a threshold.

    | Gradient | Result |
    |---|---|
    | Its norm is at most the threshold | unchanged, bit for bit |
    | Its norm is above the threshold, even if it overflows | scaled to the threshold |
    | It contains NaN or inf | zeros; counted, and excluded from all other statistics |
    | It is all zeros | unchanged; not added to the rule's history |

    Args:
        threshold: A number, a `ThresholdRule`, or a schedule that takes the number of
            earlier `update` calls. The default, `spike_threshold()`, clips an isolated
            spike to 1.75 times the median norm, but clips large norms much less if they
            recur. Its threshold is 1 on the first step, and adapts to the scale of the loss
            afterwards.
        per_leaf: Whether each leaf is clipped separately, to a threshold that is computed
            from that leaf's earlier norms.
        stacked: Marks the leaves that hold several layers in one array, as in a scanned
            model. Each layer then has its own threshold. Pass a pytree prefix of the
            gradients, or a function that returns one. Each leaf of the prefix is False,
            True (layers on axis 0) or the integer axis of the layers. It implies
            `per_leaf=True`.
        max_norm: An upper bound on the threshold, or on each threshold with `per_leaf`.
        axis_name: The manual mesh axes over which the leaves are sharded. Omit an axis
            that shards the layers of `stacked` leaves, since each layer has its own norm.
        name: The prefix of this transformation's keys in `metrics`. It is also the `name`
            to pass to `clipping_stats`.

    Returns:
        A gradient transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx = ox.clip_by_adaptive_norm()
        >>> state = tx.init(jnp.zeros(1))
        >>> for norm in [0.4, 0.4, 0.4, 40.0]:
        ...     clipped, state = tx.update(jnp.array([norm]), state)
        >>> print(f"{clipped[0]:.1f}", ox.clipping_stats(state).clipped_steps)
        0.7 1
    """
    if threshold is None:
        threshold = spike_threshold()
    threshold = rule.check_threshold("threshold", threshold)
    per_leaf = validation.check_bool("per_leaf", per_leaf) or stacked is not None
    max_limit = math.inf
    if max_norm is not None:
        max_limit = validation.check_number("max_norm", max_norm, at_least=0, finite=False)

    def clamp_limit(limit: jax.Array) -> jax.Array:
        return jnp.clip(limit, 0, jnp.asarray(max_limit, limit.dtype))

    def get_layers(tree: Any) -> tuple[list[LayerLayout] | None, list[str]]:
        """Returns the layer axis and count of each leaf, and a name for each threshold.

        With `per_leaf`, every leaf or layer has a threshold that is named by its path.
        Otherwise there is one global threshold, and the result is `(None, [])`.
        """
        if not per_leaf:
            return None, []
        layouts = norms.get_layer_layouts(stacked, tree)
        labels = _create_labels(tree, layouts)
        return (layouts if labels else None), labels

    def init(params: optax.Params) -> ClipState:
        _, labels = get_layers(params)
        limit, rule_state = rule.init_threshold(threshold, (len(labels),) if labels else ())
        paths = states.remove_weak_types(encode_leaf_paths(labels))
        return ClipState(
            step=counters.create_counter(),
            rule_state=rule_state,
            threshold=clamp_limit(limit),
            pre_clip_norm=jnp.zeros((), jnp.float32),
            running_stats=RunningStats.create_empty(),
            nonfinite=counters.NonfiniteCounts.create_zero(),
            outliers=OutlierCounts.create_empty(limit.shape),
            leaf_paths=states.replace_empty_with_leaf(paths) if per_leaf else None,
        )

    def update(updates: Any, state: ClipState, params: Any, **extra_args: Any) -> Any:
        layouts, labels = get_layers(updates)
        _check_labels(name, labels, state)
        axes = shards.resolve_reduction_axes(axis_name)
        if params is not None:
            updates = pytrees.cast_to_update_dtypes(updates, params)
        leaves = pytrees.get_inexact_leaves(updates)
        norm = norms.compute_norm(leaves, layouts=layouts, axes=axes)
        value = norm.value
        limit, rule_state = rule.update_threshold(
            threshold, value, norm.finite & (value > 0), state.rule_state, state.step
        )
        state = state._replace(rule_state=rule_state)
        leaves, state = _clip_leaves(leaves, layouts, norm, clamp_limit(limit), state)
        return pytrees.replace_inexact_leaves(updates, leaves), state

    settings = {"threshold": rule.get_rule_name(threshold), "per_leaf": per_leaf}
    return create_named_transformation(name, ClipState, init, update, **settings)


def _create_labels(tree: Any, layouts: list[LayerLayout]) -> list[str]:
    """Returns a name for each part of `tree` that has its own clipping threshold.

    The name is the leaf's path, or `path/layer` for each layer of a leaf that stacks
    layers.
    """
    labels = []
    for (path, _), layout in zip(pytrees.get_inexact_items(tree), layouts, strict=True):
        if layout.axis is None:
            labels.append(path)
        else:
            labels += [f"{path}/{layer}".lstrip("/") for layer in range(layout.layer_count)]
    return labels


def _check_labels(name: str, labels: list[str], state: ClipState) -> None:
    """Checks that `state` has one threshold for each leaf or layer path in `labels`."""
    shape = (len(labels),) if labels else ()
    if shape != state.threshold.shape:
        raise ValueError(
            f"{name!r} needs thresholds of shape {shape}, but its state has shape "
            f"{state.threshold.shape}: the number of leaves or of stacked layers, or "
            f"per_leaf, changed since init. {states.MIGRATION_HINT}"
        )
    if labels and encode_leaf_paths(labels).keys() != state.leaf_paths.keys():
        raise ValueError(
            f"{name!r} keeps a history for each leaf, but the paths of the leaves "
            f"changed since init. {states.MIGRATION_HINT}"
        )


@jax.jit
def _clip_leaves(
    leaves: list[jax.Array],
    layouts: list[LayerLayout] | None,
    norm: Norm,
    limit: jax.Array,
    state: ClipState,
) -> tuple[list[jax.Array], ClipState]:
    """Returns `leaves` with each norm reduced to at most `limit`, and the new state."""
    is_finite = norm.finite
    is_clipped = is_finite & (norm.value > limit)
    # The clipping factor `limit / norm` can underflow, so it is split into `1 / norm.scale`
    # and `limit / norm.mantissa`. Each factor ends with a division, because XLA computes a
    # division once instead of repeating it in the kernel of every leaf.
    factors = [
        1 / jnp.where(is_clipped, norm.scale, 1),
        jnp.where(is_clipped, limit, 1) / jnp.where(is_clipped, norm.mantissa, 1),
    ]
    leaf_factors = [factors] * len(leaves)
    if layouts is not None:
        leaf_factors = _split_factors(factors, leaves, layouts, is_finite)
    leaves = [
        _scale_leaf(leaf, is_finite, *pair)
        for leaf, pair in zip(leaves, leaf_factors, strict=True)
    ]
    return leaves, _record_step(state, norm, limit, is_finite, is_clipped)


def _split_factors(
    factors: list[jax.Array],
    leaves: list[jax.Array],
    layouts: list[LayerLayout],
    is_finite: jax.Array,
) -> list[list[jax.Array]]:
    """Returns, for each leaf, its slice of every vector in `factors`.

    Each vector has one scaling factor per layer of every leaf. A leaf without a layer axis
    gets scalars, and a leaf with one gets arrays that broadcast against it. The result is
    correct only if `is_finite` is true.
    """
    offsets = norms.get_layer_offsets(layouts)
    plain_offsets = offsets[np.array([layout.axis is None for layout in layouts])]
    plain_factors = factors
    if len(plain_offsets) < len(factors[0]):
        plain_factors = [vector[plain_offsets] for vector in factors]
    scalars = iter(
        hints.unzip_vectors(plain_factors, is_finite) if plain_offsets.size else ()
    )
    return [
        next(scalars)
        if layout.axis is None
        else [norms.broadcast_to_leaf(x, offset, layout, leaf.ndim) for x in factors]
        for leaf, layout, offset in zip(leaves, layouts, offsets, strict=True)
    ]


@jax.jit
def _scale_leaf(
    leaf: jax.Array, is_finite: jax.Array, first_factor: jax.Array, second_factor: jax.Array
) -> jax.Array:
    """Returns `leaf` times both factors if `is_finite`, and zeros otherwise."""
    # The `where` between the multiplications also stops XLA from merging the two factors.
    values = pytrees.upcast_array(leaf)
    zero = hints.create_unshared_zero(values)
    values = jnp.where(is_finite, values * first_factor.astype(values.dtype), zero)
    return (values * second_factor.astype(values.dtype)).astype(leaf.dtype)


def _record_step(
    state: ClipState,
    norm: Norm,
    limit: jax.Array,
    is_finite: jax.Array,
    is_clipped: jax.Array,
) -> ClipState:
    """Returns `state` with its counters and statistics updated for this step."""
    clipped_norm = Norm(jnp.where(is_clipped, limit, norm.value), jnp.ones_like(limit))
    before, after = (x.compute_global_norm().value for x in (norm, clipped_norm))
    is_any_clipped = is_clipped.any()
    ratio = jnp.where(is_any_clipped, after, 1) / jnp.where(is_any_clipped, before, 1)
    pre_clip_norm = jnp.where(is_finite, rule.clamp_to_float32(before), state.pre_clip_norm)
    # `is_removed` marks gradients that are clipped to less than a third of their norm. It
    # excludes step 0, whose threshold is not based on earlier norms.
    is_removed = (_REMOVED_BELOW * norm.value > limit) & (state.step > 0)
    return state._replace(
        step=counters.increment_counter(state.step),
        threshold=jnp.where(is_finite, limit.astype(jnp.float32), state.threshold),
        pre_clip_norm=pre_clip_norm,
        running_stats=state.running_stats.record_step(
            is_finite, is_any_clipped, ratio.astype(jnp.float32), pre_clip_norm
        ),
        nonfinite=state.nonfinite.record_step(is_finite),
        outliers=state.outliers.record_step(
            is_finite, is_clipped, is_removed, norm.value, limit
        ),
    )
