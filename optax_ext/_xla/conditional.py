"""Runs a function, such as an optimizer update, only if a condition is true.

Unlike `lax.cond` on a GPU, this does not copy the state when the condition is false.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend import core

from optax_ext._utils import shards, states
from optax_ext._utils.pytrees import is_inexact
from optax_ext._utils.validation import is_traced
from optax_ext._xla import hints, jaxprs

Carry = TypeVar("Carry")
Leaves = list[jax.Array]


def run_step(step: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Returns `step(carry)`, with each leaf cast to the type that it has in `carry`."""

    def cast_like_old(old: jax.Array, new: Any) -> jax.Array:
        return shards.cast_varying_like(states.cast_strongly(old.dtype, new), old)

    carry = states.remove_weak_types(carry)
    new_carry = jax.tree.map(cast_like_old, carry, step(carry))
    if any(map(is_traced, jax.tree.leaves(new_carry))):
        return new_carry
    # Outside `jit`, two results can be the same array, as SGD's momentum and update are.
    # They are copied, because JAX raises an error if one buffer is donated twice.
    return states.copy_tree(new_carry)


def run_conditionally(
    condition: jax.Array,
    step: Callable[[Carry], Carry],
    carry: Carry,
    speculate: bool = False,
) -> Carry:
    """Returns `run_step(step, carry)` if `condition` is true, and otherwise `carry`.

    Args:
        condition: A boolean scalar.
        step: A function that returns a tree with the structure and shapes of `carry`.
        carry: A tree of arrays.
        speculate: If true, `step` always runs, and its result is discarded if `condition`
            is false. XLA can then fuse `step` with the surrounding operations, which is
            faster if `condition` is almost always true. This option is ignored if `step`
            has side effects or `condition` is not traced.
    """
    carry = states.remove_weak_types(carry)
    if not is_traced(condition):
        return run_step(step, carry) if jax.device_get(condition) else carry
    carry = jax.tree.map(lambda leaf: shards.cast_varying_like(leaf, condition), carry)
    # `_run_jaxpr_if` has a custom JVP rule, which differentiates only explicit arguments.
    # `step` is therefore traced, so that the values it closes over, such as a meta-learned
    # learning rate, can be passed as arguments (`traced.consts`).
    traced = jax.make_jaxpr(functools.partial(run_step, step))(carry)
    leaves, structure = jax.tree.flatten(carry)
    varying_leaves = list(map(shards.cast_varying_like, leaves, traced.out_avals))
    if any(new is not old for new, old in zip(varying_leaves, leaves, strict=True)):
        # In `shard_map`, a leaf that varies between shards after the step must have that
        # type before the step too, so the step is traced again with the new types.
        varying_carry = jax.tree.unflatten(structure, varying_leaves)
        return run_conditionally(condition, step, varying_carry, speculate)
    run_fn = _run_and_select if speculate and not traced.effects else _run_in_loop
    modified = _run_jaxpr_if(run_fn, traced.jaxpr, condition, leaves, list(traced.consts))
    new_leaves = [modified.get(index, leaf) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, new_leaves)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_jaxpr_if(
    run_fn: Callable[..., Leaves],
    step: core.Jaxpr,
    condition: jax.Array,
    carry: Leaves,
    constants: Leaves,
) -> dict[int, jax.Array]:
    """Applies the jaxpr `step` to `carry` if `condition` is true.

    `run_fn` implements the conditional. The result is `{index: leaf}` for the leaves of
    `carry` that `step` modifies.
    """
    return _get_modified_leaves(step, run_fn(step, condition, carry, constants))


@_run_jaxpr_if.defjvp
def _run_jaxpr_if_jvp(run_fn: Any, step: core.Jaxpr, primals: Any, tangents: Any) -> Any:
    # This rule differentiates `where(condition, step(carry), carry)`. JAX cannot
    # differentiate a while loop in reverse mode, nor transpose the tangent of a `lax.cond`
    # under `vmap`.
    condition = primals[0]

    def stop_gradient_if_discarded(leaves: Leaves) -> Leaves:
        # If `condition` is false, the result of `step` is unused and its derivative may be
        # NaN. `stop_gradient` keeps that NaN out of the gradients of `leaves`.
        return [
            jnp.where(condition, x, lax.stop_gradient(x)) if is_inexact(x) else x
            for x in leaves
        ]

    def select_results(carry: Leaves, constants: Leaves) -> dict[int, jax.Array]:
        new_carry = jax.core.eval_jaxpr(
            step, stop_gradient_if_discarded(constants), *stop_gradient_if_discarded(carry)
        )
        return _get_modified_leaves(step, optax.tree.where(condition, new_carry, carry))

    return jax.jvp(select_results, primals[1:], tangents[1:])


def _get_modified_leaves(step: core.Jaxpr, leaves: Leaves) -> dict[int, jax.Array]:
    """Returns `{index: leaf}` for the outputs of `step` that differ from their inputs."""
    # `_run_jaxpr_if` and its JVP rule must agree on which outputs `vmap` batches. They
    # would disagree on a leaf that `step` returns unchanged: the function's while loop
    # leaves it unbatched, but the rule's `where` batches it. Such leaves are omitted.
    return {i: x for i, x in enumerate(leaves) if step.outvars[i] is not step.invars[i]}


def _run_in_loop(
    step: core.Jaxpr, condition: jax.Array, carry: Leaves, constants: Leaves
) -> Leaves:
    """Applies `step` to `carry` if `condition` is true, and otherwise returns `carry`.

    The conditional is a while loop that runs once or not at all. With `lax.cond` on a GPU,
    the false branch would copy every leaf that `step` overwrites. The loop copies nothing.
    """

    def run_iteration(loop_state: tuple[jax.Array, Leaves]) -> tuple[jax.Array, Leaves]:
        should_run, leaves = loop_state
        return jnp.zeros_like(should_run), jax.core.eval_jaxpr(step, constants, *leaves)

    return lax.while_loop(lambda state: state[0], run_iteration, (condition, carry))[1]


def _run_and_select(
    step: core.Jaxpr, condition: jax.Array, carry: Leaves, constants: Leaves
) -> Leaves:
    """Always runs `step`, and returns its results if `condition` is true, else `carry`."""
    condition = hints.materialize_flag(condition)
    return jaxprs.evaluate_with_selection(
        step, carry, lambda i, new: jnp.where(condition, new, carry[i]), constants
    )
