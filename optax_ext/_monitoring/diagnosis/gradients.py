"""Reports non-finite gradients, unusual per-leaf gradients and unsuitable batch sizes."""

import collections
import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
import optax

from optax_ext._accumulation.noise_scale import NoiseScaleState
from optax_ext._accumulation.state import AccumulateState
from optax_ext._clipping.skip import SkipState
from optax_ext._clipping.stats import ClipState
from optax_ext._gradients.upcasting import get_path_suffixes, is_master_weights_state
from optax_ext._monitoring.diagnosis.finding import Finding, format_leaf_list
from optax_ext._statistics.collect import StatisticsState, get_labels
from optax_ext._utils import states
from optax_ext._utils.pytrees import get_leaf_paths

# Non-finite gradients are reported only if there are at least this many. Fewer may come
# from a few bad batches, or from a dynamic loss scale that is still adjusting.
_MIN_NONFINITE_COUNT = 5
_MIN_NONFINITE_FRACTION = 0.1
_NONFINITE_CAUSES = (
    "Look for a log, square root or division at 0, an empty mask, or float16 overflow."
)

# These limits apply to the root mean square (RMS) of a leaf's gradient, divided by the RMS
# of a typical leaf. The gradient is vanishing below `_VANISHING_RATIO`, and exploding above
# `_EXPLODING_RATIO`.
_VANISHING_RATIO, _EXPLODING_RATIO = 1e-6, 1e4
# A layer's weight matrix is assumed to have at least this many times as many elements as
# the layer's bias.
_MIN_KERNEL_TO_BIAS_SIZE = 4
_BIAS_PATTERN = re.compile(r"(^|[/_])(b|bias)(/\d+)?$")

# Frozen parameters are reported if they contribute this fraction of the squared gradient
# norm. The trained parameters then have less than a third of the global norm, so a spike in
# their gradients is hard to detect in that norm.
_MIN_FROZEN_FRACTION = 0.9

# The batch size is reported only if it differs from the gradient noise scale by this
# factor, because the noise scale is only a rough estimate of the best batch size.
_MIN_NOISE_SCALE_RATIO = 10


def diagnose_nonfinite(
    named_states: dict[str, Any], gradient_names: Collection[str]
) -> Iterator[Finding]:
    """Yields a finding if gradients contain NaN or inf repeatedly.

    It yields at most one, because several of `named_states` may count the same gradients.
    `gradient_names` are the names of the `collect_statistics` that measure gradients.
    """
    collectors = {k: x for k, x in named_states.items() if isinstance(x, StatisticsState)}
    # Only the first transformation in `names` that has a problem is reported. Those that
    # drop non-finite gradients are sorted before `collect_statistics`, because their
    # finding also tells the user that training steps were lost.
    names = sorted(named_states, key=lambda x: (x in collectors, x not in gradient_names))
    leaves, location = _locate_nonfinite(
        {x: collectors[x] for x in names if x in collectors}
    )

    for name in names:
        state = named_states[name]
        if (streak := int(state.nonfinite.consecutive_nonfinite)) < _MIN_NONFINITE_COUNT:
            continue
        problem = f"last {streak} {_describe_inputs(state)} held NaN or inf"
        if name in collectors:
            problem = f"The {problem}, which were passed on. {location}"
            advice = "Wrap the optimizer in skip_spikes."
        else:
            problem = f"Training has stopped: the {problem}, and were dropped. {location}"
            advice = "Check the data."
        advice += f" If the parameters hold NaN, restore a checkpoint. {_NONFINITE_CAUSES}"
        yield Finding("nonfinite_streak", name, streak, problem, advice, leaves)
        return

    for name in names:
        state = named_states[name]
        count, call_count = int(state.nonfinite.nonfinite_steps), _get_call_count(state)
        if count >= max(_MIN_NONFINITE_COUNT, _MIN_NONFINITE_FRACTION * call_count):
            inputs = _describe_inputs(state)
            problem = f"{count} of about {call_count} {inputs} held NaN or inf. {location}"
            advice = (
                f"Inspect the batches on which {name}/nonfinite_steps increases. "
                f"{_NONFINITE_CAUSES}"
            )
            yield Finding("frequent_nonfinite", name, count, problem, advice, leaves)
            return


