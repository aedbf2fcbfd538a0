"""Calls the inner optimizer of a wrapper such as `accumulate` or `skip_spikes`."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._gradients.update_collector import COLLECTOR_ARGUMENT
from optax_ext._rows.sparse_rows import LazyRowsState, densify, is_sparse
from optax_ext._utils import states, validation
from optax_ext._utils.pytrees import (
    get_inexact_leaves,
    has_same_shapes,
    is_inexact,
    replace_inexact_leaves,
)
from optax_ext._xla import conditional, hints

# The name of the keyword argument that passes a `StackedPaths` to sparse optimizers.
_STACKED_ARGUMENT = "stacked_paths"

# Extra arguments that are meant for this library's transformations. They are not passed to
# an inner optimizer that would reject them.
_LIBRARY_ARGUMENTS = frozenset(
    ["weight", "value", "flush", "overflowed", _STACKED_ARGUMENT, COLLECTOR_ARGUMENT]
)

# The states of the optax transformations that raise TypeError for an unknown keyword.
_STRICT_STATES = (
    optax.contrib.SAMState,
    optax.ScaleByBacktrackingLinesearchState,
    optax.ScaleByZoomLinesearchState,
)


def check_transformation(
    inner: Any, name: str = "inner"
) -> optax.GradientTransformationExtraArgs:
    """Validates `inner`, and returns it as a transformation that takes extra arguments."""
    if isinstance(inner, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not isinstance(inner, optax.GradientTransformation):
        raise ValueError(
            f"{name} must be an optax.GradientTransformation such as optax.adam(1e-3), "
            f"got {inner!r}."
        )
    return optax.with_extra_args_support(inner)


def is_accumulation_state(state: Any) -> bool:
    """Returns whether `state` belongs to `accumulate`, `MultiSteps` or `apply_every`."""
    return isinstance(state, optax.MultiStepsState | optax.ApplyEvery) or (
        _is_wrapper_state(state) and hasattr(state, "accumulator")
    )


def _is_wrapper_state(state: Any) -> bool:
    """Returns whether `state` belongs to one of this library's wrappers of an optimizer."""
    return type(state).__module__.startswith("optax_ext.") and hasattr(state, "inner_state")


class InnerUpdate(NamedTuple):
    """`inner.update` with its parameters and extra arguments already bound."""

    inner: optax.GradientTransformationExtraArgs
    params: optax.Params | None
    extra_args: dict[str, Any]

    def __call__(self, grads: optax.Updates, state: Any) -> tuple[optax.Updates, Any]:
        """Returns the updates and the new state, after validating both.

        Leaves of `grads` that are not floating point are returned unchanged.
        """
        inner_grads = jax.tree.map(_replace_float0, grads)
        extra_args = _select_extra_args(self.inner, state, self.extra_args)
        updates, new_state = self.inner.update(
            inner_grads, state, self.params, **extra_args
        )
        validation.check_no_truncation(
            "inner", *_exclude_state_of_integer_params(inner_grads, state, new_state)
        )
        if not has_same_shapes(inner_grads, updates):
            raise ValueError(
                "inner must return updates with the shapes of the gradients, because zeros "
                "of those shapes are returned when it does not run. Expected "
                f"{jax.tree.map(np.shape, inner_grads)}, got "
                f"{jax.tree.map(np.shape, updates)}."
            )
        updates = jax.tree.map(
            lambda grad, update: update if is_inexact(grad) else grad, grads, updates
        )
        return updates, new_state


def _replace_float0(leaf: Any) -> Any:
    # The gradient of an integer has dtype float0, on which optax cannot do arithmetic.
    is_float0 = getattr(leaf, "dtype", None) == jax.dtypes.float0
    return jnp.zeros(leaf.shape, jnp.int32) if is_float0 else leaf


def _exclude_state_of_integer_params(
    grads: optax.Updates, *opt_states: Any
) -> Iterator[list[Any]]:
    """Yields the leaves of each state, except those that belong to an integer parameter.

    Such a parameter is never trained, so it does not matter if its moments are truncated.
    """
    paths = {path for path, x in jax.tree.leaves_with_path(grads) if not is_inexact(x)}
    for state in opt_states:
        yield [
            leaf
            for path, leaf in jax.tree.leaves_with_path(state)
            if not any(path[start:] in paths for start in range(len(path) + 1))
        ]


