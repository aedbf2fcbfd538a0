"""The loop in which one data-parallel replica sums the gradients of its micro-batches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._rows.gather_scatter import replicate_rows
from optax_ext._sparse.gradient import compute_uncoalesced_gradients
from optax_ext._training import replicas, totals
from optax_ext._training.micro_batches import Group
from optax_ext._utils import pytrees, shards, states, validation

# Maps the index of a leaf in the flattened model state to its new value, for the leaves
# that the model changes. Only those leaves are carried through the loop over micro-batches,
# so that frozen weights in the state are not copied.
StateChanges = dict[int, jax.Array]


class LoopResult(NamedTuple):
    """What a loop over micro-batches returns.

    Attributes:
        results: The tree of results, such as the loss and aux, with each leaf reduced over
            micro-batches and replicas. A leaf whose reduction is "concat" is None here, and
            is returned in `stacks` instead.
        stacks: The results whose reduction is "concat". Micro-batches that have the same
            shape form a group, and this list has one tree like `results` for each group. In
            that tree, a "concat" leaf has a new leading axis that indexes this replica's
            micro-batches in the group, and every other leaf is None.
        grads: The summed gradient of each leaf of the parameters.
        state_changes: The final value on this replica of each leaf of the model state that
            changed, keyed by the index of the leaf.
    """

    results: Any
    stacks: list[Any]
    grads: list[Any]
    state_changes: StateChanges


def run_loop(
    step_fn: Callable[..., tuple[Any, Any, Any]],
    params: Any,
    state: Any,
    groups: Sequence[Group],
    get_reductions: Callable[[Any], list[str]],
    *,
    axes: shards.Axes,
    sparse: bool = False,
    differentiate: bool = True,
    orders: Sequence[jax.Array] | None = None,
) -> LoopResult:
    """Sums the gradients of `step_fn` over micro-batches, and reduces its results.

    Args:
        step_fn: Takes `(params, state, *inputs)` for one micro-batch. Returns the scalar
            to differentiate, a tree of results and the new state.
        params: The parameters.
        state: The state before the first micro-batch.
        groups: This replica's micro-batches, with one `Group` for each micro-batch shape.
        get_reductions: Takes the tree of results, and returns "sum", "max", "min" or
            "concat" for each leaf.
        axes: The manual mesh axes along which the replicas are placed.
        sparse: Whether an embedding table that is only indexed gets a sparse gradient.
        differentiate: False runs only the forward pass, and returns no gradients.
        orders: For each item of `groups`, the indices of its micro-batches in the order in
            which to compute them. The default is ascending order.
    """
    params, state = replicas.create_local_copy((params, state), axes)
    inputs = replicas.create_local_copy([x.inputs for x in groups], axes, max_ndim=1)
    inputs, state = jax.tree.map(replicate_rows, inputs), states.remove_weak_types(state)
    orders = orders or [jnp.arange(group.capacity) for group in groups]
    # `sparse_mask=None` keeps the gradients of embedding lookups sparse. They are then
    # scatter-added to the running total, which avoids a dense gradient table for each
    # micro-batch. If arrays are partitioned across devices, XLA would all-reduce every
    # scatter, so the gradients are dense in that case unless `sparse` is true.
    is_partitioned = any(
        map(shards.is_possibly_partitioned, jax.tree.leaves((params, inputs)))
    )
    sparse_mask = False if is_partitioned and not sparse else None

    def run_micro_batch(stacks: Any, params: Any, index: Any, changes: StateChanges) -> Any:
        micro_batch = jax.tree.map(lambda stack: stack[index], stacks)
        old_state = pytrees.replace_leaves_at(state, changes)

        def run_step(params: Any) -> Any:
            value, results, new_state = step_fn(params, old_state, *micro_batch)
            results = jax.tree.map(jnp.asarray, results)
            return value, (results, _find_state_changes(old_state, new_state))

        if not differentiate:
            return run_step(params), []
        value, aux, grads, *_ = compute_uncoalesced_gradients(run_step, params, sparse_mask)
        return (value, aux), grads

    # `run_micro_batch` is traced once for each item of `groups`, that is, for each
    # micro-batch shape. The trace gives the types of the results and shows which leaves of
    # `state` change. The loop below evaluates the traced jaxpr, so `step_fn` is not traced
    # again.
    initial_state = dict(enumerate(jax.tree.leaves(state)))
    steps = [
        _TracedStep(
            functools.partial(run_micro_batch, stacks), params, order[0], initial_state
        )
        for stacks, order in zip(inputs, orders, strict=True)
    ]
    for step in steps:
        replicas.check_no_collectives(step.jaxpr, axes)
    structure, capacities = jax.tree.structure(steps[0].results), list(map(len, orders))
    reductions = get_reductions(steps[0].results)
    templates = zip(*(jax.tree.leaves(step.results) for step in steps), strict=True)
    all_totals = [
        _choose_result_total(*pair, capacities)
        for pair in zip(reductions, templates, strict=True)
    ]
    if differentiate:
        all_totals += _choose_gradient_totals(params, steps, capacities, sparse)

    def run_iteration(group: int, iteration: Any, carry: Any) -> Any:
        (buffers, changes), index = carry, orders[group][iteration]
        (_, (results, new)), grads = steps[group](params, index, initial_state | changes)
        items = zip(all_totals, buffers, [*jax.tree.leaves(results), *grads], strict=True)
        return [
            total.add_result(old, x, group, index) for total, old, x in items
        ], changes | new

    changes = {i: initial_state[i] for step in steps for i in step.state_changes}
    carry = [total.create_buffer() for total in all_totals], changes
    for number, (group, order) in enumerate(zip(groups, orders, strict=True)):
        carry = _run_iterations(
            group.count, order, functools.partial(run_iteration, number), carry
        )
    buffers, changes = carry
    reduced = [x.reduce_replicas(y, axes) for x, y in zip(all_totals, buffers, strict=True)]
    pairs = [
        (x, reduction == "concat")
        for x, reduction in zip(reduced, reductions, strict=False)
    ]
    return LoopResult(
        results=jax.tree.unflatten(
            structure, [None if concat else x for x, concat in pairs]
        ),
        stacks=[
            jax.tree.unflatten(structure, [x[i] if concat else None for x, concat in pairs])
            for i in range(len(groups))
        ],
        grads=reduced[len(reductions) :],
        state_changes=changes,
    )


def get_overwritten_mask(params: Any) -> list[bool]:
    """Returns one boolean per leaf of `params`, true for statistics of Flax float8 layers.

    For such a leaf, the backward pass returns its new value instead of a gradient. That
    value is a maximum over the micro-batch, so it must be neither summed nor weighted.
    """
    paths = pytrees.get_leaf_paths(params)
    return ["_overwrite_with_gradient" in path.split("/") for path in paths]


class _TracedStep:
    """Traces `function`, which processes one micro-batch, and evaluates it when called.

    The attributes `results`, `state_changes` and `grads` hold the shapes and dtypes of the
    corresponding outputs of `function`.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.jaxpr, types = jax.make_jaxpr(function, return_shape=True)(*args)
        self._structure = jax.tree.structure(types)
        (_, (self.results, self.state_changes)), self.grads = types

    def __call__(self, *args: Any) -> Any:
        jaxpr, constants = self.jaxpr.jaxpr, self.jaxpr.consts
        leaves = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(self._structure, leaves)


