"""The state of `clip_by_adaptive_norm`, and the functions that read its statistics."""

import json
import zlib
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._gradients.norms import Norm
from optax_ext._utils import counters, states

OptState = TypeVar("OptState")

# The largest amount that one step can add to `OutlierCounts.overshoot`. The limit keeps a
# single spike from dominating that sum.
_MAX_OVERSHOOT = 1e4


class ClippingStats(NamedTuple):
    """Statistics of clipping since `init` or the last `reset_clipping_stats`.

    Attributes:
        total_steps: The number of finite gradients.
        clipped_steps: The number of gradients in which any leaf was scaled down.
        clipping_frequency: `clipped_steps / total_steps`, or 0 before the first step.
        avg_clipping_ratio: The mean of the norm after clipping divided by the norm before.
            An unclipped step counts as 1, and the value is 1 before the first step.
        avg_pre_clip_norm: The mean global norm before clipping.
        current_threshold: The threshold that was last applied, or the initial one. With
            `per_leaf` or `stacked`, it is the L2 norm of all the thresholds.
    """

    total_steps: jax.Array
    clipped_steps: jax.Array
    clipping_frequency: jax.Array
    avg_clipping_ratio: jax.Array
    avg_pre_clip_norm: jax.Array
    current_threshold: jax.Array


class RunningStats(NamedTuple):
    """The counters and running means that `ClippingStats` is computed from."""

    finite_steps: jax.Array
    clipped_steps: jax.Array
    mean_ratio: counters.CompensatedSum
    mean_norm: counters.CompensatedSum

    @classmethod
    def create_empty(cls) -> "RunningStats":
        counter, mean = counters.create_counter, counters.CompensatedSum.create_zero
        return cls(counter(), counter(), mean(), mean())

    def record_step(
        self, is_finite: jax.Array, is_clipped: jax.Array, ratio: jax.Array, norm: jax.Array
    ) -> "RunningStats":
        """Returns the statistics updated for one step, or unchanged if not `is_finite`."""
        steps = counters.increment_counter(self.finite_steps, is_finite)
        weight = jnp.where(is_finite, 1 / jnp.maximum(steps, 1).astype(jnp.float32), 0)
        return RunningStats(
            steps,
            counters.increment_counter(self.clipped_steps, is_clipped),
            self.mean_ratio.update_mean(ratio, weight),
            self.mean_norm.update_mean(norm, weight),
        )


class OutlierCounts(NamedTuple):
    """Counts clipped and skipped gradients, so that `diagnose` can report recurring ones.

    A gradient is removed if it is skipped, or clipped to less than a third of its norm.
    Each field has the shape of the threshold.

    Attributes:
        steps_over_threshold: The number of finite gradients that were clipped or skipped.
        run_count: The number of sequences of consecutive steps whose gradients were
            removed.
        in_run: Whether the last finite gradient was removed.
        overshoot: The sum of `norm / threshold - 1` over the removed gradients.
    """

    steps_over_threshold: jax.Array
    run_count: jax.Array
    in_run: jax.Array
    overshoot: jax.Array

    @classmethod
    def create_empty(cls, shape: tuple[int, ...] = ()) -> "OutlierCounts":
        return cls(*(jnp.zeros(shape, x) for x in ("uint32", "uint32", "bool", "float32")))

    def record_step(
        self,
        is_finite: jax.Array,
        is_over_threshold: jax.Array,
        is_removed: jax.Array,
        norm: jax.Array,
        limit: jax.Array,
    ) -> "OutlierCounts":
        """Returns the counts updated for one step, or unchanged if not `is_finite`."""
        has_ratio = is_finite & is_removed & (limit > 0)
        ratio = jnp.where(has_ratio, norm, 0) / jnp.where(has_ratio, limit, 1)
        starts_run = is_finite & is_removed & ~self.in_run
        is_over_threshold &= is_finite
        return OutlierCounts(
            counters.increment_counter(self.steps_over_threshold, is_over_threshold),
            counters.increment_counter(self.run_count, starts_run),
            jnp.where(is_finite, is_removed, self.in_run),
            self.overshoot + jnp.clip(ratio - 1, 0, _MAX_OVERSHOOT).astype(jnp.float32),
        )


class ClipState(NamedTuple):
    """State of `clip_by_adaptive_norm`, which stores it in a dict under its `name`.

    Attributes:
        step: The number of steps so far, including those that `skip_spikes` skipped. A
            scheduled threshold is evaluated at this step.
        rule_state: The state of the threshold rule. With `per_leaf`, each of its arrays has
            a leading axis with one element for each separately clipped leaf or layer.
        threshold: The threshold, or vector of thresholds, that was last applied.
        pre_clip_norm: The global norm of the last finite gradient.
        running_stats: The counters and means that `clipping_stats` reports.
        nonfinite: The counts of gradients that contained NaN or inf.
        outliers: The counts of gradients that were clipped heavily, for `diagnose`.
        config: A dict whose only key records the name of the rule and `per_leaf`.
        leaf_paths: With `per_leaf`, the label of each threshold, as returned by
            `encode_leaf_paths`. A label is a leaf's path, or `path/layer` if it is stacked.
    """

    step: jax.Array
    rule_state: Any
    threshold: jax.Array
    pre_clip_norm: jax.Array
    running_stats: RunningStats
    nonfinite: counters.NonfiniteCounts
    # Version 1 pickles lack these fields. The defaults let them load for `migrate_state`.
    outliers: Any = None
    config: Any = None
    leaf_paths: Any = None

    def after_skip(self, **extra_args: Any) -> "ClipState":
        """Advances `step` when an enclosing `skip_spikes` skips the update."""
        return self._replace(step=counters.increment_counter(self.step))


