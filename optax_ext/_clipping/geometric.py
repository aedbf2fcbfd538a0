"""A threshold rule that approaches a quantile of the norms by multiplicative updates."""

import jax
import jax.numpy as jnp

from optax_ext._clipping.rule import ThresholdRule
from optax_ext._utils import validation


def geometric_threshold(
    quantile: validation.Scalar = 0.5,
    *,
    rate: validation.Scalar = 0.2,
    initial: validation.Scalar = 1.0,
) -> ThresholdRule:
    """Returns a rule that tracks a quantile of the norms without storing them.

    After each step, `threshold *= exp(-rate * ((norm <= threshold) - quantile))`. The
    update depends only on whether the norm exceeded the threshold, so the size of a spike
    does not matter. With the defaults, the threshold can change tenfold in 23 steps.

    The update and the defaults of `quantile` and `rate` are those of Andrew et al., who
    start at 0.1. They average the comparison over many users' updates and add noise to it.
    This rule sees one norm per step and adds no noise, so it provides no privacy.

    Args:
        quantile: The fraction of steps to leave unclipped.
        rate: The step size, in the logarithm of the threshold.
        initial: The threshold of the first step.

    Returns:
        A rule for `clip_by_adaptive_norm` or `skip_spikes`.

    Examples:
        >>> import optax_ext as ox
        >>> tx = ox.clip_by_adaptive_norm(ox.geometric_threshold(0.9))

    References:
        Andrew et al., Differentially Private Learning with Adaptive Clipping, 2021.
    """
    quantile = validation.check_number("quantile", quantile, above=0, below=1)
    rate = validation.check_number("rate", rate, above=0)
    initial = validation.check_number("initial", initial, above=0)

    def update(norm: jax.Array, threshold: jax.Array) -> tuple[jax.Array, jax.Array]:
        return threshold, _compute_next_threshold(norm, threshold, quantile, rate)

    return ThresholdRule(lambda: jnp.asarray(initial, jnp.float32), update, "geometric")


@jax.jit
def _compute_next_threshold(
    norm: jax.Array, threshold: jax.Array, quantile: jax.Array, rate: jax.Array
) -> jax.Array:
    error = (norm <= threshold).astype(jnp.float32) - jnp.asarray(quantile, jnp.float32)
    threshold *= jnp.exp(-jnp.asarray(rate, jnp.float32) * error)
    # The threshold is kept positive and finite, because the multiplicative update could
    # never move it away from 0 or inf.
    limits = jnp.finfo(jnp.float32)
    return jnp.clip(threshold, limits.tiny, limits.max)
