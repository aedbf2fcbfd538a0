"""`jax.value_and_grad` over the micro-batches of one step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext._rows.gather_scatter import get_explicit_sharding
from optax_ext._rows.sparse_rows import convert_to_sparse_rows, is_sparse
from optax_ext._sparse.gradient import unpack_loss_and_aux
from optax_ext._training import objectives, replicas
from optax_ext._training.loop import get_overwritten_mask
from optax_ext._training.micro_batches import DeferredSplit, create_stacked_layout
from optax_ext._training.packing import PackedBatch
from optax_ext._utils import pytrees, shards, validation


def accumulated_value_and_grad(
    loss: Callable[..., Any],
    *,
    forward: Callable[..., Any] | None = None,
    weight: Callable[[Any], Any] | None = None,
    has_aux: bool = False,
    aux_reduction: Any = None,
    has_state: bool = False,
    state_reduction: Any = None,
    data_axis: shards.AxisName = None,
    sparse: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Computes `jax.value_and_grad` of a large batch, one micro-batch at a time.

    The returned function is called as `(params, micro_batches, *shared_args, **kwargs)`.
    `micro_batches` comes from `split_batch`, `split_by_length` or `pack_by_length`.
    `shared_args` and `kwargs` are passed unchanged to every call of `loss` and `forward`.

    **With `forward`**, the result is exact for any loss. It equals
    `jax.value_and_grad(lambda p: loss(p, forward(p, batch), batch))`. Under `jit`, the
    model runs once for each micro-batch if `loss` is linear in the outputs. Otherwise its
    forward pass runs a second time, with the same random numbers.

    **Without `forward`**, `loss` must be a single mean, and `weight` returns the
    denominator of that mean. In this mode, the returned function also accepts `steps=n`,
    which uses only the first `n` micro-batches from `split_batch`. `n` may be traced, so
    the batch size can change without recompilation.

    | Input without `forward` | Result |
    |---|---|
    | A micro-batch of weight 0 | It is not computed. |
    | All weights are 0 | The value and the gradients are 0. |
    | A negative or non-finite weight | The value and the gradients are NaN. |

    Gradients are summed and returned in at least float32. NaN and inf are passed on, so
    that the optimizer can count and skip them.

    Args:
        loss: With `forward`, it takes `(params, outputs, batch, *shared_args)` for the
            whole batch. Without, it takes `(params, micro_batch, *shared_args)`.
        forward: The model. It takes `(params, micro_batch, *shared_args)`, and returns a
            tree of arrays with one entry for each example on the first axis.
        weight: Takes a micro-batch, and returns the denominator of its mean loss, such as
            its number of tokens. By default all micro-batches count equally.
        has_aux: Whether `loss` returns `(loss, aux)`.
        aux_reduction: How to combine the `aux` of the micro-batches, which is required
            without `forward`: "mean" (by weight), "sum", "max", "min" or "concat", or a
            pytree prefix of `aux` with those names as leaves.
        has_state: Whether the first of `shared_args` is a state, such as batch statistics,
            that each micro-batch passes to the next. `forward` then returns
            `(outputs, state)`, and `loss` does not receive the state. Without `forward`,
            `loss` returns `(loss, state)` or `(loss, aux, state)`. In both cases the value
            is returned as `(loss, state)` or `(loss, aux, state)`.
        state_reduction: How to combine the states of the replicas under `data_axis`. It
            takes the same values as `aux_reduction`. "sum" adds every replica's change to
            the initial state. Random keys need no reduction, and Linen's `batch_stats`
            default to "mean".
        data_axis: The mesh axes of data parallelism. Each replica runs the model on its
            rows of each micro-batch, with its own random keys and state. Gradients are
            reduced once, and parameters that are sharded over these axes are gathered once.
        sparse: Whether an embedding table that is only indexed gets a `SparseRows`
            gradient.

    Returns:
        A function that returns the value and the gradients.

    Examples:
        A mean over tokens:

        >>> import jax.numpy as jnp, optax_ext as ox
        >>> def loss(scale, tokens):
        ...     return jnp.mean(scale * tokens, where=tokens > 0)
        >>> value_and_grad = ox.accumulated_value_and_grad(loss, weight=jnp.count_nonzero)
        >>> print(*value_and_grad(2.0, jnp.array([[1, 1, 1], [5, 0, 0], [0, 0, 0]])))
        4.0 2.0

        A loss that couples all examples:

        >>> def variance(scale, outputs, batch):
        ...     return outputs.var()
        >>> value_and_grad = ox.accumulated_value_and_grad(variance, forward=jnp.multiply)
        >>> print(*value_and_grad(1.0, ox.split_batch(jnp.array([0.0, 4.0, 0.0, 4.0]), 2)))
        4.0 8.0
    """
    has_aux = validation.check_bool("has_aux", has_aux)
    has_state = validation.check_bool("has_state", has_state)
    sparse = validation.check_bool("sparse", sparse)
    check_options(loss, forward, weight, has_aux, aux_reduction)

    def call_model(params: Any, state: Any, shared: Any, *inputs: Any) -> tuple[Any, Any]:
        """Calls `forward`, or else `loss`, and returns `(result, new_state)`."""
        model, (args, kwargs) = forward or loss, shared
        if not has_state:
            return model(params, *inputs, *args, **kwargs), None
        result = model(params, *inputs, state, *args, **kwargs)
        fields = ["outputs"] if forward else ["loss", "aux"][: 1 + has_aux]
        if not isinstance(result, tuple) or len(result) != len(fields) + 1:
            raise TypeError(
                f"With has_state, {'forward' if forward else 'loss'} must return "
                f"({', '.join(fields)}, state), got {result!r}."
            )
        return result[0] if len(fields) == 1 else result[:-1], result[-1]

    def call_mean_loss(*args: Any) -> tuple[Any, Any, Any]:
        result, state = call_model(*args)
        return *unpack_loss_and_aux(result, has_aux), state

    def value_and_grad(
        params: Any, micro_batches: Any, *shared_args: Any, steps: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        if has_state and not shared_args:
            raise TypeError("With has_state, pass the state after micro_batches.")
        state, *args = shared_args if has_state else (None, *shared_args)
        _check_micro_batches(micro_batches, steps, forward, weight)
        devices = replicas.Replicas.from_data_axis(
            data_axis, (micro_batches, params, state)
        )
        if devices.axes:
            replicas.check_typed_keys("the state", state)
        if isinstance(micro_batches, DeferredSplit):
            layout = micro_batches.create_layout(devices.shard_count)
        else:
            layout = create_stacked_layout(micro_batches, steps)
            if devices.axes:
                replicas.check_typed_keys("micro_batches", micro_batches, max_ndim=2)

        def call_batch_loss(*inputs: Any) -> tuple[Any, Any]:
            return unpack_loss_and_aux(loss(*inputs, *args, **kwargs), has_aux)

        step = objectives.Step(
            params, state, (args, kwargs), layout, devices, state_reduction, sparse
        )
        if forward is None:
            result = objectives.differentiate_mean_loss(
                call_mean_loss, weight, aux_reduction, step
            )
        else:
            result = objectives.differentiate_batch_loss(call_batch_loss, call_model, step)
        value, aux = result.results
        state = pytrees.replace_leaves_at(state, result.state_changes)
        extras = [aux] * has_aux + [state] * has_state
        return (value, *extras) if extras else value, _finalize_grads(result.grads, params)

    return value_and_grad


def check_options(
    loss: Any, forward: Any, weight: Any, has_aux: bool, aux_reduction: Any
) -> None:
    """Checks the arguments of `accumulated_value_and_grad` that depend on each other."""
    validation.check_callable("loss", loss)
    for name, function in {"forward": forward, "weight": weight}.items():
        if function is not None:
            validation.check_callable(name, function)
    if forward is not None and weight is not None:
        raise ValueError(
            "weight cannot be combined with forward: loss then sees the whole batch, and "
            "does its own averaging."
        )
    if has_aux and forward is None and aux_reduction is None:
        raise ValueError(
            "has_aux=True needs aux_reduction, which says how to combine the aux of the "
            f"micro-batches: one of {list(replicas.REDUCTIONS)}, or a pytree prefix of aux "
            'such as {"accuracy": "mean", "tokens": "sum"}.'
        )
    for reduction in jax.tree.leaves(aux_reduction):
        validation.check_choice("aux_reduction", reduction, replicas.REDUCTIONS)


def _check_micro_batches(micro_batches: Any, steps: Any, forward: Any, weight: Any) -> None:
    has_forward = forward is not None
    if isinstance(micro_batches, PackedBatch) and not has_forward:
        raise ValueError(
            "pack_by_length needs accumulated_value_and_grad(loss, forward=forward), so "
            "that loss sees the unpacked outputs."
        )
    if isinstance(micro_batches, DeferredSplit) and not has_forward and weight is None:
        raise ValueError(
            "The micro-batches of split_by_length differ in size, so pass forward, or pass "
            "weight with the denominator of the mean loss, such as the number of tokens. "
            "That denominator must not count padding."
        )
    if steps is not None and (has_forward or isinstance(micro_batches, DeferredSplit)):
        raise ValueError(
            "steps cannot be combined with forward, split_by_length or pack_by_length, "
            "which use the whole batch. To drop examples, set their mask to False."
        )


def _finalize_grads(totals: list[Any], params: Any) -> Any:
    """Returns the gradients in the structure and the explicit sharding of `params`."""
    leaves, structure = jax.tree.flatten(params)

    def finalize_grad(grad: Any, param: Any, is_overwritten: bool) -> Any:
        # For a Flax float8 statistic, `grad` is its new value, a maximum over the
        # micro-batches. It is -inf if no micro-batch ran, and the old value `param` is then
        # kept.
        if is_overwritten:
            grad = jnp.where(jnp.isneginf(grad), param, grad)
        sharding = None if is_sparse(grad) else get_explicit_sharding(param)
        return grad if sharding is None else jax.sharding.reshard(grad, sharding)

    grads = convert_to_sparse_rows(totals, leaves, upcast=True)
    return jax.tree.unflatten(
        structure, map(finalize_grad, grads, leaves, get_overwritten_mask(params))
    )
