"""Implements data parallelism for `accumulated_value_and_grad(data_axis=...)`.

Each replica loops over its own examples, and the results are combined once after the loop.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._training.totals import Extreme, gather_replicas
from optax_ext._utils import pytrees, shards, validation
from optax_ext._xla import jaxprs

REDUCTIONS = ("mean", "sum", "max", "min", "concat")
_CONSTRAINT_MESSAGE = (
    "With data_axis, the model runs inside shard_map, so it cannot use those axes in a "
    "sharding constraint. Omit data_axis, or remove those axes from the constraint."
)


class Replicas(NamedTuple):
    """The data-parallel replicas of a step.

    Attributes:
        axes: The mesh axes of data parallelism. The tuple is empty if there is one replica.
        mesh: The mesh to pass to `shard_map`. It is None if `axes` is empty, or if the
            caller is already inside a `shard_map` over `axes`.
    """

    axes: shards.Axes
    mesh: Any

    @classmethod
    def from_data_axis(cls, data_axis: shards.AxisName, arguments: Any) -> "Replicas":
        """Returns the `Replicas` for the mesh axes that `data_axis` names.

        The mesh is the one set by `jax.set_mesh`. If none is set, it is the mesh of the
        first array in the pytree `arguments` that has one.
        """
        if data_axis is None:
            _check_no_untracked_axes()
        axes = shards.to_axes(data_axis)
        if all(map(_is_manual, axes)):
            return cls(axes, None)
        arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
        meshes = [
            jax.sharding.get_abstract_mesh(),
            *(jax.typeof(array).sharding.mesh for array in arrays),
        ]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        if not set(axes) <= set(mesh.axis_names):
            raise ValueError(
                f"data_axis has {list(axes)}, but the mesh's axes are {mesh.axis_names}. "
                "Call this under jax.set_mesh, or on arrays that are placed on the mesh."
            )
        return cls(axes, mesh)

    @property
    def shard_count(self) -> int:
        """The number of replicas among which the caller's examples must be divided.

        It is 1 without a mesh, where the caller holds the examples of only one replica.
        """
        return math.prod(self.mesh.shape[x] for x in self.axes) if self.mesh else 1

    @property
    def caller_axes(self) -> shards.Axes:
        """The data-parallel mesh axes, if the caller is inside a `shard_map` over them.

        Otherwise the tuple is empty.
        """
        return () if self.mesh else self.axes

    def run_on_each(
        self, function: Callable[[Any, Any], tuple[Any, Any]], stacks: Any, shared: Any
    ) -> tuple[Any, Any]:
        """Calls `function(stacks, shared)` on each replica, with its share of the examples.

        The leaves of `stacks` have shape `[micro_batches, examples, ...]`, and axis 1 is
        split among the replicas. Every replica receives all of `shared`. `function` returns
        a pair: a tree that is equal on all replicas, and a tree whose leaves are then
        concatenated over the replicas along axis 1.
        """
        if self.mesh is None:
            return function(stacks, shared)
        leaves = enumerate(jax.tree.leaves(shared))
        arrays = {index: leaf for index, leaf in leaves if isinstance(leaf, jax.Array)}
        specs = jax.tree.map(self._get_stack_spec, stacks)
        # `check_vma` is off because it would require the user's model to mark the carry of
        # each of its own loops as varying over the mesh axes.
        mapped = jax.shard_map(
            lambda stacks, arrays: function(
                stacks, pytrees.replace_leaves_at(shared, arrays)
            ),
            mesh=self.mesh,
            in_specs=(specs, jax.P()),
            out_specs=(jax.P(), jax.P(None, self.axes)),
            axis_names=set(self.axes),
            check_vma=False,
        )
        stacks = jax.tree.map(self._reshard_array, stacks, specs)
        arrays = jax.tree.map(lambda x: self._reshard_array(x, jax.P()), arrays)
        try:
            return jax.jit(mapped)(stacks, arrays)
        except ValueError as error:
            if "Manual" not in str(error):
                raise
            raise ValueError(f"{_CONSTRAINT_MESSAGE} JAX raised: {error}") from error

    def _get_stack_spec(self, stack: Any) -> jax.P:
        # An array without an axis of examples, such as one random key per micro-batch, is
        # replicated.
        if np.ndim(stack) < 2:
            return jax.P()
        if stack.shape[1] % self.shard_count:
            raise ValueError(
                f"With data_axis, the {self.shard_count} replicas must divide the second "
                "axis of micro_batches, which indexes the examples. Got a leaf of shape "
                f"{stack.shape}."
            )
        return jax.P(None, self.axes)

    def _reshard_array(self, array: Any, spec: jax.P) -> Any:
        """Reshards `array` to `spec` on the data-parallel mesh axes of type Explicit.

        Its sharding over all other mesh axes is kept.
        """
        explicit = set(self.axes) & set(self.mesh.explicit_axes)
        if not explicit:
            return array
        old_spec = [*jax.typeof(array).sharding.spec, *[None] * array.ndim][: array.ndim]
        new_spec = [
            tuple(x for x in shards.to_axes(new) if x in explicit)
            + tuple(x for x in shards.to_axes(old) if x not in explicit)
            for old, new in zip(old_spec, [*spec, *[None] * array.ndim], strict=False)
        ]
        return jax.sharding.reshard(array, jax.NamedSharding(self.mesh, jax.P(*new_spec)))


def create_local_copy(tree: Any, axes: shards.Axes, max_ndim: float = math.inf) -> Any:
    """Marks `tree` as varying over `axes`, and gives each replica different random keys.

    `axes` are the mesh axes of the data-parallel replicas. An array of keys with more than
    `max_ndim` dimensions is not changed. It has one key per example, so it already differs
    between replicas.
    """

    def copy_leaf(leaf: Any) -> Any:
        leaf = shards.cast_varying_over(jnp.asarray(leaf), axes)
        if not (axes and _is_key(leaf) and leaf.ndim <= max_ndim):
            return leaf
        return jnp.vectorize(lambda x: jax.random.fold_in(x, lax.axis_index(axes)))(leaf)

    return jax.tree.map(copy_leaf, tree)


def check_typed_keys(name: str, tree: Any, max_ndim: float = math.inf) -> None:
    """Raises ValueError if a leaf of `tree` looks like a raw `jax.random.PRNGKey`.

    Only typed keys are made to differ between replicas, so with a raw key all replicas
    would draw the same numbers. Leaves with more than `max_ndim` axes are not checked.
    """
    for path, leaf in zip(pytrees.get_leaf_paths(tree), jax.tree.leaves(tree), strict=True):
        is_pair = np.shape(leaf)[-1:] == (2,) and np.ndim(leaf) <= max_ndim
        if is_pair and getattr(leaf, "dtype", None) == np.uint32:
            raise ValueError(
                f"The leaf {path!r} of {name} looks like a key from jax.random.PRNGKey. "
                "With data_axis, use typed keys from jax.random.key, so that each replica "
                "draws different numbers. If it is not a key, cast it to int32."
            )


def check_no_collectives(step: Any, axes: shards.Axes) -> None:
    """Raises ValueError if the jaxpr `step` communicates between data-parallel replicas.

    `step` processes one micro-batch. Replicas can run different numbers of micro-batches,
    so a collective operation in `step` could deadlock. A sharding constraint over the mesh
    `axes` is rejected too, because it would fail later, when `step` is lowered.
    """
    replica_axes = {*axes, *shards.get_varying_axes(step.out_avals[0])}
    for outer in step.eqns if replica_axes else ():
        for equation in jaxprs.walk_equations(outer):
            spec = getattr(equation.params.get("sharding"), "spec", ())
            if any(axis in axes for entry in spec for axis in shards.to_axes(entry)):
                raise ValueError(_CONSTRAINT_MESSAGE)
            names = equation.params.get("axis_name", equation.params.get("axes"))
            used = replica_axes.intersection(shards.to_axes(names))
            if used and equation.primitive.name not in ("axis_index", "pvary"):
                raise ValueError(
                    f"The loss or its weight differs along the mesh axes {used}, and the "
                    f"loss or its gradient communicates over them ({equation.primitive}). "
                    "Either pass them as data_axis, with a loss that uses no collective "
                    "over them, or leave data_axis out, and psum inside loss and weight."
                )


def merge_state(
    state: Any,
    changes: dict[int, jax.Array],
    state_reduction: Any,
    weight: jax.Array,
    axes: shards.Axes,
) -> dict[int, jax.Array]:
    """Combines the `changes` that the replicas made to the initial `state`.

    Args:
        state: The state before the step.
        changes: This replica's changed leaves, by their index in `state`.
        state_reduction: None, or a pytree prefix of `state` with a name from `REDUCTIONS`.
        weight: The weight of this replica's micro-batches. It is 0 if it computed none.
        axes: The mesh axes along which the replicas are placed.
    """
    if not axes:
        return changes
    paths, leaves = pytrees.get_leaf_paths(state), jax.tree.leaves(state)
    names = jax.tree.leaves(state_reduction)
    by_path = {
        "": "",
        **dict(zip(pytrees.get_leaf_paths(state_reduction), names, strict=True)),
    }
    reductions = dict(pytrees.broadcast_prefix("state_reduction", by_path, state))

    def merge_leaf(path: str, old: jax.Array, new: jax.Array) -> jax.Array:
        if _is_key(new):
            # Each replica ends with a different random key that has not been used yet, so
            # any of them is valid for the next step. The key of replica 0 is chosen.
            data = gather_replicas(jax.random.key_data(new)[None], axes)[0]
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(new))
        is_batch_statistic = "batch_stats" in path.split("/") and pytrees.is_inexact(new)
        if not (reduction := reductions[path] or ("mean" if is_batch_statistic else "")):
            raise ValueError(
                f"With data_axis, each replica changes its own copy of the state {path!r}. "
                f"Pass state_reduction, with one of {list(REDUCTIONS)}, to say how to "
                'combine them: "sum" for counts, or "mean" for moving averages.'
            )
        validation.check_choice("state_reduction", reduction, REDUCTIONS)
        return _reduce_state_leaf(reduction, jnp.asarray(old, new.dtype), new, weight, axes)

    return {i: merge_leaf(paths[i], leaves[i], new) for i, new in changes.items()}


def _reduce_state_leaf(
    reduction: str, old: jax.Array, new: jax.Array, weight: jax.Array, axes: shards.Axes
) -> jax.Array:
    """Combines the replicas' `new` values of a state leaf whose initial value was `old`.

    "mean", "max" and "min" ignore replicas whose `weight` is 0, and return `old` if all
    weights are 0. "sum" and "concat" include every replica.
    """
    if reduction == "concat":
        return gather_replicas(jnp.atleast_1d(new), axes)
    # Only the changes `new - old` are summed over the replicas. Summing `new` would count
    # the initial value `old` once per replica.
    if reduction == "sum":
        old, dtype = (old.astype(jnp.int32) if old.dtype == bool else old), new.dtype
        new = new.astype(old.dtype)
        return (old + lax.psum(jnp.where(new == old, 0, new - old), axes)).astype(dtype)
    is_active, total_weight = weight != 0, lax.psum(weight, axes)
    if reduction == "mean":
        dtype = pytrees.promote_dtypes(new.dtype, jnp.float32)
        coefficient = weight / jnp.where(total_weight == 0, 1, total_weight)
        addend = jnp.where(is_active, new.astype(dtype), 0) * coefficient.astype(dtype)
        mean = lax.psum(addend, axes)
        reduced = (mean if pytrees.is_inexact(new) else jnp.round(mean)).astype(new.dtype)
    else:
        extreme = Extreme(new, reduction)
        candidate = jnp.where(is_active, new, extreme.create_buffer())
        reduced = extreme.reduce_replicas(candidate, axes)
    return jnp.where(total_weight == 0, old, reduced)


def _check_no_untracked_axes() -> None:
    """Raises ValueError inside a multi-device `pmap` or `shard_map(check_vma=False)`.

    There, JAX does not record which mesh axes shard the batch. The user must pass
    `data_axis` to say over which axes the gradients are reduced.
    """
    mesh = jax.sharding.get_abstract_mesh()
    for axis in mesh.manual_axes:
        if mesh.shape[axis] > 1 and not shards.get_varying_axes(lax.axis_index(axis)):
            raise ValueError(
                "Inside pmap or shard_map(check_vma=False), JAX does not record whether "
                f"the batch is sharded over the axis {axis!r}. Pass the axes that shard it "
                "as data_axis, or data_axis=() to get each device's local gradient."
            )


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_manual(axis: Any) -> bool:
    try:
        return lax.axis_size(axis) > 0
    except NameError:
        return False
