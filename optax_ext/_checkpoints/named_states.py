"""Migrates the states of the transformations that have a `name=` argument.

A saved state is matched to a current one by its name and its kind, such as clipping or
accumulation. Each state is represented as `Fields`, a flat dict from paths to arrays. Each
kind has a function that takes the saved state and the newly initialized state, and returns
the arrays to overwrite. All other arrays keep their initial values.
"""

import urllib.parse
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._checkpoints.context import Migration
from optax_ext._checkpoints.indexing import (
    Fields,
    Path,
    flatten_state,
    match_positions,
    normalize_parameter_path,
    prefix_fields,
    remove_fields,
    select_fields,
)
from optax_ext._checkpoints.upgrade import upgrade_fields
from optax_ext._clipping import quantile, spike
from optax_ext._clipping.stats import decode_leaf_paths
from optax_ext._utils import states, validation

# With `per_leaf=True`, the arrays in these fields of `ClipState` have a leading axis, with
# one element for each parameter leaf that is clipped separately.
_PER_LEAF_CLIP_FIELDS = ("rule_state", "threshold", "outliers")
# The "quantile" and "spike" thresholds each keep a buffer of recent gradient norms. This
# dict gives the path of that buffer within the threshold's state.
_NORM_WINDOW_PATHS = {"quantile": (), "spike": ("window",)}


class _StatePair(NamedTuple):
    """The saved and the newly initialized state of the transformation called `name`.

    Each state is a flat dict from paths to arrays.
    """

    name: str
    saved: Fields
    initial: Fields

    def get_settings(self, setting: str) -> list[str | None]:
        """Returns `[saved value, current value]` of the option `setting`, as strings.

        A value is None if the state does not store it, as in checkpoint format version 1.
        """
        configs = ("".join(_get_keys(x, "config")) for x in (self.saved, self.initial))
        return [dict(urllib.parse.parse_qsl(config)).get(setting) for config in configs]


def migrate_named_states(migration: Migration) -> Fields:
    """Returns the migrated arrays of all transformations that have a `name=` argument.

    Each key is the path of an array in the new optimizer state.
    """
    saved_groups = _group_states(migration.saved.named_states, migration)
    initial_groups = _group_states(migration.initial.named_states, migration)
    result: Fields = {}
    for name, kind in sorted({*saved_groups, *initial_groups}):
        saved = saved_groups.get((name, kind), {})
        initial = initial_groups.get((name, kind), {})
        matches = match_positions(saved, initial)
        for position, source in matches.items():
            pair = _StatePair(name, saved[source], initial[position])
            fields = _MIGRATION_FUNCTIONS[kind](pair, migration)
            result |= prefix_fields(remove_fields(fields, "config"), *position)

        removed = saved.keys() - matches.values()
        if any(_get_window_weight(saved[position]) for position in removed):
            migration.unmatched_fields[name] = f"open window of {name!r}"
        for position in sorted(removed | (initial.keys() - matches.keys())):
            migration.not_carried.append(f"the state at {'/'.join(position)!r}")
    return result


def _group_states(
    named_states: dict[Path, Fields], migration: Migration
) -> dict[tuple[str, str], dict[Path, Fields]]:
    """Upgrades `named_states` to the current format, and groups them by name and kind.

    The result is `{(name, kind): {path of the state: its arrays}}`, where `kind` is a key
    of `_MIGRATION_FUNCTIONS`. States whose name is in `migration.discard` are omitted.
    """
    groups: dict[tuple[str, str], dict[Path, Fields]] = {}
    for position, fields in named_states.items():
        name = states.get_name_from_key(position[-1])
        validation.check_unbatched(name, fields["nonfinite", "nonfinite_steps"])
        if name not in migration.discard:
            fields = upgrade_fields(fields)
            (kind,) = _MIGRATION_FUNCTIONS.keys() & {path[0] for path in fields}
            groups.setdefault((name, kind), {})[position] = fields
    return groups


def _migrate_clip(pair: _StatePair, migration: Migration) -> Fields:
    result = remove_fields(pair.saved, *_PER_LEAF_CLIP_FIELDS, "leaf_paths")
    saved_shape, shape = (np.shape(x["threshold",]) for x in (pair.saved, pair.initial))
    if not saved_shape and not shape:
        return result | _migrate_clip_history(pair, migration)

    saved_paths, paths = _get_leaf_paths(pair.saved), _get_leaf_paths(pair.initial)
    if saved_paths and paths:
        rows = migration.match_rows(f"in {pair.name!r}, the history", saved_paths, paths)
    elif saved_shape == shape and not migration.renamed:
        # Checkpoint format version 1 did not store the parameter paths. The number of
        # leaves is unchanged, so the per-leaf clipping states are matched by index.
        rows = list(range(len(paths)))
    else:
        migration.not_carried.append(f"the history of {pair.name!r}")
        return result

    saved, initial = jax.device_get((pair.saved, pair.initial))
    histories = []
    for index, row in enumerate(rows):
        history = _get_clip_row(initial, index)
        if row is not None:
            row_pair = _StatePair(pair.name, _get_clip_row(saved, row), history)
            history = history | _migrate_clip_history(row_pair, migration)
        histories.append(remove_fields(history, "config"))
    return result | {path: np.stack([x[path] for x in histories]) for path in histories[0]}


