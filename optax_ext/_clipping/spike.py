"""The default threshold rule of clipping and skipping.

Large gradient norms can come from a rare but valid kind of batch or from recurring
corrupted batches, and the norms alone cannot distinguish the two. This rule clips or skips
large norms only until they have recurred, which limits how much gradient from rare batches
is lost. Each step does the following:

1. It divides the norm by the median of the recent norms. A ratio above `multiplier` makes
   the norm an outlier.
2. It reads the recurring level, which is the sixth largest outlier of the last `memory`
   steps, or 0 if there were fewer than six.
3. It raises the threshold from `multiplier` medians toward that level for clipping, or to
   ten times that level for skipping.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._clipping.quantile import (
    QuantileState,
    create_quantile_state,
    quantile_threshold,
)
from optax_ext._clipping.rule import ThresholdRule, clamp_to_float32
from optax_ext._utils import validation
from optax_ext._utils.batch_size import BatchSize

# Once this many outlier norms have been seen, they count as recurring, and the threshold
# rises toward the smallest of them.
_RECURRENCE_COUNT = 6
# Outlier norms within this factor of each other are assumed to come from the same kind of
# batch, such as a rare class.
_CLASS_WIDTH = 10.0
# Old outliers are removed from the history once every `memory / _PERIOD_COUNT` steps.
_PERIOD_COUNT = 4
# Ratios to the median are capped, so that their squares and sums fit in float32.
MAX_RATIO = 1e15


class OutlierHistory(NamedTuple):
    """The largest outlier gradient norms of the last `memory` steps, approximately.

    Each array has one row (an index on axis 0) for each of five start times, which are
    `memory / 4` steps apart. A row summarizes all steps since its start. Every `memory / 4`
    steps, row 0 is dropped and an empty row is appended. Only row 0, the oldest, is read:
    once the run is long enough, it covers between `memory` and `1.25 * memory` steps.

    Attributes:
        step_count: The number of steps that row 0 covers.
        largest_norms: For each row, the six largest outlier norms in descending order,
            padded with zeros.
        largest_ratios: For each row, the six largest ratios of an outlier's norm to the
            median norm at its step, in descending order.
        excess_sums: For each row, the sum of `ratio - multiplier` over the outliers that
            are not among the six largest.
    """

    step_count: Any
    largest_norms: Any
    largest_ratios: Any
    excess_sums: Any


class SpikeThresholdState(NamedTuple):
    """State of `spike_threshold`.

    Attributes:
        window: The recent norms, from which the median is computed.
        history: The largest outliers of the last `memory` steps.
        batch_size: The size of the batch from which the next gradient is computed.
            `accumulate` sets it.
        first_batch_scale: `batch_size.batch_scale` at the first step, or 0 before that
            step. All stored norms are rescaled as if their batches had this scale.
        mean_batch_weight: A moving mean of `batch_weight`, or 0 before the first step.
    """

    window: QuantileState
    history: OutlierHistory
    batch_size: BatchSize
    first_batch_scale: jax.Array
    mean_batch_weight: jax.Array


class _Settings(NamedTuple):
    """The arguments of `spike_threshold` that may be traced."""

    multiplier: Any
    max_removed: Any
    memory: Any
    initial: Any


def spike_threshold(
    multiplier: validation.Scalar = 1.75,
    *,
    max_removed: validation.Scalar = 0.25,
    window: int = 100,
    memory: int = 4000,
    initial: validation.Scalar = 1.0,
) -> ThresholdRule:
    """Returns a rule that rejects isolated spikes and accepts large norms that recur.

    The threshold is `multiplier` times the median norm, and a norm above that is an
    outlier. Once there have been six outliers in the last `memory` steps, the sixth largest
    is the recurring level, and the threshold rises:

    - With `max_removed=0`, it rises to ten times the recurring level. So **of a class of
      batches whose norms are within a factor of 10 of each other, at most six exceed the
      threshold in any `memory` consecutive steps.** The default of `skip_spikes` is
      `spike_threshold(4, max_removed=0, initial=jnp.inf)`.
    - Otherwise it rises toward the recurring level, just far enough that clipping removes
      at most `max_removed` of the sum of the norms. Norms above the recurring level count
      in that sum as if they were at the level. The default of `clip_by_adaptive_norm` is
      `spike_threshold()`.

    If the median decreases greatly during training, the recurring level decreases too.
    Batches whose norms stayed large must then recur six more times to restore the level.

    Inside `accumulate`, the threshold is adjusted for the size of each accumulated batch. A
    sum of gradients grows with the batch size, and the mean of a small batch is noisier.

    Args:
        multiplier: The lowest threshold, as a multiple of the median norm.
        max_removed: The largest fraction, from 0 to 1, of the sum of the norms that
            clipping may remove, where each norm is first capped at the recurring level.
            Lower it to learn more from rare batches, and raise it if corrupted batches are
            frequent.
        window: The number of recent norms that the median is computed from.
        memory: The number of steps for which an outlier is remembered. It expires within
            another `memory / 4` steps.
        initial: The threshold of the first step, which has no median to compare with.

    Returns:
        A rule for `clip_by_adaptive_norm`, or for the `threshold` of `skip_spikes`.

    Examples:
        Every tenth norm is 50 times the others. The first one is clipped as a spike, and
        later ones keep most of their norm:

        >>> import jax, jax.numpy as jnp, optax_ext as ox
        >>> tx = ox.clip_by_adaptive_norm(ox.spike_threshold(max_removed=0.1))
        >>> norms = jnp.where(jnp.arange(1000) % 10 == 9, 50.0, 1.0)
        >>> step = lambda state, norm: tx.update(norm, state)[::-1]
        >>> _, clipped = jax.lax.scan(step, tx.init(0.0), norms)
        >>> print(f"{clipped[9]:.2f} {clipped[999]:.0f}")
        1.75 44
    """
    window = validation.check_integer("window", window, at_least=1, static=True)
    multiplier = validation.check_number("multiplier", multiplier, above=0)
    max_removed = validation.check_number("max_removed", max_removed, at_least=0, at_most=1)
    memory = validation.check_integer("memory", memory, at_least=_PERIOD_COUNT)
    initial = validation.check_number("initial", initial, above=0, finite=False)

    # `memory` is passed as a float, because a large integer would overflow int32.
    settings = _Settings(multiplier, max_removed, memory * 1.0, initial)
    return ThresholdRule(
        init=lambda: create_spike_state([], window),
        update=lambda norm, state: _update_rule(norm, state, settings, window),
        name="spike",
    )


def create_spike_state(
    norms: Sequence[float] | np.ndarray, window: int
) -> SpikeThresholdState:
    """Returns a state with these recent `norms`, newest first, and with no outliers."""
    rows = np.zeros((_PERIOD_COUNT + 1, _RECURRENCE_COUNT), np.float32)
    history = OutlierHistory(np.int32(len(norms)), rows, rows, rows[:, 0])
    arrays = (
        create_quantile_state(norms, window),
        history,
        BatchSize(*np.ones(2, np.float32)),
    )
    return SpikeThresholdState(*arrays, *np.zeros(2, np.float32))


def is_largest_outlier_recurring(state: SpikeThresholdState) -> bool:
    """Returns whether the six largest recorded outlier norms are within a factor of 10."""
    norms = np.asarray(state.history.largest_norms)[0]
    return bool(0 < norms[0] / _CLASS_WIDTH <= norms[-1])


@functools.partial(jax.jit, static_argnames="window")
def _update_rule(
    norm: jax.Array, state: SpikeThresholdState, settings: _Settings, window: int
) -> tuple[jax.Array, SpikeThresholdState]:
    """Returns the threshold for this step, and `state` with `norm` recorded in it."""
    multiplier, max_removed, memory, initial = (
        jnp.asarray(x, jnp.float32) for x in settings
    )
    scale, noise_factor, state = _measure_batch(state, window)
    norm = clamp_to_float32(norm / scale)
    median, recent_norms = quantile_threshold(0.5, window=window).update(norm, state.window)
    has_median = jnp.isfinite(median)
    median = jnp.maximum(jnp.where(has_median, median, 1), jnp.finfo(jnp.float32).tiny)

    # `level` is the size of the recurring outliers. Like `threshold`, it is expressed as a
    # multiple of `median`. It is the smaller of two values:
    #
    # The first is the sixth largest outlier norm, divided by the current median. This suits
    # outliers from rare batches, whose norms stay large when the median decreases.
    #
    # The second is an upper bound, because outliers from ordinary noise shrink with the
    # median. If an outlier was `ratio` times the median when it was recorded, the bound
    # applies once the median has decreased by a factor of `ratio / multiplier`.
    history = state.history
    level = jnp.minimum(
        history.largest_norms[0, -1] / median,
        jnp.square(history.largest_ratios[0, -1]) / multiplier,
    )
    threshold = jnp.where(
        max_removed > 0,
        _compute_clip_threshold(history, level, multiplier, max_removed),
        jnp.maximum(multiplier, _CLASS_WIDTH * level),
    )
    threshold = jnp.where(has_median, threshold * median * noise_factor * scale, initial)

    norm = jnp.where(has_median, norm / noise_factor, 0)
    ratio = jnp.minimum(norm / median, MAX_RATIO)
    history = _advance_history(_record_outlier(history, norm, ratio, multiplier), memory)
    return threshold, state._replace(window=recent_norms, history=history)


def _compute_clip_threshold(
    history: OutlierHistory, level: jax.Array, multiplier: jax.Array, max_removed: jax.Array
) -> jax.Array:
    """Returns the clipping threshold, as a multiple of the median norm.

    `level` is the size of the recurring outliers, also as a multiple of the median. The
    threshold starts at `multiplier`, and is raised toward `level` until clipping would
    remove at most the fraction `max_removed` of the sum of the norms in `history`.
    """
    level_excess = jnp.maximum(level - multiplier, 0)
    # `excess` is the total norm that clipping at `multiplier` would remove, if the largest
    # outliers are counted as equal to `level`.
    excess = history.excess_sums[0] + _RECURRENCE_COUNT * level_excess
    budget = max_removed * (history.step_count.astype(jnp.float32) + excess)
    kept_fraction = jnp.maximum(excess - budget, 0) / jnp.where(excess > 0, excess, 1)
    # The amount removed is a convex function of the threshold, and is 0 at `level`. So
    # linear interpolation between `multiplier` and `level` stays within the budget.
    return multiplier + kept_fraction * level_excess


def _record_outlier(
    history: OutlierHistory, norm: jax.Array, ratio: jax.Array, multiplier: jax.Array
) -> OutlierHistory:
    """Returns `history` with `norm` recorded in it if `norm` is an outlier.

    `ratio` is `norm` divided by the median, and `norm` is an outlier if `ratio` exceeds
    `multiplier`. Each row of the arrays in `history` holds the largest outliers since a
    different start step, so `norm` is inserted into all rows.
    """

    def insert_sorted(rows: jax.Array, value: jax.Array) -> jax.Array:
        value = jnp.where(ratio > multiplier, value, 0)
        predecessors = jnp.pad(rows[:, :-1], ((0, 0), (1, 0)), constant_values=jnp.inf)
        return jnp.maximum(rows, jnp.minimum(predecessors, value))

    evicted_ratios = jnp.minimum(ratio, history.largest_ratios[:, -1])
    return history._replace(
        largest_norms=insert_sorted(history.largest_norms, norm),
        largest_ratios=insert_sorted(history.largest_ratios, ratio),
        excess_sums=history.excess_sums + jnp.maximum(evicted_ratios - multiplier, 0),
    )


def _advance_history(history: OutlierHistory, memory: jax.Array) -> OutlierHistory:
    """Increments `history.step_count`, and expires old outliers periodically.

    Each row of the arrays in `history` summarizes the outliers since a different start
    step. Every `memory / 4` steps, the oldest row is dropped and an empty one is appended.
    """
    # The cap keeps `step_count` within int32.
    period = jnp.minimum(jnp.ceil(memory / _PERIOD_COUNT), 2**28).astype(jnp.int32)
    step_count = history.step_count + 1

    def shift_rows(rows: jax.Array) -> jax.Array:
        shifted = jnp.concatenate([rows[1:], jnp.zeros_like(rows[:1])])
        return jnp.where(step_count % period == 0, shifted, rows)

    is_full = step_count >= (_PERIOD_COUNT + 1) * period
    return OutlierHistory(
        jnp.where(is_full, _PERIOD_COUNT * period, step_count),
        *map(shift_rows, history[1:]),
    )


def _measure_batch(
    state: SpikeThresholdState, window: int
) -> tuple[jax.Array, jax.Array, SpikeThresholdState]:
    """Returns `(relative_scale, noise_factor, new_state)` for the current batch size.

    Both factors describe how the batch size affects the gradient norm. `relative_scale` is
    1 for averaged gradients. For summed gradients, it is this batch's weight divided by the
    first batch's weight. `noise_factor` exceeds 1 if the batch is smaller than the recent
    average, because its gradient is then noisier.
    """
    weight, scale = state.batch_size
    first_scale = jnp.where(state.first_batch_scale > 0, state.first_batch_scale, scale)
    mean_weight = jnp.where(state.mean_batch_weight > 0, state.mean_batch_weight, weight)
    noise_factor = jnp.sqrt(jnp.maximum(mean_weight / weight, 1))
    # With the coefficient `2 / (window + 1)`, this exponential moving mean lags by as many
    # steps as the median of the last `window` norms does.
    mean_weight += (weight - mean_weight) * (2 / (window + 1))
    state = state._replace(first_batch_scale=first_scale, mean_batch_weight=mean_weight)
    return scale / first_scale, noise_factor, state
