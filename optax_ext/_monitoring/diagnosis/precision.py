"""Reports half-precision problems: updates lost to rounding, and a falling loss scale."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._gradients.upcasting import is_master_weights_state
from optax_ext._monitoring.diagnosis.finding import Finding, format_leaf_list
from optax_ext._monitoring.diagnosis.gradients import find_masked_paths
from optax_ext._monitoring.ordering import get_low_precision_moments
from optax_ext._monitoring.stages import Stage, iterate_stages
from optax_ext._precision.loss_scale import LossScaleState
from optax_ext._precision.rounding import compute_spacing
from optax_ext._precision.stochastic import is_rounding_state
from optax_ext._statistics.collect import StatisticsState, get_labels
from optax_ext._utils import pytrees

# The loss scale is reported as falling if its last peak is at least this many times its
# current value.
_MIN_FALL_RATIO = 256
# A loss scale that stays at 1 or below is reported only if at least `_MIN_OVERFLOW_COUNT`
# steps, and at least `_MIN_OVERFLOW_FRACTION` of all steps, have overflowed.
_MIN_OVERFLOW_COUNT, _MIN_OVERFLOW_FRACTION = 5, 0.002


def diagnose_loss_scale(
    name: str, state: LossScaleState, min_steps: int
) -> Iterator[Finding]:
    scale, peak, step = float(state.scale), float(state.last_peak), int(state.step)
    min_overflows = max(_MIN_OVERFLOW_COUNT, _MIN_OVERFLOW_FRACTION * step)
    is_stuck = (
        scale <= 1 and peak < 4 and int(state.nonfinite.nonfinite_steps) >= min_overflows
    )
    # A scale that fell early in the run and has had no overflow since is healthy.
    is_recent = int(state.finite_steps) < max(min_steps, step // 4)
    if is_recent and (peak >= _MIN_FALL_RATIO * scale or is_stuck):
        problem = (
            f"Overflows have lowered the loss scale from {peak:g} to {scale:g}, where "
            "small gradients underflow."
        )
        advice = (
            "If activations overflow, no scale helps: compute in bfloat16, or compute the "
            "logits and norms in float32. Otherwise lower the learning rate, or look for "
            "the source of NaN."
        )
        yield Finding("falling_loss_scale", name, scale, problem, advice)


def diagnose_lost_updates(
    named_states: dict[str, Any], opt_state: Any, params: Any
) -> Iterator[Finding]:
    """Yields a finding if half-precision parameters can lose small updates to rounding.

    Parameters are safe if `master_weights` or `round_stochastically` handles them.
    """
    stages = list(iterate_stages(opt_state))
    if any(is_rounding_state(stage.state) for stage in stages):
        return
    if params is None:
        # Optax stores a second moment in the dtype of its parameter, so half-precision
        # moments identify the half-precision parameters.
        trees = [tree for stage in stages for tree in get_low_precision_moments(stage)]
        leaves = {
            k: x for tree in trees for k, x in _get_low_precision_leaves(tree).items()
        }
    else:
        leaves = _get_unprotected_params(opt_state, stages, params)
    evidence = "have half precision, and lose every update below half their spacing"
    if params is not None and (update_sizes := _get_update_sizes(named_states)):
        leaves = {
            path: param
            for path, param in leaves.items()
            if update_sizes.get(path)
            and _compute_lost_fraction(param, update_sizes[path]) >= 0.5
        }
        evidence = "get updates that round to zero in most of their elements"
    if leaves:
        problem = f"{format_leaf_list([x or 'The parameters' for x in leaves])} {evidence}."
        advice = (
            "Wrap the optimizer in stabilize_optimizer or master_weights, or end its chain "
            "with round_stochastically."
        )
        yield Finding("lost_updates", "params", len(leaves), problem, advice, tuple(leaves))


def _get_low_precision_leaves(tree: Any) -> dict[str, jax.Array]:
    items = pytrees.get_inexact_items(tree)
    return {path: leaf for path, leaf in items if pytrees.is_low_precision(leaf)}


def _get_unprotected_params(
    opt_state: Any, stages: list[Stage], params: Any
) -> dict[str, jax.Array]:
    """Returns the half-precision `params` that are trained without a float32 copy."""
    masked_paths, unmasked_paths = find_masked_paths(opt_state)
    copies = [x.state.master for x in stages if is_master_weights_state(x.state)]
    excluded = (masked_paths - unmasked_paths).union(*map(pytrees.get_leaf_paths, copies))
    leaves = _get_low_precision_leaves(params)
    return {path: param for path, param in leaves.items() if path not in excluded}


def _get_update_sizes(named_states: dict[str, Any]) -> dict[str, float]:
    """Returns the root mean square of the last measured update, keyed by leaf path.

    The values come from a per-leaf `collect_statistics` in `named_states` whose name
    contains "update". The result is empty if there is none.
    """
    for name, state in named_states.items():
        is_per_leaf = isinstance(state, StatisticsState) and state.per_leaf is not None
        if is_per_leaf and "update" in name.lower() and np.any(state.per_leaf.norm):
            sizes = np.maximum(state.per_leaf.size, 1)
            rms = np.asarray(state.per_leaf.norm) / np.sqrt(sizes)
            return dict(zip(get_labels(state), rms.tolist(), strict=False))
    return {}


@jax.jit
def _compute_lost_fraction(param: jax.Array, update_size: float) -> jax.Array:
    """Returns the fraction of `param` for which an update of `update_size` is rounded away.

    An element is counted if `update_size` is less than half the distance from that element
    to the next value that `param.dtype` can represent.
    """
    return jnp.mean(
        compute_spacing(pytrees.upcast_array(param), param.dtype) / 2 > update_size
    )