def _get_leaf_paths(fields: Fields) -> list[str]:
    """Returns the parameter paths that a flattened per-leaf `ClipState` stores, or `[]`."""
    if not _get_keys(fields, "leaf_paths"):
        return []
    return decode_leaf_paths(select_fields(fields, "leaf_paths"))


def _get_clip_row(fields: Fields, row: int) -> Fields:
    """Returns the clipping state of the parameter leaf with the index `row`.

    `fields` is a flattened `ClipState` with `per_leaf=True`. The result has element `row`
    of each per-leaf array, and the `config` entries, which all leaves share.
    """
    config = prefix_fields(select_fields(fields, "config"), "config")
    return config | {k: x[row] for k, x in fields.items() if k[0] in _PER_LEAF_CLIP_FIELDS}


def _migrate_clip_history(pair: _StatePair, migration: Migration) -> Fields:
    """Returns the saved `rule_state`, `threshold` and `outliers` of a clipping state.

    `rule_state` holds the statistics from which the threshold is computed. If it cannot be
    migrated, the result is empty, so that all three fields keep their initial values.
    """
    history = _migrate_history(pair, "rule_state", "threshold", migration)
    if history is None:
        return {}
    return history | {
        k: x for k, x in pair.saved.items() if k[0] in ("threshold", "outliers")
    }


def _migrate_skip(pair: _StatePair, migration: Migration) -> Fields:
    result = remove_fields(pair.saved, "rule_state", "value_rule_state")
    result |= _migrate_history(pair, "rule_state", "threshold", migration) or {}
    # `value_rule_state` holds past losses for the `value_threshold` option. Checkpoint
    # format version 1 stored them even if that option was not set. They are migrated only
    # if the saved or the new state uses the option, and are otherwise dropped without a
    # warning.
    saved_value_rule, _ = pair.get_settings("value_threshold")
    if saved_value_rule or select_fields(pair.initial, "value_rule_state"):
        history = _migrate_history(pair, "value_rule_state", "value_threshold", migration)
        result |= history or {}
    return result


def _migrate_accumulate(pair: _StatePair, migration: Migration) -> Fields:
    result = remove_fields(pair.saved, "policy_state", "accumulator")
    policy_state = _migrate_history(pair, "policy_state", "policy", migration)
    _, policy = pair.get_settings("policy")
    if policy_state is None and policy == "noise_scale" and _get_window_weight(pair.saved):
        # The state was saved partway through an accumulation, under a policy that did not
        # record the micro-batches' squared gradient norms. The `by_noise_scale` policy
        # needs them, and an infinite `mean_of_squares` makes it ignore this accumulation.
        result["window_totals", "mean_of_squares"] = np.inf
    return result | (policy_state or {}) | _migrate_accumulator(pair, migration)


def _migrate_accumulator(pair: _StatePair, migration: Migration) -> Fields:
    """Returns the partly accumulated gradients of a saved `accumulate` state, by path.

    If `reduction` changed between "mean" and "sum", they are rescaled accordingly.
    """
    weight = _get_window_weight(pair.saved)
    saved_reduction, reduction = pair.get_settings("reduction")
    factor = None
    if weight and saved_reduction not in (None, reduction):
        factor = np.float32(weight if reduction == "sum" else 1 / weight)

    result, paths = {}, _get_accumulator_paths(pair.initial)
    for saved_parameter, saved_path in _get_accumulator_paths(pair.saved).items():
        if (parameter := migration.rename_parameter(saved_parameter)) is None:
            continue
        gradient, path = pair.saved[saved_path], paths.pop(parameter, None)
        description = f"the open window of {pair.name!r} for {parameter!r}"
        if path is not None and np.shape(gradient) == np.shape(pair.initial[path]):
            result[path] = gradient if factor is None else gradient * factor
        elif not weight:
            continue  # Nothing was accumulated, so `gradient` is stale and can be dropped.
        elif migration.initial.is_masked("accumulator", parameter):
            migration.not_carried.append(description)
        else:
            migration.unmatched_parameters.append(description)
    if weight:
        migration.not_carried += [
            f"in {pair.name!r}, the open window of {x!r}" for x in paths
        ]
    return result


def _get_accumulator_paths(fields: Fields) -> dict[str, Path]:
    """Returns a dict from each parameter's path to the key of its accumulated gradient.

    `fields` is a flattened `accumulate` state, and the keys refer to it. Only
    floating-point and complex parameters are included.
    """
    return {
        normalize_parameter_path("/".join(path[1:])): path
        for path, value in fields.items()
        if path[0] == "accumulator" and jnp.issubdtype(value.dtype, jnp.inexact)
    }


