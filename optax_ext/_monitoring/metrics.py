"""Collects the metrics of all transformations into one flat dict, for logging."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._accumulation.state import AccumulateState, get_accumulation_metrics
from optax_ext._clipping.skip import SkipState, get_skip_metrics
from optax_ext._clipping.stats import ClipState, get_clip_metrics
from optax_ext._gradients.upcasting import MasterWeightsState
from optax_ext._monitoring import stages
from optax_ext._monitoring.ordering import check_transformation_order
from optax_ext._precision.loss_scale import LossScaleState, get_loss_scale_metrics
from optax_ext._precision.stochastic import LowPrecisionState, RoundingState
from optax_ext._statistics.collect import StatisticsState, get_statistics_metrics
from optax_ext._utils import states, validation

# Maps the state class of each transformation that has a `name=` argument to the function
# that returns its metrics.
_NAMED_METRICS: dict[type, Callable[[Any], dict[str, jax.Array]]] = {
    AccumulateState: get_accumulation_metrics,
    ClipState: get_clip_metrics,
    LossScaleState: get_loss_scale_metrics,
    SkipState: get_skip_metrics,
    StatisticsState: get_statistics_metrics,
}

# Maps the state class of each transformation without a `name=` argument to the key of its
# only metric, and a function that reads that metric from the state.
_UNNAMED_METRICS: dict[type, tuple[str, Callable[[Any], jax.Array]]] = {
    MasterWeightsState: (
        "master_weights/copied_elements",
        jax.jit(lambda state: jnp.float32(optax.tree.size(state.master))),
    ),
    RoundingState: ("rounding/steps", lambda state: state.rounded_steps),
    LowPrecisionState: ("low_precision_state/steps", lambda state: state.step),
}


def metrics(opt_state: Any) -> dict[str, jax.Array]:
    """Returns all metrics in an optimizer state, inside or outside `jit`.

    The keys are `<name>/<field>` and `<name>/<leaf path>/<field>`, where `<name>` is the
    `name=` of a transformation. The arguments of `optax.inject_hyperparams` have the keys
    `hyperparams/<argument>`. If several groups of an `optax.partition` have the same
    argument, its keys are `hyperparams/<group label>/<argument>`.

    Args:
        opt_state: The whole optimizer state, or an `nnx.Optimizer`.

    Returns:
        A dict of scalars, which stay valid when the state is donated.

    Raises:
        ValueError: The state has no metrics, two transformations have the same name, or the
            transformations are in an order that gives a wrong result.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx = optax.chain(ox.clip_by_adaptive_norm(1.0), optax.sgd(0.1))
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> print(ox.metrics(state)["clip/pre_clip_norm"])
        5.0
    """
    return _collect_metrics(opt_state, jnp.asarray)


def fetch_metrics(opt_state: Any) -> dict[str, Any]:
    """Returns `metrics(opt_state)` as Python numbers, for a logger. Call it outside `jit`.

    Per-leaf statistics are copied from the device as a few vectors, which is much faster
    than copying each scalar.

    Args:
        opt_state: The whole optimizer state, or an `nnx.Optimizer`.

    Returns:
        A dict of Python numbers, with the keys of `metrics`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx = ox.collect_statistics(per_leaf=True)
        >>> _, state = tx.update({"w": jnp.zeros(3)}, tx.init({"w": jnp.zeros(3)}))
        >>> ox.fetch_metrics(state)["grad/w/num_zeros"]
        3
    """
    if any(map(validation.is_traced, jax.tree.leaves(opt_state))):
        raise ValueError("fetch_metrics needs values. Inside jit, call metrics instead.")
    arrays = jax.device_get(_collect_metrics(opt_state, jax.device_get))
    return {key: value.tolist() for key, value in arrays.items()}


def find_named_states(opt_state: Any) -> dict[str, Any]:
    """Returns the states of the transformations in `opt_state`, keyed by their `name=`."""
    return states.find_named_states(opt_state, tuple(_NAMED_METRICS))


def get_unnamed_metrics(opt_state: Any) -> dict[str, jax.Array]:
    """Returns the metrics of the transformations that have no `name=` argument.

    If `opt_state` contains several states of one class, their values are summed.
    """
    totals: dict[str, Any] = {}
    for stage in stages.iterate_stages(opt_state):
        if type(stage.state) in _UNNAMED_METRICS:
            key, read_metric = _UNNAMED_METRICS[type(stage.state)]
            value = read_metric(states.unwrap_variables(stage.state))
            totals[key] = totals[key] + value if key in totals else value
    return states.copy_tree(totals)


def create_empty_state_error(verb: str, opt_state: Any) -> ValueError:
    return ValueError(
        f"Found nothing to {verb} in this {type(opt_state).__name__}. Pass the whole "
        "state, or the nnx.Optimizer, of an optimizer that includes stabilize_optimizer, "
        "accumulate, clip_by_adaptive_norm, skip_spikes, collect_statistics or "
        "dynamic_loss_scale."
    )


def _collect_metrics(opt_state: Any, transfer: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns all metrics in `opt_state` as one flat dict.

    `transfer`, such as `jax.device_get`, is applied to each vector of per-leaf statistics
    before that vector is split into one scalar for each leaf.
    """
    check_transformation_order(opt_state)
    values = _get_hyperparams(opt_state) | get_unnamed_metrics(opt_state)
    for name, state in find_named_states(opt_state).items():
        if isinstance(state, StatisticsState):
            state = state._replace(per_leaf=jax.tree.map(transfer, state.per_leaf))
        for field, value in _NAMED_METRICS[type(state)](state).items():
            if values.setdefault(f"{name}/{field}", value) is not value:
                raise ValueError(
                    f"Two metrics have the key '{name}/{field}'. "
                    "Give one transformation another name with the name= argument."
                )
    if not values:
        raise create_empty_state_error("report", opt_state)
    return values


