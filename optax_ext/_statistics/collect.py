"""A transformation that records statistics of gradients, updates or parameters."""

import collections
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._gradients.named import create_named_transformation
from optax_ext._rows.sparse_rows import densify
from optax_ext._statistics.summary import (
    GradientStatistics,
    compute_statistics,
    create_zero_statistics,
)
from optax_ext._utils import counters, shards, states, validation
from optax_ext._utils.pytrees import get_layer_axes, get_leaf_paths, is_inexact
from optax_ext._xla import conditional


class StatisticsState(NamedTuple):
    """The state of `collect_statistics`, stored as `{name: StatisticsState}`.

    Each per-leaf statistic, such as the norm, is stored as one vector with an element for
    each leaf. A pytree of scalars would need thousands of device buffers. It would also
    have the same structure as the parameters, so code that assigns shardings by structure
    would give the scalars the shardings of the parameters.

    Attributes:
        step: The number of calls to `update` so far.
        measured_at: The index of the call, counted from 0, that recorded the statistics.
        overall: The statistics of the whole tree.
        per_leaf: The statistics of each leaf or layer, as vectors that are sorted by path.
            It is None unless `per_leaf` or `stacked` was passed.
        labels: The path of each leaf or layer, as the keys of a dict whose values are None.
        nonfinite: The counts of measurements that found NaN or inf.
    """

    step: jax.Array
    measured_at: jax.Array
    overall: GradientStatistics
    per_leaf: GradientStatistics | None
    labels: Any
    nonfinite: counters.NonfiniteCounts