def _choose_result_total(
    reduction: str, templates: Sequence[Any], capacities: Sequence[int]
) -> totals.Total:
    if reduction == "concat":
        return totals.Stack(templates, capacities)
    if len(shapes := {template.shape for template in templates}) > 1:
        raise ValueError(
            f"A leaf of aux has the shapes {sorted(shapes)} in different buckets, so it "
            "cannot be reduced. For a value per example or token, use the aux_reduction "
            '"concat".'
        )
    if reduction == "sum":
        return totals.Sum(templates[0])
    return totals.Extreme(templates[0], reduction)


def _choose_gradient_totals(
    params: Any, steps: Sequence[_TracedStep], capacities: Sequence[int], sparse: bool
) -> list[totals.Total]:
    leaves, grads = jax.tree.leaves(params), [step.grads for step in steps]
    return [
        totals.Extreme(templates[0], "max")
        if is_overwritten
        else totals.choose_gradient_total(param, templates, capacities, sparse)
        for param, is_overwritten, *templates in zip(
            leaves, get_overwritten_mask(params), *grads, strict=True
        )
    ]


def _run_iterations(
    count: Any, order: jax.Array, body: Callable[..., Any], carry: Any
) -> Any:
    if validation.is_traced(order) or validation.is_traced(count):
        return lax.fori_loop(0, count, body, carry)
    # A Python loop is used outside `jit`, where `fori_loop` would recompile on each call.
    for iteration in range(count):
        carry = body(iteration, carry)
    return carry


def _find_state_changes(old_state: Any, new_state: Any) -> StateChanges:
    """Returns `{leaf index: value}` for the leaves that the model replaced in its state.

    A leaf of `new_state` counts as replaced if it is not the same object as in `old_state`.
    It is cast to the dtype that it had in `old_state`.
    """
    if not pytrees.has_same_shapes(old_state, new_state):
        old, new = (jax.tree.map(jnp.shape, state) for state in (old_state, new_state))
        raise ValueError(
            "The model must keep the structure and shapes of its state, because a loop "
            f"carries it. Return metrics as aux instead. It turned {old} into {new}."
        )
    validation.check_no_truncation("loss", old_state, new_state)
    pairs = zip(jax.tree.leaves(old_state), jax.tree.leaves(new_state), strict=True)
    return {
        index: states.cast_strongly(old.dtype, new)
        for index, (old, new) in enumerate(pairs)
        if new is not old
    }
