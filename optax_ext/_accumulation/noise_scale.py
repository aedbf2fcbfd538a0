"""Chooses the number of micro-batches to accumulate from the gradient noise scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._accumulation.policy import (
    Window,
    WindowNorms,
    WindowPolicy,
    round_window_length,
)
from optax_ext._utils import counters, validation

# Estimating the gradient noise needs at least 2 micro-batches in an optimizer step. Even
# with `min_steps=1`, every `_MEASUREMENT_INTERVAL`-th step therefore accumulates at least
# 2.
_MEASUREMENT_INTERVAL = 8
# An optimizer step counts as a spike if the mean squared gradient norm of its micro-batches
# exceeds the expected value by this factor.
_SPIKE_FACTOR = 10


class NoiseScaleState(NamedTuple):
    """State of `by_noise_scale`.

    Attributes:
        noise: The moving average of S, the trace of the covariance of one example's
            gradient.
        signal: The moving average of G2, the squared norm of the true gradient.
        estimates: The number of optimizer steps that have contributed to these averages.
        micro_weight: The mean weight of a micro-batch in the last optimizer step.
    """

    noise: jax.Array
    signal: jax.Array
    estimates: jax.Array
    micro_weight: jax.Array

    @property
    def noise_scale(self) -> jax.Array:
        """`noise / signal`. It is 0 before any estimate, and inf if `signal <= 0`."""
        ratio = self.noise / jnp.where(self.signal > 0, self.signal, 1)
        return jnp.where(self.noise > 0, jnp.where(self.signal > 0, ratio, jnp.inf), 0)

    @jax.jit
    def metrics(self) -> dict[str, jax.Array]:
        return {"noise_scale": self.noise_scale}


def by_noise_scale(
    min_steps: int, max_steps: int, *, decay: validation.Scalar = 0.99
) -> WindowPolicy:
    """Returns a policy that makes the batch size follow the gradient noise scale.

    A window is the sequence of micro-batches that are accumulated for one optimizer step.
    It ends when its total weight reaches the measured noise scale.

    Consider a window of `K >= 2` micro-batches with mean gradients `g_i` and weights `n_i`.
    Let `N = sum(n_i)`, and let `Q` be the squared norm of the weighted mean gradient. Then
    `S = (sum(n_i |g_i|^2) - N Q) / (K - 1)` and `G2 = Q - S / N` are unbiased estimates of
    the gradient's variance and squared norm. The policy keeps a moving average of each, and
    reports `S / G2` as the metric `<name>/noise_scale`. Its unit is that of `weight`, or
    micro-batches if no weight is passed. If a window's mean `|g_i|^2` exceeds 10 times the
    expected value, its estimates are scaled down to that limit, so that one spike cannot
    dominate the averages.

    The noise scale is only a proxy for the critical batch size. It can be wrong by a large
    factor, especially with adaptive optimizers, and it assumes independent micro-batches.
    Choose `min_steps` and `max_steps` so that any length between them is acceptable.

    Args:
        min_steps: The minimum number of micro-batches in a window, and the length of the
            first window. If it is 1, every eighth window still has at least 2, so that the
            estimate keeps being updated.
        max_steps: The maximum number of micro-batches in a window.
        decay: The decay of the moving averages per window. The first `1 / (1 - decay)`
            windows are averaged with equal weights.

    Returns:
        A policy for the `steps` argument of `accumulate`.

    Examples:
        >>> import optax, optax_ext as ox
        >>> tx = ox.accumulate(optax.adam(1e-3), ox.by_noise_scale(2, 64))

    References:
        McCandlish et al., An Empirical Model of Large-Batch Training, 2018.
    """
    min_steps = validation.check_integer("min_steps", min_steps, at_least=1)
    lower_bound = 1 if validation.is_traced(min_steps) else min_steps
    max_steps = validation.check_integer("max_steps", max_steps, at_least=lower_bound)
    step_size = 1 - validation.check_number("decay", decay, at_least=0, below=1)

    def init() -> NoiseScaleState:
        noise, signal, micro_weight = (jnp.zeros((), jnp.float32) for _ in range(3))
        return NoiseScaleState(noise, signal, counters.create_counter(), micro_weight)

    return WindowPolicy(
        gauge=lambda state, window: (
            window.micro_step,
            _compute_window_length(state, window, min_steps, max_steps),
        ),
        init=init,
        update=lambda state, window, norms: _update_estimates(
            state, window, norms, step_size
        ),
        needs_norms=True,
        name="noise_scale",
    )


def _compute_mean_weight(window: Window) -> jax.Array:
    """Returns the mean weight of a micro-batch in `window`."""
    return window.weight / jnp.maximum(window.micro_step, 1).astype(jnp.float32)


@jax.jit
def _compute_window_length(
    state: NoiseScaleState, window: Window, min_steps: jax.Array, max_steps: jax.Array
) -> jax.Array:
    """Returns the number of micro-batches to accumulate for the next optimizer step.

    It is the noise scale divided by the mean weight of a micro-batch, rounded up and
    clipped to the range from `min_steps` to `max_steps`.
    """
    weight = jnp.where(window.weight > 0, _compute_mean_weight(window), state.micro_weight)
    length = state.noise_scale / jnp.where(weight > 0, weight, 1)
    min_length = jnp.maximum(
        jnp.asarray(min_steps, jnp.float32),
        jnp.where(window.step_count % _MEASUREMENT_INTERVAL, 1, 2).astype(jnp.float32),
    )
    max_length = jnp.asarray(max_steps, jnp.float32)
    return round_window_length(jnp.clip(length, min_length, max_length))


@jax.jit
def _update_estimates(
    state: NoiseScaleState, window: Window, norms: WindowNorms, step_size: jax.Array
) -> NoiseScaleState:
    """Updates the moving averages with the micro-batches of one optimizer step.

    `noise` estimates the variance of one example's gradient, and `signal` estimates the
    squared norm of the true gradient. Both need at least two valid micro-batches.
    """
    count, weight = window.contributors.astype(jnp.float32), window.weight
    mean_of_squares, square_of_mean = norms
    noise = weight * (mean_of_squares - square_of_mean) / jnp.maximum(count - 1, 1)
    signal = square_of_mean - noise / weight

    expected_square = state.signal + state.noise * count / weight
    new_damping = _compute_spike_damping(mean_of_squares, expected_square)
    # Spikes are detected by comparison with the moving averages, which do not exist for the
    # first estimate. That estimate is therefore checked against the second one. If it was a
    # spike, `old_damping` scales down the stored averages.
    old_damping = jnp.where(
        state.estimates == 1, _compute_spike_damping(expected_square, mean_of_squares), 1
    )

    estimates = counters.increment_counter(state.estimates)
    step_size = jnp.maximum(
        jnp.asarray(step_size, jnp.float32), 1 / estimates.astype(jnp.float32)
    )

    def update_average(average: jax.Array, estimate: jax.Array) -> jax.Array:
        return (1 - step_size) * old_damping * average + step_size * new_damping * estimate

    new_state = state._replace(
        noise=update_average(state.noise, noise),
        signal=update_average(state.signal, signal),
        estimates=estimates,
    )
    is_valid = (count >= 2) & jnp.isfinite(noise) & jnp.isfinite(signal)
    new_state = optax.tree.where(is_valid, new_state, state)
    return new_state._replace(micro_weight=_compute_mean_weight(window))


def _compute_spike_damping(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """Returns the factor, at most 1, that limits `actual` to `_SPIKE_FACTOR * expected`."""
    limit = _SPIKE_FACTOR * expected
    is_spike = (expected > 0) & (actual > limit)
    return jnp.where(is_spike, limit, 1) / jnp.where(is_spike, actual, 1)
