"""Differentiates a loss over micro-batches, for `accumulated_value_and_grad`.

`differentiate_mean_loss` handles a loss that is a weighted mean over micro-batches.
`differentiate_batch_loss` handles any function of the model's outputs for the whole batch.
Both call `run_loop`, which differentiates one scalar per micro-batch and sums the
gradients.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._rows.gather_scatter import replicate_rows
from optax_ext._rows.uncoalesced import is_uncoalesced
from optax_ext._training import loop, replicas, totals
from optax_ext._training.micro_batches import Group, Layout
from optax_ext._utils import pytrees, shards, validation


class Step(NamedTuple):
    """The arguments and options of one gradient computation over micro-batches."""

    params: Any
    state: Any
    shared_args: Any
    layout: Layout
    replicas: replicas.Replicas
    state_reduction: Any
    sparse: bool


def differentiate_mean_loss(
    loss: Callable[..., Any],
    weight: Callable[[Any], Any] | None,
    aux_reduction: Any,
    step: Step,
) -> loop.LoopResult:
    """Returns the weighted mean of `loss` over the micro-batches, and its gradient.

    `loss` takes `(params, state, shared_args, micro_batch)`, and returns
    `(value, aux, new_state)`. In the returned `LoopResult`, `results` is `(value, aux)`,
    reduced over the micro-batches.
    """
    axes = step.replicas.axes

    def run_replica(groups: list[Group], params: Any, state: Any, shared_args: Any) -> Any:
        coefficients = _compute_coefficients(groups, weight, axes)
        # The name of the reduction for each leaf of `(value, aux)`. The list is filled when
        # `compute_weighted_loss` is traced, because the structure of `aux` is unknown
        # before.
        reductions: list[str] = []

        def compute_weighted_loss(params: Any, state: Any, batch: Any, factor: Any) -> Any:
            value, aux, state = loss(params, state, shared_args, batch)
            reductions[:] = "mean", *_get_aux_reductions(aux_reduction, aux)
            leaves, structure = jax.tree.flatten((value, aux))
            leaves = list(
                map(functools.partial(_prepare_result, factor), leaves, reductions)
            )
            return leaves[0], jax.tree.unflatten(structure, leaves), state

        # `orders` puts the micro-batches of weight 0 last. Each `Group` below counts only
        # the micro-batches of nonzero weight, so the loop stops before it reaches the
        # others.
        orders = [jnp.argsort(x == 0, stable=True) for x in coefficients]
        groups = [
            Group(
                (*group.inputs, x), group.count if weight is None else jnp.count_nonzero(x)
            )
            for group, x in zip(groups, coefficients, strict=True)
        ]
        result = loop.run_loop(
            compute_weighted_loss,
            params,
            state,
            groups,
            lambda _: ["sum" if x == "mean" else x for x in reductions],
            axes=axes,
            sparse=step.sparse,
            orders=orders,
        )
        local_weight = shards.cast_varying_over(jnp.concatenate(coefficients).sum(), axes)
        total_weight = lax.psum(local_weight, axes)
        divisor = jnp.where(total_weight == 0, 1, total_weight)
        leaves, structure = jax.tree.flatten(result.results)
        means = [x == "mean" for x in reductions if x != "concat"]
        means += [not x for x in loop.get_overwritten_mask(params)]
        divided = [
            totals.divide_total(x, divisor) if is_mean else x
            for x, is_mean in zip([*leaves, *result.grads], means, strict=True)
        ]
        results = jax.tree.unflatten(structure, divided[: len(leaves)])
        return result._replace(results=results, grads=divided[len(leaves) :]), local_weight

    result = _run_on_replicas(run_replica, step.layout.groups, step)

    def merge_result(reduced: Any, *stacks: Any) -> Any:
        if stacks[0] is None:
            return reduced
        if step.layout.is_by_length:
            _check_example_axis(stacks, step.layout.groups)
        merged = step.layout.merge_outputs(list(stacks))
        return totals.gather_replicas(merged, step.replicas.caller_axes)

    trees = result.results, *result.stacks
    return result._replace(results=jax.tree.map(merge_result, *trees, is_leaf=_is_none))


def differentiate_batch_loss(
    loss: Callable[..., Any], forward: Callable[..., Any], step: Step
) -> loop.LoopResult:
    """Returns the value and the gradient of a `loss` of the whole batch's model outputs.

    The micro-batches are processed twice. The first pass runs `forward` to compute the
    outputs. The gradient of `loss` with respect to those outputs (the cotangents) is
    computed next. The second pass runs `forward` again, and backpropagates the cotangents
    to the parameters.

    The returned value, aux and state come from the second pass. If `loss` is linear in the
    outputs, the cotangents are independent of the outputs. The first pass is then unused,
    and the compiler removes it.

    `forward` takes `(params, state, shared_args, *inputs)`, and returns the outputs and the
    new state. `loss` takes `(params, outputs, batch)`, and returns the value and aux.
    """
    groups, caller_axes = step.layout.groups, step.replicas.caller_axes
    batch = totals.gather_replicas(step.layout.get_batch(), caller_axes)

    def run_pass(cotangents: list[dict[int, jax.Array]] | None) -> loop.LoopResult:
        def run_replica(
            groups: list[Group], params: Any, state: Any, shared_args: Any
        ) -> Any:
            def compute_product(
                params: Any, state: Any, cotangent: Any, *inputs: Any
            ) -> Any:
                run_forward = functools.partial(forward, params, state, shared_args)
                outputs, state = run_forward(*inputs)
                if cotangents is None:
                    _check_outputs(outputs, inputs, run_forward)
                leaves = jax.tree.leaves(outputs)
                products = (jnp.sum(leaves[i] * x).real for i, x in cotangent.items())
                return sum(map(jnp.float32, products), jnp.float32(0)), outputs, state

            result = loop.run_loop(
                compute_product,
                params,
                state,
                groups,
                lambda outputs: ["concat"] * len(jax.tree.leaves(outputs)),
                axes=step.replicas.axes,
                sparse=step.sparse,
                differentiate=cotangents is not None,
            )
            count = jnp.float32(sum(group.count for group in groups))
            return result, shards.cast_varying_over(count, step.replicas.axes)

        extended = [
            group._replace(inputs=(cotangent, *group.inputs))
            for group, cotangent in zip(
                groups, cotangents or [{}] * len(groups), strict=True
            )
        ]
        return _run_on_replicas(run_replica, extended, step)

    def merge_outputs(stacks: list[Any]) -> Any:
        return jax.tree.map(lambda *x: step.layout.merge_outputs(list(x)), *stacks)

    def compute_cotangents(stacks: list[Any]) -> list[dict[int, jax.Array]]:
        def merge_inexact(inexact: list[dict[int, jax.Array]]) -> tuple[Any, Any]:
            outputs = merge_outputs(list(map(pytrees.replace_leaves_at, stacks, inexact)))
            return _select_inexact(outputs), outputs

        _, vjp_fn, outputs = jax.vjp(
            merge_inexact, list(map(_select_inexact, stacks)), has_aux=True
        )
        outputs = totals.gather_replicas(outputs, caller_axes)
        cotangents = jax.grad(
            lambda x: loss(step.params, pytrees.replace_leaves_at(outputs, x), batch)[0]
        )(_select_inexact(outputs))
        return vjp_fn({i: _slice_local(x, caller_axes) for i, x in cotangents.items()})[0]

    result = run_pass(compute_cotangents(run_pass(None).stacks))
    outputs = totals.gather_replicas(merge_outputs(result.stacks), caller_axes)
    results, direct_grads = _differentiate_used_leaves(
        lambda params: loss(params, outputs, batch), step.params
    )
    grads = list(result.grads)
    for index, direct in direct_grads.items():
        grad, direct = grads[index], pytrees.upcast_array(direct)
        grads[index] = grad.add_to(direct) if is_uncoalesced(grad) else grad + direct
    return result._replace(results=results, grads=grads)


def _run_on_replicas(
    run_replica: Callable[..., Any], groups: list[Group], step: Step
) -> loop.LoopResult:
    """Calls `run_replica` on each data-parallel replica, and merges their model states.

    `run_replica` takes `(groups, params, state, shared_args)`, and returns its `LoopResult`
    and the weight of its micro-batches.
    """

    def run_and_merge(inputs: list[Any], shared: Any) -> tuple[Any, Any]:
        counts, params, state, shared_args = shared
        result, weight = run_replica(
            list(map(Group, inputs, counts)), params, state, shared_args
        )
        changes = replicas.merge_state(
            state, result.state_changes, step.state_reduction, weight, step.replicas.axes
        )
        return result._replace(stacks=[], state_changes=changes), result.stacks

    shared = [group.count for group in groups], step.params, step.state, step.shared_args
    result, stacks = step.replicas.run_on_each(
        run_and_merge, [group.inputs for group in groups], shared
    )
    return result._replace(stacks=stacks)


def _compute_coefficients(
    groups: list[Group], weight: Callable[[Any], Any] | None, axes: shards.Axes
) -> list[jax.Array]:
    """Returns each micro-batch's weight divided by the largest weight on any replica.

    The result has one vector for each item of `groups`. The weights later multiply the
    loss. Dividing them by their sum would shrink the gradients, which could underflow in
    half precision. An unused micro-batch gets 0, and a negative weight gives NaN.
    """

    def compute_weights(group: Group) -> jax.Array:
        def compute_weight(micro_batch: Any) -> jax.Array:
            value = 1 if weight is None else weight(micro_batch)
            return validation.check_scalar("The result of weight", value, float)

        weights = replicate_rows(jax.vmap(compute_weight)(*group.inputs))
        indices = jnp.arange(group.capacity, dtype=jnp.result_type(group.count))
        weights = jnp.where(indices < group.count, lax.stop_gradient(weights), 0)
        return jnp.where(weights < 0, jnp.nan, weights)

    weights = list(map(compute_weights, groups))
    largest = jnp.concatenate(weights).max()
    largest = lax.pmax(largest, axes) if axes else largest
    return [x / jnp.where(largest > 0, largest, 1) for x in weights]


def _get_aux_reductions(aux_reduction: Any, aux: Any) -> list[str]:
    return [x for _, x in pytrees.broadcast_prefix("aux_reduction", aux_reduction, aux)]


def _prepare_result(coefficient: jax.Array, leaf: Any, reduction: str) -> jax.Array:
    """Prepares one micro-batch's result `leaf` for its `reduction` over micro-batches.

    For "mean", `leaf` is multiplied by `coefficient`, the micro-batch's relative weight.
    For "concat", a scalar becomes a vector of length 1. Otherwise `leaf` is unchanged.
    """
    leaf = jnp.asarray(leaf)
    if reduction != "mean":
        return jnp.atleast_1d(leaf) if reduction == "concat" else leaf
    dtype = pytrees.promote_dtypes(leaf.dtype, jnp.float32)
    return leaf.astype(dtype) * coefficient.astype(dtype)


def _differentiate_used_leaves(
    function: Callable[[Any], Any], params: Any
) -> tuple[Any, dict[int, jax.Array]]:
    """Differentiates `function` with respect to the leaves of `params` that it reads.

    Returns `((value, aux), grads)`, where `grads` is keyed by leaf index. Unread leaves are
    omitted, because adding their dense zero gradients would make a sparse gradient dense.
    """
    leaves = jax.tree.leaves(params)
    jaxpr = jax.make_jaxpr(lambda params: function(params)[0])(params).jaxpr
    atoms = [*jaxpr.outvars, *(atom for x in jaxpr.eqns for atom in x.invars)]
    used = set(map(id, atoms))
    selected = {i: leaves[i] for i, var in enumerate(jaxpr.invars) if id(var) in used}
    return jax.value_and_grad(
        lambda x: function(pytrees.replace_leaves_at(params, x)), has_aux=True
    )(selected)


def _check_outputs(outputs: Any, inputs: Any, run_forward: Callable[..., Any]) -> None:
    """Checks that the first axis of each output indexes the examples of `inputs`."""
    leaves = jax.tree.leaves(outputs)
    input_sizes = {x.shape[0] for x in jax.tree.leaves(inputs) if x.ndim}
    is_invalid = [input_sizes.isdisjoint(jnp.shape(leaf)[:1]) for leaf in leaves]
    if (
        not any(is_invalid)
        and len(input_sizes) == 1
        and (row_count := min(input_sizes)) > 1
    ):
        # An output's first axis can equal the number of examples by coincidence, as with
        # one value for each of 8 experts and 8 examples. So the model is traced again on
        # half of the examples, and an output whose first axis does not shrink is invalid.
        # If the model rejects the smaller input, this check is skipped.
        def run_on_half() -> Any:
            half = jax.tree.map(lambda x: x[: row_count // 2] if x.ndim else x, inputs)
            return jax.tree.leaves(run_forward(*half)[0])

        with contextlib.suppress(Exception):
            is_invalid = [x.shape[:1] == (row_count,) for x in jax.eval_shape(run_on_half)]
    for index in (index for index, flag in enumerate(is_invalid) if flag):
        raise ValueError(
            "Each output of forward needs a leading axis with one entry for each of the "
            f"micro-batch's examples, but {pytrees.get_leaf_paths(outputs)[index]!r} has "
            f"shape {jnp.shape(leaves[index])}. Reduce over the examples in loss instead."
        )


def _check_example_axis(stacks: Any, groups: list[Group]) -> None:
    if any(x.shape[1] != group.row_count for x, group in zip(stacks, groups, strict=True)):
        raise ValueError(
            "With split_by_length, the number of micro-batches varies, so a leaf of aux "
            'that is reduced by "concat" needs a leading axis of examples.'
        )


def _select_inexact(tree: Any) -> dict[int, jax.Array]:
    return {i: x for i, x in enumerate(jax.tree.leaves(tree)) if pytrees.is_inexact(x)}


def _slice_local(array: jax.Array, axes: shards.Axes) -> jax.Array:
    """Splits axis 0 of `array` among the replicas on `axes`, and returns the local part."""
    if not axes:
        return array
    size = len(array) // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(array, lax.axis_index(axes) * size, size)


def _is_none(node: Any) -> bool:
    return node is None