def collect_statistics(
    name: str = "grad",
    *,
    per_leaf: bool = False,
    every: int | jax.Array = 1,
    stacked: Any | Callable[[Any], Any] = None,
    of: Literal["updates", "params"] = "updates",
    zero_tolerance: validation.Scalar = 0.0,
    axis_name: shards.AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Records `GradientStatistics` for `metrics`, and returns the updates unchanged.

    It measures gradients if it comes before the optimizer in a chain, and updates if it
    comes after the optimizer.

    Args:
        name: The prefix of its keys in `metrics`, as in `grad/norm`.
        per_leaf: Whether to also report each leaf, as in `grad/blocks/0/kernel/norm`.
        every: The interval between measurements, which happen on calls 0, `every`,
            `2 * every` and so on. The other calls do not read the updates, so
            `nonfinite_steps` does not include them.
        stacked: Selects the leaves that stack several layers along one axis, as under
            `jax.lax.scan`. It is a pytree prefix of the parameters, or a function that
            takes the parameters and returns such a prefix. Each leaf of the prefix is False
            (not stacked), True (stacked along axis 0), or the index of the stacked axis.
            Every layer is reported separately, as in `grad/blocks/kernel/0/norm`. Passing
            `stacked` also enables `per_leaf`.
        of: `"updates"` to measure the incoming updates, or `"params"` for the parameters.
        zero_tolerance: The largest magnitude that `num_zeros` counts as zero.
        axis_name: Inside `jax.shard_map`, the mesh axes over which the leaves are sharded.
            Statistics are combined over these axes. Omit a mesh axis that shards the layers
            of a stacked leaf, because that would combine different layers.

    Returns:
        A gradient transformation.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> grads = {"w": jnp.array([3.0, -4.0]), "b": jnp.zeros(2)}
        >>> tx = ox.collect_statistics(per_leaf=True)
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> print(ox.metrics(state)["grad/b/num_zeros"])
        2
    """
    per_leaf = validation.check_bool("per_leaf", per_leaf) or stacked is not None
    every = validation.check_integer("every", every, at_least=1)
    validation.check_choice("of", of, ("updates", "params"))
    tolerance = validation.check_number("zero_tolerance", zero_tolerance, at_least=0)

    def init(params: optax.Params) -> StatisticsState:
        leaves, _, labels = _select_leaves(params, stacked, per_leaf)
        size = sum(math.prod(jnp.shape(leaf)) for leaf in leaves)
        state = StatisticsState(
            step=counters.create_counter(),
            measured_at=counters.create_counter(),
            overall=create_zero_statistics((), size),
            per_leaf=None,
            labels=None,
            nonfinite=counters.NonfiniteCounts.create_zero(),
        )
        if not per_leaf:
            return state
        return state._replace(
            per_leaf=create_zero_statistics((max(len(labels), 1),), size),
            labels=states.replace_empty_with_leaf(dict.fromkeys(labels)),
        )

    def update(updates: Any, state: StatisticsState, params: Any, **extra_args: Any) -> Any:
        mesh_axes = shards.resolve_reduction_axes(axis_name)
        if of == "params" and params is None:
            raise ValueError(
                f"{name!r} measures params: call update(grads, state, params)."
            )
        tree = params if of == "params" else updates
        leaves, layer_axes, labels = _select_leaves(tree, stacked, per_leaf)
        _check_labels(name, state, labels)

        def measure_tree(state: StatisticsState) -> StatisticsState:
            overall, rows = compute_statistics(
                leaves, layer_axes, tolerance, mesh_axes, per_row=per_leaf
            )
            label_order = sorted(range(len(labels)), key=labels.__getitem__)
            return _store_statistics(
                state, overall, rows, jnp.array(label_order, jnp.int32)
            )

        if isinstance(every, int) and every == 1:
            new_state = measure_tree(state)
        else:
            interval = jnp.maximum(jnp.asarray(every).astype(state.step.dtype), 1)
            is_due = state.step % interval == 0
            new_state = conditional.run_conditionally(is_due, measure_tree, state)
        return updates, new_state._replace(step=counters.increment_counter(state.step))

    return create_named_transformation(name, StatisticsState, init, update)


def get_statistics_metrics(state: StatisticsState) -> dict[str, jax.Array]:
    """Returns the statistics in `state` as a flat dict, with keys such as `norm`.

    Per-leaf keys start with the leaf's path, as in `kernel/norm`. The caller prefixes every
    key with the transformation's name.
    """
    metrics = states.copy_tree(
        {
            **state.overall._asdict(),
            "measured_at": state.measured_at,
            **state.nonfinite._asdict(),
        }
    )
    if state.per_leaf is not None and (labels := get_labels(state)):
        for field, vector in state.per_leaf._asdict().items():
            on_host = isinstance(vector, np.ndarray)
            values = np.moveaxis(vector, -1, 0) if on_host else jnp.unstack(vector, axis=-1)
            for label, value in zip(labels, values, strict=True):
                metrics[f"{label}/{field}"] = value
    return metrics


def get_labels(state: StatisticsState) -> list[str]:
    """Returns the sorted paths of the leaves or layers that `state` has statistics for.

    Path `i` corresponds to element `i` of each vector in `state.per_leaf`.
    """
    return sorted(state.labels) if isinstance(state.labels, dict) else []


def _select_leaves(
    tree: Any, stacked: Any, per_leaf: bool
) -> tuple[list[jax.Array], tuple[int | None, ...], list[str]]:
    """Returns the non-empty floating-point leaves of `tree`, their layer axes, and labels.

    A layer axis is the axis along which a leaf stacks layers, or None. A label is the name
    under which statistics are reported: a leaf's path, or `path/layer`.

    If `per_leaf`, there is one label for each layer of a stacked leaf and one for each
    other leaf, in the order of the leaves. Otherwise there are no labels.
    """
    all_leaves = jax.tree.leaves(tree)
    paths = get_leaf_paths(tree) if per_leaf else [""] * len(all_leaves)
    leaves, layer_axes, labels = [], [], []
    for leaf, path, axis in zip(
        all_leaves, paths, get_layer_axes(stacked, tree), strict=True
    ):
        if not is_inexact(leaf) or 0 in np.shape(leaf):
            continue
        leaves.append(leaf if axis is None else densify(leaf))
        layer_axes.append(axis)
        if axis is not None:
            labels += [f"{path}/{layer}".lstrip("/") for layer in range(leaf.shape[axis])]
        elif per_leaf:
            labels.append(path or "leaf")
    if duplicates := [label for label, n in collections.Counter(labels).items() if n > 1]:
        raise ValueError(f"Several leaves have the path {duplicates[0]!r}. Rename one.")
    return leaves, tuple(layer_axes), labels


def _check_labels(name: str, state: StatisticsState, labels: list[str]) -> None:
    """Raises ValueError unless `state` was initialized for the leaf paths in `labels`."""
    if mismatched := set(labels) ^ set(get_labels(state)):
        raise ValueError(
            f"{name!r} was initialized for other leaves: {sorted(mismatched)[:5]} are in "
            f"its state or in the measured tree, but not in both. {states.MIGRATION_HINT}"
        )
    # A restored state can have the expected paths but vectors of another length, because
    # `flax.serialization` drops the saved dict keys that its target lacks.
    if labels and state.per_leaf is not None and len(state.per_leaf.size) != len(labels):
        raise ValueError(
            f"{name!r} was initialized for other leaves: its state has statistics for "
            f"{len(state.per_leaf.size)}, and the measured tree has {len(labels)}. "
            f"{states.MIGRATION_HINT}"
        )


@jax.jit
def _store_statistics(
    state: StatisticsState,
    overall: GradientStatistics,
    rows: GradientStatistics | None,
    label_order: jax.Array,
) -> StatisticsState:
    """Returns `state` with the statistics `overall` and `rows` stored in it.

    `rows` has the statistics of each leaf or layer, or is None. `label_order` is the
    permutation that sorts them by path, which is the order that the state uses.
    """
    rows = state.per_leaf if rows is None else jax.tree.map(lambda x: x[label_order], rows)
    overall, rows = optax.tree.cast_like((overall, rows), (state.overall, state.per_leaf))
    return state._replace(
        measured_at=jnp.copy(state.step),
        overall=overall,
        per_leaf=rows,
        nonfinite=state.nonfinite.record_step(overall.num_nonfinite == 0),
    )
