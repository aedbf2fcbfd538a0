"""Migrates the arrays of transformations without a `name=`, such as Adam's moments.

A saved array is matched to a new one by its state field, such as `mu`, and its parameter's
path, such as `layer/kernel`. The position in the chain is used only to distinguish several
states of one type. Arrays therefore still match after a transformation or a wrapper is
added.
"""

from collections.abc import Iterable, Iterator

import jax
import numpy as np

from optax_ext._checkpoints.context import Migration
from optax_ext._checkpoints.indexing import (
    Fields,
    Leaf,
    Path,
    StateIndex,
    get_labels,
    match_positions,
)

# The keys inside these state fields are not parameter paths, so the `renamed` argument of
# `migrate_state` does not apply to them.
_NON_PARAMETER_FIELDS = ("hyperparams", "weight_seen")
# These fields belong to wrappers and schedules. Training can continue without them, so
# dropping one is a warning instead of an error.
_OPTIONAL_FIELDS = (*_NON_PARAMETER_FIELDS, "master", "rounded_steps", "step")


def migrate_leaves(migration: Migration) -> Fields:
    """Returns the migrated arrays, such as moments, of transformations without a `name=`.

    Each key is the path of an array in the new optimizer state.
    """
    saved_leaves = list(
        _rename_leaves(_remove_discarded(migration.saved, migration), migration)
    )
    saved_groups = _group_leaves(saved_leaves)
    initial_groups = _group_leaves(_remove_discarded(migration.initial, migration))
    result: Fields = {}
    used_paths: set[Path] = set()
    for key, initial in initial_groups.items():
        saved = saved_groups.get(key, {})
        matches = match_positions(saved, initial)
        for position, leaf in initial.items():
            sources = [saved[matches[position]]] if position in matches else []
            if not sources and leaf.field == "count":
                sources = _find_repartitioned_counts(saved, initial)
            if not sources:
                migration.not_carried.append(f"{leaf.label} at {'/'.join(position)!r}")
                continue
            used_paths.update(source.path for source in sources)
            result[leaf.path] = _migrate_leaf(sources[0], leaf, migration)

    initial_fields = {leaf.field for leaf in migration.initial.leaves}
    for leaf in saved_leaves:
        if leaf.path not in used_paths:
            has_counterpart = _get_group_key(leaf) in initial_groups
            _report_unused_leaf(
                leaf, has_counterpart, leaf.field in initial_fields, migration
            )
    return result


def _remove_discarded(index: StateIndex, migration: Migration) -> Iterator[Leaf]:
    """Yields the arrays in `index.leaves` that `migration.discard` does not name.

    A step count is also omitted if all other fields of the same state are discarded.
    """
    discard = set(migration.discard)
    for leaf in index.leaves:
        is_orphaned_count = leaf.siblings and discard.issuperset(leaf.siblings)
        if not is_orphaned_count and discard.isdisjoint((leaf.field, leaf.label)):
            yield leaf


def _rename_leaves(leaves: Iterable[Leaf], migration: Migration) -> Iterator[Leaf]:
    for leaf in leaves:
        if leaf.field in _NON_PARAMETER_FIELDS:
            yield leaf
        elif (parameter := migration.rename_parameter(leaf.parameter)) is not None:
            yield leaf._replace(parameter=parameter)


def _get_group_key(leaf: Leaf) -> tuple:
    return leaf.field, leaf.parameter, leaf.siblings


def _group_leaves(leaves: Iterable[Leaf]) -> dict[tuple, dict[Path, Leaf]]:
    """Returns the state arrays `leaves`, grouped by state field and parameter path.

    Each group is a dict. It maps the path of a transformation's state to that
    transformation's array.
    """
    groups: dict[tuple, dict[Path, Leaf]] = {}
    for leaf in leaves:
        groups.setdefault(_get_group_key(leaf), {}).setdefault(leaf.position, leaf)
    return groups


def _find_repartitioned_counts(
    saved: dict[Path, Leaf], initial: dict[Path, Leaf]
) -> list[Leaf]:
    """Returns the saved step counts from which a new `optax.partition` branch continues.

    Both arguments map the path of a state to its step count. When a partition is added,
    removed or relabeled, moments are still matched by their parameter's path, but a step
    count has no such path. This function selects the `saved` counts whose partition labels
    no longer occur in `initial`, and returns those that equal their maximum.
    """
    labels = {get_labels(position) for position in initial}
    counts = [leaf for leaf in saved.values() if get_labels(leaf.position) not in labels]
    largest = max((np.max(leaf.value) for leaf in counts), default=0)
    return [leaf for leaf in counts if np.max(leaf.value) == largest]