def _select_extra_args(
    inner: optax.GradientTransformationExtraArgs, state: Any, extra_args: dict[str, Any]
) -> dict[str, Any]:
    """Returns `extra_args` without the library's arguments that `inner` would reject.

    Raises:
        ValueError: One part of `inner` rejects an argument that another part needs.
    """
    names = _LIBRARY_ARGUMENTS.intersection(extra_args)
    if not names:
        return extra_args
    rejected = _find_rejected_arguments(inner, state, names, extra_args.get("value_fn"))
    for name in sorted(rejected):
        if any(states.find_nodes(state, functools.partial(_needs_argument, name))):
            raise ValueError(
                "One part of inner, such as SAM or a line search, rejects the argument "
                f"{name}=, which another part needs. Wrap the part that rejects it in "
                "skip_spikes(part, jnp.inf), which does not pass that argument to it."
            )
    return {name: value for name, value in extra_args.items() if name not in rejected}


def _find_rejected_arguments(
    inner: optax.GradientTransformationExtraArgs,
    state: Any,
    names: frozenset[str],
    value_fn: Any,
) -> frozenset[str]:
    """Returns the keywords among `names` for which `inner.update` would raise TypeError."""
    parameters = inspect.signature(inner.update).parameters
    accepted = names
    if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        accepted = accepted.intersection(parameters)
    # SAM and the line searches reject unknown keywords. `optax.chain` hides their
    # signatures, so they are detected by their state types. The search stops at this
    # library's wrappers, because each wrapper filters the keywords for its own optimizer.
    for node in jax.tree.leaves(
        state, is_leaf=lambda x: isinstance(x, _STRICT_STATES) or _is_wrapper_state(x)
    ):
        if isinstance(node, optax.contrib.SAMState):
            return names
        if isinstance(node, _STRICT_STATES) and value_fn is not None:
            # A line search takes `value`, and passes other keywords on to `value_fn`.
            accepted &= {"value", *inspect.signature(value_fn).parameters}
    return names - accepted


def _needs_argument(name: str, state: Any) -> bool:
    """Returns whether the transformation with this `state` needs the keyword `name`."""
    if name in ("weight", "flush", "overflowed"):
        # These fields identify the states of `accumulate` and `on_weight`.
        fields = getattr(state, "_fields", ())
        return "weight_before" in fields or "weight_seen" in fields
    return name == _STACKED_ARGUMENT and _is_lazy_rows_state(state)


def _is_lazy_rows_state(state: Any) -> bool:
    return isinstance(state, LazyRowsState)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StackedPaths:
    """The key paths of dense gradients that were `SparseRows` with `stacked=True`.

    `stacked=True` means that one array holds several embedding tables, and that flag is
    lost when the gradient is converted to a dense array. A wrapper that converts it passes
    this object as an extra argument, so that sparse optimizers can still identify the rows.
    """

    paths: frozenset[tuple]


def add_stacked_paths(
    extra_args: dict[str, Any], grads: Any, inner_grads: Any, inner_state: Any
) -> dict[str, Any]:
    """Returns `extra_args` plus the paths of stacked gradients that were densified.

    These are the leaves that are `SparseRows` with `stacked=True` in `grads`, but dense in
    `inner_grads`. Such a leaf holds several embedding tables in one array. A sparse
    optimizer cannot detect that from the dense array, so it needs the path. Nothing is
    added unless `inner_state` contains the state of a sparse optimizer.
    """
    paths = _find_sparse_stacks(grads) - _find_sparse_stacks(inner_grads)
    if not paths or not any(states.find_nodes(inner_state, _is_lazy_rows_state)):
        return extra_args
    extra_args = dict(extra_args)
    paths |= take_stacked_paths(extra_args)
    return extra_args | {_STACKED_ARGUMENT: StackedPaths(paths)}