def _locate_nonfinite(
    collectors: dict[str, StatisticsState],
) -> tuple[tuple[str, ...], str]:
    """Returns the paths of the leaves that held NaN or inf, and a sentence for the user.

    `collectors` maps names to `collect_statistics` states, whose last measurements are
    read.
    """
    for name, state in collectors.items():
        if state.per_leaf is None:
            continue
        labels, counts = get_labels(state), np.asarray(state.per_leaf.num_nonfinite)
        if leaves := tuple(itertools.compress(labels, counts)):
            return leaves, (
                f"{name!r} last saw them in {len(leaves)} of {len(labels)} leaves: "
                f"{format_leaf_list(leaves)}."
            )
    return (), (
        "collect_statistics(per_leaf=True) shows in which leaves, if it comes before any "
        "accumulate, skip_spikes or clipping."
    )


def _describe_inputs(state: Any) -> str:
    """Returns a phrase for messages that names what `state` checks for NaN and inf."""
    if isinstance(state, AccumulateState):
        return "micro-batches (gradient or weight)"
    if isinstance(state, SkipState):
        return "gradients or losses"
    return "measurements" if isinstance(state, StatisticsState) else "gradients"


def _get_call_count(state: Any) -> int:
    if isinstance(state, AccumulateState):
        return int(state.micro_batch_count)
    return int(state.metrics.total_steps if isinstance(state, SkipState) else state.step)


def diagnose_leaves(name: str, state: StatisticsState) -> Iterator[Finding]:
    """Yields findings about leaves whose gradient is zero, unusually small or large."""
    statistics, labels = jax.device_get(state.per_leaf), get_labels(state)
    # Leaves cannot be compared if the whole gradient is zero or not finite.
    if statistics is None or not 0 < float(state.overall.norm) < np.inf:
        return
    # The root mean square (RMS) of each leaf is taken over its nonzero elements only, so
    # that the unused rows of an embedding table do not lower it.
    nonzero_counts = np.maximum(statistics.size - statistics.num_zeros, 1)
    rms = statistics.norm / np.sqrt(nonzero_counts, dtype=np.float64)
    is_nonzero = rms > 0
    # `is_reference` selects the leaves from which the typical RMS is computed. Biases are
    # excluded, because some have a gradient that is only rounding error. For example,
    # softmax cancels the bias of the attention keys.
    is_bias = np.array([bool(_BIAS_PATTERN.search(label)) for label in labels])
    is_reference = is_nonzero & ~is_bias if (is_nonzero & ~is_bias).any() else is_nonzero
    median = np.quantile(rms[is_reference], 0.5, method="lower")
    # If most gradients vanish, `median` is tiny and a normal leaf is far above it. A leaf
    # therefore counts as exploding only if its RMS also exceeds 1.
    is_exploding = rms > max(_EXPLODING_RATIO * median, 1)
    # A leaf's gradient counts as vanishing if its RMS is far below `quartile`, the 75th
    # percentile of the leaves' RMS. The median would not work here: if the gradients of
    # most leaves vanish, the median is tiny too, and no leaf is far below it.
    quartile = np.quantile(rms[is_reference & ~is_exploding], 0.75, method="higher")
    is_weak = rms < _VANISHING_RATIO * quartile
    has_larger_sibling = _has_larger_normal_sibling(labels, statistics.size, ~is_weak)

    def sort_labels(is_selected: np.ndarray, severity: np.ndarray) -> tuple[str, ...]:
        return tuple(
            labels[i] for i in np.argsort(-severity, stable=True) if is_selected[i]
        )

    def describe_leaves(leaves: tuple[str, ...]) -> str:
        return (
            f"On call {int(state.measured_at)}, the gradient of {format_leaf_list(leaves)}"
        )

    if leaves := sort_labels(is_exploding, rms):
        ratio = float(rms.max() / median)
        problem = (
            f"{describe_leaves(leaves)} was up to {ratio:.2g} times that of the median "
            f"leaf (RMS {rms.max():.2g} against {median:.2g})."
        )
        advice = (
            "Check the initialization and the scale of the inputs there, or add "
            "normalization. Clipping with per_leaf=True protects the other leaves."
        )
        yield Finding("exploding_leaves", name, ratio, problem, advice, leaves)
    if leaves := sort_labels(is_nonzero & is_weak & ~has_larger_sibling, -rms):
        smallest = rms[labels.index(leaves[0])]
        ratio = float(smallest / quartile)
        problem = (
            f"{describe_leaves(leaves)} was as little as {ratio:.2g} times that of the "
            f"upper quartile of leaves (RMS {smallest:.2g} against {quartile:.2g})."
        )
        advice = (
            "Look for saturated activations or a small initialization between these leaves "
            "and the loss, or add residual connections or normalization."
        )
        yield Finding("vanishing_leaves", name, ratio, problem, advice, leaves)
    if leaves := sort_labels(~is_nonzero & ~(has_larger_sibling & is_bias), rms):
        problem = (
            f"{describe_leaves(leaves)} was exactly zero "
            f"({len(leaves)} of {len(labels)} leaves)."
        )
        advice = (
            "Unless these leaves are frozen or unused in this batch, look for a parameter "
            "that the loss does not use, a stop_gradient, or dead ReLUs."
        )
        yield Finding("dead_leaves", name, len(leaves), problem, advice, leaves)


