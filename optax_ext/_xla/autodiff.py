"""Controls how JAX differentiates a function, where `custom_jvp` alone is not enough."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from optax_ext._utils.shards import cast_varying_like


def apply_self_adjoint(
    linear_fn: Callable[..., jax.Array], constants: Any, operand: jax.Array
) -> jax.Array:
    """Returns `linear_fn(constants, operand)`, and uses `linear_fn` for its derivatives.

    `linear_fn` must be linear in `operand` and equal to its transpose. JAX then calls it on
    tangents and cotangents instead of differentiating its body. `constants` is a pytree of
    arrays that are not differentiated.
    """
    # Inside `shard_map`, all inputs of a linear solve must vary over the same mesh axes.
    operand = functools.reduce(cast_varying_like, jax.tree.leaves(constants), operand)
    constants = jax.tree.map(lambda x: cast_varying_like(x, operand), constants)
    # `custom_linear_solve` is used only because it calls `linear_fn`, its solver, for the
    # derivatives too. (`linear_call` would do that, but does not support `vmap`.) The
    # matrix argument matters only for derivatives with respect to the matrix. None are
    # needed, so the identity function is passed.
    return lax.custom_linear_solve(
        lambda x: x, operand, lambda matrix, x: linear_fn(constants, x), symmetric=True
    )


def preserve_custom_jvp(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, keeping its `custom_jvp` rule for second derivatives.

    Call this function to compute the primal output inside a JVP rule. When JAX hoists
    loop-invariant work out of a differentiated `scan`, it inlines `custom_jvp` functions. A
    second derivative would then differentiate the body of `function` and ignore its rule.
    `jax.checkpoint` prevents that inlining. It is applied twice, because taking the first
    derivative removes the outer checkpoint.
    """
    checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)
    return checkpoint(checkpoint(lambda *x: function(*x)))(*arguments)


@jax.jit
def select_by_gradient_format(
    table: jax.Array, dense_variant: jax.Array, sparse_variant: jax.Array
) -> jax.Array:
    """Returns `dense_variant`, in a call that `sparse_value_and_grad` can replace.

    The two variants must be the same function of `table`, with differently implemented
    derivatives. If `sparse_value_and_grad` is computing a sparse gradient for `table`, it
    replaces this call by `sparse_variant` before it differentiates. The variant that is not
    selected is dead code, which JAX removes before compilation.
    """
    # If the argument were returned without a copy, JAX could bypass this call in the jaxpr,
    # and `sparse_value_and_grad` could not replace the result.
    return jnp.copy(dense_variant)


def is_gradient_format_marker(equation: core.JaxprEqn) -> bool:
    """Returns whether `equation` is a call of `select_by_gradient_format`."""
    # Differentiating the call creates equations with the same name. The check for 3 inputs
    # and 1 output excludes those equations.
    return (
        equation.primitive.name == "jit"
        and equation.params["name"] == "select_by_gradient_format"
        and (len(equation.invars), len(equation.outvars)) == (3, 1)
    )