def encode_leaf_paths(labels: list[str]) -> dict[str, np.ndarray]:
    """Encodes the leaf paths in `labels` so that an optimizer state can store them.

    Returns `{checksum: labels as JSON bytes}`, or an empty dict if `labels` is empty.

    The checksum is stored as a dict key because keys are static, so `update` can compare it
    under `jit`. The labels are not stored as keys, because each key would need its own
    array as a value.
    """
    text = json.dumps(labels).encode()
    return {f"{zlib.crc32(text):08x}": np.frombuffer(text, np.uint8)} if labels else {}


def decode_leaf_paths(leaf_paths: Any) -> list[str]:
    """Returns the list of path strings that `encode_leaf_paths` stored in `leaf_paths`."""
    (text,) = leaf_paths.values()
    return json.loads(np.asarray(text).tobytes())


def clipping_stats(opt_state: Any, *, name: str | None = None) -> ClippingStats:
    """Returns the statistics of `clip_by_adaptive_norm`, inside or outside `jit`.

    Args:
        opt_state: The state of the entire optimizer, or an `nnx.Optimizer`.
        name: The `name` that was passed to `clip_by_adaptive_norm`. It is needed only if
            the optimizer contains several of them.

    Returns:
        The statistics. They are copies, which stay valid when the state is donated.
    """
    state = states.find_state(opt_state, ClipState, "clip_by_adaptive_norm", name)
    return _compute_stats(state.running_stats, state.threshold)


def reset_clipping_stats(opt_state: OptState, *, name: str | None = None) -> OptState:
    """Resets the counts and means of `ClippingStats`. The threshold's history is kept.

    Args:
        opt_state: The state of the entire optimizer, or an `nnx.Optimizer`, which is reset
            in place.
        name: The `name` of the `clip_by_adaptive_norm` to reset. By default all are reset.

    Returns:
        The new state, or the same `nnx.Optimizer`.
    """
    optimizer: Any = opt_state
    has_step_variable = states.is_variable(getattr(optimizer, "step", None))
    if hasattr(optimizer, "opt_state") and has_step_variable:
        optimizer.opt_state = reset_clipping_stats(optimizer.opt_state, name=name)
        return opt_state
    if name is not None or not any(states.find_nodes(opt_state, _is_clip_state)):
        # `find_state` is called only for validation. It raises ValueError if `opt_state`
        # has no `ClipState`, or none called `name`.
        states.find_state(opt_state, ClipState, "clip_by_adaptive_norm", name)

    def reset_node(path: tuple, node: Any) -> Any:
        if not _is_clip_state(node) or name not in (None, states.get_name_from_path(path)):
            return node
        running_stats, outliers = jax.tree.map(
            jnp.zeros_like, (node.running_stats, node.outliers)
        )
        return node._replace(running_stats=running_stats, outliers=outliers)

    return jax.tree.map_with_path(reset_node, opt_state, is_leaf=_is_clip_state)


def get_clip_metrics(state: ClipState) -> dict[str, jax.Array]:
    """Returns the entries of `metrics` for `state`, without the name prefix."""
    stats = _compute_stats(state.running_stats, state.threshold)
    others = {"pre_clip_norm": state.pre_clip_norm, **state.nonfinite._asdict()}
    return stats._asdict() | states.copy_tree(others)


def _is_clip_state(node: Any) -> bool:
    return isinstance(node, ClipState)


@jax.jit
def _compute_stats(running_stats: RunningStats, threshold: jax.Array) -> ClippingStats:
    if running_stats.finite_steps.ndim:  # The state has a batch axis from `vmap` or `pmap`.
        return jax.vmap(_compute_stats)(running_stats, threshold)
    steps = jnp.maximum(running_stats.finite_steps, 1).astype(jnp.float32)
    combined = Norm(threshold, jnp.ones_like(threshold)).compute_global_norm().value
    stats = ClippingStats(
        total_steps=running_stats.finite_steps,
        clipped_steps=running_stats.clipped_steps,
        clipping_frequency=running_stats.clipped_steps.astype(jnp.float32) / steps,
        avg_clipping_ratio=jnp.where(
            running_stats.finite_steps > 0, running_stats.mean_ratio.high, 1
        ),
        avg_pre_clip_norm=running_stats.mean_norm.high,
        current_threshold=jnp.where(jnp.isinf(threshold).any(), jnp.inf, combined),
    )
    return states.copy_tree(stats)