def _has_larger_normal_sibling(
    labels: list[str], sizes: np.ndarray, is_normal: np.ndarray
) -> np.ndarray:
    """Returns for each leaf whether its layer has a much larger, non-vanishing leaf.

    The arguments hold, for each leaf, its path, its number of elements, and whether its
    gradient is not vanishing. A true result typically marks a bias next to a weight matrix.
    """
    max_sizes: dict[tuple[str, ...], float] = collections.defaultdict(float)
    for label, size in zip(labels, np.where(is_normal, sizes, 0), strict=True):
        for module in _get_module_paths(label):
            max_sizes[module] = max(max_sizes[module], float(size))
    sibling_sizes = [
        max(max_sizes[x] for x in _get_module_paths(label)) for label in labels
    ]
    return np.array(sibling_sizes) / _MIN_KERNEL_TO_BIAS_SIZE >= sizes


def _get_module_paths(label: str) -> list[tuple[str, ...]]:
    """Returns the possible paths of the layer that owns the parameter at the path `label`.

    The layer's path is normally `label` without its last key. If that key is a number, as
    in `mlp/bias/3`, it may instead be a layer index in an array that holds the biases of
    several layers. The result then also includes `("mlp", "*", "3")`, which all parameters
    of layer 3 share.
    """
    *parent, last = label.split("/")
    return [tuple(parent), (*parent[:-1], "*", last)] if last.isdigit() else [tuple(parent)]


def diagnose_frozen_leaves(
    named_states: dict[str, Any], gradient_names: Collection[str], opt_state: Any
) -> Iterator[Finding]:
    """Yields a finding if frozen parameters dominate the gradient norm.

    Clipping and skipping then cannot detect a spike in the gradients of the trained
    parameters. `named_states` maps transformation names to states. `gradient_names` selects
    the `collect_statistics` states that measure gradients and have run for enough steps.
    """
    leaf_norms = {
        name: dict(
            zip(get_labels(x), np.asarray(x.per_leaf.norm, np.float64), strict=False)
        )
        for name, x in named_states.items()
        if isinstance(x, StatisticsState) and x.per_leaf is not None
    }
    update_norms = [
        x for name, x in leaf_norms.items() if "update" in name.lower() and any(x.values())
    ]
    masked_paths, unmasked_paths = find_masked_paths(_remove_master_copies(opt_state))

    def is_frozen(label: str) -> bool:
        if measured := [norms[label] for norms in update_norms if label in norms]:
            return not any(measured)
        # Check every prefix of the path `label`: a mask may apply to a whole module, and
        # `label` may end in a layer index within an array that holds several layers.
        prefixes = {label.rsplit("/", count)[0] for count in range(label.count("/") + 1)}
        return bool(prefixes & masked_paths and not prefixes & unmasked_paths)

    for norms in (leaf_norms[name] for name in gradient_names if name in leaf_norms):
        frozen = sorted(
            (x for x in norms if norms[x] and is_frozen(x)), key=norms.__getitem__
        )
        if not frozen:
            continue
        frozen_norm = np.linalg.norm([norms[label] for label in frozen])
        fraction = float(frozen_norm / np.linalg.norm(list(norms.values()))) ** 2
        # Find the clipping and skipping transformations whose norm includes the frozen
        # leaves. One that excludes them measures a norm far below `frozen_norm`.
        affected = [
            k for k, x in named_states.items() if _get_last_norm(x) > frozen_norm / 2
        ]
        if fraction >= _MIN_FROZEN_FRACTION and affected:
            leaves = tuple(reversed(frozen))
            evidence = "never move" if update_norms else "have no moments, as if frozen"
            problem = (
                f"{format_leaf_list(leaves)} make up {fraction:.0%} of the squared "
                f"gradient norm, but {evidence}. Spikes in other leaves go undetected."
            )
            advice = (
                "Use the freeze_mask of stabilize_optimizer, or wrap the whole optimizer "
                "in optax.selective_transform."
            )
            yield Finding("frozen_leaves", affected[0], fraction, problem, advice, leaves)
            return


