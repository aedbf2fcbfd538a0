"""Reports the problems that the states of clipping and skipping reveal."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np

from optax_ext._clipping.skip import SkipState
from optax_ext._clipping.spike import SpikeThresholdState, is_largest_outlier_recurring
from optax_ext._clipping.stats import (
    ClipState,
    OutlierCounts,
    clipping_stats,
    decode_leaf_paths,
)
from optax_ext._monitoring.diagnosis.finding import Finding, format_leaf_list

# `frequent_clipping` is reported in two cases: a fixed threshold clips at least
# `_MAX_CLIPPED_FRACTION` of the steps, or the mean of `clipped norm / original norm` is
# below `_MIN_CLIPPING_RATIO`.
_MAX_CLIPPED_FRACTION, _MIN_CLIPPING_RATIO = 0.95, 0.5
# `frequent_skips` is reported if this fraction of the steps with finite gradients is
# skipped.
_MAX_SKIPPED_FRACTION = 0.1
# `skip_streak` is reported after this many consecutive skips. With default settings, every
# adaptive threshold adjusts to a permanent rise of the gradient norm in fewer steps.
_MAX_SKIP_STREAK = 100

_RARE_CLASS_ADVICE = (
    "If those batches are corrupted, no change is needed. If they hold a rare class, task "
    "or reward, the model is not learning from it:"
)


def diagnose_clipping(name: str, state: ClipState, min_steps: int) -> Iterator[Finding]:
    """Yields findings if gradients are all zero, or are clipped too often or too strongly.

    `state` belongs to the `clip_by_adaptive_norm` called `name`. Nothing is yielded until
    it has counted `min_steps` steps.
    """
    stats = jax.device_get(clipping_stats({name: state}))
    steps = int(stats.total_steps)
    if steps < min_steps:
        return
    if stats.avg_pre_clip_norm == 0:
        yield Finding(
            "zero_gradients",
            name,
            steps,
            f"All {steps} finite gradients were exactly zero.",
            "Look for a loss that does not use the parameters, a stop_gradient, or a mask "
            "that hides every example.",
        )
    # Clipping on almost every step is a problem only for a fixed threshold on the global
    # norm. An adaptive threshold at a low quantile clips most steps by design, and with
    # per-leaf thresholds at least one leaf is clipped on nearly every step.
    is_adaptive = bool(jax.tree.leaves(state.rule_state))
    is_always_clipped = stats.clipping_frequency >= _MAX_CLIPPED_FRACTION and not (
        is_adaptive or state.threshold.ndim
    )
    if not is_always_clipped and stats.avg_clipping_ratio >= _MIN_CLIPPING_RATIO:
        yield from _diagnose_recurring_clipping(name, state, steps)
        return
    remedy = (
        "raise max_norm or use spike_threshold(), and check that the norm is not growing"
        if is_adaptive
        else "raise the threshold, or omit it to use the adaptive default"
    )
    yield Finding(
        "frequent_clipping",
        name,
        float(stats.clipping_frequency),
        f"{stats.clipped_steps} of {steps} steps were clipped, on average to "
        f"{stats.avg_clipping_ratio:.2g} of their norm. The mean norm is "
        f"{stats.avg_pre_clip_norm:.3g}, and the threshold {stats.current_threshold:.3g}.",
        f"Unless you mean to normalize gradients, {remedy}.",
    )


def diagnose_skipping(name: str, state: SkipState, min_steps: int) -> Iterator[Finding]:
    """Yields a finding if the `skip_spikes` called `name` skips too many steps.

    A long sequence of consecutive skips is reported at any time. Frequent or recurring
    skips are reported only after `min_steps` steps with finite gradients.
    """
    metrics, nonfinite = jax.device_get((state.metrics, state.nonfinite))
    # Steps with NaN or inf have a different cause, and are reported by other findings.
    steps = int(metrics.total_steps) - int(nonfinite.nonfinite_steps)
    spike_count = int(metrics.skipped_steps) - int(nonfinite.nonfinite_steps)
    streak = int(metrics.consecutive_skips)
    spike_streak = min(streak - int(nonfinite.consecutive_nonfinite), spike_count)
    details = (
        f"The last norm was {metrics.norm:.3g}, against a threshold of "
        f"{metrics.current_threshold:.3g}."
    )
    advice = (
        "If the norm or the loss has risen permanently, lower the learning rate. Otherwise "
        "inspect the skipped batches. If they hold a rare class or task, omit threshold "
        "and value_threshold: the default accepts large norms that recur."
    )
    if spike_streak >= _MAX_SKIP_STREAK:
        problem = f"Training has stopped: the last {streak} steps were skipped. {details}"
        yield Finding("skip_streak", name, streak, problem, advice)
    elif steps >= min_steps and spike_count >= _MAX_SKIPPED_FRACTION * steps:
        problem = f"{spike_count} of {steps} finite steps were skipped as spikes. {details}"
        yield Finding("frequent_skips", name, spike_count / steps, problem, advice)
    elif steps >= min_steps:
        yield from _diagnose_recurring_skips(name, state, steps)


def _diagnose_recurring_skips(name: str, state: SkipState, steps: int) -> Iterator[Finding]:
    outliers = jax.device_get(state.outliers)
    is_reported = _has_regular_removals(outliers, steps)
    remedy = "omit threshold, since the default accepts large norms that recur"
    if isinstance(state.rule_state, SpikeThresholdState):
        # Once `spike_threshold` has classified the largest gradient norms as recurring, it
        # no longer skips them, so the earlier skips of those norms need no report.
        if not is_largest_outlier_recurring(state.rule_state):
            is_reported |= _has_large_removals(outliers, steps)
        remedy = "use larger batches, raise the memory of spike_threshold or do not skip"
    if is_reported:
        run_count = int(outliers.run_count)
        yield Finding(
            "recurring_skips",
            name,
            run_count / steps,
            f"On {run_count} occasions in {steps} steps, gradients were skipped.",
            f"{_RARE_CLASS_ADVICE} {remedy}. Also omit any value_threshold.",
        )


def _diagnose_recurring_clipping(
    name: str, state: ClipState, steps: int
) -> Iterator[Finding]:
    outliers = jax.device_get(state.outliers)
    is_reported = _has_regular_removals(outliers, steps)
    remedy = "use spike_threshold(), the default"
    if isinstance(state.rule_state, SpikeThresholdState):
        # `run_count` counts the events in which gradients were clipped to less than a third
        # of their norm. If that is under 20% of the clipped steps, the norms probably have
        # one broad distribution, and there is no separate class of batches to report.
        # `spike_threshold` already limits the clipping of such norms through `max_removed`.
        is_reported &= outliers.run_count >= 0.2 * outliers.steps_over_threshold
        is_reported |= _has_large_removals(outliers, steps)
        remedy = (
            "use larger batches, lower the max_removed of spike_threshold, raise its "
            "memory or do not clip"
        )
    if not is_reported.any():
        return
    leaves: tuple[str, ...] = ()
    if is_reported.ndim:
        leaves = tuple(itertools.compress(decode_leaf_paths(state.leaf_paths), is_reported))
    run_count = int(outliers.run_count[is_reported].max())
    subject = format_leaf_list(leaves) or "the gradient"
    yield Finding(
        "recurring_clipping",
        name,
        run_count / steps,
        f"On {run_count} occasions in {steps} steps, {subject} was clipped to less than a "
        "third of its norm.",
        f"{_RARE_CLASS_ADVICE} {remedy}. Also omit any max_norm.",
        leaves,
    )


def _has_regular_removals(outliers: OutlierCounts, steps: int) -> np.ndarray:
    """Returns whether gradients were regularly skipped or strongly clipped.

    Strong clipping leaves less than a third of the norm. `outliers.run_count` counts these
    events, and consecutive steps count as one event. The result is true if there were at
    least 8 events in `steps` training steps, and they were frequent or large.

    Frequent means at least one event per 500 steps. Large means that `outliers.overshoot`,
    the sum of `norm / threshold - 1` over those gradients, is at least `0.5 * steps`.
    """
    run_count, overshoot = np.asarray(outliers.run_count), np.asarray(outliers.overshoot)
    return (run_count >= 8) & ((run_count >= steps / 500) | (overshoot >= 0.5 * steps))


def _has_large_removals(outliers: OutlierCounts, steps: int) -> np.ndarray:
    """Returns whether very large gradients were skipped or strongly clipped at least twice.

    Two such events (`run_count`) are enough to report. In reinforcement learning they may
    be rare high rewards, and an agent that never learns from those stops reaching them.

    `overshoot` is the sum of `norm / threshold - 1` over those gradients. It must be at
    least 8 per event, which excludes ordinary noise. It must also be at least
    `0.02 * steps`, which excludes a few spikes in a long training run.
    """
    run_count, overshoot = np.asarray(outliers.run_count), np.asarray(outliers.overshoot)
    return (run_count >= 2) & (overshoot >= np.maximum(8.0 * run_count, 0.02 * steps))