def _get_window_weight(fields: Fields) -> float:
    """Returns the total weight of the micro-batches accumulated since the last step.

    `fields` is a flattened state. The result is 0 unless it is a state of `accumulate`.
    """
    return float(fields.get(("window_totals", "weight", "high"), 0))


def _migrate_statistics(pair: _StatePair, migration: Migration) -> Fields:
    result = remove_fields(pair.saved, "per_leaf", "labels")
    saved, initial = (select_fields(x, "per_leaf") for x in (pair.saved, pair.initial))
    saved_labels, labels = (_get_keys(x, "labels") for x in (pair.saved, pair.initial))
    description = f"in {pair.name!r}, the statistics"
    if saved_labels and labels:
        rows = migration.match_rows(description, saved_labels, labels)
        saved, initial = jax.device_get((saved, initial))
        for path, values in initial.items():
            result["per_leaf", *path] = np.stack(
                [
                    values[i] if row is None else saved[path][row]
                    for i, row in enumerate(rows)
                ]
            )
    elif len(saved.get(("size",), ())) == len(initial.get(("size",), ())):
        # Flax NNX checkpoints omit `labels`, the parameter paths, because that field has no
        # arrays. The number of leaves is unchanged, so the statistics are matched by index.
        result |= prefix_fields(saved, "per_leaf")
    else:
        migration.not_carried.append(f"{description} of each leaf")
    return result


def _migrate_history(
    pair: _StatePair, field: str, setting: str, migration: Migration
) -> Fields | None:
    """Returns the saved arrays under `field`, or None if they must be reinitialized.

    Args:
        pair: The saved and the newly initialized state of one transformation.
        field: The field of that state, such as "rule_state", that holds the statistics of a
            threshold rule (which adapts a threshold) or of an accumulation policy (which
            chooses the number of micro-batches per step).
        setting: The option, such as "threshold", under which the state's `config` stores
            the kind of rule or policy.
        migration: If this function returns None, it appends a description of the
            discarded statistics to `migration.not_carried`.
    """
    saved, initial = (select_fields(x, field) for x in (pair.saved, pair.initial))
    saved_kind, kind = pair.get_settings(setting)
    if saved_kind is None:
        # Checkpoint format version 1 did not store the kind of rule. A saved `ascending`
        # array indicates the quantile rule. Otherwise the kind is assumed to be unchanged.
        saved_kind = "quantile" if ("ascending",) in saved and kind != "custom" else kind
    if saved_kind in _NORM_WINDOW_PATHS and kind in _NORM_WINDOW_PATHS:
        saved_window = select_fields(saved, *_NORM_WINDOW_PATHS[saved_kind])
        if ("recent",) in saved_window:
            history = saved if saved_kind == kind else None
            return prefix_fields(
                _resize_window(saved_window, history, initial, kind), field
            )
    shapes = [{path: np.shape(x) for path, x in xs.items()} for xs in (saved, initial)]
    if saved_kind == kind and shapes[0] == shapes[1]:
        return prefix_fields(saved, field)
    migration.not_carried.append(f"in {pair.name!r}, the history of its {setting}")
    return None


def _resize_window(
    saved_window: Fields, saved_history: Fields | None, initial: Fields, kind: str
) -> Fields:
    """Returns the new state of an adaptive threshold, filled with the saved gradient norms.

    `saved_window` is the saved buffer of recent norms. `initial` is the newly initialized
    state, which determines the new buffer's length. `kind` is the new threshold's type,
    "quantile" or "spike". `saved_history` is the threshold's complete saved state, or None
    if its type has changed.
    """
    norms = np.asarray(saved_window["recent",])[: int(saved_window["filled",])]
    path = _NORM_WINDOW_PATHS[kind]
    length = len(initial[*path, "recent"])
    if kind == "spike" and saved_history is None:
        return flatten_state(spike.create_spike_state(norms, length))
    window = flatten_state(quantile.create_quantile_state(norms, length))
    return (saved_history or {}) | prefix_fields(window, *path)


def _get_keys(fields: Fields, field: str) -> list[str]:
    """Returns the sorted keys of the dict named `field` in the flattened state `fields`.

    States store strings, such as parameter paths, as dict keys, because arrays cannot hold
    them.
    """
    return sorted(path[0] for path in select_fields(fields, field) if path)


# The migration function for each state class. A checkpoint may not record classes, so each
# key is the name of a field that only that state class has.
_MIGRATION_FUNCTIONS: dict[str, Callable[[_StatePair, Migration], Fields]] = {
    "weight_before": _migrate_accumulate,
    "pre_clip_norm": _migrate_clip,
    "metrics": _migrate_skip,
    "measured_at": _migrate_statistics,
    "last_peak": lambda pair, migration: pair.saved,  # `dynamic_loss_scale`
}