def _remove_master_copies(opt_state: Any) -> Any:
    """Returns `opt_state` with each `master_weights` state replaced by its inner state.

    `master_weights` stores an `optax.MaskedNode` for each parameter that needs no float32
    copy. Those nodes would otherwise be mistaken for frozen parameters.
    """
    return jax.tree.map(
        lambda x: _remove_master_copies(x.inner_state) if is_master_weights_state(x) else x,
        opt_state,
        is_leaf=is_master_weights_state,
    )


def _get_last_norm(state: Any) -> float:
    """Returns the last global gradient norm in a clipping or skipping `state`, or 0."""
    if isinstance(state, SkipState):
        return float(state.metrics.norm)
    is_global = isinstance(state, ClipState) and not state.threshold.ndim
    return float(state.pre_clip_norm) if is_global else 0.0


def find_masked_paths(opt_state: Any) -> tuple[set[str], set[str]]:
    """Returns two sets of parameter paths, from all `optax.masked` states in `opt_state`.

    The first set has the parameters that at least one mask excludes. The second has those
    that at least one mask includes. A parameter that is only in the first set has no
    moments in any branch of an `optax.partition`.
    """

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    masked_paths: set[str] = set()
    unmasked_paths: set[str] = set()
    for _, group in states.find_nodes(
        opt_state, lambda x: isinstance(x, optax.MaskedState)
    ):
        flags = jax.tree.map(is_masked, group.inner_state, is_leaf=is_masked)
        for path, flag in zip(get_leaf_paths(flags), jax.tree.leaves(flags), strict=True):
            (masked_paths if flag else unmasked_paths).update(get_path_suffixes(path))
    return masked_paths, unmasked_paths


def diagnose_batch_size(
    name: str, state: AccumulateState, min_steps: int
) -> Iterator[Finding]:
    """Yields a finding if the accumulated batch size is far from the gradient noise scale.

    It applies only to `accumulate` with the `by_noise_scale` policy. The batch size is the
    total weight, such as the example count, of the micro-batches in one optimizer step.
    """
    policy = state.policy_state
    if not isinstance(policy, NoiseScaleState) or int(policy.estimates) < min_steps:
        return
    noise_scale, window_length = float(policy.noise_scale), int(state.target)
    # The batch size is estimated twice: from the mean micro-batch weight of the last
    # completed step, and from that of the step in progress. The latter may be atypical, so
    # a finding requires both estimates to be far from `noise_scale`.
    mean_weights = [float(policy.micro_weight)]
    if window_weight := float(state.window_totals.weight.high):
        mean_weights.append(window_weight / int(state.window_totals.micro_step))
    smallest, largest = window_length * min(mean_weights), window_length * max(mean_weights)

    if largest * _MIN_NOISE_SCALE_RATIO < noise_scale:
        kind, batch_size = "batch_too_small", largest
        advice = (
            "The steps are mostly noise, as is usual near convergence. Raise max_steps or "
            "the micro-batch size, or lower the learning rate."
        )
    elif smallest > noise_scale * _MIN_NOISE_SCALE_RATIO:
        kind, batch_size = "batch_too_large", smallest
        advice = (
            "A smaller batch should learn as much from less data. Lower min_steps or the "
            "micro-batch size."
        )
    else:
        return
    measured = (
        f"{noise_scale:.3g}" if math.isfinite(noise_scale) else "too large to measure"
    )
    problem = (
        f"A window of {window_length} micro-batches has a weight of {batch_size:.3g}, and "
        f"the gradient noise scale is {measured}."
    )
    yield Finding(kind, name, noise_scale / batch_size, problem, advice)
