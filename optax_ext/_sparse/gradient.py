"""A version of `jax.value_and_grad` that returns row-sparse gradients for tables."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext._rows.sparse_rows import convert_to_sparse_rows, is_sparse
from optax_ext._sparse.interpreter.backward import evaluate_backward
from optax_ext._sparse.interpreter.deferred import is_deferred, to_dense
from optax_ext._sparse.interpreter.forward import rewrite_forward
from optax_ext._utils import validation
from optax_ext._utils.pytrees import broadcast_mask, get_leaf_paths, is_inexact
from optax_ext._xla import hints


def sparse_value_and_grad(
    fun: Callable[..., Any],
    *,
    has_aux: bool = False,
    where: Any | Callable[[Any], Any] = None,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, but returns sparse gradients for embedding tables.

    The gradient of a parameter is a `SparseRows` if `fun` uses that parameter only to look
    up rows.

    A lookup is a call of `embedding_bag`, `table[ids]`, `jnp.take` along the first axis, or
    Flax's `Embed`. It may read entire rows or some columns, from a table, a scaled table or
    a stack of tables, and it may be inside `jit`, `jax.checkpoint`, `vmap` or `scan`. A
    parameter gets a dense gradient if it is unused, is used in any other way, or is looked
    up inside `cond`.

    `SparseRows` cannot be returned from `jit`. Call the optimizer in the same jitted step,
    or convert the gradients with `pack_sparse`.

    Args:
        fun: A function that returns a scalar loss. It is differentiated with respect to its
            first argument.
        has_aux: Whether `fun` returns a pair `(loss, aux)`.
        where: Marks the leaves whose gradients must be sparse. All others are then dense.
            It is a pytree of booleans that is a prefix of the parameters, or a function
            that takes the parameters and returns such a pytree.

    Returns:
        A function that takes the arguments of `fun`, and returns the result of `fun` and
        the gradients. It raises `ValueError` if a leaf marked by `where` cannot be sparse.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> loss = lambda table, ids: table[ids].sum()
        >>> _, grad = ox.sparse_value_and_grad(loss)(jnp.ones((1000, 2)), jnp.array([7, 7]))
        >>> print(grad.indices[0], grad.rows[0])
        7 [2. 2.]
    """
    if not callable(fun):
        raise ValueError(f"fun must be a function that returns the loss, got {fun!r}.")
    has_aux = validation.check_bool("has_aux", has_aux)

    @functools.wraps(fun)
    def compute_value_and_grad(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def forward(params: Any) -> Any:
            return unpack_loss_and_aux(fun(params, *args, **kwargs), has_aux)

        leaves, structure = jax.tree.flatten(params)
        loss, aux, grads, residuals, shardings = compute_uncoalesced_gradients(
            forward, params, where
        )
        grads = convert_to_sparse_rows(grads, leaves, shardings=shardings)
        _schedule_after_table_reads(grads, [loss, aux], residuals)
        return (loss, aux) if has_aux else loss, jax.tree.unflatten(structure, grads)

    return compute_value_and_grad


def compute_uncoalesced_gradients(
    forward: Callable[[Any], tuple[Any, Any]], params: Any, where: Any
) -> tuple[jax.Array, Any, list[Any], list[Any], list[Any]]:
    """Differentiates `forward(params)`, keeping the gradients of tables sparse.

    `forward` returns `(loss, aux)`, and `where` is as in `sparse_value_and_grad`. This
    function returns five values: the loss, `aux`, a list with an array or `UncoalescedRows`
    for each leaf of `params`, the forward-pass values that the backward pass reads, and a
    list with each gradient's row sharding over automatic mesh axes (None if unknown).
    """
    leaves = jax.tree.leaves(params)
    _check_floating_leaves(params)
    mask = broadcast_mask("where", where, params, default=True)
    is_table = [
        bool(x) and jnp.ndim(leaf) > 0 for x, leaf in zip(mask, leaves, strict=True)
    ]
    # `rewrite_forward` traces `forward` to a jaxpr, so it is applied only if `params` is
    # already traced. Otherwise `forward` may use Python control flow on concrete values.
    if any(map(validation.is_traced, leaves)):
        forward = rewrite_forward(forward, is_table)
    loss, vjp_fn, aux = jax.vjp(forward, params, has_aux=True)
    backward = jax.make_jaxpr(lambda: vjp_fn(jnp.ones_like(loss)))()
    grads = evaluate_backward(backward, [], is_table)
    shardings = [grad.row_sharding if is_deferred(grad) else None for grad in grads]
    for i, (grad, is_marked) in enumerate(zip(grads, mask, strict=True)):
        if is_marked and is_deferred(grad) and (grad.has_lookup or where is not None):
            grads[i] = grad.to_rows()
        elif is_marked and where is not None:
            raise ValueError(
                f"where marks {get_leaf_paths(params)[i] or 'the parameter'!r}, but its "
                "gradient cannot be sparse. Either it is used for something other than "
                "looking up rows, or the lookup is inside cond or shard_map, follows a "
                "slice, or is in a stack of tables whose rows are sharded."
            )
        else:
            grads[i] = jnp.asarray(to_dense(grad))
    return loss, aux, grads, backward.consts, shardings


def _check_floating_leaves(params: Any) -> None:
    for i, leaf in enumerate(jax.tree.leaves(params)):
        if not is_inexact(leaf):
            raise TypeError(
                f"The first argument must hold floating-point arrays only, but "
                f"{get_leaf_paths(params)[i]!r} is {getattr(leaf, 'dtype', type(leaf))}. "
                "For an NNX model, use the function of the same name in optax_ext.nnx."
            )


def unpack_loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """Checks the `result` of a loss function, and returns it as `(loss, aux)`."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux, fun must return (loss, aux), got {result!r}.")
    loss, aux = result if has_aux else (result, None)
    if not is_inexact(loss) or jnp.ndim(loss) or jnp.iscomplexobj(loss):
        raise TypeError(
            f"fun must return a real scalar loss, or (loss, aux) with has_aux=True, got "
            f"{loss!r}."
        )
    return loss, aux


def _schedule_after_table_reads(
    grads: list[Any], results: Any, residuals: list[Any]
) -> None:
    """Makes XLA finish reading each embedding table before the optimizer writes to it.

    XLA updates a table in place only if data dependencies order all reads before the write.
    Otherwise it copies the table. This function therefore replaces the `indices` of each
    `SparseRows` in `grads` by equal values that depend on `results`, the outputs of the
    forward pass. `residuals` are the forward-pass values that the backward pass reads.
    """
    sparse_grads = list(filter(is_sparse, grads))
    # If a residual has the same shape as a table, it may be the table itself, in which case
    # the backward pass also reads the table. The write must then wait for the backward
    # pass, so `grads` is added to the dependencies. If the shapes match only by
    # coincidence, the additional dependencies are harmless.
    if {grad.shape for grad in sparse_grads} & set(map(jnp.shape, residuals)):
        results = [results, grads]
    for value in filter(validation.is_traced, jax.tree.leaves(results)):
        if not jnp.issubdtype(value.dtype, jax.dtypes.extended):
            for grad in sparse_grads:
                grad.indices = hints.add_dependency(value, grad.indices)