def _get_hyperparams(opt_state: Any) -> dict[str, jax.Array]:
    uses = collections.defaultdict(list)
    for stage in stages.iterate_stages(opt_state):
        if isinstance(stage.state, optax.InjectStatefulHyperparamsState):
            count, hyperparams = states.unwrap_variables(
                (stage.state.count, stage.state.hyperparams)
            )
            for argument, value in hyperparams.items():
                # Only scalar hyperparameters are reported. Under `vmap`, a scalar has batch
                # axes, so `value` counts as a scalar if it has as many axes as the step
                # counter `count`.
                if jnp.ndim(value) == jnp.ndim(count):
                    uses[argument].append((stage.path, value))
    values = {}
    for argument, items in uses.items():
        prefixes = _choose_key_prefixes([path for path, _ in items])
        for prefix, (_, value) in zip(prefixes, items, strict=True):
            values["/".join(["hyperparams", *prefix, argument])] = value
    return states.copy_tree(values)


def _choose_key_prefixes(paths: list[tuple[stages.Link, ...]]) -> list[tuple[str, ...]]:
    """Returns a distinct metric key prefix for each of `paths`.

    Each path leads to an `optax.inject_hyperparams` state, and all of those states have a
    hyperparameter of the same name. The prefixes distinguish their metrics.

    A prefix contains only the `optax.partition` labels in its path, so that adding a
    wrapper to the optimizer does not change the keys. If two prefixes are then equal, the
    names from `optax.named_chain` are added. If two are still equal, the indices within
    each `optax.chain` are added too.
    """
    if len(paths) == 1:
        return [()]

    def is_label(link: stages.Link) -> bool:
        is_partition = isinstance(link.parent, optax.PartitionState)
        return is_partition and not stages.is_freeze_partition(link.parent)

    def is_name(link: stages.Link) -> bool:
        return isinstance(link.key, str) and len(stages.get_children(link.parent)) > 1

    shared_length = 0
    for links in zip(*paths, strict=False):
        if len({link.key for link in links}) > 1:
            break
        shared_length += 1
    for is_included in (is_label, is_name, lambda _: True):
        prefixes = [
            tuple(
                str(link.key)
                for index, link in enumerate(path)
                if is_label(link) or (index >= shared_length and is_included(link))
            )
            for path in paths
        ]
        if len(set(prefixes)) == len(paths):
            break
    return prefixes
