"""Threshold rules that use a moving mean and standard deviation of the norms."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._clipping.rule import ThresholdRule, apply_multiplier
from optax_ext._utils import validation
from optax_ext._utils.numerics import compute_hypot


class Moments(NamedTuple):
    """The mean and the standard deviation of `sample_count` norms."""

    mean: jax.Array
    std_dev: jax.Array
    sample_count: jax.Array


class MovingState(NamedTuple):
    """State of `zscore_threshold` and `ema_threshold`.

    Attributes:
        history: The exponential moving mean and standard deviation of the norms. Its
            `sample_count` stops increasing at `warmup_steps`.
        streak: The mean and standard deviation of the latest consecutive norms that
            exceeded the threshold. It replaces `history` after `patience` such norms.
    """

    history: Moments
    streak: Moments


def zscore_threshold(
    z: validation.Scalar = 2.5,
    *,
    decay: validation.Scalar = 0.97,
    warmup_steps: int = 25,
    patience: int = 20,
) -> ThresholdRule:
    """Returns a rule whose threshold is `z` standard deviations above the mean norm.

    The mean and the standard deviation are exponential moving averages. A norm is capped at
    the threshold (or at 1.01 times the mean, if that is higher) before it is averaged, so a
    spike of any size counts as `z` standard deviations.

    During the first `warmup_steps` steps, there is no threshold and all norms have equal
    weight. Each of these norms is capped at 4 times the current mean before it is averaged.
    The first norm is capped at 4 times the second.

    The defaults are those of ZClip. ZClip's code also limits the norm to 1; pass
    `max_norm=1` to `clip_by_adaptive_norm` for that. ZClip clips larger spikes to smaller
    norms and averages the clipped norms, so its threshold never adapts to a permanent
    increase. This rule clips to the threshold, and recomputes its averages from the last
    `patience` norms if all of them exceeded the threshold.

    Args:
        z: The number of standard deviations above the mean.
        decay: The decay rate of the moving averages.
        warmup_steps: The number of norms to observe before there is a threshold.
        patience: If this many consecutive norms exceed the threshold, the moving statistics
            are reinitialized from those norms.

    Returns:
        A rule for `clip_by_adaptive_norm` or `skip_spikes`.

    Examples:
        >>> import optax_ext as ox
        >>> tx = ox.clip_by_adaptive_norm(ox.zscore_threshold())

    References:
        Kumar et al., ZClip: Adaptive Spike Mitigation for LLM Pre-Training, 2025.
    """
    z = validation.check_number("z", z, at_least=0)
    return _create_rule("zscore", _compute_zscore_bounds, z, decay, warmup_steps, patience)


def ema_threshold(
    multiplier: validation.Scalar = 1.04,
    *,
    decay: validation.Scalar = 0.99,
    warmup_steps: int = 100,
    patience: int = 20,
) -> ThresholdRule:
    """Returns a rule whose threshold is a multiple of the moving mean of the norms.

    A norm is capped at twice the mean (or at the threshold, if that is higher) before it is
    averaged. The warm-up works as in `zscore_threshold`.

    The defaults are those of AdaGC, which corresponds to `per_leaf=True`. AdaGC averages
    clipped norms, so its threshold needs about 1,700 steps to double. It also clips to a
    fixed norm during the warm-up, and then initializes its average to the smallest norm
    seen. This rule initializes its average to the mean, and has no fixed limit (use
    `clip_by_adaptive_norm`'s `max_norm`). If the last `patience` norms all exceeded the
    threshold, it recomputes the mean from them.

    Args:
        multiplier: The factor by which the mean is multiplied. The default clips about two
            steps in five.
        decay: The decay rate of the moving mean.
        warmup_steps: The number of norms to observe before there is a threshold.
        patience: If this many consecutive norms exceed the threshold, the moving statistics
            are reinitialized from those norms.

    Returns:
        A rule for `clip_by_adaptive_norm` or `skip_spikes`.

    Examples:
        >>> import optax_ext as ox
        >>> tx = ox.clip_by_adaptive_norm(ox.ema_threshold(), per_leaf=True)

    References:
        Wang et al., AdaGC: Improving Training Stability for Large Language Model
        Pretraining, 2025.
    """
    multiplier = validation.check_number("multiplier", multiplier, above=0)
    return _create_rule(
        "ema", _compute_ema_bounds, multiplier, decay, warmup_steps, patience
    )


# Takes the moving moments and the rule's `z` or `multiplier`. Returns the threshold, and
# the value at which a norm is capped before it is averaged.
_BoundsFn = Callable[[Moments, jax.Array], tuple[jax.Array, jax.Array]]


def _compute_zscore_bounds(history: Moments, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    threshold = history.mean + z * history.std_dev
    # The cap must exceed the mean, or a standard deviation of 0 could never grow.
    cap = jnp.maximum(threshold, apply_multiplier(history.mean, 1.01))
    return threshold, jnp.where((history.mean == 0) & (history.std_dev == 0), jnp.inf, cap)


def _compute_ema_bounds(
    history: Moments, multiplier: jax.Array
) -> tuple[jax.Array, jax.Array]:
    cap = apply_multiplier(history.mean, jnp.maximum(multiplier, 2))
    return apply_multiplier(history.mean, multiplier), cap


def _create_rule(
    name: str,
    bounds_fn: _BoundsFn,
    margin: validation.Scalar,
    decay: validation.Scalar,
    warmup_steps: int,
    patience: int,
) -> ThresholdRule:
    """Returns a rule whose threshold `bounds_fn` computes from moving statistics.

    `margin` is the rule's `z` or `multiplier`, and is passed to `bounds_fn`.
    """
    settings = (
        margin,
        1 - validation.check_number("decay", decay, at_least=0, below=1),
        validation.check_integer("warmup_steps", warmup_steps, at_least=0),
        validation.check_integer("patience", patience, at_least=1),
    )
    return ThresholdRule(
        init=lambda: MovingState(_create_empty_moments(), _create_empty_moments()),
        update=lambda norm, state: _update_rule(bounds_fn, norm, state, *settings),
        name=name,
    )


@functools.partial(jax.jit, static_argnums=0)
def _update_rule(
    bounds_fn: _BoundsFn,
    norm: jax.Array,
    state: MovingState,
    margin: jax.Array,
    sample_weight: jax.Array,
    warmup_steps: jax.Array,
    max_streak_length: jax.Array,
) -> tuple[jax.Array, MovingState]:
    """Returns the threshold for this step, and `state` with `norm` recorded in it."""
    history, streak = state
    warmup_steps = jnp.maximum(jnp.asarray(warmup_steps, jnp.int32), 1)
    is_warmed_up = history.sample_count >= warmup_steps
    threshold, cap = bounds_fn(history, jnp.asarray(margin, jnp.float32))
    threshold = jnp.where(is_warmed_up, threshold, jnp.inf)

    sample_weight = jnp.asarray(sample_weight, jnp.float32)
    history = optax.tree.where(
        is_warmed_up,
        _add_weighted_sample(history, jnp.minimum(norm, cap), sample_weight),
        _add_capped_sample(history, norm),
    )
    empty = _create_empty_moments()
    streak = optax.tree.where(norm > threshold, _add_capped_sample(streak, norm), empty)
    is_lasting_rise = streak.sample_count >= jnp.asarray(max_streak_length, jnp.int32)
    restarted = MovingState(streak._replace(sample_count=warmup_steps), empty)
    new_state = optax.tree.where(is_lasting_rise, restarted, MovingState(history, streak))
    return threshold, new_state


def _add_capped_sample(moments: Moments, norm: jax.Array) -> Moments:
    """Returns `moments` with `norm` added as a sample of equal weight.

    `norm` is capped first, so that one spike cannot dominate the mean.
    """
    mean, std_dev, sample_count = moments
    # The first sample could not be capped, because there was no mean yet. It is capped when
    # the second sample is added: `mean` then equals the first, and is limited to
    # `4 * norm`.
    is_second = (sample_count == 1) & (norm != 0)
    mean = jnp.where(is_second, jnp.minimum(mean, apply_multiplier(norm, 4)), mean)
    max_deviation = 3 * jnp.maximum(jnp.abs(mean), std_dev)
    norm = jnp.where(max_deviation > 0, jnp.minimum(norm, mean + max_deviation), norm)
    moments = Moments(mean, std_dev, sample_count + 1)
    return _add_weighted_sample(moments, norm, 1 / moments.sample_count.astype(jnp.float32))


def _add_weighted_sample(moments: Moments, norm: jax.Array, weight: jax.Array) -> Moments:
    """Returns the mean and standard deviation after adding the sample `norm`.

    `norm` has the weight `weight`, and the earlier samples together have `1 - weight`.
    """
    # `hypot` avoids computing the variance, which would overflow for norms above 1e19.
    deviation = norm - moments.mean
    std_dev = compute_hypot(moments.std_dev, jnp.sqrt(weight) * deviation)
    return moments._replace(
        mean=moments.mean + weight * deviation, std_dev=jnp.sqrt(1 - weight) * std_dev
    )


def _create_empty_moments() -> Moments:
    return Moments(*(jnp.zeros((), dtype) for dtype in ("float32", "float32", "int32")))
