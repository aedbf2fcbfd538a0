"""NNX versions of `sparse_value_and_grad` and `accumulated_value_and_grad`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from optax_ext._sparse import gradient as sparse_gradient
from optax_ext._sparse.gradient import unpack_loss_and_aux
from optax_ext._training import gradient as step_gradient
from optax_ext._utils import pytrees, shards, validation
from optax_ext.nnx._arguments import SplitArguments, get_array_ids


def sparse_value_and_grad(
    fun: Callable[..., Any],
    *,
    has_aux: bool = False,
    where: Any | Callable[[Any], Any] = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
) -> Callable[..., tuple[Any, Any]]:
    """Like `nnx.value_and_grad`, but returns `SparseRows` for tables that are looked up.

    `fun` may change the variables of its arguments, such as dropout's keys and batch
    statistics. The arguments are those of `optax_ext.sparse_value_and_grad`.

    Args:
        fun: Takes the model first, and returns a scalar loss.
        has_aux: Whether `fun` returns a pair of the loss and anything else.
        where: Marks the leaves that must be sparse, in the `nnx.State` of the parameters.
        wrt: The variables to differentiate with respect to.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> from flax import nnx
        >>> from optax_ext.nnx import sparse_value_and_grad
        >>> model = nnx.Embed(1000, 16, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, ox.lazy_rows(optax.adam(0.1)), wrt=nnx.Param)
        >>> loss, grads = sparse_value_and_grad(lambda m: m(jnp.arange(2)).sum())(model)
        >>> _ = optimizer.update(model, grads)
    """

    def value_and_grad(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        split = SplitArguments(model, (args, kwargs), wrt)

        def compute_loss(params: nnx.State) -> Any:
            # The returned `state` omits the parameters that `fun` did not change, because
            # returning an embedding table would cost a pass over all of its rows.
            result, state = split.call_on_copies(
                fun, params, (), split.state, split.plain_leaves
            )
            loss, aux = unpack_loss_and_aux(result, has_aux)
            return loss, (aux, state)

        (loss, (aux, state)), grads = sparse_gradient.sparse_value_and_grad(
            compute_loss, has_aux=True, where=where
        )(split.params)
        nnx.update(split.nodes, state)
        return (loss, aux) if has_aux else loss, grads

    return value_and_grad


def accumulated_value_and_grad(
    loss: Callable[..., Any],
    *,
    forward: Callable[..., Any] | None = None,
    weight: Callable[[Any], Any] | None = None,
    has_aux: bool = False,
    aux_reduction: Any = None,
    state_reduction: str | Mapping[nnx.filterlib.Filter, str] | None = None,
    data_axis: shards.AxisName = None,
    sparse: bool = False,
    wrt: nnx.filterlib.Filter = nnx.Param,
) -> Callable[..., tuple[Any, Any]]:
    """Like `optax_ext.accumulated_value_and_grad`, with a model in place of the parameters.

    Changes to the model's variables, such as dropout keys and batch statistics, carry over
    from one micro-batch to the next. After the call, the model holds their final values.
    The same applies to a module or `Rngs` in `shared_args`. The model must not add
    variables, or change the variables that `wrt` selects. If `forward` is given, `loss`
    must not change any variable.

    Args:
        loss: With `forward`, it takes `(model, outputs, batch, *shared_args)`. Without, it
            takes `(model, micro_batch, *shared_args)` and returns a mean loss.
        forward: Takes `(model, micro_batch, *shared_args)`, and returns arrays with one
            entry for each example.
        weight: Takes a micro-batch, and returns the denominator of its mean loss.
        has_aux: Whether `loss` returns `(loss, aux)`.
        aux_reduction: How to combine the `aux` of the micro-batches.
        state_reduction: How to combine the replicas' values of each changed variable, if
            `data_axis` is given. It is a reduction such as "sum" or "mean", or a dict from
            NNX filters to reductions, such as `{ExpertCounts: "sum"}`. `Rngs` need no
            reduction, and `nnx.BatchStat` defaults to "mean".
        data_axis: The mesh axes of data parallelism.
        sparse: Whether a table that is only looked up gets a `SparseRows` gradient.
        wrt: The variables to differentiate with respect to.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> from flax import nnx
        >>> from optax_ext.nnx import accumulated_value_and_grad
        >>> model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> value_and_grad = accumulated_value_and_grad(lambda model, x: model(x).mean())
        >>> loss, grads = value_and_grad(model, ox.split_batch(jnp.ones((8, 1)), 2))
        >>> print(model.mean[...])
        [0.75]
    """
    has_aux = validation.check_bool("has_aux", has_aux)
    step_gradient.check_options(loss, forward, weight, has_aux, aux_reduction)

    def value_and_grad(
        model: Any, micro_batches: Any, *shared_args: Any, steps: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        split = SplitArguments(model, (shared_args, kwargs), wrt)

        def call_model(function: Any, params: nnx.State, *arguments: Any) -> Any:
            *inputs, state, plain_leaves = arguments
            result, new_state = split.call_on_copies(
                function, params, inputs, state, plain_leaves
            )
            if added := _get_paths(new_state) - _get_paths(state):
                raise ValueError(
                    "The model added variables, or changed ones that wrt selects: "
                    f"{sorted(added)}. A loop cannot carry those. Return intermediates as "
                    "aux, or as outputs of forward."
                )
            return result, new_state

        def call_mean_loss(*arguments: Any) -> Any:
            result, state = call_model(loss, *arguments)
            return (
                (*unpack_loss_and_aux(result, has_aux), state)
                if has_aux
                else (result, state)
            )

        def call_batch_loss(
            params: Any, outputs: Any, batch: Any, plain_leaves: Any
        ) -> Any:
            result, state = call_model(
                loss, params, outputs, batch, split.state, plain_leaves
            )
            if get_array_ids(state) != get_array_ids(split.state):
                raise ValueError(
                    "With forward, loss may not change variables or draw from Rngs. Move "
                    "that part of the model into forward."
                )
            return result

        (*results, state), grads = step_gradient.accumulated_value_and_grad(
            call_batch_loss if forward else call_mean_loss,
            forward=functools.partial(call_model, forward) if forward else None,
            weight=weight,
            has_aux=has_aux,
            aux_reduction=aux_reduction,
            has_state=True,
            state_reduction=_resolve_state_reduction(state_reduction, split.state),
            data_axis=data_axis,
            sparse=sparse,
        )(split.params, micro_batches, split.state, split.plain_leaves, steps=steps)
        nnx.update(split.nodes, state)
        return tuple(results) if has_aux else results[0], grads

    return value_and_grad


def _resolve_state_reduction(state_reduction: Any, state: nnx.State) -> dict[str, str]:
    """Returns a dict from the paths of variables in `state` to reductions such as "sum".

    The reduction says how to combine the variable over data-parallel replicas.
    `state_reduction` is None, one reduction, or a dict from NNX filters to reductions. A
    variable that matches no filter and has no default reduction is omitted.
    """
    if not isinstance(state_reduction, Mapping):
        state_reduction = {} if state_reduction is None else {...: state_reduction}
    # `nnx.RngCount` counts the keys drawn so far. Taking the maximum over the replicas
    # ensures that none of them reuses a key in the next step.
    rules = [(nnx.RngCount, "max"), *state_reduction.items(), (_is_batch_statistic, "mean")]
    return {
        "/".join(map(str, path)): reduction
        # Later dict items overwrite earlier ones, so `rules` is reversed to give priority
        # to the first rule that matches a variable.
        for rule, reduction in reversed(rules)
        for path, variable in nnx.to_flat_state(state)
        if nnx.filterlib.to_predicate(rule)(path[1:], variable)
    }


def _is_batch_statistic(path: Any, variable: Any) -> bool:
    return isinstance(variable, nnx.BatchStat) and pytrees.is_inexact(variable.get_value())


def _get_paths(state: nnx.State) -> set[str]:
    return {"/".join(map(str, path[1:])) for path, _ in nnx.to_flat_state(state)}