def take_stacked_paths(extra_args: dict[str, Any]) -> frozenset[tuple]:
    """Removes the `StackedPaths` from `extra_args`, if any, and returns the key paths."""
    return extra_args.pop(_STACKED_ARGUMENT, StackedPaths(frozenset())).paths


def _find_sparse_stacks(grads: Any) -> frozenset[tuple]:
    leaves = jax.tree.leaves_with_path(grads)
    return frozenset(path for path, grad in leaves if is_sparse(grad) and grad.stacked)


def update_conditionally(
    usually_true: jax.Array, call: InnerUpdate, grads: optax.Updates, state: optax.OptState
) -> tuple[optax.Updates, optax.OptState]:
    """Runs the optimizer `call` on `grads` and `state` if `usually_true` is true.

    Returns the updates and the new state. If `usually_true` is false, it returns zero
    updates and `state`. `SparseRows` in `grads` are densified unless the optimizer accepts
    them.
    """
    inner_grads, update_template = _match_sparsity(call, grads, state)
    call = call._replace(
        extra_args=add_stacked_paths(call.extra_args, grads, inner_grads, state)
    )

    def run_inner(carry: tuple[list[jax.Array], Any]) -> tuple[list[jax.Array], Any]:
        updates, new_state = call(inner_grads, carry[1])
        return get_inexact_leaves(updates), new_state

    zeros = [
        jnp.full_like(leaf, hints.create_unshared_zero(leaf))
        for leaf in get_inexact_leaves(update_template)
    ]
    # With `speculate`, the optimizer always runs, and a `where` discards its result on a
    # skipped step. For sparse gradients that is too slow, because the `where` would read
    # and write the optimizer state of the entire embedding table.
    is_dense = not any(map(is_sparse, jax.tree.leaves(inner_grads)))
    leaves, new_state = conditional.run_conditionally(
        usually_true, run_inner, (zeros, state), speculate=is_dense
    )
    return replace_inexact_leaves(update_template, leaves), new_state


def _match_sparsity(
    call: InnerUpdate, grads: Any, state: optax.OptState
) -> tuple[Any, Any]:
    """Traces the optimizer `call` to determine which sparse gradients it accepts.

    Finding the sparse optimizer `lazy_rows` in `state` is not sufficient. It may follow a
    transformation that needs dense arrays, or `optax.partition` may give it only some
    leaves.

    Returns:
        Two versions of `grads`. The first is the optimizer's input, in which the leaves
        that it rejects are dense. The second is a template for the optimizer's output, in
        which a leaf is sparse only if its update is sparse.
    """
    leaves, structure = jax.tree.flatten(grads)
    sparse_indices = [index for index, leaf in enumerate(leaves) if is_sparse(leaf)]
    if not sparse_indices or not any(states.find_nodes(state, _is_lazy_rows_state)):
        return (densify(grads),) * 2

    def densify_except(indices: list[int], leaves: list[Any] = leaves) -> optax.Updates:
        new_leaves = [x if i in indices else densify(x) for i, x in enumerate(leaves)]
        return jax.tree.unflatten(structure, new_leaves)

    def find_sparse_updates(indices: list[int]) -> list[int] | None:
        """Traces the optimizer with only the gradient leaves at `indices` left sparse.

        Returns the indices of the sparse updates, or None if the optimizer raises an error.
        """
        updates: list[Any] = []

        def trace_update() -> None:
            updates.extend(jax.tree.leaves(call(densify_except(indices), state)[0]))

        try:
            jax.eval_shape(trace_update)
        except (TypeError, ValueError, AttributeError):
            # An optimizer that does not support sparse leaves can raise any of these types.
            # If the error has another cause, the later call with dense gradients raises it
            # again.
            return None
        return [index for index, update in enumerate(updates) if is_sparse(update)]

    update_indices = find_sparse_updates(sparse_indices)
    if update_indices is None:
        sparse_indices = [i for i in sparse_indices if find_sparse_updates([i]) is not None]
        update_indices = find_sparse_updates(sparse_indices) or []
    inner_grads = densify_except(sparse_indices)
    return inner_grads, densify_except(update_indices, jax.tree.leaves(inner_grads))
