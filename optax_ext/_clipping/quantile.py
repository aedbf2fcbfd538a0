"""A threshold rule that computes a quantile of the recent norms."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._clipping.rule import ThresholdRule, apply_multiplier
from optax_ext._utils import states, validation

# Fills the unused elements of the arrays of recent norms. It sorts last and, unlike inf,
# causes no NaN in arithmetic.
_EMPTY = np.finfo(np.float32).max


class QuantileState(NamedTuple):
    """The most recent norms, stored both by age and by value so that no step sorts them.

    Attributes:
        recent: The norms from newest to oldest.
        ascending: The same norms from smallest to largest.
        filled: The number of stored norms. The remaining array elements are padding.
    """

    recent: Any
    ascending: Any
    filled: Any


def quantile_threshold(
    quantile: validation.Scalar = 0.1,
    *,
    window: int = 100,
    multiplier: validation.Scalar = 1.0,
    include_current: bool = False,
) -> ThresholdRule:
    """Returns a rule whose threshold is a multiple of a quantile of the recent norms.

    The rule stores the last `window` norms, measured before clipping. A spike is only one
    of these samples, however large it is. If the norms change permanently, the threshold
    adapts within `window` steps.

    AutoClip is this rule with `include_current=True` and an unbounded window. A bounded
    window keeps the state small and lets old norms expire.

    Args:
        quantile: A number from 0 to 1, interpolated linearly. The default is AutoClip's. It
            clips nine steps in ten, which is close to normalizing every gradient.
        window: The number of recent norms to keep.
        multiplier: The factor by which the quantile is multiplied.
        include_current: Whether the current step's norm is included in the quantile that
            sets this step's threshold.

    Returns:
        A rule for `clip_by_adaptive_norm` or `skip_spikes`.

    Examples:
        >>> import optax_ext as ox
        >>> tx = ox.clip_by_adaptive_norm(ox.quantile_threshold(0.9, window=500))

    References:
        Seetharaman et al., AutoClip: Adaptive Gradient Clipping for Source Separation
        Networks, 2020.
    """
    quantile = validation.check_number("quantile", quantile, at_least=0, at_most=1)
    window = validation.check_integer("window", window, at_least=1, static=True)
    multiplier = validation.check_number("multiplier", multiplier, above=0)
    include_current = validation.check_bool("include_current", include_current)

    def update(norm: jax.Array, state: QuantileState) -> tuple[jax.Array, QuantileState]:
        if state.recent.shape != (window,):
            raise ValueError(
                f"window is {window}, but the state holds a window of "
                f"{state.recent.shape[-1]}. {states.MIGRATION_HINT}"
            )
        return _update_rule(norm, state, quantile, multiplier, include_current)

    return ThresholdRule(lambda: create_quantile_state([], window), update, "quantile")


def create_quantile_state(
    norms: Sequence[float] | np.ndarray, window: int
) -> QuantileState:
    """Returns a state that stores `norms[:window]`. `norms` is ordered newest first."""
    recent = np.full(window, _EMPTY)
    recent[: len(norms)] = norms[:window]
    return QuantileState(recent, np.sort(recent), np.int32(min(len(norms), window)))


@functools.partial(jax.jit, static_argnames="include_current")
def _update_rule(
    norm: jax.Array,
    state: QuantileState,
    quantile: validation.Scalar,
    multiplier: validation.Scalar,
    include_current: bool,
) -> tuple[jax.Array, QuantileState]:
    """Returns this step's threshold, and `state` with `norm` recorded in it.

    The threshold is inf if there are no norms to compute the quantile from.
    """
    new_state = _replace_oldest_norm(state, norm)
    if include_current:
        # The caller passes `norm=0` for a zero or non-finite gradient. Such a step must not
        # affect the quantile.
        state = optax.tree.where(norm != 0, new_state, state)
    last_index = jnp.maximum(state.filled - 1, 0)
    position = jnp.asarray(quantile, jnp.float32) * last_index.astype(jnp.float32)
    index = position.astype(jnp.int32)
    low = state.ascending[index]
    high = state.ascending[jnp.minimum(index + 1, last_index)]
    value = low + (high - low) * (position - jnp.floor(position))
    has_norms = state.filled > 0
    threshold = apply_multiplier(jnp.where(has_norms, value, 0), multiplier)
    return jnp.where(has_norms, threshold, jnp.inf), new_state


def _replace_oldest_norm(state: QuantileState, norm: jax.Array) -> QuantileState:
    """Drops the oldest norm and inserts `norm`, using only element-wise operations."""
    recent, ascending, filled = state
    successors = jnp.append(ascending[1:], _EMPTY)
    remaining = jnp.where(ascending < recent[-1], ascending, successors)
    predecessors = jnp.append(-_EMPTY, remaining[:-1])
    return QuantileState(
        recent=jnp.append(norm, recent[:-1]),
        ascending=jnp.where(
            remaining <= norm, remaining, jnp.where(predecessors > norm, predecessors, norm)
        ),
        filled=jnp.minimum(filled + 1, recent.size),
    )