def _migrate_leaf(saved: Leaf, initial: Leaf, migration: Migration) -> jax.typing.ArrayLike:
    """Returns the migrated value of the array `initial`, which is usually `saved.value`.

    Any difference in shape, precision or optimizer class is recorded in `migration`.
    """
    saved_type, initial_type = jax.typeof(saved.value), jax.typeof(initial.value)
    if saved_type.shape != initial_type.shape:
        description = (
            f"{saved.label} of shape {saved_type.shape}, which is now {initial_type.shape}"
        )
        if saved.parameter and saved.field not in _NON_PARAMETER_FIELDS:
            migration.unmatched_parameters.append(description)
        else:
            migration.unmatched_fields[saved.label] = description
        return initial.value
    if saved.field == "hyperparams":
        return _migrate_hyperparameter(saved, initial, migration)
    if saved_type.dtype.itemsize > initial_type.dtype.itemsize:
        migration.not_carried.append(
            f"the precision of {saved.field}, now {initial_type.dtype}"
        )

    saved_class = migration.saved.class_names.get(saved.position)
    initial_class = migration.initial.class_names.get(initial.position)
    if saved.field != "count" and saved_class and initial_class not in (None, saved_class):
        migration.changes.append(
            f"The optimizer changed: {saved.field} was saved by a {saved_class} and now "
            f"belongs to a {initial_class}. If it has another meaning there, pass "
            f"{saved.field!r} in discard= to reinitialize it."
        )
    return saved.value


def _migrate_hyperparameter(
    saved: Leaf, initial: Leaf, migration: Migration
) -> jax.typing.ArrayLike:
    """Returns the value of a hyperparameter of `optax.inject_hyperparams`."""
    if _is_scheduled(initial, migration.initial):
        return saved.value  # The schedule overwrites this value in the next update.
    if _is_scheduled(saved, migration.saved):
        migration.not_carried.append(
            f"the schedule of {saved.label}, which is now a constant"
        )
        return initial.value
    # A training loop may overwrite a constant hyperparameter, for example to lower the
    # learning rate on a plateau, so the saved value is kept. A different initial value
    # could also be a deliberate change of configuration, so the user gets a warning.
    saved_value, value = np.asarray(saved.value), np.asarray(initial.value)
    if not np.array_equal(saved_value.astype(value.dtype), value):
        migration.changes.append(
            f"{saved.label} keeps its saved value {saved_value!s}, but the optimizer was "
            f"created with {value!s}. To use {value!s}, pass discard=[{saved.label!r}]."
        )
    return saved.value


def _is_scheduled(hyperparameter: Leaf, index: StateIndex) -> bool:
    prefix = (*hyperparameter.position, "hyperparams_states", hyperparameter.parameter)
    return any(leaf.path[: len(prefix)] == prefix for leaf in index.leaves)


def _report_unused_leaf(
    leaf: Leaf, has_counterpart: bool, has_field: bool, migration: Migration
) -> None:
    """Records a warning or an error for a saved array that the new state does not use.

    Args:
        leaf: The saved leaf.
        has_counterpart: Whether the new state has an array for the same field and
            parameter, in another transformation.
        has_field: Whether the new state has a field named `leaf.field`.
        migration: Receives the message for the warning or the error.
    """
    if leaf.field == "count":
        required = [field for field in leaf.siblings if field not in _OPTIONAL_FIELDS]
        if has_counterpart or not required:
            migration.not_carried.append(f"count at {'/'.join(leaf.position)!r}")
        else:
            for field in required:
                migration.unmatched_fields.setdefault(field, f"{field} and its count")
    elif leaf.field in _OPTIONAL_FIELDS or migration.initial.is_masked(
        leaf.field, leaf.parameter
    ):
        migration.not_carried.append(leaf.label)
    elif has_field and leaf.parameter and not has_counterpart:
        migration.unmatched_parameters.append(leaf.label)
    else:
        migration.unmatched_fields.setdefault(leaf.field, leaf.field)
